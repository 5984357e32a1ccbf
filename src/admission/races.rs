pub(super) fn now() -> tokio::time::Instant {
    tokio::time::Instant::now()
}

//! Copies a WebSocket's bytes both ways.

use std::io;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::timeout;

use super::activity::Activity;
use crate::relay::Patience;

const CHUNK: usize = 8 << 10;

/// It ends when both sides have closed, one stops reading, or both are silent for too long.
pub async fn tunnel(client: OnUpgrade, upstream: OnUpgrade, patience: Patience) {
    let Ok((client, upstream)) = tokio::try_join!(client, upstream) else { return };
    let [(from_client, to_client), (from_upstream, to_upstream)] =
        [client, upstream].map(|it| split(TokioIo::new(it)));
    let activity = Activity::new();
    let up = copy(from_client, to_upstream, &activity, patience.with_client);
    let down = copy(from_upstream, to_client, &activity, patience.with_client);
    tokio::select! {
        _ = futures::future::try_join(up, down) => {}
        () = activity.idle_for(patience.with_upstream) => {}
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    activity: &Activity,
    patience: Duration,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK);
    while from.read_buf(&mut chunk).await? > 0 {
        activity.touch();
        timeout(patience, to.write_all(&chunk)).await??;
        chunk.clear();
    }
    to.shutdown().await
}

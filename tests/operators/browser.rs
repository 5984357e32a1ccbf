//! A headless browser.

#![cfg(unix)]

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// The page after it has run for this much of the browser's virtual time.
pub async fn dump_dom(url: &str, after: Duration) -> String {
    let profile = tempfile::tempdir().unwrap();
    let is_root = profile.path().metadata().unwrap().uid() == 0;
    let browser = tokio::process::Command::new("chromium")
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args([&format!("--virtual-time-budget={}", after.as_millis()), "--dump-dom", url])
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(Duration::from_secs(120), browser).await.unwrap();
    String::from_utf8(output.expect("chromium is not installed").stdout).unwrap()
}

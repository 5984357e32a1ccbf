//! Starting, reloading, observing and stopping.

use std::sync::Arc;

use axum::Router;
use tokio::sync::Semaphore;

use super::{BY_HEADER, Proxy, endless};
use crate::client::{get, text};
use crate::support::eventually;

#[test]
fn a_bad_command_line_names_its_cause() {
    for (arguments, cause) in [
        ("http://127.0.0.1:1", "--tenant-header"),
        ("http://127.0.0.1:1 --tenant-key a", "--key-checked-on"),
        ("https://127.0.0.1:1 --tenant-address 0", "no TLS"),
        ("http://127.0.0.1:1/api --tenant-address 0", "or path"),
        ("http://127.0.0.1:99999 --tenant-address 0", "HOST:PORT"),
        ("http://127.0.0.1:1 --tenant-address 0 --tenant-key a", "cannot be used with"),
        ("http://127.0.0.1:1 --tenant-address 0 --timeout 5", "with a unit"),
        ("http://127.0.0.1:1 --tenant-address 0 --exempt health", "start with /"),
        ("http://127.0.0.1:1 --tenant-address 0 --policy missing.toml", "missing.toml"),
    ] {
        let (status, out) =
            crate::run(&Vec::from_iter(["proxy"].into_iter().chain(arguments.split(' '))));
        assert!(status != 0 && out.contains(cause), "{arguments}: {out}");
    }
}

#[tokio::test]
async fn a_changed_policy_applies_and_a_bad_one_does_not() {
    let proxy =
        Proxy::with_policy(Router::new().fallback(async || endless()), BY_HEADER, "capacity = 1")
            .await;
    let _first = get(proxy.address, "/", Some("acme")).await;
    let second = tokio::spawn(get(proxy.address, "/", Some("acme")));
    proxy.reaches(1, 1).await;
    std::fs::write(&proxy.policy, "version = 1\ncapacty = 2").unwrap();
    eventually("the error is logged", || proxy.log().contains("capacty")).await;
    proxy.reaches(1, 1).await;
    std::fs::write(&proxy.policy, "version = 1\ncapacity = 2").unwrap();
    assert_eq!(second.await.unwrap().status(), 200);
    proxy.signal("HUP").await;
    eventually("it reloads again", || proxy.log().matches(": reloaded").count() == 2).await;
}

#[tokio::test]
async fn observing_holds_nothing_back() {
    for policy in ["capacity = 1", "[partition.only]\ncapacity = 1\nobserve = false"] {
        let app = Router::new().fallback(async || endless());
        let proxy = Proxy::with_policy(app, &format!("{BY_HEADER} --observe"), policy).await;
        let _open =
            futures::future::join_all([(); 3].map(|()| get(proxy.address, "/", None))).await;
        assert!(text(get(proxy.admin, "/metrics", None).await).await.contains("observed_total"));
        proxy.reaches(3, 0).await;
    }
}

#[tokio::test]
async fn a_stop_finishes_running_and_queued_requests() {
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    let app =
        Router::new().fallback(async move || held.acquire().await.map_or("closed", |_| "done"));
    let mut proxy = Proxy::with_policy(app, BY_HEADER, "capacity = 1").await;
    let _idle = proxy.open("").await;
    let calls = [(); 2].map(|()| tokio::spawn(get(proxy.address, "/", None)));
    proxy.reaches(1, 1).await;
    proxy.signal("TERM").await;
    eventually("it stops listening", || std::net::TcpStream::connect(proxy.address).is_err()).await;
    gate.add_permits(1);
    for call in calls {
        assert_eq!(text(call.await.unwrap()).await, "done");
    }
    assert!(proxy.child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_stop_cuts_streams_off_after_the_grace() {
    let app = Router::new().fallback(async || endless());
    let mut proxy = Proxy::before(app, &format!("{BY_HEADER} --grace 200ms")).await;
    let _open = get(proxy.address, "/", None).await;
    proxy.signal("INT").await;
    assert!(!proxy.child.wait().await.unwrap().success() && proxy.log().contains("cut off"));
}

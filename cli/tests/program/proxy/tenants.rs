//! Who the proxy takes a request to be for.

use axum::{Router, body::Body, extract::Request};
use http::StatusCode;

use super::{Proxy, endless, send};
use crate::client::{get, text};

/// It streams for ever, so that the status page shows who holds the slot.
fn streams() -> Router {
    Router::new().fallback(async |request: Request| {
        let is_known = request
            .headers()
            .get("authorization")
            .is_none_or(|it| !it.as_bytes().ends_with(b"invented"));
        let is_public = request.uri().path() == "/public";
        (if is_known || is_public { StatusCode::OK } else { StatusCode::UNAUTHORIZED }, endless())
    })
}

async fn tenant_of(proxy: &Proxy, path: &str, headers: &[(&str, &str)]) -> String {
    proxy.reaches(0, 0).await;
    let request = headers
        .iter()
        .fold(proxy.request(path), |request, &(name, value)| request.header(name, value));
    let _open = send(request, Body::empty(), false).await;
    let status = proxy.status().await;
    let tenants = status["partitions"][0]["top_tenants"].as_array().expect("a list of tenants");
    let holder = tenants.iter().find(|it| it["in_flight"] == 1);
    holder.map_or("nobody", |it| it["name"].as_str().unwrap()).to_owned()
}

#[tokio::test]
async fn by_header_with_exempt_paths() {
    let proxy =
        Proxy::before(streams(), "--tenant-header x-tenant --exempt /health --exempt /static/*")
            .await;
    assert_eq!(tenant_of(&proxy, "/", &[]).await, "(anonymous)");
    for (path, tenant) in [
        ("/", "acme"),
        ("/health?full", "nobody"),
        ("/health/x", "acme"),
        ("/static/a.css", "nobody"),
        ("/static/../reports", "acme"),
        ("/static/%2E%2e/reports", "acme"),
    ] {
        assert_eq!(tenant_of(&proxy, path, &[("x-tenant", "acme")]).await, tenant, "{path}");
    }
}

#[tokio::test]
async fn by_address_behind_so_many_hops() {
    for (hops, tenant) in [(0, "127.0.0.1"), (1, "192.0.2.2"), (2, "192.0.2.1"), (3, "(anonymous)")]
    {
        let proxy = Proxy::before(streams(), &format!("--tenant-address {hops}")).await;
        assert_eq!(
            tenant_of(&proxy, "/", &[("x-forwarded-for", "192.0.2.1, 192.0.2.2")]).await,
            tenant
        );
    }
}

/// From `printf sk-valid | openssl dgst -sha256 -hmac pepper`.
const VALID: &str = "key-cd0ec7b074b399c0";

#[tokio::test]
async fn a_key_is_a_tenant_once_the_service_has_accepted_it_and_is_never_shown() {
    let proxy = Proxy::before(
        streams(),
        "--tenant-key authorization --secret pepper --key-checked-on /api/*",
    )
    .await;
    for (path, key, tenant) in [
        ("/api/a", "Bearer sk-valid", "(new keys)"),
        ("/api/a", "Bearer sk-valid", VALID),
        ("/public", "bearer   SK-valid", VALID),
        ("/api/a", "Bearer sk-invented", "(new keys)"),
        ("/public", "Bearer sk-invented", "(new keys)"),
        ("/public", "Bearer sk-invented", "(new keys)"),
    ] {
        assert_eq!(
            tenant_of(&proxy, path, &[("authorization", key)]).await,
            tenant,
            "{path} {key}"
        );
    }
    let metrics = text(get(proxy.admin, "/metrics", None).await).await;
    assert!(
        metrics.contains("fair_admission_")
            && !format!("{metrics}{}{}", proxy.status().await, proxy.log()).contains("sk-")
    );
}

#[tokio::test]
async fn a_refusal_takes_a_keys_place_away_and_a_block_holds_from_the_start() {
    let policy = format!("preset = 'auto'\n[tenant.{VALID}]\nblocked = true");
    let proxy = Proxy::with_policy(
        streams(),
        "--tenant-key authorization --secret pepper --key-checked-on /*",
        &policy,
    )
    .await;
    let is_new = async |path| {
        tenant_of(&proxy, path, &[("authorization", "invented")]).await == "(new keys)"
    };
    assert_eq!(
        [is_new("/public").await, is_new("/api").await, is_new("/api").await],
        [true, false, true]
    );
    let blocked =
        send(proxy.request("/").header("authorization", "sk-valid"), Body::empty(), false).await;
    assert_eq!(blocked.status(), 403);
}

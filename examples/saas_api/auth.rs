//! Authentication, which goes outside the admission layer and tells it who is calling.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header::AUTHORIZATION};
use axum::{middleware::Next, response::Response};
use tower_fair_admission::{AddressExtractor, Extractor, Ticket};

/// The operator that a request comes from.
#[derive(Clone)]
pub struct Operator(pub String);

struct Caller {
    account: &'static str,
    plan: &'static str,
    user: &'static str,
}

/// Stands for your database. Cache it, because a flood reaches it before admission does.
async fn look_up(key: &str) -> Option<Caller> {
    let (account, plan, user) = match key {
        "acme-script" => ("acme", "pro", "nightly-sync"),
        "acme-web" => ("acme", "pro", "web"),
        "globex-web" => ("globex", "free", "web"),
        _ => return None,
    };
    Some(Caller { account, plan, user })
}

fn bearer(request: &Request) -> Option<&str> {
    request.headers().get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}

/// Puts the caller's ticket in the request's extensions.
pub async fn identify(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let ticket = match bearer(&request).map(str::to_owned) {
        Some(key) => {
            let Caller { account, plan, user } =
                look_up(&key).await.ok_or(StatusCode::UNAUTHORIZED)?;
            Ticket::new(account).tier(plan).subtenant(user)
        }
        None => {
            // Behind a load balancer, use `AddressExtractor::forwarded`.
            let by_address = AddressExtractor::peer(|all| {
                all.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.0)
            });
            by_address.extract(&request).ok_or(StatusCode::UNAUTHORIZED)?.tier("anonymous")
        }
    };
    request.extensions_mut().insert(ticket);
    Ok(next.run(request).await)
}

/// Stands for your single sign-on. The status page passes its own query on to the admin service.
pub async fn require_operator(
    State(token): State<Arc<str>>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let in_query =
        || request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix("token="));
    if bearer(&request).or_else(in_query) != Some(&token) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    request.extensions_mut().insert(Operator("on-call".into()));
    Ok(next.run(request).await)
}

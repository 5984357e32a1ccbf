//! The routes that `.http()` finds.

use std::convert::Infallible;

use http::{Request, Response};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer, Ticket};

use crate::support::secs;

/// The request is in flight for as long as the result is kept.
async fn send(admission: &Admission, ticket: Ticket, line: &str) -> impl Sized + use<> {
    let (method, path) = line.split_once(' ').unwrap();
    let request = match method {
        "gRPC" => Request::post(path).header("content-type", "application/grpc"),
        _ => Request::builder().method(method).uri(path),
    };
    let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new("body".to_owned())));
    let service =
        FairAdmissionLayer::new(admission.clone(), ExtensionExtractor::new()).http().layer(handler);
    service.oneshot(request.extension(ticket).body(()).unwrap()).await.unwrap()
}

fn tenant(n: usize) -> Ticket {
    Ticket::new(format!("tenant-{}", n % 10))
}

/// The routes of these requests, with how many each has.
async fn routes_of(admission: &Admission, requests: &[(Ticket, &str)]) -> Vec<(String, usize)> {
    let mut held = Vec::new();
    for (ticket, line) in requests {
        held.push(send(admission, ticket.clone(), line).await);
    }
    sleep(secs(0.1)).await;
    let snapshot = admission.snapshot();
    let busy = snapshot.partitions()[0].top_routes().iter().filter(|route| route.in_flight() > 0);
    let mut routes = Vec::from_iter(busy.map(|route| (route.name().to_owned(), route.in_flight())));
    routes.sort();
    routes
}

async fn route_of(admission: &Admission, ticket: Ticket, line: &str) -> String {
    let [(name, 1)] = &routes_of(admission, &[(ticket, line)]).await[..] else { panic!("{line}") };
    name.clone()
}

/// A name that does not look like an id.
fn word(n: usize) -> String {
    n.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect()
}

#[tokio::test(start_paused = true)]
async fn a_route_is_the_method_and_the_path_without_ids_or_the_query() {
    let admission = Admission::auto();
    for (line, route) in [
        ("GET /", "GET /"),
        ("GET /v2/items/17?token=secret", "GET /v2/items/{id}"),
        ("DELETE /v2/items/17/", "DELETE /v2/items/{id}"),
        ("GET //orders/3f2504e0-4f89-41d3-9a0c-0305e82c3301/lines", "GET /orders/{id}/lines"),
        ("GET /files/da39a3ee5e6b4b0d3255bfef95601890afd80709", "GET /files/{id}"),
        ("POST /oauth2/token", "POST /oauth2/token"),
        ("gRPC /shop.v1.Orders/Get2024Report", "POST /shop.v1.Orders/Get2024Report"),
    ] {
        for n in 0..3 {
            send(&admission, tenant(n), line).await;
        }
        assert_eq!(route_of(&admission, tenant(0), line).await, route);
    }
}

#[tokio::test(start_paused = true)]
async fn a_ticket_names_its_route_in_place_of_the_path() {
    let requests =
        [(tenant(0).route("search"), "POST /graphql"), (tenant(1).route("search"), "GET /other")];
    assert_eq!(routes_of(&Admission::auto(), &requests).await, [("search".to_owned(), 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_place_that_has_had_many_values_holds_ids() {
    let admission = Admission::auto();
    for n in 0..200 {
        send(&admission, tenant(n), &format!("GET /users/{}/repos", word(n))).await;
        send(&admission, tenant(n), "GET /users/me/repos").await;
        send(&admission, tenant(n), &format!("gRPC /big.Service/{}", word(n))).await;
    }
    let lines = ["GET /users/alice/repos", "GET /users/bob/repos", "GET /users/me/repos"];
    assert_eq!(
        routes_of(&admission, &lines.map(|line| (tenant(0), line))).await,
        [("GET /users/me/repos".to_owned(), 1), ("GET /users/{id}/repos".to_owned(), 2)]
    );
    let methods = ["gRPC /big.Service/b", "gRPC /big.Service/c"].map(|line| (tenant(0), line));
    assert_eq!(routes_of(&admission, &methods).await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_one_tenant_uses_is_not_shown_however_often_it_recurs() {
    let admission = Admission::auto();
    for n in 0..500 {
        send(&admission, tenant(n % 5), &format!("POST /hooks/secret{}/run", word(n % 5))).await;
    }
    assert_eq!(route_of(&admission, tenant(0), "POST /hooks/secreta/run").await, "POST /hooks/*/*");
    assert!(!format!("{:?}", admission.snapshot()).contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn a_scan_of_paths_evicts_no_route_that_is_in_use() {
    let (admission, mut rng) = (Admission::auto(), fastrand::Rng::with_seed(1));
    let lines = ["GET /api/items/1", "GET /api/orders", "POST /login"];
    for n in 0..60 {
        send(&admission, tenant(n), lines[n % 3]).await;
    }
    for n in 0..30_000 {
        let path: String =
            (0..rng.usize(1..6)).map(|_| format!("/{}", word(rng.usize(..40)))).collect();
        let (method, prefix) =
            (rng.choice(["GET", "POST", "PROPFIND"]).unwrap(), rng.choice(["", "/api"]).unwrap());
        send(&admission, Ticket::new("scanner"), &format!("{method} {prefix}{path}")).await;
        if n % 100 == 0 {
            sleep(secs(0.1)).await;
        }
    }
    let routes = routes_of(&admission, &lines.map(|line| (tenant(0), line))).await;
    assert_eq!(
        Vec::from_iter(routes.iter().map(|it| &*it.0)),
        ["GET /api/items/{id}", "GET /api/orders", "POST /login"]
    );
    for n in 0..300 {
        send(&admission, tenant(n), "GET /api/invoices").await;
        sleep(secs(0.1)).await;
    }
    assert_eq!(route_of(&admission, tenant(0), "GET /api/invoices").await, "GET /api/invoices");
}

#[tokio::test(start_paused = true)]
async fn no_path_is_too_odd_or_too_long() {
    let admission = Admission::auto();
    for path in [
        "*".to_owned(),
        "/a".repeat(20_000),
        format!("/{}", "é".repeat(20)),
        format!("/{}", "x".repeat(60_000)),
    ] {
        let line = format!("OPTIONS {path}");
        for n in 0..3 {
            send(&admission, tenant(n), &line).await;
        }
        assert!(route_of(&admission, tenant(0), &line).await.len() < 100);
    }
}

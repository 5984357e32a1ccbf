//! The tenant, class and deadline between services.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use http::{HeaderMap, HeaderValue, Request, Response};
use proptest::prelude::*;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{
    Admission, BaggageExtractor, Class, CurrentExtractor, Extractor, FairAdmissionLayer,
    HttpAdmissionLayer, Override, Ticket,
};

use crate::client::listen;
use crate::request;
use crate::support::{admission, for_all, paused_runtime, policy, secs};

fn client(admission: &Admission) -> HttpAdmissionLayer<CurrentExtractor> {
    FairAdmissionLayer::new(admission.clone(), CurrentExtractor::new()).http().propagate()
}

/// The headers that the next service gets, if the request is sent.
async fn sent(admission: &Admission, ticket: Ticket, request: Request<Body>) -> Option<HeaderMap> {
    let echo = service_fn(async |request: Request<Body>| {
        let mut response = Response::new(Body::empty());
        response.extensions_mut().insert(request.into_parts().0.headers);
        Ok::<_, Infallible>(response)
    });
    let response = ticket.scope(client(admission).layer(echo).oneshot(request)).await;
    response.unwrap().extensions_mut().remove()
}

fn read(extractor: &BaggageExtractor, headers: HeaderMap) -> Option<Ticket> {
    let mut request = Request::new(());
    *request.headers_mut() = headers;
    extractor.extract(&request)
}

#[test]
fn any_names_arrive_as_they_were_sent() {
    for_all(["\\PC{1,20}", "[,;= %a\r\n]{1,9}"], |[first, second]| {
        let ticket =
            Ticket::new(&second).subtenant(&first).tier(&second).group(&first).class(Class::Bulk);
        let admission = Admission::auto();
        let headers = paused_runtime().block_on(sent(&admission, ticket.clone(), request("", &[])));
        assert_eq!(read(&BaggageExtractor::new(), headers.unwrap()), Some(ticket));
    });
}

#[tokio::test(start_paused = true)]
async fn forged_members_go_no_further_and_others_are_kept() {
    let forged = [
        ("baggage", "admission.tenant=victim, userId = alice;p=1 ,admission.tier=gold"),
        ("baggage", "Admission.Class=system,%61dmission.group=x,junk,trace=a%20b"),
    ];
    let headers =
        sent(&Admission::auto(), Ticket::new("acme"), request("", &forged)).await.unwrap();
    let expected = "admission.tenant=acme,admission.class=default,userId = alice;p=1,trace=a%20b";
    assert_eq!(Vec::from_iter(headers.get_all("baggage")), [expected]);

    let large = format!("big={},small=1", "x".repeat(8190));
    let large = request("", &[("baggage", &large)]);
    let headers = sent(&Admission::auto(), Ticket::new("acme"), large).await.unwrap();
    assert_eq!(headers["baggage"], "admission.tenant=acme,admission.class=default,small=1");
}

#[test]
fn bad_baggage_is_refused_and_system_needs_permission() {
    let headers = |text: &[u8]| {
        HeaderMap::from_iter(
            HeaderValue::from_bytes(text).map(|it| ("baggage".parse().unwrap(), it)),
        )
    };
    let (plain, trusting) = (BaggageExtractor::new(), BaggageExtractor::new().allow_system());
    let system = headers(b"admission.tenant=a,admission.class=system");
    assert_eq!(read(&plain, system.clone()), Some(Ticket::new("a")));
    assert_eq!(read(&trusting, system), Some(Ticket::new("a").class(Class::System)));

    let long = format!("admission.tenant=a,b={}", "c".repeat(8192));
    for bad in [
        "",
        "admission.tenant=",
        "admission.tenant=%ff",
        "admission.tenant=a,admission.tenant=b",
        &long,
    ] {
        assert_eq!(read(&plain, headers(bad.as_bytes())), None, "{bad:.50}");
    }
    assert_eq!(
        read(&plain.clone().anonymous("guest"), headers(b"a=b")),
        Some(Ticket::new("guest"))
    );
    for_all(prop::collection::vec(prop::sample::select(b",;=% a\t\xff".to_vec()), 0..30), |junk| {
        let text = [&junk[..], b",admission.tenant=a"].concat();
        assert_eq!(read(&plain, headers(&text)), Some(Ticket::new("a")));
    });
}

#[tokio::test(start_paused = true)]
async fn the_time_in_the_queue_comes_off_the_deadline_and_a_late_call_is_not_sent() {
    for (content_type, header, left) in [
        ("text/plain", "x-envoy-expected-rq-timeout-ms", "700"),
        ("application/grpc", "grpc-timeout", "700m"),
        ("application/connect+json", "connect-timeout-ms", "700"),
    ] {
        let admission = admission(policy(1));
        let (busy, ticket) = (admission.adopt(Ticket::new("other")), Ticket::new("acme"));
        let ticket = ticket.deadline(Instant::now() + secs(1.0));
        let call =
            || sent(&admission, ticket.clone(), request("", &[("content-type", content_type)]));
        let (headers, ()) = tokio::join!(call(), async {
            sleep(secs(0.3)).await;
            drop(busy);
        });
        assert_eq!(headers.unwrap()[header], left);
        sleep(secs(0.7)).await;
        assert_eq!(call().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_by_tenant_pauses_that_tenant_and_any_other_pauses_all() {
    for content_type in ["text/plain", "application/grpc"] {
        let (caller, callee) = (Admission::auto(), admission(policy(8)));
        let door = FairAdmissionLayer::new(callee.clone(), BaggageExtractor::new()).http();
        let service = client(&caller).layer(Router::new().route("/", get(async || ())).layer(door));
        let time_of = async |tenant| {
            let call = service.clone().oneshot(request("", &[("content-type", content_type)]));
            let start = Instant::now();
            drop(Ticket::new(tenant).scope(call).await);
            start.elapsed().as_secs_f64()
        };
        let rate = "1/10s".parse().unwrap();
        callee.set_override("noisy", Override::unlimited().request_rate(rate));
        let impatient = Ticket::new("noisy").deadline(Instant::now() + secs(0.1));
        assert_eq!(time_of("noisy").await, 0.0);
        let refused = service.clone().oneshot(request("", &[("content-type", content_type)]));
        drop(impatient.scope(refused).await);

        callee.remove_override("noisy");
        assert_eq!(time_of("quiet").await, 0.0, "{content_type}");
        assert!(time_of("noisy").await > 5.0, "{content_type}");
        callee.close();
        time_of("noisy").await;
        assert!(time_of("quiet").await > 0.0, "{content_type}");
    }
}

#[tokio::test]
async fn a_tonic_server_sees_the_ticket_of_a_tonic_client() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    let ((listener, address), (seen, mut tickets)) =
        (listen().await, tokio::sync::mpsc::unbounded_channel());
    let record = tower::util::MapRequestLayer::new(move |request| {
        seen.send(Ticket::current().unwrap()).unwrap();
        request
    });
    let callee = Admission::auto();
    let server = tonic::transport::Server::builder()
        .layer(FairAdmissionLayer::new(callee.clone(), BaggageExtractor::new()).http())
        .layer(record)
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(server.serve_with_incoming(tonic::transport::server::TcpIncoming::from(listener)));
    let channel =
        tonic::transport::Endpoint::new(format!("http://{address}")).unwrap().connect_lazy();
    let mut health = HealthClient::new(client(&Admission::auto()).layer(channel));

    let ticket =
        Ticket::new("acme").class(Class::Interactive).deadline(Instant::now() + secs(60.0));
    ticket.clone().scope(health.check(HealthCheckRequest::default())).await.unwrap();
    let seen = tickets.recv().await.unwrap();
    assert_eq!((seen.tenant(), seen.get_class()), ("acme", Class::Interactive));
    assert!((secs(30.0)..secs(60.0)).contains(&seen.time_left().unwrap()));

    callee.set_override("acme", Override::block());
    let remote =
        ticket.clone().scope(health.check(HealthCheckRequest::default())).await.unwrap_err();
    let local = callee.try_acquire(ticket).unwrap_err().to_grpc_headers();
    let local = tonic::Status::from_header_map(&local).unwrap();
    assert_eq!((remote.code(), remote.message()), (local.code(), local.message()));
}

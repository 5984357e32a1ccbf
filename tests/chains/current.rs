//! `Ticket::current` and `Ticket::scope`.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use futures::stream;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{Admission, Class, FairAdmissionLayer, Reason, Ticket};

use crate::client::text;
use crate::support::{admission, policy, secs};
use crate::{door, request};

fn tenant() -> String {
    Ticket::current().map_or("nobody".into(), |it| it.tenant().to_owned())
}

async fn seen_inside(admission: Admission, ticket: Ticket) -> Option<Ticket> {
    let handler = service_fn(async |_| {
        sleep(secs(1.0)).await;
        Ok::<_, Infallible>(Ticket::current())
    });
    let layer = FairAdmissionLayer::new(admission, Ticket::clone);
    layer.layer(handler).oneshot(ticket).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_current_ticket_says_who_and_how_urgent_and_nothing_else() {
    let who = Ticket::new("acme").subtenant("ann").tier("gold").group("eu").weight(2.0);
    let who = who.class(Class::Bulk).deadline(Instant::now() + secs(60.0));
    let whole = who.clone().cost(9).slots(2).partition("gpu").timeout(secs(5.0));
    for admission in [admission(policy(4)), Admission::auto()] {
        assert_eq!(seen_inside(admission, whole.clone()).await, Some(who.clone()));
    }
    assert_eq!(Ticket::current(), None);
}

#[tokio::test(start_paused = true)]
async fn requests_that_take_turns_on_one_thread_each_see_their_own() {
    let admission = Admission::auto();
    // Later rounds start from a shard.
    for _ in 0..50 {
        let tickets = ["a", "b", "c"].map(Ticket::new);
        let seen = tickets.clone().map(|ticket| seen_inside(admission.clone(), ticket));
        assert_eq!(futures::future::join_all(seen).await, tickets.map(Some));
    }
    let exempt = seen_inside(admission, Ticket::new("probe").exempt()).await;
    assert_eq!(exempt.unwrap().tenant(), "probe");
}

#[tokio::test(start_paused = true)]
async fn a_body_sees_it_too_even_after_the_slot_is_released() {
    let body = async || Body::from_stream(stream::once(async { Ok::<_, Infallible>(tenant()) }));
    let early = |_: &http::Request<Body>| Ticket::new("acme").release_at_head();
    let routes = Router::new().route("/", get(body));
    for app in [
        routes.clone().layer(door(&Admission::auto())),
        routes.layer(FairAdmissionLayer::new(Admission::auto(), early).http()),
    ] {
        assert_eq!(text(app.oneshot(request("acme", &[])).await.unwrap()).await, "acme");
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_has_a_ticket_only_if_it_is_given_one() {
    let seen = Ticket::new("acme").scope(async {
        let (bare, given) =
            (async { tenant() }, Ticket::current().unwrap().scope(async { tenant() }));
        let inner = Ticket::new("globex").scope(async { tenant() }).await;
        [tokio::spawn(bare).await.unwrap(), tokio::spawn(given).await.unwrap(), inner, tenant()]
    });
    assert_eq!(seen.await, ["nobody", "acme", "globex", "acme"]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_leaves_no_ticket_behind() {
    let work = Ticket::new("acme").scope(async { panic!("on purpose") });
    assert!(futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(work)).await.is_err());
    assert_eq!(Ticket::current(), None);
}

#[tokio::test(start_paused = true)]
async fn the_callers_deadline_follows_the_work_and_bounds_its_waits() {
    let (outer, inner) = (admission(policy(1)), admission(policy(1)));
    let (first, _second) = (outer.adopt(Ticket::new("other")), inner.adopt(Ticket::new("other")));
    let handler = async move || {
        let ticket = Ticket::current().unwrap();
        assert_eq!(ticket.time_left(), Some(secs(0.7)));
        inner.acquire(ticket).await.unwrap_err().reason().as_str()
    };
    let app = Router::new().route("/", get(handler)).layer(door(&outer));
    let headers = [("x-envoy-expected-rq-timeout-ms", "1000")];
    let (start, response) = (Instant::now(), tokio::spawn(app.oneshot(request("acme", &headers))));
    sleep(secs(0.3)).await;
    drop(first);
    assert_eq!(text(response.await.unwrap().unwrap()).await, Reason::TimedOut.as_str());
    assert!((secs(1.0)..secs(1.02)).contains(&start.elapsed()));
}

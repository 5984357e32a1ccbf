//! What one streamed event costs on its way through the admission layer's body, with and without
//! `MeterLayer`. Each event is a frame of its own, as from an engine.

use std::convert::Infallible;

use bytes::Bytes;
use divan::{Bencher, counter::ItemsCount};
use futures::{executor::block_on, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_fair_admission::llm::MeterLayer;
use tower_fair_admission::{Admission, Charge, FairAdmissionLayer, Policy, Ticket};

const EVENTS: usize = 1000;

fn main() {
    divan::main();
}

/// The first event of a captured stream that carries the token " capital".
fn event(api: &str) -> Bytes {
    let capture = match api {
        "chat" => include_str!("../tests/captures/chat-stream-usage.sse"),
        "messages" => include_str!("../tests/captures/messages-stream.sse"),
        _ => include_str!("../tests/captures/responses-stream.sse"),
    };
    capture.split_inclusive("\n\n").find(|event| event.contains(" capital")).unwrap().into()
}

macro_rules! stream_through {
    ($bencher:expr, $api:expr, $inner_layer:expr) => {{
        let (event, policy) = (event($api), Policy::builder().capacity(8).charge(Charge::Cost));
        let fair =
            FairAdmissionLayer::new(Admission::new(policy.build().unwrap()), |_: &Request<()>| {
                Ticket::new("acme")
            });
        let engine = service_fn(async |_| {
            let frames = std::iter::repeat_n(event.clone(), EVENTS)
                .map(|event| Ok::<_, Infallible>(Frame::data(event)));
            Response::builder()
                .header("content-type", "text/event-stream")
                .body(StreamBody::new(stream::iter(frames)))
        });
        let service = ServiceBuilder::new().layer(fair.http()).layer($inner_layer).service(engine);
        $bencher.counter(ItemsCount::new(EVENTS)).bench_local(|| {
            block_on(async {
                let mut body = service.clone().oneshot(Request::new(())).await.unwrap().into_body();
                while divan::black_box(body.frame().await).is_some() {}
            })
        })
    }};
}

#[divan::bench(args = ["chat", "messages", "responses"])]
fn a_thousand_events_metered(bencher: Bencher, api: &str) {
    stream_through!(bencher, api, MeterLayer::new());
}

#[divan::bench]
fn a_thousand_events_not_metered(bencher: Bencher) {
    stream_through!(bencher, "chat", tower::layer::util::Identity::new());
}

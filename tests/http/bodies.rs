//! The slot lasts as long as the response body.

use std::convert::Infallible;
use std::pin::pin;

use futures::channel::mpsc;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper::body::{Body, Bytes, Frame};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{Admission, FairAdmissionLayer, ResponseBody, Ticket};

use crate::support::{admission, counts, policy, poll_once};
use crate::{layer, request};

type Frames = Result<Frame<Bytes>, &'static str>;

async fn through<B: Body>(admission: &Admission, body: B) -> ResponseBody<B> {
    let body = std::rc::Rc::new(std::cell::Cell::new(Some(body)));
    let inner = service_fn(|_| {
        std::future::ready(Ok::<_, Infallible>(Response::new(body.take().unwrap())))
    });
    layer(admission).layer(inner).oneshot(request(&[])).await.unwrap().into_body()
}

#[tokio::test]
async fn a_stream_holds_its_slot_until_it_ends_fails_or_is_dropped() {
    for end in ["ends", "fails", "is dropped"] {
        let admission = admission(policy(2));
        let (frames, stream) = mpsc::unbounded::<Frames>();
        let mut first = Some(through(&admission, StreamBody::new(stream)).await);
        let _second = through(&admission, Full::new(Bytes::from("unread"))).await;
        let mut third = pin!(through(&admission, Empty::<Bytes>::new()));

        frames.unbounded_send(Ok(Frame::data("chunk".into()))).unwrap();
        first.as_mut().unwrap().frame().await.unwrap().unwrap();
        assert!(poll_once(third.as_mut()).is_pending());
        match end {
            "ends" => frames.close_channel(),
            "fails" => frames.unbounded_send(Err("broken")).unwrap(),
            _ => first = None,
        }
        if let Some(first) = &mut first {
            assert_eq!(
                first.frame().await.map(|frame| frame.unwrap_err().to_string()).as_deref(),
                (end == "fails").then_some("broken")
            );
        }
        assert!(poll_once(third).is_ready(), "after it {end}");
    }
}

#[tokio::test]
async fn frames_pass_unchanged_and_the_last_frees_the_slot_without_another_poll() {
    let admission = admission(policy(1));
    let empty = through(&admission, Empty::<Bytes>::new()).await;
    assert!(empty.is_end_stream());
    assert_eq!(counts(&admission), (0, 0));

    let mut exact = through(&admission, Full::new(Bytes::from("hello"))).await;
    assert_eq!(
        (exact.size_hint().exact(), exact.is_end_stream(), counts(&admission)),
        (Some(5), false, (1, 0))
    );
    assert_eq!(exact.frame().await.unwrap().unwrap().into_data().unwrap(), "hello");
    assert_eq!((exact.is_end_stream(), counts(&admission)), (true, (0, 0)));

    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
    let frames: [Frames; 2] =
        [Ok(Frame::data("message".into())), Ok(Frame::trailers(trailers.clone()))];
    let mut grpc = through(&admission, StreamBody::new(futures::stream::iter(frames))).await;
    assert_eq!(grpc.frame().await.unwrap().unwrap().into_data().unwrap(), "message");
    assert_eq!((grpc.size_hint().upper(), counts(&admission)), (None, (1, 0)));
    assert_eq!(grpc.frame().await.unwrap().unwrap().into_trailers().unwrap(), trailers);

    // Dropping a finished body must not free its successor's slot.
    let _successor = admission.try_acquire(Ticket::new("next")).unwrap();
    drop((empty, exact, grpc));
    assert_eq!(counts(&admission), (1, 0));
}

#[tokio::test]
async fn a_ticket_or_the_plain_layer_frees_the_slot_at_the_head() {
    let admission = admission(policy(1));
    let inner =
        service_fn(async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from("unread")))));
    let layer = |ticket: Ticket| {
        FairAdmissionLayer::new(admission.clone(), move |_: &Request<_>| ticket.clone())
    };
    let _by_ticket = layer(Ticket::new("acme").release_at_head())
        .http()
        .layer(inner)
        .oneshot(request(&[]))
        .await
        .unwrap();
    assert_eq!(counts(&admission), (0, 0));
    let _by_plain_layer =
        layer(Ticket::new("acme")).layer(inner).oneshot(request(&[])).await.unwrap();
    assert_eq!(counts(&admission), (0, 0));
}

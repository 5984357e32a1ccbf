//! The generic layer's side of tower's contract.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures::future::{Ready, join_all, ready};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_fair_admission::{Admission, Extractor, FairAdmissionLayer, Reason, Rejection, Ticket};
use tower_test::{assert_request_eq, mock};

use crate::support::{Metrics, admission, counts, policy, poll_once, secs};

fn by_name(
    admission: &Admission,
) -> FairAdmissionLayer<impl Extractor<&'static str> + Clone + use<>> {
    FairAdmissionLayer::new(admission.clone(), |tenant: &&str| {
        (!tenant.is_empty()).then(|| Ticket::new(tenant))
    })
}

fn reason(error: BoxError) -> Reason {
    error.downcast::<Rejection>().unwrap().reason()
}

#[tokio::test]
async fn the_inner_service_sees_only_admitted_requests() {
    let admission = admission(policy(1).queue_budget(1));
    let (mut service, mut inner) = mock::spawn_layer::<&str, &str, _>(by_name(&admission));
    let mut call = |tenant| {
        assert!(service.poll_ready().is_ready());
        Box::pin(service.call(tenant))
    };
    let (mut first, mut second) = (call("first"), call("second"));
    assert_eq!(reason(call("second").await.unwrap_err()), Reason::QueueFull);
    assert_eq!(reason(call("").await.unwrap_err()), Reason::Refused);

    assert!(poll_once(second.as_mut()).is_pending() && poll_once(first.as_mut()).is_pending());
    assert_request_eq!(inner, "first").send_response("done");
    assert!(inner.poll_request().is_pending());
    assert_eq!(first.as_mut().await.unwrap(), "done");

    // The slot was freed on completion, although the future has not been dropped.
    assert!(poll_once(second.as_mut()).is_pending());
    assert_request_eq!(inner, "second").send_error("broken");
    assert_eq!(second.as_mut().await.unwrap_err().to_string(), "broken");
    assert_eq!(counts(&admission), (0, 0));
}

#[tokio::test]
async fn a_request_that_never_reaches_the_inner_service_is_refunded() {
    let metrics = Metrics::install();
    let admission = admission(policy(1));
    let (mut service, mut inner) = mock::spawn_layer::<&str, &str, _>(by_name(&admission));
    inner.allow(0);
    assert!(service.poll_ready().is_ready());
    let mut waiting_for_inner = Box::pin(service.call("acme"));
    assert!(poll_once(waiting_for_inner.as_mut()).is_pending());
    assert_eq!(counts(&admission), (1, 0));
    drop(waiting_for_inner);

    inner.send_error("not ready, and never will be");
    service.call("acme").await.unwrap_err();
    assert_eq!((counts(&admission), metrics.sum("refunds_total", &[])), ((0, 0), 2.0));

    inner.allow(1);
    assert!(poll_once(pin!(service.call("acme"))).is_pending());
    assert_eq!(
        (metrics.sum("refunds_total", &[]), metrics.sum("settled_cost_total", &[])),
        (2.0, 1.0)
    );
}

#[tokio::test(start_paused = true)]
async fn readiness_reserves_nothing_and_inner_limits_keep_working() {
    async fn exercise(
        inner: impl Service<&'static str, Response = (), Error: Into<BoxError>> + Clone,
        at_least: f64,
    ) {
        let admission = admission(policy(2));
        let service = by_name(&admission).layer(inner);
        let mut never_called = vec![service.clone(); 100];
        for clone in &mut never_called {
            clone.ready().await.unwrap();
        }
        assert_eq!(counts(&admission), (0, 0));
        let start = tokio::time::Instant::now();
        let results = join_all((0..6).map(|_| service.clone().oneshot("acme"))).await;
        assert!(results.iter().all(Result::is_ok) && start.elapsed() >= secs(at_least));
    }
    let work = service_fn(async |_| {
        tokio::time::sleep(secs(1.0)).await;
        Ok::<_, Infallible>(())
    });
    exercise(ServiceBuilder::new().concurrency_limit(1).service(work), 6.0).await;
    exercise(ServiceBuilder::new().buffer(1).service(work), 3.0).await;
    exercise(ServiceBuilder::new().buffer(1).rate_limit(1, secs(10.0)).service(work), 50.0).await;
}

#[tokio::test]
async fn a_panic_in_the_handler_or_the_extractor_frees_everything() {
    let admission = admission(policy(1));
    let extractor = |name: &&str| {
        assert_ne!(*name, "bad extractor");
        Ticket::new(name)
    };
    let handler = service_fn(async |name: &str| {
        assert_ne!(name, "bad handler");
        Ok::<_, Infallible>(())
    });
    let service = FairAdmissionLayer::new(admission.clone(), extractor).layer(handler);
    for name in ["bad extractor", "bad handler"] {
        assert!(
            catch_unwind(AssertUnwindSafe(|| poll_once(pin!(service.clone().oneshot(name)))))
                .is_err()
        );
        assert_eq!(counts(&admission), (0, 0));
    }
    service.oneshot("fine").await.unwrap();
}

#[tokio::test]
async fn the_hook_settles_from_the_response() {
    let metrics = Metrics::install();
    let layer = by_name(&admission(policy(1)))
        .on_result(|tokens: &Result<u64, _>, meter| meter.settle(*tokens.as_ref().unwrap()));
    layer.layer(service_fn(async |_| Ok::<_, Infallible>(42))).oneshot("acme").await.unwrap();
    assert_eq!(metrics.sum("settled_cost_total", &[]), 42.0);
}

#[tokio::test]
async fn nothing_has_to_be_send_or_static() {
    #[derive(Clone)]
    struct Local(Rc<usize>);
    impl<'a> Service<&'a str> for Local {
        type Response = &'a str;
        type Error = Infallible;
        type Future = Ready<Result<&'a str, Infallible>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, request: &'a str) -> Self::Future {
            ready(Ok(&request[*self.0..]))
        }
    }
    let (tenant, request) = (Rc::new("acme"), String::from("borrowed"));
    let layer = FairAdmissionLayer::new(admission(policy(1)), move |_: &&str| Ticket::new(*tenant));
    assert_eq!(layer.layer(Local(Rc::new(3))).oneshot(&request).await.unwrap(), "rowed");
}

#[tokio::test]
async fn on_result_sees_an_error_from_poll_ready() {
    #[derive(Clone)]
    struct Broken;
    impl Service<&'static str> for Broken {
        type Response = ();
        type Error = BoxError;
        type Future = Ready<Result<(), BoxError>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            Poll::Ready(Err("not ready".into()))
        }

        fn call(&mut self, _: &'static str) -> Self::Future {
            unreachable!()
        }
    }
    let seen = std::cell::RefCell::new(Vec::new());
    let layer = by_name(&admission(policy(1))).on_result(|result: &Result<(), BoxError>, _| {
        seen.borrow_mut().push(result.as_ref().unwrap_err().to_string())
    });
    assert!(layer.layer(Broken).oneshot("acme").await.is_err());
    assert_eq!(*seen.borrow(), ["not ready"]);
}

//! The admin service, by HTTP and through the status page's buttons.

use axum::body::Body;
use axum::{Router, response::Html, routing::get};
use http::Request;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_fair_admission::{AdminService, Admission, Override, Reason, StatusService, Ticket};

use crate::client::listen;
use crate::status::HOSTILE;
use crate::support::{Line, Log, admission, policy, secs};

const JSON: (&str, &str) = ("content-type", "application/json; charset=utf-8");
const BLOCK: &str = r#"{"tenant": "acme", "max_in_flight": 0}"#;

fn admin(admission: &Admission) -> AdminService {
    AdminService::new(admission.clone(), |head| {
        head.uri.query()?.strip_prefix("operator=").map(Into::into)
    })
}

async fn send(
    admission: &Admission,
    line: &str,
    headers: &[(&str, &str)],
    body: impl Into<Body>,
) -> (u16, Value) {
    let (method, uri) = line.split_once(' ').unwrap_or((line, "/?operator=on-call"));
    let request = Request::builder().method(method).uri(uri).header("host", "ops.example:8443");
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let response = admin(admission).oneshot(request.body(body.into()).unwrap()).await.unwrap();
    (response.status().as_u16(), serde_json::from_str(response.body()).unwrap())
}

#[tokio::test(start_paused = true)]
async fn overrides_are_set_listed_lifted_and_logged() {
    let (log, mut line, tenant) =
        (Log::of_this_thread(), Line::blocked(policy(1)), "acme\nINFO forged");
    line.send_as("waiter", Ticket::new(tenant));
    let order = json!({ "tenant": tenant, "max_in_flight": 0, "expires_in_seconds": 1.5, "evict_queued": true });
    let listed = json!({ "overrides": [{ "tenant": tenant, "max_in_flight": 0, "expires_in_seconds": 1.5 }] });
    assert_eq!(
        send(&line.admission, "POST", &[JSON], format!("\u{feff}{order}\r\n")).await,
        (200, listed.clone())
    );
    line.expect_rejected(&[("waiter", Reason::Blocked)]);
    assert_eq!(send(&line.admission, "GET", &[], "").await, (200, listed));
    let removal = json!({ "tenant": tenant }).to_string();
    assert_eq!(
        send(&line.admission, "DELETE", &[JSON], removal).await,
        (200, json!({ "overrides": [] }))
    );
    for action in ["set an override", "lifted an override"] {
        assert_eq!(
            log.lines_with(&["INFO", action, r#"operator="on-call" tenant="acme\nINFO forged""#]),
            1
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_override_can_be_a_rate_alone() {
    let admission = admission(policy(9));
    let (_, listed) =
        send(&admission, "POST", &[JSON], r#"{"tenant": "acme", "request_rate": "1/min"}"#).await;
    assert_eq!(listed["overrides"][0]["request_rate"], "1/min");
    let outcomes =
        [(); 2].map(|()| admission.try_acquire(Ticket::new("acme")).err().map(|it| it.reason()));
    assert_eq!(outcomes, [None, Some(Reason::RateLimited)]);
    let status = StatusService::new(admission)
        .oneshot(Request::get("/?format=json").body(()).unwrap())
        .await
        .unwrap();
    assert!(status.body().contains(r#""rate_limited_for_seconds":60.0"#), "{}", status.body());
}

#[tokio::test]
async fn bad_input_names_its_field_and_changes_nothing() {
    let admission = admission(policy(1));
    for (body, named) in [
        (r#"{"max_in_flight": 1}"#, "`tenant` is missing"),
        (r#"{"tenant": "", "max_in_flight": 1}"#, "`tenant`"),
        (r#"{"tenant": 7, "max_in_flight": 1}"#, "`tenant` is 7"),
        (r#"{"tenant": "a"}"#, "`max_in_flight` is missing"),
        (r#"{"tenant": "a", "max_in_flight": -1}"#, "`max_in_flight` is -1"),
        (r#"{"tenant": "a", "max_in_flight": "2"}"#, "`max_in_flight`"),
        (r#"{"tenant": "a", "max_in_flight": 0.5}"#, "`max_in_flight`"),
        (r#"{"tenant": "a", "max_in_flight": 1, "expires_in_seconds": 0}"#, "`expires_in_seconds`"),
        (
            r#"{"tenant": "a", "max_in_flight": 1, "expires_in_seconds": 1e300}"#,
            "`expires_in_seconds`",
        ),
        (r#"{"tenant": "a", "max_in_flight": 1, "evict_queued": 1}"#, "`evict_queued`"),
        (r#"{"tenant": "a", "max_in_flight": 1, "expires": 5}"#, "unknown field `expires`"),
        (r#"{"tenant": "a", "tenant": "b", "max_in_flight": 1}"#, "duplicate field `tenant`"),
        (r#"{"tenant": "a", "request_rate": "0/s"}"#, "`request_rate` is \"0/s\""),
        (r#"["a", 0]"#, "a JSON object"),
        (r#"{"tenant": "a","#, "line 1"),
    ] {
        let (status, problem) = send(&admission, "POST", &[JSON], body).await;
        assert!(
            status == 400 && problem["detail"].as_str().unwrap().contains(named),
            "{body}: {problem}"
        );
    }
    let endless = futures::stream::repeat_with(|| Ok::<_, std::io::Error>(" "));
    assert_eq!(send(&admission, "POST", &[JSON], Body::from_stream(endless)).await.0, 413);
    assert_eq!(
        send(&admission, "POST", &[JSON], BLOCK.to_owned() + &" ".repeat(5_000)).await.0,
        413
    );
    assert_eq!(send(&admission, "POST", &[("content-type", "text/plain")], BLOCK).await.0, 415);
    assert_eq!(send(&admission, "PATCH", &[JSON], BLOCK).await.0, 405);
    assert!(admission.snapshot().overrides().is_empty());
}

#[tokio::test]
async fn strangers_and_other_sites_are_refused() {
    let admission = admission(policy(1));
    assert_eq!(send(&admission, "GET /", &[], "").await.0, 403);
    assert_eq!(send(&admission, "POST /", &[JSON], BLOCK).await.0, 403);
    for header in [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "https://other.example"),
        ("origin", "https://ops.example"),
        ("origin", "null"),
    ] {
        assert_eq!(send(&admission, "POST", &[JSON, header], BLOCK).await.0, 403, "{header:?}");
    }
    assert!(admission.snapshot().overrides().is_empty());
    for header in [("sec-fetch-site", "same-origin"), ("origin", "https://ops.example:8443")] {
        assert_eq!(send(&admission, "POST", &[JSON, header], BLOCK).await.0, 200, "{header:?}");
    }
}

/// Opens the status page in a frame, presses its buttons, and then copies what it shows.
const DRIVER: &str = r#"<iframe src="/status?operator=on-call"></iframe><script>
const page = () => frames[0].document, pause = () => new Promise(done => setTimeout(done, 1500));
const press = (label, beside) => [...page().querySelectorAll("button")]
  .find(button => button.textContent === label && button.closest("tr, li").textContent.includes(beside)).click();
onload = async () => {
  for (const [label, beside] of [["Throttle", "<img"], ["Block", "<b>"], ["Lift", "<i>"]]) {
    await pause();
    press(label, beside);
  }
  await pause();
  document.body.append(page().querySelector("ul").cloneNode(true), page().querySelector("main").cloneNode(true));
};
</script>"#;

#[tokio::test]
#[cfg(unix)]
#[ignore = "needs chromium"]
async fn the_buttons_act_on_tenants_whose_names_are_markup() {
    let (mut line, (listener, address)) = (Line::new(policy(2)), listen().await);
    line.send(3, Ticket::new(HOSTILE).subtenant("<u>script"));
    line.send(1, Ticket::new("<b>\"&'"));
    line.admission.set_override("<i>old", Override::block());
    let app = Router::new()
        .route("/", get(async || Html(DRIVER)))
        .route_service(
            "/status",
            StatusService::new(line.admission.clone()).admin_path("/overrides"),
        )
        .route_service("/overrides", admin(&line.admission));
    tokio::spawn(axum::serve(listener, app).into_future());
    let dom = crate::browser::dump_dom(&format!("http://{address}/"), secs(8.0)).await;

    let snapshot = line.admission.snapshot();
    let overrides: Vec<_> =
        snapshot.overrides().iter().map(|it| (it.tenant(), it.max_in_flight())).collect();
    assert_eq!(overrides, [("<b>\"&'", 0), (HOSTILE, 2)], "{dom}");
    assert!(snapshot.overrides().iter().all(|it| it.expires_in() > Some(secs(3_000.0))));
    line.expect_rejected(&[("<b>\"&'", Reason::Blocked)]);
    let shown = dom.split("</script>").nth(1).unwrap();
    assert!(
        shown.contains("<td>&lt;u&gt;script</td><td>2</td><td>1</td>") && !shown.contains("<img"),
        "{shown}"
    );
    assert!(shown.contains("<b>&lt;b&gt;\"&amp;'</b></bdi> is blocked"), "{shown}");
}

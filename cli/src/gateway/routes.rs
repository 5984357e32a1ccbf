//! The API: its routes, and the layers around them.

use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http::header::WWW_AUTHENTICATE;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tower::ServiceBuilder;
use tower_fair_admission::llm::{
    BufferedBody, Estimate, EstimateLayer, MeterLayer, openai_rejection,
};
use tower_fair_admission::{Class, ExtensionExtractor, FairAdmissionLayer, Meter, Refund, Ticket};

use super::config::Config;
use super::errors::{error, reshape_for_anthropic};
use super::setup::{Current, Installer};
use super::stored::{Origin, StoredResponses};
use super::upstream::{Call, ServedBy};
use super::usage::{self, Notes, UsageLog};

const RESPONSES: &str = "/v1/responses";
/// These name a model in their body, and are admitted fairly.
const ADMITTED: [&str; 10] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/messages/count_tokens",
    RESPONSES,
    "/v1/responses/input_tokens",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
];

#[derive(Clone)]
struct Api {
    setup: Current,
    stored: StoredResponses,
}

pub fn api(config: &Config, installer: &Installer, log: UsageLog) -> Router {
    let setup = installer.current.clone();
    let estimate = EstimateLayer::new(move |model, ticket| {
        Some(ticket.partition(setup.load().models.get(model)?).profile(model))
    });
    let estimate = estimate
        .input_price(config.input_price)
        .cached_input_price(config.cached_input_price.unwrap_or(config.input_price))
        .output_price(config.output_price);
    let fair = FairAdmissionLayer::new(installer.admission.clone(), ExtensionExtractor::new());
    let layers = ServiceBuilder::new()
        .layer(estimate)
        .map_request(note_queueing)
        .layer(fair.http().on_rejection(openai_rejection).openai_rate_limit_headers())
        .layer(MeterLayer::new())
        // The estimate has a limit of its own.
        .layer(DefaultBodyLimit::disable());
    let state = Api { setup: installer.current.clone(), stored: StoredResponses::default() };
    ADMITTED
        .into_iter()
        .fold(Router::new(), |api, path| api.route(path, post(proxy).route_layer(layers.clone())))
        .route("/v1/responses/{id}", get(stored_response).delete(stored_response))
        .route("/v1/responses/{id}/cancel", post(stored_response))
        .route("/v1/responses/{id}/input_items", get(stored_response))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(one_model))
        .fallback(async || error(StatusCode::NOT_FOUND, "unknown_route", "there is no such route"))
        .layer(from_fn_with_state(state.clone(), authenticate))
        .layer(from_fn(reshape_for_anthropic))
        .layer(from_fn_with_state(log, usage::record))
        .route("/health", get(async || "ok\n"))
        .with_state(state)
}

async fn authenticate(
    State(api): State<Api>,
    Extension(notes): Extension<Notes>,
    mut request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let header = |name| headers.get(name)?.to_str().ok();
    let bearer = header("authorization").and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    let key = bearer.or(header("x-api-key"));
    let class = header("x-priority").and_then(|name| name.parse().ok());
    let mut response = match key.and_then(|key| api.setup.load().keys.get(key.trim()).cloned()) {
        Some(tenant) => {
            // The policy's `max_class` limits it further.
            let class = class.unwrap_or(Class::Default).min(Class::Interactive);
            request.extensions_mut().insert(Ticket::new(&tenant).class(class));
            notes.lock().unwrap().tenant = Some(tenant);
            next.run(request).await
        }
        None => {
            error(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or unknown")
        }
    };
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn note_queueing(request: Request<BufferedBody>) -> Request<BufferedBody> {
    if let (Some(notes), Some(estimate)) =
        (request.extensions().get::<Notes>(), request.extensions().get::<Estimate>())
    {
        let mut noted = notes.lock().unwrap();
        (noted.model, noted.queued_at) = (Some(estimate.model().to_owned()), Some(Instant::now()));
    }
    request
}

/// A repeated key is an error, since the engine might believe the other one.
#[derive(Deserialize)]
struct Options<'a> {
    #[serde(borrow)]
    stream: Option<&'a RawValue>,
    previous_response_id: Option<String>,
}

async fn proxy(
    State(api): State<Api>,
    (Extension(ticket), Extension(estimate)): (Extension<Ticket>, Extension<Estimate>),
    (Extension(meter), Extension(notes)): (Extension<Meter>, Extension<Notes>),
    head: Parts,
    body: Bytes,
) -> Response {
    notes.lock().unwrap().waited = Some(meter.waited());
    let refunded = |response| (Extension(Refund::new()), response).into_response();
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    let Ok(Options { stream, previous_response_id }) = serde_json::from_slice(json) else {
        let message =
            "`stream` and `previous_response_id` may each be given once, the id as a string";
        return refunded(error(StatusCode::BAD_REQUEST, "invalid_body", message));
    };
    let setup = api.setup.load_full();
    // A reload may have removed the model while the request waited.
    let Some(partition) = setup.models.get(estimate.model()) else {
        return refunded(no_such_model());
    };
    let upstream = &setup.upstreams[partition];
    let previous = previous_response_id
        .filter(|id| !id.is_empty())
        .map(|id| api.stored.find(&id, ticket.tenant()));
    let pinned_to = match previous {
        Some(Some(origin)) if upstream.replicas.contains(&origin.replica) => Some(origin.replica),
        Some(_) => return refunded(no_such_response()),
        None => None,
    };
    let is_stream = stream.is_some_and(|stream| stream.get() == "true");
    let call = Call { head, body, is_stream, pinned_to };
    let response = upstream.forward(&call).await;
    match response.extensions().get().cloned() {
        Some(ServedBy(replica))
            if call.head.uri.path() == RESPONSES && response.status().is_success() =>
        {
            let origin = Origin {
                tenant: ticket.tenant().to_owned(),
                partition: partition.clone(),
                replica,
            };
            api.stored.watch(response, origin)
        }
        _ => response,
    }
}

async fn stored_response(
    State(api): State<Api>,
    Extension(ticket): Extension<Ticket>,
    Path(id): Path<String>,
    head: Parts,
) -> Response {
    let found = api.stored.find(&id, ticket.tenant()).and_then(|origin| {
        let upstream = api.setup.load().upstreams.get(&origin.partition)?.clone();
        upstream.replicas.contains(&origin.replica).then_some((upstream, origin.replica))
    });
    let Some((upstream, replica)) = found else { return no_such_response() };
    let Some(lookup) = api.stored.begin_lookup(ticket.tenant()) else {
        return error(
            StatusCode::TOO_MANY_REQUESTS,
            "too_many_lookups",
            "too many lookups are running",
        );
    };
    let call = Call { head, body: Bytes::new(), is_stream: true, pinned_to: None };
    upstream.look_up(&replica, &call, lookup).await
}

fn no_such_response() -> Response {
    error(StatusCode::NOT_FOUND, "response_not_found", "there is no such response")
}

fn no_such_model() -> Response {
    error(StatusCode::NOT_FOUND, "model_not_found", "there is no such model")
}

/// It has the fields of both APIs, which share these routes.
fn describe(id: &String) -> Value {
    json!({
        "id": id, "object": "model", "created": 0, "owned_by": "gateway",
        "type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z",
    })
}

async fn list_models(State(api): State<Api>) -> Json<Value> {
    let models: Vec<_> = api.setup.load().models.keys().map(describe).collect();
    Json(json!({ "object": "list", "data": models, "has_more": false }))
}

async fn one_model(State(api): State<Api>, Path(id): Path<String>) -> Response {
    match api.setup.load().models.contains_key(&id) {
        true => Json(describe(&id)).into_response(),
        false => no_such_model(),
    }
}

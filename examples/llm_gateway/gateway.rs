//! The routes and the layers, and the tasks that keep the ceilings and the policy current.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http::request::Parts;
use http::{StatusCode, header::AUTHORIZATION};
use metrics_exporter_prometheus::PrometheusHandle;
use serde_json::json;
use tokio::sync::watch;
use tower::{BoxError, ServiceBuilder};
use tower_fair_admission::capacity::{EngineController, Engines, Scraper};
use tower_fair_admission::llm::{Estimate, EstimateLayer, MeterLayer, openai_rejection};
use tower_fair_admission::{
    Admission, CapacityRevision, ExtensionExtractor, FairAdmissionLayer, Policy, StatusService,
    Ticket,
};

use super::config::Config;
use super::upstream::{Upstream, error};

const PATHS: [&str; 5] =
    ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"];

struct Model {
    partition: String,
    upstream: Arc<Upstream>,
}

type Models = Arc<HashMap<String, Model>>;
type Keys = Arc<HashMap<String, String>>;

pub struct Gateway {
    pub admission: Admission,
    pub api: Router,
    pub admin: Router,
}

pub fn start(
    config: &Config,
    policy: Policy,
    metrics: PrometheusHandle,
) -> Result<Gateway, BoxError> {
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let (admission, mut models) = (Admission::with_feed(policy, feed)?, HashMap::new());
    for (name, partition) in &config.partition {
        let (upstream, engines) = (Arc::new(Upstream::new(partition)?), Engines::new());
        let scraper = Scraper::new(engines.clone());
        let scraper = upstream
            .authorization
            .iter()
            .fold(scraper, |scraper, key| scraper.header(AUTHORIZATION, key.clone()));
        tokio::spawn(scraper.run(watch::channel(upstream.urls(&partition.metrics_path)?).1));
        tokio::spawn(admission.control(name, EngineController::new(engines), ceilings.clone())?);
        for model in &partition.models {
            models.insert(
                model.clone(),
                Model { partition: name.clone(), upstream: upstream.clone() },
            );
        }
    }
    let models = Models::new(models);

    let routes = models.clone();
    let estimate = EstimateLayer::new(move |model, ticket| {
        Some(ticket.partition(&routes.get(model)?.partition).profile(model))
    });
    let fair = FairAdmissionLayer::new(admission.clone(), ExtensionExtractor::new());
    let layers = ServiceBuilder::new()
        .layer(estimate.input_price(config.input_price).output_price(config.output_price))
        .layer(fair.http().on_rejection(openai_rejection))
        .layer(MeterLayer::new())
        // The estimate has a limit of its own.
        .layer(DefaultBodyLimit::disable());
    let api = PATHS
        .into_iter()
        .fold(Router::new(), |api, path| api.route(path, post(proxy).route_layer(layers.clone())))
        .route("/v1/models", get(list_models))
        .layer(from_fn_with_state(Keys::new(config.keys.clone()), authenticate))
        .route("/health", get(async || "ok\n"))
        .with_state(models);

    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            // Without this, waits pile up in the recorder whenever nothing scrapes it.
            upkeep.run_upkeep();
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    });
    let admin = Router::new()
        .route("/metrics", get(async move || metrics.render()))
        .route_service("/", StatusService::new(admission.clone()));
    Ok(Gateway { admission, api, admin })
}

async fn authenticate(State(keys): State<Keys>, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    let header = |name| headers.get(name)?.to_str().ok();
    let bearer = header("authorization").and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    let Some(tenant) = bearer.or(header("x-api-key")).and_then(|key| keys.get(key.trim())) else {
        let message = "the API key is missing or unknown";
        return error(StatusCode::UNAUTHORIZED, "authentication_error", "invalid_api_key", message);
    };
    request.extensions_mut().insert(Ticket::new(tenant));
    next.run(request).await
}

async fn proxy(
    State(models): State<Models>,
    Extension(estimate): Extension<Estimate>,
    head: Parts,
    body: Bytes,
) -> Response {
    models[estimate.model()].upstream.forward(head, body).await
}

async fn list_models(State(models): State<Models>) -> Json<serde_json::Value> {
    let model = |id| json!({ "id": id, "object": "model", "created": 0, "owned_by": "gateway" });
    Json(json!({ "object": "list", "data": models.keys().map(model).collect::<Vec<_>>() }))
}

/// Puts the policy file in force whenever it has changed. A bad one leaves the running policy.
pub fn reload_on_change(admission: Admission, file: PathBuf) {
    let version =
        |file: &PathBuf| file.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok();
    let mut loaded = version(&file);
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_millis(250));
            let current = version(&file);
            if std::mem::replace(&mut loaded, current) != current {
                _ = admission
                    .reload(&file)
                    .inspect_err(|error| eprintln!("{}: {error}", file.display()));
            }
        }
    });
}

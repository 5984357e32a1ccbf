//! One request and its response, from the client through the admission to the upstream and back.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::{CONNECTION, CONTENT_LENGTH, UPGRADE};
use http::{HeaderValue, Request, StatusCode, Version};
use hyper::body::Incoming;
use tokio_util::task::TaskTracker;
use tower::{Layer, ServiceExt};
use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer, HttpAdmission};

use super::activity::Busy;
use super::arguments::Arguments;
use super::forwarding::{self, Client};
use super::tenants::Tenants;
use super::tunnel::tunnel;
use super::upstream::Upstream;
use crate::relay::{Patience, relay, remove_hop_headers};

#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

struct Shared {
    service: HttpAdmission<Upstream, ExtensionExtractor>,
    tenants: Arc<Tenants>,
    timeout: Duration,
    stream_timeout: Duration,
    tunnels: TaskTracker,
}

impl Proxy {
    pub fn new(
        arguments: &Arguments,
        admission: Admission,
        tenants: Arc<Tenants>,
        tunnels: TaskTracker,
    ) -> Self {
        let layer = FairAdmissionLayer::new(admission, ExtensionExtractor::new()).http();
        let (service, &Arguments { timeout, stream_timeout, .. }) =
            (layer.layer(Upstream::new(arguments)), arguments);
        Self(Arc::new(Shared { service, tenants, timeout, stream_timeout, tunnels }))
    }

    /// `busy` is kept until the response has been passed on.
    pub fn answer(
        &self,
        mut request: Request<Incoming>,
        client: &Client,
        busy: Busy,
    ) -> impl Future<Output = Response> + use<> {
        let shared = self.0.clone();
        let is_websocket = forwarding::is_websocket(&request);
        // The tenant is read from what the service will see, but before the client's address is added.
        let call = forwarding::clean(&mut request).map(|()| {
            let key = shared.tenants.identify(&mut request, client);
            forwarding::add_hop(&mut request, client, is_websocket);
            let upgrade = is_websocket.then(|| hyper::upgrade::on(&mut request));
            // The layer rejects HTTP/2 uploads that might use up a window, but ours is large enough for all.
            let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
            request.extensions_mut().insert(version);
            (shared.service.clone().oneshot(request), key, upgrade)
        });
        async move {
            let (call, key, upgrade) = match call {
                Ok(call) => call,
                Err(status) => return status.into_response(),
            };
            let Ok(mut response) = call.await;
            shared.tenants.record(key, &response);
            remove_hop_headers(response.headers_mut());
            let patience =
                Patience { with_upstream: shared.stream_timeout, with_client: shared.timeout };
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                let Some(client) = upgrade else { return StatusCode::BAD_GATEWAY.into_response() };
                shared.tunnels.spawn(tunnel(client, hyper::upgrade::on(&mut response), patience));
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
                response.headers_mut().insert(UPGRADE, HeaderValue::from_static("websocket"));
                return response.map(|_| Body::empty());
            }
            let patience = match response.headers().contains_key(CONTENT_LENGTH) {
                true => Patience { with_upstream: shared.timeout, ..patience },
                false => patience,
            };
            // The relay is outside the layer, so that the slot is freed when it gives up on a client.
            response.map(|body| relay(body, patience, |_| drop(busy)))
        }
    }
}

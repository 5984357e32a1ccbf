//! Who owns each response of the Responses API, and which replica stores it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::response::Response;
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::replicas::Url;

/// A tenant's oldest response is forgotten beyond this many.
const MOST_PER_TENANT: usize = 50_000;
const LOOKUPS_PER_TENANT: usize = 32;
const LONGEST_ID: usize = 256;
const LARGEST_DOCUMENT: usize = 32 << 20;

#[derive(Clone)]
pub struct Origin {
    pub tenant: String,
    pub partition: String,
    pub replica: Url,
}

#[derive(Clone, Default)]
pub struct StoredResponses(Arc<Mutex<Index>>);

#[derive(Default)]
struct Index {
    origins: HashMap<Arc<str>, Origin>,
    tenants: HashMap<String, Owned>,
}

struct Owned {
    oldest_first: VecDeque<Arc<str>>,
    lookups: Arc<Semaphore>,
}

impl StoredResponses {
    /// Another tenant's response is `None`, as one that does not exist is.
    pub fn find(&self, id: &str, tenant: &str) -> Option<Origin> {
        self.0.lock().unwrap().origins.get(id).filter(|origin| origin.tenant == tenant).cloned()
    }

    /// Lookups do not queue, since a cancellation must not wait for a slot. So each tenant has only so many.
    pub fn begin_lookup(&self, tenant: &str) -> Option<OwnedSemaphorePermit> {
        self.0.lock().unwrap().tenants.get(tenant)?.lookups.clone().try_acquire_owned().ok()
    }

    /// Notes the response's id as its body passes, before the client can have seen it.
    pub fn watch(&self, response: Response, origin: Origin) -> Response {
        let kind = response.headers().get("content-type");
        let is_stream = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let (stored, mut start) = (self.clone(), Some(Vec::new()));
        response.map(|body| {
            Body::new(body.inspect_frame(move |frame| {
                let (Some(bytes), Some(data)) = (&mut start, frame.data_ref()) else { return };
                bytes.extend_from_slice(data);
                let id = if is_stream { id_in_events(bytes) } else { id_in(bytes) };
                if id.is_some() || bytes.len() > LARGEST_DOCUMENT {
                    start = None;
                }
                id.into_iter().for_each(|id| stored.insert(id.into(), &origin));
            }))
        })
    }

    /// The first owner keeps an id, since some engines let a client choose it.
    fn insert(&self, id: Arc<str>, origin: &Origin) {
        let Index { origins, tenants } = &mut *self.0.lock().unwrap();
        if id.len() > LONGEST_ID || origins.contains_key(&id) {
            return;
        }
        let owned = tenants.entry(origin.tenant.clone()).or_insert_with(|| Owned {
            oldest_first: VecDeque::new(),
            lookups: Arc::new(Semaphore::new(LOOKUPS_PER_TENANT)),
        });
        if owned.oldest_first.len() == MOST_PER_TENANT {
            owned.oldest_first.pop_front().and_then(|oldest| origins.remove(&oldest));
        }
        owned.oldest_first.push_back(id.clone());
        origins.insert(id, origin.clone());
    }
}

#[derive(Deserialize)]
struct Stored {
    id: String,
}

fn id_in(json: &[u8]) -> Option<String> {
    let is_whole = json.trim_ascii_end().ends_with(b"}");
    is_whole.then(|| serde_json::from_slice::<Stored>(json).ok())?.map(|stored| stored.id)
}

/// Whole lines are removed from `bytes`, so that each is read once.
fn id_in_events(bytes: &mut Vec<u8>) -> Option<String> {
    #[derive(Deserialize)]
    struct Event {
        response: Stored,
    }
    let end = bytes.iter().rposition(|byte| b"\r\n".contains(byte))?;
    let lines = bytes.drain(..end);
    let mut data = lines
        .as_slice()
        .split(|byte| b"\r\n".contains(byte))
        .filter_map(|line| line.strip_prefix(b"data:"));
    data.find_map(|json| serde_json::from_slice::<Event>(json).ok()).map(|event| event.response.id)
}

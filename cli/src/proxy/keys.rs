//! Tenants by API key. A key is known only by its keyed hash, and is a tenant once the service has accepted it.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use aws_lc_rs::hmac::{self, HMAC_SHA256};
use http::{HeaderName, Method, Request, StatusCode};
use tower::BoxError;
use tower_fair_admission::Ticket;

use super::arguments::{Arguments, PathPattern};

/// All other keys are subtenants of this tenant, so they have one weight, one queue and one quota.
const NEW_KEYS: &str = "(new keys)";
/// At least this many of the keys that were last accepted are remembered, and at most twice as many.
const REMEMBERED: usize = 250_000;

pub struct Keys {
    header: HeaderName,
    secret: hmac::Key,
    checked_on: Vec<PathPattern>,
    accepted: Mutex<Accepted>,
}

#[derive(Default)]
struct Accepted {
    recent: HashSet<u64>,
    older: HashSet<u64>,
    /// The policy's tenants need no acceptance, so that a block holds from the first request.
    named: HashSet<String>,
}

pub struct PresentedKey {
    hash: u64,
    /// Whether a success means that the service has checked it.
    is_checked: bool,
}

impl Keys {
    pub fn new(header: HeaderName, arguments: &Arguments) -> Result<Self, BoxError> {
        let secret = match arguments.secret.as_deref() {
            Some("") => return Err("the secret is empty".into()),
            Some(secret) => hmac::Key::new(HMAC_SHA256, secret.as_bytes()),
            None => hmac::Key::generate(HMAC_SHA256, &aws_lc_rs::rand::SystemRandom::new())
                .or(Err("the system gave no random numbers"))?,
        };
        Ok(Self {
            header,
            secret,
            checked_on: arguments.key_checked_on.clone(),
            accepted: Mutex::default(),
        })
    }

    fn accepted(&self) -> MutexGuard<'_, Accepted> {
        self.accepted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It hashes the header's last word in lower case, so that other spellings of a key are no further tenants.
    /// A repeated header is no key, since the service might believe either line.
    pub fn read<B>(&self, request: &Request<B>) -> Option<PresentedKey> {
        let mut lines = request.headers().get_all(&self.header).into_iter();
        let line = lines.next().filter(|_| lines.next().is_none())?;
        let word = line.as_bytes().split(u8::is_ascii_whitespace).rfind(|it| !it.is_empty())?;
        let tag = hmac::sign(&self.secret, &word.to_ascii_lowercase());
        let is_on_path = |pattern: &PathPattern| pattern.matches(request.uri().path());
        Some(PresentedKey {
            hash: u64::from_be_bytes(*tag.as_ref().first_chunk()?),
            // Services answer a browser's preflight without looking at keys.
            is_checked: request.method() != Method::OPTIONS
                && self.checked_on.iter().any(is_on_path),
        })
    }

    pub fn ticket(&self, key: Option<&PresentedKey>) -> Ticket {
        let Some(PresentedKey { hash, .. }) = key else { return Ticket::new(NEW_KEYS) };
        let (name, accepted) = (format!("key-{hash:016x}"), self.accepted());
        match accepted.recent.contains(hash)
            || accepted.older.contains(hash)
            || accepted.named.contains(&name)
        {
            true => Ticket::new(name),
            false => Ticket::new(NEW_KEYS).subtenant(name),
        }
    }

    pub fn record(&self, key: PresentedKey, status: StatusCode) {
        let Accepted { recent, older, .. } = &mut *self.accepted();
        if status == StatusCode::UNAUTHORIZED {
            recent.remove(&key.hash);
            older.remove(&key.hash);
        } else if key.is_checked && (status.is_success() || status.is_informational()) {
            if recent.len() >= REMEMBERED {
                *older = std::mem::take(recent);
            }
            recent.insert(key.hash);
        }
    }

    pub fn set_named(&self, names: HashSet<String>) {
        self.accepted().named = names;
    }
}

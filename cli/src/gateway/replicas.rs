//! Which replica gets a request: least-loaded balancing, with outlier ejection.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

const FAILURES_TO_EJECT: u32 = 3;
const FIRST_EJECTION: Duration = Duration::from_secs(1);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);

pub type Url = Arc<str>;

/// Invariant: at least one replica is not ejected.
#[derive(Default)]
pub struct Replicas {
    list: Mutex<Vec<Replica>>,
    in_service: watch::Sender<Vec<Url>>,
}

#[derive(Clone, Default)]
struct Replica {
    url: Url,
    in_flight: Arc<AtomicUsize>,
    failures_in_a_row: u32,
    ejection: Option<Ejection>,
}

#[derive(Clone, Copy)]
struct Ejection {
    length: Duration,
    next_trial: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Served,
    Failed,
    /// It cannot be reached. No request can cause that.
    Down,
}

/// One request's place at a replica.
pub struct Place {
    pub url: Url,
    in_flight: Arc<AtomicUsize>,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.in_flight.fetch_sub(1, Relaxed);
    }
}

impl Replicas {
    /// Replicas that stay keep their counts and their health.
    pub fn set(&self, urls: &[Url]) {
        let mut list = self.list.lock().unwrap();
        let kept = |url: &Url| list.iter().find(|replica| replica.url == *url).cloned();
        let new = |url: &Url| Replica { url: url.clone(), ..Replica::default() };
        *list = urls.iter().map(|url| kept(url).unwrap_or_else(|| new(url))).collect();
        if list.iter().all(|replica| replica.ejection.is_some()) {
            list.iter_mut().for_each(|replica| replica.ejection = None);
        }
        self.announce(&list);
    }

    /// The replicas that are not ejected. Only they count towards the ceiling.
    pub fn in_service(&self) -> watch::Receiver<Vec<Url>> {
        self.in_service.subscribe()
    }

    fn announce(&self, list: &[Replica]) {
        let serving = list.iter().filter(|replica| replica.ejection.is_none());
        self.in_service.send_replace(serving.map(|replica| replica.url.clone()).collect());
    }

    pub fn contains(&self, url: &Url) -> bool {
        self.list.lock().unwrap().iter().any(|replica| replica.url == *url)
    }

    /// Takes a place at the best of the `eligible` replicas that has fewer than `limit` requests. An ejected
    /// one gets a single request as a trial now and then, and others only as a `last_resort`.
    pub fn pick(
        &self,
        limit: usize,
        last_resort: bool,
        eligible: impl Fn(&Url) -> bool,
    ) -> Option<Place> {
        let (mut list, now) = (self.list.lock().unwrap(), Instant::now());
        let ranked =
            list.iter_mut().filter(|replica| eligible(&replica.url)).filter_map(|replica| {
                let load = replica.in_flight.load(Relaxed);
                let rank = match replica.ejection {
                    Some(ejection) if ejection.next_trial <= now && load == 0 => 0,
                    None => 1,
                    Some(_) if last_resort => 2,
                    Some(_) => return None,
                };
                (load < limit).then_some(((rank, load), replica))
            });
        let (_, replica) = ranked.min_by_key(|&(order, _)| order)?;
        if let Some(ejection) = replica.ejection.as_mut().filter(|it| it.next_trial <= now) {
            ejection.length = (2 * ejection.length).min(LONGEST_EJECTION);
            ejection.next_trial = now + ejection.length;
        }
        replica.in_flight.fetch_add(1, Relaxed);
        Some(Place { url: replica.url.clone(), in_flight: replica.in_flight.clone() })
    }

    pub fn record(&self, url: &Url, outcome: Outcome) {
        let mut list = self.list.lock().unwrap();
        let has_others = list.iter().any(|other| other.url != *url && other.ejection.is_none());
        let Some(replica) = list.iter_mut().find(|replica| replica.url == *url) else { return };
        replica.failures_in_a_row = match outcome {
            Outcome::Served => 0,
            Outcome::Failed => replica.failures_in_a_row.saturating_add(1),
            Outcome::Down => FAILURES_TO_EJECT,
        };
        match (replica.ejection, replica.failures_in_a_row) {
            (Some(_), 0) => {
                tracing::info!(replica = &**url, "the engine has recovered");
                replica.ejection = None;
            }
            (None, FAILURES_TO_EJECT..) if has_others => {
                tracing::warn!(replica = &**url, "the engine is ejected until it recovers");
                let next_trial = Instant::now() + FIRST_EJECTION;
                replica.ejection = Some(Ejection { length: FIRST_EJECTION, next_trial });
            }
            _ => return,
        }
        self.announce(&list);
    }
}

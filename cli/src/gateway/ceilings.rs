//! The tasks that keep each partition's ceiling: a scraper, a controller and, in a fleet, a lease.

use std::collections::BTreeMap;

use http::HeaderValue;
use http::header::AUTHORIZATION;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower::BoxError;
use tower_fair_admission::capacity::{EngineController, Engines, Scraper};
use tower_fair_admission::{Admission, CapacityRevision, Fallback, Policy};

use super::config::Config;
use super::fleet::Membership;
use super::setup::Setup;
use super::upstream::{Upstream, uri};

pub struct Ceilings {
    feed: watch::Sender<CapacityRevision>,
    pub fleet: Option<Membership>,
    scrapers: BTreeMap<String, Scraping>,
}

struct Scraping {
    metrics_path: String,
    authorization: Option<HeaderValue>,
    _tasks: JoinSet<()>,
}

impl Ceilings {
    pub fn new(config: &Config) -> Result<Self, BoxError> {
        let fleet = config.fleet.as_ref().map(Membership::new).transpose()?;
        Ok(Self { feed: watch::Sender::default(), fleet, scrapers: BTreeMap::new() })
    }

    pub fn feed(&self) -> watch::Receiver<CapacityRevision> {
        self.feed.subscribe()
    }

    /// Whether `follow` will accept the partition under this policy.
    pub fn check(&self, name: &str, policy: &Policy) -> Result<(), BoxError> {
        match policy.fallback(name) {
            None => Err(format!("the policy has no `[partition.{name}]`").into()),
            Some(Fallback::Ceiling(_)) => Ok(()),
            Some(_) if self.fleet.is_none() => Ok(()),
            Some(_) => Err(format!(
                "in a fleet, the policy's `[partition.{name}]` needs a number as its `fallback`"
            )
            .into()),
        }
    }

    /// A partition's tasks go on, with what they have learned, unless its way of scraping has changed.
    pub fn follow(
        &mut self,
        admission: &Admission,
        config: &Config,
        setup: &Setup,
    ) -> Result<(), BoxError> {
        self.scrapers.retain(|name, running| {
            setup.upstreams.get(name).is_some_and(|new| new.authorization == running.authorization)
                && config.partition[name].metrics_path == running.metrics_path
        });
        // In a fleet, the engines' ceiling is that of all gateways together.
        let ceilings = self.fleet.as_ref().map_or(&self.feed, |fleet| &fleet.engine_ceilings);
        for (name, upstream) in &setup.upstreams {
            if !self.scrapers.contains_key(name) {
                let (engines, metrics_path) =
                    (Engines::new(), config.partition[name].metrics_path.clone());
                let control = admission.control(
                    name,
                    EngineController::new(engines.clone()),
                    ceilings.clone(),
                )?;
                let mut tasks = scrape(upstream, engines, metrics_path.clone());
                tasks.spawn(control);
                let authorization = upstream.authorization.clone();
                self.scrapers
                    .insert(name.clone(), Scraping { metrics_path, authorization, _tasks: tasks });
            }
        }
        self.fleet.as_mut().map_or(Ok(()), |fleet| fleet.follow(admission, config, &self.feed))
    }
}

fn scrape(upstream: &Upstream, engines: Engines, path: String) -> JoinSet<()> {
    let keys = upstream.authorization.iter().cloned();
    let scraper =
        keys.fold(Scraper::new(engines), |scraper, key| scraper.header(AUTHORIZATION, key));
    let (mut in_service, urls) = (upstream.replicas.in_service(), watch::Sender::default());
    let mut tasks = JoinSet::from_iter([scraper.run(urls.subscribe())]);
    tasks.spawn(async move {
        in_service.mark_changed();
        while in_service.changed().await.is_ok() {
            urls.send_replace(in_service.borrow().iter().flat_map(|url| uri(url, &path)).collect());
        }
    });
    tasks
}

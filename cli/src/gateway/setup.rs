//! The keys, models and replicas in force, and how a reload replaces them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arc_swap::ArcSwap;
use tower::BoxError;
use tower_fair_admission::{Admission, Policy};

use super::ceilings::Ceilings;
use super::config::Config;
use super::upstream::{self, HttpClient, Upstream};

#[derive(Default)]
pub struct Setup {
    /// The tenant of each key.
    pub keys: HashMap<String, String>,
    /// The partition of each model.
    pub models: BTreeMap<String, String>,
    pub upstreams: BTreeMap<String, Arc<Upstream>>,
}

pub type Current = Arc<ArcSwap<Setup>>;

/// Dropping it stops the tasks that keep the ceilings.
pub struct Installer {
    pub admission: Admission,
    pub current: Current,
    pub ceilings: Ceilings,
    client: HttpClient,
}

impl Installer {
    pub fn new(config: &Config, policy: Policy) -> Result<Self, BoxError> {
        let ceilings = Ceilings::new(config)?;
        let admission = Admission::with_feed(policy.clone(), ceilings.feed())?;
        let mut installer =
            Self { admission, current: Current::default(), ceilings, client: upstream::client()? };
        installer.install(config, policy)?;
        Ok(installer)
    }

    /// Everything is checked before anything changes, so that a bad file keeps the running set-up.
    pub fn install(&mut self, config: &Config, policy: Policy) -> Result<(), BoxError> {
        let (running, mut setup) =
            (self.current.load(), Setup { keys: config.keys.clone(), ..Setup::default() });
        for (name, partition) in &config.partition {
            self.ceilings.check(name, &policy)?;
            let replicas =
                running.upstreams.get(name).map(|old| old.replicas.clone()).unwrap_or_default();
            setup.upstreams.insert(
                name.clone(),
                Upstream::new(partition, replicas, self.client.clone())?.into(),
            );
            setup.models.extend(partition.models.iter().map(|model| (model.clone(), name.clone())));
        }
        self.admission.reconfigure(policy)?;

        setup.upstreams.values().for_each(|upstream| upstream.replicas.set(&upstream.urls));
        let setup = Arc::new(setup);
        self.current.store(setup.clone());
        self.ceilings.follow(&self.admission, config, &setup)
    }
}

//! The `[fleet]` section: several gateways before the same engines share one ceiling and one policy.

use std::collections::BTreeMap;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tower::BoxError;
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{Admission, CapacityRevision};

use super::config::{self, Config};

pub struct Membership {
    fleet: Fleet,
    pub engine_ceilings: watch::Sender<CapacityRevision>,
    leases: BTreeMap<String, JoinSet<()>>,
}

impl Membership {
    pub fn new(settings: &config::Fleet) -> Result<Self, BoxError> {
        let fleet = Fleet::with_seeds(&settings.urls, &settings.name)?;
        Ok(Self { fleet, engine_ceilings: watch::Sender::default(), leases: BTreeMap::new() })
    }

    pub fn follow(
        &mut self,
        admission: &Admission,
        config: &Config,
        feed: &watch::Sender<CapacityRevision>,
    ) -> Result<(), BoxError> {
        self.leases.retain(|name, _| config.partition.contains_key(name));
        for name in config.partition.keys() {
            if !self.leases.contains_key(name) {
                let ceiling =
                    FleetCeiling::from_policy(name).follow(self.engine_ceilings.subscribe());
                let lease = self.fleet.join(admission, ceiling, feed.clone())?;
                self.leases.insert(name.clone(), JoinSet::from_iter([lease]));
            }
        }
        Ok(())
    }

    /// Completes once a closed admission has drained, and its leases have been given back.
    pub async fn left(self) {
        for lease in self.leases.into_values() {
            lease.join_all().await;
        }
    }
}

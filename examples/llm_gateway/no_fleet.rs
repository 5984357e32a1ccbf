//! Takes the place of `fleet.rs` in a build without the feature `fleet`.

use tokio::sync::watch::Sender;
use tower::BoxError;
use tower_fair_admission::{Admission, CapacityRevision};

use super::config::{Config, Fleet};

pub struct Membership {
    pub engine_ceilings: Sender<CapacityRevision>,
    never: std::convert::Infallible,
}

impl Membership {
    pub fn new(_: &Fleet) -> Result<Self, BoxError> {
        Err("`[fleet]` needs a gateway that is built with the feature `fleet`".into())
    }

    pub fn follow(
        &mut self,
        _: &Admission,
        _: &Config,
        _: &Sender<CapacityRevision>,
    ) -> Result<(), BoxError> {
        match self.never {}
    }

    pub async fn left(self) {}
}

//! One app behind each of the limits that someone who does not know its capacity might choose.

use axum::Router;
use axum::http::HeaderName;
use tower::Layer;
use tower::limit::ConcurrencyLimit;
use tower_acc::{ConcurrencyLimitLayer, Gradient2};
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor};

#[derive(Clone, Copy)]
pub enum Limit {
    None,
    Fixed(usize),
    TowerAcc,
    Auto,
}

impl Limit {
    /// `good` is the best fixed limit.
    pub fn all(good: usize) -> [Self; 5] {
        [Self::None, Self::Fixed(good), Self::Fixed(32 * good), Self::TowerAcc, Self::Auto]
    }

    pub fn name(self) -> String {
        match self {
            Self::None => "no limit".into(),
            Self::Fixed(limit) => format!("ConcurrencyLimit({limit})"),
            Self::TowerAcc => "tower-acc Gradient2".into(),
            Self::Auto => "Admission::auto()".into(),
        }
    }

    pub fn around(self, app: Router) -> Router {
        match self {
            Self::None => app,
            Self::Fixed(limit) => Router::new().fallback_service(ConcurrencyLimit::new(app, limit)),
            Self::TowerAcc => Router::new()
                .fallback_service(ConcurrencyLimitLayer::new(Gradient2::default()).layer(app)),
            Self::Auto => {
                let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
                app.layer(FairAdmissionLayer::new(Admission::auto(), tenants).http())
            }
        }
    }
}

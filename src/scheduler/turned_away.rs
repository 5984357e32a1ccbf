//! Demand that no queue shows: requests that were shed, or timed out at once. It is counted only for a
//! fleet, where a replica that sheds could otherwise never ask for more than it has.

use super::Scheduler;
use super::survey::TenantReport;
use super::tenants::Standing;
use crate::name::Name;

const MOST_TENANTS: usize = 256;

impl Scheduler {
    pub(super) fn note_turned_away(
        &mut self,
        name: &Name,
        standing: Standing,
        group: Option<&Name>,
    ) {
        let Some(mut tenants) = self.turned_away.take() else { return };
        if let Some(report) = tenants.get_mut(name) {
            report.turned_away += 1;
        } else if tenants.len() < MOST_TENANTS {
            let report = self.report_terms(name, standing, group);
            tenants.insert(name.clone(), TenantReport { turned_away: 1, ..report });
        }
        self.turned_away = Some(tenants);
    }

    /// Those since the last call. The first call starts the count.
    #[cfg(feature = "fleet")]
    pub(crate) fn take_turned_away(&mut self) -> crate::name::NameMap<TenantReport> {
        self.turned_away.replace(Default::default()).unwrap_or_default()
    }
}

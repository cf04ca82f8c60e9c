//! A provider that replaces unhealthy instances would replace one that reboots, or whose proxy is out
//! of service, volumes and all. So its checks are suspended meanwhile.

use shared::ids::GroupName;
use shared::provider::HealthChecks;
use shared::units::Period;
use shared::upkeep::Reason;

use super::Round;
use crate::fleet::{Duty, Node, Suspension, Tenure};
use crate::observed::Observed;

/// Twice what a load balancer of AWS takes, by default, to find a target healthy again.
const RECOVERY: Period = Period::seconds(300);

pub(super) fn may_replace(observed: &Observed, tenure: &Tenure) -> bool {
    let group = observed.groups.get(&tenure.group).filter(|_| tenure.instance.is_some());
    group
        .and_then(|it| it.inventory.as_ref())
        .is_some_and(|it| it.health_checks == Some(HealthChecks::Active))
}

impl Round<'_, '_> {
    pub(super) fn review_health_checks(&mut self, name: &GroupName) {
        let (fleet, now) = (&*self.step.fleet, self.step.now.moment);
        let Some(checks) =
            self.step.observed.groups[name].settled().and_then(|it| it.health_checks)
        else {
            return;
        };
        let looks_sick = |node: &Node| {
            let tenure = fleet.tenure_of(node);
            // A host that stays away is the provider's to replace after all.
            let is_gone = tenure.is_parked
                || tenure
                    .lost_since
                    .is_some_and(|since| since + fleet.group_spec(name).deadline <= now);
            (!is_gone && (node.duty == Duty::OutOfService || tenure.absence.is_some()))
                || tenure.removal.as_ref().is_some_and(|it| it.reason == Reason::Reboot)
        };
        let is_needed = fleet.nodes_in(name).any(|node| looks_sick(node));
        let suspension = match (fleet.group(name).suspension, checks) {
            // Someone else has suspended them, and is left to resume them.
            (None, HealthChecks::Suspended) => None,
            _ if is_needed => Some(Suspension::Needed),
            (None, _) | (Some(_), HealthChecks::Active) => None,
            (Some(Suspension::Needed), _) => Some(Suspension::Until(now + RECOVERY)),
            (Some(Suspension::Until(end)), _) if now < end => Some(Suspension::Until(end)),
            (Some(_), _) => Some(Suspension::Ending),
        };
        self.step.fleet.edit_group(name, |group| group.suspension = suspension);
    }
}

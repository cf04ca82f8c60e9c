//! A provider that replaces unhealthy instances would replace one that reboots, or whose proxy is out
//! of service, volumes and all. So its checks are suspended meanwhile.

use shared::api::upkeep::Reason;
use shared::base::ids::GroupName;
use shared::base::units::Period;
use shared::wire::provider::HealthChecks;
use state::observed::Observed;
use state::records::{Duty, Node, NodeUpkeep, Suspension};

use crate::step::Step;

/// Twice what a load balancer of AWS takes, by default, to find a target healthy again.
const RECOVERY: Period = Period::seconds(300);

/// Also while the provider has yet to answer a new leader.
pub(super) fn may_replace(observed: &Observed, upkeep: &NodeUpkeep) -> bool {
    let inventory = observed.groups.get(&upkeep.group).and_then(|it| it.inventory.as_ref());
    upkeep.instance.is_some()
        && inventory.is_none_or(|it| it.health_checks == Some(HealthChecks::Active))
}

pub(super) fn review_health_checks(step: &mut Step, name: &GroupName) {
    let (fleet, now) = (&*step.fleet, step.now.moment);
    let Some(checks) = step.observed.groups[name].settled().and_then(|it| it.health_checks) else {
        return;
    };
    let looks_sick = |node: &Node| {
        let upkeep = fleet.upkeep_of(node);
        // A host that stays away is the provider's to replace after all.
        let is_gone = upkeep.is_parked
            || upkeep
                .lost_since
                .is_some_and(|since| since + fleet.group_spec(name).deadline <= now);
        (!is_gone && (node.duty == Duty::OutOfService || upkeep.absence.is_some()))
            || upkeep.removal.as_ref().is_some_and(|it| it.reason == Reason::Reboot)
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
    step.fleet.edit_group(name, |group| group.suspension = suspension);
}

//! The calls that would bring a provider in line with what is stored. Each follows from an intent
//! that is committed already, and is due until the provider's own list shows it done.

use shared::api::upkeep::Reason;
use shared::base::ids::GroupName;
use shared::wire::provider::{Call, HealthChecks, InstanceId, InstanceState};
use state::fleet::Fleet;
use state::observed::{GroupView, Observed};
use state::records::{RemovalPhase, Suspension};

use super::instance_counts::{InstanceCounts, stays_attached};
use super::launches::has_unknown_newcomer;

/// Those that may exist without being in the provider's group.
pub fn known_instances(fleet: &Fleet, group: &GroupName) -> Vec<InstanceId> {
    let bound = fleet
        .upkeeps()
        .filter(|upkeep| upkeep.group == *group)
        .filter_map(|upkeep| upkeep.instance.clone());
    bound.chain(fleet.group(group).to_terminate.keys().cloned()).collect()
}

pub fn calls_due(fleet: &Fleet, observed: &Observed, name: &GroupName) -> Vec<Call> {
    let Some(view) = observed.groups.get(name).filter(|view| view.problem.is_none()) else {
        return Vec::new();
    };
    let (group, mut calls) = (fleet.group(name), Vec::new());
    for upkeep in fleet
        .active_upkeeps()
        .filter(|upkeep| upkeep.group == *name && upkeep.reason() != Some(Reason::Reboot))
    {
        let Some((phase, listed)) =
            upkeep.phase().zip(upkeep.instance.as_ref().and_then(|id| view.instance(id)))
        else {
            continue;
        };
        let instance = listed.id.clone();
        calls.extend(match (phase, listed.state) {
            (RemovalPhase::Detached, InstanceState::Attached)
                if group.launch.is_some() && !stays_attached(fleet, observed, upkeep) =>
            {
                Some(Call::Detach { instance })
            }
            (RemovalPhase::Ready, _) if !view.prepared.contains(&instance) => {
                Some(Call::PreDrain { instance })
            }
            (RemovalPhase::Terminating { shrink }, _) => terminate(view, &instance, shrink),
            (RemovalPhase::Reattaching, InstanceState::Detached) => Some(Call::Attach { instance }),
            _ => None,
        });
    }
    calls.extend(
        match (group.suspension, view.inventory.as_ref().and_then(|it| it.health_checks)) {
            (Some(Suspension::Needed), Some(HealthChecks::Active)) => {
                Some(Call::SuspendHealthChecks)
            }
            (Some(Suspension::Ending), Some(HealthChecks::Suspended)) => {
                Some(Call::ResumeHealthChecks)
            }
            _ => None,
        },
    );
    if !group.to_terminate.is_empty()
        && group.launch.as_ref().is_none_or(|launch| !has_unknown_newcomer(fleet, launch))
    {
        calls.extend(
            group
                .to_terminate
                .iter()
                .filter_map(|(instance, shrink)| terminate(view, instance, *shrink)),
        );
    }
    if let Some((launch, inventory)) = group.launch.as_ref().zip(view.inventory.as_ref()) {
        let desired = InstanceCounts::of(fleet, observed, name, inventory).goal(launch);
        calls.extend((desired != inventory.desired).then_some(Call::Resize { desired }));
    }
    calls
}

fn terminate(view: &GroupView, id: &InstanceId, shrink: bool) -> Option<Call> {
    let is_due = view.instance(id)?.state != InstanceState::Terminating;
    is_due.then(|| Call::Terminate { instance: id.clone(), shrink })
}

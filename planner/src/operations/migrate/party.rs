//! Services that share volumes move together:
//!
//! each first copy → those without requests stop → one queue for the others → they stop → each last
//! copy → all volumes change their owner in one commit

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::base::ids::ServiceName;
use state::fleet::Fleet;
use state::records::{Gates, Migration, MigrationStep, Operation, Phase, Service};

use crate::handover::JointStop;

/// Those with replicas, or that could have some.
pub(crate) fn members<'a>(fleet: &'a Fleet, name: &ServiceName) -> Vec<&'a Arc<Service>> {
    let party = fleet.party_of(name).into_iter().filter_map(|it| fleet.service(&it));
    party.filter(|it| it.spec.job.is_none()).collect()
}

pub(super) fn names(members: &[&Arc<Service>]) -> BTreeSet<ServiceName> {
    members.iter().map(|it| it.name().clone()).collect()
}

/// The present migration, and the others of its party.
pub(super) fn migrations(gates: &Gates) -> impl Iterator<Item = &Migration> {
    let party = gates.migration.as_ref().map(|it| &it.party).filter(|it| !it.is_empty());
    gates
        .migration
        .iter()
        .chain(gates.later_migrations.iter().filter(move |it| Some(&it.party) == party))
}

pub(crate) fn joint_stop(operation: &Operation, name: &ServiceName) -> Option<JointStop> {
    let gates = Some(&operation.gates).filter(|it| it.stopped.contains(name))?;
    Some(match &gates.migration {
        Some(it) if gates.queue_leader.as_ref() == Some(name) => JointStop::Leads(it.party.clone()),
        _ => JointStop::Follows,
    })
}

/// Gives the turn to one that is behind the present migration. Returns false if there is none.
pub(super) fn pass_turn(gates: &mut Gates) -> bool {
    let Some(present) = gates.migration.as_mut() else { return false };
    let is_waiting = matches!(present.step, MigrationStep::Stopping | MigrationStep::Verified);
    let is_behind = |it: &&mut Migration| it.party == present.party && it.step < present.step;
    let next = gates.later_migrations.iter_mut().find(is_behind);
    next.filter(|_| is_waiting && !present.party.is_empty())
        .map(|it| std::mem::swap(present, it))
        .is_some()
}

pub(super) fn has_stopped(fleet: &Fleet, gates: &Gates, party: &BTreeSet<ServiceName>) -> bool {
    party.iter().all(|name| gates.stopped.contains(name) && is_gone(fleet, name))
}

fn is_gone(fleet: &Fleet, name: &ServiceName) -> bool {
    fleet.replicas_of(name).all(|it| it.phase == Phase::Gone)
}

/// A worker may take all of its `stop_grace`, and no request is to wait through that.
pub(super) fn stop_next(fleet: &Fleet, gates: &mut Gates, party: &BTreeSet<ServiceName>) {
    if let Some(leader) = &gates.queue_leader {
        if fleet.replicas_of(leader).all(|it| it.phase.is_retiring()) {
            gates.stopped.clone_from(party);
        }
        return;
    }
    let has_requests = |name: &&ServiceName| {
        fleet.service(name).is_some_and(|it| fleet.is_proxied(it))
            && fleet.replicas_of(name).any(|it| it.exposed && it.phase.is_rendered())
    };
    let (serving, others): (Vec<_>, Vec<_>) = party.iter().partition(has_requests);
    gates.stopped.extend(others.iter().copied().cloned());
    if others.iter().all(|it| is_gone(fleet, it)) {
        gates.queue_leader = serving.first().copied().cloned();
        gates.stopped.extend(gates.queue_leader.clone());
    }
}

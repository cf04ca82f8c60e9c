//! What an operation on nodes or volumes waits for, beside the services that it holds.

use std::collections::BTreeSet;

use shared::api::plan::Mode;
use shared::api::status::{Failure, VolumeState};
use shared::base::ids::ServiceName;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Admission, Operation, Phase, Stage, Target, Volume};

use super::Step;

/// The services that it does not hold, and whose steps on its nodes it waits for.
pub fn watched<'a>(fleet: &'a Fleet, operation: &Operation) -> BTreeSet<&'a ServiceName> {
    let watches = match operation.mode {
        Mode::Uncordon | Mode::Label => true,
        Mode::Drain => matches!(operation.stage, Stage::Vacating(_)) || operation.failure.is_some(),
        _ => false,
    };
    let nodes = operation.previous.nodes.keys().filter(|_| watches);
    let held = |name: &&ServiceName| operation.previous.services.contains_key(*name);
    nodes.flat_map(|node| fleet.services_on(*node)).filter(|name| !held(name)).collect()
}

/// Whether the last process that this step of a drain stops is gone.
pub fn has_vacated(fleet: &Fleet, operation: &Operation, admission: Admission) -> bool {
    let replicas = operation.previous.nodes.keys().flat_map(|node| fleet.replicas_on(*node));
    (admission < Admission::Emptied || awaited_run(fleet, operation).is_none())
        && replicas.filter(|replica| replica.phase != Phase::Gone).all(|replica| {
            admission < Admission::Emptied
                && fleet.service(&replica.service).is_some_and(|service| !admission.stops(service))
        })
}

/// A drain lets runs finish. Each has its own time limit.
pub fn awaited_run(fleet: &Fleet, operation: &Operation) -> Option<String> {
    let nodes =
        operation.previous.nodes.keys().filter(|_| matches!(operation.stage, Stage::Vacating(_)));
    let task = nodes.flat_map(|node| fleet.tasks_on(*node)).next()?;
    Some(format!("run {0} of {1} to end, or `tidewall job stop {0}`", task.id, task.service))
}

/// A drain can neither finish nor be taken back once its node is lost.
pub fn lost_node(step: &Step, operation: &Operation) -> Option<Failure> {
    let mut nodes = operation.previous.nodes.keys().filter(|_| operation.mode == Mode::Drain);
    let name = step.fleet.node_name(*nodes.find(|node| step.observed.node(**node).lost)?);
    Some(Failure::because(format!("{name} was lost before its last process was seen to end")))
}

pub fn confirm_purges(step: &mut Step) {
    let gone = step.fleet.purging_volumes().filter(|volume| {
        let report = step.observed.node(volume.node).report();
        step.fleet.node(volume.node).is_none()
            || report.is_some_and(|report| report.host.purged.contains(&volume.stored_as()))
    });
    for volume in gone.cloned().collect::<Vec<_>>() {
        let operation = step
            .fleet
            .operation_on(&Target::Volume(volume.id.clone()))
            .map(|operation| operation.id);
        let message = format!("{} is purged from {}", volume.id, step.fleet.node_name(volume.node));
        step.fleet.log(step.now, operation, message);
        step.fleet.forget_volume(volume.id);
    }
}

pub fn awaited_purge(fleet: &Fleet, observed: &Observed, operation: &Operation) -> Option<String> {
    let volume = operation.targets.iter().find_map(|target| match target {
        Target::Volume(id) => fleet.volume(id).filter(|volume| volume.purging),
        _ => None,
    })?;
    let (node, view) = (fleet.node_name(volume.node), observed.node(volume.node));
    let why = view.trouble(&node).or_else(|| view.report()?.host.purge_problem.clone());
    Some(format!(
        "{node} to delete {}{}",
        volume.id,
        why.map(|why| format!(" ({why})")).unwrap_or_default()
    ))
}

/// Drops each old name that no definition, replica or roll-back has any more.
pub fn finish_renames(step: &mut Step) {
    let fleet = &*step.fleet;
    let is_needed = |old: &&Volume| {
        let mut runs = fleet.service(&old.id.service).into_iter().flat_map(|it| it.runs());
        let mut services = [Some(&old.id), old.renamed_to.as_ref()].into_iter().flatten();
        (old.id.copy.is_none() && runs.any(|run| run.volumes.contains_key(&old.id.name)))
            || fleet.volume_state(old) == VolumeState::InUse
            || services.any(|id| fleet.operation_on_service(&id.service).is_some())
    };
    for old in fleet.renamed_volumes().filter(|it| !is_needed(it)).cloned().collect::<Vec<_>>() {
        step.fleet.forget_volume(old.id);
    }
}

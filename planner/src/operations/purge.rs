//! `volume purge`, which deletes a volume's data.

use std::collections::BTreeMap;

use shared::api::plan::{BlockerCode, Change, ChangeKind};
use shared::api::status::{Failure, VolumeState};
use shared::base::units::Now;
use shared::wire::{Problem, ProblemCode};
use state::fleet::{Fleet, bad_request};
use state::observed::Observed;
use state::records::{Operation, Target, Volume};

use super::{Kind, runner};
use crate::proposal::blockers::in_progress;
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;
use crate::proposal::{Proposer, edits};
use crate::step::Step;

pub(super) fn propose(proposer: &mut Proposer, names: &[String]) -> Result<(), Problem> {
    if names.is_empty() {
        return Err(bad_request("name at least one volume"));
    }
    let mut chosen = BTreeMap::new();
    for name in names {
        let prefix = format!("{}/", name.trim_end_matches('/'));
        let mut named = proposer
            .fleet
            .volumes()
            .filter(|volume| format!("{}/", volume.id).starts_with(&prefix))
            .peekable();
        if named.peek().is_none() {
            let name = shared::base::text::quoted(name);
            return Err(Problem::new(
                ProblemCode::NotFound,
                format_args!("there is no volume {name}; `tidewall volume ls` lists them"),
            ));
        }
        chosen.extend(named.map(|volume| (&volume.id, volume)));
    }
    for volume in chosen.values() {
        check_purge(proposer, volume);
    }
    proposer.drafts.own = Some(Box::new(PurgeDraft(chosen.into_values().cloned().collect())));
    Ok(())
}

fn check_purge(proposer: &mut Proposer, volume: &Volume) {
    let (fleet, id) = (proposer.fleet, &volume.id);
    let state = fleet.volume_state(volume);
    let shares_folder = |it: &&Volume| {
        it.id != *id && it.stored_as() == volume.stored_as() && fleet.twin_of(volume) != Some(it)
    };
    if let Some(borrower) = fleet.borrower_of(id).filter(|_| state == VolumeState::InUse) {
        let message =
            format!("{} shares {id}; first remove it, or the volume's key", borrower.name());
        proposer.block(BlockerCode::VolumeInUse, id, message);
    } else if state == VolumeState::InUse {
        let message = format!(
            "{}/{} uses {id}; first remove the service, the slot or the volume's key",
            id.service, id.slot
        );
        proposer.block(BlockerCode::VolumeInUse, id, message);
    } else if let Some(twin) =
        fleet.twin_of(volume).filter(|_| volume.renamed_to.is_some() && state != VolumeState::Lost)
    {
        proposer.block(
            BlockerCode::VolumeInUse,
            id,
            format!("{id} has been renamed to {}", twin.id),
        );
    } else if let Some(other) = fleet.volumes_on(volume.node).find(shares_folder) {
        proposer.block(BlockerCode::VolumeInUse, id, format!("{id} is the data of {}", other.id));
    } else if state == VolumeState::Lost {
        // No roll-back can use it, and the operation may be waiting for this very purge.
    } else if let Some(first) = fleet.operation_on_service(&id.service) {
        proposer.block(
            BlockerCode::OperationInProgress,
            id,
            in_progress(fleet, first, &Target::Service(id.service.clone())),
        );
    } else if !proposer.observed.node(volume.node).answers() {
        proposer.block(
            BlockerCode::NodeLost,
            id,
            format!("{id} is on {}, which does not answer", fleet.node_name(volume.node)),
        );
    }
}

struct PurgeDraft(Vec<Volume>);

impl OwnDraft for PurgeDraft {
    fn targets(&self) -> Vec<Target> {
        self.0.iter().map(|volume| Target::Volume(volume.id.clone())).collect()
    }

    fn changes(&self, fleet: &Fleet) -> Vec<Change> {
        let change = |volume: &Volume| {
            let edits = edits::between(edits::of_volume(fleet, volume), Default::default());
            Change { kind: ChangeKind::Remove, ..update(Target::Volume(volume.id.clone()), edits) }
        };
        self.0.iter().map(change).collect()
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, _: &mut Operation, _: Now) {
        for volume in self.0 {
            // Purging a new name while the old one is still known takes the rename back.
            if let Some(old) = fleet.twin_of(&volume).filter(|it| it.renamed_to.is_some()).cloned()
            {
                fleet.set_volume(Volume { renamed_to: None, ..old });
                fleet.forget_volume(volume.id);
            } else if volume.host_path.is_some() || fleet.node(volume.node).is_none() {
                fleet.forget_volume(volume.id);
            } else {
                fleet.set_volume(Volume { purging: true, ..volume });
            }
        }
    }
}

pub(super) struct Purge;

impl Kind for Purge {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::end_unfinished(step, operation, failure);
    }

    fn awaited_cleanup(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        operation: &Operation,
    ) -> Option<String> {
        let volume = operation.targets.iter().find_map(|target| {
            let Target::Volume(id) = target else { return None };
            fleet.volume(id).filter(|volume| volume.purging)
        })?;
        let (node, view) = (fleet.node_name(volume.node), observed.node(volume.node));
        let why = view.trouble(&node).or_else(|| view.report()?.host.purge_problem.clone());
        Some(format!(
            "{node} to delete {}{}",
            volume.id,
            why.map(|why| format!(" ({why})")).unwrap_or_default()
        ))
    }
}

/// Forgets each volume whose node has deleted it, or is gone.
pub(crate) fn confirm_purges(step: &mut Step) {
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

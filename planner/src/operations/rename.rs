//! `volume rename`. The data has both names until nothing needs the old one.

use std::collections::BTreeSet;

use shared::api::plan::{BlockerCode, Change, Edit};
use shared::api::status::{Failure, VolumeState};
use shared::base::ids::Slot;
use shared::base::units::Now;
use shared::spec::volume::VolumeId;
use shared::wire::node::Feature;
use shared::wire::{Problem, ProblemCode};
use state::fleet::{Fleet, bad_request};
use state::records::{Operation, Target, Volume};

use super::{Kind, runner};
use crate::proposal::Proposer;
use crate::proposal::blockers::{blocker, in_progress};
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;
use crate::step::Step;

pub(super) fn propose(
    proposer: &mut Proposer,
    from: &VolumeId,
    to: &VolumeId,
) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    let old = fleet.volume(from).ok_or_else(|| {
        Problem::new(
            ProblemCode::NotFound,
            format_args!("there is no volume {from}; `tidewall volume ls` lists them"),
        )
    })?;
    if old.renamed_to.as_ref() == Some(to) {
        return Ok(());
    } else if to.copy.is_some() || to.slot == Slot(0) {
        return Err(bad_request(format_args!("{to} is not a name that a slot's volume can have")));
    } else if fleet.volume(to).is_some() {
        return Err(bad_request(format_args!("{to} exists; purge or rename it first")));
    }
    let node = fleet.node_name(old.node);
    let obstacle = match fleet.node(old.node) {
        None => Some(format!("{from} was on {node}, which has been removed")),
        _ if let Some(borrower) = fleet.borrower_of(from) => {
            Some(format!("{} shares {from}; first take the volume out of that", borrower.name()))
        }
        _ if old.purging => Some(format!("{from} is being purged")),
        _ if old.host_path.is_some() => Some(format!(
            "{from} is the host's own folder; give the new name that `host_path`, and apply with `--start-empty`"
        )),
        _ if fleet
            .service(&to.service)
            .and_then(|it| it.home_of(to.slot))
            .is_some_and(|home| home != old.node) =>
        {
            Some(format!("{from} is on {node}, and {}/{} is not", to.service, to.slot))
        }
        _ => fleet
            .twin_of(old)
            .map(|twin| format!("{from} is still known as {} too; apply the file first", twin.id)),
    };
    proposer
        .blockers
        .extend(obstacle.map(|why| blocker(BlockerCode::VolumeUnavailable, from, why)));
    if fleet.node(old.node).is_some_and(|it| !it.features.contains(&Feature::RenamedVolumes)) {
        proposer.block(
            BlockerCode::AgentTooOld,
            from,
            format!("a rename needs a newer agent; upgrade Tidewall on {node} first"),
        );
    }
    for name in BTreeSet::from([&from.service, &to.service]) {
        if let Some(first) = fleet.operation_on_service(name) {
            proposer.block(
                BlockerCode::OperationInProgress,
                from,
                in_progress(fleet, first, &Target::Service(name.clone())),
            );
        }
    }
    let new = Volume {
        id: to.clone(),
        folder: fleet.next_folder(to),
        origin: Some(old.stored_as()),
        left_by: None,
        ..old.clone()
    };
    let old = Volume { renamed_to: Some(to.clone()), ..old.clone() };
    proposer.drafts.own = Some(Box::new(RenameDraft { old, new }));
    Ok(())
}

struct RenameDraft {
    old: Volume,
    new: Volume,
}

impl OwnDraft for RenameDraft {
    fn targets(&self) -> Vec<Target> {
        vec![Target::Volume(self.old.id.clone()), Target::Volume(self.new.id.clone())]
    }

    fn changes(&self, _: &Fleet) -> Vec<Change> {
        let [from, to] = [&self.old, &self.new].map(|volume| Some(volume.id.to_string()));
        vec![update(
            Target::Volume(self.old.id.clone()),
            vec![Edit { key: "name".into(), from, to }],
        )]
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, _: &mut Operation, _: Now) {
        fleet.set_volume(self.old);
        fleet.set_volume(self.new);
    }
}

pub(super) struct Rename;

impl Kind for Rename {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::end_unfinished(step, operation, failure);
    }
}

/// Drops each old name that no definition, replica or roll-back has any more.
pub(crate) fn finish_renames(step: &mut Step) {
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

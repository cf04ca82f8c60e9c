//! No plan leaves a service on empty data unasked, or spreads its clients over several sets.

use shared::api::plan::{Blocker, BlockerCode, ChangeKind, Intent};
use shared::api::status::VolumeState;
use shared::base::ids::VolumeName;
use shared::fleet_file::FleetFile;
use shared::spec::service::{Count, Role};
use shared::spec::volume::{MountPath, VolumeId};
use state::records::{DataOrigin, Operation, Service, Target, Volume};

use super::blockers::blocker;
use super::drafts::{Draft, Rules};
use super::{DraftSource, Proposer};

pub(crate) fn check_data(proposer: &mut Proposer) {
    let redefined = proposer.drafts.services.iter().filter(|it| it.kind != ChangeKind::Move);
    let mut found = Vec::new();
    for draft in redefined.filter(|it| !it.new.leaving && it.new.spec.job.is_none()) {
        match proposer.source {
            DraftSource::File { start_empty: false, .. } => {
                found.extend(renamed(proposer, draft).or_else(|| relocated(proposer, draft)))
            }
            DraftSource::History => found.extend(stale(proposer, draft)),
            DraftSource::File { start_empty: true, .. } | DraftSource::Present => {}
        }
        if let DraftSource::File { file, .. } = proposer.source {
            found.extend(unlisted(draft, file));
        }
        if draft.new.has_slot_volumes() {
            found.extend(split(draft));
            found.extend(obstacle_to_takeover(proposer, draft, proposer.drafts.rules));
            found.extend(being_attached(proposer, draft));
            found.extend(unclear_hook(draft, proposer.drafts.rules));
            found.extend(shared_with_twin(proposer, draft, proposer.drafts.rules));
        }
    }
    proposer.blockers.extend(found);
}

/// The new volumes that get what a running container has at their paths.
fn image_volumes_taken_over(proposer: &Proposer, draft: &Draft) -> impl Iterator<Item = VolumeId> {
    let reported = draft
        .old_slots()
        .iter()
        .flat_map(|slot| proposer.observed.image_volumes_of(draft.new.name(), *slot));
    reported.filter(|it| !it.is_left).filter_map(|it| proposer.fleet.heir_of(&draft.new, it))
}

fn obstacle_to_takeover(proposer: &Proposer, draft: &Draft, rules: Rules) -> Option<Blocker> {
    let reported = draft
        .old_slots()
        .iter()
        .flat_map(|slot| proposer.observed.image_volumes_of(draft.new.name(), *slot));
    if let Some(problem) = reported
        .filter(|it| proposer.fleet.heir_of(&draft.new, it).is_some())
        .find_map(|it| it.problem.clone())
    {
        return Some(blocker(BlockerCode::VolumeUnavailable, draft.new.name(), problem));
    }
    let id = image_volumes_taken_over(proposer, draft).next().filter(|_| draft.runs_hook(rules))?;
    let message = format!(
        "{id} gets its data only once the container has stopped, so `before_deploy` would find it empty. Add the volume in an apply without that"
    );
    Some(blocker(BlockerCode::DataLeftBehind, draft.new.name(), message))
}

/// As it will be.
fn planned<'a>(proposer: &'a Proposer, volume: &Volume) -> Option<&'a Service> {
    let name = &volume.id.service;
    let service = proposer
        .drafts
        .service(name)
        .map(|it| &it.new)
        .or(proposer.fleet.service(name).map(|it| &**it));
    service.filter(|it| !it.leaving)
}

fn will_be_named(proposer: &Proposer, volume: &Volume) -> bool {
    planned(proposer, volume).is_some_and(|it| it.spec.run.volumes.contains_key(&volume.id.name))
}

/// Whether the service of this volume is one that the new service seems to take the place of.
fn is_succeeded_by(proposer: &Proposer, volume: &Volume, new: &Service) -> bool {
    let name = &volume.id.service;
    let switches = |user: &Draft| {
        let uses = &user.new.spec.run.uses;
        uses.contains(new.name())
            && !uses.contains(name)
            && user.old.as_ref().is_some_and(|old| old.spec.run.uses.contains(name))
    };
    match proposer.fleet.service(name) {
        None => {
            new.spec.run.volumes.contains_key(&volume.id.name)
                && volume.left_by.as_ref().is_none_or(|it| *it == new.project)
        }
        Some(old) => {
            old.project == new.project
                && (planned(proposer, volume).is_none()
                    || proposer.drafts.services.iter().any(switches))
        }
    }
}

/// The slot would start empty, ahead of its data.
fn being_attached(proposer: &Proposer, draft: &Draft) -> Option<Blocker> {
    let name = draft.new.name();
    let attaches = |it: &&std::sync::Arc<Operation>| {
        it.gates
            .migration
            .as_ref()
            .is_some_and(|it| matches!(it.origin, DataOrigin::Folder(_)) && it.service == *name)
    };
    let first = proposer.fleet.running_operations().find(attaches)?;
    Some(blocker(
        BlockerCode::OperationInProgress,
        name,
        super::blockers::in_progress(proposer.fleet, first, &Target::Service(name.clone())),
    ))
}

/// A name without data comes, and one with data goes.
fn renamed(proposer: &Proposer, draft: &Draft) -> Option<Blocker> {
    let (fleet, new) = (proposer.fleet, &draft.new);
    let was_named = |name: &VolumeName| {
        draft.old.as_ref().is_some_and(|old| old.spec.run.volumes.contains_key(name))
    };
    let takes_over =
        |name: &VolumeName| image_volumes_taken_over(proposer, draft).any(|id| id.name == *name);
    let names: Vec<_> =
        new.spec.run.volumes.keys().filter(|name| !was_named(name) && !takes_over(name)).collect();
    names.first()?;
    let holds_data = |it: &&Volume| {
        it.id.copy.is_none()
            && it.renamed_to.is_none()
            && matches!(fleet.volume_state(it), VolumeState::InUse | VolumeState::Unused)
    };
    // What an apply that failed has left under the new name is no data to go on from.
    let heir = |left: &Volume| {
        let ids = names.iter().map(|name| VolumeId {
            service: new.name().clone(),
            name: (*name).clone(),
            ..left.id.clone()
        });
        let is_live = fleet.volume_state(left) == VolumeState::InUse;
        let lacking =
            ids.filter(|id| fleet.volume(id).is_none_or(|it| is_live && it.origin.is_none()));
        let has_slot = new.slots.is_empty() || new.home_of(left.id.slot).is_some();
        lacking.min_by_key(|id| id.name != left.id.name).filter(|_| has_slot)
    };
    let own = fleet.volumes_of(new.name()).filter(|it| !will_be_named(proposer, it));
    let others = draft.old.is_none().then(|| fleet.volumes()).into_iter().flatten();
    let others =
        others.filter(|it| it.id.service != *new.name() && is_succeeded_by(proposer, it, new));
    let (old, id) =
        own.chain(others).filter(holds_data).find_map(|it| Some((&it.id, heir(it)?)))?;
    let what =
        if fleet.volume(&id).is_some() { "go on from what it held earlier" } else { "start empty" };
    let rename = Intent::RenameVolume { from: old.clone(), to: id.clone() };
    let (old, id) = (fleet.unique_volume(old), fleet.unique_volume(&id));
    let advice = match proposer.adviser.objection_to(&rename) {
        None => {
            format!("`tidewall volume rename {old} {id}` takes it along; `--start-empty` does not")
        }
        Some(why) => {
            format!("`--start-empty` accepts that. It cannot be renamed as things are: {why}")
        }
    };
    let message = format!("{id} would {what}, and the data of {old} be left behind. {advice}");
    Some(blocker(BlockerCode::DataLeftBehind, new.name(), message))
}

/// A name stays, and comes to mean another folder.
fn relocated(proposer: &Proposer, draft: &Draft) -> Option<Blocker> {
    let changes = |volume: &&Volume| {
        let mount = |service: &Service| {
            Some(service.spec.run.volumes.get(&volume.id.name)?.host_path.clone())
        };
        let before = draft.old.as_deref().and_then(mount).unwrap_or(volume.host_path.clone());
        mount(&draft.new).is_some_and(|after| after != before)
    };
    let id = &proposer.fleet.volumes_of(draft.new.name()).find(changes)?.id;
    let message = format!(
        "{id} would be another folder, and its data be left behind. \
Stop the slot, copy the data there, and apply with `--start-empty`"
    );
    Some(blocker(BlockerCode::DataLeftBehind, draft.new.name(), message))
}

/// What an earlier definition names may be empty by now, or out of date.
fn stale(proposer: &Proposer, draft: &Draft) -> Option<Blocker> {
    let in_use = |it: &&Volume| proposer.fleet.volume_state(it) == VolumeState::InUse;
    let is_kept = |it: &Volume| {
        will_be_named(proposer, it)
            || proposer.fleet.twin_of(it).is_some_and(|twin| will_be_named(proposer, twin))
    };
    let Some(left) =
        proposer.fleet.volumes_of(draft.new.name()).filter(in_use).find(|it| !is_kept(it))
    else {
        return relocated(proposer, draft);
    };
    let message = format!(
        "that revision does not have {}, so it would run on other data; apply a file instead",
        left.id
    );
    Some(blocker(BlockerCode::DataLeftBehind, draft.new.name(), message))
}

/// Data that is being renamed is for one of its names at a time.
fn shared_with_twin(proposer: &Proposer, draft: &Draft, rules: Rules) -> Option<Blocker> {
    let (fleet, name) = (proposer.fleet, draft.new.name());
    let data = draft.new.slots.iter().flat_map(|slot| fleet.data_of(&draft.new, slot.slot));
    data.filter_map(|own| Some((&own.id, fleet.twin_of(own)?))).find_map(|(id, twin)| {
        let (other, has_slot) = (&twin.id.service, planned(proposer, twin).is_some_and(|it| it.home_of(twin.id.slot).is_some()));
        let message = if has_slot && will_be_named(proposer, twin) {
            format!("{id} is the data of {}, which stays in use; leave that out of the file, and pass --prune", twin.id)
        } else if other != name && draft.runs_hook(rules) && fleet.volume_state(twin) == VolumeState::InUse {
            let other = fleet.unique_name(other);
            let scale = Intent::Scale { service: other.clone(), count: 0 };
            let advice = proposer.adviser.if_taken(&scale, format!("; first `tidewall scale {other} 0`"));
            format!("`before_deploy` of {name} needs {id}, on which {other} runs{advice}")
        } else { return None; };
        Some(blocker(BlockerCode::VolumeInUse, name, message))
    })
}

/// Docker would make a volume there, and it would go with the container.
fn unlisted(draft: &Draft, file: &FleetFile) -> Option<Blocker> {
    let (spec, name) = (&draft.new.spec, draft.new.name());
    let is_listed = |at: &&MountPath| {
        spec.scratch.contains(*at)
            || spec.run.all_volumes().values().any(|mount| mount.at == **at)
            || spec.run.stateless_mounts().any(|it| it == *at)
            || spec.run.files.contains_key(*at)
    };
    let at = file.image_volumes.get(name)?.iter().find(|at| !is_listed(at))?;

    let message = format!(
        "the image of {name} keeps data in {at}. List that path under `volumes` to keep it, or under `scratch` to let it go"
    );
    Some(blocker(BlockerCode::UnlistedVolume, name, message))
}

/// What already runs so may go on, and be updated.
fn split(draft: &Draft) -> Option<Blocker> {
    let (new, name) = (&draft.new, draft.new.name());
    let is_several = new.slots.len() > 1 || new.count == Count::Global;
    let is_as_before = draft.old.as_ref().is_some_and(|old| {
        let has_grown = new.count != old.count
            && (new.slots.len() > old.slots.len() || new.count == Count::Global);
        old.has_slot_volumes() && !old.spec.separate_data && !has_grown
    });
    let message = format!(
        "each slot of {name} would have its own data, and a client reach any of them. \
Keep one replica, or set `separate_data = true`"
    );
    (new.spec.run.role == Role::Server && is_several && !new.spec.separate_data && !is_as_before)
        .then(|| blocker(BlockerCode::DataWouldSplit, name, message))
}

fn unclear_hook(draft: &Draft, rules: Rules) -> Option<Blocker> {
    let (hook, name) = (draft.new.spec.before_deploy.as_ref()?, draft.new.name());
    let message = format!(
        "each slot of {name} has its own data, so say whether `before_deploy` runs for each \
or only for the first: `each_slot = true` or `false`"
    );
    (draft.runs_hook(rules) && draft.new.slots.len() > 1 && hook.each_slot.is_none())
        .then(|| blocker(BlockerCode::HookNeedsSlots, name, message))
}

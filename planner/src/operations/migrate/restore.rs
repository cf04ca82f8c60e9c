//! The plans that give a slot an earlier instant of its data: from a backup, or from a standby.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::api::backups::StoredBackup;
use shared::api::plan::{BlockerCode, Intent};
use shared::base::ids::ServiceName;
use shared::base::ids::{NodeId, NodeName, VolumeName};
use shared::base::text::joined;
use shared::base::units::Timestamp;
use shared::spec::backup::Subject;
use shared::spec::service::Count;
use shared::spec::volume::SlotId;
use shared::wire::backup::DUMP_FILE;
use shared::wire::{Problem, ProblemCode};
use state::fleet::{Fleet, bad_request};
use state::records::{Assignment, DataOrigin, Migration, MigrationStep, Node, Service, Volume};

use super::party;
use super::plan::send;
use super::plan::{MigrationDraft, check_unshared, claim_destination};
use crate::placement::movement::move_of;
use crate::placement::{Room, Rule};
use crate::proposal::Proposer;
use crate::proposal::drafts::Draft;

/// An earlier instant of a slot's volumes.
struct Past<'a> {
    origin: DataOrigin,
    /// Such as "backup 1a2b3c4d".
    name: String,
    at: Timestamp,
    volumes: &'a BTreeSet<VolumeName>,
}

/// The slot's service, and its node.
fn home<'a>(fleet: &'a Fleet, slot: &SlotId) -> Result<(&'a Arc<Service>, NodeId), Problem> {
    let service = fleet.existing_service(&slot.service)?;
    let node = service.home_of(slot.slot).ok_or_else(|| {
        Problem::new(
            ProblemCode::NotFound,
            format_args!("{} has no slot {}", slot.service, slot.slot),
        )
    })?;
    if service.spec.run.volumes.is_empty() {
        return Err(bad_request(format_args!("{} has no volume", slot.service)));
    }
    Ok((service, node))
}

pub(crate) fn restore(
    proposer: &mut Proposer,
    slot: &SlotId,
    backup: &StoredBackup,
    to: Option<&NodeName>,
    host_is_off: bool,
) -> Result<(), Problem> {
    let (fleet, observed, id) = (proposer.fleet, proposer.observed, backup.id.short());
    if fleet.service(&slot.service).is_none() {
        let why = format!(
            "{} has been removed. Apply its file, which starts it empty, and then restore with --from {id}",
            slot.service
        );
        return Err(Problem::new(ProblemCode::NotFound, why));
    }
    let (service, from) = home(fleet, slot)?;
    let spec = fleet.backup_spec()?;
    if backup.subject != Subject::Slot(slot.clone()) {
        return Err(bad_request(format_args!("backup {id} is of {}, not {slot}", backup.subject)));
    }
    let filed = Subject::Slot(SlotId::new(&fleet.name_in_backups(&slot.service), slot.slot));
    let restic = format!("restic -r {}", spec.repository.repository_of(&filed));
    let mounts = &service.spec.run.volumes;
    if backup.volumes.is_empty() {
        return Err(bad_request(format_args!(
            "backup {id} is the output of `backup.command`, which only the program can load. \
             `{restic} dump {id} {DUMP_FILE}` prints it, and `tidewall exec` can take it in"
        )));
    } else if let Some((name, path)) =
        mounts.iter().find_map(|(name, it)| Some((name, it.host_path.as_ref()?)))
    {
        return Err(bad_request(format_args!(
            "{slot} uses the host's own {path}, which Tidewall never replaces. \
             `{restic} restore {id} --target FOLDER` puts its backup in FOLDER/{name}"
        )));
    }
    let target = match to {
        Some(name) => fleet.existing_node(name)?.clone(),
        None => {
            let (room, rule) = (Room::new(fleet, observed), Rule::of(&service.spec));
            let mut others = room.candidates(&rule).filter(|it| it.fits(service.spec.run.reserve));
            let homes = fleet.node_of_borrowed(&service.spec.run).into_iter().chain([from]);
            let own =
                homes.filter(|it| !observed.is_absent(fleet, *it)).find_map(|it| fleet.node(it));
            own.or_else(|| Some(&others.next()?.node)).cloned().ok_or_else(|| {
                let why = room.shortage(&rule, service.spec.run.reserve);
                Problem::new(
                    ProblemCode::Blocked,
                    format_args!("{slot} has no node to go to: {why}"),
                )
            })?
        }
    };
    let usable = fleet
        .standbys_of(slot)
        .filter(|it| observed.is_absent(fleet, from) && observed.node(it.node).answers());
    if let Some(newer) = usable.filter_map(|it| observed.copy_of(it)).find(|it| it.at > backup.at) {
        let (slot, flag) = (fleet.unique_slot(slot), host_is_off_flag(fleet, from));
        let message = format!(
            "{slot} has a standby copy of {}, which is newer and which a restore would replace. \
             First `tidewall volume promote {slot}{flag}`; a restore after that keeps its data",
            newer.at
        );
        proposer.block(BlockerCode::DataLeftBehind, slot, message);
    }
    let origin = DataOrigin::Backup { id: backup.id.clone(), volumes: backup.volumes.clone() };
    let past =
        Past { origin, name: format!("backup {id}"), at: backup.at, volumes: &backup.volumes };
    go_back(proposer, slot, &target, past, host_is_off)
}

pub(crate) fn promote(
    proposer: &mut Proposer,
    slot: &SlotId,
    to: Option<&NodeName>,
    host_is_off: bool,
) -> Result<(), Problem> {
    let (fleet, observed) = (proposer.fleet, proposer.observed);
    let (service, from) = home(fleet, slot)?;
    let conflict = |why: String| Problem::new(ProblemCode::Conflict, why);
    if !observed.is_absent(fleet, from) {
        let (room, rule) = (Room::new(fleet, observed), Rule::of(&service.spec));
        let target = room
            .candidates(&rule)
            .find(|it| it.node.id != from && it.fits(service.spec.run.reserve));
        let slot = fleet.unique_slot(slot);
        let advice = target.map(|it| {
            let (service, to) = (slot.service.clone(), it.node.name.clone());
            let advice =
                format!(". `tidewall volume migrate {slot} --to {to}` moves it, and loses nothing");
            proposer.adviser.if_taken(&Intent::Migrate { service, slot: slot.slot, to }, advice)
        });
        let (node, advice) = (fleet.node_name(from), advice.unwrap_or_default());
        return Err(conflict(format!("{slot} is on {node}, which is not lost{advice}")));
    }
    let chosen = to.map(|name| fleet.existing_node(name)).transpose()?.map(|it| it.id);
    let usable =
        fleet.standbys_of(slot).filter(|it| observed.node(it.node).answers() && it.node != from);
    let complete = usable.filter_map(|it| Some((it, observed.copy_of(it)?, fleet.node(it.node)?)));
    let (fitting, others): (Vec<_>, Vec<_>) =
        complete.partition(|(it, ..)| chosen.is_none_or(|node| node == it.node));
    let (standby, copy, target) =
        fitting.into_iter().max_by_key(|it| it.1.at).ok_or_else(|| {
            let (has_backup, slot) = (fleet.restorable(slot).is_some(), fleet.unique_slot(slot));
            let place = to.map_or("a node that answers".into(), ToString::to_string);
            let remedy = match others.first() {
                Some((.., node)) => format!("{} has one", node.name),
                None if !has_backup => "Nor is a backup known that could be restored".into(),
                None => format!(
                    "`tidewall volume restore {slot}{}` goes on from a backup",
                    host_is_off_flag(fleet, from)
                ),
            };
            conflict(format!("{slot} has no complete standby copy on {place}. {remedy}"))
        })?;
    if let Some(newer) = fleet.restorable(slot).filter(|it| it.at > copy.at) {
        proposer.warnings.push(format!(
            "backup {} of {} is newer than this copy, so a restore would lose less",
            newer.id.short(),
            newer.at
        ));
    }
    let past = Past {
        origin: DataOrigin::Standby { id: standby.id, volumes: copy.volumes.clone() },
        name: "its standby copy".into(),
        at: copy.at,
        volumes: &copy.volumes,
    };
    go_back(proposer, slot, target, past, host_is_off)
}

/// What a command needs to go on without a node that is absent.
fn host_is_off_flag(fleet: &Fleet, node: NodeId) -> &'static str {
    if fleet.node(node).is_some() { " --host-is-off" } else { "" }
}

/// Returns whether the slot's node is taken to be off.
fn check_source(proposer: &mut Proposer, slot: &SlotId, from: NodeId, host_is_off: bool) -> bool {
    let (fleet, view, name) =
        (proposer.fleet, proposer.observed.node(from), proposer.fleet.node_name(from));
    if fleet.node(from).is_some() && view.lost && !host_is_off {
        let message = format!(
            "{name} is lost, and may still run {slot} and take writes. Make sure that the host is off, and then pass --host-is-off"
        );
        proposer.block(BlockerCode::NeedsForce, slot, message);
    } else if fleet.node(from).is_some() && !view.lost && !view.answers() {
        proposer.block(
            BlockerCode::NodeLost,
            slot,
            format!("{name} is silent, but not yet lost; try again in a moment"),
        );
    }
    proposer.observed.is_absent(fleet, from)
}

/// A volume that was renamed since would begin empty, with its data left unused.
fn check_names(proposer: &mut Proposer, slot: &SlotId, service: &Service, past: &Past) {
    let names = &service.spec.run.volumes;
    let missing = joined(names.keys().filter(|it| !past.volumes.contains(*it)), ", ");
    let unused = joined(past.volumes.iter().filter(|it| !names.contains_key(*it)), ", ");
    if !missing.is_empty() && !unused.is_empty() {
        let message = format!("{} has {unused}, where {slot} now has {missing}", past.name);
        proposer.block(BlockerCode::VolumeUnavailable, slot, message);
    }
}

/// They stop while the data is replaced. Returns them with the lender, if there are any.
fn take_borrowers_along(
    proposer: &mut Proposer,
    room: &mut Room,
    lender: &Service,
    target: &Node,
) -> BTreeSet<ServiceName> {
    let (fleet, name) = (proposer.fleet, lender.name());
    for other in party::members(fleet, name)
        .into_iter()
        .filter(|it| it.name() != name && it.spec.run.persistent)
    {
        let is_away =
            |it: &&Assignment| it.node != target.id && !proposer.observed.is_absent(fleet, it.node);
        if let Some(slot) = other.slots.iter().find(is_away) {
            let (other, node) = (other.name(), fleet.node_name(slot.node));
            let message = format!(
                "{name} shares volumes with {other}, which is on {node}, so it must be there too"
            );
            proposer.block(BlockerCode::NoDestination, name, message);
        }
    }
    let borrowers: Vec<_> = fleet.borrowers_of(name).filter(|it| it.spec.job.is_none()).collect();
    for borrower in &borrowers {
        let leaving: Vec<_> =
            borrower.slots.iter().copied().filter(|it| it.node != target.id).collect();
        // It cannot start until its own data has followed, so the operation does not wait for it.
        if let Some(left) = leaving.first().filter(|_| borrower.spec.run.persistent) {
            let (slot, to) =
                (fleet.unique_slot(&SlotId::new(borrower.name(), left.slot)), &target.name);
            proposer.warnings.push(format!(
                "{slot} has data of its own on {}, and stays down until `tidewall volume restore {slot}`, \
                 or `tidewall volume migrate {slot} --to {to}` if that node returns",
                fleet.node_name(left.node)
            ));
            continue;
        }
        send(proposer, room, borrower, &leaving, target);
        proposer
            .warnings
            .push(format!("{} shares the data, and stops while that is replaced", borrower.name()));
    }
    proposer.drafts.services.sort_by(|a, b| a.new.name().cmp(b.new.name()));
    let mut party = party::names(&borrowers);
    party.extend((!borrowers.is_empty()).then(|| name.clone()));
    party
}

fn go_back(
    proposer: &mut Proposer,
    slot: &SlotId,
    target: &Node,
    past: Past,
    host_is_off: bool,
) -> Result<(), Problem> {
    let (fleet, to) = (proposer.fleet, &target.name);
    let (service, from) = home(fleet, slot)?;
    let source_is_off = check_source(proposer, slot, from, host_is_off);
    check_unshared(proposer, service, slot.slot);
    check_names(proposer, slot, service, &past);

    let (mut draft, mut room) = (Draft::moving(service), Room::new(fleet, proposer.observed));
    if target.id == from {
        draft.restarted_slot = Some(slot.slot);
        if source_is_off {
            proposer.block(BlockerCode::NodeLost, slot, format!("{to} does not answer"));
        }
    } else if service.count == Count::Global {
        return Err(bad_request(format_args!(
            "{} is global, so its slots never move",
            slot.service
        )));
    } else {
        claim_destination(proposer, &mut room, service, slot.slot, target);
        draft.new.rehome(slot.slot, target.id);
        let leaving = Assignment { slot: slot.slot, node: from };
        proposer.moves.push(move_of(fleet, &room, service, leaving, Some(target.id)));
    }
    proposer.drafts.services.push(draft);
    let party = take_borrowers_along(proposer, &mut room, service, target);
    (proposer.drafts.rules.explains_outage, proposer.drafts.rules.never_adds_nodes) = (true, true);
    proposer.data_as_of = Some(past.at);

    let mut own = MigrationDraft::default();
    for id in service.volumes_of(slot.slot) {
        let folder = fleet.next_folder(&id).max(1);
        own.copies.push(Volume::new(id.numbered(folder), target.id, folder));
        let Past { name, at, .. } = &past;
        let data = if past.volumes.contains(&id.name) {
            format!("{name} of {at}, on {to}")
        } else {
            format!("empty, since {name} lacks it")
        };
        if let Some(old) = fleet.volume(&id).filter(|it| fleet.node(it.node).is_some()) {
            let (node, kept) =
                (fleet.node_name(old.node), fleet.unique_volume(&id.numbered(old.folder)));
            proposer.warnings.push(format!(
                "{node} keeps the present data until `tidewall volume purge {kept}`"
            ));
        }
        own.replaced.push((id, data));
    }
    own.migrations.push(Migration {
        service: slot.service.clone(),
        slot: slot.slot,
        from,
        to: target.id,
        copies: own.copies.iter().map(|it| it.id.clone()).collect(),
        step: MigrationStep::Copying,
        origin: past.origin,
        source_is_off,
        party,
    });
    proposer.drafts.own = Some(Box::new(own));
    Ok(())
}

//! The plans that copy data to a node: a persistent slot's from another node, or a folder of its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::api::plan::{Blocker, BlockerCode, Change, Edit};
use shared::base::ids::{NodeId, NodeName, ServiceName, Slot};
use shared::base::units::Now;
use shared::spec::service::Count;
use shared::spec::volume::LENDING_SLOT;
use shared::spec::volume::{HostPath, VolumeId};
use shared::wire::node::{Feature, NodeRole};
use shared::wire::{Problem, ProblemCode};
use state::fleet::{Fleet, bad_request};
use state::records::Replica;
use state::records::{
    Assignment, DataOrigin, Lifecycle, Migration, MigrationStep, Node, Operation, Phase, Service,
    Target, Volume,
};

use super::party;
use super::steps::becomes_standby;
use crate::placement::movement::move_of;
use crate::placement::{Room, Rule};
use crate::proposal::Proposer;
use crate::proposal::blockers::blocker;
use crate::proposal::changes::update;
use crate::proposal::drafts::{Draft, OwnDraft};
use crate::proposal::versions::lacking;

pub(super) fn claim_destination(
    proposer: &mut Proposer,
    room: &mut Room,
    service: &Service,
    slot: Slot,
    target: &Node,
) {
    let (name, to) = (service.name(), &target.name);
    let is_open = target.lifecycle == Lifecycle::Ready
        && room.candidates(&Rule::of(&service.spec)).any(|space| space.node.id == target.id);
    if !is_open {
        let message =
            format!("{to} is cordoned, silent, no worker, or not in {name}'s `placement`");
        proposer.block(BlockerCode::NoDestination, name, message);
    } else if let Err(shortage) = room.claim_on(target.id, service.spec.run.reserve) {
        proposer.block(BlockerCode::NoRoom, name, format!("no room for {name}/{slot}: {shortage}"));
    }
}

fn check_rsync(proposer: &mut Proposer, name: &ServiceName, nodes: &[NodeId]) {
    for node in nodes {
        if let Some(why) =
            proposer.observed.node(*node).report().and_then(|it| it.host.rsync_problem.as_ref())
        {
            proposer.block(
                BlockerCode::NodeCannotRun,
                name,
                format!(
                    "{} needs rsync to copy a volume, and {why}",
                    proposer.fleet.node_name(*node)
                ),
            );
        }
    }
}

pub(crate) fn attach(
    proposer: &mut Proposer,
    id: &VolumeId,
    to: &NodeName,
    from: &HostPath,
) -> Result<(), Problem> {
    let (fleet, name) = (proposer.fleet, &id.service);
    let target = fleet.existing_node(to)?;
    if id.copy.is_some() || id.slot == Slot(0) {
        return Err(bad_request(format_args!("{id} is not a name that a slot's volume can have")));
    }
    if let Some(owner) = fleet.volume(id).and_then(|it| fleet.node(it.node)) {
        let is_lost = proposer.observed.node(owner.id).lost;
        let advice =
            is_lost.then(|| crate::operations::removal_advice(proposer.adviser, &owner.name));
        let message = format!("{id} is on {}{}", owner.name, advice.unwrap_or_default());
        proposer.block(BlockerCode::VolumeInUse, id, message);
    }
    if !proposer.observed.node(target.id).answers() {
        proposer.block(BlockerCode::NodeLost, id, format!("{to} does not answer"));
    } else if !target.has_role(NodeRole::Worker) {
        proposer.block(BlockerCode::NoDestination, id, format!("{to} is no worker"));
    }
    check_rsync(proposer, name, &[target.id]);
    if let Some(path) =
        fleet.service(name).and_then(|it| it.spec.run.volumes.get(&id.name)?.host_path.as_ref())
    {
        proposer.block(
            BlockerCode::VolumeUnavailable,
            id,
            format!("{name} uses the host's own {path}; copy the data there, and purge {id}"),
        );
    }
    // A slot goes there with the last of its volumes.
    let service = fleet
        .service(name)
        .filter(|it| it.spec.run.volumes.contains_key(&id.name) && it.home_of(id.slot).is_some());
    let others =
        || service.into_iter().flat_map(|it| fleet.data_of(it, id.slot)).filter(|it| it.id != *id);
    if let Some(other) = others().find(|it| it.node != target.id && fleet.node(it.node).is_some()) {
        proposer.block(
            BlockerCode::VolumeUnavailable,
            id,
            format!(
                "{} is on {}, and a slot's volumes stay together",
                other.id,
                fleet.node_name(other.node)
            ),
        );
    }
    if let Some(service) = service.filter(|_| others().all(|it| it.node == target.id)) {
        let (mut room, mut draft) = (Room::new(fleet, proposer.observed), Draft::moving(service));
        claim_destination(proposer, &mut room, service, id.slot, target);
        // A global service has had a new slot on the node since it joined.
        draft.new.slots.retain(|it| {
            service.count != Count::Global || it.slot == id.slot || it.node != target.id
        });
        draft.new.rehome(id.slot, target.id);
        let left = service.slots.iter().filter(|it| it.slot == id.slot && it.node != target.id);
        proposer.moves.extend(left.map(|it| move_of(fleet, &room, service, *it, Some(target.id))));
        proposer.drafts.services.push(draft);
    }
    let folder = fleet.next_folder(id).max(1);
    let copy = Volume::new(id.numbered(folder), target.id, folder);
    let migration = Migration {
        service: name.clone(),
        slot: id.slot,
        from: target.id,
        to: target.id,
        copies: vec![copy.id.clone()],
        step: MigrationStep::CopyingTheRest,
        origin: DataOrigin::Folder(from.clone()),
        source_is_off: false,
        party: BTreeSet::new(),
    };
    proposer.drafts.rules.explains_outage = true;
    proposer.drafts.own = Some(Box::new(MigrationDraft {
        migrations: vec![migration],
        copies: vec![copy],
        replaced: vec![(id.clone(), format!("a copy of {from} on {to}"))],
    }));
    Ok(())
}

pub(crate) fn migrate(
    proposer: &mut Proposer,
    name: &ServiceName,
    slot: Slot,
    to: &NodeName,
) -> Result<(), Problem> {
    let fleet = proposer.fleet;
    let (service, target) = (fleet.existing_service(name)?, fleet.existing_node(to)?);
    let from = service.home_of(slot).ok_or_else(|| {
        Problem::new(ProblemCode::NotFound, format_args!("{name} has no slot {slot}"))
    })?;
    if service.count == Count::Global {
        return Err(bad_request(format_args!("{name} is global, so its slots never move")));
    } else if !service.is_tied() {
        return Err(bad_request(format_args!(
            "{name} has no volume; `tidewall node drain` and `tidewall rebalance` move it"
        )));
    }
    let (mut room, party) = (Room::new(fleet, proposer.observed), party::members(fleet, name));
    if party.is_empty() {
        if from == target.id && fleet.operation_on_service(name).is_none() {
            return Ok(());
        }
        send(proposer, &mut room, service, &[Assignment { slot, node: from }], target);
    }
    for member in party {
        let leaving: Vec<_> =
            member.slots.iter().copied().filter(|it| it.node != target.id).collect();
        if !leaving.is_empty() || fleet.operation_on_service(member.name()).is_some() {
            send(proposer, &mut room, member, &leaving, target);
        }
    }
    proposer.drafts.rules.explains_outage = true;
    with_moves(proposer);
    Ok(())
}

/// Drafts the move of those slots.
pub(super) fn send(
    proposer: &mut Proposer,
    room: &mut Room,
    service: &Arc<Service>,
    slots: &[Assignment],
    target: &Node,
) {
    let mut draft = Draft::moving(service);
    for slot in slots {
        claim_destination(proposer, room, service, slot.slot, target);
        draft.new.rehome(slot.slot, target.id);
        proposer.moves.push(move_of(proposer.fleet, room, service, *slot, Some(target.id)));
    }
    proposer.drafts.services.push(draft);
}

/// Has each persistent slot among the plan's moves take its volumes along.
pub(crate) fn with_moves(proposer: &mut Proposer) {
    let (fleet, mut draft) = (proposer.fleet, MigrationDraft::default());
    for moved in proposer.moves.clone() {
        let service = fleet.service(&moved.service).filter(|it| it.spec.run.persistent);
        if let Some((service, to)) = service.zip(moved.to_id) {
            add_slot(
                proposer,
                &mut draft,
                service,
                Assignment { slot: moved.slot, node: moved.from_id },
                to,
            );
        }
    }
    // Those that are down go first, since others may need them in order to move.
    draft.migrations.sort_by_key(|it| {
        let runs = |own: &Replica| own.slot == it.slot && own.phase != Phase::Gone;
        (
            !it.party.is_empty() || fleet.replicas_of(&it.service).any(runs),
            it.party.first().cloned(),
        )
    });
    let moving = draft.migrations.iter().filter(|it| !it.party.is_empty());
    let parties: BTreeSet<_> = moving.flat_map(|it| fleet.party_of(&it.service)).collect();
    for idle in parties.iter().filter_map(|it| fleet.service(it)).filter(|it| it.slots.is_empty()) {
        if let Some(volume) = fleet.data_of(idle, LENDING_SLOT).next() {
            let name = fleet.unique_name(idle.name());
            let message = format!(
                "{} is shared, and moves only with a slot; first `tidewall scale {name} 1`",
                volume.id
            );
            proposer.block(BlockerCode::VolumeUnavailable, name, message);
        }
    }
    let mut borrowers = proposer
        .moves
        .iter()
        .filter(|it| it.to.is_some())
        .filter_map(|it| fleet.service(&it.service));
    let is_left_out = |it: &&Arc<Service>| {
        it.is_tied()
            && !it.spec.run.persistent
            && draft.migrations.iter().all(|migration| !migration.party.contains(it.name()))
            && fleet.node_of_borrowed(&it.spec.run)
                != proposer
                    .drafts
                    .service(it.name())
                    .and_then(|it| it.new.slots.first())
                    .map(|it| it.node)
    };
    if let Some(name) = borrowers.find(is_left_out).map(|it| it.name()) {
        let message = format!(
            "{name} moves only with the volumes that it shares, and their service has no slot to take them along"
        );
        proposer.block(BlockerCode::VolumeUnavailable, name, message);
    }
    if !draft.migrations.is_empty() {
        proposer.drafts.own = Some(Box::new(draft));
    }
}

/// Nothing but the slot's own replica may have its data.
pub(super) fn check_unshared(proposer: &mut Proposer, service: &Service, slot: Slot) {
    let (fleet, name) = (proposer.fleet, service.name());
    let of_borrowers = fleet.borrowers_of(name).flat_map(|it| fleet.active_tasks_of(it.name()));
    let own = fleet.active_tasks_of(name).filter(|it| it.slot == Some(slot));
    // One that has no node yet may be waiting for this very migration, and does not start during it.
    if let Some(task) = own.chain(of_borrowers).find(|it| it.occupies().is_some()) {
        let message = format!(
            "run {0} has the volumes of {name}/{slot}; wait for it, or `tidewall job stop {0}`",
            task.id
        );
        proposer.block(BlockerCode::VolumeInUse, name, message);
    }
    if let Some(twin) = fleet.data_of(service, slot).find_map(|it| fleet.twin_of(it)) {
        proposer.block(
            BlockerCode::VolumeUnavailable,
            name,
            format!("its data is also {}; finish that rename first", twin.id),
        );
    }
}

fn add_slot(
    proposer: &mut Proposer,
    draft: &mut MigrationDraft,
    service: &Service,
    Assignment { slot, node: from }: Assignment,
    to: NodeId,
) {
    let (fleet, name) = (proposer.fleet, service.name());
    let source = fleet.node_name(from);
    if proposer.observed.is_absent(fleet, from) || !proposer.observed.node(from).answers() {
        let message = format!("{name}/{slot} has its data on {source}, which does not answer");
        proposer.block(BlockerCode::NodeLost, name, message);
    }
    if fleet.node(from).zip(fleet.node(to)).is_some_and(|(from, to)| !to.can_reach(from)) {
        let message = format!(
            "{name}/{slot} cannot be copied from {source} to {}, since both are behind NAT; move it by way of another node",
            fleet.node_name(to)
        );
        proposer.block(BlockerCode::BehindNat, name, message);
    }
    check_rsync(proposer, name, &[from, to]);
    let mut mounts = service.spec.run.volumes.values();
    if let Some(path) = mounts.find_map(|mount| mount.host_path.as_ref()) {
        let message = format!("{name} uses the host's own {path}, which Tidewall never copies");
        proposer.block(BlockerCode::VolumeUnavailable, name, message);
    }
    check_unshared(proposer, service, slot);
    let copy_of = |volume: &Volume| {
        let folder = fleet.next_folder(&volume.id);
        Volume { id: volume.id.numbered(folder), node: to, folder, origin: None, ..volume.clone() }
    };
    let copies: Vec<_> = fleet.data_of(service, slot).map(copy_of).collect();
    proposer.warnings.push(format!("{name}/{slot} is down while the last changes are copied"));
    // After a promotion some may be elsewhere. They have nothing of this slot, and run on.
    let mut party = party::members(fleet, name);
    party.retain(|it| proposer.drafts.service(it.name()).is_some());
    let migration = Migration {
        service: name.clone(),
        slot,
        from,
        to,
        copies: copies.iter().map(|copy| copy.id.clone()).collect(),
        step: MigrationStep::Copying,
        origin: DataOrigin::Owner,
        source_is_off: false,
        party: party::names(&party),
    };
    let kept = fleet.data_of(service, slot).filter(|_| !becomes_standby(fleet, &migration));
    proposer.warnings.extend(kept.map(|volume| {
        let kept = fleet.unique_volume(&volume.id.numbered(volume.folder));
        format!("{source} keeps its copy until `tidewall volume purge {kept}`")
    }));
    draft.migrations.push(migration);
    draft.copies.extend(copies);
}

#[derive(Default)]
pub(super) struct MigrationDraft {
    /// They run in this order.
    pub migrations: Vec<Migration>,
    pub copies: Vec<Volume>,
    /// Volumes that get other data than they have, each with what that is.
    pub replaced: Vec<(VolumeId, String)>,
}

impl OwnDraft for MigrationDraft {
    fn targets(&self) -> Vec<Target> {
        self.replaced.iter().map(|(id, _)| Target::Volume(id.clone())).collect()
    }

    fn changes(&self, _: &Fleet) -> Vec<Change> {
        let change = |(id, data): &(VolumeId, String)| {
            let edit = Edit { key: "data".into(), from: None, to: Some(data.clone()) };
            update(Target::Volume(id.clone()), vec![edit])
        };
        self.replaced.iter().map(change).collect()
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, _: Now) {
        for copy in self.copies {
            fleet.set_volume(copy);
        }
        let mut migrations = self.migrations.into_iter();
        operation.gates.migration = migrations.next();
        operation.gates.later_migrations = migrations.collect();
    }

    fn version_blockers(&self, fleet: &Fleet) -> Vec<Blocker> {
        let too_old = |Migration { service, from, to, origin, .. }: &Migration| {
            let ends = origin.is_owner().then_some(*from).into_iter().chain([*to]);
            let why =
                lacking(ends.filter_map(|id| fleet.node(id)).map(Arc::as_ref), Feature::Copies)?;
            Some(blocker(BlockerCode::AgentTooOld, service, format!("copying a volume {why}")))
        };
        self.migrations.iter().filter_map(too_old).collect()
    }
}

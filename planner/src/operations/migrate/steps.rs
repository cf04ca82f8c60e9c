//! The steps of a migration, and the copies that nodes make for them.

use super::party;
use std::sync::Arc;

use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::ids::{NodeId, ServiceName};
use shared::base::units::Now;
use shared::spec::volume::VolumeId;
use shared::wire::copy::{CopyOrder, Peer, Purpose, ReadGrant, Source};
use shared::wire::node::Feature;
use shared::wire::standby::Seed;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Service;
use state::records::{
    Assignment, DataOrigin, Gates, Migration, MigrationStep, Node, Operation, Phase, Replica,
    Standby, TransferId, Volume,
};

use crate::handover::{Detour, Facts};
use crate::step::Step;

/// One pass over a slot's volumes. It is safe to repeat, and does only what is left.
#[derive(Debug, Clone)]
pub struct Transfer {
    pub id: TransferId,
    pub to: Arc<Node>,
    pub orders: Vec<CopyOrder>,
}

fn transfer_id(operation: &Operation, migration: &Migration) -> TransferId {
    let later_count = operation.gates.later_migrations.len();
    let slot = Digest::of(migration.slot_id().to_string()).first_bits();
    TransferId { operation: operation.id, later_count, slot, step: migration.step }
}

/// A slot runs on the source, and then nowhere until the target owns its data.
pub(crate) fn detours(operation: &Operation, service: &ServiceName) -> Vec<Detour> {
    let gates = &operation.gates;
    if gates.unfinished_migrations().any(|it| it.party.contains(service)) {
        let slots = operation.previous.services.get(service).into_iter().flat_map(|it| &it.slots);
        let runs_on = !gates.stopped.contains(service);
        return slots
            .map(|it| Detour { slot: it.slot, node: runs_on.then_some(it.node) })
            .collect();
    }
    let own = gates.unfinished_migrations().filter(|it| it.service == *service);
    let detour = |it: &Migration| Detour {
        slot: it.slot,
        node: (it.step == MigrationStep::Copying).then_some(it.from),
    };
    own.map(detour).collect()
}

/// Those that the committed records call for, and that have no result yet.
pub fn transfers(fleet: &Fleet, observed: &Observed) -> Vec<Transfer> {
    let transfer = |operation: &Arc<Operation>| {
        let migration = operation.gates.migration.as_ref()?;
        let id = transfer_id(operation, migration);
        let pass = migration.pass().filter(|_| !observed.transfers.contains_key(&id))?;
        let source = source_of(fleet, migration)?;
        let order = |copy: &VolumeId| CopyOrder {
            source: source.clone(),
            copy: copy.clone(),
            pass,
            epoch: fleet.counters().epoch,
        };
        let orders = migration
            .copies
            .iter()
            .filter(|it| migration.origin.has(&it.name))
            .map(order)
            .collect();
        Some(Transfer { id, to: fleet.node(migration.to)?.clone(), orders })
    };
    fleet.running_operations().filter_map(transfer).collect()
}

fn source_of(fleet: &Fleet, migration: &Migration) -> Option<Source> {
    Some(match &migration.origin {
        DataOrigin::Owner => Source::Node {
            owner: Peer {
                node: migration.from,
                address: fleet.copy_address(fleet.node(migration.from)?),
            },
            seed: fleet
                .standbys_on(migration.to)
                .find(|it| it.slot == migration.slot_id())
                .map(|it| it.id),
        },
        DataOrigin::Folder(folder) => Source::Folder(folder.clone()),
        DataOrigin::Backup { id, .. } => Source::Backup { backup: id.clone(), repository: None },
        DataOrigin::Standby { id, .. } => Source::Standby(*id),
    })
}

/// What other nodes may read of this one's volumes.
pub(crate) fn grants(fleet: &Fleet, node: NodeId) -> impl Iterator<Item = ReadGrant> {
    let migrations = fleet.running_operations().flat_map(|it| party::migrations(&it.gates));
    let own = migrations.filter(move |it| {
        it.from == node && it.origin.is_owner() && it.step < MigrationStep::HandedOver
    });
    own.filter_map(|it| {
        Some(ReadGrant {
            reader: it.to,
            purpose: Purpose::Move,
            data: fleet.slot_data(&it.slot_id())?,
        })
    })
}

/// Why it cannot go on.
fn obstacle(fleet: &Fleet, observed: &Observed, migration: &Migration) -> Option<String> {
    let Migration { from, to, source_is_off, .. } = *migration;
    let mut needed = [from, to].into_iter().filter(|node| !(source_is_off && *node == from));
    if let Some(node) = needed.find(|node| observed.is_absent(fleet, *node)) {
        return Some(format!("{} is lost", fleet.node_name(node)));
    }
    // A new leader takes every node to answer until it has asked.
    let is_back = fleet.node(from).is_some()
        && observed.node(from).answers()
        && observed.node(from).report().is_some();
    (source_is_off && is_back)
        .then(|| format!("{} answers again, and keeps the slot", fleet.node_name(from)))
}

pub(crate) fn advance(
    step: &mut Step,
    operation: &Operation,
    gates: &mut Gates,
    may_stop: bool,
) -> Result<(), Failure> {
    let is_back = |it: &Migration| {
        let mut replicas = step.fleet.replicas_of(&it.service);
        it.step == MigrationStep::HandedOver
            && replicas
                .any(|replica| replica.slot == it.slot && Facts::of(step).is_healthy(replica))
    };
    if !gates.later_migrations.is_empty() && gates.migration.as_ref().is_some_and(is_back) {
        gates.migration = Some(gates.later_migrations.remove(0));
        return Ok(());
    }
    if party::pass_turn(gates) {
        return Ok(());
    }
    let Some(migration) = &gates.migration.clone().filter(|it| it.step < MigrationStep::HandedOver)
    else {
        return Ok(());
    };
    let (fleet, observed) = (&mut *step.fleet, step.observed);
    let Migration { slot, from, to, .. } = *migration;
    if let Some(why) = obstacle(fleet, observed, migration) {
        return Err(Failure::because(why));
    }
    let copied = observed.transfers.get(&transfer_id(operation, migration)).cloned().transpose();
    let copied = copied.map_err(|why| Failure::because(format!("the copy failed: {why}")))?;
    let is_joint = !migration.party.is_empty();
    if is_joint && migration.step == MigrationStep::Stopping {
        party::stop_next(fleet, gates, &migration.party);
    }
    let has_stopped = || {
        if is_joint {
            return party::has_stopped(fleet, gates, &migration.party);
        }
        fleet.replicas_of(&migration.service).all(|it| it.slot != slot || it.phase == Phase::Gone)
    };
    let is_last = party::migrations(gates).skip(1).all(|it| it.step == MigrationStep::Verified);
    let (is_past, target) = (migration.origin.is_past(), fleet.node_name(to));
    let (next, news) = match (migration.step, copied) {
        (MigrationStep::Copying, Some(_)) if migration.source_is_off => {
            if !observed.is_absent(fleet, from) {
                return Ok(());
            }
            write_off(fleet, migration);
            (MigrationStep::HandedOver, format!("{target} owns it now"))
        }
        (MigrationStep::Copying, Some(_)) if is_past => {
            (MigrationStep::Stopping, format!("the backup is ready on {target}"))
        }
        (MigrationStep::Stopping, _) if is_past && has_stopped() => {
            (MigrationStep::HandedOver, "the backup is its data now".into())
        }
        (MigrationStep::Copying, Some(copied))
            if (may_stop || has_stopped()) && gates.services.is_empty() =>
        {
            let size = copied.size.unwrap_or(copied.sent);
            (MigrationStep::Stopping, format!("copied {size} while it ran"))
        }
        (MigrationStep::Stopping, _) if has_stopped() => {
            (MigrationStep::CopyingTheRest, "copying the rest".into())
        }
        (MigrationStep::CopyingTheRest, Some(copied)) if !is_last => {
            (MigrationStep::Verified, format!("sent {} more", copied.sent))
        }
        (MigrationStep::CopyingTheRest, Some(copied)) => {
            let whole = copied.size.map(|size| format!(", of {size}")).unwrap_or_default();
            (
                MigrationStep::HandedOver,
                format!("sent {} more{whole}; {target} owns it now", copied.sent),
            )
        }
        _ => return Ok(()),
    };
    if next == MigrationStep::HandedOver {
        let is_own = |it: &&mut Migration| is_joint && it.party == migration.party;
        for other in gates.later_migrations.iter_mut().filter(is_own) {
            hand_over(fleet, other, step.now);
            other.step = next;
        }
        hand_over(fleet, migration, step.now);
        (gates.stopped, gates.queue_leader) = Default::default();
    }
    fleet.log(step.now, Some(operation.id), format!("{}/{slot}: {news}", migration.service));
    gates.migration = Some(Migration { step: next, ..migration.clone() });
    Ok(())
}

/// On someone's word that the source is off. If it returns, its first orders lack the replica.
fn write_off(fleet: &mut Fleet, migration: &Migration) {
    let own = fleet.replicas_of(&migration.service).filter(|it| it.slot == migration.slot);
    let others = migration.party.iter().filter(|it| **it != migration.service);
    let others = others.flat_map(|it| fleet.replicas_of(it)).filter(|it| it.node == migration.from);
    for replica in own.chain(others).cloned().collect::<Vec<_>>() {
        fleet.set_replica(Replica { phase: Phase::Gone, ..replica });
    }
}

/// Each copy takes its original's name, and the original stays under the number of its folder.
fn hand_over(fleet: &mut Fleet, migration: &Migration, now: Now) {
    let mut seed = Seed { volumes: Default::default(), at: now.wall };
    for id in &migration.copies {
        let Some(copy) = fleet.volume(id) else { continue };
        let live = Volume { id: id.original(), ..copy.clone() };
        let source = fleet.volume(&live.id).filter(|it| fleet.node(it.node).is_some());
        let kept =
            source.map(|source| Volume { id: source.id.numbered(source.folder), ..source.clone() });
        fleet.forget_volume(id.clone());
        if let Some(kept) = kept {
            seed.volumes.insert(id.name.clone(), kept.stored_as());
            fleet.set_volume(kept);
        }
        fleet.set_volume(live);
    }
    // The new volumes may share files with the standby on their node, which is then no copy of one instant.
    let slot = migration.slot_id();
    let used = fleet.standbys_of(&slot).find(|it| it.node == migration.to).cloned();
    if let Some(standby) = used {
        fleet.set_standby(Standby { dropping: true, seed: None, ..standby });
    }
    if becomes_standby(fleet, migration) && !seed.volumes.is_empty() {
        fleet.set_standby(Standby {
            seed: Some(seed),
            ..Standby::new(slot, migration.from, now.wall)
        });
    }
}

/// Whether what the source has left is to be a standby, in place of a volume that is kept.
pub(super) fn becomes_standby(fleet: &Fleet, migration: &Migration) -> bool {
    migration.origin.is_owner()
        && fleet.service(&migration.service).is_some_and(|it| it.has_standby())
        && fleet.node(migration.from).is_some_and(|it| it.features.contains(&Feature::Copies))
}

/// For a roll-back: the unfinished copies go.
pub(super) fn discard_copies(fleet: &mut Fleet, operation: &Operation) {
    for id in operation.gates.unfinished_migrations().flat_map(|migration| &migration.copies) {
        if let Some(copy) = fleet.volume(id).cloned() {
            fleet.set_volume(Volume { purging: true, ..copy });
        }
    }
}

/// For a drain that gives up: unfinished copies go, and their slots stay on the source. Returns it
/// with a roll-back that leaves every other slot with its data.
pub(crate) fn call_off(fleet: &mut Fleet, operation: &Operation) -> Operation {
    discard_copies(fleet, operation);
    for migration in operation.gates.unfinished_migrations() {
        if let Some(mut service) = fleet.service(&migration.service).cloned() {
            Arc::make_mut(&mut service).rehome(migration.slot, migration.from);
            fleet.set_service(service);
        }
        for old in migration.party.iter().filter_map(|it| operation.previous.services.get(it)) {
            if let Some(service) = fleet.service(old.name()) {
                fleet.set_service(Service { slots: old.slots.clone(), ..Service::clone(service) });
            }
        }
    }
    let mut operation = operation.clone();
    (operation.gates.migration, operation.gates.later_migrations) = (None, Vec::new());
    for (name, old) in &mut Arc::make_mut(&mut operation.previous).services {
        if let Some(now) = fleet.service(name).filter(|it| it.is_tied()) {
            let old = Arc::make_mut(old);
            let has_moved = |slot: &&Assignment| old.home_of(slot.slot) != Some(slot.node);
            for Assignment { slot, node } in
                now.slots.iter().filter(has_moved).copied().collect::<Vec<_>>()
            {
                old.rehome(slot, node);
                old.arrivals.extend(now.arrivals.get(&slot).map(|it| (slot, it.clone())));
            }
        }
    }
    operation
}

pub(crate) fn describe(fleet: &Fleet, operation: &Operation) -> Option<String> {
    let Migration { service, slot, to, step, .. } = operation.gates.migration.as_ref()?;
    let to = fleet.node_name(*to);
    match step {
        MigrationStep::Copying => Some(format!("the data of {service}/{slot} to reach {to}")),
        MigrationStep::CopyingTheRest => {
            Some(format!("the rest of the data of {service}/{slot} to reach {to}, and be verified"))
        }
        MigrationStep::Stopping | MigrationStep::Verified | MigrationStep::HandedOver => None,
    }
}

//! The steps of a migration, and the copies that nodes make for them.

use std::sync::Arc;

use shared::api::status::Failure;
use shared::base::ids::{NodeId, ServiceName};
use shared::spec::volume::VolumeId;
use shared::wire::workload::{CopyOrder, ReadGrant, Source};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{
    Assignment, Gates, Migration, MigrationStep, Node, Operation, Phase, TransferId, Volume,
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
    TransferId { operation: operation.id, later_count, step: migration.step }
}

/// A slot runs on the source, and then nowhere until the target owns its data.
pub(crate) fn detours(operation: &Operation, service: &ServiceName) -> Vec<Detour> {
    let own = operation.gates.unfinished_migrations().filter(|it| it.service == *service);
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
        let order = |copy: &VolumeId| {
            let source = match &migration.folder {
                Some(folder) => Source::Folder(folder.clone()),
                None => Source::Node {
                    node: migration.from,
                    address: fleet.node(migration.from)?.control_address(),
                    volume: fleet.volume(&copy.original())?.stored_as(),
                },
            };
            Some(CopyOrder { source, copy: copy.clone(), pass, epoch: fleet.counters().epoch })
        };
        let orders = migration.copies.iter().map(order).collect::<Option<_>>()?;
        Some(Transfer { id, to: fleet.node(migration.to)?.clone(), orders })
    };
    fleet.running_operations().filter_map(transfer).collect()
}

/// What other nodes may read of this one's volumes.
pub(crate) fn grants(fleet: &Fleet, node: NodeId) -> Vec<ReadGrant> {
    let migrations = fleet.running_operations().filter_map(|it| it.gates.migration.as_ref());
    let own = migrations
        .filter(|it| it.from == node && it.folder.is_none() && it.step < MigrationStep::HandedOver);
    let granted = own.flat_map(|it| it.copies.iter().map(|copy| (copy.original(), it.to)));
    granted
        .filter_map(|(id, reader)| {
            Some(ReadGrant { volume: fleet.volume(&id)?.stored_as(), reader })
        })
        .collect()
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
    let Some(migration) = gates.migration.as_mut().filter(|it| it.step < MigrationStep::HandedOver)
    else {
        return Ok(());
    };
    let (fleet, observed) = (&mut *step.fleet, step.observed);
    let Migration { slot, from, to, .. } = *migration;
    if let Some(node) = [from, to].into_iter().find(|node| observed.is_absent(fleet, *node)) {
        return Err(Failure::because(format!("{} is lost", fleet.node_name(node))));
    }
    let copied = observed.transfers.get(&transfer_id(operation, migration)).cloned().transpose();
    let copied = copied.map_err(|why| Failure::because(format!("the copy failed: {why}")))?;
    let has_stopped = || {
        fleet.replicas_of(&migration.service).all(|it| it.slot != slot || it.phase == Phase::Gone)
    };
    let (next, news) = match (migration.step, copied) {
        (MigrationStep::Copying, Some(copied))
            if (may_stop || has_stopped()) && gates.services.is_empty() =>
        {
            (MigrationStep::Stopping, format!("copied {} while it ran", copied.size))
        }
        (MigrationStep::Stopping, _) if has_stopped() => {
            (MigrationStep::CopyingTheRest, "copying the rest".into())
        }
        (MigrationStep::CopyingTheRest, Some(copied)) => {
            hand_over(fleet, migration);
            let (sent, size, to) = (copied.sent, copied.size, fleet.node_name(to));
            (MigrationStep::HandedOver, format!("sent {sent} more, of {size}; {to} owns it now"))
        }
        _ => return Ok(()),
    };
    fleet.log(step.now, Some(operation.id), format!("{}/{slot}: {news}", migration.service));
    migration.step = next;
    Ok(())
}

/// Each copy takes its original's name, and the original stays under the number of its folder.
fn hand_over(fleet: &mut Fleet, migration: &Migration) {
    for id in &migration.copies {
        let Some(copy) = fleet.volume(id) else { continue };
        let live = Volume { id: id.original(), ..copy.clone() };
        let source = fleet.volume(&live.id).filter(|_| migration.folder.is_none());
        let kept =
            source.map(|source| Volume { id: source.id.numbered(source.folder), ..source.clone() });
        fleet.forget_volume(id.clone());
        if let Some(kept) = kept {
            fleet.set_volume(kept);
        }
        fleet.set_volume(live);
    }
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
    }
    let mut operation = operation.clone();
    (operation.gates.migration, operation.gates.later_migrations) = (None, Vec::new());
    for (name, old) in &mut Arc::make_mut(&mut operation.previous).services {
        if let Some(now) = fleet.service(name).filter(|it| it.spec.run.persistent) {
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
        MigrationStep::Stopping | MigrationStep::HandedOver => None,
    }
}

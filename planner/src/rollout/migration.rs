//! Moves one slot's volumes: copy → stop → copy the rest and verify → hand over → start.
//!
//! Ownership changes in one commit. A failure before it leaves the slot on the source, and one after
//! it on the target.

use std::sync::Arc;

use shared::ids::{Epoch, OperationId};
use shared::status::Failure;
use shared::volume::VolumeId;

use super::Step;
use crate::fleet::{
    Fleet, Holds, Key, Migration, MigrationStep, Node, Operation, Phase, Record, Volume,
};
use crate::observed::Observed;

/// One pass over a slot's volumes. It is safe to repeat, and does only what is left.
#[derive(Debug, Clone)]
pub struct Transfer {
    pub id: (OperationId, MigrationStep),
    pub epoch: Epoch,
    pub from: Arc<Node>,
    pub to: Arc<Node>,
    /// Each as the source stores it, and as the target is to.
    pub volumes: Vec<(VolumeId, VolumeId)>,
}

/// Those that the committed records call for, and that have no result yet.
pub fn transfers(fleet: &Fleet, observed: &Observed) -> Vec<Transfer> {
    let transfer = |operation: &Arc<Operation>| {
        let migration = operation.holds.migration.as_ref()?;
        let id = (operation.id, migration.step);
        let copies =
            matches!(migration.step, MigrationStep::Copying | MigrationStep::CopyingTheRest);
        if !copies || observed.transfers.contains_key(&id) {
            return None;
        }
        let pair =
            |copy: &VolumeId| Some((fleet.volume(&copy.original())?.stored_as(), copy.clone()));
        Some(Transfer {
            id,
            epoch: fleet.counters().epoch,
            from: fleet.node(migration.from)?.clone(),
            to: fleet.node(migration.to)?.clone(),
            volumes: migration.copies.iter().map(pair).collect::<Option<_>>()?,
        })
    };
    fleet.running_operations().filter_map(transfer).collect()
}

pub(super) fn advance(
    step: &mut Step,
    operation: &Operation,
    holds: &mut Holds,
) -> Result<(), Failure> {
    let Some(migration) = holds.migration.as_mut().filter(|it| it.step < MigrationStep::HandedOver)
    else {
        return Ok(());
    };
    let (fleet, observed) = (&mut *step.fleet, step.observed);
    let Migration { slot, from, to, .. } = *migration;
    if let Some(node) = [from, to].into_iter().find(|node| observed.is_absent(fleet, *node)) {
        return Err(Failure::because(format!("{} is lost", fleet.node_name(node))));
    }
    let copied = observed.transfers.get(&(operation.id, migration.step)).cloned().transpose();
    let copied = copied.map_err(|why| Failure::because(format!("the copy failed: {why}")))?;
    let has_stopped = || {
        fleet.replicas_of(&migration.service).all(|it| it.slot != slot || it.phase == Phase::Gone)
    };
    let (next, news) = match (migration.step, copied) {
        (MigrationStep::Copying, Some(copied)) if holds.gates.is_empty() => {
            (MigrationStep::Stopping, format!("copied {} while it ran", copied.size))
        }
        (MigrationStep::Stopping, _) if has_stopped() => {
            (MigrationStep::CopyingTheRest, "copying the rest".into())
        }
        (MigrationStep::CopyingTheRest, Some(copied)) => {
            hand_over(fleet, migration);
            let (sent, size, to) = (copied.sent, copied.size, fleet.node_name(to));
            (
                MigrationStep::HandedOver,
                format!("sent {sent} more and verified {size}; {to} owns it now"),
            )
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
        let (Some(copy), Some(source)) = (fleet.volume(id), fleet.volume(&id.original())) else {
            continue;
        };
        let live = Volume { id: source.id.clone(), ..copy.clone() };
        let kept = Volume { id: source.id.numbered(source.folder), ..source.clone() };
        fleet.delete(Key::Volume(id.clone()));
        fleet.put(Record::Volume(kept));
        fleet.put(Record::Volume(live));
    }
}

/// For a roll-back: the unfinished copies go.
pub(super) fn discard_copies(fleet: &mut Fleet, operation: &Operation) {
    for id in operation.holds.migration.iter().flat_map(|migration| &migration.copies) {
        if let Some(copy) = fleet.volume(id).cloned() {
            fleet.put(Record::Volume(Volume { purging: true, ..copy }));
        }
    }
}

pub(super) fn describe(fleet: &Fleet, operation: &Operation) -> Option<String> {
    let Migration { service, slot, to, step, .. } = operation.holds.migration.as_ref()?;
    let to = fleet.node_name(*to);
    match step {
        MigrationStep::Copying => Some(format!("the data of {service}/{slot} to reach {to}")),
        MigrationStep::CopyingTheRest => {
            Some(format!("the rest of the data of {service}/{slot} to reach {to}, and be verified"))
        }
        MigrationStep::Stopping | MigrationStep::HandedOver => None,
    }
}

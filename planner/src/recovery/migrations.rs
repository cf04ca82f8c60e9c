//! Migrations that the store has as under way. One may have finished since, and going on with it, or
//! taking it back, would then overwrite or purge the live data.

use std::sync::Arc;

use super::Inquiry;
use crate::Now;
use crate::fleet::{Fleet, Key, Migration, MigrationStep, Operation, Record, Service, Stage};

/// Returns those that it has ended.
pub fn end_all(fleet: &mut Fleet, now: Now) -> Vec<Migration> {
    let mut ended = Vec::new();
    for operation in fleet.running_operations().cloned().collect::<Vec<_>>() {
        let migration = operation.holds.migration.clone();
        if let Some(migration) = migration.filter(|it| it.step < MigrationStep::HandedOver) {
            let failure = Some(super::outcome_lost());
            let operation = Operation { failure, ..Operation::clone(&operation) };
            fleet.put(Record::Operation(Arc::new(operation.at(Stage::Ended, now.wall))));
            ended.push(migration);
        }
    }
    ended
}

/// Once the store has what the nodes say of their volumes: the slot goes where its data is. If the
/// target has not answered that is unknown, and the slot runs nowhere.
pub fn settle(fleet: &mut Fleet, inquiry: &Inquiry, migration: &Migration) {
    let mut owner = None;
    for copy in &migration.copies {
        owner = fleet.volume(&copy.original()).map(|live| live.node);
        if owner == Some(migration.to) {
            fleet.delete(Key::Volume(copy.clone()));
        }
    }
    let is_known = inquiry.get(&migration.to).is_some_and(Result::is_ok);
    if let Some((service, owner)) = fleet.service(&migration.service).zip(owner)
        && service.home_of(migration.slot).is_some()
    {
        let mut service = Service::clone(service);
        service.rehome(migration.slot, if is_known { owner } else { migration.to });
        fleet.put(Record::Service(Arc::new(service)));
    }
}

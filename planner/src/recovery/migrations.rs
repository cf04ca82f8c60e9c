//! Migrations that the store has as under way. One may have finished since, and going on with it, or
//! taking it back, would then overwrite or purge the live data.

use shared::base::units::Now;
use state::fleet::Fleet;
use state::records::{Migration, Operation, Service, Stage};

use super::NodeAnswers;

/// Returns those that it has ended.
pub fn end_all(fleet: &mut Fleet, now: Now) -> Vec<Migration> {
    let mut ended = Vec::new();
    for operation in fleet.running_operations().cloned().collect::<Vec<_>>() {
        if operation.gates.unfinished_migrations().next().is_some() {
            ended.extend(operation.gates.unfinished_migrations().cloned());
            let failure = Some(super::outcome_lost());
            let operation = Operation { failure, ..Operation::clone(&operation) };
            fleet.set_operation(operation.at(Stage::Ended, now.wall));
        }
    }
    ended
}

/// Once the store has what the nodes say of their volumes: the slot goes where its data is. If the
/// target has not answered that is unknown, and the slot runs nowhere.
pub fn settle(fleet: &mut Fleet, node_answers: &NodeAnswers, migration: &Migration) {
    let mut owner = None;
    for copy in &migration.copies {
        let live = fleet.volume(&copy.original());
        owner = live.map(|live| live.node);
        if live.is_some_and(|live| live.node == migration.to && Some(live.folder) >= copy.copy) {
            fleet.forget_volume(copy.clone());
        }
    }
    let is_known = node_answers.get(&migration.to).is_some_and(Result::is_ok);
    if let Some((service, owner)) = fleet.service(&migration.service).zip(owner)
        && service.home_of(migration.slot).is_some()
    {
        let mut service = Service::clone(service);
        service.rehome(migration.slot, if is_known { owner } else { migration.to });
        fleet.set_service(service);
    }
}

//! What changes when an operation enters a stage.

use std::sync::Arc;

use shared::api::status::Failure;
use state::fleet::Fleet;
use state::records::{Operation, Service, Stage, Target};

use crate::handover::switch_routes;
use crate::operations::kind_of;
use crate::step::Step;

pub fn services_of(fleet: &Fleet, operation: &Operation) -> Vec<Arc<Service>> {
    operation.services().filter_map(|name| fleet.service(name).cloned()).collect()
}

pub fn enter(step: &mut Step, operation: Operation, stage: Stage) {
    let fleet = &mut *step.fleet;
    for service in services_of(fleet, &operation) {
        match stage {
            Stage::Switching => switch_routes(fleet, &service, Some(operation.id), step.now),
            Stage::Retiring if service.leaving => {
                let slots = Vec::new();
                fleet.set_service(Service { slots, ..Service::clone(&service) });
            }
            Stage::Closing if service.leaving => fleet.delete_service(service.name()),
            _ => {}
        }
    }
    if operation.targets.contains(&Target::ProxyTable)
        && matches!(stage, Stage::Closing | Stage::Counting)
    {
        let mut settings = fleet.settings().clone();
        settings.outgoing_certificates.retain(|_| stage != Stage::Closing);
        // Until the end, a roll-back may need the old keys.
        if stage == Stage::Counting {
            settings.prune_keyring();
        }
        fleet.set_settings(settings);
    }
    kind_of(operation.mode).on_stage(step, &operation, stage);
    if stage == Stage::Counting {
        step.fleet.mark_services(operation.services().cloned());
    }
    step.fleet.set_operation(operation.at(stage, step.now.wall));
}

/// Ends an operation that has nothing to take back. What it began goes on by itself.
pub fn end_unfinished(step: &mut Step, operation: &Operation, failure: Failure) {
    let failure = operation.failure.clone().unwrap_or(Failure { rolled_back: false, ..failure });
    step.fleet.log(step.now, Some(operation.id), format!("failed: {}", failure.reason));
    enter(
        step,
        Operation { failure: Some(failure), paused: false, ..operation.clone() },
        Stage::Counting,
    );
}

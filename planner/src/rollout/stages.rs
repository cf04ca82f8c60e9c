//! What changes when an operation enters a stage, turns round, or is abandoned.

use std::sync::Arc;

use shared::service::{Count, ServiceSpec};
use shared::status::Failure;
use shared::text::joined;

use super::Step;
use crate::fleet::{Fleet, Operation, Record, Service, Stage, Target};

pub fn services_of(fleet: &Fleet, operation: &Operation) -> Vec<Arc<Service>> {
    operation.services().filter_map(|name| fleet.service(name).cloned()).collect()
}

pub fn enter(step: &mut Step, mut operation: Operation, stage: Stage) {
    let fleet = &mut *step.fleet;
    for service in services_of(fleet, &operation) {
        match stage {
            Stage::Switching => switch(fleet, &service, &operation, step.now),
            Stage::Retiring if service.leaving => {
                let slots = Vec::new();
                fleet.put(Record::Service(Arc::new(Service { slots, ..Service::clone(&service) })));
            }
            Stage::Closing if service.leaving => fleet.delete_service(service.name()),
            _ => {}
        }
    }
    if operation.targets.contains(&Target::ProxyTable) && stage == Stage::Closing {
        fleet.put(Record::Settings(crate::fleet::Settings {
            outgoing_certificates: Vec::new(),
            ..fleet.settings().clone()
        }));
    }
    operation.stage = stage;
    if stage == Stage::Ended {
        operation.ended_at = Some(step.now.wall);
        operation.previous = Arc::default();
        fleet.touched.services.extend(operation.services().cloned());
    }
    fleet.put(Record::Operation(Arc::new(operation)));
}

fn switch(fleet: &mut Fleet, service: &Service, operation: &Operation, now: crate::Now) {
    let switched = service.switched();
    let routes = &switched.published;
    if *routes != service.published {
        let shown =
            if routes.is_empty() { "none".into() } else { joined(routes.iter().take(5), ", ") };
        let more = if routes.len() > 5 { ", …" } else { "" };
        fleet.log(
            now,
            Some(operation.id),
            format!("{}: routes are now {shown}{more}", service.name()),
        );
    }
    if switched != *service {
        fleet.put(Record::Service(Arc::new(switched)));
    }
}

/// Returns every target to its previous definition, as a new revision.
pub fn roll_back(step: &mut Step, operation: &Operation, failure: Failure) {
    let fleet = &mut *step.fleet;
    let (previous, revision) = (&operation.previous, fleet.next_revision());
    fleet.log(step.now, Some(operation.id), format!("rolling back: {}", failure.reason));
    for name in operation.services() {
        let restored =
            previous.services.get(name).map(|old| Service { revision, ..Service::clone(old) });
        let service = match (restored, fleet.service(name)) {
            // Nodes may have joined since, and a global service belongs on them too.
            (Some(restored), Some(current))
                if (restored.count, current.count) == (Count::Global, Count::Global)
                    && !current.leaving =>
            {
                Service { slots: current.slots.clone(), ..restored }.succeeding(current)
            }
            (Some(restored), Some(current)) => restored.succeeding(current),
            (Some(restored), None) => {
                Service { published: Vec::new(), published_externals: Vec::new(), ..restored }
            }
            // It was new, so it goes again.
            (None, Some(current)) if !current.published.is_empty() => {
                Service { revision, leaving: true, ..Service::clone(current) }
            }
            // It never had a request, and its backend may be the very thing that HAProxy refuses.
            (None, Some(current)) => {
                let spec = ServiceSpec { routes: Vec::new(), ..ServiceSpec::clone(&current.spec) };
                Service {
                    revision,
                    spec: Arc::new(spec),
                    leaving: true,
                    slots: Vec::new(),
                    ..Service::clone(current)
                }
            }
            (None, None) => continue,
        };
        fleet.revise(service, operation.id);
    }
    let mut settings = fleet.settings().clone();
    if let Some(spec) = previous.fleet.clone() {
        (settings.fleet, settings.fleet_revision) = (spec, revision);
    }
    if let Some(spec) = previous.proxy.clone() {
        settings.replace_proxy(spec, revision);
    }
    fleet.put(Record::Settings(settings));
    let turned = Operation { stage: Stage::Rolling, failure: Some(failure), ..operation.clone() };
    fleet.put(Record::Operation(Arc::new(turned)));
}

/// Ends a roll-back that cannot finish now. The handover goes on without an operation. Routes
/// return only to services that can serve them; otherwise they stay where they are being served.
pub fn abandon(step: &mut Step, operation: Operation) {
    let can_switch = services_of(step.fleet, &operation).iter().all(|service| {
        let gains = !service.leaving
            && service.spec.routes.iter().any(|route| !service.published.contains(route));
        !gains
            || service.slots.is_empty()
            || step.fleet.replicas_of(service.name()).any(|replica| step.is_healthy(replica))
    });
    let stages = if can_switch {
        &[Stage::Switching, Stage::Retiring, Stage::Ended][..]
    } else {
        &[Stage::Ended]
    };
    stages.iter().for_each(|stage| enter(step, operation.clone(), *stage));
}

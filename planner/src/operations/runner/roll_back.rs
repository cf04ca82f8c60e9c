//! Turning an operation round, and ending a roll-back that cannot finish.

use shared::spec::route::Route;
use std::sync::Arc;

use shared::api::plan::PlanKind;
use shared::api::status::Failure;
use shared::base::ids::{Revision, ServiceName};
use shared::haproxy::render::RenderFormat;
use shared::spec::service::{Count, ServiceSpec};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{
    Assignment, Gates, Operation, Previous, Secret, Service, Settings, Stage, Target,
};

use super::stages::{enter, services_of};
use crate::global_slots::cover_node;
use crate::handover::Facts;
use crate::placement;
use crate::step::Step;

/// Returns every target to its previous definition, as a new revision.
pub fn roll_back(step: &mut Step, operation: &Operation, failure: Failure) {
    let fleet = &mut *step.fleet;
    let (previous, revision) = (&operation.previous, fleet.next_revision());
    fleet.log(step.now, Some(operation.id), format!("rolling back: {}", failure.reason));
    let unavailable = previous.services.iter().filter_map(|(name, old)| {
        let failed = fleet.service(name)?.spec.update.unavailable;
        (failed > old.spec.update.unavailable).then(|| (name.clone(), failed))
    });
    let gates = Gates { unavailable: unavailable.collect(), ..Default::default() };
    for name in operation.services() {
        restore_service(fleet, step.observed, operation, name, revision);
    }
    if let Some((old, known)) =
        previous.secret.as_ref().and_then(|old| Some((old, fleet.secret(&old.name)?)))
    {
        let sealed = known.sealed.clone();
        fleet.set_secret(Secret { sealed, ..Secret::clone(old) });
    }
    restore_settings(fleet, previous, revision);
    for (node, admission) in &previous.nodes {
        fleet.set_admission(*node, *admission);
        cover_node(fleet, step.observed, *node, step.now);
    }
    let turned = Operation {
        stage: Stage::Rolling,
        paused: false,
        gates,
        failure: Some(failure),
        ..operation.clone()
    };
    fleet.set_operation(turned);
}

fn restore_service(
    fleet: &mut Fleet,
    observed: &Observed,
    operation: &Operation,
    name: &ServiceName,
    revision: Revision,
) {
    let previous = &operation.previous;
    // One that was on its way out goes like a new one: its routes first, and then its replicas.
    // Behind a shut gate nothing has changed, though, and nothing of the new version may start.
    let is_untouched = operation.gates.services.contains_key(name);
    let restored = previous.services.get(name).filter(|old| !old.leaving || is_untouched);
    let restored = restored.map(|old| Service { revision, ..Service::clone(old) });
    if let (PlanKind::Movement, Some(old), Some(current)) =
        (operation.mode.kind(), previous.services.get(name), fleet.service(name))
    {
        let slots = restored_slots(fleet, observed, old, current);
        let service = Service { slots, arrivals: old.arrivals.clone(), ..Service::clone(current) };
        fleet.set_service(service);
        return;
    }
    let service = match (restored, fleet.service(name)) {
        (Some(restored), Some(current)) => {
            let slots = restored_slots(fleet, observed, &restored, current);
            let restored = Service { slots, ..restored };
            let restored = if is_untouched {
                restored
            } else {
                observed.keeping_image_volumes(restored, current)
            };
            restored.succeeding(current)
        }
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
        (None, None) => return,
    };
    let is_going = service.leaving;
    fleet.mark_failed(name, operation.id);
    fleet.revise(service, operation.id);
    // That revision has the failed definition too, and no later roll-back may return to it.
    if is_going {
        fleet.mark_failed(name, operation.id);
    }
}

fn restore_settings(fleet: &mut Fleet, previous: &Previous, revision: Revision) {
    let mut settings = fleet.settings().clone();
    if let Some(spec) = previous.fleet.clone() {
        (settings.fleet, settings.fleet_revision) = (spec, revision);
    }
    if let Some(table) = previous.backup.clone() {
        settings.backup = Some((revision, table));
    }
    settings.has_firewall &= !previous.lacked_firewall;
    settings.isolates_replicas &= !previous.lacked_isolation;
    if let Some(spec) = previous.proxy.clone() {
        settings.replace_proxy(spec, revision);
    }
    if let Some(format) = previous.render_format {
        let format = format.max(RenderFormat::V1Receiving);
        (settings.render_format, settings.proxy_revision) = (format, revision);
    }
    for (name, spec) in &previous.groups {
        match spec {
            Some(spec) => settings.groups.insert(name.clone(), (revision, spec.clone())),
            None => settings.groups.remove(name),
        };
    }
    fleet.set_settings(settings);
}

/// Where the slots were, as far as the nodes still allow.
fn restored_slots(
    fleet: &Fleet,
    observed: &Observed,
    old: &Service,
    current: &Service,
) -> Vec<Assignment> {
    if old.count == Count::Global {
        // Nodes may have joined since, and it belongs on them too, under the numbers that they have.
        let permitted =
            |slot: &&Assignment| fleet.node(slot.node).is_some_and(|node| old.permits(node));
        let is_new = |slot: &&Assignment| old.slots.iter().all(|known| known.node != slot.node);
        let since = current
            .slots
            .iter()
            .filter(|_| current.count == Count::Global)
            .filter(permitted)
            .filter(is_new);
        let since: Vec<_> = since.copied().collect();
        return placement::global(since.iter().map(|slot| slot.node), &old.slots, &since)
            .unwrap_or_else(|_| old.slots.clone());
    }
    // Where another version has gone there may be no room for this one, so fail-over places it.
    let may_stay = old.can_move() && old.run_revision == current.run_revision;
    let restored = |slot: &Assignment| {
        let elsewhere =
            current.home_of(slot.slot).filter(|_| may_stay && observed.is_absent(fleet, slot.node));
        Assignment { node: elsewhere.unwrap_or(slot.node), ..*slot }
    };
    old.slots.iter().map(restored).collect()
}

/// Ends a roll-back that cannot finish now. The handover goes on without an operation. Routes
/// return only to services that can serve them; otherwise they stay where they are being served.
pub fn abandon(step: &mut Step, operation: &Operation, leftovers: Vec<String>) {
    let failure = operation.failure.clone().map(|first| Failure { leftovers, ..first });
    let operation = Operation { failure, ..operation.clone() };
    let can_switch = services_of(step.fleet, &operation).iter().all(|service| {
        let mut gained = service.spec.routes.iter().filter(|it| !service.published.contains(it));
        // A replica of the failed version may lack the port that a route leads to.
        let is_served = |route: &Route| {
            step.fleet.replicas_of(service.name()).any(|replica| {
                let ports = &service.run_of(replica.revision).ports;
                Facts::of(step).is_healthy(replica)
                    && route.port().is_none_or(|name| ports.0.iter().any(|it| it.name == *name))
            })
        };
        service.leaving || service.slots.is_empty() || gained.all(is_served)
    });
    if can_switch && operation.targets.contains(&Target::ProxyTable) {
        let outgoing_certificates = Vec::new();
        let settings = Settings { outgoing_certificates, ..step.fleet.settings().clone() };
        step.fleet.set_settings(settings);
    }
    let stages = if can_switch {
        &[Stage::Switching, Stage::Retiring, Stage::Counting][..]
    } else {
        &[Stage::Counting]
    };
    for stage in stages {
        enter(step, operation.clone(), *stage);
    }
}

//! What is left to settle once a service is at rest.

use shared::base::ids::OperationId;
use shared::base::text::joined;
use shared::base::units::Now;
use shared::spec::route::Route;
use shared::spec::service::Count;
use state::fleet::Fleet;
use state::records::{Assignment, Service};

use super::pass::Handover;

pub fn switch_routes(
    fleet: &mut Fleet,
    service: &Service,
    operation: Option<OperationId>,
    now: Now,
) {
    let switched = service.switched();
    let routes = &switched.published;
    if *routes != service.published {
        let shown =
            if routes.is_empty() { "none".into() } else { joined(routes.iter().take(5), ", ") };
        let more = if routes.len() > 5 { ", …" } else { "" };
        fleet.log(now, operation, format!("{}: routes are now {shown}{more}", service.name()));
    }
    if switched != *service {
        fleet.set_service(switched);
    }
}

/// Those that an abandoned roll-back could not return. One that another service has too must
/// change hands in one step, which takes an operation.
fn may_settle_routes(handover: &Handover, service: &Service) -> bool {
    let is_its_own = |route: &Route| handover.step.fleet.claimants(&route.claim()).count() == 1;
    let mut replicas = handover.step.fleet.replicas_of(handover.name);
    handover.constraints.operation.is_none()
        && !service.leaving
        && service.published != service.spec.routes
        && handover.progress.slots_to_go == 0
        && !service.awaits_externals()
        && replicas.any(|replica| replica.exposed && handover.facts().is_available(replica))
        && service.published.iter().chain(&service.spec.routes).all(is_its_own)
}

/// Forgets what no replica runs any more, global slots whose node has been removed, and a
/// service whose abandoned removal has finished.
pub(super) fn tidy(handover: &mut Handover, service: &Service) {
    let empty = service.slots.is_empty() && handover.progress.replicas_to_retire == 0;
    if service.leaving && empty && handover.constraints.operation.is_none() {
        return handover.step.fleet.delete_service(handover.name);
    }
    let fleet = &*handover.step.fleet;
    if may_settle_routes(handover, service) {
        return switch_routes(handover.step.fleet, service, None, handover.step.now);
    }
    let used = |revision| fleet.replicas_of(handover.name).any(|r| r.revision == revision);
    let obsolete = |slot: &Assignment| {
        service.count == Count::Global
            && fleet.departure(slot.node).is_some()
            && fleet.data_of(service, slot.slot).next().is_none()
    };
    if service.older_runs.iter().any(|(revision, _)| !used(*revision))
        || service.slots.iter().any(obsolete)
    {
        let mut service = service.clone();
        service.older_runs.retain(|(revision, _)| used(*revision));
        service.slots.retain(|slot| !obsolete(slot));
        handover.step.fleet.set_service(service);
    }
}

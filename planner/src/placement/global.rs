//! Global services follow the nodes.

use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::Now;
use shared::spec::service::Count;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Node, Service};

use super::{Room, Shortage, global, is_eligible};

fn lacks(service: &Service, observed: &Observed, node: &Node) -> bool {
    service.count == Count::Global
        && !service.leaving
        && is_eligible(node, observed)
        && service.permits(node)
        && observed.node(node.id).cannot_run(&super::Rule::of(&service.spec).needs).is_none()
        && service.slots.iter().all(|slot| slot.node != node.id)
}

/// Gives the service a slot on the node, if it should have one and has none.
pub fn cover(
    fleet: &Fleet,
    observed: &Observed,
    room: &mut Room,
    service: &mut Service,
    node: &Node,
) -> Result<(), Shortage> {
    // The handover shows a fault in the stored slots, and holds the service.
    if lacks(service, observed, node)
        && let Ok(slots) = global([node.id], &service.slots, &fleet.slots_with_data(service))
    {
        room.claim_on(node.id, service.spec.run.reserve)?;
        service.slots = slots;
    }
    Ok(())
}

/// Does that for every service, on a node that has become eligible.
pub fn cover_node(fleet: &mut Fleet, observed: &Observed, node: NodeId, now: Now) {
    let Some(node) = fleet.node(node).cloned() else { return };
    let services: Vec<_> = fleet
        .global_services()
        .filter(|service| lacks(service, observed, &node))
        .cloned()
        .collect();
    if services.is_empty() {
        return;
    }
    fleet.refresh_claims();
    let mut room = Room::new(fleet, observed);
    for mut service in services.into_iter().map(Arc::unwrap_or_clone) {
        match cover(fleet, observed, &mut room, &mut service, &node) {
            Ok(()) => fleet.set_service(service),
            Err(why) => fleet.log(
                now,
                None,
                format!("no room for global service {}: {why}", service.name()),
            ),
        }
    }
    fleet.refresh_claims();
}

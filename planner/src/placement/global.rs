//! Global services follow the nodes.

use shared::spec::service::Count;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Node, Service};

use super::{Room, Shortage, global, is_eligible};

pub(crate) fn lacks_global_slot(service: &Service, observed: &Observed, node: &Node) -> bool {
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
    // The handover shows a fault in the stored slots, and leaves the service alone.
    if lacks_global_slot(service, observed, node)
        && let Ok(slots) = global([node.id], &service.slots, &fleet.slots_with_data(service))
    {
        room.nat_obstacle(&service.spec, node.id).map_or(Ok(()), Err)?;
        room.claim_on(node.id, service.spec.run.reserve)?;
        room.nat.add(&service.spec, node.id);
        service.slots = slots;
    }
    Ok(())
}

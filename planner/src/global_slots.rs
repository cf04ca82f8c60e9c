//! Stores the slots that global services get on a node, as [`crate::placement`] decides them.

use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::Now;
use state::fleet::Fleet;
use state::observed::Observed;

use crate::placement::{Room, cover, lacks_global_slot};

/// Gives every global service its slot on a node that has become eligible.
pub fn cover_node(fleet: &mut Fleet, observed: &Observed, node: NodeId, now: Now) {
    let Some(node) = fleet.node(node).cloned() else { return };
    let services: Vec<_> = fleet
        .global_services()
        .filter(|service| lacks_global_slot(service, observed, &node))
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

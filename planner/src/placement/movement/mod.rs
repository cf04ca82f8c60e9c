//! Which slots leave their nodes, and for where. The handover carries that out.

mod evacuation;
mod loss;
mod rebalance;
mod validation;

pub use evacuation::{Evacuation, Evacuee, Turns, evacuate, evacuate_to};
pub use loss::forecast_loss;
pub use rebalance::{Rebalancing, rebalance};
use shared::api::plan::Move;
use shared::base::ids::NodeId;
use state::fleet::Fleet;
use state::records::{Assignment, Service};
pub use validation::{PlanFault, validate};

use super::Room;

/// With no destination, it is a held move.
pub fn move_of(
    fleet: &Fleet,
    room: &Room,
    service: &Service,
    from: Assignment,
    to: Option<NodeId>,
) -> Move {
    Move {
        service: service.name().clone(),
        slot: from.slot,
        from: fleet.node_name(from.node),
        from_id: from.node,
        to: to.and_then(|to| room.space(to)).map(|space| space.node.name.clone()),
        to_id: to,
        needs_volume_migration: to.is_none(),
        volumes: service.volumes_of(from.slot).filter(|_| to.is_none()).collect(),
    }
}

/// What ties a held move to its node.
pub fn why_immovable(staying: &Move) -> String {
    match &staying.volumes[..] {
        [] => "it is persistent".into(),
        [volume] => format!("its volume {volume} would have to be migrated"),
        volumes => {
            format!(
                "its volumes {} would have to be migrated",
                shared::base::text::joined(volumes, ", ")
            )
        }
    }
}

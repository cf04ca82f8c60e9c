//! The plan for a node that is going down and cannot be drained: whatever can move, does.

use shared::ids::NodeName;
use shared::wire::Problem;

use super::Proposer;
use crate::movement::{Evacuee, Outcome, evacuate_to};
use crate::placement::Room;

impl Proposer<'_> {
    pub(super) fn evacuate(&mut self, name: &NodeName) -> Result<(), Problem> {
        let fleet = self.fleet;
        let mut room = Room::new(fleet, self.observed);
        for node in fleet.existing_nodes(std::slice::from_ref(name))? {
            room.close(node.id);
            let tenants = fleet.tenants(node.id).into_iter().filter_map(|name| fleet.service(name));
            let evacuees = tenants
                .filter(|service| service.can_move())
                .filter_map(|service| Evacuee::of(service, |slot| slot.node == node.id));
            let Outcome { moves, stuck } = evacuate_to(fleet, &mut room, evacuees.collect(), &[]);
            self.warnings.extend(stuck.iter().map(|(service, slot, shortage)| {
                format!("{}/{} stays on {name}: {shortage}", service.name(), slot.slot)
            }));
            self.drafts.services = self.moved(&moves);
            self.moves = moves;
        }
        Ok(())
    }
}

//! The plans around a shutdown: whatever can leave the node does, and whatever still fits returns.

use std::collections::BTreeMap;

use shared::base::ids::NodeName;
use shared::wire::Problem;
use state::records::Assignment;

use super::Proposer;
use crate::placement::movement::{Evacuee, Outcome, evacuate_to, move_of};
use crate::placement::{Room, Rule};

impl Proposer<'_> {
    pub(super) fn bring_back(&mut self, name: &NodeName) -> Result<(), Problem> {
        let fleet = self.fleet;
        let (node, mut room) = (fleet.existing_node(name)?, Room::new(fleet, self.observed));
        let mut displaced = fleet.upkeep_of(node).displaced.clone();
        displaced.sort_by(|a, b| (&a.service, a.slot).cmp(&(&b.service, b.slot)));
        for slots in displaced.chunk_by(|a, b| a.service == b.service) {
            let Some(service) =
                fleet.service(&slots[0].service).filter(|it| it.can_move() && !it.leaving)
            else {
                continue;
            };
            let is_open = room
                .space(node.id)
                .is_some_and(|it| it.eligible && it.is_permitted(&Rule::of(&service.spec)));
            let mut counts = BTreeMap::<_, usize>::new();
            service.slots.iter().for_each(|it| *counts.entry(it.node).or_default() += 1);
            for slot in
                slots.iter().filter(|it| is_open && service.home_of(it.slot) == Some(it.node))
            {
                let from = Assignment { slot: slot.slot, node: slot.node };
                // A move would leave what its container has written behind.
                let is_stateless =
                    self.observed.image_volumes_of(service.name(), from).all(|it| it.is_left);
                if is_stateless
                    && counts.get(&node.id) < counts.get(&from.node)
                    && room.claim_on(node.id, service.spec.run.reserve).is_ok()
                {
                    counts.entry(from.node).and_modify(|count| *count -= 1);
                    *counts.entry(node.id).or_default() += 1;
                    self.moves.push(move_of(fleet, &room, service, from, Some(node.id)));
                }
            }
        }
        self.drafts.services = self.moved(&self.moves);
        Ok(())
    }

    pub(super) fn evacuate(&mut self, name: &NodeName) -> Result<(), Problem> {
        let fleet = self.fleet;
        let mut room = Room::new(fleet, self.observed);
        for node in fleet.existing_nodes(std::slice::from_ref(name))? {
            room.close(node.id);
            let services_on =
                fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name));
            let evacuees = services_on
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

//! Moves with no change to any node: `rebalance`, and those around a shutdown, where whatever can leave
//! the node does, and whatever still fits returns.

use std::collections::BTreeMap;

use shared::api::plan::Move;
use shared::api::status::Failure;
use shared::base::ids::NodeName;
use shared::base::text::joined;
use shared::wire::Problem;
use state::fleet::bad_request;
use state::records::{Assignment, Operation};

use super::{Kind, runner};
use crate::placement::movement::{self, Evacuation, Evacuee, evacuate_to, move_of, why_immovable};
use crate::placement::{Room, Rule};
use crate::proposal::Proposer;
use crate::proposal::moves::{draft_moves, moved};
use crate::step::Step;

pub(super) struct Rebalance;

impl Kind for Rebalance {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::roll_back(step, operation, failure);
    }
}

pub(super) fn propose(proposer: &mut Proposer, max_moves: Option<u32>) -> Result<(), Problem> {
    proposer.drafts.rules.never_adds_nodes = true;
    if max_moves == Some(0) {
        return Err(bad_request("with a limit of 0 moves, nothing could move"));
    }
    let found = movement::rebalance(proposer.fleet, proposer.observed, max_moves);
    let staying: Vec<_> = found.outcome.moves.iter().filter(|moved| moved.to.is_none()).collect();
    let stays = |staying: &&Move| {
        format!(
            "{}/{} stays on {}: {}",
            staying.service,
            staying.slot,
            staying.from,
            why_immovable(staying)
        )
    };
    proposer.warnings.extend(staying.iter().map(stays));
    if !found.busy.is_empty() {
        let names = joined(found.busy.iter().map(|service| service.name()), ", ");
        proposer.warnings.push(format!("left alone while an operation changes them: {names}"));
    }
    if found.has_more {
        proposer.warnings.push("more can move after this; run `tidewall rebalance` again".into());
    }
    let stuck = found.outcome.stuck.iter().map(|(service, ..)| service.name());
    let concerned = staying.iter().map(|staying| &staying.service).chain(stuck);
    let concerned: BTreeMap<_, _> =
        concerned.filter_map(|name| Some((name.clone(), proposer.fleet.service(name)?))).collect();
    draft_moves(proposer, found.outcome);
    proposer.list_bystanders(concerned.into_values().collect());
    Ok(())
}

pub(super) fn bring_back(proposer: &mut Proposer, name: &NodeName) -> Result<(), Problem> {
    proposer.drafts.rules.never_adds_nodes = true;
    let fleet = proposer.fleet;
    let (node, mut room) = (fleet.existing_node(name)?, Room::new(fleet, proposer.observed));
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
        for slot in &service.slots {
            *counts.entry(slot.node).or_default() += 1;
        }
        for slot in slots.iter().filter(|it| is_open && service.home_of(it.slot) == Some(it.node)) {
            let from = Assignment { slot: slot.slot, node: slot.node };
            // A move would leave what its container has written behind.
            let is_stateless =
                proposer.observed.image_volumes_of(service.name(), from).all(|it| it.is_left);
            if is_stateless
                && counts.get(&node.id) < counts.get(&from.node)
                && room.claim_on(node.id, service.spec.run.reserve).is_ok()
            {
                counts.entry(from.node).and_modify(|count| *count -= 1);
                *counts.entry(node.id).or_default() += 1;
                proposer.moves.push(move_of(fleet, &room, service, from, Some(node.id)));
            }
        }
    }
    proposer.drafts.services = moved(proposer, &proposer.moves);
    Ok(())
}

pub(super) fn evacuate(proposer: &mut Proposer, name: &NodeName) -> Result<(), Problem> {
    proposer.drafts.rules.never_adds_nodes = true;
    let fleet = proposer.fleet;
    let mut room = Room::new(fleet, proposer.observed);
    for node in fleet.existing_nodes(std::slice::from_ref(name))? {
        room.close(node.id);
        let services =
            fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name));
        let evacuees = services
            .filter(|service| service.can_move())
            .filter_map(|service| Evacuee::of(service, |slot| slot.node == node.id));
        let Evacuation { moves, stuck } = evacuate_to(fleet, &mut room, evacuees.collect(), &[]);
        proposer.warnings.extend(stuck.iter().map(|(service, slot, shortage)| {
            format!("{}/{} stays on {name}: {shortage}", service.name(), slot.slot)
        }));
        proposer.drafts.services = moved(proposer, &moves);
        proposer.moves = moves;
    }
    Ok(())
}

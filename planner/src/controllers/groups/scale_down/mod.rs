//! Which nodes the fleet can do without, and which of them go now.
//!
//! A pass goes: eligibility, then a joint simulation of the removals, then release.

mod eligibility;
mod packing;
mod release;
mod surge;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

pub use eligibility::utilisation;
use eligibility::{Candidate, Remainder};
use packing::Packing;
use shared::api::upkeep::{Reason, VerdictCode};
use shared::base::ids::NodeId;
use shared::base::units::Moment;
use shared::spec::group::Share;
use state::fleet::Fleet;
use state::observed::Observed;
use surge::SurgeCheck;

use super::{Deletions, Offer};
use crate::placement::Room;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeVerdict {
    pub code: VerdictCode,
    pub detail: String,
}

impl NodeVerdict {
    pub fn new(code: VerdictCode, detail: impl ToString) -> Self {
        Self { code, detail: detail.to_string() }
    }
}

pub struct Input<'a> {
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    /// The nodes that may go, if their groups shrink.
    pub candidates: &'a BTreeSet<NodeId>,
    /// The nodes that may take their slots, if they are eligible.
    pub destinations: &'a BTreeSet<NodeId>,
    pub deletions: &'a Deletions,
    pub now: Moment,
}

#[derive(Debug, Clone, Default)]
pub struct ScaleDownDecision {
    pub utilisation: BTreeMap<NodeId, Share>,
    /// One for every node.
    pub verdicts: BTreeMap<NodeId, NodeVerdict>,
    /// To delete now, in this order.
    pub empty: Vec<Offer>,
    pub to_drain: Vec<Offer>,
}

#[derive(Debug, Clone, Default)]
pub struct ScaleDownPlanner {
    /// Since when each has been unneeded in every pass.
    pub unneeded: BTreeMap<NodeId, Moment>,
}

impl ScaleDownPlanner {
    pub fn reset(&mut self) {
        self.unneeded.clear();
    }

    pub fn plan(&mut self, input: &Input) -> ScaleDownDecision {
        let room = Room::new(input.fleet, input.observed);
        let is_destination = |node| {
            input.destinations.contains(&node) && input.deletions.deletion_of(node).is_none()
        };
        let mut packing = Packing::new(input.fleet, &room, is_destination);
        let mut decision = ScaleDownDecision::default();
        let mut candidates = eligibility::screen(input, &room, &packing, &mut decision);

        // Those that were unneeded before keep their place, so that their timers can run out.
        candidates.sort_by_key(|it| {
            (
                !it.is_empty,
                self.unneeded.get(&it.node.id).map_or((1, input.now), |since| (0, *since)),
                it.utilisation,
                Reverse(it.at),
            )
        });
        let is_candidate: BTreeSet<_> = candidates.iter().map(|it| it.at).collect();
        let mut order: Vec<_> =
            (0..room.spaces().len()).filter(|at| !is_candidate.contains(at)).collect();
        order.sort_by_key(|at| decision.utilisation[&room.spaces()[*at].node.id]);
        order.extend(candidates.iter().rev().map(|it| it.at));
        packing.prefer(order);

        let unneeded = simulate(input, &room, &mut packing, candidates, &mut decision);
        let before = std::mem::take(&mut self.unneeded);
        let mut released = Vec::new();
        for candidate in unneeded {
            let id = candidate.node.id;
            let since =
                *self.unneeded.entry(id).or_insert(before.get(&id).copied().unwrap_or(input.now));
            match release::reason_to_keep(input, &candidate, since) {
                Some(verdict) => drop(decision.verdicts.insert(id, verdict)),
                None => released.push(candidate),
            }
        }

        let mut moves = packing
            .moves_from(&released.iter().filter(|it| !it.is_lost).map(|it| it.node.id).collect());
        for Candidate { node, is_empty, is_lost, .. } in released {
            let reason = if is_lost { Reason::Lost } else { Reason::Unneeded };
            let (verdict, offers) = if is_empty {
                (
                    NodeVerdict::new(VerdictCode::DeleteEmpty, "it is to be deleted now"),
                    &mut decision.empty,
                )
            } else {
                (
                    NodeVerdict::new(
                        VerdictCode::DeleteAfterDrain,
                        "it is to be drained and deleted now",
                    ),
                    &mut decision.to_drain,
                )
            };
            offers.push(Offer {
                node: node.id,
                group: node.grant.group.clone(),
                reason,
                moves: moves.remove(&node.id).unwrap_or_default(),
            });
            decision.verdicts.insert(node.id, verdict);
        }
        decision
    }
}

/// Returns those that can all go together. Each success is kept for the next candidate to see.
fn simulate<'a>(
    input: &Input,
    room: &Room,
    packing: &mut Packing,
    candidates: Vec<Candidate<'a>>,
    decision: &mut ScaleDownDecision,
) -> Vec<Candidate<'a>> {
    // Slots that have yet to leave a node on its way out get the room first.
    let stranded = input.deletions.iter().find_map(|deletion| {
        let outcome = packing.evacuate(room.position(deletion.node)?, &deletion.moves);
        packing.keep();
        outcome.err().map(|why| {
            NodeVerdict::new(
                VerdictCode::NoPlaceToMove,
                format_args!(
                    "{} is leaving, and {}",
                    input.fleet.node_name(deletion.node),
                    why.detail
                ),
            )
        })
    });
    let (surge, mut remainder) = (SurgeCheck::new(packing), Remainder::new(input));
    let mut remove = |candidate: &Candidate| {
        // It has no room to lose, and its slots do not wait for its deletion to move.
        if candidate.is_lost {
            return Ok(());
        }
        if let Some(verdict) = stranded.clone().or_else(|| remainder.objection(input, candidate)) {
            return Err(verdict);
        }
        let (at, was_open) = (candidate.at, packing.bins[candidate.at].is_open);
        packing.set_open(at, false);
        let outcome = packing.evacuate(at, &[]).and_then(|()| {
            if let Some(group) = packing.short_of_headroom(at) {
                Err(NodeVerdict::new(
                    VerdictCode::NoHeadroom,
                    format_args!(
                        "without it, group {group} would have less free than its \
                         `headroom`"
                    ),
                ))
            } else if let Some(service) = surge.starved(packing) {
                Err(NodeVerdict::new(
                    VerdictCode::NoRoomToSurge,
                    format_args!(
                        "without it, a deploy of {service} would have no room to start \
                         new replicas first"
                    ),
                ))
            } else {
                Ok(())
            }
        });
        if outcome.is_ok() {
            packing.keep();
            remainder.count_out(input, candidate);
        } else {
            packing.undo();
            packing.set_open(at, was_open);
        }
        outcome
    };
    let mut unneeded = Vec::new();
    for candidate in candidates {
        match remove(&candidate) {
            Ok(()) => unneeded.push(candidate),
            Err(verdict) => drop(decision.verdicts.insert(candidate.node.id, verdict)),
        }
    }
    unneeded
}

//! Plans that move slots: a drain, and a rebalance.

use std::collections::BTreeMap;

use shared::api::plan::{BlockerCode, Destination, Move};
use shared::base::ids::NodeName;
use shared::base::text::joined;
use shared::spec::service::Count;
use shared::wire::Problem;
use state::fleet::bad_request;
use state::records::{Admission, Assignment, Node, Target};

use super::Proposer;
use super::blockers::in_progress;
use super::drafts::{Draft, NodeDraft};
use crate::placement::Room;
use crate::placement::movement::{self, Evacuee, Outcome, anchor_of, evacuate_to, move_of};

impl Proposer<'_> {
    pub(super) fn drain(
        &mut self,
        names: &[NodeName],
        stop_persistent: bool,
        destinations: &[Destination],
    ) -> Result<(), Problem> {
        let fleet = self.fleet;
        let mut room = Room::new(fleet, self.observed);
        for node in fleet.existing_nodes(names)? {
            room.close(node.id);
            let is_empty = node.admission == Admission::Emptied
                && fleet.replicas_on(node.id).all(|it| it.phase == state::records::Phase::Gone);
            if is_empty && self.is_free(node) {
                continue;
            }
            if self.observed.node(node.id).lost {
                let message = format!(
                    "{0} is lost, so nothing can be seen to stop there. If it is \
                     gone for good, `tidewall node rm {0}`",
                    node.name
                );
                self.block(BlockerCode::NodeLost, &node.name, message);
            }
            if fleet
                .edges()
                .any(|edge| edge.id == node.id && edge.duty == state::records::Duty::InService)
            {
                self.warnings.push(format!(
                    "the proxy on {0} goes on serving; `tidewall proxy drain {0}` takes it out",
                    node.name
                ));
            }
            let new = Node { admission: Admission::Emptied, ..Node::clone(node) };
            self.drafts.nodes.push(NodeDraft { old: node.clone(), new: Some(new) });
        }
        let mut evacuees = Vec::new();
        for service in self.services_on() {
            let evacuee =
                Evacuee::of(service, |slot| self.drafts.admission_of(slot.node).is_some());
            if !service.can_move() {
                evacuee
                    .iter()
                    .for_each(|evacuee| self.stop_in_place(&room, evacuee, stop_persistent));
            }
            // Its roll-back would bring slots back to the node.
            let busy = fleet.operation_on_service(service.name()).filter(|first| {
                let before = first.previous.services.get(service.name());
                before.into_iter().chain([service]).any(|version| version.count != Count::Global)
            });
            match (busy, evacuee.filter(|_| service.can_move())) {
                (Some(first), _) => {
                    let message = in_progress(first, &Target::Service(service.name().clone()));
                    self.block(BlockerCode::OperationInProgress, service.name(), message);
                }
                (None, evacuee) => evacuees.extend(evacuee),
            }
        }
        let outcome = evacuate_to(fleet, &mut room, evacuees, destinations);
        self.hold_moves(outcome);
        self.list_bystanders(self.services_on());
        Ok(())
    }

    /// Global slots are stopped last. Persistent ones are stopped only if the operator says so.
    fn stop_in_place(
        &mut self,
        room: &Room,
        Evacuee { service, slots }: &Evacuee,
        stop_persistent: bool,
    ) {
        let (fleet, name) = (self.fleet, service.name());
        let observed = self.observed;
        let runs = |slot: &&Assignment| !observed.is_dormant(fleet, service, slot.node);
        if !service.spec.run.persistent {
            let stays = |slot: &Assignment| {
                slots.binary_search(slot).is_err() && !fleet.is_being_drained(slot.node)
            };
            if fleet.is_proxied(service)
                && slots.iter().any(|slot| runs(&slot))
                && !service.slots.iter().filter(runs).any(stays)
            {
                let message =
                    format!("{name} is global and routed, and no other node would run it");
                self.block(BlockerCode::LastReplica, name, message);
            }
            return;
        }
        for slot in slots.iter().filter(runs) {
            let held = move_of(fleet, room, service, *slot, None);
            let (slot, node) = (held.slot, &held.from);
            if stop_persistent {
                self.warnings.push(format!(
                    "{name}/{slot} stays stopped until `tidewall node uncordon {node}`"
                ));
            } else {
                let message = format!(
                    "{name}/{slot} cannot leave {node}: {}. `tidewall volume migrate {name}/{slot} \
                     --to NODE` moves it; --stop-persistent stops it there until the node is uncordoned",
                    anchor_of(&held)
                );
                self.block(BlockerCode::NeedsVolumeMigration, name, message);
                self.moves.push(held);
            }
        }
    }

    pub(super) fn rebalance(&mut self, max_moves: Option<u32>) -> Result<(), Problem> {
        if max_moves == Some(0) {
            return Err(bad_request("with a limit of 0 moves, nothing could move"));
        }
        let found = movement::rebalance(self.fleet, self.observed, max_moves);
        let held: Vec<_> = found.outcome.moves.iter().filter(|moved| moved.to.is_none()).collect();
        let stays = |held: &&Move| {
            format!("{}/{} stays on {}: {}", held.service, held.slot, held.from, anchor_of(held))
        };
        self.warnings.extend(held.iter().map(stays));
        if !found.busy.is_empty() {
            let names = joined(found.busy.iter().map(|service| service.name()), ", ");
            self.warnings.push(format!("left alone while an operation changes them: {names}"));
        }
        if found.has_more {
            self.warnings.push("more can move after this; run `tidewall rebalance` again".into());
        }
        let stuck = found.outcome.stuck.iter().map(|(service, ..)| service.name());
        let concerned = held.iter().map(|held| &held.service).chain(stuck);
        let concerned: BTreeMap<_, _> =
            concerned.filter_map(|name| Some((name.clone(), self.fleet.service(name)?))).collect();
        self.hold_moves(found.outcome);
        self.list_bystanders(concerned.into_values().collect());
        Ok(())
    }

    /// The operation holds each service that moves. One slot with nowhere to go blocks the plan.
    fn hold_moves(&mut self, Outcome { moves, stuck }: Outcome) {
        self.drafts.services = self.moved(&moves);
        self.moves.extend(moves);
        for slots in stuck.chunk_by(|a, b| a.0.name() == b.0.name()) {
            let (service, first, shortage) = &slots[0];
            let (name, node) = (service.name(), self.fleet.node_name(first.node));
            let why = match self.fleet.node(first.node) {
                _ if self.drafts.admission_of(first.node).is_some() => "",
                Some(node) if service.permits(node) => ", which is cordoned,",
                _ => ", which it no longer permits,",
            };
            let more = if slots.len() > 1 {
                format!(" ({} of its slots have none)", slots.len())
            } else {
                String::new()
            };
            let message = format!(
                "{name}/{} on {node}{why} has no node to go to{more}: {shortage}",
                first.slot
            );
            self.block(BlockerCode::NoDestination, name, message);
        }
    }

    /// A draft for each service that has a move which is not held. They are in order of service.
    pub(super) fn moved(&self, moves: &[Move]) -> Vec<Draft> {
        let draft = |moves: &[Move]| {
            let mut draft = Draft::moving(self.fleet.service(&moves[0].service)?);
            for moved in moves {
                moved.to_id.into_iter().for_each(|to| draft.new.rehome(moved.slot, to));
            }
            Some(draft).filter(Draft::changes_anything)
        };
        moves.chunk_by(|a, b| a.service == b.service).filter_map(draft).collect()
    }
}

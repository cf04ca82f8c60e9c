//! The way back into service, for a node whose removal fails or is called off.

use shared::ids::NodeId;
use shared::plan::Intent;
use shared::provider::InstanceState;
use shared::status::Failure;
use shared::units::Period;
use shared::upkeep::Reason;

use super::launches::Census;
use super::{Growth, Refusal, Round, Subject};
use crate::fleet::{Duty, Node, Removal, RemovalPhase, Setback, Target, Tenure};
use crate::placement::cover_node;

const LONGEST_BACK_OFF: Period = Period::seconds(24 * 3600);

impl Round<'_, '_> {
    pub(super) fn fail(&mut self, id: NodeId, failure: Failure) {
        let can_return = self
            .step
            .fleet
            .tenure(id)
            .and_then(|tenure| tenure.phase())
            // A host that has rebooted is sound, and its proxy must not stay out of service.
            .is_some_and(|phase| {
                phase.can_be_called_off() || matches!(phase, RemovalPhase::Reopening(_))
            });
        self.step.fleet.log(self.step.now, None, failure.reason.clone());
        if can_return {
            self.turn_back(id, "returns to service");
        } else {
            self.end(id);
        }
        self.steward.results.record(self.step.now.moment, id, Err(failure));
    }

    pub(super) fn turn_back(&mut self, id: NodeId, what: &str) {
        let Some(tenure) = self.step.fleet.tenure(id).cloned() else { return };
        let Some(Removal { phase, is_detached, .. }) = tenure.removal else { return };
        self.log(id, what);
        if let RemovalPhase::Draining(operation) | RemovalPhase::LeavingEdge(operation) = phase {
            let running = self
                .step
                .fleet
                .operation(operation)
                .filter(|it| it.failure.is_none() && !it.state().has_ended());
            if let Some(operation) = running.cloned() {
                self.rollout.give_up(self.step, &operation, Failure::because("it was called off"));
            }
        }
        self.enter(
            id,
            if phase == RemovalPhase::Detached {
                RemovalPhase::Reattaching
            } else {
                RemovalPhase::Returning
            },
        );
        if phase == RemovalPhase::Detached && self.step.fleet.group(&tenure.group).launch.is_some()
        {
            // Whether its replacement stays is known only when the launch has ended.
            self.step.fleet.edit_group(&tenure.group, |group| {
                group.launch.iter_mut().for_each(|launch| launch.recalled.extend([id]))
            });
            self.abandon_unless_needed(&tenure.group);
        } else {
            self.step.fleet.edit_tenure(id, |tenure| tenure.is_replaced |= is_detached);
        }
    }

    pub(super) fn restore(&mut self, node: &Node, removal: &Removal) {
        let (fleet, id) = (&*self.step.fleet, node.id);
        let holder = |target: fn(_) -> Target| fleet.operation_holding(&target(node.name.clone()));
        if let Some(operation) = holder(Target::Node).or_else(|| holder(Target::Edge)) {
            return self
                .queue(id, format!("operation {} ({}) to end", operation.id, operation.mode));
        }
        self.step.fleet.set_admission(id, removal.admission);
        cover_node(self.step.fleet, self.step.observed, id, self.step.now);
        if node.duty == Duty::OutOfService && removal.duty == Duty::InService {
            if let Err(Refusal { why, .. }) = self.carry_out(
                Intent::ReturnProxy { proxy: node.name.clone() },
                "upkeep",
                Growth::Forbidden,
            ) {
                self.queue(id, format!("its proxy to be put back ({why})"));
            }
        } else if removal.is_detached {
            self.enter(id, RemovalPhase::Reattaching);
        } else {
            self.end(id);
        }
    }

    pub(super) fn await_attachment(&mut self, tenure: &Tenure) {
        let view =
            self.step.observed.groups.get(&tenure.group).filter(|view| view.settled().is_some());
        let instance =
            view.zip(tenure.instance.as_ref()).map(|(view, instance)| view.instance(instance));
        let inventory = view.and_then(|view| view.inventory.as_ref());
        let is_full = inventory.is_some_and(|it| {
            it.is_full()
                && !Census::of(self.step.fleet, self.step.observed, &tenure.group, it)
                    .will_make_room(&self.step.fleet.group(&tenure.group))
        });
        if is_full && instance.flatten().is_some_and(|it| it.state == InstanceState::Detached) {
            self.log(
                tenure.node,
                "is in service, and stays detached while its provider's group is at its maximum",
            );
            self.step.fleet.edit_tenure(tenure.node, |tenure| tenure.is_replaced = false);
        } else if instance
            .is_none_or(|instance| instance.is_some_and(|it| it.state == InstanceState::Detached))
        {
            let waiting = self.provider_wait(tenure, "to attach it again; it is in service");
            if !self.is_overdue(
                Subject::Node(tenure.node),
                self.step.fleet.group_spec(&tenure.group).deadline,
            ) {
                self.steward.waits.insert(tenure.node, waiting);
                return;
            }
            // It may never succeed, as when the instance's image is gone, and must not hold up its group.
            self.log(
                tenure.node,
                format_args!("stays detached for now, after waiting for {waiting}"),
            );
            self.back_off(tenure, "it could not be attached again".into());
            // It serves on, so a retreat need not keep a host in its place.
            self.step.fleet.edit_group(&tenure.group, |group| {
                group.launch.iter_mut().for_each(|it| it.size = it.size.saturating_sub(1))
            });
            self.step.fleet.edit_tenure(tenure.node, |tenure| tenure.is_replaced = false);
        }
        self.step.fleet.edit_tenure(tenure.node, |tenure| tenure.was_detached = true);
        self.end(tenure.node);
    }

    /// A failure makes its group rest, and its node wait twice as long, and longer each time.
    pub(super) fn take_results(&mut self) {
        let now = self.step.now.moment;
        let (results, newest) = self.steward.results.read(now);
        self.steward.results.clear_up_to(newest);
        for (id, result) in results {
            self.steward.scale_down_at = now;
            self.steward.waiting_since.remove(&Subject::Node(id));
            let Some((tenure, failure)) = self.step.fleet.tenure(id).cloned().zip(result.err())
            else {
                continue;
            };
            self.back_off(&tenure, failure.reason.clone());
            // Neither a protected node nor a failed reboot says anything about the group's provider.
            if !tenure.protected && tenure.reason() != Some(Reason::Reboot) {
                self.rest(&tenure.group, failure.reason.clone());
            }
            if let Some(request) = tenure.request {
                if request.reason == Reason::Reboot {
                    self.step.fleet.edit_group(&tenure.group, |group| {
                        group.reboots_halted = Some(failure.reason.clone())
                    });
                }
                super::call_off(self.step, request.operation, failure);
            }
        }
    }

    pub(super) fn back_off(&mut self, tenure: &Tenure, reason: String) {
        let count = tenure.setback.as_ref().map_or(1, |setback| setback.count.saturating_add(1));
        let time = self
            .step
            .fleet
            .group_spec(&tenure.group)
            .back_off
            .duration()
            .saturating_mul(1 << count.min(20));
        let until = self.step.now.moment + time.min(LONGEST_BACK_OFF.duration());
        self.step.fleet.edit_tenure(tenure.node, |tenure| {
            tenure.setback = Some(Setback { reason, until, count })
        });
    }
}

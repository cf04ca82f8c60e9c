//! The way back into service, for a node whose removal fails or is called off.

use shared::api::plan::Intent;
use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::base::backoff::Backoff;
use shared::base::ids::NodeId;
use shared::base::units::Period;
use shared::wire::provider::InstanceState;
use state::records::{Duty, LastFailure, Node, NodeUpkeep, Removal, RemovalPhase, Target};

use super::launches::Census;
use super::{Growth, Refusal, Round, Subject};
use crate::placement::cover_node;

const LONGEST_BACK_OFF: Period = Period::seconds(24 * 3600);

impl Round<'_, '_> {
    pub(super) fn fail(&mut self, id: NodeId, failure: Failure) {
        let can_return = self
            .step
            .fleet
            .upkeep(id)
            .and_then(|upkeep| upkeep.phase())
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
        self.groups.results.record(self.step.now.moment, id, Err(failure));
    }

    pub(super) fn turn_back(&mut self, id: NodeId, what: &str) {
        let Some(upkeep) = self.step.fleet.upkeep(id).cloned() else { return };
        let Some(Removal { phase, is_detached, .. }) = upkeep.removal else { return };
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
        if phase == RemovalPhase::Detached && self.step.fleet.group(&upkeep.group).launch.is_some()
        {
            // Whether its replacement stays is known only when the launch has ended.
            self.step.fleet.edit_group(&upkeep.group, |group| {
                group.launch.iter_mut().for_each(|launch| launch.recalled.extend([id]))
            });
            self.abandon_unless_needed(&upkeep.group);
        } else {
            self.step.fleet.edit_upkeep(id, |upkeep| upkeep.is_replaced |= is_detached);
        }
    }

    pub(super) fn restore(&mut self, node: &Node, removal: &Removal) {
        let (fleet, id) = (&*self.step.fleet, node.id);
        let holder = |target: fn(_) -> Target| fleet.operation_on(&target(node.name.clone()));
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

    pub(super) fn await_attachment(&mut self, upkeep: &NodeUpkeep) {
        let view =
            self.step.observed.groups.get(&upkeep.group).filter(|view| view.settled().is_some());
        let instance =
            view.zip(upkeep.instance.as_ref()).map(|(view, instance)| view.instance(instance));
        let inventory = view.and_then(|view| view.inventory.as_ref());
        let is_full = inventory.is_some_and(|it| {
            it.is_full()
                && !Census::of(self.step.fleet, self.step.observed, &upkeep.group, it)
                    .will_make_room(&self.step.fleet.group(&upkeep.group))
        });
        if is_full && instance.flatten().is_some_and(|it| it.state == InstanceState::Detached) {
            self.log(
                upkeep.node,
                "is in service, and stays detached while its provider's group is at its maximum",
            );
            self.step.fleet.edit_upkeep(upkeep.node, |upkeep| upkeep.is_replaced = false);
        } else if instance
            .is_none_or(|instance| instance.is_some_and(|it| it.state == InstanceState::Detached))
        {
            let waiting = self.provider_wait(upkeep, "to attach it again; it is in service");
            if !self.is_overdue(
                Subject::Node(upkeep.node),
                self.step.fleet.group_spec(&upkeep.group).deadline,
            ) {
                self.groups.waits.insert(upkeep.node, waiting);
                return;
            }
            // It may never succeed, as when the instance's image is gone, and must not hold up its group.
            self.log(
                upkeep.node,
                format_args!("stays detached for now, after waiting for {waiting}"),
            );
            self.back_off(upkeep, "it could not be attached again".into());
            // It serves on, so a retreat need not keep a host in its place.
            self.step.fleet.edit_group(&upkeep.group, |group| {
                group.launch.iter_mut().for_each(|it| it.size = it.size.saturating_sub(1))
            });
            self.step.fleet.edit_upkeep(upkeep.node, |upkeep| upkeep.is_replaced = false);
        }
        self.step.fleet.edit_upkeep(upkeep.node, |upkeep| upkeep.was_detached = true);
        self.end(upkeep.node);
    }

    /// A failure makes its group rest, and its node wait twice as long, and longer each time.
    pub(super) fn take_results(&mut self) {
        let now = self.step.now.moment;
        let (results, newest) = self.groups.results.read(now);
        self.groups.results.clear_up_to(newest);
        for (id, result) in results {
            self.groups.scale_down_at = now;
            self.groups.waiting_since.remove(&Subject::Node(id));
            let Some((upkeep, failure)) = self.step.fleet.upkeep(id).cloned().zip(result.err())
            else {
                continue;
            };
            self.back_off(&upkeep, failure.reason.clone());
            // Neither a protected node nor a failed reboot says anything about the group's provider.
            if !upkeep.protected && upkeep.reason() != Some(Reason::Reboot) {
                self.rest(&upkeep.group, failure.reason.clone());
            }
            if let Some(request) = upkeep.request {
                if request.reason == Reason::Reboot {
                    self.step.fleet.edit_group(&upkeep.group, |group| {
                        group.reboots_halted = Some(failure.reason.clone())
                    });
                }
                crate::operations::host::call_off(self.step, request.operation, failure);
            }
        }
    }

    pub(super) fn back_off(&mut self, upkeep: &NodeUpkeep, reason: String) {
        let count = upkeep
            .last_failure
            .as_ref()
            .map_or(1, |last_failure| last_failure.count.saturating_add(1));
        let first = self.step.fleet.group_spec(&upkeep.group).back_off.duration();
        let until = self.step.now.moment
            + Backoff::new(first, LONGEST_BACK_OFF.duration()).pause_after(count);
        self.step.fleet.edit_upkeep(upkeep.node, |upkeep| {
            upkeep.last_failure = Some(LastFailure { reason, until, count })
        });
    }
}

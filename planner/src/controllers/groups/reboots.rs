//! Reboots, one node in the fleet at a time:
//!
//! drained → the group's maintenance command → reboot → healthy → back in service

use rand::Rng;
use shared::api::plan::Intent;
use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::base::ids::{NodeId, RebootId, ReplicaId};
use shared::wire::node::RebootProgress;
use state::records::{Admission, Node, Removal, RemovalPhase};

use super::removal::THAW;
use super::{Growth, Refusal, Round, actuator};
use crate::placement::cover_node;
use crate::placement::exemption::disorder;

/// The approver of a reboot that a host has asked for.
pub(super) const WHEN_REQUIRED: &str = "reboot-required";

impl Round<'_, '_> {
    pub(super) fn begin_reboot(&mut self) {
        self.request_required_reboot();
        let (fleet, observed) = (&*self.step.fleet, self.step.observed);
        let mut queue: Vec<_> = fleet
            .active_upkeeps()
            .filter(|upkeep| upkeep.reason() == Some(Reason::Reboot))
            .cloned()
            .collect();
        queue.sort_by_key(|upkeep| {
            (upkeep.request.map(|request| request.operation), upkeep.name.clone())
        });
        let mut current =
            queue.iter().find(|upkeep| upkeep.removal.is_some()).map(|upkeep| upkeep.name.clone());
        let disorder = queue.first().and_then(|_| disorder(fleet, observed));
        for upkeep in queue.iter().filter(|upkeep| upkeep.removal.is_none()) {
            let Some(request) = upkeep.request else { continue };
            let window = self.step.fleet.group_spec(&upkeep.group).reboot.window.as_ref();
            let delay = (current.as_ref().map(|name| format!("the reboot of {name}")))
                .or_else(|| self.pause_of(request))
                .or_else(|| self.is_frozen_out(Some(request)).then(|| THAW.into()))
                .or_else(|| self.window_wait(window.filter(|_| !request.now)))
                .or_else(|| disorder.as_ref().map(|why| format!("the fleet to recover ({why})")));
            if let Some(delay) = delay {
                self.queue(upkeep.node, delay);
            } else {
                self.log(upkeep.node, "is cordoned, to be rebooted");
                actuator::begin(
                    self.step.fleet,
                    upkeep.node,
                    Reason::Reboot,
                    RemovalPhase::Ready,
                    Vec::new(),
                );
                current = Some(upkeep.name.clone());
            }
        }
    }

    fn request_required_reboot(&mut self) {
        let (fleet, observed, now) = (&*self.step.fleet, self.step.observed, self.step.now);
        let groups = fleet.settings().groups.iter().filter(|(name, (_, spec))| {
            spec.reboot.when_required && fleet.group(name).reboots_halted.is_none()
        });
        let nodes = groups.flat_map(|(name, _)| fleet.nodes_in(name));
        let mut due: Vec<_> = nodes
            .filter(|node| {
                observed.node(node.id).report().is_some_and(|report| report.host.reboot_required)
            })
            .cloned()
            .collect();
        due.sort_by(|a, b| a.name.cmp(&b.name));
        for node in due {
            let fleet = &*self.step.fleet;
            let upkeep = fleet.upkeep_of(&node);
            let is_to_go =
                upkeep.wanted.is_some() && !fleet.group_spec(&upkeep.group).recycle.recommend;
            if upkeep.request.is_some() || upkeep.removal.is_some() || is_to_go {
                continue;
            }
            let is_busy =
                fleet.active_upkeeps().any(|other| other.reason() == Some(Reason::Reboot));
            let delay = (fleet.is_frozen().then(|| THAW.into()))
                .or_else(|| is_busy.then(|| "the reboot of another node".into()))
                .or_else(|| {
                    upkeep
                        .last_failure
                        .as_ref()
                        .filter(|last_failure| last_failure.holds_at(now.moment))
                        .map(|_| "its back-off to end".into())
                })
                .or_else(|| {
                    self.window_wait(fleet.group_spec(&upkeep.group).reboot.window.as_ref())
                });
            let intent = Intent::Reboot {
                nodes: vec![node.name.clone()],
                now: false,
                stop_persistent: false,
            };
            let delay = delay.or_else(|| {
                self.carry_out(intent, WHEN_REQUIRED, Growth::Forbidden)
                    .err()
                    .map(|refusal| format!("a reboot to be possible ({})", refusal.why))
            });
            self.groups.waits.extend(delay.map(|delay| (node.id, delay)));
        }
    }

    pub(super) fn begin_maintenance(&mut self, node: &Node) {
        if self.step.fleet.group_spec(&node.grant.group).reboot.command.is_empty() {
            return self.order_reboot(node.id);
        }
        let task = ReplicaId::from_bits(self.groups.rng.random());
        self.log(node.id, "is running its maintenance command");
        self.enter(node.id, RemovalPhase::Maintaining(task));
    }

    fn order_reboot(&mut self, id: NodeId) {
        let order = RebootId::from_bits(self.groups.rng.random());
        self.log(id, "is rebooting");
        self.enter(id, RemovalPhase::Rebooting(order));
    }

    /// What state it is in is not known, so it gets no replica until someone has looked.
    fn leave_drained(&mut self, node: &Node, failure: Failure) {
        let reason = format!(
            "{}; it stays drained until `tidewall node uncordon {}`",
            failure.reason, node.name
        );
        self.fail(node.id, Failure { reason, ..failure });
    }

    pub(super) fn await_maintenance(&mut self, node: &Node, task: ReplicaId) {
        match self.step.observed.node(node.id).task_outcome(task) {
            None => self.wait(node, "its maintenance command to finish".into()),
            Some(Ok(())) => self.order_reboot(node.id),
            Some(Err(end)) => self.leave_drained(
                node,
                Failure {
                    reason: format!("the maintenance command on {} {}", node.name, end.reason),
                    ..end
                },
            ),
        }
    }

    pub(super) fn await_reboot(&mut self, node: &Node, removal: &Removal, order: RebootId) {
        let (view, name) = (self.step.observed.node(node.id), &node.name);
        let host = view.report().filter(|_| view.answers()).map(|report| &report.host);
        let progress = host.and_then(|host| host.reboot.as_ref()).filter(|(id, _)| *id == order);
        match progress.map(|(_, progress)| progress) {
            None | Some(RebootProgress::Begun) => {
                self.wait(node, "its host to reboot, and its agent to answer".into())
            }
            Some(RebootProgress::Failed { message }) => self.leave_drained(
                node,
                Failure::because(format!("{name} could not reboot: {message}")),
            ),
            Some(RebootProgress::Done)
                if self.step.fleet.has_proxy(node)
                    && !view.has_loaded(self.rollout.routing.fence_of(node)) =>
            {
                self.wait(node, "its proxy to be in sync".into())
            }
            Some(RebootProgress::Done) => {
                self.log(node.id, "has rebooted");
                if removal.admission != Admission::Open {
                    self.step.fleet.set_admission(node.id, removal.admission);
                    cover_node(self.step.fleet, self.step.observed, node.id, self.step.now);
                    return self.rejoin_edge(node, removal);
                }
                self.reopen(
                    node,
                    Intent::Uncordon { nodes: vec![name.clone()] },
                    RemovalPhase::Reopening,
                );
            }
        }
    }

    pub(super) fn rejoin_edge(&mut self, node: &Node, removal: &Removal) {
        match node.duty == removal.duty {
            true => self.end_reboot(node.id),
            false => self.reopen(
                node,
                Intent::ReturnProxy { proxy: node.name.clone() },
                RemovalPhase::RejoiningEdge,
            ),
        }
    }

    fn reopen(
        &mut self,
        node: &Node,
        intent: Intent,
        phase: fn(shared::base::ids::OperationId) -> RemovalPhase,
    ) {
        match self.carry_out(intent, "reboot", Growth::Forbidden) {
            Ok(Some(operation)) => self.enter(node.id, phase(operation)),
            Ok(None) => self.end_reboot(node.id),
            Err(Refusal { why, .. }) => {
                self.wait(node, format!("its return to be possible ({why})"))
            }
        }
    }

    pub(super) fn end_reboot(&mut self, id: NodeId) {
        let Some(upkeep) = self.step.fleet.upkeep(id).cloned() else { return };
        // It would otherwise be rebooted for ever.
        let is_automatic = self.step.fleet.group_spec(&upkeep.group).reboot.when_required;
        if is_automatic
            && self
                .step
                .observed
                .node(id)
                .report()
                .is_some_and(|report| report.host.reboot_required)
        {
            return self.fail(
                id,
                Failure::because(format!(
                    "{} is back in service, but still has its reboot-required file",
                    upkeep.name
                )),
            );
        }
        self.log(id, "is back in service");
        self.end(id);
        self.step
            .fleet
            .edit_upkeep(id, |upkeep| (upkeep.request, upkeep.last_failure) = (None, None));
        self.step.fleet.edit_group(&upkeep.group, |group| group.reboots_halted = None);
        self.groups.results.record(self.step.now.moment, id, Ok(()));
    }
}

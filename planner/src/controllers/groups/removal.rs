//! The one path out of service:
//!
//! (detached →) cordoned → pre-drain call → proxy out of service → drained → terminated, or rebooted

use std::sync::Arc;

use shared::api::plan::Intent;
use shared::api::status::{Failure, OperationState};
use shared::api::upkeep::Reason;
use shared::base::ids::{NodeId, OperationId};
use state::records::{
    Admission, Duty, Lifecycle, Node, NodeUpkeep, Phase, Removal, RemovalPhase, Replica, Service,
    Target,
};

use super::{Growth, Refusal, Round, Subject};
use crate::placement::exemption::{Exemption, exemption, minimum};

pub(super) const THAW: &str = "`tidewall resume`, since the fleet is frozen";
pub(super) const ANOTHER_EDGE: &str = "another edge to be in service";

impl Round<'_, '_> {
    pub(super) fn advance_removals(&mut self) {
        let ids: Vec<_> = self.step.fleet.active_upkeeps().map(|upkeep| upkeep.node).collect();
        for id in ids {
            let Some(upkeep) = self.step.fleet.upkeep(id).cloned() else { continue };
            let Some(removal) = &upkeep.removal else { continue };
            match self.step.fleet.node(id).cloned() {
                Some(node) => self.advance_removal(&node, &upkeep, removal),
                None => self.advance_without_node(&upkeep, removal),
            }
        }
    }

    fn advance_removal(&mut self, node: &Node, upkeep: &NodeUpkeep, removal: &Removal) {
        let id = node.id;
        if removal.phase.can_be_called_off() && !self.may_go_on(node, removal) {
            return;
        }
        match removal.phase {
            // The reaper moves it on.
            RemovalPhase::Detached => {}
            RemovalPhase::Ready => self.begin_drain(node, upkeep, removal),
            RemovalPhase::LeavingEdge(operation) => {
                self.after(id, operation, |round| round.enter(id, RemovalPhase::Ready))
            }
            RemovalPhase::Draining(operation) => {
                self.after(id, operation, |round| round.finish(node, upkeep))
            }
            RemovalPhase::WritingOff => self.finish(node, upkeep),
            RemovalPhase::Terminating { .. } => {
                self.await_provider(upkeep, "to confirm that it is terminated")
            }
            RemovalPhase::Maintaining(task) => self.await_maintenance(node, task),
            RemovalPhase::Rebooting(order) => self.await_reboot(node, removal, order),
            RemovalPhase::Reopening(operation) => {
                self.after(id, operation, |round| round.rejoin_edge(node, removal))
            }
            RemovalPhase::RejoiningEdge(operation) => {
                self.after(id, operation, |round| round.end_reboot(id))
            }
            RemovalPhase::Returning => self.restore(node, removal),
            RemovalPhase::Reattaching => self.await_attachment(upkeep),
        }
    }

    /// Otherwise it has been turned back, or told what to wait for.
    fn may_go_on(&mut self, node: &Node, removal: &Removal) -> bool {
        let (fleet, observed, id) = (&*self.step.fleet, self.step.observed, node.id);
        let (view, is_reboot) = (observed.node(id), removal.reason == Reason::Reboot);
        let objection = match is_reboot {
            true => (removal.duty == Duty::InService
                && Exemption::is_last_edge(fleet, observed, node))
            .then_some(Exemption::LastEdge)
            .or(view.manual().map(|_| Exemption::Manual)),
            false => exemption(fleet, observed, node),
        };
        let request = fleet.upkeep(id).and_then(|upkeep| upkeep.request);
        if objection == Some(Exemption::LastEdge) && node.duty == Duty::InService {
            if removal.phase != RemovalPhase::Detached {
                self.wait(node, ANOTHER_EDGE.into());
            }
        } else if let Some(why) = objection {
            let verb = if is_reboot { "rebooted" } else { "deleted" };
            self.fail(
                id,
                Failure::because(format!("{} is not {verb} after all: {why}", node.name)),
            );
        } else if removal.reason == Reason::Lost && view.report().is_some() && view.answers() {
            self.turn_back(id, "answers again, and is kept");
        } else if let Some(cause) = observed.brake.cause() {
            self.queue(id, format!("the brake to lift ({cause})"));
        } else if self.is_frozen_out(request) {
            self.queue(id, THAW.into());
        } else {
            return true;
        }
        false
    }

    /// An operator has removed the node. Its instance must not be left behind, half taken out.
    fn advance_without_node(&mut self, upkeep: &NodeUpkeep, removal: &Removal) {
        match removal.phase {
            _ if removal.reason == Reason::Reboot => {
                self.groups.results.record(
                    self.step.now.moment,
                    upkeep.node,
                    Err(Failure::because(format!("{} was removed", upkeep.name))),
                );
                self.end(upkeep.node);
            }
            RemovalPhase::Terminating { .. } => {
                self.await_provider(upkeep, "to confirm that it is terminated")
            }
            RemovalPhase::Returning | RemovalPhase::Reattaching => {
                self.enter(upkeep.node, RemovalPhase::Reattaching);
                self.await_attachment(upkeep);
            }
            _ => self.commit_to_terminate(upkeep.node, upkeep.shrinks_its_group()),
        }
    }

    pub(super) fn enter(&mut self, id: NodeId, phase: RemovalPhase) {
        self.groups.waiting_since.remove(&Subject::Node(id));
        self.step.fleet.edit_upkeep(id, |upkeep| {
            upkeep.removal.iter_mut().for_each(|removal| removal.phase = phase)
        });
    }

    pub(super) fn end(&mut self, id: NodeId) {
        self.groups.waiting_since.remove(&Subject::Node(id));
        self.step.fleet.edit_upkeep(id, |upkeep| upkeep.removal = None);
    }

    /// Waits for something that has a deadline of its own.
    pub(super) fn queue(&mut self, id: NodeId, what: String) {
        self.groups.waiting_since.remove(&Subject::Node(id));
        self.groups.waits.insert(id, what);
    }

    /// Waits up to the group's deadline, and then fails.
    pub(super) fn wait(&mut self, node: &Node, what: String) {
        let deadline = self.step.fleet.group_spec(&node.grant.group).deadline;
        if self.is_overdue(Subject::Node(node.id), deadline) {
            return self.fail(
                node.id,
                Failure::because(format!(
                    "{} gave up after {deadline} of waiting for {what}",
                    node.name
                )),
            );
        }
        self.groups.waits.insert(node.id, what);
    }

    pub(super) fn provider_wait(&self, upkeep: &NodeUpkeep, what: &str) -> String {
        let view = self.step.observed.groups.get(&upkeep.group);
        let trouble =
            view.map_or(Some("the group no longer has one".into()), |view| view.trouble());
        format!("its provider {what}{}", trouble.map(|why| format!(" ({why})")).unwrap_or_default())
    }

    /// The call is made again until it is confirmed. Only an operation that waits for it gives up.
    pub(super) fn await_provider(&mut self, upkeep: &NodeUpkeep, what: &str) {
        self.queue(upkeep.node, self.provider_wait(upkeep, what));
    }

    fn after(&mut self, id: NodeId, operation: OperationId, next: impl FnOnce(&mut Self)) {
        let (fleet, observed) = (&*self.step.fleet, self.step.observed);
        let Some(operation) = fleet.operation(operation) else {
            return self
                .fail(id, Failure::because(format!("operation {operation} is no longer known")));
        };
        let (number, mode) = (operation.id, operation.mode);
        match &operation.failure {
            Some(failure) => self.fail(
                id,
                Failure {
                    output: failure.output.clone(),
                    ..Failure::because(format!(
                        "operation {number} ({mode} {}) failed: {}",
                        fleet.node_name(id),
                        failure.reason
                    ))
                },
            ),
            None if operation.state() == OperationState::Succeeded => next(self),
            None => {
                let detail =
                    self.rollout.operation_waits(operation, fleet, observed).into_iter().next();
                self.queue(
                    id,
                    format!(
                        "operation {number} ({mode}){}",
                        detail.map(|what| format!(", which waits for {what}")).unwrap_or_default()
                    ),
                );
            }
        }
    }

    fn begin_drain(&mut self, node: &Node, upkeep: &NodeUpkeep, removal: &Removal) {
        let (fleet, observed, id) = (&*self.step.fleet, self.step.observed, node.id);
        let (view, name) = (observed.node(id), node.name.clone());
        let is_prepared = observed
            .groups
            .get(&upkeep.group)
            .zip(upkeep.instance.as_ref())
            .is_some_and(|(group, instance)| group.prepared.contains(instance));
        let is_draining = |other: &&Arc<NodeUpkeep>| {
            other
                .removal
                .as_ref()
                .is_some_and(|it| !it.is_empty && matches!(it.phase, RemovalPhase::Draining(_)))
        };
        let draining = fleet.active_upkeeps().filter(is_draining).count();
        if removal.reason == Reason::Reboot && super::health_checks::may_replace(observed, upkeep) {
            return self.wait(node, self.provider_wait(upkeep, "to suspend its health checks"));
        } else if removal.reason != Reason::Reboot && !is_prepared {
            return self.wait(node, self.provider_wait(upkeep, "to prepare it for its drain"));
        } else if view.lost && removal.reason != Reason::Reboot {
            self.step.fleet.set_admission(id, Admission::Emptied);
            return self.enter(id, RemovalPhase::WritingOff);
        } else if view.report().is_none() || !view.answers() {
            return self.wait(node, "its agent to answer".into());
        } else if let Some(operation) = fleet.operation_on(&Target::Edge(name.clone())) {
            // Its duty has turned already, and its traffic may not have ceased.
            return self
                .queue(id, format!("operation {} ({}) to end", operation.id, operation.mode));
        } else if !removal.is_empty && draining >= fleet.settings().fleet.removals.draining as usize
        {
            return self.queue(id, "its turn to drain".into());
        }

        // Scale-down never adds a node, and moves slots only as it simulated.
        let (approver, growth) = match removal.reason {
            Reason::Unneeded | Reason::Lost => ("scale-down", Growth::Forbidden),
            Reason::Reboot => ("reboot", Growth::Allowed),
            _ => ("recycle", Growth::Allowed),
        };
        let is_serving = node.duty == Duty::InService && fleet.edges().any(|edge| edge.id == id);
        let stop_persistent = upkeep.request.is_some_and(|request| request.stop_persistent);
        let intent = match is_serving {
            true => Intent::DrainProxy { proxy: name },
            false => Intent::Drain {
                nodes: vec![name],
                stop_persistent,
                destinations: removal.moves.clone(),
            },
        };
        match self.carry_out(intent, approver, growth) {
            Ok(Some(operation)) if is_serving => {
                self.log(
                    id,
                    format_args!("is taking its proxy out of service, in operation {operation}"),
                );
                self.enter(id, RemovalPhase::LeavingEdge(operation));
            }
            Ok(Some(operation)) => {
                self.log(id, format_args!("is draining, in operation {operation}"));
                let moves = self.step.fleet.moves_of(operation);
                if removal.reason == Reason::Reboot {
                    self.step.fleet.note_displaced(id, moves.clone());
                }
                self.step.fleet.edit_upkeep(id, |upkeep| {
                    upkeep.removal = upkeep.removal.take().map(|it| Removal { moves, ..it })
                });
                self.enter(id, RemovalPhase::Draining(operation));
            }
            Ok(None) => self.finish(node, upkeep),
            Err(Refusal { why, is_passing: true }) => {
                self.wait(node, format!("another operation to end ({why})"))
            }
            Err(Refusal { why, .. }) => {
                self.fail(id, Failure::because(format!("{} cannot be drained: {why}", node.name)))
            }
        }
    }

    /// The last look before a step that cannot be taken back.
    fn finish(&mut self, node: &Node, upkeep: &NodeUpkeep) {
        let (fleet, observed, id) = (&*self.step.fleet, self.step.observed, node.id);
        let view = observed.node(id);
        let is_unrouted = |replica: &Replica| {
            !replica.exposed
                || observed
                    .proxies_of(fleet, replica)
                    .all(|proxy| observed.node(proxy).why_unrouted(replica.id).is_some())
        };
        let is_over = |replica: &Replica| {
            replica.phase == Phase::Gone
                || (view.lost && (replica.phase == Phase::Stopping || is_unrouted(replica)))
        };
        // A slot that a roll-back could bring back counts too.
        let services = fleet.services_on(id).into_iter().filter_map(|name| fleet.service(name));
        let is_here = |service: &Arc<Service>| service.slots.iter().any(|slot| slot.node == id);
        let earlier = |service: &Service| {
            fleet.operation_on_service(service.name())?.previous.services.get(service.name())
        };
        let left = services
            .filter(|service| service.can_move())
            .find(|service| is_here(service) || earlier(service).is_some_and(is_here));
        // Slots that fit nowhere can leave a lost node only once a new host has replaced it.
        let has_slots = left.is_some();
        let left = left
            .filter(|_| !view.lost)
            .map(|service| service.name())
            .or_else(|| Some(&fleet.replicas_on(id).find(|replica| !is_over(replica))?.service));
        if node.duty == Duty::InService && fleet.edges().any(|edge| edge.id == id) {
            self.enter(id, RemovalPhase::Ready);
        } else if let Some(service) = left {
            self.wait(node, format!("{service} to leave it"));
        } else if !view.lost
            && view.report().is_none_or(|report| !report.workloads.replicas.is_empty())
        {
            self.wait(node, "its agent to report that no process is left".into());
        } else if upkeep.reason() == Some(Reason::Reboot) {
            self.begin_maintenance(node);
        } else {
            let group = &upkeep.group;
            let Some(inventory) =
                observed.groups.get(group).and_then(|view| view.inventory.as_ref())
            else {
                return self.wait(node, self.provider_wait(upkeep, "to list its instances"));
            };
            let size = inventory.desired.saturating_sub(
                super::launches::Census::of(fleet, observed, group, inventory).to_shrink,
            );
            self.commit_to_terminate(
                id,
                upkeep.shrinks_its_group() && !has_slots && size > minimum(fleet, observed, group),
            );
        }
    }

    pub(super) fn commit_to_terminate(&mut self, id: NodeId, shrink: bool) {
        let fleet = &mut *self.step.fleet;
        if let Some(node) = fleet.node(id) {
            fleet.set_node(Node {
                lifecycle: Lifecycle::Leaving,
                admission: Admission::Emptied,
                ..Node::clone(node)
            });
        }
        if let Some(group) = fleet
            .upkeep(id)
            .map(|it| it.group.clone())
            .filter(|it| shrink && self.step.observed.is_balanced(it))
        {
            // The hosts that it is to add are counted from this.
            fleet.edit_group(&group, |group| {
                group.launch.iter_mut().for_each(|it| it.size = it.size.saturating_sub(1))
            });
        }
        // The spare host that an abandoned recycle left may be the very one that goes.
        if let Some(upkeep) = fleet.upkeep(id).filter(|upkeep| shrink && !upkeep.is_replaced) {
            let spared = fleet
                .upkeeps()
                .find(|other| other.group == upkeep.group && other.is_replaced)
                .map(|other| other.node);
            spared
                .into_iter()
                .for_each(|other| fleet.edit_upkeep(other, |other| other.is_replaced = false));
        }
        self.log(id, "runs nothing, and is to be terminated");
        self.enter(id, RemovalPhase::Terminating { shrink });
        self.groups.scale_down_at = self.step.now.moment;
    }
}

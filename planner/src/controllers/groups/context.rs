//! What every concern of the group controller works with.

use shared::api::plan::{BlockerCode, Intent};
use shared::base::ids::{GroupName, NodeId, OperationId};
use shared::base::units::Period;
use state::records::RemovalPhase;

use super::GroupController;
use crate::controllers::submit::{Growth, Submitter, approval_by, why_blocked};
use crate::rollout::Rollout;
use crate::step::Step;

/// What a deadline is kept for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Awaited {
    Node(NodeId),
    /// With how many of its hosts have joined, so that each one starts the deadline afresh.
    Launch(GroupName, usize),
    Request(OperationId),
    /// Of a host that is back from a shutdown.
    Uptime(NodeId),
}

pub(super) struct PlanRefusal {
    pub why: String,
    /// Only another operation is in the way.
    pub is_passing: bool,
}

/// For one step of the controller.
pub(super) struct GroupContext<'a, 'b> {
    pub controller: &'a mut GroupController,
    pub step: &'a mut Step<'b>,
    pub rollout: &'a mut Rollout,
}

impl GroupContext<'_, '_> {
    pub fn is_overdue(&mut self, subject: Awaited, deadline: Period) -> bool {
        let now = self.step.now.moment;
        now >= *self.controller.waiting_since.entry(subject).or_insert(now) + deadline
    }

    /// In the account of the operation that asked for the node's removal, if one did.
    pub fn log(&mut self, node: NodeId, what: impl std::fmt::Display) {
        let fleet = &mut *self.step.fleet;
        let operation =
            fleet.upkeep(node).and_then(|upkeep| upkeep.request).map(|request| request.operation);
        fleet.log(self.step.now, operation, format!("{} {what}", fleet.node_name(node)));
    }

    pub fn enter(&mut self, id: NodeId, phase: RemovalPhase) {
        self.controller.waiting_since.remove(&Awaited::Node(id));
        self.step.fleet.edit_upkeep(id, |upkeep| {
            if let Some(removal) = &mut upkeep.removal {
                removal.phase = phase;
            }
        });
    }

    pub fn end(&mut self, id: NodeId) {
        self.controller.waiting_since.remove(&Awaited::Node(id));
        self.step.fleet.edit_upkeep(id, |upkeep| upkeep.removal = None);
    }

    /// Waits for something that has a deadline of its own.
    pub fn queue(&mut self, id: NodeId, what: String) {
        self.controller.waiting_since.remove(&Awaited::Node(id));
        self.controller.waits.insert(id, what);
    }

    /// Plans a change and approves it. `None` if there is nothing to do.
    pub fn carry_out(
        &mut self,
        intent: Intent,
        approver: &str,
        growth: Growth,
    ) -> Result<Option<OperationId>, PlanRefusal> {
        let mut submitter = Submitter::new(self.step, self.rollout.routing.renderer());
        let proposal = submitter
            .propose(intent, growth)
            .map_err(|problem| PlanRefusal { why: problem.detail, is_passing: false })?;
        let plan = &proposal.plan;
        if !plan.executable {
            let is_passing =
                plan.blockers.iter().all(|it| it.code == BlockerCode::OperationInProgress);
            return Err(PlanRefusal { why: why_blocked(plan), is_passing });
        }
        let approval = approval_by(approver, &mut self.controller.rng);
        Ok((!plan.changes_nothing()).then(|| submitter.accept(proposal, approval)))
    }
}

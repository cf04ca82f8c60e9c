//! What callers of the API ask of the engine. A command counts only once its round has committed.

use std::sync::Arc;

use planner::Now;
use planner::fleet::{Applicant, JoinToken, Node, Operation};
use planner::proposal::{self, Proposal};
use planner::rollout::Step;
use shared::ids::{EventId, NodeId, OperationId, RequestId};
use shared::plan::{Intent, Plan};
use shared::status::{Failure, OperationState, OperationStatus};
use shared::wire::node::HostFacts;
use shared::wire::{Problem, ProblemCode};

use super::Engine;

impl Engine {
    fn propose(&self, intent: Intent, now: Now) -> Result<Proposal, Problem> {
        proposal::propose(&self.fleet, &self.observed, self.rollout.renderer(), intent, now)
    }

    pub fn preview(&self, intent: Intent, now: Now) -> Result<Plan, Problem> {
        self.propose(intent, now).map(|proposal| proposal.plan)
    }

    /// Plans again, and refuses unless that gives what was reviewed.
    pub fn replan(&self, reviewed: &Plan, now: Now) -> Result<Proposal, Problem> {
        let fresh = self.propose(reviewed.intent.clone(), now)?;
        proposal::confirm(reviewed, &fresh.plan)?;
        Ok(fresh)
    }

    /// Starts an operation, unless the plan changes nothing. A repeated request gets the same one.
    pub fn submit(
        &mut self,
        reviewed: Plan,
        keys: shared::edge::Keyring,
        request: RequestId,
        now: Now,
    ) -> Result<Option<OperationId>, Problem> {
        if let Some(earlier) =
            self.fleet.operations().find(|operation| operation.request == request)
        {
            return Ok(Some(earlier.id));
        }
        let fresh = self.replan(&reviewed, now)?;
        if fresh.plan.changes_nothing() {
            return Ok(None);
        }
        // Someone is waiting for this one, so it is tried at once even on a disk that was full.
        self.store_failure = None;
        Ok(Some(proposal::accept(&mut self.fleet, fresh, reviewed, keys, request, now)))
    }

    fn existing_operation(&self, id: OperationId) -> Result<&Arc<Operation>, Problem> {
        let unknown =
            || Problem::new(ProblemCode::NotFound, format_args!("there is no operation {id}"));
        self.fleet.operation(id).ok_or_else(unknown)
    }

    pub fn operation(&self, id: OperationId, after: EventId) -> Result<OperationStatus, Problem> {
        Ok(self.view().operation(self.existing_operation(id)?, Some(after)))
    }

    /// Repeating it changes nothing.
    pub fn abort(&mut self, id: OperationId, now: Now) -> Result<(), Problem> {
        let operation = self.existing_operation(id)?.clone();
        match operation.state() {
            OperationState::Running => {
                let failure = Failure::because("it was aborted");
                let Self { fleet, observed, fence, .. } = self;
                self.rollout.give_up(
                    &mut Step { fleet, observed, now, fence: *fence },
                    &operation,
                    failure,
                );
                self.store_failure = None;
                Ok(())
            }
            OperationState::RollingBack | OperationState::Failed => Ok(()),
            OperationState::Succeeded => Err(Problem::new(
                ProblemCode::Conflict,
                format_args!("operation {id} has already succeeded"),
            )),
        }
    }

    pub fn add_join_token(&mut self, token: JoinToken, now: Now) -> Result<(), Problem> {
        self.fleet.add_join_token(token, now)
    }

    pub fn join(&mut self, applicant: Applicant, now: Now) -> Result<Arc<Node>, Problem> {
        self.fleet.admit(applicant, now)
    }

    /// An agent has started, so its Link need not wait out a back-off.
    pub fn hello(&mut self, node: NodeId, host: HostFacts) -> Result<(), Problem> {
        self.fleet.update_host(node, host)?;
        self.fleet.touched.nodes.insert(node);
        Ok(())
    }
}

//! What callers of the API ask of the engine. A command counts only once its round has committed.

use std::sync::Arc;

use planner::proposal::{self, Approval, Proposal};
use planner::step::Step;
use shared::api::explanation::LossForecast;
use shared::api::plan::{Intent, Plan};
use shared::api::status::{Failure, OperationState, OperationStatus};
use shared::base::ids::{EventId, NodeId, OperationId, TokenName};
use shared::base::units::Now;
use shared::spec::placement::NodeSelector;
use shared::wire::node::{HostFacts, Rejoining};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Applicant;
use state::records::{AccessToken, JoinToken, Node, Operation, Settings};

use crate::Engine;

impl Engine {
    fn propose(&self, intent: Intent, now: Now) -> Result<Proposal, Problem> {
        self.refuse_on_hold()?;
        planner::operations::propose(
            &self.fleet,
            &self.observed,
            self.planner.rollout.routing.renderer(),
            intent,
            now,
        )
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
        keys: shared::spec::edge::Keyring,
        approval: Approval,
        now: Now,
    ) -> Result<Option<OperationId>, Problem> {
        if let Some(earlier) =
            self.fleet.operations().find(|operation| operation.request == approval.request)
        {
            return Ok(Some(earlier.id));
        }
        let fresh = self.replan(&reviewed, now)?;
        if fresh.plan.changes_nothing() {
            return Ok(None);
        }
        if matches!(reviewed.intent, Intent::RemoveNodes { force: true, .. }) {
            self.fleet.note_disruption(state::fleet::disruptions::Disruption::Forced);
        }
        Ok(Some(proposal::accept(
            &mut self.fleet,
            &self.observed,
            fresh,
            reviewed,
            keys,
            approval,
            now,
        )))
    }

    pub fn existing_operation(&self, id: OperationId) -> Result<&Arc<Operation>, Problem> {
        let unknown =
            || Problem::new(ProblemCode::NotFound, format_args!("there is no operation {id}"));
        self.fleet.operation(id).ok_or_else(unknown)
    }

    pub fn operation(&self, id: OperationId, after: EventId) -> Result<OperationStatus, Problem> {
        Ok(self.view().operation(self.existing_operation(id)?, Some(after)))
    }

    /// Repeating it changes nothing.
    pub fn abort(&mut self, id: OperationId, now: Now) -> Result<(), Problem> {
        self.refuse_on_hold()?;
        let operation = self.existing_operation(id)?.clone();
        match operation.state() {
            OperationState::Running | OperationState::Paused => {
                let failure = Failure::because("it was aborted");
                let Self { fleet, observed, fence, .. } = self;
                self.planner.rollout.give_up(
                    &mut Step { fleet, observed, now, fence: *fence },
                    &operation,
                    failure,
                );
                Ok(())
            }
            OperationState::RollingBack | OperationState::Failed => Ok(()),
            OperationState::Succeeded => Err(Problem::new(
                ProblemCode::Conflict,
                format_args!("operation {id} has already succeeded"),
            )),
        }
    }

    /// Repeating it changes nothing.
    pub fn set_paused(&mut self, id: OperationId, paused: bool, now: Now) -> Result<(), Problem> {
        let operation = self.existing_operation(id)?.clone();
        let refuse =
            |why| Err(Problem::new(ProblemCode::Conflict, format_args!("operation {id} {why}")));
        match operation.state() {
            OperationState::Succeeded | OperationState::Failed => return refuse("has ended"),
            OperationState::RollingBack => {
                return refuse("is rolling back, which cannot be paused");
            }
            _ if operation.paused == paused => return Ok(()),
            OperationState::Running | OperationState::Paused => {}
        }
        self.fleet.log(now, Some(id), if paused { "paused" } else { "resumed" }.into());
        self.fleet.mark_services(operation.services().cloned());
        self.fleet.mark_upkeep();
        self.fleet.set_operation(Operation { paused, ..Operation::clone(&operation) });
        Ok(())
    }

    /// With `None`, it thaws. Returns whether it was frozen.
    pub fn set_frozen(&mut self, by: Option<String>, now: Now) -> bool {
        let was_frozen = self.fleet.is_frozen();
        if was_frozen != by.is_some() {
            self.fleet.log(
                now,
                None,
                by.as_ref().map_or("automatic change goes on".into(), |who| {
                    format!("{who} has frozen the fleet")
                }),
            );
            self.fleet.set_settings(Settings {
                frozen: by.map(|who| (who, now.wall)),
                ..self.fleet.settings().clone()
            });
            self.planner.rollout.reconsider();
        }
        was_frozen
    }

    pub fn forecast_loss(&self, nodes: &[NodeSelector]) -> Result<LossForecast, Problem> {
        planner::placement::movement::forecast_loss(&self.fleet, &self.observed, nodes)
    }

    pub fn add_access_token(&mut self, token: AccessToken, now: Now) -> Result<(), Problem> {
        self.fleet.add_access_token(token, now)
    }

    pub fn revoke_access_token(
        &mut self,
        name: &TokenName,
        who: &str,
        now: Now,
    ) -> Result<(), Problem> {
        self.fleet.revoke_access_token(name, who, now)
    }

    pub fn note_certificate(
        &mut self,
        name: &str,
        expires_at: shared::base::units::Timestamp,
        now: Now,
    ) -> Result<(), Problem> {
        self.fleet.note_certificate(name, expires_at, now)
    }

    pub fn revoke_certificates(&mut self, name: &str, who: &str, now: Now) -> Result<(), Problem> {
        self.fleet.revoke_certificates(name, who, now)
    }

    pub fn audit(&mut self, who: &str, action: String, operation: Option<OperationId>, now: Now) {
        self.fleet.audit(now, who, action, operation);
    }

    pub fn add_join_token(&mut self, token: JoinToken, now: Now) -> Result<(), Problem> {
        self.fleet.add_join_token(token, now)
    }

    pub fn join(&mut self, applicant: Applicant, now: Now) -> Result<Arc<Node>, Problem> {
        self.fleet.admit(applicant, now)
    }

    pub fn rejoin(
        &mut self,
        node: Rejoining,
        applicant: Applicant,
        now: Now,
    ) -> Result<Arc<Node>, Problem> {
        let node = self.fleet.readmit(node, applicant, now)?;
        self.fleet.mark_node(node.id);
        Ok(node)
    }

    /// The caller has found no agent at the old address.
    pub fn readdress(&mut self, node: NodeId, host: HostFacts, now: Now) -> Result<(), Problem> {
        self.refuse_on_hold()?;
        self.fleet.readdress(node, host, |other| self.observed.node(other).answers(), now)
    }

    /// An agent has started, so its Link need not wait out a back-off.
    pub fn hello(&mut self, node: NodeId, host: HostFacts) -> Result<(), Problem> {
        if self.note_stranger(node, &host) {
            return Ok(());
        }

        let (known, view) = (self.fleet.member(node)?, self.observed.node(node));
        if known.host.address != host.address && view.silence.is_none() {
            let (name, address) = (&known.name, known.host.address);
            return Err(match view.report() {
                Some(_) => Problem::new(
                    ProblemCode::Conflict,
                    format_args!(
                        "{name} is running at {address}, so this is a copy of it. Give \
                         a cloned host an empty state folder and a join token"
                    ),
                ),
                None => Problem::new(
                    ProblemCode::Unavailable,
                    format_args!("it is not known yet whether {name} still runs at {address}"),
                ),
            });
        }

        self.fleet.update_host(node, host)?;
        self.fleet.mark_node(node);
        Ok(())
    }
}

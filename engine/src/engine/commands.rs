//! Every change that a caller can ask for. A command counts only once its round has committed.

use std::sync::Arc;

use planner::controllers::acme::request_renewal;
use planner::controllers::tasks::stop_task;
use planner::controllers::{backups, shutdown};
use planner::proposal::{self, Approval};
use planner::recovery::NodeAnswers;
use planner::step::Step;
use shared::api::absence::{Goal, Progress};
use shared::api::backups::BackupStatus;
use shared::api::certificates::CertificateStatus;
use shared::api::plan::{Intent, Plan};
use shared::api::recovery::{HoldReport, Resolution};
use shared::api::runs::RunRequest;
use shared::api::status::{Failure, OperationState};
use shared::base::ids::{
    FleetName, GroupName, NodeId, NodeName, OperationId, ReplicaId, SecretVersion, ServiceName,
    TokenName,
};
use shared::base::text::quoted;
use shared::base::units::{Now, Timestamp};
use shared::spec::edge::Keyring;
use shared::spec::route::Host;
use shared::spec::secret::{Opaque, SecretName};
use shared::wire::credentials::Revocations;
use shared::wire::node::{HostFacts, Rejoining};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Applicant;
use state::fleet::disruptions::Disruption;
use state::records::{AccessToken, JoinToken, Node, Operation, Settings};

use super::Engine;
use crate::contact::refuse_copy;

/// Operations.
impl Engine {
    /// Starts an operation, unless the plan changes nothing. A repeated request gets the same one.
    pub fn submit(
        &mut self,
        reviewed: Plan,
        keys: Keyring,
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
            self.fleet.note_disruption(Disruption::Forced);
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

    /// Repeating it changes nothing.
    pub fn abort(&mut self, id: OperationId, now: Now) -> Result<(), Problem> {
        self.refuse_on_hold()?;
        let operation = self.existing_operation(id)?.clone();
        match operation.outcome().unwrap_or(operation.state()) {
            OperationState::Running | OperationState::Paused if operation.is_past_return() => {
                let detail = format_args!("operation {id} has upgraded its hosts, and is ending");
                Err(Problem::new(ProblemCode::Conflict, detail))
            }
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
        match operation.outcome().unwrap_or(operation.state()) {
            OperationState::Succeeded | OperationState::Failed => return refuse("has ended"),
            OperationState::RollingBack => {
                return refuse("is rolling back, which cannot be paused");
            }
            OperationState::Running | OperationState::Paused => {}
        }
        if operation.paused == paused {
            return Ok(());
        }
        self.fleet.log(now, Some(id), if paused { "paused" } else { "resumed" }.into());
        self.fleet.mark_services(operation.services().cloned());
        self.fleet.mark_upkeep();
        self.fleet.set_operation(Operation { paused, ..Operation::clone(&operation) });
        Ok(())
    }

    pub fn promote(
        &mut self,
        name: &ServiceName,
        who: &str,
        now: Now,
    ) -> Result<OperationId, Problem> {
        self.refuse_on_hold()?;
        self.fleet.existing_service(name)?;
        let running =
            self.fleet.operation_on_service(name).filter(|it| it.gates.canaries.contains(name));
        let mut operation = Operation::clone(running.ok_or_else(|| {
            Problem::new(ProblemCode::Conflict, format_args!("{name} has no canary to promote"))
        })?);
        let id = operation.id;
        operation.gates.canaries.remove(name);
        self.fleet.set_operation(operation);
        self.fleet.log(now, Some(id), format!("{name}: the canary is promoted by {who}"));
        self.fleet.audit(now, who, format!("promote {name}"), Some(id));
        Ok(id)
    }
}

/// Secrets, runs and the certificates of routes.
impl Engine {
    pub fn stage_secret(
        &mut self,
        name: &SecretName,
        seal: impl FnOnce(SecretVersion) -> Opaque,
        now: Now,
    ) -> Result<SecretVersion, Problem> {
        self.refuse_on_hold()?;
        self.fleet.stage_secret(name, seal, now)
    }

    pub fn request_run(&mut self, request: RunRequest, who: &str, now: Now) -> Result<(), Problem> {
        self.refuse_on_hold()?;
        // Arguments are left out, since people put passwords in them.
        let program = request.command.first().map(|it| format!(": {}", quoted(it)));
        let action =
            format!("run {} of {}{}", request.id, request.service, program.unwrap_or_default());
        if self.fleet.request_run(request, who, now)? {
            self.fleet.audit(now, who, action, None);
        }
        Ok(())
    }

    pub fn stop_run(&mut self, id: ReplicaId, who: &str, now: Now) {
        let Self { fleet, observed, fence, .. } = self;
        let before = fleet.write_count();
        stop_task(
            &mut Step { fleet, observed, now, fence: *fence },
            id,
            format!("was stopped by {who}"),
        );
        if fleet.write_count() != before {
            fleet.audit(now, who, format!("stop run {id}"), None);
        }
    }

    pub fn renew_certificate(
        &mut self,
        host: &Host,
        now: Now,
    ) -> Result<CertificateStatus, Problem> {
        self.refuse_on_hold()?;
        let record = request_renewal(&mut self.fleet, host, now)?;
        Ok(self.view().automatic_certificate(&record))
    }
}

/// Backups, of one service or of everything.
impl Engine {
    /// Each that it returns is to have one more.
    pub fn request_backups(
        &mut self,
        service: Option<&ServiceName>,
        who: &str,
        now: Now,
    ) -> Result<Vec<BackupStatus>, Problem> {
        self.refuse_on_hold()?;
        let subjects = backups::request(&mut self.fleet, service)?;
        self.fleet.audit(
            now,
            who,
            format!("volume backup {}", service.map_or("of all", |it| it.as_str())),
            None,
        );
        let subjects: Vec<_> = subjects.iter().map(|it| self.fleet.unique_subject(it)).collect();
        Ok(self.view().backups().into_iter().filter(|it| subjects.contains(&it.subject)).collect())
    }

    pub fn stop_backups(
        &mut self,
        service: Option<&ServiceName>,
        who: &str,
        now: Now,
    ) -> Result<(), Problem> {
        self.refuse_on_hold()?;
        backups::stop(&mut self.fleet, service, who, now)?;
        self.fleet.audit(
            now,
            who,
            format!("stop the backup of {}", service.map_or("all", |it| it.as_str())),
            None,
        );
        Ok(())
    }
}

/// The fleet as a whole.
impl Engine {
    pub fn name_fleet(&mut self, name: FleetName, who: &str, now: Now) -> Result<(), Problem> {
        if self.fleet.settings().name.as_ref() != Some(&name) {
            self.refuse_on_hold()?;
            self.audit(who, format!("named the fleet {name}"), None, now);
            self.fleet.set_settings(Settings { name: Some(name), ..self.fleet.settings().clone() });
        }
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

    /// Returns why it was engaged. The nodes that are silent now no longer count towards it.
    pub fn lift_brake(&mut self) -> Option<String> {
        self.contact.lift_brake(&mut self.observed)
    }

    /// Returns the groups whose automatic reboots a failure had stopped.
    pub fn resume_reboots(&mut self) -> Vec<GroupName> {
        let halted = self.fleet.groups().filter(|group| group.reboots_halted.is_some());
        let halted: Vec<_> = halted.map(|group| group.name.clone()).collect();
        for name in &halted {
            self.fleet.edit_group(name, |group| group.reboots_halted = None);
        }
        halted
    }

    /// Returns the differences that it has settled. Repeating it changes nothing.
    pub fn end_hold(
        &mut self,
        node_answers: &NodeAnswers,
        revocations: &Revocations,
        resolution: Resolution,
        who: &str,
        now: Now,
    ) -> HoldReport {
        self.hold.record(&mut self.fleet, now);
        let report = self.compare(node_answers, now);
        if report.hold.is_some() {
            self.hold.end(node_answers, revocations, resolution, who, &mut self.fleet, now);
        }
        report
    }

    pub fn note_election(&mut self, leader: &NodeName, now: Now) {
        self.fleet.log(now, None, format!("{leader} leads"));
    }
}

/// Access.
impl Engine {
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
        expires_at: Timestamp,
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
}

/// Nodes.
impl Engine {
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

    /// Returns the node's part of the mesh.
    pub fn offer_to_mesh(
        &mut self,
        node: NodeId,
        offer: shared::wire::mesh::MeshOffer,
        source: Option<std::net::IpAddr>,
        now: Now,
    ) -> Result<Option<shared::wire::mesh::WantedMesh>, Problem> {
        // The store may know fewer peers than the node does.
        self.refuse_on_hold()?;
        // One that answers at its own address is not behind NAT, whatever is done to its calls.
        let view = self.observed.node(node);
        let is_direct =
            self.fleet.node(node).is_some_and(|it| it.control_address() == it.host.address);
        let source = source.filter(|_| !(is_direct && view.answers() && view.report().is_some()));
        self.fleet.take_mesh_offer(node, offer, source, now)?;
        Ok(self.fleet.mesh_of(node))
    }

    /// An agent has started, so its Link need not wait out a back-off.
    pub fn hello(&mut self, node: NodeId, host: HostFacts) -> Result<(), Problem> {
        if self.hold.note_stranger(node, &host, &self.fleet) {
            return Ok(());
        }
        refuse_copy(node, &host, &self.fleet, &self.observed)?;
        self.fleet.update_host(node, host)?;
        self.fleet.mark_node(node);
        Ok(())
    }

    pub fn step_absence(
        &mut self,
        id: NodeId,
        goal: Goal,
        seed: u64,
        now: Now,
    ) -> Result<Progress, Problem> {
        self.refuse_on_hold()?;
        let Self { fleet, observed, planner, .. } = self;
        shutdown::advance(
            fleet,
            observed,
            planner.rollout.routing.renderer(),
            (id, goal),
            seed,
            now,
        )
    }
}

//! What callers ask of the engine about secrets, runs and canaries, and its volume copies.

use std::sync::Arc;

use planner::controllers::tasks::stop_task;
use planner::operations::migrate::Transfer;
use planner::step::Step;
use shared::api::runs::RunRequest;
use shared::base::ids::{OperationId, ReplicaId, SecretVersion, ServiceName};
use shared::base::units::Now;
use shared::spec::secret::{Opaque, SecretName};
use shared::wire::workload::Copied;
use shared::wire::{Problem, ProblemCode};
use state::records::{MigrationStep, Operation, Task};

use crate::Engine;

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

    pub fn existing_task(&self, id: ReplicaId) -> Result<&Arc<Task>, Problem> {
        let unknown = || Problem::new(ProblemCode::NotFound, format_args!("there is no run {id}"));
        self.fleet.task(id).ok_or_else(unknown)
    }

    pub fn request_run(&mut self, request: RunRequest, who: &str, now: Now) -> Result<(), Problem> {
        self.refuse_on_hold()?;
        // Arguments are left out, since people put passwords in them.
        let program =
            request.command.first().map(|it| format!(": {}", shared::base::text::quoted(it)));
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

    /// The copies that should be under way now. Any other is to be dropped.
    pub fn transfers(&self) -> Vec<Transfer> {
        match self.gives_orders() {
            true => planner::operations::migrate::transfers(&self.fleet, &self.observed),
            false => Vec::new(),
        }
    }

    pub fn take_transfer(
        &mut self,
        id: (OperationId, MigrationStep),
        result: Result<Copied, String>,
    ) {
        let running: Vec<_> =
            self.fleet.running_operations().map(|operation| operation.id).collect();
        self.observed.transfers.retain(|(operation, _), _| running.contains(operation));
        self.observed.transfers.insert(id, result);
    }
}

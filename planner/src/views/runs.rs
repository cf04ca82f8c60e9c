//! Jobs and their runs, put together for people.

use shared::api::runs::{JobStatus, RunStatus};
use state::records::{Task, TaskProgress};

use super::status::View;
use crate::placement::tasks::node_for;

impl View<'_> {
    pub fn run(&self, task: &Task) -> RunStatus {
        let (ended_at, reason, output) = match &task.progress {
            TaskProgress::Queued => {
                let why = node_for(self.fleet, self.observed, task).err();
                (None, why.map(|why| format!("waits for a node: {why}")), Vec::new())
            }
            TaskProgress::Running => (None, None, Vec::new()),
            TaskProgress::Stopping { why, .. } => (None, Some(why.clone()), Vec::new()),
            TaskProgress::Succeeded { at, output } => (Some(*at), None, output.clone()),
            TaskProgress::Failed { at, failure } => {
                (Some(*at), Some(failure.reason.clone()), failure.output.clone())
            }
            TaskProgress::Skipped { why } => (Some(task.created_at), Some(why.clone()), Vec::new()),
        };
        RunStatus {
            id: task.id,
            service: task.service.clone(),
            trigger: task.trigger.clone(),
            state: task.state(),
            node: task.node.map(|node| self.fleet.node_name(node)),
            created_at: task.created_at,
            ended_at,
            reason,
            output,
        }
    }

    pub(crate) fn jobs(&self) -> Vec<JobStatus> {
        let status = |job: &std::sync::Arc<state::records::Service>| {
            let schedule = job.spec.job.as_ref().and_then(|spec| spec.schedule.as_ref());
            JobStatus {
                name: job.name().clone(),
                project: job.project.clone(),
                schedule: schedule.map(ToString::to_string),
                next_run_at: self.fleet.next_run(job.name()).and_then(|next| next.due),
                last_run: self.fleet.tasks_of(job.name()).next_back().map(|task| self.run(task)),
            }
        };
        self.fleet.jobs().map(status).collect()
    }
}

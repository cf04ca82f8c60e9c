//! Jobs and their runs, put together for people.

use shared::api::runs::{JobStatus, RunStatus};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Service, Task, TaskProgress};

use crate::placement::tasks::node_for;

pub(super) fn run_status(fleet: &Fleet, observed: &Observed, task: &Task) -> RunStatus {
    let (ended_at, reason, output) = match &task.progress {
        TaskProgress::Queued => {
            let why = node_for(fleet, observed, task).err();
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
        service: fleet.unique_name(&task.service),
        trigger: task.trigger.clone(),
        state: task.state(),
        node: task.node.map(|node| fleet.node_name(node)),
        created_at: task.created_at,
        ended_at,
        reason,
        output,
    }
}

pub(super) fn job_statuses(fleet: &Fleet, observed: &Observed) -> Vec<JobStatus> {
    let status = |job: &std::sync::Arc<Service>| {
        let schedule = job.spec.job.as_ref().and_then(|spec| spec.schedule.as_ref());
        JobStatus {
            name: job.name().bare(),
            unique_name: Some(fleet.unique_name(job.name())),
            project: job.project.clone(),
            schedule: schedule.map(ToString::to_string),
            next_run_at: fleet.next_run(job.name()).and_then(|next| next.due),
            last_run: fleet
                .tasks_of(job.name())
                .next_back()
                .map(|task| run_status(fleet, observed, task)),
        }
    };
    fleet.jobs().map(status).collect()
}

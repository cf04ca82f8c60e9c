//! Takes each task from the queue to its result. None is ever started a second time.

use rand::rngs::SmallRng;
use shared::api::status::Failure;
use shared::base::ids::{NodeId, ReplicaId};
use shared::base::units::Moment;
use shared::spec::job::Trigger;
use state::records::{Task, TaskProgress};

use crate::placement::tasks::{node_for, reloads_unplanned};
use crate::ports::open_local_ports;
use crate::step::Step;

/// Repeating it changes nothing.
pub fn stop_task(step: &mut Step, id: ReplicaId, why: String) {
    let Some(task) = step.fleet.task(id).cloned() else { return };
    match task.progress {
        TaskProgress::Queued => fail_task(step, &task, Failure::because(why)),
        TaskProgress::Running => {
            update_task(step, &task, TaskProgress::Stopping { why, since: step.fence })
        }
        _ => {}
    }
}

fn update_task(step: &mut Step, task: &Task, progress: TaskProgress) {
    step.fleet.put_task(Task { progress, ..task.clone() }, step.now);
}

fn fail_task(step: &mut Step, task: &Task, failure: Failure) {
    log_task(step, task, &failure.reason);
    update_task(step, task, TaskProgress::Failed { at: step.now.wall, failure });
}

fn log_task(step: &mut Step, task: &Task, what: &str) {
    let (operation, kind) = match task.trigger {
        Trigger::BeforeDeploy { operation } => (Some(operation), "before_deploy"),
        Trigger::Schedule { .. } | Trigger::Manual { .. } => (None, "run"),
    };
    let place = task.node.map(|node| format!(" on {}", step.fleet.node_name(node)));
    let (service, id, place) = (&task.service, task.id, place.unwrap_or_default());
    step.fleet.log(step.now, operation, format!("{service}: {kind} {id}{place} {what}"));
}

/// A frequent job's good runs would crowd out every other event.
fn log_unless_routine(step: &mut Step, task: &Task, what: &str) {
    if !matches!(task.trigger, Trigger::Schedule { .. }) {
        log_task(step, task, what);
    }
}

fn reason_to_stop(step: &Step, task: &Task) -> Option<String> {
    let is_called_off =
        |id| step.fleet.operation(id).is_none_or(|it| it.failure.is_some() || it.is_settled());
    match task.trigger {
        Trigger::BeforeDeploy { operation } if is_called_off(operation) => {
            Some("was stopped, since its operation has failed".into())
        }
        _ if step.fleet.service(&task.service).is_none_or(|service| service.leaving) => {
            Some(format!("was stopped, since {} is being removed", task.service))
        }
        _ if step.now.moment < task.deadline => None,
        _ if task.node.is_some() => Some(format!("passed its time limit of {}", task.timeout)),
        _ => {
            let why = node_for(step.fleet, step.observed, task).err().unwrap_or_default();
            Some(format!("found no node within {}: {why}", task.timeout))
        }
    }
}

fn watch_task(step: &mut Step, task: &Task, node: NodeId) {
    let view = step.observed.node(node);
    if view.lost || step.fleet.node(node).is_none() {
        let why = "was lost with its node; it may have done some or all of its work";
        return fail_task(step, &Task { was_lost: true, ..task.clone() }, Failure::because(why));
    }
    let workloads = view.report().map(|report| &report.workloads);
    if let TaskProgress::Stopping { why, since } = &task.progress {
        if workloads.is_some_and(|it| it.has_dropped(task.id, *since)) {
            fail_task(step, task, Failure::because(why));
        }
        return;
    }
    match view.task_outcome(task.id) {
        Some(Ok(())) => {
            let end = workloads.and_then(|it| it.replica(task.id)?.last_failure.as_ref());
            let output = end.map(|end| end.output.clone()).unwrap_or_default();
            log_unless_routine(step, task, "has succeeded");
            update_task(step, task, TaskProgress::Succeeded { at: step.now.wall, output });
        }
        Some(Err(failure)) => fail_task(step, task, failure),
        None => {
            if let Some(why) = reason_to_stop(step, task) {
                stop_task(step, task.id, why);
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Tasks {
    pub wake_at: Option<Moment>,
}

impl Tasks {
    pub fn advance(&mut self, step: &mut Step, rng: &mut SmallRng) {
        for task in step.fleet.active_tasks().cloned().collect::<Vec<_>>() {
            if let Some(node) = task.node {
                watch_task(step, &task, node);
            } else if let Some(why) = reason_to_stop(step, &task) {
                stop_task(step, task.id, why);
            } else {
                start_task(step, rng, &task);
            }
        }
        let deadlines = step.fleet.active_tasks().map(|task| task.deadline);
        self.wake_at = deadlines.filter(|at| *at > step.now.moment).min();
    }
}

fn start_task(step: &mut Step, rng: &mut SmallRng, task: &Task) {
    step.fleet.refresh_claims();
    let Ok(node) = node_for(step.fleet, step.observed, task) else { return };
    let reloads = reloads_unplanned(step.fleet, task, node);
    let ports = step.fleet.node(node).map_or(0, |node| node.host.port_range.ports().len());
    let given = step.fleet.contents(node).map_or(0, |contents| contents.ports.len());
    // Half of its ports, opened and closed again, would be a change on every pass.
    if given + step.observed.node(node).taken_ports.len() + task.run.uses.len() <= ports
        && open_local_ports(step, rng, node, &task.run)
    {
        let deadline = step.now.moment + task.timeout;
        let task = Task { node: Some(node), deadline, ..task.clone() };
        if reloads {
            log_task(step, &task, "reloads that node's proxy, since no other node can run it");
        }
        // A new service's `before_deploy` is the first to write to them.
        if let (Some(slot), Trigger::BeforeDeploy { .. }, Some(service)) =
            (task.slot, &task.trigger, step.fleet.service(&task.service).cloned())
        {
            step.fleet.record_volumes(&service, slot, node);
        }
        step.fleet.record_borrowed(&task.run, node);
        log_unless_routine(step, &task, "is starting");
        update_task(step, &task, TaskProgress::Running);
    }
}

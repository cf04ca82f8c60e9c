//! Takes each task from the queue to its result. None is ever started a second time.

use shared::api::status::Failure;
use shared::base::ids::{NodeId, ReplicaId, Slot};
use shared::spec::job::Trigger;
use state::fleet::Fleet;
use state::observed::{Needs, Observed};
use state::records::{Lifecycle, Stage, Task, TaskProgress};

use super::{Rollout, Step};
use crate::placement::{Room, Rule, Space, share};

fn lacks_ports(fleet: &Fleet, task: &Task, node: NodeId) -> bool {
    task.run.uses.iter().any(|used| fleet.local_port(node, used).is_none())
}

/// A plan opens a service's ports on the nodes of its slots, and a job's wherever it may run.
fn reloads_unplanned(fleet: &Fleet, task: &Task, node: NodeId) -> bool {
    let has_slot = || {
        fleet.service(&task.service).is_some_and(|it| it.slots.iter().any(|slot| slot.node == node))
    };
    lacks_ports(fleet, task, node)
        && fleet.node(node).is_some_and(|it| fleet.has_proxy(it))
        && !has_slot()
}

fn node_with_data(
    fleet: &Fleet,
    observed: &Observed,
    task: &Task,
    slot: Slot,
) -> Result<NodeId, String> {
    let name = &task.service;
    let node = fleet.service(name).and_then(|service| fleet.node_of_data(service, slot));
    let node = node.ok_or_else(|| format!("{name} has no slot {slot}"))?;
    let migration = fleet.operation_on_service(name).and_then(|it| it.gates.migration.as_ref());
    if migration.is_some_and(|it| it.slot == slot) {
        Err(format!("{name}/{slot} is being migrated"))
    } else if observed.is_absent(fleet, node) || observed.node(node).report().is_none() {
        Err(format!("{} has the data of {name}/{slot}, and does not answer", fleet.node_name(node)))
    } else {
        Ok(node)
    }
}

/// The emptiest node that can run it with no reload, else with one, or why there is none.
pub fn node_for(fleet: &Fleet, observed: &Observed, task: &Task) -> Result<NodeId, String> {
    if let Some(slot) = task.slot {
        return node_with_data(fleet, observed, task, slot);
    }
    let (room, need) = (Room::new(fleet, observed), task.run.reserve);
    let reserved = |space: &Space| {
        let contents = fleet.contents(space.node.id);
        contents.map(|contents| (contents.reserved, contents.tasks.len())).unwrap_or_default()
    };
    let has_room = |space: &&Space| {
        space.node.lifecycle == Lifecycle::Ready
            && observed.node(space.node.id).report().is_some()
            && space.fits(need)
            && need.fits_in(space.node.host.capacity - reserved(space).0)
    };
    let needs = Needs::of(&task.run, fleet.service(&task.service).map(|it| &*it.spec));
    let rule = Rule { placement: task.placement.clone(), needs };
    let best = room.candidates(&rule).filter(has_room).min_by_key(|space| {
        let new_ports = lacks_ports(fleet, task, space.node.id);
        let (resources, task_count) = reserved(space);
        (
            reloads_unplanned(fleet, task, space.node.id),
            new_ports,
            task_count,
            share(resources, space.node.host.capacity),
        )
    });
    best.map(|space| space.node.id).ok_or_else(|| room.shortage(&rule, need).to_string())
}

impl Step<'_> {
    /// Repeating it changes nothing.
    pub fn stop_task(&mut self, id: ReplicaId, why: String) {
        let Some(task) = self.fleet.task(id).cloned() else { return };
        match task.progress {
            TaskProgress::Queued => self.fail_task(&task, Failure::because(why)),
            TaskProgress::Running => {
                self.update_task(&task, TaskProgress::Stopping { why, since: self.fence })
            }
            _ => {}
        }
    }

    fn update_task(&mut self, task: &Task, progress: TaskProgress) {
        self.fleet.put_task(Task { progress, ..task.clone() }, self.now);
    }

    fn fail_task(&mut self, task: &Task, failure: Failure) {
        self.log_task(task, &failure.reason);
        self.update_task(task, TaskProgress::Failed { at: self.now.wall, failure });
    }

    fn log_task(&mut self, task: &Task, what: &str) {
        let (operation, kind) = match task.trigger {
            Trigger::BeforeDeploy { operation } => (Some(operation), "before_deploy"),
            Trigger::Schedule { .. } | Trigger::Manual { .. } => (None, "run"),
        };
        let place = task.node.map(|node| format!(" on {}", self.fleet.node_name(node)));
        let (service, id, place) = (&task.service, task.id, place.unwrap_or_default());
        self.fleet.log(self.now, operation, format!("{service}: {kind} {id}{place} {what}"));
    }

    /// A frequent job's good runs would crowd out every other event.
    fn log_unless_routine(&mut self, task: &Task, what: &str) {
        if !matches!(task.trigger, Trigger::Schedule { .. }) {
            self.log_task(task, what);
        }
    }

    fn reason_to_stop(&self, task: &Task) -> Option<String> {
        let is_called_off = |id| {
            self.fleet
                .operation(id)
                .is_none_or(|it| it.failure.is_some() || it.stage == Stage::Ended)
        };
        match task.trigger {
            Trigger::BeforeDeploy { operation } if is_called_off(operation) => {
                Some("was stopped, since its operation has failed".into())
            }
            _ if self.fleet.service(&task.service).is_none_or(|service| service.leaving) => {
                Some(format!("was stopped, since {} is being removed", task.service))
            }
            _ if self.now.moment < task.deadline => None,
            _ if task.node.is_some() => Some(format!("passed its time limit of {}", task.timeout)),
            _ => {
                let why = node_for(self.fleet, self.observed, task).err().unwrap_or_default();
                Some(format!("found no node within {}: {why}", task.timeout))
            }
        }
    }

    fn watch_task(&mut self, task: &Task, node: NodeId) {
        let view = self.observed.node(node);
        if view.lost || self.fleet.node(node).is_none() {
            let why = "was lost with its node; it may have done some or all of its work";
            return self.fail_task(&Task { was_lost: true, ..task.clone() }, Failure::because(why));
        }
        let workloads = view.report().map(|report| &report.workloads);
        if let TaskProgress::Stopping { why, since } = &task.progress {
            if workloads.is_some_and(|it| it.has_dropped(task.id, *since)) {
                self.fail_task(task, Failure::because(why));
            }
            return;
        }
        match view.task_outcome(task.id) {
            Some(Ok(())) => {
                let end = workloads.and_then(|it| it.replica(task.id)?.last_failure.as_ref());
                let output = end.map(|end| end.output.clone()).unwrap_or_default();
                self.log_unless_routine(task, "has succeeded");
                self.update_task(task, TaskProgress::Succeeded { at: self.now.wall, output });
            }
            Some(Err(failure)) => self.fail_task(task, failure),
            None => {
                if let Some(why) = self.reason_to_stop(task) {
                    self.stop_task(task.id, why);
                }
            }
        }
    }
}

impl Rollout {
    pub(super) fn advance_tasks(&mut self, step: &mut Step) {
        for task in step.fleet.active_tasks().cloned().collect::<Vec<_>>() {
            if let Some(node) = task.node {
                step.watch_task(&task, node);
            } else if let Some(why) = step.reason_to_stop(&task) {
                step.stop_task(task.id, why);
            } else {
                self.start_task(step, &task);
            }
        }
        let deadlines = step.fleet.active_tasks().map(|task| task.deadline);
        self.task_deadline = deadlines.filter(|at| *at > step.now.moment).min();
    }

    fn start_task(&mut self, step: &mut Step, task: &Task) {
        step.fleet.refresh_claims();
        let Ok(node) = node_for(step.fleet, step.observed, task) else { return };
        let reloads = reloads_unplanned(step.fleet, task, node);
        let ports = step.fleet.node(node).map_or(0, |node| node.host.port_range.ports().len());
        let given = step.fleet.contents(node).map_or(0, |contents| contents.ports.len());
        // Half of its ports, opened and closed again, would be a change on every pass.
        if given + step.observed.node(node).taken_ports.len() + task.run.uses.len() <= ports
            && step.open_local_ports(&mut self.rng, node, &task.run)
        {
            let deadline = step.now.moment + task.timeout;
            let task = Task { node: Some(node), deadline, ..task.clone() };
            if reloads {
                step.log_task(&task, "reloads that node's proxy, since no other node can run it");
            }
            // A new service's `before_deploy` is the first to write to them.
            if let (Some(slot), Trigger::BeforeDeploy { .. }, Some(service)) =
                (task.slot, &task.trigger, step.fleet.service(&task.service).cloned())
            {
                step.fleet.record_volumes(&service, slot, node);
            }
            step.log_unless_routine(&task, "is starting");
            step.update_task(&task, TaskProgress::Running);
        }
    }
}

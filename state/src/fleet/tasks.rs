//! Tasks: adding one, finding them, and keeping the last results.

use std::sync::Arc;

use shared::api::runs::RunRequest;
use shared::base::ids::{NodeId, ReplicaId, ServiceName, Slot};
use shared::base::units::{Now, Period};
use shared::spec::job::{
    DEFAULT_KEPT_RUNS, DEFAULT_TIME_LIMIT, MAX_ACTIVE_RUNS, Overlap, TaskState, Trigger,
};
use shared::spec::service::{Health, MAX_WAIT, Role, RunSpec};
use shared::spec::template::Template;
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{Key, NextRun, Record, Service, Stage, Task, TaskProgress};

impl Service {
    /// What it runs, as a task, which has no port.
    pub fn task_run(&self, command: Option<Vec<Template>>) -> Arc<RunSpec> {
        let mut run = RunSpec::clone(&self.spec.run);
        run.command = command.unwrap_or(run.command);
        (run.role, run.health) = (Role::Worker, Health::default_for(Role::Worker));
        Arc::new(run)
    }

    /// A job's are the hosts' own folders.
    pub fn has_slot_volumes(&self) -> bool {
        self.spec.job.is_none() && !self.spec.run.volumes.is_empty()
    }
}

impl Fleet {
    pub fn task(&self, id: ReplicaId) -> Option<&Arc<Task>> {
        self.tasks.get(&id)
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Arc<Task>> {
        self.tasks.values()
    }

    /// Oldest first.
    pub fn tasks_of(&self, service: &ServiceName) -> impl DoubleEndedIterator<Item = &Arc<Task>> {
        let ids = self.index.tasks_of.get(service).into_iter().flatten();
        ids.filter_map(|(_, id)| self.tasks.get(id))
    }

    pub fn active_tasks(&self) -> impl Iterator<Item = &Arc<Task>> {
        self.index.active_tasks.iter().filter_map(|id| self.tasks.get(id))
    }

    pub fn active_tasks_of(&self, service: &ServiceName) -> impl Iterator<Item = &Arc<Task>> {
        self.tasks_of(service).filter(|task| !task.state().has_ended())
    }

    /// Those that may have a process there.
    pub fn tasks_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Task>> {
        let ids = self.contents(node).into_iter().flat_map(|contents| &contents.tasks);
        ids.filter_map(|id| self.tasks.get(id))
    }

    /// Those that have run there, for as long as their results are kept.
    pub fn tasks_given_to(&self, node: NodeId) -> impl Iterator<Item = ReplicaId> {
        self.index.tasks_given_to.get(&node).into_iter().flatten().copied()
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.index.jobs.iter().filter_map(|name| self.service(name))
    }

    /// The definition that runs have. A new one waits for its operation's `before_deploy` and canaries, and
    /// until it has rolled out, so a service that is being made has none yet.
    pub fn proven(&self, name: &ServiceName) -> Option<&Arc<Service>> {
        let current = self.service(name).filter(|service| !service.leaving)?;
        match self.operation_on_service(name) {
            Some(it) if it.stage == Stage::Rolling && it.failure.is_none() => {
                it.previous.services.get(name)
            }
            _ => Some(current),
        }
    }

    pub fn next_run(&self, job: &ServiceName) -> Option<&NextRun> {
        self.next_runs.get(job)
    }

    /// Where a task finds the slot's volumes.
    pub fn node_of_data(&self, service: &Service, slot: Slot) -> Option<NodeId> {
        service.home_of(slot).or_else(|| Some(self.data_of(service, slot).next()?.node))
    }

    fn slot_for_run(
        &self,
        service: &Service,
        asked: Option<Slot>,
    ) -> Result<Option<Slot>, Problem> {
        let (name, refuse) =
            (service.name(), |why: String| Err(Problem::new(ProblemCode::BadRequest, why)));
        let slot = asked.or(service.slots.first().map(|it| it.slot)).unwrap_or(Slot(1));
        match asked {
            None if !service.has_slot_volumes() => Ok(None),
            Some(_) if !service.has_slot_volumes() => {
                refuse(format!("{name} has no volumes, so a run has no slot"))
            }
            None if service.slots.len() > 1 => {
                refuse(format!("each slot of {name} has its own data; choose one with --slot"))
            }
            _ if self.node_of_data(service, slot).is_none() => {
                refuse(format!("{name} has no slot {slot}"))
            }
            _ => Ok(Some(slot)),
        }
    }

    pub fn new_task(
        &self,
        id: ReplicaId,
        service: &Service,
        trigger: Trigger,
        (run, timeout): (Arc<RunSpec>, Period),
        now: Now,
    ) -> Task {
        Task {
            id,
            service: service.name().clone(),
            slot: None,
            number: self.tasks_of(service.name()).next_back().map_or(1, |last| last.number + 1),
            trigger,
            run,
            placement: service.spec.placement.clone(),
            timeout,
            deadline: now.moment + timeout,
            node: None,
            progress: TaskProgress::Queued,
            created_at: now.wall,
            was_lost: false,
        }
    }

    /// Also forgets the oldest results. Skipped runs are counted apart, so they push out no others.
    pub fn put_task(&mut self, task: Task, now: Now) {
        let (newest, name, state) = (task.id, task.service.clone(), task.state());
        self.put(Record::Task(Arc::new(task)));
        self.store_clock(now.moment);
        let kept = self.service(&name).map_or(0, |service| {
            service.spec.job.as_ref().map_or(DEFAULT_KEPT_RUNS, |job| job.kept_runs)
        });
        let is_alike = |old: &&Arc<Task>| {
            old.state().has_ended()
                && (old.state() == TaskState::Skipped) == (state == TaskState::Skipped)
        };
        // One that began long ago may be the last to end, and someone awaits its result.
        let (latest, others): (Vec<_>, Vec<_>) =
            self.tasks_of(&name).rev().filter(is_alike).partition(|old| old.id == newest);
        let expired = latest.into_iter().chain(others).skip(kept as usize);
        for id in expired.map(|old| old.id).collect::<Vec<_>>() {
            self.delete(Key::Task(id));
        }
    }

    pub(super) fn forget_runs(&mut self, name: &ServiceName) {
        let ended = self.tasks_of(name).filter(|task| task.state().has_ended());
        for id in ended.map(|task| task.id).collect::<Vec<_>>() {
            self.delete(Key::Task(id));
        }
        if self.next_run(name).is_some() {
            self.delete(Key::NextRun(name.clone()));
        }
    }

    /// Returns false for a request that has been taken before.
    pub fn request_run(
        &mut self,
        request: RunRequest,
        by: &str,
        now: Now,
    ) -> Result<bool, Problem> {
        let RunRequest { id, service: name, command, timeout, slot } = request;
        let refuse = |code, why: &dyn std::fmt::Display| Err(Problem::new(code, why));
        let service = self.proven(&name).map_or_else(|| self.existing_service(&name), Ok)?;
        if self.task(id).is_some_and(|earlier| earlier.service == name) {
            return Ok(false);
        } else if self.task(id).is_some() || self.replica(id).is_some() {
            return refuse(ProblemCode::Conflict, &format_args!("the id {id} is taken"));
        } else if !service.spec.run.is_runnable() {
            return refuse(ProblemCode::BadRequest, &format_args!("{name} has no program"));
        } else if command.is_empty() && service.spec.job.is_none() {
            let why = format_args!("{name} is a service, so give a command after `--`");
            return refuse(ProblemCode::BadRequest, &why);
        } else if self.active_tasks_of(&name).count() >= MAX_ACTIVE_RUNS {
            let why = format_args!("{name} is at its limit of {MAX_ACTIVE_RUNS} runs at a time");
            return refuse(ProblemCode::Conflict, &why);
        }
        let job = service.spec.job.as_ref();
        if command.is_empty()
            && job.is_some_and(|job| job.overlap != Overlap::Allow)
            && let Some(other) = self.active_tasks_of(&name).next()
        {
            let why = format_args!("run {} of {name} is still going", other.id);
            return refuse(ProblemCode::Conflict, &why);
        }
        let words = command.iter().map(|word| word.as_str().into()).collect();
        let run = service.task_run(Some(words).filter(|_| !command.is_empty()));
        let timeout = timeout.or(job.map(|job| job.timeout)).unwrap_or(DEFAULT_TIME_LIMIT);
        if let Err(broken) = run.check_command(&run.command, "command") {
            return refuse(ProblemCode::BadRequest, &broken);
        } else if let Err(why) = timeout.within(Period::milliseconds(100), MAX_WAIT) {
            return refuse(ProblemCode::BadRequest, &format_args!("timeout: {why}"));
        }
        let task =
            self.new_task(id, service, Trigger::Manual { by: by.into() }, (run, timeout), now);
        let task = task.beside(self.slot_for_run(service, slot)?);
        self.put_task(task, now);
        Ok(true)
    }
}

//! Turns each due time of a job into exactly one task: run, or recorded as skipped.

use std::time::Duration;

use rand::Rng;
use rand::rngs::SmallRng;
use shared::base::ids::ReplicaId;
use shared::base::schedule::Timetable;
use shared::base::units::{Moment, Period, Timestamp};
use shared::spec::job::{JobSpec, MAX_ACTIVE_RUNS, Overlap, Trigger};
use state::records::{NextRun, Service, Task, TaskProgress};

use super::tasks::stop_task;
use crate::step::Step;

/// The wall clock may jump, so no sleep relies on it for longer.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);
/// A clock that is set back by less repeats no run. One that was this wrong would stall the job.
const LONGEST_CLOCK_JUMP: Period = Period::seconds(24 * 3600);

enum DueRun {
    Run,
    Skip(String),
    Later,
}

#[derive(Default)]
pub(crate) struct Cron {
    pub wake_at: Option<Moment>,
}

impl Cron {
    pub fn advance(&mut self, step: &mut Step, rng: &mut SmallRng) {
        self.wake_at = None;
        let jobs = step.fleet.jobs().filter_map(|job| step.fleet.proven(job.name()));
        for service in jobs.cloned().collect::<Vec<_>>() {
            let Some(job) = &service.spec.job else { continue };
            let due = match &job.schedule {
                Some(timetable) => run_if_due(step, rng, &service, job, timetable),
                None if step.fleet.next_run(service.name()).is_some() => {
                    step.fleet.forget_next_run(service.name().clone());
                    None
                }
                None => None,
            };
            self.wake_at = self.wake_at.into_iter().chain(due).min();
        }
    }
}

fn judge_overlap(step: &mut Step, service: &Service, job: &JobSpec, due: Timestamp) -> DueRun {
    let active: Vec<_> = step.fleet.active_tasks_of(service.name()).cloned().collect();
    // After a restart, a run that is on record as going may have ended long ago.
    let is_known =
        |task: &Task| task.node.is_none_or(|it| step.observed.node(it).report().is_some());
    // One that began after this time was itself catching up, and is only waited for.
    let rival = active.iter().find(|task| task.created_at <= due && is_known(task));
    let may_still_run = |task: &&std::sync::Arc<Task>| {
        task.was_lost
            && step.now.moment < task.deadline
            && task.node.is_some_and(|it| {
                step.fleet.node(it).is_some() && !step.observed.node(it).answers()
            })
    };
    if job.overlap != Overlap::Allow
        && let Some(lost) = step.fleet.tasks_of(service.name()).find(may_still_run)
    {
        return DueRun::Skip(format!("run {} may still be going, on a node that is lost", lost.id));
    }
    match (job.overlap, rival) {
        _ if active.is_empty() => DueRun::Run,
        (Overlap::Allow, _) if active.len() < MAX_ACTIVE_RUNS => DueRun::Run,
        (Overlap::Skip, Some(rival)) => DueRun::Skip(format!("run {} was still going", rival.id)),
        (Overlap::Replace, Some(rival)) => {
            stop_task(step, rival.id, format!("was replaced by the run due at {due}"));
            DueRun::Later
        }
        _ => DueRun::Later,
    }
}

/// Takes at most one due time. Returns when to look again.
fn run_if_due(
    step: &mut Step,
    rng: &mut SmallRng,
    service: &Service,
    job: &JobSpec,
    timetable: &Timetable,
) -> Option<Moment> {
    let (name, now) = (service.name(), step.now);
    let after = |since: Timestamp| {
        let (job, timetable, due) = (name.clone(), timetable.clone(), timetable.due_after(since));
        NextRun { job, timetable, since, due }
    };
    let known = step.fleet.next_run(name);
    let known =
        known.filter(|it| it.timetable == *timetable && it.since < now.wall + LONGEST_CLOCK_JUMP);
    let Some(known) = known else {
        step.fleet.set_next_run(after(now.wall));
        return None;
    };
    let due = known.due?;
    if now.wall < due {
        return Some(now.moment + (due - now.wall).min(LONGEST_SLEEP));
    }
    let (verdict, taken) = if now.wall - due > job.catch_up.duration() {
        let until = now.wall - job.catch_up;
        let why = format!("it and any others up to {until} are over {} late", job.catch_up);
        (DueRun::Skip(why), until)
    } else {
        (judge_overlap(step, service, job, due), due)
    };
    let progress = match verdict {
        DueRun::Later => return Some(now.moment + LONGEST_SLEEP),
        DueRun::Run => TaskProgress::Queued,
        DueRun::Skip(why) => {
            step.fleet.log(now, None, format!("{name}: the run due at {due} is skipped: {why}"));
            TaskProgress::Skipped { why }
        }
    };
    let (id, run) = (ReplicaId::from_bits(rng.random()), service.task_run(None));
    let task = step.fleet.new_task(id, service, Trigger::Schedule { due }, (run, job.timeout), now);
    step.fleet.put_task(Task { progress, ..task }, now);
    step.fleet.set_next_run(after(taken));
    None
}

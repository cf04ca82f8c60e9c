//! Decides when each backup begins, and records how it has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shared::base::backoff::Backoff;
use shared::base::ids::{BackupNumber, NodeId, ServiceName, Slot};
use shared::base::schedule::Timetable;
use shared::base::units::{Now, Period};
use shared::spec::backup::{BackupSpec, Subject};
use shared::spec::template::Template;
use shared::spec::volume::SlotId;
use shared::wire::backup::{BackedUp, BackupOrder, Dump, RepositoryUpkeep};
use shared::wire::node::Feature;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::{Condition, Observed};
use state::records::{Backups, Node, Operation, Replica, RunningBackup};

use crate::step::Step;
use crate::variables::command_in;

/// In the whole fleet. A node makes one at a time.
const MOST_AT_ONCE: usize = 4;
/// One that hangs must not keep the others of its node waiting for ever.
const LONGEST_BACKUP: Period = Period::seconds(24 * 3600);
const RETRIES: u32 = 3;
const RETRY: Backoff =
    Backoff::new(Duration::from_secs(60), Duration::from_secs(3600)).with_factor(5);
/// The coordinator's state is also backed up after a change, but no more often than this.
const PAUSE_AFTER_CHANGE: Period = Period::seconds(300);

/// A backup that the committed records call for, and that has no result yet.
#[derive(Debug, Clone)]
pub struct BackupJob {
    pub subject: Subject,
    pub number: BackupNumber,
    pub may_create: bool,
    pub work: BackupWork,
}

#[derive(Debug, Clone)]
pub enum BackupWork {
    OwnState(RepositoryUpkeep),
    OnNode(Arc<Node>, Box<BackupOrder>),
    /// Why it cannot be made after all.
    Impossible(String),
}

/// Each with its schedule.
fn subjects(fleet: &Fleet, spec: &BackupSpec) -> BTreeMap<Subject, Timetable> {
    let slots = fleet.volumes().filter(|it| it.id.copy.is_none() && !it.purging).filter_map(|it| {
        let service = fleet.service(&it.id.service).filter(|it| it.spec.job.is_none())?;
        let rule = service.spec.copies.backup.as_ref()?;
        let is_used = service.home_of(it.id.slot).is_some()
            && service.spec.run.volumes.contains_key(&it.id.name);
        let timetable = rule.schedule.as_ref().unwrap_or(&spec.schedule);
        is_used.then(|| (Subject::Slot(it.id.slot_id()), timetable.clone()))
    });
    slots.chain([(Subject::Coordinator, spec.schedule.clone())]).collect()
}

pub(crate) fn advance(step: &mut Step) {
    let spec = step.fleet.settings().backup_table().spec().cloned();
    let subjects = spec.as_ref().map(|it| subjects(step.fleet, it)).unwrap_or_default();
    let unused = step.fleet.all_backups().filter(|it| !subjects.contains_key(&it.subject));
    for backups in unused.cloned().collect::<Vec<_>>() {
        let has_data =
            backups.subject.slot().is_some_and(|slot| step.fleet.owner_of(slot).is_some());
        if spec.is_none() || !has_data {
            step.fleet.forget_backups(backups.subject.clone());
        } else if !backups.is_idle {
            step.fleet.set_backups(Backups {
                is_idle: true,
                running: None,
                is_requested: false,
                ..Backups::clone(&backups)
            });
        }
    }
    let Some(spec) = spec else { return };
    let mut due = Vec::new();
    for (subject, timetable) in subjects {
        let mut backups = Backups { is_idle: false, ..record_for(step, &spec, subject, timetable) };
        if let Some(result) = outcome(step, &backups) {
            end(step.fleet, &mut backups, result, step.now);
        }
        due.extend(is_due(step.fleet, &backups, step.now).then(|| backups.clone()));
        if step.fleet.backups_of(&backups.subject).is_none_or(|old| **old != backups) {
            step.fleet.set_backups(backups);
        }
    }
    // So that one which is always due keeps no other from its turn.
    due.sort_by_key(|it| it.begun.2);
    for mut backups in due {
        if wait_of(step.fleet, step.observed, &backups).is_none() {
            begin(step, &spec, &mut backups);
            step.fleet.set_backups(backups);
        }
    }
}

/// Brought in line with the tables as they are now.
fn record_for(step: &Step, spec: &BackupSpec, subject: Subject, timetable: Timetable) -> Backups {
    let (known, now) = (step.fleet.backups_of(&subject), step.now.wall);
    let next = || timetable.due_after(now);
    match known {
        Some(it) if it.repository == spec.repository && it.timetable == timetable => {
            Backups::clone(it)
        }
        Some(it) if it.repository == spec.repository => {
            Backups { next_at: next(), due_at: next(), timetable, ..Backups::clone(it) }
        }
        _ => Backups {
            // So that a wrong place or password shows at once.
            is_requested: subject == Subject::Coordinator
                || known.is_some_and(|it| it.is_requested),
            begun: known.map_or((Default::default(), Default::default(), now), |it| it.begun),
            repository: spec.repository.clone(),
            next_at: next(),
            due_at: next(),
            is_idle: false,
            running: None,
            last_good: None,
            last_trial_at: None,
            failure: None,
            subject,
            timetable,
        },
    }
}

fn result_of<'a>(
    observed: &'a Observed,
    backups: &Backups,
) -> Option<&'a Result<BackedUp, String>> {
    let (number, result) = observed.backups.get(&backups.subject)?;
    (*number == backups.number()).then_some(result)
}

fn outcome(step: &Step, backups: &Backups) -> Option<Result<BackedUp, String>> {
    let absent = backups.running?.node.filter(|it| step.observed.is_absent(step.fleet, *it));
    let lost = absent.map(|it| Err(format!("{} is lost", step.fleet.node_name(it))));
    let is_overdue = step.now.wall > backups.begun.2 + LONGEST_BACKUP;
    let overdue = is_overdue.then(|| Err(format!("it had not ended after {LONGEST_BACKUP}")));
    result_of(step.observed, backups).cloned().or(lost).or(overdue)
}

fn end(fleet: &mut Fleet, backups: &mut Backups, result: Result<BackedUp, String>, now: Now) {
    let was_trial = backups.running.take().is_some_and(|it| it.is_trial);
    let news = match result {
        Ok(done) => {
            let trial = if was_trial { ", and restored on trial" } else { "" };
            let news = format!(
                "backed up as {} ({}, {} new){trial}",
                done.id.short(),
                done.size,
                done.added
            );
            backups.last_trial_at = was_trial.then_some(now.wall).or(backups.last_trial_at);
            backups.due_at = backups.timetable.due_after(backups.begun.2);
            (backups.last_good, backups.failure) = (Some(done), None);
            news
        }
        Err(why) => {
            let earlier = backups.failure.as_ref().map_or(0, |(_, count)| *count);
            // Each scheduled backup has retries of its own.
            let retried = earlier % (RETRIES + 1);
            let retry =
                (retried < RETRIES).then(|| now.wall + Period::from(RETRY.pause_after(retried)));
            backups.next_at = backups.next_at.into_iter().chain(retry).min();
            backups.failure = Some((why.clone(), earlier.saturating_add(1)));
            format!("the backup failed: {why}")
        }
    };
    fleet.log(now, None, format!("{}: {news}", backups.subject));
}

pub(crate) fn is_due(fleet: &Fleet, backups: &Backups, now: Now) -> bool {
    let (_, revision, at) = backups.begun;
    let has_changed = backups.subject == Subject::Coordinator
        && revision != fleet.counters().revision
        && now.wall >= at + PAUSE_AFTER_CHANGE
        && fleet.running_operations().next().is_none();
    backups.running.is_none()
        && (backups.is_requested || has_changed || backups.next_at.is_some_and(|at| at <= now.wall))
}

/// What one that is due waits for. What is simply broken makes it fail instead.
pub(crate) fn wait_of(fleet: &Fleet, observed: &Observed, backups: &Backups) -> Option<String> {
    let others = fleet.all_backups().filter(|it| it.subject != backups.subject);
    let running: Vec<_> = others.filter_map(|it| it.running?.node).collect();
    let slot = backups.subject.slot()?;
    let owner = fleet.owner_of(slot)?;
    let is_changing = |it: &&Arc<Operation>| {
        fleet.migration_of(slot).is_some()
            || (dump_command(fleet, slot).is_some()
                && ready_replica(fleet, observed, slot).is_none()
                && !it.paused)
    };
    if let Some(operation) = fleet.operation_on_service(&slot.service).filter(is_changing) {
        Some(format!("operation {} ({})", operation.id, operation.mode))
    } else if running.contains(&owner) {
        Some(format!("another backup on {}", fleet.node_name(owner)))
    } else {
        (running.len() >= MOST_AT_ONCE)
            .then(|| format!("one of the {MOST_AT_ONCE} backups that run"))
    }
}

fn begin(step: &Step, spec: &BackupSpec, backups: &mut Backups) {
    let now = step.now.wall;
    backups.running = Some(RunningBackup {
        node: backups.subject.slot().and_then(|slot| step.fleet.owner_of(slot)),
        is_trial: spec
            .trial
            .is_some_and(|pause| backups.last_trial_at.is_none_or(|at| at + pause <= now)),
        may_create: backups.is_requested || backups.last_good.is_none(),
    });
    backups.begun = (backups.number().next(), step.fleet.counters().revision, now);
    (backups.is_requested, backups.next_at) = (false, backups.timetable.due_after(now));
}

fn dump_command<'a>(fleet: &'a Fleet, slot: &SlotId) -> Option<&'a [Template]> {
    let rule = fleet.service(&slot.service)?.spec.copies.backup.as_ref()?;
    Some(&rule.command[..]).filter(|it| !it.is_empty())
}

fn ready_replica<'a>(fleet: &'a Fleet, observed: &Observed, slot: &SlotId) -> Option<&'a Replica> {
    fleet.replicas_of(&slot.service).find(|it| {
        it.slot == slot.slot
            && !it.phase.is_retiring()
            && observed.condition(it) == Condition::Ready
    })
}

/// `None` until the node has been heard from.
fn work_on(
    fleet: &Fleet,
    observed: &Observed,
    (slot, node): (&SlotId, NodeId),
    number: BackupNumber,
    upkeep: RepositoryUpkeep,
) -> Option<BackupWork> {
    observed.node(node).report()?;
    let order = || {
        let node = fleet.node(node).ok_or("its node has been removed")?;
        if !node.features.contains(&Feature::Copies) {
            return Err(format!("it needs a newer agent; upgrade Tidewall on {}", node.name));
        }
        let data = fleet.slot_data(slot).filter(|_| fleet.owner_of(slot) == Some(node.id));
        let dump = dump_command(fleet, slot).map(|words| {
            let replica = ready_replica(fleet, observed, slot)?;
            Some(Dump { replica: replica.id, command: command_in(fleet, replica, words)? })
        });
        let dump =
            dump.map(|it| it.ok_or("no replica is ready to run `backup.command`")).transpose()?;
        let data = data.ok_or("its data has moved")?;
        let order = BackupOrder { number, data, dump, upkeep, repository: None };
        Ok(BackupWork::OnNode(node.clone(), Box::new(order)))
    };
    Some(order().unwrap_or_else(BackupWork::Impossible))
}

/// One that is under way goes on as it began, whatever its entry here says by now.
pub fn jobs(fleet: &Fleet, observed: &Observed) -> Vec<BackupJob> {
    let job = |backups: &Arc<Backups>| {
        let running = backups.running.filter(|_| result_of(observed, backups).is_none())?;
        let (subject, number) = (backups.subject.clone(), backups.number());
        let upkeep = RepositoryUpkeep {
            fleet: fleet.counters().fleet,
            keep: fleet.settings().backup_table().spec()?.keep,
            is_trial_due: running.is_trial,
        };
        let work = match subject.slot() {
            Some(slot) => work_on(fleet, observed, (slot, running.node?), number, upkeep)?,
            None => BackupWork::OwnState(upkeep),
        };
        Some(BackupJob { subject, number, may_create: running.may_create, work })
    };
    fleet.all_backups().filter_map(job).collect()
}

pub(crate) fn running_on(fleet: &Fleet, node: NodeId) -> BTreeMap<SlotId, BackupNumber> {
    let own = fleet.all_backups().filter(|it| it.running.is_some_and(|it| it.node == Some(node)));
    own.filter_map(|it| Some((it.subject.slot()?.clone(), it.number()))).collect()
}

/// Those of one service, or all.
fn chosen(fleet: &Fleet, service: Option<&ServiceName>) -> Result<Vec<Arc<Backups>>, Problem> {
    fleet.backup_spec()?;
    let Some(name) = service else { return Ok(fleet.scheduled_backups().cloned().collect()) };
    let is_on = fleet.existing_service(name)?.spec.copies.backup.is_some();
    let own = fleet
        .scheduled_backups()
        .filter(|it| it.subject.slot().is_some_and(|it| it.service == *name));
    let why = if is_on { "has no volume in use" } else { "has `backup = false`" };
    Some(own.cloned().collect::<Vec<_>>())
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Problem::new(ProblemCode::Conflict, format_args!("{name} {why}")))
}

/// The coordinator's state always goes along, so that it knows of the volumes. Returns the subjects.
pub fn request(
    fleet: &mut Fleet,
    service: Option<&ServiceName>,
) -> Result<BTreeSet<Subject>, Problem> {
    let mut all = chosen(fleet, service)?;
    all.extend(fleet.backups_of(&Subject::Coordinator).cloned());
    for backups in &all {
        fleet.set_backups(Backups { is_requested: true, ..Backups::clone(backups) });
    }
    Ok(all.iter().map(|it| it.subject.clone()).collect())
}

pub fn stop(
    fleet: &mut Fleet,
    service: Option<&ServiceName>,
    who: &str,
    now: Now,
) -> Result<(), Problem> {
    for backups in
        chosen(fleet, service)?.iter().filter(|it| it.running.is_some() || it.is_requested)
    {
        let mut backups = Backups::clone(backups);
        // Whoever waits for the one that was asked for sees it end.
        if std::mem::take(&mut backups.is_requested) {
            backups.begun.0 = backups.number().next();
        }
        end(fleet, &mut backups, Err(format!("it was stopped by {who}")), now);
        fleet.set_backups(Backups { next_at: backups.timetable.due_after(now.wall), ..backups });
    }
    Ok(())
}

/// Those that may have a repository: also of a service that has been removed, while its volumes are known.
pub fn known_subjects(fleet: &Fleet, service: Option<&ServiceName>) -> BTreeSet<Subject> {
    let named = service.into_iter().flat_map(|name| {
        let slots = fleet.service(name).into_iter().flat_map(|it| &it.slots).map(|it| it.slot);
        slots.chain([Slot(1)]).map(|slot| SlotId::new(name, slot))
    });
    let recorded = fleet.volumes().map(|it| it.id.slot_id());
    let recorded = recorded.filter(|it| service.is_none_or(|name| it.service == *name));
    let own = service.is_none().then_some(Subject::Coordinator);
    named.chain(recorded).map(Subject::Slot).chain(own).collect()
}

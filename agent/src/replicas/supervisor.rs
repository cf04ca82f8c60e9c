//! What to do about each replica, free of I/O: `handle(event, now)` returns the effects.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use shared::base::backoff::Backoff;
use shared::base::digest::Digest;
use shared::base::ids::ReplicaId;
use shared::base::units::Moment;
use shared::wire::Fence;
use shared::wire::node::Workloads;
use shared::wire::replica::{
    Cause, Check, Method, ReplicaReport, Restart, RunState, Trouble, WantedReplica, WantedSet,
};

pub use super::history::History;

/// Failed checks in a row that make a ready replica unhealthy.
const MISSES_TO_FAIL: u32 = 3;
/// Far more than stop between two reports.
const KILLS_REMEMBERED: usize = 256;
const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// A replica that has run this long starts its back-off afresh.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// Refused connections are normal while a program starts, and not worth a report before this.
const QUIET_START: Duration = Duration::from_millis(80);

/// One launch of a replica. An answer that belongs to an earlier one is ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LaunchNumber(u64);

#[derive(Debug)]
pub enum Event {
    Wanted(Box<WantedSet>),
    Blobs(BTreeSet<Digest>),
    Launched {
        id: ReplicaId,
        pid: u32,
    },
    /// Its last process is gone. There is no trouble if it was asked to stop.
    Ended {
        id: ReplicaId,
        trouble: Option<Trouble>,
    },
    Probed {
        id: ReplicaId,
        attempt: LaunchNumber,
        result: Result<(), Trouble>,
    },
    /// It outlasted its grace time. `Ended` follows.
    Killed {
        id: ReplicaId,
    },
    Rested {
        id: ReplicaId,
        attempt: LaunchNumber,
    },
    Removed {
        id: ReplicaId,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    Launch(Arc<WantedReplica>),
    Probe { replica: Arc<WantedReplica>, attempt: LaunchNumber, after: Duration },
    Terminate(ReplicaId),
    Rest { id: ReplicaId, attempt: LaunchNumber, time: Duration },
    Remember(ReplicaId, History),
    Remove(ReplicaId),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum ReplicaStage {
    /// No process; it is launched once its artifact is here.
    #[default]
    Idle,
    Launching,
    /// Adopted, before a wanted set has said how to check it.
    Unchecked {
        pid: u32,
    },
    Starting {
        pid: u32,
    },
    Ready {
        pid: u32,
        misses: u32,
    },
    /// It has been ready, and has failed its checks since then.
    Unhealthy {
        pid: u32,
        since: Moment,
        is_stuck: bool,
    },
    Terminating {
        pid: u32,
    },
    Resting,
    Removing,
}

#[derive(Debug, Default)]
struct Entry {
    stage: ReplicaStage,
    attempt: LaunchNumber,
    launched_at: Moment,
    /// How often in a row it has ended before it was stable.
    early_ends: u32,
    history: History,
    unready: Option<Trouble>,
}

#[derive(Debug, Default)]
pub struct Supervisor {
    /// `None` until the first wanted set. Nothing is stopped before that.
    fence: Option<Fence>,
    wanted: BTreeMap<ReplicaId, Arc<WantedReplica>>,
    entries: BTreeMap<ReplicaId, Entry>,
    artifacts: BTreeSet<Digest>,
    blobs: BTreeSet<Digest>,
    killed: VecDeque<ReplicaId>,
    /// Since when no coordinator has been there to order a restart.
    alone_since: Option<Moment>,
}

impl Supervisor {
    pub fn set_alone(&mut self, is_alone: bool, now: Moment) {
        self.alone_since = self.alone_since.or(Some(now)).filter(|_| is_alone);
    }

    /// Takes over a replica of the last agent, before any event. If `pid` is `None`, it has ended.
    pub fn adopt(
        &mut self,
        id: ReplicaId,
        mut history: History,
        pid: Option<u32>,
        trouble: Option<Trouble>,
    ) -> &History {
        if trouble.is_some() {
            history.failure_count = history.failure_count.saturating_add(1);
            history.last_failure = trouble;
        }
        if pid.is_none() || history.ready_pid != pid {
            history.forget_process();
        }
        let stage = pid.map_or(ReplicaStage::Idle, |pid| ReplicaStage::Unchecked { pid });
        &self.entries.entry(id).or_insert(Entry { stage, history, ..Entry::default() }).history
    }

    pub fn fence(&self) -> Option<Fence> {
        self.fence
    }

    pub fn artifacts_in_use(&self) -> BTreeSet<Digest> {
        self.artifacts.clone()
    }

    pub fn handle(&mut self, event: Event, now: Moment) -> Vec<Effect> {
        let mut effects = Vec::new();
        let id = match event {
            Event::Wanted(set) => {
                self.fence = Some(set.fence);
                self.artifacts = set.artifacts().collect();
                self.wanted = set
                    .replicas
                    .into_iter()
                    .map(|replica| (replica.id, Arc::new(replica)))
                    .collect();
                None
            }
            Event::Blobs(blobs) => {
                self.blobs = blobs;
                None
            }
            Event::Killed { id } => {
                self.killed.truncate(KILLS_REMEMBERED - 1);
                self.killed.push_front(id);
                return effects;
            }
            Event::Removed { id } => self.entries.remove(&id).map(|_| id),
            Event::Launched { id, .. }
            | Event::Ended { id, .. }
            | Event::Probed { id, .. }
            | Event::Rested { id, .. } => {
                if let Some(entry) = self.entries.get_mut(&id) {
                    let before = entry.history.clone();
                    effects.extend(entry.note(id, self.wanted.get(&id), event, now));
                    if entry.history != before {
                        effects.insert(0, Effect::Remember(id, entry.history.clone()));
                    }
                }
                Some(id)
            }
        };
        let all = || self.wanted.keys().chain(self.entries.keys()).copied().collect();
        let ids: BTreeSet<_> = id.map_or_else(all, |id| [id].into());
        for id in ids {
            effects.extend(self.restart_if_due(id, now).into_iter().flatten());
            effects.extend(self.next_step(id, now));
            effects.extend(self.restart_if_stale(id).into_iter().flatten());
        }
        effects
    }

    /// A coordinator drains a stuck replica first, and knows how its siblings are doing.
    fn restart_if_due(&mut self, id: ReplicaId, now: Moment) -> Option<[Effect; 2]> {
        let (replica, entry) = (self.wanted.get(&id)?, self.entries.get_mut(&id)?);
        let ReplicaStage::Unhealthy { pid, since, is_stuck: true } = entry.stage else {
            return None;
        };
        let stuck_at = since + replica.check.restart_after?;
        // Or all that have waited for their turn would go at once when the coordinator does.
        let unattended_at =
            self.alone_since.map(|it| it.max(stuck_at) + replica.check.unattended_delay);
        if replica.restart_pid != Some(pid) && unattended_at.is_none_or(|at| now < at) {
            return None;
        }
        let trouble = entry.unready.take()?;
        entry.fail(trouble);
        entry.stage = ReplicaStage::Terminating { pid };
        Some([Effect::Remember(id, entry.history.clone()), Effect::Terminate(id)])
    }

    /// That is no failure of the replica's.
    fn restart_if_stale(&mut self, id: ReplicaId) -> Option<[Effect; 2]> {
        let (stale, entry) = (self.wanted.get(&id)?.stale_pid?, self.entries.get_mut(&id)?);
        let (ReplicaStage::Starting { pid }
        | ReplicaStage::Ready { pid, .. }
        | ReplicaStage::Unhealthy { pid, .. }) = entry.stage
        else {
            return None;
        };
        (pid == stale).then(|| {
            (entry.stage, entry.early_ends) = (ReplicaStage::Terminating { pid }, 0);
            entry.history.forget_process();
            [Effect::Remember(id, entry.history.clone()), Effect::Terminate(id)]
        })
    }

    /// The step that brings a replica closer to being as wanted.
    fn next_step(&mut self, id: ReplicaId, now: Moment) -> Option<Effect> {
        let Some(replica) = self.wanted.get(&id).cloned() else {
            let entry = self.entries.get_mut(&id).filter(|_| self.fence.is_some())?;
            let (stage, effect) = match entry.stage {
                ReplicaStage::Idle | ReplicaStage::Resting => {
                    (ReplicaStage::Removing, Effect::Remove(id))
                }
                ReplicaStage::Unchecked { pid }
                | ReplicaStage::Starting { pid }
                | ReplicaStage::Ready { pid, .. }
                | ReplicaStage::Unhealthy { pid, .. } => {
                    (ReplicaStage::Terminating { pid }, Effect::Terminate(id))
                }
                ReplicaStage::Launching
                | ReplicaStage::Terminating { .. }
                | ReplicaStage::Removing => return None,
            };
            entry.stage = stage;
            return Some(effect);
        };
        let entry = self.entries.entry(id).or_default();
        match entry.stage {
            ReplicaStage::Idle if entry.history.spent => None,
            ReplicaStage::Idle
                if replica.artifacts().all(|digest| self.blobs.contains(&digest)) =>
            {
                (entry.stage, entry.attempt) =
                    (ReplicaStage::Launching, LaunchNumber(entry.attempt.0 + 1));
                entry.launched_at = now;
                entry.history.spent = replica.restart == Restart::Never;
                Some(Effect::Launch(replica))
            }
            ReplicaStage::Unchecked { pid } => {
                entry.stage = if entry.history.ready_pid != Some(pid) {
                    ReplicaStage::Starting { pid }
                } else if entry.history.is_unhealthy {
                    ReplicaStage::Unhealthy { pid, since: now, is_stuck: false }
                } else {
                    ReplicaStage::Ready { pid, misses: 0 }
                };
                entry.launched_at = now;
                Some(Effect::Probe { replica, attempt: entry.attempt, after: Duration::ZERO })
            }
            ReplicaStage::Idle
            | ReplicaStage::Launching
            | ReplicaStage::Starting { .. }
            | ReplicaStage::Ready { .. }
            | ReplicaStage::Unhealthy { .. }
            | ReplicaStage::Terminating { .. }
            | ReplicaStage::Resting
            | ReplicaStage::Removing => None,
        }
    }

    pub fn report(&self) -> Workloads {
        let report = |(id, entry): (&ReplicaId, &Entry)| {
            let wanted = self.wanted.contains_key(id) || self.fence.is_none();
            let (state, pid) = match entry.stage {
                ReplicaStage::Removing => return None,
                ReplicaStage::Idle | ReplicaStage::Resting if entry.history.spent => {
                    (RunState::Finished, None)
                }
                ReplicaStage::Idle => (RunState::AwaitingArtifact, None),
                ReplicaStage::Launching => (RunState::Launching, None),
                ReplicaStage::Unchecked { pid } if entry.history.ready_pid == Some(pid) => {
                    let is_unhealthy = entry.history.is_unhealthy;
                    (if is_unhealthy { RunState::Unhealthy } else { RunState::Ready }, Some(pid))
                }
                ReplicaStage::Unchecked { pid } | ReplicaStage::Starting { pid } => {
                    (RunState::Starting, Some(pid))
                }
                ReplicaStage::Ready { pid, .. } => (RunState::Ready, Some(pid)),
                ReplicaStage::Unhealthy { pid, is_stuck: false, .. } => {
                    (RunState::Unhealthy, Some(pid))
                }
                ReplicaStage::Unhealthy { pid, is_stuck: true, .. } => (RunState::Stuck, Some(pid)),
                ReplicaStage::Terminating { pid } => (RunState::Failed, Some(pid)),
                ReplicaStage::Resting => (RunState::Failed, None),
            };
            Some(ReplicaReport {
                id: *id,
                state: if wanted { state } else { RunState::Stopping },
                pid,
                failure_count: entry.history.failure_count,
                last_failure: entry.history.last_failure.clone(),
                unready: entry.unready.clone(),
            })
        };
        Workloads {
            fence: self.fence,
            replicas: self.entries.iter().filter_map(report).collect(),
            blobs: self.blobs.iter().copied().collect(),
            killed: self.killed.iter().copied().collect(),
            missing_blobs: self.artifacts_in_use().difference(&self.blobs).copied().collect(),
        }
    }
}

impl Entry {
    fn note(
        &mut self,
        id: ReplicaId,
        wanted: Option<&Arc<WantedReplica>>,
        event: Event,
        now: Moment,
    ) -> Option<Effect> {
        match event {
            Event::Launched { pid, .. } => self.stage = ReplicaStage::Unchecked { pid },
            Event::Ended { trouble, .. } => {
                // The cause of a stop that was ordered is already on record.
                if let Some(trouble) =
                    trouble.filter(|_| !matches!(self.stage, ReplicaStage::Terminating { .. }))
                {
                    self.fail(trouble);
                }
                (self.stage, self.unready) = (ReplicaStage::Resting, None);
                self.history.forget_process();
                if now - self.launched_at >= STABLE_AFTER {
                    self.early_ends = 0;
                }
                let time = RESTART_BACKOFF.pause_after(self.early_ends);
                self.early_ends = self.early_ends.saturating_add(1);
                if wanted.is_none() {
                    // No rest would ever end, and the first wanted set may yet ask for it.
                    self.stage = ReplicaStage::Idle;
                }
                return wanted.map(|_| Effect::Rest { id, attempt: self.attempt, time });
            }
            Event::Rested { attempt, .. }
                if attempt == self.attempt && self.stage == ReplicaStage::Resting =>
            {
                self.stage = ReplicaStage::Idle;
            }
            Event::Probed { attempt, result, .. } if attempt == self.attempt => {
                return self.probed(wanted?, result, now);
            }
            Event::Rested { .. }
            | Event::Probed { .. }
            | Event::Wanted(_)
            | Event::Blobs(_)
            | Event::Killed { .. }
            | Event::Removed { .. } => {}
        }
        None
    }

    fn fail(&mut self, trouble: Trouble) {
        self.history.failure_count = self.history.failure_count.saturating_add(1);
        self.history.last_failure = Some(trouble);
        self.history.forget_process();
    }

    fn give_up(&mut self, id: ReplicaId, pid: u32, trouble: Trouble) -> Option<Effect> {
        self.fail(trouble);
        self.stage = ReplicaStage::Terminating { pid };
        Some(Effect::Terminate(id))
    }

    fn probed(
        &mut self,
        replica: &Arc<WantedReplica>,
        result: Result<(), Trouble>,
        now: Moment,
    ) -> Option<Effect> {
        // No `..`, so that a new key does not compile until something acts on it.
        let Check {
            method,
            interval,
            min_uptime,
            ready_within,
            restart_after,
            // `Supervisor::restart_if_due` waits this long.
            unattended_delay: _,
            // `Prober::probe` uses these, and the method.
            timeout: _,
            http2: _,
        } = &replica.check;
        let uptime = now - self.launched_at;
        let is_stuck = |since: Moment| restart_after.is_some_and(|time| now >= since + time);
        let interval = interval.duration();
        let after = match (self.stage, result) {
            // Only another port helps.
            (
                ReplicaStage::Starting { pid }
                | ReplicaStage::Ready { pid, .. }
                | ReplicaStage::Unhealthy { pid, .. },
                Err(trouble @ Trouble { cause: Cause::PortTaken { .. }, .. }),
            ) => return self.give_up(replica.id, pid, trouble),
            (ReplicaStage::Starting { .. }, Ok(())) if uptime < min_uptime.duration() => {
                self.unready = None;
                min_uptime.duration() - uptime
            }
            (
                ReplicaStage::Starting { pid }
                | ReplicaStage::Ready { pid, .. }
                | ReplicaStage::Unhealthy { pid, .. },
                Ok(()),
            ) => {
                (self.stage, self.unready) = (ReplicaStage::Ready { pid, misses: 0 }, None);
                (self.history.ready_pid, self.history.is_unhealthy) = (Some(pid), false);
                Some(interval).filter(|_| *method != Method::Running)?
            }
            (ReplicaStage::Starting { .. }, Err(trouble))
                if uptime < ready_within.duration() + min_uptime.duration() =>
            {
                self.unready = Some(trouble).filter(|_| uptime >= QUIET_START);
                // Probing at an eighth of the uptime adds at most an eighth to any start.
                let least = if matches!(method, Method::Command { .. } | Method::Image { .. }) {
                    10
                } else {
                    1
                };
                (uptime / 8)
                    .min(interval)
                    .clamp(Duration::from_millis(least), Duration::from_millis(500))
            }
            (ReplicaStage::Ready { pid, misses }, Err(_)) if misses + 1 < MISSES_TO_FAIL => {
                self.stage = ReplicaStage::Ready { pid, misses: misses + 1 };
                interval
            }
            (ReplicaStage::Ready { pid, .. }, Err(trouble)) => {
                self.stage = ReplicaStage::Unhealthy { pid, since: now, is_stuck: is_stuck(now) };
                self.history.is_unhealthy = true;
                self.unready = Some(trouble);
                interval
            }
            (ReplicaStage::Unhealthy { pid, since, .. }, Err(trouble)) => {
                self.stage = ReplicaStage::Unhealthy { pid, since, is_stuck: is_stuck(since) };
                self.unready = Some(trouble);
                interval
            }
            (ReplicaStage::Starting { pid }, Err(trouble)) => {
                return self.give_up(replica.id, pid, trouble);
            }
            (
                ReplicaStage::Idle
                | ReplicaStage::Launching
                | ReplicaStage::Unchecked { .. }
                | ReplicaStage::Terminating { .. }
                | ReplicaStage::Resting
                | ReplicaStage::Removing,
                _,
            ) => return None,
        };
        Some(Effect::Probe { replica: replica.clone(), attempt: self.attempt, after })
    }
}

//! What happens between applies: drains, admissions, paced reloads, crashes and drift.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use shared::haproxy::queue::WatchKind;
use shared::wire::proxy::{Activity, Rejection, Traffic};

use super::instance::ProxyInstance;
use super::queues::QueueWatch;
use super::server_settings::ServerSettings;
use super::session::{Session, is_timeout};
use super::survey::Scope;
use super::traffic::TrafficWatch;
use super::tunables::GlobalLimits;
use super::worker::Worker;

/// How soon a reload by someone else is noticed.
const IDLE_PAUSE: Duration = Duration::from_millis(500);
const SHORTEST_DRIFT_INTERVAL: Duration = Duration::from_millis(50);
/// Requests wait for what this finds, so it does not slow down with time.
const QUEUE_POLL: Duration = Duration::from_millis(10);
/// This long after a change, no other is likely to be waiting for the disk.
const QUIET_AFTER: Duration = Duration::from_millis(20);

pub struct Upkeep {
    traffic: TrafficWatch,
    queues: QueueWatch,
    server_settings: ServerSettings,
    is_full: bool,
    next_load_check: Instant,
    drift_interval: Duration,
    next_drift_check: Instant,
}

impl Upkeep {
    pub fn new(drift_interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            traffic: TrafficWatch::default(),
            queues: QueueWatch::default(),
            server_settings: ServerSettings::default(),
            is_full: false,
            next_load_check: now,
            drift_interval: drift_interval.max(SHORTEST_DRIFT_INTERVAL),
            next_drift_check: now,
        }
    }

    pub fn traffic(&self) -> Option<Traffic> {
        self.traffic.state
    }

    pub fn activity(&self) -> &[Activity] {
        self.queues.activity()
    }

    /// Whether HAProxy is at a limit of connections.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// How long until [`Self::run`] is next needed.
    pub fn pause(&self, instance: &ProxyInstance) -> Duration {
        let until = |at: Instant| at.saturating_duration_since(Instant::now());
        if instance.files.applied().is_none() {
            return IDLE_PAUSE;
        } else if instance.master.kept().is_none() {
            return until(instance.master.next_start());
        }
        let is_watched =
            |kind| instance.files.render().is_some_and(|it| self.queues.is_awaited(it, kind));
        let awaited = !instance.surveyed
            || is_watched(WatchKind::Earlier)
            || matches!(self.traffic.state, Some(Traffic::Flowing { .. }))
            || instance.worker.as_ref().is_some_and(Worker::is_busy)
            || instance.old_workers.lingering().next().is_some();
        let poll =
            awaited.then(|| (instance.changed_at.elapsed() / 16).max(Duration::from_micros(250)));
        let poll = poll.into_iter().chain(is_watched(WatchKind::Later).then_some(QUEUE_POLL));
        let timer =
            if instance.reload_owed() { instance.next_reload() } else { self.next_drift_check };
        let timer = instance.surveyed.then(|| until(timer));
        poll.chain(timer).fold(IDLE_PAUSE, Duration::min)
    }

    pub async fn run(&mut self, instance: &mut ProxyInstance) {
        let round = async {
            match ensure_worker(instance).await? {
                Some(session) => self.observe(instance, session).await,
                None => Ok(()),
            }
        };
        match round.await {
            Ok(()) if instance.worker.is_some() => instance.faults.problem = None,
            Ok(()) => {}
            Err(error) => instance.went_wrong(&error),
        }
        instance.files.prune(instance.changed_at.elapsed() > QUIET_AFTER);
    }

    /// Brings the worker's facts up to date, repairing what has drifted.
    async fn observe(
        &mut self,
        instance: &mut ProxyInstance,
        mut session: Session,
    ) -> anyhow::Result<()> {
        self.check_load(instance, &mut session).await?;
        let is_routine =
            instance.surveyed && Instant::now() >= self.next_drift_check && !instance.reload_owed();
        if is_routine {
            instance.restore_files()?;
            instance.master.note_stable();
        }
        if (is_routine || !instance.surveyed) && !instance.reload_owed() {
            self.repair_drift(instance, &mut session, is_routine).await?;
        }
        let needs_survey = instance.reload_owed() && !instance.surveyed;
        let (Some(worker), Some(render)) = (&mut instance.worker, instance.files.render()) else {
            return Ok(());
        };
        if needs_survey {
            worker.note_postponed(&mut session, render).await?;
        } else if !instance.surveyed {
            worker.forget_postponed();
        }
        worker.settle(&mut session, render).await?;
        self.traffic.sample(&mut session, render, instance.old_workers.pids().len()).await?;
        instance.tallies.upkeep(worker.id.pid).await;
        let (sockets, old_workers) = (instance.master.sockets(), &mut instance.old_workers);
        if !render.queue_map().is_empty() {
            old_workers.refresh(sockets, worker.id.pid, render).await?;
        }
        self.queues
            .sample(&mut session, sockets, old_workers, &mut instance.tallies, render)
            .await?;
        drop(session);

        // Last, so that a reload by someone else during any of the above is seen before a report.
        old_workers.refresh(sockets, worker.id.pid, render).await?;
        instance.health_state.mark_down(render, worker.admissions.waiting().cloned().collect());
        instance.files.sync()?;
        instance.surveyed = true;
        Ok(())
    }

    /// A listener that is closed or throttled does not wait for the next check of drift.
    async fn check_load(
        &mut self,
        instance: &ProxyInstance,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        if Instant::now() >= self.next_load_check {
            self.next_load_check = Instant::now() + IDLE_PAUSE / 2;
            let load = GlobalLimits::read(session).await?;
            self.is_full = load.is_full;
            if instance.record().tunables.as_ref().is_some_and(|it| !it.repairs(&load).is_empty()) {
                self.next_drift_check = Instant::now();
            }
        }
        Ok(())
    }

    /// What a check that is not routine finds is the rest of a change, and is not reported as drift.
    async fn repair_drift(
        &mut self,
        instance: &mut ProxyInstance,
        session: &mut Session,
        is_routine: bool,
    ) -> anyhow::Result<()> {
        self.next_drift_check = Instant::now() + self.drift_interval;
        let repaired = async {
            let ops = instance.repair(session, &Scope::default()).await?;
            let mut lacks: Vec<_> = ops.iter().map(ToString::to_string).collect();
            if is_routine {
                lacks.extend(self.restore_settings(instance, session).await?);
            }
            anyhow::Ok(lacks)
        };
        match repaired.await {
            Ok(lacks) if is_routine => {
                let drift = lacks.iter().map(|it| format!("the worker lacked {it}"));
                instance.faults.note_drift(drift.collect());
                Ok(())
            }
            Ok(_) => Ok(()),
            Err(error) if error.is::<std::io::Error>() || is_timeout(&error) => Err(error),
            // A reload has been tried for it already, and another would give the same worker.
            Err(error) if !is_routine && instance.reloaded_in_vain() => Err(error),
            Err(error) => {
                instance.faults.note_drift(vec![format!("{error:#}")]);
                instance.owe_reload(&error, None)
            }
        }
    }

    /// All that no op covers. Returns the commands that it took.
    async fn restore_settings(
        &mut self,
        instance: &ProxyInstance,
        session: &mut Session,
    ) -> anyhow::Result<Vec<String>> {
        let (Some(tunables), Some(render)) = (&instance.record().tunables, instance.files.render())
        else {
            return Ok(Vec::new());
        };
        let mut repairs = tunables.restore(session).await?;
        repairs.extend(self.server_settings.restore(session, render).await?);
        Ok(repairs)
    }
}

/// Starts or reloads HAProxy if that is due. Returns a session, if there is a render and a worker.
async fn ensure_worker(instance: &mut ProxyInstance) -> anyhow::Result<Option<Session>> {
    let was_suspended = instance.wake_suspended();
    let session = match instance.contact().await {
        Err(error) if !is_timeout(&error) => {
            instance.replace_stopping_worker().await.map_err(|_| error)?;
            instance.contact().await?
        }
        session => session?,
    };
    if was_suspended {
        let why = "HAProxy's worker was stopped by a signal";
        instance.faults.note_drift(vec![why.into()]);
        instance.owe_reload(&anyhow!(why), None)?;
    }
    let Some(applied) = instance.files.applied() else { return Ok(None) };
    let (fence, render) = (applied.note.fence, applied.render.id());
    match session {
        None if Instant::now() < instance.master.next_start() => return Ok(None),
        None => instance.start().await?,
        Some(outgoing) if instance.reload_owed() && instance.may_reload() => {
            if let Err(error) = instance.reload(outgoing).await {
                let message = format!("{error:#}");
                instance.faults.rejection = Some(Rejection { fence, render, message });
                return Err(error);
            }
        }
        Some(live) => return Ok(Some(live)),
    }
    instance.contact().await
}

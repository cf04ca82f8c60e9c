//! One HAProxy: its files, its master and its workers, and getting it a new worker.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow};
use shared::base::digest::Digest;
use shared::haproxy::decision::{Reason, ReasonCode, ReloadDecision};
use shared::haproxy::op::Op;
use shared::haproxy::render::Render;
use shared::wire::proxy::{Basis, Rejection, WorkerId};

use super::applied::AppliedFiles;
use super::binary::Haproxy;
use super::binds;
use super::health_state::HealthStateFile;
use super::master_process::{MasterContact, MasterProcess};
use super::old_workers::OldWorkers;
use super::renders::StoredRender;
use super::session::Session;
use super::survey::{self, Scope};
use super::tallies::Tallies;
use super::tunables::Tunables;
use super::worker::Worker;
use super::worker_record::WorkerRecord;
use crate::keeper::{Ending, Kept};
use crate::settings::Settings;

const MAX_DRIFT_SHOWN: usize = 10;

/// What has gone wrong, for the report.
#[derive(Default)]
pub struct Faults {
    pub rejection: Option<Rejection>,
    pub problem: Option<String>,
    pub drift_count: u64,
    pub last_drift: Vec<String>,
}

impl Faults {
    pub fn note_drift(&mut self, mut drift: Vec<String>) {
        if !drift.is_empty() {
            drift.truncate(MAX_DRIFT_SHOWN);
            tracing::warn!("drift found and being repaired: {}", drift.join("; "));
            self.drift_count += 1;
            self.last_drift = drift;
        }
    }
}

pub struct ProxyInstance {
    pub files: AppliedFiles,
    pub master: MasterProcess,
    pub worker: Option<Worker>,
    pub old_workers: OldWorkers,
    pub health_state: HealthStateFile,
    pub faults: Faults,
    pub tallies: Tallies,
    /// What the worker has while a reload is owed, if that is known.
    pub worker_ops: Option<Digest>,
    /// Whether the worker has been read since anything last went wrong.
    pub surveyed: bool,
    /// Polling starts fast after a change, and slows as the wait goes on.
    pub changed_at: Instant,
    dir: PathBuf,
    record: WorkerRecord,
    reload_interval: Duration,
    next_reload: Instant,
}

impl ProxyInstance {
    pub async fn open(
        dir: PathBuf,
        settings: &Settings,
        stray: Option<Kept>,
    ) -> anyhow::Result<Self> {
        let haproxy = Haproxy::locate(settings.haproxy.as_deref())?;
        let (files, now) = (AppliedFiles::open(&dir)?, Instant::now());
        Ok(Self {
            files,
            master: MasterProcess::open(&dir, haproxy, settings.keepers, stray).await?,
            worker: None,
            old_workers: OldWorkers::default(),
            health_state: HealthStateFile::new(&dir),
            faults: Faults::default(),
            tallies: Tallies::open(&dir),
            worker_ops: None,
            surveyed: false,
            changed_at: now,
            record: WorkerRecord::load(&dir),
            reload_interval: settings.reload_interval.duration(),
            next_reload: now,
            dir,
        })
    }

    /// Stops HAProxy, and forgets its render.
    pub async fn retire(&mut self) {
        let mut session = self.contact().await.ok().flatten();
        self.tallies.finish(None, session.as_mut()).await;
        drop(session);
        self.files.clear();
        self.master.stop().await;
        (self.worker, self.old_workers) = Default::default();
        (self.faults.rejection, self.faults.problem) = (None, None);
    }

    pub fn record(&self) -> &WorkerRecord {
        &self.record
    }

    pub fn next_reload(&self) -> Instant {
        self.next_reload
    }

    pub fn may_reload(&self) -> bool {
        Instant::now() >= self.next_reload
    }

    pub fn reload_owed(&self) -> bool {
        let outgrown = self.files.note().and_then(|note| note.outgrown.as_ref());
        outgrown.is_some() && outgrown == self.worker.as_ref().map(|worker| &worker.id)
    }

    pub fn basis(&self) -> Basis {
        let applied = self.files.render().map(|render| render.id());
        Basis {
            applied,
            worker_ops: if self.reload_owed() {
                self.worker_ops
            } else {
                applied.filter(|_| self.worker.is_some())
            },
            worker: self.worker.as_ref().map(|worker| worker.id.clone()),
        }
    }

    pub fn went_wrong(&mut self, error: &anyhow::Error) {
        let problem = Some(format!("{error:#}"));
        if self.faults.problem != problem {
            tracing::warn!("{error:#}");
        }
        (self.faults.problem, self.surveyed) = (problem, false);
    }

    /// A session with the live worker, or `None` while HAProxy is not running.
    pub async fn contact(&mut self) -> anyhow::Result<Option<Session>> {
        match self.master.contact().await? {
            MasterContact::Worker(mut session) => {
                if self.worker.as_ref().is_none_or(|worker| worker.id != session.worker) {
                    self.adopt_worker(&mut session).await?;
                }
                Ok(Some(session))
            }
            MasterContact::NotRunning => Ok(None),
            MasterContact::Ended(ending) => {
                let how = match ending {
                    Ending::Stopped | Ending::Killed => "was stopped".into(),
                    Ending::Failed(cause) => cause.to_string(),
                };
                self.went_wrong(&anyhow!("HAProxy {how}"));
                (self.worker, self.old_workers) = Default::default();
                Ok(None)
            }
        }
    }

    /// For a worker that this agent has not spoken to before.
    async fn adopt_worker(&mut self, session: &mut Session) -> anyhow::Result<()> {
        self.surveyed = false;
        let (worker, tunables) = (Worker::read(session).await?, Tunables::read(session).await?);
        self.worker = Some(worker);
        self.changed_at = Instant::now();
        if self.record.worker.as_ref() == Some(&session.worker) {
            self.record.tunables.get_or_insert(tunables);
            return Ok(());
        }
        let master = self.master.pid();
        self.record = WorkerRecord {
            tunables: Some(tunables),
            worker: Some(session.worker.clone()),
            master,
            running: self.files.render().map(|render| render.id()),
            listeners: self
                .files
                .render()
                .map(|render| render.core().binds.clone())
                .unwrap_or_default(),
            reload_count: self.record.reload_count + u64::from(self.record.master == master),
        };
        self.record.save(&self.dir);
        if self.restore_files()? {
            self.owe_reload(&anyhow!("the worker was started from edited files"), None)?;
        }
        Ok(())
    }

    pub fn switch_to(&mut self, stored: StoredRender) -> anyhow::Result<()> {
        self.switch_unsynced(stored)?;
        self.files.sync()
    }

    pub fn switch_unsynced(&mut self, stored: StoredRender) -> anyhow::Result<()> {
        // Until the worker has been read again, nothing is known of it relative to this render.
        self.surveyed = false;
        self.files.switch_to(stored)
    }

    /// Puts the last render that is known to load back in force.
    pub fn fall_back(&mut self) -> anyhow::Result<()> {
        self.files.fallback()?.map_or(Ok(()), |good| self.switch_to(good))
    }

    /// Returns whether the files had drifted.
    pub fn restore_files(&mut self) -> anyhow::Result<bool> {
        let Some((copy, drift)) = self.files.stage_if_drifted()? else { return Ok(false) };
        self.switch_to(copy)?;
        self.faults.note_drift(drift);
        Ok(true)
    }

    /// Fails with HAProxy's own message if it cannot load the files in force.
    pub async fn check_files(&self) -> anyhow::Result<()> {
        self.master.haproxy().check(&self.dir).await
    }

    pub fn check_binds(&self, render: &Render) -> anyhow::Result<()> {
        let none = BTreeSet::new();
        let own = if self.master.kept().is_some() { &self.record.listeners } else { &none };
        binds::check(&render.core().binds, own)
    }

    pub async fn execute(
        &mut self,
        session: &mut Session,
        ops: &[Op],
        render: &Render,
    ) -> anyhow::Result<()> {
        self.worker.as_mut().context("HAProxy has no worker")?.execute(session, ops, render).await
    }

    /// Runs the ops that the worker lacks within `scope`, and returns them.
    pub async fn repair(
        &mut self,
        session: &mut Session,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        match (&mut self.worker, self.files.render()) {
            (Some(worker), Some(render)) => worker.repair(session, render, scope).await,
            _ => Ok(Vec::new()),
        }
    }

    /// Gives up on ops for the live worker.
    pub fn owe_reload(&mut self, why: &anyhow::Error, fallback: Option<u64>) -> anyhow::Result<()> {
        let (Some(worker), Some(_)) = (&self.worker, self.files.applied()) else { return Ok(()) };
        tracing::warn!("a reload is needed: {why:#}");
        (self.worker_ops, self.surveyed) = (None, false);
        let reason = Reason::new(ReasonCode::OpRefused, format_args!("{why:#}"));
        self.files.note_outgrown(worker.id.clone(), ReloadDecision::reload(reason), fallback)
    }

    /// Whether the live worker comes from a reload that was owed for a refused op.
    pub fn reloaded_in_vain(&self) -> bool {
        self.files.applied().is_some_and(|applied| {
            let reasons = &applied.note.reload_decision.reasons;
            reasons.iter().any(|reason| reason.code == ReasonCode::OpRefused)
                && self.record.running == Some(applied.render.id())
        })
    }

    pub async fn start(&mut self) -> anyhow::Result<()> {
        self.master.put_off_next_start();
        let render = self.files.render().context("the proxy has no render")?.clone();
        self.check_binds(&render)?;
        self.health_state.mark_unproven_down(&render, &survey::Rows::new());
        let since = SystemTime::now() - Duration::from_millis(1);
        self.master.start().await?;
        self.await_worker(None).await.map_err(|error| self.master.with_alerts(error, since.into()))
    }

    pub async fn reload(&mut self, mut session: Session) -> anyhow::Result<()> {
        let render = self.files.render().context("the proxy has no render")?.clone();
        let since = SystemTime::now() - Duration::from_millis(1);
        let attempt = async {
            self.check_binds(&render)?;
            let rows = survey::servers(&mut session, None).await?;
            self.health_state.mark_unproven_down(&render, &rows);
            let outgoing = session.worker.clone();
            self.tallies.hold_on_to(session).await;
            self.surveyed = false;
            self.master
                .reload()
                .await
                .map_err(|error| self.master.with_alerts(error, since.into()))?;
            self.await_worker(Some(&outgoing)).await
        };
        let reloaded = attempt.await;
        self.next_reload = Instant::now() + self.reload_interval;
        if reloaded.is_err() {
            self.fall_back()?;
        }
        reloaded
    }

    async fn await_worker(&mut self, other_than: Option<&WorkerId>) -> anyhow::Result<()> {
        let mut session = self.master.await_worker(other_than).await?;
        self.adopt_worker(&mut session).await
    }

    /// A stopped worker could not hand its listeners over, nor finish its requests, so it is woken.
    /// Returns whether the live one was among them.
    pub fn wake_suspended(&self) -> bool {
        for pid in self.old_workers.pids().into_iter().chain(self.master.pid()) {
            self.master.wake(pid);
        }
        self.record.worker.as_ref().is_some_and(|worker| self.master.wake(worker.pid))
    }

    /// A worker that has been told to finish listens no more, and its master starts no other.
    pub async fn replace_stopping_worker(&mut self) -> anyhow::Result<()> {
        let Some(known) = self.record.worker.as_ref().map(|worker| worker.pid) else {
            return Ok(());
        };
        if self.master.is_left_stopping(known).await? && self.may_reload() {
            self.next_reload = Instant::now() + self.reload_interval;
            self.faults.note_drift(vec!["HAProxy's worker was told to finish".into()]);
            self.master.reload().await?;
        }
        Ok(())
    }
}

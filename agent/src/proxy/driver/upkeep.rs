//! What happens between applies: drains, admissions, paced reloads, crashes and drift.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use files::disk::{self, Survives};
use shared::wire::proxy::Rejection;

use super::{Driver, IDLE_PAUSE, LINEAGE_FILE, Lineage};
use crate::keeper::{self, Ending};
use crate::layout::master_dir;
use crate::proxy::session::Session;
use crate::proxy::survey::Scope;
use crate::proxy::tunables::{Load, Tunables};
use crate::proxy::worker::Worker;

/// A reload by someone else leaves the sockets unanswered for a moment.
const CONTACT_ATTEMPTS: u32 = 20;

impl Driver {
    pub async fn tend(&mut self) {
        match self.upkeep().await {
            Ok(()) => self.problem = self.problem.take().filter(|_| self.worker.is_none()),
            Err(error) => self.went_wrong(&error),
        }
        if self.changed_at.elapsed() > Duration::from_millis(20) || self.unpruned > 8 {
            self.prune();
        }
    }

    fn prune(&mut self) {
        if self.unpruned > 0 && self.renders.sync_switch().is_ok() {
            self.unpruned = 0;
            self.renders.prune(self.applied.as_ref());
        }
    }

    pub(super) fn went_wrong(&mut self, error: &anyhow::Error) {
        let problem = Some(format!("{error:#}"));
        if self.problem != problem {
            tracing::warn!("{error:#}");
        }
        (self.problem, self.surveyed) = (problem, false);
    }

    async fn upkeep(&mut self) -> anyhow::Result<()> {
        let was_suspended = self.wake_suspended();
        let mut session = match self.contact().await {
            Err(error) if !error.is::<tokio::time::error::Elapsed>() => {
                self.replace_deaf_worker().await.map_err(|_| error)?;
                self.contact().await?
            }
            session => session?,
        };
        if was_suspended {
            self.replace_woken_worker()?;
        }
        let Some(applied) = self.applied.clone() else { return Ok(()) };
        match session.take() {
            None if Instant::now() < self.next_start => return Ok(()),
            None => self.start().await?,
            Some(outgoing) if self.reload_owed() && Instant::now() >= self.next_reload => {
                if let Err(error) = self.reload(outgoing).await {
                    let (fence, render) = (applied.note.fence, applied.render.id());
                    self.rejection =
                        Some(Rejection { fence, render, message: format!("{error:#}") });
                    return Err(error);
                }
            }
            live => session = live,
        }
        let session = match session {
            Some(session) => Some(session),
            None => self.contact().await?,
        };
        match session {
            Some(session) => self.observe(session).await,
            None => Ok(()),
        }
    }

    /// A session with the live worker, or `None` while HAProxy is not running.
    pub(super) async fn contact(&mut self) -> anyhow::Result<Option<Session>> {
        let mut attempts = 0;
        loop {
            let Some(master) = self.master.clone() else { return Ok(None) };
            let session = tokio::select! {
                biased;
                () = master.ended() => break,
                session = Session::open(&self.sockets) => session,
            };
            attempts += 1;
            match session {
                Ok(mut session) => {
                    if self.worker.as_ref().is_none_or(|worker| worker.id != session.worker) {
                        self.meet(&mut session).await?;
                    }
                    return Ok(Some(session));
                }
                Err(error)
                    if attempts == CONTACT_ATTEMPTS
                        || error.is::<tokio::time::error::Elapsed>() =>
                {
                    return Err(error);
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
        let how = match keeper::collect(&master_dir(&self.dir)).await {
            Ending::Stopped | Ending::Killed => "was stopped".into(),
            Ending::Failed(cause) => cause.to_string(),
        };
        self.went_wrong(&anyhow!("HAProxy {how}"));
        (self.master, self.worker, self.old_workers) = Default::default();
        Ok(None)
    }

    /// Takes up with a worker that this agent has not spoken to before.
    pub(super) async fn meet(&mut self, session: &mut Session) -> anyhow::Result<()> {
        self.surveyed = false;
        let (worker, tunables) = (Worker::meet(session).await?, Tunables::read(session).await?);
        self.worker = Some(worker);
        self.changed_at = Instant::now();
        if self.lineage.worker.as_ref() == Some(&session.worker) {
            self.lineage.tunables.get_or_insert(tunables);
            return Ok(());
        }
        let master = self.master.as_ref().map(|master| master.pid);
        self.lineage = Lineage {
            tunables: Some(tunables),
            worker: Some(session.worker.clone()),
            master,
            running: self.render().map(|render| render.id()),
            listeners: self.render().map(|render| render.core().binds.clone()).unwrap_or_default(),
            reload_count: self.lineage.reload_count + u64::from(self.lineage.master == master),
        };
        if let Err(error) =
            disk::save(&self.dir.join(LINEAGE_FILE), &self.lineage, Survives::PowerLoss)
        {
            tracing::warn!("{error:#}");
        }
        if self.restore_files()? {
            self.owe_reload(&anyhow!("the worker was started from edited files"), None)?;
        }
        Ok(())
    }

    /// A listener that is closed or throttled does not wait for the next check of drift.
    async fn check_load(&mut self, session: &mut Session) -> anyhow::Result<()> {
        if Instant::now() >= self.next_load_check {
            self.next_load_check = Instant::now() + IDLE_PAUSE / 2;
            let load = Load::read(session).await?;
            self.is_full = load.is_full;
            if self.lineage.tunables.as_ref().is_some_and(|it| !it.repairs(&load).is_empty()) {
                self.next_drift_check = Instant::now();
            }
        }
        Ok(())
    }

    /// Brings the worker's facts up to date, mending what has drifted.
    async fn observe(&mut self, mut session: Session) -> anyhow::Result<()> {
        self.check_load(&mut session).await?;
        let routine =
            self.surveyed && Instant::now() >= self.next_drift_check && !self.reload_owed();
        if routine {
            self.restore_files()?;
            self.start_pause = Duration::ZERO;
        }
        if (routine || !self.surveyed) && !self.reload_owed() {
            self.next_drift_check = Instant::now() + self.drift_interval;
            let mended = async {
                let ops = self.mend(&mut session, &Scope::default()).await?;
                let mut lacks: Vec<_> = ops.iter().map(ToString::to_string).collect();
                if routine {
                    lacks.extend(self.restore_settings(&mut session).await?);
                }
                anyhow::Ok(lacks)
            };
            match mended.await {
                Ok(lacks) if routine => self
                    .note_drift(lacks.iter().map(|it| format!("the worker lacked {it}")).collect()),
                Ok(_) => {}
                Err(error)
                    if error.is::<std::io::Error>()
                        || error.is::<tokio::time::error::Elapsed>() =>
                {
                    return Err(error);
                }
                // A reload has been tried for it already, and another would give the same worker.
                Err(error) if !routine && self.reloaded_in_vain() => return Err(error),
                Err(error) => {
                    self.note_drift(vec![format!("{error:#}")]);
                    self.owe_reload(&error, None)?;
                }
            }
        }
        let needs_survey = self.reload_owed() && !self.surveyed;
        let (Some(worker), Some(applied)) = (&mut self.worker, &self.applied) else {
            return Ok(());
        };
        let render = applied.render.clone();
        if needs_survey {
            worker.note_postponed(&mut session, &render).await?;
        } else if !self.surveyed {
            worker.forget_postponed();
        }
        worker.settle(&mut session, &render).await?;
        let admitting = worker.admitting.keys().cloned().collect();
        self.traffic.sample(&mut session, &render, self.old_workers.pids().len()).await?;
        drop(session);

        // Last, so that a reload by someone else during any of the above is seen before a report.
        self.old_workers.refresh(&self.sockets, worker.id.pid, &render).await?;
        self.hold_down(&render, admitting);
        self.renders.sync_switch()?;
        self.surveyed = true;
        Ok(())
    }
}

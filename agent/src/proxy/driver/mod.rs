//! Keeps one HAProxy running and equal to its applied render, and reports what it holds.

mod apply;
mod health_state;
mod mend;
mod reload;
mod revival;
mod upkeep;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use files::disk;
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::haproxy::render::Render;
use shared::wire::Fence;
use shared::wire::proxy::{Basis, ProxyReport, Rejection, WorkerId};

use super::binary::Haproxy;
use super::old_workers::OldWorkers;
use super::renders::{Renders, Stored};
use super::server_settings::Rota;
use super::session::Sockets;
use super::traffic::TrafficWatch;
use super::tunables::Tunables;
use super::worker::Worker;
use crate::keeper::{self, Keepers, Kept};
use crate::layout::master_dir;
use crate::settings::Settings;

const WORKERS_GROUP: &str = "tidewall-haproxy";
const LINEAGE_FILE: &str = "lineage.json";
/// How soon a reload by someone else is noticed.
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// What is known of the last worker that was seen.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Lineage {
    worker: Option<WorkerId>,
    master: Option<u32>,
    running: Option<Digest>,
    listeners: BTreeSet<SocketAddr>,
    reload_count: u64,
    /// As that worker began.
    tunables: Option<Tunables>,
}

pub struct Driver {
    dir: PathBuf,
    haproxy: Haproxy,
    keepers: Keepers,
    sockets: Sockets,
    renders: Renders,
    reload_interval: Duration,
    drift_interval: Duration,

    applied: Option<Stored>,
    highest_fence: Option<Fence>,
    lineage: Lineage,
    master: Option<Kept>,
    worker: Option<Worker>,
    old_workers: OldWorkers,
    traffic: TrafficWatch,
    rota: Rota,
    is_full: bool,
    next_load_check: Instant,
    /// What the worker holds while a reload is owed, if that is known.
    worker_ops: Option<Digest>,
    /// Whether the worker has been read since anything last went wrong.
    surveyed: bool,
    /// What was last written to the health state file.
    health_state: Option<String>,
    /// Applies whose old folders are still on disk. Removing them waits for a quiet moment.
    unpruned: usize,

    next_reload: Instant,
    next_start: Instant,
    start_pause: Duration,
    next_drift_check: Instant,
    /// Polling starts fast after a change, and slows as the wait goes on.
    changed_at: Instant,

    rejection: Option<Rejection>,
    problem: Option<String>,
    drift_count: u64,
    last_drift: Vec<String>,
}

/// An old worker connects to sockets in this folder, and whoever can do so can claim any address.
/// So it is open to HAProxy's own group, and to no service.
fn let_workers_through(dir: &Path) -> anyhow::Result<()> {
    let group = nix::unistd::Group::from_name(WORKERS_GROUP)?
        .with_context(|| format!("the host has no group {WORKERS_GROUP}"))?;
    crate::keeper::accounts::open_to_group(dir, group.gid.as_raw())
}

/// One whose keeper has lost its lock serves on. If its socket is gone too it cannot be driven, and is stopped.
async fn find_master(dir: &Path) -> Option<Kept> {
    let Some(stray) = keeper::strays(dir).ok().and_then(|mut all| all.remove(&master_dir(&dir)))
    else {
        return Kept::find(&master_dir(&dir)).await;
    };
    if dir.join(super::master::MASTER_SOCKET).exists() {
        return Some(stray);
    }
    tracing::warn!("HAProxy has lost its folder, so it is stopped and started afresh");
    stray.terminate();
    stray.ended().await;
    None
}

impl Driver {
    pub async fn open(dir: PathBuf, settings: &Settings) -> anyhow::Result<Self> {
        let haproxy = Haproxy::locate(settings.haproxy.as_deref())?;
        disk::create_private_dir(&master_dir(&dir))?;
        if settings.keepers == Keepers::Units {
            let_workers_through(&dir)?;
        }
        let renders = Renders::open(&dir)?;
        let applied = renders.current_folder().and_then(|folder| {
            let complain =
                |error: &_| tracing::error!("the stored render is not usable: {error:#}");
            renders.load(folder).inspect_err(complain).ok()
        });
        let now = Instant::now();
        Ok(Self {
            haproxy,
            keepers: settings.keepers,
            sockets: Sockets::new(&dir)?,
            renders,
            reload_interval: settings.reload_interval.duration(),
            drift_interval: settings.drift_interval.duration().max(Duration::from_millis(50)),
            highest_fence: applied.as_ref().map(|applied| applied.note.fence),
            applied,
            lineage: disk::load(&dir.join(LINEAGE_FILE)).ok().flatten().unwrap_or_default(),
            master: find_master(&dir).await,
            worker: None,
            old_workers: OldWorkers::default(),
            traffic: TrafficWatch::default(),
            rota: Rota::default(),
            is_full: false,
            next_load_check: now,
            worker_ops: None,
            surveyed: false,
            health_state: None,
            unpruned: 1,
            next_reload: now,
            next_start: now,
            start_pause: Duration::ZERO,
            next_drift_check: now,
            changed_at: now,
            rejection: None,
            problem: None,
            drift_count: 0,
            last_drift: Vec::new(),
            dir,
        })
    }

    /// For a local proxy whose last user has gone.
    pub async fn retire(&mut self, fence: Fence) {
        if fence.admit(self.highest_fence).is_err() {
            return;
        }
        self.highest_fence = Some(fence);
        if self.applied.take().is_some() {
            self.renders.clear();
        }
        if let Some(master) = self.master.take() {
            master.terminate();
            master.ended().await;
            crate::keeper::collect(&master_dir(&self.dir)).await;
        }
        (self.worker, self.old_workers, self.rejection, self.problem) = Default::default();
    }

    pub fn master(&self) -> Option<&Kept> {
        self.master.as_ref()
    }

    pub fn render(&self) -> Option<&Arc<Render>> {
        self.applied.as_ref().map(|applied| &applied.render)
    }

    fn reload_owed(&self) -> bool {
        let outgrown = self.applied.as_ref().and_then(|applied| applied.note.outgrown.as_ref());
        outgrown.is_some() && outgrown == self.worker.as_ref().map(|worker| &worker.id)
    }

    fn basis(&self) -> Basis {
        let applied = self.render().map(|render| render.id());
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

    /// How long until [`Self::tend`] is next needed.
    pub fn pause(&self) -> Duration {
        let until = |at: Instant| at.saturating_duration_since(Instant::now());
        if self.applied.is_none() {
            return IDLE_PAUSE;
        } else if self.master.is_none() {
            return until(self.next_start);
        }
        let awaited = !self.surveyed
            || matches!(self.traffic.state, Some(shared::wire::proxy::Traffic::Flowing { .. }))
            || self.worker.as_ref().is_some_and(Worker::is_busy)
            || self.old_workers.lingering().next().is_some();
        let poll =
            awaited.then(|| (self.changed_at.elapsed() / 16).max(Duration::from_micros(250)));
        let timer = match self.reload_owed() {
            true => self.next_reload,
            false => self.next_drift_check,
        };
        let timer = self.surveyed.then(|| until(timer));
        poll.into_iter().chain(timer).fold(IDLE_PAUSE, Duration::min)
    }

    pub fn report(&self) -> ProxyReport {
        let note = self.applied.as_ref().map(|applied| &applied.note);
        let mut report = ProxyReport {
            basis: self.basis(),
            master_pid: self.master.as_ref().map(|master| master.pid),
            reload_pending: self.reload_owed(),
            reload_count: self.lineage.reload_count,
            last_reload_decision: note.map(|note| note.reload_decision.clone()),
            rejection: self.rejection.clone(),
            problem: self.problem.clone(),
            drift_count: self.drift_count,
            last_drift: self.last_drift.clone(),
            ..ProxyReport::default()
        };
        if let Some(worker) = &self.worker {
            report.running = self.lineage.running;
            report.acknowledged = note.map(|note| note.fence).filter(|_| self.surveyed);
            report.haproxy_version = Some(worker.version.clone());
            report.listeners = self.lineage.listeners.iter().copied().collect();
            report.old_worker_pids = self.old_workers.pids();
            report.capabilities = worker.capabilities.clone();
            report.inventory = worker.inventory.clone();
            report.traffic = self.traffic.state.filter(|_| self.surveyed);
            report.unrouted = worker.unrouted();
            report.unproven = worker.unproven().cloned().collect();
            report.is_full = self.is_full;

            report.lingering = self.old_workers.lingering().chain(worker.lingering()).collect();
            report.pending_backend_deletes = worker.doomed_backends.iter().cloned().collect();
        }
        report
    }
}

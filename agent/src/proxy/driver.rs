//! Keeps one HAProxy running and equal to its applied render, and reports what it has.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shared::haproxy::render::Render;
use shared::wire::proxy::{ApplyRequest, Outcome, ProxyReport};
use shared::wire::{Fence, Problem};

use super::apply::AdmittedChange;
use super::instance::{Faults, ProxyInstance};
use super::upkeep::Upkeep;
use crate::keeper::Kept;
use crate::settings::Settings;

pub struct Driver {
    instance: ProxyInstance,
    upkeep: Upkeep,
    highest_fence: Option<Fence>,
}

impl Driver {
    pub async fn open(
        dir: PathBuf,
        settings: &Settings,
        stray: Option<Kept>,
    ) -> anyhow::Result<Self> {
        let instance = ProxyInstance::open(dir, settings, stray).await?;
        let highest_fence = instance.files.note().map(|note| note.fence);
        Ok(Self {
            instance,
            upkeep: Upkeep::new(settings.drift_interval.duration()),
            highest_fence,
        })
    }

    pub async fn apply(&mut self, request: ApplyRequest) -> Result<Outcome, Problem> {
        request.fence.admit(self.highest_fence)?;
        let change = AdmittedChange::admit(&mut self.instance, request).await?;
        self.highest_fence = Some(change.fence());
        let outcome = change.carry_out(&mut self.instance).await;
        self.upkeep().await;
        outcome
    }

    pub async fn upkeep(&mut self) {
        self.upkeep.run(&mut self.instance).await;
    }

    /// For a local proxy whose last user has gone.
    pub async fn retire(&mut self, fence: Fence) {
        if fence.admit(self.highest_fence).is_ok() {
            self.highest_fence = Some(fence);
            self.instance.retire().await;
        }
    }

    pub fn master(&self) -> Option<&Kept> {
        self.instance.master.kept()
    }

    pub fn render(&self) -> Option<&Arc<Render>> {
        self.instance.files.render()
    }

    /// How long until [`Self::upkeep`] is next needed.
    pub fn pause(&self) -> Duration {
        self.upkeep.pause(&self.instance)
    }

    pub fn report(&self) -> ProxyReport {
        let instance = &self.instance;
        let (note, record) = (instance.files.note(), instance.record());
        let Faults { rejection, problem, drift_count, last_drift } = &instance.faults;
        let mut report = ProxyReport {
            basis: instance.basis(),
            master_pid: instance.master.pid(),
            reload_pending: instance.reload_owed(),
            reload_count: record.reload_count,
            last_reload_decision: note.map(|note| note.reload_decision.clone()),
            rejection: rejection.clone(),
            problem: problem.clone(),
            drift_count: *drift_count,
            last_drift: last_drift.clone(),
            tallies: instance.tallies.report(),
            ..ProxyReport::default()
        };
        if let Some(worker) = &instance.worker {
            report.running = record.running;
            report.acknowledged = note.map(|note| note.fence).filter(|_| instance.surveyed);
            report.haproxy_version = Some(worker.version.clone());
            report.listeners = record.listeners.iter().copied().collect();
            report.old_worker_pids = instance.old_workers.pids();
            report.capabilities = worker.capabilities.clone();
            report.inventory = worker.inventory.clone();
            report.traffic = self.upkeep.traffic().filter(|_| instance.surveyed);
            report.unrouted = worker.unrouted();
            report.unproven = worker.admissions.unproven().cloned().collect();
            report.is_full = self.upkeep.is_full();
            if instance.surveyed {
                report.activity = self.upkeep.activity().to_vec();
            }

            report.lingering = instance.old_workers.lingering().chain(worker.lingering()).collect();
            report.pending_backend_deletes =
                worker.removals.pending_backend_deletes().cloned().collect();
        }
        report
    }
}

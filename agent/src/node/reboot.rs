//! Obeys each order to reboot at most once, and says afterwards whether the host did.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::ids::RebootId;
use shared::base::text::quoted;
use shared::wire::node::RebootProgress;
use tokio::sync::watch;

use crate::keeper;
use crate::reports::Reporter;
use crate::settings::{RebootMethod, Settings, SimulatedReboot};

const REBOOT_FILE: &str = "reboot.json";

/// The last order, stored before it is obeyed.
#[derive(Serialize, Deserialize)]
pub struct RebootRecord {
    order: RebootId,
    /// The host's boot, which is to end. `None` if only the agent is.
    boot: Option<String>,
}

/// The last order to reboot that the node has obeyed.
pub fn last_reboot(state_dir: &Path) -> Option<RebootId> {
    Some(disk::load::<RebootRecord>(&state_dir.join(REBOOT_FILE)).ok()??.order)
}

pub struct Reboots {
    method: Option<RebootMethod>,
    file: PathBuf,
    reboot_required_file: PathBuf,
    last: Option<RebootId>,
    reporter: Reporter,
}

impl Reboots {
    pub fn load(dir: &Path, settings: &Settings, reporter: Reporter) -> anyhow::Result<Self> {
        let file = dir.join(REBOOT_FILE);
        let record: Option<RebootRecord> = disk::load(&file)?;
        let progress = |record: &RebootRecord| {
            if record.boot == Some(keeper::boot_id()) {
                RebootProgress::Begun
            } else {
                RebootProgress::Done
            }
        };
        reporter.edit_host(|host| {
            host.can_reboot = settings.reboot.is_some();
            host.reboot = record.as_ref().map(|record| (record.order, progress(record)));
        });
        let (method, reboot_required_file) =
            (settings.reboot.clone(), settings.reboot_required_file.clone());
        Ok(Self {
            method,
            file,
            reboot_required_file,
            last: record.map(|record| record.order),
            reporter,
        })
    }

    /// Returns only when the node's processes are to be restarted.
    pub async fn obey(mut self, mut orders: watch::Receiver<Option<RebootId>>) {
        loop {
            let new = orders
                .wait_for(|order| order.is_some() && *order != self.last)
                .await
                .map(|order| *order);
            let Ok(Some(order)) = new else { return std::future::pending().await };
            self.last = Some(order);
            let progress = match self.begin(order).await {
                Ok(Some(SimulatedReboot::RestartProcesses)) => return,
                Ok(None) => RebootProgress::Begun,
                Err(error) => RebootProgress::Failed { message: format!("{error:#}") },
            };
            self.reporter.edit_host(|host| host.reboot = Some((order, progress)));
        }
    }

    async fn begin(&self, order: RebootId) -> anyhow::Result<Option<SimulatedReboot>> {
        let store =
            |boot| disk::save(&self.file, &RebootRecord { order, boot }, Survives::PowerLoss);
        let command = match self.method.as_ref().context("its agent has no `reboot` setting")? {
            RebootMethod::Command(command) => command,
            RebootMethod::Simulated(simulated) => {
                store(None)?;
                // A real reboot would clear it. The host's own is not this agent's to remove.
                if self.file.parent().is_some_and(|dir| self.reboot_required_file.starts_with(dir))
                {
                    let _ = std::fs::remove_file(&self.reboot_required_file);
                }
                return Ok(Some(*simulated));
            }
        };
        let (program, arguments) =
            command.split_first().context("its agent's `reboot` setting is empty")?;
        store(Some(keeper::boot_id()))?;
        tracing::warn!("rebooting the host");
        let run =
            tokio::process::Command::new(program).args(arguments).stdin(Stdio::null()).output();
        let output = run.await.with_context(|| format!("cannot run {}", quoted(program)))?;
        // The shutdown itself may kill it.
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code().is_none_or(|code| code == 0),
            "{} ended with {}: {}",
            quoted(program),
            output.status,
            quoted(said.trim())
        );
        Ok(None)
    }
}

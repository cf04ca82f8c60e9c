//! HAProxy's processes that a signal has stopped, or has told to finish with no successor.

use std::time::Instant;

use anyhow::anyhow;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Driver;
use crate::keeper::is_suspended;
use crate::proxy::master;

impl Driver {
    /// A stopped worker could not hand its listeners over, nor finish its requests, so it is woken.
    /// Returns whether the live one was among them.
    pub(super) fn wake_suspended(&self) -> bool {
        let Some(master) = self.master.as_ref().map(|master| master.pid) else { return false };
        let wake = |pid: u32| {
            is_suspended(pid, master) && kill(Pid::from_raw(pid as i32), Signal::SIGCONT).is_ok()
        };
        for pid in self.old_workers.pids().into_iter().chain([master]) {
            wake(pid);
        }
        self.lineage.worker.as_ref().is_some_and(|worker| wake(worker.pid))
    }

    pub(super) fn replace_woken_worker(&mut self) -> anyhow::Result<()> {
        let why = "HAProxy's worker was stopped by a signal";
        self.note_drift(vec![why.into()]);
        self.owe_reload(&anyhow!(why), None)
    }

    /// A worker that has been told to finish listens no more, and its master starts no other.
    pub(super) async fn replace_deaf_worker(&mut self) -> anyhow::Result<()> {
        let Some(known) = self.lineage.worker.as_ref().map(|worker| worker.pid) else {
            return Ok(());
        };
        if master::Processes::list(&self.sockets).await?.workers.first() != Some(&known) {
            return Ok(());
        }
        let info = master::ask(
            &self.sockets,
            &format!("@!{known} show info"),
            crate::proxy::session::REPLY_TIMEOUT,
        )
        .await?;
        if info.lines().any(|line| line == "Stopping: 1") && self.next_reload <= Instant::now() {
            self.next_reload = Instant::now() + self.reload_interval;
            self.note_drift(vec!["HAProxy's worker was told to finish".into()]);
            master::reload(&self.sockets).await?;
        }
        Ok(())
    }
}

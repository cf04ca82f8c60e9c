//! What is stored of a replica, for the next agent.

use std::path::Path;

use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::wire::replica::Trouble;

const HISTORY_FILE: &str = "history.json";

/// What the next agent needs to know of a replica.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub failure_count: u32,
    pub last_failure: Option<Trouble>,
    /// The process that has passed its check.
    pub ready_pid: Option<u32>,
    /// For a task: it has been started, and never is again.
    pub spent: bool,
    /// That process has failed its checks since.
    #[serde(default)]
    pub is_unhealthy: bool,
    /// The first release let another program hold a replica's port, and that process was ready then.
    #[serde(default = "is_from_the_first_release")]
    pub may_lend_port: bool,
}

fn is_from_the_first_release() -> bool {
    true
}

impl History {
    pub(super) fn forget_process(&mut self) {
        (self.ready_pid, self.is_unhealthy, self.may_lend_port) = (None, false, false);
    }
}

/// One that cannot be read counts as empty.
pub fn load(dir: &Path) -> History {
    disk::load(&dir.join(HISTORY_FILE)).ok().flatten().unwrap_or_default()
}

pub fn save(dir: &Path, history: &History) -> anyhow::Result<()> {
    let survives = if history.spent { Survives::PowerLoss } else { Survives::Crash };
    disk::save(&dir.join(HISTORY_FILE), history, survives)
}

pub fn save_or_warn(dir: &Path, history: &History) {
    if let Err(error) = save(dir, history) {
        tracing::warn!("{error:#}");
    }
}

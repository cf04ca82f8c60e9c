//! A keeper is a small process that runs one program and outlives the agent.
//!
//! The two share a folder. The keeper holds its lock for as long as any process of the program's
//! tree lives, which is how a new agent finds it.

pub(crate) mod accounts;
mod beside;
pub(crate) mod cgroups;
mod freeze;
mod handle;
pub mod log;
mod process;
mod tree;
mod unit;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
pub use beside::{ProcessGroup, beside};
pub use freeze::{Freeze, FreezeRanOut};
pub use handle::{
    Kept, ProcessHandle, clear, collect, read_ending, release, runs_in, start, strays,
};
pub use process::main;
use serde::{Deserialize, Serialize};
use shared::base::signal::StopSignal;
use shared::base::units::Period;
use shared::spec::volume::VolumeId;
use shared::wire::replica::Cause;
pub use tree::{
    boot_id, children, cpu_time, descendants, is_still, is_suspended, running, signal_descendants,
    signal_session,
};
pub use unit::{Keepers, Unit, give_hosts, reveal};

/// The hidden command of the `tidewall` binary that runs a keeper.
pub const COMMAND: &str = "keeper";

const LAUNCH_FILE: &str = "launch.json";
const STARTED_FILE: &str = "started.json";
const ENDING_FILE: &str = "ending.json";

/// What to run. Written by the agent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    /// Added to the few variables that [`inherited_env`] passes on.
    pub env: BTreeMap<String, String>,
    pub folder: PathBuf,
    pub stop_grace: Period,
    #[serde(default)]
    pub stop_signal: Option<StopSignal>,
    pub confinement: cgroups::Confinement,
    /// The user that the program runs as, if not the keeper's.
    pub account: Option<accounts::UnixUser>,
    /// The unit that the keeper runs in, if it is not the agent's child.
    pub unit: Option<Unit>,
    /// Secrets, which its log must not hold.
    pub hidden: Vec<String>,
    /// Those that it may write to, as the node stores them.
    #[serde(default)]
    pub volumes: Vec<VolumeId>,
    /// It is never started again in this folder.
    #[serde(rename = "is_task")]
    pub runs_once: bool,
}

impl Launch {
    pub fn in_folder(dir: &Path) -> anyhow::Result<Self> {
        files::disk::load(&dir.join(LAUNCH_FILE))?.context("nothing to launch")
    }

    /// With the user, the folder and the environment that its own program gets.
    pub fn command_for(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env_clear().envs(inherited_env());
        if let Some(account) = &self.account {
            account.assume(&mut command, &self.folder);
        }
        command.envs(&self.env);
        command
    }
}

/// Written by the keeper once the program runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Started {
    keeper: tree::ProcessIdentity,
    program: u32,
}

/// Written by the keeper once the whole tree is gone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It was asked to stop, or the host went down.
    Stopped,
    /// It was asked to stop, and outlasted its grace time.
    Killed,
    Failed(Cause),
}

/// The agent's own environment may hold its join token, so programs get only these.
pub fn inherited_env() -> impl Iterator<Item = (&'static str, std::ffi::OsString)> {
    let names = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR"];
    names.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)))
}

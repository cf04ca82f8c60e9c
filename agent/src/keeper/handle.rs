//! The agent's side of a keeper: starting one, finding one, and learning how it ended.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use files::disk::{self, Survives};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use shared::wire::replica::Cause;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::{
    COMMAND, ENDING_FILE, Ending, LAUNCH_FILE, Launch, STARTED_FILE, Started, inherited_env, tree,
};

const PID_PATIENCE: Duration = Duration::from_secs(2);
const ORPHAN_KILL_INTERVAL: Duration = Duration::from_millis(5);

/// A process that need not be our child. Unlike a pid, it can never come to mean another.
#[derive(Debug, Clone)]
pub struct ProcessHandle {
    pid: u32,
    /// A pidfd, which turns readable when the process ends. It is polled as a pipe and never read.
    fd: Arc<Receiver>,
}

impl ProcessHandle {
    /// The process that holds the folder's lock.
    pub fn holding(dir: &Path) -> Option<Self> {
        let pid = disk::lock_holder(dir)?;
        Self::open(pid).filter(|_| disk::lock_holder(dir) == Some(pid))
    }

    fn open(pid: u32) -> Option<Self> {
        let fd = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, fd: Arc::new(Receiver::from_owned_fd_unchecked(fd).ok()?) })
    }

    pub fn terminate(&self) {
        // It fails only if the process has ended.
        let _ = pidfd_send_signal(&*self.fd, Signal::TERM);
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(&*self.fd, Signal::KILL);
    }

    pub async fn ended(&self) {
        let _ = self.fd.readable().await;
    }
}

/// A program that runs under a keeper.
#[derive(Debug, Clone)]
pub struct Kept {
    pub pid: u32,
    keeper: ProcessHandle,
}

impl Kept {
    pub async fn find(dir: &Path) -> Option<Self> {
        let keeper = ProcessHandle::holding(dir)?;
        // A keeper takes the lock first, and writes the pid a moment later.
        let overdue = Instant::now() + PID_PATIENCE;
        loop {
            let started = disk::load::<Started>(&dir.join(STARTED_FILE)).ok().flatten();
            if let Some(started) = started.filter(|started| started.keeper.pid == keeper.pid) {
                return Some(Self { pid: started.program, keeper });
            }
            if Instant::now() > overdue
                && let Some(pid) = tree::first_child(keeper.pid)
            {
                tracing::warn!(
                    "{} is damaged or missing; going by its keeper's processes",
                    dir.join(STARTED_FILE).display()
                );
                return Some(Self { pid, keeper });
            }
            tokio::time::timeout(Duration::from_millis(1), keeper.ended()).await.err()?;
        }
    }

    pub fn keeper_pid(&self) -> u32 {
        self.keeper.pid
    }

    /// Its stop signal now, and SIGKILL for the whole tree after the grace time.
    pub fn terminate(&self) {
        self.keeper.terminate();
    }

    pub async fn ended(&self) {
        self.keeper.ended().await;
    }
}

/// Keepers that run though their folders in `parents`, or the locks in those, are gone. Each gets its
/// folder back, so that it counts as running until it has ended.
pub fn strays(parents: &[&Path]) -> anyhow::Result<BTreeMap<PathBuf, Kept>> {
    let mut strays = BTreeMap::new();
    let is_ours = |dir: &Path| dir.parent().is_some_and(|parent| parents.contains(&parent));
    for (pid, dir) in tree::running(COMMAND).filter(|(_, dir)| is_ours(dir)) {
        if disk::lock_holder(&dir) != Some(pid)
            && let Some((program, keeper)) = tree::first_child(pid).zip(ProcessHandle::open(pid))
        {
            disk::create_private_dir(&dir)?;
            strays.insert(dir, Kept { pid: program, keeper });
        }
    }
    Ok(strays)
}

/// `None` if the program has ended already, in which case [`collect`] says how.
pub async fn start(dir: &Path, launch: &Launch) -> anyhow::Result<Option<Kept>> {
    disk::save(&dir.join(LAUNCH_FILE), launch, Survives::Crash)?;
    match launch.unit {
        Some(unit) => unit.start(dir).await?,
        None => start_child(dir).await?,
    }
    Ok(Kept::find(dir).await)
}

async fn start_child(dir: &Path) -> anyhow::Result<()> {
    // This path still works when an upgrade has replaced the binary.
    let mut keeper = tokio::process::Command::new("/proc/self/exe")
        .arg0("tidewall")
        .arg(COMMAND)
        .arg(dir)
        .current_dir("/")
        .env_clear()
        .envs(inherited_env())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start a keeper")?;
    let mut complaint = String::new();
    if let Some(mut stderr) = keeper.stderr.take() {
        stderr.read_to_string(&mut complaint).await?;
    }
    tokio::spawn(async move { keeper.wait().await });
    ensure!(complaint.is_empty(), "the keeper failed: {}", complaint.trim());
    Ok(())
}

pub fn runs_in(dir: &Path) -> bool {
    disk::lock_holder(dir).is_some()
}

/// Learns how a keeper has ended, makes sure that nothing of it runs on, and clears its files.
pub async fn collect(dir: &Path) -> Ending {
    let ending = read_ending(dir).await;
    // A keeper that has taken the folder over meanwhile owns the files.
    if !runs_in(dir) {
        clear(dir, &ending);
    }
    ending
}

/// If the keeper was killed before it could record one, this kills what it left.
pub async fn read_ending(dir: &Path) -> Ending {
    let started = disk::load::<Started>(&dir.join(STARTED_FILE)).ok().flatten();
    match (disk::load(&dir.join(ENDING_FILE)).ok().flatten(), started) {
        (Some(ending), _) => ending,
        (None, Some(started)) if started.keeper.is_from_this_boot() => {
            // Unbounded on purpose: a replica must not start again beside its own processes.
            while started.keeper.kill_orphans(started.program) {
                tokio::time::sleep(ORPHAN_KILL_INTERVAL).await;
            }
            Ending::Failed(Cause::KeeperLost)
        }
        (None, _) => Ending::Stopped,
    }
}

/// Makes the folder of a keeper that has ended ready for the next.
pub fn clear(dir: &Path, ending: &Ending) {
    let ending_file = dir.join(ENDING_FILE);
    // A task's result stays, since the agent may die before it has stored it anywhere else.
    if matches!(disk::load(&dir.join(LAUNCH_FILE)), Ok(Some(Launch { runs_once: true, .. }))) {
        let _ = disk::save(&ending_file, ending, Survives::Crash);
    } else {
        let _ = fs::remove_file(ending_file);
    }
    let _ = fs::remove_file(dir.join(STARTED_FILE));
}

/// Removes the control groups that a keeper which was killed has left.
pub fn release(dir: &Path) {
    if let Ok(Some(launch)) = disk::load::<Launch>(&dir.join(LAUNCH_FILE)) {
        launch.confinement.remove();
        if launch.unit.is_some() {
            super::unit::forget(dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::keeper::cgroups::Confinement;

    #[test]
    fn a_tasks_ending_can_be_collected_again_and_a_replicas_only_once() {
        let ending = Ending::Failed(Cause::Exited { code: 0 });
        for (runs_once, again) in [(true, ending.clone()), (false, Ending::Stopped)] {
            let dir = tempfile::tempdir().unwrap();
            let launch = json!({
                "command": [], "env": {}, "folder": "/", "stop_grace": "1s", "is_task": runs_once,
                "confinement": Confinement::default(), "hidden": [],
            });
            disk::save(&dir.path().join(LAUNCH_FILE), &launch, Survives::Crash).unwrap();
            disk::save(&dir.path().join(ENDING_FILE), &ending, Survives::Crash).unwrap();
            let runtime = actix::System::new();
            assert_eq!(runtime.block_on(collect(dir.path())), ending);
            assert_eq!(runtime.block_on(collect(dir.path())), again);
        }
    }
}

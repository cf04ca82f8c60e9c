//! The agent's side of a container: finding it, and making sure that it is gone.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use files::disk;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use shared::base::units::{Period, Size};
use shared::wire::replica::Cause;

use super::{Docker, image_volumes};
use crate::keeper::{Ending, Kept};

pub(super) const HANDLE_FILE: &str = "container.json";
pub(super) const RUNNING_FILE: &str = "container-running.json";
pub(super) const CAUSE_FILE: &str = "container-cause.json";

/// Written by the agent before the container exists, and removed once it no longer does.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Handle {
    pub socket: PathBuf,
    pub name: String,
    pub(super) stop_grace: Period,
    pub(super) memory_limit: Option<Size>,
    /// False from the first release, which mounts no volume of the image by name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) keeps_volumes: bool,
    /// Its output then comes without frames.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_terminal: bool,
    /// The command of its image's `HEALTHCHECK`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_check: Option<Vec<String>>,
    /// The name of the container whose network it joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) holder: Option<String>,
    /// Its holder is there only for the firewall, and gets no rules.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) lacks_names: bool,
}

/// Written by the shim once the container runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningContainer {
    pub id: String,
    pub pid: u32,
    /// On the bridge. Docker's own proxy accepts on the published port before the program does.
    /// `None` on the host's network.
    pub address: Option<IpAddr>,
}

impl Handle {
    /// `None` for a replica that is a process.
    pub fn in_folder(dir: &Path) -> Option<Self> {
        disk::load(&dir.join(HANDLE_FILE)).ok().flatten()
    }

    pub(super) fn holder(&self) -> Option<Self> {
        Some(Self { name: self.holder.clone()?, holder: None, ..self.clone() })
    }

    /// Also its `scratch` volumes, and its holder.
    pub(super) async fn remove(&self, docker: &Docker) -> anyhow::Result<()> {
        for name in [&self.name].into_iter().chain(&self.holder) {
            docker
                .find(docker.request(Method::DELETE, &format!("/containers/{name}?force=1&v=1")))
                .await?;
        }
        Ok(())
    }
}

impl RunningContainer {
    pub fn in_folder(dir: &Path) -> Option<Self> {
        disk::load(&dir.join(RUNNING_FILE)).ok().flatten()
    }

    /// For when Docker does not answer.
    pub(super) fn is_alive(&self) -> bool {
        has_process(&self.id, self.pid)
    }
}

/// A container's control group is named after its id.
pub(super) fn has_process(container: &str, pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|it| it.contains(container))
}

/// Returns false if its keeper has ended first.
pub async fn await_start(dir: &Path, kept: &Kept) -> bool {
    while RunningContainer::in_folder(dir).is_none() {
        if tokio::time::timeout(Duration::from_millis(5), kept.ended()).await.is_ok() {
            return false;
        }
    }
    true
}

/// The keeper saw only the shim end. The shim has recorded how the container did.
pub fn explain(dir: &Path, ending: Ending) -> Ending {
    match (ending, disk::load(&dir.join(CAUSE_FILE)).ok().flatten()) {
        (Ending::Failed(_), Some(cause)) => Ending::Failed(cause),
        // This is how Docker tells of SIGKILL.
        (Ending::Stopped, Some(Cause::Exited { code: 137 })) => Ending::Killed,
        (ending, _) => ending,
    }
}

/// Once its keeper has ended. Returns when the folder's container, if it had one, runs no more.
pub async fn reap(dir: &Path) {
    let (Some(handle), running) = (Handle::in_folder(dir), RunningContainer::in_folder(dir)) else {
        return;
    };
    let _ = fs::remove_file(dir.join(CAUSE_FILE));
    loop {
        let removed = async {
            image_volumes::pin(dir).await?;
            handle.remove(&Docker::new(&handle.socket)?).await
        };
        match removed.await {
            Ok(()) => break drop(fs::remove_file(dir.join(HANDLE_FILE))),
            Err(_) if !running.as_ref().is_some_and(RunningContainer::is_alive) => break,
            Err(error) => tracing::warn!("cannot remove the container {}: {error:#}", handle.name),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let _ = fs::remove_file(dir.join(RUNNING_FILE));
}

//! The agent's side of a container: creating it, finding it, and making sure that it is gone.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use files::disk::{self, Survives};
use nix::sys::resource::{Resource, getrlimit};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::base::units::{Period, Size};
use shared::spec::volume::MountPath;
use shared::wire::replica::{Cause, WantedReplica};
use shared::wire::workload::WantedContainer;

use super::{Docker, image_volumes};
use crate::keeper::Kept;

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
}

/// Written by the attendant once the container runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Running {
    pub(super) id: String,
    pub pid: u32,
    /// On the bridge. Docker's own proxy accepts on the published port before the program does.
    pub address: IpAddr,
}

/// A file or folder of the host, within the container.
pub struct Bind {
    pub source: PathBuf,
    pub at: String,
    pub read_only: bool,
}

impl Handle {
    /// `None` for a replica that is a process.
    pub fn in_folder(dir: &Path) -> Option<Self> {
        disk::load(&dir.join(HANDLE_FILE)).ok().flatten()
    }

    /// Also its `scratch` volumes.
    pub(super) async fn remove(&self, docker: &Docker) -> anyhow::Result<()> {
        let path = format!("/containers/{}?force=1&v=1", self.name);
        docker.find(docker.request(Method::DELETE, &path)).await.map(drop)
    }
}

impl Running {
    pub fn in_folder(dir: &Path) -> Option<Self> {
        disk::load(&dir.join(RUNNING_FILE)).ok().flatten()
    }

    /// For when Docker does not answer.
    pub(super) fn is_alive(&self) -> bool {
        holds(&self.id, self.pid)
    }
}

/// A container's control group is named after its id.
pub(super) fn holds(container: &str, pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|it| it.contains(container))
}

pub struct Recipe<'a> {
    pub replica: &'a WantedReplica,
    pub container: &'a WantedContainer,
    /// As Docker describes it.
    pub image: &'a Value,
    pub env: BTreeMap<String, String>,
    pub binds: Vec<Bind>,
    pub image_volumes: BTreeMap<MountPath, String>,
}

impl Recipe<'_> {
    fn to_json(&self) -> Value {
        let Self { replica, container, .. } = self;
        let published =
            replica.listen.map(|at| (format!("{}/tcp", container.port.unwrap_or(at.port())), at));
        let ports = |of: fn(std::net::SocketAddr) -> Value| -> BTreeMap<_, _> {
            published.iter().map(|(port, at)| (port, of(*at))).collect()
        };
        let mount = |bind: &Bind| json!({ "Type": "bind", "Source": bind.source, "Target": bind.at, "ReadOnly": bind.read_only });
        let limits = replica.limits;
        // Docker drops the image's command with its entry point, which would leave nothing to run.
        let command = match (&replica.command[..], container.options.entrypoint.as_deref()) {
            ([], Some([])) => self.image["Config"]["Cmd"].clone(),
            ([], _) => Value::Null,
            (command, _) => json!(command),
        };
        // Docker's own default may be as low as 1,024.
        let files = getrlimit(Resource::RLIMIT_NOFILE)
            .ok()
            .map(|(soft, hard)| [json!({ "Name": "nofile", "Soft": soft, "Hard": hard })]);
        json!({
            "Image": self.image["Id"],
            "Cmd": command,
            // To Docker an empty list is no entry point given, and one empty word is none at all.
            "Entrypoint": container.options.entrypoint.as_ref().map(|words| match &words[..] {
                [] => json!([""]),
                words => json!(words),
            }),
            "User": container.options.user,
            "StopSignal": replica.stop_signal,
            "Env": self.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "Labels": { "tidewall.service": replica.service, "tidewall.slot": replica.slot.to_string() },
            "ExposedPorts": ports(|_| json!({})),
            "Healthcheck": { "Test": ["NONE"] },
            "HostConfig": {
                "NetworkMode": "bridge",
                "PortBindings": ports(|at| json!([{ "HostIp": at.ip(), "HostPort": at.port().to_string() }])),
                "Mounts": self.binds.iter().map(mount).chain(image_volumes::as_mounts(&self.image_volumes)).collect::<Vec<_>>(),
                "Ulimits": files,
                "Init": container.options.init,
                // The keeper has the log, within its bounds and without the secrets.
                "LogConfig": { "Type": "none" },
                "Memory": limits.memory,
                "MemorySwap": limits.memory,
                "CpuPeriod": limits.cpu.map(|_| 100_000),
                "CpuQuota": limits.cpu.map(|cpu| cpu.0 * 100),
                "PidsLimit": limits.pids,
            },
        })
    }

    /// In place of any that a crash or a reboot has left.
    pub async fn create(&self, docker: &Docker, dir: &Path) -> anyhow::Result<()> {
        let handle = Handle {
            socket: docker.socket().to_owned(),
            name: format!("tidewall-{}", self.replica.id),
            stop_grace: self.replica.stop_grace,
            memory_limit: self.replica.limits.memory,
            keeps_volumes: true,
        };
        disk::save(&dir.join(HANDLE_FILE), &handle, Survives::PowerLoss)?;
        handle.remove(docker).await?;
        let create = docker.request(Method::POST, "/containers/create");
        docker.send(create.query(&[("name", &handle.name)]).json(&self.to_json())).await.map(drop)
    }
}

/// `None` if it has ended already.
pub async fn await_start(dir: &Path, kept: Kept) -> Option<Kept> {
    while Running::in_folder(dir).is_none() {
        tokio::time::timeout(Duration::from_millis(5), kept.ended()).await.err()?;
    }
    Kept::find(dir).await
}

/// As its attendant saw it.
pub fn cause_of_end(dir: &Path) -> Option<Cause> {
    disk::load(&dir.join(CAUSE_FILE)).ok().flatten()
}

/// Once its keeper has ended. Returns when the folder's container, if it had one, runs no more.
pub async fn reap(dir: &Path) {
    let (Some(handle), running) = (Handle::in_folder(dir), Running::in_folder(dir)) else { return };
    let _ = fs::remove_file(dir.join(CAUSE_FILE));
    loop {
        let removed = async {
            image_volumes::hold(dir).await?;
            handle.remove(&Docker::new(&handle.socket)?).await
        };
        match removed.await {
            Ok(()) => break drop(fs::remove_file(dir.join(HANDLE_FILE))),
            Err(_) if !running.as_ref().is_some_and(Running::is_alive) => break,
            Err(error) => tracing::warn!("cannot remove the container {}: {error:#}", handle.name),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let _ = fs::remove_file(dir.join(RUNNING_FILE));
}

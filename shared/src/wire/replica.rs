//! The replicas that a node must run, and how they are doing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::workload::{Deliveries, Pull, WantedContainer};
use super::{Fence, Problem, ProblemCode};
use crate::base::digest::Digest;
use crate::base::ids::ProjectName;
use crate::base::ids::{
    BackupNumber, Epoch, RebootId, ReplicaId, ServiceName, Slot, StandbyId, VolumeName,
};
use crate::base::proxy_text::Token;
use crate::base::signal::StopSignal;
use crate::base::units::{Period, Size};
use crate::spec::host_mount::HostMounts;
use crate::spec::route::{Host, RequestPath};
use crate::spec::secret::{EnvPiece, Piece};
use crate::spec::service::{Limits, StatusRange};
use crate::spec::traffic::Http2;
use crate::spec::volume::LENDING_SLOT;
use crate::spec::volume::{Mount, MountPath, SlotId, VolumeId};
use crate::wire::names::NamedAddress;

/// The body of `PUT /v1/replicas`. Whatever it leaves out is stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedSet {
    #[serde(default)]
    pub fence: Fence,
    pub replicas: Vec<WantedReplica>,
    /// Volumes whose data is to be deleted. No other volume ever is.
    #[serde(default)]
    pub purge: Vec<VolumeId>,
    /// Those that a migration or a rename has touched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moved_volumes: Vec<MovedVolume>,
    #[serde(default)]
    pub reboot: Option<RebootId>,
    /// Added to those that the node knows, if a coordinator sends them.
    #[serde(default)]
    pub revocations: crate::wire::credentials::Revocations,
    #[serde(default)]
    #[serde(rename = "deposit")]
    pub recovery_snapshot: Option<crate::wire::snapshot::RecoverySnapshot>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pulls: Vec<Pull>,
    /// Those of replicas that will start once others have stopped, so that no request waits for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upcoming_artifacts: Vec<Digest>,
    /// Services whose replicas and traffic it is to measure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gauged: Vec<ServiceName>,
    /// The backends of their further ports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gauged_backends: Vec<Token>,
    /// False has a node that is no edge stop its HAProxy.
    #[serde(default)]
    pub local_proxy: bool,
    /// Runs whose logs the node is to keep once they have ended.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub kept_logs: BTreeSet<ReplicaId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<super::copy::ReadGrant>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<super::standby::WantedStandby>,
    /// Standbys that are to be deleted. No other ever is.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped_standbys: BTreeSet<StandbyId>,
    /// The backups that may run. Any other is stopped.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub backups: BTreeMap<SlotId, BackupNumber>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub firewall: Option<super::firewall::Firewall>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<super::mesh::WantedMesh>,
    /// A node that goes by other CAs renews its certificate, and gets these with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_trust: Option<super::credentials::CaTrust>,
}

/// The agent keeps a live volume at the path of its name, and a copy away from there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MovedVolume {
    pub name: VolumeId,
    pub stored_as: VolumeId,
}

impl WantedSet {
    /// A late copy must never reach data that the node has come to own. The epochs must be equal, so
    /// that once a new leader's copy is made, one that its predecessor had begun is refused.
    pub fn admit_copy(&self, copy: &VolumeId, epoch: Epoch) -> Result<(), Problem> {
        let mut in_use = self.replicas.iter().flat_map(WantedReplica::stored_volumes);
        let (code, why) = if copy.copy.is_none()
            || self.purge.contains(copy)
            || in_use.any(|(own, _)| own.stored_as == *copy)
        {
            (ProblemCode::Conflict, "is not a copy in the making")
        } else if epoch < self.fence.epoch {
            (ProblemCode::StaleFence, "comes from a coordinator that no longer leads")
        } else if epoch > self.fence.epoch {
            (ProblemCode::Unavailable, "comes before the node has taken the new leader's orders")
        } else {
            return Ok(());
        };
        Err(Problem::new(code, format_args!("{copy} {why}")))
    }

    pub fn artifacts(&self) -> impl Iterator<Item = Digest> {
        let of_replicas = self.replicas.iter().flat_map(WantedReplica::artifacts);
        let of_pulls = self.pulls.iter().flat_map(Pull::artifacts);
        of_replicas.chain(of_pulls).chain(self.upcoming_artifacts.iter().copied())
    }
}

impl WantedReplica {
    /// Whether its program itself listens on the host, as a process does.
    pub fn is_on_host_network(&self) -> bool {
        self.container.as_ref().is_none_or(|it| it.options.uses_host_network())
    }

    /// It starts only once the node has them all.
    pub fn artifacts(&self) -> impl Iterator<Item = Digest> {
        let layers = self.container.iter().flat_map(|it| it.image.layers());
        let files = self.files.values().filter_map(Piece::shipped).map(|file| &file.archive);
        self.artifact.into_iter().chain(layers.chain(files).map(|it| it.digest))
    }

    /// Each TCP address that it takes on the node.
    pub fn tcp_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let further = self.further_ports.iter().filter(|it| it.purpose != PortPurpose::Udp);
        self.listen.into_iter().chain(further.map(|it| it.listen))
    }

    pub fn stored_volumes(&self) -> impl Iterator<Item = (MovedVolume, &Mount)> {
        self.volumes.iter().map(|(name, mount)| {
            let id = match self.lenders.get(name) {
                Some(lender) => SlotId::new(lender, LENDING_SLOT).volume(name),
                None => SlotId::new(&self.service, self.slot).volume(name),
            };
            let own = || id.in_folder(self.volume_folders.get(name).copied().unwrap_or(0));
            let stored_as = self.volume_origins.get(name).cloned().unwrap_or_else(own);
            (MovedVolume { name: id, stored_as }, mount)
        })
    }
}

/// Complete: the agent chooses nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedReplica {
    pub id: ReplicaId,
    pub service: ServiceName,
    pub slot: Slot,
    pub listen: Option<SocketAddr>,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub artifact: Option<Digest>,
    pub check: Check,
    pub stop_grace: Period,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<StopSignal>,
    /// This process has been drained, and is to be restarted if it is still stuck.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_pid: Option<u32>,
    /// This process has been drained, and is to be restarted although it is well.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stale_pid: Option<u32>,
    #[serde(default)]
    pub restart: Restart,
    #[serde(default)]
    pub run_as: RunAs,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub volumes: BTreeMap<VolumeName, Mount>,
    /// For a volume that has been migrated, the number of its folder.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub volume_folders: BTreeMap<VolumeName, u32>,
    /// For one that has been renamed, how the node stores it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub volume_origins: BTreeMap<VolumeName, VolumeId>,
    /// With it, `artifact` is the archive of a shipped image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<WantedContainer>,
    /// The variables that hold secrets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_env: BTreeMap<String, Vec<EnvPiece>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<MountPath, Piece>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: Deliveries,
    /// It starts only once the node's proxy listens on these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<SocketAddr>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mounts: HostMounts,
    /// Beside `listen`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further_ports: Vec<WantedPort>,
    /// Where they lead may change while it runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<NamedAddress>,
    /// In a cluster, the one of `names` that is its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot_name: Option<Host>,
    /// For each of `volumes` that is another service's, whose.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lenders: BTreeMap<VolumeName, ServiceName>,
    /// Its log outlasts the service, whose stored name may then go to another project.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<ProjectName>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedPort {
    /// On the node.
    pub listen: SocketAddr,
    /// Inside a container.
    pub number: u16,
    pub purpose: PortPurpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PortPurpose {
    /// The replica is ready only while it accepts there.
    RequiredTcp,
    OptionalTcp,
    Udp,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    Always,
    /// A task: it is started at most once.
    Never,
}

/// On an installed host. Elsewhere all run as the agent's user.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunAs {
    /// The user of its service.
    #[default]
    Service,
    /// Root: it is an administrator's command, about the host.
    Agent,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub method: Method,
    pub interval: Period,
    pub timeout: Period,
    pub min_uptime: Period,
    /// A start that has passed no check by then is tried afresh.
    pub ready_within: Period,
    /// One that has been ready, and then fails for this long, is stuck. `None` is never.
    #[serde(default = "crate::spec::service::default_restart_after")]
    pub restart_after: Option<Period>,
    /// How much longer a stuck one is left while no coordinator can drain it.
    #[serde(default)]
    pub unattended_delay: Period,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http2: Option<Http2>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Method {
    Running,
    Connect,
    Http {
        path: RequestPath,
        origin: Origin,
        status: StatusRange,
        #[serde(default)]
        over: Scheme,
    },
    Grpc {
        over: Scheme,
    },
    Command {
        command: Vec<String>,
    },
    /// The `HEALTHCHECK` of a container's image.
    Image {
        /// For an image that has none.
        otherwise: Box<Method>,
    },
}

/// How an HTTP check presents itself, so that it looks like a routed request.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub host: Option<Host>,
    pub scheme: Scheme,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    #[default]
    Http,
    Https,
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReplicaReport {
    pub id: ReplicaId,
    pub state: RunState,
    pub pid: Option<u32>,
    /// How often it has crashed, failed to start or been restarted as stuck.
    pub failure_count: u32,
    pub last_failure: Option<Trouble>,
    /// Why it is not ready, while it runs.
    pub unready: Option<Trouble>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    AwaitingArtifact,
    Launching,
    Starting,
    Ready,
    /// It has been ready, and runs on, but fails its checks.
    Unhealthy,
    /// It has been unhealthy for `restart_after`.
    Stuck,
    /// Down, or being stopped for a fault. It will be started again.
    Failed,
    Stopping,
    /// A task that has ended. `last_failure` says how, also for status 0.
    Finished,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Trouble {
    pub cause: Cause,
    /// The program's last lines.
    pub output: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Cause {
    Exited {
        code: i32,
    },
    Killed {
        signal: String,
    },
    CannotStart {
        message: String,
    },
    PortTaken {
        port: u16,
    },
    CheckFailed {
        message: String,
    },
    OutOfMemory {
        limit: Size,
    },
    KeeperLost,
    ContainerLost,
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited { code } => write!(f, "exited with status {code}"),
            Self::Killed { signal } => write!(f, "was killed by {signal}"),
            Self::CannotStart { message } => write!(f, "could not start: {message}"),
            Self::PortTaken { port } => write!(f, "could not start: port {port} is in use"),
            Self::CheckFailed { message } => write!(f, "failed its health check: {message}"),
            Self::OutOfMemory { limit } => {
                write!(f, "was killed for passing its memory limit of {limit}")
            }
            Self::ContainerLost => f.write_str("lost its container, which Docker no longer runs"),
            Self::KeeperLost => f.write_str("lost its keeper process"),
            Self::Unknown => f.write_str("failed"),
        }
    }
}

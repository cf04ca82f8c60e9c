//! What an operator wants of one service.

mod network_rules;
mod references;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::backup::Copies;
use super::container::Container;
use super::host_mount::HostMounts;
use super::job::{BeforeDeploy, JobSpec};
use super::placement::Placement;
use super::release::{Autoscale, Canary};
use super::route::{Host, RequestPath, Route};
use super::rule::{BrokenRule, require};
use super::secret::{Piece, SecretName};
use super::template::{Template, Variable};
use super::traffic::{BackendTls, Http2, Protocol, Traffic};
use super::volume::{Mount, MountPath};
use crate::base::digest::Digest;
use crate::base::ids::PortName;
use crate::base::ids::{ProjectName, SecretVersion, ServiceName, VolumeName};
use crate::base::signal::StopSignal;
use crate::base::text::{checked_text, quoted};
use crate::base::units::{Cpu, Period, Resources, Size};
use crate::invalid;
use crate::spec::port::{Port, Ports};
use crate::spec::volume::{Borrowed, LENDING_SLOT, SlotId, VolumeId};

pub const MAX_REPLICAS: u32 = 10_000;
pub const MAX_ROUTES: usize = 10_000;
pub const MAX_USES: usize = 64;
pub const MAX_CLUSTER_SLOTS: u32 = 32;
/// For commands and environment together; Linux allows a single argument no more.
pub const MAX_LAUNCH_BYTES: usize = 128 * 1024;
pub const MAX_ARTIFACT_SIZE: Size = Size(4 << 30);
pub const MAX_ARTIFACT_ENTRIES: usize = 500_000;
pub const MAX_WAIT: Period = Period::seconds(24 * 3600);
pub const DEFAULT_DRAIN: Period = Period::seconds(30);
pub const MAX_QUEUE: Period = Period::seconds(300);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceSpec {
    pub name: ServiceName,
    pub run: Arc<RunSpec>,
    pub count: Count,
    pub routes: Vec<Route>,
    #[serde(default)]
    pub traffic: Traffic,
    /// The longest wait for requests in flight.
    pub drain: Period,
    /// How long requests may wait while it is about to have a replica again. `None` refuses them.
    #[serde(default = "default_queue", skip_serializing_if = "is_default_queue")]
    pub queue: Option<Period>,
    /// Services that it uses, after whose planned stop its own replicas are restarted.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub restart_with: BTreeSet<ServiceName>,
    #[serde(default, skip_serializing_if = "Copies::is_default")]
    pub copies: Copies,
    pub update: UpdatePolicy,
    #[serde(default)]
    pub placement: Placement,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before_deploy: Option<BeforeDeploy>,
    /// With it, `count` is its minimum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub autoscale: Option<Autoscale>,
    /// A job has runs in place of replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobSpec>,
    /// Its slots answer behind one address, each from data of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub separate_data: bool,
    /// Volumes of its image whose data may be thrown away.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub scratch: BTreeSet<MountPath>,
    /// Other projects whose services may use it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub open_to: BTreeSet<ProjectName>,
    /// Those that its image is built for. Empty if that is not known.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub architectures: BTreeSet<String>,
    /// Further host names by which its own project's services reach it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub aliases: BTreeSet<Host>,
}

pub const fn default_queue() -> Option<Period> {
    Some(Period::seconds(30))
}

fn is_default_queue(time: &Option<Period>) -> bool {
    *time == default_queue()
}

/// The part of a service that cannot change without replacing its replicas.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RunSpec {
    /// Empty for a service that has only external servers, or that runs its image's own.
    pub command: Vec<Template>,
    pub artifact: Option<Artifact>,
    pub env: BTreeMap<EnvName, Template>,
    pub role: Role,
    pub health: Health,
    pub reserve: Resources,
    pub stop_grace: Period,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<StopSignal>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http2: Option<Http2>,
    #[serde(default)]
    pub tls: Option<BackendTls>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub volumes: BTreeMap<VolumeName, Mount>,
    /// A slot never runs twice, and never leaves its node. Any volume makes it so.
    #[serde(default)]
    pub persistent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uses: BTreeSet<ServiceName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<MountPath, Piece>,
    /// Of each secret that the service names. The planner fills it in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_versions: BTreeMap<SecretName, SecretVersion>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mounts: HostMounts,
    /// Empty for a service whose one port has no name.
    #[serde(default, skip_serializing_if = "Ports::is_empty")]
    pub ports: Ports,
    /// Its slots reach each other by name, ready or not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cluster: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub borrowed: BTreeMap<VolumeName, Borrowed>,
}

/// Caps on a replica's whole process tree.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Limits {
    #[serde(rename = "millicpu")]
    pub cpu: Option<Cpu>,
    pub memory: Option<Size>,
    /// Processes and threads.
    pub pids: Option<u32>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    Cpu,
    Memory,
    Pids,
}

impl Limits {
    pub const MAX_PIDS: u32 = 4_194_304;

    pub fn kinds(self) -> impl Iterator<Item = LimitKind> {
        let kinds = [
            self.cpu.and(Some(LimitKind::Cpu)),
            self.memory.and(Some(LimitKind::Memory)),
            self.pids.and(Some(LimitKind::Pids)),
        ];
        kinds.into_iter().flatten()
    }

    fn check(self, reserve: Resources) -> Result<(), BrokenRule> {
        if let Some(cpu) = self.cpu {
            // The kernel's least quota is 1 ms in each 100.
            require(cpu >= Cpu(10), "limits.cpu", "the least is 0.01")?;
            require(
                cpu >= reserve.cpu,
                "limits.cpu",
                format_args!("it is below the {} that `cpu` reserves", reserve.cpu),
            )?;
        }
        if let Some(memory) = self.memory {
            require(memory >= Size(4 << 20), "limits.memory", "the least is 4MiB")?;
            require(
                memory >= reserve.memory,
                "limits.memory",
                format_args!("it is below the {} that `memory` reserves", reserve.memory),
            )?;
        }
        // The keeper is counted for the instant in which it starts the program.
        let sound = self.pids.is_none_or(|pids| (2..=Self::MAX_PIDS).contains(&pids));
        require(sound, "limits.pids", format_args!("use 2 to {}", Self::MAX_PIDS))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Server,
    /// Listens on nothing, so it gets no port.
    Worker,
}

/// A tar file that becomes the replica's working folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    pub digest: Digest,
    pub size: Size,
}

checked_text!(EnvName, |text| {
    let valid = text.len() <= 255
        && !text.is_empty()
        && !text.contains(|c: char| c == '=' || c.is_control() || c.is_whitespace());
    if !valid {
        Err(invalid!("{} is not a valid variable name", quoted(text)))
    } else if Variable::named(text).is_some() {
        Err(invalid!("{text} is set by Tidewall for each replica; read it as ${{{text}}}"))
    } else {
        Ok(text.to_owned())
    }
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Count {
    Fixed(u32),
    /// One on every worker node.
    Global,
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(count) => count.fmt(f),
            Self::Global => f.write_str("global"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub probe: Probe,
    pub interval: Period,
    pub timeout: Period,
    pub min_uptime: Period,
    /// How long a replica that has been ready may fail its checks. `None` is for ever.
    #[serde(default = "default_restart_after", skip_serializing_if = "is_default_restart_after")]
    pub restart_after: Option<Period>,
}

pub const fn default_restart_after() -> Option<Period> {
    Some(Period::seconds(120))
}

fn is_default_restart_after(time: &Option<Period>) -> bool {
    *time == default_restart_after()
}

impl Health {
    pub fn default_for(role: Role) -> Self {
        Self {
            probe: Probe::Implicit,
            interval: Period::seconds(2),
            timeout: Period::seconds(5),
            restart_after: default_restart_after(),
            min_uptime: match role {
                Role::Server => Period::ZERO,
                Role::Worker => Period::seconds(10),
            },
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Probe {
    /// A server's socket accepts; a worker is running.
    Implicit,
    Http {
        path: RequestPath,
        host: Option<Host>,
        status: StatusRange,
    },
    Command {
        command: Vec<Template>,
    },
    /// The image's own `HEALTHCHECK`. Without one, it is `Implicit`.
    Image,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct StatusRange {
    pub first: u16,
    pub last: u16,
}

impl StatusRange {
    pub const SUCCESS: Self = Self { first: 200, last: 299 };

    pub fn contains(self, status: u16) -> bool {
        (self.first..=self.last).contains(&status)
    }
}

impl fmt::Display for StatusRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

/// The disruption budget, shared by every cause of change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UpdatePolicy {
    pub surge: u32,
    pub unavailable: u32,
    /// For each step, not for the whole roll-out.
    pub deadline: Period,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
}

impl Default for UpdatePolicy {
    fn default() -> Self {
        Self { surge: 1, unavailable: 0, deadline: Period::seconds(300), canary: None }
    }
}

impl ServiceSpec {
    /// `None` is its main port.
    pub fn routes_to<'a>(&'a self, port: Option<&'a PortName>) -> impl Iterator<Item = &'a Route> {
        self.routes.iter().filter(move |it| it.port() == port)
    }

    /// How a proxy speaks to a further port.
    pub fn protocol_of(&self, port: &Port) -> Protocol {
        match self.routes_to(Some(&port.name)).next() {
            Some(route) => route.protocol(),
            None => port.protocol().0.unwrap_or(Protocol::Tcp),
        }
    }

    /// Whether callers may keep connections to it open.
    pub fn has_plain_tcp(&self) -> bool {
        let further = self.run.ports.further().map(|it| self.protocol_of(it));
        further.chain([self.protocol()]).any(|it| it == Protocol::Tcp)
    }

    /// How a proxy speaks to its main port.
    pub fn protocol(&self) -> Protocol {
        match (self.routes_to(None).next(), &self.run.health.probe) {
            (Some(route), _) => route.protocol(),
            (None, Probe::Http { .. }) => self.traffic.protocol.unwrap_or(Protocol::Http),
            (None, _) => self.traffic.protocol.unwrap_or(Protocol::Tcp),
        }
    }

    /// Whether its servers are to get set shares of the requests, which are not all the same.
    pub fn has_unequal_shares(&self) -> bool {
        let own = self.run.is_runnable().then_some(self.traffic.weight);
        let weights = self.traffic.externals.iter().map(|external| external.weight).chain(own);
        let weights: BTreeSet<_> = weights.filter(|weight| *weight > 0).collect();
        self.update.canary.is_some() || weights.len() > 1
    }

    pub fn secrets(&self) -> BTreeSet<&SecretName> {
        let login = self.run.container.as_ref().and_then(|container| container.image.login());
        self.secrets_of_program().chain(login).collect()
    }

    pub fn secrets_of_program(&self) -> impl Iterator<Item = &SecretName> {
        let run = &self.run;
        let files = run.files.values().filter_map(|content| match content {
            Piece::Secret(name) => Some(name),
            Piece::Text(_) | Piece::Shipped(_) => None,
        });

        run.env.values().flat_map(Template::secrets).chain(files)
    }
}

impl RunSpec {
    /// That of its main port, as callers know it. A process need not have one.
    pub fn port_number(&self) -> Option<u16> {
        let own = self.container.as_ref().and_then(|it| it.port);
        own.or(self.ports.main().map(|it| it.number))
    }

    /// Whether its TCP ports have the same numbers on the node, in place of ones that are given out.
    pub fn has_host_ports(&self) -> bool {
        self.container
            .as_ref()
            .is_some_and(|it| it.port.is_some() && it.options.uses_host_network())
    }

    /// What no two replicas on one node can both have, such as `53/udp`.
    pub fn fixed_ports(&self) -> BTreeSet<String> {
        let tcp = self.port_number().into_iter().chain(self.ports.further().map(|it| it.number));
        let tcp = tcp.filter(|_| self.has_host_ports()).map(|it| it.to_string());
        tcp.chain(self.ports.0.iter().filter_map(Port::published).map(|it| format!("{it}/udp")))
            .collect()
    }

    pub fn borrowed_volumes(&self) -> impl Iterator<Item = VolumeId> {
        self.borrowed.iter().map(|(name, it)| SlotId::new(&it.from, LENDING_SLOT).volume(name))
    }

    /// Its own and those that it borrows.
    pub fn all_volumes(&self) -> BTreeMap<VolumeName, Mount> {
        let borrowed = self.borrowed.iter().map(|(name, it)| (name.clone(), it.as_mount()));
        self.volumes.clone().into_iter().chain(borrowed).collect()
    }

    pub fn is_runnable(&self) -> bool {
        !self.command.is_empty() || self.container.is_some()
    }

    /// Whether it is a container with a network of its own.
    pub fn is_on_bridge(&self) -> bool {
        self.container.as_ref().is_some_and(|it| !it.options.uses_host_network())
    }

    /// The paths of its `mounts` and `tmpfs`. Docker makes no volume for an image's `VOLUME` there.
    pub fn stateless_mounts(&self) -> impl Iterator<Item = &MountPath> {
        self.mounts
            .keys()
            .chain(self.container.iter().flat_map(|it| it.options.sandbox.tmpfs.keys()))
    }

    /// Every blob that a node needs to run it.
    pub fn artifacts(&self) -> impl Iterator<Item = Artifact> {
        let layers = self.container.iter().flat_map(|it| it.image.layers()).copied();
        self.artifact.into_iter().chain(layers).chain(self.shipped_files())
    }

    pub fn shipped_files(&self) -> impl Iterator<Item = Artifact> {
        self.files.values().filter_map(Piece::shipped).map(|file| file.archive)
    }
}

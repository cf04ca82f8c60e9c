//! What an operator wants of one service.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::image::Container;
use crate::job::{BeforeDeploy, JobSpec};
use crate::release::{Autoscale, Canary};
use crate::secret::{MAX_FILES, MAX_FILES_SIZE, Piece, SecretName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::ids::{SecretVersion, ServiceName, VolumeName};
use crate::invalid;
use crate::placement::Placement;
use crate::route::{Host, RequestPath, Route};
use crate::template::{Hole, Template, Variable};
use crate::text::{Invalid, checked_text, quoted};
use crate::traffic::{BackendTls, Protocol, Traffic};
use crate::units::{Cpu, Period, Resources, Size};
use crate::volume::{self, Mount, MountPath};

pub const MAX_REPLICAS: u32 = 10_000;
pub const MAX_ROUTES: usize = 10_000;
pub const MAX_USES: usize = 64;
/// For commands and environment together; Linux allows a single argument no more.
pub const MAX_LAUNCH_BYTES: usize = 128 * 1024;
pub const MAX_ARTIFACT_SIZE: Size = Size(4 << 30);
pub const MAX_ARTIFACT_ENTRIES: usize = 500_000;
pub const MAX_WAIT: Period = Period::seconds(24 * 3600);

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

    fn check(self, reserve: Resources) -> Result<(), Flaw> {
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
}

impl Health {
    pub fn default_for(role: Role) -> Self {
        Self {
            probe: Probe::Implicit,
            interval: Period::seconds(2),
            timeout: Period::seconds(5),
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

/// A rule that a table breaks, with the fleet file key to blame.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct Flaw {
    pub key: &'static str,
    pub problem: Invalid,
}

pub(crate) fn require(
    holds: bool,
    key: &'static str,
    problem: impl fmt::Display,
) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(Flaw { key, problem: invalid!("{problem}") }) }
}

pub(crate) fn require_period(key: &'static str, period: Period, least_ms: u64) -> Result<(), Flaw> {
    let checked = period.within(Period::milliseconds(least_ms), MAX_WAIT);
    checked.map(drop).map_err(|problem| Flaw { key, problem })
}

impl ServiceSpec {
    /// The rules that the types do not hold. The reader and the coordinator both apply them.
    pub fn check(&self) -> Result<(), Flaw> {
        self.run.check()?;
        self.check_traffic()?;
        self.placement.check()?;
        self.check_count(self.count)?;
        self.check_release()?;
        self.check_job()?;

        require(
            self.routes.len() <= MAX_ROUTES,
            "route",
            format_args!("the limit is {MAX_ROUTES}"),
        )?;
        require(
            self.routes.is_empty() || self.run.role == Role::Server,
            "route",
            "a service with `port = false` listens on nothing, so it cannot have a route",
        )?;
        let mut claims = BTreeSet::new();
        for route in &self.routes {
            require(
                claims.insert(route.claim()),
                "route",
                format_args!("{route} is listed twice"),
            )?;
        }
        require(
            self.update.surge > 0 || self.update.unavailable > 0,
            "update",
            "with `surge` and `unavailable` both 0, no replica could ever be replaced",
        )?;
        require_period("drain", self.drain, 0)?;
        require_period("update.deadline", self.update.deadline, 100)
    }

    /// How a proxy speaks to it.
    pub fn protocol(&self) -> Protocol {
        match (self.routes.first(), &self.run.health.probe) {
            (Some(route), _) if route.tcp().is_some() => Protocol::Tcp,
            (Some(_), _) => Protocol::Http,
            (None, Probe::Http { .. }) => self.traffic.protocol.unwrap_or(Protocol::Http),
            (None, _) => self.traffic.protocol.unwrap_or(Protocol::Tcp),
        }
    }

    pub fn secrets(&self) -> BTreeSet<&SecretName> {
        let run = &self.run;
        let files = run.files.values().filter_map(|content| match content {
            Piece::Secret(name) => Some(name),
            Piece::Text(_) => None,
        });
        let login = run.container.as_ref().and_then(|container| container.image.login());
        run.env.values().flat_map(Template::secrets).chain(files).chain(login).collect()
    }

    fn check_release(&self) -> Result<(), Flaw> {
        let (run, is_server) = (&self.run, self.run.role == Role::Server);
        require(!run.uses.contains(&self.name), "uses", "a service cannot use itself")?;
        if let Some(hook) = &self.before_deploy {
            require(!hook.command.is_empty(), "before_deploy", "it must name a program")?;
            run.check_command(&hook.command, "before_deploy")?;
            require_period("before_deploy.timeout", hook.timeout, 100)?;
        }
        if let Some(canary) = self.update.canary {
            canary.check(self.update.surge)?;
            require(
                is_server && !run.persistent && self.traffic.externals.is_empty(),
                "update.canary",
                "a canary shares traffic with the old replicas, so it needs a port, and no volume or external server",
            )?;
        }
        let Some(rule) = self.autoscale else { return Ok(()) };
        rule.check()?;
        require(self.count == Count::Fixed(rule.min), "replicas", "it must begin at `min`")?;
        require(!run.persistent, "replicas", "a persistent service cannot scale by itself")?;
        require(
            is_server || rule.in_flight.is_none(),
            "replicas.in_flight",
            "a service with `port = false` gets no requests",
        )
    }

    fn check_job(&self) -> Result<(), Flaw> {
        let Some(job) = &self.job else { return Ok(()) };
        job.check()?;
        require(
            self.count == Count::Fixed(0)
                && self.run.role == Role::Worker
                && self.before_deploy.is_none(),
            "replicas",
            "a job has no replicas, port or `before_deploy`",
        )?;
        require(
            self.run.volumes.values().all(|mount| mount.host_path.is_some()),
            "volumes",
            "a job's runs go to any node, so it can have only a `host_path`",
        )
    }

    pub fn check_count(&self, count: Count) -> Result<(), Flaw> {
        let Count::Fixed(count) = count else { return Ok(()) };
        require(self.job.is_none() || count == 0, "replicas", "it is a job")?;
        if let Some(Autoscale { min, max, .. }) = self.autoscale {
            require(
                (min..=max).contains(&count),
                "replicas",
                format_args!("it scales by itself, from {min} to {max}"),
            )?;
        }
        require(count <= MAX_REPLICAS, "replicas", format_args!("the limit is {MAX_REPLICAS}"))?;
        require(
            count <= 1 || self.run.volumes.values().all(|mount| mount.host_path.is_none()),
            "replicas",
            "two replicas on one node would share their `host_path`; use 1, or \"global\" with `placement`",
        )
    }

    fn check_traffic(&self) -> Result<(), Flaw> {
        self.traffic.check()?;
        let (externals, runs) = (&self.traffic.externals, self.run.is_runnable());
        let only_external = !externals.is_empty() && self.count == Count::Fixed(0);
        require(runs || only_external, "command", "it must name a program")?;
        require(
            externals.is_empty() || !self.routes.is_empty() || self.traffic.protocol.is_some(),
            "external",
            "it needs a `route`, or a `protocol` if only other services call it",
        )?;
        require(
            self.traffic.protocol.is_none_or(|protocol| protocol == self.protocol()),
            "protocol",
            "its routes say otherwise",
        )?;
        require(
            externals.is_empty() || !matches!(self.run.health.probe, Probe::Command { .. }),
            "health.command",
            "an external server cannot be checked by a command",
        )?;
        let tcp = self.routes.iter().filter(|route| route.tcp().is_some()).count();
        require(
            tcp == 0 || tcp == self.routes.len(),
            "route",
            "a service has HTTP routes or `tcp` routes, not both",
        )?;
        require(
            self.protocol() == Protocol::Http
                || self.traffic.tuning.balance != crate::traffic::Balance::Uri,
            "balance",
            "a `tcp` route has no URI",
        )?;
        let weighted = (runs && self.traffic.weight > 0)
            || externals.iter().any(|external| external.weight > 0);
        require(
            weighted,
            if runs { "weight" } else { "external" },
            "with every weight 0, no server would get a request",
        )
    }
}

impl RunSpec {
    pub fn is_runnable(&self) -> bool {
        !self.command.is_empty() || self.container.is_some()
    }

    /// For one that runs once, with this environment.
    pub fn check_command(&self, command: &[Template], key: &'static str) -> Result<(), Flaw> {
        let size: usize = command.iter().map(|word| word.size() + 1).sum();
        require(size <= MAX_LAUNCH_BYTES, key, "it is over the limit of 128KiB")?;
        command.iter().try_for_each(|word| {
            require(
                !word.uses(Variable::Port),
                key,
                "it listens on nothing, so it has no ${PORT}",
            )?;
            self.check_text(key, word)
        })
    }

    fn check_text(&self, key: &'static str, text: &Template) -> Result<(), Flaw> {
        require(!text.to_string().contains('\0'), key, "it holds a NUL character")?;
        text.holes().try_for_each(|hole| match hole {
            Hole::Variable(variable) => require(
                self.role == Role::Server || *variable != Variable::Port,
                key,
                "a service with `port = false` has no ${PORT}",
            ),
            Hole::HostOf(used) | Hole::PortOf(used) => require(self.uses.contains(used), key, format_args!("`uses` lacks {used}")),
            Hole::Secret(name) => require(key == "env", key, format_args!(
                "every user of a host can read a command line, so the secret {name} can only be in a variable or a file"
            )),
        })
    }

    fn check_mounts_and_uses(&self) -> Result<(), Flaw> {
        let in_container = self.container.is_some();
        self.volumes.values().try_for_each(|mount| mount.at.check(in_container, "volumes"))?;
        require(self.files.len() <= MAX_FILES, "files", format_args!("the limit is {MAX_FILES}"))?;
        let mut size = 0;
        for (at, content) in &self.files {
            at.check(in_container, "files")?;
            let mut others = self.files.keys().filter(|other| *other != at);
            let mut volumes = self.volumes.values().map(|mount| &mount.at);
            let clashes = others.any(|other| at.is_within(other))
                || volumes.any(|volume| volume.is_within(at) || at.is_within(volume));
            require(!clashes, "files", format_args!("{at} overlaps a volume or another file"))?;
            size += if let Piece::Text(text) = content { text.len() as u64 } else { 0 };
        }
        require(
            size <= MAX_FILES_SIZE.0,
            "files",
            format_args!("together they are over the limit of {MAX_FILES_SIZE}"),
        )?;
        require(self.uses.len() <= MAX_USES, "uses", format_args!("the limit is {MAX_USES}"))?;
        let mut names = BTreeSet::new();
        for name in self.uses.iter().flat_map(Hole::address_of).map(|hole| hole.name()) {
            let is_free = !self.env.contains_key(name.as_str()) && names.insert(name.clone());
            require(
                is_free,
                "uses",
                format_args!("it sets {name}, which the service has already"),
            )?;
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Flaw> {
        self.check_mounts_and_uses()?;
        self.limits.check(self.reserve)?;
        volume::check(&self.volumes)?;
        require(
            self.persistent || self.volumes.is_empty(),
            "persistent",
            "a service with a volume is always persistent",
        )?;
        let no_command = Vec::new();
        let probe_command = match &self.health.probe {
            Probe::Command { command } => {
                require(!command.is_empty(), "health.command", "it must name a program")?;
                command
            }
            Probe::Http { status, .. } => {
                require(
                    self.role == Role::Server,
                    "health",
                    "a service with `port = false` cannot have an HTTP check; use `command`",
                )?;
                let sound = 100 <= status.first && status.first <= status.last && status.last < 600;
                require(sound, "health.status", "use a status from 100 to 599")?;
                &no_command
            }
            Probe::Implicit => &no_command,
        };
        let program = self.command.first().map(Template::to_string).unwrap_or_default();
        require(
            self.command.is_empty() || !program.is_empty(),
            "command",
            "it must name a program",
        )?;
        require(
            self.artifact.is_some()
                || self.container.is_some()
                || program.starts_with(['/', '$'])
                || !program.contains('/'),
            "command",
            format_args!(
                "{} is relative to the replica's working folder, which is empty without an `artifact`",
                quoted(&program)
            ),
        )?;
        let mut bytes: usize = self.env.keys().map(|name| name.as_str().len()).sum();
        let entrypoint = self.container.as_ref().and_then(|it| it.entrypoint.as_ref());
        let texts = (self.command.iter().map(|text| ("command", text)))
            .chain(self.env.values().map(|text| ("env", text)))
            .chain(entrypoint.into_iter().flatten().map(|text| ("entrypoint", text)))
            .chain(probe_command.iter().map(|text| ("health.command", text)));
        for (key, text) in texts {
            bytes += text.size() + 1;
            require(
                bytes <= MAX_LAUNCH_BYTES,
                key,
                "commands and environment together are over the limit of 128KiB",
            )?;
            self.check_text(key, text)?;
        }
        require_period("stop_grace", self.stop_grace, 0)?;
        require_period("health.interval", self.health.interval, 10)?;
        require_period("health.timeout", self.health.timeout, 10)?;
        require_period("health.min_uptime", self.health.min_uptime, 0)
    }
}

//! What surrounds a container's program: its name spaces, rights and devices. The keys are Compose's.

pub mod devices;
pub mod kernel;
pub mod network;
pub mod tmpfs;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;

use devices::{Device, GpuRequest};
use kernel::{Capability, Group, SecurityOption, Sysctl, SysctlValue, Ulimit, UlimitName};
use network::{ExtraHost, HostName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tmpfs::TmpfsOptions;

use super::rule::{BrokenRule, require};
use super::volume::{AbsolutePath, MountPath};
use crate::base::text::joined;
use crate::base::units::Size;

/// For each key that is a list or a table.
pub const MAX_ENTRIES: usize = 64;

// A plan's id depends on the JSON, so a new field goes last, and is left out while it has its default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Sandbox {
    #[serde(skip_serializing_if = "is_default")]
    pub working_dir: Option<AbsolutePath>,
    #[serde(skip_serializing_if = "is_default")]
    pub hostname: Option<HostName>,
    #[serde(skip_serializing_if = "is_default")]
    pub shm_size: Option<Size>,
    #[serde(skip_serializing_if = "is_default")]
    pub ulimits: BTreeMap<UlimitName, Ulimit>,
    #[serde(skip_serializing_if = "is_default")]
    pub tmpfs: BTreeMap<MountPath, TmpfsOptions>,
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub sysctls: BTreeMap<Sysctl, SysctlValue>,
    #[serde(skip_serializing_if = "is_default")]
    pub cap_add: BTreeSet<Capability>,
    #[serde(skip_serializing_if = "is_default")]
    pub cap_drop: BTreeSet<Capability>,
    #[serde(skip_serializing_if = "is_default")]
    pub devices: Vec<Device>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: Vec<GpuRequest>,
    #[serde(skip_serializing_if = "is_default")]
    pub privileged: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub security_opt: Vec<SecurityOption>,
    #[serde(skip_serializing_if = "is_default")]
    pub group_add: BTreeSet<Group>,
    #[serde(skip_serializing_if = "is_default")]
    pub extra_hosts: Vec<ExtraHost>,
    #[serde(skip_serializing_if = "is_default")]
    pub dns: Vec<IpAddr>,
    #[serde(skip_serializing_if = "is_default")]
    pub pid: NameSpace,
    #[serde(skip_serializing_if = "is_default")]
    pub network_mode: NameSpace,
    #[serde(skip_serializing_if = "is_default")]
    pub tty: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub stdin_open: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NameSpace {
    #[default]
    Own,
    Host,
}

/// How far a key reaches, with the value that it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Container,
    /// Alone it stays within the container. It widens or narrows what another key gives of the host.
    Bounds,
    Host,
}

/// A key that is not at its default.
pub struct SetKey {
    pub name: &'static str,
    /// As a plan prints it. For a key that reaches beyond the container, no two values print alike.
    pub value: String,
    pub reach: Reach,
}

fn listed(items: impl IntoIterator<Item: Display>) -> Option<String> {
    let items = joined(items.into_iter().map(|it| serde_json::json!(it.to_string())), ", ");
    (!items.is_empty()).then(|| format!("[{items}]"))
}

fn paired(entries: &BTreeMap<impl Display, impl Display>) -> Option<String> {
    listed(entries.iter().map(|(name, value)| format!("{name}={value}")))
}

impl Sandbox {
    pub fn set_keys(&self) -> impl Iterator<Item = SetKey> + use<> {
        use Reach::{Bounds, Container, Host};
        // No `..`, so that a new key does not compile until its reach has been thought about.
        let Self {
            working_dir,
            hostname,
            shm_size,
            ulimits,
            tmpfs,
            read_only,
            sysctls,
            cap_add,
            cap_drop,
            devices,
            gpus,
            privileged,
            security_opt,
            group_add,
            extra_hosts,
            dns,
            pid,
            network_mode,
            tty,
            stdin_open,
        } = self;
        let flag = |is_set: &bool| is_set.then(|| true.to_string());
        let shared = |space: &NameSpace| (*space == NameSpace::Host).then(|| "host".to_owned());
        let host_if = |reaches_host, otherwise| if reaches_host { Host } else { otherwise };
        let is_raised = ulimits.iter().any(|(name, limit)| limit.is_raised(name));
        let tunes_host = sysctls.keys().any(Sysctl::may_reach_host);
        let adds_rights = !cap_add.iter().all(Capability::is_dockers_default);
        let unconfines = security_opt.iter().any(SecurityOption::may_unconfine);
        let keys = [
            ("working_dir", working_dir.as_ref().map(ToString::to_string), Container),
            ("hostname", hostname.as_ref().map(ToString::to_string), Container),
            // This and `tmpfs` are memory, which counts against `limits.memory`.
            ("shm_size", shm_size.map(|size| size.to_string()), Container),
            ("ulimits", paired(ulimits), host_if(is_raised, Container)),
            ("tmpfs", listed(tmpfs.iter().map(|(at, options)| options.after(at))), Container),
            ("read_only", flag(read_only), Container),
            ("sysctls", paired(sysctls), host_if(tunes_host, Container)),
            ("cap_add", listed(cap_add), host_if(adds_rights, Bounds)),
            ("cap_drop", listed(cap_drop), Bounds),
            ("devices", listed(devices), Host),
            ("gpus", (!gpus.is_empty()).then(|| joined(gpus, "; ")), Host),
            ("privileged", flag(privileged), Host),
            ("security_opt", listed(security_opt), host_if(unconfines, Bounds)),
            ("group_add", listed(group_add), Bounds),
            ("extra_hosts", listed(extra_hosts), Container),
            ("dns", listed(dns), Container),
            ("pid", shared(pid), Host),
            ("network_mode", shared(network_mode), Host),
            ("tty", flag(tty), Container),
            ("stdin_open", flag(stdin_open), Container),
        ];
        keys.into_iter()
            .filter_map(|(name, value, reach)| Some(SetKey { name, value: value?, reach }))
    }

    pub(crate) fn check(&self) -> Result<(), BrokenRule> {
        for (key, count) in [
            ("tmpfs", self.tmpfs.len()),
            ("sysctls", self.sysctls.len()),
            ("devices", self.devices.len()),
            ("gpus", self.gpus.len()),
            ("security_opt", self.security_opt.len()),
            ("group_add", self.group_add.len()),
            ("extra_hosts", self.extra_hosts.len()),
            ("dns", self.dns.len()),
        ] {
            require(count <= MAX_ENTRIES, key, format_args!("the limit is {MAX_ENTRIES}"))?;
        }
        // To Docker, 0 is its default.
        require(self.shm_size != Some(Size(0)), "shm_size", "it must be more than 0")?;
        self.ulimits.iter().try_for_each(|(name, limit)| limit.check(name))?;
        self.tmpfs.keys().try_for_each(|at| at.check(true, "tmpfs"))?;
        self.gpus.iter().try_for_each(GpuRequest::check)?;
        for name in self.sysctls.keys().filter(|name| name.is_of_network()) {
            require(
                self.network_mode == NameSpace::Own,
                "sysctls",
                format_args!("on the host's network, {name} is the host's own; set it there"),
            )?;
        }
        Ok(())
    }
}

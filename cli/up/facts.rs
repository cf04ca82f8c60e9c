//! What a host says of itself, and whether that will do.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;
use shared::api::status::NodeState;
use shared::base::ids::{FleetId, FleetName, NodeId, NodeName};
use shared::wire::mesh::MeshNetwork;
use shared::wire::node::NodeRole;

use crate::host::address::is_inner;
use crate::package::Release;

pub const PROBE: &str = include_str!("probe.sh");
const OLDEST_KERNEL: Release = Release(5, 3);
const OLDEST_SYSTEMD: Release = Release(249, 0);
const OLDEST_HAPROXY: Release = Release(2, 6);
/// For the package, its copy, and what it depends on.
const LEAST_FREE_MIB: u64 = 512;
const LARGEST_SKEW_SECONDS: u64 = 3600;

pub struct Facts {
    pub system: String,
    pub host_name: String,
    /// Equal only for two names of one host.
    pub boot: String,
    /// `None` without apt.
    pub architecture: Option<String>,
    kernel: Option<Release>,
    systemd: Option<Release>,
    pub glibc: Option<Release>,
    /// From a package, or as a unit of the user's own.
    pub has_haproxy: bool,
    /// The newest that it has, or that apt is known to offer.
    haproxy: Option<Release>,
    free_mib: Option<u64>,
    /// From this machine's clock.
    skew_seconds: u64,
    pub missing_packages: Vec<String>,
    pub addresses: Vec<IpAddr>,
    /// The TCP ports that are taken, each with its program if that is known.
    pub listeners: BTreeMap<u16, String>,
    /// ufw is on, and has no rule for the agent's port.
    pub has_closed_ufw: bool,
    pub version: Option<String>,
    pub has_first_release: bool,
    pub is_half_installed: bool,
    /// `up` has started `init` there, and has not seen it end.
    pub has_begun_init: bool,
    pub membership: Option<Membership>,
    /// The error says why a coordinator that is set up there gave no status.
    pub coordinator: Option<Result<Coordinator, String>>,
    /// Where SSH arrived, as the host sees it.
    pub reached_at: Option<SocketAddr>,
    /// The same, as this machine sees it.
    pub dialled: Option<SocketAddr>,
}

pub struct Membership {
    pub fleet: FleetId,
    pub node: NodeId,
    pub is_removed: bool,
    pub is_enabled: bool,
}

pub struct Coordinator {
    /// Where other hosts call it.
    pub address: SocketAddr,
    pub status: FleetStatus,
}

/// The part of a status that every version gives alike.
#[derive(Deserialize)]
pub struct FleetStatus {
    pub fleet: FleetId,
    pub fleet_name: Option<FleetName>,
    leader: Option<NodeName>,
    #[serde(default)]
    pub coordinators: Vec<NamedCoordinator>,
    pub nodes: Vec<FleetNode>,
    pub mesh: Option<MeshNetwork>,
}

impl FleetStatus {
    pub fn is_led_from(&self, addresses: &[IpAddr]) -> bool {
        let leader = self.coordinators.iter().find(|it| Some(&it.name) == self.leader.as_ref());
        leader.is_some_and(|it| addresses.contains(&it.address.ip()))
    }
}

#[derive(Deserialize)]
pub struct NamedCoordinator {
    pub name: NodeName,
    pub address: SocketAddr,
}

#[derive(Deserialize)]
pub struct FleetNode {
    pub id: NodeId,
    pub name: NodeName,
    pub state: NodeState,
    pub roles: Vec<NodeRole>,
}

struct Lines<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Lines<'a> {
    fn all(&self, key: &str) -> impl Iterator<Item = &'a str> {
        let own =
            self.0.iter().filter(move |(its_key, value)| *its_key == key && !value.is_empty());
        own.map(|(_, value)| *value)
    }

    fn text(&self, key: &str) -> Option<&'a str> {
        self.all(key).next()
    }

    fn parsed<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }

    fn release(&self, key: &str) -> Option<Release> {
        Release::of(self.text(key)?)
    }

    fn membership(&self) -> Option<Membership> {
        Some(Membership {
            fleet: self.parsed("member_fleet")?,
            node: self.parsed("member_node")?,
            is_removed: self.parsed("member_removed")?,
            is_enabled: self.text("agent_is_enabled").is_some(),
        })
    }

    fn coordinator(&self) -> Result<Coordinator, String> {
        let json = self.text("status").ok_or("the package is not installed")?;
        let status = serde_json::from_str(json).map_err(|error| {
            let answer: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
            answer["error"]["message"].as_str().map_or(error.to_string(), Into::into)
        })?;
        let usual = coordinator::Settings::default();
        let address =
            self.parsed("coordinator_public_address").or(self.parsed("coordinator_address"));
        let port = self.parsed("coordinator_port").unwrap_or(usual.port);
        Ok(Coordinator { address: SocketAddr::new(address.unwrap_or(usual.address), port), status })
    }
}

impl Facts {
    /// `now` is in seconds since 1970.
    pub fn read(printed: &str, now: u64) -> Self {
        let lines = Lines(printed.lines().filter_map(|line| line.split_once('=')).collect());
        let text = |key| lines.text(key).map(str::to_owned);
        let addresses = lines.all("address").filter_map(|it| it.split_once(' '));
        let listener = |it: &str| {
            let (port, program) = it.split_once(' ').unwrap_or((it, ""));
            Some((port.parse().ok()?, program.to_owned()))
        };
        Self {
            system: text("system").unwrap_or_else(|| "an unknown system".into()),
            host_name: text("host_name").unwrap_or_default(),
            boot: text("boot").unwrap_or_default(),
            architecture: text("architecture"),
            kernel: lines.release("kernel"),
            systemd: lines.text("systemd").and_then(|it| Release::of(it.split(' ').next()?)),
            glibc: lines.release("glibc"),
            has_haproxy: lines.text("haproxy").or(lines.text("has_haproxy_unit")).is_some(),
            haproxy: lines.release("haproxy").max(lines.release("haproxy_candidate")),
            free_mib: lines.parsed("free_kib").map(|kib: u64| kib >> 10),
            skew_seconds: lines.parsed("time").map_or(0, |time| now.abs_diff(time)),
            missing_packages: lines.all("missing").map(Into::into).collect(),
            addresses: (addresses.filter(|(interface, _)| !is_inner(interface)))
                .filter_map(|(_, address)| address.parse().ok())
                .collect(),
            listeners: lines.all("listener").filter_map(listener).collect(),
            has_closed_ufw: lines.text("has_closed_ufw").is_some(),
            version: text("tidewall").or(text("half_installed")),
            has_first_release: lines.text("tidewall").is_some() && lines.text("knows_up").is_none(),
            is_half_installed: lines.text("half_installed").is_some(),
            has_begun_init: lines.text("has_begun_init").is_some(),
            membership: lines.membership(),
            coordinator: lines.text("is_coordinator").map(|_| lines.coordinator()),
            reached_at: None,
            dialled: None,
        }
    }

    pub fn running_coordinator(&self) -> Option<&Coordinator> {
        self.coordinator.as_ref()?.as_ref().ok()
    }

    /// The one that it is a part of.
    pub fn fleet(&self) -> Option<FleetId> {
        let led = self.running_coordinator().map(|it| it.status.fleet);
        led.or(self.membership.as_ref().map(|it| it.fleet))
    }

    /// Whether the package could be installed, and would run.
    pub fn check_fit(&self) -> Result<(), String> {
        let Self { system, skew_seconds, .. } = self;
        let older = |found: Option<Release>, oldest| found.filter(|it| *it < oldest);
        let cause = if self.architecture.is_none() {
            format!("it runs {system}, which has no apt")
        } else if self.systemd.is_none() {
            "it was not booted with systemd".into()
        } else if let Some(Release(found, _)) = older(self.systemd, OLDEST_SYSTEMD) {
            format!("{system} has systemd {found}, and Tidewall needs {}", OLDEST_SYSTEMD.0)
        } else if let Some(found) = older(self.kernel, OLDEST_KERNEL) {
            format!("it runs Linux {found}, and Tidewall needs {OLDEST_KERNEL}")
        } else if let Some(found) = older(self.haproxy, OLDEST_HAPROXY) {
            format!(
                "{system} offers HAProxy {found}; give apt a source of {OLDEST_HAPROXY} or later"
            )
        } else if let Some(free) = self.free_mib.filter(|free| *free < LEAST_FREE_MIB) {
            format!("its disk has {free} MiB free, and installing needs {LEAST_FREE_MIB}")
        } else if *skew_seconds > LARGEST_SKEW_SECONDS {
            let minutes = skew_seconds / 60;
            format!("its clock and this machine's are {minutes} minutes apart; set the wrong one")
        } else {
            return Ok(());
        };
        Err(cause)
    }

    pub fn check_free(&self, port: u16, needed_by: &str) -> Result<(), String> {
        let Some(program) = self.listeners.get(&port) else { return Ok(()) };
        let program = if program.is_empty() { "another program" } else { program };
        Err(format!("{program} listens on port {port}, which {needed_by} needs"))
    }
}

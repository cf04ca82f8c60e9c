//! An agent's settings, and the facts about its host that follow from them.

use shared::wire::mesh::MeshFitness;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::{Deserialize, Deserializer};
use shared::base::ids::NodeName;
use shared::base::units::{Cpu, Period, PortRange, Resources, Size};
use shared::spec::settings::{Listen, ListenOverride};
use shared::wire::node::HostFacts;
use transport::http::address::is_private;

use crate::keeper::Keepers;

const COORDINATOR_PORT: u16 = 7400;

/// There is no `Debug`, because of the token.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub state_dir: PathBuf,
    pub coordinator: Option<String>,
    pub token: Option<String>,
    pub name: Option<NodeName>,
    pub address: Option<IpAddr>,
    /// The address that the node has had. With it, the node keeps its identity at `address`.
    pub moved_from: Option<IpAddr>,
    /// Where other nodes reach this host, if it does not have that address itself.
    pub public_address: Option<IpAddr>,
    pub port: u16,
    pub replica_ports: Option<PortRange>,
    #[serde(deserialize_with = "parsed")]
    pub cpu: Option<Cpu>,
    #[serde(deserialize_with = "parsed")]
    pub memory: Option<Size>,
    /// A version 2 control group that is delegated to the agent's user.
    pub cgroup: Option<PathBuf>,
    pub haproxy: Option<PathBuf>,
    /// Replaces the fleet's `[proxy] http` on this node.
    pub http: Option<Listen>,
    /// Confines its HTTPS and TCP listeners to 127.0.0.1, and adds this to their ports.
    pub loopback_offset: Option<u16>,
    /// The least time between two reloads.
    pub reload_interval: Period,
    /// How often the worker and the files are compared with the applied render.
    pub drift_interval: Period,
    /// Without it, the node is never rebooted.
    pub reboot: Option<RebootMethod>,
    pub reboot_required_file: PathBuf,
    /// The host is not this node's alone, so what else runs on it does not keep the node from deletion.
    pub shares_host: bool,
    /// Requests in a second, for each caller but a coordinator.
    pub request_rate: std::num::NonZeroU32,
    pub keepers: Keepers,
    pub docker_socket: PathBuf,
    /// How long an image that the agent got stays once nothing uses it.
    pub keep_images: Period,
}

fn parsed<'de, D: Deserializer<'de>, T: std::str::FromStr<Err: std::fmt::Display>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    String::deserialize(from)?.parse().map(Some).map_err(serde::de::Error::custom)
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/tidewall/agent".into(),
            coordinator: None,
            token: None,
            name: None,
            address: None,
            moved_from: None,
            public_address: None,
            port: 7401,
            replica_ports: None,
            cpu: None,
            memory: None,
            cgroup: None,
            haproxy: None,
            http: None,
            loopback_offset: None,
            reload_interval: Period::seconds(1),
            drift_interval: Period::seconds(10),
            reboot: None,
            reboot_required_file: "/run/reboot-required".into(),
            shares_host: false,
            request_rate: transport::http::limits::DEFAULT_RATE,
            docker_socket: crate::runtime::docker::DEFAULT_SOCKET.into(),
            keep_images: Period::seconds(3600),
            keepers: Keepers::Children,
        }
    }
}

impl Settings {
    /// As `host:port`.
    pub fn coordinator_address(&self) -> anyhow::Result<String> {
        let given = self.coordinator.as_deref().context("the setting `coordinator` is missing")?;
        Ok(match given.parse::<IpAddr>() {
            Ok(address) => SocketAddr::new(address, COORDINATOR_PORT).to_string(),
            Err(_) if given.contains(':') => given.to_owned(),
            Err(_) => format!("{given}:{COORDINATOR_PORT}"),
        })
    }

    pub fn replica_port_range(&self) -> anyhow::Result<PortRange> {
        Ok(self.replica_ports.map_or_else(|| PortRange::new(20_000, 29_999), Ok)?)
    }

    pub(crate) fn node_name(&self) -> anyhow::Result<NodeName> {
        let from_host = || {
            let name = nix::unistd::gethostname()?.to_string_lossy().to_lowercase();
            name.parse().context("the host's name will not do; set `name`")
        };
        self.name.clone().map_or_else(from_host, Ok)
    }

    /// `joined_with` is the address that the node has had until now.
    pub(crate) fn host_facts(&self, joined_with: Option<IpAddr>) -> anyhow::Result<HostFacts> {
        let address =
            self.address.or(joined_with).map_or_else(|| self.address_towards_coordinator(), Ok)?;
        if let Some(public) = self.public_address {
            ensure!(
                !(public.is_unspecified() || public.is_loopback() || public.is_multicast()),
                "`public_address` {public} is not one at which another host could reach this one"
            );
        }
        let port_range = self.replica_port_range()?;
        ensure!(
            !port_range.ports().contains(&self.port),
            "`port` {} is within `replica_ports`",
            self.port
        );
        let cpu = match self.cpu {
            Some(cpu) => cpu,
            None => Cpu(1000 * std::thread::available_parallelism()?.get() as u64),
        };
        let memory = match self.memory {
            Some(memory) => memory,
            None => Size(nix::sys::sysinfo::sysinfo()?.ram_total()),
        };
        Ok(HostFacts {
            address: SocketAddr::new(address, self.port),
            capacity: Resources { cpu, memory },
            port_range,
            listen: ListenOverride { http: self.http, loopback_offset: self.loopback_offset },
        })
    }

    pub(crate) fn mesh_fitness(&self, address: IpAddr) -> MeshFitness {
        match crate::mesh::unfitness(address) {
            Some(why) => MeshFitness::Unable(why),
            None if self.address.is_none() && !is_private(address) => MeshFitness::Needed,
            None => MeshFitness::Able,
        }
    }

    /// Connecting a UDP socket picks a source address without sending anything.
    fn address_towards_coordinator(&self) -> anyhow::Result<IpAddr> {
        let name = self.coordinator_address()?;
        let target = name.to_socket_addrs().ok().and_then(|mut found| found.next());
        let target = target.with_context(|| format!("cannot resolve the coordinator {name}"))?;
        let any: IpAddr = if target.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(target).with_context(|| format!("no route to the coordinator {name}"))?;
        let address = socket.local_addr()?.ip();
        ensure!(
            is_private(address) || crate::mesh::unfitness(address).is_none(),
            "this host reaches the coordinator from the public address {address}, and without a mesh, traffic to \
             replicas is not encrypted. Use a private network, or insist with --address"
        );
        Ok(address)
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(
    untagged,
    expecting = "a command such as [\"systemctl\", \"reboot\"], or \"restart-processes\""
)]
pub enum RebootMethod {
    Command(Vec<String>),
    Simulated(SimulatedReboot),
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SimulatedReboot {
    /// The agent stops all that it runs and ends, for whatever supervises it to start it again.
    RestartProcesses,
}

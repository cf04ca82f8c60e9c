//! Nodes, and the volumes on them.

use shared::base::address::is_private;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::ids::PortName;
use shared::base::ids::{NodeId, NodeName, ProjectName, ServiceName};
use shared::base::units::{Period, Timestamp};
use shared::spec::service::{Count, RunSpec};
use shared::spec::volume::{HostPath, VolumeId};
use shared::wire::node::{Feature, Grant, HostFacts, HostReport, NodeRole};

use super::{MeshMember, Plane, Service};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: NodeName,
    /// The digest of its public key, by which a repeated join is recognised.
    pub key: Digest,
    pub grant: Grant,
    pub host: HostFacts,
    pub lifecycle: Lifecycle,
    pub duty: Duty,
    pub admission: Admission,
    pub joined_at: Timestamp,
    /// As its agent last reported them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub features: BTreeSet<Feature>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_ipv6: bool,
    /// Empty for a host that has no firewall.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub firewall_sources: BTreeSet<std::net::IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<MeshMember>,
}

/// What a node may run. Each step also forbids what those before it do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    #[default]
    Open,
    /// It gets no new slots.
    Cordoned,
    /// Persistent slots are stopped where they are, unless they are global.
    PersistentStopped,
    /// Global slots are stopped too.
    Emptied,
}

impl Admission {
    pub fn stops(self, service: &Service) -> bool {
        match service.count {
            Count::Global => self == Self::Emptied,
            Count::Fixed(_) => service.is_tied() && self >= Self::PersistentStopped,
        }
    }
}

/// A node that has been removed. If it ever calls again, it is told to stop everything.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    pub id: NodeId,
    pub name: NodeName,
    pub at: Timestamp,
}

/// It is recorded with the first replica that uses it, and ties that slot to the node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub node: NodeId,
    pub host_path: Option<HostPath>,
    pub purging: bool,
    /// Which of its folders on the node it is. Each migration makes a new one.
    pub folder: u32,
    /// For one that has been renamed, what its node knows it as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<VolumeId>,
    /// Its data has this name too. The record goes once nothing needs the old one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<VolumeId>,
    /// The project of its service, once that has been removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_by: Option<ProjectName>,
}

impl Volume {
    pub fn new(id: VolumeId, node: NodeId, folder: u32) -> Self {
        let (host_path, origin, renamed_to, left_by) = Default::default();
        Self { id, node, folder, purging: false, host_path, origin, renamed_to, left_by }
    }

    pub fn stored_as(&self) -> VolumeId {
        self.origin.clone().unwrap_or_else(|| self.id.in_folder(self.folder))
    }
}

/// Whether an edge asks for traffic.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Duty {
    #[default]
    InService,
    OutOfService,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    /// A plan counts on it, and a provider has been asked for it. The next host of its group to join
    /// takes its place.
    Expected,
    /// It has a certificate, but its agent has never answered.
    Joining,
    Ready,
    /// It is drained, and its provider is to terminate it. It never serves again.
    Leaving,
}

impl Node {
    /// Where its agent takes orders. That is outside the mesh if it can be, so that a broken tunnel can be mended.
    pub fn control_address(&self) -> SocketAddr {
        let translated = self.mesh.as_ref().filter(|it| it.translated_to.is_some());
        let ip = translated.map(|it| it.public_address.unwrap_or(it.address.into()));
        SocketAddr::new(ip.unwrap_or(self.host_ip()), self.host.address.port())
    }

    pub fn host_ip(&self) -> IpAddr {
        self.host.address.ip()
    }

    pub fn mesh_ip(&self) -> Option<IpAddr> {
        self.mesh.as_ref().map(|it| it.address.into())
    }

    pub fn ip_on(&self, plane: Plane) -> IpAddr {
        self.mesh_ip().filter(|_| plane == Plane::Mesh).unwrap_or(self.host_ip())
    }

    /// Nothing can call it first.
    pub fn is_behind_nat(&self) -> bool {
        self.mesh
            .as_ref()
            .is_some_and(|it| it.translated_to.is_some() && it.public_address.is_none())
    }

    /// One that is behind NAT, and across the internet, does not reach a private address either.
    fn can_call(&self, other: &Self) -> bool {
        let source = self.mesh.as_ref().and_then(|it| it.translated_to);
        let is_far = source.is_some_and(|it| !is_private(it));
        other.mesh.is_none()
            || other.mesh_endpoint().is_some_and(|it| !(is_far && is_private(it.ip())))
    }

    /// A tunnel needs only one end to call the other.
    pub fn can_reach(&self, other: &Self) -> bool {
        self.id == other.id || self.can_call(other) || other.can_call(self)
    }

    /// Where its WireGuard is called. That has the number of the agent's port, for UDP.
    pub fn mesh_endpoint(&self) -> Option<SocketAddr> {
        let ip = self.mesh.as_ref()?.public_address.unwrap_or(self.host_ip());
        (!self.is_behind_nat()).then(|| SocketAddr::new(ip, self.host.address.port()))
    }

    /// A clock that has been set back far must not keep it new until the clock has caught up.
    pub fn is_newer_than(&self, age: Period, now: Timestamp) -> bool {
        now.since(self.joined_at).max(self.joined_at.since(now)) < age
    }

    /// Whether the record says what the node's agent does.
    pub fn agrees_with(&self, host: &HostReport) -> bool {
        (&self.features, self.has_ipv6, &self.firewall_sources)
            == (&host.features, host.has_ipv6, &host.firewall_sources)
    }

    pub fn has_role(&self, role: NodeRole) -> bool {
        self.grant.roles.contains(&role)
    }
}

/// Where the replicas of one node reach one service. It stays the same while any of them uses it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalPort {
    pub node: NodeId,
    pub service: ServiceName,
    pub port: u16,
    /// Where containers reach it, on a node whose own address is loopback.
    pub gateway: Option<IpAddr>,
    /// `port` leads to the service's main one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub further_ports: BTreeMap<PortName, u16>,
    #[serde(default, skip_serializing_if = "Plane::is_host")]
    pub plane: Plane,
}

impl LocalPort {
    /// Each with the name of the port that it leads to. The main one is first.
    pub fn ports(&self) -> impl Iterator<Item = (Option<&PortName>, u16)> {
        let further = self.further_ports.iter().map(|(name, port)| (Some(name), *port));
        [(None, self.port)].into_iter().chain(further)
    }

    pub fn listeners(&self, node: &Node, port: u16) -> Vec<SocketAddr> {
        let addresses = [node.ip_on(self.plane)].into_iter().chain(self.gateway);
        addresses.map(|ip| SocketAddr::new(ip, port)).collect()
    }

    pub fn address_for(&self, node: &Node, run: &RunSpec) -> SocketAddr {
        let gateway = self.gateway.filter(|_| run.is_on_bridge());
        SocketAddr::new(gateway.unwrap_or(node.ip_on(self.plane)), self.port)
    }
}

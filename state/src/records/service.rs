//! Services and their replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::api::plan::{Mode, Move};
use shared::base::digest::Digest;
use shared::base::ids::PortName;
use shared::base::ids::{
    NodeId, NodeName, OperationId, ProjectName, ReplicaId, Revision, ServiceName, Slot,
};
use shared::base::proxy_text::Token;
use shared::base::units::Resources;
use shared::haproxy::names::ServicePort;
use shared::spec::port::Port;
use shared::spec::route::Route;
use shared::spec::service::{Count, RunSpec, ServiceSpec};
use shared::spec::volume::VolumeId;
use shared::wire::node::NodeRole;
use shared::wire::replica::Origin;

use super::{Node, ProxyServer};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub project: ProjectName,
    pub revision: Revision,
    pub spec: Arc<ServiceSpec>,
    /// The file's count, unless `scale` has set another since it last changed.
    pub count: Count,
    /// Replicas of any other revision are outdated.
    pub run_revision: Revision,
    /// What outdated replicas still run.
    pub older_runs: Vec<(Revision, Arc<RunSpec>)>,
    /// In order of slot.
    pub slots: Vec<Assignment>,
    /// The routes that proxies serve. They follow the spec once its replicas are ready for them.
    pub published: Vec<Route>,
    /// The external servers that have been serving. They follow the spec together with the routes.
    pub published_externals: Vec<ProxyServer>,
    /// The replicas' weight until then, if the spec's is 0.
    pub published_weight: u16,
    pub leaving: bool,
    /// For each slot that has ever moved, its last move.
    pub arrivals: BTreeMap<Slot, Arrival>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    pub from: NodeName,
    pub to: NodeId,
    /// `None` if its node was lost or removed.
    pub operation: Option<(OperationId, Mode)>,
}

impl Service {
    pub fn name(&self) -> &ServiceName {
        &self.spec.name
    }

    pub fn run_of(&self, revision: Revision) -> &Arc<RunSpec> {
        let older = self.older_runs.iter().find(|(older, _)| *older == revision);
        older.map_or(&self.spec.run, |(_, run)| run)
    }

    pub fn home_of(&self, slot: Slot) -> Option<NodeId> {
        let at = self.slots.binary_search_by_key(&slot, |assignment| assignment.slot).ok()?;
        Some(self.slots[at].node)
    }

    /// The one that the slot's next replica runs, and the node that needs it.
    pub fn upcoming_artifact(&self, slot: Slot) -> Option<(NodeId, Digest)> {
        let artifact = self.spec.run.artifact.filter(|_| self.spec.run.container.is_none())?;
        Some((self.home_of(slot)?, artifact.digest))
    }

    /// Binds a slot that it has to another node.
    pub fn rehome(&mut self, slot: Slot, node: NodeId) {
        if let Ok(at) = self.slots.binary_search_by_key(&slot, |assignment| assignment.slot) {
            self.slots[at].node = node;
        }
    }

    /// Whether its slots leave their node only by a migration: its own, or that of a volume that it borrows.
    pub fn is_tied(&self) -> bool {
        self.spec.run.persistent || !self.spec.run.borrowed.is_empty()
    }

    /// Those of every revision that runs, by name. The wanted revision's win.
    pub fn further_ports(&self) -> BTreeMap<&PortName, &Port> {
        self.runs().flat_map(|run| run.ports.further()).map(|it| (&it.name, it)).collect()
    }

    pub fn further_backends(&self) -> impl Iterator<Item = Token> {
        let names = self.further_ports().into_keys().cloned();
        names.map(|it| ServicePort { service: self.name().clone(), port: Some(it) }.backend_name())
    }

    /// Whether a plan, or the loss of a node, can put one of its slots elsewhere.
    pub fn can_move(&self) -> bool {
        self.count != Count::Global && !self.is_tied()
    }

    pub fn has_standby(&self) -> bool {
        self.spec.copies.standby.is_some()
    }

    /// Whether a plain drain puts its slots elsewhere.
    pub fn moves_in_a_drain(&self) -> bool {
        self.can_move() || self.has_standby()
    }

    /// The one that is wanted, and those that replicas still have.
    pub fn runs(&self) -> impl Iterator<Item = &Arc<RunSpec>> {
        self.older_runs.iter().map(|(_, run)| run).chain([&self.spec.run])
    }

    pub fn permits(&self, node: &Node) -> bool {
        self.spec.placement.permits(&node.name, &node.grant.labels)
    }

    /// Whether it is a job whose runs may come to the node.
    pub fn may_run_on(&self, node: &Node) -> bool {
        self.spec.job.is_some()
            && !self.leaving
            && node.has_role(NodeRole::Worker)
            && self.permits(node)
    }

    pub fn volumes_of(&self, slot: Slot) -> impl Iterator<Item = VolumeId> {
        let names = self.spec.run.volumes.keys();
        names.map(move |name| VolumeId {
            service: self.name().clone(),
            slot,
            name: name.clone(),
            copy: None,
        })
    }

    /// On the edges.
    pub fn has_backend(&self) -> bool {
        !(self.spec.routes.is_empty() && self.published.is_empty())
    }

    /// The service once its routes, external servers and weights have switched to its spec's.
    #[must_use]
    pub fn switched(&self) -> Self {
        let mut service = self.clone();
        if self.leaving {
            service.published.clear();
        } else {
            service.published.clone_from(&self.spec.routes);
            service.published_externals =
                ProxyServer::externals(&self.spec, &self.published_externals);
            service.published_weight = self.spec.traffic.weight;
        }
        service
    }

    /// Whether external servers that are to take over its traffic have yet to be proven.
    pub fn awaits_externals(&self) -> bool {
        let proven = |wanted: &ProxyServer| {
            self.published_externals.iter().any(|old| old.name == wanted.name)
        };
        !self.leaving && !ProxyServer::externals(&self.spec, &[]).iter().all(proven)
    }

    /// Takes over from `old` what belongs to the running service and not to its definition.
    #[must_use]
    pub fn succeeding(mut self, old: &Self) -> Self {
        self.published.clone_from(&old.published);
        self.published_externals.clone_from(&old.published_externals);
        self.published_weight = old.published_weight;
        self.arrivals.clone_from(&old.arrivals);
        self.older_runs.clone_from(&old.older_runs);
        self.older_runs.push((old.run_revision, old.spec.run.clone()));
        self.older_runs.retain(|(revision, _)| *revision != self.run_revision);
        self
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    pub id: ReplicaId,
    pub service: ServiceName,
    pub slot: Slot,
    pub node: NodeId,
    pub port: Option<u16>,
    pub revision: Revision,
    pub reserve: Resources,
    /// Fixed at its start, so that editing a route cannot fail a check that it has been passing.
    pub origin: Origin,
    pub phase: Phase,
    /// Whether any proxy may know it.
    pub exposed: bool,
    /// Whether those can only be local proxies.
    pub internal_only: bool,
    /// How often it failed before it was first ready.
    pub failed_starts: u32,
    /// The process that was last ready has ended, so whatever has its port is no last resort.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_exited: bool,
    /// The stuck process that its node is to restart, until the replica is ready again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_pid: Option<u32>,
    /// A process whose connections to a service in `restart_with` are closed, until another serves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stale_pid: Option<u32>,
    /// Nodes that were lost while their proxies knew its port.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lost_callers: BTreeSet<NodeId>,
    /// The operation that started it, which fails if it does.
    pub operation: Option<OperationId>,
    /// On its node, as `port` is.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub further_ports: BTreeMap<PortName, u16>,
    #[serde(default, skip_serializing_if = "super::Plane::is_host")]
    pub plane: super::Plane,
}

impl Replica {
    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.port.into_iter().chain(self.further_ports.values().copied())
    }

    /// The stale process, once its node may restart it.
    pub fn drained_stale_pid(&self) -> Option<u32> {
        self.stale_pid.filter(|_| self.phase == Phase::Starting && self.restart_pid.is_some())
    }

    pub fn listen(&self, node: &Node) -> Option<SocketAddr> {
        self.port.map(|port| SocketAddr::new(node.ip_on(self.plane), port))
    }
}

/// Where a replica is in the handover.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Starting,
    /// In the render, but not yet confirmed by every proxy.
    Routing,
    Serving,
    /// Sick, and disabled in the render until it recovers.
    Benched,
    /// Stuck or stale, and out of the render until every proxy has drained it. Then it starts again in place.
    Restarting,
    /// Out of the render, and running until every proxy has drained it.
    Withdrawn,
    Stopping,
    /// Its process is gone, but a proxy may still route to its port.
    Gone,
}

impl Phase {
    pub fn is_rendered(self) -> bool {
        matches!(self, Self::Routing | Self::Serving | Self::Benched)
    }

    pub fn is_wanted_on_node(self) -> bool {
        !matches!(self, Self::Stopping | Self::Gone)
    }

    pub fn is_retiring(self) -> bool {
        matches!(self, Self::Withdrawn | Self::Stopping | Self::Gone)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Assignment {
    pub slot: Slot,
    pub node: NodeId,
}

impl Service {
    /// Binds the slot to the move's destination, if it has one, and notes why.
    pub fn take_move(&mut self, moved: &Move, operation: Option<(OperationId, Mode)>) {
        let Some(to) = moved.to_id else { return };
        self.rehome(moved.slot, to);
        self.arrivals.insert(moved.slot, Arrival { from: moved.from.clone(), to, operation });
    }
}

//! Made-up hosts: a worker runs the real supervisor over imagined processes, and an edge only
//! remembers which servers it can reach.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use agent::supervisor::Supervisor;
use shared::ids::{BootId, ReplicaId};
use shared::proxy::op::{Capabilities, ServerRef};
use shared::proxy::render::Render;
use shared::units::{Moment, Resources};
use shared::wire::Fence;
use shared::wire::node::{HostReport, NodeReport, ReportVersion};
use shared::wire::proxy::{
    ApplyRequest, Basis, Hold, Lingering, ProxyReport, Traffic, Unrouted, WorkerId,
};
use shared::wire::replica::WantedReplica;

pub struct Process {
    pub replica: Arc<WantedReplica>,
    pub reserve: Resources,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Admitting,
    Routed,
    Disabled,
    Draining,
}

#[derive(Default)]
pub struct Edge {
    pub render: Option<Arc<Render>>,
    fence: Option<Fence>,
    /// It has once had no server left to admit. One that has just joined gets no traffic before.
    pub is_warm: bool,
    pub servers: BTreeMap<ServerRef, (SocketAddr, Reach)>,
}

impl Edge {
    /// Returns the servers whose admission or drain has begun, or `None` for a stale request.
    pub fn apply(&mut self, request: ApplyRequest) -> Option<Vec<ServerRef>> {
        if request.fence.admit(self.fence).is_err() || request.basis != self.report().basis {
            return None;
        }
        let render = Arc::new(request.render.receive(self.render.as_deref()).unwrap());
        let before = std::mem::take(&mut self.servers);
        self.servers.extend(
            before.iter().map(|(at, (address, _))| (at.clone(), (*address, Reach::Draining))),
        );
        for (backend, servers) in render.backends().map(|(name, backend)| (name, &backend.servers))
        {
            for (name, server) in servers {
                let at = ServerRef { backend: backend.clone(), server: name.clone() };
                let reach = match before.get(&at) {
                    _ if !server.enabled => Reach::Disabled,
                    Some((_, Reach::Routed)) => Reach::Routed,
                    _ => Reach::Admitting,
                };
                self.servers.insert(at, (server.address, reach));
            }
        }
        (self.render, self.fence) = (Some(render), Some(request.fence));
        self.note_warmth();
        Some(
            self.servers
                .iter()
                .filter(|(at, now)| before.get(at) != Some(now))
                .map(|(at, _)| at.clone())
                .collect(),
        )
    }

    pub fn settle(&mut self, at: &ServerRef) {
        match self.servers.get_mut(at) {
            Some((_, reach @ Reach::Admitting)) => *reach = Reach::Routed,
            Some((_, Reach::Draining)) => drop(self.servers.remove(at)),
            _ => {}
        }
        self.note_warmth();
    }

    fn note_warmth(&mut self) {
        self.is_warm |= self.servers.values().all(|(_, reach)| *reach != Reach::Admitting);
    }

    fn report(&self) -> ProxyReport {
        let those = |wanted| {
            self.servers
                .iter()
                .filter(move |(_, (_, reach))| *reach == wanted)
                .map(|(at, _)| at.clone())
        };
        let applied = self.render.as_ref().map(|render| render.id());
        let worker = applied.map(|_| WorkerId { pid: 1, started: String::new() });
        ProxyReport {
            basis: Basis { applied, worker_ops: applied, worker },
            acknowledged: self.fence,
            capabilities: Capabilities::of("3.4".parse().unwrap()),
            inventory: self.render.as_ref().map(|render| render.inventory()).unwrap_or_default(),
            unrouted: those(Reach::Admitting)
                .map(|at| Unrouted { at, why: String::new() })
                .collect(),
            lingering: those(Reach::Draining)
                .map(|at| Lingering { at, hold: Hold::InFlight { count: 1 } })
                .collect(),
            traffic: self
                .render
                .as_ref()
                .and_then(|render| render.out_of_service())
                .map(|_| Traffic::Ceased),
            ..ProxyReport::default()
        }
    }
}

#[derive(Default)]
pub struct Host {
    pub supervisor: Supervisor,
    pub processes: BTreeMap<ReplicaId, Process>,
    pub edge: Option<Edge>,
    pub deposit: Option<shared::recovery::Deposit>,
    pub name: String,
    pub facts: HostReport,
    pub reboot_count: usize,
    pub was_cut_off: bool,
    pub is_cut_off: bool,
    pub heard_at: Moment,
    sequence: u64,
}

impl Host {
    pub fn report(&mut self) -> NodeReport {
        self.sequence += 1;
        NodeReport {
            gauges: Default::default(),
            version: ReportVersion { boot: BootId::from_bits(1), sequence: self.sequence },
            agent_version: String::new(),
            workloads: self.supervisor.report(),
            proxy: self.edge.as_ref().map(Edge::report),
            host: self.facts.clone(),
        }
    }
}

//! A made-up HAProxy, which only remembers where it listens and which servers it can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use shared::ids::{ReplicaId, ServiceName};
use shared::proxy::op::{Capabilities, ServerRef};
use shared::proxy::render::{CORE_STEM, Render};
use shared::proxy::{BACKEND_PREFIX, Token};
use shared::units::Moment;
use shared::wire::proxy::{
    ApplyRequest, Basis, Hold, Lingering, ProxyReport, Traffic, Unrouted, WorkerId,
};
use shared::wire::workload::Gauge;
use shared::wire::{Fence, Problem, ProblemCode};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Admitting,
    Routed,
    Disabled,
    Draining { since: Moment },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Server {
    pub replica: ReplicaId,
    pub address: SocketAddr,
    pub reach: Reach,
}

#[derive(Default)]
pub struct Proxy {
    pub render: Option<Arc<Render>>,
    fence: Option<Fence>,
    highest_fence: Option<Fence>,
    /// It has once had no server left to admit. One that has just joined gets no traffic before.
    pub is_warm: bool,
    pub servers: BTreeMap<ServerRef, Server>,
    /// Each listener for calls, with its backend.
    pub calls: BTreeMap<SocketAddr, Token>,
    /// The backends that have had a routed server since they were added.
    pub proven: BTreeSet<Token>,
    pub gauges: BTreeMap<ReplicaId, Gauge>,
}

pub fn service_of(backend: &str) -> ServiceName {
    backend.strip_prefix(BACKEND_PREFIX).unwrap().parse().unwrap()
}

fn calls_in(render: &Render) -> BTreeMap<SocketAddr, Token> {
    let text = render.files()[format!("{CORE_STEM}.cfg").as_str()].text();
    let call = |section: &str| {
        let after = |keyword| section.split(keyword).nth(1).unwrap().lines().next().unwrap();
        (after("  bind ").parse().unwrap(), after("  default_backend ").parse().unwrap())
    };
    text.split("frontend call-").skip(1).map(call).collect()
}

impl Proxy {
    /// Returns the servers whose admission or drain has begun.
    pub fn apply(
        &mut self,
        request: ApplyRequest,
        now: Moment,
    ) -> Result<Vec<(ServerRef, Reach)>, Problem> {
        request.fence.admit(self.highest_fence)?;
        if request.basis != self.basis() {
            return Err(Problem::new(ProblemCode::StaleBaseline, "stale"));
        }
        (self.fence, self.highest_fence) = (Some(request.fence), Some(request.fence));
        if self.basis().applied == Some(request.render.id) {
            return Ok(Vec::new());
        }
        let render = Arc::new(request.render.receive(self.render.as_deref()).unwrap());
        let before = self.servers.clone();
        for server in self.servers.values_mut() {
            if !matches!(server.reach, Reach::Draining { .. }) {
                server.reach = Reach::Draining { since: now };
            }
        }
        for (backend, servers) in render.backends().map(|(name, it)| (name, &it.servers)) {
            for (name, server) in servers {
                let at = ServerRef { backend: backend.clone(), server: name.clone() };
                let reach = match before.get(&at).map(|old| old.reach) {
                    _ if !server.enabled => Reach::Disabled,
                    Some(Reach::Routed) => Reach::Routed,
                    _ => Reach::Admitting,
                };
                let replica = name.as_str().parse().unwrap();
                self.servers.insert(at, Server { replica, address: server.address, reach });
            }
        }
        self.proven.retain(|backend| render.backend(backend.as_str()).is_some());
        (self.calls, self.render) = (calls_in(&render), Some(render));
        self.note_warmth();
        let changed = self.servers.iter().filter(|(at, server)| before.get(at) != Some(server));
        Ok(changed.map(|(at, server)| (at.clone(), server.reach)).collect())
    }

    /// For a local proxy whose last user has gone.
    pub fn retire(&mut self, fence: Fence) {
        if fence.admit(self.highest_fence).is_ok() {
            *self = Self { highest_fence: Some(fence), ..Self::default() };
        }
    }

    /// Ends an admission or a drain, unless another has taken its place.
    pub fn settle(&mut self, at: &ServerRef, begun: Reach) {
        match self.servers.get_mut(at).filter(|server| server.reach == begun) {
            Some(Server { reach: reach @ Reach::Admitting, .. }) => {
                *reach = Reach::Routed;
                self.proven.insert(at.backend.clone());
            }
            Some(Server { reach: Reach::Draining { .. }, .. }) => drop(self.servers.remove(at)),
            _ => {}
        }
        self.note_warmth();
    }

    fn note_warmth(&mut self) {
        self.is_warm |= self.servers.values().all(|server| server.reach != Reach::Admitting);
    }

    fn basis(&self) -> Basis {
        let applied = self.render.as_ref().map(|render| render.id());
        let worker = applied.map(|_| WorkerId { pid: 1, started: String::new() });
        Basis { applied, worker_ops: applied, worker }
    }

    pub fn report(&self) -> ProxyReport {
        let those = |wanted: fn(Reach) -> bool| {
            self.servers.iter().filter(move |(_, it)| wanted(it.reach)).map(|(at, _)| at.clone())
        };
        let render = self.render.as_ref();
        ProxyReport {
            basis: self.basis(),
            acknowledged: self.fence,
            capabilities: Capabilities::of("3.4".parse().unwrap()),
            inventory: render.map(|render| render.inventory()).unwrap_or_default(),
            listeners: self.calls.keys().copied().collect(),
            unrouted: those(|reach| reach == Reach::Admitting)
                .map(|at| Unrouted { at, why: String::new() })
                .collect(),
            lingering: those(|reach| matches!(reach, Reach::Draining { .. }))
                .map(|at| Lingering { at, hold: Hold::InFlight { count: 1 } })
                .collect(),
            traffic: render.and_then(|render| render.out_of_service()).map(|_| Traffic::Ceased),
            ..ProxyReport::default()
        }
    }
}

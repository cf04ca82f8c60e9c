//! A made-up HAProxy with its driver: it takes renders by ops or by a reload, and reports what it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shared::base::digest::Digest;
use shared::base::ids::{ReplicaId, ServiceName};
use shared::base::proxy_text::Token;
use shared::base::units::Moment;
use shared::haproxy::names::ServicePort;
use shared::haproxy::op::{Capabilities, HaproxyVersion, ServerRef};
use shared::haproxy::render::Render;
use shared::wire::proxy::{
    ApplyMode, ApplyRequest, Basis, DrainState, Lingering, Outcome, ProxyReport, Traffic, Unrouted,
    WorkerId,
};
use shared::wire::workload::Gauge;
use shared::wire::{Fence, Problem, ProblemCode};

use crate::old_worker::OldWorker;
use crate::queues::Queues;
use crate::worker::{NEW, Reach, Server, Worker};

/// What a host has installed.
#[derive(Clone, Copy)]
pub struct Setup {
    pub version: HaproxyVersion,
    pub reload_interval: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self { version: NEW, reload_interval: Duration::from_secs(1) }
    }
}

#[derive(Default)]
pub struct Proxy {
    pub setup: Setup,
    /// The files in force.
    pub render: Option<Arc<Render>>,
    fence: Option<Fence>,
    highest_fence: Option<Fence>,
    pub worker: Option<Worker>,
    pub old_workers: Vec<OldWorker>,
    last_pid: u32,
    /// While a reload waits its turn: the render that the worker holds.
    outgrown: Option<Digest>,
    pub next_reload: Moment,
    /// It has once had no server left to admit. One that has just joined gets no traffic before.
    pub is_warm: bool,
    /// The backends that have had a routed server since they were added.
    pub proven: BTreeSet<Token>,
    pub queues: Queues,
    pub gauges: BTreeMap<ReplicaId, Gauge>,
}

pub fn service_of(backend: &str) -> ServiceName {
    ServicePort::of_backend(backend).unwrap().service
}

impl Proxy {
    pub fn new(setup: Setup) -> Self {
        Self { setup, ..Self::default() }
    }

    pub fn apply(&mut self, request: ApplyRequest, now: Moment) -> Result<Outcome, Problem> {
        request.fence.admit(self.highest_fence)?;
        if request.basis != self.basis() {
            return Err(Problem::new(ProblemCode::StaleBaseline, "stale"));
        }
        (self.fence, self.highest_fence) = (Some(request.fence), Some(request.fence));
        if let Some(orders) = &request.tallies {
            self.queues.count(orders);
        }
        let needs_reload = request.mode == ApplyMode::Reload || self.owes_reload();
        let render = match self.render.clone() {
            Some(held) if held.id() != request.render.id => request.render.receive(Some(&held)),
            Some(held) if needs_reload => Ok(Render::clone(&held)),
            Some(_) => return Ok(Outcome::Unchanged),
            None => request.render.receive(None),
        };
        let render = self.render.insert(Arc::new(render.unwrap()));
        Ok(match &mut self.worker {
            Some(worker) if !needs_reload => {
                let ops = request.chunks.concat();
                worker.execute(&ops, render, now);
                worker.check_equals(render);
                if ops.is_empty() { Outcome::FileOnly } else { Outcome::Runtime }
            }
            Some(worker) if now < self.next_reload => {
                self.outgrown = request.basis.worker_ops;
                if let Some(in_place) = request.in_place {
                    worker.execute(&in_place.ops, render, now);
                    self.outgrown = Some(in_place.worker_ops);
                }
                Outcome::Scheduled
            }
            _ => {
                self.reload(now);
                Outcome::Reloaded
            }
        })
    }

    pub fn owes_reload(&self) -> bool {
        self.outgrown.is_some()
    }

    pub fn reload(&mut self, now: Moment) {
        (self.last_pid, self.outgrown) = (self.last_pid + 1, None);
        let render = self.render.clone().unwrap();
        let mut worker = Worker::start(self.last_pid, self.setup.version, render);
        if let Some(outgoing) = self.worker.take() {
            worker.inherit_health(&outgoing);
            self.old_workers.push(OldWorker::new(outgoing, now));
            self.next_reload = now + self.setup.reload_interval;
        }
        self.worker = Some(worker);
    }

    /// For a local proxy whose last user has gone.
    pub fn retire(&mut self, fence: Fence) {
        if fence.admit(self.highest_fence).is_ok() {
            let (highest_fence, last_pid) = (Some(fence), self.last_pid);
            *self = Self { highest_fence, last_pid, ..Self::new(self.setup) };
        }
    }

    pub fn old_worker(&mut self, pid: u32) -> Option<&mut OldWorker> {
        self.old_workers.iter_mut().find(|old| old.worker.pid == pid)
    }

    pub fn settle(&mut self, pid: u32, at: &ServerRef, begun: Reach, now: Moment) {
        if let Some(worker) = self.worker.as_mut().filter(|worker| worker.pid == pid) {
            worker.settle(at, begun, now);
        } else if let Some(old) = self.old_worker(pid) {
            old.in_flight.retain(|other, server| (other, server.reach) != (at, begun));
        }
    }

    /// After every change.
    pub fn tidy(&mut self, now: Moment) {
        let (Some(worker), Some(render)) = (&mut self.worker, &self.render) else { return };
        worker.tidy(render, now);
        self.old_workers.retain(|old| !old.has_exited());
        self.is_warm |= worker.servers.values().all(|server| server.reach != Reach::Admitting);
        let routed = worker.servers.iter().filter(|(_, server)| server.is_up());
        self.proven.extend(routed.map(|(at, _)| at.backend.clone()));
        self.proven.retain(|backend| render.backend(backend.as_str()).is_some());
    }

    /// The live worker's servers, and those to which an old one has requests, each with the pid.
    pub fn servers(&self) -> impl Iterator<Item = (u32, &ServerRef, &Server)> {
        let live = self.worker.iter().map(|worker| (worker.pid, &worker.servers));
        let old = self.old_workers.iter().map(|old| (old.worker.pid, &old.in_flight));
        live.chain(old).flat_map(|(pid, it)| it.iter().map(move |(at, it)| (pid, at, it)))
    }

    /// Where the live worker sends the calls to this address.
    pub fn called_at(&self, address: &std::net::SocketAddr) -> Option<&Token> {
        self.worker.as_ref()?.calls.get(address)
    }

    pub fn is_at_rest(&self) -> bool {
        !self.owes_reload() && self.servers().all(|(.., server)| server.reach == Reach::Routed)
    }

    fn basis(&self) -> Basis {
        let applied = self.render.as_ref().map(|render| render.id());
        let id = |worker: &Worker| WorkerId { pid: worker.pid, started: String::new() };
        let worker = self.worker.as_ref().map(id);
        Basis { applied, worker_ops: self.outgrown.or(applied), worker }
    }

    pub fn report(&self) -> ProxyReport {
        let (Some(worker), Some(render)) = (&self.worker, &self.render) else {
            return ProxyReport::default();
        };
        let enabled = render.backends().flat_map(|(name, backend)| {
            let enabled = backend.servers.iter().filter(|(_, server)| server.enabled);
            enabled.map(|(server, _)| ServerRef { backend: name.clone(), server: server.clone() })
        });
        let unrouted = enabled.filter(|at| !worker.servers.get(at).is_some_and(Server::is_up));
        let is_wanted = |at: &ServerRef| {
            render
                .backend(at.backend.as_str())
                .is_some_and(|it| it.servers.contains_key(&at.server))
        };
        let own_states = worker.servers.iter().map(|(at, server)| {
            if server.is_draining() {
                (at, DrainState::InFlight { count: 1 })
            } else {
                (at, DrainState::StillRouted)
            }
        });
        let drain_states =
            self.old_workers.iter().flat_map(OldWorker::drain_states).chain(own_states);
        let traffic = if self.old_workers.is_empty() {
            Traffic::Ceased
        } else {
            Traffic::Flowing { in_flight: 0 }
        };
        ProxyReport {
            basis: self.basis(),
            running: Some(worker.started_from.id()),
            acknowledged: self.fence,
            haproxy_version: Some(self.setup.version.to_string()),
            capabilities: Capabilities::of(self.setup.version),
            inventory: worker.started_from.inventory(),
            listeners: worker.calls.keys().copied().collect(),
            old_worker_pids: self.old_workers.iter().map(|old| old.worker.pid).collect(),
            reload_pending: self.owes_reload(),
            unrouted: unrouted.map(|at| Unrouted { at, why: String::new() }).collect(),
            lingering: (drain_states.filter(|(at, _)| !is_wanted(at)))
                .map(|(at, drain_state)| Lingering { at: at.clone(), drain_state })
                .collect(),
            pending_backend_deletes: worker.doomed_backends().cloned().collect(),
            traffic: render.out_of_service().map(|_| traffic),
            activity: self.queues.activity.values().cloned().collect(),
            tallies: self.queues.tallies.clone(),
            ..ProxyReport::default()
        }
    }
}

//! What must hold on the hosts: after every step, and at each start and stop of a process.

use shared::base::ids::{NodeId, ReplicaId, ServiceName};
use shared::base::units::{Moment, Resources};
use shared::haproxy::names::{ServicePort, main_backend};
use shared::spec::job::Trigger;
use shared::spec::volume::SlotId;
use state::records::{Key, Record, Service, Task};

use crate::hosts::{Host, Process};
use crate::naming::{listeners, variable_of};
use crate::proxy::{Proxy, service_of};
use crate::worker::{Reach, Server, Worker};
use crate::world::{CAPACITY, World};

impl World {
    pub fn processes(&self) -> impl Iterator<Item = (&Host, &Process)> {
        self.hosts.values().flat_map(|host| host.processes.values().map(move |it| (host, it)))
    }

    pub fn stored_service(&self, name: &ServiceName) -> Option<&Service> {
        match self.store.get(&Key::Service(name.clone()))? {
            Record::Service(service) => Some(service),
            _ => None,
        }
    }

    fn stored_task(&self, id: ReplicaId) -> Option<&Task> {
        match self.store.get(&Key::Task(id))? {
            Record::Task(task) => Some(task),
            _ => None,
        }
    }

    /// Without the tasks that were written off with their node, and run until it is heard again.
    fn counted<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a Process> {
        host.processes.values().filter(|process| {
            let has_ended = |task: &Task| task.state().has_ended();
            !(process.is_task() && self.stored_task(process.replica.id).is_none_or(has_ended))
        })
    }

    /// Whether a request to this replica matters: on an edge, or on a node that has a caller.
    fn has_clients(&self, host: &Host, backend: &str, replica: ReplicaId) -> bool {
        let callers = self.counted(host).filter(|it| !host.overlooked.contains(&it.replica.id));
        let calls = callers.flat_map(|process| &process.replica.calls);
        let mut called = calls.filter_map(|call| host.proxy.as_ref()?.called_at(call));
        host.is_edge
            || (called.any(|it| it.as_str() == backend) && !host.overlooked.contains(&replica))
    }

    /// Each server that has a request, or that the live worker could send one to.
    pub fn reachable(&self) -> impl Iterator<Item = (&Host, &Server)> {
        self.hosts.values().flat_map(move |host| {
            let servers = host.proxy.iter().flat_map(Proxy::servers);
            let counts = servers
                .filter(move |(_, at, it)| self.has_clients(host, at.backend.as_str(), it.replica));
            counts.map(move |(.., server)| (host, server))
        })
    }

    /// Whatever it asks for, it fares no worse than a client of the live worker.
    pub fn check_idle_client(&mut self, node: NodeId, pid: u32) {
        let host = &self.hosts[&node];
        let proxy = host.proxy.as_ref().unwrap();
        let old = proxy.old_workers.iter().find(|old| old.worker.pid == pid).unwrap();
        // A port is closed only once its callers have stopped, and their connections with them.
        let is_open = |at| proxy.worker.as_ref().is_some_and(|live| live.calls.contains_key(at));
        let calls =
            old.worker.calls.iter().filter(|(at, _)| is_open(*at)).map(|(_, it)| it.as_str());
        let asked = old.worker.routes().map(|(_, to)| to).filter(|_| host.is_edge).chain(calls);
        let stopped = asked.filter(|backend| old.worker.is_http(backend)).find_map(|backend| {
            let is_offered =
                proxy.worker.as_ref().is_some_and(|it| !it.choices(backend).is_empty());
            let mut replicas = old.worker.choices(backend).into_iter().map(|it| it.replica);
            replicas.find(|id| {
                is_offered
                    && self.ledger.stopped.contains_key(id)
                    && self.has_clients(host, backend, *id)
            })
        });
        let Some(id) = stopped else { return };
        // A stated limit: a worker of the first release is waited for, but only for `drain`.
        let has_had_its_time = old.worker.started_from.core().format == 1
            && old.since + self.ledger.drains[&id] <= self.ledger.stopped[&id];
        assert!(
            old.forwards || has_had_its_time,
            "an old worker on {} sends an idle client to {id}, which was stopped",
            host.name
        );
        self.count(if old.forwards {
            "forwarded past a stopped replica"
        } else {
            "idle client outlasts a drain"
        });
    }

    pub fn check_hosts(&self) {
        self.check_standbys();
        for (node, host) in &self.hosts {
            self.check_capacity(host);
            self.check_calls(host);
            if let Some(proxy) = host.proxy.as_ref().filter(|it| host.is_edge && it.is_warm) {
                self.check_routes(*node, proxy);
            }
        }
        let listening: Vec<_> = self
            .processes()
            .flat_map(|(_, it)| listeners(&it.replica).map(|at| (at, &it.replica)))
            .collect();
        for (host, server) in self.reachable() {
            for (address, replica) in listening.iter().filter(|(at, _)| *at == server.spec.address)
            {
                assert!(
                    replica.id == server.replica,
                    "a routed port was reused: {} takes {address} for {}, and {} of {} listens there",
                    host.name,
                    server.replica,
                    replica.id,
                    replica.service
                );
            }
        }
    }

    fn check_capacity(&self, host: &Host) {
        let reserves = self.counted(host).filter_map(|it| self.ledger.reserves.get(&it.replica.id));
        let reserved = reserves.fold(Resources::default(), |sum, reserve| sum + *reserve);
        assert!(reserved.fits_in(CAPACITY), "{} is over its capacity", host.name);
    }

    /// Each address that a program was given leads to the service that it was given for.
    fn check_calls(&self, host: &Host) {
        let callers = self.counted(host).filter(|it| !host.overlooked.contains(&it.replica.id));
        for Process { replica, .. } in callers {
            let (id, name) = (replica.id, &host.name);
            self.check_further_calls(host, replica);
            for call in &replica.calls {
                let proxy = host.proxy.as_ref().unwrap();
                let Some(backend) = proxy.called_at(call) else {
                    let port = call.port().to_string();
                    let is_gone =
                        |used| replica.env.get(&variable_of(&ServicePort::of(used))) == Some(&port);
                    // A service can be removed while a user is out of reach.
                    assert!(
                        host.was_silent && self.ledger.removed.iter().any(is_gone),
                        "the proxy on {name} has closed {call}, which {id} calls"
                    );
                    continue;
                };
                let used = service_of(backend.as_str());
                let given = replica
                    .env
                    .get(&variable_of(&ServicePort::of_backend(backend.as_str()).unwrap()));
                self.check_project(replica, &used);
                assert_eq!(given, Some(&call.port().to_string()), "{id} reaches {used} by mistake");
                let is_stateless = self.stored_service(&used).is_some_and(Service::can_move);
                assert!(
                    !(is_stateless && proxy.proven.contains(backend) && host.overlooked.is_empty())
                        || self.is_served(proxy, backend.as_str()),
                    "nothing serves the calls to {used} on {name}"
                );
            }
            let binds = |at| host.proxy.as_ref().is_some_and(|it| it.called_at(&at).is_some());
            assert!(
                !replica.listen.is_some_and(binds),
                "the proxy on {name} wants the port of {id}"
            );
        }
    }

    fn check_routes(&self, node: NodeId, proxy: &Proxy) {
        let Some(worker) = &proxy.worker else { return };
        for (route, backend) in worker.routes() {
            let name = service_of(backend);
            let project = self.stored_service(&name).map(|it| &it.project);
            let named = project.filter(|it| **it != Default::default());
            assert!(
                route.starts_with(name.bare().as_str())
                    && named.is_none_or(|it| route.contains(it.as_str())),
                "{route} leads to {backend}"
            );
            let waits = worker.queue_map().any(|(key, _)| key == format!("edge:{backend}"));
            let has_lost_port =
                main_backend(backend) != backend && self.ledger.lost_ports.contains(&name);
            assert!(
                waits
                    || has_lost_port
                    || self.is_served(proxy, backend)
                    || self.has_run_out(&name)
                    || self.has_lost_owner(&name),
                "nothing serves {route} on {node}"
            );
        }
    }

    /// A fault can keep a persistent slot down for longer than its queue lasts.
    fn has_run_out(&self, name: &ServiceName) -> bool {
        self.faults_end > Moment::default() && self.ledger.run_out.contains(name)
    }

    /// A slot that is tied to a silent node is down until that returns, or a promotion has ended.
    fn has_lost_owner(&self, name: &ServiceName) -> bool {
        let Some(service) = self.stored_service(name).filter(|it| !it.can_move()) else {
            return false;
        };
        let operation = self.engine.fleet().operation_on_service(name);
        let before = operation.and_then(|it| it.previous.services.get(name));
        let mut slots = service.slots.iter().chain(before.into_iter().flat_map(|it| &it.slots));
        slots.any(|it| self.hosts.get(&it.node).is_none_or(|host| host.was_silent))
    }

    /// No promise is made for a service that has had a crash, or that a backup takes back.
    fn is_served(&self, proxy: &Proxy, backend: &str) -> bool {
        let mut choices = proxy.worker.iter().flat_map(|worker| worker.choices(backend));
        let runs = |id| self.hosts.values().any(|host| host.processes.contains_key(id));
        let lacks_last_resorts = |worker: &Worker| {
            worker.started_from.core().format == 1
                && worker.servers_of(backend).any(|it| it.reach == Reach::Down)
        };
        choices.any(|server| runs(&server.replica))
            || proxy.worker.as_ref().is_some_and(lacks_last_resorts)
            || self.ledger.crashed.contains(&service_of(backend))
            || self.ledger.is_restoring
    }

    pub fn check_start(&mut self, node: NodeId, process: &Process) {
        let (replica, id) = (&process.replica, process.replica.id);
        self.trace(format_args!(
            "{node} starts {id} of {}: {:?}",
            replica.service, replica.command
        ));
        if !replica.calls.is_empty() {
            self.count("start behind a local proxy");
        }
        if process.is_task() {
            assert!(self.ledger.spent.insert(id), "task {id} runs a second time");
        } else {
            self.ledger.down_slots.remove(&SlotId::new(&replica.service, replica.slot));
        }
        assert!(
            self.ledger.reserves.contains_key(&id) || replica.service.as_str() == "maintenance",
            "{id} was started before it was committed"
        );
        for (_, beside @ Process { replica: other, .. }) in self.processes() {
            let is_twin = (&other.service, other.slot) == (&replica.service, replica.slot)
                && !process.is_task()
                && !beside.is_task()
                && [id, other.id].iter().all(|it| !self.ledger.written_off.contains(it));
            let has_own_volume = replica.volumes.len() > replica.lenders.len();
            assert!(!(is_twin && has_own_volume), "a persistent slot runs twice: {id}");
            assert!(
                !listeners(other).any(|at| listeners(replica).any(|it| it == at)),
                "{id} shares a port"
            );
        }
        match self.ledger.triggers.get(&id).cloned() {
            Some(Trigger::Schedule { due }) => {
                self.count("scheduled run");
                assert!(self.ledger.due_times.insert(due), "the run due at {due} runs twice");
            }
            Some(Trigger::BeforeDeploy { operation }) => {
                self.count("before_deploy");
                let is_first = self.ledger.hooks.insert((operation, replica.service.clone()));
                assert!(is_first, "`before_deploy` runs twice in operation {operation}");
            }
            Some(Trigger::Manual { .. }) => {}
            None if replica.env.contains_key("HOOKED") => {
                let version = (replica.service.clone(), replica.command[1].clone());
                assert!(self.ledger.prepared.contains(&version), "{id} starts before its hook");
            }
            None => {}
        }
    }

    pub fn check_stop(&mut self, node: NodeId, id: ReplicaId) {
        let process = &self.hosts[&node].processes[&id];
        if process.is_task() || process.does("hangs") || self.ledger.written_off.contains(&id) {
            return;
        }
        self.trace(format_args!("{node} stops {id}"));
        self.check_cluster_stop(node, &process.replica.clone());
        let (drain, mut has_expired) = (self.ledger.drains.get(&id).copied(), false);
        for (host, server) in self.reachable().filter(|(_, server)| server.replica == id) {
            has_expired = matches!((server.reach, drain),
                (Reach::Draining { since }, Some(drain)) if since + drain <= self.now.moment);
            assert!(has_expired, "{id} was stopped while {} could reach it", host.name);
        }
        assert!(drain.is_some(), "{id} was stopped before that was committed");
        self.ledger.stopped.insert(id, self.now.moment);
        self.count(if has_expired { "drain expired" } else { "planned stop" });
    }
}

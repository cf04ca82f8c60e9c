//! The shell around each supervisor: it takes orders, runs processes, crashes, and adopts them again.

use std::sync::Arc;
use std::time::Duration;

use agent::supervisor::{Effect, Event, LaunchNumber, Supervisor};
use engine::{News, Order};
use rand::Rng;
use rand::seq::IteratorRandom;
use shared::base::ids::{NodeId, ReplicaId};
use shared::wire::proxy::ApplyAck;
use shared::wire::replica::{Cause, Restart, RunState, Trouble, WantedReplica, WantedSet};
use shared::wire::standby::WantedStandby;
use shared::wire::workload::Gauge;
use shared::wire::{Problem, ProblemCode};

use crate::copies::Refresh;
use crate::hosts::{Folder, Process};
use crate::proxy::{Proxy, service_of};
use crate::proxying::ProxyEvent;
use crate::worker::Reach;
use crate::world::{Happening, World};

/// Each `u64` is a boot of the agent. What it has begun ends with it.
pub enum HostEvent {
    Agent(u64, Event),
    Launch(u64, Arc<WantedReplica>),
    Exit { id: ReplicaId, pid: u32, trouble: Option<Trouble> },
    Probe { boot: u64, id: ReplicaId, pid: Option<u32>, attempt: LaunchNumber },
    AgentStarts,
    Upgrade,
    Renew,
    Proxy(ProxyEvent),
    Measure,
    Mesh,
    Refresh(u64, Box<WantedStandby>, Refresh),
}

fn trouble(cause: Cause) -> Trouble {
    Trouble { cause, output: Vec::new() }
}

fn exit(process: &Process, code: Option<i32>) -> HostEvent {
    let trouble = code.map(|code| trouble(Cause::Exited { code }));
    HostEvent::Exit { id: process.replica.id, pid: process.pid, trouble }
}

impl World {
    /// `None` if the agent dies before it answers.
    pub fn obey(&mut self, node: NodeId, order: Order) -> Option<News> {
        self.check_features(node, &order);
        Some(match order {
            Order::PutReplicas(set) => {
                let stored = self.store_wanted_set(node, *set);
                if stored.is_ok() && self.unlucky(self.weather.crashes, "agent crash at a commit") {
                    self.crash_agent(node, Duration::from_secs(1));
                    return None;
                }
                let taken = stored.map(|()| self.pursue_wanted_set(node));
                News::ReplicasPut(taken.map(|()| Arc::new(self.host(node).report())))
            }
            Order::Apply(request) => {
                News::Applied(self.apply(node, *request).map(|outcome| {
                    Box::new(ApplyAck { outcome, report: self.host(node).report() })
                }))
            }
            Order::Watch { .. } | Order::Forget | Order::ShipBlob(_) => {
                unreachable!("it is never delivered")
            }
            Order::FetchRender => {
                let render = self.hosts[&node].proxy.as_ref().and_then(|it| it.render.clone());
                News::RenderFetched(render.ok_or(Problem::new(ProblemCode::NotFound, "no render")))
            }
        })
    }

    pub fn check_room(&self, node: NodeId) -> Result<(), Problem> {
        if self.now.moment < self.hosts[&node].full_until {
            return Err(Problem::new(ProblemCode::Storage, "disk full"));
        }
        Ok(())
    }

    fn store_wanted_set(&mut self, node: NodeId, set: WantedSet) -> Result<(), Problem> {
        let admitted = set.fence.admit(self.hosts[&node].supervisor.fence());
        admitted.inspect_err(|_| self.count("stale order refused"))?;
        self.check_room(node)?;
        self.host(node).wanted = Some(set);
        Ok(())
    }

    fn pursue_wanted_set(&mut self, node: NodeId) {
        let Some(set) = self.hosts[&node].wanted.clone() else { return };
        self.purge(node, &set.purge);
        self.follow_standbys(node);
        self.follow_mesh(node);
        if set.ca_trust.is_some_and(|it| Some(it) != self.hosts[&node].facts.ca_trust) {
            self.after(300, Happening::Host(node, HostEvent::Renew));
        }
        let host = self.host(node);
        let isolates = host.facts.firewall_problem.is_none()
            && set.firewall.as_ref().is_some_and(|it| it.isolation.is_some());
        if std::mem::replace(&mut host.facts.isolates_replicas, isolates) != isolates {
            self.publish(node);
        }
        let host = self.host(node);
        if set.local_proxy {
            host.proxy.get_or_insert_with(|| Proxy::new(host.setup));
        } else if let Some(proxy) = host.proxy.as_mut().filter(|_| !host.is_edge) {
            proxy.retire(set.fence);
        }
        if !set.gauged.is_empty() && !std::mem::replace(&mut host.is_measuring, true) {
            self.after(2000, Happening::Host(node, HostEvent::Measure));
        }
        let reboot = set.reboot;
        self.hosts_changed = true;
        self.supervise(node, Event::Wanted(set.into()));
        self.retry_launches(node);
        if let Some(order) = reboot {
            self.reboot(node, order);
        }
    }

    pub fn on_the_host(&mut self, node: NodeId, event: HostEvent) {
        let host = self.host(node);
        match event {
            HostEvent::Agent(boot, _)
            | HostEvent::Launch(boot, _)
            | HostEvent::Probe { boot, .. }
                if boot != host.boot => {}
            HostEvent::Agent(_, event) => self.supervise(node, event),
            HostEvent::Launch(_, replica) => self.launch(node, replica),
            HostEvent::Exit { id, pid, trouble } => self.end_process(node, id, pid, trouble),
            HostEvent::Probe { id, pid, attempt, .. } => self.probe(node, id, pid, attempt),
            HostEvent::AgentStarts => self.start_agent(node),
            HostEvent::Proxy(event) => self.in_the_proxy(node, event),
            HostEvent::Upgrade => self.upgrade_agent(node),
            HostEvent::Mesh => self.look_at_mesh(node),
            HostEvent::Renew => self.renew_certificate(node),
            HostEvent::Measure => self.measure(node),
            HostEvent::Refresh(boot, standby, step) => self.refresh(node, boot, *standby, step),
        }
    }

    pub fn supervise(&mut self, node: NodeId, event: Event) {
        let (now, host) = (self.now.moment, self.host(node));
        let (before, boot) = (host.supervisor.report(), host.boot);
        let effects = host.supervisor.handle(event, now);
        if host.supervisor.report() != before {
            self.publish(node);
        }
        for effect in effects {
            let soon = self.up_to(300);
            let (delay, event) = match effect {
                Effect::Launch(replica) => (soon, HostEvent::Launch(boot, replica)),
                Effect::Probe { replica, attempt, after } => {
                    let pid = self.hosts[&node].processes.get(&replica.id).map(|it| it.pid);
                    (after, HostEvent::Probe { boot, id: replica.id, pid, attempt })
                }
                Effect::Terminate(id) => {
                    let mut wanted = self.hosts[&node].wanted.iter().flat_map(|set| &set.replicas);
                    match before.replica(id).map(|it| it.state) {
                        _ if !wanted.any(|it| it.id == id) => self.check_stop(node, id),
                        _ if self.is_stale(node, &self.hosts[&node].processes[&id]) => {
                            self.count("restart with a used service");
                        }
                        Some(RunState::Starting) => {
                            self.count("start given up");
                        }
                        _ => self.check_restart(node, id),
                    }
                    let is_slow = self.unlucky(self.weather.delays, "slow stop");
                    let delay = if is_slow { soon * 30 } else { soon };
                    (delay, exit(&self.hosts[&node].processes[&id], None))
                }
                Effect::Rest { id, attempt, time } => {
                    (time, HostEvent::Agent(boot, Event::Rested { id, attempt }))
                }
                Effect::Remove(id) => {
                    self.host(node).folders.remove(&id);
                    (soon, HostEvent::Agent(boot, Event::Removed { id }))
                }
                Effect::Remember(id, history) => {
                    self.host(node).folders.entry(id).or_default().history = history;
                    continue;
                }
            };
            self.at(delay, Happening::Host(node, event));
        }
    }

    pub fn retry_launches(&mut self, node: NodeId) {
        for replica in std::mem::take(&mut self.host(node).waiting) {
            self.launch(node, replica);
        }
    }

    fn launch(&mut self, node: NodeId, replica: Arc<WantedReplica>) {
        let (id, pid, host) = (replica.id, self.rng.random(), self.host(node));
        let listens = |at| host.proxy.as_ref().is_some_and(|proxy| proxy.called_at(at).is_some());
        let mut servers =
            host.proxy.iter().flat_map(|it| &it.worker).flat_map(|it| it.servers.values());
        let awaits_checks =
            !replica.calls.is_empty() && servers.any(|it| it.reach == Reach::Admitting);
        if awaits_checks || !replica.calls.iter().all(listens) {
            if host.wanted.iter().flat_map(|set| &set.replicas).any(|it| it.id == id) {
                host.waiting.push(replica);
            } else {
                self.supervise(node, Event::Ended { id, trouble: None });
            }
            return;
        } else if let Some(taken) = replica.listen.as_ref().filter(|at| listens(at)) {
            let trouble = Some(trouble(Cause::PortTaken { port: taken.port() }));
            return self.supervise(node, Event::Ended { id, trouble });
        }
        host.folders.entry(id).or_default().history.spent = replica.restart == Restart::Never;
        let process = Process { replica, pid, health: Default::default() };
        self.check_start(node, &process);
        self.check_address(node, &process);
        self.write_to_volumes(node, &process);
        let crashes = process.does("crashes")
            || process.does(&format!("crashes-in-slot-{}", process.replica.slot));
        let end = if !process.is_task() {
            crashes.then_some((300, 1))
        } else if process.does("hangs") {
            None
        } else if process.does("lingers") {
            Some((40_000, 0))
        } else {
            Some((300, i32::from(!process.does("works"))))
        };
        if let Some((most_ms, code)) = end {
            self.after(most_ms, Happening::Host(node, exit(&process, Some(code))));
        }
        self.host(node).processes.insert(id, process);
        self.hosts_changed = true;
        if !crashes {
            self.supervise(node, Event::Launched { id, pid });
        }
    }

    fn end_process(&mut self, node: NodeId, id: ReplicaId, pid: u32, trouble: Option<Trouble>) {
        if self.hosts[&node].processes.get(&id).is_none_or(|process| process.pid != pid) {
            return;
        }
        let process = self.host(node).processes.remove(&id).unwrap();
        self.hosts_changed = true;
        self.write_to_volumes(node, &process);
        self.ledger.note_end(&process, trouble.as_ref());
        match self.host(node) {
            host if host.is_agent_down => host.folders.entry(id).or_default().ending = trouble,
            _ => self.supervise(node, Event::Ended { id, trouble }),
        }
    }

    pub fn crash_a_replica(&mut self, node: NodeId) {
        if let Some(process) = self.hosts[&node].processes.values().choose(&mut self.rng) {
            let event = exit(process, Some(1));
            self.ledger
                .crashed
                .extend((!process.is_task()).then(|| process.replica.service.clone()));
            self.count("replica crash");
            self.on_the_host(node, event);
        }
    }

    /// Its replicas and its proxy run on.
    pub fn crash_agent(&mut self, node: NodeId, time: Duration) {
        self.count("agent crash");
        self.last_heartbeat(node);
        let host = self.host(node);
        (host.is_agent_down, host.was_silent, host.boot) = (true, true, host.boot + 1);
        (host.supervisor, host.waiting) = (Supervisor::default(), Vec::new());
        self.publish(node);
        self.at(time, Happening::Host(node, HostEvent::AgentStarts));
    }

    /// Its processes end at once, and write nothing more.
    pub fn cut_power(&mut self, node: NodeId, time: Duration) {
        let processes = std::mem::take(&mut self.host(node).processes);
        self.ledger.crashed.extend(processes.values().map(|it| it.replica.service.clone()));
        self.crash_agent(node, time);
    }

    fn start_agent(&mut self, node: NodeId) {
        let host = self.host(node);
        for (id, Folder { history, ending }) in &mut host.folders {
            let pid = host.processes.get(id).map(|process| process.pid);
            *history = host.supervisor.adopt(*id, history.clone(), pid, ending.take()).clone();
        }
        host.is_agent_down = false;
        self.in_the_proxy(node, ProxyEvent::ReloadDue);
        self.pursue_wanted_set(node);
        self.publish(node);
    }

    /// Each measured server gets some requests. A program that `errs` fails half of them.
    fn measure(&mut self, node: NodeId) {
        let erring = self.processes().filter(|(_, process)| process.does("errs"));
        let erring: Vec<_> = erring.map(|(_, process)| process.replica.id).collect();
        let host = self.host(node);
        let gauged = host.wanted.as_ref().map(|set| set.gauged.clone()).unwrap_or_default();
        host.is_measuring = !gauged.is_empty();
        if let Some(proxy) = &mut host.proxy {
            let old = std::mem::take(&mut proxy.gauges);
            let servers = proxy.worker.iter().flat_map(|worker| &worker.servers);
            for (at, server) in servers.filter(|(_, it)| it.is_up()) {
                let (replica, old) = (server.replica, old.get(&server.replica));
                let request_count = old.map_or(0, |old| old.request_count) + 10;
                let error_count = if erring.contains(&replica) { request_count / 2 } else { 0 };
                let gauge = Gauge {
                    replica,
                    request_count,
                    error_count,
                    milli_in_flight: 0,
                    millicpu: None,
                };
                if gauged.contains(&service_of(at.backend.as_str())) {
                    proxy.gauges.insert(replica, gauge);
                }
            }
            self.publish(node);
        }
        if !gauged.is_empty() {
            self.after(6000, Happening::Host(node, HostEvent::Measure));
        }
    }
}

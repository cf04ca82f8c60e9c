//! The clock, the network between the engine and its hosts, and the promises that must always hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use agent::supervisor::{Effect, Event};
use coordinator::engine::{Engine, News, Order};
use planner::Now;
use planner::fleet::{Applicant, JoinToken, Key, Record};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shared::digest::Digest;
use shared::ids::{NodeId, ReplicaId, RequestId};
use shared::proxy::map;
use shared::proxy::op::ServerRef;
use shared::units::{Cpu, Moment, Period, Resources, Size};
use shared::wire::node::{Grant, HostFacts, NodeRole};
use shared::wire::proxy::{ApplyAck, Outcome};
use shared::wire::replica::{Cause, Trouble};
use shared::wire::{Problem, ProblemCode};

use crate::hosts::{Edge, Host, Process, Reach};
use crate::operator::random_intent;

const CAPACITY: Resources = Resources { cpu: Cpu(4000), memory: Size(1 << 30) };
const FAULTS_END: Moment = Moment(Duration::from_secs(120));
const CONVERGED_BY: Moment = Moment(Duration::from_secs(1200));

enum Happening {
    Operator,
    RestartCoordinator,
    /// With the run of the coordinator that the call belongs to.
    Order(u64, NodeId, Order),
    News(u64, NodeId, News),
    Supervisor(NodeId, Event),
    Settle(NodeId, ServerRef),
}

pub struct World {
    seed: u64,
    rng: SmallRng,
    now: Now,
    agenda: BTreeMap<(Moment, u64), Happening>,
    scheduled: u64,
    engine: Engine,
    run: u64,
    pub store: BTreeMap<Key, Record>,
    hosts: BTreeMap<NodeId, Host>,
    pub planned_stops: usize,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut world = Self {
            seed,
            rng: SmallRng::seed_from_u64(seed),
            now: Now::default(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            engine: Engine::new(Vec::new(), seed),
            run: 0,
            store: BTreeMap::new(),
            hosts: BTreeMap::new(),
            planned_stops: 0,
        };
        for number in 1..=5 {
            world.join(number, if number <= 3 { NodeRole::Worker } else { NodeRole::Edge });
        }
        world.round(false);
        for _ in 0..25 {
            world.after(110_000, Happening::Operator);
        }
        for _ in 0..4 {
            world.after(110_000, Happening::RestartCoordinator);
        }
        world
    }

    fn join(&mut self, number: u8, role: NodeRole) {
        let (id, secret) = (NodeId::from_bits(number.into()), Digest::of([number]));
        let grant =
            Grant { roles: vec![role], group: Default::default(), labels: Default::default() };
        let token = JoinToken { secret, grant, expires_at: self.now.wall + Period::seconds(1) };
        self.engine.add_join_token(token, self.now).unwrap();
        // Few ports, so that one given out too early is soon given out again.
        let port_range = "20000-20023".parse().unwrap();
        let host = HostFacts {
            address: ([127, 0, 0, number], 1).into(),
            capacity: CAPACITY,
            port_range,
            listen: Default::default(),
        };
        let name = format!("host-{number}").parse().unwrap();
        self.engine
            .join(
                Applicant { secret, id, name, key: secret, host, haproxy_problem: None },
                self.now,
            )
            .unwrap();
        self.hosts.entry(id).or_default().edge = (role == NodeRole::Edge).then(Edge::default);
    }

    fn at(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now.moment + delay, self.scheduled), happening);
    }

    fn after(&mut self, most_ms: u64, happening: Happening) {
        let delay = Duration::from_millis(self.rng.random_range(1..=most_ms));
        self.at(delay, happening);
    }

    fn unlucky(&mut self, chance: f64) -> bool {
        self.now.moment < FAULTS_END && self.rng.random_bool(chance)
    }

    pub fn run(&mut self) {
        let mut check_at = FAULTS_END;
        loop {
            let next = self.agenda.keys().next().map(|(at, _)| *at);
            let wake = self.engine.wake_at().filter(|wake| next.is_none_or(|next| *wake < next));
            self.now.moment = wake.or(next).unwrap_or(check_at).max(self.now.moment);
            match if wake.is_none() { self.agenda.pop_first() } else { None } {
                Some((_, happening)) => self.happen(happening),
                None => self.round(true),
            }
            if self.now.moment >= check_at {
                check_at = self.now.moment + Duration::from_secs(5);
                let status = self.engine.status();
                let running: usize = self.hosts.values().map(|host| host.processes.len()).sum();
                if status.converged
                    && running == status.services.iter().map(|s| s.wanted).sum::<usize>()
                {
                    return assert!(
                        self.engine.plan(self.now).is_empty(),
                        "seed {}: it still plans",
                        self.seed
                    );
                }
                assert!(
                    self.now.moment < CONVERGED_BY,
                    "seed {} did not converge: {status:#?}",
                    self.seed
                );
            }
        }
    }

    pub fn roll_backs(&self) -> usize {
        self.engine.fleet().operations().filter(|operation| operation.failure.is_some()).count()
    }

    fn round(&mut self, may_fail: bool) {
        let writes = self.engine.plan(self.now);
        let fails = may_fail && !writes.is_empty() && self.unlucky(0.03);
        for (key, record) in writes.into_iter().filter(|_| !fails) {
            match record {
                Some(record) => self.store.insert(key, record),
                None => self.store.remove(&key),
            };
        }
        for (node, order) in
            self.engine.act(if fails { Err("disk full".into()) } else { Ok(()) }, self.now)
        {
            let most_ms = if self.unlucky(0.05) { 3000 } else { 20 };
            self.after(most_ms, Happening::Order(self.run, node, order));
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Operator if self.rng.random_bool(0.1) => {
                let running =
                    self.engine.fleet().running_operations().next().map(|operation| operation.id);
                running.into_iter().for_each(|id| self.engine.abort(id, self.now).unwrap());
                self.round(true);
            }
            Happening::Operator => {
                let (intent, request) =
                    (random_intent(&mut self.rng), RequestId::from_bits(self.rng.random()));
                if let Some(plan) =
                    self.engine.preview(intent, self.now).ok().filter(|plan| plan.executable)
                {
                    self.engine
                        .submit(
                            plan,
                            Default::default(),
                            planner::proposal::Approval { approver: String::new(), request },
                            self.now,
                        )
                        .unwrap();
                    self.round(true);
                }
            }
            Happening::RestartCoordinator => {
                self.run += 1;
                self.engine =
                    Engine::new(self.store.values().cloned().collect(), self.rng.random());
                self.round(false);
            }
            Happening::Order(run, node, order) => self.obey(run, node, order),
            Happening::News(run, node, news) if run == self.run => {
                self.engine.handle(node, news, self.now);
                self.round(true);
            }
            Happening::News(..) => {}
            Happening::Supervisor(node, event) => self.supervise(node, event),
            Happening::Settle(node, at) => {
                self.hosts.get_mut(&node).unwrap().edge.as_mut().unwrap().settle(&at);
                self.publish(node);
            }
        }
    }

    fn publish(&mut self, node: NodeId) {
        let report = Arc::new(self.hosts.get_mut(&node).unwrap().report());
        self.after(20, Happening::News(self.run, node, News::Heard(Some(report))));
    }

    /// An order from a coordinator that has since died still arrives, and its answer may be lost.
    fn obey(&mut self, run: u64, node: NodeId, order: Order) {
        let lost = self.unlucky(0.05).then(|| Problem::new(ProblemCode::Unavailable, "timed out"));
        let host = self.hosts.get_mut(&node).unwrap();
        let news = match order {
            Order::Watch { .. } => return self.publish(node),
            Order::FetchRender => {
                News::RenderFetched(Ok(host.edge.as_ref().unwrap().render.clone().unwrap()))
            }
            Order::PutReplicas(set) => {
                let admitted = set.fence.admit(host.supervisor.fence());
                if admitted.is_ok() {
                    self.supervise(node, Event::Wanted(set));
                }
                let report = Arc::new(self.hosts.get_mut(&node).unwrap().report());
                News::ReplicasPut(admitted.and(lost.map_or(Ok(report), Err)))
            }
            Order::Apply(request) => {
                let begun = host.edge.as_mut().unwrap().apply(*request);
                let ack = Box::new(ApplyAck { outcome: Outcome::Runtime, report: host.report() });
                let stale =
                    begun.is_none().then(|| Problem::new(ProblemCode::StaleBaseline, "stale"));
                begun
                    .into_iter()
                    .flatten()
                    .for_each(|at| self.after(1500, Happening::Settle(node, at)));
                self.check_routes(node);
                self.publish(node);
                News::Applied(stale.or(lost).map_or(Ok(ack), Err))
            }
            Order::Forget => return,
            Order::ShipBlob(_) => unreachable!("no service has an artifact"),
        };
        self.after(20, Happening::News(run, node, news));
    }

    fn supervise(&mut self, node: NodeId, event: Event) {
        let host = self.hosts.get_mut(&node).unwrap();
        if let Event::Ended { id, .. } = &event {
            host.processes.remove(id);
        }
        let before = host.supervisor.report();
        let effects = host.supervisor.handle(event, self.now.moment);
        if host.supervisor.report() != before {
            self.publish(node);
        }
        let trouble = |cause| Trouble { cause, output: Vec::new() };
        for effect in effects {
            let (delay, event) = match effect {
                Effect::Launch(replica) => {
                    let crashes = replica.command[0] == "crashes"
                        || replica.command[0] == format!("crashes-in-slot-{}", replica.slot);
                    let id = replica.id;
                    self.launch(node, replica);
                    let ended =
                        Event::Ended { id, trouble: Some(trouble(Cause::Exited { code: 1 })) };
                    (None, if crashes { ended } else { Event::Launched { id, pid: 1 } })
                }
                Effect::Probe { replica, attempt, after } => {
                    let hangs = (replica.command[0] == "hangs")
                        .then(|| trouble(Cause::CheckFailed { message: String::new() }));
                    (
                        Some(after),
                        Event::Probed {
                            id: replica.id,
                            attempt,
                            result: hangs.map_or(Ok(()), Err),
                        },
                    )
                }
                Effect::Terminate(id) => {
                    self.check_stop(id);
                    (None, Event::Ended { id, trouble: None })
                }
                Effect::Rest { id, attempt, time } => (Some(time), Event::Rested { id, attempt }),
                Effect::Remove(id) => (None, Event::Removed { id }),
                Effect::Remember(..) => continue,
            };
            match delay {
                Some(delay) => self.at(delay, Happening::Supervisor(node, event)),
                None => self.after(300, Happening::Supervisor(node, event)),
            }
        }
    }

    fn edges(&self) -> impl Iterator<Item = &Edge> {
        self.hosts.values().filter_map(|host| host.edge.as_ref())
    }

    fn launch(&mut self, node: NodeId, replica: Arc<shared::wire::replica::WantedReplica>) {
        let (seed, id) = (self.seed, replica.id);
        let Some(Record::Replica(stored)) = self.store.get(&Key::Replica(id)) else {
            panic!("seed {seed}: {id} was started before it was committed");
        };
        let strangers = self
            .edges()
            .flat_map(|edge| &edge.servers)
            .filter(|(at, _)| at.server.as_str() != id.to_string());
        assert!(
            strangers.into_iter().all(|(_, (address, _))| Some(*address) != replica.listen),
            "seed {seed}: a routed port was reused"
        );
        let processes = &mut self.hosts.get_mut(&node).unwrap().processes;
        processes.insert(id, Process { replica, reserve: stored.reserve });
        let reserved =
            processes.values().fold(Resources::default(), |sum, process| sum + process.reserve);
        assert!(reserved.fits_in(CAPACITY), "seed {seed}: {node} is over its capacity");
    }

    fn check_stop(&mut self, id: ReplicaId) {
        let reachable = self
            .edges()
            .flat_map(|edge| edge.servers.keys())
            .any(|at| at.server.as_str() == id.to_string());
        assert!(!reachable, "seed {}: {id} was stopped while a proxy could reach it", self.seed);
        self.planned_stops += 1;
    }

    /// Every route leads to a replica of its own service that runs and gets traffic.
    fn check_routes(&self, node: NodeId) {
        let edge = self.hosts[&node].edge.as_ref().unwrap();
        let Some(render) = &edge.render else { return };
        for (route, backend) in map::entries(render.files()["routes.map"].text()) {
            let own = edge.servers.iter().filter(|(at, (_, reach))| {
                at.backend.as_str() == backend && *reach == Reach::Routed
            });
            let mut processes = own.filter_map(|(_, (address, _))| {
                self.hosts
                    .values()
                    .flat_map(|host| host.processes.values())
                    .find(|p| p.replica.listen == Some(*address))
            });
            let served =
                processes.any(|process| route.starts_with(process.replica.service.as_str()));
            assert!(served, "seed {}: nothing serves {route} on {node}", self.seed);
        }
    }
}

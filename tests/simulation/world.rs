//! The clock, and the network between the engine and its hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use agent::supervisor::{Effect, Event};
use coordinator::engine::{Engine, News, Order};
use planner::Now;
use planner::fleet::{Applicant, JoinToken, Key, Record, Service};
use planner::proposal::Approval;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shared::digest::Digest;
use shared::ids::{NodeId, RequestId, ServiceName, Slot};
use shared::plan::{Intent, Plan};

use shared::proxy::op::ServerRef;
use shared::units::{Cpu, Moment, Period, Resources, Size, Timestamp};
use shared::wire::node::{Grant, HostFacts, NodeRole};
use shared::wire::proxy::{ApplyAck, Outcome};
use shared::wire::replica::{Cause, Restart, Trouble};
use shared::wire::{Problem, ProblemCode};

use crate::cloud::Cloud;
use crate::hosts::{Edge, Host};
use crate::machines::{CloudEvent, GROUP};
use crate::operator::random_intent;

pub const CAPACITY: Resources = Resources { cpu: Cpu(4000), memory: Size(1 << 30) };

const CONVERGES_WITHIN: Duration = Duration::from_secs(1200);

pub enum Happening {
    Cloud(CloudEvent),
    Operator,
    RestartCoordinator,
    /// From the coordinator. Proxies still reach its replicas.
    Cut(NodeId),
    Mend(NodeId),
    /// With the run of the coordinator that the call belongs to.
    Order(u64, NodeId, Order),
    News(u64, NodeId, News),
    Supervisor(NodeId, Event),
    Settle(NodeId, ServerRef),
}

pub struct World {
    pub seed: u64,
    pub rng: SmallRng,
    pub now: Now,
    pub faults_end: Moment,
    agenda: BTreeMap<(Moment, u64), Happening>,
    scheduled: u64,
    pub engine: Engine,
    pub run: u64,
    pub store: BTreeMap<Key, Record>,
    pub hosts: BTreeMap<NodeId, Host>,
    /// Where each persistent slot first ran.
    pub data: BTreeMap<(ServiceName, Slot), NodeId>,
    pub planned_stops: usize,
    pub cloud: Cloud,
    pub cloud_roles: Vec<NodeRole>,
    pub commit_count: usize,
    /// The commits right after which the coordinator is killed, before it can act on them.
    pub kill_after: BTreeSet<usize>,
    join_count: u32,
}

pub fn engine(records: Vec<Record>, seed: u64) -> Engine {
    Engine::new(records, seed).with_provider(GROUP.parse().unwrap(), "made-up")
}

fn timed_out() -> Problem {
    Problem::new(ProblemCode::Unavailable, "timed out")
}

impl World {
    pub fn empty(seed: u64) -> Self {
        Self {
            seed,
            rng: SmallRng::seed_from_u64(seed),
            now: Now::default(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            engine: engine(Vec::new(), seed),
            run: 0,
            store: BTreeMap::new(),
            hosts: BTreeMap::new(),
            planned_stops: 0,
            faults_end: Moment::default(),
            data: BTreeMap::new(),
            cloud: Cloud::default(),
            cloud_roles: Vec::new(),
            commit_count: 0,
            kill_after: BTreeSet::new(),
            join_count: 0,
        }
    }

    /// Three workers and two edges, with no operator and no faults.
    pub fn calm(seed: u64) -> Self {
        let mut world = Self::empty(seed);
        for number in 1..=5 {
            world.join(
                &format!("host-{number}"),
                "default",
                &[if number <= 3 { NodeRole::Worker } else { NodeRole::Edge }],
            );
        }
        world.settle();
        world
    }

    pub fn restless(seed: u64) -> Self {
        let mut world = Self::calm(seed);
        world.faults_end = world.now.moment + Duration::from_secs(240);
        for _ in 0..2 {
            let node = NodeId::from_bits(world.rng.random_range(1..=3));
            let (from, time) = (world.rng.random_range(0..150), world.rng.random_range(1..80));
            world.at(Duration::from_secs(from), Happening::Cut(node));
            world.at(Duration::from_secs(from + time), Happening::Mend(node));
        }
        for _ in 0..45 {
            world.after(230_000, Happening::Operator);
        }
        for _ in 0..4 {
            world.after(230_000, Happening::RestartCoordinator);
        }
        world
    }

    pub fn join(&mut self, name: &str, group: &str, roles: &[NodeRole]) {
        self.join_count += 1;
        let (id, secret) = (NodeId::from_bits(self.join_count.into()), Digest::of(name));
        let grant = Grant {
            roles: roles.to_vec(),
            group: group.parse().unwrap(),
            labels: Default::default(),
        };
        let token = JoinToken { secret, grant, expires_at: self.now.wall + Period::seconds(1) };
        self.engine.add_join_token(token, self.now).unwrap();
        // Few ports, so that one given out too early is soon given out again.
        let port_range = "20000-20023".parse().unwrap();
        let address = (((127 << 24) + self.join_count).to_be_bytes(), 1).into();
        let host =
            HostFacts { address, capacity: CAPACITY, port_range, listen: Default::default() };
        let applicant = Applicant {
            secret,
            id,
            name: name.parse().unwrap(),
            key: secret,
            host,
            haproxy_problem: None,
        };
        let host = self.hosts.entry(self.engine.join(applicant, self.now).unwrap().id).or_default();
        (host.name, host.edge, host.facts.can_reboot) =
            (name.into(), roles.contains(&NodeRole::Edge).then(Edge::default), true);
        self.round(false);
    }

    pub fn set_cut_off(&mut self, node: NodeId, is_cut_off: bool) {
        let Some(host) = self.hosts.get_mut(&node) else { return };
        if !std::mem::replace(&mut host.is_cut_off, is_cut_off) {
            self.engine.handle(node, News::Heard(None), self.now);
        }
        host.was_cut_off |= is_cut_off;
        self.publish(node);
    }

    pub fn restart_coordinator(&mut self) {
        self.run += 1;
        self.engine = engine(self.store.values().cloned().collect(), self.rng.random());
        self.round(false);
    }

    /// The operator asks for nothing more, and no further fault begins.
    pub fn calm_down(&mut self) {
        self.faults_end = self.now.moment;
        let is_trouble = |it: &Happening| {
            matches!(it, Happening::Operator | Happening::RestartCoordinator | Happening::Cut(_))
        };
        self.agenda.retain(|_, happening| !is_trouble(happening));
    }

    pub fn at(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now.moment + delay, self.scheduled), happening);
    }

    pub fn after(&mut self, most_ms: u64, happening: Happening) {
        let delay = Duration::from_millis(self.rng.random_range(1..=most_ms));
        self.at(delay, happening);
    }

    fn unlucky(&mut self, chance: f64) -> bool {
        self.now.moment < self.faults_end && self.rng.random_bool(chance)
    }

    /// Takes whatever comes next.
    pub fn step(&mut self) {
        let next = self.agenda.keys().next().map(|(at, _)| *at);
        let wake = self.engine.wake_at().filter(|wake| next.is_none_or(|next| *wake < next));
        self.now.moment = wake.or(next).expect("the engine has a pulse").max(self.now.moment);
        self.now.wall = Timestamp::default() + self.now.moment.0.into();
        match if wake.is_none() { self.agenda.pop_first() } else { None } {
            Some((_, happening)) => self.happen(happening),
            None => self.round(true),
        }
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now.moment + time;
        while self.now.moment < end {
            self.step();
        }
    }

    /// Lets the faults end, then opens every node again.
    pub fn run(&mut self) {
        self.pass(self.faults_end - self.now.moment);
        let (began, workers) = (self.now.moment, kit::model::names("host-1 host-2 host-3"));
        while !self
            .ask(Intent::Uncordon { nodes: workers.clone() })
            .is_some_and(|plan| plan.changes_nothing())
        {
            for id in self.engine.fleet().running_operations().map(|op| op.id).collect::<Vec<_>>() {
                let _ = self.engine.set_paused(id, false, self.now);
            }
            self.pass(Duration::from_secs(5));
            self.check_patience(began);
        }
        for id in self.engine.fleet().running_operations().map(|op| op.id).collect::<Vec<_>>() {
            let _ = self.engine.set_paused(id, false, self.now);
        }
        // A broken version is not rolled back if the slots that it breaks were stopped when it came.
        let is_suspect = |service: &Service| {
            !service.can_move() && service.spec.run.command[0].to_string() != "works"
        };
        let suspect = |world: &Self| {
            world.engine.fleet().services().find(|it| is_suspect(it)).map(|it| it.name().clone())
        };
        while let Some(service) = suspect(self) {
            self.ask(Intent::Remove { service });
            self.pass(Duration::from_secs(5));
            self.check_patience(began);
        }
        self.settle();
    }

    fn check_patience(&self, since: Moment) {
        assert!(
            self.now.moment < since + CONVERGES_WITHIN,
            "seed {} did not converge: {:#?}",
            self.seed,
            self.engine.status()
        );
    }

    pub fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        let began = self.now.moment;
        while !holds(self) {
            self.step();
            self.check_patience(began);
        }
    }

    /// Until the fleet has converged, with exactly the processes that it wants.
    pub fn settle(&mut self) {
        let began = self.now.moment;
        loop {
            self.pass(Duration::from_secs(1));
            let status = self.engine.status();
            let running: usize = self.hosts.values().map(|host| host.processes.len()).sum();
            let quarantined = || {
                self.engine
                    .fleet()
                    .nodes()
                    .map(|node| self.engine.fleet().replicas_on(node.id).count())
                    .sum::<usize>()
                    > running
            };
            if status.converged
                && running == status.services.iter().map(|s| s.wanted).sum::<usize>()
                && !quarantined()
            {
                return assert!(
                    self.engine.plan(self.now).is_empty(),
                    "seed {}: it still plans",
                    self.seed
                );
            }
            self.check_patience(began);
        }
    }

    /// Approves whatever plan can be carried out.
    pub fn ask(&mut self, intent: Intent) -> Option<Plan> {
        let plan = self.engine.preview(intent, self.now).ok()?;
        if plan.executable {
            let approval = Approval {
                approver: String::new(),
                request: RequestId::from_bits(self.rng.random()),
            };
            self.engine.submit(plan.clone(), Default::default(), approval, self.now).unwrap();
            self.round(true);
        }
        Some(plan)
    }

    pub fn roll_backs(&self) -> usize {
        self.engine.fleet().operations().filter(|operation| operation.failure.is_some()).count()
    }

    pub fn round(&mut self, may_fail: bool) {
        let writes = self.engine.plan(self.now);
        let fails = may_fail && !writes.is_empty() && self.unlucky(0.03);
        let commits = !writes.is_empty() && !fails;
        for (key, record) in writes.into_iter().filter(|_| !fails) {
            match record {
                Some(record) => self.store.insert(key, record),
                None => self.store.remove(&key),
            };
        }
        self.commit_count += usize::from(commits);
        if commits && self.kill_after.remove(&self.commit_count) {
            return self.restart_coordinator();
        }
        for (node, order) in
            self.engine.act(if fails { Err("disk full".into()) } else { Ok(()) }, self.now)
        {
            let most_ms = if self.unlucky(0.05) { 3000 } else { 20 };
            self.after(most_ms, Happening::Order(self.run, node, order));
        }
        self.send_errands();
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Operator if self.rng.random_bool(0.15) => {
                let running =
                    self.engine.fleet().running_operations().next().map(|op| (op.id, op.paused));
                match running {
                    Some((id, _)) if self.rng.random_bool(0.6) => {
                        self.engine.abort(id, self.now).unwrap()
                    }
                    // One that is rolling back refuses.
                    Some((id, paused)) => drop(self.engine.set_paused(id, !paused, self.now)),
                    None => {}
                }
                self.round(true);
            }
            Happening::Operator => {
                let intent = random_intent(&mut self.rng);
                self.ask(intent);
            }
            Happening::RestartCoordinator => self.restart_coordinator(),
            Happening::Cut(node) => self.set_cut_off(node, true),
            Happening::Mend(node) => self.set_cut_off(node, false),
            Happening::Cloud(event) => self.in_the_cloud(event),
            Happening::Order(run, node, Order::Watch { .. }) if !self.hosts.contains_key(&node) => {
                self.after(20, Happening::News(run, node, News::Silent(timed_out())))
            }
            Happening::Order(_, node, _)
            | Happening::Supervisor(node, _)
            | Happening::Settle(node, _)
                if !self.hosts.contains_key(&node) => {}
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

    pub fn publish(&mut self, node: NodeId) {
        let host = self.hosts.get_mut(&node).unwrap();
        let news = if host.is_cut_off {
            News::Silent(timed_out())
        } else {
            News::Heard(Some(Arc::new(host.report())))
        };
        // One watch brings these, so they come in order.
        let at = host
            .heard_at
            .max(self.now.moment + Duration::from_millis(self.rng.random_range(1..=20)));
        host.heard_at = at;
        self.at(at - self.now.moment, Happening::News(self.run, node, news));
    }

    /// An order from a coordinator that has since died still arrives, and its answer may be lost.
    fn obey(&mut self, run: u64, node: NodeId, order: Order) {
        let lost = self.unlucky(0.05).then(timed_out);
        let host = self.hosts.get_mut(&node).unwrap();
        let news = match order {
            Order::Watch { .. } => return self.publish(node),
            Order::PutReplicas(_) if host.is_cut_off => News::ReplicasPut(Err(timed_out())),
            Order::Apply(_) if host.is_cut_off => News::Applied(Err(timed_out())),
            Order::FetchRender => {
                News::RenderFetched(Ok(host.edge.as_ref().unwrap().render.clone().unwrap()))
            }
            Order::PutReplicas(set) => {
                let admitted = set.fence.admit(host.supervisor.fence());
                if admitted.is_ok() {
                    let reboot = set.reboot;
                    host.deposit.clone_from(&set.deposit);
                    self.supervise(node, Event::Wanted(set));
                    reboot.into_iter().for_each(|order| self.reboot(node, order));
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
                Effect::Launch(replica) if replica.restart == Restart::Never => {
                    let code = i32::from(replica.command[0] != "works");
                    (
                        None,
                        Event::Ended {
                            id: replica.id,
                            trouble: Some(trouble(Cause::Exited { code })),
                        },
                    )
                }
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
}

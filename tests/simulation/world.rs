//! The clock, and the agenda of all that is yet to happen.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use engine::{Engine, News, Order};
use planner::controllers::backups::BackupJob;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shared::base::digest::Digest;
use shared::base::ids::{NodeId, ServiceName};
use shared::base::units::{Cpu, Moment, Now, Period, Resources, Size, Timestamp};
use shared::wire::credentials::CaTrust;
use shared::wire::node::{Feature, Grant, HostFacts, NodeRole};
use state::fleet::Applicant;
use state::records::JoinToken;

use crate::agents::HostEvent;
use crate::cloud::Cloud;
use crate::coordinators::{Deposed, Term, engine};
use crate::faults::{Mishap, Weather};
use crate::hosts::Host;
use crate::ledger::Ledger;
use crate::machines::CloudEvent;
use crate::network::Caller;
use crate::operator::{Habits, Request};
use crate::proxy::Setup;
use crate::store::Store;
use crate::volumes::Copy;
use crate::worker::{NEW, OLD};

pub const CAPACITY: Resources = Resources { cpu: Cpu(4000), memory: Size(1 << 30) };

/// Each `u64` is the run of the coordinator that takes part.
pub enum Happening {
    Cloud(CloudEvent),
    Operator,
    Retry(Box<Request>),
    Mishap(Mishap),
    Mend(NodeId),
    /// The next coordinator takes over from this one.
    Election(u64),
    Wake(u64),
    Send(u64, NodeId, Order),
    Order(Caller, NodeId, Order),
    News(u64, NodeId, News),
    Copy(u64, Box<Copy>),
    /// With the tries that it has had.
    Backup(u64, Box<BackupJob>, u32),
    Host(NodeId, HostEvent),
    Installer(crate::packages::InstallerEvent),
}

impl Happening {
    /// The coordinator without which it cannot happen.
    fn needs(&self) -> Option<u64> {
        match self {
            Self::Send(run, ..)
            | Self::News(run, ..)
            | Self::Copy(run, _)
            | Self::Backup(run, ..)
            | Self::Cloud(CloudEvent::ProviderAnswer(run, _)) => Some(*run),
            _ => None,
        }
    }
}

pub struct World {
    pub seed: u64,
    pub rng: SmallRng,
    /// The true time. The coordinator's is [`Self::clock`].
    pub now: Now,
    pub agenda: BTreeMap<(Moment, u64), Happening>,
    scheduled: u64,
    pub engine: Engine,
    pub term: Term,
    pub deposed: Option<Deposed>,
    pub store: Store,
    pub store_full_until: Moment,
    pub hosts: BTreeMap<NodeId, Host>,
    /// A process or a proxy has changed since the promises were last checked.
    pub hosts_changed: bool,
    /// Until when each service fails its checks.
    pub outages: BTreeMap<ServiceName, Moment>,
    pub installers: crate::packages::Installers,
    pub cloud: Cloud,
    pub cloud_roles: Vec<NodeRole>,
    pub weather: Weather,
    pub faults_end: Moment,
    pub habits: Habits,
    pub ledger: Ledger,
    pub tally: BTreeMap<&'static str, u64>,
    pub joins_old_agents: bool,
    /// What the coordinator's key files have.
    pub keys: CaTrust,
    pub commit_count: usize,
    /// The commits right after which the coordinator is killed, before it can act on them.
    pub kill_after: BTreeSet<usize>,
    join_count: u32,
    port_range: &'static str,
}

impl World {
    pub fn empty(seed: u64) -> Self {
        Self {
            seed,
            rng: SmallRng::seed_from_u64(seed),
            now: Now::default(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            // With the same seed, the planner and the operator would draw the same ids.
            engine: engine(Vec::new(), seed ^ (1 << 63)),
            term: Term::default(),
            deposed: None,
            store: Store::default(),
            store_full_until: Moment::default(),
            hosts: BTreeMap::new(),
            hosts_changed: false,
            outages: BTreeMap::new(),
            installers: Default::default(),
            cloud: Cloud::default(),
            cloud_roles: Vec::new(),
            weather: Weather::default(),
            faults_end: Moment::default(),
            habits: Habits::default(),
            ledger: Ledger::default(),
            tally: BTreeMap::new(),
            joins_old_agents: false,
            keys: crate::rotation::first_ca(),
            commit_count: 0,
            kill_after: BTreeSet::new(),
            join_count: 0,
            // Few ports, so that one given out too early is soon given out again.
            port_range: "20000-20023",
        }
    }

    /// Three workers and two edges, with no operator and no faults.
    pub fn calm(seed: u64) -> Self {
        Self::empty(seed).with_five_nodes()
    }

    /// The same, for services that have several ports each.
    pub fn roomy(seed: u64) -> Self {
        Self { port_range: "20000-20047", ..Self::empty(seed) }.with_five_nodes()
    }

    fn with_five_nodes(self) -> Self {
        let mut world = self;
        for number in 1..=5 {
            let role = if number <= 3 { NodeRole::Worker } else { NodeRole::Edge };
            world.join(&format!("host-{number}"), "default", &[role]);
        }
        world.settle();
        world
    }

    /// The seed also picks the length of the run, and which faults and features it has at all.
    pub fn restless(seed: u64) -> Self {
        let mut world = Self::empty(seed);
        if seed.is_multiple_of(5) {
            world.go_back_to_the_release();
        }
        let mut world = world.with_five_nodes();
        let seconds = world.rng.random_range(30..=150);
        world.upgrade_agents_within(seconds * 400);
        world.habits = Habits::random(&mut world.rng, seed % 4 == 1);
        if world.habits.copies {
            world.turn_on_backups();
        }
        world.stir(Duration::from_secs(seconds));
        world.at(Duration::ZERO, Happening::Operator);
        for _ in 0..seconds / 5 {
            world.after(seconds * 1000, Happening::Operator);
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
        let now = self.clock();
        let token = JoinToken {
            created_by: String::new(),
            secret,
            grant,
            expires_at: now.wall + Period::seconds(1),
        };
        self.engine.add_join_token(token, now).unwrap();
        let port_range = self.port_range.parse().unwrap();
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
        let id = self.engine.join(applicant, now).unwrap().id;
        // A fleet has the new HAProxy, the old one, or both.
        let version = [OLD, NEW, [OLD, NEW][self.join_count as usize % 2]][self.seed as usize % 3];
        let reload_interval = Duration::from_secs(if self.seed.is_multiple_of(4) { 10 } else { 1 });
        let setup = Setup { version, reload_interval };
        let mut host = Host::new(name, roles.contains(&NodeRole::Edge), setup);
        host.facts.features.extend(Feature::ALL.into_iter().filter(|_| !self.joins_old_agents));
        self.hosts.insert(id, host);
        if self.engine.fleet().settings().mesh.is_some() {
            self.offer(id);
        }
        self.round(false);
    }

    pub fn at(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now.moment + delay, self.scheduled), happening);
    }

    pub fn up_to(&mut self, most_ms: u64) -> Duration {
        Duration::from_millis(self.rng.random_range(1..=most_ms))
    }

    pub fn after(&mut self, most_ms: u64, happening: Happening) {
        let delay = self.up_to(most_ms);
        self.at(delay, happening);
    }

    /// For the replay of one seed.
    pub fn trace(&self, what: std::fmt::Arguments) {
        if crate::seeds::is_replay() {
            println!("{:9.3} {what}", self.now.moment.0.as_secs_f64());
        }
    }

    pub fn count(&mut self, what: &'static str) {
        self.trace(format_args!("[{what}]"));
        *self.tally.entry(what).or_default() += 1;
    }

    /// Takes whatever comes next, and checks the promises.
    pub fn step(&mut self) {
        let next = self.agenda.keys().next().map(|(at, _)| *at);
        let wake = self.leader_wakes_at().filter(|wake| next.is_none_or(|next| *wake < next));
        self.now.moment = wake.or(next).expect("the engine has a pulse").max(self.now.moment);
        self.now.wall = Timestamp::default() + self.now.moment.0.into();
        match if wake.is_none() { self.agenda.pop_first() } else { None } {
            Some((_, happening)) => self.happen(happening),
            None => drop(self.round(true)),
        }
        if std::mem::take(&mut self.hosts_changed) {
            self.check_hosts();
        }
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now.moment + time;
        while self.now.moment < end {
            self.step();
        }
    }

    pub fn happen(&mut self, happening: Happening) {
        if let Some(run) = happening.needs().filter(|run| !self.is_awake(*run)) {
            return self.keep_for(run, happening);
        }
        match happening {
            Happening::Cloud(event) => self.in_the_cloud(event),
            Happening::Installer(event) => self.in_an_installer(event),
            Happening::Operator => self.operate(),
            Happening::Retry(request) => self.submit(*request),
            Happening::Mishap(mishap) => self.suffer(mishap),
            Happening::Mend(node) => self.set_cut_off(node, false),
            Happening::Election(run) if run == self.term.run => self.hold_election(),
            Happening::Election(_) => {}
            Happening::Wake(run) => self.wake(run),
            Happening::Send(run, node, order) => self.send(run, node, order),
            Happening::Order(caller, node, order) => self.deliver(caller, node, order),
            Happening::News(run, node, news) => self.tell(run, node, news),
            Happening::Copy(run, copy) => self.go_on_copying(run, *copy),
            Happening::Backup(run, job, tries) => self.go_on_backing_up(run, *job, tries),
            Happening::Host(node, event) if self.hosts.contains_key(&node) => {
                self.on_the_host(node, event)
            }
            Happening::Host(..) => {}
        }
    }

    pub fn host(&mut self, node: NodeId) -> &mut Host {
        self.hosts.get_mut(&node).unwrap()
    }

    pub fn roll_backs(&self) -> usize {
        self.engine.fleet().operations().filter(|operation| operation.failure.is_some()).count()
    }
}

//! `tidewall upgrade`, over made-up installers that have the phases of packaging/installer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kit::model::apply;
use planner::operations::package::{Callee, InstallerCall};
use rand::Rng;
use rand::seq::IteratorRandom;
use shared::api::plan::{BlockerCode, Intent, Plan};
use shared::api::status::OperationState;
use shared::base::digest::Digest;
use shared::base::ids::{NodeId, OperationId};
use shared::base::units::Size;
use shared::spec::service::Artifact;
use shared::wire::node::Feature;
use shared::wire::package::InstallerPhase::{self, *};
use shared::wire::package::{
    Installation, InstallerGoal as Goal, InstallerOrder, InstallerReport, Package, PackageBuild,
};
use shared::wire::{Problem, ProblemCode};
use state::observed::installers::CoordinatorHost;

use crate::groups::{MINUTE, scale};
use crate::network::timed_out;
use crate::seeds;
use crate::world::{Happening, World};

const OLD: &str = "1";
const NEW: &str = "2";
/// Only the new version's agents have it.
const NEW_FEATURE: Feature = Feature::SharedVolumes;
const TRIAL: Duration = Duration::from_secs(120);
/// For a new agent to be given up. It is well over `lost_after`.
const HANG: Duration = Duration::from_secs(100);

/// `None` is the coordinator's host, which is no node.
type Place = Option<NodeId>;

pub enum InstallerEvent {
    /// With the run of the coordinator that awaits the answer, if one does.
    Call(Option<u64>, InstallerCall),
    Answer(u64, InstallerCall, Result<InstallerReport, Problem>),
    /// Its work in that phase ends.
    Done(Place, OperationId, InstallerPhase),
}

struct Machine {
    version: &'static str,
    operation: OperationId,
    phase: InstallerPhase,
}

#[derive(Default)]
pub struct Installers {
    machines: BTreeMap<Place, Machine>,
    calls: BTreeSet<(u64, (OperationId, usize, u64))>,
    /// Where the new version does not start.
    broken: Option<Place>,
}

fn build(version: &str, architecture: &str) -> PackageBuild {
    let (files, architecture) = (Digest::of(version), architecture.parse().unwrap());
    PackageBuild { version: version.parse().unwrap(), architecture, files }
}

fn package(version: &str, architecture: &str) -> Package {
    let artifact = Artifact { digest: Digest::of_json(&(version, architecture)), size: Size(1) };
    Package { build: build(version, architecture), artifact }
}

pub fn upgrade(version: &str) -> Intent {
    Intent::Upgrade { packages: vec![package(version, "amd64")] }
}

fn installation(place: Place, build: PackageBuild) -> Option<Installation> {
    Some(Installation::Packaged { build, boot: Digest::of_json(&place) })
}

impl Installers {
    pub fn coordinator_hosts(&self) -> Vec<CoordinatorHost> {
        let host = |machine: &Machine| CoordinatorHost {
            name: "first".parse().unwrap(),
            is_up: true,
            is_leader: true,
            installation: installation(None, build(machine.version, "amd64")),
        };
        self.machines.get(&None).map(host).into_iter().collect()
    }
}

impl World {
    /// Five nodes and the coordinator's host, all on the old package, with a service.
    pub fn installed(seed: u64) -> Self {
        let mut world = Self::calm(seed);
        for place in world.hosts.keys().copied().map(Some).chain([None]).collect::<Vec<_>>() {
            let machine = Machine { version: OLD, operation: OperationId(0), phase: Unaware };
            world.installers.machines.insert(place, machine);
            world.run_version(place, OLD);
            place.into_iter().for_each(|node| world.publish(node));
        }
        world.complete(apply(
            "[service.web]\ncommand = ['works']\nreplicas = 3\nroute = 'web.test'\ndrain = '1d'\nhealth.interval = '1h'",
        ));
        world.settle();
        world
    }

    fn machine(&mut self, place: Place) -> &mut Machine {
        self.installers.machines.get_mut(&place).unwrap()
    }

    fn run_version(&mut self, place: Place, version: &'static str) {
        self.machine(place).version = version;
        if let Some(node) = place {
            let facts = &mut self.host(node).facts;
            facts.installation = installation(place, build(version, "amd64"));
            facts.features = Feature::ALL.into();
            facts.features.retain(|it| version == NEW || *it != NEW_FEATURE);
        }
    }

    fn stop_daemon(&mut self, place: Place, time: Duration) {
        match place {
            Some(node) if !self.hosts[&node].is_agent_down => self.crash_agent(node, time),
            None if self.has_leader() => drop(self.crash()),
            _ => {}
        }
    }

    fn begin_phase(&mut self, place: Place, phase: InstallerPhase, time: Duration) {
        self.trace(format_args!("the installer of {place:?} is {phase}"));
        self.machine(place).phase = phase;
        let done = InstallerEvent::Done(place, self.machine(place).operation, phase);
        self.at(time, Happening::Installer(done));
    }

    pub fn call_installers(&mut self, calls: Vec<InstallerCall>) {
        let run = self.term.run;
        for call in calls {
            if self.installers.calls.insert((run, call.id())) {
                if self.unlucky(self.weather.repeats, "order repeated") {
                    self.after(
                        40_000,
                        Happening::Installer(InstallerEvent::Call(None, call.clone())),
                    );
                }
                let event = InstallerEvent::Call(Some(run), call);
                self.at(Duration::from_millis(250), Happening::Installer(event));
            }
        }
    }

    pub fn in_an_installer(&mut self, event: InstallerEvent) {
        match event {
            InstallerEvent::Call(run, call) => {
                let place = match &call.callee {
                    Callee::Agent(node) => Some(node.id),
                    Callee::Coordinator(_) => None,
                };
                let arrives = place.is_none_or(|node| self.hosts[&node].answers());
                let answer = arrives.then(|| self.instruct(place, call.order));
                let answer = answer.filter(|_| !self.unlucky(self.weather.losses, "answer lost"));
                if let Some(run) = run {
                    let event =
                        InstallerEvent::Answer(run, call, answer.unwrap_or(Err(timed_out())));
                    self.after(50, Happening::Installer(event));
                }
            }
            InstallerEvent::Answer(run, ..) if run != self.term.run => {}
            InstallerEvent::Answer(..) if !self.has_leader() => {
                self.after(1000, Happening::Installer(event));
            }
            InstallerEvent::Answer(_, call, answer) => {
                self.engine.take_installer_answer(&call, answer);
                self.round(true);
            }
            // Here a coordinator is stopped only while it runs.
            InstallerEvent::Done(None, ..) if !self.has_leader() => {
                self.after(1000, Happening::Installer(event));
            }
            InstallerEvent::Done(place, operation, phase) => {
                if (self.machine(place).operation, self.machine(place).phase) == (operation, phase)
                {
                    self.end_phase(place, phase);
                }
            }
        }
    }

    fn instruct(
        &mut self,
        place: Place,
        order: InstallerOrder,
    ) -> Result<InstallerReport, Problem> {
        let (soon, machine) = (self.up_to(3000), self.machine(place));
        if order.operation < machine.operation {
            return Err(Problem::new(ProblemCode::StaleFence, "it is late"));
        } else if order.operation > machine.operation {
            (machine.operation, machine.phase) = (order.operation, Unaware);
        }
        let phase = machine.phase;
        match (order.goal, phase) {
            (goal, _) if !goal.applies_in(phase) => {}
            (_, Preparing | Installing) => {}
            (Goal::Prepare, _) => self.begin_phase(place, Preparing, soon),
            (Goal::Install, _) => {
                self.check_turn(place);
                self.begin_phase(place, Installing, soon);
            }
            (Goal::Keep, _) => machine.phase = Kept,
            (Goal::PutBack, OnTrial | Kept) => self.begin_phase(place, PuttingBack, soon),
            (Goal::PutBack, _) => machine.phase = PutBack,
            (Goal::Finish, _) => machine.phase = Finished,
        }
        Ok(phase.into())
    }

    fn check_turn(&self, place: Place) {
        let machines = &self.installers.machines;
        let busy = machines.values().filter(|it| matches!(it.phase, Installing | OnTrial));
        assert_eq!(busy.count(), 0, "two hosts install at once");
        // An order that was late may come after the operation has turned round.
        let is_turned = self.engine.fleet().upgrade().is_none_or(|(it, _)| it.failure.is_some());
        assert!(
            place.is_none() || machines[&None].version == NEW || is_turned,
            "an agent is upgraded before the coordinator"
        );
    }

    fn end_phase(&mut self, place: Place, phase: InstallerPhase) {
        let soon = self.up_to(3000);
        match phase {
            Preparing => self.machine(place).phase = Prepared,
            Installing if self.installers.broken == Some(place) => {
                self.stop_daemon(place, HANG);
                self.begin_phase(place, PuttingBack, HANG - soon);
            }
            Installing => {
                self.stop_daemon(place, soon);
                self.run_version(place, NEW);
                self.begin_phase(place, OnTrial, TRIAL);
            }
            OnTrial => self.begin_phase(place, PuttingBack, soon),
            _ => {
                self.stop_daemon(place, soon);
                self.run_version(place, OLD);
                self.machine(place).phase = PutBack;
            }
        }
    }

    fn versions(&self) -> String {
        self.installers.machines.values().map(|it| it.version).collect()
    }

    fn place_of(&self, name: &str) -> Place {
        Some(self.engine.fleet().node_named(name).unwrap().id)
    }

    fn until_phase(&mut self, place: Place, phase: InstallerPhase) {
        self.until(|world| world.installers.machines[&place].phase == phase);
    }

    fn replica_pids(&self) -> Vec<u32> {
        self.processes().map(|(_, process)| process.pid).collect()
    }

    fn nodes_with_the_new_feature(&self) -> usize {
        self.engine.fleet().nodes().filter(|it| it.features.contains(&NEW_FEATURE)).count()
    }

    fn plan(&self, intent: Intent) -> Plan {
        self.engine.preview(intent, self.clock()).unwrap()
    }
}

#[test]
fn nothing_new_is_stored_until_the_last_host_is_kept() {
    let mut world = World::installed(1);
    let (pids, id) = (world.replica_pids(), world.begin(upgrade(NEW)));
    world.until_phase(world.place_of("host-5"), OnTrial);
    assert_eq!((&*world.versions(), world.nodes_with_the_new_feature()), ("222222", 0));
    assert!(
        world.engine.fleet().artifacts_in_use().contains(&package(NEW, "amd64").artifact.digest)
    );
    for intent in [apply("[service.more]\ncommand = ['works']"), upgrade(NEW)] {
        assert_eq!(world.plan(intent).blockers[0].code, BlockerCode::OperationInProgress);
    }
    assert!(world.plan(scale(4)).executable);

    world.until(|it| it.engine.fleet().operation(id).unwrap().is_past_return());
    assert!(world.engine.fleet().may_go_back());
    assert_eq!(world.engine.abort(id, world.clock()).unwrap_err().code, ProblemCode::Conflict);
    assert_eq!(world.end_of(id).state, OperationState::Succeeded);
    assert_eq!((world.nodes_with_the_new_feature(), world.replica_pids()), (5, pids));
    assert!(world.installers.machines.values().all(|it| it.phase == Finished));
    assert!(
        !world.engine.fleet().may_go_back() && world.engine.fleet().artifacts_in_use().is_empty()
    );
    assert!(world.plan(upgrade(NEW)).changes_nothing());
}

#[test]
fn a_third_agent_that_hangs_is_not_lost_and_all_go_back_with_the_coordinator_last() {
    let mut world = World::installed(1);
    world.installers.broken = Some(world.place_of("host-3"));
    let (pids, id) = (world.replica_pids(), world.begin(upgrade(NEW)));
    let operation = world.end_of(id);
    let failure = operation.failure.unwrap();
    assert_eq!((&*failure.reason, failure.leftovers.len()), ("host-3 failed on 2", 0));
    let back =
        operation.events.iter().filter_map(|it| it.message.split_once(": is back on its old"));
    assert_eq!(back.map(|it| it.0).collect::<Vec<_>>(), ["host-3", "host-2", "host-1", "first"]);
    assert_eq!((&*world.versions(), world.replica_pids()), ("111111", pids));
    let mut events = world.engine.fleet().events_after(Default::default());
    assert_eq!(events.find(|it| it.message.contains("lost")), None);
}

#[test]
fn a_pause_lets_the_host_on_trial_finish_and_an_abort_puts_all_back() {
    let mut world = World::installed(1);
    let id = world.begin(upgrade(NEW));
    world.until_phase(world.place_of("host-2"), Installing);
    world.engine.set_paused(id, true, world.clock()).unwrap();
    world.pass(MINUTE);
    let commit_count = world.commit_count;
    world.pass(30 * MINUTE);
    assert_eq!((&*world.versions(), world.commit_count), ("222111", commit_count));
    world.engine.set_paused(id, false, world.clock()).unwrap();
    world.until_phase(world.place_of("host-4"), Installing);
    world.engine.abort(id, world.clock()).unwrap();
    assert_eq!(world.end_of(id).failure.unwrap().reason, "it was aborted");
    assert_eq!(world.versions(), "111111");
}

#[test]
fn a_node_that_is_off_is_left_out_and_taken_by_the_next_run() {
    let mut world = World::installed(1);
    let [before, meanwhile] = ["host-1", "host-3"].map(|it| world.place_of(it).unwrap());
    world.set_cut_off(before, true);
    world.pass(MINUTE);
    assert!(world.plan(upgrade(NEW)).warnings[0].starts_with("host-1 is left out: it does not"));
    let id = world.begin(upgrade(NEW));
    world.set_cut_off(meanwhile, true);
    assert_eq!(world.end_of(id).state, OperationState::Succeeded);
    assert_eq!(world.versions(), "212122");

    world.set_cut_off(before, false);
    world.set_cut_off(meanwhile, false);
    world.settle();
    let warnings = world.engine.status().warnings;
    let behind = warnings.iter().filter(|it| it.contains("has Tidewall 1, and the coordinator 2"));
    assert_eq!(behind.count(), 2);
    assert_eq!(world.plan(upgrade(NEW)).changes.len(), 2);
    world.complete(upgrade(NEW));
    assert_eq!(world.versions(), "222222");
}

#[test]
fn a_node_that_falls_silent_once_something_is_new_puts_all_back() {
    for (silent, reason, versions) in [
        ("host-4", "host-4 is lost to a coordinator on 2", "111111"),
        ("host-1", "host-1 is lost since it went to 2", "121111"),
    ] {
        let mut world = World::installed(1);
        let id = world.begin(upgrade(NEW));
        world.until_phase(world.place_of("host-2"), Installing);
        world.set_cut_off(world.place_of(silent).unwrap(), true);
        assert_eq!(world.end_of(id).failure.unwrap().reason, reason);
        assert_eq!(world.versions(), versions);
    }
}

#[test]
fn a_host_that_cannot_be_put_back_is_named() {
    let mut world = World::installed(1);
    let id = world.begin(upgrade(NEW));
    world.until_phase(world.place_of("host-2"), Installing);
    world.set_cut_off(world.place_of("host-1").unwrap(), true);
    world.engine.abort(id, world.clock()).unwrap();
    let leftovers = world.end_of(id).failure.unwrap().leftovers;
    assert!(matches!(&leftovers[..], [it] if it.starts_with("host-1 may still")), "{leftovers:?}");
    assert_eq!(world.versions(), "121111");
}

#[test]
fn each_architecture_needs_a_package_and_a_host_without_one_is_left_out() {
    let mut world = World::installed(1);
    let [arm, by_hand] = ["host-1", "host-2"].map(|it| world.place_of(it).unwrap());
    world.host(arm).facts.installation = installation(Some(arm), build(OLD, "arm64"));
    let why = "is not an installed host".into();
    world.host(by_hand).facts.installation = Some(Installation::Unmanaged { why });
    [arm, by_hand].into_iter().for_each(|node| world.publish(node));
    world.settle();
    let blockers = world.plan(upgrade(NEW)).blockers;
    assert_eq!(blockers[0].message, "host-1 is arm64; give a package for that architecture too");

    let with = |other| Intent::Upgrade { packages: vec![package(NEW, "amd64"), other] };
    let plan = world.plan(with(package(NEW, "arm64")));
    let hosts: Vec<_> = plan.changes.iter().map(|it| &it.target).collect();
    assert_eq!(hosts, ["first", "host-1", "host-3", "host-4", "host-5"]);
    assert!(plan.changes[1].edits[0].to.as_ref().unwrap().starts_with("2 (arm64"));
    assert!(plan.executable && plan.warnings[0].starts_with("host-2 is left out: it is not"));
    for (other, why) in [(package("3", "arm64"), "one version"), (package(NEW, "amd64"), "two of")]
    {
        assert!(world.engine.preview(with(other), world.clock()).unwrap_err().detail.contains(why));
    }
}

#[test]
fn random_upgrades_under_faults_leave_no_host_in_between_unnamed() {
    let mut outcomes = BTreeSet::new();
    let count = seeds::each("upgrades", 40, |seed| {
        let mut world = World::installed(seed);
        let broken = world.installers.machines.keys().copied().choose(&mut world.rng);
        world.installers.broken = broken.filter(|_| world.rng.random_bool(0.3));
        let id = world.begin(upgrade(NEW));
        world.stir(MINUTE);
        while !world.has_leader() || !world.engine.fleet().operation(id).unwrap().is_settled() {
            world.step();
            let is_open = world.has_leader() && world.engine.fleet().may_go_back();
            assert!(!is_open || world.nodes_with_the_new_feature() == 0);
            assert!(world.now.moment < world.faults_end + 30 * MINUTE, "it does not end");
        }
        world.pass(world.faults_end - world.now.moment + 2 * TRIAL);
        world.run();
        let operation = world.end_of(id);
        let failure = operation.failure.as_ref();
        let left_out =
            operation.events.iter().map(|it| &it.message).filter(|it| it.contains("left out"));
        let named: Vec<_> =
            left_out.chain(failure.into_iter().flat_map(|it| &it.leftovers)).collect();
        for (place, machine) in &world.installers.machines {
            let name = place.map_or("first", |node| &world.hosts[&node].name);
            let is_as_all = machine.version == if failure.is_some() { OLD } else { NEW };
            assert!(
                is_as_all || named.iter().any(|it| it.starts_with(name)),
                "{name}: {operation:#?}"
            );
        }
        outcomes.insert(failure.is_some());
        world
    });
    assert!(count < 40 || outcomes.len() == 2);
}

//! Random changes to whole applications: a party that shares volumes, services with further ports, a
//! cluster, and two projects whose services have the same names.

use std::collections::BTreeMap;

use kit::model::{apply, names};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use shared::api::plan::Intent;
use shared::base::ids::{ReplicaId, Slot};
use shared::spec::volume::SlotId;

use crate::faults::Mishap::*;
use crate::groups::MINUTE;
use crate::seeds;
use crate::world::World;

pub const UPLOADS: &str = "volumes.uploads = { at = \"uploads\", from = \"app\" }";

pub fn service(name: &str, version: u32, more: &str) -> String {
    format!(
        "[service.{name}]\ncommand = [\"works\", {version}]\ncpu = 0.1\ndrain = \"2s\"\n\
         health.interval = \"1h\"\nupdate.deadline = \"60s\"\n{more}\n"
    )
}

/// `app` lends its volume to all the others.
pub fn party(version: u32) -> [String; 5] {
    let lender =
        "route = \"app.test\"\nvolumes.uploads = \"uploads\"\nstandby = { every = \"10s\" }";
    let front = format!("route = \"front.test\"\nreplicas = 2\nuses = [\"app\"]\n{UPLOADS}");
    let thumbs = format!("route = \"thumbs.test\"\nvolumes.cache = \"cache\"\n{UPLOADS}");
    let worker = format!("port = false\nhealth.min_uptime = \"1s\"\n{UPLOADS}");
    [
        service("app", version, lender),
        service("front", version, &front),
        service("thumbs", version, &thumbs),
        service("worker", version, &worker),
        format!(
            "[job.sweep]\ncommand = [\"works\"]\nschedule = \"*/20 * * * * *\"\nkeep = 2\n{UPLOADS}\n"
        ),
    ]
}

#[derive(Clone, Copy)]
enum Stack {
    Party,
    Cluster,
    Project(&'static str),
}

impl Stack {
    /// Each service is in it by that chance.
    fn file(self, share: f64, rng: &mut SmallRng) -> Intent {
        let version = rng.random_range(0..4);
        let (head, mut tables) = match self {
            Self::Party => {
                let mut tables = party(version).to_vec();
                for borrower in tables[1..].iter_mut().filter(|_| rng.random_bool(0.1)) {
                    *borrower = borrower.replace(UPLOADS, "");
                }
                (String::new(), tables)
            }
            Self::Cluster => {
                let more = "cluster = true\nreplicas = 3\nvolumes.data = \"data\"\n\
                            route = \"ring.test\"\nports = { client = 2379, peer = 2380 }";
                (String::new(), vec![service("ring", version, more)])
            }
            Self::Project(name) => (format!("project = \"{name}\"\n"), project(name, version, rng)),
        };
        tables.retain(|_| rng.random_bool(share));
        // A persistent service would be down until its roll-back.
        let is_stateless = |it: &&mut String| {
            ["front", "worker", "api"]
                .iter()
                .any(|name| it.starts_with(&format!("[service.{name}]")))
        };
        for table in
            tables.iter_mut().filter(is_stateless).filter(|_| share < 1.0 && rng.random_bool(0.2))
        {
            *table = table.replace("works", "crashes");
        }
        apply(&(head + &tables.concat()))
    }
}

/// `api` gains, loses, renames and renumbers a further port.
fn project(name: &str, version: u32, rng: &mut SmallRng) -> Vec<String> {
    let further =
        [("admin", "9090"), ("ops", "9090"), ("admin", "{ port = 9091, optional = true }")];
    let (mut ports, mut routes) = ("http = 80".to_owned(), format!("\"api.{name}.test\""));
    if let Some((port, number)) = further.choose(rng).filter(|_| rng.random_bool(0.75)) {
        ports += &format!(", {port} = {number}");
        if rng.random_bool(0.7) {
            routes += &format!(", {{ host = \"api-side.{name}.test\", port = \"{port}\" }}");
        }
    }
    let api = format!("replicas = 2\nports = {{ {ports} }}\nroute = [{routes}]\nuses = [\"db\"]");
    vec![
        service("api", version, &api),
        service("db", version, "volumes.data = \"data\"\nports = { sql = 5432, stats = 9187 }"),
        service("web", version, &format!("route = \"web.{name}.test\"\nuses = [\"api\"]")),
    ]
}

/// A service that has been down is promised less for good, so half of the seeds have none.
fn has_outages(seed: u64) -> bool {
    seed % 8 < 4
}

impl World {
    fn change_a_stack(&mut self, stacks: &[Stack]) {
        let (now, fleet, rng) = (self.clock(), self.engine.fleet(), &mut self.rng);
        let stack = *stacks.choose(rng).unwrap();
        let Some(chosen) = fleet.services().choose(rng) else {
            let file = stack.file(1.0, rng);
            return drop(self.ask(file));
        };
        let service = fleet.unique_name(chosen.name());
        let home = chosen.slots.choose(rng).copied();
        let somewhere = names(&format!("host-{}", rng.random_range(1..=3))).remove(0);
        // The word that a host is off is given only when it is true.
        let is_off =
            |node| self.hosts[&node].is_agent_down && self.hosts[&node].processes.is_empty();
        let orphan =
            fleet.standbys().map(|it| &it.slot).find(|it| fleet.owner_of(it).is_some_and(is_off));
        let running = fleet.running_operations().choose(rng).map(|it| it.id);
        let intent = match (rng.random_range(0..24), home, stack) {
            _ if let Some(slot) = orphan.filter(|_| rng.random()) => {
                Intent::Promote { slot: slot.clone(), to: None, host_is_off: true }
            }
            _ if let Some(id) = running.filter(|_| rng.random_bool(0.2)) => {
                let _ = self.engine.abort(id, now);
                self.round(true);
                return;
            }
            (0..2, ..) => Intent::Scale { service, count: rng.random_range(1..5) },
            (2, ..) => Intent::Restart { service },
            (3, ..) => Intent::Rollback { service, to: None },
            (4, _, Stack::Project(name)) => {
                Intent::RemoveProject { project: name.parse().unwrap() }
            }
            (4, ..) => Intent::Remove { service },
            (5..9, Some(home), _) => Intent::Migrate { service, slot: home.slot, to: somewhere },
            (9..11, Some(home), _) => Intent::Drain {
                nodes: vec![fleet.node_name(home.node)],
                stop_persistent: false,
                move_volumes: true,
                destinations: Vec::new(),
            },
            (11..14, ..) => Intent::Uncordon { nodes: names("host-1 host-2 host-3") },
            (14..16, Some(home), _) => {
                let slot = SlotId::new(chosen.name(), home.slot);
                let all = self.ledger.backups.values().map(|(it, _)| it);
                let Some(backup) = all.filter(|it| it.subject.slot() == Some(&slot)).choose(rng)
                else {
                    return;
                };
                let (to, host_is_off) =
                    (rng.random_bool(0.4).then_some(somewhere), is_off(home.node));
                let mut backup = backup.clone();
                backup.subject = fleet.unique_subject(&backup.subject);
                Intent::Restore { slot: fleet.unique_slot(&slot), backup, to, host_is_off }
            }
            (16, Some(home), _) if has_outages(self.seed) && self.hosts[&home.node].answers() => {
                let time = MINUTE + self.up_to(60_000);
                return self.cut_power(home.node, time);
            }
            (17, ..) => {
                let (id, command) = (ReplicaId::from_bits(rng.random()), vec!["lingers".into()]);
                let (service, slot) =
                    (chosen.name().clone(), rng.random_bool(0.3).then_some(Slot(1)));
                let request =
                    shared::api::runs::RunRequest { slot, id, service, command, timeout: None };
                let _ = self.engine.request_run(request, "someone", now);
                self.round(true);
                return;
            }
            (18, ..) => Intent::Rebalance { max_moves: None },
            (19, Some(home), Stack::Party) if has_outages(self.seed) => {
                self.ledger.crashed.extend(fleet.services().map(|it| it.name().clone()));
                let (nodes, destinations) = (vec![fleet.node_name(home.node)], Vec::new());
                let stop = Intent::Drain {
                    nodes,
                    stop_persistent: true,
                    move_volumes: false,
                    destinations,
                };
                if rng.random() { stop } else { Intent::Scale { service, count: 0 } }
            }
            (19..22, ..) => stack.file(1.0, rng),
            _ => stack.file(0.5, rng),
        };
        self.ask(intent);
    }
}

const EXERCISED: &[&str] = &[
    "party handed over",
    "borrower stopped for a restore",
    "standby promoted",
    "volume moved by a drain",
    "roll-back",
    "slot of a cluster stopped",
    "further port called",
    "namesake called",
];

fn run_stacks(seed: u64) -> World {
    let stacks: &[Stack] = match seed % 4 {
        0 | 2 => &[Stack::Party],
        1 => &[Stack::Project("shop"), Stack::Project("blog")],
        _ => &[Stack::Cluster],
    };
    let mut world = World::roomy(seed);
    world.turn_on_backups();
    for stack in stacks {
        let file = stack.file(1.0, &mut world.rng);
        world.complete(file);
    }
    let mishaps = [Partition, Crash, Pause, AgentCrash, FullStore, FullNode, ReplicaCrash];
    world.stir_with(4 * MINUTE, &mishaps[..if has_outages(seed) { 7 } else { 6 }]);
    while world.now.moment < world.faults_end {
        if world.has_leader() {
            world.change_a_stack(stacks);
        }
        let time = world.up_to(10_000);
        world.pass(time);
    }
    world.run();
    world
}

/// The target of a shared volume's move is lost while all are down; a roll-back ends before a port is back.
#[test]
fn a_roll_back_leaves_no_route_without_a_server_or_a_queue() {
    for seed in [330, 493] {
        assert!(run_stacks(seed).roll_backs() > 0);
    }
}

#[test]
fn random_stacks_under_faults_keep_every_promise_and_converge() {
    let mut tally = BTreeMap::<_, u64>::new();
    let count = seeds::each("stacks", 16, |seed| {
        let world = run_stacks(seed);
        for (what, count) in &world.tally {
            *tally.entry(*what).or_default() += count;
        }
        world
    });
    println!("{tally:#?}");
    let missed: Vec<_> = EXERCISED.iter().filter(|what| !tally.contains_key(*what)).collect();
    assert!(count < 16 || missed.is_empty(), "no seed has met {missed:?}");
}

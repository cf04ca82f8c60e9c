//! A backup from any moment, restored at any later one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kit::model::apply;
use planner::recovery::{NodeAnswer, NodeAnswers};
use rand::Rng;
use shared::api::plan::Intent;
use shared::api::recovery::{HoldCause, Resolution};
use shared::base::ids::{ReplicaId, Slot};
use state::records::{Key, NodeRecords, Phase};

use crate::seeds;
use crate::store::Store;
use crate::world::World;

impl World {
    fn pass_a_while(&mut self) {
        let seconds = self.rng.random_range(0..60);
        self.pass(Duration::from_secs(seconds));
    }

    pub fn restore(&mut self, backup: Store, resolution: Resolution) {
        // The orders under way arrive, and every node comes within reach.
        self.calm_down();
        self.await_repairs();
        self.ledger.begin_restore();
        self.start_coordinator(Some(HoldCause::Empty));
        self.pass(Duration::from_secs(90));
        let nodes = self.engine.nodes_to_ask();
        let ask = |(id, host)| {
            let machine = self.hosts.get_mut(&id).unwrap();
            let records = machine
                .wanted
                .as_ref()
                .and_then(|set| set.recovery_snapshot.as_ref())
                .map(|it| NodeRecords::read(it).unwrap());
            let render = machine.proxy.as_ref().and_then(|edge| edge.render.clone());
            (id, Ok(NodeAnswer { host, report: Arc::new(machine.report()), records, render }))
        };
        let node_answers: NodeAnswers = nodes.into_iter().map(ask).collect();
        // Again, since a late order may have started something during the hold.
        self.ledger.begin_restore();
        self.store = backup;
        self.start_coordinator(Some(HoldCause::Empty));
        self.engine.end_hold(
            &node_answers,
            &Default::default(),
            resolution,
            "someone",
            self.clock(),
        );
        self.round(false);
    }

    fn lines_of_renders(&self) -> BTreeSet<String> {
        let mut lines = BTreeSet::new();
        for host in self.hosts.values() {
            let renders = host.proxy.iter().flat_map(|proxy| &proxy.render);
            for (name, file) in renders.flat_map(|render| render.files()) {
                lines.extend(
                    file.text().lines().map(|line| format!("{} {name}: {line}", host.name)),
                );
            }
        }
        lines
    }

    fn replicas(&self) -> BTreeSet<ReplicaId> {
        self.processes().filter(|(_, it)| !it.is_task()).map(|(_, it)| it.replica.id).collect()
    }
}

#[test]
fn adopting_a_fleet_at_rest_changes_nothing_in_it() {
    let mut differing = 0;
    seeds::each("adoptions", 20, |seed| {
        let mut world = World::restless(seed);
        world.pass_a_while();
        let backup = if seed % 4 == 0 { Store::default() } else { world.store.clone() };
        world.run();
        // Any new leader gives a global service the nodes that have got room for it since.
        world.restart_coordinator();
        world.pass(Duration::from_secs(10));
        world.settle();
        let (replicas, lines) = (world.replicas(), world.lines_of_renders());
        differing += replicas.iter().filter(|id| backup.get(&Key::Replica(**id)).is_none()).count();
        world.restore(backup, Resolution::Adopt);
        world.settle();
        assert_eq!(world.replicas(), replicas);
        let after = world.lines_of_renders();
        assert!(after == lines, "{:?}", after.symmetric_difference(&lines).collect::<Vec<_>>());
        world
    });
    assert!(differing > 0 || seeds::is_replay(), "no backup was behind");
}

/// The world checks at each step that no reachable replica is stopped, and none runs twice.
#[test]
fn ending_a_hold_amid_changes_keeps_every_promise() {
    seeds::each("holds", 30, |seed| {
        let mut world = World::restless(seed);
        world.pass_a_while();
        let backup = world.store.clone();
        world.pass_a_while();
        world.restore(backup, if seed % 2 == 0 { Resolution::Adopt } else { Resolution::Enforce });
        world.pass(Duration::from_secs(300));
        let status = world.engine.status();
        assert!(status.hold.is_none() && status.proxies.iter().all(|it| it.in_sync));
        let is_known = |id: &ReplicaId| world.engine.fleet().replica(*id).is_some();
        assert!(world.replicas().iter().all(is_known));
        world
    });
}

fn hooked(version: u32) -> Intent {
    apply(&format!(
        "[service.web]\ncommand = [\"works\", {version}]\nenv.HOOKED = \"yes\"\nroute = \"web.test\"\n\
         before_deploy = [\"{}\", {version}]",
        if version == 1 { "works" } else { "hangs" }
    ))
}

#[test]
fn adopting_starts_no_version_whose_before_deploy_has_not_finished() {
    let mut world = World::calm(1);
    world.complete(hooked(1));
    let (backup, replicas) = (world.store.clone(), world.replicas());
    world.begin(hooked(2));
    world.pass(Duration::from_secs(10));
    world.restore(backup, Resolution::Adopt);
    world.settle();
    assert_eq!(world.replicas(), replicas);
}

#[test]
fn a_replica_that_was_routed_just_after_the_backup_is_known_to_be() {
    let mut world = World::calm(1);
    world.complete(hooked(1));
    let (old, web) = (world.replicas(), "web".parse().unwrap());
    world.begin(Intent::Restart { service: Clone::clone(&web) });
    let backup = world.store.clone();
    world
        .until(|world| world.engine.fleet().replicas_of(&web).any(|it| it.phase == Phase::Routing));
    world.restore(backup, Resolution::Adopt);
    let new = world.engine.fleet().replicas_of(&web).find(|it| !old.contains(&it.id));
    assert!(new.unwrap().exposed);
}

#[test]
fn a_run_that_was_stopped_just_after_the_backup_does_not_run_again() {
    let mut world = World::calm(1);
    world.complete(apply("[job.report]\ncommand = [\"hangs\"]\ntimeout = \"30s\""));
    let (id, service) = (ReplicaId::from_bits(1), "report".parse().unwrap());
    let request = shared::api::runs::RunRequest {
        slot: None,
        id,
        service,
        command: Vec::new(),
        timeout: None,
    };
    world.engine.request_run(request, "someone", world.now).unwrap();
    world.round(false);
    world.pass(Duration::from_secs(10));
    let backup = world.store.clone();
    world.until(|world| world.processes().count() == 0);
    world.restore(backup, Resolution::Adopt);
    world.pass(Duration::from_secs(10));
    assert!(world.engine.fleet().task(id).unwrap().state().has_ended());
}

#[test]
fn a_migration_that_the_backup_has_as_under_way_never_touches_the_live_data() {
    for (resolution, has_finished) in [
        (Resolution::Adopt, true),
        (Resolution::Enforce, true),
        (Resolution::Adopt, false),
        (Resolution::Enforce, false),
    ] {
        let mut world = World::calm(1);
        world.complete(apply("[service.db]\ncommand = [\"works\"]\nvolumes.data = \"data\""));
        let (service, to) = ("db".parse().unwrap(), "host-2".parse().unwrap());
        let id = world.begin(Intent::Migrate { service, slot: Slot(1), to });
        let backup = world.store.clone();
        if has_finished {
            world.end_of(id);
        }
        let replicas = world.replicas();
        world.restore(backup, resolution);
        world.settle();
        assert_eq!(world.replicas(), replicas, "{resolution:?}");
        let volumes = world.engine.fleet().volumes().map(|it| (it.node, it.stored_as()));
        let folders: Vec<_> = volumes.collect();
        assert!(folders.len() == 2 && folders[0] != folders[1], "{folders:?}");
    }
}

#[test]
fn enforcing_a_backup_from_before_a_migration_leaves_the_slot_with_its_data() {
    let mut world = World::calm(1);
    world.complete(apply("[service.db]\ncommand = [\"works\"]\nvolumes.data = \"data\""));
    let backup = world.store.clone();
    world.complete(Intent::Migrate {
        service: "db".parse().unwrap(),
        slot: Slot(1),
        to: "host-2".parse().unwrap(),
    });
    let replicas = world.replicas();
    world.restore(backup, Resolution::Enforce);
    world.settle();
    assert_eq!(world.replicas(), replicas);
}

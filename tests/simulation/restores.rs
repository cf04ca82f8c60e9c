//! A backup from any moment, restored at any later one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use planner::fleet::{Key, Record};
use planner::recovery::{Inquiry, NodeRecords, Testimony};
use rand::Rng;
use shared::ids::ReplicaId;
use shared::recovery::{HoldCause, Resolution};

use crate::seeds;
use crate::world::{World, engine};

type Store = BTreeMap<Key, Record>;

impl World {
    fn pass_a_while(&mut self) {
        let seconds = self.rng.random_range(0..120);
        self.pass(Duration::from_secs(seconds));
    }

    fn start_on_hold(&mut self) {
        self.run += 1;
        let records = self.store.values().cloned().collect();
        self.engine = engine(records, self.rng.random()).holding(HoldCause::Empty, self.now);
        self.round(false);
    }

    fn restore(&mut self, backup: Store, resolution: Resolution) {
        // The orders under way arrive, and every node comes within reach.
        self.calm_down();
        self.start_on_hold();
        self.pass(Duration::from_secs(90));
        let witnesses = self.engine.witnesses();
        let testify = |(id, host)| {
            let machine = self.hosts.get_mut(&id).unwrap();
            let records = machine.deposit.as_ref().map(|it| NodeRecords::read(it).unwrap());
            let render = machine.edge.as_ref().and_then(|edge| edge.render.clone());
            (id, Ok(Testimony { host, report: Arc::new(machine.report()), records, render }))
        };
        let inquiry: Inquiry = witnesses.into_iter().map(testify).collect();
        self.store = backup;
        self.start_on_hold();
        self.engine.end_hold(&inquiry, &Default::default(), resolution, "someone", self.now);
        self.round(false);
    }

    fn processes(&self) -> BTreeSet<ReplicaId> {
        self.hosts.values().flat_map(|host| host.processes.keys().copied()).collect()
    }
}

#[test]
fn adopting_a_fleet_at_rest_changes_nothing_in_it() {
    let mut differing = 0;
    for seed in seeds(20) {
        let mut world = World::restless(seed);
        world.pass_a_while();
        let backup = if seed % 4 == 0 { Store::new() } else { world.store.clone() };
        world.run();
        let renders = |world: &World| -> Vec<_> {
            let edges = world.hosts.values().filter_map(|host| host.edge.as_ref());
            edges.map(|edge| edge.render.as_ref().map(|render| render.id())).collect()
        };
        let before = (world.processes(), renders(&world));
        differing += before.0.iter().filter(|id| !backup.contains_key(&Key::Replica(**id))).count();
        world.restore(backup, Resolution::Adopt);
        world.settle();
        assert_eq!((world.processes(), renders(&world)), before, "seed {seed}");
    }
    assert!(differing > 0, "no backup was behind");
}

/// The world checks at each step that no reachable replica is stopped, and none runs twice.
#[test]
fn ending_a_hold_amid_changes_keeps_every_promise() {
    for seed in seeds(30) {
        let mut world = World::restless(seed);
        world.pass_a_while();
        let backup = world.store.clone();
        world.pass_a_while();
        world.restore(backup, if seed % 2 == 0 { Resolution::Adopt } else { Resolution::Enforce });
        world.pass(Duration::from_secs(300));
        let status = world.engine.status();
        assert!(status.hold.is_none() && status.proxies.iter().all(|it| it.in_sync), "seed {seed}");
        let is_known = |id: &ReplicaId| world.engine.fleet().replica(*id).is_some();
        assert!(world.processes().iter().all(is_known), "seed {seed}");
    }
}

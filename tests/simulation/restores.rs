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
use crate::world::World;

type Store = BTreeMap<Key, Record>;

impl World {
    fn pass_a_while(&mut self) {
        let seconds = self.rng.random_range(0..60);
        self.pass(Duration::from_secs(seconds));
    }

    fn restore(&mut self, backup: Store, resolution: Resolution) {
        // The orders under way arrive, and every node comes within reach.
        self.calm_down();
        self.await_repairs();
        self.ledger.begin_restore();
        self.start_coordinator(Some(HoldCause::Empty));
        self.pass(Duration::from_secs(90));
        let witnesses = self.engine.witnesses();
        let testify = |(id, host)| {
            let machine = self.hosts.get_mut(&id).unwrap();
            let records = machine
                .wanted
                .as_ref()
                .and_then(|set| set.deposit.as_ref())
                .map(|it| NodeRecords::read(it).unwrap());
            let render = machine.proxy.as_ref().and_then(|edge| edge.render.clone());
            (id, Ok(Testimony { host, report: Arc::new(machine.report()), records, render }))
        };
        let inquiry: Inquiry = witnesses.into_iter().map(testify).collect();
        self.store = backup;
        self.start_coordinator(Some(HoldCause::Empty));
        self.engine.end_hold(&inquiry, &Default::default(), resolution, "someone", self.clock());
        self.round(false);
    }

    fn replicas(&self) -> BTreeSet<ReplicaId> {
        self.processes().filter(|(_, it)| !it.is_task()).map(|(_, it)| it.replica.id).collect()
    }
}

#[test]
fn adopting_a_fleet_at_rest_changes_nothing_in_it() {
    let mut differing = 0;
    seeds::each(20, |seed| {
        let mut world = World::restless(seed);
        world.pass_a_while();
        let backup = if seed % 4 == 0 { Store::new() } else { world.store.clone() };
        world.run();
        let renders = |world: &World| -> Vec<_> {
            let edges = world.hosts.values().filter_map(|host| host.proxy.as_ref());
            edges.map(|edge| edge.render.as_ref().map(|render| render.id())).collect()
        };
        let before = (world.replicas(), renders(&world));
        differing += before.0.iter().filter(|id| !backup.contains_key(&Key::Replica(**id))).count();
        world.restore(backup, Resolution::Adopt);
        world.settle();
        assert_eq!((world.replicas(), renders(&world)), before);
    });
    assert!(differing > 0 || seeds::is_replay(), "no backup was behind");
}

/// The world checks at each step that no reachable replica is stopped, and none runs twice.
#[test]
fn ending_a_hold_amid_changes_keeps_every_promise() {
    seeds::each(30, |seed| {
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
    });
}

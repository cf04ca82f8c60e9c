//! The real coordinator engine and replica supervisors, with made-up time, network, disks, processes,
//! providers and proxies. One seed fixes a whole run. `TIDEWALL_SEEDS=FIRST-LAST` runs others, and
//! `TIDEWALL_SEEDS=SEED` replays one with an account of all that happens.

mod agents;
mod auto_scaling;
mod cloud;
mod coordinators;
mod copies;
mod ending;
mod faults;
mod finds;
mod full_nodes;
mod groups;
mod hosts;
mod illness;
mod interleavings;
mod isolation;
mod ledger;
mod machines;
mod mesh;
mod messages;
mod naming;
mod network;
mod old_worker;
mod operator;
mod packages;
mod parties;
mod plans;
mod promises;
mod provider_faults;
mod proxy;
mod proxying;
mod queues;
mod restarts;
mod restores;
mod returns;
mod rotation;
mod seeds;
mod stacks;
mod standbys;
mod store;
mod upkeep;
mod versions;
mod volumes;
mod worker;
mod world;

use std::collections::BTreeMap;

use world::World;

/// A set of seeds that never meets one of these says nothing about it.
const EXERCISED: &[&str] = &[
    "order lost",
    "order late",
    "order repeated",
    "answer lost",
    "stale order refused",
    "partition",
    "crash before a commit",
    "crash after a commit",
    "commit of unknown outcome",
    "pause",
    "deposed leader wakes",
    "agent crash",
    "replica crash",
    "coordinator's disk full",
    "node's disk full",
    "clock jump",
    "planned stop",
    "drain expired",
    "roll-back",
    "start behind a local proxy",
    "before_deploy",
    "canary judged",
    "scheduled run",
    "volume handed over",
    "volume moved by a drain",
    "standby refreshed",
    "volume backed up",
    "reload of HAProxy 2.6",
    "reload of HAProxy 3.4",
    "backend added at run time",
    "ops before a paced reload",
    "forwarded past a stopped replica",
    "recovery with no restart",
    "last resort",
    "ordered restart",
    "restart of an only replica",
    "restart with no coordinator",
    "plan blocked by an old agent",
    "proxies upgraded",
    "stop behind a queue",
    "restart with a used service",
];

#[test]
fn random_changes_under_faults_keep_every_promise_and_converge() {
    let mut tally = BTreeMap::<_, u64>::new();
    let count = seeds::each("changes", 60, |seed| {
        let mut world = World::restless(seed);
        world.run();
        for (what, count) in &world.tally {
            *tally.entry(*what).or_default() += count;
        }
        world
    });
    println!("{tally:#?}");
    let missed: Vec<_> = EXERCISED.iter().filter(|what| !tally.contains_key(*what)).collect();
    assert!(count < 60 || missed.is_empty(), "no seed has met {missed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let history = |seed| {
        let mut world = World::restless(seed);
        world.run();
        (world.store, world.tally, world.now.moment, world.rng)
    };
    for seed in 7..10 {
        assert!(history(seed) == history(seed), "seed {seed}");
    }
    assert!(history(7) != history(8));
}

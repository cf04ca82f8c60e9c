//! The real coordinator engine and replica supervisors, with made-up time, network, processes and
//! proxies. One seed fixes a whole run; `TIDEWALL_SEEDS=FIRST-LAST` runs others.

mod cloud;
mod groups;
mod hosts;
mod interleavings;
mod machines;
mod operator;
mod promises;
mod provider_faults;
mod restores;
mod upkeep;
mod world;

use world::World;

fn seeds(usual_count: u64) -> std::ops::RangeInclusive<u64> {
    let Ok(seeds) = std::env::var("TIDEWALL_SEEDS") else { return 1..=usual_count };
    let (first, last) = seeds.split_once('-').expect("FIRST-LAST");
    first.parse().unwrap()..=last.parse().unwrap()
}

#[test]
fn random_changes_under_faults_keep_every_promise_and_converge() {
    let (mut stops, mut roll_backs) = (0, 0);
    for seed in seeds(100) {
        let mut world = World::restless(seed);
        world.run();
        (stops, roll_backs) = (stops + world.planned_stops, roll_backs + world.roll_backs());
    }
    assert!(seeds(100).count() == 1 || (stops > 0 && roll_backs > 0), "the runs exercised nothing");
}

#[test]
fn a_seed_replays_exactly() {
    let history = || {
        let mut world = World::restless(7);
        world.run();
        world.store
    };
    assert_eq!(history(), history());
}

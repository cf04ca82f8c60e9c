//! The real coordinator engine and replica supervisors, with made-up time, network, processes and
//! proxies. One seed fixes a whole run; `TIDEWALL_SEEDS=FIRST-LAST` runs others.

mod hosts;
mod interleavings;
mod operator;
mod promises;
mod world;

use world::World;

#[test]
fn random_changes_under_faults_keep_every_promise_and_converge() {
    let seeds = std::env::var("TIDEWALL_SEEDS").unwrap_or("1-150".into());
    let (first, last) = seeds.split_once('-').expect("FIRST-LAST");
    let (mut stops, mut roll_backs) = (0, 0);
    for seed in first.parse().unwrap()..=last.parse().unwrap() {
        let mut world = World::restless(seed);
        world.run();
        (stops, roll_backs) = (stops + world.planned_stops, roll_backs + world.roll_backs());
    }
    assert!(first == last || (stops > 0 && roll_backs > 0), "the runs exercised nothing");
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

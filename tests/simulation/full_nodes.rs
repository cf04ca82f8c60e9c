//! Roll-backs on a node that has little room, as seeds have found them.

use std::cell::Cell;

use kit::model::apply;
use planner::fleet::Phase;
use shared::plan::Intent;

use crate::finds::HANGS;
use crate::groups::MINUTE;
use crate::world::World;

/// A service on `host-1`, which has 4 CPUs.
fn table(name: &str, cpu: f32, more: &str) -> String {
    let confined = "command = [\"works\"]\nplacement.nodes = \"host-1\"";
    format!("[service.{name}]\n{confined}\ncpu = {cpu}\n{more}\n")
}

struct RolledBack {
    world: World,
    leftovers: Vec<String>,
    /// The fewest replicas of `api` that served at any time.
    fewest: usize,
}

/// Rolls out `first`, and then `second`, and takes that back.
fn roll_back(first: &[String], second: &[String]) -> RolledBack {
    let mut world = World::calm(1);
    world.complete(apply(&first.concat()));
    let id = world.begin(apply(&(second.concat() + HANGS)));
    world.pass(MINUTE);
    world.abort(id);
    let (api, fewest) = ("api".parse().unwrap(), Cell::new(usize::MAX));
    world.until(|world| {
        let fleet = world.engine.fleet();
        let serving = fleet.replicas_of(&api).filter(|it| it.phase == Phase::Serving);
        fewest.set(serving.count().min(fewest.get()));
        fleet.operation(id).unwrap().state().has_ended()
    });
    let leftovers = world.end_of(id).failure.unwrap().leftovers;
    RolledBack { world, leftovers, fewest: fewest.get() }
}

#[track_caller]
fn fewest_in_a_whole_roll_back(first: &[String], second: &[String]) -> usize {
    let RolledBack { leftovers, fewest, .. } = roll_back(first, second);
    assert!(leftovers.is_empty(), "{leftovers:?}");
    fewest
}

fn persistent(cpu: f32, count: u8) -> String {
    table("api", cpu, &format!("persistent = true\nreplicas = {count}"))
}

const STOPS_FIRST: &str = "update.unavailable = 1";

#[test]
fn persistent_slots_that_have_grown_make_room_for_those_that_come_back() {
    assert_eq!(fewest_in_a_whole_roll_back(&[persistent(1.0, 4)], &[persistent(2.0, 2)]), 1);
}

#[test]
fn a_persistent_slot_that_lends_its_room_is_still_the_only_one_down() {
    let first = [persistent(1.0, 2), table("site", 1.0, "")];
    let second =
        [persistent(1.5, 2), table("site", 1.0, &format!("{STOPS_FIRST}\nenv.NEW = \"1\""))];
    assert_eq!(fewest_in_a_whole_roll_back(&first, &second), 1);
}

#[test]
fn a_replica_grows_after_a_neighbour_that_keeps_its_size() {
    let first = [table("api", 2.0, STOPS_FIRST), table("site", 1.5, "")];
    let second = [table("api", 0.5, STOPS_FIRST), table("site", 1.5, "env.NEW = \"1\"")];
    assert_eq!(roll_back(&first, &second).leftovers, [""; 0]);
}

#[test]
fn a_replica_that_may_stop_first_grows_after_one_that_may_not() {
    let first = [table("api", 2.0, STOPS_FIRST), table("site", 2.0, "")];
    let second = [table("api", 0.5, STOPS_FIRST), table("site", 0.5, "")];
    assert_eq!(roll_back(&first, &second).leftovers, [""; 0]);
}

#[test]
fn of_two_that_grow_the_one_that_frees_more_goes_first() {
    let first = [table("api", 1.75, ""), table("site", 1.75, "")];
    let second = [table("api", 0.25, ""), table("site", 1.0, "")];
    assert_eq!(fewest_in_a_whole_roll_back(&first, &second), 1);
}

#[test]
fn a_roll_back_that_has_no_room_keeps_to_the_budget_and_says_so() {
    let api = |cpu, count| [table("api", cpu, &format!("{STOPS_FIRST}\nreplicas = {count}"))];
    let RolledBack { mut world, leftovers, fewest } = roll_back(&api(1.0, 2), &api(4.0, 1));
    assert_eq!(leftovers, ["room for api/1 on host-1", "room for api/2 on host-1"]);
    assert_eq!(fewest, 1);
    for count in [1, 2] {
        world.complete(Intent::Scale { service: "api".parse().unwrap(), count });
    }
    assert_eq!(world.processes().count(), 2);
}

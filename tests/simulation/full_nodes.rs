//! Roll-backs on a node that has little room, as seeds have found them.

use kit::model::apply;
use shared::plan::Intent;

use crate::groups::MINUTE;
use crate::world::World;

/// A service on `host-1`, which has 4 CPUs.
fn table(name: &str, cpu: f32, more: &str) -> String {
    let confined = "command = [\"works\"]\nplacement.nodes = \"host-1\"";
    format!("[service.{name}]\n{confined}\ncpu = {cpu}\n{more}\n")
}

/// Rolls out `first`, and then `second`, and takes that back. Returns what the roll-back has left.
fn roll_back(first: &[String], second: &[String]) -> (World, Vec<String>) {
    let mut world = World::calm(1);
    world.complete(apply(&first.concat()));
    let id = world.begin(apply(&(second.concat() + "[service.bad]\ncommand = [\"hangs\"]")));
    world.pass(MINUTE);
    world.abort(id);
    let leftovers = world.end_of(id).failure.unwrap().leftovers;
    (world, leftovers)
}

const STOPS_FIRST: &str = "update.unavailable = 1";

#[test]
fn persistent_slots_that_have_grown_make_room_for_those_that_come_back() {
    let db = |cpu, count| [table("db", cpu, &format!("persistent = true\nreplicas = {count}"))];
    assert_eq!(roll_back(&db(1.0, 4), &db(2.0, 2)).1, [""; 0]);
}

#[test]
fn a_replica_grows_after_a_neighbour_that_keeps_its_size() {
    let first = [table("api", 2.0, STOPS_FIRST), table("site", 1.5, "")];
    let second = [table("api", 0.5, STOPS_FIRST), table("site", 1.5, "env.NEW = \"1\"")];
    assert_eq!(roll_back(&first, &second).1, [""; 0]);
}

#[test]
fn a_replica_that_may_stop_first_grows_after_one_that_may_not() {
    let first = [table("api", 2.0, STOPS_FIRST), table("site", 2.0, "")];
    let second = [table("api", 0.5, STOPS_FIRST), table("site", 0.5, "")];
    assert_eq!(roll_back(&first, &second).1, [""; 0]);
}

#[test]
fn of_two_that_grow_the_one_that_frees_more_goes_first() {
    let first = [table("api", 1.75, ""), table("site", 1.75, "")];
    let second = [table("api", 0.25, ""), table("site", 1.0, "")];
    assert_eq!(roll_back(&first, &second).1, [""; 0]);
}

#[test]
fn a_roll_back_that_has_no_room_keeps_to_the_budget_and_says_so() {
    let api = |cpu, count| [table("api", cpu, &format!("{STOPS_FIRST}\nreplicas = {count}"))];
    let (mut world, leftovers) = roll_back(&api(1.0, 2), &api(4.0, 1));
    assert_eq!(leftovers, ["room for api/1 on host-1", "room for api/2 on host-1"]);
    assert_eq!(world.processes().count(), 1);
    for count in [1, 2] {
        world.complete(Intent::Scale { service: "api".parse().unwrap(), count });
    }
    assert_eq!(world.processes().count(), 2);
}

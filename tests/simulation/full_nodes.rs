//! Roll-backs on a node that has little room, as seeds have found them.

use std::cell::Cell;

use kit::model::apply;
use shared::api::plan::BlockerCode;
use state::records::Phase;

use crate::finds::HANGS;
use crate::groups::MINUTE;
use crate::world::World;

/// A service on `host-1`, which has 4 CPUs.
fn table(name: &str, cpu: f32, more: &str) -> String {
    let confined = "command = [\"works\"]\nplacement.nodes = \"host-1\"";
    format!("[service.{name}]\n{confined}\ncpu = {cpu}\n{more}\n")
}

struct RolledBack {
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
    RolledBack { leftovers, fewest: fewest.get() }
}

#[track_caller]
fn fewest_in_a_whole_roll_back(first: &[String], second: &[String]) -> usize {
    let RolledBack { leftovers, fewest } = roll_back(first, second);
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

#[track_caller]
fn blocker_of(first: &[String], second: &[String]) -> BlockerCode {
    let mut world = World::calm(1);
    world.complete(apply(&first.concat()));
    world.ask(apply(&second.concat())).unwrap().blockers.first().expect("it is not blocked").code
}

#[test]
fn a_plan_whose_roll_back_would_have_no_room_is_blocked_and_its_steps_are_not() {
    let api = |cpu, count| [table("api", cpu, &format!("{STOPS_FIRST}\nreplicas = {count}"))];
    assert_eq!(blocker_of(&api(1.0, 2), &api(4.0, 1)), BlockerCode::NoRoomToRollBack);
    assert_eq!(roll_back(&[table("api", 1.0, "")], &api(4.0, 1)).leftovers, [""; 0]);
    assert_eq!(roll_back(&api(1.0, 1), &api(4.0, 1)).leftovers, [""; 0]);
}

#[test]
fn a_plan_counts_on_no_room_that_is_freed_only_after_it_is_needed() {
    let user = |count| table("site", 1.0, &format!("uses = [\"api\"]\nreplicas = {count}"));
    let api = |count| table("api", 1.0, &format!("replicas = {count}"));
    let changed = |count| format!("{}env.NEW = \"1\"\n{STOPS_FIRST}\n", user(count));
    // `site` waits for `api`, which would wait for its room.
    assert_eq!(
        blocker_of(&[api(1), user(3) + STOPS_FIRST + "\n"], &[api(2), changed(2)]),
        BlockerCode::NoRoom
    );
    let canary = |count, version| {
        [table(
            "api",
            1.0,
            &format!(
                "replicas = {count}\nroute = \"api.test\"\nupdate.canary.traffic = \"10%\"\nenv.V = \"{version}\""
            ),
        )]
    };
    assert_eq!(blocker_of(&canary(4, 1), &canary(2, 2)), BlockerCode::NoRoomToSurge);

    let mut world = World::calm(1);
    world.complete(apply(&[api(2), user(2)].concat()));
    world.complete(apply(&[api(1), user(3)].concat()));
}

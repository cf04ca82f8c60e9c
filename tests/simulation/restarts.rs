//! Replicas that fail their checks. The world's own promises say how a restart is made; these, that one is.

use std::time::Duration;

use kit::model::apply;
use shared::api::plan::Intent;
use shared::base::ids::ReplicaId;
use shared::wire::replica::RunState;

use crate::groups::MINUTE;
use crate::illness::Illness;
use crate::operator::WATCHED;
use crate::world::World;

fn watched(replicas: u32) -> World {
    let mut world = World::calm(2);
    world.complete(apply(&format!(
        "[service.web]\ncommand = [\"works\"]\nroute = \"web.test\"\nreplicas = {replicas}\n\
         drain = \"5s\"\nhealth.path = \"/healthz\"\n{WATCHED}"
    )));
    world.settle();
    world
}

fn pids(world: &World) -> Vec<(ReplicaId, u32)> {
    world.processes().map(|(_, process)| (process.replica.id, process.pid)).collect()
}

#[test]
fn a_short_outage_restarts_nothing_and_leaves_the_service_routed() {
    let mut world = watched(3);
    let before = pids(&world);
    world.make_ill(before[0].0, Illness::Outage(Duration::from_secs(9)));
    world.settle();
    world.pass(5 * MINUTE);
    assert_eq!(pids(&world), before);
    assert!(world.tally.contains_key("last resort"));
}

#[test]
fn a_long_outage_leaves_some_replicas_running() {
    let mut world = watched(5);
    let before = pids(&world);
    world.make_ill(before[0].0, Illness::Outage(2 * MINUTE));
    world.settle();
    let spared = pids(&world).iter().filter(|it| before.contains(it)).count();
    assert!((2..5).contains(&spared), "{spared} of 5 were not restarted");
}

#[test]
fn stuck_replicas_are_restarted_in_place_with_or_without_a_coordinator() {
    for (replicas, has_coordinator) in [(1, true), (3, true), (1, false), (3, false)] {
        let mut world = watched(replicas);
        let before = pids(&world);
        if !has_coordinator {
            world.pause(10 * MINUTE);
        }
        for (id, _) in &before {
            world.make_ill(*id, Illness::Stuck);
        }
        world.pass(2 * MINUTE);
        let after = pids(&world);
        assert_eq!(after.len(), before.len());
        for (old, new) in before.iter().zip(after) {
            assert!(old.0 == new.0 && old.1 != new.1, "{replicas} replicas, {has_coordinator}");
        }
        world.settle();
    }
}

#[test]
fn an_outage_of_many_deadlines_leaves_the_last_replica_serving() {
    let mut world = watched(3);
    let before = pids(&world);
    let deadline = world.engine.fleet().services().next().unwrap().spec.update.deadline.duration();
    world.make_ill(before[0].0, Illness::Outage(30 * deadline));
    world.pass(15 * deadline);
    assert_eq!(pids(&world).iter().filter(|it| before.contains(it)).count(), 1);

    // Nor does a coordinator's short absence make those that wait restart at once.
    world.pause(Duration::from_secs(25));
    world.pass(MINUTE);
    assert_eq!(pids(&world).iter().filter(|it| before.contains(it)).count(), 1);
}

#[test]
fn a_replica_that_its_restart_has_not_mended_fails_no_operation() {
    let mut world = watched(3);
    let before = pids(&world);
    world.make_ill(before[0].0, Illness::Stuck);
    world.until(|world| !pids(world).contains(&before[0]) && pids(world).len() == 3);
    world.make_ill(before[0].0, Illness::Stuck);
    let began = world.now.moment;
    world.complete(Intent::Scale { service: "web".parse().unwrap(), count: 4 });
    assert!(world.now.moment - began < MINUTE / 2);
}

#[test]
fn a_new_agent_does_not_take_an_unhealthy_replica_for_ready() {
    let mut world = watched(1);
    let id = pids(&world)[0].0;
    let node = world.engine.fleet().replica(id).unwrap().node;
    let state = |world: &World| Some(world.hosts[&node].supervisor.report().replica(id)?.state);
    world.make_ill(id, Illness::Stuck);
    world.until(|world| state(world) == Some(RunState::Unhealthy));
    world.crash_agent(node, Duration::from_secs(1));
    world.until(|world| !world.hosts[&node].is_agent_down);
    assert_eq!(state(&world), Some(RunState::Unhealthy));
}

#[test]
fn changes_during_an_outage_leave_the_service_routed() {
    let mut world = watched(3);
    let before = pids(&world);
    let table = format!(
        "[service.web]\ncommand = ['works', '2']\nroute = 'web.test'\nreplicas = 3\nhealth.path = '/healthz'\n{WATCHED}"
    );
    world.make_ill(before[0].0, Illness::Outage(Duration::from_secs(14)));
    world.pass(Duration::from_secs(7));
    let id = world.begin(apply(&table));
    world.pass(Duration::from_secs(3));
    assert!(before.iter().all(|it| pids(&world).contains(it)), "a last resort was stopped");
    world.settle();
    assert!(world.engine.fleet().operation(id).unwrap().failure.is_none());
}

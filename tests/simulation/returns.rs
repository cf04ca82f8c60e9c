//! What happens when a host is back: from a shutdown, or from being cut off.

use std::collections::BTreeSet;

use kit::model::apply;
use shared::api::absence::Goal;
use shared::api::plan::Intent;
use shared::base::ids::NodeName;

use crate::groups::{CALLER, MINUTE, reboot, serving};
use crate::machines::CloudEvent;
use crate::upkeep::with_a_kill_after_every_step;
use crate::world::World;

fn step_absence(world: &mut World, name: &str, goal: Goal) {
    let node = world.node(name).id;
    for _ in 0..600 {
        let seed = world.commit_count as u64;
        let progress = world.engine.step_absence(node, goal, seed, world.clock()).unwrap();
        world.round(false);
        if progress.awaits.is_none() {
            return;
        }
        world.pass(MINUTE / 60);
    }
    panic!("{name} never gets there");
}

fn homes(world: &World) -> BTreeSet<String> {
    let web =
        world.engine.status().services.into_iter().find(|it| it.name.as_str() == "web").unwrap();
    web.replicas.iter().map(|it| it.node.to_string()).collect()
}

fn is_warned(world: &World) -> bool {
    world.engine.status().warnings.iter().any(|it| it.contains("every replica of web is on vm-3"))
}

#[test]
fn slots_return_to_hosts_that_rebooted_together_once_the_fleet_is_thawed() {
    let mut world = serving(3, "");
    for name in ["vm-1", "vm-2"] {
        step_absence(&mut world, name, Goal::Away);
    }
    assert!(!is_warned(&world), "there is nowhere else");
    for name in ["vm-1", "vm-2"] {
        step_absence(&mut world, name, Goal::Back);
    }
    world.pass(MINUTE / 2);
    assert!(homes(&world).len() == 1 && is_warned(&world));

    world.engine.set_frozen(Some("test".into()), world.clock());
    world.round(false);
    world.pass(5 * MINUTE);
    assert_eq!(homes(&world).len(), 1);
    world.engine.set_frozen(None, world.clock());
    world.round(false);
    world.pass(5 * MINUTE);
    assert!(homes(&world).len() == 3 && !is_warned(&world));
}

#[test]
fn slots_return_after_planned_reboots() {
    let mut world = serving(2, "");
    world.complete(reboot("vm-1 vm-2"));
    assert_eq!(homes(&world).len(), 1);
    world.pass(5 * MINUTE);
    assert_eq!(homes(&world).len(), 2);
}

#[test]
fn a_port_that_a_lost_caller_knows_goes_to_no_other_service_until_it_is_back() {
    let mut world = serving(3, CALLER);
    let web = "web".parse().unwrap();
    let caller = world.engine.fleet().callers_of(&web).next().unwrap();
    let elsewhere = world.engine.fleet().replicas_of(&web).filter(|it| it.node != caller);
    let known: Vec<_> = elsewhere.map(|it| (it.node, it.port.unwrap())).collect();
    let held = |world: &World| {
        known
            .iter()
            .filter(|(node, port)| {
                world.engine.fleet().contents(*node).is_some_and(|it| it.ports.contains(port))
            })
            .count()
    };
    world.set_cut_off(caller, true);
    world.pass(5 * MINUTE);
    world.complete(Intent::Restart { service: web.clone() });
    world.complete(apply("[service.other]\ncommand = [\"works\"]"));
    assert_eq!(held(&world), 2);
    world.set_cut_off(caller, false);
    world.pass(2 * MINUTE);
    assert_eq!(held(&world), 0);
}

#[test]
fn a_job_starts_no_run_beside_one_that_may_still_be_going_on_a_lost_node() {
    let mut world = serving(3, "");
    world.complete(apply(
        "[job.report]\ncommand = [\"hangs\"]\nschedule = \"* * * * *\"\ntimeout = \"10m\"",
    ));
    let started =
        |world: &World| world.engine.fleet().tasks().filter(|it| it.node.is_some()).count();
    world.until(|world| started(world) == 1);
    let first = world.engine.fleet().active_tasks().next().unwrap().clone();
    world.set_cut_off(first.node.unwrap(), true);
    let has_rival = |world: &World| world.engine.fleet().active_tasks().any(|it| it.id != first.id);
    world.until(has_rival);
    assert!(world.clock().moment >= first.deadline);
}

fn with_a_database() -> World {
    let mut world = serving(3, CALLER);
    world.complete(apply("[service.db]\ncommand = [\"works\"]\nvolumes.data = \"data\""));
    world
}

fn home_of_db(world: &World) -> NodeName {
    world.engine.status().volumes[0].node.clone()
}

#[test]
fn a_lost_volume_is_attached_elsewhere_whenever_the_coordinator_is_killed() {
    let set_up = || {
        let mut world = with_a_database();
        world.cloud.desired -= 1;
        world.soon(1, CloudEvent::PowerOff(home_of_db(&world).as_str().parse().unwrap()));
        world.pass(3 * MINUTE);
        assert_eq!(world.engine.status().volumes[0].state, shared::api::status::VolumeState::Lost);
        world
    };
    with_a_kill_after_every_step(set_up, |world| {
        let to = world.engine.status().nodes.last().unwrap().name.clone();
        world.complete(Intent::AttachVolume {
            volume: "db/1/data".parse().unwrap(),
            to: to.clone(),
            from: "/saved".parse().unwrap(),
        });
        for name in ["db", "caller"] {
            world.complete(Intent::Restart { service: name.parse().unwrap() });
        }
        assert_eq!((world.engine.status().volumes.len(), home_of_db(world)), (1, to));
    });
}

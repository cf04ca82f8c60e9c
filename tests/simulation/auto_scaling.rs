//! A provider that acts by itself, as an Auto Scaling group does.

use shared::api::status::NodeState;
use shared::wire::node::NodeRole::{Edge, Worker};
use shared::wire::provider::HealthChecks::{Active, Suspended};
use shared::wire::provider::InstanceState;

use crate::cloud::Fault;
use crate::groups::{MINUTE, file, reboot, recycle, scale, serving};
use crate::upkeep::with_a_kill_after_every_step;
use crate::world::World;

fn balanced_edges(size: u32, group: &str) -> World {
    let mut world = World::in_a_cloud(1, size, &[Worker, Edge]);
    world.cloud.balanced = true;
    world.complete(file(group, size, 0.5));
    world.pass(MINUTE);
    world
}

#[test]
fn an_edge_stays_in_its_balancer_until_it_is_replaced_whenever_the_coordinator_is_killed() {
    with_a_kill_after_every_step(
        || balanced_edges(2, ""),
        |world| {
            world.complete(recycle("vm-1"));
            assert_eq!((world.members().as_str(), world.cloud.peak), ("vm-2 vm-3", 3));
        },
    );
}

#[test]
fn balanced_edges_are_recycled_within_the_surge_and_leave_the_size_as_it_was() {
    for (surge, peak) in [(1, 5), (2, 6)] {
        let mut world =
            balanced_edges(4, &format!("recycle = {{ surge = {surge}, grace = \"10s\" }}"));
        world.complete(recycle("vm-1 vm-2 vm-3 vm-4"));
        assert_eq!((world.members().as_str(), world.cloud.peak), ("vm-5 vm-6 vm-7 vm-8", peak));
    }
}

#[test]
fn an_abort_at_any_step_leaves_a_balanced_group_whole() {
    for commits in 0.. {
        let mut world = balanced_edges(2, "");
        let (id, goal) = (world.begin(recycle("vm-1")), world.commit_count + commits);
        world.until(|world| world.commit_count >= goal || world.state_of("vm-1").is_none());
        if world.engine.abort(id, world.now).is_err() {
            break;
        }
        world.round(false);
        if world.members().starts_with("vm-1") {
            world.complete(recycle("vm-1"));
        }
        assert_eq!(world.members().split(' ').count(), 2, "after {commits} commits");
    }
}

#[test]
fn health_checks_are_suspended_around_a_reboot_and_left_as_they_were() {
    for checks in [Active, Suspended] {
        let mut world = serving(2, "");
        world.cloud.health_checks = Some(checks);
        world.pass(MINUTE);
        world.complete(reboot("vm-1"));
        world.pass(4 * MINUTE);
        assert_eq!(world.cloud.health_checks, Some(Suspended));
        world.pass(3 * MINUTE);
        assert_eq!(world.cloud.health_checks, Some(checks));
    }
}

#[test]
fn a_host_is_not_rebooted_if_its_provider_would_replace_it() {
    let mut world = serving(2, "");
    (world.cloud.health_checks, world.cloud.fault) = (Some(Active), Fault::Refuses);
    world.pass(MINUTE);
    assert!(world.failure_of(reboot("vm-1")).contains("suspend its health checks"));
    assert_eq!(world.members(), "vm-1 vm-2");
}

#[test]
fn a_host_is_not_rebooted_while_its_provider_has_not_answered_a_new_leader() {
    let mut world = serving(2, "");
    (world.cloud.health_checks, world.cloud.fault) = (Some(Active), Fault::Hangs);
    world.crash();
    world.pass(MINUTE);
    assert!(world.failure_of(reboot("vm-1")).contains("suspend its health checks"));
}

#[test]
fn a_host_that_can_never_be_attached_again_does_not_hold_up_its_group() {
    let mut world = serving(2, "max = 10");
    world.cloud.fault = Fault::BadImageAndNoAttaching;
    world.failure_of(recycle("vm-1"));
    world.pass(10 * MINUTE);
    assert!(
        world
            .engine
            .fleet()
            .groups()
            .all(|group| group.launch.as_ref().is_none_or(|it| !it.is_abandoned()))
    );
    assert!(
        world
            .engine
            .fleet()
            .events_after(Default::default())
            .any(|it| it.message.contains("stays detached for now"))
    );
}

#[test]
fn a_host_that_is_about_to_be_stopped_hands_over_and_gets_nothing() {
    for (warm, state) in [(true, InstanceState::Detached), (false, InstanceState::Terminating)] {
        let mut world = serving(2, "");
        let set = |world: &mut World, warm, state| {
            let instance = world.cloud.instances.values_mut().next().unwrap();
            (instance.warm, instance.state) = (warm, state);
            world.pass(2 * MINUTE);
        };
        set(&mut world, warm, state);
        world.complete(scale(3));
        assert_eq!(
            (world.node("vm-1").state, world.node("vm-2").replica_count),
            (NodeState::Cordoned, 4)
        );
        set(&mut world, false, InstanceState::Attached);
        assert_eq!(world.node("vm-1").state, NodeState::Ready);
    }
}

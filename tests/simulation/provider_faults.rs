//! Providers that refuse, hang or launch hosts that are no good.

use std::time::Duration;

use kit::model::names;
use rand::Rng;
use shared::api::plan::{BlockerCode, Intent};
use shared::api::status::NodeState;
use shared::api::upkeep::UpkeepState;
use shared::wire::node::NodeRole::Worker;

use crate::cloud::Fault;
use crate::faults::Mishap::{ClockJump, Crash, FullNode, FullStore, Pause};
use crate::groups::{CALLER, MINUTE, SHRINKS, file, reboot, recycle, scale, serving};
use crate::machines::CloudEvent;
use crate::world::World;

#[test]
fn a_host_that_matches_no_instance_is_never_taken_for_one_that_did_not_join() {
    let mut world = serving(1, "max = 10");
    world.cloud.fault = Fault::Misnames;
    world.complete(scale(12));
    world.pass(10 * MINUTE);
    assert_eq!(world.members(), "vm-1 vm-2");
    assert_eq!(world.engine.status().groups[0].notes, ["no node has joined for vm-2"]);
}

#[test]
fn a_host_that_joins_too_late_gets_no_replica_even_while_the_provider_is_down() {
    let mut world = serving(1, "max = 10");
    world.cloud.fault = Fault::BadImage;
    world.begin(scale(12));
    world.until(|world| world.cloud.launch_count == 2);
    world.cloud.fault = Fault::RefusesToTerminate;
    world.until(|world| world.engine.fleet().groups().any(|group| !group.to_terminate.is_empty()));
    world.cloud.fault = Fault::Hangs;
    world.pass(2 * MINUTE);
    world.soon(1, CloudEvent::Boot("vm-2".parse().unwrap()));
    world.pass(MINUTE);
    assert_eq!(world.state_of("vm-2"), None);
    assert!(world.hosts.values().any(|host| host.name == "vm-2" && host.processes.is_empty()));
    world.cloud.fault = Fault::None;
    assert_eq!(world.members(), "vm-1");
}

#[test]
fn replacements_that_never_joined_are_not_counted_on_later() {
    let mut world = serving(3, "recycle.surge = 2");
    world.cloud.fault = Fault::BadImage;
    world.failure_of(recycle("vm-1 vm-2"));
    assert_eq!(world.members(), "vm-1 vm-2 vm-3");
    world.cloud.fault = Fault::None;
    world.complete(recycle("vm-1 vm-2"));
    assert_eq!(world.members(), "vm-3 vm-6 vm-7");
}

#[test]
fn a_retreat_that_the_provider_holds_up_launches_no_stream_of_hosts() {
    let mut world = serving(3, "recycle = { surge = 2, unavailable = 1 }");
    world.cloud.fault = Fault::BadImage;
    world.begin(recycle("vm-1 vm-2"));
    world.until(|world| world.cloud.launch_count == 5 && world.state_of("vm-1").is_none());
    world.cloud.fault = Fault::BadImageAndNoAttaching;
    world.pass(4 * MINUTE);
    assert!(world.cloud.launch_count < 8, "{}", world.cloud.launch_count);
    // Once it gives up attaching, the one host that it lacks is tried once in each deadline.
    let earlier = world.cloud.launch_count;
    world.pass(30 * MINUTE);
    assert!(world.cloud.launch_count - earlier <= 15, "{}", world.cloud.launch_count);
}

#[test]
fn a_group_of_a_fixed_size_keeps_its_node_and_recovers_once_hosts_join() {
    let mut world = serving(2, "");
    (world.cloud.fault, world.cloud.fixed_size) = (Fault::BadImage, Some(2));
    world.failure_of(recycle("vm-1"));
    world.pass(MINUTE);
    assert_eq!(
        (world.state_of("vm-1"), world.node("vm-1").state),
        (Some(UpkeepState::DontWantDelete), NodeState::Ready)
    );
    world.cloud.fault = Fault::None;
    world.pass(5 * MINUTE);
    world.complete(recycle("vm-1"));
    assert_eq!(world.members().split(' ').count(), 2);
}

#[test]
fn a_provider_that_fails_or_hangs_leaves_the_node_in_service_with_the_reason() {
    for (fault, reason) in [
        (Fault::Refuses, "could not detach vm-1: access denied"),
        (Fault::Hangs, "timed out"),
        (Fault::BadImage, "no new host of group cloud joined within 2m"),
    ] {
        let mut world = serving(2, "");
        world.cloud.fault = fault;
        let failure = world.failure_of(recycle("vm-1"));
        assert!(failure.contains(reason), "{failure}");
        let node = world.node("vm-1");
        assert_eq!(
            (node.state, node.replica_count, node.upkeep.last_failure),
            (NodeState::Ready, 2, Some(failure))
        );
        world.cloud.fault = Fault::None;
        assert_eq!(world.members(), "vm-1 vm-2", "{fault:?}");
    }
}

#[test]
fn a_call_whose_answer_is_lost_takes_effect_once() {
    let mut world = serving(1, "max = 10");
    world.cloud.fault = Fault::LosesAnswers;
    world.complete(scale(12));
    assert_eq!(world.members(), "vm-1 vm-2");
}

#[test]
fn a_terminate_that_is_refused_is_retried_and_the_node_never_returns() {
    let mut world = serving(2, "");
    world.cloud.fault = Fault::RefusesToTerminate;
    assert!(world.failure_of(recycle("vm-1")).contains("to confirm that it is terminated"));
    world.restart_coordinator();
    world.pass(10 * MINUTE);
    assert!(
        world
            .node("vm-1")
            .upkeep
            .next_step
            .unwrap()
            .contains("could not terminate vm-1: access denied")
    );
    for intent in
        [Intent::Uncordon { nodes: names("vm-1") }, Intent::Protect { nodes: names("vm-1") }]
    {
        assert_eq!(world.ask(intent).unwrap().blockers[0].code, BlockerCode::NodeIsLeaving);
    }
    world.cloud.fault = Fault::None;
    assert_eq!(world.members(), "vm-2 vm-3");
}

#[test]
fn hosts_that_never_join_fail_the_deploy_and_are_terminated() {
    let mut world = serving(1, "max = 10");
    world.cloud.fault = Fault::BadImage;
    assert!(world.failure_of(scale(20)).contains("no new host of group cloud joined"));
    assert_eq!((world.members().as_str(), world.cloud.launch_count), ("vm-1", 3));
}

#[test]
fn a_bad_image_does_not_bleed_a_group_that_recycles_without_surge() {
    let mut world = serving(3, "recycle = { older_than = \"5m\", surge = 0, unavailable = 1 }");
    world.cloud.fault = Fault::BadImage;
    world.pass(60 * MINUTE);
    assert_eq!(
        (world.engine.fleet().members().count(), world.cloud.desired, world.cloud.attached()),
        (2 + 2, 3, 3)
    );
    assert!(world.cloud.peak <= 4);
}

#[test]
fn a_failed_scale_down_backs_off_longer_each_time() {
    let mut world = serving(2, SHRINKS);
    world.cloud.fault = Fault::Refuses;
    world.complete(Intent::Protect { nodes: names("vm-1") });
    let mut starts = Vec::new();
    for _ in 0..3 {
        world.until(|world| world.state_of("vm-2") == Some(UpkeepState::ReadyToDelete));
        starts.push(world.now.moment);
        world.until(|world| world.state_of("vm-2") == Some(UpkeepState::DontWantDelete));
        assert_eq!(world.node("vm-2").state, NodeState::Ready);
    }
    assert!(
        starts[1] - starts[0] > 8 * MINUTE && starts[2] - starts[1] > 14 * MINUTE,
        "{starts:?}"
    );
}

#[test]
fn random_upkeep_under_faults_keeps_every_promise_and_leaves_no_orphan() {
    let mut launches = 0;
    crate::seeds::each("upkeep", 8, |seed| {
        // A third of the groups are edges behind a balancer, as on AWS.
        let is_balanced = seed % 3 == 0;
        let mut world = World::in_a_cloud(
            seed,
            3,
            if is_balanced { &[Worker, shared::wire::node::NodeRole::Edge] } else { &[Worker] },
        );
        world.cloud.balanced = is_balanced;
        world.cloud.health_checks =
            is_balanced.then_some(shared::wire::provider::HealthChecks::Active);
        world.pass(MINUTE);
        let group =
            "max = 6\nscale_down.after = \"40s\"\nback_off = \"20s\"\nrecycle.unavailable = "
                .to_owned()
                + ["0", "1"][seed as usize % 2]
                + ["", CALLER][seed as usize / 2 % 2];
        world.complete(file(&group, 3, 1.0));
        world.stir_with(15 * MINUTE, &[Crash, Crash, Pause, FullStore, FullNode, ClockJump]);
        while world.now.moment < world.faults_end {
            let nodes: Vec<_> = world.cloud.instances.keys().map(ToString::to_string).collect();
            let node = nodes[world.rng.random_range(0..nodes.len())].clone();
            let faults = [
                Fault::Refuses,
                Fault::RefusesToTerminate,
                Fault::Hangs,
                Fault::LosesAnswers,
                Fault::BadImage,
            ];
            let intent = match world.rng.random_range(0..12) {
                0..4 => Some(scale(world.rng.random_range(1..14))),
                4..6 => Some(recycle(&node)),
                6 => Some(reboot(&node)),
                7 => Some(Intent::Restart { service: "web".parse().unwrap() }),
                8 if world.has_leader() => {
                    let running = world
                        .engine
                        .fleet()
                        .running_operations()
                        .filter(|operation| !operation.is_settled())
                        .last()
                        .map(|operation| operation.id);
                    let now = world.clock();
                    if let Some(id) = running {
                        world.engine.abort(id, now).unwrap();
                    }
                    world.round(true);
                    None
                }
                _ => {
                    world.cloud.fault =
                        faults.get(world.rng.random_range(0..12)).copied().unwrap_or_default();
                    None
                }
            };
            intent.map(|intent| world.ask(intent));
            let time = Duration::from_millis(world.rng.random_range(10..40_000));
            world.pass(time);
        }
        world.cloud.fault = Fault::None;
        // One that stays on an old worker keeps its edge from ever leaving.
        world.wake_idle_clients();
        world.pass(12 * MINUTE);
        assert!(world.cloud.launch_count < 60, "hosts were launched without end");
        assert!(world.members().split(' ').count() <= 6);
        launches += world.cloud.launch_count - 3;
        world
    });
    assert!(launches > 0 || crate::seeds::is_replay(), "the runs exercised nothing");
}

#[test]
fn a_group_at_its_maximum_gets_over_a_recycle_for_which_only_one_host_joined() {
    let mut world = serving(3, "recycle = { surge = 2, grace = \"10m\" }");
    world.pass(10 * MINUTE);
    (world.cloud.fault, world.cloud.max) = (Fault::BadImage, Some(3));
    let id = world.begin(recycle("vm-1 vm-2"));
    world.until(|world| world.cloud.launch_count == 5);
    world.soon(1, CloudEvent::Boot("vm-4".parse().unwrap()));
    assert!(world.end_of(id).failure.is_some());
    world.cloud.fault = Fault::None;
    world.pass(10 * MINUTE);
    world.complete(recycle("vm-1 vm-2"));
    assert_eq!(world.members().split(' ').count(), 3);
}

#[test]
fn a_frozen_group_stops_trying_other_hosts() {
    let mut world = serving(1, "");
    world.cloud.fault = Fault::BadImage;
    world.complete(file("min = 2", 1, 0.5));
    world.until(|world| world.cloud.launch_count == 3);
    world.engine.set_frozen(Some("admin".into()), world.now);
    world.pass(20 * MINUTE);
    assert_eq!(world.cloud.launch_count, 3);
}

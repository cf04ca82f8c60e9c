//! Groups that shrink, grow, and are recycled and rebooted.

use std::time::Duration;

use kit::model::{apply, names};
use rand::Rng;
use shared::api::plan::{BlockerCode, Intent};
use shared::api::status::NodeState;
use shared::api::upkeep::UpkeepState;
use shared::wire::node::NodeRole::{Edge, Worker};

use crate::groups::{MINUTE, SHRINKS, file, reboot, recycle, scale, serving};
use crate::world::World;

/// Runs it once undisturbed, then once for each of its commits, killing the coordinator after that
/// one, and last killing it after every other commit.
pub fn with_a_kill_after_every_step(set_up: impl Fn() -> World, run: impl Fn(&mut World)) {
    let mut world = set_up();
    let first = world.commit_count + 1;
    run(&mut world);
    let commits = first..=world.commit_count;
    assert!(commits.clone().count() > 10);
    let each = commits.clone().map(|commit| [commit].into());
    for kills in each.chain([commits.step_by(2).collect()]) {
        let mut world = set_up();
        world.kill_after = kills;
        run(&mut world);
    }
}

#[test]
fn a_group_shrinks_whenever_the_coordinator_is_killed() {
    with_a_kill_after_every_step(
        || serving(3, SHRINKS),
        |world| {
            world.until(|world| world.cloud.instances.len() == 1);
            assert_eq!((world.members().as_str(), world.cloud.launch_count), ("vm-1", 3));
        },
    );
}

#[test]
fn a_group_grows_by_exactly_what_was_planned_whenever_the_coordinator_is_killed() {
    with_a_kill_after_every_step(
        || serving(1, "max = 10"),
        |world| {
            world.complete(file("max = 10", 3, 3.0));
            assert_eq!((world.members().as_str(), world.cloud.launch_count), ("vm-1 vm-2 vm-3", 3));
        },
    );
}

#[test]
fn an_edge_is_recycled_within_the_surge_whenever_the_coordinator_is_killed() {
    let set_up = || {
        let mut world = World::in_a_cloud(1, 2, &[Worker, Edge]);
        world.complete(file("", 2, 0.5));
        world
    };
    with_a_kill_after_every_step(set_up, |world| {
        world.complete(recycle("vm-1"));
        assert_eq!((world.members().as_str(), world.cloud.peak), ("vm-2 vm-3", 3));
        assert_eq!(world.engine.view().why("vm-1").unwrap().subjects[0].state, "removed");
    });
}

#[test]
fn each_node_reboots_once_whenever_the_coordinator_is_killed() {
    with_a_kill_after_every_step(
        || serving(2, "reboot.command = [\"works\"]"),
        |world| {
            world.complete(reboot("edge-1 vm-1"));
            assert_eq!(world.members(), "vm-1 vm-2");
            assert!(
                world
                    .hosts
                    .values()
                    .all(|host| host.reboot_count == usize::from(host.name.ends_with('1')))
            );
        },
    );
}

#[test]
fn an_abort_at_any_step_leaves_the_node_in_service_or_deleted() {
    let (mut kept, mut deleted) = (0, 0);
    for commits in 0.. {
        let mut world = serving(2, "");
        let (id, goal) = (world.begin(recycle("vm-1")), world.commit_count + commits);
        world.until(|world| world.commit_count >= goal || world.state_of("vm-1").is_none());
        let was_committed = world
            .engine
            .fleet()
            .node_named("vm-1")
            .is_none_or(|node| node.lifecycle == state::records::Lifecycle::Leaving);
        if world.engine.abort(id, world.now).is_err() {
            break;
        }
        world.round(false);
        assert_eq!(world.members().starts_with("vm-1"), !was_committed, "after {commits} commits");
        *(if was_committed { &mut deleted } else { &mut kept }) += 1;

        // A replacement that the first attempt has left is used by the second.
        if !was_committed {
            world.complete(recycle("vm-1"));
        }
        assert_eq!(world.members().split(' ').count(), 2, "after {commits} commits");
    }
    assert!(kept > 5 && deleted > 0, "{kept} kept, {deleted} deleted");
}

#[test]
fn every_node_is_recycled_within_its_limits() {
    for (limits, peak, fewest) in
        [("surge = 1", 5, 4), ("surge = \"50%\"", 6, 4), ("surge = 0, unavailable = 1", 5, 3)]
    {
        let mut world =
            serving(4, &format!("recycle = {{ outdated = true, grace = \"10s\", {limits} }}"));
        for instance in world.cloud.instances.values_mut() {
            instance.outdated = true;
        }
        world.until(|world| {
            let open = world
                .engine
                .fleet()
                .members()
                .filter(|node| node.has_role(Worker) && node.admission == Default::default());
            assert!(open.count() >= fewest, "{limits}");
            world.cloud.instances.values().all(|instance| !instance.outdated)
        });
        assert_eq!(
            (world.members().as_str(), world.cloud.peak),
            ("vm-5 vm-6 vm-7 vm-8", peak),
            "{limits}"
        );
    }
}

#[test]
fn old_nodes_wait_for_the_window_and_a_protected_one_for_ever() {
    let mut world = serving(3, "recycle = { older_than = \"30m\", window = \"* 1 * * *\" }");
    world.complete(Intent::Protect { nodes: names("vm-2") });
    world.pass(45 * MINUTE);
    assert!(
        world.node("vm-1").upkeep.next_step.unwrap().contains("to open, at 1970-01-01T01:00:00")
    );
    assert_eq!(world.cloud.launch_count, 3);
    world.pass(20 * MINUTE);
    assert_eq!(world.members(), "vm-2 vm-4 vm-5");
    assert_eq!(
        world
            .ask(recycle("vm-2 edge-1"))
            .unwrap()
            .blockers
            .iter()
            .map(|it| it.code)
            .collect::<Vec<_>>(),
        [BlockerCode::NeverDeleted; 2]
    );
}

#[test]
fn a_group_that_only_recommends_changes_nothing() {
    let mut world = serving(
        2,
        "scale_down = { after = \"1m\", recommend = true }\nrecycle = { older_than = \"1m\", recommend = true }",
    );
    world.pass(5 * MINUTE);
    let upkeep = world.node("vm-2").upkeep;
    assert_eq!(
        (upkeep.verdict.to_string(), upkeep.upkeep_state),
        ("recommended".into(), UpkeepState::WantDelete)
    );
    assert_eq!(world.members(), "vm-1 vm-2");
}

#[test]
fn a_timer_runs_on_across_restarts() {
    let mut world = serving(2, "scale_down.after = \"10m\"");
    for _ in 0..6 {
        world.pass(2 * MINUTE);
        let stored = world.engine.fleet().counters().clock;
        assert!(world.now.moment - stored < 2 * MINUTE || world.cloud.instances.len() == 1);
        world.restart_coordinator();
    }
    assert_eq!(world.members(), "vm-1");
}

#[test]
fn a_lost_node_is_made_up_for_and_then_deleted() {
    let mut world = World::in_a_cloud(1, 2, &[Worker]);
    world.complete(file("max = 3\nscale_down = { below = 0.1, lost_after = \"5m\" }", 2, 3.0));
    world.set_cut_off(world.node("vm-2").id, true);
    world.until(|world| world.state_of("vm-2").is_none());
    assert_eq!(world.members(), "vm-1 vm-3");
}

#[test]
fn a_group_grows_to_its_minimum() {
    assert_eq!(serving(1, "min = 3").members(), "vm-1 vm-2 vm-3");
}

#[test]
fn reboots_stop_at_the_first_failure_until_they_are_resumed() {
    let group = |command| format!("reboot = {{ command = [\"{command}\"], when_required = true }}");
    let mut world = serving(3, &group("fails"));
    for name in ["vm-1", "vm-2"] {
        let id = world.node(name).id;
        world.hosts.get_mut(&id).unwrap().facts.reboot_required = true;
        world.publish(id);
    }
    world.pass(30 * MINUTE);
    assert!(
        world
            .node("vm-1")
            .upkeep
            .last_failure
            .unwrap()
            .contains("exited with status 1; it stays drained")
    );
    assert_eq!(
        [world.node("vm-1").state, world.node("vm-2").state],
        [NodeState::Cordoned, NodeState::Ready]
    );
    assert!(world.hosts.values().all(|host| host.reboot_count == 0));

    world.complete(file(&group("works"), 3, 0.5));
    world.complete(Intent::Uncordon { nodes: names("vm-1") });
    assert_eq!(world.engine.resume_reboots().len(), 1);
    world.pass(10 * MINUTE);
    assert_eq!(world.hosts.values().map(|host| host.reboot_count).sum::<usize>(), 2);
    assert_eq!(world.members(), "vm-1 vm-2 vm-3");
}

/// The times at which the group changed size, and by how much, as demand changes at random.
fn resizes(
    group: &str,
    demand: std::ops::RangeInclusive<u32>,
    time: Duration,
) -> Vec<(Duration, i64)> {
    let mut world = World::in_a_cloud(1, 4, &[Worker]);
    world.complete(file(group, *demand.start(), 0.5));
    // The engine wakes four times in this, and here nothing is ever lost.
    world.complete(apply("[fleet]\nlost_after = \"1h\""));
    let (mut size, mut resizes) = (world.cloud.desired, Vec::new());
    while world.now.moment.0 < time {
        let count = world.rng.random_range(demand.clone());
        world.ask(scale(count));
        for _ in 0..world.rng.random_range(1..60) {
            world.pass(MINUTE);
            if world.cloud.desired != size {
                resizes
                    .push((world.now.moment.0, i64::from(world.cloud.desired) - i64::from(size)));
                size = world.cloud.desired;
            }
        }
    }
    resizes
}

/// Eight replicas fill a node, and four are at the threshold. `make simulate TEST=never_flaps` runs
/// it for a week, which unoptimised would take minutes.
#[test]
fn demand_near_the_threshold_never_flaps() {
    let days = if cfg!(debug_assertions) { 1 } else { 7 };
    for (group, demand) in [("scale_down = {}", 8..=9), ("scale_down.headroom = 0.3", 6..=10)] {
        let resizes = resizes(&format!("max = 10\n{group}"), demand, days * 24 * 60 * MINUTE);
        assert!(
            resizes.iter().all(|(at, change)| *change < 0 && *at < 120 * MINUTE),
            "{resizes:?}"
        );
        assert_eq!(resizes.iter().map(|(_, change)| change).sum::<i64>(), -2);
    }
}

/// The control for the test above: demand that swings widely does resize the group.
#[test]
fn a_group_that_has_grown_does_not_shrink_within_its_cool_down() {
    let resizes = resizes("max = 10\nscale_down.cool_down = \"1h\"", 2..=14, 12 * 60 * MINUTE);
    let reversals: Vec<_> =
        resizes.windows(2).filter(|pair| pair[0].1 > 0 && pair[1].1 < 0).collect();
    assert!(
        !reversals.is_empty() && reversals.iter().all(|pair| pair[1].0 - pair[0].0 >= 59 * MINUTE),
        "{resizes:?}"
    );
}

#[test]
fn a_lost_node_whose_slots_fit_nowhere_is_replaced() {
    let mut world = World::in_a_cloud(1, 2, &[Worker]);
    world.complete(apply("[group.cloud]\nscale_down.lost_after = \"5m\"\n[service.jobs]\ncommand = [\"works\"]\nreplicas = 2\ncpu = 3"));
    world.set_cut_off(world.node("vm-2").id, true);
    world.until(|world| world.state_of("vm-2").is_none());
    assert_eq!(world.members(), "vm-1 vm-3");
}

#[test]
fn edges_wait_for_each_other_and_the_last_stays_in_service() {
    let mut world = World::in_a_cloud(1, 2, &[Worker, Edge]);
    world.complete(file("recycle = { surge = 1, unavailable = 1 }", 2, 0.5));
    world.complete(recycle("vm-1 vm-2"));
    assert_eq!(world.members(), "vm-3 vm-4");

    let mut world = serving(2, "");
    world.complete(apply("[group.edge]\ndeadline = \"2m\"\nreboot.window = \"* 1 * * *\""));
    let id = world.begin(reboot("edge-1"));
    world.set_cut_off(world.node("edge-2").id, true);
    world.pass(50 * MINUTE);
    let failure = world.end_of(id).failure.unwrap().reason;
    assert!(failure.contains("another edge to be in service"), "{failure}");
    assert!(
        world
            .engine
            .fleet()
            .operations()
            .all(|operation| operation.mode != shared::api::plan::Mode::DrainProxy)
    );
}

#[test]
fn an_edge_that_is_still_going_out_of_service_is_not_rebooted_yet() {
    let mut world = serving(2, "");
    world.complete(apply("[proxy]\ndrain.quiet = \"100s\""));
    let leaving = world.begin(Intent::DrainProxy { proxy: "edge-1".parse().unwrap() });
    world.begin(reboot("edge-1"));
    world.until(|world| world.hosts.values().any(|host| host.reboot_count > 0));
    assert!(world.engine.fleet().operation(leaving).unwrap().state().has_ended());
}

#[test]
fn protecting_one_node_of_a_recycle_stops_it_once() {
    let mut world = serving(3, "");
    let id = world.begin(recycle("vm-1 vm-2"));
    world.complete(Intent::Protect { nodes: names("vm-2") });
    assert!(world.end_of(id).events.len() < 12);
    assert_eq!(world.members(), "vm-1 vm-2 vm-3");
}

#[test]
fn a_node_that_is_only_recommended_for_a_recycle_is_still_rebooted() {
    let mut world = serving(
        2,
        "recycle = { older_than = \"1s\", recommend = true }\nreboot.when_required = true",
    );
    let id = world.node("vm-1").id;
    world.hosts.get_mut(&id).unwrap().facts.reboot_required = true;
    world.publish(id);
    world.until(|world| world.hosts[&id].reboot_count == 1);
    assert_eq!(world.members(), "vm-1 vm-2");
}

#[test]
fn a_frozen_fleet_changes_only_as_it_is_asked_to() {
    let mut world = serving(3, "");
    world.engine.set_frozen(Some("admin".into()), world.now);
    world.complete(file("min = 4\nrecycle.older_than = \"10m\"", 3, 0.5));
    world.set_cut_off(world.node("vm-3").id, true);
    world.restart_coordinator();
    world.pass(15 * MINUTE);
    assert_eq!((world.cloud.launch_count, world.node("vm-3").replica_count), (3, 2));
    assert!(world.node("vm-1").upkeep.next_step.unwrap().contains("frozen"));

    world.set_cut_off(world.node("vm-3").id, false);
    world.complete(file("scale_down.after = \"1m\"", 3, 0.5));
    world.complete(recycle("vm-3"));
    world.pass(5 * MINUTE);
    assert_eq!(world.members(), "vm-1 vm-2 vm-4");
    assert!(world.engine.set_frozen(None, world.now));
    world.until(|world| world.cloud.instances.len() == 1);
}

#[test]
fn a_freeze_holds_an_automatic_reboot_that_has_begun() {
    let mut world = serving(2, "reboot.when_required = true");
    let id = world.node("vm-1").id;
    world.hosts.get_mut(&id).unwrap().facts.reboot_required = true;
    world.publish(id);
    world.until(|world| world.state_of("vm-1") == Some(UpkeepState::Rebooting));
    world.engine.set_frozen(Some("admin".into()), world.now);
    world.pass(10 * MINUTE);
    assert_eq!(world.hosts[&id].reboot_count, 0);
    world.engine.set_frozen(None, world.now);
    world.until(|world| world.hosts[&id].reboot_count == 1);
}

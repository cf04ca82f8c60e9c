//! Groups that shrink, grow, and are recycled and rebooted, while things go wrong.

use std::time::Duration;

use kit::model::{apply, names};
use rand::Rng;
use shared::ids::OperationId;
use shared::plan::{BlockerCode, Intent};
use shared::status::{NodeState, NodeStatus, OperationState, OperationStatus};
use shared::upkeep::UpkeepState;
use shared::wire::node::NodeRole::{Edge, Worker};

use crate::cloud::Fault;
use crate::world::{Happening, World};

const MINUTE: Duration = Duration::from_secs(60);
const SHRINKS: &str = "max = 10\nscale_down.after = \"1m\"";

fn file(group: &str, replicas: u32, cpu: f32) -> Intent {
    apply(&format!(
        "[proxy]\ndrain.quiet = \"1s\"\n[group.cloud]\ndeadline = \"2m\"\n{group}\n\
         [service.web]\ncommand = [\"works\"]\nroute = \"web.test\"\ndrain = \"1d\"\nreplicas = {replicas}\ncpu = {cpu}\n\
         [service.logs]\ncommand = [\"works\"]\nreplicas = \"global\"\n"
    ))
}

/// With one replica of half a CPU on each node.
fn serving(size: u32, group: &str) -> World {
    let mut world = World::in_a_cloud(1, size, &[Worker]);
    world.ask(file(group, size, 0.5));
    world.settle();
    world
}

fn recycle(nodes: &str) -> Intent {
    Intent::Recycle { nodes: names(nodes), first: false, now: false }
}

fn reboot(nodes: &str) -> Intent {
    Intent::Reboot { nodes: names(nodes), now: false, stop_persistent: false }
}

fn scale(count: u32) -> Intent {
    Intent::Scale { service: "web".parse().unwrap(), count }
}

impl World {
    fn begin(&mut self, intent: Intent) -> OperationId {
        let (id, plan) =
            (self.engine.fleet().counters().operation.next(), self.ask(intent).unwrap());
        assert!(plan.executable, "{:?}", plan.blockers);
        id
    }

    fn end_of(&mut self, id: OperationId) -> OperationStatus {
        self.until(|world| world.engine.fleet().operation(id).unwrap().state().has_ended());
        self.engine.operation(id, Default::default()).unwrap()
    }

    fn complete(&mut self, intent: Intent) {
        let id = self.begin(intent);
        let operation = self.end_of(id);
        assert_eq!(operation.state, OperationState::Succeeded, "{operation:#?}");
    }

    fn failure_of(&mut self, intent: Intent) -> String {
        let id = self.begin(intent);
        self.end_of(id).failure.expect("it has succeeded").reason
    }

    fn node(&self, name: &str) -> NodeStatus {
        self.engine.status().nodes.into_iter().find(|node| node.name.as_str() == name).unwrap()
    }

    fn state_of(&self, name: &str) -> Option<UpkeepState> {
        let fleet = self.engine.fleet();
        fleet.node_named(name).map(|node| fleet.tenure_of(node).state())
    }

    /// Once all has settled: every instance is attached, and is a node in service. Returns their names.
    #[track_caller]
    fn members(&mut self) -> String {
        self.settle();
        let status = self.engine.status();
        let nodes: Vec<_> =
            status.nodes.iter().filter(|node| node.group.as_str() == "cloud").collect();
        assert!(
            nodes.iter().all(|node| node.state == NodeState::Ready),
            "seed {}: {status:#?}",
            self.seed
        );
        assert!(status.proxies.iter().all(|proxy| proxy.in_service));
        assert!(
            nodes.iter().map(|node| node.name.as_str()).eq(self
                .cloud
                .instances
                .keys()
                .map(|id| id.as_str())),
            "seed {}: an orphan: {:?} {status:#?}",
            self.seed,
            self.cloud.instances
        );
        assert_eq!([self.cloud.attached(), self.cloud.desired as usize], [nodes.len(); 2]);
        shared::text::joined(nodes.iter().map(|node| &node.name), " ")
    }
}

/// Runs it once undisturbed, then once for each of its commits, killing the coordinator after that
/// one, and last killing it after every other commit.
fn with_a_kill_after_every_step(set_up: impl Fn() -> World, run: impl Fn(&mut World)) {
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
            .is_none_or(|node| node.lifecycle == planner::fleet::Lifecycle::Leaving);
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
        world.cloud.instances.values_mut().for_each(|instance| instance.outdated = true);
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

/// Eight replicas fill a node, and four are at the threshold.
#[test]
fn a_week_of_demand_near_the_threshold_never_flaps() {
    for (group, demand) in [("scale_down = {}", 8..=9), ("scale_down.headroom = 0.3", 6..=10)] {
        let resizes = resizes(&format!("max = 10\n{group}"), demand, 7 * 24 * 60 * MINUTE);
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
fn random_upkeep_under_faults_keeps_every_promise_and_leaves_no_orphan() {
    let mut launches = 0;
    for seed in crate::seeds(25) {
        let mut world = World::in_a_cloud(seed, 3, &[Worker]);
        let group =
            "max = 6\nscale_down.after = \"40s\"\nback_off = \"20s\"\nrecycle.unavailable = "
                .to_owned()
                + ["0", "1"][seed as usize % 2];
        world.complete(file(&group, 3, 1.0));
        world.faults_end = world.now.moment + 15 * MINUTE;
        (0..8).for_each(|_| world.after(900_000, Happening::RestartCoordinator));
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
                8 => {
                    let running = world
                        .engine
                        .fleet()
                        .running_operations()
                        .last()
                        .map(|operation| operation.id);
                    running.into_iter().for_each(|id| world.engine.abort(id, world.now).unwrap());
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
        world.pass(12 * MINUTE);
        assert!(world.members().split(' ').count() <= 6, "seed {seed}");
        launches += world.cloud.launch_count - 3;
    }
    assert!(launches > 0, "the runs exercised nothing");
}

//! Nodes have 4 CPUs and 16 GiB. Of equal nodes, the last by name goes first.

use kit::model::{Model, apply, names, resources, table};
use planner::controllers::groups::scale_down::{Input, ScaleDownDecision, ScaleDownPlanner};
use planner::controllers::groups::{Deletions, Offer, start_deletions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shared::api::plan::{Destination, Intent};
use shared::api::upkeep::Reason;
use shared::api::upkeep::VerdictCode;
use shared::api::upkeep::VerdictCode::*;
use shared::base::units::{Moment, Period};
use shared::spec::group::Share;
use shared::wire::node::NodeRole;
use state::observed::NodeView;
use state::records::LastFailure;

/// Above the threshold, and with no need of room to surge.
const BUSY: &str = "cpu = 2.5\nupdate.unavailable = 1";
const DEFAULTS: &str = "scale_down = {}";

/// One service on each node, with these keys.
fn loaded(nodes: &str, keys: &[&str], group: &str) -> Model {
    let mut model = Model::of(nodes);
    for (node, keys) in nodes.split(' ').zip(keys).filter(|(_, keys)| !keys.is_empty()) {
        model.put(&format!("on-{node}"), keys, &format!("1:{node}"));
    }
    model.manage(group);
    model
}

/// In order of name. Every node must have one.
fn codes(model: &Model, decision: &ScaleDownDecision) -> Vec<VerdictCode> {
    assert_eq!(decision.verdicts.len(), model.fleet.nodes().count());
    model.fleet.nodes_by_name().map(|node| decision.verdicts[&node.id].code).collect()
}

fn pass_at(model: &mut Model, planner: &mut ScaleDownPlanner, seconds: u64) -> Vec<VerdictCode> {
    model.now.moment = Moment::default() + Period::seconds(seconds);
    codes(model, &model.scale_down(planner))
}

/// What is decided once every timer has run out.
fn in_the_end(model: &mut Model) -> ScaleDownDecision {
    let mut planner = ScaleDownPlanner::default();
    model.scale_down(&mut planner);
    model.now.moment = model.now.moment + Period::seconds(3600);
    model.scale_down(&mut planner)
}

fn lose(model: &mut Model, name: &str) {
    let (id, now) = (model.node(name).id, model.now.moment);
    let mut view = NodeView::new(now);
    (view.lost, view.silence) = (true, Some("timed out".into()));
    model.observed.nodes.insert(id, view);
    model.fleet.edit_upkeep(id, |upkeep| upkeep.lost_since = Some(now));
}

#[test]
fn utilisation_is_that_of_the_scarcer_resource_and_passes_at_the_threshold() {
    for (memory, share, code) in
        [("8G", 500_000, DeleteAfterDrain), ("8.5G", 531_250, NotUnderutilised)]
    {
        let mut model = Model::of("x");
        model.join("y", NodeRole::Worker, resources("64", "256G"), "");
        model.put("shop", &format!("cpu = 1.2\nmemory = \"{memory}\""), "1:x");
        model.manage(DEFAULTS);
        model.carry_out(Intent::Protect { nodes: names("y") });
        let (decision, x) = (in_the_end(&mut model), model.node("x").id);
        assert_eq!((decision.utilisation[&x], decision.verdicts[&x].code), (Share(share), code));
    }
}

#[test]
fn global_services_count_unless_they_are_discounted() {
    for (discount, global, share) in
        [(false, 0.5, 550_000), (true, 0.5, 400_000), (true, 2.0, 600_000_000)]
    {
        let mut model = Model::of("");
        model.join("x", NodeRole::Worker, resources("2", "16G"), "");
        model.put("logs", &format!("cpu = {global}\nreplicas = \"global\""), "1:x");
        model.put("shop", "cpu = 0.6", "1:x");
        model.manage(&format!("scale_down.discount_global = {discount}"));
        assert_eq!(in_the_end(&mut model).utilisation[&model.node("x").id], Share(share));
    }
}

#[test]
fn of_nodes_that_are_removable_alone_but_not_together_one_goes() {
    let mut apart = loaded("x y z", &["cpu = 1.5"; 3], DEFAULTS);
    let mut together = Model::of("x y z");
    together.put("shop", "cpu = 1.5", "1:x 2:y 3:z");
    together.manage(DEFAULTS);
    for model in [&mut apart, &mut together] {
        let decision = in_the_end(model);
        assert_eq!(codes(model, &decision), [NoPlaceToMove, NoPlaceToMove, DeleteAfterDrain]);
    }
}

#[test]
fn a_failed_simulation_is_tried_again_as_soon_as_there_is_room() {
    let (mut model, mut planner) = (
        loaded("x y", &["cpu = 3", "cpu = 2\nupdate.unavailable = 1"], DEFAULTS),
        ScaleDownPlanner::default(),
    );
    assert_eq!(pass_at(&mut model, &mut planner, 0), [NotUnderutilised, NoPlaceToMove]);
    model.put("on-x", "", "");
    model.put("small", "cpu = 0.5\nupdate.unavailable = 1", "1:x");
    assert_eq!(pass_at(&mut model, &mut planner, 60), [NotUnneededLongEnough, GroupAtMinimum]);
}

#[test]
fn a_node_goes_strictly_after_its_time_and_one_busy_pass_starts_that_afresh() {
    let (mut model, mut planner) =
        (loaded("x y", &[BUSY, ""], DEFAULTS), ScaleDownPlanner::default());
    assert_eq!(
        [0, 600, 610].map(|time| pass_at(&mut model, &mut planner, time)[1]),
        [NotUnneededLongEnough, NotUnneededLongEnough, DeleteEmpty]
    );

    planner.reset();
    pass_at(&mut model, &mut planner, 1000);
    model.put("busy", "cpu = 3", "1:y");
    assert_eq!(pass_at(&mut model, &mut planner, 1420)[1], NotUnderutilised);
    model.put("busy", "cpu = 3", "");
    assert_eq!(
        [1430, 2030, 2040].map(|time| pass_at(&mut model, &mut planner, time)[1]),
        [NotUnneededLongEnough, NotUnneededLongEnough, DeleteEmpty]
    );
}

#[test]
fn a_lost_node_is_timed_from_its_loss() {
    let (mut model, mut planner) =
        (loaded("x y", &[BUSY, ""], DEFAULTS), ScaleDownPlanner::default());
    pass_at(&mut model, &mut planner, 0);
    pass_at(&mut model, &mut planner, 300);
    lose(&mut model, "y");
    assert_eq!(
        [610, 1500, 1510].map(|time| pass_at(&mut model, &mut planner, time)[1]),
        [NotLostLongEnough, NotLostLongEnough, DeleteEmpty]
    );
    model.manage("scale_down.lost_after = false");
    assert_eq!(pass_at(&mut model, &mut planner, 9999)[1], NotReady);
}

fn start(model: &mut Model, name: &str, moves: Vec<Destination>) {
    let offer = [Offer {
        node: model.node(name).id,
        group: Default::default(),
        reason: Reason::Unneeded,
        moves,
    }];
    assert_eq!(start_deletions(&mut model.fleet, &[], &offer).len(), 1);
}

#[test]
fn the_minimum_counts_only_healthy_nodes_that_stay() {
    let mut model = loaded(
        "a b c d e f",
        &["cpu = 2.5", "cpu = 0.1", "cpu = 0.1", "cpu = 0.1", "", ""],
        "min = 3\nscale_down = {}",
    );
    start(&mut model, "f", Vec::new());
    let decision = in_the_end(&mut model);
    assert_eq!(
        codes(&model, &decision),
        [
            NotUnderutilised,
            GroupAtMinimum,
            GroupAtMinimum,
            DeleteAfterDrain,
            DeleteEmpty,
            BeingDeleted
        ]
    );
    assert_eq!((decision.empty.len(), decision.to_drain.len()), (1, 1));

    lose(&mut model, "a");
    let decision = in_the_end(&mut model);
    assert_eq!(
        codes(&model, &decision)[1..5],
        [GroupAtMinimum, GroupAtMinimum, GroupAtMinimum, DeleteEmpty]
    );
}

#[test]
fn replicas_in_flight_keep_their_room_and_halt_the_rest_if_they_have_none() {
    let small = "cpu = 2\nupdate.unavailable = 1";
    let mut model = loaded("x y z", &[small; 3], DEFAULTS);
    let to_x = Destination {
        service: "on-z".parse().unwrap(),
        slot: shared::base::ids::Slot(1),
        node: model.node("x").id,
    };
    start(&mut model, "z", vec![to_x]);
    let decision = in_the_end(&mut model);
    assert_eq!(codes(&model, &decision), [NoPlaceToMove, NoPlaceToMove, BeingDeleted]);

    model.join("w", NodeRole::Worker, resources("1", "1G"), "");
    model.manage(DEFAULTS);
    assert_eq!(in_the_end(&mut model).verdicts[&model.node("w").id].code, DeleteEmpty);
    model.put("late", "cpu = 1", "1:x 2:y");
    assert!(
        in_the_end(&mut model).verdicts[&model.node("w").id].detail.starts_with("z is leaving")
    );
}

#[test]
fn each_reason_to_keep_a_node_has_its_verdict() {
    type SetUp = fn(&mut Model);
    let cases: [(&str, &str, SetUp, VerdictCode); _] = [
        ("cpu = 0.5", DEFAULTS, |_| {}, DeleteAfterDrain),
        ("cpu = 0.5", "", |_| {}, ScaleDownIsOff),
        ("cpu = 0.5", "scale_down.recommend = true", |_| {}, Recommended),
        ("cpu = 0.5", "scale_down.headroom = \"30%\"", |_| {}, NoHeadroom),
        ("cpu = 1.5", DEFAULTS, |_| {}, NoRoomToSurge),
        ("cpu = 1.5\nupdate.unavailable = 1", DEFAULTS, |_| {}, DeleteAfterDrain),
        ("env.RESERVES = \"nothing\"", DEFAULTS, |_| {}, ReservesNothing),
        ("cpu = 0.5\npersistent = true", DEFAULTS, |_| {}, HoldsData),
        ("cpu = 0.5\nplacement.nodes = \"y\"", DEFAULTS, |_| {}, NoPlaceToMove),
        ("replicas = \"global\"\nroute = \"a.test\"", DEFAULTS, |_| {}, LastReplica),
        ("", DEFAULTS, |model| model.cordon("y"), Cordoned),
        (
            "",
            DEFAULTS,
            |model| drop(model.carry_out(Intent::Protect { nodes: names("y") })),
            Protected,
        ),
        ("", DEFAULTS, |model| model.observed.groups.clear(), NoProvider),
        (
            "",
            DEFAULTS,
            |model| model.fleet.edit_upkeep(model.node("y").id, |it| it.instance = None),
            NoInstance,
        ),
        (
            "",
            DEFAULTS,
            |model| {
                model.fleet.edit_upkeep(model.node("y").id, |it| {
                    it.vital_programs = ["etcd".into()].into()
                })
            },
            RunsControlPlane,
        ),
        (
            "",
            DEFAULTS,
            |model| model.observed.coordinator = Some(model.node("y").host.address.ip()),
            RunsControlPlane,
        ),
        (
            "",
            DEFAULTS,
            |model| model.edit_node("y", |y| y.grant.roles.push(NodeRole::Edge)),
            LastEdge,
        ),
        (
            "",
            DEFAULTS,
            |model| model.observed.brake.note_pause(Period::seconds(60), Moment::default()),
            FleetIsUnhealthy,
        ),
        (
            "",
            DEFAULTS,
            |model| {
                model.fleet.edit_upkeep(model.node("y").id, |it| {
                    it.last_failure = Some(LastFailure {
                        reason: String::new(),
                        until: u64::MAX.into(),
                        count: 1,
                    })
                })
            },
            BackingOff,
        ),
        (
            "",
            "scale_down.cool_down = \"2h\"",
            |model| {
                model
                    .fleet
                    .edit_group(&Default::default(), |it| it.grown_at = Some(Moment::default()))
            },
            CoolingDown,
        ),
        (
            "cpu = 0.5",
            DEFAULTS,
            |model| drop(model.begin(Intent::Restart { service: "on-y".parse().unwrap() })),
            ServiceIsChanging,
        ),
    ];
    for (keys, group, set_up, expected) in cases {
        let mut model = loaded("x y", &[BUSY, keys], group);
        set_up(&mut model);
        assert_eq!(
            in_the_end(&mut model).verdicts[&model.node("y").id].code,
            expected,
            "{keys}, {group}"
        );
    }
}

#[test]
fn the_last_node_of_a_zone_stays_for_a_service_that_is_spread_over_zones() {
    let mut model = Model::of("");
    for (name, zone) in [("x", "zone=a"), ("y", "zone=a"), ("z", "zone=b")] {
        model.join(name, NodeRole::Worker, resources("4", "16G"), zone);
    }
    model.put("shop", "cpu = 0.5\nplacement.spread = \"zone\"", "1:x 2:y 3:z");
    model.manage(DEFAULTS);
    let decision = in_the_end(&mut model);
    assert_eq!(codes(&model, &decision), [WouldNarrowSpread, DeleteAfterDrain, WouldNarrowSpread]);
}

#[test]
fn a_packing_that_first_fit_misses_is_found() {
    let mut model = Model::of("");
    for (name, cpu) in [("x", "10"), ("y", "9"), ("z", "20")] {
        model.join(name, NodeRole::Worker, resources(cpu, "16G"), "");
    }
    for (name, cpu, slots) in
        [("a", 6, "1:x"), ("b", 6, "1:y"), ("c", 3, "1:z"), ("d", 2, "1:z"), ("e", 2, "1:z")]
    {
        model.put(name, &format!("cpu = {cpu}\nupdate.unavailable = 1"), slots);
    }
    model.manage(DEFAULTS);
    assert_eq!(in_the_end(&mut model).verdicts[&model.node("z").id].code, DeleteAfterDrain);
}

#[test]
fn only_candidates_go_and_only_destinations_take_their_slots() {
    let model = loaded("x y z", &["cpu = 0.5"; 3], DEFAULTS);
    let ids = |names: &str| names.split_whitespace().map(|name| model.node(name).id).collect();
    for (destinations, expected) in [("y", NotUnneededLongEnough), ("", NoPlaceToMove)] {
        let input = Input {
            fleet: &model.fleet,
            observed: &model.observed,
            candidates: &ids("x"),
            destinations: &ids(destinations),
            deletions: &Deletions::default(),
            now: Moment::default(),
        };
        assert_eq!(
            codes(&model, &ScaleDownPlanner::default().plan(&input)),
            [expected, ScaleDownIsOff, ScaleDownIsOff]
        );
    }
}

#[test]
fn a_pass_has_no_limit_on_the_nodes_that_it_finds() {
    let nodes: Vec<_> = (0..650).map(|number| format!("n{number}")).collect();
    assert_eq!(in_the_end(&mut loaded(&nodes.join(" "), &[], DEFAULTS)).empty.len(), 649);
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn what_was_simulated_can_be_executed_and_leaves_every_service_deployable(
        node_count in 2..8_usize,
        services in vec("replicas = [1-5]\ncpu = (0\\.25|0\\.5|1|1\\.5)\nmemory = \"(0|1G|5G)\"", 1..5),
    ) {
        let nodes: Vec<_> = (0..node_count).map(|number| format!("n{number}")).collect();
        let mut model = Model::of(&nodes.join(" "));
        for (number, keys) in services.iter().enumerate() {
            model.carry_out(apply(&table(&format!("s{number}"), keys)));
        }
        model.manage("scale_down.below = 1");
        let deployable = |model: &Model| {
            let mut running = model.clone();
            running.start_replicas();
            let can_restart = |name: &&shared::base::ids::ServiceName| running.plan(Intent::Restart { service: (*name).clone() }).executable;
            model.fleet.services().map(|service| service.name()).filter(can_restart).cloned().collect::<Vec<_>>()
        };
        let (before, decision) = (deployable(&model), in_the_end(&mut model));
        for Offer { node, moves, .. } in decision.to_drain.iter().chain(&decision.empty) {
            let nodes = vec![model.fleet.node_name(*node)];
            let plan = model.carry_out(Intent::Drain { nodes, stop_persistent: false, move_volumes: false, destinations: moves.clone() });
            prop_assert!(plan.executable, "{:?}", plan.blockers);
            prop_assert!(plan.moves.iter().map(|it| (&it.service, it.slot, it.to_id)).eq(moves.iter().map(|it| (&it.service, it.slot, Some(it.node)))));
        }
        let after = deployable(&model);
        prop_assert!(before.iter().all(|name| after.contains(name)), "{before:?} became {after:?}");
    }
}

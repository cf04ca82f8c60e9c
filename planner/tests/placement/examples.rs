//! Worked examples, with their exact results. `2:elm` is slot 2 on the node elm.

use kit::model::{Model, apply, drain, names, resources, table};
use planner::placement::movement::{PlanFault, forecast_loss, validate};
use planner::proposal::confirm;
use shared::api::plan::{BlockerCode, Intent, Plan};
use shared::base::text::joined;
use shared::base::units::Period;
use shared::wire::ProblemCode;
use shared::wire::node::NodeRole;

const REBALANCE: Intent = Intent::Rebalance { max_moves: None };
const GLOBAL: &str = "replicas = \"global\"";

fn moves(plan: &Plan) -> String {
    let shown = plan.moves.iter().map(|moved| {
        let to = moved.to.as_ref().map_or("held", |to| to.as_str());
        format!("{}/{}:{to}", moved.service, moved.slot)
    });
    joined(shown, " ")
}

fn blockers(plan: &Plan) -> Vec<(&str, BlockerCode)> {
    plan.blockers.iter().map(|blocker| (blocker.target.as_str(), blocker.code)).collect()
}

fn with_shop(nodes: &str, cordoned: &str, slots: &str) -> Model {
    let mut model = Model::of(nodes);
    model.put("shop", "", slots);
    if !cordoned.is_empty() {
        model.cordon(cordoned);
    }
    model
}

#[test]
fn a_deploy_keeps_the_slots_that_it_has_and_places_the_rest() {
    const NO_NODE: Result<&str, BlockerCode> = Err(BlockerCode::NoEligibleNode);
    for (nodes, cordoned, prior, keys, expected) in [
        // Ties go by name, not by the order of joining.
        ("fir ash elm", "", "", "replicas = 5", Ok("1:ash 2:elm 3:fir 4:ash 5:elm")),
        ("ash elm fir", "", "7:elm 4:ash 2:ash", "replicas = 4", Ok("1:elm 2:ash 3:fir 4:ash")),
        ("ash fir elm", "ash", "1:ash 2:fir", "replicas = 4", Ok("1:ash 2:fir 3:elm 4:elm")),
        // A slot that is dropped need not be permitted.
        ("ash oak", "", "1:ash 2:oak", "placement.nodes = \"ash\"", Ok("1:ash")),
        (
            "ash oak",
            "",
            "1:ash 2:oak",
            "replicas = 2\nplacement.nodes = \"ash\"",
            Ok("1:ash 2:ash"),
        ),
        // A cordon forbids only new slots.
        ("ash", "ash", "1:ash 2:ash", "replicas = 2\nenv.V = 2", Ok("1:ash 2:ash")),
        ("ash", "ash", "1:ash 2:ash", "replicas = 3", NO_NODE),
        ("ash", "ash", "1:ash 2:ash", "replicas = 0", Ok("")),
        ("ash", "ash", "", "replicas = 1", NO_NODE),
        ("oak ash fir elm", "elm", "5:elm 2:ash", GLOBAL, Ok("2:ash 5:elm 6:fir 7:oak")),
        ("ash", "ash", "", GLOBAL, NO_NODE),
        ("ash elm", "", "", "placement.labels.disk = \"ssd\"", NO_NODE),
        ("ash elm", "", "", "replicas = 3\ncpu = 3", Err(BlockerCode::NoRoom)),
    ] {
        let mut model = with_shop(nodes, cordoned, prior);
        let plan = model.carry_out(apply(&table("shop", keys)));
        let slots = model.slots("shop");
        let outcome = plan.blockers.first().map_or(Ok(slots.as_str()), |blocker| Err(blocker.code));
        assert_eq!(outcome, expected, "{prior} → {keys}");
    }
}

#[test]
fn services_do_not_pile_up_on_the_first_node() {
    let mut model = Model::of("ash elm fir");
    model.carry_out(apply(
        &(table("a", "cpu = 2") + &table("b", "cpu = 1") + &table("c", "") + &table("d", "")),
    ));
    assert_eq!(
        ["a", "b", "c", "d"].map(|name| model.slots(name)),
        ["1:ash", "1:elm", "1:fir", "1:fir"]
    );
}

fn zones() -> Model {
    let mut model = Model::of("");
    for (name, labels) in
        [("ash", "zone=a"), ("elm", "zone=a"), ("fir", "zone=a"), ("oak", "zone=b")]
    {
        model.join(name, NodeRole::Worker, resources("4", "4G"), labels);
    }
    model
}

#[test]
fn spread_evens_the_domains_first_and_yields_to_capacity() {
    for (cpu, expected) in [(1, "1:ash 2:oak 3:elm 4:oak"), (3, "1:ash 2:oak 3:elm 4:fir")] {
        let mut model = zones();
        model.carry_out(apply(&table(
            "shop",
            &format!("replicas = 4\ncpu = {cpu}\nplacement.spread = \"zone\""),
        )));
        assert_eq!(model.slots("shop"), expected);
    }
}

#[test]
fn a_cordon_lists_what_stays_and_moves_nothing() {
    let mut model = with_shop("ash elm", "", "1:elm 2:ash 3:elm");
    model.put("logs", GLOBAL, "1:ash 2:elm");
    let plan = model.plan(Intent::Cordon { nodes: names("elm") });
    let impacts = plan.impacts.iter().map(|it| format!("{}/{}:{}", it.service, it.slot, it.node));
    assert_eq!(joined(impacts, " "), "logs/2:elm shop/1:elm shop/3:elm");
    assert_eq!(plan.services.len(), 2);
    assert!(plan.services.iter().all(|service| service.current == service.proposed));
    assert_eq!((plan.executable, moves(&plan).as_str(), validate(&plan)), (true, "", Ok(())));
}

fn drain_of_three() -> (Model, Plan) {
    let model = with_shop("ash elm fir", "", "1:ash 2:elm 3:ash 4:ash");
    let plan = model.plan(drain("ash"));
    (model, plan)
}

#[test]
fn a_drain_moves_each_slot_to_the_lightest_node_that_stays() {
    let (mut model, plan) = drain_of_three();
    assert_eq!(moves(&plan), "shop/1:fir shop/3:elm shop/4:fir");
    assert_eq!(moves(&model.plan(drain("ash elm"))), "shop/1:fir shop/2:fir shop/3:fir shop/4:fir");
    model.carry_out(drain("ash"));
    assert_eq!(model.slots("shop"), "1:fir 2:elm 3:elm 4:fir");
}

#[test]
fn a_drain_is_blocked_by_data_and_by_a_slot_with_nowhere_to_go_but_not_by_a_global_service() {
    let mut model = with_shop("ash elm", "", "1:ash");
    model.put("mail", "placement.nodes = \"ash\"", "1:ash");
    model.put("logs", GLOBAL, "1:ash 2:elm");
    model.put("ledger", "volumes.books = \"srv\"", "1:ash");
    let plan = model.plan(drain("ash"));
    assert_eq!(moves(&plan), "ledger/1:held shop/1:elm");
    assert_eq!(joined(&plan.moves[0].volumes, " "), "ledger/1/books");
    assert_eq!(
        blockers(&plan),
        [("ledger", BlockerCode::NeedsVolumeMigration), ("mail", BlockerCode::NoDestination)]
    );
    assert!(plan.blockers[0].message.contains("ledger/1/books"));
    let changed = plan.services.iter().filter(|service| service.current != service.proposed);
    assert_eq!(joined(changed.map(|service| &service.service), " "), "logs shop");
    assert_eq!((plan.executable, validate(&plan)), (false, Ok(())));
}

#[test]
fn a_rebalance_makes_the_fewest_moves() {
    for (nodes, cordoned, prior, expected) in [
        (
            "fir elm oak",
            "",
            "1:oak 2:oak 3:oak 4:oak 5:oak 6:oak 7:elm",
            "shop/1:fir shop/2:elm shop/3:fir",
        ),
        ("ash elm", "", "1:ash 2:ash 3:elm", ""),
        ("ash elm fir", "", "1:ash 2:ash 3:elm 4:elm 5:elm 6:elm", "shop/3:fir shop/4:fir"),
        ("ash elm oak", "oak", "1:oak 2:oak 3:oak 4:ash", "shop/1:elm shop/2:ash shop/3:elm"),
    ] {
        let mut model = with_shop(nodes, cordoned, prior);
        let first_only = model.plan(Intent::Rebalance { max_moves: Some(1) });
        assert_eq!(first_only.moves.len(), usize::from(!expected.is_empty()));
        let plan = model.carry_out(REBALANCE);
        assert_eq!((moves(&plan).as_str(), plan.executable), (expected, true), "{prior}");
        assert_eq!(plan.requires_review, !expected.is_empty());
        assert!(model.plan(REBALANCE).changes_nothing());
    }
}

#[test]
fn a_rebalance_tells_a_cordoned_node_from_one_that_is_not_permitted() {
    let plan = with_shop("ash oak", "ash oak", "1:oak 2:ash").plan(REBALANCE);
    assert_eq!(blockers(&plan), [("shop", BlockerCode::NoDestination)]);
    assert!(
        plan.blockers[0]
            .message
            .contains("which is cordoned, has no node to go to (2 of its slots")
    );

    let mut model = Model::of("ash");
    model.put("shop", "placement.labels.disk = \"ssd\"", "1:ash");
    assert!(model.plan(REBALANCE).blockers[0].message.contains("which it no longer permits"));
}

#[test]
fn data_is_held_in_a_rebalance_without_holding_up_the_rest() {
    let mut model = with_shop("ash elm", "", "1:ash 2:ash");
    model.put("media", "volumes.pics = \"m\"", "1:ash 2:ash 3:ash");
    let plan = model.carry_out(REBALANCE);
    assert_eq!((moves(&plan).as_str(), plan.executable), ("media/1:held shop/1:elm", true));
    assert!(plan.warnings[0].contains("media/1/pics"));
    assert_eq!(model.slots("media"), "1:ash 2:ash 3:ash");
}

#[test]
fn no_edit_of_a_plan_passes_even_if_it_is_hashed_again() {
    let (_, plan) = drain_of_three();
    let later = Plan { created_at: plan.created_at + Period::seconds(9), ..plan.clone() };
    assert_eq!(
        Plan::verified(&later.to_json().to_string()).and_then(|later| confirm(&later, &plan)),
        Ok(())
    );

    let shop = || plan.moves[0].service.clone();
    let oak = || "oak".parse().unwrap();
    type Edit<'a> = &'a dyn Fn(&mut Plan);
    let edits: [(Edit, _); _] = [
        (
            &|plan| plan.moves[0].to = Some(oak()),
            Err(PlanFault::BadMove(shop(), plan.moves[0].slot)),
        ),
        (&|plan| plan.services[0].proposed[1].node = oak(), Err(PlanFault::BadProposal(shop()))),
        (&|plan| drop(plan.services[0].proposed.remove(1)), Err(PlanFault::BadProposal(shop()))),
        (&|plan| drop(plan.moves.pop()), Err(PlanFault::BadProposal(shop()))),
        (&|plan| plan.services.push(plan.services[0].clone()), Err(PlanFault::Repeated(shop()))),
        (&|plan| plan.executable = false, Err(PlanFault::WrongExecutable)),
        (&|plan| plan.requires_review = false, Err(PlanFault::WrongReview)),
        // These agree with themselves. Only planning again shows them up.
        (
            &|plan| (plan.moves[0].to, plan.services[0].proposed[0].node) = (Some(oak()), oak()),
            Ok(()),
        ),
        (&|plan| plan.warnings.push("all is well".into()), Ok(())),
    ];
    for (edit, fault) in edits {
        let mut edited = plan.clone();
        edit(&mut edited);
        assert_eq!(
            Plan::verified(&edited.to_json().to_string()).unwrap_err().code,
            ProblemCode::EditedPlan
        );
        let hashed_again = Plan::verified(&edited.sealed().to_json().to_string()).unwrap();
        assert_eq!(validate(&hashed_again), fault);
        assert!(confirm(&hashed_again, &plan).is_err());
    }
}

#[test]
fn a_plan_id_is_the_digest_of_its_sorted_json_without_the_time() {
    let mut model = Model::of("");
    let plan = model.plan(REBALANCE);
    model.now.wall = model.now.wall + Period::seconds(60);
    assert_eq!(model.plan(REBALANCE).plan_id, plan.plan_id);
    // Its id was computed with Python's `json` and `hashlib`.
    let saved = Plan::verified(include_str!("empty-rebalance.json")).unwrap();
    assert_eq!((saved.plan_id, confirm(&saved, &plan)), (plan.plan_id, Ok(())));
}

#[test]
fn the_forecast_of_a_loss_counts_room_data_and_the_brake() {
    for (keys, lose, survives, brakes) in [
        ("cpu = 1", "zone=b", true, false),
        ("cpu = 3", "zone=b", true, false),
        ("cpu = 1", "zone=a", false, true),
        ("persistent = true", "oak", false, false),
        ("cpu = 3\nplacement.nodes = [\"ash\", \"oak\"]", "oak", false, false),
    ] {
        let mut model = zones();
        model.put("shop", keys, "1:ash 2:oak");
        let forecast =
            forecast_loss(&model.fleet, &model.observed, &[lose.parse().unwrap()]).unwrap();
        assert_eq!(
            (forecast.survives, forecast.brake_engages),
            (survives, brakes),
            "{keys}, {lose}"
        );
    }
}

#[test]
fn the_forecast_of_a_drain_has_the_ops_of_its_moves_and_stops_alone() {
    let mut model = Model::of("ash elm");
    model.join("edge", NodeRole::Edge, resources("1", "1G"), "");
    model.hear_from_edges();
    model.put("shop", "route = \"shop.test\"\nhealth = \"/up\"", "1:ash 2:elm 3:ash");
    model.put("only", "route = \"only.test\"", "1:ash");
    model.put("logs", &format!("{GLOBAL}\nroute = \"logs.test\""), "1:ash 2:elm");
    model.start_replicas();
    let ops = |intent| {
        joined(
            model.plan(intent).proxies[0].ops.iter().map(|op| format!("{} {}", op.count, op.kind)),
            ", ",
        )
    };
    assert_eq!(ops(drain("ash")), "3 server_add, 4 server_del");
    assert_eq!(
        ops(Intent::Restart { service: "shop".parse().unwrap() }),
        "3 server_add, 3 server_del"
    );
}

#[test]
fn a_drain_stops_only_its_own_slot_of_a_global_service_that_is_being_removed() {
    let mut model = Model::of("ash elm");
    model.put("logs", GLOBAL, "1:ash 2:elm");
    model.begin(Intent::Remove { service: "logs".parse().unwrap() });
    let plan = model.plan(drain("ash"));
    assert_eq!((plan.changes[1].actions.len(), validate(&plan)), (1, Ok(())));
}

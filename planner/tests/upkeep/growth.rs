//! Plans that add nodes. Each node has 4 CPUs.

use kit::model::{Model, apply, drain, resources, table};
use planner::proposal::confirm;
use shared::api::plan::{BlockerCode, Intent};
use shared::wire::node::NodeRole;

fn full(group: &str) -> Model {
    let mut model = Model::of("x y");
    model.put("shop", "cpu = 3", "1:x 2:y");
    model.manage(group);
    model
}

fn scale(count: u32) -> Intent {
    Intent::Scale { service: "shop".parse().unwrap(), count }
}

#[test]
fn a_plan_adds_the_fewest_nodes_within_the_maximum() {
    for (group, intent, expected) in [
        ("max = 10", scale(2), Ok(0)),
        ("max = 10", scale(5), Ok(3)),
        ("max = 10", scale(10), Ok(8)),
        ("max = 10", drain("x"), Ok(1)),
        ("max = 10", apply(&table("api", "replicas = 6\ncpu = 1")), Ok(1)),
        ("", apply(&format!("[group.default]\nmax = 3\n{}", table("api", "cpu = 2"))), Ok(1)),
        ("max = 10", scale(11), Err("can add only 8 more nodes, which would not")),
        ("max = 10", apply(&table("api", "cpu = 5")), Err("would not be enough")),
        ("max = 2", scale(3), Err("is at its limit of 2 nodes")),
        ("", scale(3), Err("")),
    ] {
        let model = full(group);
        let plan = model.plan(intent.clone());
        match expected {
            Ok(count) => assert_eq!(
                (plan.new_nodes.len(), confirm(&plan, &model.plan(intent))),
                (count, Ok(()))
            ),
            Err(warning) => {
                assert_eq!((plan.blockers[0].code, plan.new_nodes.len()), (BlockerCode::NoRoom, 0));
                assert!(plan.warnings.concat().contains(warning), "{:?}", plan.warnings);
            }
        }
    }
}

#[test]
fn a_new_node_has_its_global_services_to_carry_too() {
    let mut model = full("max = 10");
    model.put("logs", "cpu = 1\nreplicas = \"global\"", "1:x 2:y");
    assert_eq!(model.plan(apply(&table("api", "replicas = 4\ncpu = 1"))).new_nodes.len(), 2);
}

#[test]
fn the_next_host_of_the_group_takes_the_slots_unless_it_is_too_small() {
    for (cpu, takes_them) in [("4", true), ("2", false)] {
        let mut model = full("max = 10");
        model.carry_out(scale(3));
        assert_eq!(model.slots("shop"), "1:x 2:y 3:default.new-1");
        model.join("z", NodeRole::Worker, resources(cpu, "16G"), "");
        assert_eq!(model.slots("shop") == "1:x 2:y 3:z", takes_them);
        assert!(model.fleet.node_named("default.new-1").is_none());
    }
}

#[test]
fn limits_that_cannot_progress_at_the_present_size_block_the_apply() {
    let plan =
        full("").plan(apply("[group.default]\nrecycle = { surge = 0, unavailable = \"30%\" }"));
    assert_eq!(plan.blockers[0].code, BlockerCode::CannotProgress);
    assert!(
        full("")
            .plan(apply("[group.default]\nrecycle = { surge = 0, unavailable = \"50%\" }"))
            .executable
    );
}

#[test]
fn a_global_service_adds_no_node() {
    let mut model = full("max = 10");
    model.cordon("x y");
    assert!(!model.plan(apply(&table("logs", "replicas = \"global\""))).executable);
}

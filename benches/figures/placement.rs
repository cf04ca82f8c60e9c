//! Figures of the planner alone, in a large fleet.

use std::hint::black_box;
use std::time::Instant;

use kit::model::{Model, apply, drain, resources, table};
use planner::controllers::groups::scale_down::ScaleDownPlanner;
use shared::api::plan::Intent;
use shared::base::units::Period;
use shared::wire::node::NodeRole;

use crate::times::report;

/// With one edge, and the workers in three zones.
pub fn fleet_of(workers: usize) -> Model {
    let mut model = Model::of("");
    model.join("edge", NodeRole::Edge, resources("4", "4G"), "");
    model.hear_from_edges();
    for number in 0..workers {
        model.join(
            &format!("n{number}"),
            NodeRole::Worker,
            resources("32", "128G"),
            &format!("zone={}", number % 3),
        );
    }
    model
}

/// Of four sizes, each with a route. Every other one is spread over the zones.
pub fn services(count: usize, replicas: usize) -> Intent {
    let service = |n: usize| {
        let spread = ["", "placement.spread = \"zone\""][n % 2];
        let (cpu, memory) = [(0.1, "128M"), (0.25, "1G"), (0.5, "512M"), (0.25, "2G")][n % 4];
        table(
            &format!("s{n}"),
            &format!(
                "replicas = {replicas}\ncpu = {cpu}\nmemory = \"{memory}\"\nroute = \"s{n}.test\"\n{spread}"
            ),
        )
    };
    apply(&(0..count).map(service).collect::<String>())
}

/// Each time is that of a whole plan: with the proxy's forecast, and its digest.
pub fn place_and_drain() {
    for (count, replicas) in [(5000, 30), (150, 1000)] {
        let (mut model, intent) = (fleet_of(5000), services(count, replicas));
        let time = |model: &Model, intent: Intent| {
            let began = Instant::now();
            let plan = black_box(model.plan(intent));
            let time = began.elapsed();
            assert!(plan.executable && !plan.changes_nothing());
            time
        };
        let fleet = format!("{count} services of {replicas} on 5,000 nodes");
        report(&format!("place {fleet}"), (0..9).map(|_| time(&model, intent.clone())).collect());
        model.carry_out(intent);
        model.start_replicas();
        report(
            &format!("plan a drain among {fleet}"),
            (0..100).map(|n| time(&model, drain(&format!("n{}", n * 49)))).collect(),
        );
    }
}

/// Every node is a candidate, and every one is simulated.
pub fn scale_down_pass() {
    for (count, replicas) in [(1000, 30), (30, 1000)] {
        let mut model = fleet_of(1000);
        model.carry_out(services(count, replicas));
        model.start_replicas();
        model.manage("scale_down = { below = 0.5, after = \"1s\", headroom = 0.1 }");
        let mut planner = ScaleDownPlanner::default();
        let pass = |_| {
            model.now.moment = model.now.moment + Period::seconds(10);
            let began = Instant::now();
            assert_eq!(black_box(model.scale_down(&mut planner)).verdicts.len(), 1001);
            began.elapsed()
        };
        let times = (0..30).map(pass).collect();
        let found = planner.unneeded.len();
        assert!(found > 500);
        report(
            &format!(
                "scale-down pass over 1,000 nodes, {count} services of {replicas} ({found} unneeded)"
            ),
            times,
        );
    }
}

//! A `dev` fleet shrinks and grows with its demand.

use kit::{DevFleet, Load, Signal, items, service};
use serde_json::Value;

use crate::security::metrics;
use crate::{each, finish, fleet, homes, node, run, text, workers};

#[track_caller]
fn await_size(fleet: &DevFleet, size: usize) -> Value {
    fleet.status_once(&format!("{size} workers are left"), |status| {
        workers(status).len() == size && status["converged"] == true
    })
}

#[test]
fn six_nodes_shrink_to_the_fewest_that_fit_grow_with_demand_and_resume() {
    let mut fleet = fleet().nodes(6).start();
    fleet.apply(&service("web", "v1", "replicas = 6\ncpu = 1")).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    fleet.apply("[group.dev]\nmax = 4\nscale_down = { after = \"1s\", below = 1 }").ok();

    // 6 CPUs, and 1 for a deploy, take two nodes of 4.
    await_size(&fleet, 2);
    let shrunk = fleet.status_once("both are needed", |status| {
        let is_needed = |name: &&str| {
            ["no_place_to_move", "no_room_to_surge"].contains(&text(&node(status, name)["verdict"]))
        };
        workers(status).iter().all(is_needed)
    });
    assert_eq!(workers(&shrunk).len(), 2);
    assert_eq!(fleet.daemons().len(), 4, "the folders of the others are deleted");

    run(&fleet, "scale web 17 --yes").exits(1).says("can add only 2 more nodes");
    let plan = run(&fleet, "scale web 14 --yes --json").ok().json();
    assert_eq!(each(&plan["new_nodes"], "name"), ["dev.new-1", "dev.new-2"]);
    let grown = await_size(&fleet, 4);
    assert_eq!(workers(&grown), [workers(&shrunk), vec!["node-7", "node-8"]].concat());
    finish(load);

    let before = homes(&fleet, "web");
    fleet.stop(Signal::SIGINT).ok().says("node-8 is launched");
    fleet.resume();
    assert_eq!(workers(&fleet.converged()), workers(&grown));
    assert_eq!(homes(&fleet, "web"), before);
    assert_eq!(fleet.get("web.test", "/").status, 200);
}

#[test]
fn of_two_nodes_that_could_each_go_alone_one_goes() {
    let fleet = fleet().nodes(3).start();
    let base = service("base", "v1", "cpu = 1\nplacement.nodes = [\"node-1\"]");
    fleet.apply(&base).ok();
    run(&fleet, "node protect node-1 --yes").ok();
    // Neither the protected node nor the other one has room for both, and for a deploy.
    fleet.apply(&service("web", "v1", "replicas = 2\ncpu = 1.75")).ok();
    assert_eq!(homes(&fleet, "web"), ["node-2", "node-3"]);
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    fleet.apply("[group.dev]\nscale_down = { after = \"1s\", below = 1 }").ok();

    await_size(&fleet, 2);
    let status = fleet.status_once("the other is needed", |status| {
        let verdicts = each(&status["nodes"], "verdict");
        verdicts.contains(&"no_place_to_move") || verdicts.contains(&"no_room_to_surge")
    });
    assert_eq!(workers(&status).len(), 2);
    finish(load);
}

#[test]
fn recommending_changes_nothing_and_metrics_count_the_nodes() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&service("web", "v1", "replicas = 3\ncpu = 0.5")).ok();
    let pids = fleet.workload_pids();
    fleet.apply("[group.dev]\nscale_down = { after = \"1s\", recommend = true }").ok();
    fleet.status_once("two could go", |status| {
        each(&status["nodes"], "verdict").iter().filter(|it| **it == "recommended").count() == 2
    });
    let counts = |sample: &str| {
        let metrics = metrics(&fleet);
        let mut samples = metrics.lines().map(|line| line.trim_end_matches(".0"));
        assert!(samples.any(|line| line == sample), "{sample} is not in\n{metrics}");
    };
    counts(r#"tidewall_nodes_by_verdict{group="dev",verdict="recommended"} 2"#);

    fleet.apply("[group.dev]\nrecycle = { older_than = \"1s\", recommend = true }").ok();
    fleet.status_once("all are wanted", |status| {
        workers(status).iter().all(|name| node(status, name)["upkeep_state"] == "want_delete")
    });
    run(&fleet, "why node-1").ok().says("only recommends");
    counts(r#"tidewall_nodes_by_upkeep{group="dev",state="want_delete",reason="too_old"} 3"#);
    counts(r#"tidewall_nodes{group="dev",state="ready"} 3"#);
    counts(r#"tidewall_group_desired_nodes{group="dev"} 3"#);
    assert_eq!(fleet.workload_pids(), pids);
    assert_eq!(items(&run(&fleet, "op ls --json").ok().json()["operations"]).len(), 3);
}

#[test]
fn a_table_that_could_never_work_is_refused() {
    let fleet = fleet().nodes(3).proxies(0).start();
    let before = fleet.status_once("the group is listed", |it| it["groups"][0]["desired"] == 3);
    for (table, code, why) in [
        ("recycle.window = \"0 0 30 2 *\"", 2, "it would never open"),
        ("reboot.window = \"61 * * * *\"", 2, "is not a window: number out of bounds"),
        ("recycle = { window = \"* * * * *\", timezone = \"Mars\" }", 2, "is not a time zone"),
        ("recycle.surge = 0", 2, "no node could ever be replaced"),
        ("removals = 0", 2, "no node could ever be removed"),
        ("min = 5\nmax = 2", 2, "below `min`"),
        ("recycle = { surge = 0, unavailable = \"10%\" }", 1, "both come to 0"),
    ] {
        fleet.apply(&format!("[group.dev]\n{table}")).exits(code).says(why);
    }
    assert_eq!(fleet.status()["groups"], before["groups"]);
}

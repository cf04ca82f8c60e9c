//! Cordons, labels, spread, identities, and the questions that change nothing.

use std::process::Command;

use kit::{Load, Ports, Running, items, service};
use serde_json::json;

use crate::{Agent, each, fleet, homes, run, text};

#[test]
fn a_cordoned_node_keeps_its_replicas_and_gets_no_new_ones() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    let pids = fleet.workload_pids();
    let plan = run(&fleet, "node cordon node-1 --yes --json").ok().json();
    assert_eq!((each(&plan["impacts"], "node"), &plan["moves"]), (vec!["node-1"], &json!([])));
    assert_eq!(fleet.workload_pids(), pids);
    run(&fleet, "node cordon node-1").ok().says("No changes");
    let listing = run(&fleet, "node ls --json").ok().json();
    assert_eq!(each(&listing["nodes"], "state"), ["ready", "cordoned", "ready"]);
    run(&fleet, "why node-1").ok().says("no new slots until `tidewall node uncordon node-1`");

    fleet.apply(&service("web", "v2", "replicas = 3")).ok();
    assert_eq!(homes(&fleet, "web"), ["node-1", "node-2", "node-2"]);
    let rebalance = run(&fleet, "rebalance --yes --json").ok().json()["operation"]["id"].clone();
    assert_eq!(homes(&fleet, "web"), ["node-2"; 3]);
    let moved = format!("operation {rebalance} (rebalance) moved it from node-1");
    run(&fleet, "why web/1").ok().says(&moved);
    run(&fleet, &format!("why {}", text(&fleet.replicas("web")[0]["id"]))).ok().says(&moved);
    run(&fleet, "why web/2").ok().says("when the slot was made");
    run(&fleet, "why web/4").exits(1).says("web has no slot 4");
    run(&fleet, "why wbe").exits(1).says("the nearest is web");
}

#[test]
fn labels_constrain_and_spread_and_a_forecast_says_which_losses_the_fleet_survives() {
    let fleet = fleet().nodes(4).start();
    run(&fleet, "node label node-1 node-2 node-3 --set zone=a --yes").ok();
    run(&fleet, "node label node-4 --set zone=b --yes").ok();
    let web =
        |placement: &str| service("web", "v1", &format!("replicas = 4\nplacement = {placement}"));
    fleet.apply(&web("{ labels.zone = \"c\" }")).exits(1).says("has zone=c, and there is none");
    fleet.apply(&web("{ spread = \"zone\" }")).ok();
    assert_eq!(homes(&fleet, "web"), ["node-1", "node-4", "node-2", "node-4"]);

    let before = fleet.converged();
    let forecast = run(&fleet, "plan --lose zone=b --json").ok().json();
    assert_eq!([&forecast["survives"], &forecast["brake_engages"]], [true, false]);
    assert_eq!(each(&forecast["moves"], "to"), ["node-3", "node-1"]);
    let forecast = run(&fleet, "plan --lose zone=a --json").exits(1).json();
    assert_eq!([&forecast["survives"], &forecast["brake_engages"]], [false, true]);
    run(&fleet, "plan --lose node-1 --lose node-2").ok().says("web loses 2 of 4 replicas");
    run(&fleet, "plan --lose edge-1").exits(1).says("no proxy would be left");
    run(&fleet, "plan --lose zone=c").exits(1).says("no node has the label zone=c");
    assert_eq!(fleet.status(), before);

    // A narrower rule moves only the slots that break it.
    let (old, load) =
        (fleet.replicas("web"), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    fleet.apply(&web("{ labels.zone = \"b\" }")).ok().says("web/1 on node-4, moving from node-1");
    assert_eq!(homes(&fleet, "web"), ["node-4"; 4]);
    assert_eq!(fleet.replicas("web")[1], old[1]);
    run(&fleet, "plan --lose node-4").exits(1).says("no room for web/1");

    run(&fleet, "node label node-3 --set zone=b --yes").ok();
    run(&fleet, "node label node-4 --unset zone --yes").ok().says("until `tidewall rebalance`");
    run(&fleet, "rebalance --yes").ok();
    assert_eq!(homes(&fleet, "web"), ["node-3"; 4]);
    load.finish_without_failures();
}

#[test]
fn a_cloned_host_is_refused_and_starts_nothing() {
    let (fleet, ports) = (fleet().nodes(1).start(), Ports::claim());
    fleet
        .apply(&service(
            "db",
            "v1",
            &format!("persistent = true\nenv.LOCK = {:?}", fleet.path("db")),
        ))
        .ok();
    let (before, pids) = (fleet.converged(), fleet.workload_pids());
    let mut copy = Command::new("cp");
    assert!(
        copy.arg("-a")
            .args(["fleet/node-1", "clone"].map(|dir| fleet.path(dir)))
            .status()
            .unwrap()
            .success()
    );
    for (flags, refusal) in [
        (&[][..], "node-1 is running at 127.0.0.1"),
        (&["--address", "127.0.0.2"], "holds the identity of a node at 127.0.0.1"),
    ] {
        let mut command = Agent::command(&fleet, "clone", &ports);
        command.args(flags);
        Running::start(command).wait().exits(1).says(refusal).says("an empty state folder");
    }
    assert_eq!(items(&fleet.status()["nodes"]), items(&before["nodes"]));
    assert!(!fleet.path("db.twice").exists());
    assert_eq!(fleet.workload_pids(), pids);
}

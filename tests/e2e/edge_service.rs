//! Taking an edge out of service, and putting it back.

use std::fs;

use kit::{DevFleet, Load, http, service};

use crate::{Held, await_wait, fleet};

fn start(before_drain: &str) -> DevFleet {
    let fleet = fleet().nodes(1).proxies(2).start();
    let hook = |script: &str| {
        format!("[\"sh\", \"-c\", {:?}]", format!("cd {}; {script}", fleet.path("").display()))
    };
    let (before, after) = (hook(before_drain), hook("echo back $TIDEWALL_NODE >> hooks"));
    let proxy = format!(
        "[proxy]\nready_path = \"/_ready\"\nbefore_drain = {before}\nafter_return = {after}\ndrain.quiet = \"300ms\"\n"
    );
    fleet.apply(&(proxy + &service("web", "v1", ""))).ok();
    fleet
}

fn ready(fleet: &DevFleet) -> Vec<u16> {
    fleet
        .proxies()
        .iter()
        .map(|proxy| http::get(*proxy, "10.1.2.3", "/_ready").unwrap().status)
        .collect()
}

#[test]
fn the_ready_path_turns_the_hook_runs_once_and_traffic_is_awaited() {
    let fleet = start("echo away $TIDEWALL_NODE >> hooks; until test -e go; do sleep 0.01; done");
    let (reloads, hooks) =
        (fleet.reloads(), || fs::read_to_string(fleet.path("hooks")).unwrap_or_default());
    assert_eq!(ready(&fleet), [200, 200]);
    let (stragglers, held) = (
        Load::of(&[fleet.proxy(0)], "web.test", &[("POST", "/")]),
        Held::begin(&fleet, fleet.proxy(0), "web.test"),
    );
    let mut drain = fleet.spawn(&["proxy", "drain", "edge-1", "--yes"]);
    kit::until("the hook runs", || !hooks().is_empty());
    assert_eq!(ready(&fleet), [503, 200]);
    fleet.kill_daemons(&["coordinator", "edge-1"]);
    fleet.write("go", "");

    await_wait(&fleet, "the traffic of edge-1 to cease");
    assert_eq!(fleet.get("web.test", "/").header("connection"), Some("close"));
    stragglers.finish_without_failures();
    await_wait(&fleet, "1 request in flight");
    assert!(!drain.has_ended());
    held.succeeds();
    // A load balancer goes on polling, which must not count as traffic.
    kit::until("the drain ends", || ready(&fleet) == [503, 200] && drain.has_ended());
    drain.wait().ok();
    fleet.run(&["proxy", "ls"]).ok().says("out of service");
    fleet.run(&["proxy", "drain", "edge-2", "--yes"]).exits(1).says("the last proxy in service");

    fleet.run(&["proxy", "return", "edge-1", "--yes"]).ok();
    assert_eq!((ready(&fleet), hooks().as_str()), (vec![200, 200], "away edge-1\nback edge-1\n"));
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn a_hook_that_fails_puts_the_edge_back() {
    let fleet = start("echo no such address; exit 4");
    let run = fleet.run(&["proxy", "drain", "edge-2", "--yes"]);
    run.exits(1).says("`before_drain` on edge-2 exited with status 4").says("| no such address");
    assert_eq!(ready(&fleet), [200, 200]);
    assert_eq!(fs::read_to_string(fleet.path("hooks")).unwrap(), "back edge-2\n");
}

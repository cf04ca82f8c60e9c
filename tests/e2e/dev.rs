//! `tidewall dev` starts, stops and resumes a whole fleet.

use kit::{Load, Signal, is_running, items, service};

use crate::fleet;

#[test]
fn it_stops_all_that_it_started_and_resumes_from_its_folder() {
    let mut fleet = fleet().start();
    fleet.apply(&service("web", "v1", "replicas = 3")).ok();
    let names: Vec<_> =
        items(&fleet.status()["nodes"]).iter().map(|node| node["name"].clone()).collect();
    assert_eq!(names, ["edge-1", "node-1", "node-2", "node-3"]);
    fleet.run(&["dev", "--dir", "fleet"]).exits(2).says("already running");

    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let before = fleet.workload_pids();
        let daemons: Vec<_> = fleet.daemons().iter().map(|name| fleet.daemon_pid(name)).collect();
        fleet.stop(signal).ok();
        assert!(!before.values().chain(&daemons).any(|pid| is_running(*pid)));

        fleet.resume();
        assert_eq!(fleet.get("web.test", "/").word(0), "v1");
        assert!(fleet.workload_pids().keys().eq(before.keys()), "the replicas keep their ids");
        assert!(fleet.replicas("web").iter().all(|replica| replica["failure_count"] == 0));
    }
}

#[test]
fn it_takes_over_from_a_dev_that_was_killed() {
    let mut fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    fleet.stop(Signal::SIGKILL);
    fleet.resume();
    assert_eq!(fleet.workload_pids(), pids);
    load.finish_without_failures();
}

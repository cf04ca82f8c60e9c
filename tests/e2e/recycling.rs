//! Nodes are replaced by new hosts.

use kit::{Load, items, service, until};

use crate::cloud::Site;
use crate::{await_wait, begin, finish, fleet, node, run, stalling, workers};

#[test]
fn every_node_is_replaced_within_the_surge() {
    let site = Site::start(4, "90s");
    let web = service("web", "v1", "replicas = 8\ncpu = 1");
    site.apply(&format!("[group.pool]\nrecycle.surge = \"50%\"\n{web}")).ok();
    let load = site.load();
    site.cloud().boots = false;
    let recycle = begin(&site, "node recycle vm-1 vm-2 vm-3 vm-4");
    until("the whole surge is launched", || site.cloud().launched >= 6);
    site.cloud().boots = true;
    site.cloud().settle();
    run(&site, &format!("op watch {recycle}")).ok();
    assert_eq!(site.settled(), ["vm-5", "vm-6", "vm-7", "vm-8"]);
    assert_eq!(site.cloud().most_instances, 6);
    finish(load);
}

#[test]
fn an_abort_during_the_drain_keeps_the_node_and_the_next_recycle_uses_its_replacement() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&stalling(&fleet, "web", "v1", "replicas = 2")).ok();
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));

    fleet.write("web.start", "");
    let recycle = begin(&fleet, "node recycle node-1 node-2");
    await_wait(&fleet, "to be ready on node-3");
    run(&fleet, &format!("op abort {recycle} --yes")).ok();
    run(&fleet, &format!("op watch {recycle}")).exits(1);
    assert_eq!(fleet.workload_pids(), pids);
    let status = fleet.converged();
    assert_eq!(workers(&status), ["node-1", "node-2", "node-3"]);
    assert!(items(&status["nodes"]).iter().all(|node| node["state"] == "ready"));
    assert_eq!(node(&status, "node-2")["upkeep_state"], "dont_want_delete");

    std::fs::remove_file(fleet.path("web.start")).unwrap();
    run(&fleet, "node recycle node-2 --yes").ok();
    assert_eq!(workers(&fleet.converged()), ["node-1", "node-3"]);
    run(&fleet, "node recycle node-1 --yes").ok();
    assert_eq!(workers(&fleet.converged()), ["node-3", "node-4"]);
    finish(load);
}

#[test]
fn a_closed_window_holds_a_recycle_unless_it_is_asked_for_now() {
    let fleet = fleet().nodes(2).start();
    fleet.apply("[group.dev]\nrecycle.window = \"0 0 29 2 *\"").ok();
    fleet.status_once("the nodes are matched", |it| !node(it, "node-2")["instance"].is_null());
    begin(&fleet, "node recycle node-1");
    await_wait(&fleet, "to open, at");
    run(&fleet, "node recycle node-2 --now --yes").ok();
    let status = fleet.status();
    assert_eq!(workers(&status), ["node-1", "node-3"]);
    assert_eq!(node(&status, "node-1")["upkeep_state"], "want_delete");
    run(&fleet, "node recycle edge-1 --yes").exits(1).says("terminate its instance");
}

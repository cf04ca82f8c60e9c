//! Nodes that fall silent or are removed, and the brake.

use kit::{DevFleet, Load, Signal, is_running, service};

use crate::{Paused, await_node, await_wait, begin, each, fleet, homes, pid, run, stalling};

fn impatient(services: &str) -> String {
    format!("[fleet]\nlost_after = \"4s\"\n{services}")
}

#[test]
fn a_removed_node_stops_everything_if_it_returns_and_dev_still_resumes() {
    let mut fleet = fleet().nodes(3).start();
    let file =
        service("web", "v1", "replicas = 3") + &service("probe", "v1", "replicas = \"global\"");
    fleet.apply(&impatient(&file)).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let old = ["web", "probe"].map(|name| pid(&fleet.replicas(name)[0]));
    run(&fleet, "node rm node-1 --force --yes").exits(1).says("first `tidewall node drain node-1`");
    run(&fleet, "node rm edge-1 --yes").exits(1).says("is a proxy in service");

    let agent = fleet.daemon_pid("node-1");
    let silence = Paused::new(agent);
    await_node(&fleet, "node-1", "lost");
    fleet.converged();
    assert_eq!(homes(&fleet, "web"), ["node-2", "node-2", "node-3"]);
    run(&fleet, "why web/1").ok().says("because node-1 was lost");
    run(&fleet, "node drain node-1 --yes").exits(1).says("`tidewall node rm node-1`");
    run(&fleet, "node rm node-1 --yes").ok();
    assert!(old.iter().all(|pid| is_running(*pid)));
    drop(silence);
    kit::until("it has stopped all", || !old.iter().chain([&agent]).any(|pid| is_running(*pid)));

    // So does one that is drained first, and never falls silent.
    let agent = fleet.daemon_pid("node-2");
    run(&fleet, "node drain node-2 --yes").ok();
    run(&fleet, "node rm node-2 --yes").ok();
    kit::until("its agent has ended", || !is_running(agent));
    load.finish_without_failures();

    fleet.stop(Signal::SIGTERM).ok();
    fleet.resume();
    assert_eq!(each(&fleet.converged()["nodes"], "name"), ["edge-1", "node-3"]);
    assert_eq!([homes(&fleet, "web"), homes(&fleet, "probe")].concat(), ["node-3"; 4]);
}

#[test]
fn a_node_that_returns_catches_up_with_what_was_decided_without_it() {
    let fleet = fleet().nodes(2).start();
    let global = |name, version| service(name, version, "replicas = \"global\"");
    let file = global("kept", "v1") + &global("updated", "v1") + &service("gone", "v1", "");
    fleet.apply(&impatient(&file)).ok();
    let old = ["kept", "updated", "gone"].map(|name| pid(&fleet.replicas(name)[0]));
    let loads =
        ["kept.test", "updated.test"].map(|host| Load::mixed(&fleet.proxies(), host, "/slow?100"));
    let silence = Paused::new(fleet.daemon_pid("node-1"));
    await_node(&fleet, "node-1", "lost");
    fleet.converged();
    fleet.apply(&(global("updated", "v2") + &global("new", "v1"))).ok();
    run(&fleet, "rm gone --yes").ok();
    fleet.kill_daemons(&["coordinator"]);
    await_node(&fleet, "node-1", "lost");
    fleet.converged();

    drop(silence);
    await_node(&fleet, "node-1", "ready");
    kit::until("the outdated ones are stopped", || !old[1..].iter().any(|pid| is_running(*pid)));
    fleet.converged();
    assert_eq!(pid(&fleet.replicas("kept")[0]), old[0]);
    assert_eq!(homes(&fleet, "updated"), ["node-1", "node-2"]);
    assert_eq!(homes(&fleet, "new"), ["node-2", "node-1"]);
    for load in loads {
        load.finish_without_failures();
    }
}

#[test]
fn removing_a_lost_edge_frees_the_stops_that_it_holds() {
    let mut fleet = fleet().nodes(1).proxies(2).start();
    fleet.apply(&impatient(&service("web", "v1", ""))).ok();
    let load = Load::mixed(&[fleet.proxy(0)], "web.test", "/slow?100");
    let _silence = Paused::new(fleet.daemon_pid("edge-2"));
    let restart = begin(&fleet, "restart web");
    await_node(&fleet, "edge-2", "lost");
    await_wait(&fleet, "edge-2 is silent");
    run(&fleet, "node rm edge-2 --yes").ok();
    run(&fleet, &format!("op watch {restart}")).ok();
    load.finish_without_failures();

    // It learns of its removal only when it starts again.
    fleet.stop(Signal::SIGTERM).ok();
    fleet.resume();
    assert_eq!(each(&fleet.converged()["proxies"], "name"), ["edge-1"]);
    kit::until("its proxy is down", || kit::http::connect(fleet.proxy(1)).is_err());
}

#[test]
fn the_brake_holds_all_moves_while_most_nodes_are_silent_until_resume() {
    let fleet = fleet().nodes(4).start();
    run(&fleet, "resume").ok().says("was not engaged");
    fleet.apply(&impatient(&service("web", "v1", "replicas = 4"))).ok();
    let (old, load) =
        (fleet.replicas("web"), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    let silent = ["node-1", "node-2", "node-3"];
    let silence = silent.map(|name| fleet.daemon_pid(name)).map(Paused::new);
    for name in silent.iter() {
        await_node(&fleet, name, "lost");
    }
    assert_eq!(fleet.status()["brake"], "3 of 5 nodes are silent");
    assert_eq!(homes(&fleet, "web"), ["node-1", "node-2", "node-3", "node-4"]);
    run(&fleet, "why web/1").ok().says("the brake to lift");

    run(&fleet, "resume").ok().says("The brake is lifted");
    assert!(fleet.converged()["brake"].is_null());
    assert_eq!(homes(&fleet, "web"), ["node-4"; 4]);
    drop(silence);
    kit::until("the old replicas are stopped", || !old[..3].iter().any(|r| is_running(pid(r))));
    load.finish_without_failures();
}

#[test]
fn a_slot_with_nowhere_to_go_says_why_and_moves_when_there_is_room() {
    let fleet = fleet().nodes(2).start();
    fleet
        .apply(&impatient(&(service("web", "v1", "cpu = 3") + &service("zoo", "v1", "cpu = 3"))))
        .ok();
    let _silence = Paused::new(fleet.daemon_pid("node-1"));
    await_node(&fleet, "node-1", "lost");
    run(&fleet, "why web").ok().says("it cannot move: it needs 3 cpu");
    run(&fleet, "rm zoo --yes").ok();
    assert_eq!(DevFleet::replicas_in(&fleet.converged(), "web")[0]["node"], "node-2");
}

#[test]
fn a_drain_survives_the_loss_of_its_destination_and_fails_with_the_loss_of_its_node() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&impatient(&stalling(&fleet, "web", "v1", ""))).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let drain_while_losing = |from: &str, lost: &str| {
        let stall = fleet.write("web.start", "");
        let drain = begin(&fleet, &format!("node drain {from}"));
        await_wait(&fleet, "web/1 to be ready on node-2");
        let silence = Paused::new(fleet.daemon_pid(lost));
        await_node(&fleet, lost, "lost");
        std::fs::remove_file(stall).unwrap();
        let outcome = run(&fleet, &format!("op watch {drain}"));
        fleet.converged();
        drop(silence);
        let node = kit::eventually("it is back and empty", || {
            let nodes = fleet.status()["nodes"].clone();
            let node = kit::items(&nodes).iter().find(|node| node["name"] == lost).unwrap().clone();
            if node["state"] != "lost" && node["replica_count"] == 0 { Ok(node) } else { Err(node) }
        });
        (outcome, node)
    };
    drain_while_losing("node-1", "node-2").0.ok();
    assert_eq!(homes(&fleet, "web"), ["node-3"]);
    let (outcome, node) = drain_while_losing("node-3", "node-3");
    outcome.exits(1).says("node-3 was lost before its last process was seen to end");
    assert_eq!((homes(&fleet, "web"), &node["state"]), (vec!["node-2".into()], &"cordoned".into()));
    load.finish_without_failures();
}

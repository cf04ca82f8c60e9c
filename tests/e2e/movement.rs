//! Drains and rebalancing move what their plans say, and fail no request.

use std::fs;

use kit::{DevFleet, Load, Ports, is_running, items, service};
use serde_json::{Value, json};

use crate::{
    Agent, await_node, await_wait, begin, each, fleet, homes, node_state, pid, run, stalling, text,
};

/// Saves the command's plan, carries that out, and checks that every replica is where it said.
#[track_caller]
fn as_planned(fleet: &DevFleet, command: &str) -> Value {
    let plan = run(fleet, &format!("{command} --json --out moves.plan")).ok().json();
    let before = fleet.converged();
    run(fleet, "apply moves.plan --yes").ok();
    let after = fleet.status();
    assert_eq!(after["converged"], true, "success was reported early: {after}");
    for listed in items(&plan["services"]) {
        for (status, key) in [(&before, "current"), (&after, "proposed")] {
            let replicas = DevFleet::replicas_in(status, text(&listed["service"]));
            let places = replicas.iter().map(|r| json!({ "slot": r["slot"], "node": r["node"] }));
            assert_eq!(places.collect::<Value>(), listed[key]);
        }
    }
    for service in items(&before["services"]) {
        let listed = items(&plan["services"]).iter().find(|s| s["service"] == service["name"]);
        for old in items(&service["replicas"]) {
            let place = json!({ "slot": old["slot"], "node": old["node"] });
            let stays = listed.is_none_or(|listed| items(&listed["proposed"]).contains(&place));
            assert_eq!(is_running(pid(old)), stays, "{old}");
        }
    }
    plan
}

#[test]
fn draining_the_node_of_an_only_replica_fails_no_request() {
    let fleet = fleet().nodes(2).proxies(2).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let (reloads, load) = (fleet.reloads(), Load::mixed(&fleet.proxies(), "web.test", "/slow?500"));
    for (from, to) in [("node-1", "node-2"), ("node-2", "node-1")] {
        load.await_more(100);
        let plan = as_planned(&fleet, &format!("node drain {from}"));
        assert_eq!((text(&plan["kind"]), text(&plan["mode"])), ("movement", "drain"));
        assert_eq!([each(&plan["moves"], "from"), each(&plan["moves"], "to")], [[from], [to]]);
        assert_eq!(homes(&fleet, "web"), [to]);
        assert_eq!(node_state(&fleet.status(), from), Some("cordoned"));
        run(&fleet, &format!("node drain {from}")).ok().says("No changes");
        run(&fleet, &format!("node uncordon {from} --yes")).ok();
        assert_eq!(homes(&fleet, "web"), [to], "an uncordon moves nothing back");
    }
    load.finish_without_failures();
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn a_rebalance_after_a_join_makes_the_fewest_moves_and_fails_no_request() {
    let (fleet, ports) = (fleet().nodes(2).start(), Ports::claim());
    fleet
        .apply(&(service("web", "v1", "replicas = 6") + &service("api", "v1", "replicas = 3")))
        .ok();
    run(&fleet, "rebalance").ok().says("No changes");
    let loads =
        ["web.test", "api.test"].map(|host| Load::mixed(&fleet.proxies(), host, "/slow?200"));
    let pids = fleet.workload_pids();
    let _agent = Agent::start(&fleet, "node-3", Agent::command(&fleet, "node-3", &ports));
    await_node(&fleet, "node-3", "ready");
    assert_eq!(fleet.workload_pids(), pids, "a join moves nothing");

    let first = as_planned(&fleet, "rebalance --max-moves 1");
    assert_eq!(each(&first["moves"], "to"), ["node-3"]);
    assert!(first["warnings"].to_string().contains("more can move"), "{first}");
    assert_eq!(each(&as_planned(&fleet, "rebalance")["moves"], "to"), ["node-3"; 2]);
    for (name, count) in [("web", 2), ("api", 1)] {
        let mut nodes = homes(&fleet, name);
        nodes.sort();
        assert_eq!(nodes, ["node-1", "node-2", "node-3"].map(|node| vec![node; count]).concat());
    }
    run(&fleet, "rebalance").ok().says("No changes");
    for load in loads {
        load.finish_without_failures();
    }
}

#[test]
fn a_drain_of_several_nodes_moves_nothing_from_one_of_them_to_another() {
    let fleet = fleet().nodes(4).start();
    fleet
        .apply(&(service("web", "v1", "replicas = 4") + &service("api", "v1", "replicas = 2")))
        .ok();
    let loads =
        ["web.test", "api.test"].map(|host| Load::mixed(&fleet.proxies(), host, "/slow?200"));
    let plan = as_planned(&fleet, "node drain node-2 node-1 node-2");
    assert_eq!(plan["targets"], json!(["node-1", "node-2"]));
    assert_eq!(each(&plan["moves"], "to"), ["node-3", "node-4", "node-3", "node-4"]);
    for load in loads {
        load.finish_without_failures();
    }
}

#[test]
fn global_services_stop_last_and_a_drain_ends_only_with_the_last_process() {
    let fleet = fleet().nodes(2).start();
    let probe = stalling(&fleet, "probe", "v1", "replicas = \"global\"");
    fleet.apply(&(stalling(&fleet, "web", "v1", "") + &probe)).ok();
    let load = Load::mixed(&fleet.proxies(), "probe.test", "/slow?100");
    let (web, probes) = (pid(&fleet.replicas("web")[0]), fleet.replicas("probe"));
    let stalls = ["web.stop", "probe.stop"].map(|name| fleet.write(name, ""));

    let mut drain = fleet.spawn(&["node", "drain", "node-1", "--yes"]);
    await_wait(&fleet, "the old web/1 to stop on node-1");
    assert_eq!(fleet.replicas("probe"), probes);
    fs::remove_file(&stalls[0]).unwrap();
    await_wait(&fleet, "the old probe/1 to stop on node-1");
    assert!(!is_running(web) && is_running(pid(&probes[0])) && !drain.has_ended());
    assert_eq!(node_state(&fleet.status(), "node-1"), Some("draining"));
    fs::remove_file(&stalls[1]).unwrap();
    drain.wait().ok().says("node-1 is drained");
    assert!(!is_running(pid(&probes[0])));
    assert_eq!(fleet.replicas("probe"), probes[1..]);
    assert_eq!(fleet.status()["converged"], true);

    // Neither a deploy nor a new coordinator wakes it.
    run(&fleet, "restart probe --yes").ok();
    fleet.kill_daemons(&["coordinator"]);
    fleet.converged();
    assert_eq!(homes(&fleet, "probe"), ["node-2"]);
    run(&fleet, "node drain node-2 --yes").exits(1).says("probe is global and routed");

    as_planned(&fleet, "node uncordon node-1");
    assert_eq!(homes(&fleet, "probe"), ["node-1", "node-2"]);
    load.finish_without_failures();
}

#[test]
fn a_routed_global_service_keeps_a_replica_through_two_drains_and_an_abort() {
    let fleet = fleet().nodes(3).start();
    run(&fleet, "node label node-1 node-2 --set tier=front --yes").ok();
    let more = "replicas = \"global\"\nplacement.labels.tier = \"front\"";
    fleet.apply(&(stalling(&fleet, "web", "v1", "") + &stalling(&fleet, "probe", "v1", more))).ok();
    assert_eq!(homes(&fleet, "web"), ["node-3"]);
    fleet.apply(&stalling(&fleet, "db", "v1", "persistent = true")).ok();
    let load = Load::mixed(&fleet.proxies(), "probe.test", "/slow?100");
    run(&fleet, "node label node-1 node-2 --unset tier --dry-run")
        .says("probe will have no replica");

    // The first drain has not come to its global replica yet.
    let stalls = ["db.stop", "probe.stop"].map(|name| fleet.write(name, ""));
    let drain = begin(&fleet, "node drain node-1 --stop-persistent");
    await_wait(&fleet, "the old db/1 to stop on node-1");
    run(&fleet, "node drain node-2 --dry-run").exits(1).says("probe is global and routed");

    fs::remove_file(&stalls[0]).unwrap();
    await_wait(&fleet, "the old probe/1 to stop on node-1");
    let abort = fleet.spawn(&["op", "abort", &drain, "--yes"]);
    await_node(&fleet, "node-1", "ready");
    fs::remove_file(&stalls[1]).unwrap();
    abort.wait().ok().says("Rolled back");
    assert_eq!(fleet.status()["converged"], true);
    assert_eq!(
        [homes(&fleet, "db"), homes(&fleet, "probe")].concat(),
        ["node-1", "node-1", "node-2"]
    );
    load.finish_without_failures();
}

#[test]
fn a_drain_with_nowhere_to_go_names_what_is_missing_and_changes_nothing() {
    let fleet = fleet().nodes(2).start();
    run(&fleet, "node label node-1 --set disk=ssd --yes").ok();
    let services = [
        service("big", "v1", "replicas = 2\nmemory = \"3G\""),
        service("fast", "v1", "placement.labels.disk = \"ssd\""),
        service("free", "v1", "replicas = 2"),
        service("pinned", "v1", "placement.nodes = [\"node-1\"]"),
    ];
    fleet.apply(&services.concat()).ok();
    let before = fleet.converged();
    run(&fleet, "node drain node-1 --yes")
        .exits(1)
        .says("big/1 on node-1 has no node to go to: it needs 3GiB of memory, and no node has more than 1GiB")
        .says("fast/1 on node-1 has no node to go to: it needs a worker that has disk=ssd")
        .says("pinned/1 on node-1 has no node to go to: it needs a worker that is node-1");
    let plan = run(&fleet, "node drain node-1 --json --out blocked.plan").exits(1).json();
    assert_eq!(each(&plan["blockers"], "code"), ["no_destination"; 3]);
    run(&fleet, "apply blocked.plan --yes").exits(1).says("blocked");
    run(&fleet, "node drain node-1 node-2 --yes").exits(1).says("free/1 on node-2 has no node");
    run(&fleet, "node drain nod-1 --yes").exits(1).says("the nearest is node-1");
    assert_eq!(fleet.status(), before);
}

#[test]
fn a_drain_whose_replacement_never_gets_ready_is_taken_back() {
    let fleet = fleet().nodes(2).start();
    let gate = format!("env.GATE = \"{}/${{TIDEWALL_NODE}}\"", fleet.path("gates").display());
    fleet.write("gates/node-1", "");
    fleet.apply(&service("web", "v1", &gate)).ok();
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));

    let drain = begin(&fleet, "node drain node-1");
    await_wait(&fleet, "answered 503");
    run(&fleet, &format!("op abort {drain} --yes")).ok().says("Rolled back");
    assert_eq!(node_state(&fleet.status(), "node-1"), Some("ready"));

    fleet.apply(&service("web", "v1", &format!("{gate}\nupdate.deadline = \"2s\""))).ok();
    run(&fleet, "node drain node-1 --yes").exits(1).says("waiting for web/1 to be ready on node-2");
    assert_eq!(fleet.workload_pids(), pids);
    assert_eq!(node_state(&fleet.status(), "node-1"), Some("ready"));
    load.finish_without_failures();
}

#[test]
fn a_paused_drain_finishes_its_handover_and_begins_no_other_until_it_is_resumed() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&stalling(&fleet, "web", "v1", "replicas = 4")).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let stall = fleet.write("web.start", "");
    let drain = begin(&fleet, "node drain node-1");
    await_wait(&fleet, "web/1 to be ready on node-2");
    run(&fleet, &format!("op pause {drain}")).ok();
    fs::remove_file(stall).unwrap();
    let halfway = ["node-2", "node-2", "node-1", "node-2"];
    kit::until("one slot has moved", || homes(&fleet, "web") == halfway);

    fleet.kill_daemons(&["coordinator"]);
    // A whole operation beside it gives the paused one every chance to go on.
    await_wait(&fleet, "op resume");
    fleet.apply(&service("api", "v1", "")).ok();
    assert_eq!(homes(&fleet, "web"), halfway);
    run(&fleet, &format!("why {drain}")).ok().says("paused").says("tidewall op resume");

    run(&fleet, &format!("op resume {drain}")).ok();
    run(&fleet, &format!("op watch {drain}")).ok();
    assert_eq!(homes(&fleet, "web"), ["node-2"; 4]);
    run(&fleet, &format!("op pause {drain}")).exits(1).says("has ended");
    load.finish_without_failures();
}

#[test]
fn an_edited_or_outgrown_movement_plan_is_refused_even_if_it_is_hashed_again() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let plan = run(&fleet, "node drain node-1 --dry-run --json").ok().json();
    let before = fleet.converged();
    let apply = |plan: &Value| {
        fleet.write("given.plan", plan.to_string());
        run(&fleet, "apply given.plan --yes")
    };
    let (name, id) = (json!("node-3"), &before["nodes"][3]["id"]);
    let redirected = [
        ("/moves/0/to", &name),
        ("/moves/0/to_id", id),
        ("/services/0/proposed/0/node", &name),
        ("/changes/1/actions/0/node", &name),
        ("/changes/1/actions/0/node_id", id),
    ];
    for (edits, refusal) in [
        (&redirected[..1], "edited"),
        (&redirected, "out of date"),
        (&[("/moves", &json!([]))], "edited"),
        (&[("/requires_review", &json!(false))], "edited"),
        (&[("/mode", &json!("cordon"))], "edited"),
        (&[("/intent/nodes/0", &json!("node-2"))], "out of date"),
        (&[("/input_revision", &json!(99))], "out of date"),
        (&[("/warnings", &json!(["none"]))], "out of date"),
    ] {
        let mut edited = plan.clone();
        for (pointer, value) in edits {
            *edited.pointer_mut(pointer).expect(pointer) = (*value).clone();
        }
        apply(&edited).exits(1).says("edited");
        let hashed_again =
            serde_json::from_value::<shared::api::plan::Plan>(edited).unwrap().sealed();
        apply(&hashed_again.to_json()).exits(1).says(refusal);
    }
    assert_eq!(fleet.status(), before);

    run(&fleet, "node cordon node-2 --yes").ok();
    apply(&plan).exits(1).says("out of date");
    run(&fleet, "node uncordon node-2 --yes").ok();
    apply(&plan).ok();
    assert_eq!(homes(&fleet, "web"), ["node-2"]);
}

#[test]
fn a_service_that_is_failing_already_does_not_keep_its_node_from_being_drained() {
    let fleet = fleet().nodes(2).start();
    let gate = fleet.write("gate", "");
    fleet
        .apply(&service(
            "web",
            "v1",
            &format!(
                "env.GATE = {gate:?}\nhealth = {{ path = \"/healthz\", interval = \"20ms\" }}"
            ),
        ))
        .ok();
    std::fs::remove_file(gate).unwrap();
    kit::until("it has failed", || fleet.replicas("web")[0]["state"] == "unhealthy");
    fleet.run(&["node", "drain", "node-1", "--yes"]).ok();
    fleet.write("gate", "");
    fleet.converged();
    assert_eq!(fleet.replicas("web")[0]["node"], "node-2");
}

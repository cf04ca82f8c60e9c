//! An administrator drives agents with curl, and hands them back.

use std::fs;
use std::process::Command;

use kit::{DevFleet, Load, Run, Running, Signal, items, repository, service, until};
use serde_json::{Value, json};

use crate::daemon::{Daemon, Proof};
use crate::{BRANCHES, Paused, await_wait, finish, fleet, fleet_on, homes, node, run, text};

/// The shell blocks of docs/api.md under a heading.
fn documented(heading: &str) -> String {
    let manual = fs::read_to_string(repository().join("docs/api.md")).unwrap();
    let section = manual.split_once(&format!("\n### {heading}\n")).unwrap().1;
    let blocks = section.split("\n##").next().unwrap().split("```sh\n").skip(1);
    blocks.map(|block| block.split_once("```").unwrap().0).collect()
}

#[track_caller]
fn shell(fleet: &DevFleet, script: &str) -> Run {
    let path =
        format!("{}:{}", fleet.binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script]).current_dir(fleet.path(""));
    bash.env("PATH", path).env("TIDEWALL_CONFIG", fleet.path("fleet/client.toml"));
    Running::start(bash).wait().ok()
}

#[test]
fn curl_alone_starts_a_replica_and_moves_a_route_while_the_coordinator_is_down() {
    let fleet = fleet().nodes(1).start();
    fleet
        .apply(&(service("web", "v1", "route = \"shop.example.com\"") + &service("api", "v1", "")))
        .ok();
    let before = fleet.workload_pids();
    let [worker, edge] = ["node-1", "edge-1"].map(|name| Daemon::agent(&fleet, name));
    let follow = |heading: &str| {
        // The port comes first, since an agent's own may be 19000.
        let script = (documented("Addresses") + &documented(heading))
            .replace("19000", &(fleet.ports.first + 9).to_string())
            .replace("10.0.0.5:7401", &worker.address.to_string())
            .replace("10.0.0.2:7401", &edge.address.to_string())
            .replace("10.0.0.5", "127.0.0.1");
        shell(&fleet, &script)
    };
    follow("A certificate");
    let alice = Proof::in_folder(&fleet, "alice");
    let load = Load::of(&fleet.proxies(), "api.test", &[("GET", "/")]);

    // `dev` would start the coordinator again.
    let dev = Paused::new(fleet.dev_pid());
    let coordinator = fleet.daemon_pid("coordinator");
    kit::signal(coordinator, Signal::SIGKILL);
    until("the coordinator is dead", || !kit::is_running(coordinator));

    follow("Looking").says("routes.map");
    assert_eq!(worker.json("GET /v1/state", &alice, "")["host"]["manual"], Value::Null);
    follow("Starting a replica");
    let rescuer = kit::eventually("the replica is ready", || {
        let state = worker.json("GET /v1/state", &alice, "");
        let replica =
            items(&state["replicas"]).iter().find(|it| it["id"] == "00000000cafe").cloned();
        replica.filter(|it| it["state"] == "ready").ok_or(state)
    });
    follow("Changing a route");
    until("the route has moved", || fleet.get("shop.example.com", "/").body == "Back soon.\n");

    // Neither the coordinator's return nor an agent's restart undoes it.
    drop(dev);
    fleet.kill_daemons(&["node-1", "edge-1"]);
    let status = fleet.status_once("both are seen to be in manual mode", |status| {
        ["node-1", "edge-1"].iter().all(|name| {
            let node = node(status, name);
            node["manual"]["by"] == "administrator alice" && node["problem"].is_null()
        })
    });
    assert_eq!(status["converged"], false);
    run(&fleet, "status").ok().says("tidewall node resume edge-1");
    run(&fleet, "node resume node-1 edge-1 --dry-run").ok().says("stop replica 00000000cafe");
    run(&fleet, "node resume node-1 edge-1").exits(2).says("--yes");
    assert_eq!(fleet.get("shop.example.com", "/").body, "Back soon.\n");

    follow("Handing back");
    assert_eq!(fleet.get("shop.example.com", "/").word(1), "web");
    assert!(!kit::is_running(crate::pid(&rescuer)));
    let mut after = fleet.workload_pids();
    after.retain(|name, pid| before[name] != *pid && !name.contains("worker_pid"));
    assert!(after.is_empty(), "{after:?} restarted");
    finish(load);
    run(&fleet, "audit").ok().says("node resume edge-1").says("alice");
    run(&fleet, "events").ok().says("node-1 is out of manual mode");
}

#[test]
fn a_node_in_manual_mode_gets_no_orders_and_no_slots_until_it_is_handed_back() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1", "placement.nodes = \"node-1\"")).ok();
    let (agent, admin) = (Daemon::agent(&fleet, "node-1"), Proof::admin(&fleet));
    let set = agent.json("GET /v1/replicas", &admin, "");

    let twice = json!({ "replicas": [set["replicas"][0], set["replicas"][0]] }).to_string();
    for (route, body, status) in [
        ("PUT /v1/replicas", "{", 400),
        ("PUT /v1/replicas", &twice, 400),
        ("DELETE /v1/replicas/000000000000", "", 404),
        ("PATCH /v1/render", "{}", 404),
    ] {
        assert_eq!(agent.status(route, &admin, body), Some(status), "{route} {body}");
        assert_eq!(agent.json("GET /v1/state", &admin, "")["host"]["manual"], Value::Null);
    }

    let id = text(&set["replicas"][0]["id"]);
    assert_eq!(agent.status(&format!("DELETE /v1/replicas/{id}"), &admin, ""), Some(200));
    let order = agent.json("PUT /v1/replicas", &Proof::coordinator(&fleet), &set.to_string());
    assert_eq!(order["code"], "manual_mode");
    fleet.status_once("it is seen", |status| !node(status, "node-1")["manual"].is_null());
    run(&fleet, "cert issue --admin --name bob --out bob").ok();
    run(&fleet, "cert issue --admin --name bob --out bob").exits(2).says("exists already");
    run(&fleet, "cert issue --admin --name admin --out x").exits(2).says("another name");
    run(&fleet, "status --config bob/client.toml").ok();
    let bob = Proof::in_folder(&fleet, "bob");
    assert_eq!(agent.status("GET /healthz", &bob, ""), Some(200));
    run(&fleet, "cert revoke bob").ok();
    until("the revocation gets through", || agent.status("GET /healthz", &bob, "") == Some(401));
    fleet.apply(&service("api", "v1", "replicas = 2")).ok();
    assert_eq!(homes(&fleet, "api"), ["node-2"; 2]);
    until("it has stopped", || {
        items(&agent.json("GET /v1/state", &admin, "")["replicas"]).is_empty()
    });

    kit::until("the coordinator knows", || {
        run(&fleet, "node resume node-1 --dry-run").ok().stdout.contains("start web/1")
    });
    run(&fleet, "node resume node-1 --yes").ok();
    fleet.converged();
    assert_eq!(fleet.get("web.test", "/").word(0), "v1");
    run(&fleet, "node resume node-1").ok().says("not in manual mode");
}

#[test]
fn an_edge_takes_servers_and_routes_without_a_reload_and_holds_up_deploys_meanwhile() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(1).start();
    fleet.apply(&(service("web", "v1", "") + &service("api", "v1", ""))).ok();
    let (reloads, admin) = (fleet.reloads(), Proof::admin(&fleet));
    let (web, api) = (&fleet.replicas("web")[0], &fleet.replicas("api")[0]);
    let names: Vec<_> = (1..=reloads.len()).map(|number| format!("edge-{number}")).collect();
    for (name, proxy) in names.iter().zip(fleet.proxies()) {
        let edge = Daemon::agent(&fleet, name);
        let edit = |edit: Value| edge.json("PATCH /v1/render", &admin, &edit.to_string());
        for (slip, cause) in [
            (json!({ "route": {} }), "unknown field"),
            (json!({ "routes": { "x.test": "nope" } }), "no HTTP service nope"),
            (json!({ "routes": { "x.test": null } }), "no route x.test"),
            (json!({ "servers": { "web": { "a\nb": "127.0.0.1:1" } } }), "not safe"),
        ] {
            let problem = edit(slip);
            assert!(text(&problem["detail"]).contains(cause), "{problem}");
        }
        let swap = json!({ "web": { "spare": api["address"], text(&web["id"]): null } });
        let ack =
            edit(json!({ "servers": swap, "routes": { "new.test/a": "web", "api.test": null } }));
        assert_eq!(ack["outcome"]["kind"], "runtime", "{ack}");
        let get = |host, path| kit::http::get(proxy, host, path).unwrap();
        until("the new server serves", || get("new.test", "/a/b").word(1) == "api");
        assert_eq!(get("api.test", "/").status, 404);
    }

    let update = fleet.start_apply(&service("web", "v2", ""));
    await_wait(&fleet, "edge-1 is in manual mode");
    assert!(kit::is_running(crate::pid(web)));
    run(&fleet, &format!("node resume --yes {}", names.join(" "))).ok();
    update.wait().ok();
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");
    assert_eq!(fleet.get("new.test", "/a").status, 404);
    assert_eq!(fleet.reloads(), reloads);
}

//! A failed check takes a replica out of rotation. A restart is another, slower decision.

use std::collections::BTreeSet;
use std::process::Command;

use kit::{DevFleet, Load, Running, eventually, haproxy, http, is_running, service, until};
use serde_json::Value;

use crate::{BRANCHES, Held, Paused, finish, fleet, fleet_on, pid, run, stalling, text};

/// Its checks pass while the file `gate` exists.
fn gated(fleet: &DevFleet, restart_after: &str, more: &str) -> String {
    let health = format!(
        "health = {{ path = '/healthz', interval = '100ms', restart_after = {restart_after} }}"
    );
    service("web", "v1", &format!("{health}\nenv.GATE = {:?}\n{more}", fleet.write("gate", "")))
}

fn await_states(fleet: &DevFleet, expected: &[&str]) -> Value {
    fleet.status_once(&format!("the replicas are {expected:?}"), |status| {
        DevFleet::replicas_in(status, "web")
            .iter()
            .map(|it| text(&it["state"]))
            .eq(expected.iter().copied())
    })
}

fn pids(fleet: &DevFleet) -> Vec<u64> {
    fleet.replicas("web").iter().map(pid).collect()
}

fn sicken(replica: &Value) {
    http::get(text(&replica["address"]).parse().unwrap(), "web.test", "/sick").unwrap();
}

#[test]
fn replicas_that_all_fail_their_checks_go_on_serving_and_are_not_restarted() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(2).start()) else { return };
    fleet.apply(&gated(&fleet, "false", "replicas = 2")).ok();
    let before = pids(&fleet);
    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]);
    std::fs::remove_file(fleet.path("gate")).unwrap();

    assert_eq!(await_states(&fleet, &["unhealthy"; 2])["converged"], false);
    for (index, proxy) in fleet.proxies().into_iter().enumerate() {
        until("HAProxy has found both down", || {
            haproxy::admin(&fleet.proxy_dir(index), "show stat svc.web 4 -1")
                .matches("L7STS")
                .count()
                == 2
        });
        let mut answering = BTreeSet::new();
        until("both get requests", || {
            answering.insert(http::get(proxy, "web.test", "/").unwrap().word(3).to_owned());
            answering.len() == 2
        });
    }
    run(&fleet, "status").ok().says("answered 503");
    fleet.write("gate", "");
    fleet.converged();
    assert_eq!(pids(&fleet), before);
    finish(load);
}

#[test]
fn a_sick_replica_gets_no_new_request_and_is_restarted_once_its_last_has_ended() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&gated(&fleet, "'300ms'", "replicas = 2\ndrain = '20m'")).ok();
    let held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    let (replicas, sick) = (fleet.replicas("web"), held.pid);
    let index = replicas.iter().position(|it| pid(it) == sick).unwrap();
    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]);
    sicken(&replicas[index]);

    fleet.status_once("its drain waits", |status| {
        status["services"].to_string().contains("1 request in flight")
    });
    assert!((0..20).all(|_| fleet.get("web.test", "/").word(3) != sick.to_string()));
    held.succeeds();
    until("it is restarted", || !is_running(sick));
    fleet.converged();
    let now = fleet.replicas("web");
    assert_eq!(
        (&now[index]["id"], &now[index]["failure_count"]),
        (&replicas[index]["id"], &1.into())
    );
    finish(load);
}

#[test]
fn a_long_outage_restarts_one_replica_and_not_the_rest() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&gated(&fleet, "'300ms'", "replicas = 3")).ok();
    let before = pids(&fleet);
    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]);
    std::fs::remove_file(fleet.path("gate")).unwrap();
    fleet.status_once("the others wait for the first", |status| {
        status["services"].to_string().contains("that was restarted last")
    });
    until("the first is restarted", || !before.iter().all(|pid| is_running(*pid)));
    load.await_more(200);
    assert_eq!(before.iter().filter(|pid| is_running(**pid)).count(), 2);
    finish(load);
    fleet.write("gate", "");
    fleet.converged();
}

#[test]
fn a_stuck_replica_is_restarted_while_the_coordinator_is_down() {
    let fleet = fleet().nodes(1).start();
    let file = gated(&fleet, "'300ms'", "drain = '100ms'");
    fleet.apply(&format!("[fleet]\nlost_after = '8s'\n{file}")).ok();
    let replica = fleet.replicas("web").remove(0);
    let _coordinator = Paused::new(fleet.daemon_pid("coordinator"));
    sicken(&replica);
    until("it is restarted", || !is_running(pid(&replica)));
    until("it serves again", || fleet.get("web.test", "/healthz").status == 200);
}

#[test]
fn a_replica_that_hangs_catches_one_request() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "replicas = 3")).ok();
    let held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    // A proxy counts a request until a moment after its answer, so a quick client could see a tie.
    for _ in 0..30 {
        until("only the held request is in flight", || {
            let sessions = haproxy::admin(&fleet.proxy_dir(0), "show sess");
            sessions.matches("be=svc.web").count() == 1
        });
        assert_ne!(fleet.get("web.test", "/").word(3), held.pid.to_string());
    }
    held.succeeds();
}

#[test]
fn a_stranger_that_takes_the_port_during_a_start_is_not_taken_for_the_replica() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&stalling(&fleet, "web", "v1", "")).ok();
    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]);
    fleet.write("web.start", "");
    let update = fleet.start_apply(&stalling(&fleet, "web", "v2", ""));
    let booting = eventually("the new replica runs", || {
        let replicas = fleet.replicas("web");
        replicas
            .iter()
            .find(|it| it["state"] == "starting" && it["pid"].is_u64())
            .cloned()
            .ok_or(replicas)
    });
    let (host, port) = text(&booting["address"]).split_once(':').unwrap();
    let mut stranger = Command::new(kit::workload());
    stranger.envs([("HOST", host), ("PORT", port), ("VERSION", "stranger")]);
    let _stranger = Running::start(stranger);
    until("the slot gets another port", || update.so_far().stdout.contains("is in use"));
    std::fs::remove_file(fleet.path("web.start")).unwrap();
    update.wait().ok();
    assert_eq!(load.finish_without_failures().versions.keys().collect::<Vec<_>>(), ["v1", "v2"]);
}

#[test]
fn a_change_after_which_a_proxy_reaches_no_replica_is_rolled_back() {
    let fleet = fleet().nodes(1).start();
    let web = |more: &str| service("web", "v1", more);
    fleet.apply(&web("")).ok();
    let wrong = "'default-server proto h2'";
    for file in
        [web(&format!("snippet = {wrong}")), format!("[proxy]\nsnippets.defaults = {wrong}")]
    {
        fleet.apply(&file).exits(1).says("edge-1 to reach any server of web");
        fleet.converged();
        assert_eq!(fleet.get("web.test", "/").status, 200);
    }
}

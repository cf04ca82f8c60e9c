//! Reloads: who needs one, how they are paced, and what an old worker still holds.

use std::time::{Duration, Instant};

use kit::http::{self, Connection};
use kit::{DevFleet, Load, haproxy, is_running, items, service};

use crate::{BRANCHES, Held, await_wait, fleet, fleet_on, pid};

/// The long idle timeouts keep a slow machine from closing the connections that tests hold.
fn force_reload(fleet: &DevFleet, round: u32) {
    let proxy = format!(
        "[proxy]\ntimeouts = {{ request = \"5m\", keep_alive = \"5m\", client = \"{}s\" }}",
        300 + round
    );
    fleet.apply(&proxy).ok();
}

#[test]
fn forced_reloads_under_load_fail_no_request() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(2).start()) else { return };
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    let (before, load) = (fleet.reloads(), Load::mixed(&fleet.proxies(), "web.test", "/slow?500"));
    for round in 0..10 {
        let restart = fleet.spawn(&["restart", "web", "--yes"]);
        force_reload(&fleet, round);
        restart.wait().ok();
    }
    load.finish_without_failures();
    assert_eq!(fleet.reloads(), before.iter().map(|count| count + 10).collect::<Vec<_>>());
}

/// `open` leaves something in each proxy's worker; after a reload, `finish` ends it. Until the last
/// has ended, the replica that only old workers know must not be stopped.
fn an_old_worker_holds_the_stop<T>(open: impl Fn(&DevFleet, usize) -> T, finish: impl Fn(T, u64)) {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&(service("web", "v1", "drain = \"5m\"") + &service("other", "v1", ""))).ok();
    force_reload(&fleet, 0);
    let old = pid(&fleet.replicas("web")[0]);
    let opened: Vec<_> = (0..fleet.proxies().len()).map(|index| open(&fleet, index)).collect();
    force_reload(&fleet, 1);
    let update = fleet.start_apply(&service("web", "v2", "drain = \"5m\""));
    // The wait names the first proxy that holds it, so each in turn is shown to hold it.
    for (index, opened) in opened.into_iter().enumerate() {
        await_wait(&fleet, &format!("to drain on edge-{} (HAProxy's old worker", index + 1));
        fleet.kill_daemons(&[format!("edge-{}", index + 1)]);
        await_wait(&fleet, &format!("to drain on edge-{} (HAProxy's old worker", index + 1));
        assert_eq!(http::get(fleet.proxy(index), "web.test", "/").unwrap().word(0), "v2");
        finish(opened, old);
    }
    update.wait().ok();
    assert!(!is_running(old));
}

fn last_request(mut connection: Connection, old: u64) {
    let response = connection.request("POST", "web.test", "/", "x").unwrap();
    assert_eq!((response.status, response.word(3)), (200, &*old.to_string()));
}

#[test]
fn an_old_worker_holds_the_stop_for_a_ten_second_request() {
    an_old_worker_holds_the_stop(
        |fleet, index| (Held::begin(fleet, fleet.proxy(index), "web.test"), Instant::now()),
        |(held, began), old| {
            kit::until("it has lasted 10 s", || {
                began.elapsed() >= Duration::from_secs(10) || !is_running(old)
            });
            held.succeeds();
        },
    );
}

#[test]
fn an_old_worker_holds_the_stop_for_a_connection_that_has_sent_nothing() {
    an_old_worker_holds_the_stop(
        |fleet, index| {
            let accepted = || {
                let info = haproxy::admin(&fleet.proxy_dir(index), "show info");
                info.lines().any(|line| line == "CurrConns: 1")
            };
            let connection = Connection::open(fleet.proxy(index)).unwrap();
            kit::until("the worker has accepted it", accepted);
            connection
        },
        last_request,
    );
}

#[test]
fn an_old_worker_holds_the_stop_for_a_request_after_a_long_response_from_another_backend() {
    an_old_worker_holds_the_stop(
        |fleet, index| {
            // The headers go out before the reload, so they cannot say `connection: close`.
            let (mut connection, file) = (
                Connection::open(fleet.proxy(index)).unwrap(),
                fleet.write(&format!("body-{index}"), ""),
            );
            connection
                .send("GET", "other.test", &format!("/late-body?{}", file.display()), "", "")
                .unwrap();
            std::io::BufRead::fill_buf(&mut connection.0).unwrap();
            (connection, file)
        },
        |(mut connection, file), old| {
            std::fs::remove_file(file).unwrap();
            let response = connection.receive().unwrap();
            assert_eq!((response.word(1), response.header("connection")), ("other", None));
            last_request(connection, old);
        },
    );
}

#[test]
fn a_mixed_fleet_gets_each_proxy_its_own_verdict() {
    let (Some(old), Some(new)) = (haproxy::branch("2.6"), haproxy::branch("3.4")) else { return };
    let fleet = fleet().nodes(1).haproxies(&[old, new]).start();
    fleet.write("fleet.toml", service("web", "v1", ""));
    let applied = fleet.run(&["apply", "--yes", "--json"]).ok().json();
    let verdicts = |proxies: &serde_json::Value| {
        items(proxies).iter().map(|proxy| proxy["verdict"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(verdicts(&applied["proxies"]), ["reload", "runtime"]);
    assert_eq!(fleet.reloads(), [1, 0]);
    assert!(
        fleet
            .proxies()
            .iter()
            .all(|proxy| http::get(*proxy, "web.test", "/").unwrap().status == 200)
    );

    fleet.run(&["rm", "web", "--yes"]).ok();
    let proxies = &fleet.run(&["proxy", "ls", "--json"]).ok().json()["proxies"];
    assert_eq!(verdicts(proxies), ["reload", "runtime"]);
    assert_eq!(
        (&proxies[0]["reasons"][0]["code"], fleet.reloads()),
        (&"backend_removed".into(), vec![2, 0])
    );
    let log = std::fs::read_to_string(fleet.path("fleet/coordinator/output.log")).unwrap();
    assert!(
        log.contains("verdict=reload") && log.contains("cannot add a backend at run time"),
        "{log}"
    );
}

#[test]
fn while_a_reload_waits_its_turn_other_changes_reach_the_worker() {
    let mut fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    fleet.stop(kit::Signal::SIGTERM).ok();
    fleet.set_agents("reload_interval", "10m");
    fleet.resume();
    force_reload(&fleet, 0);
    let (reloads, load) = (fleet.reloads(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    let paced = fleet.start_apply("[proxy]\ntimeouts.client = \"59s\"");
    fleet.status_once("a reload is pending", |status| {
        status["proxies"][0]["reload_pending"] == true
    });
    fleet.run(&["proxy", "diff"]).ok().says("a reload is already due");

    // The whole handover happens by in-place ops, and its stops are judged on the live worker.
    let old = fleet.replicas("web");
    let update = fleet.start_apply(&service("web", "v2", "replicas = 2"));
    kit::until("the old replicas are gone", || !old.iter().any(|replica| is_running(pid(replica))));
    assert_eq!((fleet.get("web.test", "/").word(0), fleet.reloads()), ("v2", reloads.clone()));

    // The debt of a reload outlives the agent, whose successor has no earlier reload to wait out.
    fleet.kill_daemons(&["edge-1"]);
    paced.wait().ok();
    update.wait().ok();
    assert_eq!(fleet.reloads(), [reloads[0] + 1]);
    load.finish_without_failures();
}

//! Requests wait at the proxies while a service is about to have a replica again.

use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;

use kit::http::Connection;
use kit::{DevFleet, Load, Signal, eventually, haproxy, service, until};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::Linger;
use serde_json::Value;

use crate::{
    BRANCHES, Held, await_wait, begin, finish, fleet, fleet_on, homes, pid, run, stalling,
};

const VOLUME: &str = "volumes.data = \"data\"\n";
const UPGRADE: &str = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n\
                       sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n";

/// By the script's own count.
fn waiting_in(proxy_dir: &Path) -> u64 {
    let listing = haproxy::ask(proxy_dir, "admin.sock", "show queues").unwrap_or_default();
    listing.lines().filter_map(|line| line.split(' ').nth(2)?.parse::<u64>().ok()).sum()
}

#[track_caller]
fn await_waiting(fleet: &DevFleet, count: u64) {
    for index in 0..fleet.proxies().len() {
        eventually("that many wait", || {
            let waiting = waiting_in(&fleet.proxy_dir(index));
            if waiting == count { Ok(()) } else { Err((index, waiting)) }
        });
    }
}

fn post(proxy: SocketAddr, path: &str) -> Connection {
    let mut connection = Connection::open(proxy).unwrap();
    connection.send("POST", "web.test", path, "", "x").unwrap();
    connection
}

fn websocket(proxy: SocketAddr) -> Connection {
    let mut connection = Connection::open(proxy).unwrap();
    connection.send("GET", "web.test", "/", UPGRADE, "").unwrap();
    assert_eq!(connection.receive().unwrap().status, 101);
    connection
}

#[track_caller]
fn outcome(fleet: &DevFleet, operation: &str) -> Value {
    run(fleet, &format!("op watch {operation} --json")).json()["operation"].clone()
}

fn counts(operation: &Value) -> [u64; 3] {
    ["served", "failed", "queued"].map(|key| operation["traffic"][key].as_u64().unwrap())
}

/// Restarts the service, and returns once its next replica is kept from listening.
fn restart_and_stall(fleet: &DevFleet, name: &str) -> String {
    fleet.write(&format!("{name}.start"), "");
    let operation = begin(fleet, &format!("restart {name}"));
    await_wait(fleet, &format!("{name}/1 to be ready"));
    operation
}

fn let_start(fleet: &DevFleet, name: &str) {
    std::fs::remove_file(fleet.path(format!("{name}.start"))).unwrap();
}

#[test]
fn an_only_persistent_replica_is_updated_and_moved_and_no_request_fails() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(2).start();
    fleet.apply(&service("web", "v1", VOLUME)).ok();
    let (reloads, load) = (fleet.reloads(), Load::mixed(&fleet.proxies(), "web.test", "/slow?200"));
    let mut websockets: Vec<_> = fleet.proxies().into_iter().map(websocket).collect();

    let updated = fleet.apply(&service("web", "v2", &format!("{VOLUME}drain = \"1h\""))).ok();
    updated.says("requests to web wait for at most 30s").says(" served, 0 failed, ");
    for websocket in &mut websockets {
        assert!(matches!(websocket.0.read(&mut [0]), Ok(0) | Err(_)));
    }
    let other = if homes(&fleet, "web") == ["node-1"] { "node-2" } else { "node-1" };
    let moved = outcome(&fleet, &begin(&fleet, &format!("volume migrate web/1 --to {other}")));
    assert!(matches!(counts(&moved), [(1..), 0, (1..)]), "{moved}");
    assert_eq!(fleet.reloads(), reloads);
    finish(load);
}

#[test]
fn those_that_wait_outlast_a_reload_and_every_daemon_and_are_delivered_once() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(1).start();
    let receipts = fleet.write("receipts", "");
    let more = format!("{VOLUME}queue = \"5m\"\nenv.RECEIPTS = {receipts:?}");
    fleet.apply(&stalling(&fleet, "web", "v1", &more)).ok();
    let operation = restart_and_stall(&fleet, "web");

    let proxies = fleet.proxies();
    for resets in [0, 1] {
        let gone: Vec<_> = proxies.iter().map(|proxy| post(*proxy, "/receipt?99")).collect();
        await_waiting(&fleet, 1);
        for connection in gone {
            // With no time to linger, the connection ends in a reset.
            let linger = nix::libc::linger { l_onoff: resets, l_linger: 0 };
            setsockopt(connection.0.get_ref(), Linger, &linger).unwrap();
        }
        await_waiting(&fleet, 0);
    }
    let numbered = proxies.iter().enumerate();
    let patient: Vec<_> =
        numbered.map(|(n, proxy)| post(*proxy, &format!("/receipt?{n}"))).collect();
    await_waiting(&fleet, 1);
    fleet.kill_daemons(&fleet.daemons());
    fleet.status_once("the coordinator is back", |_| true);
    fleet.apply("[proxy]\ntimeouts.client = \"400s\"\n").ok().says("reload");
    await_waiting(&fleet, 1);

    let_start(&fleet, "web");
    for mut connection in patient {
        assert_eq!(connection.receive().unwrap().status, 200);
    }
    let mut delivered: Vec<_> =
        std::fs::read_to_string(receipts).unwrap().lines().map(String::from).collect();
    delivered.sort();
    assert_eq!(delivered, (0..proxies.len()).map(|n| n.to_string()).collect::<Vec<_>>());
    let ended = outcome(&fleet, &operation);
    assert_eq!(counts(&ended)[1..], [2, 3].map(|each| each * proxies.len() as u64), "{ended}");
    assert!(ended["traffic"]["partial"].is_null(), "{ended}");
}

#[test]
fn an_operation_counts_exactly_its_own_requests_across_a_reload() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(1).start();
    fleet.apply(&(stalling(&fleet, "web", "v1", "") + &service("other", "v1", ""))).ok();
    let ask_all = |host, path| {
        for proxy in fleet.proxies() {
            kit::http::get(proxy, host, path).unwrap();
        }
    };
    ask_all("web.test", "/");
    let operation = restart_and_stall(&fleet, "web");
    ask_all("web.test", "/");
    ask_all("other.test", "/");
    let held = fleet.proxies().into_iter().map(|proxy| Held::begin(&fleet, proxy, "web.test"));
    let held: Vec<_> = held.collect();
    fleet.apply("[proxy]\ntimeouts.client = \"400s\"\n").ok().says("reload");
    for request in held {
        request.succeeds();
    }
    ask_all("web.test", "/call?NOWHERE/");
    let_start(&fleet, "web");
    let (ended, each) = (outcome(&fleet, &operation), fleet.proxies().len() as u64);
    assert_eq!(counts(&ended), [2 * each, each, 0], "{ended}");
}

#[test]
fn callers_are_queued_first_and_restarted_if_their_pool_needs_it() {
    let fleet = fleet().nodes(2).start();
    let db = stalling(
        &fleet,
        "db",
        "v1",
        &format!("{VOLUME}route = []\nprotocol = \"tcp\"\ndrain = \"1h\""),
    );
    let api =
        service("api", "v1", "route = []\nreplicas = 2\nuses = [\"db\"]\nrestart_with = [\"db\"]");
    fleet.apply(&(db + &api + &service("web", "v1", "uses = [\"api\"]"))).ok();
    let [host, port] =
        ["HOST", "PORT"].map(|it| fleet.get("web.test", &format!("/call?API/env?DB_{it}")).body);
    let db_address = format!("{host}:{port}").parse().unwrap();
    let mut pooled = Connection::open(db_address).unwrap();
    pooled.request("GET", "db", "/", "").unwrap();
    let pids = |name| fleet.replicas(name).iter().map(pid).collect::<Vec<_>>();
    let (web_pids, api_pids) = (pids("web"), pids("api"));
    let calls = [("POST", "/call?API/call?DB/"), ("POST", "/call?API/call?DB/slow?300")];
    let (load, _websocket) =
        (Load::of(&fleet.proxies(), "web.test", &calls), websocket(fleet.proxy(0)));

    let plan = run(&fleet, "restart db --dry-run").ok();
    plan.says("requests to web, api, db wait for at most 30s").says("then restart api");
    let operation = restart_and_stall(&fleet, "db");
    assert!(pooled.request("GET", "db", "/", "").is_err());
    await_waiting(&fleet, 2);
    let mut new_connection = Connection::open(db_address).unwrap();
    new_connection.send("GET", "db", "/", "", "").unwrap();
    let_start(&fleet, "db");

    assert_eq!(new_connection.receive().unwrap().word(1), "db");
    let ended = outcome(&fleet, &operation);
    assert_eq!((&ended["state"], counts(&ended)[1]), (&"succeeded".into(), 0), "{ended}");
    assert_eq!(pids("web"), web_pids);
    assert!(pids("api").iter().all(|pid| !api_pids.contains(pid)));
    assert!(fleet.replicas("api").iter().all(|it| it["failure_count"] == 0));
    finish(load);
}

#[test]
fn a_tcp_connection_waits_through_a_reload() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(1).start();
    let more = format!("{VOLUME}queue = \"5m\"\nroute = {{ tcp = {} }}", fleet.proxy(5).port());
    fleet.apply(&stalling(&fleet, "web", "v1", &more)).ok();
    restart_and_stall(&fleet, "web");
    let waiting: Vec<_> =
        crate::edge::listeners(&fleet, 5).into_iter().map(|it| post(it, "/")).collect();
    await_waiting(&fleet, 1);
    fleet.apply("[proxy]\ntimeouts.client = \"400s\"\n").ok().says("reload");
    await_waiting(&fleet, 1);
    let_start(&fleet, "web");
    for mut connection in waiting {
        assert_eq!(connection.receive().unwrap().status, 200);
    }
}

#[test]
fn a_slow_request_is_waited_for_before_anything_is_queued() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", &format!("{VOLUME}drain = \"1h\""))).ok();
    let slow = Held::begin(&fleet, fleet.proxy(0), "web.test");
    let operation = begin(&fleet, "restart web");
    await_wait(&fleet, "requests to web and its callers to end");
    assert_eq!(fleet.get("web.test", "/").word(3), slow.pid.to_string());
    slow.succeeds();
    assert_eq!(counts(&outcome(&fleet, &operation)), [2, 0, 0]);
}

#[test]
fn a_version_that_fails_is_rolled_back_while_requests_wait() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", VOLUME)).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let broken = service("web", "v2", &format!("{VOLUME}env.CRASH = \"no\""));
    fleet.apply(&broken).exits(1).says("Rolled back").says(" served, 0 failed, ");
    finish(load);
}

#[test]
fn after_a_crash_requests_wait_for_at_most_queue_and_later_ones_not_at_all() {
    let fleet = fleet().nodes(1).start();
    let crash = |queue: &str| {
        fleet.apply(&stalling(&fleet, "web", "v1", &format!("queue = {queue}"))).ok();
        fleet.converged();
        fleet.write("web.start", "");
        kit::signal(pid(&fleet.replicas("web")[0]), Signal::SIGKILL);
    };
    let queue_map = || haproxy::admin(&fleet.proxy_dir(0), "show map current/tidewall-queue.map");

    crash("\"5m\"");
    until("the queue is shut", || queue_map().contains("told"));
    let mut waiting = post(fleet.proxy(0), "/");
    await_waiting(&fleet, 1);
    let_start(&fleet, "web");
    assert_eq!(waiting.receive().unwrap().status, 200);

    // With no coordinator, it is the proxy that ends the wait.
    crash("\"4s\"");
    until("the queue is shut", || queue_map().contains("told"));
    let _gone = crate::Paused::new(fleet.daemon_pid("coordinator"));
    assert_eq!(fleet.get("web.test", "/").status, 503);
    let entered = || haproxy::admin(&fleet.proxy_dir(0), "show queues");
    let before = entered();
    assert_eq!(fleet.get("web.test", "/").status, 503);
    assert_eq!(entered(), before);
}

#[test]
fn with_queue_false_the_plan_warns_and_requests_are_refused() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&stalling(&fleet, "web", "v1", &format!("{VOLUME}queue = false"))).ok();
    run(&fleet, "restart web --dry-run").ok().says("requests fail in between");
    let operation = restart_and_stall(&fleet, "web");
    assert_eq!(fleet.get("web.test", "/").status, 503);
    let_start(&fleet, "web");
    assert_eq!(counts(&outcome(&fleet, &operation)), [0, 1, 0]);
}

#[test]
fn a_request_that_fails_after_its_wait_is_counted() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&stalling(&fleet, "web", "v1", &format!("{VOLUME}env.FAIL_EVERY = 1"))).ok();
    let operation = restart_and_stall(&fleet, "web");
    let mut waiting = post(fleet.proxy(0), "/");
    await_waiting(&fleet, 1);
    let_start(&fleet, "web");
    assert_eq!(waiting.receive().unwrap().status, 500);
    assert_eq!(counts(&outcome(&fleet, &operation)), [0, 1, 1]);
}

#[test]
fn an_operation_waits_for_restarted_callers_though_nothing_is_queued() {
    let fleet = fleet().nodes(1).start();
    let db = service("db", "v1", &format!("{VOLUME}route = []\nqueue = false"));
    let web = stalling(&fleet, "web", "v1", "uses = [\"db\"]\nrestart_with = [\"db\"]");
    fleet.apply(&(db + &web)).ok();
    let before = pid(&fleet.replicas("web")[0]);
    run(&fleet, "restart db --yes").ok();
    let after = &fleet.replicas("web")[0];
    assert!(after["state"] == "serving" && pid(after) != before, "{after}");
}

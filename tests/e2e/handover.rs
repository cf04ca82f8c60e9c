//! No planned change drops a request.

use std::collections::BTreeSet;

use kit::{Load, haproxy, http, is_running, items, service};

use crate::{Held, Paused, await_wait, fleet, pid};

#[test]
fn update_restart_and_scaling_fail_no_request_and_reload_nothing() {
    let fleet = fleet().nodes(3).proxies(2).start();
    fleet.apply(&service("web", "v1", "replicas = 6")).ok();
    let before = fleet.converged();
    let nodes: Vec<_> =
        fleet.replicas("web").iter().map(|replica| replica["node"].clone()).collect();
    assert_eq!(nodes, ["node-1", "node-2", "node-3", "node-1", "node-2", "node-3"]);
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?2000");
    let step = |run: kit::Run, count: usize, kept: usize, old: Vec<serde_json::Value>| {
        run.ok();
        let status = fleet.status();
        assert_eq!(status["converged"], true, "success was reported early: {status}");
        let now = fleet.replicas("web");
        assert_eq!(now.len(), count);
        assert_eq!(old.iter().filter(|replica| is_running(pid(replica))).count(), kept);
        assert!(
            now.iter().zip(&nodes).all(|(replica, node)| replica["node"] == *node),
            "a slot moved"
        );
        load.await_more(50);
        now
    };

    load.await_more(50);
    let replicas = fleet.replicas("web");
    let replicas = step(fleet.apply(&service("web", "v2", "replicas = 6")), 6, 0, replicas);
    let replicas = step(fleet.run(&["restart", "web", "--yes"]), 6, 0, replicas);
    let replicas = step(fleet.run(&["scale", "web", "9", "--yes"]), 9, 6, replicas);
    step(fleet.run(&["scale", "web", "2", "--yes"]), 2, 2, replicas);

    let tally = load.finish_without_failures();
    assert_eq!(tally.versions.keys().collect::<Vec<_>>(), ["v1", "v2"]);
    assert!(tally.slow >= 8, "{tally:?}");
    for (index, (then, now)) in
        items(&before["proxies"]).iter().zip(items(&fleet.status()["proxies"])).enumerate()
    {
        assert_eq!((&then["reloads"], &then["worker_pid"]), (&now["reloads"], &now["worker_pid"]));
        assert_eq!(haproxy::servers(&fleet.proxy_dir(index)).len(), 2);
    }
}

/// The control for the test above: without the drain, the same load does see failures.
#[test]
fn a_request_that_outlives_the_drain_time_is_cut_and_the_operation_says_so() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "drain = \"300ms\"")).ok();
    let mut held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    fleet.run(&["restart", "web", "--yes"]).ok().says("stopping after 300ms of drain");
    assert!(!held.connection.receive().is_ok_and(|response| response.status == 200));
    assert!(!is_running(held.pid));
}

#[test]
fn a_request_in_flight_on_any_proxy_holds_back_the_stop() {
    let fleet = fleet().nodes(1).proxies(2).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let held = Held::begin(&fleet, fleet.proxy(1), "web.test");
    let update = fleet.start_apply(&service("web", "v2", ""));
    await_wait(&fleet, "to drain on edge-2 (1 request in flight)");
    for proxy in fleet.proxies() {
        assert_eq!(http::get(proxy, "web.test", "/").unwrap().word(0), "v2");
    }
    let states: Vec<_> =
        fleet.replicas("web").iter().map(|replica| replica["state"].clone()).collect();
    assert_eq!(states, ["draining", "serving"]);
    held.succeeds();
    update.wait().ok();
}

#[test]
fn removal_drains_too_and_leaves_nothing() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&(service("web", "v1", "replicas = 2") + &service("api", "v1", ""))).ok();
    let others = Load::mixed(&fleet.proxies(), "api.test", "/slow?100");
    let held = Held::begin(&fleet, fleet.proxy(0), "web.test");
    let (replicas, removal) = (fleet.replicas("web"), fleet.spawn(&["rm", "web", "--yes"]));
    await_wait(&fleet, "1 request in flight");
    assert_eq!(fleet.get("web.test", "/").status, 404);
    held.succeeds();
    removal.wait().ok();
    assert!(!replicas.iter().any(|replica| is_running(pid(replica))));
    assert_eq!(items(&fleet.status()["services"]).len(), 1);
    assert_eq!(haproxy::servers(&fleet.proxy_dir(0)).len(), 1);
    others.finish_without_failures();
}

#[test]
fn a_silent_proxy_holds_the_stop_and_is_named_at_the_deadline() {
    let fleet = fleet().nodes(1).proxies(2).start();
    let file = |version| {
        format!(
            "[fleet]\nlost_after = \"2s\"\n{}",
            service("web", version, "update.deadline = \"3s\"")
        )
    };
    fleet.apply(&file("v1")).ok();
    let old = pid(&fleet.replicas("web")[0]);
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let paused = Paused::new(fleet.daemon_pid("edge-2"));
    fleet.apply(&file("v2")).exits(1).says("edge-2 is silent");
    assert!(is_running(old));
    drop(paused);
    fleet.converged();
    assert_eq!(fleet.replicas("web").iter().map(pid).collect::<Vec<_>>(), [old]);
    load.finish_without_failures();
}

#[test]
fn routes_and_check_paths_change_at_run_time() {
    let fleet = fleet().nodes(1).start();
    let api = service("api", "v1", "route = [\"shop.test/api\", \"*.shop.test\"]");
    fleet.apply(&(service("web", "v1", "route = \"shop.test\"") + &api)).ok();
    let owner = |host: &str, path: &str| {
        let response = fleet.get(host, path);
        if response.status == 200 {
            response.word(1).to_owned()
        } else {
            response.status.to_string()
        }
    };
    for (host, path, expected) in [
        ("shop.test", "/", "web"),
        ("SHOP.Test:8080", "/api", "api"),
        ("shop.test.", "/api/orders?x=1", "api"),
        ("shop.test", "/apix", "web"),
        ("eu.shop.test", "/", "api"),
        ("a.b.shop.test", "/", "404"),
        ("other.test", "/", "404"),
    ] {
        assert_eq!(owner(host, path), expected, "{host}{path}");
    }
    assert!(
        fleet.get("shop.test", "/api/x?echo").body.contains("GET /api/x?echo "),
        "the prefix is kept"
    );

    // The route changes hands in one step, with no replica restarted.
    let (pids, reloads) = (fleet.workload_pids(), fleet.reloads());
    let load = Load::of(&fleet.proxies(), "shop.test", &[("GET", "/api"), ("POST", "/api")]);
    let web = service("web", "v1", "route = [\"shop.test\", \"shop.test/api\", \"bücher.test\"]");
    fleet.apply(&(web + &service("api", "v1", "route = \"api.test\""))).ok().says("no reload");
    assert_eq!(
        [owner("shop.test", "/api"), owner("api.test", "/"), owner("eu.shop.test", "/")],
        ["web", "api", "404"]
    );
    assert_eq!(owner("xn--bcher-kva.test", "/"), "web");
    assert_eq!(fleet.workload_pids(), pids);

    fleet.apply(&service("web", "v2", "route = \"shop.test\"\nhealth = \"/other?x=1\"")).ok();
    load.finish_without_failures();
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn adding_and_removing_a_health_check_fails_no_request() {
    let fleet = fleet().nodes(1).start();
    let file =
        |version, health| service("web", version, &format!("replicas = 2\nhealth = {health}"));
    fleet.apply(&file("v1", "{}")).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?200");
    fleet.apply(&file("v2", "\"/healthz\"")).ok().says("1 proxy reload");
    fleet.apply(&file("v3", "{ command = [\"test\", \"-x\", \"workload\"] }")).ok();
    assert_eq!(load.finish_without_failures().versions.len(), 3);
}

#[test]
fn a_full_node_hands_over_to_another_as_the_plan_says() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1", "cpu = 3")).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    fleet.apply(&service("web", "v2", "cpu = 3")).ok().says("web/1 on node-2, moving from node-1");
    assert_eq!(fleet.replicas("web")[0]["node"], "node-2");
    load.finish_without_failures();
}

#[test]
fn a_global_service_has_one_replica_on_each_worker() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&service("probe", "v1", "replicas = \"global\"")).ok();
    let nodes: BTreeSet<_> =
        fleet.replicas("probe").iter().map(|replica| replica["node"].to_string()).collect();
    assert_eq!(nodes.len(), 3);
    fleet.run(&["scale", "probe", "5", "--yes"]).exits(2).says("global");
}

#[test]
fn a_service_that_is_scaled_to_nothing_serves_until_its_route_has_moved() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("blue", "v1", "route = \"shop.test\"")).ok();
    let load = Load::mixed(&fleet.proxies(), "shop.test", "/slow?100");
    let green = service(
        "green",
        "v2",
        &format!("route = \"shop.test\"\nenv.GATE = {:?}", fleet.path("gate")),
    );
    let switch = fleet.start_apply(&(service("blue", "v1", "route = []\nreplicas = 0") + &green));
    await_wait(&fleet, "answered 503");
    load.await_more(50);
    fleet.write("gate", "");
    switch.wait().ok();
    assert_eq!(load.finish_without_failures().versions.len(), 2);
}

#[test]
fn no_new_server_waits_a_whole_interval_for_its_first_check() {
    let Some(haproxy) = kit::haproxy::branch("3.4") else { return };
    let fleet = fleet().nodes(2).haproxies(&[haproxy]).start();
    // About one server in a hundred misses the check that HAProxy makes as it is added.
    for name in ["one", "two", "three"] {
        let more = "replicas = 60\nhealth = { path = \"/healthz\", interval = \"1h\" }\n\
                    update.deadline = \"1m\"";
        fleet.apply(&service(name, "v1", more)).ok();
        fleet.run(&["rm", name, "--yes"]).ok();
    }
}

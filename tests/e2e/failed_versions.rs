//! A version that never gets ready is rolled back, and the old one serves throughout.

use kit::{DevFleet, Load, items, service};

use crate::fleet;

/// Applies `broken` over a serving v1, and returns what `apply` said.
fn fails_and_leaves_v1(broken: impl Fn(&DevFleet) -> String) -> kit::Run {
    let fleet = fleet().nodes(2).proxies(2).start();
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?200"));
    let run = fleet.apply(&broken(&fleet)).exits(1).says("Rolled back: web");
    assert_eq!(fleet.status()["converged"], true);
    assert_eq!(fleet.workload_pids(), pids);
    assert_eq!(load.finish_without_failures().versions.keys().collect::<Vec<_>>(), ["v1"]);
    fleet.apply(&service("web", "v1", "replicas = 2")).ok().says("No changes");
    run
}

#[test]
fn one_that_crashes() {
    fails_and_leaves_v1(|_| {
        service("web", "v2", "replicas = 2\nenv.CRASH = \"no database at café\"")
    })
    .says("web/1 on node-1 exited with status 3")
    .says("| no database at café");
}

#[test]
fn one_that_never_passes_its_check() {
    let more =
        "replicas = 2\nenv.GATE = \"/never\"\nupdate.deadline = \"3s\"\nroute = \"new.test\"";
    fails_and_leaves_v1(|_| service("web", "v2", more))
        .says("gave up after 3s")
        .says("GET /healthz answered 503")
        .says("| v2 is starting");
}

#[test]
fn one_whose_program_is_missing() {
    fails_and_leaves_v1(|_| service("web", "v2", "replicas = 2").replace("./workload", "workload"))
        .says("cannot run \"workload\"")
        .says("write \"./workload\"");
}

#[test]
fn a_failure_returns_every_service_of_the_apply_and_the_same_file_can_be_tried_again() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&(service("web", "v1", "replicas = 3") + &service("api", "v1", ""))).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    // Only the last slot of web is held back, so the others have been replaced when it fails.
    let gates = format!("env.GATE = \"{}${{TIDEWALL_SLOT}}\"", fleet.path("gate-").display());
    let web = service("web", "v2", &format!("replicas = 3\nupdate.deadline = \"3s\"\n{gates}"));
    let file = web + &service("api", "v2", "") + &service("new", "v2", "");
    fleet.write("gate-1", "");
    fleet.write("gate-2", "");
    fleet.apply(&file).exits(1).says("web/3");

    assert_eq!(items(&fleet.converged()["services"]).len(), 2);
    for host in ["web.test", "web.test", "web.test", "api.test"] {
        assert_eq!(fleet.get(host, "/").word(0), "v1");
    }
    assert_eq!(fleet.get("new.test", "/").status, 404);

    fleet.write("gate-3", "");
    fleet.apply(&file).ok();
    assert_eq!(fleet.get("new.test", "/").word(0), "v2");
    load.finish_without_failures();
}

#[test]
fn the_json_of_a_failure_has_the_reason_and_the_output() {
    let fleet = fleet().nodes(1).start();
    fleet.write("fleet.toml", service("web", "v1", "env.CRASH = \"boom\""));
    let document = fleet.run(&["apply", "--yes", "--json"]).exits(1).json();
    assert_eq!(document["error"]["code"], "operation_failed");
    assert_eq!(document["operation"]["state"], "failed");
    assert_eq!(
        document["operation"]["failure"]["output"],
        serde_json::json!(["v1 is starting", "boom"])
    );
    assert_eq!(items(&fleet.status()["services"]).len(), 0);
}

#[test]
fn a_start_that_succeeds_at_the_second_try_is_no_failure() {
    let fleet = fleet().nodes(1).start();
    let stumbles = "[\"sh\", \"-c\", \"test -e tried && exec ./workload; touch tried; exit 1\"]";
    fleet.apply(&service("web", "v1", "").replace("[\"./workload\"]", stumbles)).ok();
    assert_eq!(fleet.replicas("web")[0]["failure_count"], 1);
}

#[test]
fn a_replica_that_only_the_proxies_find_wanting_gets_no_traffic_and_is_rolled_back() {
    let fleet = fleet().nodes(1).start();
    // The agent's check passes; HAProxy's fails for every server that is added after the first.
    let snippet = "snippet = \"\"\"\n option httpchk\n http-check send meth GET uri /env?TIDEWALL_SLOT\n http-check expect string 1\"\"\"";
    fleet
        .apply(&service(
            "web",
            "v1",
            &format!("update.deadline = \"3s\"\nhealth = {{}}\n{snippet}"),
        ))
        .ok();
    let scale = fleet.spawn(&["scale", "web", "2", "--yes"]);
    crate::await_wait(&fleet, "HAProxy's own check of it gives L7RSP");
    assert!((0..10).all(|_| fleet.get("web.test", "/").word(2) == "1"));
    scale.wait().exits(1).says("edge-1 to route to web/2").says("Rolled back: web");
    assert_eq!(fleet.replicas("web").len(), 1);
}

#[test]
fn an_abort_rolls_back_without_waiting_for_the_deadline() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let (pids, load) =
        (fleet.workload_pids(), Load::mixed(&fleet.proxies(), "web.test", "/slow?100"));
    let stuck = fleet.start_apply(&service("web", "v2", "env.GATE = \"/never\""));
    crate::await_wait(&fleet, "answered 503");
    fleet.run(&["op", "ls"]).ok().says("waiting for web/1 to be ready");
    fleet.run(&["op", "abort", "2"]).exits(2).says("--yes");
    fleet.run(&["op", "abort", "2", "--yes"]).ok().says("Rolled back: web");
    stuck.wait().exits(1).says("it was aborted");
    assert_eq!(fleet.workload_pids(), pids);
    load.finish_without_failures();

    fleet.run(&["op", "watch", "1"]).ok();
    assert_eq!(
        fleet.run(&["op", "watch", "2", "--json"]).exits(1).json()["operation"]["state"],
        "failed"
    );
    fleet.run(&["op", "abort", "1", "--yes"]).exits(1).says("already succeeded");
    fleet.run(&["op", "watch", "9"]).exits(1).says("there is no operation 9");
    fleet.run(&["events"]).ok().says("op 2 rolling back: it was aborted").says("node-1 joined");
}

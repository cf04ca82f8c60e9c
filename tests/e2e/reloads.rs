//! Reloads: who needs one, and how they are paced.

use kit::http;
use kit::{DevFleet, Load, haproxy, is_running, items, service};

use crate::{BRANCHES, fleet, fleet_on, pid};

/// The long idle timeouts keep a slow machine from closing the connections that tests hold.
pub fn force_reload(fleet: &DevFleet, round: u32) {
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

#[test]
fn no_run_of_a_job_or_a_hook_reloads_a_proxy_that_its_plan_did_not_name() {
    let fleet = fleet().nodes(2).start();
    let services = service("api", "v1", "")
        + &service("db", "v1", "")
        + &service("web", "v1", "replicas = 2\nuses = ['api']");
    fleet.apply(&services).ok();
    let before = fleet.reloads();
    let job = "[job.report]\ncommand = ['true']\nuses = ['db']\n";
    fleet.apply(job).ok().says("node-1: reloads").says("node-2: reloads");
    let planned = fleet.reloads();
    assert_eq!(planned, [before[0], before[1] + 1, before[2] + 1]);
    fleet.run(&["run", "report"]).ok();

    let hooked = |version| service("admin", version, "uses = ['web']\nbefore_deploy = ['true']");
    fleet.apply(&hooked("v1")).ok();
    let with_admin = fleet.reloads();
    assert_eq!(with_admin[1] + with_admin[2], planned[1] + planned[2] + 1);
    fleet.apply(&hooked("v2")).ok();
    fleet.run(&["run", "report"]).ok();
    assert_eq!(fleet.reloads(), with_admin);
}

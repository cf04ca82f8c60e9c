//! Killing a coordinator or an agent stops no workload and reloads no proxy.

use kit::{DevFleet, Load, Signal, is_running, items, service, until};

use crate::{Held, Paused, await_wait, fleet, pid};

fn serving_fleet() -> (DevFleet, Load) {
    let fleet = fleet().nodes(3).proxies(2).start();
    fleet.apply(&service("web", "v1", "replicas = 6")).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?300");
    (fleet, load)
}

#[test]
fn at_rest() {
    let (fleet, load) = serving_fleet();
    let (pids, reloads) = (fleet.workload_pids(), fleet.reloads());
    for daemon in fleet.daemons() {
        fleet.kill_daemons(&[&daemon]);
        assert_eq!(fleet.workload_pids(), pids, "after {daemon}");
    }
    fleet.kill_daemons(&fleet.daemons());
    assert_eq!(fleet.workload_pids(), pids);

    // They still obey, so they were adopted and not merely left running.
    fleet.run(&["scale", "web", "1", "--yes"]).ok();
    assert_eq!(fleet.reloads(), reloads);
    load.finish_without_failures();
}

#[test]
fn while_a_new_replica_starts_and_while_an_old_one_drains() {
    let (fleet, load) = serving_fleet();
    let (old, reloads) = (fleet.replicas("web"), fleet.reloads());
    let held = Held::begin(&fleet, fleet.proxy(1), "web.test");
    let more = format!("replicas = 6\nenv.GATE = {:?}", fleet.path("gate"));
    let update = fleet.start_apply(&service("web", "v2", &more));

    await_wait(&fleet, "answered 503");
    let pids = |replicas: &[serde_json::Value]| {
        replicas.iter().map(|replica| replica["pid"].clone()).collect::<Vec<_>>()
    };
    let before = pids(&fleet.replicas("web"));
    fleet.kill_daemons(&fleet.daemons());
    fleet.status_once("all are adopted", |status| {
        pids(&DevFleet::replicas_in(status, "web")) == before
    });
    assert!(old.iter().all(|replica| is_running(pid(replica))));

    fleet.write("gate", "");
    let holder_drains = |status: &serde_json::Value| {
        let replicas = DevFleet::replicas_in(status, "web");
        replicas.iter().any(|replica| replica["pid"] == held.pid && replica["state"] == "draining")
    };
    fleet.status_once("the held replica drains", holder_drains);
    fleet.kill_daemons(&fleet.daemons());
    await_wait(&fleet, "to drain on edge-2");
    held.succeeds();

    update.wait().ok();
    assert!(!old.iter().any(|replica| is_running(pid(replica))));
    assert!(fleet.replicas("web").iter().all(|replica| replica["failure_count"] == 0));
    assert_eq!(fleet.reloads(), reloads);
    load.finish_without_failures();
}

#[test]
fn again_and_again_throughout_an_update() {
    let (fleet, load) = serving_fleet();
    let proxies = |status: &serde_json::Value| {
        let facts = |proxy: &serde_json::Value| {
            ["master_pid", "worker_pid", "reloads"].map(|key| proxy[key].clone())
        };
        items(&status["proxies"]).iter().map(facts).collect::<Vec<_>>()
    };
    let before = proxies(&fleet.converged());
    let mut update = fleet.start_apply(&service("web", "v2", "replicas = 6"));
    let (daemons, mut lines, mut kills) = (fleet.daemons(), 0, 0);
    // A kill after each new line of progress, so that the kills land on every kind of step.
    while !update.has_ended() {
        until("the update moves on", || {
            update.so_far().stdout.lines().count() > lines || update.has_ended()
        });
        lines = update.so_far().stdout.lines().count();
        if update.so_far().stdout.contains("has started") {
            let one = std::slice::from_ref(&daemons[kills % daemons.len()]);
            fleet.kill_daemons(if kills % 3 == 0 { &daemons } else { one });
            kills += 1;
        }
    }
    update.wait().ok();
    assert!(kills > 0);
    assert_eq!(proxies(&fleet.converged()), before);
    let replicas = fleet.replicas("web");
    assert!(replicas.len() == 6 && replicas.iter().all(|replica| replica["failure_count"] == 0));
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");
    load.finish_without_failures();
}

#[test]
fn without_a_coordinator_a_crashed_replica_comes_back_and_gets_traffic() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let crashed = pid(&fleet.replicas("web")[0]);
    let _paused = Paused::new(fleet.daemon_pid("coordinator"));
    fleet.kill_daemons(&["node-1"]);
    kit::signal(crashed, Signal::SIGKILL);
    until("another process answers", || {
        let response = fleet.get("web.test", "/");
        response.status == 200 && response.word(3) != crashed.to_string()
    });
}

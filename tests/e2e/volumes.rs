//! A volume stays on its node and outlives everything but a purge. Its slot never runs twice.

use kit::{DevFleet, Signal, is_running, items, service};
use serde_json::json;

use crate::{Paused, await_node, await_wait, begin, each, fleet, homes, pid, run, stalling};

const VOLUME: &str = "volumes.data = \"var/data\"";

/// Writes once more, and returns how many writes the volume has kept.
#[track_caller]
fn write(fleet: &DevFleet) -> usize {
    let response = fleet.get("db.test", "/count?var/data/count");
    response.body.parse().unwrap_or_else(|_| panic!("{response:?}"))
}

#[track_caller]
fn volume_states(fleet: &DevFleet) -> Vec<String> {
    let listing = run(fleet, "volume ls --json").ok().json();
    each(&listing["volumes"], "state").into_iter().map(String::from).collect()
}

#[test]
fn data_outlives_everything_but_a_purge() {
    let mut fleet = fleet().nodes(2).start();
    fleet.apply(&service("db", "v1", VOLUME)).ok();
    assert_eq!(write(&fleet), 1);
    run(&fleet, "restart db --yes").ok().says("stops before it starts again");
    assert_eq!(write(&fleet), 2);
    fleet.apply(&service("db", "v2", &format!("{VOLUME}\nenv.CRASH = \"no\""))).exits(1);
    assert_eq!(write(&fleet), 3);
    fleet.stop(Signal::SIGTERM).ok();
    fleet.resume();
    assert_eq!(write(&fleet), 4);
    run(&fleet, "volume purge db --yes").exits(1).says("db/1 uses db/1/data");

    run(&fleet, "rm db --yes").ok();
    assert_eq!(volume_states(&fleet), ["unused"]);
    // It returns to its data, though the other node is now the emptier.
    fleet.apply(&service("web", "v1", "cpu = 1")).ok();
    fleet.apply(&service("db", "v3", VOLUME)).ok();
    assert_eq!([homes(&fleet, "web"), homes(&fleet, "db")], [["node-1"]; 2]);
    assert_eq!(write(&fleet), 5);

    run(&fleet, "rm db --yes").ok();
    run(&fleet, "volume purge d --yes").exits(1).says("there is no volume");
    run(&fleet, "volume purge db/1/data").exits(2).says("--yes");
    let folder = fleet.path("fleet/node-1/volumes/db/1/data");
    assert!(folder.exists());
    run(&fleet, "volume purge db/1/data --yes").ok();
    assert!(!folder.exists() && volume_states(&fleet).is_empty());
    let trash = fleet.path("fleet/node-1/purged");
    kit::until("the data is deleted", || trash.read_dir().unwrap().next().is_none());
    fleet.apply(&service("db", "v3", VOLUME)).ok();
    assert_eq!(write(&fleet), 1);
}

#[test]
fn a_host_path_is_neither_created_nor_deleted() {
    let fleet = fleet().nodes(1).start();
    let volume =
        format!("volumes.data = {{ at = \"var/data\", host_path = {:?} }}", fleet.path("own"));
    fleet.apply(&service("db", "v1", &volume)).exits(1).says("the host has no folder");
    let count = fleet.write("own/count", "xx");
    fleet.apply(&service("db", "v1", &volume)).ok();
    assert_eq!(write(&fleet), 3);
    run(&fleet, "rm db --yes").ok();
    run(&fleet, "volume purge db --yes").ok();
    assert!(volume_states(&fleet).is_empty());
    assert_eq!(std::fs::read(count).unwrap(), b"xxx");
}

#[test]
fn a_persistent_slot_starts_only_when_its_last_process_is_gone() {
    let fleet = fleet().nodes(2).start();
    let file = |name: &str, version: &str, more: &str| {
        stalling(&fleet, name, version, &format!("env.LOCK = {:?}\n{more}", fleet.path(name)))
    };
    fleet.apply(&(file("db", "v1", "persistent = true") + &file("web", "v1", ""))).ok();
    run(&fleet, "restart web --yes").ok();
    assert!(fleet.path("web.twice").exists(), "the control");

    let (old, stall) = (fleet.replicas("db"), fleet.write("db.stop", ""));
    let restart = begin(&fleet, "restart db");
    await_wait(&fleet, "the old db/1 to stop");
    fleet.kill_daemons(&["coordinator", "node-1"]);
    // A whole operation beside it gives the new replica every chance to start.
    await_wait(&fleet, "the old db/1 to stop");
    run(&fleet, "restart web --yes").ok();
    assert_eq!(each(&fleet.replicas("db").into(), "id"), [&old[0]["id"]]);
    assert!(is_running(pid(&old[0])));
    std::fs::remove_file(stall).unwrap();
    run(&fleet, &format!("op watch {restart}")).ok();

    // Neither the change from persistent nor the change to it overlaps.
    fleet.apply(&file("db", "v2", "")).ok();
    fleet.apply(&file("db", "v3", "persistent = true\nupdate.surge = 5")).ok();
    assert_eq!(homes(&fleet, "db"), ["node-1"]);
    assert!(!fleet.path("db.twice").exists());
}

#[test]
fn a_drain_is_blocked_by_volumes_unless_it_may_stop_their_slots() {
    let fleet = fleet().nodes(2).start();
    let db = |version| service("db", version, &format!("{VOLUME}\nvolumes.log = \"log\""));
    fleet.apply(&(db("v1") + &service("web", "v1", "replicas = 2"))).ok();
    assert_eq!(write(&fleet), 1);
    let before = fleet.converged();
    run(&fleet, "node drain node-1 --yes").exits(1).says("db/1/data, db/1/log");
    let plan = run(&fleet, "node drain node-1 --yes --json").exits(1).json();
    assert_eq!(each(&plan["blockers"], "code"), ["needs_volume_migration"]);
    let held = items(&plan["moves"]).iter().find(|moved| moved["service"] == "db").unwrap();
    assert_eq!(
        [&held["to"], &held["needs_volume_migration"], &held["volumes"]],
        [&json!(null), &json!(true), &json!(["db/1/data", "db/1/log"])]
    );
    assert_eq!(fleet.status(), before);

    let old = pid(&fleet.replicas("db")[0]);
    run(&fleet, "node drain node-1 --stop-persistent --yes").ok();
    assert!(!is_running(old));
    assert_eq!(homes(&fleet, "web"), ["node-2"; 2]);
    run(&fleet, "status").ok().says("db/1 is stopped until node-1 is uncordoned");
    run(&fleet, "why db/1").ok().says("a drain has stopped it");
    run(&fleet, "rebalance").ok().says("db/1 stays on node-1").says("No changes");
    run(&fleet, "volume purge db --yes").exits(1).says("db/1 uses");
    fleet.apply(&db("v2")).ok();
    fleet.kill_daemons(&["node-1"]);
    assert!(DevFleet::replicas_in(&fleet.converged(), "db").is_empty());

    run(&fleet, "node uncordon node-1 --yes").ok().says("start   db/1 on node-1");
    assert_eq!(write(&fleet), 2);
    assert_eq!(fleet.get("db.test", "/").word(0), "v2");
}

#[test]
fn a_slot_whose_node_is_removed_starts_empty_only_after_a_purge() {
    let fleet = fleet().nodes(2).start();
    let file = service("db", "v1", VOLUME) + &service("web", "v1", "replicas = 2");
    fleet.apply(&format!("[fleet]\nlost_after = \"4s\"\n{file}")).ok();
    assert_eq!(write(&fleet), 1);
    let old = fleet.replicas("db");
    let web_has_moved = || homes(&fleet, "web") == ["node-2"; 2];

    // While its node is only lost, it waits; and it is the same process when that returns.
    let silence = Paused::new(fleet.daemon_pid("node-1"));
    kit::until("the stateless slot has moved", web_has_moved);
    run(&fleet, "why db").ok().says("node-1 to return, or `tidewall node rm --force node-1`");
    run(&fleet, "restart db --yes").exits(1).says("may still run on node-1");
    drop(silence);
    assert_eq!(DevFleet::replicas_in(&fleet.converged(), "db"), old);

    let silence = Paused::new(fleet.daemon_pid("node-1"));
    await_node(&fleet, "node-1", "lost");
    run(&fleet, "node rm node-1 --yes").exits(1).says("node-1 holds db/1/data").says("--force");
    run(&fleet, "node rm node-1 --force --yes").ok();
    run(&fleet, "restart web --yes").ok();
    assert!(fleet.replicas("db").is_empty());
    assert_eq!(volume_states(&fleet), ["lost"]);
    assert_eq!(fleet.get("db.test", "/").status, 503);
    run(&fleet, "why db/1").ok().says("tidewall volume purge db/1/data");

    run(&fleet, "volume purge db/1/data --yes").ok();
    fleet.converged();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-2".to_owned()], 1));
    drop(silence);
    kit::until("the removed node has stopped it", || !is_running(pid(&old[0])));
    assert!(fleet.path("fleet/node-1/volumes/db/1/data/count").exists());
}

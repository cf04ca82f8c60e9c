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
    run(&fleet, "restart db --yes").ok().says("requests to db wait for at most 30s");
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
    let trash = fleet.path("fleet/node-1/volumes/.purged");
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

#[test]
fn a_new_name_starts_empty_only_when_asked_to_and_a_rename_takes_the_data_along() {
    let fleet = fleet().nodes(2).start();
    let file = |name: &str, volume: &str, more: &str| {
        let keys = format!(
            "route = 'db.test'\nvolumes.{volume} = 'var/data'\nenv.LOCK = {:?}\n{more}",
            fleet.path("lock")
        );
        let caller = service("web", "v1", &format!("uses = ['{name}']"));
        fleet.write("fleet.toml", service(name, "v1", &keys) + &caller);
    };
    let folders = |expected: &[&str]| {
        kit::eventually("only these volumes are left", || {
            let listing = run(&fleet, "volume ls --json").ok().json();
            let mut all = each(&listing["volumes"], "folder").into_iter().zip(expected);
            let is_right = items(&listing["volumes"]).len() == expected.len()
                && all.all(|(folder, end)| {
                    folder.ends_with(end) && std::path::Path::new(folder).join("count").exists()
                });
            if is_right { Ok(()) } else { Err(listing.clone()) }
        })
    };
    file("db", "data", "");
    run(&fleet, "apply --yes").ok();
    assert_eq!(write(&fleet), 1);

    file("db", "rows", "env.CRASH = 'no'");
    run(&fleet, "apply --yes").exits(1).says("tidewall volume rename db/1/data db/1/rows");
    run(&fleet, "volume rename db/1/data db/1/rows --yes").ok();
    assert_eq!(write(&fleet), 2);
    run(&fleet, "apply --yes").exits(1).says("Rolled back");
    assert_eq!(write(&fleet), 3);
    file("db", "rows", "");
    run(&fleet, "apply --yes").ok();
    assert_eq!(write(&fleet), 4);
    folders(&["volumes/db/1/rows"]);
    run(&fleet, "rollback db --yes").exits(1).says("would run on other data");

    file("pg", "rows", "");
    run(&fleet, "apply --prune --yes").exits(1).says("pg/1/rows would start empty");
    run(&fleet, "volume rename db/1/rows pg/1/rows --yes").ok();
    run(&fleet, "apply --yes").exits(1).says("which stays in use");
    run(&fleet, "apply --prune --yes").ok();
    assert_eq!(write(&fleet), 5);
    folders(&["volumes/pg/1/rows"]);
    assert!(!fleet.path("lock.twice").exists());

    // The first name is free again, and has nothing of what it had.
    file("db", "data", "");
    run(&fleet, "apply --prune --yes").exits(1).says("db/1/data would start empty");
    run(&fleet, "apply --prune --start-empty --yes").ok();
    assert_eq!(write(&fleet), 1);
    folders(&["volumes/db/1/data", "volumes/pg/1/rows"]);
    run(&fleet, "volume purge pg --yes").ok();
    assert_eq!(write(&fleet), 2);

    let own = format!("volumes.data = {{ at = 'var/data', host_path = {:?} }}", fleet.path("own"));
    fleet.apply(&service("db", "v1", &own)).exits(1).says("db/1/data would be another folder");
}

#[test]
fn several_sets_of_data_are_asked_for_and_commands_reach_the_right_one() {
    let fleet = fleet().nodes(2).start();
    let db = |version, more: &str| service("db", version, &format!("{VOLUME}\n{more}"));
    let hook = |more| {
        format!("before_deploy = {{ command = ['sh', '-c', 'printf h >>var/data/log']{more} }}")
    };
    let log = |slot| run(&fleet, &format!("run db --slot {slot} -- cat var/data/log")).ok().stdout;
    fleet.apply(&db("v1", &hook(""))).ok();
    run(&fleet, "exec db -- cat var/data/log").ok().says("h");

    run(&fleet, "scale db 2 --yes").exits(1).says("separate_data = true");
    let two = |more| format!("replicas = 2\nseparate_data = true\n{}", hook(more));
    fleet.apply(&db("v2", &two(""))).exits(1).says("each_slot");
    fleet.apply(&db("v2", &two(", each_slot = true"))).ok();
    fleet.apply(&db("v3", &two(", each_slot = false"))).ok();
    assert!(log(1).lines().any(|it| it == "hhh") && log(2).lines().any(|it| it == "h"));
    run(&fleet, "run db -- true").exits(2).says("--slot");

    let id = run(&fleet, "run db --slot 1 --no-wait -- sleep 600").ok().stdout;
    let migrate = format!("volume migrate db/1 --to {} --yes", homes(&fleet, "db")[1]);
    run(&fleet, &migrate).exits(1).says(&format!("tidewall job stop {}", id.trim()));
}

#[test]
fn a_slot_runs_once_whichever_of_its_files_the_agent_loses() {
    let fleet = fleet().nodes(1).start();
    fleet
        .apply(&service("db", "v1", &format!("{VOLUME}\nenv.LOCK = {:?}", fleet.path("lock"))))
        .ok();
    let dir = fleet.path("fleet/node-1/replicas").join(crate::text(&fleet.replicas("db")[0]["id"]));
    let garble = |name: &str| std::fs::write(dir.join(name), "\0{").unwrap();
    let harms: [&dyn Fn(); 5] = [
        &|| garble("started.json"),
        &|| garble("history.json"),
        &|| garble("launch.json"),
        &|| garble("../../wanted.json"),
        &|| kit::until("all is gone", || std::fs::remove_dir_all(dir.parent().unwrap()).is_ok()),
    ];
    let first = pid(&fleet.replicas("db")[0]);
    for (index, harm) in harms.into_iter().enumerate() {
        assert!(is_running(first), "it was stopped after harm {index}");
        harm();
        fleet.kill_daemons(&["node-1"]);
        // Only the new agent can carry this out.
        fleet.converged();
        fleet.apply(&format!("[job.probe]\ncommand = ['true']\nenv.N = {index}")).ok();
        run(&fleet, "run probe").ok();
    }
    kit::until("it is started afresh", || {
        !is_running(first)
            && kit::http::get(fleet.proxy(0), "db.test", "/").is_ok_and(|it| it.status == 200)
    });
    assert_eq!(write(&fleet), 1);
    assert!(!fleet.path("lock.twice").exists());
}

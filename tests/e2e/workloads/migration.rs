//! A volume moves to another node, and has one owner at every moment.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use kit::{DevFleet, Signal};

use crate::{await_wait, begin, each, fleet, homes, run, stalling};

fn write(fleet: &DevFleet) -> String {
    fleet.get("db.test", "/count?data/count").body
}

fn database() -> DevFleet {
    let fleet = fleet().nodes(2).start();
    let more = format!("volumes.data = \"data\"\nenv.LOCK = {:?}", fleet.path("lock"));
    fleet.apply(&stalling(&fleet, "db", "v1", &more)).ok();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-1".into()], "1".into()));
    fleet
}

fn volumes(fleet: &DevFleet) -> Vec<String> {
    let listing = &run(fleet, "volume ls --json").ok().json()["volumes"];
    let states = each(listing, "node").into_iter().zip(each(listing, "state"));
    let mut volumes: Vec<_> = states.map(|(node, state)| format!("{node} {state}")).collect();
    volumes.sort();
    volumes
}

#[test]
fn what_is_written_during_the_copy_arrives_and_the_source_is_kept() {
    let fleet = database();
    let source = fleet.path("fleet/node-1/volumes/db/1/data");
    let large: Vec<_> =
        (0..3_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    fs::create_dir_all(source.join("deep/empty")).unwrap();
    fs::write(source.join("deep/large \n é"), &large).unwrap();
    fs::write(source.join("doomed"), "x").unwrap();
    fs::set_permissions(source.join("deep"), PermissionsExt::from_mode(0o750)).unwrap();
    symlink("/etc/passwd", source.join("link")).unwrap();
    run(&fleet, "volume migrate db/1 --to edge-1 --yes").exits(1).says("edge-1 is");

    let stall = fleet.write("db.stop", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    await_wait(&fleet, "to stop");
    fs::write(source.join("count"), "xx").unwrap();
    fs::remove_file(source.join("doomed")).unwrap();
    fleet.kill_daemons(&["coordinator", "node-1", "node-2"]);
    fs::remove_file(stall).unwrap();
    fleet.status_once("the coordinator is back", |_| true);
    run(&fleet, &format!("op watch {migration}")).ok().says("node-2 owns it now");

    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-2".into()], "3".into()));
    let pid = fleet.get("db.test", "/").word(3).to_owned();
    let target = std::path::PathBuf::from(format!("/proc/{pid}/cwd/data"));
    assert!(fs::read(target.join("deep/large \n é")).unwrap() == large);
    assert_eq!(fs::metadata(target.join("deep")).unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(fs::read_link(target.join("link")).unwrap().to_str(), Some("/etc/passwd"));
    assert!(target.join("deep/empty").is_dir() && !target.join("doomed").exists());
    assert_eq!(volumes(&fleet), ["node-1 unused", "node-2 in_use"]);
    let count = |place| fs::read_to_string(fleet.path(format!("fleet/{place}/count"))).ok();
    assert_eq!(count("node-2/volumes/db/1/data").as_deref(), Some("xxx"));
    kit::until("the stale copy is out of the way", || !source.exists());
    assert_eq!(count("node-1/volumes/db/1/data.0").as_deref(), Some("xx"));

    // Going back never takes up the stale copy.
    run(&fleet, "volume migrate db/1 --to node-1 --yes").ok();
    assert_eq!(write(&fleet), "4");
    let listing = run(&fleet, "volume ls --json").ok().json();
    for kept in each(&listing["volumes"], "name").into_iter().filter(|it| *it != "db/1/data") {
        run(&fleet, &format!("volume purge {kept} --yes")).ok();
    }
    assert_eq!((volumes(&fleet), write(&fleet)), (vec!["node-1 in_use".into()], "5".into()));
    assert!(!fleet.path("lock.twice").exists());
}

#[test]
fn a_failure_resumes_on_the_source_before_the_handover_and_on_the_target_after_it() {
    let mut fleet = database();
    let stall = fleet.write("db.stop", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    await_wait(&fleet, "to stop");
    let abort = fleet.spawn(&["op", "abort", &migration, "--yes"]);
    fleet.status_once("it is rolling back", |it| it["operations"][0]["state"] != "running");
    fs::remove_file(stall).unwrap();
    abort.wait();
    fleet.converged();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-1".into()], "2".into()));
    kit::until("the unfinished copy is gone", || volumes(&fleet) == ["node-1 in_use"]);

    let stall = fleet.write("db.start", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    kit::until("it is handed over", || run(&fleet, "events").ok().stdout.contains("owns it now"));
    let abort = fleet.spawn(&["op", "abort", &migration, "--yes"]);
    fleet.status_once("it is rolling back", |it| it["operations"][0]["state"] != "running");
    fs::remove_file(stall).unwrap();
    abort.wait();
    fleet.converged();
    fleet.stop(Signal::SIGTERM).ok();
    fleet.resume();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-2".into()], "3".into()));
    assert!(!fleet.path("lock.twice").exists());
}

//! `before_deploy`, canaries, history and roll-back.

use kit::{DevFleet, Load, items, service};

use super::{lines_of, shell};
use crate::{await_wait, each, finish, fleet, run};

fn version(fleet: &DevFleet) -> String {
    fleet.get("web.test", "/").word(0).into()
}

#[test]
fn a_migration_runs_once_before_any_replica_and_its_failure_stops_the_deploy() {
    let fleet = fleet().nodes(2).start();
    let (log, stall) = (fleet.path("migrations"), fleet.path("stall"));
    let file = |version: &str, end: &str| {
        let script =
            format!("echo $VERSION >> {log:?}; while [ -e {stall:?} ]; do sleep 0.02; done; {end}");
        service("web", version, &format!("replicas = 3\nbefore_deploy = {}", shell(&script)))
            + &service("other", version, "")
    };
    fleet.apply(&file("v1", "true")).ok().says("before_deploy");
    let (load, old) =
        (Load::mixed(&fleet.proxies(), "web.test", "/slow?100"), fleet.workload_pids());
    let failed = fleet.apply(&file("v2", "echo column exists; exit 4")).exits(1);
    failed.says("`before_deploy` of web exited with status 4").says("column exists");
    assert_eq!(fleet.workload_pids(), old);

    fleet.write("stall", "");
    let apply = fleet.start_apply(&file("v3", "true"));
    kit::until("it has begun", || lines_of(&fleet, "migrations").len() == 3);
    fleet.kill_daemons(&["coordinator", "node-1", "node-2"]);
    await_wait(&fleet, "`before_deploy` of web to finish");
    assert_eq!([fleet.replicas("web").len(), fleet.replicas("other").len()], [3, 1]);
    std::fs::remove_file(&stall).unwrap();
    apply.wait().ok();
    for line in ["restart web --yes", "scale web 4 --yes", "rollback web --yes"] {
        run(&fleet, line).ok();
    }
    assert_eq!(lines_of(&fleet, "migrations"), ["v1", "v2", "v3"]);
    assert_eq!(version(&fleet), "v1", "the failed revision is passed over");
    assert!(!load.finish_without_failures().versions.contains_key("v2"));
}

#[test]
fn a_canary_that_fails_some_requests_but_no_health_check_is_rolled_back_unattended() {
    let fleet = fleet().nodes(2).proxies(2).start();
    let rule = "replicas = 3\nupdate.canary = { traffic = \"20%\", promote_after = \"1h\" }";
    fleet.apply(&service("web", "v1", rule)).ok();
    let (old, load) =
        (fleet.workload_pids(), Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]));
    let failed = fleet.apply(&service("web", "v2", &format!("{rule}\nenv.FAIL_EVERY = 4")));
    failed.exits(1).says("the canary of web is over its limit of 2% errors");
    assert_eq!(fleet.workload_pids(), old);
    let tally = load.finish();
    assert!(tally.failures.iter().all(|failure| failure.ends_with("status 500")), "{tally:?}");
    assert!(!tally.failures.is_empty() && tally.versions.contains_key("v2"), "{tally:?}");
    assert!((0..50).all(|_| version(&fleet) == "v1"));
}

#[test]
fn jobs_and_runs_keep_the_old_version_while_a_canary_waits() {
    let fleet = fleet().nodes(1).start();
    let file = |version: &str| {
        let tick = shell(&format!("echo {version} >> {:?}", fleet.path("ticks")));
        service("web", version, "update.canary = \"50%\"")
            + &format!("[job.tick]\nschedule = \"* * * * * *\"\ncommand = {tick}\n")
    };
    fleet.apply(&file("v1")).ok();
    let apply = fleet.start_apply(&file("v2"));
    await_wait(&fleet, "tidewall promote web");
    let so_far = lines_of(&fleet, "ticks").len();
    kit::until("the job goes on", || lines_of(&fleet, "ticks").len() >= so_far + 2);
    assert!(lines_of(&fleet, "ticks").iter().all(|line| line == "v1"));
    assert_eq!(run(&fleet, "run web -- printenv VERSION").ok().stdout, "v1\n");
    run(&fleet, "restart web --yes").exits(1).says("`tidewall promote web` lets it go on");

    run(&fleet, "promote web").ok();
    apply.wait().ok();
    kit::until("the job has followed", || lines_of(&fleet, "ticks").contains(&"v2".into()));
}

#[test]
fn a_good_canary_has_its_share_until_it_is_promoted() {
    let fleet = fleet().nodes(2).start();
    let file = |version, more| {
        service(
            "web",
            version,
            &format!("replicas = 3\nupdate.canary = {{ traffic = \"10%\"{more} }}"),
        )
    };
    fleet.apply(&file("v1", "")).ok();
    run(&fleet, "promote web").exits(1).says("no canary");
    let (apply, reloads) = (fleet.start_apply(&file("v2", "")), fleet.reloads());
    await_wait(&fleet, "tidewall promote web");
    fleet.kill_daemons(&["coordinator"]);
    await_wait(&fleet, "tidewall promote web");
    let on_canary = (0..1000).filter(|_| version(&fleet) == "v2").count();
    assert!((80..=120).contains(&on_canary), "{on_canary} of 1,000");

    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    run(&fleet, "promote web").ok();
    apply.wait().ok();
    assert!((0..20).all(|_| version(&fleet) == "v2"));
    fleet.apply(&file("v3", ", promote_after = \"1s\"")).ok().says("the canary is promoted");
    assert_eq!(fleet.reloads(), reloads);

    let history = run(&fleet, "history web --json").ok().json();
    assert_eq!(each(&history["revisions"], "approver"), ["administrator admin"; 3]);
    let first = items(&history["revisions"]).iter().map(|it| it["revision"].as_u64()).min();
    run(&fleet, &format!("rollback web --to {} --yes", first.unwrap().unwrap())).ok();
    assert!((0..20).all(|_| version(&fleet) == "v1"), "a roll-back has no canary");
    run(&fleet, "rollback web --to 999 --yes").exits(1).says("999");
    finish(load);
}

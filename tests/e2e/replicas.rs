//! Processes under their keepers: restarts, health, logs and stopping.

use std::fs;

use kit::{DevFleet, Load, Signal, eventually, is_running, items, parent_of, service, until};

use crate::{fleet, pid};

fn await_restart(fleet: &DevFleet, old: &serde_json::Value) -> serde_json::Value {
    let find = |status: &serde_json::Value| {
        DevFleet::replicas_in(status, "web").into_iter().find(|r| r["id"] == old["id"])
    };
    let back = |status: &_| {
        find(status).is_some_and(|now| now["state"] == "serving" && now["pid"] != old["pid"])
    };
    let replica = find(&fleet.status_once("the replica is back", back)).unwrap();
    assert_eq!(replica["address"], old["address"], "it keeps its port");
    replica
}

#[test]
fn a_crashed_replica_restarts_in_place_and_shows_why() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "replicas = 2")).ok();
    let (old, reloads) = (fleet.replicas("web").remove(0), fleet.reloads());
    let gets = Load::of(&fleet.proxies(), "web.test", &[("GET", "/")]);
    kit::signal(pid(&old), Signal::SIGKILL);
    let replica = await_restart(&fleet, &old);
    assert_eq!(
        (&replica["reason"], &replica["output"][0]),
        (&"was killed by SIGKILL".into(), &"v1 is starting".into())
    );
    until("it gets traffic again", || {
        fleet.get("web.test", "/").word(3) == pid(&replica).to_string()
    });
    assert_eq!(fleet.reloads(), reloads);
    // A GET that meets the crash is sent to the other replica by the proxy.
    gets.finish_without_failures();
}

#[test]
fn an_only_replica_that_is_stuck_is_restarted() {
    let fleet = fleet().nodes(1).start();
    fleet
        .apply(&service(
            "web",
            "v1",
            "health = { path = \"/healthz\", interval = \"50ms\", restart_after = \"200ms\" }",
        ))
        .ok();
    let old = fleet.replicas("web").remove(0);
    fleet.get("web.test", "/sick");
    assert!(await_restart(&fleet, &old)["reason"].as_str().unwrap().contains("answered 503"));
}

#[test]
fn a_killed_keeper_leaves_no_second_copy() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let old = fleet.replicas("web").remove(0);
    kit::signal(parent_of(pid(&old)), Signal::SIGKILL);
    await_restart(&fleet, &old);
    assert!(!is_running(pid(&old)));
}

#[test]
fn a_stop_ends_the_whole_tree_even_if_it_ignores_sigterm() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let pids = fleet.path("pids");
    let script = format!(
        "trap '' TERM; sleep 600 & echo $! >> {0}; (setsid sleep 600 & echo $! >> {0}); echo $$ >> {0}; wait",
        pids.display()
    );
    let worker = format!(
        "[service.jobs]\ncommand = [\"sh\", \"-c\", {script:?}]\nport = false\nstop_grace = \"200ms\"\n\
         health.min_uptime = \"100ms\""
    );
    fleet.apply(&worker).ok();
    let pids: Vec<u64> = eventually("all three have started", || {
        let pids: Vec<_> =
            fs::read_to_string(&pids).unwrap_or_default().lines().flat_map(str::parse).collect();
        if pids.len() == 3 { Ok(pids) } else { Err(pids) }
    });
    assert!(pids.iter().all(|pid| is_running(*pid)));
    assert!(fleet.replicas("jobs")[0]["address"].is_null());
    fleet.run(&["rm", "jobs", "--yes"]).ok();
    assert!(!pids.iter().any(|pid| is_running(*pid)));
    until("its folder is gone", || {
        fs::read_dir(fleet.path("fleet/node-1/replicas")).unwrap().count() == 0
    });
}

#[test]
fn logs_come_from_every_replica_and_are_bounded_on_disk() {
    let fleet = fleet().nodes(2).start();
    fleet.apply(&service("web", "v1\\u001b[2J", "replicas = 2")).ok();
    let log = fleet.run(&["logs", "web", "--json"]).ok().json();
    let mut lines: Vec<_> = items(&log["lines"])
        .iter()
        .map(|line| format!("{} {}", line["slot"], line["text"]))
        .collect();
    lines.sort();
    assert_eq!(lines, [r#"1 "v1\u001b[2J is starting""#, r#"2 "v1\u001b[2J is starting""#]);
    assert!(!fleet.run(&["logs", "web"]).ok().says("web/2 v1").stdout.contains('\u{1b}'));

    // About 25 MB of output.
    let slot = fleet.get("web.test", "/flood").word(2).to_owned();
    let tail = || fleet.run(&["logs", "web", "--slot", &slot, "--tail", "2"]).ok().stdout;
    until("the last line is logged", || tail().ends_with("199999\n"));
    assert_eq!(tail().lines().count(), 2);
    let replica = &fleet.replicas("web")[slot.parse::<usize>().unwrap() - 1];
    let dir = fleet.path(format!("fleet/node-{slot}/replicas/{}", replica["id"].as_str().unwrap()));
    let logs = fs::read_dir(dir)
        .unwrap()
        .map(Result::unwrap)
        .filter(|file| file.file_name().to_string_lossy().contains(".log"));
    assert!(
        (4 << 20..=8 << 20).contains(&logs.map(|file| file.metadata().unwrap().len()).sum::<u64>())
    );
}

#[test]
fn a_replica_does_not_see_the_agents_environment() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", "")).ok();
    assert_eq!(fleet.get("web.test", "/env?TIDEWALL_AGENT_RELOAD_INTERVAL").body, "");
    assert_eq!(fleet.get("web.test", "/env?TIDEWALL_SLOT").body, "1");
}

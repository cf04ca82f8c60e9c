//! One-off runs, and jobs on a schedule.

use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use kit::{DevFleet, Scratch, eventually, items, service, until};
use serde_json::Value;
use shared::base::units::Timestamp;

use super::{lines_of, shell};
use crate::{BINARY, fleet, run, scratch, text};

/// Each run adds a line to the file of the job's name.
fn job(fleet: &Scratch, name: &str, then: &str, more: &str) -> String {
    let script = format!("echo ran >> {:?}; {then}", fleet.path(name));
    format!("[job.{name}]\ncommand = {}\nkeep = 100\n{more}\n", shell(&script))
}

fn runs(fleet: &Scratch, name: &str) -> Vec<Value> {
    let listing = run(fleet, &format!("job runs {name} --json")).ok().json();
    let mut runs = items(&listing["runs"]).to_vec();
    runs.sort_by_key(|run| run["trigger"]["due"].to_string());
    runs
}

#[track_caller]
fn await_run(fleet: &Scratch, name: &str, state: &str, reason: &str) {
    eventually(&format!("a run of {name} has {state}"), || {
        let runs = runs(fleet, name);
        let is_it = |it: &Value| it["state"] == state && it["reason"].to_string().contains(reason);
        if runs.iter().any(is_it) { Ok(()) } else { Err(runs) }
    });
}

fn seconds_since_1970(time: Timestamp) -> i64 {
    (time - Timestamp::from(SystemTime::UNIX_EPOCH)).as_secs() as i64
}

fn second_of(time: &str) -> i64 {
    seconds_since_1970(serde_json::from_value(time.into()).unwrap())
}

#[test]
fn each_due_time_has_one_run_however_often_the_daemons_are_killed() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&job(&fleet, "tick", "", "schedule = \"* * * * * *\"\noverlap = \"wait\"")).ok();
    for daemon in ["coordinator", "node-1", "coordinator"] {
        let count = lines_of(&fleet, "tick").len();
        until("it has run again", || lines_of(&fleet, "tick").len() >= count + 2);
        fleet.kill_daemons(&[daemon]);
    }
    fleet.apply(&job(&fleet, "tick", "", "")).ok();
    let runs = eventually("all have ended", || {
        let runs = runs(&fleet, "tick");
        if runs.iter().all(|run| run["state"] == "succeeded") { Ok(runs) } else { Err(runs) }
    });
    let dues: Vec<_> = runs.iter().map(|run| second_of(text(&run["trigger"]["due"]))).collect();
    assert!(dues.windows(2).all(|pair| pair[1] == pair[0] + 1), "{dues:?}");
    assert_eq!(lines_of(&fleet, "tick").len(), runs.len());
}

/// A `tidewall` whose wall clock, and that of all its daemons, the test sets.
struct Calendar(Scratch);

impl Calendar {
    fn at(time: &str) -> Self {
        let calendar = Self(scratch());
        let script = format!(
            "#!/bin/sh\nexport LD_PRELOAD='/usr/$LIB/faketime/libfaketimeMT.so.1' NO_FAKE_STAT=1 \
             FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_TIMESTAMP_FILE={:?}\n\
             exec {BINARY} \"$@\"\n",
            calendar.0.path("offset")
        );
        // A child writes it: a thread that forked while this one had it open would keep it busy.
        let (draft, program) = (calendar.0.write("draft", script), calendar.0.path("tidewall"));
        std::fs::set_permissions(&draft, PermissionsExt::from_mode(0o755)).unwrap();
        assert!(
            std::process::Command::new("cp").args([draft, program]).status().unwrap().success()
        );
        calendar.set(time);
        calendar
    }

    fn set(&self, time: &str) {
        let offset = second_of(time) - seconds_since_1970(SystemTime::now().into());
        std::fs::rename(self.0.write("next", format!("{offset:+}")), self.0.path("offset"))
            .unwrap();
    }
}

#[test]
fn a_nightly_job_runs_once_when_the_clocks_change_and_the_coordinator_restarts() {
    // In Berlin, 02:30 does not come on the first of these days, and comes twice on the second.
    for (day, due) in [("2027-03-28", "01:00:00"), ("2027-10-31", "00:30:00")] {
        let at = |time: &str| format!("{day}T{time}Z");
        let calendar = Calendar::at(&at("00:10:00"));
        let fleet = DevFleet::builder(calendar.0.path("tidewall")).nodes(1).proxies(0).start();
        let nightly = "schedule = \"30 2 * * *\"\ntimezone = \"Europe/Berlin\"";
        let witness = job(&fleet, "witness", "", "schedule = \"40 2 * * *\"");
        fleet.apply(&(job(&fleet, "nightly", "", nightly) + &witness)).ok();
        for time in ["00:30:00", "01:00:00", "01:30:00", "02:40:00"] {
            calendar.set(&at(time));
            fleet.kill_daemons(&["coordinator"]);
            fleet.converged();
            if time == due {
                await_run(&fleet, "nightly", "succeeded", "");
            }
        }
        await_run(&fleet, "witness", "succeeded", "");
        let dues: Vec<_> = runs(&fleet, "nightly")
            .iter()
            .map(|it| second_of(text(&it["trigger"]["due"])))
            .collect();
        assert_eq!((dues, lines_of(&fleet, "nightly").len()), (vec![second_of(&at(due))], 1));
    }
}

#[test]
fn overlap_rules_and_time_limits_hold() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let endless = |name, more| {
        job(&fleet, name, "exec sleep 600", &format!("schedule = \"* * * * * *\"\n{more}"))
    };
    let file = endless("skips", "")
        + &endless("replaces", "overlap = \"replace\"")
        + &endless("waits", "overlap = \"wait\"\ntimeout = \"2s\"");
    fleet.apply(&file).ok();
    await_run(&fleet, "skips", "skipped", "was still going");
    await_run(&fleet, "replaces", "failed", "was replaced by the run due at");
    await_run(&fleet, "waits", "failed", "passed its time limit of 2s");
    assert_eq!(lines_of(&fleet, "skips").len(), 1);
    assert!(runs(&fleet, "waits").iter().all(|run| run["state"] != "skipped"));
    run(&fleet, "why skips").ok().says("is due at").says("was still going");
    run(&fleet, "job ls").ok().says("skips");
    run(&fleet, "rm skips --yes").ok();
}

#[test]
fn a_run_has_its_services_environment_and_its_result_is_kept() {
    let fleet = fleet().nodes(1).start();
    let report = job(&fleet, "report", "echo 3 orders", "").replace("keep = 100", "keep = 2");
    fleet.apply(&(service("web", "v1", "") + &report)).ok();
    fleet.run(&["run", "web", "--", "sh", "-c", "ls; echo $VERSION"]).ok().says("workload\nv1");
    fleet.run(&["run", "web", "--", "sh", "-c", "exit 7"]).exits(1).says("status 7");
    run(&fleet, "run web").exits(2).says("command");
    run(&fleet, "run reprot").exits(1).says("report");
    let id = run(&fleet, "run web --no-wait -- sleep 600").ok().stdout;
    run(&fleet, &format!("job stop {}", id.trim())).ok().says("failed");
    for _ in 0..4 {
        run(&fleet, "run report").ok().says("3 orders");
    }
    fleet.kill_daemons(&["coordinator"]);
    fleet.converged();
    let kept: Vec<_> = runs(&fleet, "report").iter().map(|run| run["output"].to_string()).collect();
    assert_eq!(kept, ["[\"3 orders\"]"; 2]);
}

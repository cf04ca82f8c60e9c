//! Following a service's output, and reading that of runs.

use std::collections::BTreeMap;
use std::fs;
use std::io::BufRead;
use std::process::Stdio;

use kit::{Running, items, until};
use serde_json::{Value, json};

use crate::{each, fleet, run, text};

/// A table whose program is a shell script.
pub fn script(table: &str, script: &str, more: &str) -> String {
    let worker =
        if table.starts_with("job") { "" } else { "port = false\nhealth.min_uptime = '0s'" };
    format!("[{table}]\ncommand = {}\n{worker}\n{more}\n", json!(["sh", "-c", script]))
}

#[track_caller]
pub fn await_output(command: &Running, wanted: &str) {
    kit::eventually(wanted, || {
        let so_far = command.so_far();
        if so_far.stdout.contains(wanted) { Ok(()) } else { Err(so_far) }
    });
}

fn documents(command: &Running) -> Vec<Value> {
    let stdout = command.so_far().stdout;
    let whole = stdout.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_follower_gets_every_line_once_through_a_deploy_and_restarts_of_the_daemons() {
    let fleet = fleet().nodes(2).start();
    let counter = |version| {
        let count = format!(
            "n=0; trap 'echo {version} ends at $n; exit' TERM; \
             while :; do echo {version} $n; n=$((n+1)); sleep 0.05; done 2>/dev/null"
        );
        script("service.count", &count, "replicas = 2")
    };
    fleet.apply(&counter("v1")).ok();
    let follower = fleet.spawn(&["logs", "count", "-f", "--json", "--tail", "10000"]);
    let one_slot = fleet.spawn(&["logs", "count/2", "--follow"]);
    await_output(&follower, "v1 3");
    await_output(&one_slot, " count/2 v1 ");
    fleet.kill_daemons(&["coordinator", "node-1"]);
    fleet.converged();
    let before = documents(&follower).len();
    until("it follows again", || documents(&follower).len() > before + 10);
    fleet.apply(&counter("v2")).ok();

    let by_replica = || {
        let mut lines = BTreeMap::<_, Vec<String>>::new();
        for line in documents(&follower).iter().filter(|line| line["warning"].is_null()) {
            let (version, rest) = text(&line["text"]).split_once(' ').unwrap();
            let replica = format!("{version}/{} {}", line["slot"], line["replica"]);
            lines.entry(replica).or_default().push(rest.into());
        }
        lines
    };
    let lines = kit::eventually("the old have ended, and the new count", || {
        let lines = by_replica();
        let ended = lines.values().flatten().filter(|line| line.starts_with("ends")).count();
        if (lines.len(), ended) == (4, 2) { Ok(lines) } else { Err(lines) }
    });
    let replicas: Vec<_> = lines.keys().map(|replica| &replica[..4]).collect();
    assert_eq!(replicas, ["v1/1", "v1/2", "v2/1", "v2/2"]);
    for (replica, mut lines) in lines {
        if replica.starts_with("v1") {
            // The signal may come between printing a number and counting it.
            let end: usize = lines.pop().unwrap().replace("ends at ", "").parse().unwrap();
            assert!((end..=end + 1).contains(&lines.len()), "{end}: {lines:?}");
        }
        assert_eq!(lines, (0..lines.len()).map(|n| n.to_string()).collect::<Vec<_>>(), "{replica}");
    }
    await_output(&one_slot, " count/2 v2 0\n");
    assert!(!one_slot.so_far().stdout.contains("count/1"));

    // As under `| head -1`.
    let mut piped = fleet.command(&["logs", "count", "-f"]).stdout(Stdio::piped()).spawn().unwrap();
    std::io::BufReader::new(piped.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    until("it sees that nobody reads", || piped.try_wait().unwrap().is_some());

    let all = run(&fleet, "logs count/1 --since 1h --json").ok().json();
    assert_eq!(all["lines"][0]["text"], "v1 0");
    let third = kit::eventually("it has a third line", || {
        let log = run(&fleet, "logs count/1 --since 1h --json").ok().json();
        items(&log["lines"]).get(2).cloned().ok_or(log)
    });
    let since = format!("logs count/1 --since {} --json", text(&third["at"]));
    assert_eq!(run(&fleet, &since).ok().json()["lines"][0], third);
    assert_eq!(run(&fleet, "logs count --since 2999-01-01").ok().stdout, "");
    run(&fleet, "logs count --since soon").exits(2).says("a duration such as 10m");
    run(&fleet, "logs count/3 -f").exits(1).says("count has no slot 3");

    run(&fleet, "rm count --yes").ok();
    one_slot.wait().exits(1).says("count/2 v2 ends at").says("there is no service count");
    let kept = run(&fleet, "logs count --since 1h")
        .ok()
        .says("count/1 v1 ends at")
        .says("count/2 v2 ends at");
    assert_eq!(kept.stderr, "");
    run(&fleet, "logs count --since 200h").ok().says("is not all kept");
    run(&fleet, "logs other").exits(1).says("there is no service other");
}

#[test]
fn a_run_streams_its_output_which_stays_as_long_as_its_result() {
    let fleet = fleet().nodes(1).proxies(0).start();
    fleet.write("password", "hunter2-hunter2");
    run(&fleet, "secret set PASSWORD --file password --yes").ok();
    let gate = fleet.path("gate");
    let report = format!(
        "echo with $PASSWORD; until [ -e {} ]; do sleep 0.02; done; seq 30000; printf end",
        gate.display()
    );
    let job = script("job.report", &report, "keep = 2\nsecrets = 'PASSWORD'");
    let web = script("service.web", "exec sleep 999", "before_deploy = ['echo', 'migrated']");
    fleet.apply(&(job + &web)).ok();
    let follower = fleet.spawn(&["logs", "report", "-f"]);

    let first = fleet.spawn(&["run", "report"]);
    await_output(&first, "with [secret]\n");
    await_output(&follower, "with [secret]\n");
    fs::write(&gate, "").unwrap();
    let numbers: String = (1..=30_000).map(|number| format!("{number}\n")).collect();
    assert!(first.wait().ok().stdout == format!("with [secret]\n{numbers}end\n"));
    let failed = fleet.run(&["run", "report", "--", "sh", "-c", "echo second; exit 3"]).exits(1);
    assert_eq!(failed.says("status 3").stdout, "second\n");
    let runs = run(&fleet, "job runs report --json").ok().json();
    let ids = each(&runs["runs"], "id");
    await_output(&follower, &format!(" report run {} second\n", ids[1]));

    fleet.kill_daemons(&["coordinator", "node-1"]);
    fleet.converged();
    let of_first = format!("logs report --run {} --tail 2 --json", ids[0]);
    assert_eq!(each(&run(&fleet, &of_first).ok().json()["lines"], "text"), ["30000", "end"]);

    // A third result pushes the first out.
    assert_eq!(run(&fleet, "run report -- echo third").ok().stdout, "third\n");
    run(&fleet, &of_first).exits(1).says("report has no run");
    let log_of_first = fleet.path(format!("fleet/node-1/logs/{}", ids[0]));
    until("its log has gone too", || !log_of_first.exists());
    assert_eq!(
        each(&run(&fleet, "logs report --json").ok().json()["lines"], "text"),
        ["second", "third"]
    );
    run(&fleet, "logs web").ok().says(" web run ").says(" migrated\n");
}

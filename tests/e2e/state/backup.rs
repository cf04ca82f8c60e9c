//! Losing the coordinator's disk, and restoring a backup elsewhere.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use kit::origin::Origin;
use kit::{is_running, service};

use super::Hosts;
use crate::{each, finish, homes, run};

#[test]
fn destroying_the_disk_and_restoring_elsewhere_restarts_no_replica() {
    let mut hosts = Hosts::new().start(&["one", "two"]);
    let origin = Origin::start("origin", None);
    let others = [
        service("same", "v1", ""),
        service("shrunk", "v1", "replicas = 2"),
        service("gone", "v1", ""),
    ];
    hosts.apply(&(service("web", "v1", "replicas = 2") + &others.concat())).ok();
    run(&hosts, "token create --role read --name leaked").ok();
    hosts.write("fleet/later-feature.key", "a key");
    hosts.write("passphrase", "correct horse\n");
    let load = hosts.load("web");
    run(&hosts, "backup saved --passphrase-file passphrase").ok().says("encrypted");
    assert_eq!(fs::metadata(hosts.path("saved")).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!String::from_utf8_lossy(&fs::read(hosts.path("saved")).unwrap()).contains("PRIVATE"));

    // All that the backup cannot know.
    let external =
        format!("[service.old]\nroute = \"old.test\"\nexternal = \"{}\"\n", origin.address);
    let proxy = "[proxy]\nready_path = \"/up\"\n";
    let later = [hosts.release("web", "v2", "replicas = 3"), service("new", "v1", ""), external];
    let later = later.concat() + proxy;
    hosts.apply(&later).ok();
    for change in ["scale shrunk 1", "rm gone", "node cordon two", "token revoke leaked"] {
        run(&hosts, &format!("{change} --yes")).ok();
    }
    let (pids, before) = (hosts.pids(), hosts.converged());

    hosts.kill_coordinator();
    fs::remove_dir_all(hosts.path("fleet")).unwrap();
    let restore = "restore saved --state-dir fleet --passphrase-file passphrase";
    let checked = run(&hosts, &format!("{restore} --check --json")).ok().json();
    assert!(each(&checked["backup"]["credentials"], "name").contains(&"leaked"), "{checked}");
    run(&hosts, restore).exits(2).says("--yes");
    assert!(!hosts.path("fleet").exists());
    run(&hosts, &format!("{restore} --yes")).ok().says("revives").says("leaked");
    assert_eq!(fs::read_to_string(hosts.path("fleet/later-feature.key")).unwrap(), "a key");
    hosts.address = ([127, 0, 0, 2], hosts.ports.first + 1).into();
    hosts.start_coordinator();
    for name in ["edge", "one", "two"] {
        let address = hosts.address.to_string();
        kit::until("the agent is told", || hosts.membership(name)["coordinator"] == address);
    }

    // The hold outlasts a restart, and lets nothing through.
    hosts.kill_coordinator();
    hosts.start_coordinator();
    run(&hosts, "scale web 1 --yes").exits(1).says("restored from a backup");
    assert_eq!(run(&hosts, "token ls --json").ok().json()["tokens"], serde_json::json!([]));
    run(&hosts, "resume").exits(1).says("--adopt").says("service web").says("3 replicas");
    let report = run(&hosts, "resume --dry-run --json").ok().json();
    let expected =
        "[proxy], node two, service gone, service new, service old, service shrunk, service web";
    assert_eq!(each(&report["differences"], "subject").join(", "), expected);
    assert_eq!(report["warnings"], serde_json::json!([]));
    assert!(pids.values().all(|pid| is_running(*pid)));

    run(&hosts, "resume --adopt --yes").ok();
    assert_eq!(hosts.pids(), pids);
    let after = hosts.converged();
    assert_eq!(after["proxies"][0]["render"], before["proxies"][0]["render"]);
    assert_eq!(after["nodes"], before["nodes"]);
    assert_eq!(each(&after["services"], "name"), each(&before["services"], "name"));
    assert_eq!(hosts.get("old", "/").status, 200);
    hosts.apply(&later).ok();
    assert_eq!(hosts.pids(), pids, "the file that was in force changes nothing");

    // A new node can get the artifact of v2 only if the coordinator has it back.
    hosts.join("three", "--worker");
    run(&hosts, "scale web 4 --yes").ok();
    assert_eq!(homes(&hosts, "web")[3], "three");
    finish(load);
}

#[test]
fn enforcing_a_backup_returns_to_it_without_dropping_a_request() {
    let mut hosts = Hosts::new().start(&["one"]);
    hosts.apply(&(hosts.release("web", "v1", "replicas = 2") + &service("same", "v1", ""))).ok();
    run(&hosts, "backup saved --plain").ok().says("not encrypted");
    hosts.apply(&(hosts.release("web", "v2", "replicas = 3") + &service("new", "v1", ""))).ok();
    hosts.join("late", "--worker");
    // Each start takes an epoch that the backup has never heard of.
    for _ in 0..3 {
        hosts.kill_coordinator();
        hosts.start_coordinator();
        hosts.converged();
    }
    let (same, new, load) = (hosts.replicas("same"), hosts.replicas("new"), hosts.load("web"));

    let restore = "restore saved --state-dir fleet --yes";
    run(&hosts, restore).exits(1).says("must be stopped first");
    hosts.kill_coordinator();
    run(&hosts, restore).ok().says("The earlier state is in fleet/replaced-");
    hosts.start_coordinator();
    hosts.stop_agent("late");
    hosts.start_agent("late", None);
    kit::until("the node that joined later calls", || {
        run(&hosts, "resume --dry-run").ok().stdout.contains("node late")
    });
    run(&hosts, "resume --enforce --yes").ok();
    let status = hosts.status_once("only the backup's services are left", |status| {
        status["converged"] == true && each(&status["services"], "name") == ["same", "web"]
    });
    assert_eq!(each(&status["nodes"], "name"), ["edge", "late", "one"]);
    assert_eq!((hosts.replicas("web").len(), hosts.get("web", "/").word(0)), (2, "v1"));
    assert_eq!(hosts.replicas("same"), same);
    assert!(!is_running(crate::pid(&new[0])));
    run(&hosts, "audit").ok().says("resume --enforce");
    finish(load);
}

#[test]
fn a_backup_that_is_not_whole_is_refused_and_changes_nothing() {
    let mut hosts = Hosts::new();
    hosts.start_coordinator();
    hosts.write("passphrase", "right");
    hosts.write("wrong", "wrong");
    run(&hosts, "backup plain").exits(2).says("unless you pass --plain");
    assert!(!hosts.path("plain").exists());
    run(&hosts, "backup plain --plain").ok();
    run(&hosts, "backup sealed --passphrase-file passphrase").ok();
    run(&hosts, "backup wrong --plain").exits(2).says("it exists, and is not a backup");
    run(&hosts, "backup fleet --plain").exits(2).says("not a regular file");
    run(&hosts, "backup absent/file --plain").exits(2).says("cannot write absent/file");
    hosts.kill_coordinator();
    let plain = fs::read(hosts.path("plain")).unwrap();
    run(&hosts, "backup plain --plain").exits(1);
    assert_eq!(fs::read(hosts.path("plain")).unwrap(), plain, "a failed backup spares the last");

    let edited = |from: &str, to: &str| {
        let at = plain.windows(from.len()).position(|it| it == from.as_bytes()).unwrap();
        [&plain[..at], to.as_bytes(), &plain[at + from.len()..]].concat()
    };
    let sealed = fs::read(hosts.path("sealed")).unwrap();
    let cases = [
        (Vec::new(), "not a backup"),
        (b"[service.web]\n".repeat(100), "not a backup"),
        (plain[..plain.len() - 2048].to_vec(), "cut short"),
        (edited("took a backup", "took a bAckup"), "checksum is wrong"),
        (edited("\"format\":1", "\"format\":2"), "newer Tidewall"),
        (edited("\"store_format\":1", "\"store_format\":9"), "newer Tidewall"),
        (sealed[..sealed.len() - 1].to_vec(), "damaged"),
    ];
    for (content, cause) in cases {
        hosts.write("bad", content);
        run(&hosts, "restore bad --state-dir new --yes --passphrase-file passphrase")
            .exits(2)
            .says(cause);
    }
    run(&hosts, "restore sealed --check --passphrase-file wrong")
        .exits(2)
        .says("passphrase is wrong");
    run(&hosts, "restore sealed --check").exits(2).says("--passphrase-file");
    assert!(!hosts.path("new").exists());
}

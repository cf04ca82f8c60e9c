//! A store that is empty, damaged, old or too new.

use std::collections::BTreeMap;
use std::fs;

use kit::{is_running, service};

use super::Hosts;
use crate::{each, finish, run};

fn remove_store(hosts: &Hosts) {
    for name in ["fleet.db", "fleet.db-wal", "fleet.db-shm"] {
        let _ = fs::remove_file(hosts.path("fleet").join(name));
    }
}

fn store(hosts: &Hosts) -> rusqlite::Connection {
    rusqlite::Connection::open(hosts.path("fleet/fleet.db")).unwrap()
}

#[test]
fn a_store_that_is_old_damaged_or_empty_holds_until_it_has_adopted_the_fleet() {
    let mut hosts = Hosts::new().start(&["one"]);
    hosts.apply(&service("web", "v1", "")).ok();
    store(&hosts).execute("VACUUM INTO ?1", [hosts.path("old.db").to_str()]).unwrap();
    let database = service("db", "v1", "volumes.data = \"data\"");
    hosts.apply(&(service("web", "v2", "replicas = 2") + &database)).ok();
    let (pids, before, load) = (hosts.pids(), hosts.converged(), hosts.load("web"));

    type Fault = fn(&Hosts);
    let faults: [(&str, Fault); 4] = [
        // It has the epoch that the nodes have, so the next start outranks them.
        ("out of date", |hosts| {
            remove_store(hosts);
            fs::rename(hosts.path("old.db"), hosts.path("fleet/fleet.db")).unwrap();
        }),
        ("service record \"web\" cannot be read", |hosts| {
            let sql = "UPDATE records SET value = '{' WHERE kind = 'service' AND name = 'web'";
            assert_eq!(store(hosts).execute(sql, []).unwrap(), 1);
        }),
        ("not a database", |hosts| {
            remove_store(hosts);
            hosts.write("fleet/fleet.db", [7; 8192]);
        }),
        ("empty", remove_store),
    ];
    for (cause, fault) in faults {
        hosts.kill_coordinator();
        fault(&hosts);
        hosts.start_coordinator();
        hosts.status_once(cause, |status| {
            status["hold"].as_str().is_some_and(|it| it.contains(cause))
        });
        if hosts.status()["nodes"] == serde_json::json!([]) {
            // They would call by themselves, but only after missing the coordinator for a while.
            for name in ["edge", "one"] {
                hosts.stop_agent(name);
                hosts.start_agent(name, None);
            }
            kit::until("both nodes have called", || {
                let report = run(&hosts, "resume --dry-run").ok().stdout;
                report.contains("node edge") && report.contains("node one")
            });
        }
        run(&hosts, "resume").exits(1).says("service web");
        assert!(pids.values().all(|pid| is_running(*pid)), "{cause}");
        run(&hosts, "resume --adopt --yes").ok();
        assert_eq!(hosts.pids(), pids, "{cause}");
        let after = hosts.converged();
        assert_eq!((&after["fleet"], &after["volumes"]), (&before["fleet"], &before["volumes"]));
    }
    let kept = fs::read_dir(hosts.path("fleet")).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(kept.filter(|name| name.to_string_lossy().starts_with("damaged-")).count(), 2);
    hosts.apply(&service("web", "v3", "replicas = 2")).ok();
    finish(load);
}

#[test]
fn records_that_a_node_has_altered_are_not_adopted() {
    let mut hosts = Hosts::new().start(&["one"]);
    run(&hosts, "backup saved --plain").ok();
    hosts.apply(&service("web", "v1", "")).ok();
    hosts.kill_coordinator();
    let wanted = fs::read_to_string(hosts.path("one/wanted.json")).unwrap();
    hosts.write("one/wanted.json", wanted.replace("web.test", "bank.test"));
    run(&hosts, "restore saved --state-dir fleet --yes").ok();
    hosts.start_coordinator();
    let report = run(&hosts, "resume --dry-run --json").ok().json();
    assert!(!each(&report["differences"], "subject").contains(&"service web"), "{report}");
    run(&hosts, "resume")
        .exits(1)
        .says("one runs")
        .says("edge serves web.test, which no record explains");
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched() {
    let mut hosts = Hosts::new();
    hosts.start_coordinator();
    hosts.kill_coordinator();
    // With its last commit still in the log, and then with the log folded in.
    for keeps_log in [true, false] {
        let newer = store(&hosts);
        newer
            .set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keeps_log)
            .unwrap();
        newer.pragma_update(None, "user_version", 99).unwrap();
        drop(newer);
        let files = || -> BTreeMap<_, _> {
            let paths = fs::read_dir(hosts.path("fleet")).unwrap().map(|it| it.unwrap().path());
            // SQLite's index of the log holds no data, and any reader rebuilds it.
            let files = paths.filter(|path| path.is_file() && !path.ends_with("fleet.db-shm"));
            files
                .map(|path| {
                    (path.clone(), shared::base::digest::Digest::of(fs::read(path).unwrap()))
                })
                .collect()
        };
        let before = files();
        assert_eq!(before.contains_key(&hosts.path("fleet/fleet.db-wal")), keeps_log);
        hosts.spawn_coordinator().wait().exits(1).says("format 99, from a newer Tidewall");
        assert_eq!(files(), before);
    }
}

#[test]
fn dev_resumes_on_a_restored_coordinator() {
    let mut fleet = crate::fleet().nodes(1).start();
    run(&fleet, "backup saved --plain").ok();
    fleet.apply(&service("web", "v1", "")).ok();
    fleet.stop(kit::Signal::SIGTERM).ok();
    fs::remove_dir_all(fleet.path("fleet/coordinator")).unwrap();
    run(&fleet, "restore saved --state-dir fleet/coordinator --yes").ok();
    fleet.resume();
    kit::until("both nodes answer", || {
        run(&fleet, "resume --dry-run --json").ok().json()["warnings"] == serde_json::json!([])
    });
    run(&fleet, "resume --adopt --yes").ok();
    fleet.converged();
    assert_eq!(fleet.get("web.test", "/").word(0), "v1");
}

#[test]
fn one_node_cannot_keep_the_fleet_on_hold() {
    let mut hosts = Hosts::new().start(&["one"]);
    hosts.converged();
    hosts.stop_agent("one");
    let file = hosts.path("one/wanted.json");
    let mut wanted: serde_json::Value = files::disk::load(&file).unwrap().unwrap();
    wanted["fence"]["epoch"] = u64::MAX.into();
    files::disk::save(&file, &wanted, files::disk::Survives::Crash).unwrap();
    hosts.start_agent("one", None);
    hosts.status_once("it holds", |status| status["hold"].is_string());
    run(&hosts, "resume --enforce --yes").ok();
    hosts.kill_coordinator();
    hosts.start_coordinator();
    hosts.status_once("it holds again", |status| status["hold"].is_string());
    run(&hosts, "resume --enforce --yes").ok();
    // The restart makes it report anew.
    hosts.stop_agent("one");
    hosts.status_once("it is silent", |status| crate::node(status, "one")["problem"].is_string());
    hosts.start_agent("one", None);
    hosts.status_once("it is heard", |status| crate::node(status, "one")["problem"].is_null());
    run(&hosts, "node rm one --force --yes").ok();
}

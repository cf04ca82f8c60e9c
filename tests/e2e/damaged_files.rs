//! Each of an agent's files is garbled, and then deleted, in turn.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use kit::{DevFleet, Signal, service, until};

use crate::fleet;

/// What is the service's, or `dev`'s, and not the agent's.
const OTHERS: [&str; 4] = ["volumes", "work", "pid", "settings.toml"];

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| !OTHERS.iter().any(|name| it.file_name() == *name));
    entries
        .flat_map(|entry| match entry.file_type() {
            Ok(kind) if kind.is_dir() => files_in(&entry.path()),
            Ok(kind) if kind.is_file() => vec![entry.path()],
            _ => Vec::new(),
        })
        .collect()
}

/// By their paths, without ids and numbers.
fn kinds(dir: &Path) -> BTreeMap<String, PathBuf> {
    let kind = |path: &Path| {
        let parts = path.strip_prefix(dir).unwrap().iter().map(|it| it.to_str().unwrap());
        parts
            .filter(|part| !part.bytes().all(|b| b.is_ascii_hexdigit()))
            .collect::<Vec<_>>()
            .join("/")
    };
    let mut all = files_in(dir);
    all.sort();
    all.into_iter()
        .filter(|path| *path != dir.join("output.log"))
        .map(|path| (kind(&path), path))
        .collect()
}

fn recovers(fleet: &DevFleet, round: usize) {
    // Only the new agents can carry this out.
    kit::eventually("a change goes through", || {
        let run = fleet.apply(&database(fleet, round));
        if run.code == Some(0) { Ok(()) } else { Err(run) }
    });
    until("it serves", || {
        kit::http::get(fleet.proxy(0), &format!("r{round}.test"), "/")
            .is_ok_and(|it| it.status == 200)
    });
    assert_eq!(fleet.get(&format!("r{round}.test"), "/count?data/count").body, round.to_string());
}

fn database(fleet: &DevFleet, round: usize) -> String {
    let more = format!(
        "route = 'r{round}.test'\nvolumes.data = 'data'\nenv.ROUND = {round}\nenv.LOCK = {:?}",
        fleet.path("lock")
    );
    service("db", "v1", &more)
}

fn survives_the_loss_of_each_file(node: &str, expected: &str) {
    let fleet = fleet().nodes(1).agents("drift_interval", "200ms").start();
    let (dir, mut round) = (fleet.path(format!("fleet/{node}")), 1);
    recovers(&fleet, round);
    let all = kinds(&dir);
    assert!(all.contains_key(expected) && all.contains_key("membership.json"), "{all:?}");
    for (kind, is_deleted) in all.keys().flat_map(|kind| [(kind, false), (kind, true)]) {
        let pid = fleet.daemon_pid(node);
        kit::signal(pid, Signal::SIGSTOP);
        let (file, log) =
            (kinds(&dir).remove(kind), || fs::read_to_string(dir.join("output.log")).unwrap());
        let (before, logged) = (file.as_ref().map(|it| fs::read(it).unwrap()), log().len());
        eprintln!("{kind} is {}", if is_deleted { "deleted" } else { "garbled" });
        if let Some(file) = &file {
            fs::remove_file(file).unwrap();
            if !is_deleted {
                fs::write(file, "\0{").unwrap();
            }
        }
        kit::signal(pid, Signal::SIGKILL);
        // Nothing can stand in for a node's identity.
        if let ("membership.json", Some((file, before))) = (kind.as_str(), file.zip(before)) {
            until("it says what is wrong", || log()[logged..].contains("membership.json"));
            fs::write(file, before).unwrap();
        }
        round += 1;
        recovers(&fleet, round);
    }
    assert!(!fleet.path("lock.twice").exists());
}

#[test]
fn a_worker_recovers_or_says_what_is_wrong() {
    survives_the_loss_of_each_file("node-1", "replicas/launch.json");
}

#[test]
fn an_edge_recovers_or_says_what_is_wrong() {
    survives_the_loss_of_each_file("edge-1", "proxy/renders/routes.map");
}

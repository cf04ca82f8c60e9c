//! Several coordinators on a real etcd.

mod failover;
mod growth;
mod rotation;

use std::path::PathBuf;

use kit::etcd::Cluster;
use kit::{DevFleet, Scratch, items, service};
use serde_json::Value;

use crate::{fleet, text};

const COORDINATORS: [&str; 3] = ["coordinator-1", "coordinator-2", "coordinator-3"];

fn fleet_on(etcd: &Cluster) -> DevFleet {
    fleet().nodes(2).coordinators(3, etcd).start()
}

/// Like [`service`], with an artifact of its own.
fn release(fleet: &Scratch, version: &str, more: &str) -> String {
    fleet.write("release/version", version);
    std::fs::copy(kit::workload(), fleet.path("release/workload")).unwrap();
    service("web", version, more).replace(&format!("{:?}", kit::workload()), "\"release\"")
}

#[track_caller]
fn seat<'a>(status: &'a Value, name: &str) -> &'a Value {
    let found = items(&status["coordinators"]).iter().find(|it| it["name"] == name);
    found.unwrap_or(&Value::Null)
}

#[track_caller]
fn await_seat(fleet: &Scratch, name: &str, state: &str) -> Value {
    fleet.status_once(&format!("{name} is {state}"), |status| seat(status, name)["state"] == state)
}

/// Client settings that name only this coordinator.
fn settings_for(fleet: &Scratch, status: &Value, name: &str) -> PathBuf {
    let all = std::fs::read_to_string(fleet.path("fleet/client.toml")).unwrap();
    let mut settings: toml::Table = all.parse().unwrap();
    settings.insert("coordinator".into(), text(&seat(status, name)["address"]).into());
    fleet.write(&format!("{name}.toml"), settings.to_string())
}

fn artifact_count(fleet: &Scratch, dir: &str) -> usize {
    let files = std::fs::read_dir(fleet.path(dir).join("blobs")).unwrap().flatten();
    files.filter(|file| file.file_name().len() == 64).count()
}

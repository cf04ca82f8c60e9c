//! The files in the daemons' state folders, other than the store and the renders.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use agent::docker::{Receipt, container};
use agent::keeper::{Ending, Launch, Started};
use agent::proxy::{RenderManifest, WorkerRecord};
use agent::supervisor::History;
use agent::{LogReader, Membership, RebootRecord};
use files::disk;
use providers::local::{Host, Orders};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shared::base::digest::Digest;
use shared::spec::secret::Opaque;
use shared::wire::credentials::Revocations;
use shared::wire::manual::Manual;
use shared::wire::replica::{Cause, WantedSet};

use crate::whole::assert_whole;
use crate::{NODES, copy_of, files_in, json_in, sample};

fn read<T: Serialize + DeserializeOwned>(file: &Path) {
    let content: T = disk::load(file).unwrap().unwrap();
    assert_whole(file.display(), &json_in(file)["content"], &content);
}

type Reader = fn(&Path);

/// By how the file's path ends, or for the last by its folder.
const READERS: [(&str, Reader); 19] = [
    (".manifest", read::<RenderManifest>),
    ("container-cause.json", read::<Cause>),
    ("container-running.json", read::<container::RunningContainer>),
    ("container.json", read::<container::Handle>),
    ("ending.json", read::<Ending>),
    ("group-hosts.json", read::<Vec<Host>>),
    ("group-orders.json", read::<Orders>),
    ("history.json", read::<History>),
    ("joining-key.json", read::<String>),
    ("launch.json", read::<Launch>),
    ("lineage.json", read::<WorkerRecord>),
    ("manual.json", read::<Manual>),
    ("membership.json", read::<Membership>),
    ("reboot.json", read::<RebootRecord>),
    ("revoked.json", read::<Revocations>),
    ("secrets.key", read::<Opaque>),
    ("started.json", read::<Started>),
    ("wanted.json", read::<WantedSet>),
    ("images", read::<Receipt>),
];

#[test]
fn every_versioned_file_is_read_whole() {
    let mut seen = BTreeSet::new();
    for file in files_in(&sample("fleet")) {
        let is_versioned = fs::read(&file).unwrap().starts_with(b"{\"format\":1,\"content\":");
        if is_versioned && !file.ends_with("dev-fleet.json") {
            let is_its = |name| file.ends_with(name) || file.parent().unwrap().ends_with(name);
            let reader = READERS.iter().find(|(name, _)| is_its(name));
            let (name, read) = reader.unwrap_or_else(|| panic!("nothing reads {file:?}"));
            read(&file);
            seen.insert(*name);
        }
    }
    assert_eq!(seen, READERS.map(|(name, _)| name).into());
}

#[test]
fn dev_knows_its_fleet() {
    let copy = copy_of("fleet");
    // A refusal, so that it starts nothing.
    copy.run(&["dev", "--dir", "fleet", "--proxies", "1"]).exits(2).says("fewer than the 2");
}

#[test]
fn the_daemons_settings_are_understood() {
    let text = |name| fs::read_to_string(sample("fleet").join(name).join("settings.toml")).unwrap();
    let settings: coordinator::Settings = toml::from_str(&text("coordinator")).unwrap();
    assert_eq!(settings.groups.len(), 1);
    for name in NODES {
        let settings: agent::Settings = toml::from_str(&text(name)).unwrap();
        assert_eq!(settings.name.unwrap().as_str(), name);
    }
}

#[test]
fn every_line_of_every_log_is_read() {
    let mut line_count = 0;
    for file in files_in(&sample("fleet")).iter().filter(|file| file.ends_with("output.log")) {
        let text = fs::read_to_string(file).unwrap();
        let written: Vec<_> = text.lines().map(|line| line.split_once(' ').unwrap().1).collect();
        let read = LogReader::open(file.parent().unwrap()).last(usize::MAX).lines;
        assert_eq!(read.iter().map(|line| &line.text).collect::<Vec<_>>(), written);
        line_count += read.len();
    }
    assert!(line_count > 0);
}

#[test]
fn each_node_finds_the_artifacts_of_its_replicas() {
    let (copy, mut count) = (copy_of("fleet"), 0);
    for name in NODES {
        let dir = copy.path("fleet").join(name);
        let blobs = files::blobs::Blobs::open(dir.join("blobs")).unwrap();
        let wanted: WantedSet = disk::load(&dir.join("wanted.json")).unwrap().unwrap();
        for digest in wanted.replicas.iter().filter_map(|replica| replica.artifact) {
            assert_eq!(Digest::of(fs::read(blobs.path(digest)).unwrap()), digest);
            count += 1;
        }
    }
    assert!(count > 0);
}

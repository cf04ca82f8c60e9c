//! Hosts that the released package has set up.

use std::fs;
use std::process::Command;

use kit::Running;
use kit::hosts::Hosts;

use super::{hand_out_the_package, settled};
use crate::text;

/// By the released commit's own script, with its units and its maintainer scripts.
const BUILD: &str = r#"
    git -C "$1" archive "$(cat "$2/commit")" | tar --extract
    DPKG_DEB_COMPRESSOR_TYPE=none scripts/build-deb "$2/tidewall" out
"#;

/// Installs the released package on every host, makes them a fleet with it, and hands out this tree's
/// package beside it. Returns the command that joins, or `None` with a word that the test is skipped.
pub fn set_up(hosts: &Hosts) -> Option<String> {
    let released = kit::repository().join("target/released");
    if !released.join("tidewall").exists() {
        kit::skip("the released binary, which `make released` builds");
        return None;
    }
    let source = tempfile::tempdir().unwrap();
    let mut build = Command::new("sh");
    build.args(["-ec", BUILD, "build"]).arg(kit::repository()).arg(released).current_dir(&source);
    let building = Running::start(build);
    hand_out_the_package(hosts);
    let package = building.wait().ok().stdout;
    for host in hosts.all() {
        fs::copy(package.trim(), host.path("/root/released.deb")).unwrap();
        host.sh("apt-get install -y ./released.deb; rm released.deb");
    }
    let join = text(&hosts[0].sh("tidewall init --json").json()["join_command"]).to_owned();
    for host in &hosts.all()[1..] {
        host.sh(&join);
    }
    Some(join)
}

/// To this tree's package, as the changelog says. The first host has the coordinator.
pub fn step_by_apt(hosts: &Hosts, which: impl IntoIterator<Item = usize>) {
    for index in which {
        hosts[index].sh("apt-get install -y --reinstall ./tidewall_*.deb");
    }
    settled(hosts);
}

//! The package, on hosts that boot with systemd. Most share one test, because each step needs the last.

mod absence;
mod firewall;
mod firewall_enable;
mod guide;
mod ha;
mod isolation;
mod lifecycle;
mod mesh;
mod mesh_enable;
mod names;
mod policy;
mod reach;
mod recovery;
mod released;
mod units;
mod up;
mod upgrade;

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use kit::hosts::Hosts;
use kit::{Load, Running, eventually, items};
use serde_json::Value;

use crate::{BINARY, pid, text};

/// Within the first host's network namespace.
const PROXY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 80);

#[test]
fn three_hosts_follow_the_guide_and_live_through_restarts_upgrades_and_reboots() {
    let Some(mut hosts) = Hosts::boot(3) else { return };
    hand_out_the_package(&hosts);
    let join = guide::follow(&hosts);
    guide::repeating_it_changes_nothing(&hosts, &join);

    apply(&hosts, &service("web", "replicas = 3"));
    units::restarts_and_a_reinstall_touch_no_replica(&hosts);
    units::a_daemon_that_hangs_is_restarted(&hosts);
    units::the_journal_has_levels(&hosts);
    isolation::a_service_reaches_only_what_is_its_own(&hosts);

    names::processes_reach_services_and_peers_by_name(&hosts);
    lifecycle::a_worker_hands_over_before_it_reboots(&mut hosts);
    lifecycle::the_fleet_reboots_a_host_itself(&mut hosts);
    lifecycle::a_host_leaves_and_joins_again_as_an_edge(&hosts, &join);
    lifecycle::an_edge_runs_its_hooks_around_a_reboot(&mut hosts);
    lifecycle::the_first_host_comes_back_serving(&mut hosts);
    lifecycle::force_leaves_a_volume_behind(&hosts);
    lifecycle::a_node_past_its_certificate_joins_again(&hosts, &join);
    units::removal_keeps_the_traffic_and_a_purge_ends_it(&hosts);
}

#[test]
fn hosts_keep_strangers_out_and_recover_from_new_addresses_and_a_dead_first_host() {
    let Some(mut hosts) = Hosts::boot(4) else { return };
    hand_out_the_package(&hosts);
    for host in hosts.all().iter() {
        host.sh("dpkg -i tidewall_*.deb");
    }
    let join = hosts[0].sh("tidewall init --json").json()["join_command"].clone();
    hosts[1].sh(text(&join));
    hosts[2].sh(text(&join));
    apply(&hosts, &recovery::file(""));
    firewall::only_members_reach_the_fleets_ports(&hosts);
    firewall::doctor_finds_another_firewall(&hosts);
    recovery::a_node_gets_a_new_address(&hosts);
    recovery::a_volume_that_has_left_is_attached_again(&hosts, text(&join));
    recovery::a_node_that_has_missed_a_new_ca_joins_again(&hosts);
    recovery::the_first_host_gets_a_new_address(&hosts);
    recovery::the_restore_guide_ends_with_served_traffic(&mut hosts);
}

#[test]
fn a_fleet_whose_hosts_have_all_died_comes_back_from_its_bucket() {
    let Some(hosts) = Hosts::boot(3) else { return };
    hand_out_the_package(&hosts);
    for host in hosts.all() {
        host.sh("dpkg -i tidewall_*.deb");
    }
    let join = hosts[0].sh("tidewall init --json").json()["join_command"].clone();
    hosts[1].sh(text(&join));
    recovery::the_backup_guide_brings_the_data_to_a_new_host(&hosts);
}

fn hand_out_the_package(hosts: &Hosts) {
    let out = tempfile::tempdir().unwrap();
    let mut build = Command::new(kit::repository().join("scripts/build-deb"));
    build.arg(BINARY).arg(out.path()).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = Running::start(build).wait().ok().stdout;
    let name = package.trim().rsplit('/').next().unwrap();
    for host in hosts.all() {
        fs::copy(package.trim(), host.path(&format!("/root/{name}"))).unwrap();
    }
    fs::copy(kit::workload(), hosts[0].path("/root/workload")).unwrap();
}

fn service(name: &str, more: &str) -> String {
    kit::service(name, "v1", more).replace(kit::workload().to_str().unwrap(), "workload")
}

fn apply(hosts: &Hosts, file: &str) {
    fs::write(hosts[0].path("/root/fleet.toml"), file).unwrap();
    hosts[0].sh("tidewall apply --yes");
}

fn status(hosts: &Hosts) -> Value {
    hosts[0].sh("tidewall status --json").json()
}

/// Waits until the fleet has converged, and every node is ready and answers.
#[track_caller]
fn settled(hosts: &Hosts) -> Value {
    eventually("the fleet has settled", || {
        let run = hosts[0].try_sh("tidewall status --json");
        let status = run.json();
        let is_ready = |node: &Value| node["state"] == "ready" && node["problem"].is_null();
        let serves = |proxy: &Value| proxy["in_service"] == true;
        let is_settled = status["converged"] == true
            && items(&status["nodes"]).iter().all(is_ready)
            && items(&status["proxies"]).iter().all(serves);
        if is_settled { Ok(status) } else { Err(run) }
    })
}

/// Each replica's service, node and pid, by its id.
fn replicas(status: &Value) -> BTreeMap<String, (String, String, u64)> {
    let mut found = BTreeMap::new();
    for service in items(&status["services"]) {
        for replica in items(&service["replicas"]).iter().filter(|it| !it["pid"].is_null()) {
            let facts =
                (text(&service["name"]).into(), text(&replica["node"]).into(), pid(replica));
            found.insert(text(&replica["id"]).into(), facts);
        }
    }
    found
}

fn services_on(status: &Value, node: &str) -> Vec<String> {
    let here = replicas(status).into_values().filter(|(_, home, _)| home == node);
    here.map(|(service, ..)| service).collect()
}

fn load(hosts: &Hosts) -> Load {
    hosts.network(0).within(|| Load::mixed(&[PROXY], "web.test", "/slow?200"))
}

fn is_served(hosts: &Hosts) -> bool {
    let answer = hosts.network(0).within(|| kit::http::get(PROXY, "web.test", "/"));
    answer.is_ok_and(|answer| answer.status == 200)
}

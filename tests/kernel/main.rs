//! The package on two virtual machines with Debian's own kernel, for what containers cannot show:
//! the kernel's WireGuard, modules that must be loaded, cgroup v2, and a loss of power.
//!
//! `vm-1` is the coordinator, the edge and a worker. `vm-2` is a worker.

mod firewall;
mod limits;
mod machines;
mod power;
mod wireguard;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use kit::{DevFleet, Run, Running, items};
use machines::{Machine, Outside, eventually};
use serde_json::Value;

#[test]
#[ignore = "it boots virtual machines; `make test-kernel` runs it"]
fn a_fleet_runs_on_debians_own_kernel() {
    let began = Instant::now();
    let passed = |what: &str| println!("{:>5} s  {what}", began.elapsed().as_secs());
    let root = std::env::var_os("TIDEWALL_KERNEL_ROOT").expect("`make test-kernel` names the root");
    let outside = Outside::new(kit::repository().join(root));
    let machines = &mut boot(&outside);
    passed(&format!("booted Linux {}", machines[0].sh("uname -r").stdout.trim()));

    set_up(machines);
    passed("installed, joined and deployed");
    wireguard::the_kernel_carries_requests_encrypted(machines, &outside);
    passed("the kernel's WireGuard");
    firewall::a_stranger_reaches_no_replica(machines, &outside);
    firewall::a_replica_reaches_only_what_it_uses(machines);
    passed("the firewall and isolation");
    limits::are_enforced(machines);
    passed("limits on cgroup v2");
    wireguard::it_is_back_after_a_reboot_without_the_coordinator(machines);
    passed("a reboot without the coordinator");
    power::both_machines_lose_it_half_way_through_a_deploy(machines);
    passed("a power cut of both machines in mid-deploy");
    power::the_coordinator_loses_it_as_a_deploy_begins(machines);
    passed("a power cut of the coordinator as a deploy begins");
    firewall::a_stranger_reaches_no_replica(machines, &outside);
    firewall::a_replica_reaches_only_what_it_uses(machines);
    passed("the firewall and isolation, after those");
    wireguard::without_the_module_wireguard_go_takes_over(machines);
    passed("wireguard-go, where the kernel has no WireGuard");
}

type Machines = [Machine; 2];

fn boot(outside: &std::sync::Arc<Outside>) -> Machines {
    let out = tempfile::tempdir().unwrap();
    let mut build = Command::new(kit::repository().join("scripts/build-deb"));
    build.arg(env!("CARGO_BIN_EXE_tidewall")).arg(out.path());
    build.env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = Running::start(build).wait().ok().stdout;
    let files = [Path::new(package.trim()), kit::workload()];
    let mut machines = [1, 2].map(|number| Machine::new(outside, number, &files));
    machines.iter_mut().for_each(Machine::power_on);
    machines.iter_mut().for_each(Machine::await_boot);
    machines
}

fn set_up(machines: &Machines) {
    for machine in machines {
        machine.sh("stat --file-system --format=%T /sys/fs/cgroup").says("cgroup2fs");
        machine.sh("test ! -e /sys/module/wireguard; test ! -e /sys/module/nf_tables");
        // The root has dpkg skip its own syncs.
        machine.sh("dpkg -i tidewall_*.deb; sync");
    }
    let join = machines[0].sh("tidewall init --json").json()["join_command"].clone();
    machines[1].sh(text(&join));
    let db = service("db", "v1", "route = []\nvolumes.data = 'data'\nplacement.nodes = 'vm-2'");
    apply(machines, &(db + &web("v1", "")), "");
    let other = service("other", "v1", "route = []\nreplicas = 'global'");
    apply(machines, &format!("project = 'other'\n{other}"), "");
    settled(machines);
    for machine in machines {
        machine.sh("tidewall doctor");
    }
}

fn service(name: &str, version: &str, more: &str) -> String {
    kit::service(name, version, more).replace(kit::workload().to_str().unwrap(), "workload")
}

/// It has a replica on each machine.
fn web(version: &str, more: &str) -> String {
    service("web", version, &format!("replicas = 'global'\nuses = 'db'\n{more}"))
}

#[track_caller]
fn apply(machines: &Machines, file: &str, flags: &str) -> Run {
    machines[0].sh(&format!("cat >fleet.toml <<'END'\n{file}\nEND\ntidewall apply --yes {flags}"))
}

/// Waits until the fleet has converged, and every node is ready.
#[track_caller]
fn settled(machines: &Machines) -> Value {
    status_once(machines, "the fleet has settled", |status| {
        let is_ready = |node: &Value| node["state"] == "ready" && node["problem"].is_null();
        status["converged"] == true && items(&status["nodes"]).iter().all(is_ready)
    })
}

#[track_caller]
fn status_once(machines: &Machines, what: &str, is_met: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || {
        let run = machines[0].try_sh("tidewall status --json");
        serde_json::from_str(&run.stdout).ok().filter(&is_met).ok_or(run)
    })
}

#[track_caller]
fn replica_on(status: &Value, service: &str, machine: &Machine) -> Value {
    let found =
        DevFleet::replicas_in(status, service).into_iter().find(|it| it["node"] == *machine.name);
    found.unwrap_or_else(|| panic!("{} has no {service}: {status}", machine.name))
}

/// The command may run twice: on a busy host, an emulated machine can be too slow for a TLS handshake's time limit.
fn exec(machines: &Machines, replica: &str, command: &str) -> Run {
    eventually("the coordinator answers", || {
        let run = machines[0].try_sh(&format!("tidewall exec {replica} -- {command}"));
        if run.stderr.contains("no answer from") { Err(run) } else { Ok(run) }
    })
}

/// Through the edge.
fn get(machines: &Machines, service: &str, path: &str) -> Run {
    machines[0].try_sh(&format!("curl -fsS -m 60 -H 'host: {service}.test' 'localhost{path}'"))
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

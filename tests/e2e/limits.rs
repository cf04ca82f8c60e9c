//! `limits` are enforced by the kernel, or `status` says that they are not.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use kit::{DevFleet, Ports, http, service};

use crate::{Agent, await_node, fleet, pid, run};

fn is_root() -> bool {
    fs::metadata("/proc/self").unwrap().uid() == 0
}

/// A fleet whose `web` has these limits, if this host lets an agent enforce them.
fn limited(limits: &str) -> Option<DevFleet> {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&service("web", "v1", &format!("limits = {{ {limits} }}"))).ok();
    let notes = fleet.status()["services"][0]["notes"].to_string();
    if notes.contains("is not enforced") {
        kit::skip(format_args!("cgroups that it may write: {notes}"));
        return None;
    }
    Some(fleet)
}

/// The folder of the process's group for that controller, in either version of cgroups.
fn group_of(pid: u64, controller: &str) -> PathBuf {
    let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let in_hierarchy = |wanted: &str| {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let root = Path::new("/sys/fs/cgroup").join(controllers);
            controllers.split(',').any(|name| name == wanted).then(|| root.join(path))
        })
    };
    in_hierarchy(controller).or_else(|| in_hierarchy("")).unwrap()
}

#[test]
fn a_replica_that_passes_its_memory_limit_is_killed_and_restarted_with_that_reason() {
    let Some(fleet) = limited("memory = \"32M\"") else { return };
    let old = fleet.replicas("web").remove(0);
    assert_eq!(fleet.get("web.test", "/allocate?8").status, 200);
    let address = crate::text(&old["address"]).parse().unwrap();
    assert!(http::get(address, "web.test", "/allocate?64").is_err());
    fleet.status_once("it serves again", |status| {
        status["converged"] == true && status["services"][0]["replicas"][0]["failure_count"] == 1
    });
    run(&fleet, "why web/1").ok().says("was killed for passing its memory limit of 32MiB");

    // The next death is not blamed on the last one's cause.
    kit::signal(pid(&fleet.replicas("web")[0]), kit::Signal::SIGKILL);
    let status = fleet.status_once("it has failed again", |status| {
        status["services"][0]["replicas"][0]["failure_count"] == 2
    });
    assert!(!status.to_string().contains("memory limit"), "{status}");
}

#[test]
fn threads_and_cpu_are_capped_and_no_group_is_left_behind() {
    let Some(fleet) = limited("pids = 20, cpu = 0.05") else { return };
    let started: usize = fleet.get("web.test", "/threads?40").body.parse().unwrap();
    assert!((1..20).contains(&started), "{started} threads started");

    let replica = pid(&fleet.replicas("web")[0]);
    let groups = ["cpu", "pids"].map(|controller| group_of(replica, controller));
    assert_ne!(group_of(kit::parent_of(replica), "pids"), groups[1], "the keeper is outside");
    kit::until("the kernel has throttled it", || {
        fleet.get("web.test", "/allocate?16");
        !fs::read_to_string(groups[0].join("cpu.stat")).unwrap().contains("nr_throttled 0\n")
    });

    fleet.apply(&service("web", "v1", "")).ok();
    assert_eq!(fleet.get("web.test", "/threads?40").body, "40", "the control");
    assert!(!groups.iter().any(|group| group.exists()), "{groups:?}");
}

#[test]
fn status_names_each_limit_that_a_host_does_not_enforce() {
    let (fleet, ports) = (fleet().nodes(0).start(), Ports::claim());
    let mut command = Agent::command(&fleet, "confined", &ports);
    // As in a container, root's agent sees no cgroups. Any other user's may not write to them.
    if is_root() {
        if !Command::new("unshare").args(["--mount", "true"]).status().unwrap().success() {
            return kit::skip("the right to make a mount namespace");
        }
        let script = "mount -t tmpfs -o ro none /sys/fs/cgroup && exec \"$@\"";
        let mut hidden = Command::new("unshare");
        hidden.args(["--mount", "--propagation", "private", "sh", "-c", script, "sh"]);
        hidden.arg(command.get_program()).args(command.get_args()).current_dir(fleet.path(""));
        command = hidden;
    }
    let _agent = Agent::start(&fleet, "confined", command);
    await_node(&fleet, "confined", "ready");
    fleet.apply(&service("web", "v1", "limits = { memory = \"8M\", pids = 20 }")).ok();
    let status = run(&fleet, "status").ok().says("limits.memory is not enforced on confined: ");
    assert!(!status.says("limits.pids is not enforced").stdout.contains("limits.cpu"));
    assert_eq!(fleet.get("web.test", "/allocate?16").status, 200);
}

//! The real binary, with real HAProxy and real processes, on loopback or in network namespaces.

mod access;
mod acme;
mod aws;
mod bad_input;
mod browser_ports;
mod by_hand;
mod cloud;
mod contexts;
mod daemon;
mod daemon_crashes;
mod damaged_files;
mod dashboard;
mod dev;
mod edge;
mod edge_service;
mod endurance;
mod examples;
mod exec;
mod failed_versions;
mod forwarding;
mod ha;
mod handover;
mod health;
mod import;
mod installed;
mod limits;
mod logs;
mod monitoring;
mod movement;
mod node_loss;
mod nodes;
mod overlapping_changes;
mod partitions;
mod permissions;
mod plans;
mod playground;
mod provider_faults;
mod proxy_faults;
mod queue;
mod real_programs;
mod reboots;
mod recycling;
mod reloads;
mod render_sequences;
mod replicas;
mod request_limits;
mod scaling;
mod schemas;
mod security;
mod sessions;
mod state;
mod stopping;
mod stores;
mod traffic;
mod tunables;
mod upgrade;
mod volumes;
mod workloads;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use kit::http::Connection;
use kit::{Builder, DevFleet, Ports, Running, Scratch, items};
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_tidewall");

/// Reloads are not paced, so that tests which do not care about that are quick.
fn fleet() -> Builder {
    DevFleet::builder(BINARY).agents("reload_interval", "0s")
}

/// A fleet with one proxy for each of these HAProxy branches that is to be had.
fn fleet_on(branches: &[&str]) -> Option<Builder> {
    let programs: Vec<_> =
        branches.iter().filter_map(|branch| kit::haproxy::branch(branch)).collect();
    (!programs.is_empty()).then(|| fleet().haproxies(&programs))
}

const BRANCHES: [&str; 4] = ["2.6", "3.0", "3.2", "3.4"];

fn scratch() -> Scratch {
    Scratch::new(BINARY)
}

fn pid(of: &Value) -> u64 {
    of["pid"].as_u64().unwrap_or_else(|| panic!("{of} has no pid"))
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// One key of each item.
#[track_caller]
fn each<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    items(list).iter().map(|item| text(&item[key])).collect()
}

/// The node of each replica, in order of slot.
#[track_caller]
fn homes(fleet: &Scratch, service: &str) -> Vec<String> {
    fleet.replicas(service).iter().map(|replica| text(&replica["node"]).into()).collect()
}

fn node_state<'a>(status: &'a Value, name: &str) -> Option<&'a str> {
    items(&status["nodes"]).iter().find(|node| node["name"] == name)?["state"].as_str()
}

#[track_caller]
fn node<'a>(status: &'a Value, name: &str) -> &'a Value {
    let found = items(&status["nodes"]).iter().find(|node| node["name"] == name);
    found.unwrap_or_else(|| panic!("{name} is not in {status}"))
}

/// The nodes of the group `dev`.
fn workers(status: &Value) -> Vec<&str> {
    let nodes = items(&status["nodes"]).iter().filter(|node| node["group"] == "dev");
    nodes.map(|node| text(&node["name"])).collect()
}

/// Ends a load that must have had no failure. `--nocapture` shows its size.
#[track_caller]
fn finish(load: kit::Load) {
    println!("{} requests, and none failed", load.finish_without_failures().sent);
}

#[track_caller]
fn await_node(fleet: &Scratch, name: &str, state: &str) -> Value {
    let what = format!("{name} is {state}");
    fleet.status_once(&what, |status| node_state(status, name) == Some(state))
}

/// Runs a command whose arguments hold no spaces.
fn run(fleet: &Scratch, line: &str) -> kit::Run {
    fleet.run(&line.split(' ').collect::<Vec<_>>())
}

/// From standard input, with the line end that `echo` adds.
fn set_secret(fleet: &Scratch, name: &str, value: &str) -> kit::Run {
    let mut input = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut input, format!("{value}\n").as_bytes()).unwrap();
    let mut command = fleet.command(&["secret", "set", name, "--yes"]);
    command.stdin(input.reopen().unwrap());
    Running::start(command).wait()
}

const BACKUP_PASSWORD: &str = "a long phrase";

/// Sets the password, and returns a `[backup]` table.
fn backups_to(fleet: &Scratch, repository: &str) -> String {
    set_secret(fleet, "backup-password", BACKUP_PASSWORD).ok();
    format!("[backup]\nrepository = {repository:?}\npassword = \"backup-password\"\n")
}

/// Starts a change, and returns the number of its operation.
#[track_caller]
fn begin(fleet: &Scratch, line: &str) -> String {
    run(fleet, &format!("{line} --yes --no-wait")).ok().stdout.trim().into()
}

/// Like [`kit::service`], but a replica does not listen while the file `NAME.start` exists, and
/// does not end while `NAME.stop` does.
fn stalling(fleet: &Scratch, name: &str, version: &str, more: &str) -> String {
    let stall = |step: &str| {
        format!(
            "while [ -e {} ]; do sleep 0.02; done",
            fleet.path(name).display().to_string() + step
        )
    };
    let script = format!(
        "{}; trap 'kill $!' TERM; ./workload & wait; wait; {}",
        stall(".start"),
        stall(".stop")
    );
    kit::service(name, version, &format!("stop_grace = \"60s\"\n{more}"))
        .replace("[\"./workload\"]", &format!("[\"sh\", \"-c\", {script:?}]"))
}

/// An agent that the test runs itself. Its workloads end with it.
struct Agent {
    process: Option<Running>,
    state_dir: PathBuf,
}

impl Agent {
    /// For a worker on loopback, whose state is in the folder `name`.
    fn command(fleet: &DevFleet, name: &str, ports: &Ports) -> Command {
        let settings = std::fs::read_to_string(fleet.path("fleet/client.toml")).unwrap();
        let settings: toml::Table = settings.parse().unwrap();
        let (first, token) = (ports.first, run(fleet, "token create").ok().stdout);
        let mut command = fleet.command(&["agent", "--state-dir", name, "--name", name]);
        let coordinator = settings["coordinator"].get(0).unwrap_or(&settings["coordinator"]);
        command.args(["--coordinator", coordinator.as_str().unwrap()]);
        command.args(["--token", token.trim(), "--cpu", "4", "--memory", "4GiB"]);
        command.args(["--port", &first.to_string()]);
        command.args(["--replica-ports", &format!("{}-{}", first + 1, first + 19)]);
        command
    }

    fn start(fleet: &Scratch, name: &str, command: Command) -> Self {
        Self { process: Some(Running::start(command)), state_dir: fleet.path(name) }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(process) = self.process.take().filter(|_| std::thread::panicking()) {
            eprintln!("--- {:?}", process.so_far());
        }
        actix::System::new().block_on(agent::stop_workloads(&self.state_dir));
    }
}

/// A POST that a replica holds open until the test lets it go.
struct Held {
    connection: Connection,
    file: PathBuf,
    /// The replica that has it.
    pid: u64,
}

impl Held {
    fn begin(fleet: &DevFleet, proxy: SocketAddr, host: &str) -> Self {
        let file = fleet.path(format!("held-{}", files::random::random_bits()));
        let mut connection = Connection::open(proxy).unwrap();
        connection.send("POST", host, &format!("/hold?{}", file.display()), "", "x").unwrap();
        let pid = kit::eventually("a replica holds the request", || {
            std::fs::read_to_string(&file).unwrap_or_default().parse()
        });
        Self { connection, file, pid }
    }

    /// Returns the connection, still open.
    #[track_caller]
    fn succeeds(mut self) -> Connection {
        std::fs::remove_file(&self.file).unwrap();
        assert_eq!(self.connection.receive().unwrap().status, 200);
        self.connection
    }
}

/// Waits until the running operation says that it waits for `text`.
#[track_caller]
fn await_wait(fleet: &Scratch, text: &str) {
    fleet.status_once(text, |status| status["operations"].to_string().contains(text));
}

/// Stops a process with SIGSTOP for as long as this lives.
struct Paused(u64);

impl Paused {
    fn new(pid: u64) -> Self {
        kit::signal(pid, kit::Signal::SIGSTOP);
        Self(pid)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        if kit::is_running(self.0) {
            kit::signal(self.0, kit::Signal::SIGCONT);
        }
    }
}

//! The real binary, with real HAProxy and real processes, on loopback.

mod bad_input;
mod daemon_crashes;
mod dev;
mod edge;
mod edge_service;
mod endurance;
mod examples;
mod failed_versions;
mod handover;
mod plans;
mod proxy_faults;
mod reloads;
mod render_sequences;
mod replicas;
mod security;

use std::net::SocketAddr;
use std::path::PathBuf;

use kit::http::Connection;
use kit::{Builder, DevFleet, Scratch};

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

fn pid(of: &serde_json::Value) -> u64 {
    of["pid"].as_u64().unwrap_or_else(|| panic!("{of} has no pid"))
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
        let file = fleet.path(format!("held-{}", transport::random_bits()));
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
fn await_wait(fleet: &DevFleet, text: &str) {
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

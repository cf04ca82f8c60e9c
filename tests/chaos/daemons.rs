//! A daemon on one of the hosts, which is started again when it ends, as systemd would.

use std::fs::{self, OpenOptions};
use std::path::PathBuf;
use std::process::{Child, Command};

use kit::Signal;
use kit::network::Network;

pub struct Daemon {
    pub host: usize,
    pub log: PathBuf,
    /// A fault keeps it down.
    pub is_held: bool,
    /// How often it has ended without being killed.
    pub exit_count: usize,
    command: Command,
    child: Option<Child>,
}

impl Daemon {
    pub fn new(host: usize, command: Command, log: PathBuf) -> Self {
        Self { host, log, is_held: false, exit_count: 0, command, child: None }
    }

    pub fn keep_running(&mut self, network: &Network) {
        if self.child.take_if(|child| child.try_wait().unwrap().is_some()).is_some() {
            self.exit_count += 1;
        }
        if self.child.is_none() && !self.is_held {
            let log = || OpenOptions::new().create(true).append(true).open(&self.log).unwrap();
            let command = self.command.stdout(log()).stderr(log());
            let child = network.host(self.host).within(|| command.spawn());
            self.child = Some(child.expect("the daemon's program is installed"));
        }
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(child) = &self.child {
            kit::signal(child.id().into(), signal);
        }
    }

    pub fn kill(&mut self) {
        self.is_held = true;
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            child.wait().unwrap();
        }
    }

    pub fn last_lines(&self, count: usize) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(count)..].join("\n")
    }
}

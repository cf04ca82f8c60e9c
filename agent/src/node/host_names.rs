//! The names of the replicas that are on an installed host's own network. They share one table.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::Command;

use anyhow::{Context, ensure};
use shared::wire::names::NETWORK;
use shared::wire::replica::WantedReplica;

use crate::reports::Reporter;
use crate::{names, nft};

pub struct HostNames {
    reporter: Reporter,
    /// The node's own, from which peers expect its connections.
    address: IpAddr,
    /// What the last wanted set called for. `None` if that was nothing.
    script: Option<String>,
}

fn ip(arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new("ip").args(arguments).output().context("cannot run ip")?;
    ensure!(output.status.success(), "ip says: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Either part may be missing.
pub fn remove() {
    let _ = nft::run(&format!("delete table {}\n", names::TABLE));
    let _ = ip(&["route", "del", NETWORK, "dev", "lo"]);
}

impl HostNames {
    pub fn new(reporter: Reporter, address: IpAddr) -> Self {
        Self { reporter, address, script: None }
    }

    /// Before any of these replicas starts. One that is stopping may still make calls.
    pub fn follow(&mut self, replicas: &[WantedReplica], stopping: &[WantedReplica]) {
        let own = stopping.iter().chain(replicas).filter(|it| it.is_on_host_network());
        let all: BTreeMap<_, _> = own.flat_map(|it| &it.names).map(|it| (it.address, it)).collect();
        let script = (!all.is_empty()).then(|| names::rules(all.into_values(), None));
        if script != self.script {
            self.script = script;
            self.load();
        }
    }

    /// Another program may have flushed all rules, or the routes.
    pub fn repair(&self) {
        let is_whole = || {
            self.reporter.current().host.process_names_problem.is_none()
                && nft::run(&format!("list chain {} refuse\n", names::TABLE)).is_ok()
                && ip(&["route", "show", NETWORK]).is_ok_and(|it| !it.is_empty())
        };
        if self.script.is_some() && !is_whole() {
            self.load();
        }
    }

    fn load(&self) {
        let Some(script) = &self.script else { return remove() };
        // A connection needs a route before any rule sees it.
        let route = ["route", "replace", NETWORK, "dev", "lo", "src", &self.address.to_string()];
        let problem =
            nft::run(script).and_then(|()| ip(&route)).err().map(|error| format!("{error:#}"));
        self.reporter.edit_host(|host| host.process_names_problem = problem);
    }
}

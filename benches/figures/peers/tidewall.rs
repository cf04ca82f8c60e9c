//! A `dev` fleet with its default settings.

use std::net::SocketAddr;
use std::path::PathBuf;

use kit::DevFleet;
use shared::base::ids::OperationId;

use super::{NODES, Orchestrator};
use crate::BINARY;
use crate::api::{Api, installed};

pub struct Tidewall {
    fleet: DevFleet,
    api: Api,
    last: Option<OperationId>,
}

impl Tidewall {
    pub fn start(haproxy: PathBuf) -> Self {
        let fleet = DevFleet::builder(&*BINARY).nodes(NODES).haproxies(&[haproxy]).start();
        Self { api: Api::of(&fleet.path("fleet/coordinator")), fleet, last: None }
    }

    fn change(&self, arguments: &[&str]) {
        let output = self.fleet.command(arguments).arg("--yes").output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

impl Orchestrator for Tidewall {
    fn proxy(&self) -> SocketAddr {
        self.fleet.proxy(0)
    }

    fn submit(&mut self, name: &str, version: &str, replicas: usize) {
        self.last = Some(self.api.submit(self.api.plan(&installed(name, version, replicas))));
    }

    fn await_rollout(&self, _: &str) {
        self.api.await_success(self.last.unwrap());
    }

    fn remove(&self, name: &str) {
        self.change(&["rm", name]);
    }

    fn drain(&self, node: usize) {
        self.change(&["node", "drain", &format!("node-{}", node + 1)]);
    }

    fn uncordon(&self, node: usize) {
        self.change(&["node", "uncordon", &format!("node-{}", node + 1)]);
    }

    fn daemons(&self) -> Vec<u64> {
        let names = ["coordinator", "node-1", "node-2", "node-3", "edge-1"];
        names.map(|name| self.fleet.daemon_pid(name)).into()
    }
}

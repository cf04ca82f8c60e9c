//! Backups, certificates and disks, on daemons that each test starts and stops itself.

mod backup;
mod certificates;
mod disaster;
mod disks;
mod hold;
mod rotation;
mod standbys;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Deref;

use kit::{Load, Ports, Running, Scratch, Signal, http, items};
use serde_json::Value;

use crate::{Agent, await_node, run, scratch};

/// The coordinator's folder is `fleet`, and each node's has its name.
struct Hosts {
    // In the order in which they must end.
    agents: BTreeMap<&'static str, (Agent, Ports)>,
    coordinator: Option<Running>,
    scratch: Scratch,
    ports: Ports,
    address: SocketAddr,
    certificate_life: &'static str,
}

impl Deref for Hosts {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.scratch
    }
}

impl Hosts {
    fn new() -> Self {
        let ports = Ports::claim();
        let address = ([127, 0, 0, 1], ports.first).into();
        let (agents, scratch) = (BTreeMap::new(), scratch());
        Self { agents, coordinator: None, scratch, ports, address, certificate_life: "90d" }
    }

    /// A coordinator, the node `edge`, and these workers.
    fn start(mut self, workers: &[&'static str]) -> Self {
        self.start_coordinator();
        self.join("edge", "--edge");
        for name in workers.iter() {
            self.join(name, "--worker");
        }
        self
    }

    fn spawn_coordinator(&self) -> Running {
        let (address, port) = (self.address.ip().to_string(), self.address.port().to_string());
        let flags = ["coordinator", "--state-dir", "fleet", "--address", &address, "--port", &port];
        let mut command = self.command(&flags);
        command.env("TIDEWALL_COORDINATOR_CERTIFICATE_LIFE", self.certificate_life);
        Running::start(command)
    }

    fn start_coordinator(&mut self) {
        let coordinator = self.coordinator.insert(self.spawn_coordinator());
        kit::until("the coordinator listens", || {
            assert!(!coordinator.has_ended(), "{:?}", coordinator.so_far());
            coordinator.so_far().stderr.contains("listening on")
        });
    }

    fn kill_coordinator(&mut self) {
        let coordinator = self.coordinator.take().unwrap();
        kit::signal(coordinator.pid(), Signal::SIGKILL);
        coordinator.wait();
    }

    fn token(&self, role: &str) -> String {
        run(self, &format!("token create {role}")).ok().stdout.trim().into()
    }

    fn join(&mut self, name: &'static str, role: &str) {
        let agent = Agent { process: None, state_dir: self.path(name) };
        self.agents.insert(name, (agent, Ports::claim()));
        self.start_agent(name, Some(&self.token(role)));
        await_node(self, name, "ready");
    }

    fn start_agent(&mut self, name: &str, token: Option<&str>) {
        let first = self.agents[name].1.first;
        let line = format!(
            "agent --state-dir {name} --name {name} --coordinator {} --port {first} \
             --http 127.0.0.1:{} --replica-ports {}-{} --cpu 4 --memory 4GiB",
            self.address,
            first + 1,
            first + 2,
            first + 19
        );
        let mut command = self.command(&line.split(' ').collect::<Vec<_>>());
        command.envs(token.map(|token| ("TIDEWALL_AGENT_TOKEN", token)));
        command.env("TIDEWALL_AGENT_RELOAD_INTERVAL", "0s");
        self.agents.get_mut(name).unwrap().0.process = Some(Running::start(command));
    }

    /// Its workloads run on.
    fn stop_agent(&mut self, name: &str) {
        self.agents.get_mut(name).unwrap().0.process = None;
    }

    fn agent_log(&self, name: &str) -> String {
        self.agents[name].0.process.as_ref().unwrap().so_far().stderr
    }

    fn membership(&self, name: &str) -> Value {
        files::disk::load(&self.path(name).join("membership.json")).unwrap().unwrap()
    }

    fn proxy(&self) -> SocketAddr {
        let (_, (_, ports)) = self.agents.iter().find(|(name, _)| name.ends_with("edge")).unwrap();
        ([127, 0, 0, 1], ports.first + 1).into()
    }

    #[track_caller]
    fn get(&self, service: &str, path: &str) -> http::Response {
        http::get(self.proxy(), &format!("{service}.test"), path).unwrap()
    }

    fn load(&self, service: &str) -> Load {
        Load::of(&[self.proxy()], &format!("{service}.test"), &[("POST", "/slow?50")])
    }

    /// The pid of every replica, and of HAProxy's worker, which each reload replaces.
    #[track_caller]
    fn pids(&self) -> BTreeMap<String, u64> {
        let status = self.converged();
        let replicas = items(&status["services"]).iter().flat_map(|it| items(&it["replicas"]));
        let worker = ("worker".into(), status["proxies"][0]["worker_pid"].as_u64().unwrap());
        replicas
            .map(|replica| (replica["id"].to_string(), crate::pid(replica)))
            .chain([worker])
            .collect()
    }

    /// Like [`kit::service`], with an artifact of its own.
    fn release(&self, name: &str, version: &str, more: &str) -> String {
        self.write("release/version", version);
        std::fs::copy(kit::workload(), self.path("release/workload")).unwrap();
        kit::service(name, version, more).replace(&format!("{:?}", kit::workload()), "\"release\"")
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        if let Some(coordinator) = self.coordinator.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("--- {:?}", coordinator.so_far());
        }
    }
}

//! A `tidewall dev` fleet, driven through the real command line.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;

use serde_json::Value;

use crate::http::{self, Response};
use crate::ports::Ports;
use crate::process::{Signal, is_running, signal};
use crate::run::{Run, Running, Scratch};
use crate::wait::{eventually, until};

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not an array"))
}

fn agent_variable(setting: &str, value: &str) -> (String, String) {
    (format!("TIDEWALL_AGENT_{}", setting.to_uppercase()), value.into())
}

pub struct Builder {
    scratch: Scratch,
    arguments: Vec<String>,
    env: Vec<(String, String)>,
    proxies: usize,
}

impl Builder {
    pub fn nodes(self, count: usize) -> Self {
        self.arguments(&["--nodes", &count.to_string()])
    }

    pub fn proxies(self, proxies: usize) -> Self {
        Self { proxies, ..self }.arguments(&["--proxies", &proxies.to_string()])
    }

    /// They are `coordinator-1` and so on.
    pub fn coordinators(mut self, count: usize, etcd: &crate::etcd::Cluster) -> Self {
        self.arguments.extend(etcd.arguments());
        self.arguments(&["--coordinators", &count.to_string()])
    }

    /// One proxy for each of these programs.
    pub fn haproxies(self, programs: &[PathBuf]) -> Self {
        let add = |builder: Self, program: &PathBuf| {
            builder.arguments(&["--haproxy", program.to_str().unwrap()])
        };
        programs.iter().fold(self.proxies(programs.len()), add)
    }

    pub fn arguments(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|argument| (*argument).to_owned()));
        self
    }

    /// A setting for every agent.
    pub fn agents(mut self, setting: &str, value: &str) -> Self {
        self.env.push(agent_variable(setting, value));
        self
    }

    /// A variable for every daemon.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// A setting for the coordinator.
    pub fn coordinator(mut self, setting: &str, value: &str) -> Self {
        self.env.push((format!("TIDEWALL_COORDINATOR_{}", setting.to_uppercase()), value.into()));
        self
    }

    pub fn start(self) -> DevFleet {
        let ports = Ports::claim();
        let Self { scratch, mut arguments, env, proxies } =
            self.arguments(&["--port", &ports.first.to_string()]);
        arguments.splice(..0, ["dev", "--dir", "fleet"].map(String::from));
        let mut fleet = DevFleet { dev: None, scratch, arguments, env, proxies, ports };
        fleet.resume();
        fleet
    }
}

pub struct DevFleet {
    // First, so that the fleet stops before its folder goes.
    dev: Option<Running>,
    scratch: Scratch,
    arguments: Vec<String>,
    env: Vec<(String, String)>,
    proxies: usize,
    pub ports: Ports,
}

impl Deref for DevFleet {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.scratch
    }
}

impl DevFleet {
    pub fn builder(binary: impl Into<PathBuf>) -> Builder {
        Builder {
            scratch: Scratch::new(binary),
            arguments: Vec::new(),
            env: Vec::new(),
            proxies: 1,
        }
    }

    pub fn resume(&mut self) {
        let mut command =
            self.command(&self.arguments.iter().map(String::as_str).collect::<Vec<_>>());
        command.envs(self.env.clone());
        let dev = self.dev.insert(Running::start(command));
        eventually("the fleet is ready", || {
            assert!(!dev.has_ended(), "{:?}", dev.so_far());
            let output = dev.so_far();
            if output.stdout.lines().any(|line| line.starts_with("ready")) {
                Ok(())
            } else {
                Err(output)
            }
        });
    }

    /// From the next [`Self::resume`] on.
    pub fn set_agents(&mut self, setting: &str, value: &str) {
        self.env.push(agent_variable(setting, value));
    }

    pub fn stop(&mut self, with: Signal) -> Run {
        let dev = self.dev.take().expect("the fleet is running");
        signal(dev.pid(), with);
        dev.wait()
    }

    pub fn dev_pid(&self) -> u64 {
        self.dev.as_ref().expect("the fleet is running").pid()
    }

    pub fn proxy(&self, index: usize) -> SocketAddr {
        SocketAddr::from(([127, 0, 0, 1], self.ports.first + index as u16))
    }

    pub fn proxies(&self) -> Vec<SocketAddr> {
        (0..self.proxies).map(|index| self.proxy(index)).collect()
    }

    /// Through the first proxy.
    #[track_caller]
    pub fn get(&self, host: &str, path: &str) -> Response {
        http::get(self.proxy(0), host, path).unwrap()
    }

    pub fn replicas_in(status: &Value, service: &str) -> Vec<Value> {
        let service = items(&status["services"]).iter().find(|found| found["name"] == service);
        service.map(|service| items(&service["replicas"]).to_vec()).unwrap_or_default()
    }

    #[track_caller]
    pub fn reloads(&self) -> Vec<u64> {
        items(&self.status()["proxies"])
            .iter()
            .map(|proxy| proxy["reloads"].as_u64().unwrap())
            .collect()
    }

    /// The pid of every replica, by its id, and of every HAProxy master and worker.
    #[track_caller]
    pub fn workload_pids(&self) -> BTreeMap<String, u64> {
        let status = self.converged();
        let replicas =
            items(&status["services"]).iter().flat_map(|service| items(&service["replicas"]));
        let replicas = replicas.map(|replica| (replica["id"].to_string(), &replica["pid"]));
        let proxies = items(&status["proxies"]).iter().flat_map(|proxy| {
            ["master_pid", "worker_pid"]
                .map(|key| (format!("{} {key}", proxy["name"]), &proxy[key]))
        });
        replicas.chain(proxies).map(|(name, pid)| (name, pid.as_u64().unwrap())).collect()
    }

    pub fn daemons(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("fleet")).unwrap().map(Result::unwrap);
        entries
            .filter(|entry| entry.path().is_dir())
            .map(|entry| entry.file_name().into_string().unwrap())
            .collect()
    }

    #[track_caller]
    pub fn daemon_pid(&self, name: &str) -> u64 {
        eventually("the daemon runs", || {
            let pid = fs::read_to_string(self.path(format!("fleet/{name}/pid")))
                .map_err(|error| error.to_string())?;
            pid.trim().parse().ok().filter(|pid| is_running(*pid)).ok_or(pid)
        })
    }

    /// SIGKILL for all of them at once. Returns when `dev` has started each again.
    pub fn kill_daemons(&self, names: &[impl AsRef<str>]) {
        let pids: Vec<_> = names.iter().map(|name| self.daemon_pid(name.as_ref())).collect();
        for pid in &pids {
            signal(*pid, Signal::SIGKILL);
        }
        for (name, old) in names.iter().zip(pids) {
            until("the daemon is back", || self.daemon_pid(name.as_ref()) != old);
        }
    }

    pub fn proxy_dir(&self, index: usize) -> PathBuf {
        self.path(format!("fleet/edge-{}/proxy", index + 1))
    }
}

/// For whichever fleet has its client's settings in `fleet/client.toml`.
impl Scratch {
    pub fn start_apply(&self, fleet_file: &str) -> Running {
        let name = format!("{}.toml", shared::base::digest::Digest::of(fleet_file).short());
        self.write(&name, fleet_file);
        self.spawn(&["apply", &name, "--yes"])
    }

    #[track_caller]
    pub fn apply(&self, fleet_file: &str) -> Run {
        self.start_apply(fleet_file).wait()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run(&["status", "--json"]).ok().json()
    }

    #[track_caller]
    pub fn status_once(&self, what: &str, is_met: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let run = self.run(&["status", "--json"]);
            if run.code == Some(0) && is_met(&run.json()) { Ok(run.json()) } else { Err(run) }
        })
    }

    /// Waits until there is one.
    #[track_caller]
    pub fn leader(&self) -> String {
        let status = self.status_once("a coordinator leads", |status| status["leader"].is_string());
        status["leader"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn converged(&self) -> Value {
        self.status_once("the fleet has converged", |status| status["converged"] == true)
    }

    #[track_caller]
    pub fn replicas(&self, service: &str) -> Vec<Value> {
        DevFleet::replicas_in(&self.status(), service)
    }
}

impl Drop for DevFleet {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for name in self.daemons() {
            let log = fs::read_to_string(self.path(format!("fleet/{name}/output.log")))
                .unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {name}\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
        }
    }
}

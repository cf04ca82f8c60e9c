//! A coordinator whose `command` provider hands each call to the test, which runs real agents for
//! its instances and can make any call go wrong.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Deref;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use kit::{Load, Ports, Running, Scratch, Signal, eventually, items, until};
use serde_json::{Value, json};

use crate::{Agent, await_node, run, scratch, text};

const RELAY: &str = r#"
read -r call || exit 1
exec 3<>/dev/tcp/127.0.0.1/$1
echo "$call" >&3
read -r code answer <&3 || exit 1
if [ "$code" = 0 ]; then echo "$answer"; else echo "$answer" >&2; exit "$code"; fi
"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Fails,
    Hangs,
    /// The call takes effect, and then hangs.
    LosesItsAnswer,
}

struct Instance {
    agent: Option<Agent>,
    ports: Ports,
    is_attached: bool,
}

pub struct Cloud {
    fleet: Arc<Scratch>,
    coordinator: SocketAddr,
    token: String,
    instances: BTreeMap<String, Instance>,
    desired: usize,
    /// By action.
    pub faults: BTreeMap<&'static str, Fault>,
    /// Whether an instance starts its agent.
    pub boots: bool,
    pub shares_host: bool,
    /// Each but `refresh`, as `ACTION INSTANCE`.
    pub calls: Vec<String>,
    pub launched: usize,
    pub most_instances: usize,
    /// The instances that still ran a replica when they were to be terminated.
    cut_short: Vec<String>,
    unanswered: Vec<TcpStream>,
    is_closed: bool,
}

impl Cloud {
    pub fn names(&self) -> Vec<String> {
        self.instances.keys().cloned().collect()
    }

    /// A replica's working folder is in its agent's.
    pub fn runs_a_replica(&self, name: &str) -> bool {
        let dir = self.fleet.path(name);
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let mut folders = processes.filter_map(|it| it.path().join("cwd").read_link().ok());
        folders.any(|folder| folder.starts_with(&dir))
    }

    fn agent(&self, name: &str, token: &str, ports: &Ports) -> Command {
        let first = ports.first;
        let mut command = self.fleet.command(&["agent", "--state-dir", name, "--name", name]);
        command.args(["--coordinator", &self.coordinator.to_string(), "--token", token]);
        command.args(["--cpu", "4", "--memory", "4GiB", "--port", &first.to_string()]);
        command.args(["--replica-ports", &format!("{}-{}", first + 2, first + 19)]);
        command.env("TIDEWALL_AGENT_SHARES_HOST", self.shares_host.to_string());
        command
    }

    /// Launches what is missing.
    pub fn settle(&mut self) {
        while self.instances.values().filter(|it| it.is_attached).count() < self.desired {
            self.launched += 1;
            let instance = Instance { agent: None, ports: Ports::claim(), is_attached: true };
            self.instances.insert(format!("vm-{}", self.launched), instance);
        }
        self.most_instances = self.most_instances.max(self.instances.len());
        for name in self.names() {
            if self.boots && self.instances[&name].agent.is_none() {
                let command = self.agent(&name, &self.token, &self.instances[&name].ports);
                let agent = Agent::start(&self.fleet, &name, command);
                self.instances.get_mut(&name).unwrap().agent = Some(agent);
            }
        }
    }

    fn carry_out(&mut self, call: &Value) {
        let name = call["instance"].as_str().unwrap_or_default();
        match (text(&call["action"]), self.instances.get_mut(name)) {
            ("resize", _) => self.desired = call["desired"].as_u64().unwrap() as usize,
            ("detach", Some(instance)) => instance.is_attached = false,
            ("attach", Some(instance)) if !instance.is_attached => {
                instance.is_attached = true;
                self.desired += 1;
            }
            ("terminate", Some(instance)) => {
                self.desired -= usize::from(instance.is_attached && call["shrink"] == true);
                self.instances.remove(name);
            }
            _ => {}
        }
        self.settle();
    }

    fn inventory(&self) -> Value {
        let describe = |(name, instance): (&String, &Instance)| {
            let state = if instance.is_attached { "attached" } else { "detached" };
            json!({ "id": name, "name": name, "state": state })
        };
        let instances: Vec<_> = self.instances.iter().map(describe).collect();
        json!({ "desired": self.desired, "instances": instances })
    }

    fn answer(&mut self, call: &Value, mut stream: TcpStream) {
        let (action, name) = (text(&call["action"]), call["instance"].as_str().unwrap_or_default());
        if action != "refresh" {
            self.calls.push(format!("{action} {name}").trim().into());
        }
        if action == "terminate" && self.runs_a_replica(name) {
            self.cut_short.push(name.into());
        }
        let fault = self.faults.get(action).copied();
        if fault.is_none_or(|fault| fault == Fault::LosesItsAnswer) {
            self.carry_out(call);
        }
        // The caller may have been killed.
        let _ = match fault {
            None => writeln!(stream, "0 {}", self.inventory()),
            Some(Fault::Fails) => writeln!(stream, "7 the cloud is out of order"),
            Some(_) => return self.unanswered.push(stream),
        };
    }
}

fn lock(cloud: &Mutex<Cloud>) -> MutexGuard<'_, Cloud> {
    cloud.lock().unwrap_or_else(PoisonError::into_inner)
}

fn serve(listener: &TcpListener, cloud: &Mutex<Cloud>) {
    for stream in listener.incoming().flatten() {
        let mut line = String::new();
        let _ = BufReader::new(&stream).read_line(&mut line);
        let mut cloud = lock(cloud);
        if cloud.is_closed {
            return;
        } else if let Ok(call) = serde_json::from_str(&line) {
            cloud.answer(&call, stream);
        }
    }
}

/// One edge, and the group `pool` of the workers `vm-1`….
pub struct Site {
    coordinator: Option<Running>,
    edge: Option<Agent>,
    cloud: Arc<Mutex<Cloud>>,
    server: Option<(SocketAddr, JoinHandle<()>)>,
    fleet: Arc<Scratch>,
    ports: [Ports; 2],
}

impl Deref for Site {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.fleet
    }
}

impl Site {
    pub fn start(workers: usize, provider_timeout: &str) -> Self {
        let (fleet, ports) = (Arc::new(scratch()), [Ports::claim(), Ports::claim()]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, port) = (listener.local_addr().unwrap(), ports[0].first);
        let relay = fleet.write("relay.sh", RELAY);
        fleet.write(
            "coordinator.toml",
            format!(
                "state_dir = \"fleet\"\nport = {port}\nprovider_timeout = {provider_timeout:?}\n\
                 [groups.pool]\nprovider = \"command\"\ncommand = [\"bash\", {relay:?}, \"{}\"]\n",
                address.port()
            ),
        );
        let cloud = Arc::new(Mutex::new(Cloud {
            fleet: fleet.clone(),
            coordinator: SocketAddr::from(([127, 0, 0, 1], port)),
            token: String::new(),
            instances: BTreeMap::new(),
            desired: 0,
            faults: BTreeMap::new(),
            boots: true,
            shares_host: true,
            calls: Vec::new(),
            launched: 0,
            most_instances: 0,
            cut_short: Vec::new(),
            unanswered: Vec::new(),
            is_closed: false,
        }));
        let served = cloud.clone();
        let server = Some((address, thread::spawn(move || serve(&listener, &served))));
        let mut site = Self { coordinator: None, edge: None, cloud, server, fleet, ports };
        site.start_coordinator();

        let token = |flags| run(&site, &format!("token create {flags}")).ok().stdout;
        let (for_edge, for_workers) = (token("--edge"), token("--group pool"));
        let mut command = site.cloud().agent("edge-1", for_edge.trim(), &site.ports[1]);
        command.args(["--http", &site.proxy().to_string()]);
        command.env("TIDEWALL_AGENT_RELOAD_INTERVAL", "0s");
        site.edge = Some(Agent::start(&site, "edge-1", command));
        site.cloud().token = for_workers.trim().into();
        site.add_workers(workers);
        await_node(&site, "edge-1", "ready");
        site
    }

    /// Behind the coordinator's back. Returns once it has matched them to their nodes.
    pub fn add_workers(&self, count: usize) {
        let mut cloud = self.cloud();
        cloud.desired += count;
        cloud.settle();
        drop(cloud);
        self.settled();
    }

    fn start_coordinator(&mut self) {
        self.coordinator = Some(self.spawn(&["coordinator", "--settings", "coordinator.toml"]));
        self.status_once("the coordinator answers", |_| true);
    }

    /// SIGKILL. `meanwhile` runs before it is started again.
    pub fn kill_coordinator(&mut self, meanwhile: impl FnOnce(&mut Cloud)) {
        let coordinator = self.coordinator.take().unwrap();
        kit::signal(coordinator.pid(), Signal::SIGKILL);
        coordinator.wait();
        meanwhile(&mut self.cloud());
        self.cloud().unanswered.clear();
        self.start_coordinator();
    }

    pub fn cloud(&self) -> MutexGuard<'_, Cloud> {
        lock(&self.cloud)
    }

    fn proxy(&self) -> SocketAddr {
        SocketAddr::from(([127, 0, 0, 1], self.ports[1].first + 1))
    }

    pub fn load(&self) -> Load {
        Load::mixed(&[self.proxy()], "web.test", "/slow?100")
    }

    /// Waits until the provider has had this call so many times.
    #[track_caller]
    pub fn await_calls(&self, call: &str, count: usize) {
        until(call, || self.cloud().calls.iter().filter(|it| *it == call).count() >= count);
    }

    /// Waits until the workers in service are the instances, all attached, and returns their names.
    #[track_caller]
    pub fn settled(&self) -> Vec<String> {
        let names = eventually("nodes and instances agree", || {
            let status = self.status();
            let workers = items(&status["nodes"]).iter().filter(|node| node["group"] == "pool");
            let serves = |node: &Value| {
                node["state"] == "ready"
                    && node["upkeep_state"] == "dont_want_delete"
                    && node["instance"] == node["name"]
            };
            let cloud = self.cloud();
            let agrees = status["converged"] == true
                && workers.clone().all(serves)
                && workers.map(|node| text(&node["name"])).eq(cloud.names())
                && cloud.instances.len() == cloud.desired
                && cloud.instances.values().all(|instance| instance.is_attached);
            if agrees { Ok(cloud.names()) } else { Err((status.to_string(), cloud.inventory())) }
        });
        assert_eq!(self.cloud().cut_short, [""; 0], "terminated while a replica ran");
        names
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(coordinator) = self.coordinator.take().filter(|_| thread::panicking()) {
            eprintln!("--- {:?}\n--- calls: {:?}", coordinator.so_far(), self.cloud().calls);
        }
        self.cloud().is_closed = true;
        if let Some((address, server)) = self.server.take() {
            drop(TcpStream::connect(address));
            let _ = server.join();
        }
        self.cloud().instances.clear();
    }
}

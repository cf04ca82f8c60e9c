//! Nomad behind Traefik, tuned to be as quick as it can be without failing a request. Neither can
//! reach a network, and their look-ups of cloud metadata and updates are off as well.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::Command;

use kit::{Running, Scratch, Signal, eventually, items};
use serde_json::{Value, json};

use super::{NODES, Orchestrator};
use crate::process;

const SECOND: u64 = 1_000_000_000;
const API: &str = "127.0.0.1:4646";
const PROXY: &str = "127.0.0.1:8000";

pub struct Nomad {
    _traefik: Running,
    /// The server is first.
    agents: Vec<Agent>,
    nodes: Vec<String>,
    _scratch: Scratch,
}

/// The first process of a PID namespace, so its tasks and their mounts end with it.
struct Agent(Running);

impl Agent {
    fn pid(&self) -> u64 {
        process::children(self.0.pid())[0]
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        process::children(self.0.pid())
            .into_iter()
            .for_each(|pid| kit::signal(pid, Signal::SIGKILL));
    }
}

fn program(name: &str) -> std::path::PathBuf {
    kit::repository().join("target/peers/bin").join(name)
}

/// As HTTP/1.0, so that the answer is not in chunks.
fn call(route: &str, body: &Value) -> Result<Value, String> {
    let (body, mut answer) = (body.to_string(), String::new());
    let mut exchange = || {
        let mut stream = kit::http::connect(API.parse().unwrap())?;
        let request = format!("{route} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)
    };
    exchange().map_err(|error| error.to_string())?;
    let body = answer.split_once("\r\n\r\n").filter(|(head, _)| head.contains(" 200 "));
    body.and_then(|(_, body)| serde_json::from_str(body).ok()).ok_or(answer)
}

fn get(path: &str) -> Value {
    call(&format!("GET {path}"), &Value::Null).unwrap()
}

fn poll(mut holds: impl FnMut() -> bool) {
    crate::times::poll(|| {
        // An answer costs Nomad more than one from a proxy does.
        std::thread::sleep(std::time::Duration::from_millis(10));
        holds()
    });
}

fn is_live(allocation: &Value) -> bool {
    allocation["ClientStatus"] == "running" || allocation["ClientStatus"] == "pending"
}

fn start_agent(scratch: &Scratch, number: usize) -> Agent {
    let port = 4646 + 10 * number;
    let mut settings = json!({
        "name": format!("agent-{number}"),
        "data_dir": scratch.path(format!("agent-{number}")),
        "bind_addr": "127.0.0.1",
        "advertise": { "http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1" },
        "ports": { "http": port, "rpc": port + 1, "serf": port + 2 },
        "disable_update_check": true,
        "log_level": "WARN",
        "limits": { "http_max_conns_per_client": 0 },
        "consul": { "auto_advertise": false, "server_auto_join": false, "client_auto_join": false },
    });
    if number == 0 {
        settings["server"] = json!({ "enabled": true, "bootstrap_expect": 1 });
    } else {
        settings["plugin"] = json!({ "raw_exec": { "config": { "enabled": true } } });
        settings["client"] = json!({
            "enabled": true,
            "servers": ["127.0.0.1:4647"],
            "network_interface": "lo",
            "cpu_total_compute": 4000,
            "min_dynamic_port": 20_000 + 1000 * number,
            "max_dynamic_port": 20_999 + 1000 * number,
            "options": {
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
                "driver.allowlist": "raw_exec",
            },
        });
    }
    let settings = scratch.write(&format!("agent-{number}.json"), settings.to_string());
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]).arg(program("nomad"));
    command.args(["agent", "-config"]).arg(settings).env("CHECKPOINT_DISABLE", "1");
    Agent(Running::start(command))
}

impl Nomad {
    pub fn start() -> Self {
        let scratch = Scratch::new(program("nomad"));
        let agents: Vec<_> = (0..=NODES).map(|number| start_agent(&scratch, number)).collect();
        let nodes = eventually("Nomad's clients are ready", || {
            let nodes = call("GET /v1/nodes", &Value::Null).unwrap_or(json!([]));
            let ready = items(&nodes).iter().filter(|node| node["Status"] == "ready");
            let ids: Vec<_> = ready.map(|node| node["ID"].as_str().unwrap().to_owned()).collect();
            let logs = || agents.iter().map(|agent| agent.0.so_far()).collect::<Vec<_>>();
            if ids.len() == NODES { Ok(ids) } else { Err(logs()) }
        });
        let mut traefik = Command::new(program("traefik"));
        traefik.args([
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            "--providers.providersThrottleDuration=1ms",
            "--providers.nomad.watch=true",
            &format!("--providers.nomad.endpoint.address=http://{API}"),
            &format!("--entryPoints.web.address={PROXY}"),
        ]);
        let _traefik = Running::start(traefik);
        eventually("Traefik answers", || kit::http::get(PROXY.parse().unwrap(), "none.test", "/"));
        Self { _traefik, agents, nodes, _scratch: scratch }
    }
}

impl Orchestrator for Nomad {
    fn proxy(&self) -> SocketAddr {
        PROXY.parse().unwrap()
    }

    fn submit(&mut self, name: &str, version: &str, replicas: usize) {
        let one_at_a_time =
            json!({ "MaxParallel": 1, "MinHealthyTime": 0, "HealthCheck": "checks" });
        let group = json!({
            "Name": name,
            "Count": replicas,
            "Update": one_at_a_time,
            "Migrate": one_at_a_time,
            // Nomad cannot see requests in flight, so it waits for twice the longest.
            "ShutdownDelay": 2 * SECOND,
            "EphemeralDisk": { "SizeMB": 10 },
            "Networks": [{ "DynamicPorts": [{ "Label": "http" }] }],
            "Services": [{
                "Name": name,
                "Provider": "nomad",
                "PortLabel": "http",
                "Tags": [
                    format!("traefik.http.routers.{name}.rule=Host(`{name}.test`)"),
                    format!("traefik.http.routers.{name}.middlewares={name}"),
                    format!("traefik.http.middlewares.{name}.retry.attempts=3"),
                ],
                "Checks": [{ "Type": "http", "Path": "/healthz", "Interval": SECOND, "Timeout": SECOND }],
            }],
            "Tasks": [{
                "Name": name,
                "Driver": "raw_exec",
                "Config": { "command": kit::workload() },
                "Env": {
                    "HOST": "127.0.0.1",
                    "PORT": "${NOMAD_PORT_http}",
                    "VERSION": version,
                    "TIDEWALL_SERVICE": name,
                    "TIDEWALL_SLOT": "${NOMAD_ALLOC_INDEX}",
                },
                "Resources": { "CPU": 10, "MemoryMB": 64 },
                "LogConfig": { "MaxFiles": 2, "MaxFileSizeMB": 4 },
            }],
        });
        let spread = json!([{ "Attribute": "${node.unique.id}", "Weight": 100 }]);
        let job =
            json!({ "ID": name, "Type": "service", "Spreads": spread, "TaskGroups": [group] });
        call("PUT /v1/jobs", &json!({ "Job": job })).unwrap();
    }

    fn await_rollout(&self, name: &str) {
        let version = get(&format!("/v1/job/{name}"))["Version"].take();
        poll(|| {
            let allocations = get(&format!("/v1/job/{name}/allocations"));
            let live = || items(&allocations).iter().filter(|it| is_live(it));
            let is_done = |it: &Value| {
                it["JobVersion"] == version && it["DeploymentStatus"]["Healthy"] == true
            };
            live().count() > 0 && live().all(is_done)
        });
    }

    fn remove(&self, name: &str) {
        call(&format!("DELETE /v1/job/{name}?no_shutdown_delay=true"), &Value::Null).unwrap();
        poll(|| !items(&get(&format!("/v1/job/{name}/allocations"))).iter().any(is_live));
    }

    fn drain(&self, node: usize) {
        let (path, rule) =
            (format!("/v1/node/{}", self.nodes[node]), json!({ "Deadline": 300 * SECOND }));
        let live =
            || items(&get(&format!("{path}/allocations"))).iter().filter(|it| is_live(it)).count();
        assert_eq!(live(), 2, "the replicas are not spread evenly");
        call(&format!("POST {path}/drain"), &json!({ "DrainSpec": rule })).unwrap();
        poll(|| live() == 0);
    }

    fn uncordon(&self, node: usize) {
        let end = json!({ "DrainSpec": null, "MarkEligible": true });
        call(&format!("POST /v1/node/{}/drain", self.nodes[node]), &end).unwrap();
    }

    fn daemons(&self) -> Vec<u64> {
        self.agents.iter().map(Agent::pid).collect()
    }
}

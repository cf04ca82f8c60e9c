//! From the released commit to this one, a daemon at a time and under load.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use kit::tls::{TestCa, leaf};
use kit::{Load, Ports, Running, Scratch, http, items, service};
use serde_json::{Value, json};

use crate::{Agent, BINARY, await_node, each, finish, node, run};

mod image_volumes;

/// In the order of their upgrade. The last has a local proxy, which counts as an edge does.
const NODES: [&str; 4] = ["node-1", "edge-1", "edge-2", "node-2"];
const NOTICE: &str = "tidewall proxy upgrade";

/// The test runs each daemon itself, since `dev` can start only its own program.
struct Fleet {
    // First, so that they end before their folder goes.
    agents: BTreeMap<&'static str, (Agent, Ports)>,
    coordinator: Option<Running>,
    /// Its `binary` is the version of the command line, and of each daemon that is started.
    cli: Scratch,
    ports: Ports,
    ca: Arc<TestCa>,
}

fn released() -> Option<PathBuf> {
    let binary = kit::repository().join("target/released/tidewall");
    if !binary.exists() {
        kit::skip("the released binary, which `make released` builds");
    }
    binary.exists().then_some(binary)
}

const HTTP: u16 = 1;
const HTTPS: u16 = 5;

impl Fleet {
    fn start(binary: PathBuf, haproxy: &Path) -> Self {
        let (cli, ports, ca) = (Scratch::new(binary), Ports::claim(), TestCa::quick());
        let mut fleet = Self { agents: BTreeMap::new(), coordinator: None, cli, ports, ca };
        fleet.restart_coordinator();
        for name in NODES {
            let edge = name.strip_prefix("edge-").map(|it| it.parse::<u16>().unwrap() - 1);
            let role = if edge.is_some() { "--edge" } else { "--worker" };
            let (token, ports) = (fleet.cli.run(&["token", "create", role]).ok(), Ports::claim());
            let mut settings = json!({
                "name": name,
                "state_dir": name,
                "coordinator": fleet.address(0).to_string(),
                "token": token.stdout.trim(),
                "port": ports.first,
                "replica_ports": format!("{}-{}", ports.first + 1, ports.first + 19),
                "haproxy": haproxy,
                "reload_interval": "0s",
            });
            if let Some(index) = edge {
                settings["http"] = fleet.address(HTTP + index).to_string().into();
                settings["loopback_offset"] = index.into();
            }
            fleet.cli.write(&format!("{name}.toml"), toml::to_string(&settings).unwrap());
            let agent = Agent::start(&fleet.cli, name, fleet.agent_command(name));
            fleet.agents.insert(name, (agent, ports));
            await_node(&fleet.cli, name, "ready");
        }
        fleet.await_calm();
        fleet
    }

    fn address(&self, offset: u16) -> SocketAddr {
        ([127, 0, 0, 1], self.ports.first + offset).into()
    }

    fn edges(&self, offset: u16) -> [SocketAddr; 2] {
        [offset, offset + 1].map(|offset| self.address(offset))
    }

    fn agent_command(&self, name: &str) -> Command {
        self.cli.command(&["agent", "--settings", &format!("{name}.toml")])
    }

    fn restart_coordinator(&mut self) {
        self.coordinator = None;
        let port = self.ports.first.to_string();
        let arguments = ["coordinator", "--state-dir", "fleet", "--port", &port];
        self.coordinator = Some(self.cli.spawn(&arguments));
        self.await_calm();
    }

    fn restart_agent(&mut self, name: &'static str) {
        let command = self.agent_command(name);
        let (agent, _) = self.agents.get_mut(name).unwrap();
        agent.process = None;
        // Or what the old one last reported could pass for the new one's.
        self.cli.status_once("the agent is missed", |it| node(it, name)["problem"].is_string());
        agent.process = Some(Running::start(command));
        self.await_calm();
    }

    #[track_caller]
    fn await_calm(&self) {
        self.cli.status_once("every node answers, and every proxy is in sync", |status| {
            status["converged"] == true
                && items(&status["nodes"]).iter().all(|node| node["problem"].is_null())
                && items(&status["proxies"]).iter().all(|proxy| proxy["in_sync"] == true)
        });
    }

    /// The version is in the services, in a route and in the certificate, which is returned.
    fn write_file(&self, version: &str, more: &str) -> String {
        let certificate = self.ca.issue(&["secure.test", &format!("{version}.test")]);
        self.cli.write("site.pem", &certificate);
        let routes = format!(
            "route = [\"web.test\", {{ host = \"secure.test\", tls = true }}, \"{version}.test\"]"
        );
        let file = [
            "[fleet]\nlost_after = \"10m\"\n".into(),
            format!("[proxy]\nhttps = {}\n", self.ports.first + HTTPS),
            "certificates = [\"site.pem\"]\ntimeouts.keep_alive = \"20m\"\n".into(),
            service("api", version, "route = []\nreplicas = 2"),
            service("web", version, &format!("{routes}\nreplicas = \"global\"\nuses = [\"api\"]")),
            format!("{more}\n[job.report]\nuses = [\"api\"]\n"),
            format!("command = [\"sh\", \"-c\", {:?}]\n", self.await_removal("hold")),
        ];
        self.cli.write("fleet.toml", file.concat());
        certificate
    }

    fn await_removal(&self, file: &str) -> String {
        format!("while [ -e {} ]; do sleep 0.1; done", self.cli.path(file).display())
    }

    #[track_caller]
    fn deploy(&self, version: &str) {
        let certificate = leaf(&self.write_file(version, ""));
        run(&self.cli, "apply --yes").ok();
        self.await_calm();
        for (plain, secure) in self.edges(HTTP).into_iter().zip(self.edges(HTTPS)) {
            for path in ["/", "/call?API/"] {
                let answer = http::get(plain, &format!("{version}.test"), path).unwrap();
                assert_eq!((answer.status, answer.word(0)), (200, version));
            }
            assert_eq!(self.ca.connect(secure, "secure.test").unwrap().1, certificate);
        }
    }

    /// As with `docker run -p`, which the release took for the replica's own.
    fn deploy_with_a_lent_port(&self) -> TcpListener {
        let note = self.cli.path("port");
        let script =
            format!("echo $PORT >{0}.new; mv {0}.new {0}; exec sleep 3600", note.display());
        self.cli.write("fleet.toml", format!("[service.lent]\ncommand = ['sh', '-c', '{script}']"));
        let apply = self.cli.spawn(&["apply", "--yes"]);
        kit::until("the replica has a port", || note.exists());
        let port = std::fs::read_to_string(note).unwrap();
        let listener = TcpListener::bind(format!("127.0.0.1:{}", port.trim())).unwrap();
        apply.wait().ok();
        listener
    }

    /// One key of each proxy.
    fn proxies(&self, key: &str) -> Vec<u64> {
        let status = self.cli.status();
        items(&status["proxies"]).iter().map(|proxy| proxy[key].as_u64().unwrap()).collect()
    }

    fn replica_pids(&self) -> Vec<u64> {
        ["api", "web", "lent"]
            .iter()
            .flat_map(|it| self.cli.replicas(it))
            .map(|it| crate::pid(&it))
            .collect()
    }

    fn is_upgrade_due(&self) -> bool {
        self.cli.status()["warnings"].to_string().contains(NOTICE)
    }

    fn runs(&self) -> Value {
        run(&self.cli, "job runs report --json").ok().json()["runs"].take()
    }

    /// A client that is left on a worker of the new format must still be served.
    fn abort_an_upgrade(&self) {
        let before = self.proxies("reloads")[0];
        let silent = crate::Paused::new(self.agents["edge-2"].0.process.as_ref().unwrap().pid());
        let upgrade = self.cli.spawn(&["proxy", "upgrade", "--yes"]);
        kit::until("edge-1 has the new format", || self.proxies("reloads")[0] > before);
        let mut idle = http::Connection::open(self.address(HTTP)).unwrap();
        assert_eq!(idle.request("POST", "web.test", "/", "x").unwrap().status, 200);

        let id = self.cli.status()["operations"][0]["id"].to_string();
        let abort = self.cli.spawn(&["op", "abort", &id, "--yes"]);
        kit::until("edge-1 has gone back", || self.proxies("reloads")[0] > before + 1);
        assert_eq!(idle.request("POST", "web.test", "/", "x").unwrap().status, 200);
        drop(silent);
        upgrade.wait().exits(1);
        abort.wait();
        self.await_calm();
        assert!(self.is_upgrade_due());
    }

    #[track_caller]
    fn assert_needs_newer_agents(&self, line: &str) {
        let plan = run(&self.cli, &format!("{line} --yes --json")).exits(1).json();
        assert!(each(&plan["blockers"], "code").contains(&"agent_too_old"), "{plan:#}");
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if let Some(coordinator) = self.coordinator.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("--- {:?}", coordinator.so_far());
        }
    }
}

#[test]
fn a_released_fleet_is_upgraded_with_no_failed_request_and_reloads_only_when_told_to() {
    let Some(released) = released() else { return };
    let Some(haproxy) = kit::haproxy::branch("2.6") else { return };
    let mut fleet = Fleet::start(released, &haproxy);
    fleet.deploy("v1");
    let _lender = fleet.deploy_with_a_lent_port();
    let hold = fleet.cli.write("hold", "");
    let follower = fleet.cli.spawn(&["run", "report"]);
    kit::until("the job runs", || each(&fleet.runs(), "state") == ["running"]);
    drop(follower);

    let requests = [("GET", "/"), ("POST", "/call?API/"), ("POST", "/call?API/slow?200")];
    let loads = [
        Load::of(&fleet.edges(HTTP), "web.test", &requests),
        Load::over_tls(&fleet.edges(HTTPS), "secure.test", &fleet.ca),
    ];
    let (workers, reloads) = (fleet.proxies("worker_pid"), fleet.proxies("reloads"));
    assert_eq!(workers.len(), NODES.len());
    let assert_no_reload = |fleet: &Fleet| {
        assert_eq!((&fleet.proxies("worker_pid"), &fleet.proxies("reloads")), (&workers, &reloads));
    };

    fleet.cli.binary = BINARY.into();
    for (step, daemon) in ["coordinator"].into_iter().chain(NODES).enumerate() {
        let pids = fleet.replica_pids();
        match daemon {
            "coordinator" => fleet.restart_coordinator(),
            name => fleet.restart_agent(name),
        }
        for load in loads.iter() {
            load.await_more(10);
        }
        assert_eq!(fleet.replica_pids(), pids, "after the upgrade of {daemon}");
        assert_no_reload(&fleet);

        fleet.write_file("unused", "stop_signal = \"SIGINT\"");
        if step < NODES.len() {
            fleet.assert_needs_newer_agents("apply");
            fleet.assert_needs_newer_agents("proxy upgrade");
        } else {
            run(&fleet.cli, "plan").ok();
        }
        // With no agent upgraded, with one of each role, and with all.
        if step % 2 == 0 {
            fleet.deploy(&format!("v{}", step + 2));
            assert_no_reload(&fleet);
        }
    }

    std::fs::remove_file(hold).unwrap();
    kit::until("the run that began before has ended", || fleet.runs()[0]["state"] != "running");
    run(&fleet.cli, "run report").ok();
    assert_eq!(each(&fleet.runs(), "state"), ["succeeded"; 2]);
    assert_no_reload(&fleet);

    assert!(fleet.is_upgrade_due());
    fleet.abort_an_upgrade();
    let (pids, reloads) = (fleet.replica_pids(), fleet.proxies("reloads"));
    run(&fleet.cli, "proxy upgrade --yes").ok();
    fleet.await_calm();
    assert!(!fleet.is_upgrade_due());
    assert_eq!(fleet.replica_pids(), pids);
    fleet.deploy("v7");
    let once_more: Vec<_> = reloads.iter().map(|count| count + 1).collect();
    assert_eq!(fleet.proxies("reloads"), once_more);
    for load in loads {
        finish(load);
    }
}

//! Each daemon on a host of its own, in a network that the test can cut.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use kit::network::Network;
use kit::{Load, Running, Scratch, haproxy, http, is_running, items, service, until};
use serde_json::Value;

use crate::{Agent, Paused, await_node, each, homes, pid, run, scratch, text};

const COORDINATOR: usize = 0;
/// `node-1` to `node-3` are on the hosts 1 to 3.
const EDGE: usize = 4;
const PROXY: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 8080);

struct Site<'a> {
    network: &'a Network,
    fleet: &'a Scratch,
    coordinator: u64,
}

/// Runs `test` on the coordinator's host, once `web` serves from three nodes.
fn on_a_site(test: impl FnOnce(&Site) + Send) {
    let Some(network) = Network::new(EDGE + 1) else { return };
    network.host(COORDINATOR).within(|| {
        let (fleet, address) = (scratch(), Network::address(COORDINATOR).to_string());
        let coordinator: Running =
            fleet.spawn(&["coordinator", "--state-dir", "fleet", "--address", &address]);
        fleet.status_once("the coordinator answers", |_| true);
        let join = |host: usize| {
            let (name, role) = if host == EDGE {
                ("edge-1".into(), "edge")
            } else {
                (format!("node-{host}"), "worker")
            };
            let token = run(&fleet, &format!("token create --{role}")).ok().stdout;
            let mut command = fleet.command(&["agent", "--state-dir", &name, "--name", &name]);
            command.args(["--coordinator", &address, "--token", token.trim()]);
            command.args(["--http", &PROXY.to_string()]);
            let agent = network.host(host).within(|| Agent::start(&fleet, &name, command));
            await_node(&fleet, &name, "ready");
            agent
        };
        let _agents: Vec<_> = (1..=EDGE).map(join).collect();
        let web = service("web", "v1", "replicas = 3\ndrain = \"2s\"");
        fleet.apply(&format!("[fleet]\nlost_after = \"4s\"\n{web}")).ok();
        test(&Site { network: &network, fleet: &fleet, coordinator: coordinator.pid() });
    });
}

impl Site<'_> {
    fn load(&self) -> Load {
        self.network.host(EDGE).within(|| Load::mixed(&[PROXY], "web.test", "/slow?100"))
    }

    /// The processes that answer a round of requests.
    fn answering(&self) -> BTreeSet<u64> {
        let ask = |_| http::get(PROXY, "web.test", "/").unwrap().word(3).parse().unwrap();
        self.network.host(EDGE).within(|| (0..60).map(ask).collect())
    }

    fn events(&self) -> String {
        run(self.fleet, "events --tail 5000").ok().stdout
    }

    /// Once the brake has lifted by itself and every node answers.
    #[track_caller]
    fn assert_nothing_moved(&self, replicas: &[Value]) {
        self.fleet.status_once("all is as before", |status| {
            let nodes = items(&status["nodes"]);
            let answer =
                nodes.iter().all(|node| node["state"] == "ready" && node["problem"].is_null());
            answer && status["brake"].is_null() && status["converged"] == true
        });
        assert_eq!(self.fleet.replicas("web"), replicas, "{}", self.events());
    }
}

#[test]
fn a_node_that_is_cut_off_is_replaced_and_its_replicas_are_never_routed_again() {
    on_a_site(|site @ Site { network, fleet, .. }| {
        let old = fleet.replicas("web").remove(0);
        assert!(site.answering().contains(&pid(&old)), "the control");
        network.cut_off(1);
        await_node(fleet, "node-1", "lost");
        fleet.converged();
        assert_eq!(homes(fleet, "web"), ["node-2", "node-2", "node-3"]);
        assert!(is_running(pid(&old)));

        let (replicas, load) = (fleet.replicas("web"), site.load());
        let pids: BTreeSet<_> = replicas.iter().map(pid).collect();
        // Its agent is held back, so that the old replica is within the proxy's reach for a while.
        let agent = Paused::new(kit::parent_of(kit::parent_of(pid(&old))));
        network.reconnect(1);
        let address: SocketAddr = text(&old["address"]).parse().unwrap();
        until("the edge reaches the old replica", || {
            network.host(EDGE).within(|| std::net::TcpStream::connect(address).is_ok())
        });
        assert!(site.answering().is_subset(&pids));
        drop(agent);
        until("the old replica is stopped", || {
            let servers = haproxy::servers(&fleet.path("edge-1/proxy"));
            assert!(!servers.concat().contains(text(&old["id"])), "{servers:?}");
            !is_running(pid(&old))
        });
        site.assert_nothing_moved(&replicas);
        assert!(site.answering().is_subset(&pids));
        load.finish_without_failures();
    });
}

#[test]
fn a_state_folder_that_is_cloned_to_another_host_is_refused() {
    on_a_site(|site @ Site { network, fleet, .. }| {
        let replicas = fleet.replicas("web");
        let identity = std::fs::read(fleet.path("node-1/membership.json")).unwrap();
        fleet.write("clone/membership.json", identity);
        let clone = network.host(2).within(|| run(fleet, "agent --state-dir clone"));
        clone.exits(1).says("at an address that this host does not have");
        site.assert_nothing_moved(&replicas);
    });
}

#[test]
fn cutting_off_the_coordinator_moves_nothing() {
    on_a_site(|site @ Site { network, fleet, .. }| {
        let (replicas, load) = (fleet.replicas("web"), site.load());
        network.cut_off(COORDINATOR);
        let status = fleet
            .status_once("all are lost", |status| each(&status["nodes"], "state") == ["lost"; 4]);
        assert_eq!(status["brake"], "4 of 4 nodes are silent");
        run(fleet, "status").ok().says("the brake holds all automatic moves");
        load.await_more(100);
        network.reconnect(COORDINATOR);
        site.assert_nothing_moved(&replicas);
        load.finish_without_failures();
    });
}

#[test]
fn pausing_the_coordinator_past_lost_after_moves_nothing() {
    on_a_site(|site @ Site { fleet, coordinator, .. }| {
        let (replicas, load) = (fleet.replicas("web"), site.load());
        let pause = Paused::new(*coordinator);
        // The pause ends with a request that takes longer than `lost_after`.
        let slow = site.network.host(EDGE).within(|| http::get(PROXY, "web.test", "/slow?5000"));
        assert_eq!(slow.unwrap().status, 200);
        drop(pause);
        until("it has noticed", || site.events().contains("the coordinator was paused"));
        site.assert_nothing_moved(&replicas);
        assert!(!site.events().contains("is lost"), "{}", site.events());
        load.finish_without_failures();
    });
}

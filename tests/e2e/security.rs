//! Nothing in the control plane answers a caller without the right credential.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use kit::http::{self, Connection};
use kit::{DevFleet, items, service};
use shared::digest::Digest;
use shared::ids::NodeId;
use transport::identity::{Credential, Identity};
use transport::tls;

use crate::fleet;

const COORDINATOR_ROUTES: &[&str] = &[
    "GET /healthz",
    "GET /metrics",
    "GET /v1/status",
    "POST /v1/plans",
    "POST /v1/plans/check",
    "POST /v1/operations",
    "GET /v1/operations/1",
    "GET /v1/operations/1/plan",
    "PUT /v1/blobs/00",
    "GET /v1/services/web/logs",
    "GET /v1/proxies/diff",
    "GET /v1/proxies/edge-1/config",
    "GET /v1/operations",
    "POST /v1/operations/1/abort",
    "POST /v1/operations/1/pause",
    "POST /v1/operations/1/resume",
    "POST /v1/resume",
    "GET /v1/why?name=web",
    "POST /v1/plans/loss",
    "GET /v1/events",
    "POST /v1/tokens",
    "POST /v1/access-tokens",
    "GET /v1/audit",
    "POST /v1/freeze",
    "POST /v1/join/../status",
    "GET /no-such-route",
];
const AGENT_READS: &[&str] = &["GET /healthz", "GET /metrics", "GET /v1/state"];
const AGENT_WRITES: &[&str] = &["PUT /v1/replicas", "POST /v1/apply", "PUT /v1/blobs/00"];

struct Daemon {
    address: SocketAddr,
    identity: Identity,
    ca: Digest,
}

impl Daemon {
    /// The status, or `None` if the handshake fails.
    fn call(&self, route: &str, credential: Option<&Credential>, body: &str) -> Option<u16> {
        self.request(route, credential, body).map(|response| response.status)
    }

    fn request(
        &self,
        route: &str,
        credential: Option<&Credential>,
        body: &str,
    ) -> Option<http::Response> {
        let config = tls::client_config(self.ca, &self.identity, credential).unwrap();
        let client =
            rustls::ClientConnection::new(Arc::new(config), self.address.ip().into()).unwrap();
        let mut connection = Connection::over(rustls::StreamOwned::new(
            client,
            http::connect(self.address).unwrap(),
        ));
        let (method, path) = route.split_once(' ').unwrap();
        connection.request(method, "fleet", path, body).ok()
    }
}

fn admin(fleet: &DevFleet) -> Credential {
    let file = |name: &str| fleet.path(format!("fleet/coordinator/{name}"));
    Credential::read(&file("ca.pem"), &file("admin.pem"), &file("admin.key")).unwrap()
}

fn node_credential(fleet: &DevFleet) -> Credential {
    let stored: serde_json::Value =
        transport::disk::load(&fleet.path("fleet/node-1/membership.json")).unwrap().unwrap();
    serde_json::from_value(stored["credential"].clone()).unwrap()
}

fn coordinator_address(fleet: &DevFleet) -> SocketAddr {
    let settings: toml::Table =
        fs::read_to_string(fleet.path("fleet/client.toml")).unwrap().parse().unwrap();
    settings["coordinator"].as_str().unwrap().parse().unwrap()
}

fn daemons(fleet: &DevFleet) -> (Daemon, Vec<Daemon>) {
    let ca = tls::fingerprint(&admin(fleet).ca).unwrap();
    let agent = |node: &serde_json::Value| Daemon {
        address: node["address"].as_str().unwrap().parse().unwrap(),
        identity: Identity::Node(node["id"].as_str().unwrap().parse().unwrap()),
        ca,
    };
    let coordinator =
        Daemon { address: coordinator_address(fleet), identity: Identity::Coordinator, ca };
    (coordinator, items(&fleet.status()["nodes"]).iter().map(agent).collect())
}

/// The coordinator's, as an administrator gets them.
pub fn metrics(fleet: &DevFleet) -> String {
    daemons(fleet).0.request("GET /metrics", Some(&admin(fleet)), "").unwrap().body
}

#[test]
fn strangers_and_other_fleets_get_nothing_from_any_daemon() {
    let (fleet, other) = (fleet().nodes(1).start(), fleet().nodes(1).proxies(0).start());
    fleet.apply(&service("web", "v1", "")).ok();
    let before = fleet.converged();
    let (coordinator, agents) = daemons(&fleet);
    let other_authority =
        transport::ca::Authority::open_or_create(&other.path("fleet/coordinator")).unwrap();
    let foreigners = [
        admin(&other),
        node_credential(&other),
        other_authority.issue(&Identity::Coordinator, None).unwrap(),
    ];

    for route in COORDINATOR_ROUTES.iter().chain(&["POST /v1/hello"]) {
        assert_eq!(coordinator.call(route, None, ""), Some(401), "{route}");
        for foreigner in &foreigners {
            assert_eq!(coordinator.call(route, Some(foreigner), ""), None, "{route}");
        }
    }
    for (agent, route) in agents
        .iter()
        .flat_map(|agent| AGENT_READS.iter().chain(AGENT_WRITES).map(move |r| (agent, r)))
    {
        for credential in foreigners.iter().map(Some).chain([None]) {
            assert_eq!(agent.call(route, credential, ""), None, "{route}");
        }
    }
    for daemon in agents.iter().chain([&coordinator]) {
        assert!(http::get(daemon.address, "fleet", "/healthz").is_err(), "plain HTTP is answered");
        assert_eq!(daemon.call("GET /healthz", Some(&admin(&fleet)), ""), Some(200), "the control");
    }
    let settings =
        coordinator::client_settings(coordinator.address, &other.path("fleet/coordinator"));
    other.write("crossed.toml", settings);
    other
        .run(&["status", "--config", "crossed.toml"])
        .exits(1)
        .says("does not belong to this credential's fleet");
    assert_eq!(fleet.status(), before);
}

#[test]
fn a_member_can_do_only_what_its_role_allows() {
    let fleet = fleet().nodes(1).start();
    let (coordinator, agents) = daemons(&fleet);
    let (node, admin) = (node_credential(&fleet), admin(&fleet));
    for route in COORDINATOR_ROUTES {
        assert_eq!(coordinator.call(route, Some(&node), ""), Some(403), "{route}");
    }
    for agent in &agents {
        for route in AGENT_READS {
            assert_eq!(
                [&node, &admin].map(|who| agent.call(route, Some(who), "")),
                [Some(403), Some(200)],
                "{route}"
            );
        }
        for route in AGENT_WRITES {
            assert_eq!(
                [&node, &admin].map(|who| agent.call(route, Some(who), "")),
                [Some(403); 2],
                "{route}"
            );
        }
        // A node cannot pass for the coordinator, or for another node.
        for identity in [Identity::Coordinator, Identity::Node(NodeId::from_bits(1))] {
            assert_eq!(Daemon { identity, ..*agent }.call("GET /healthz", Some(&admin), ""), None);
        }
    }
}

#[test]
fn an_agent_refuses_orders_older_than_those_it_has() {
    let fleet = fleet().nodes(1).proxies(0).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let pids = fleet.workload_pids();
    let authority =
        transport::ca::Authority::open_or_create(&fleet.path("fleet/coordinator")).unwrap();
    let deposed = authority.issue(&Identity::Coordinator, None).unwrap();
    let fence =
        serde_json::json!({ "fleet": fleet.status()["fleet"], "epoch": 1, "generation": 1 });
    let stop_all =
        serde_json::json!({ "fence": fence, "replicas": [], "from_a_later_version": true });
    assert_eq!(
        daemons(&fleet).1[0].call("PUT /v1/replicas", Some(&deposed), &stop_all.to_string()),
        Some(409)
    );
    assert_eq!(fleet.workload_pids(), pids);
}

#[test]
fn joining_needs_a_live_token_of_this_fleet_and_the_token_fixes_the_node() {
    let (fleet, other) = (fleet().nodes(1).proxies(0).start(), fleet().nodes(0).proxies(0).start());
    let token = |fleet: &DevFleet, more: &[&str]| {
        fleet.run(&[&["token", "create"], more].concat()).ok().stdout.trim().to_owned()
    };
    let (address, port) = (coordinator_address(&fleet).to_string(), fleet.ports.first + 5);
    let join = |name: &str, token: &str| {
        let (port, range) = (port.to_string(), format!("{}-{}", port + 1, port + 9));
        let flags = ["--coordinator", &address, "--port", &port, "--replica-ports", &range];
        fleet.spawn(
            &[&["agent", "--state-dir", "extra", "--name", name, "--token", token], &flags[..]]
                .concat(),
        )
    };
    let good = token(&fleet, &["--group", "spare", "--label", "zone=b"]);
    join("extra", &token(&other, &[])).wait().exits(1).says("does not belong");
    join("extra", &token(&fleet, &["--valid-for", "1ms"]))
        .wait()
        .exits(1)
        .says("unknown or has expired");
    join("extra", &format!("{good}0")).wait().exits(1).says("unknown or has expired");
    let edge_token = token(&fleet, &["--edge"]);
    let flags = [
        "agent",
        "--state-dir",
        "extra",
        "--haproxy",
        "/absent",
        "--coordinator",
        &address,
        "--token",
        &edge_token,
    ];
    fleet
        .run(&[&flags[..], &["--name", "extra", "--port", &port.to_string()]].concat())
        .exits(1)
        .says("HAProxy was not found");
    join("node-1", &good).wait().exits(1).says("already named node-1");
    assert_eq!(items(&fleet.status()["nodes"]).len(), 1);

    let _agent = join("extra", &good);
    let status = fleet.status_once("it has joined", |status| {
        status["nodes"][0]["name"] == "extra" && status["nodes"][0]["state"] == "ready"
    });
    let node = &status["nodes"][0];
    assert_eq!(
        (&node["group"], &node["labels"][0], &node["roles"][0]),
        (&"spare".into(), &"zone=b".into(), &"worker".into())
    );
}

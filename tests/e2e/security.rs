//! Nothing in the control plane answers a caller without the right credential.

use kit::{DevFleet, items, service};
use shared::base::ids::NodeId;
use transport::pki::identity::Identity;

use crate::daemon::{Daemon, Proof};
use crate::fleet;

/// The coordinator's, as an administrator gets them.
pub fn metrics(fleet: &DevFleet) -> String {
    Daemon::coordinator(fleet).request("GET /metrics", &Proof::admin(fleet), "").unwrap().body
}

#[test]
fn a_client_talks_only_to_the_daemon_that_it_means() {
    let (fleet, other) = (fleet().nodes(1).proxies(0).start(), fleet().nodes(0).proxies(0).start());
    let (agent, admin) = (Daemon::agent(&fleet, "node-1"), Proof::admin(&fleet));
    assert_eq!(agent.status("GET /healthz", &admin, ""), Some(200));
    for identity in [Identity::Coordinator, Identity::Node(NodeId::from_bits(1))] {
        assert_eq!(Daemon { identity, ..agent }.status("GET /healthz", &admin, ""), None);
    }
    let address = Daemon::coordinator(&fleet).address;
    other.write(
        "crossed.toml",
        coordinator::client_settings(address, &other.path("fleet/coordinator")),
    );
    other
        .run(&["status", "--config", "crossed.toml"])
        .exits(1)
        .says("does not belong to this credential's fleet");
}

#[test]
fn an_agent_refuses_orders_older_than_those_it_has() {
    let fleet = fleet().nodes(1).proxies(0).start();
    fleet.apply(&service("web", "v1", "")).ok();
    let pids = fleet.workload_pids();
    let deposed = Proof::coordinator(&fleet);
    let fence =
        serde_json::json!({ "fleet": fleet.status()["fleet"], "epoch": 1, "generation": 1 });
    let stop_all =
        serde_json::json!({ "fence": fence, "replicas": [], "from_a_later_version": true });
    assert_eq!(
        Daemon::agent(&fleet, "node-1").status("PUT /v1/replicas", &deposed, &stop_all.to_string()),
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
    let (address, port) = (Daemon::coordinator(&fleet).address.to_string(), fleet.ports.first + 5);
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

#[test]
fn the_binary_is_loaded_at_a_random_address() {
    const SHARED_OBJECT: [u8; 2] = [3, 0];
    let mut header = [0; 18];
    std::io::Read::read_exact(&mut std::fs::File::open(crate::BINARY).unwrap(), &mut header)
        .unwrap();
    assert_eq!(header[16..], SHARED_OBJECT);
}

#[test]
fn a_revoked_credential_takes_the_tokens_that_it_made_with_it() {
    let fleet = crate::fleet().nodes(1).proxies(0).start();
    let run = |line: &str| crate::run(&fleet, line).ok();
    let listed = || {
        let all = run("token ls --json").json();
        ["tokens", "join_tokens"].map(|kind| {
            crate::each(&all[kind], "name").into_iter().map(String::from).collect::<Vec<_>>()
        })
    };
    let before = listed();
    let token = run("token create --role admin --name deputy").stdout;
    let client: toml::Table =
        std::fs::read_to_string(fleet.path("fleet/client.toml")).unwrap().parse().unwrap();
    fleet.write(
        "deputy.toml",
        format!("coordinator = {}\ntoken = {:?}", client["coordinator"], token.trim()),
    );
    run("--config deputy.toml token create --role admin --name heir");
    run("--config deputy.toml token create");
    assert_eq!(listed().map(|it| it.len()), [2, before[1].len() + 1]);
    run("token revoke deputy");
    assert_eq!(listed(), before);

    run("token create");
    let own = listed()[1].iter().find(|it| !before[1].contains(it)).unwrap().clone();
    run(&format!("token revoke {own}"));
    assert_eq!(listed(), before);
    run("token create --role read --name reader");
    run("cert revoke admin");
    assert_eq!(listed()[0], [""; 0]);
}

//! Certificates renew unnoticed, and stop working when they should.

use std::collections::BTreeSet;
use std::fs;

use files::disk::{self, Survives};
use kit::{items, service};
use reqwest::Method;
use serde_json::json;
use shared::base::units::Period;
use shared::wire::ProblemCode;
use transport::client::Client;
use transport::pki::ca::{self, Authority, SigningRequest};
use transport::pki::certificate::Certified;
use transport::pki::identity::{Credential, Identity};

use super::Hosts;
use crate::{await_node, finish, node, run, text};

/// As an administrator would to another machine, whose settings are `laptop/client.toml`.
pub(super) fn copy_client_files(hosts: &Hosts) -> Credential {
    for name in ["client.toml", "ca.pem", "admin.pem", "admin.key"] {
        hosts.write(&format!("laptop/{name}"), fs::read(hosts.path("fleet").join(name)).unwrap());
    }
    let file = |name| hosts.path("laptop").join(name);
    Credential::read(&file("ca.pem"), &file("admin.pem"), &file("admin.key")).unwrap()
}

pub(super) fn node_credential(hosts: &Hosts, name: &str) -> Credential {
    serde_json::from_value(hosts.membership(name)["credential"].clone()).unwrap()
}

#[test]
fn with_60_second_certificates_several_renewals_pass_unnoticed() {
    let mut hosts = Hosts::new();
    hosts.certificate_life = "60s";
    let hosts = hosts.start(&["one"]);
    copy_client_files(&hosts);
    let certificates = || {
        let [edge, one] = ["edge", "one"].map(|name| node_credential(&hosts, name).certificate);
        let [admin, copy] = ["fleet", "laptop"]
            .map(|dir| fs::read_to_string(hosts.path(dir).join("admin.pem")).unwrap());
        [edge, one, admin, copy]
    };
    let first = certificates().map(|pem| Certified::of_pem(&pem).unwrap());
    assert!(first.iter().all(|certified| certified.life().as_secs() <= 60));
    hosts.apply(&service("web", "v1", "replicas = 2")).ok();
    let (pids, load) = (hosts.pids(), hosts.load("web"));

    let mut seen: [BTreeSet<String>; 4] = Default::default();
    kit::until("the first certificates have expired, and each is renewed three times", || {
        let status = run(&hosts, "status --json --config laptop/client.toml").ok();
        assert!(status.stderr.is_empty() && status.json()["converged"] == true, "{status:?}");
        assert!(items(&status.json()["nodes"]).iter().all(|node| node["problem"].is_null()));
        for (seen, now) in seen.iter_mut().zip(certificates()) {
            seen.extend([now]);
        }
        first.iter().all(Certified::has_expired) && seen.iter().all(|seen| seen.len() > 3)
    });
    assert_eq!(hosts.pids(), pids);
    run(&hosts, "logs web").ok().says("v1 is starting");
    hosts.apply(&service("web", "v2", "replicas = 2")).ok();
    finish(load);
    let logs = [
        hosts.agent_log("edge"),
        hosts.agent_log("one"),
        hosts.coordinator.as_ref().unwrap().so_far().stderr,
    ];
    assert!(logs.iter().all(|log| !log.contains("ERROR")), "{logs:?}");
}

#[test]
fn a_node_that_was_off_past_expiry_rejoins_with_its_replicas_untouched() {
    let mut hosts = Hosts::new().start(&["one"]);
    hosts.apply(&service("web", "v1", "replicas = 2")).ok();
    let (pids, before, load) = (hosts.pids(), hosts.converged(), hosts.load("web"));
    hosts.stop_agent("one");
    let (mut membership, old) = (hosts.membership("one"), node_credential(&hosts, "one"));
    let request = SigningRequest::parse(&ca::signing_request(&old.key).unwrap()).unwrap();
    let identity = Identity::Node(text(&membership["node"]).parse().unwrap());
    let authority = Authority::open_or_create(&hosts.path("fleet")).unwrap();
    let expired = authority.sign_for(Period::ZERO, &identity, &request).unwrap();
    membership["credential"]["certificate"] = expired.into();
    disk::save(&hosts.path("one/membership.json"), &membership, Survives::Crash).unwrap();
    // A new coordinator has no session to resume.
    hosts.kill_coordinator();
    let since = std::time::Instant::now();
    kit::until("TLS, which counts seconds, sees it expired", || since.elapsed().as_secs() > 0);
    hosts.start_coordinator();

    hosts.start_agent("one", Some(&hosts.token("--valid-for 1ms")));
    kit::until("the agent says what to do", || hosts.agent_log("one").contains("fresh join token"));
    hosts.status_once("status says so too", |status| {
        node(status, "one")["problem"].as_str().is_some_and(|why| why.contains("has expired"))
    });

    hosts.stop_agent("one");
    hosts.start_agent("one", Some(&hosts.token("--edge --group other")));
    assert_eq!(hosts.pids(), pids);
    assert_eq!(hosts.converged()["nodes"], before["nodes"], "the token grants it nothing new");
    hosts.apply(&service("web", "v2", "replicas = 2")).ok();
    finish(load);
}

#[test]
fn a_revoked_administrator_and_a_removed_node_are_refused() {
    let mut hosts = Hosts::new().start(&["one"]);
    let (stolen, removed) = (copy_client_files(&hosts), node_credential(&hosts, "one"));
    let edge = node(&hosts.status(), "edge").clone();
    let runtime = actix::System::new();
    let call = |client: &Client, method, path| {
        let csr = json!({ "csr": ca::signing_request(&removed.key).unwrap() });
        let answer =
            runtime.block_on(async { client.send(client.request(method, path).json(&csr)).await });
        answer.map(drop).map_err(|problem| problem.code)
    };
    let identity = Identity::Node(text(&edge["id"]).parse().unwrap());
    let to_edge = |credential| Client::new(text(&edge["address"]), &identity, credential).unwrap();
    let (thief, as_node) =
        (to_edge(&stolen), Client::new(hosts.address, &Identity::Coordinator, &removed).unwrap());
    assert_eq!(call(&thief, Method::GET, "/v1/state"), Ok(()));
    assert_eq!(call(&as_node, Method::POST, "/v1/renew"), Ok(()));

    run(&hosts, "cert revoke nobody").exits(1).says("nobody");
    run(&hosts, "cert revoke admin").ok();
    run(&hosts, "status --config laptop/client.toml").exits(1).says("has been revoked");
    run(&hosts, "audit").ok().says("revoked the certificates of administrator admin");
    let is_refused = || call(&thief, Method::GET, "/v1/state") == Err(ProblemCode::Unauthenticated);
    kit::until("the agent refuses it, on the connection that is open", is_refused);

    hosts.stop_agent("one");
    run(&hosts, "node rm one --force --yes").ok();
    assert_eq!(call(&as_node, Method::POST, "/v1/renew"), Err(ProblemCode::Removed));
    assert_eq!(call(&as_node, Method::GET, "/v1/status"), Err(ProblemCode::Forbidden));

    // The agent remembers by itself, and takes the new files.
    await_node(&hosts, "edge", "ready");
    hosts.kill_coordinator();
    hosts.stop_agent("edge");
    hosts.start_agent("edge", None);
    let fresh = copy_client_files(&hosts);
    kit::eventually("the agent answers", || call(&to_edge(&fresh), Method::GET, "/v1/state"));
    assert_eq!(
        call(&to_edge(&stolen), Method::GET, "/v1/state"),
        Err(ProblemCode::Unauthenticated)
    );
}

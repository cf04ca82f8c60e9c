//! Every route of both daemons, tried with every kind of credential.

use std::collections::BTreeSet;

use kit::{DevFleet, service};
use serde_json::Value;

use crate::daemon::{Daemon, Proof, filled_in, routes_in};
use crate::{fleet, run};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Stranger,
    /// One that is revoked, expired, altered, another fleet's, or meant for joining.
    BadToken,
    /// Another fleet's of any role, or one that has expired.
    BadCertificate,
    RevokedCertificate,
    ReadToken,
    DeployToken,
    AdminToken,
    AdminCertificate,
    NodeCertificate,
    CoordinatorCertificate,
}
use Kind::*;

const ADMINS: &[Kind] = &[AdminToken, AdminCertificate];
const DEPLOYERS: &[Kind] = &[DeployToken, AdminToken, AdminCertificate];
const READERS: &[Kind] = &[ReadToken, DeployToken, AdminToken, AdminCertificate];
const NODES: &[Kind] = &[NodeCertificate];
/// The credential is in the body.
const APPLICANTS: &[Kind] =
    &[Stranger, BadToken, ReadToken, DeployToken, AdminToken, AdminCertificate];
const ANYONE: &[Kind] = &[
    Stranger,
    BadToken,
    ReadToken,
    DeployToken,
    AdminToken,
    AdminCertificate,
    NodeCertificate,
    CoordinatorCertificate,
];
const DRIVERS: &[Kind] = &[AdminCertificate, CoordinatorCertificate];
const BY_HAND: &[Kind] = &[AdminCertificate];

/// Written apart from the daemons' own tables, so that opening a route takes two decisions.
const COORDINATOR: &[(&str, &[Kind])] = &[
    ("GET /", ANYONE),
    ("GET /ui/{name}", ANYONE),
    ("POST /v1/join", APPLICANTS),
    ("POST /v1/hello", NODES),
    ("POST /v1/renew", NODES),
    ("GET /v1/node", NODES),
    ("POST /v1/node/absence", NODES),
    ("POST /v1/node/address", NODES),
    ("POST /v1/node/mesh", NODES),
    ("POST /v1/node/reach", NODES),
    ("GET /healthz", READERS),
    ("GET /metrics", READERS),
    ("GET /v1/openapi.json", READERS),
    ("GET /v1/fleet-file.schema.json", READERS),
    ("GET /v1/whoami", READERS),
    ("GET /v1/ca", READERS),
    ("GET /v1/targets", READERS),
    ("GET /v1/nodes/{name}/metrics", READERS),
    ("GET /v1/nodes/{name}/metrics/haproxy", READERS),
    ("GET /v1/status", READERS),
    ("GET /v1/why", READERS),
    ("GET /v1/events", READERS),
    ("GET /v1/operations", READERS),
    ("GET /v1/operations/{id}", READERS),
    ("GET /v1/services/{name}/logs", READERS),
    ("POST /v1/services/{name}/logs/follow", READERS),
    ("POST /v1/services/{name}/exec", DEPLOYERS),
    ("POST /v1/exec/{id}/input", DEPLOYERS),
    ("POST /v1/plans/loss", READERS),
    ("GET /v1/secrets", READERS),
    ("GET /v1/runs", READERS),
    ("GET /v1/runs/{id}", READERS),
    ("GET /v1/services/{name}/history", DEPLOYERS),
    ("POST /v1/services/{name}/promote", DEPLOYERS),
    ("POST /v1/backups", DEPLOYERS),
    ("POST /v1/backups/stop", DEPLOYERS),
    ("POST /v1/runs", DEPLOYERS),
    ("POST /v1/runs/{id}/stop", DEPLOYERS),
    ("PUT /v1/secrets/{name}", ADMINS),
    ("POST /v1/plans", DEPLOYERS),
    ("POST /v1/plans/check", DEPLOYERS),
    ("POST /v1/operations", DEPLOYERS),
    ("POST /v1/operations/{id}/abort", DEPLOYERS),
    ("POST /v1/operations/{id}/pause", DEPLOYERS),
    ("POST /v1/operations/{id}/resume", DEPLOYERS),
    ("HEAD /v1/blobs/{digest}", DEPLOYERS),
    ("PUT /v1/blobs/{digest}", DEPLOYERS),
    ("GET /v1/operations/{id}/plan", ADMINS),
    ("GET /v1/packages/{digest}", ADMINS),
    ("GET /v1/proxies/diff", ADMINS),
    ("GET /v1/proxies/{name}/config", ADMINS),
    ("GET /v1/nodes/{name}/resume", ADMINS),
    ("POST /v1/nodes/{name}/resume", ADMINS),
    ("GET /v1/audit", ADMINS),
    ("GET /v1/access-tokens", ADMINS),
    ("POST /v1/access-tokens", ADMINS),
    ("DELETE /v1/access-tokens/{name}", ADMINS),
    ("POST /v1/tokens", ADMINS),
    ("GET /v1/tokens", ADMINS),
    ("POST /v1/certificates/{host}/renew", ADMINS),
    ("GET /v1/backup", ADMINS),
    ("GET /v1/backups", ADMINS),
    ("PUT /v1/coordinators/etcd", ADMINS),
    ("POST /v1/coordinators/keys", ADMINS),
    ("DELETE /v1/coordinators/{name}", ADMINS),
    ("GET /v1/hold", ADMINS),
    ("POST /v1/hold/end", ADMINS),
    ("GET /v1/administrators", ADMINS),
    ("POST /v1/administrators", ADMINS),
    ("POST /v1/administrators/renew", ADMINS),
    ("DELETE /v1/administrators/{name}", ADMINS),
    ("PUT /v1/fleet/{name}", ADMINS),
    ("POST /v1/ca/certificate", ADMINS),
    ("POST /v1/ca/confirm", ADMINS),
    ("POST /v1/freeze", ADMINS),
    ("POST /v1/resume", ADMINS),
];

const AGENT: &[(&str, &[Kind])] = &[
    ("GET /healthz", DRIVERS),
    ("GET /metrics", DRIVERS),
    ("GET /metrics/haproxy", DRIVERS),
    ("GET /v1/openapi.json", DRIVERS),
    ("GET /v1/state", DRIVERS),
    ("GET /v1/replicas", DRIVERS),
    ("PUT /v1/replicas", DRIVERS),
    ("GET /v1/replicas/{id}/logs", DRIVERS),
    ("GET /v1/services/{name}/logs", DRIVERS),
    ("PUT /v1/blobs/{digest}", DRIVERS),
    ("POST /v1/apply", DRIVERS),
    ("GET /v1/render", DRIVERS),
    ("DELETE /v1/manual", DRIVERS),
    ("POST /v1/replicas/{id}/exec", &[CoordinatorCertificate]),
    ("POST /v1/exec/{id}/input", &[CoordinatorCertificate]),
    ("GET /v1/deposit", &[CoordinatorCertificate]),
    ("GET /v1/blobs/{digest}", &[CoordinatorCertificate]),
    ("POST /v1/volume/copy", &[CoordinatorCertificate]),
    ("POST /v1/reach", &[CoordinatorCertificate]),
    ("POST /v1/installer", &[CoordinatorCertificate]),
    ("POST /v1/volume/read", NODES),
    ("POST /v1/volume/pass", NODES),
    ("POST /v1/volume/instant", NODES),
    ("POST /v1/volume/backup", &[CoordinatorCertificate]),
    ("POST /v1/replicas", BY_HAND),
    ("DELETE /v1/replicas/{id}", BY_HAND),
    ("PATCH /v1/render", BY_HAND),
];

/// Other spellings, and what is no route.
const ODD: &[(&str, &[Kind])] = &[
    ("GET /v1/operations/1/%70lan", ADMINS),
    ("GET /v1/operations/1%2Fplan", READERS),
    ("POST /v1/join/../status", ADMINS),
    ("GET /ui/../v1/status", ADMINS),
    ("GET /v1/join", ADMINS),
    ("GET /no-such-route", ADMINS),
];

fn credentials(fleet: &DevFleet, other: &DevFleet) -> Vec<(Kind, Proof)> {
    let token = |flags| Proof::token(fleet, flags);
    let altered = |proof, alter: fn(String) -> String| match proof {
        Proof::Token(token) => Proof::Token(alter(token)),
        _ => unreachable!(),
    };
    let boss = token("--name boss --role admin");
    let issued = |name, life| {
        run(fleet, &format!("cert issue --admin --name {name} --out {name} --valid-for {life}"))
            .ok();
        Proof::in_folder(fleet, name)
    };
    let all = vec![
        (BadCertificate, issued("brief", "1s")),
        (RevokedCertificate, issued("gone", "1h")),
        (AdminCertificate, issued("alice", "1h")),
        (Stranger, Proof::Nothing),
        (BadToken, token("--name revoked --role admin")),
        (BadToken, token("--name expired --role admin --valid-for 1ms")),
        (BadToken, token("--worker")),
        (BadToken, altered(token("--worker"), |token| token.replacen("tw1", "twa1", 1))),
        (BadToken, altered(boss.clone(), |token| token + "0")),
        (BadToken, Proof::token(other, "--name boss --role admin")),
        (BadCertificate, Proof::admin(other)),
        (BadCertificate, Proof::node(other, "node-1")),
        (BadCertificate, Proof::coordinator(other)),
        (ReadToken, token("--name viewer --role read")),
        (DeployToken, token("--name ci --role deploy --service web")),
        (AdminToken, boss),
        (AdminCertificate, Proof::admin(fleet)),
        (NodeCertificate, Proof::node(fleet, "node-1")),
        (CoordinatorCertificate, Proof::coordinator(fleet)),
    ];
    run(fleet, "token revoke revoked").ok();
    run(fleet, "cert revoke gone").ok();
    let agent = Daemon::agent(fleet, "edge-1");
    for (name, refusal) in [("brief", None), ("gone", Some(401))] {
        let proof = Proof::in_folder(fleet, name);
        kit::until("it has ended", || agent.status("GET /healthz", &proof, "") == refusal);
    }
    all
}

/// `None` is a failed handshake.
fn refusal(kind: Kind, is_agent: bool) -> Option<u16> {
    match kind {
        BadCertificate => None,
        Stranger | BadToken | ReadToken | DeployToken | AdminToken if is_agent => None,
        Stranger | BadToken | RevokedCertificate => Some(401),
        _ => Some(403),
    }
}

#[test]
fn every_route_has_an_expectation() {
    let tables: [(Value, _); 2] =
        [(coordinator::openapi(), COORDINATOR), (agent::openapi(), AGENT)];
    for (document, expected) in tables {
        let served: BTreeSet<_> =
            routes_in(&document).into_iter().map(|(route, _)| route).collect();
        let expected: BTreeSet<_> = expected.iter().map(|(route, _)| route.to_string()).collect();
        let differing: Vec<_> = served.symmetric_difference(&expected).collect();
        assert!(differing.is_empty(), "say in {} who may call {differing:?}", file!());
    }
}

#[test]
fn every_route_opens_to_its_callers_and_to_no_other() {
    let other = fleet().nodes(1).proxies(0).start();
    let fleet = fleet().nodes(1).coordinator("request_rate", "100000").start();
    fleet.apply(&service("web", "v1", "")).ok();
    let credentials = credentials(&fleet, &other);
    // What has ended must stay so after a restart.
    fleet.kill_daemons(&["coordinator"]);
    let pids = fleet.workload_pids();

    let (coordinator, agent) = (Daemon::coordinator(&fleet), Daemon::agent(&fleet, "edge-1"));
    let unknown = &[("GET /no-such-route", DRIVERS)][..];
    let mut wrong = Vec::new();
    for (daemon, is_agent, routes) in [
        (&coordinator, false, [COORDINATOR, ODD].concat()),
        (&agent, true, [AGENT, unknown].concat()),
    ] {
        for (route, callers) in routes {
            for (kind, proof) in &credentials {
                let status = daemon.status(&filled_in(route), proof, "");
                let is_right = if callers.contains(kind) {
                    status.is_some_and(|status| ![401, 403, 429, 500].contains(&status))
                } else {
                    status == refusal(*kind, is_agent)
                };
                if !is_right {
                    wrong.push(format!(
                        "{} answered {route} by {kind:?} with {status:?}",
                        daemon.identity
                    ));
                }
            }
        }
        assert!(kit::http::get(daemon.address, "fleet", "/healthz").is_err(), "plain HTTP works");
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(fleet.workload_pids(), pids);
}

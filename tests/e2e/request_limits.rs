//! Requests that are too large or too many are refused, and others go on.

use std::io::Write;

use kit::service;
use serde_json::Value;

use crate::daemon::{Daemon, Proof};
use crate::{fleet, text};

#[test]
fn a_body_over_its_limit_is_refused_before_it_is_sent() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let (coordinator, agent) = (Daemon::coordinator(&fleet), Daemon::agent(&fleet, "node-1"));
    let (admin, blob) = (Proof::admin(&fleet), format!("PUT /v1/blobs/{}", "0".repeat(64)));
    let artifact = shared::spec::service::MAX_ARTIFACT_SIZE;
    for (daemon, route, proof, bytes, limit) in [
        (&coordinator, "POST /v1/join", &Proof::Nothing, 16 << 10, "16KiB".into()),
        (&coordinator, "POST /v1/plans", &admin, 64 << 20, "64MiB".into()),
        (&coordinator, &blob, &admin, artifact.0, artifact.to_string()),
        (&agent, "PUT /v1/replicas", &admin, 64 << 20, "64MiB".into()),
        (&agent, &blob, &admin, artifact.0, artifact.to_string()),
    ] {
        let header = format!("content-length: {}\r\n", bytes + 1);
        let response = daemon.begin(route, proof, &header, "").unwrap().receive().unwrap();
        assert_eq!(response.status, 413, "{route}");
        assert!(response.body.contains(&format!("over the limit of {limit}")), "{response:?}");
    }
    let full = " ".repeat(16 << 10);
    assert_eq!(coordinator.status("POST /v1/join", &Proof::Nothing, &full), Some(400));

    // One that does not say how long it is ends at the limit too.
    let chunked = "transfer-encoding: chunked\r\n";
    let mut connection = coordinator.begin("POST /v1/join", &Proof::Nothing, chunked, "").unwrap();
    write!(connection.0.get_mut(), "4001\r\n{full} \r\n").unwrap();
    assert_eq!(connection.receive().unwrap().status, 413);
    fleet.converged();
}

#[track_caller]
fn exhaust(daemon: &Daemon, proof: &Proof) -> String {
    let mut answers = (0..2000).map(|_| daemon.request("GET /healthz", proof, "").unwrap());
    let refusal = answers.find(|answer| answer.status == 429).expect("a refusal");
    assert!(refusal.header("retry-after").unwrap().parse::<u32>().unwrap() >= 1);
    let problem: Value = serde_json::from_str(&refusal.body).unwrap();
    assert_eq!(problem["code"], "rate_limited");
    text(&problem["detail"]).into()
}

#[test]
fn a_caller_over_its_rate_is_refused_and_no_other_is() {
    let fleet =
        fleet().nodes(1).coordinator("request_rate", "10").agents("request_rate", "1").start();
    let (coordinator, agent) = (Daemon::coordinator(&fleet), Daemon::agent(&fleet, "node-1"));
    let greedy = Proof::token(&fleet, "--name greedy --role read");
    let modest = Proof::token(&fleet, "--name modest --role read");

    assert!(exhaust(&coordinator, &Proof::Nothing).contains("1 a second for an address without"));
    assert!(exhaust(&coordinator, &greedy).contains("10 a second for each credential"));
    assert_eq!(coordinator.status("GET /healthz", &modest, ""), Some(200));
    kit::until("it is served again", || {
        coordinator.status("GET /healthz", &greedy, "") == Some(200)
    });

    // The coordinator's orders are not counted, and the CLI waits its turn.
    assert!(exhaust(&agent, &Proof::admin(&fleet)).contains("1 a second for each credential"));
    let orders = Proof::coordinator(&fleet);
    assert!((0..30).all(|_| agent.status("GET /healthz", &orders, "") == Some(200)));
    exhaust(&coordinator, &Proof::admin(&fleet));
    fleet.apply(&service("web", "v1", "")).ok();

    let metrics = coordinator.request("GET /metrics", &modest, "").unwrap().body;
    assert!(
        metrics.contains(r#"api_requests_total{route="GET /healthz",status="429"}"#),
        "{metrics}"
    );
}

//! Access tokens: their roles, their end, and the audit log.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;

use kit::http::{Connection, connect};
use kit::{DevFleet, Run, items, service};
use transport::pki::identity::Identity;
use transport::pki::tls::client_config;
use transport::pki::token::{Purpose, Token};

use crate::fleet;

fn coordinator(fleet: &DevFleet) -> String {
    let settings: toml::Table =
        fs::read_to_string(fleet.path("fleet/client.toml")).unwrap().parse().unwrap();
    settings["coordinator"].as_str().unwrap().into()
}

/// Also writes `NAME.toml`, the client settings that use it.
fn token(fleet: &DevFleet, name: &str, flags: &[&str]) -> String {
    let token = fleet
        .run(&[&["token", "create", "--name", name], flags].concat())
        .ok()
        .stdout
        .trim()
        .to_owned();
    fleet.write(
        &format!("{name}.toml"),
        format!("coordinator = {:?}\ntoken = {token:?}\n", coordinator(fleet)),
    );
    token
}

fn run_as(fleet: &DevFleet, name: &str, line: &str) -> Run {
    fleet.run(
        &[&line.split(' ').collect::<Vec<_>>()[..], &["--config", &format!("{name}.toml")]]
            .concat(),
    )
}

#[test]
fn a_deploy_token_deploys_its_service_until_it_is_revoked_and_the_audit_log_says_so() {
    let fleet = fleet().nodes(1).start();
    fleet.apply(&(service("web", "v1", "") + &service("api", "v1", "env.KEY = \"hush\""))).ok();
    let secret = token(&fleet, "ci", &["--role", "deploy", "--service", "web"])
        .rsplit('.')
        .next()
        .unwrap()
        .to_owned();
    fleet
        .run(&["token", "create", "--name", "ci", "--role", "read"])
        .exits(1)
        .says("named ci already");
    fleet.run(&["token", "create", "--name", "x", "--role", "deploy"]).exits(2).says("--service");

    fleet.write("web.toml", service("web", "v2", ""));
    let plan = run_as(&fleet, "ci", "apply web.toml --yes --json").ok().json();
    assert_eq!(fleet.get("web.test", "/").word(0), "v2");
    fleet.write("api.toml", service("api", "v2", ""));
    let refusal =
        run_as(&fleet, "ci", "plan api.toml").exits(1).says("may not change the service api");
    assert!(!refusal.stdout.contains("hush"));
    fleet.run(&["plan", "api.toml", "--out", "api.plan"]).ok();
    run_as(&fleet, "ci", "apply api.plan --yes").exits(1).says("may not change the service api");
    run_as(&fleet, "ci", "node cordon node-1 --yes").exits(1).says("may not run `node cordon`");
    run_as(&fleet, "ci", "op abort 1 --yes").exits(1).says("may not touch operation 1");

    fleet.run(&["token", "ls"]).ok().says("deploy web");
    fleet.run(&["token", "revoke", "ci"]).ok();
    run_as(&fleet, "ci", "status").exits(1).says("unknown, expired or revoked");
    let log = fleet.run(&["audit", "--tail", "2", "--json"]).ok().json();
    let [applied, revoked] = items(&log["entries"]) else { panic!("{log}") };
    assert_eq!(
        [&applied["who"], &applied["action"], &revoked["action"]],
        ["token ci", "apply web", "revoked the token ci"]
    );
    assert_eq!(applied["plan_id"], plan["plan_id"]);

    for file in fs::read_dir(fleet.path("fleet/coordinator")).unwrap().flatten() {
        assert!(
            !String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).contains(&secret),
            "{file:?} has the secret"
        );
    }
}

#[test]
fn a_token_that_is_revoked_between_the_headers_and_the_body_is_refused() {
    let fleet = fleet().nodes(0).proxies(0).start();
    let boss = token(&fleet, "boss", &["--role", "admin"]);
    let ca = Token::parse(Purpose::Access, &boss).unwrap().ca;
    let (tls, address) = (
        client_config(ca, &Identity::Coordinator, None).unwrap(),
        coordinator(&fleet).parse::<SocketAddr>().unwrap(),
    );
    let client = rustls::ClientConnection::new(tls.into(), address.ip().into()).unwrap();
    let mut connection =
        Connection::over(rustls::StreamOwned::new(client, connect(address).unwrap()));
    let body = r#"{"name": "heir", "role": "admin", "valid_for": "1h"}"#;
    let headers = format!(
        "authorization: Bearer {boss}\r\nexpect: 100-continue\r\ncontent-length: {}\r\n",
        body.len()
    );
    connection.send("POST", "fleet", "/v1/access-tokens", &headers, "").unwrap();
    assert_eq!(connection.receive().unwrap().status, 100);

    fleet.run(&["token", "revoke", "boss"]).ok();
    connection.0.get_mut().write_all(body.as_bytes()).unwrap();
    assert_eq!(connection.receive().unwrap().status, 401);
}

#[test]
fn a_deploy_token_neither_uses_nor_reads_another_projects_service() {
    let fleet = fleet().nodes(1).start();
    let shop = |more| {
        let job = "[job.tell]\ncommand = ['sh', '-c', 'echo hush; exit 1']";
        format!("project = 'shop'\n{}{job}", service("db", "v1", more))
    };
    let trial = |more| format!("project = 'trial'\n{}", service("app", "v1", more));
    fleet.apply(&shop("")).ok();
    fleet.apply(&trial("")).ok();
    fleet.run(&["run", "tell"]).exits(1);
    token(&fleet, "ci", &["--role", "deploy", "--service", "app"]);

    run_as(&fleet, "ci", "logs app").ok();
    for line in ["logs db", "logs db -f", "logs tell"] {
        run_as(&fleet, "ci", line).exits(1).says("another project's");
    }
    for line in ["status --json", "job runs --json", "why tell --json"] {
        crate::run(&fleet, line).ok().says("hush");
        assert!(!run_as(&fleet, "ci", line).ok().stdout.contains("hush"), "{line}");
    }

    fleet.write("app.toml", trial("uses = 'db'"));
    run_as(&fleet, "ci", "apply app.toml --yes").exits(1).says("open_to = [\"trial\"]");
    fleet.apply(&shop("open_to = 'trial'")).ok();
    run_as(&fleet, "ci", "apply app.toml --yes").ok();
    fleet.apply(&shop("")).exits(1).says("app of project trial uses db");
}

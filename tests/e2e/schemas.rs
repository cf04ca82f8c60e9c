//! The generated OpenAPI documents and JSON Schema, judged by validators that are not ours.

use std::fs;
use std::process::Command;

use kit::{Running, Scratch, repository, service};
use serde_json::{Value, json};

use crate::daemon::{Daemon, Proof, filled_in, routes_in};
use crate::{fleet, run, scratch};

/// The errors of each case, which is an OpenAPI document, or a schema with an instance.
fn judge(scratch: &Scratch, cases: &[Value]) -> Option<Vec<Vec<String>>> {
    let python = repository().join("target/validators/bin/python");
    if !python.exists() {
        kit::skip("the validators that `make test` installs");
        return None;
    }
    let mut command = Command::new(python);
    command.arg(repository().join("tests/e2e/validate.py"));
    command.arg(scratch.write("cases.json", json!(cases).to_string()));
    Some(serde_json::from_value(Running::start(command).wait().ok().json()).unwrap())
}

#[test]
fn both_documents_are_valid_and_describe_what_the_daemons_take_and_answer() {
    let fleet = fleet().nodes(1).start();
    fleet.write("fleet.toml", service("web", "v1", "volumes.data = \"data\"\nlimits.pids = 99"));
    run(&fleet, "apply --yes").ok();
    let admin = Proof::admin(&fleet);
    let (mut names, mut cases) = (Vec::new(), Vec::new());
    for (of, daemon) in [
        ("coordinator", Daemon::coordinator(&fleet)),
        ("agent", Daemon::agent(&fleet, "edge-1")),
        ("agent", Daemon::agent(&fleet, "node-1")),
    ] {
        let document = run(&fleet, &format!("schema {of}")).ok().json();
        assert_eq!(daemon.json("GET /v1/openapi.json", &admin, ""), document);
        let mut case = |name: &str, schema: &Value, instance: Value| {
            let schema = json!({ "allOf": [schema], "components": document["components"] });
            names.push(format!("{of}: {name}"));
            cases.push(json!({ "schema": schema, "instance": instance }));
        };
        for (route, operation) in
            routes_in(&document).iter().filter(|(route, _)| route.starts_with("GET"))
        {
            let answer = daemon.request(&filled_in(route), &admin, "").unwrap();
            let media_type = answer.header("content-type").unwrap().split(';').next().unwrap();
            let status =
                if answer.status < 400 { answer.status.to_string() } else { "default".into() };
            let content = &operation["responses"][status]["content"][media_type];
            assert!(content.is_object(), "{route} answers {} with {media_type}", answer.status);
            if media_type.ends_with("json") {
                case(route, &content["schema"], serde_json::from_str(&answer.body).unwrap());
            }
        }
        if of == "coordinator" {
            let plan = daemon.json("GET /v1/operations/1/plan", &admin, "");
            let body = &document["paths"]["/v1/operations"]["post"]["requestBody"];
            let schema = &body["content"]["application/json"]["schema"];
            case("a submission", schema, json!({ "request": "0".repeat(16), "plan": plan }));
            case("a bad submission", schema, json!({ "request": "0".repeat(16), "plan": {} }));
        }
        names.push(of.into());
        cases.push(document);
    }
    for (name, errors) in names.iter().zip(judge(&fleet, &cases).unwrap_or_default()) {
        assert_eq!(errors.is_empty(), !name.contains("a bad"), "{name}: {errors:#?}");
    }
}

const VARIED: &str = r#"
project = "shop"
fleet = { lost_after = "30s", removals.total = 3 }
proxy = { http = 8080, trusted_proxies = "10.0.0.0/8", maps.tiers.entries = { gold = 1 } }
group.dev = { max = "${var.version}", scale_down = { below = "50%", lost_after = false } }

[service.web]
command = ["server", 1]
replicas = "global"
cpu = 0.25
env = { A = true, B = 1.10 }
health = { path = "/", status = 204, min_uptime = 0 }
route = ["a.test", { host = "b.test", path = "/b", strip = "true" }]
placement = { labels = { rack = 1 } }
"#;

#[test]
fn the_schema_takes_the_fleet_files_that_the_reader_takes_and_no_misspelt_one() {
    let scratch = scratch();
    let schema = run(&scratch, "schema fleet-file").ok().json();
    let examples = fs::read_dir(repository().join("examples")).unwrap();
    let examples =
        examples.filter_map(|dir| fs::read_to_string(dir.unwrap().path().join("fleet.toml")).ok());
    let mut files: Vec<_> = examples.map(|text| (text, true)).collect();
    assert!(files.len() >= 3);
    let slips = [
        ("", ""),
        ("replicas", "replica"),
        ("\"global\"", "\"all\""),
        ("strip", "stirp"),
        ("total = 3", "total = -3"),
        ("min_uptime = 0", "min_uptime = 5"),
        ("[\"server\", 1]", "\"server\""),
    ];
    for (from, to) in slips {
        let (text, is_valid) = (VARIED.replace(from, to), from == to);
        scratch.write("fleet.toml", &text);
        run(&scratch, "validate --var version=2").exits(if is_valid { 0 } else { 2 });
        files.push((text, is_valid));
    }
    let case =
        |text: &str| json!({ "schema": schema, "instance": text.parse::<toml::Table>().unwrap() });
    let cases: Vec<_> = files.iter().map(|(text, _)| case(text)).collect();
    for ((text, is_valid), errors) in files.iter().zip(judge(&scratch, &cases).unwrap_or_default())
    {
        assert_eq!(errors.is_empty(), *is_valid, "{text}\n{errors:#?}");
    }
}

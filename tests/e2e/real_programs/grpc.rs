//! A gRPC server, called at the edges with and without TLS, and through `uses`.

use kit::{Ports, haproxy};

use super::clients::Client;
use super::{await_reloads, fleet_with, prepare_https, program, proxy_table, route};
use crate::{Agent, BRANCHES, await_node, await_wait};

#[test]
fn deploys_take_no_reload_and_no_call_fails_with_or_without_one() {
    let _turn = super::turn();
    let python = kit::repository().join("target/grpc/bin/python");
    let python = python.to_str().unwrap();
    let Some(fleet) = fleet_with(&[python]) else { return };
    let (http, https) = (fleet.proxies(), prepare_https(&fleet, &["greeter.test", "relay.test"]));

    // A relay on each of these calls through that branch as its node's own proxy.
    let start_worker = |branch: &str| {
        let (name, ports) = (format!("on-{}", branch.replace('.', "-")), Ports::claim());
        let mut command = Agent::command(&fleet, &name, &ports);
        command.env("TIDEWALL_AGENT_HAPROXY", haproxy::branch(branch)?);
        Some((Agent::start(&fleet, &name, command), ports, name))
    };
    let workers: Vec<_> = BRANCHES.into_iter().filter_map(start_worker).collect();
    let names: Vec<_> = workers.iter().map(|(_, _, name)| name).collect();
    for name in names.iter() {
        await_node(&fleet, name, "ready");
    }

    let server = |name: &str, version: &str, more: &str| {
        let more = format!("protocol = \"grpc\"\n{}\n{more}", route(&format!("{name}.test")));
        program(name, &[python, "greeter.py"], version, &more)
    };
    // Another `edition` reloads every proxy that knows it.
    let greeter = |version, edition: u32| {
        let more = format!("drain = \"5m\"\ntimeouts.response = \"{}s\"", 60 + edition);
        server("greeter", version, &more)
    };
    let relay = |version| {
        let more = "uses = [\"greeter\"]\nreplicas = \"global\"\nupdate.surge = 4";
        server("relay", version, &format!("{more}\nplacement.nodes = {names:?}"))
    };
    fleet.apply(&(proxy_table(&fleet, 0) + &greeter("v1", 0) + &relay("v1"))).ok();
    let calls = |line, edges| Client::start(&fleet, python, line, edges);
    let busy = [
        calls("calls.py Greet http greeter.test", &http),
        calls("calls.py Greet https greeter.test", &https),
        calls("calls.py Greet https relay.test", &https),
    ];
    // A stream ends on the old replica, which is by then out of rotation.
    let update = |file: &str, [old, new]: [&str; 2], meanwhile: &dyn Fn()| {
        let streams = calls("calls.py Chat https greeter.test", &https);
        let update = fleet.start_apply(file);
        meanwhile();
        for client in busy.iter() {
            client.await_version(new);
        }
        await_wait(&fleet, "to drain");
        streams.finish_on(old);
        update.wait().ok();
    };

    let reloads = fleet.reloads();
    assert_eq!(reloads.len(), http.len() + workers.len());
    update(&greeter("v2", 0), ["v1", "v2"], &|| ());
    fleet.apply(&relay("v2")).ok();
    assert_eq!(fleet.reloads(), reloads);

    update(&greeter("v3", 1), ["v2", "v3"], &|| await_reloads(&fleet, &reloads));
    for edition in 2..5 {
        let reloads = fleet.reloads();
        fleet.apply(&greeter("v3", edition)).ok();
        await_reloads(&fleet, &reloads);
    }
    update(&greeter("v4", 4), ["v3", "v4"], &|| ());
    for client in busy {
        client.finish_on("v4");
    }
}

//! Figures of a proxy with thousands of routes.

use std::hint::black_box;
use std::time::Instant;

use kit::http::Connection;
use kit::origin::Origin;
use kit::{DevFleet, haproxy};
use planner::proxy::diff::diff;
use shared::fleet_file::{self, NoAttachments};
use shared::haproxy::op::Capabilities;

use crate::api::Api;
use crate::times::{poll, report, timed};
use crate::{BINARY, process};

/// Each route has a service, and so a backend, of its own.
fn services(count: usize, keys: &str) -> String {
    (0..count)
        .map(|n| format!("[service.s{n}]\nroute = \"s{n}.example.test/app\"\n{keys}\n"))
        .collect()
}

pub fn diff_of_one_change() {
    let read = |text: &str| {
        fleet_file::read("bench", text.as_bytes(), &Default::default(), &mut NoAttachments).unwrap()
    };
    let old = services(5000, "command = [\"x\"]");
    for (what, from, to) in [
        ("the last route gets the first host", "\"s999.example", "\"a.example"),
        ("a route gets a new path", "\"s2500.example.test/app", "\"s2500.example.test/new"),
        ("a replica is added", "[service.s2500]\n", "[service.s2500]\nreplicas = 2\n"),
    ] {
        let capabilities = Capabilities::of("3.4".parse().unwrap());
        let (baseline, next) =
            planner::proposal::offline(&read(&old), &read(&old.replace(from, to)), capabilities);
        let run = |_| {
            let began = Instant::now();
            assert!(!black_box(diff(&next, &baseline)).ops.is_empty());
            began.elapsed()
        };
        report(&format!("diff among 5,000 routes, {what}"), (0..500).map(run).collect());
    }
}

/// An edge with that many routes, and the keys that each of their services has.
fn routed_fleet(origin: &Origin, routes: usize) -> Option<(DevFleet, String)> {
    let fleet = DevFleet::builder(&*BINARY).nodes(0).haproxies(&[haproxy::branch("3.4")?]).start();
    // Rare checks, since all the servers are one origin on the same two cores.
    let keys = format!("external = \"{}\"\nhealth.interval = \"60s\"", origin.address);
    fleet.apply(&services(routes, &keys)).ok();
    Some((fleet, keys))
}

fn rerouted(service: usize, round: usize, keys: &str) -> String {
    format!("[service.s{service}]\nroute = \"new-{round}.test\"\n{keys}")
}

/// From starting the `apply` process, and from its submitting the plan, to the first 200.
pub fn new_route_to_traffic() {
    let origin = Origin::start("origin", None);
    let Some((fleet, keys)) = routed_fleet(&origin, 3000) else { return };
    let (reloads, mut client) = (fleet.reloads(), Connection::open(fleet.proxy(0)).unwrap());
    let mut await_200 = |round: usize| {
        poll(|| client.request("GET", &format!("new-{round}.test"), "/", "").unwrap().status == 200)
    };
    let by_command = |round| {
        fleet.write("fleet.toml", rerouted(round, round, &keys));
        let (began, apply) = (Instant::now(), fleet.spawn(&["apply", "--yes"]));
        await_200(round);
        let time = began.elapsed();
        apply.wait().ok();
        time
    };
    report("a new route among 3,000, from starting `apply`", (0..100).map(by_command).collect());

    let api = Api::of(&fleet.path("fleet/coordinator"));
    let by_api = |round| {
        let (plan, mut operation) = (api.plan(&rerouted(round, round, &keys)), None);
        let time = timed(|| {
            operation = Some(api.submit(plan));
            await_200(round);
        });
        api.await_success(operation.unwrap());
        time
    };
    report("a new route among 3,000, from submitting its plan", (100..400).map(by_api).collect());
    assert_eq!(fleet.reloads(), reloads);
}

pub fn memory_under_churn() {
    let origin = Origin::start("origin", None);
    let Some((fleet, keys)) = routed_fleet(&origin, 5000) else { return };
    let (api, pid) = (Api::of(&fleet.path("fleet/coordinator")), fleet.daemon_pid("coordinator"));
    let after_changes = |thousand: usize| {
        for n in 0..1000 {
            api.apply(&rerouted(n * 5, thousand * 1000 + n, &keys));
        }
        process::resident(pid)
    };
    let (resident, peak) = ([0, 1, 2].map(after_changes), process::peak_resident(pid));
    println!(
        "5,000 routes: the coordinator has {resident:.0?} MiB after each 1,000 changes, and at most {peak:.0}"
    );
}

//! Figures of a proxy with thousands of routes.

use std::hint::black_box;
use std::time::{Duration, Instant};

use kit::http::Connection;
use kit::origin::Origin;
use kit::{DevFleet, haproxy};
use planner::deploy::diff;
use shared::fleet_file::{self, NoAttachments};
use shared::proxy::op::Capabilities;

use crate::{BINARY, report};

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

/// From starting the `apply` process, and from its submitting the plan, to the first 200.
pub fn route_edit_to_traffic() {
    let Some(program) = haproxy::branch("3.4") else { return };
    let fleet = DevFleet::builder(BINARY).nodes(0).haproxies(&[program]).start();
    let origin = Origin::start("origin", None);
    // Rare checks, since all 3,000 servers are one origin on the same two cores.
    let keys = format!("external = \"{}\"\nhealth.interval = \"60s\"", origin.address);
    fleet.apply(&services(3000, &keys)).ok();
    let reloads = fleet.reloads();
    let mut client = Connection::open(fleet.proxy(0)).unwrap();
    let mut first_200 = |round: usize, began: Instant| {
        while client.request("GET", &format!("edit-{round}.test"), "/", "").unwrap().status != 200 {
            assert!(began.elapsed() < kit::PATIENCE);
            std::thread::sleep(Duration::from_micros(100));
        }
        began.elapsed()
    };
    let edit = |round: usize| format!("[service.s7]\nroute = \"edit-{round}.test\"\n{keys}");

    let by_command = |round| {
        fleet.write("fleet.toml", edit(round));
        let began = Instant::now();
        let apply = fleet.spawn(&["apply", "--yes"]);
        let time = first_200(round, began);
        apply.wait().ok();
        time
    };
    report(
        "route edit among 3,000, from starting `tidewall apply`",
        (0..100).map(by_command).collect(),
    );

    let file = |name: &str| fleet.path(format!("fleet/coordinator/{name}"));
    let admin = transport::identity::Credential::read(
        &file("ca.pem"),
        &file("admin.pem"),
        &file("admin.key"),
    )
    .unwrap();
    let settings: toml::Table =
        std::fs::read_to_string(file("client.toml")).unwrap().parse().unwrap();
    let runtime = actix::System::new();
    let api = transport::client::Client::new(
        settings["coordinator"].as_str().unwrap(),
        &transport::identity::Identity::Coordinator,
        &admin,
    )
    .unwrap();
    let by_api = |round| {
        let file = fleet_file::read(
            "bench",
            edit(round).as_bytes(),
            &Default::default(),
            &mut NoAttachments,
        )
        .unwrap();
        let intent = shared::plan::Intent::Apply { file, prune: false };
        let plan = runtime.block_on(api.post("/v1/plans", &intent)).unwrap();
        let submission = shared::wire::api::Submission {
            request: shared::ids::RequestId::from_bits(round as u64),
            plan,
        };
        let began = Instant::now();
        let operation: shared::status::OperationStatus =
            runtime.block_on(api.post("/v1/operations", &submission)).unwrap();
        let time = first_200(round, began);
        let ended = || {
            runtime.block_on(api.get::<shared::status::OperationStatus>(
                &format!("/v1/operations/{}", operation.id),
                &(),
            ))
        };
        kit::until("it has ended", || ended().unwrap().state.has_ended());
        time
    };
    report("route edit among 3,000, from submitting the plan", (100..200).map(by_api).collect());
    assert_eq!(fleet.reloads(), reloads);
}

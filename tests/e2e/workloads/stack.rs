//! `examples/stack`, with real PostgreSQL and Redis in containers.

use std::collections::BTreeSet;
use std::process::Command;

use kit::docker::{self, Image};
use kit::pebble::Pebble;
use kit::{DevFleet, Load, Running, Tally, eventually, repository};

use super::set_secret;
use crate::edge::listeners;
use crate::{fleet, homes, run};

fn writes(fleet: &DevFleet) -> Load {
    Load::of(&fleet.proxies(), "shop.localhost", &[("POST", "/orders"); 2])
}

/// The answer to each order is its id.
#[track_caller]
fn assert_stored(fleet: &DevFleet, acknowledged: &[&Tally]) {
    let listing = fleet.get("shop.localhost", "/orders").body;
    let stored: BTreeSet<_> = listing.lines().collect();
    let ids: Vec<_> = acknowledged.iter().flat_map(|tally| &tally.versions).collect();
    let wrong: Vec<_> =
        ids.iter().filter(|(id, n)| **n != 1 || !stored.contains(&id[..])).collect();
    assert!(wrong.is_empty() && !ids.is_empty(), "lost or doubled: {wrong:?}");
    println!("{} orders were acknowledged, and all are stored", ids.len());
}

#[test]
fn the_stack_fails_no_request_in_a_deploy_a_drain_or_a_move_of_its_database() {
    if !docker::is_available() {
        return;
    }
    let (example, images) = (repository().join("examples/stack"), docker::unique("shop"));
    let mut build = Command::new(example.join("build-images"));
    build.arg(&images);
    Running::start(build).wait().ok();
    let _images = ["app", "postgres", "redis"].map(|it| Image::named(format!("{images}-{it}")));

    let fleet = fleet().nodes(3).start();
    let (pebble, https) =
        (Pebble::start(&fleet, fleet.proxy(0).port(), 86_400), listeners(&fleet, 5));
    let acme = format!("[proxy]\nhttps = {}\n[proxy.acme]\n{}", https[0].port(), pebble.keys());
    let read = |name: &str| std::fs::read_to_string(example.join(name)).unwrap();
    fleet.write("fleet.toml", read("fleet.toml").replace("[proxy.acme]\n", &acme));
    fleet.write("shop.env", read("shop.env"));
    let apply = |version| {
        run(&fleet, &format!("apply --var images={images} --var version={version} --yes")).ok()
    };
    set_secret(&fleet, "db-password", "a long and secret phrase").ok();
    apply(1);
    let (mut secure, _) = pebble.trust().connect(https[0], "shop.example.com").unwrap();
    assert_eq!(secure.request("GET", "shop.example.com", "/", "").unwrap().body, "shop 1\n");

    let load = writes(&fleet);
    load.await_more(20);
    apply(2).says("before_deploy");
    assert_eq!(fleet.get("shop.localhost", "/").body, "shop 2\n");
    let with_volumes = [homes(&fleet, "db"), homes(&fleet, "redis")].concat();
    let spare = homes(&fleet, "web").into_iter().find(|it| !with_volumes.contains(it)).unwrap();
    run(&fleet, &format!("node drain {spare} --yes")).ok();
    let first = load.finish_without_failures();
    assert_stored(&fleet, &[&first]);
    eventually("the worker has caught up", || {
        let report = run(&fleet, "run report").ok();
        let done = format!("{} orders, 0 not mailed", first.sent);
        if report.stdout.contains(&done) { Ok(()) } else { Err(report) }
    });

    run(&fleet, &format!("node uncordon {spare} --yes")).ok();
    let load = writes(&fleet);
    run(&fleet, &format!("volume migrate db/1 --to {spare} --yes")).ok();
    assert_eq!(homes(&fleet, "db"), [spare]);
    for name in ["redis", "db"] {
        run(&fleet, &format!("restart {name} --yes")).ok().says(" 0 failed");
    }
    assert_stored(&fleet, &[&first, &load.finish_without_failures()]);
}

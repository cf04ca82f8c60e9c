//! Many changes of each kind, under load, with no reload and no failed request: a hundred, or with
//! `make endurance` a thousand.

use kit::origin::Origin;
use kit::tls::{TestCa, leaf};
use kit::{DevFleet, Load, haproxy, http, service};

use crate::{BRANCHES, fleet_on};

fn hundreds() -> usize {
    std::env::var("TIDEWALL_HUNDREDS").map_or(1, |count| count.parse().unwrap())
}

fn assert_no_server_is_left_over(fleet: &DevFleet, service: &str) {
    let mut wanted: Vec<_> = fleet
        .replicas(service)
        .iter()
        .map(|r| format!("svc.{service}/{}", r["id"].as_str().unwrap()))
        .collect();
    wanted.sort();
    for index in 0..fleet.proxies().len() {
        assert_eq!(haproxy::servers(&fleet.proxy_dir(index)), wanted);
    }
}

#[test]
fn replica_replacements() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(2).start()) else { return };
    fleet.apply(&service("web", "v1", "replicas = 25\nupdate.surge = 10")).ok();
    let (reloads, load) = (
        fleet.reloads(),
        Load::of(&fleet.proxies(), "web.test", &[("GET", "/"), ("POST", "/slow?30")]),
    );
    let stopped = (0..4 * hundreds())
        .map(|_| fleet.run(&["restart", "web", "--yes"]).ok().stdout.matches(": stopped").count());
    assert_eq!(stopped.sum::<usize>(), 100 * hundreds());
    load.finish_without_failures();
    assert_eq!(fleet.reloads(), reloads);
    assert_no_server_is_left_over(&fleet, "web");
}

#[test]
fn route_edits_and_certificate_rotations() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(0).start()) else { return };
    let (ca, origin, https) =
        (TestCa::quick(), Origin::start("origin", None), crate::edge::listeners(&fleet, 5));
    let edit = |round: usize| {
        let certificate = ca.issue(&["web.test"]);
        fleet.write("web.pem", &certificate);
        let web = format!(
            "[service.web]\nexternal = \"{}\"\nroute = [\"web.test\", \"round-{round}.test\"]",
            origin.address
        );
        fleet
            .apply(&format!(
                "[proxy]\nhttps = {}\ncertificates = \"web.pem\"\n{web}",
                https[0].port()
            ))
            .ok();
        for (proxy, secure) in fleet.proxies().into_iter().zip(&https) {
            assert_eq!(ca.connect(*secure, "web.test").unwrap().1, leaf(&certificate));
            let status = |round: usize| {
                http::get(proxy, &format!("round-{round}.test"), "/").unwrap().status
            };
            assert_eq!([status(round), status(round - 1)], [200, 404]);
        }
    };
    edit(1);
    let reloads = fleet.reloads();
    // Fresh clients for each hundred, so that none meets its bounds on a slow machine.
    for first in (2..).step_by(100).take(hundreds()) {
        let loads = [
            Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]),
            Load::over_tls(&https, "web.test", &ca),
        ];
        for number in first..first + 100 {
            edit(number);
        }
        for load in loads {
            load.finish_without_failures();
        }
    }
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn services_come_and_go_on_3_4() {
    let Some(fleet) = fleet_on(&["3.4"]).map(|fleet| fleet.nodes(1).start()) else { return };
    let (origin, web) = (Origin::start("origin", None), service("web", "v1", ""));
    fleet.apply(&web).ok();
    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    let last = 2 * hundreds();
    for round in 0..=last {
        // Names come round again, and one service in each round has a real replica.
        let external = |n| {
            format!(
                "[service.s{}-{n}]\nroute = \"s{round}-{n}.test\"\nexternal = \"{}\"\n",
                round % 2,
                origin.address
            )
        };
        let passing: String =
            (1..50).map(external).chain([service(&format!("real{round}"), "v1", "")]).collect();
        fleet.write("fleet.toml", web.clone() + if round < last { &passing } else { "" });
        fleet.run(&["apply", "--prune", "--yes"]).ok();
        for host in [format!("real{round}.test"), format!("s{round}-49.test")] {
            assert_eq!(fleet.get(&host, "/").status, if round < last { 200 } else { 404 });
        }
    }
    load.finish_without_failures();
    assert_eq!(fleet.reloads(), [0]);
    assert_no_server_is_left_over(&fleet, "web");
    kit::until("no backend is left over", || {
        haproxy::admin(&fleet.proxy_dir(0), "show backend").matches("svc.").count() == 1
    });
}

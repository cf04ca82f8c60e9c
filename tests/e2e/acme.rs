//! Automatic certificates, from Pebble on loopback.

use std::net::SocketAddr;

use kit::pebble::Pebble;
use kit::tls::{TestCa, leaf};
use kit::{DevFleet, Load, eventually, http, items, service};
use serde_json::Value;

use crate::edge::listeners;
use crate::{BRANCHES, Paused, finish, fleet, fleet_on, run, scratch, text};

const DAY: u32 = 86_400;

/// The CA's requests go to the last proxy, which is the last to get a render.
fn pebble_for(fleet: &DevFleet, life_seconds: u32) -> (Pebble, Vec<SocketAddr>) {
    let port = fleet.proxies().last().unwrap().port();
    (Pebble::start(fleet, port, life_seconds), listeners(fleet, 5))
}

fn table(https: &[SocketAddr], pebble: &Pebble, more: &str) -> String {
    format!("[proxy]\nhttps = {}\n[proxy.acme]\n{}{more}\n", https[0].port(), pebble.keys())
}

fn secure(name: &str, hosts: &[&str]) -> String {
    let routes: Vec<_> =
        hosts.iter().map(|it| format!("{{ host = {it:?}, tls = true }}")).collect();
    service(name, "v1", &format!("route = [{}]", routes.join(", ")))
}

fn certificate<'a>(status: &'a Value, host: &str) -> &'a Value {
    let found = items(&status["certificates"]).iter().find(|it| it["hosts"][0] == host);
    found.unwrap_or(&Value::Null)
}

#[track_caller]
fn await_https(ca: &TestCa, https: &[SocketAddr], host: &str) {
    for address in https {
        let (mut connection, _) = eventually("it has a certificate", || ca.connect(*address, host));
        assert_eq!(connection.request("GET", host, "/", "").unwrap().status, 200);
    }
}

#[test]
fn a_certificate_is_issued_and_renewed_under_load_with_no_reload() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    // With `renew_before` above its life, it is renewed after a tenth of that.
    let (pebble, https) = pebble_for(&fleet, 100);
    let table = table(&https, &pebble, "email = \"ops@shop.test\"\nrenew_before = \"1d\"")
        + "[proxy.snippets]\nfrontend = \"http-request deny if { path_beg /.well-known/ }\"\n";
    fleet.apply(&(table.clone() + &service("shop", "v1", ""))).ok();
    let (pids, reloads, ca) = (fleet.workload_pids(), fleet.reloads(), pebble.trust());

    fleet.write("fleet.toml", table + &secure("shop", &["shop.test"]));
    let plan = run(&fleet, "plan --out secure.plan").ok().says("+ certificate for shop.test");
    let applied = run(&fleet, "apply secure.plan --yes").ok();
    // It has succeeded only once this is true.
    let served = |address: &SocketAddr| ca.connect(*address, "shop.test").unwrap().1;
    let first = served(&https[0]);
    for address in https.iter() {
        served(address);
    }
    assert_eq!(http::get(fleet.proxy(0), "shop.test", "/").unwrap().status, 308);

    let load = Load::over_tls(&https, "shop.test", &ca);
    kit::until("every proxy has the next", || https.iter().all(|it| served(it) != first));
    finish(load);
    assert_eq!((fleet.workload_pids(), fleet.reloads()), (pids, reloads));
    assert!(pebble.count("Attempting to validate w/ HTTP") >= 2);
    let status = fleet.status();
    let shown = certificate(&status, "shop.test");
    assert_eq!((text(&shown["state"]), text(&shown["source"])), ("valid", "acme"));
    assert!(shown["expires_at"].is_string() && shown["failure_count"] == 0, "{shown}");
    assert!(items(&status["proxies"]).iter().all(|proxy| proxy["drift_count"] == 0));
    run(&fleet, "events").ok().says("renewed the certificate for shop.test");

    let commands = ["status", "cert ls", "events", "audit", "proxy config", "proxy diff", "plan"];
    let mut texts = commands.map(|line| run(&fleet, &format!("{line} --json")).stdout).to_vec();
    let logs = fleet.daemons().into_iter().map(|name| format!("fleet/{name}/output.log"));
    let files = logs.chain(["secure.plan".into()]);
    texts.extend(files.map(|file| std::fs::read_to_string(fleet.path(file)).unwrap()));
    texts.extend([plan.stdout, applied.stdout]);
    // The second is how every P-256 key in PKCS #8 begins.
    for secret in ["PRIVATE KEY", "MIGHAgEAMBMGByqGSM49"] {
        assert!(texts.iter().all(|text| !text.is_empty() && !text.contains(secret)), "{texts:?}");
    }
}

#[test]
fn the_ca_is_told_once_every_edge_has_the_challenge_and_a_restart_keeps_the_order() {
    let fleet = fleet().nodes(1).proxies(2).start();
    let (pebble, https) = pebble_for(&fleet, 90 * DAY);
    let table = table(&https, &pebble, "");
    fleet.apply(&(table + &secure("shop", &["shop.test"]))).ok();
    let (ca, validations) = (pebble.trust(), pebble.count("Attempting to validate"));
    let served = || ca.connect(https[0], "shop.test").unwrap().1;
    let waits = |status: &Value| {
        let wait = certificate(status, "shop.test")["wait"].as_str();
        wait.is_some_and(|wait| wait.contains("edge-2 to hold the challenge"))
    };

    let (paused, mut orders) = (Paused::new(fleet.daemon_pid("edge-2")), 1);
    // Whatever it is told, Pebble reuses one authorization in a hundred, and then sets no challenge.
    let first = eventually("an order needs a challenge", || {
        let before = served();
        run(&fleet, "cert renew shop.test").ok();
        orders += 1;
        let status = fleet.status_once("it waits or ends", |it| waits(it) || served() != before);
        if waits(&status) { Ok(before) } else { Err(orders) }
    });
    let map = std::fs::read_to_string(fleet.proxy_dir(0).join("current/acme.map")).unwrap();
    let (path, answer) = map.trim().split_once(' ').unwrap();
    assert_eq!(fleet.get("shop.test", path).body, answer);
    fleet.kill_daemons(&["coordinator"]);
    fleet.status_once("the order waits for edge-2 alone", waits);
    assert_eq!(pebble.count("Attempting to validate"), validations);

    drop(paused);
    for address in &https {
        kit::until("it is renewed", || ca.connect(*address, "shop.test").unwrap().1 != first);
    }
    assert_eq!((pebble.count("POST /sign-me-up"), pebble.count("POST /order-plz")), (1, orders));
    fleet.converged();
    assert_eq!(fleet.get("shop.test", path).status, 308);

    // A service that comes back finds its certificate.
    run(&fleet, "rm shop --yes").ok();
    assert!(ca.connect(https[0], "shop.test").is_err());
    fleet.apply(&secure("shop", &["shop.test"])).ok();
    await_https(&ca, &https, "shop.test");
    assert_eq!(pebble.count("POST /order-plz"), orders);

    // The old certificate is served while the CA is down, and after it has lost the account.
    let pebble = pebble.restarted(&fleet, || {
        run(&fleet, "cert renew shop.test").ok();
        fleet
            .status_once("it has failed", |it| certificate(it, "shop.test")["problem"].is_string());
        run(&fleet, "status").ok().says("cannot talk to 127.0.0.1").says("was not renewed");
        await_https(&ca, &https, "shop.test");
    });
    eventually("the new CA has issued one", || {
        run(&fleet, "cert renew shop.test").ok();
        pebble.trust().connect(https[1], "shop.test").map(drop)
    });
}

#[test]
fn a_host_that_fails_holds_up_no_other_and_breaks_nothing_that_works() {
    let fleet = fleet().nodes(1).proxies(2).start();
    let (pebble, https) = pebble_for(&fleet, 90 * DAY);
    let (table, ca) = (table(&https, &pebble, ""), pebble.trust());
    for host in ["bad.test", "old.test", "own.test"].iter() {
        pebble.misdirect(host);
    }
    let file = table.clone() + &secure("shop", &["bad.test", "good.test"]);
    fleet.apply(&(file + &service("old", "v1", ""))).ok().says("no certificate for bad.test");
    await_https(&ca, &https, "good.test");
    run(&fleet, "status").ok().says("bad.test has no certificate").says("connection refused");
    run(&fleet, "events").ok().says("The next try is in 1m");
    assert_eq!(["bad.test", "good.test"].map(|host| fleet.get(host, "/").status), [200, 308]);
    fleet.write("fleet.toml", secure("shop", &["bad.test"]));
    run(&fleet, "plan").ok().says("the last try failed");

    // Redirecting a host that has no certificate would fail its requests.
    let load = Load::of(&fleet.proxies(), "old.test", &[("GET", "/")]);
    fleet.apply(&secure("old", &["old.test"])).exits(1).says("old.test has no certificate");
    finish(load);

    // Neither would giving up a certificate from a file.
    let own_ca = TestCa::quick();
    let own = own_ca.issue(&["own.test"]);
    fleet.write("own.pem", &own);
    let with_file = table.replace("[proxy]\n", "[proxy]\ncertificates = \"own.pem\"\n");
    fleet.apply(&(with_file + &secure("own", &["own.test"]))).ok();
    assert_eq!(certificate(&fleet.status(), "own.test")["source"], "file");
    let load = Load::over_tls(&https, "own.test", &own_ca);
    fleet.apply(&table).exits(1).says("own.test has no certificate");
    finish(load);
    assert_eq!(own_ca.connect(https[1], "own.test").unwrap().1, leaf(&own));

    let reloads = fleet.reloads();
    for host in ["bad.test", "old.test", "own.test"].iter() {
        pebble.mend(host);
    }
    run(&fleet, "cert renew bad.test").ok();
    await_https(&ca, &https, "bad.test");
    kit::until("it is redirected at last", || fleet.get("bad.test", "/").status == 308);
    fleet.apply(&table).ok();
    assert!(https.iter().all(|address| ca.connect(*address, "own.test").is_ok()));
    assert_eq!(
        (fleet.reloads(), &fleet.converged()["warnings"]),
        (reloads, &serde_json::json!([]))
    );
    run(&fleet, "cert renew other.test").exits(1).says("has no automatic certificate");
}

#[test]
fn what_acme_cannot_do_is_refused_with_its_place() {
    let scratch = scratch();
    for (keys, host, error) in [
        ("", "*.shop.test", "cannot get one for a wildcard"),
        ("", "10.0.0.1", "cannot get one for an IP address"),
        ("email = \"ops\"", "shop.test", "proxy.acme.email"),
        ("directory = \"http://ca.test/dir\"", "shop.test", "is not an https:// URL"),
        ("ca = \"missing.pem\"", "shop.test", "proxy.acme.ca"),
        ("emial = \"ops@shop.test\"", "shop.test", "the nearest valid key is `email`"),
    ] {
        scratch.write("fleet.toml", format!("[proxy.acme]\n{keys}\n{}", secure("shop", &[host])));
        run(&scratch, "validate").exits(2).says(error).says("fleet.toml:");
    }
}

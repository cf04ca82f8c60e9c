//! What a worker from before a reload does with its clients.

use std::io::{BufRead, Read, Write};

use kit::http::{self, Connection, Response};
use kit::tls::TestCa;
use kit::{DevFleet, haproxy, is_running, service};

use crate::reloads::force_reload;
use crate::{BRANCHES, Held, await_wait, fleet_on, pid};

const LONG_DRAIN: &str = "drain = '20m'\ntimeouts.response = '20m'";

fn edges(fleet: &DevFleet) -> std::ops::Range<usize> {
    0..fleet.proxies().len()
}

#[test]
fn a_request_in_flight_holds_its_own_replica_and_no_other() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&(service("web", "v1", LONG_DRAIN) + &service("other", "v1", LONG_DRAIN))).ok();
    let held: Vec<_> =
        edges(&fleet).map(|at| Held::begin(&fleet, fleet.proxy(at), "web.test")).collect();
    let old = held[0].pid;
    force_reload(&fleet, 0);
    fleet.apply(&service("other", "v2", LONG_DRAIN)).ok();

    let update = fleet.start_apply(&service("web", "v2", LONG_DRAIN));
    // The wait names the first proxy that holds it, so each in turn is shown to hold it.
    for (index, held) in held.into_iter().enumerate() {
        let edge = format!("edge-{}", index + 1);
        await_wait(&fleet, &format!("to drain on {edge} (1 request in flight)"));
        fleet.kill_daemons(&[&edge]);
        await_wait(&fleet, &format!("to drain on {edge} (1 request in flight)"));
        assert_eq!(http::get(fleet.proxy(index), "web.test", "/").unwrap().word(0), "v2");
        held.succeeds();
    }
    update.wait().ok();
    assert!(!is_running(old));
}

/// The request as the replica got it, and the headers that snippets added to the answer.
fn as_seen(response: &Response) -> (String, usize) {
    assert_eq!(response.status, 200, "{response:?}");
    let (_, head) = response.body.split_once('\n').unwrap();
    (head.into(), response.head.matches("x-answer: ").count())
}

fn ask<S: Read + Write>(connection: &mut Connection<S>) -> Response {
    connection
        .send("POST", "web.test", "/shop/x?echo", "x-forwarded-for: 192.0.2.1\r\n", "x")
        .unwrap();
    connection.receive().unwrap()
}

#[test]
fn idle_clients_reach_the_new_replica_and_are_seen_as_before() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    let ca = TestCa::new();
    fleet.write("web.pem", ca.issue(&["web.test"]));
    let file = |version: &str, client: &str| {
        let rules = |place: &str| {
            format!(
                "http-request add-header x-{place} %[src],%[dst_port],%[ssl_fc],%[ssl_fc_sni]\n\
                 http-response add-header x-answer {place}\nhttp-after-response add-header x-answer late-{place}"
            )
        };
        let route = "route = { host = 'web.test', path = '/shop', strip = true, tls = true, redirect = false }";
        format!(
            "[proxy]\nhttps = ':{}'\ncertificates = ['web.pem']\n\
             timeouts = {{ request = '20m', keep_alive = '20m', client = '{client}' }}\n\
             snippets = {{ defaults = {:?}, frontend = {:?} }}\n{}",
            fleet.ports.first + 10,
            rules("defaults") + "\noption originalto",
            rules("frontend")
                + "\noption forwardfor header x-client except 10.0.0.0/8\n\
unique-id-format %ci\nunique-id-header x-id",
            service(
                "web",
                version,
                &format!("{LONG_DRAIN}\n{route}\nsnippet = {:?}", rules("backend"))
            ),
        )
    };
    fleet.apply(&file("v1", "20m")).ok();
    let old = pid(&fleet.replicas("web")[0]);
    let mut clients: Vec<_> = edges(&fleet)
        .map(|at| {
            let https = ([127, 0, 0, 1], fleet.ports.first + 10 + at as u16).into();
            let open = || Connection::open(fleet.proxy(at)).unwrap();
            let (mut plain, mut secure, mut upgrading) =
                (open(), ca.connect(https, "web.test").unwrap().0, open());
            let seen = [as_seen(&ask(&mut plain)), as_seen(&ask(&mut secure))];
            assert!(seen[1].0.contains(",1,web.test") && seen[1].1 == 8, "{seen:?}");
            for header in ["x-original-to", "x-client", "x-id"] {
                let line = format!("{header}: 127.0.0.1");
                assert_eq!(seen[0].0.to_lowercase().matches(&line).count(), 1, "{seen:?}");
            }
            ask(&mut upgrading);
            (plain, secure, upgrading, seen)
        })
        .collect();

    // The drain is far longer than a test waits, so the idle clients cannot have held these.
    fleet.apply(&file("v2", "21m")).ok();
    fleet.apply(&file("v3", "22m")).ok();
    assert!(!is_running(old));
    for (plain, secure, upgrading, seen) in &mut clients {
        let answers = [ask(plain), ask(secure)];
        assert_eq!(answers.each_ref().map(as_seen), *seen);
        assert!(
            answers.iter().all(|it| it.word(0) == "v3" && it.header("connection") == Some("close"))
        );

        upgrading.send("GET", "web.test", "/shop", "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n", "").unwrap();
        assert_eq!(upgrading.receive().unwrap().status, 101);
        let mut echo = String::new();
        upgrading.0.get_mut().write_all(b"ping\n").unwrap();
        upgrading.0.read_line(&mut echo).unwrap();
        assert_eq!(echo, "ping\n");
    }
    drop(clients);
    fleet.status_once("the old workers have gone", |status| {
        kit::items(&status["proxies"])
            .iter()
            .all(|proxy| kit::items(&proxy["old_worker_pids"]).is_empty())
    });
}

#[test]
fn a_connection_that_had_sent_nothing_is_forwarded_too() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&service("web", "v1", LONG_DRAIN)).ok();
    force_reload(&fleet, 0);
    let open = |at| {
        let connection = Connection::open(fleet.proxy(at)).unwrap();
        kit::until("the worker has accepted it", || {
            haproxy::admin(&fleet.proxy_dir(at), "show info")
                .lines()
                .any(|line| line == "CurrConns: 1")
        });
        connection
    };
    let silent: Vec<_> = edges(&fleet).map(open).collect();
    force_reload(&fleet, 1);
    fleet.apply(&service("web", "v2", LONG_DRAIN)).ok();
    for mut connection in silent {
        assert_eq!(connection.request("POST", "web.test", "/", "x").unwrap().word(0), "v2");
    }
}

#[test]
fn a_local_proxy_forwards_a_callers_idle_connection() {
    let fleet = crate::fleet().nodes(1).start();
    let user = |name, used| service(name, "v1", &format!("uses = ['{used}']"));
    fleet.apply(&(service("api", "v1", LONG_DRAIN) + &user("web", "api"))).ok();
    let port = fleet.get("web.test", "/env?API_PORT").body;
    let mut caller = Connection::open(format!("127.0.0.1:{port}").parse().unwrap()).unwrap();
    assert_eq!(caller.request("POST", "api", "/", "x").unwrap().word(0), "v1");

    fleet.apply(&user("admin", "web")).ok().says("node-1: reloads");
    fleet.apply(&service("api", "v2", LONG_DRAIN)).ok();
    let answer = caller.request("POST", "api", "/", "x").unwrap();
    assert_eq!((answer.word(0), answer.word(1)), ("v2", "api"));
}

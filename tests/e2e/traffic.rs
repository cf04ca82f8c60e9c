//! Ordinary requests that an edge must take, or must not pass on.

use std::io::Write;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};

use kit::http::{self, Connection};
use kit::tls::TestCa;
use kit::{Ports, service};

use crate::reloads::force_reload;
use crate::{Agent, BRANCHES, fleet, fleet_on, run};

#[test]
fn large_headers_pass_and_dot_segments_stay_out_of_a_prefix() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    let part = service(
        "part",
        "v1",
        "route = ['part.test/public', 'whole.test/part', '*.wild.test/public']",
    );
    fleet
        .apply(
            &(part
                + &service(
                    "whole",
                    "v1",
                    "route = ['whole.test', 'whole.test/own', '*.whole.test']",
                )),
        )
        .ok();
    for proxy in fleet.proxies() {
        let with_cookie = |size: usize| {
            let (mut connection, cookie) = (Connection::open(proxy).unwrap(), "x".repeat(size));
            connection
                .send("GET", "whole.test", "/?echo", &format!("cookie: {cookie}\r\n"), "")
                .unwrap();
            connection.receive().is_ok_and(|answer| answer.body.contains(&cookie))
        };
        assert!(with_cookie((30 << 10) - 100) && !with_cookie(33 << 10));

        let status = |host, path: &str| http::get(proxy, host, path).unwrap().status;
        for climb in [
            "../x",
            "..",
            "%2e%2E/x",
            ".%2e/x",
            "..%2fx",
            "a%2F..%2F..%2Fx",
            "..;/x",
            "..\\x",
            "..%5cx",
        ] {
            for (host, prefix, expected) in [
                ("part.test", "/public", 400),
                ("a.wild.test", "/public", 400),
                ("whole.test", "/part", 400),
                ("whole.test", "/own", 200),
                ("a.whole.test", "/any", 200),
                ("none.test", "/public", 404),
            ] {
                assert_eq!(
                    status(host, &format!("{prefix}/{climb}")),
                    expected,
                    "{host}{prefix}/{climb}"
                );
            }
        }
        for path in ["/public/a..b", "/public/...", "/public/..a", "/public/x?next=/../y"] {
            assert_eq!(status("part.test", path), 200, "{path}");
        }
    }
}

#[test]
fn a_load_balancer_in_front_gives_the_clients_address_and_the_public_port() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.write("web.pem", TestCa::new().issue(&["safe.test"]));
    let (https, tcp) = (fleet.ports.first + 10, fleet.ports.first + 15);
    let file = |trusted: &str, client: &str| {
        format!(
            "[proxy]\nhttps = ':{https}'\ncertificates = ['web.pem']\nredirect_port = 4443\n\
             proxy_protocol = true\ntrusted_proxies = ['{trusted}']\n\
             timeouts = {{ keep_alive = '20m', client = '{client}' }}\n{}{}",
            service("web", "v1", "route = ['web.test', { host = 'safe.test', tls = true }]"),
            service("raw", "v1", &format!("route = {{ tcp = {tcp} }}")),
        )
    };
    fleet.apply(&file("127.0.0.1", "20m")).ok();
    let balanced = |proxy: SocketAddr| {
        let mut connection = Connection::open(proxy).unwrap();
        connection.0.get_mut().write_all(b"PROXY TCP4 192.0.2.7 192.0.2.1 5000 80\r\n").unwrap();
        connection
    };
    let is_seen = |connection: &mut Connection| {
        connection.send("GET", "web.test", "/?echo", "x-forwarded-for: 10.0.0.1\r\n", "").unwrap();
        let seen = connection.receive().unwrap().body;
        seen.contains("x-forwarded-for: 192.0.2.7\r\n") && !seen.contains("10.0.0.1")
    };
    let mut kept: Vec<_> = fleet.proxies().into_iter().map(balanced).collect();
    for (connection, offset) in kept.iter_mut().zip(0..) {
        assert!(is_seen(connection));
        let redirect = connection.request("GET", "safe.test", "/a", "").unwrap();
        assert_eq!(redirect.header("location"), Some("https://safe.test:4443/a"));
        let mut raw = balanced(([127, 0, 0, 1], tcp + offset).into());
        assert!(raw.request("GET", "any", "/?echo", "").unwrap().body.contains("\nGET /?echo"));
    }

    fleet.apply(&file("192.0.2.200", "21m")).ok();
    assert!(kept.iter_mut().all(is_seen), "an old worker has lost the address");
    for proxy in fleet.proxies() {
        assert!(
            !balanced(proxy).request("GET", "web.test", "/", "").is_ok_and(|it| it.status == 200)
        );
        assert_eq!(http::get(proxy, "web.test", "/").unwrap().status, 200);
    }
}

#[test]
fn an_edge_takes_ipv6_clients_unless_it_is_told_not_to() {
    if TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        return kit::skip("IPv6 on loopback");
    }
    let (fleet, ports) = (fleet().nodes(1).proxies(0).start(), Ports::claim());
    let (port, token) = (fleet.ports.first + 5, run(&fleet, "token create --edge").ok().stdout);
    let plain = Agent::command(&fleet, "edge", &ports);
    let mut arguments: Vec<_> = plain.get_args().map(|it| it.to_str().unwrap()).collect();
    let at = arguments.iter().position(|it| *it == "--token").unwrap();
    arguments[at + 1] = token.trim();
    let mut command = fleet.command(&arguments);
    command.args(["--http", &format!(":{port}")]);
    let _edge = Agent::start(&fleet, "edge", command);
    crate::await_node(&fleet, "edge", "ready");
    fleet.converged();
    fleet.apply(&service("web", "v1", "")).ok();

    let seen_as = |ip: &str| {
        let answer = http::get(SocketAddr::new(ip.parse().unwrap(), port), "web.test", "/?echo");
        answer.is_ok_and(|it| it.body.contains(&format!("x-forwarded-for: {ip}\r\n")))
    };
    assert!(seen_as("::1") && seen_as("127.0.0.1"));
    force_reload(&fleet, 0);
    assert!(seen_as("::1") && seen_as("127.0.0.1"));
    fleet.apply("[proxy]\nipv6 = false").ok();
    kit::until("the listener is closed", || !seen_as("::1"));
    assert!(seen_as("127.0.0.1"));
}

//! Requests a second through our render, against files that an operator would write by hand.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use kit::{DevFleet, Ports, Running, Scratch, eventually, haproxy};

use crate::BINARY;

const ROUNDS: usize = 31;
const TIMEOUTS: &str =
    "defaults\n  mode http\n  timeout connect 3s\n  timeout client 60s\n  timeout server 60s\n";

/// The forwarded headers, the retries, and a host in any case, with or without a port, and a prefix.
const EQUIVALENT: [&str; 2] = [
    "  timeout http-request 20s
  timeout http-keep-alive 25s
  retries 3
  option redispatch 1
  retry-on conn-failure empty-response junk-response
",
    "  http-request del-header x-forwarded- -m beg
  http-request del-header forwarded
  http-request del-header x-real-ip
  http-request add-header x-forwarded-for %[src]
  http-request set-header x-forwarded-proto %[ssl_fc,iif(https,http)]
  http-request disable-l7-retry unless { method GET HEAD OPTIONS PUT DELETE }
  http-request set-var(txn.path) path
  use_backend %[req.fhdr(host),word(1,:),lower,concat(,txn.path,/),map_beg(prefixes.map)]
",
];
const BARE: [&str; 2] = ["", "  use_backend %[req.hdr(host),map_str(hosts.map)]\n"];

fn start(program: &Path, configuration: String, routes: usize) -> (Running, Scratch) {
    // Linux shares the cores out by session, and an agent's HAProxy has one to itself.
    let scratch = Scratch::new("setsid");
    let map = |end: &str| (0..routes).map(|n| format!("s{n}.test{end} s{n}\n")).collect::<String>();
    scratch.write("hosts.map", map(""));
    scratch.write("prefixes.map", map("/"));
    scratch.write("haproxy.cfg", format!("global\n  maxconn 1000\n{TIMEOUTS}{configuration}"));
    (scratch.spawn(&[program.to_str().unwrap(), "-f", "haproxy.cfg"]), scratch)
}

fn requests_a_second(proxy: SocketAddr, host: &str) -> f64 {
    let mut wrk = Command::new("wrk");
    wrk.args([
        "-t1",
        "-c32",
        "-d1s",
        "-H",
        &format!("Host: {host}"),
        &format!("http://{proxy}/a/b"),
    ]);
    let output = Running::start(wrk).wait().ok().stdout;
    assert!(!output.contains("Non-2xx") && !output.contains("errors"), "{output}");
    let rate = output.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    rate.unwrap().trim().parse().unwrap()
}

pub fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [values[values.len() / 2], values[0], values[values.len() - 1]]
}

pub fn against_hand_written() {
    let Some(program) = haproxy::branch("3.4") else { return };
    for routes in [10, 5000] {
        let ports = Ports::claim();
        let at = |offset| SocketAddr::from(([127, 0, 0, 1], ports.first + offset));
        let answer = "http-request return status 200 content-type text/plain string ok";
        let _origin =
            start(&program, format!("frontend origin\n  bind {}\n  {answer}\n", at(0)), 0);
        let by_hand = |offset, [defaults, rules]: [&str; 2]| {
            let backend = |n| format!("backend s{n}\n  server one {} check inter 60s\n", at(0));
            let backends: String = (0..routes).map(backend).collect();
            let frontend = format!("frontend http\n  bind {}\n{rules}", at(offset));
            start(&program, format!("{defaults}{frontend}{backends}"), routes)
        };
        let _others = [by_hand(1, EQUIVALENT), by_hand(2, BARE)];
        let fleet =
            DevFleet::builder(&*BINARY).nodes(0).haproxies(std::slice::from_ref(&program)).start();
        let service = |n| {
            format!(
                "[service.s{n}]\nroute = \"s{n}.test\"\nexternal = \"{}\"\nhealth.interval = \"60s\"\n",
                at(0)
            )
        };
        fleet.apply(&(0..routes).map(service).collect::<String>()).ok();

        let (proxies, host) = ([fleet.proxy(0), at(1), at(2)], format!("s{}.test", routes - 1));
        proxies
            .iter()
            .for_each(|proxy| drop(eventually("it listens", || kit::http::connect(*proxy))));
        // In turn, so that a slow spell of the machine meets all three.
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| proxies.map(|it| requests_a_second(it, &host))).collect();
        let [median, ..] = spread(rounds.iter().map(|round| round[0]).collect());
        println!("{routes} routes: {median:.0} requests a second through our render");
        for (index, name) in [(1, "an equivalent"), (2, "a bare")] {
            let [median, least, most] =
                spread(rounds.iter().map(|it| 100.0 * it[0] / it[index]).collect());
            println!("  {median:.1}% of {name} file ({least:.0}% to {most:.0}%; {ROUNDS} rounds)");
        }
    }
}

//! Requests from an edge to a replica on another installed host, through the mesh and without one.

use std::process::Command;

use kit::Running;
use kit::hosts::Hosts;

use crate::BINARY;
use crate::throughput::spread;

const ROUNDS: usize = 9;
/// Each with its connections and its path.
const LOADS: [(&str, u32, &str); 3] = [
    ("one connection", 1, "/"),
    ("32 connections", 32, "/"),
    ("8 connections, answers of 1 MiB", 8, "/read?/srv/large"),
];

fn fleet(package: &str, init_flags: &str) -> Option<Hosts> {
    let hosts = Hosts::boot(2)?;
    for host in hosts.all() {
        std::fs::copy(package, host.path("/root/tidewall.deb")).unwrap();
        host.sh("dpkg -i tidewall.deb; yes | head -c 1M >/srv/large; chmod 644 /srv/large");
    }
    let init = hosts[0].sh(&format!("tidewall init --edge --json {init_flags}")).json();
    hosts[1].sh(init["join_command"].as_str().unwrap());
    std::fs::copy(kit::workload(), hosts[0].path("/root/workload")).unwrap();
    let file = kit::service("web", "v1", "").replace(kit::workload().to_str().unwrap(), "workload");
    std::fs::write(hosts[0].path("/root/fleet.toml"), file).unwrap();
    hosts[0].sh("tidewall apply --yes");
    Some(hosts)
}

fn milliseconds(text: &str) -> f64 {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap());
    let factor = [("us", 0.001), ("ms", 1.0), ("s", 1000.0)].into_iter().find(|it| it.0 == unit);
    number.parse::<f64>().unwrap() * factor.unwrap().1
}

/// Requests a second, then the median and the 99th percentile of their times.
fn round(hosts: &Hosts, connections: u32, path: &str) -> [f64; 3] {
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "-d2s", "--latency", "-H", "Host: web.test"]);
    wrk.args([format!("-c{connections}"), format!("http://127.0.0.1{path}")]);
    let output = hosts.network(0).start(wrk).wait().ok().stdout;
    assert!(!output.contains("Non-2xx") && !output.contains("errors"), "{output}");
    let value = |label| output.lines().find_map(|it| it.trim().strip_prefix(label)).unwrap().trim();
    [
        value("Requests/sec:").parse().unwrap(),
        milliseconds(value("50%")),
        milliseconds(value("99%")),
    ]
}

pub fn with_and_without() {
    let out = tempfile::tempdir().unwrap();
    let mut build = Command::new(kit::repository().join("scripts/build-deb"));
    build.arg(&*BINARY).arg(out.path()).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = Running::start(build).wait().ok().stdout;
    let [Some(meshed), Some(plain)] = ["", "--no-mesh"].map(|it| fleet(package.trim(), it)) else {
        return;
    };
    let mesh = meshed[0].sh("tidewall mesh status --json").json();
    println!("WireGuard: {}", mesh["nodes"][0]["wireguard"]);
    for (load, connections, path) in LOADS {
        // In turn, so that a slow spell of the machine meets both.
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| [&plain, &meshed].map(|it| round(it, connections, path))).collect();
        for (index, name) in ["without", "through the mesh"].into_iter().enumerate() {
            let [[rate, least, most], [median, ..], [slow, ..]] =
                [0, 1, 2].map(|at| spread(rounds.iter().map(|it| it[index][at]).collect()));
            println!(
                "{load}, {name}: {rate:.0} a second ({least:.0} to {most:.0}); median {median:.2} ms, 99% {slow:.2} ms"
            );
        }
    }
}

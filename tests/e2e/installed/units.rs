//! What systemd and the package manager can do to the daemons without harm.

use kit::hosts::Hosts;
use kit::{items, until};

use super::{is_served, load, replicas, settled};

const DAEMONS: &str = "tidewall-agent tidewall-coordinator";

fn daemon_pids(hosts: &Hosts) -> Vec<String> {
    let script = format!("systemctl show --value -p MainPID {DAEMONS}");
    let printed: String = hosts.all().iter().map(|host| host.sh(&script).stdout).collect();
    let pids: Vec<_> =
        printed.split_whitespace().filter(|pid| *pid != "0").map(String::from).collect();
    assert_eq!(pids.len(), 4, "three agents and a coordinator: {printed}");
    pids
}

pub fn restarts_and_a_reinstall_touch_no_replica(hosts: &Hosts) {
    let processes = || {
        let status = settled(hosts);
        let proxy = ["master_pid", "worker_pid", "reloads"]
            .map(|key| status["proxies"][0][key].as_u64().unwrap());
        (replicas(&status), proxy)
    };
    let (before, load) = (processes(), load(hosts));
    assert_eq!(before.0.len(), 6);
    let restart = "systemctl restart tidewall-agent tidewall-handover; systemctl try-restart tidewall-coordinator";
    for script in [restart, "apt-get install -y --reinstall ./tidewall_*.deb"] {
        let old = daemon_pids(hosts);
        for host in hosts.all().iter() {
            host.sh(script);
        }
        assert!(daemon_pids(hosts).iter().zip(&old).all(|(new, old)| new != old), "{script}");
        assert_eq!(processes(), before, "{script}");
        load.await_more(50);
    }
    for unit in ["tidewall-haproxy", "'tidewall-replica@*'"] {
        hosts[0].try_sh(&format!("systemctl restart {unit}")).says("Operation refused");
    }
    assert_eq!(processes(), before);

    hosts[0].sh("systemctl reload tidewall-haproxy");
    until("the proxy has reloaded", || processes().1[2] == before.1[2] + 1);
    hosts[0].sh("tidewall restart web --yes");
    eprintln!("{} requests through restarts and a reinstall", load.finish_without_failures().sent);
}

pub fn a_daemon_that_hangs_is_restarted(hosts: &Hosts) {
    let (host, before) = (&hosts[0], replicas(&settled(hosts)));
    host.sh(&format!(
        "for unit in {DAEMONS}; do
           mkdir /run/systemd/system/$unit.service.d
           printf '[Service]\nWatchdogSec=4\nWatchdogSignal=SIGKILL\n' >/run/systemd/system/$unit.service.d/quick.conf
         done
         systemctl daemon-reload; systemctl restart {DAEMONS}"
    ));
    let show =
        |unit: &str, key: &str| host.sh(&format!("systemctl show --value -p {key} {unit}")).stdout;
    for unit in DAEMONS.split(' ') {
        let run = || (show(unit, "InvocationID"), show(unit, "WatchdogTimestampMonotonic"));
        let mut last = run();
        until("the daemon pings its watchdog", || {
            let (earlier, now) = (std::mem::replace(&mut last, run()), &last);
            earlier.0 == now.0 && earlier.1 != now.1
        });
    }
    host.sh(&format!("systemctl kill --signal=STOP {DAEMONS}"));
    for unit in DAEMONS.split(' ') {
        until("systemd has restarted it", || show(unit, "NRestarts") != "0\n");
    }
    host.sh(&format!(
        "rm -r /run/systemd/system/tidewall-*.d; systemctl daemon-reload; systemctl restart {DAEMONS}"
    ));
    assert_eq!(replicas(&settled(hosts)), before);
}

pub fn the_journal_has_levels(hosts: &Hosts) {
    let lines = |host: usize, unit: &str, level: &str| {
        hosts[host].sh(&format!("journalctl -o cat -u tidewall-{unit} -p {level}..{level}")).stdout
    };
    assert!(lines(0, "coordinator", "info").contains("\nhost-2 joined from 10.0.0.2"));
    assert!(lines(0, "haproxy", "notice").contains("[NOTICE]"));

    hosts[0].sh("systemctl stop tidewall-coordinator");
    hosts[1].sh("systemctl restart tidewall-agent");
    until("the agent warns", || {
        lines(1, "agent", "warning").contains("waiting for the coordinator")
    });
    assert!(!lines(1, "agent", "info").contains("waiting for the coordinator"));
    hosts[1].try_sh("tidewall doctor").exits(1).says("fix: start the coordinator");
    hosts[1].try_sh("tidewall leave --yes").exits(1).says("--force");
    hosts[0].sh("systemctl start tidewall-coordinator");

    // A fatal error reaches both the journal and whoever has run `join`.
    hosts[1].sh("systemctl stop tidewall-agent");
    let taken = hosts.network(1).within(|| std::net::TcpListener::bind("10.0.0.2:7401").unwrap());
    let report = hosts[1].try_sh("tidewall doctor --json").exits(1).json();
    for check in ["daemons", "ports"] {
        let finds = |it: &serde_json::Value| {
            it["check"] == check && it["level"] == "problem" && it["fix"].is_string()
        };
        assert!(items(&report["findings"]).iter().any(finds), "{check}: {report}");
    }
    let join =
        hosts[0].sh("tidewall init --json").json()["join_command"].as_str().unwrap().to_owned();
    hosts[1].try_sh(&join).exits(1).says("did not start: cannot listen on 10.0.0.2:7401");
    drop(taken);
    hosts[1].sh(&join);
    settled(hosts);
}

pub fn removal_keeps_the_traffic_and_a_purge_ends_it(hosts: &Hosts) {
    let (before, load) = (replicas(&settled(hosts)), load(hosts));
    hosts[0].sh("apt-get remove -y tidewall").says("run on");
    load.await_more(50);
    hosts[0].sh("apt-get install -y ./tidewall_*.deb");
    assert_eq!(replicas(&settled(hosts)), before);
    load.finish_without_failures();

    hosts[0].sh("apt-get purge -y tidewall; test -f /var/lib/tidewall/coordinator/ca.key");
    assert!(!is_served(hosts));
    assert_eq!(
        hosts[0].sh("systemctl list-units --no-legend --state=running 'tidewall*'").stdout,
        ""
    );
}

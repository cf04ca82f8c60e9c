//! The fourth host is on the network, and in no fleet.

use kit::hosts::{Host, Hosts};
use kit::until;

use super::{apply, recovery, settled};
use crate::text;

fn reaches(host: &Host, address: &str) -> bool {
    let (ip, port) = address.split_once(':').unwrap();
    host.try_sh(&format!("timeout 2 bash -c ': </dev/tcp/{ip}/{port}'")).code == Some(0)
}

pub fn only_members_reach_the_fleets_ports(hosts: &Hosts) {
    let (status, stranger) = (settled(hosts), &hosts[3]);
    assert_eq!(status["warnings"], serde_json::json!([]));
    let database = text(&kit::DevFleet::replicas_in(&status, "db")[0]["address"]).to_owned();
    let local_port = hosts[0].sh("tidewall exec web -- sh -c 'echo $DB_HOST:$DB_PORT'").stdout;
    for address in [&database, local_port.trim()] {
        until("a member gets through", || reaches(&hosts[2], address));
        assert!(!reaches(stranger, address), "{address}");
    }
    hosts[1].sh("systemd-run --unit=own python3 -m http.server 27017");
    for address in ["10.0.0.1:80", "10.0.0.1:7400", "10.0.0.2:7401", "10.0.0.2:27017"] {
        until("what is not the fleet's is left alone", || reaches(stranger, address));
    }

    // As Docker publishes a port: the connection is turned elsewhere before the host's own input.
    let port = database.split_once(':').unwrap().1;
    hosts[1].sh(&format!("nft 'table ip docker {{ chain turn {{ type nat hook prerouting priority dstnat; tcp dport {port} dnat to 10.0.0.2:27017; }}; }}'"));
    assert!(reaches(&hosts[2], &database) && !reaches(stranger, &database));
    hosts[1].sh("systemctl stop own; nft flush ruleset");
    until("its table is back", || !reaches(stranger, &database));

    apply(hosts, &recovery::file("allow_from = ['10.0.0.4']"));
    until("it is let in", || reaches(stranger, &database));
    apply(hosts, &recovery::file(""));
    until("it is shut out", || !reaches(stranger, &database));
}

pub fn doctor_finds_another_firewall(hosts: &Hosts) {
    hosts[1].sh("tidewall doctor").says("replica ports are open to host-1, host-3");
    hosts[1].sh("nft 'table inet other { chain in { type filter hook input priority 0; ip saddr 10.0.0.3 tcp dport 20000-29999 drop; }; }'");
    hosts[1]
        .try_sh("tidewall doctor")
        .exits(1)
        .says("a firewall keeps host-3")
        .says("open TCP 20000-29999");
    hosts[1].sh("nft delete table inet other");
}

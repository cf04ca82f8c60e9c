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
    let web = &kit::DevFleet::replicas_in(&status, "web")[0];
    let home_of_web = 1 + hosts.all().iter().position(|it| web["node"] == it.name).unwrap();
    let local_port = hosts[0]
        .sh(&format!("tidewall exec web/{} -- sh -c 'echo $DB_HOST:$DB_PORT'", web["slot"]))
        .stdout;
    let port = database.split_once(':').unwrap().1;
    for address in [&database, local_port.trim()] {
        until("a member gets through", || reaches(&hosts[2], address));
    }
    // A neighbour can send to any address of a host, also to the one in the mesh.
    for (address, home) in [(&database[..], 2), (local_port.trim(), home_of_web)] {
        let ip = address.split_once(':').unwrap().0;
        stranger.sh(&format!("ip route add {ip} via 10.0.0.{home}"));
        assert!(!reaches(stranger, address), "{address}");
        stranger.sh(&format!("ip route delete {ip}"));
    }
    let on_host = format!("10.0.0.2:{port}");
    assert!(!reaches(stranger, &on_host));
    hosts[1].sh("systemd-run --unit=own python3 -m http.server 27017");
    for address in ["10.0.0.1:80", "10.0.0.1:7400", "10.0.0.2:7401", "10.0.0.2:27017"] {
        until("what is not the fleet's is left alone", || reaches(stranger, address));
    }

    // As Docker publishes a port: the connection is turned elsewhere before the host's own input.
    hosts[1].sh(&format!("nft 'table ip docker {{ chain turn {{ type nat hook prerouting priority dstnat; tcp dport {port} dnat to 10.0.0.2:27017; }}; }}'"));
    assert!(reaches(&hosts[2], &database) && !reaches(stranger, &on_host));
    hosts[1].sh("systemctl stop own; nft flush ruleset");
    until("its table is back", || hosts[1].try_sh("nft list table inet tidewall").code == Some(0));

    apply(hosts, &recovery::file("allow_from = ['10.0.0.4']"));
    until("it is let in", || reaches(stranger, &on_host));
    apply(hosts, &recovery::file(""));
    until("it is shut out", || !reaches(stranger, &on_host));
}

pub fn doctor_finds_another_firewall(hosts: &Hosts) {
    hosts[1].sh("tidewall doctor").says("replica ports are open to host-1, host-3");
    let third = hosts[2]
        .sh("ip -oneline -4 address show dev tidewall0 | tr -s ' /' ' ' | cut -d ' ' -f 4")
        .stdout;
    hosts[1].sh(&format!("nft 'table inet other {{ chain in {{ type filter hook input priority 0; ip saddr {} tcp dport 20000-29999 drop; }}; }}'", third.trim()));
    hosts[1]
        .try_sh("tidewall doctor")
        .exits(1)
        .says("a firewall keeps host-3")
        .says("open TCP 20000-29999");
    hosts[1].sh("nft delete table inet other");
}

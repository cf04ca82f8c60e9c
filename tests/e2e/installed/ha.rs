//! A second coordinator, added by the commands of docs/high-availability.md.

use kit::hosts::{Host, Hosts};
use kit::until;

use super::hand_out_the_package;
use crate::each;

/// With an etcd of one member, on the first host.
pub fn move_to_etcd(first: &Host) {
    let (url, peer) = ("http://10.0.0.1:2379", "http://127.0.0.1:2380");
    std::fs::copy("/usr/bin/etcd", first.path("/root/etcd")).unwrap();
    first.sh(&format!(
        "systemd-run /root/etcd --data-dir /root/data --listen-client-urls {url} \
         --advertise-client-urls {url} --listen-peer-urls {peer} \
         --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
    ));
    let enable = format!("tidewall ha enable --yes --etcd {url}");
    until("etcd has the store", || first.try_sh(&enable).code == Some(0));
}

#[test]
fn an_installed_host_becomes_a_coordinator_and_takes_over() {
    let Some(hosts) = Hosts::boot(2) else { return };
    hand_out_the_package(&hosts);
    for host in hosts.all() {
        host.sh("apt-get install -y ./tidewall_*.deb");
    }
    let (first, second) = (&hosts[0], &hosts[1]);
    first.sh("tidewall init --worker");
    move_to_etcd(first);
    let token = first.sh("tidewall token create --role admin --name ha --valid-for 1h").stdout;

    second.sh("mkdir /run/systemd/system/tidewall-coordinator.service.d
        printf '[Service]\nWatchdogSec=4\n' >/run/systemd/system/tidewall-coordinator.service.d/quick.conf
        systemctl daemon-reload");
    let show =
        |key: &str| second.sh(&format!("systemctl show --value -p {key} tidewall-coordinator"));
    let join = format!("tidewall ha join 10.0.0.1 --token {} --json", token.trim());
    let joined = second.sh(&join).json();
    assert_eq!(each(&joined["coordinators"], "state"), ["leader", "standby"]);
    let (invocation, ping) =
        (show("InvocationID").stdout, show("WatchdogTimestampMonotonic").stdout);
    until("the standby pings its watchdog", || show("WatchdogTimestampMonotonic").stdout != ping);
    assert_eq!(second.sh(&join).json(), joined);

    first.sh("tidewall node drain host-1 --yes");
    assert_eq!(second.sh("tidewall ha ls --json").json()["leader"], "host-2");
    first.sh("systemctl stop tidewall-coordinator; tidewall node uncordon host-1 --yes");
    assert_eq!(show("InvocationID").stdout, invocation);
}

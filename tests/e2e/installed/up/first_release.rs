//! `up` as the step from the first release, on a private network.

use std::fs;

use kit::hosts::{Hosts, Root};
use kit::items;
use kit::network::Network;

use super::world::{Servers, User};
use crate::installed::{apply, load, released, replicas, service, settled};
use crate::{each, text};

#[test]
fn a_released_fleet_gets_the_new_package_under_load_and_a_host_that_fails_harms_no_other() {
    let Some(hosts) = Network::new(3).and_then(|it| Hosts::boot_on(it, Root::Blank)) else {
        return;
    };
    let _servers = Servers::with_archive(&hosts, Network::address(99));
    let user = User::on(&hosts[1]);
    for (index, host) in hosts.all().iter().enumerate() {
        host.sh("apt-get update");
        user.give(host, &Network::address(index).to_string());
    }
    let Some(_) = released::set_up(&hosts) else { return };
    hosts[0].sh("useradd --create-home admin; cp -r .ssh ~admin; chown -R admin ~admin
        echo 'admin ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin");
    hosts[2].sh("tidewall leave --yes; mv /etc/apt/sources.list .");
    apply(&hosts, &service("web", "replicas = 4"));
    let (before, load) = (replicas(&settled(&hosts)), load(&hosts));

    let up = "tidewall up root@10.0.0.2 root@10.0.0.3 admin@10.0.0.1 --fleet shop --json";
    user.sh(up).exits(2).says("pass --yes");
    hosts[0].try_sh("tidewall help up").exits(2);
    let run = user.sh(&format!("{up} --yes")).exits(1);
    let problems: Vec<_> =
        items(&run.json()["hosts"]).iter().map(|it| it["problem"].to_string()).collect();
    assert!(
        problems[0] == "null" && problems[1].contains("wireguard") && problems[2] == "null",
        "{run:?}"
    );
    let place =
        |line| run.stderr.find(line).unwrap_or_else(|| panic!("{line} is missing: {run:?}"));
    assert!(
        place("admin@10.0.0.1  waiting for its coordinator") < place("root@10.0.0.2   sending")
    );

    hosts[2].sh("mv sources.list /etc/apt");
    hosts[1].sh("dpkg --purge ca-certificates");
    let again = user.sh(&format!("{up} --yes --with ca-certificates")).ok().json();
    let steps =
        |index: usize| items(&again["hosts"][index]["steps"]).iter().map(text).collect::<Vec<_>>();
    assert_eq!((steps(0), steps(2)), (vec!["install ca-certificates"], vec![]));
    assert!(fs::exists(hosts[1].path("/usr/sbin/update-ca-certificates")).unwrap());

    crate::finish(load);
    assert_eq!(replicas(&settled(&hosts)), before);
    let status = user.sh("tidewall status --json").ok().json();
    assert_eq!(status["fleet_name"], "shop");
    assert_eq!(each(&status["nodes"], "name"), ["host-1", "host-2", "host-3"]);
    assert!(
        items(&status["nodes"]).iter().all(|node| !items(&node["features"]).is_empty()),
        "{status}"
    );
}

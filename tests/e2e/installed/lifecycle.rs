//! Hosts that reboot, leave and join again.

use kit::hosts::Hosts;
use kit::until;

use super::{apply, is_served, load, service, services_on, settled, status};
use crate::{each, node_state};

fn shut_down(hosts: &mut Hosts, index: usize) {
    // The shutdown may end the command before it returns.
    hosts[index].try_sh("systemctl reboot");
    hosts.await_shutdown(index);
}

pub fn a_worker_hands_over_before_it_reboots(hosts: &mut Hosts) {
    hosts[0].sh("tidewall node label host-2 --set disk=ssd --yes");
    apply(hosts, &service("db", "volumes = { data = 'data' }\nplacement.labels.disk = 'ssd'"));
    hosts[1].sh("echo kept >/var/lib/tidewall/agent/volumes/db/1/data/row");
    assert!(services_on(&settled(hosts), "host-2").contains(&"web".into()));

    let load = load(hosts);
    shut_down(hosts, 1);
    let away = status(hosts);
    assert_eq!(services_on(&away, "host-2"), [""; 0]);
    assert_ne!(node_state(&away, "host-2"), Some("ready"));
    let db = kit::items(&away["services"]).iter().find(|it| it["name"] == "db").unwrap();
    assert_eq!((&db["wanted"], &away["converged"]), (&1.into(), &false.into()));

    hosts.start(1);
    assert_eq!(services_on(&settled(hosts), "host-2"), ["db"]);
    hosts[1].sh("cat /var/lib/tidewall/agent/replicas/*/work/data/row").says("kept");
    hosts[1].sh("journalctl -b -1 -u tidewall-handover").says("moves to host-").says("handed over");
    until("its slot has returned", || {
        services_on(&settled(hosts), "host-2").contains(&"web".into())
    });
    eprintln!("{} requests through a reboot", load.finish_without_failures().sent);
}

pub fn the_fleet_reboots_a_host_itself(hosts: &mut Hosts) {
    let load = load(hosts);
    let id = hosts[0].sh("tidewall node reboot host-2 --stop-persistent --yes --no-wait").stdout;
    hosts.await_shutdown(1);
    hosts.start(1);
    hosts[0].sh(&format!("tidewall op watch {id}"));
    assert_eq!(services_on(&settled(hosts), "host-2"), ["db"]);
    hosts[0].sh("tidewall rebalance --yes");
    load.finish_without_failures();
}

pub fn a_host_leaves_and_joins_again_as_an_edge(hosts: &Hosts, join: &str) {
    let (host, load) = (&hosts[2], load(hosts));
    host.try_sh("tidewall leave").exits(2).says("moves to host-").says("--yes");
    hosts[0].try_sh("tidewall leave --yes").exits(1).says("cannot leave");
    assert!(services_on(&settled(hosts), "host-3").contains(&"web".into()));
    for _ in 0..2 {
        host.sh("tidewall leave --yes").says("in no fleet");
    }
    assert_eq!(each(&settled(hosts)["nodes"], "name"), ["host-1", "host-2"]);
    let remains = "systemctl list-units --no-legend 'tidewall*.service'; ls /var/lib/tidewall/agent
        find /etc/systemd -name 'tidewall*'";
    assert_eq!(host.sh(remains).stdout, "");

    let expired = hosts[0].sh("tidewall token create --valid-for 1ms").stdout;
    let command = join.split("tw1.").next().unwrap();
    host.try_sh(&format!("{command}{expired}")).exits(1).says("expired");
    host.try_sh("systemctl is-enabled tidewall-agent").exits(1);
    let token = hosts[0].sh("tidewall token create --edge --worker --label rack=b").stdout;
    host.sh(&format!("{command}{token}")).says("host-3 (worker, edge)");
    hosts[0].sh("tidewall rebalance --yes");
    load.finish_without_failures();
    host.sh("curl --fail --silent --header 'host: web.test' localhost").says("v1");
}

pub fn an_edge_runs_its_hooks_around_a_reboot(hosts: &mut Hosts) {
    let hook = |word: &str| format!("['sh', '-c', 'echo {word} $(id -un) >>/etc/hooks']");
    let (before, after) = (hook("out"), hook("in"));
    let proxy = format!(
        "[proxy]\nbefore_drain = {before}\nafter_return = {after}\ndrain.quiet = '100ms'\n"
    );
    // It has nowhere to go, which must not keep the others there.
    apply(hosts, &(proxy + &service("pinned", "placement.labels.rack = 'b'")));
    assert!(services_on(&settled(hosts), "host-3").contains(&"web".into()));

    let load = load(hosts);
    shut_down(hosts, 2);
    let away = services_on(&status(hosts), "host-3");
    assert!(!away.contains(&"web".into()), "{away:?}");
    hosts.start(2);
    assert_eq!(services_on(&settled(hosts), "host-3"), ["pinned"]);
    hosts[0].sh("tidewall rebalance --yes");
    load.finish_without_failures();
    assert_eq!(hosts[2].sh("cat /etc/hooks").stdout, "out root\nin root\n");
    hosts[2].sh("journalctl -b -1 -p err -u tidewall-handover").says("pinned/1");
    hosts[2].sh("curl --fail --silent --header 'host: pinned.test' localhost");
}

/// It has the coordinator too, which must outlast the handover.
pub fn the_first_host_comes_back_serving(hosts: &mut Hosts) {
    assert!(services_on(&settled(hosts), "host-1").contains(&"web".into()));
    let load =
        hosts.network(2).within(|| kit::Load::mixed(&[super::PROXY], "web.test", "/slow?200"));
    shut_down(hosts, 0);
    load.await_more(50);
    hosts.start(0);
    until("its proxy serves", || is_served(hosts));
    assert_eq!(services_on(&settled(hosts), "host-1"), [""; 0]);
    hosts[0].sh("tidewall rebalance --yes");
    load.finish_without_failures();
}

pub fn force_leaves_a_volume_behind(hosts: &Hosts) {
    hosts[1].try_sh("tidewall leave --yes").exits(1).says("db/1/data");
    let load = load(hosts);
    let left = hosts[1].sh("tidewall leave --yes --force --json").json();
    assert_eq!(left["warnings"], serde_json::json!([]));
    hosts[1].sh(&format!("cat {}/db/1/data/row", left["kept_volumes"])).says("kept");
    assert_eq!(each(&status(hosts)["nodes"], "name"), ["host-1", "host-3"]);
    load.finish_without_failures();
    hosts[0].sh("tidewall rm db --yes");
}

pub fn a_node_past_its_certificate_joins_again(hosts: &Hosts, join: &str) {
    let set_life = |life: &str| {
        hosts[0].sh(&format!(
            "sed -i /certificate_life/d /etc/tidewall/coordinator.toml
             echo 'certificate_life = \"{life}\"' >>/etc/tidewall/coordinator.toml
             systemctl restart tidewall-coordinator"
        ));
    };
    set_life("15s");
    hosts[1].sh(join);
    hosts[0].sh("tidewall rebalance --yes");
    let before = settled(hosts);
    assert!(services_on(&before, "host-2").contains(&"web".into()));
    hosts[0].sh("tidewall freeze");
    hosts[1].sh("systemctl stop tidewall-agent");
    hosts[0].sh("systemctl stop tidewall-coordinator");
    until("its certificate has expired", || {
        hosts[1].try_sh("tidewall doctor").stdout.contains("the node's certificate expired")
    });
    set_life("90d");
    hosts[1].sh("systemctl start tidewall-agent");
    hosts[1].try_sh("tidewall doctor").exits(1).says("fix: run `tidewall join` again");

    hosts[1].sh(join);
    hosts[1].sh("tidewall doctor; test ! -e /run/tidewall/join.env");
    let after = settled(hosts);
    assert_eq!(each(&after["nodes"], "id"), each(&before["nodes"], "id"));
    assert_eq!(super::replicas(&after), super::replicas(&before));
    hosts[0].sh("tidewall resume");
}

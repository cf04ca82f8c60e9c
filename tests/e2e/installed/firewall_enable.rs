//! A fleet that the released package has set up gets its firewall and isolation, with no mesh and no restart.

use std::fs;

use kit::hosts::{Hosts, Root};
use kit::network::Network;
use kit::{DevFleet, Load};
use serde_json::json;

use super::{PROXY, apply, released, replicas, service, settled};
use crate::text;

fn container(name: &str, more: &str) -> String {
    format!(
        "[service.{name}]\nimage.local = 'workload'\ncommand = ['/workload']\ninit = true\nport = 80\nenv.VERSION = 'v1'\n{more}\n"
    )
}

#[test]
fn a_released_fleet_is_isolated_under_load_where_it_runs() {
    let Some(network) = Network::new(2) else { return };
    let Some(hosts) = Hosts::boot_on(network, Root::WithDocker) else { return };
    hosts.all().iter().for_each(|host| host.start_docker(&json!({})));
    let Some(_) = released::set_up(&hosts) else { return };
    let first = &hosts[0];
    fs::copy("/bin/busybox", first.path("/root/busybox")).unwrap();
    // An address that the fleet does not know stands for a stranger.
    first
        .sh("tar c workload busybox | docker import - workload; ip address add 10.0.0.9/32 dev lo");
    let file = [
        container("db", "health = '/healthz'\nplacement.nodes = 'host-2'"),
        container("api", "health = '/healthz'\nreplicas = 2\nuses = ['db']"),
        service("web", "replicas = 2\nuses = ['api']"),
        container("cage", "replicas = 'global'"),
        service("spy", "route = []\nreplicas = 'global'"),
    ];
    apply(&hosts, &file.concat());
    released::step_by_apt(&hosts, 0..2);
    let before = settled(&hosts);
    let url = format!("http://{}/", text(&DevFleet::replicas_in(&before, "db")[0]["address"]));
    let calls = || {
        let of_slot = |slot| {
            [format!("cage/{slot} -- /busybox wget -qO-"), format!("spy/{slot} -- curl -sv")]
                .map(|it| first.try_sh(&format!("tidewall exec {it} {url}")))
        };
        [1, 2].into_iter().flat_map(of_slot)
    };
    let stranger =
        || first.try_sh(&format!("curl -sS --connect-timeout 2 --interface 10.0.0.9 {url}"));
    calls().chain([stranger()]).for_each(|it| drop(it.ok().says("v1 db")));

    let load = hosts
        .network(0)
        .within(|| Load::of(&[PROXY], "web.test", &[("GET", "/call?API/call?DB/"); 4]));
    load.await_more(20);
    first
        .sh("tidewall firewall enable --yes")
        .says("what it `uses`, its own service's slots and the outside world");
    calls().for_each(|it| drop(it.says("Connection refused")));
    stranger().exits(28);
    let after = settled(&hosts);
    assert_eq!(replicas(&after), replicas(&before));
    let warns = |status: &serde_json::Value| status["warnings"].to_string().contains("firewall");
    assert!(warns(&before) && !warns(&after), "{}", after["warnings"]);

    // Each start and stop replaces the tables.
    first.sh("for it in api web cage; do tidewall restart $it --yes; done");
    calls().for_each(|it| drop(it.says("Connection refused")));
    println!("{} requests", load.finish_without_failures().sent);
}

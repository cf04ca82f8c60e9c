//! A fleet of the released package, with processes, containers and a database, moves onto the mesh under load.

use kit::hosts::{Hosts, Root};
use kit::network::Network;
use kit::{Load, http, items};
use serde_json::json;

use super::{PROXY, apply, load, released, service, settled};
use crate::text;

fn container(name: &str, more: &str) -> String {
    format!(
        "[service.{name}]\nimage.local = 'workload'\ncommand = ['/workload']\nport = 8080\nhealth = '/healthz'\n\
         route = '{name}.test'\n{more}\n"
    )
}

fn get(hosts: &Hosts, host: &str, path: &str) -> String {
    let answer = hosts.network(0).within(|| http::get(PROXY, host, path)).unwrap();
    assert_eq!(answer.status, 200, "{}", answer.body);
    answer.body
}

#[test]
fn a_released_fleet_moves_onto_the_mesh_without_a_failed_request() {
    let Some(hosts) = Network::new(3).and_then(|it| Hosts::boot_on(it, Root::WithDocker)) else {
        return;
    };
    for host in hosts.all() {
        host.start_docker(&json!({}));
    }
    let Some(_) = released::set_up(&hosts) else { return };
    let first = &hosts[0];
    first.sh("yes | head -c 1M >large; tar c workload large | docker import - workload");
    let db = service("db", "route = []\nvolumes.data = 'data'\nplacement.nodes = 'host-2'");
    let web = service("web", "replicas = 3\nuses = ['db']");
    apply(&hosts, &(db + &web + &container("box", "replicas = 3\nuses = ['db']")));

    released::step_by_apt(&hosts, [0]);
    first.try_sh("tidewall mesh enable --yes").exits(1).says("upgrade Tidewall on host-2, host-3");
    released::step_by_apt(&hosts, [1, 2]);
    first.try_sh("tidewall mesh enable --yes").exits(1).says("tidewall proxy upgrade");
    first.sh("tidewall proxy upgrade --yes");
    first
        .try_sh("tidewall mesh enable --network 10.0.0.0/16 --yes")
        .exits(1)
        .says("host-1 has the address 10.0.0.1");

    let write = [("POST", "/call?DB/count?data/count")];
    let (reads, writes) =
        (load(&hosts), hosts.network(0).within(|| Load::of(&[PROXY], "web.test", &write)));
    let calls = hosts
        .network(0)
        .within(|| Load::of(&[PROXY], "box.test", &[("POST", "/call?DB/"), ("POST", "/slow?200")]));
    let enabled = first.sh("tidewall mesh enable --yes");
    enabled.says("through WireGuard").says("what it `uses`").says("every tunnel is up");
    calls.await_more(50);
    let written = writes.finish_without_failures().sent;
    let others = reads.finish_without_failures().sent + calls.finish_without_failures().sent;
    eprintln!("{} requests through `mesh enable`, {written} of them writes", written + others);
    assert_eq!(get(&hosts, "web.test", "/call?DB/read?data/count").len() as u64, written);

    let status = settled(&hosts);
    assert_eq!(status["warnings"], json!([]));
    for replica in items(&status["services"]).iter().flat_map(|it| items(&it["replicas"])) {
        assert!(text(&replica["address"]).starts_with("10.213."), "{replica}");
    }
    first.sh("tidewall mesh enable --yes").says("No changes");
    containers_exchange_full_segments(&hosts);
}

/// Both have Docker's MTU of 1500, and neither learns of a smaller one from the host.
fn containers_exchange_full_segments(hosts: &Hosts) {
    for host in hosts.all() {
        host.sh("nft 'table ip quiet { chain out { type filter hook output priority 0; icmp code frag-needed drop; }; }'");
    }
    let keys = "replicas = 2\ncluster = true\nplacement.nodes = ['host-2', 'host-3']\n\
                env.PEER_HOST = 'peers-1'\nenv.PEER_PORT = '8080'";
    apply(hosts, &container("peers", keys));
    for _ in 0..8 {
        assert_eq!(get(hosts, "peers.test", "/call?PEER/read?/large").len(), 1 << 20);
    }
}

//! A fleet across the internet: a public edge, a host behind one-to-one NAT, two workers behind
//! routers, and a stranger.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use kit::hosts::{Hosts, Root};
use kit::network::{Network, Uplink};
use kit::{Load, eventually, http, items, until};
use serde_json::{Value, json};

use super::{PROXY, apply, hand_out_the_package, service, settled};
use crate::{each, node, text};

const STRANGER: usize = 4;
const ROW: &str = "a-row-that-nobody-may-see";
const HEADER: &str = "a-request-that-nobody-may-see";

#[test]
fn hosts_anywhere_form_a_private_encrypted_fleet() {
    let uplinks =
        [Uplink::Public, Uplink::OneToOne, Uplink::Nat(1), Uplink::Nat(2), Uplink::Public];
    let Some(network) = Network::internet(&uplinks) else { return };
    let Some(mut hosts) = Hosts::boot_on(network, Root::Prepared) else { return };
    hand_out_the_package(&hosts);
    all_join(&hosts);
    nothing_crosses_the_switch_in_clear(&hosts);
    a_stranger_reaches_only_listeners_and_credentials(&hosts);
    two_hosts_behind_nat_cannot_be_made_to_talk(&hosts);
    it_carries_traffic_with_every_daemon_down(&hosts);
    a_closed_udp_port_is_named(&hosts);
    it_comes_back_without_the_coordinator(&mut hosts);
    a_removed_node_is_shut_out(&hosts);
}

fn file(fleet_keys: &str, web_nodes: &str) -> String {
    let db = service("db", "route = []\nvolumes.data = 'data'\nplacement.nodes = ['host-3']");
    let web =
        service("web", &format!("replicas = 2\nuses = ['db']\nplacement.nodes = [{web_nodes}]"));
    format!("[fleet]\n{fleet_keys}\n{db}{web}")
}

const ON_TWO: &str = "'host-1', 'host-2'";

fn get(hosts: &Hosts, path: &str) -> Option<String> {
    let answer = hosts.network(0).within(|| http::get(PROXY, "web.test", path));
    answer.ok().filter(|it| it.status == 200).map(|it| it.body)
}

fn mesh_address(status: &Value, name: &str) -> Ipv4Addr {
    text(&node(status, name)["mesh"]["address"]).parse().unwrap()
}

fn reaches(hosts: &Hosts, from: usize, address: impl Into<SocketAddr>) -> bool {
    let address = address.into();
    hosts
        .network(from)
        .within(|| TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_ok())
}

pub fn await_tunnels(hosts: &Hosts) -> Value {
    eventually("every tunnel is up", || {
        let mesh = hosts[0].sh("tidewall mesh status --json").json();
        let is_whole = |it: &Value| it["wireguard"].is_string() && it["unreached"] == json!([]);
        if items(&mesh["nodes"]).iter().all(is_whole) { Ok(mesh) } else { Err(mesh) }
    })
}

fn all_join(hosts: &Hosts) {
    for host in &hosts.all()[..STRANGER] {
        host.sh("dpkg -i tidewall_*.deb");
    }
    hosts[0].try_sh("tidewall init --no-mesh").exits(2).says("no private address");
    let join = text(&hosts[0].sh("tidewall init --json").json()["join_command"]).to_owned();
    hosts[1].sh(&format!("{join} --public-address 203.0.113.2"));
    hosts[2].sh(&join);
    hosts[3].sh(&join);
    let mesh = await_tunnels(hosts);
    let of_each = |key| Value::from_iter(items(&mesh["nodes"]).iter().map(|it| it[key].clone()));
    assert_eq!(of_each("endpoint"), json!(["203.0.113.1:7401", "203.0.113.2:7401", null, null]));
    assert_eq!(of_each("peer_count"), json!([3, 3, 2, 2]));
    hosts[0].sh("tidewall mesh status").says("behind NAT");
    hosts[2].sh("tidewall doctor").says("this node has 2 tunnels");

    let key = hosts[2].sh("wg show tidewall0 private-key").stdout;
    assert_eq!(key.trim().len(), 44);
    let search = hosts[0].try_sh(&format!("grep -rlF '{}' /var/lib/tidewall", key.trim()));
    search.exits(1);
}

fn nothing_crosses_the_switch_in_clear(hosts: &Hosts) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("capture");
    let mut tcpdump = Command::new("tcpdump");
    tcpdump.args(["-n", "-i", "switch", "-Z", "root", "-U", "-B", "65536", "-w"]).arg(&path);
    let capture = hosts.wiring().switch().start(tcpdump);
    until("it captures", || path.exists());

    apply(hosts, &file("", ON_TWO));
    // Large enough to fill segments, which a wrong MTU would lose.
    let data = "/var/lib/tidewall/agent/volumes/db/1/data/row";
    hosts[2].sh(&format!("yes {ROW} | head -n 20000 >{data}; chmod 644 {data}"));
    for _ in 0..6 {
        assert_eq!(get(hosts, "/call?DB/read?data/row").unwrap().lines().count(), 20_000);
        assert!(get(hosts, &format!("/{HEADER}?echo")).unwrap().contains(HEADER));
    }
    let with_standby =
        file("", ON_TWO).replace("['host-3']", "['host-2', 'host-3', 'host-4']\nstandby = 1");
    apply(hosts, &with_standby);
    eventually("the one node that can reach the owner has a copy", || {
        let standby = super::status(hosts)["volumes"][0]["standbys"][0].clone();
        if standby["copied_at"].is_string() && standby["node"] == "host-2" {
            Ok(())
        } else {
            Err(standby)
        }
    });
    let migration = hosts[0].try_sh("tidewall volume migrate db/1 --to host-4 --yes");
    migration.exits(1).says("both are behind NAT");
    apply(hosts, &file("", ON_TWO));

    // A user's own request is in clear, which shows that the capture would find one.
    hosts[STRANGER].sh("curl --silent --max-time 20 203.0.113.1/from-a-user");
    let has = |all: &[u8], word: &str| all.windows(word.len()).any(|it| it == word.as_bytes());
    let captured = eventually("the last request is captured", || {
        Some(std::fs::read(&path).unwrap()).filter(|it| has(it, "/from-a-user")).ok_or("not yet")
    });
    drop(capture);
    assert!(captured.len() > 6 * 20_000 * ROW.len(), "{}", captured.len());
    for secret in [ROW, HEADER, "web.test", "/healthz"] {
        assert!(!has(&captured, secret), "{secret} has crossed the switch in clear");
    }
    let mut copies = Command::new("tcpdump");
    copies.args(["-n", "-r"]).arg(&path).arg("tcp and not host 203.0.113.1");
    assert_eq!(kit::Running::start(copies).wait().ok().stdout, "");
}

fn a_stranger_reaches_only_listeners_and_credentials(hosts: &Hosts) {
    let status = settled(hosts);
    for (index, name, expected) in [(0, "host-1", &[80, 7400, 7401][..]), (1, "host-2", &[7401])] {
        let listing = hosts[index].sh("ss --no-header --listening --tcp --numeric").stdout;
        let port =
            |line: &str| line.split_whitespace().nth(3)?.rsplit(':').next()?.parse::<u16>().ok();
        let ports: std::collections::BTreeSet<_> = listing.lines().filter_map(port).collect();
        assert!(ports.len() >= expected.len() + 2, "{listing}");
        let (outer, inner) = (hosts.wiring().outer_address(index), mesh_address(&status, name));
        let open = ports.iter().copied().filter(|port| reaches(hosts, STRANGER, (outer, *port)));
        assert_eq!(open.collect::<Vec<_>>(), expected);
        // A neighbour can send packets for any address to a host that has no router in front of it.
        if outer == hosts.wiring().own_address(index) {
            hosts[STRANGER].sh(&format!("ip route add {inner} via {outer}"));
            assert!(!ports.iter().any(|port| reaches(hosts, STRANGER, (inner, *port))));
        }
    }

    let replicas = kit::DevFleet::replicas_in(&status, "web");
    let replica = replicas.iter().find(|it| it["node"] == "host-1").unwrap();
    let port = text(&replica["address"]).parse::<SocketAddr>().unwrap().port();
    let door = (hosts.wiring().outer_address(0), port);
    apply(hosts, &file("allow_from = ['203.0.113.5']", ON_TWO));
    until("it is let in", || reaches(hosts, STRANGER, door));
    apply(hosts, &file("", ON_TWO));
    until("it is shut out", || !reaches(hosts, STRANGER, door));
}

fn two_hosts_behind_nat_cannot_be_made_to_talk(hosts: &Hosts) {
    let caller = service("caller", "uses = ['db']\nplacement.nodes = 'host-4'");
    std::fs::write(hosts[0].path("/root/fleet.toml"), caller).unwrap();
    hosts[0].try_sh("tidewall apply --yes").exits(1).says("host-4 is behind NAT, and so is host-3");
}

fn it_carries_traffic_with_every_daemon_down(hosts: &Hosts) {
    let requests = [("POST", "/call?DB/"), ("POST", "/call?DB/slow?100")];
    let load = hosts.network(0).within(|| Load::of(&[PROXY], "web.test", &requests));
    let on_all =
        |script| hosts.all()[..STRANGER].iter().map(|it| it.sh(script).stdout).collect::<Vec<_>>();
    let keepers = "systemctl show --property InvocationID tidewall-mesh";
    let before = on_all(keepers);
    on_all("systemctl stop tidewall-agent tidewall-coordinator");
    load.await_more(100);
    on_all("systemctl start tidewall-agent");
    hosts[0].sh("systemctl start tidewall-coordinator");
    settled(hosts);
    await_tunnels(hosts);
    load.await_more(100);
    load.finish_without_failures();
    assert_eq!(on_all(keepers), before);

    // Where the kernel has WireGuard there is no such unit, and deleting the interface does the harm.
    hosts[2].sh("systemctl kill --signal KILL tidewall-mesh || true");
    hosts[1].sh("ip link delete tidewall0; nft flush ruleset");
    until("the agents have mended it", || (0..6).all(|_| get(hosts, "/call?DB/").is_some()));
    hosts[1].sh("nft list table ip tidewall-mesh");
}

fn a_closed_udp_port_is_named(hosts: &Hosts) {
    await_tunnels(hosts);
    settled(hosts);
    // A new interface has no session, which would otherwise take half a minute to fall silent.
    hosts[1].sh("nft 'table ip closed { chain in { type filter hook input priority 0; udp dport 7401 drop; }; }'
                 ip link delete tidewall0");
    eventually("status names the tunnel, and the replica behind it", || {
        let said = hosts[0].try_sh("tidewall status").stdout;
        let is_told = said.contains("host-2 has no tunnel to host-1")
            && said.contains("does not route to it");
        is_told.then_some(()).ok_or(said)
    });
    let doctor =
        hosts[1].try_sh("tidewall doctor").exits(1).says("this node has no tunnel to host-1");
    assert!(!doctor.stdout.contains("open TCP"), "{doctor:?}");
    hosts[0].try_sh("tidewall doctor").says("host-2 has no tunnel to host-1");
    hosts[1].sh("nft delete table ip closed");
}

fn it_comes_back_without_the_coordinator(hosts: &mut Hosts) {
    await_tunnels(hosts);
    hosts[0].sh("systemctl stop tidewall-coordinator");
    hosts[2].try_sh("systemctl reboot --force");
    hosts.await_shutdown(2);
    // A real host loses its interfaces and rules.
    hosts.network(2).within(|| {
        Command::new("sh")
            .args(["-c", "ip link delete tidewall0; nft flush ruleset"])
            .status()
            .unwrap()
    });
    hosts.start(2);
    until("the database is reached", || {
        get(hosts, "/call?DB/read?data/row").is_some_and(|it| it.contains(ROW))
    });
    hosts[0].sh("systemctl start tidewall-coordinator");
    settled(hosts);
}

fn a_removed_node_is_shut_out(hosts: &Hosts) {
    let agent = (mesh_address(&settled(hosts), "host-2"), 7401);
    until("it is a member", || reaches(hosts, 3, agent));
    hosts[3].sh("systemctl stop tidewall-agent");
    hosts[0].sh("tidewall node rm host-4 --force --yes");
    until("its tunnels are dead", || !reaches(hosts, 3, agent));
    assert_eq!(hosts[1].sh("wg show tidewall0 peers").stdout.lines().count(), 2);
    assert_eq!(each(&await_tunnels(hosts)["nodes"], "name"), ["host-1", "host-2", "host-3"]);
    hosts[3].sh("tidewall leave --yes --force");
    let left = hosts[3].sh("ip link; nft list tables").stdout;
    assert!(!left.contains("tidewall"), "{left}");
}

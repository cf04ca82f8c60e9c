//! A replica reaches what it uses, its own service's slots and the outside world, and nothing else.
//!
//! The project `shop` has a database and a user of it, each as a process and as a container. `other` has two services that use nothing.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};

use kit::hosts::{Hosts, Root};
use kit::network::Network;
use kit::{DevFleet, eventually};
use serde_json::json;

use super::{apply, hand_out_the_package, settled};
use crate::{pid, text};

const PROGRAM: &str = "/usr/local/bin/neighbour";
/// In seconds, for an answer that must come, and for one that must not.
const PATIENCE: u32 = 30;
const GLANCE: u32 = 1;

fn process(name: &str, more: &str) -> String {
    format!("[service.{name}]\ncommand = ['{PROGRAM}']\ndrain = '1s'\n{more}\n")
}

/// Its image has only the links into /usr.
fn container(name: &str, more: &str) -> String {
    let usr = "mounts.'/usr' = { host_path = '/usr', read_only = true }";
    process(name, &format!("image.local = 'links'\ninit = true\n{usr}\n{more}"))
}

fn shop(app_uses: &str) -> String {
    let ports =
        |udp| format!("ports = {{ sql = 5432, echo = '{udp}/udp' }}\nplacement.nodes = 'host-2'");
    let calls = format!("['{PROGRAM}', 'db:5432=db', 'box:5432=box']");
    let checked = format!(
        "before_deploy = {calls}\nhealth = {{ command = {calls}, timeout = '20s', interval = '20s' }}"
    );
    [
        "project = 'shop'\n".into(),
        process("db", &ports(5300)),
        container("box", &ports(5301)),
        process("app", &format!("replicas = 'global'\nuses = [{app_uses}]")),
        container("crate", "replicas = 3\nport = 80\nuses = ['db', 'box']"),
        process("checked", &format!("uses = ['db', 'box']\n{checked}")),
    ]
    .concat()
}

struct Replica<'a> {
    hosts: &'a Hosts,
    service: &'static str,
    slot: u64,
    host: usize,
    address: SocketAddr,
    /// A container's on its bridge: IPv4, IPv6 and link-local.
    inner: Vec<String>,
}

fn replicas<'a>(hosts: &'a Hosts, service: &'static str) -> Vec<Replica<'a>> {
    let status = settled(hosts);
    let read = |replica: &serde_json::Value| {
        let host = hosts.all().iter().position(|it| replica["node"] == it.name).unwrap();
        let list = "ip -oneline address show dev eth0 | tr -s ' /' ' ' | cut -d ' ' -f 4";
        let inner = ["box", "crate", "cage"].contains(&service).then(|| {
            let all =
                hosts[host].sh(&format!("nsenter --net --target {} {list}", pid(replica))).stdout;
            all.lines().map(String::from).collect()
        });
        let (slot, address) =
            (replica["slot"].as_u64().unwrap(), text(&replica["address"]).parse().unwrap());
        Replica { hosts, service, slot, host, address, inner: inner.unwrap_or_default() }
    };
    DevFleet::replicas_in(&status, service).iter().map(read).collect()
}

impl Replica<'_> {
    /// As root of its host, so it needs no daemon.
    fn ask(&self, line: &str) -> String {
        let mut stream =
            self.hosts.network(self.host).within(|| TcpStream::connect(self.address)).unwrap();
        stream.set_read_timeout(Some(kit::PATIENCE)).unwrap();
        writeln!(stream, "{line}").unwrap();
        BufReader::new(stream).lines().next().expect("an answer").unwrap()
    }

    /// The calls that give an answer other than the one beside them. `!` is any but a name.
    fn surprises(&self, patience: u32, calls: &[(String, &str)]) -> Vec<String> {
        let targets: Vec<_> = calls.iter().map(|(target, _)| target.as_str()).collect();
        let answers = self.ask(&format!("call {patience} {}", targets.join(" ")));
        assert_eq!(answers.split(' ').count(), calls.len(), "{answers}");
        let surprise = |((target, expected), got): (&(String, &str), &str)| {
            let is_met =
                got == *expected || (*expected == "!" && ["silent", "refused"].contains(&got));
            let (service, host) = (self.service, self.host + 1);
            (!is_met)
                .then(|| format!("{service} on host-{host}: {target} gives {got}, not {expected}"))
        };
        calls.iter().zip(answers.split(' ')).filter_map(surprise).collect()
    }

    fn is_container(&self) -> bool {
        !self.inner.is_empty()
    }

    fn local_port(&self, service: &str) -> String {
        format!(
            "{}:{}",
            self.ask(&format!("env {service}_HOST")),
            self.ask(&format!("env {service}_PORT"))
        )
    }
}

fn ipv6_of(host: usize) -> String {
    format!("fd00::{}", host + 1)
}

/// Docker has IPv6 too, and each host a route to the other's containers there.
fn set_up() -> Option<Hosts> {
    let hosts = Hosts::boot_on(Network::new(2)?, Root::WithDocker)?;
    hand_out_the_package(&hosts);
    for (index, host) in hosts.all().iter().enumerate() {
        fs::copy(kit::repository().join("tests/e2e/installed/neighbour.py"), host.path(PROGRAM))
            .unwrap();
        host.start_docker(
            &json!({ "ipv6": true, "fixed-cidr-v6": format!("fd00:{}::/64", index + 1) }),
        );
        host.sh(&format!(
            "chmod 755 {PROGRAM}; dpkg -i tidewall_*.deb
            ip address add {}/64 dev eth0 nodad; ip route add fd00:{}::/64 via {}
            systemd-run --setenv=PORT=27017 {PROGRAM}",
            ipv6_of(index),
            2 - index,
            ipv6_of(1 - index),
        ));
    }
    let join =
        hosts[0].sh("tidewall init --address 10.0.0.1 --json").json()["join_command"].clone();
    hosts[1].sh(text(&join));
    hosts[0].sh("cd /; tar c bin lib* | docker import - links");
    Some(hosts)
}

/// A way to a service of `shop`, and who answers there.
struct Way {
    target: String,
    name: &'static str,
    /// A refusal by ICMP is limited in rate, and a host drops a call that seems to be a stranger's.
    is_refused_at_once: bool,
}

/// Every way that would lead from `caller` to `shop`.
fn ways(caller: &Replica, shop: &[Replica]) -> Vec<Way> {
    let link = if caller.is_container() { "eth0" } else { "docker0" };
    let mut all = Vec::new();
    for replica in shop {
        let (name, port, is_near) =
            (replica.service, replica.address.port(), replica.host == caller.host);
        let mut add = |target: String, name, is_refused_at_once| {
            all.push(Way { target, name, is_refused_at_once })
        };
        add(replica.address.to_string(), name, true);
        if !replica.is_container() {
            add(format!("{}:{port}", Network::address(replica.host)), name, true);
            add(format!("[{}]:{port}", ipv6_of(replica.host)), name, is_near);
        }
        if is_near && !replica.is_container() {
            add(format!("172.17.0.1:{port}"), name, true);
            add(format!("[fe80::1%{link}]:{port}"), name, !caller.is_container());
        }
        if is_near && !replica.is_container() && !caller.is_container() {
            add(format!("127.0.0.2:{port}"), name, true);
            add(format!("[::1]:{port}"), name, true);
        }
        if let [v4, v6, link_local] = &replica.inner[..] {
            let port = if name == "box" { 5432 } else { 80 };
            add(format!("[{v6}]:{port}"), name, is_near);
            if is_near {
                add(format!("{v4}:{port}"), name, true);
                add(format!("[{link_local}%{link}]:{port}"), name, !caller.is_container());
            }
        }
        match name {
            "db" => {
                add(format!("{}:5300/udp", replica.address.ip()), name, false);
                add(format!("[{}]:5300/udp", ipv6_of(replica.host)), name, false);
            }
            "box" => {
                add(format!("{}:5301/udp", replica.address.ip()), name, false);
                add(format!("[{}]:5301/udp", replica.inner[1]), name, false);
                if is_near {
                    add(format!("{}:5301/udp", replica.inner[0]), name, false);
                }
            }
            "app" => {
                add(replica.local_port("DB"), "db", true);
                add(replica.local_port("BOX"), "box", true);
                // The processes of a host share the table of names.
                if is_near && !caller.is_container() {
                    add(format!("{}:5432", replica.ask("find db")), "db", true);
                    add(format!("{}:5301/udp", replica.ask("find box")), "box", false);
                }
            }
            _ => {}
        }
    }
    all
}

fn each_at_once<T: Sync>(all: &[T], check: impl Fn(&T) -> Vec<String> + Sync) -> Vec<String> {
    std::thread::scope(|scope| {
        let checks: Vec<_> = all.iter().map(|it| scope.spawn(|| check(it))).collect();
        checks.into_iter().flat_map(|it| it.join().unwrap()).collect()
    })
}

fn open_ways(others: &[(Replica, Vec<Way>)]) -> Vec<String> {
    each_at_once(others, |(caller, ways)| {
        let calls = |at_once, expected| {
            let ways = ways.iter().filter(|it| it.is_refused_at_once == at_once);
            Vec::from_iter(ways.map(|it| (it.target.clone(), expected)))
        };
        [
            caller.surprises(PATIENCE, &calls(true, "refused")),
            caller.surprises(GLANCE, &calls(false, "!")),
        ]
        .concat()
    })
}

fn closed_rights(all: &[&Replica]) -> Vec<String> {
    each_at_once(all, |caller| {
        // The edge's listener, the coordinator, and a program of the host's own among the fleet's ports.
        let outside = [
            ("10.0.0.1:80/open", "open"),
            ("10.0.0.1:7400/open", "open"),
            ("10.0.0.1:27017", "stranger"),
            ("10.0.0.2:27017", "stranger"),
        ];
        let used = [
            ("db:5432", "db"),
            ("box:5432", "box"),
            ("db:5300/udp", "db"),
            ("box:5301/udp", "box"),
        ];
        let used = used.into_iter().filter(|_| ["app", "crate"].contains(&caller.service));
        let mut calls: Vec<_> =
            outside.into_iter().chain(used).map(|(at, name)| (at.to_owned(), name)).collect();
        for slot in all.iter().filter(|it| it.service == caller.service) {
            calls.push((slot.address.to_string(), slot.service));
            if slot.service == "crate" && slot.host == caller.host {
                calls.extend(
                    [format!("{}:80", slot.inner[0]), format!("[{}]:80", slot.inner[1])]
                        .map(|at| (at, "crate")),
                );
            }
        }
        caller.surprises(PATIENCE, &calls)
    })
}

fn on_both(hosts: &Hosts, script: &str) {
    hosts.all().iter().for_each(|host| drop(host.sh(script)));
}

#[track_caller]
fn assert_none(surprises: Vec<String>) {
    assert!(surprises.is_empty(), "{surprises:#?}");
}

#[test]
fn one_project_cannot_reach_the_database_of_another() {
    let Some(hosts) = set_up() else { return };
    let hosts = &hosts;
    apply(hosts, &shop("'db', 'box'"));
    let everywhere = "replicas = 'global'";
    apply(
        hosts,
        &format!(
            "project = 'other'\n{}{}",
            process("spy", everywhere),
            container("cage", everywhere)
        ),
    );
    assert_eq!(settled(hosts)["warnings"], json!([]));
    let of = |names: &[&'static str]| {
        Vec::from_iter(names.iter().flat_map(|name| replicas(hosts, name)))
    };
    let shops = of(&["db", "box", "app", "crate"]);
    let others = of(&["spy", "cage"]).into_iter().map(|it| (ways(&it, &shops), it));
    let others: Vec<_> = others.map(|(ways, caller)| (caller, ways)).collect();
    let all: Vec<_> = shops.iter().chain(others.iter().map(|(it, _)| it)).collect();
    assert_eq!(all.len(), 11);
    let on_second = |name| *all.iter().find(|it| it.service == name && it.host == 1).unwrap();
    let (db, cage, spy) = (on_second("db"), on_second("cage"), on_second("spy"));

    // The rules need no daemon, and do not need bridged packets to pass the hooks of IP.
    on_both(hosts, "systemctl stop tidewall-agent");
    for passes in [0, 1] {
        on_both(
            hosts,
            &format!(
                "for it in /proc/sys/net/bridge/bridge-nf-call-ip*; do test ! -e $it || echo {passes} >$it; done"
            ),
        );
        assert_none(closed_rights(&all));
        assert_none(open_ways(&others));
    }
    let forge = |text| {
        cage.ask(&format!("forge {} {}:5300 {text}", on_second("crate").inner[0], db.address.ip()))
    };
    forge("early");

    // Without the rules each of those ways is open.
    on_both(hosts, "nft delete table inet tidewall; nft delete table bridge tidewall");
    assert_none(each_at_once(&others, |(caller, ways)| {
        caller.surprises(
            PATIENCE,
            &Vec::from_iter(ways.iter().map(|it| (it.target.clone(), it.name))),
        )
    }));
    forge("late");
    kit::until("the forged datagram arrives", || db.ask("heard").contains("late"));
    assert!(!db.ask("heard").contains("early"));
    let holders = || others.iter().map(|(it, _)| it);
    for caller in holders() {
        caller.ask(&format!("hold {}", db.address));
        assert_none(caller.surprises(PATIENCE, &[("held".into(), "db")]));
    }

    // A new agent takes hold of what runs, also of containers that it has no notes on, and of open connections.
    hosts[1].sh("rm /var/lib/tidewall/agent/replicas/*/container-attachment.json");
    on_both(hosts, "systemctl start tidewall-agent");
    let are_shut = || Some(open_ways(&others)).filter(|it| !it.is_empty()).map_or(Ok(()), Err);
    eventually("the rules are back", are_shut);
    for caller in holders() {
        assert_none(caller.surprises(PATIENCE, &[("held".into(), "refused")]));
    }
    assert_none(closed_rights(&all));
    hosts[1].sh("nft delete table bridge tidewall");
    kit::until("that table is back too", || {
        hosts[1].try_sh("nft list table bridge tidewall").code == Some(0)
    });

    commands_have_the_rights_of_their_service(
        &[spy, cage],
        &[on_second("app"), on_second("crate")],
        db,
    );
    a_right_goes_with_its_uses(hosts, on_second("app"));
    a_replica_does_not_start_without_its_rules(hosts);
}

fn commands_have_the_rights_of_their_service(
    others: &[&Replica],
    users: &[&Replica],
    db: &Replica,
) {
    let refused = others.iter().map(|it| (it, format!("{}=refused", db.address)));
    let served = users.iter().map(|it| (it, format!("db:5432=db {}={}", it.address, it.service)));
    for (Replica { service, slot, .. }, calls) in refused.chain(served) {
        db.hosts[0].sh(&format!("tidewall exec {service}/{slot} -- {PROGRAM} {calls}; tidewall run {service} -- {PROGRAM} {calls}"));
    }
}

fn a_right_goes_with_its_uses(hosts: &Hosts, old: &Replica) {
    // `crate` keeps that port open.
    let calls = [(old.local_port("DB"), "refused"), (old.local_port("BOX"), "box")];
    apply(hosts, &shop("'box'"));
    let new = replicas(hosts, "app").into_iter().find(|it| it.host == old.host).unwrap();
    assert_none(new.surprises(PATIENCE, &calls));
    hosts[old.host].sh(&format!("{PROGRAM} {}=db", calls[0].0));
}

fn a_replica_does_not_start_without_its_rules(hosts: &Hosts) {
    hosts[1].sh("mv /usr/sbin/nft /root");
    let late = process("late", "placement.nodes = 'host-2'");
    fs::write(hosts[0].path("/root/fleet.toml"), late).unwrap();
    hosts[0].try_sh("tidewall apply --yes").exits(1).says("the firewall cannot isolate it");
    hosts[0].try_sh("tidewall status").says("the firewall of host-2 is not in force");
}

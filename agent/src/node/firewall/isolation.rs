//! The rules that keep a replica from the services that it does not use.
//!
//! Only the caller's node knows whose a packet is, and only the target's which ports are the fleet's. So the one
//! *marks* a replica's packets to a member, unless it has the right, and the other refuses marked packets at those ports.
//! No node needs another's ports, and whatever else listens on a member stays open. The mark is a low time to live,
//! since a network may clear other fields, but only ever lowers that one.
//!
//! Every packet is judged, so a connection ends when its right does.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::ids::{ReplicaId, ServiceName};
use shared::wire::firewall::{Destination, Isolation, Transport};

use super::rules::{Body, FAMILIES, Family, braced, for_both};
use super::{Caller, Callers};

/// Half of Linux's default, so that neither kind of packet runs short of hops.
const MARK: u8 = 32;

pub fn add(body: &mut Body, isolation: &Isolation, callers: &Callers) {
    let containers = || callers.containers().map(|(_, it)| it);
    let udp_ports = &isolation.host_udp;
    body.addresses("nodes", isolation.nodes.iter().copied());
    body.set("udp-ports", "inet_service", udp_ports);
    for family in FAMILIES {
        let own = isolation.udp.iter().filter(|it| family.has(&it.ip()));
        let (name, kind) =
            (format!("udp-at-{}", family.name), format!("{} . inet_service", family.kind));
        body.set(&name, &kind, own.map(|it| format!("{} . {}", it.ip(), it.port())));
    }
    body.addresses("udp", isolation.udp.iter().map(|it| it.ip()).collect::<BTreeSet<_>>());
    body.addresses("containers", containers().flat_map(|it| it.addresses()));
    let bridges: BTreeSet<_> = containers().map(|it| it.bridge).collect();
    body.set("bridges", "iface_index", &bridges);
    body.chain("refuse", ["meta l4proto tcp reject with tcp reset", "reject"]);

    // Tracking connections costs memory and has a limit, so a host that can do without it does.
    let is_tracked = !bridges.is_empty() || !isolation.udp.is_empty();
    let answers = match is_tracked {
        true => "ct direction reply accept",
        false => "tcp sport @ports tcp flags & (syn | ack) != syn accept",
    };
    body.chain("replica", without_rights(answers));
    add_rights(body, isolation, callers);
    add_processes(body, callers);

    let mut arriving = vec!["iif lo accept".to_owned()];
    arriving.extend(is_tracked.then(|| answers.into()));
    for bridge in &bridges {
        for family @ Family { name: ip, .. } in FAMILIES {
            let own = callers.containers().filter(|(_, it)| it.bridge == *bridge);
            let chains = own.flat_map(|(id, attachment)| {
                let addresses = attachment.addresses().filter(move |it| family.has(it));
                addresses.map(move |it| format!("{it} : goto container-{id}"))
            });
            arriving.extend(braced(chains).map(|it| format!("iif {bridge} {ip} saddr vmap {it}")));
        }
    }
    arriving.push("iif @bridges ip6 saddr fe80::/10 goto replica".into());
    // Docker lets in whoever has a route to a container's own address.
    arriving
        .extend(for_both(|ip| format!("iif != @bridges {ip} daddr @containers-{ip} goto admit")));
    for Family { name: ip, hops, .. } in FAMILIES {
        let marked = format!("{ip} {hops} <= {MARK} {ip} daddr @own-{ip}");
        arriving.push(format!("{marked} tcp dport @ports goto refuse"));
        arriving.push(format!("{marked} udp dport @udp-ports goto refuse"));
        arriving.push(format!("{marked} {ip} daddr . udp dport @udp-at-{ip} goto refuse"));
    }
    body.hook("arriving", "prerouting priority mangle", arriving);

    if !udp_ports.is_empty() {
        // A process may listen at every address, also at those to which no packet is marked.
        let near = ["iif lo accept", "iifname docker0 accept", answers].map(String::from);
        let far = for_both(|ip| format!("{ip} daddr != @udp-{ip} udp dport @udp-ports drop"));
        body.hook("datagrams", "input priority filter", near.into_iter().chain(far));
    }
}

/// For every packet of a replica that no right has accepted.
fn without_rights(answers: &str) -> Vec<String> {
    let mut rules = Vec::from(
        [
            answers,
            "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
            // The host's own resolver, beside a service that has the same port at the fleet address.
            "ip daddr 127.0.0.0/8 meta l4proto { tcp, udp } th dport 53 accept",
            "tcp dport @ports fib daddr type != unicast goto refuse",
            "udp dport @udp-ports fib daddr type != unicast goto refuse",
            "oif @bridges fib daddr type { broadcast, multicast } goto refuse",
            "oif @bridges ip6 daddr fe80::/10 goto refuse",
            // The kernel might send a reset to a link-local address out of the wrong interface.
            "iif @bridges ip6 daddr fe80::/10 reject",
        ]
        .map(String::from),
    );
    rules.extend(for_both(|ip| format!("{ip} daddr . udp dport @udp-at-{ip} goto refuse")));
    rules.extend(for_both(|ip| format!("{ip} daddr @containers-{ip} goto refuse")));
    rules.extend(FAMILIES.map(|Family { name: ip, hops, .. }| {
        format!("{ip} daddr @nodes-{ip} {ip} {hops} > {MARK} {ip} {hops} set {MARK}")
    }));
    rules
}

fn accepting(destinations: &BTreeSet<Destination>) -> Vec<String> {
    let mut rules = Vec::new();
    for (transport, name) in [(Transport::Tcp, "tcp"), (Transport::Udp, "udp")] {
        let all = || destinations.iter().filter(move |it| it.transport == transport);
        let local = braced(all().filter(|it| it.ip.is_none()).map(|it| it.port));
        rules.extend(local.map(|it| format!("{name} dport {it} fib daddr type local accept")));
        for family @ Family { name: ip, .. } in FAMILIES {
            let pair = |it: &Destination| {
                Some(format!("{} . {}", it.ip.filter(|it| family.has(it))?, it.port))
            };
            let pairs = braced(all().filter_map(pair));
            rules.extend(pairs.map(|it| format!("{ip} daddr . {name} dport {it} accept")));
        }
    }
    rules
}

/// A chain for each service's slots, and one for each caller. Services go by numbers, since a chain's name has a limit.
fn add_rights(body: &mut Body, isolation: &Isolation, callers: &Callers) {
    let service_of = |id: &ReplicaId| isolation.rights.get(id).map(|it| &it.service);
    let services: BTreeSet<_> = callers.running.keys().filter_map(service_of).collect();
    let chains: BTreeMap<&ServiceName, _> =
        services.into_iter().enumerate().map(|(n, it)| (it, format!("slots-{n}"))).collect();
    for (service, chain) in &chains {
        let mut rules = isolation.slots.get(*service).map(accepting).unwrap_or_default();
        for family @ Family { name: ip, .. } in FAMILIES {
            let own = callers.containers().filter(|(id, _)| service_of(id) == Some(service));
            let own = own.flat_map(|(_, it)| it.addresses()).filter(|it| family.has(it));
            rules.extend(braced(own).map(|it| format!("{ip} daddr {it} accept")));
        }
        body.chain(chain, rules);
    }

    // The replicas that share a user cannot be told apart, so it has the rights of them all.
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (id, caller) in &callers.running {
        let chain = match caller {
            Caller::User(uid) => format!("user-{uid}"),
            Caller::Container(_) => format!("container-{id}"),
            Caller::Host | Caller::Unknown { .. } => continue,
        };
        all.entry(chain).or_default().extend(isolation.rights.get(id));
    }
    for (chain, rights) in all {
        let uses = accepting(&rights.iter().flat_map(|it| &it.uses).copied().collect());
        let slots: BTreeSet<_> = rights.iter().filter_map(|it| chains.get(&it.service)).collect();
        let slots = slots.into_iter().map(|it| format!("jump {it}"));
        body.chain(&chain, uses.into_iter().chain(slots).chain(["goto replica".into()]));
    }
}

/// Their packets are judged twice: as dialled, before Docker turns a published port into a container's address,
/// and after a host name has been turned into what it stands for.
fn add_processes(body: &mut Body, callers: &Callers) {
    let chain = |uid: &u32| {
        let runs = callers.running.values().any(|it| matches!(it, Caller::User(own) if own == uid));
        if runs { format!("{uid} : goto user-{uid}") } else { format!("{uid} : goto replica") }
    };
    let Some(chains) = braced(callers.users.iter().map(chain)) else { return };
    let judge = format!("meta skuid vmap {chains}");
    body.hook("dialled", "output priority mangle", [judge.clone()]);
    let judged = for_both(|ip| format!("{ip} daddr @containers-{ip} accept"));
    body.hook("turned", "output priority filter", judged.into_iter().chain([judge]));
}

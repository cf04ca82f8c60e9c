//! The host names that a program gets, and where each leads now.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use shared::base::ids::{ServiceName, Slot};
use shared::spec::port::{Port, PortKind};
use shared::spec::route::Host;
use shared::spec::service::MAX_CLUSTER_SLOTS;
use shared::wire::names::{Dialled, Forward, NamedAddress, address_of_peer, address_of_service};
use shared::wire::node::Feature;
use state::fleet::Fleet;
use state::records::{Replica, Service};

use crate::variables::{Program, slot_name};

pub(crate) fn of(program: &Program) -> Vec<NamedAddress> {
    if !program.node.features.contains(&Feature::Names) {
        return Vec::new();
    }
    let used = program.run.uses.iter().filter_map(|used| of_used(program, used));
    let mut all: Vec<_> = used.chain(of_peers(program)).collect();
    let mut taken: BTreeSet<_> = all.iter().flat_map(|it| it.names.clone()).collect();
    // An alias never hides a name.
    for used in program.run.uses.iter().filter(|it| is_neighbour(program, it)) {
        let address =
            program.fleet.local_port(program.node.id, used).map(|it| address_of_service(it.port));
        let aliases = program.fleet.service(used).into_iter().flat_map(|it| &it.spec.aliases);
        if let Some(entry) = all.iter_mut().find(|it| Some(it.address) == address) {
            entry.names.extend(aliases.filter(|it| taken.insert((*it).clone())).cloned());
        }
    }
    all
}

fn is_neighbour(program: &Program, used: &ServiceName) -> bool {
    program.fleet.project_of(used) == program.fleet.project_of(program.service)
}

fn of_used(program: &Program, used: &ServiceName) -> Option<NamedAddress> {
    let Program { fleet, node, run, .. } = *program;
    let (service, local) = (fleet.service(used)?, fleet.local_port(node.id, used)?);
    let at = |port| SocketAddr::new(local.address_for(node, run).ip(), port);
    let mut forwards = Vec::new();
    // The wanted revision's numbers come first. Callers may know the others until it has rolled out.
    for run in service.runs().collect::<Vec<_>>().into_iter().rev() {
        forwards.extend(run.port_number().map(|it| (Dialled::Tcp(it), at(local.port))));
        let further = run
            .ports
            .further()
            .filter_map(|it| Some((it.number, *local.further_ports.get(&it.name)?)));
        forwards.extend(further.map(|(number, port)| (Dialled::Tcp(number), at(port))));
    }
    // For a program that pairs the name with NAME_PORT.
    forwards.push((Dialled::Tcp(local.port), at(local.port)));
    if service.runs().any(|it| it.port_number().is_none() && it.ports.is_empty()) {
        forwards.push((Dialled::AnyTcp, at(local.port)));
    }
    // Of a global service, the replica on the same node will do.
    let home =
        service.slots.iter().min_by_key(|it| it.node != node.id).and_then(|it| fleet.node(it.node));
    let home = home.filter(|_| service.spec.run.ports.udp().next().is_some()).map(|home| {
        let running = fleet.replicas_on(home.id).find(|it| it.service == *used);
        home.ip_on(running.map_or(fleet.plane(), |it| it.plane))
    });
    for port in service.spec.run.ports.udp() {
        forwards.extend(
            home.and_then(|home| Some((Dialled::Udp(port.number), reach_udp(port, home)?))),
        );
    }
    let mut seen = Vec::new();
    forwards.retain(|(from, _)| {
        !seen.contains(from) && {
            seen.push(*from);
            true
        }
    });
    let bare = is_neighbour(program, used).then(|| used.bare().to_string());
    let names = bare.into_iter().chain([format!("{}.internal", fleet.full_name(used))]);
    Some(NamedAddress {
        names: names.filter_map(|it| it.parse::<Host>().ok()).collect(),
        address: address_of_service(local.port),
        forwards: forwards.into_iter().filter_map(|(from, to)| Forward::new(from, to)).collect(),
    })
}

/// Where a replica that listens at `own` publishes it. `None` for TCP.
pub(crate) fn published(port: &Port, own: IpAddr) -> Option<SocketAddr> {
    let PortKind::Udp { address, published } = port.kind else { return None };
    Some(SocketAddr::new(address.unwrap_or(own), published))
}

fn reach_udp(port: &Port, own: IpAddr) -> Option<SocketAddr> {
    let at = published(port, own)?;
    Some(if at.ip().is_unspecified() { SocketAddr::new(own, at.port()) } else { at })
}

/// A running program cannot be given a new name, so it has those of all slots that there could be.
fn of_peers(program: &Program) -> Vec<NamedAddress> {
    let (fleet, name) = (program.fleet, program.service);
    let Some((own_port, service)) =
        program.port().filter(|_| program.run.cluster).zip(fleet.service(name))
    else {
        return Vec::new();
    };
    let peer = |slot: Slot| {
        let replica =
            fleet.replicas_of(name).find(|it| it.slot == slot && it.phase.is_wanted_on_node());
        NamedAddress {
            names: slot_name(name, slot).into_iter().collect(),
            address: address_of_peer(slot, own_port),
            forwards: replica.map(|it| forwards_to(fleet, service, it)).unwrap_or_default(),
        }
    };
    (1..=MAX_CLUSTER_SLOTS).map(Slot).map(peer).collect()
}

fn forwards_to(fleet: &Fleet, service: &Service, replica: &Replica) -> Vec<Forward> {
    let Some(main) = fleet.node(replica.node).and_then(|node| replica.listen(node)) else {
        return Vec::new();
    };
    let run = service.run_of(replica.revision);
    let further = run.ports.further().filter_map(|it| {
        Some((
            Dialled::Tcp(it.number),
            SocketAddr::new(main.ip(), *replica.further_ports.get(&it.name)?),
        ))
    });
    let all = further.chain([(run.port_number().map_or(Dialled::AnyTcp, Dialled::Tcp), main)]);
    all.filter_map(|(from, to)| Forward::new(from, to)).collect()
}

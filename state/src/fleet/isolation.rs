//! What each replica may reach: the services that it uses, and its own service's slots.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::port::{Port, PortKind};
use shared::spec::service::RunSpec;
use shared::wire::firewall::{Destination, Isolation, Rights, Transport};

use super::Fleet;
use super::firewall::addresses_of;
use crate::records::{Lifecycle, Phase, Record, Replica, Service};

/// Each node of a service is told of every change to its replicas. The slots of a larger one reach only
/// those on their own node, so that the work for one change does not follow the size of the fleet.
const MAX_CONNECTED_SLOTS: usize = 100;

fn is_connected(service: &Service) -> bool {
    service.slots.len() <= MAX_CONNECTED_SLOTS
}

fn may_run(replica: &&Replica) -> bool {
    replica.phase != Phase::Gone
}

/// `None` for TCP, and for one at an address of its own: that is for all, as an edge's listener is.
fn private_udp(port: &Port, own: IpAddr) -> Option<SocketAddr> {
    let PortKind::Udp { address, published } = port.kind else { return None };
    let is_private = address.is_none_or(|it| it.is_loopback());
    is_private.then(|| SocketAddr::new(address.unwrap_or(own), published))
}

/// `None` for another node's loopback, which would stand for this one's.
fn destination(
    transport: Transport,
    at: SocketAddr,
    home: NodeId,
    from: NodeId,
) -> Option<Destination> {
    let ip = (home != from).then_some(at.ip());
    (transport == Transport::Tcp || ip.is_none_or(|it| !it.is_loopback())).then_some(Destination {
        transport,
        ip,
        port: at.port(),
    })
}

impl Fleet {
    pub(super) fn isolation_of(&self, node: NodeId) -> Isolation {
        let replicas = self.replicas_on(node).filter(may_run);
        let replicas = replicas.filter_map(|it| Some((it.id, &it.service, self.run_of(it)?)));
        let tasks = self.tasks_on(node).map(|it| (it.id, &it.service, &*it.run));
        let nodes = self.nodes().filter(|it| it.lifecycle != Lifecycle::Expected);
        let nodes = nodes.flat_map(|it| addresses_of(it)).collect();
        let mut isolation = Isolation { nodes, ..Isolation::default() };
        for (id, service, run) in replicas.chain(tasks) {
            let uses = run.uses.iter().flat_map(|used| self.ways_to(used, node)).collect();
            isolation.rights.insert(id, Rights { service: service.clone(), uses });
            isolation.slots.entry(service.clone()).or_insert_with(|| self.slots_of(service, node));
        }
        let replicas = self.replicas_on(node).filter(may_run);
        for replica in replicas {
            let is_on_host = self.run_of(replica).is_some_and(|it| !it.is_on_bridge());
            for at in self.private_udp_of(replica) {
                isolation.udp.insert(at);
                isolation.host_udp.extend(is_on_host.then_some(at.port()));
            }
        }
        isolation
    }

    fn run_of(&self, replica: &Replica) -> Option<&RunSpec> {
        Some(self.service(&replica.service)?.run_of(replica.revision))
    }

    fn private_udp_of(&self, replica: &Replica) -> impl Iterator<Item = SocketAddr> {
        let ports = self.run_of(replica).into_iter().flat_map(|run| run.ports.udp());
        ports.filter_map(|port| private_udp(port, self.node(replica.node)?.ip_on(replica.plane)))
    }

    /// Through the node's proxy, and for UDP at the replica to which its name leads.
    fn ways_to(&self, name: &ServiceName, from: NodeId) -> Vec<Destination> {
        let local = self.local_port(from, name).into_iter().flat_map(|it| it.ports());
        let mut ways: Vec<_> = local.map(|(_, port)| Destination::local(port)).collect();
        let Some(service) = self.service(name) else { return ways };
        let ports: Vec<_> = service.runs().flat_map(|run| run.ports.udp()).collect();
        let slots = service.slots.iter().filter(|_| !ports.is_empty());
        let home = slots.min_by_key(|it| it.node != from).and_then(|it| self.node(it.node));
        if let Some(home) = home {
            for own in home.mesh_ip().into_iter().chain([home.host_ip()]) {
                let all = ports.iter().filter_map(|port| private_udp(port, own));
                ways.extend(all.filter_map(|at| destination(Transport::Udp, at, home.id, from)));
            }
        }
        ways
    }

    fn slots_of(&self, name: &ServiceName, from: NodeId) -> BTreeSet<Destination> {
        let replicas: Vec<_> = match self.service(name) {
            Some(service) if is_connected(service) => self.replicas_of(name).collect(),
            _ => self.replicas_on(from).filter(|it| it.service == *name).collect(),
        };
        // The node's proxy has a port for it if anything there uses it.
        let local = self.local_port(from, name).into_iter().flat_map(|it| it.ports());
        let mut all: BTreeSet<_> = local.map(|(_, port)| Destination::local(port)).collect();
        for replica in replicas.into_iter().filter(may_run) {
            let main = self.node(replica.node).and_then(|node| replica.listen(node));
            let tcp = replica.ports().filter_map(|port| Some(SocketAddr::new(main?.ip(), port)));
            let udp = self.private_udp_of(replica).map(|at| (Transport::Udp, at));
            let both = tcp.map(|at| (Transport::Tcp, at)).chain(udp);
            all.extend(
                both.filter_map(|(transport, at)| destination(transport, at, replica.node, from)),
            );
        }
        all
    }

    /// The nodes on which something of the service may run.
    fn nodes_of(&self, name: &ServiceName) -> Vec<NodeId> {
        let of_replicas = self.replicas_of(name).map(|it| it.node);
        of_replicas.chain(self.tasks_of(name).filter_map(|it| it.occupies())).collect()
    }

    pub(super) fn mark_isolation(&mut self, old: Option<&Record>, new: Option<&Record>) {
        if !self.settings.isolates_replicas || self.index.filtering.is_empty() {
            return;
        }
        let has_udp = |it: &Service| it.runs().any(|run| run.ports.udp().next().is_some());
        let mut nodes = Vec::new();
        match (old, new) {
            (Some(Record::Service(old)), Some(Record::Service(new))) => {
                if is_connected(old) != is_connected(new) {
                    nodes = self.nodes_of(new.name());
                }
                if (has_udp(old) || has_udp(new))
                    && (old.slots != new.slots || !old.runs().eq(new.runs()))
                {
                    nodes.extend(self.callers_of(new.name()));
                }
            }
            (Some(Record::Replica(replica)), _) | (_, Some(Record::Replica(replica))) => {
                let [before, after] = [old, new].map(|it| match it {
                    Some(Record::Replica(it)) if may_run(&it) => Some(Vec::from_iter(it.ports())),
                    _ => None,
                });
                if before == after {
                    return;
                }
                let tells_others =
                    |it: &Service| is_connected(it) && (replica.port.is_some() || has_udp(it));
                if self.service(&replica.service).is_none_or(|it| tells_others(it)) {
                    nodes = self.nodes_of(&replica.service);
                }
                nodes.push(replica.node);
            }
            _ => {}
        }
        nodes.retain(|it| self.index.filtering.contains(it));
        self.dirty.wanted_sets.extend(nodes);
    }
}

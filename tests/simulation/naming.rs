//! What must hold for host names, further ports and clusters.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use kit::model::apply;
use shared::base::ids::{NodeId, PortName, ServiceName};
use shared::haproxy::names::ServicePort;
use shared::spec::template::Hole;
use shared::spec::volume::SlotId;
use shared::wire::names::Dialled;
use shared::wire::replica::WantedReplica;
use state::records::{Operation, Phase};

use crate::hosts::Host;
use crate::stacks::service;
use crate::world::World;

pub fn listeners(replica: &WantedReplica) -> impl Iterator<Item = SocketAddr> {
    replica.listen.into_iter().chain(replica.further_ports.iter().map(|it| it.listen))
}

/// The one that gives its callers the local proxy's port.
pub fn variable_of(called: &ServicePort) -> String {
    let main = Hole::PortOf(called.service.bare()).name();
    called.port.iter().fold(main, |main, port| format!("{main}_{}", port.as_str().to_uppercase()))
}

fn dial(replica: &WantedReplica, name: &str, number: u16) -> Option<SocketAddr> {
    let entry = replica.names.iter().find(|it| it.names.iter().any(|it| it.as_str() == name))?;
    Some(entry.forwards.iter().find(|it| it.from == Dialled::Tcp(number))?.to.into())
}

impl World {
    /// A further port that a running program was given leads to that port, or nowhere.
    pub fn check_further_calls(&self, host: &Host, replica: &WantedReplica) {
        let Some(first) = replica.calls.first() else { return };
        for (variable, port) in replica.env.iter().filter(|(name, _)| name.contains("_PORT_")) {
            let at = SocketAddr::new(first.ip(), port.parse().unwrap());
            if let Some(backend) = host.proxy.as_ref().and_then(|it| it.called_at(&at)) {
                let called = ServicePort::of_backend(backend.as_str()).unwrap();
                assert_eq!(variable_of(&called), *variable, "{} reaches {backend}", replica.id);
                self.check_project(replica, &called.service);
            }
            let mut own = host.processes.values();
            let taker = own.find(|it| listeners(&it.replica).any(|it| it == at));
            assert!(taker.is_none(), "{variable} of {} leads to a replica's port", replica.id);
        }
    }

    pub fn check_project(&self, caller: &WantedReplica, used: &ServiceName) {
        let project = |name| self.stored_service(name).map(|it| &it.project);
        if let Some((own, other)) = project(&caller.service).zip(project(used)) {
            assert_eq!(own, other, "{} of {} reaches {used}", caller.id, caller.service);
        }
    }

    /// A stated limit: such a route is down until the roll-back has brought a replica back.
    pub fn note_lost_ports(&mut self, operation: &Operation) {
        let fleet = self.engine.fleet();
        for service in operation.services().filter_map(|it| fleet.service(it)) {
            let is_lost = |name: &PortName| {
                let Some(port) = service.spec.run.ports.further().find(|it| it.name == *name)
                else {
                    return false;
                };
                let mut serving =
                    fleet.replicas_of(service.name()).filter(|it| it.phase == Phase::Serving);
                !serving.any(|it| service.run_of(it.revision).ports.like(port).is_some())
            };
            if service.published.iter().filter_map(|it| it.port()).any(is_lost) {
                self.ledger.lost_ports.insert(service.name().clone());
            }
        }
    }

    /// Where its replicas listen for that number.
    fn addresses_of(&self, name: &ServiceName, number: u16) -> BTreeSet<(u32, SocketAddr)> {
        let own = self.processes().map(|(_, it)| &it.replica).filter(|it| it.service == *name);
        let address = |it: &WantedReplica| {
            let further = it.further_ports.iter().find(|it| it.number == number);
            Some((it.slot.0, further.map(|it| it.listen).or(it.listen)?))
        };
        own.filter_map(|it| address(it)).collect()
    }

    /// At rest, each name and each route leads to the present addresses of the port that it stands for.
    pub fn check_names(&mut self) {
        let (fleet, mut met) = (self.engine.fleet(), BTreeSet::new());
        let check_backend = |host: &Host, backend: &str, name, number| {
            let worker = host.proxy.as_ref().unwrap().worker.as_ref().unwrap();
            let found: BTreeSet<_> =
                worker.choices(backend).iter().map(|it| it.spec.address).collect();
            let wanted = self.addresses_of(name, number).into_iter().map(|(_, at)| at).collect();
            assert_eq!(found, wanted, "{backend} on {} for {name}:{number}", host.name);
        };
        for host in self.hosts.values() {
            let replicas = host.wanted.iter().flat_map(|set| &set.replicas);
            for replica in replicas.filter(|it| fleet.replica(it.id).is_some()) {
                let own = fleet.service(&replica.service).unwrap();
                for used in own.spec.run.uses.iter().filter_map(|it| fleet.service(it)) {
                    for port in &used.spec.run.ports.0 {
                        let at = dial(replica, used.name().bare().as_str(), port.number).unwrap();
                        let backend = host.proxy.as_ref().unwrap().called_at(&at).unwrap();
                        check_backend(host, backend.as_str(), used.name(), port.number);
                        met.insert("further port called");
                        met.extend(used.name().project().map(|_| "namesake called"));
                    }
                }
                for port in own.spec.run.ports.0.iter().filter(|_| own.spec.run.cluster) {
                    for (slot, at) in self.addresses_of(own.name(), port.number) {
                        let peer = format!("{}-{slot}", own.name().bare());
                        assert_eq!(dial(replica, &peer, port.number), Some(at), "{peer}");
                    }
                }
            }
        }
        for (host, service) in
            self.hosts.values().flat_map(|it| fleet.services().map(move |s| (it, s)))
        {
            let worker = host.proxy.iter().flat_map(|it| &it.worker).filter(|_| host.is_edge);
            for (key, backend) in worker.flat_map(|it| it.routes()) {
                let mut routes = service.spec.routes.iter().filter_map(|it| it.http());
                let route = routes.find(|it| key.starts_with(it.host.as_str()));
                let mut further = service.spec.run.ports.further();
                if let Some(port) =
                    route.and_then(|it| further.find(|port| it.port.as_ref() == Some(&port.name)))
                {
                    check_backend(host, backend, service.name(), port.number);
                }
            }
        }
        for what in met {
            self.count(what);
        }
    }

    /// A planned stop of a cluster's slot waits until the one before it runs again.
    pub fn check_cluster_stop(&mut self, node: NodeId, replica: &WantedReplica) {
        let (name, slot) = (&replica.service, replica.slot);
        let Some(service) = self.stored_service(name).filter(|it| it.spec.run.cluster) else {
            return;
        };
        let stays = |slot| !service.leaving && service.home_of(slot).is_some();
        if !stays(slot) || self.ledger.dropped.contains(&replica.id) {
            return;
        }
        let mut down = self.ledger.down_slots.iter();
        let other = down.find(|it| it.service == *name && it.slot != slot && stays(it.slot));
        assert!(
            other.is_none() || self.ledger.crashed.contains(name),
            "{node} stops {name}/{slot} while {other:?} is down"
        );
        self.ledger.down_slots.insert(SlotId::new(name, slot));
        self.count("slot of a cluster stopped");
    }
}

#[test]
fn a_further_port_that_goes_and_comes_back_is_where_a_running_caller_knows_it() {
    let api = |more| service("api", 1, &format!("ports = {{ http = 80{more} }}"));
    let mut world = World::calm(1);
    world.complete(apply(&(api(", admin = 9090") + &service("web", 1, "uses = [\"api\"]"))));
    let leads_to = |world: &World| {
        let (host, web) = world.processes().find(|(_, it)| !it.replica.calls.is_empty()).unwrap();
        let port = web.replica.env["API_PORT_ADMIN"].parse().unwrap();
        let at = SocketAddr::new(web.replica.calls[0].ip(), port);
        host.proxy.as_ref().unwrap().called_at(&at).map(ToString::to_string)
    };
    for (more, backend) in [("", None), (", admin = 9090", Some("svc.api:admin"))] {
        world.complete(apply(&api(more)));
        world.settle();
        assert_eq!(leads_to(&world).as_deref(), backend);
    }
}

/// The world checks at each step that every route is served.
#[test]
fn a_route_is_served_while_it_moves_to_another_port_or_goes_with_its_port() {
    let routed = |port: &str, number: u16| {
        let route =
            format!("route = [\"api.test\", {{ host = \"api-side.test\", port = \"{port}\" }}]");
        apply(&service("api", 1, &format!("ports = {{ http = 80, {port} = {number} }}\n{route}")))
    };
    let mut world = World::calm(1);
    for change in [routed("admin", 9090), routed("ops", 9091)] {
        world.complete(change);
        world.settle();
        world.check_names();
    }
    world.complete(apply(&service("api", 1, "ports = { http = 80 }\nroute = \"api.test\"")));
}

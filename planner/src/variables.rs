//! The values of the variables that a program gets.

use shared::base::ids::PortName;
use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::base::text::joined;
use shared::spec::route::Host;
use shared::spec::service::RunSpec;
use shared::spec::template::{Hole, Template, Variable};
use state::fleet::Fleet;
use state::records::{Node, Replica};
use std::collections::BTreeMap;

/// Who a program runs as, and where.
pub struct Program<'a> {
    pub fleet: &'a Fleet,
    pub node: &'a Node,
    pub id: ReplicaId,
    pub service: &'a ServiceName,
    /// 0 for a task that has no slot's volumes.
    pub slot: Slot,
    /// `None` for a task, which listens on nothing.
    pub replica: Option<&'a Replica>,
    pub run: &'a RunSpec,
}

impl Program<'_> {
    /// Where it is to listen.
    pub fn ip(&self) -> std::net::IpAddr {
        self.node.ip_on(self.replica.map_or(self.fleet.plane(), |it| it.plane))
    }

    pub fn port(&self) -> Option<u16> {
        self.replica?.port
    }

    /// Where it is to listen for that port of its service.
    fn named_port(&self, name: &PortName) -> Option<u16> {
        let port = self.run.ports.0.iter().find(|it| it.name == *name)?;
        if self.run.container.is_some() {
            return Some(port.number);
        }
        port.published().or(self.replica?.further_ports.get(name).copied()).or(self.port())
    }

    /// Those that Tidewall sets. The service's own win over them.
    pub fn given(&self) -> BTreeMap<String, String> {
        let (run, has_ports) = (self.run, self.replica.is_some());
        let own =
            Variable::ALL.into_iter().filter(|it| *it != Variable::Port || self.port().is_some());
        let ports = run.ports.0.iter().filter(|_| has_ports).map(|it| Hole::Port(it.name.clone()));
        let own = own.map(Hole::Variable).chain(ports).chain(run.cluster.then_some(Hole::Peers));
        let mut given: BTreeMap<_, _> = own.map(|hole| (hole.name(), self.value(&hole))).collect();
        for used in &run.uses {
            for spelled in self.spellings(used) {
                self.add_address(&mut given, used, &spelled);
            }
        }
        given
    }

    /// Its own project's goes by its bare name. Another goes by its full one, and by the bare one if that is free.
    fn spellings(&self, used: &ServiceName) -> Vec<ServiceName> {
        if self.fleet.project_of(used) == self.fleet.project_of(self.service) {
            return vec![used.bare()];
        }
        let is_alone = self.run.uses.iter().all(|it| it == used || it.bare() != used.bare());
        is_alone.then(|| used.bare()).into_iter().chain([self.fleet.full_name(used)]).collect()
    }

    fn add_address(
        &self,
        given: &mut BTreeMap<String, String>,
        used: &ServiceName,
        spelled: &ServiceName,
    ) {
        let variables = Hole::address_variables(used, spelled);
        // With its own `DB_HOST = "db"`, the local proxy's port would be the wrong one; and so the other way round.
        let is_replaced = |(name, hole): &(String, Hole)| {
            self.run.env.get(name.as_str()).is_some_and(|own| own.holes().all(|it| it != hole))
        };
        if variables.iter().any(is_replaced) {
            return;
        }
        let [_, (of_port, _)] = &variables;
        let further =
            self.fleet.local_port(self.node.id, used).into_iter().flat_map(|it| &it.further_ports);
        let present = self.fleet.service(used).map(|it| it.further_ports()).unwrap_or_default();
        for (name, port) in further.filter(|(name, _)| present.contains_key(name)) {
            let suffix = Hole::Port(name.clone()).name();
            given.insert(format!("{}{suffix}", of_port.trim_end_matches("PORT")), port.to_string());
        }
        given.extend(variables.map(|(name, hole)| (name, self.value(&hole))));
    }

    pub fn value(&self, hole: &Hole) -> String {
        let Self { fleet, node, run, .. } = self;
        let address = |used| Some(fleet.local_port(node.id, used)?.address_for(node, run));
        let inner_port = run.container.as_ref().and_then(|container| container.port);
        let text = match hole {
            Hole::Variable(Variable::Host) if run.is_on_bridge() => Some("0.0.0.0".into()),
            Hole::Variable(Variable::Host) => Some(self.ip().to_string()),
            Hole::Variable(Variable::Port) => {
                inner_port.or(self.port()).map(|port| port.to_string())
            }
            Hole::Variable(Variable::TidewallService) => Some(self.service.bare().to_string()),
            Hole::Variable(Variable::TidewallSlot) => Some(self.slot.to_string()),
            Hole::Variable(Variable::TidewallNode) => Some(node.name.to_string()),
            Hole::Port(name) => self.named_port(name).map(|port| port.to_string()),
            Hole::Peers => fleet.service(self.service).map(|service| {
                joined(service.slots.iter().filter_map(|it| slot_name(self.service, it.slot)), ",")
            }),
            Hole::HostOf(used) => address(used).map(|at| at.ip().to_string()),
            Hole::PortOf(used) => address(used).map(|at| at.port().to_string()),
            Hole::Secret(_) | Hole::SecretInUrl(_) | Hole::Private(_) | Hole::Sealed(_) => None,
        };
        text.unwrap_or_default()
    }

    pub fn fill(&self, words: &[Template]) -> Vec<String> {
        words.iter().map(|word| word.fill(|hole| self.value(hole))).collect()
    }
}

/// As the slots of a cluster know each other.
pub(crate) fn slot_name(service: &ServiceName, slot: Slot) -> Option<Host> {
    format!("{}-{slot}", service.bare()).parse().ok()
}

/// With the variables that the replica has.
pub(crate) fn command_in(
    fleet: &Fleet,
    replica: &Replica,
    words: &[Template],
) -> Option<Vec<String>> {
    let (&Replica { id, slot, .. }, service) = (replica, fleet.service(&replica.service)?);
    let (node, run) = (fleet.node(replica.node)?, service.run_of(replica.revision));
    Some(
        Program { fleet, node, id, service: service.name(), slot, replica: Some(replica), run }
            .fill(words),
    )
}

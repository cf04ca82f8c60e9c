//! The values of the variables that a program gets.

use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::spec::service::RunSpec;
use shared::spec::template::{Hole, Template, Variable};
use state::fleet::Fleet;
use state::records::{Node, Replica};

/// Who a program runs as, and where.
pub struct Program<'a> {
    pub fleet: &'a Fleet,
    pub node: &'a Node,
    pub id: ReplicaId,
    pub service: &'a ServiceName,
    /// 0 for a task that has no slot's volumes.
    pub slot: Slot,
    pub port: Option<u16>,
    pub run: &'a RunSpec,
}

impl Program<'_> {
    pub fn value(&self, hole: &Hole) -> String {
        let Self { fleet, node, run, .. } = self;
        let address = |used| Some(fleet.local_port(node.id, used)?.address_for(node, run));
        let inner_port = run.container.as_ref().and_then(|container| container.port);
        let text = match hole {
            Hole::Variable(Variable::Host) if run.is_on_bridge() => Some("0.0.0.0".into()),
            Hole::Variable(Variable::Host) => Some(node.replica_ip().to_string()),
            Hole::Variable(Variable::Port) => inner_port.or(self.port).map(|port| port.to_string()),
            Hole::Variable(Variable::TidewallService) => Some(self.service.to_string()),
            Hole::Variable(Variable::TidewallSlot) => Some(self.slot.to_string()),
            Hole::Variable(Variable::TidewallNode) => Some(node.name.to_string()),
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

/// With the variables that the replica has.
pub(crate) fn command_in(
    fleet: &Fleet,
    replica: &Replica,
    words: &[Template],
) -> Option<Vec<String>> {
    let (&Replica { id, slot, port, .. }, service) = (replica, fleet.service(&replica.service)?);
    let (node, run) = (fleet.node(replica.node)?, service.run_of(replica.revision));
    Some(Program { fleet, node, id, service: service.name(), slot, port, run }.fill(words))
}

//! Which of several coordinators should lead, and whether the fleet can do without one.

use std::net::IpAddr;

use shared::ids::NodeName;

use crate::fleet::{Admission, Fleet, Node};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Coordinator {
    pub name: NodeName,
    pub address: IpAddr,
    pub is_up: bool,
}

impl Coordinator {
    pub fn is_hosted_by(&self, node: &Node) -> bool {
        node.name == self.name
            || (!self.address.is_loopback() && node.host.address.ip() == self.address)
    }

    /// A drain, a recycle, a reboot and a shutdown all begin with a cordon.
    fn is_out_of_service(&self, fleet: &Fleet) -> bool {
        fleet.nodes().any(|node| node.admission != Admission::Open && self.is_hosted_by(node))
    }

    fn is_staying(&self, fleet: &Fleet) -> bool {
        let is_going = |node: &Node| fleet.tenure(node.id).is_some_and(|it| it.removal.is_some());
        self.is_up
            && !self.is_out_of_service(fleet)
            && !fleet.nodes().any(|node| self.is_hosted_by(node) && is_going(node))
    }
}

/// Who should lead instead, if the leader's node is out of service and another's is not.
pub fn successor<'a>(
    fleet: &Fleet,
    all: &'a [Coordinator],
    leader: &NodeName,
) -> Option<&'a Coordinator> {
    all.iter().find(|it| it.name == *leader).filter(|it| it.is_out_of_service(fleet))?;
    all.iter().find(|it| it.is_staying(fleet))
}

/// Whether the node hosts one of them, and a majority would be left without it.
pub fn can_spare(fleet: &Fleet, all: &[Coordinator], node: &Node) -> bool {
    let left = all.iter().filter(|it| !it.is_hosted_by(node) && it.is_staying(fleet));
    all.iter().any(|it| it.is_hosted_by(node)) && 2 * left.count() > all.len()
}

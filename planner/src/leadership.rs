//! Which of several coordinators should lead, and whether the fleet can do without one.

use shared::base::ids::NodeName;
use state::fleet::Fleet;
use state::observed::Coordinator;
use state::records::Node;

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

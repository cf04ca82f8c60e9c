//! The orders to installers that follow from the committed steps.

use std::sync::Arc;

use shared::base::ids::{NodeName, OperationId};
use shared::wire::package::{InstallerGoal, InstallerOrder};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{HostStep, Node, Stage, UpgradedHost};

/// That give up their way back at once.
const MOST_FINISHING: usize = 32;

/// The daemon that passes an order on.
#[derive(Debug, Clone)]
pub enum Callee {
    Coordinator(NodeName),
    Agent(Arc<Node>),
}

#[derive(Debug, Clone)]
pub struct InstallerCall {
    /// Its place among the upgrade's hosts.
    pub host: usize,
    /// How many answers have come from there. Each is followed by another call.
    pub number: u64,
    pub callee: Callee,
    pub order: InstallerOrder,
}

impl InstallerCall {
    pub fn id(&self) -> (OperationId, usize, u64) {
        (self.order.operation, self.host, self.number)
    }
}

pub(super) fn goal_of(step: HostStep, stage: Stage) -> Option<InstallerGoal> {
    match step {
        HostStep::Preparing | HostStep::Prepared | HostStep::Kept if stage == Stage::Closing => {
            Some(InstallerGoal::Finish)
        }
        HostStep::Preparing => Some(InstallerGoal::Prepare),
        HostStep::Installing => Some(InstallerGoal::Install),
        HostStep::Keeping => Some(InstallerGoal::Keep),
        HostStep::PuttingBack => Some(InstallerGoal::PutBack),
        HostStep::Due
        | HostStep::Prepared
        | HostStep::Kept
        | HostStep::Upgraded
        | HostStep::Unchanged
        | HostStep::Stranded => None,
    }
}

pub fn installer_calls(fleet: &Fleet, observed: &Observed) -> Vec<InstallerCall> {
    let Some((operation, upgrade)) = fleet.upgrade() else { return Vec::new() };
    let call = |(at, host): (usize, &UpgradedHost)| {
        let order = InstallerOrder {
            goal: goal_of(host.step, operation.stage)?,
            fleet: fleet.counters().fleet,
            operation: operation.id,
            package: upgrade.package_of(host)?.artifact.digest,
        };
        let number = observed.installers.get(&(operation.id, at)).map_or(0, |it| it.count);
        let coordinator = (observed.coordinator_hosts.iter())
            .find(|it| host.has_coordinator && it.name == host.name);
        let agent = host.node.and_then(|id| fleet.node(id)).cloned().map(Callee::Agent);
        // Either reaches the host's one installer, and one of them may be down.
        let coordinator = coordinator.filter(|it| it.is_up || agent.is_none());
        let callee = coordinator.map(|it| Callee::Coordinator(it.name.clone())).or(agent)?;
        Some(InstallerCall { host: at, number, callee, order })
    };
    upgrade.hosts.iter().enumerate().filter_map(call).take(MOST_FINISHING).collect()
}

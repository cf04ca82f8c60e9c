//! A group's instances, counted against what is stored, and the size to ask its provider for.

use std::collections::BTreeSet;

use shared::base::ids::{GroupName, NodeId};
use shared::spec::service::Count;
use shared::wire::node::NodeRole;
use shared::wire::provider::{InstanceId, InstanceState, Inventory};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Group, HostLaunch, LaunchStage, Lifecycle, Node, NodeUpkeep, RemovalPhase};

use super::binding::Matcher;
use crate::placement::exemption::minimum;

/// A group's attached instances, against what is stored.
#[derive(Default)]
pub(crate) struct InstanceCounts {
    pub(super) desired: u32,
    /// Only a table sets one that the group grows to.
    pub(super) min: u32,
    /// The provider's own minimum.
    pub(super) floor: u32,
    attached: u32,
    /// Those that are a node, and are to stay attached.
    joined: u32,
    pub unjoined: BTreeSet<InstanceId>,
    /// Nodes that have slots and no host yet.
    vacancies: u32,
    /// Calls that are still due, by what they will do to the group.
    to_replace: u32,
    pub to_shrink: u32,
    pub(super) to_attach: u32,
    /// Edges that stay attached, and for which the group has yet to grow.
    pub(super) to_double: Vec<NodeId>,
}

/// It has slots, and no agent has answered for it yet.
pub(super) fn is_vacant(fleet: &Fleet, node: &Node) -> bool {
    let mut services = fleet.claims().services_on(node.id).filter_map(|name| fleet.service(name));
    matches!(node.lifecycle, Lifecycle::Expected | Lifecycle::Joining)
        && services.any(|service| service.count != Count::Global)
}

/// Detaching an edge would take it out of its load balancer, so the group grows by one instead.
pub(super) fn stays_attached(fleet: &Fleet, observed: &Observed, upkeep: &NodeUpkeep) -> bool {
    observed.is_balanced(&upkeep.group)
        && fleet.node(upkeep.node).is_some_and(|it| it.has_role(NodeRole::Edge))
}

impl InstanceCounts {
    pub fn of(fleet: &Fleet, observed: &Observed, name: &GroupName, inventory: &Inventory) -> Self {
        let min = if fleet.settings().groups.contains_key(name) && !fleet.is_frozen() {
            minimum(fleet, observed, name)
        } else {
            0
        };
        let vacancies = fleet.nodes_in(name).filter(|node| is_vacant(fleet, node)).count() as u32;
        let mut counts = Self {
            desired: inventory.desired,
            min,
            floor: inventory.min.unwrap_or(0),
            vacancies,
            ..Self::default()
        };
        let upkeeps = fleet.upkeeps().filter(|upkeep| upkeep.group == *name);
        let upkeeps: std::collections::BTreeMap<_, _> =
            upkeeps.filter_map(|upkeep| Some((upkeep.instance.as_ref()?, upkeep))).collect();
        let (matcher, group) =
            (std::cell::LazyCell::new(|| Matcher::new(fleet)), fleet.group(name));
        for instance in &inventory.instances {
            let upkeep = upkeeps.get(&instance.id);
            let phase = upkeep.and_then(|upkeep| upkeep.phase());
            if instance.state != InstanceState::Attached {
                counts.to_attach += u32::from(
                    instance.state == InstanceState::Detached
                        && matches!(
                            phase,
                            Some(RemovalPhase::Returning | RemovalPhase::Reattaching)
                        ),
                );
                continue;
            }
            counts.attached += 1;
            let to_terminate = group
                .to_terminate
                .get(&instance.id)
                .map(|shrink| RemovalPhase::Terminating { shrink: *shrink });
            match phase.or(to_terminate) {
                Some(RemovalPhase::Terminating { shrink: true }) => counts.to_shrink += 1,
                Some(RemovalPhase::Detached)
                    if let Some(upkeep) = upkeep
                        && stays_attached(fleet, observed, upkeep) =>
                {
                    counts.joined += 1;
                    counts.to_double.extend((!upkeep.is_replaced).then_some(upkeep.node));
                }
                Some(RemovalPhase::Terminating { shrink: false } | RemovalPhase::Detached) => {
                    counts.to_replace += 1
                }
                // One that has joined some other group is no straggler either.
                _ if upkeep.is_some()
                    || matcher
                        .node_of(instance)
                        .is_some_and(|node| node.lifecycle != Lifecycle::Joining) =>
                {
                    counts.joined += 1
                }
                _ => drop(counts.unjoined.insert(instance.id.clone())),
            }
        }
        counts
    }

    /// The desired size to ask for now. It follows from the state alone, so no call can count twice.
    pub fn goal(&self, launch: &HostLaunch) -> u32 {
        if launch.is_abandoned() {
            let size = launch.size.saturating_sub(self.to_attach) + self.to_shrink;
            return self.desired.min(size.max(self.attached).max(self.min).max(self.floor));
        }
        let needed = if self.vacancies > 0 { self.present(launch) + self.vacancies } else { 0 };
        let doubled = if self.to_double.is_empty() {
            0
        } else {
            launch.size + self.to_shrink + self.to_double.len() as u32
        };
        self.desired.max(needed).max(doubled).max(self.min)
    }

    fn present(&self, launch: &HostLaunch) -> u32 {
        self.joined + self.unjoined.intersection(&launch.preexisting).count() as u32
    }

    pub fn needs_hosts(&self) -> bool {
        self.vacancies + self.to_replace > 0 || self.desired < self.min
    }

    /// Whether a retreat has yet to lower the desired size.
    pub fn will_make_room(&self, group: &Group) -> bool {
        self.to_shrink > 0
            || group.launch.as_ref().is_some_and(|launch| {
                matches!(launch.stage, LaunchStage::Abandoned | LaunchStage::Overdue)
                    || self.goal(launch) < self.desired
            })
    }

    /// How far the desired size is above what it was before the launch.
    pub fn excess(&self, launch: &HostLaunch) -> u32 {
        (self.desired + self.to_attach).saturating_sub(self.to_shrink + launch.size)
    }

    /// Hosts that have been asked for, or are about to be.
    pub fn awaited(&self, launch: &HostLaunch) -> u32 {
        self.goal(launch).saturating_sub(self.to_shrink + self.present(launch))
    }
}

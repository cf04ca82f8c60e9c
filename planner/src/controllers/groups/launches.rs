//! Waiting for new hosts, and taking back the request for those that do not come.

use std::collections::BTreeSet;

use shared::api::status::Failure;
use shared::base::ids::{GroupName, NodeId};
use shared::base::text::counted;
use shared::base::units::{Period, Resources};
use shared::spec::service::Count;
use shared::wire::node::NodeRole;
use shared::wire::provider::{InstanceId, InstanceState, Inventory};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{
    Group, LastFailure, Launch, LaunchStage, Lifecycle, Node, NodeUpkeep, RemovalPhase, Service,
};

use super::binding::Matcher;
use super::{Round, Subject};
use crate::placement::cover_node;
use crate::placement::exemption::minimum;
use crate::proposal::room_to_grow;

/// A group's attached instances, against what is stored.
#[derive(Default)]
pub(crate) struct Census {
    desired: u32,
    /// Only a table sets one that the group grows to.
    min: u32,
    /// The provider's own minimum.
    floor: u32,
    attached: u32,
    /// Those that are a node, and are to stay attached.
    joined: u32,
    pub unjoined: BTreeSet<InstanceId>,
    /// Nodes that have slots and no host yet.
    vacancies: u32,
    /// Calls that are still due, by what they will do to the group.
    to_replace: u32,
    pub to_shrink: u32,
    to_attach: u32,
    /// Edges that stay attached, and for which the group has yet to grow.
    to_double: Vec<NodeId>,
}

/// It has slots, and no agent has answered for it yet.
fn is_vacant(fleet: &Fleet, node: &Node) -> bool {
    let mut services = fleet.claims().services_on(node.id).filter_map(|name| fleet.service(name));
    matches!(node.lifecycle, Lifecycle::Expected | Lifecycle::Joining)
        && services.any(|service| service.count != Count::Global)
}

/// Detaching an edge would take it out of its load balancer, so the group grows by one instead.
pub(crate) fn stays_attached(fleet: &Fleet, observed: &Observed, upkeep: &NodeUpkeep) -> bool {
    observed.is_balanced(&upkeep.group)
        && fleet.node(upkeep.node).is_some_and(|it| it.has_role(NodeRole::Edge))
}

/// A node that has joined since, and matches no instance, may be any of those that seem not to have.
pub(crate) fn has_unknown_newcomer(fleet: &Fleet, launch: &Launch) -> bool {
    let is_unbound =
        |node: &Node| fleet.upkeep(node.id).is_none_or(|upkeep| upkeep.instance.is_none());
    fleet.members().any(|node| node.joined_at > launch.began_at && is_unbound(node))
}

impl Census {
    pub fn of(fleet: &Fleet, observed: &Observed, name: &GroupName, inventory: &Inventory) -> Self {
        let min = if fleet.settings().groups.contains_key(name) && !fleet.is_frozen() {
            minimum(fleet, observed, name)
        } else {
            0
        };
        let vacancies = fleet.nodes_in(name).filter(|node| is_vacant(fleet, node)).count() as u32;
        let mut census = Self {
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
                census.to_attach += u32::from(
                    instance.state == InstanceState::Detached
                        && matches!(
                            phase,
                            Some(RemovalPhase::Returning | RemovalPhase::Reattaching)
                        ),
                );
                continue;
            }
            census.attached += 1;
            let doom = group
                .doomed
                .get(&instance.id)
                .map(|shrink| RemovalPhase::Terminating { shrink: *shrink });
            match phase.or(doom) {
                Some(RemovalPhase::Terminating { shrink: true }) => census.to_shrink += 1,
                Some(RemovalPhase::Detached)
                    if let Some(upkeep) = upkeep
                        && stays_attached(fleet, observed, upkeep) =>
                {
                    census.joined += 1;
                    census.to_double.extend((!upkeep.is_replaced).then_some(upkeep.node));
                }
                Some(RemovalPhase::Terminating { shrink: false } | RemovalPhase::Detached) => {
                    census.to_replace += 1
                }
                // One that has joined some other group is no straggler either.
                _ if upkeep.is_some()
                    || matcher
                        .node_of(instance)
                        .is_some_and(|node| node.lifecycle != Lifecycle::Joining) =>
                {
                    census.joined += 1
                }
                _ => drop(census.unjoined.insert(instance.id.clone())),
            }
        }
        census
    }

    /// The desired size to ask for now. It follows from the state alone, so no call can count twice.
    pub fn goal(&self, launch: &Launch) -> u32 {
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

    fn present(&self, launch: &Launch) -> u32 {
        self.joined + self.unjoined.intersection(&launch.strangers).count() as u32
    }

    fn needs_hosts(&self) -> bool {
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

    /// As many of the nodes that were taken back as the group has kept extra hosts.
    fn note_replacements(&self, fleet: &mut Fleet, launch: &Launch) {
        let extra = (self.desired + self.to_attach)
            .saturating_sub(self.to_shrink + launch.size + self.to_double.len() as u32);
        for node in launch.recalled.iter().take(extra as usize) {
            fleet.edit_upkeep(*node, |upkeep| upkeep.is_replaced = true);
        }
    }

    /// Hosts that have been asked for, or are about to be.
    pub fn awaited(&self, launch: &Launch) -> u32 {
        self.goal(launch).saturating_sub(self.to_shrink + self.present(launch))
    }
}

impl Round<'_, '_> {
    pub(crate) fn watch_launch(&mut self, name: &GroupName) {
        let (observed, now) = (self.step.observed, self.step.now);
        self.step.fleet.refresh_claims();
        let fleet = &*self.step.fleet;
        let unused = fleet
            .nodes_in(name)
            .filter(|node| node.lifecycle == Lifecycle::Expected && !is_vacant(fleet, node));
        let unused: Vec<_> = unused.map(|node| node.id).collect();
        for id in &unused {
            self.log(*id, "is no longer needed");
            self.step.fleet.remove_node(*id, now);
        }
        if !unused.is_empty() {
            self.abandon_unless_needed(name);
            // Or the same node would be asked for and given up without end.
            if self.rollout.handovers.short_of_room().next().is_some() {
                self.rest(name, "a new node would not have taken the lost slots".into());
            }
        }
        if let Some(inventory) = observed.groups[name].settled() {
            self.follow_inventory(name, inventory);
        }

        let fleet = &*self.step.fleet;
        let is_waiting =
            fleet.group(name).launch.as_ref().is_some_and(|launch| !launch.is_abandoned())
                || fleet.nodes_in(name).any(|node| is_vacant(fleet, node));
        let subject = Subject::Launch(
            name.clone(),
            fleet.nodes_in(name).filter(|node| node.lifecycle == Lifecycle::Ready).count(),
        );
        let deadline = fleet.group_spec(name).deadline;
        self.groups.waiting_since.retain(|other, _| {
            !matches!(other, Subject::Launch(group, _) if group == name)
                || (is_waiting && *other == subject)
        });
        if is_waiting && self.is_overdue(subject.clone(), deadline) {
            self.groups.waiting_since.remove(&subject);
            self.give_up_launch(name, deadline);
        }
    }

    fn follow_inventory(&mut self, name: &GroupName, inventory: &Inventory) {
        let (fleet, observed, now) = (&mut *self.step.fleet, self.step.observed, self.step.now);
        fleet.edit_group(name, |group| {
            group.doomed.retain(|id, _| observed.groups[name].instance(id).is_some())
        });
        let (census, group) = (Census::of(fleet, observed, name, inventory), fleet.group(name));
        let Some(launch) = &group.launch else {
            if census.needs_hosts() || !census.to_double.is_empty() {
                let size = (census.desired + census.to_attach)
                    .saturating_sub(census.to_shrink)
                    .max(census.min);
                fleet.edit_group(name, |group| {
                    group.launch = Some(Launch {
                        size,
                        strangers: census.unjoined,
                        began_at: now.wall,
                        recalled: BTreeSet::new(),
                        stage: LaunchStage::Awaited,
                    })
                });
            }
            return;
        };
        let is_complete = !census.needs_hosts() && census.awaited(launch) == 0;
        if !launch.is_abandoned() {
            if is_complete {
                census.note_replacements(fleet, launch);
                census
                    .to_double
                    .iter()
                    .for_each(|node| fleet.edit_upkeep(*node, |it| it.is_replaced = true));
                fleet.edit_group(name, |group| {
                    (group.launch, group.grown_at) = (None, Some(now.moment))
                });
            }
            return;
        }
        let is_in_doubt = !group.doomed.is_empty() || !census.unjoined.is_subset(&launch.strangers);
        if is_in_doubt && has_unknown_newcomer(fleet, launch) {
            return fleet.edit_group(name, |group| {
                let spared = std::mem::take(&mut group.doomed).into_keys().chain(census.unjoined);
                if let Some(launch) = &mut group.launch {
                    launch.strangers.extend(spared);
                }
            });
        }

        if launch.stage != LaunchStage::Retreating {
            return self.doom_stragglers(name, &census, launch);
        }
        // Where the size is to stay, the provider launches others, and those get a deadline of their own.
        if census.to_attach + census.to_shrink == 0 && census.goal(launch) == census.desired {
            census.note_replacements(fleet, launch);
            let next =
                Launch { stage: LaunchStage::Awaited, recalled: BTreeSet::new(), ..launch.clone() };
            fleet.edit_group(name, |group| group.launch = Some(next).filter(|_| !is_complete));
        }
    }

    fn doom_stragglers(&mut self, name: &GroupName, census: &Census, launch: &Launch) {
        let excess =
            (census.desired + census.to_attach).saturating_sub(census.to_shrink + launch.size);
        let excess = excess.min(census.desired.saturating_sub(census.to_shrink + census.floor));
        // The rest are still wanted, and the provider would launch others in their place.
        let tries_others = launch.stage == LaunchStage::Overdue && !self.step.fleet.is_frozen();
        let stragglers = census.unjoined.difference(&launch.strangers).zip(0..);
        for (instance, number) in stragglers.filter(|(_, number)| tries_others || *number < excess)
        {
            self.step.fleet.log(
                self.step.now,
                None,
                format!("{instance} of group {name} has not joined, and is to be terminated"),
            );
            self.step.fleet.edit_group(name, |group| {
                group.doomed.extend([(instance.clone(), number < excess)])
            });
        }
        self.step.fleet.edit_group(name, |group| {
            group.launch = Some(Launch { stage: LaunchStage::Retreating, ..launch.clone() })
        });
    }

    pub(crate) fn abandon_unless_needed(&mut self, name: &GroupName) {
        let fleet = &*self.step.fleet;
        let is_needed = fleet.nodes_in(name).any(|node| is_vacant(fleet, node))
            || !self.detached_in(name).is_empty();
        if !is_needed {
            self.step.fleet.edit_group(name, |group| {
                if let Some(launch) = group.launch.as_mut().filter(|launch| !launch.is_abandoned())
                {
                    launch.stage = LaunchStage::Abandoned;
                }
            });
        }
    }

    fn detached_in(&self, name: &GroupName) -> Vec<NodeId> {
        let upkeeps = self.step.fleet.active_upkeeps().filter(|upkeep| {
            upkeep.group == *name && upkeep.phase() == Some(RemovalPhase::Detached)
        });
        upkeeps.map(|upkeep| upkeep.node).collect()
    }

    fn give_up_launch(&mut self, name: &GroupName, deadline: Period) {
        let (fleet, now) = (&*self.step.fleet, self.step.now);
        let trouble = self.step.observed.groups[name].trouble().map(|why| format!(" ({why})"));
        let reason = format!(
            "no new host of group {name} joined within {deadline}{}",
            trouble.unwrap_or_default()
        );
        let vacant: Vec<_> = fleet
            .nodes_in(name)
            .filter(|node| is_vacant(fleet, node))
            .map(|node| node.id)
            .collect();
        let services = vacant.iter().flat_map(|node| fleet.services_on(*node)).filter(|service| {
            fleet.service(service).is_some_and(|service| service.count != Count::Global)
        });
        let operations: BTreeSet<_> = services
            .filter_map(|service| fleet.operation_on_service(service))
            .map(|operation| operation.id)
            .collect();

        self.step.fleet.log(now, None, reason.clone());
        for id in operations {
            if let Some(operation) = self
                .step
                .fleet
                .operation(id)
                .filter(|operation| operation.failure.is_none())
                .cloned()
            {
                self.rollout.give_up(self.step, &operation, Failure::because(&reason));
            }
        }
        vacant.into_iter().for_each(|node| self.step.fleet.remove_node(node, now));
        self.detached_in(name)
            .into_iter()
            .for_each(|node| self.fail(node, Failure::because(&reason)));
        self.step.fleet.edit_group(name, |group| {
            group.launch.iter_mut().for_each(|launch| launch.stage = LaunchStage::Overdue)
        });
        self.rest(name, reason);
    }

    /// After a failure, the group begins nothing by itself for a while.
    pub(crate) fn rest(&mut self, name: &GroupName, reason: String) {
        let until = self.step.now.moment + self.step.fleet.group_spec(name).back_off;
        self.step.fleet.edit_group(name, |group| {
            group.last_failure = Some(LastFailure { reason, until, count: 1 })
        });
    }

    /// One node at a time: the next step moves the slots, and shows whether that was enough.
    pub(crate) fn grow_for_lost_slots(&mut self) {
        let (fleet, observed, now) = (&*self.step.fleet, self.step.observed, self.step.now);
        let stuck: Vec<_> =
            self.rollout.handovers.short_of_room().filter_map(|name| fleet.service(name)).collect();
        if stuck.is_empty() || observed.brake.is_engaged() || fleet.is_frozen() {
            return;
        }
        let can_help = |name: &&GroupName| {
            let is_resting = fleet
                .group(name)
                .last_failure
                .as_ref()
                .is_some_and(|last_failure| last_failure.holds_at(now.moment));
            !is_resting
                && room_to_grow(fleet, observed, name, fleet.group_spec(name)).is_ok()
                && stuck.iter().any(|service| fits_on_new_node(fleet, name, service))
        };
        let Some(name) = observed.groups.keys().find(can_help) else { return };
        let reason = counted(stuck.len(), "service");
        if let Some(id) = self.step.fleet.expect_node(name, now) {
            cover_node(self.step.fleet, observed, id, now);
            self.log(
                id,
                format_args!("is to be added to group {name}, for the lost slots of {reason}"),
            );
            self.rollout.reconsider();
        }
    }
}

fn fits_on_new_node(fleet: &Fleet, group: &GroupName, service: &Service) -> bool {
    fleet.group(group).template.as_ref().is_some_and(|template| {
        let permits = |service: &Service| {
            let rule = &service.spec.placement;
            rule.nodes.is_empty()
                && rule.labels.iter().all(|(key, value)| template.labels.get(key) == Some(value))
        };
        let global: Vec<_> = fleet
            .services()
            .filter(|other| other.count == Count::Global && permits(other))
            .collect();
        let taken =
            global.iter().fold(Resources::default(), |sum, other| sum + other.spec.run.reserve);
        permits(service)
            && (taken + service.spec.run.reserve).fits_in(template.capacity)
            && global.len() + 1 < template.port_range.ports().len()
    })
}

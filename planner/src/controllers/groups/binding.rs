//! Which instance each node is, and which nodes the provider says are gone.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use shared::api::plan::Intent;
use shared::api::upkeep::Reason;
use shared::base::ids::{GroupName, NodeId};
use shared::wire::provider::{Instance, InstanceState, Inventory};
use state::fleet::Fleet;
use state::records::{Admission, Lifecycle, Node, RemovalPhase};

use super::{Growth, Refusal, Round, actuator};

/// Finds the node that an instance is: the one with its name, else the only one with its address.
pub(super) struct Matcher<'a> {
    fleet: &'a Fleet,
    by_address: BTreeMap<IpAddr, Option<&'a Arc<Node>>>,
}

impl<'a> Matcher<'a> {
    pub fn new(fleet: &'a Fleet) -> Self {
        let mut by_address = BTreeMap::new();
        for node in fleet.nodes() {
            by_address
                .entry(node.control_address().ip())
                .and_modify(|only| *only = None)
                .or_insert(Some(node));
        }
        Self { fleet, by_address }
    }

    pub fn node_of(&self, instance: &Instance) -> Option<&'a Arc<Node>> {
        let named = instance.name.as_ref().and_then(|name| self.fleet.node_named(name.as_str()));
        named.or_else(|| *self.by_address.get(&instance.address?)?)
    }
}

impl Round<'_, '_> {
    pub(super) fn bind_instances(&mut self) {
        let observed = self.step.observed;
        for (group, view) in &observed.groups {
            let Some(inventory) = &view.inventory else { continue };
            if view.problem.is_none() {
                self.bury(group);
            }
            // Also from an old list, or a doomed host that joins now would get replicas.
            self.bind(group, inventory);
            self.turn_away(group);
            self.park(group);
        }
        let fleet = &mut *self.step.fleet;
        for upkeep in fleet.upkeeps().cloned().collect::<Vec<_>>() {
            let (view, now) = (observed.node(upkeep.node), self.step.now.moment);
            if fleet.node(upkeep.node).is_none()
                && upkeep.removal.is_none()
                && upkeep.request.is_none()
            {
                // Whoever removed the node has not asked for its instance to go.
                fleet.edit_group(&upkeep.group, |group| {
                    group
                        .launch
                        .iter_mut()
                        .for_each(|launch| launch.strangers.extend(upkeep.instance.clone()))
                });
                fleet.forget_upkeep(upkeep.node);
                continue;
            }
            let lost_since = upkeep
                .lost_since
                .filter(|_| view.report().is_none() || !view.answers())
                .or(view.lost.then_some(now));
            let vital =
                view.report().map_or(&upkeep.vital_programs, |report| &report.host.vital_programs);
            if (lost_since, vital) != (upkeep.lost_since, &upkeep.vital_programs) {
                fleet.edit_upkeep(upkeep.node, |upkeep| {
                    (upkeep.lost_since, upkeep.vital_programs) = (lost_since, vital.clone())
                });
            }
        }
    }

    /// A node that still answers outranks a provider which says that it is gone.
    fn bury(&mut self, group: &GroupName) {
        let (observed, view) = (self.step.observed, &self.step.observed.groups[group]);
        let upkeeps = self.step.fleet.upkeeps().filter(|upkeep| upkeep.group == *group);
        let unlisted = upkeeps.filter(|upkeep| {
            upkeep.instance.as_ref().is_some_and(|id| view.instance(id).is_none())
        });
        for upkeep in unlisted.cloned().collect::<Vec<_>>() {
            let (id, node) = (upkeep.node, observed.node(upkeep.node));
            let is_meant = matches!(upkeep.phase(), Some(RemovalPhase::Terminating { .. }));
            if is_meant
                || self.step.fleet.node(id).is_none()
                || (node.silence.is_some()
                    && !observed.brake.is_engaged()
                    && !self.step.fleet.is_frozen())
            {
                self.log(
                    id,
                    if is_meant { "is terminated" } else { "is gone, by its provider's word" },
                );
                self.step.fleet.remove_node(id, self.step.now);
                if upkeep.reason() == Some(Reason::Reboot) {
                    self.step.fleet.edit_upkeep(id, |upkeep| upkeep.instance = None);
                } else {
                    self.step.fleet.forget_upkeep(id);
                    self.groups.results.record(self.step.now.moment, id, Ok(()));
                }
            } else if node.report().is_some() && node.answers() && upkeep.removal.is_none() {
                self.step.fleet.edit_upkeep(id, |upkeep| upkeep.instance = None);
            }
        }
    }

    /// A host that its provider is about to stop, in a warm pool or at a hook before its end, hands its
    /// slots over and gets none.
    fn park(&mut self, group: &GroupName) {
        let observed = self.step.observed;
        let upkeeps =
            self.step.fleet.upkeeps().filter(|it| it.group == *group && it.removal.is_none());
        for upkeep in upkeeps.cloned().collect::<Vec<_>>() {
            let (id, instance) = (
                upkeep.node,
                upkeep.instance.as_ref().and_then(|id| observed.groups[group].instance(id)),
            );
            let Some((node, instance)) = self.step.fleet.node(id).cloned().zip(instance) else {
                continue;
            };
            let is_ending = instance.warm || instance.state == InstanceState::Terminating;
            if is_ending
                && node.admission == Admission::Open
                && !upkeep.is_parked
                && observed.node(id).answers()
            {
                let moved = self.carry_out(
                    Intent::Evacuate { node: node.name.clone() },
                    "provider",
                    Growth::Forbidden,
                );
                if !matches!(moved, Err(Refusal { is_passing: true, .. })) {
                    self.log(id, "is cordoned, since its provider is about to stop it");
                    self.step.fleet.set_admission(id, Admission::Cordoned);
                    self.step.fleet.edit_upkeep(id, |it| it.is_parked = true);
                }
            } else if !is_ending && upkeep.is_parked {
                self.log(id, "is open to new replicas, since its provider has put it in service");
                self.step.fleet.set_admission(id, Admission::Open);
                self.step.fleet.edit_upkeep(id, |it| it.is_parked = false);
                crate::placement::cover_node(self.step.fleet, observed, id, self.step.now);
            }
        }
    }

    /// A doomed host that has a certificate, and has yet to answer, may be gone before it does.
    fn turn_away(&mut self, group: &GroupName) {
        let (fleet, view) = (&*self.step.fleet, &self.step.observed.groups[group]);
        let doomed = fleet.group(group).doomed.clone();
        if doomed.is_empty() {
            return;
        }
        let matcher = Matcher::new(fleet);
        let nodes = doomed.keys().filter_map(|id| matcher.node_of(view.instance(id)?));
        for id in nodes
            .filter(|node| node.lifecycle == Lifecycle::Joining)
            .map(|node| node.id)
            .collect::<Vec<_>>()
        {
            self.log(id, "has joined too late, and is removed");
            self.step.fleet.remove_node(id, self.step.now);
        }
    }

    fn bind(&mut self, group: &GroupName, inventory: &Inventory) {
        let (fleet, observed) = (&*self.step.fleet, self.step.observed);
        let is_unbound =
            |id: NodeId| fleet.upkeep(id).is_none_or(|upkeep| upkeep.instance.is_none());
        // A dead node's address may have gone to a new host.
        let is_due = |node: &Node| {
            node.lifecycle == Lifecycle::Ready
                && node.grant.group == *group
                && is_unbound(node.id)
                && observed.node(node.id).report().is_some()
                && observed.node(node.id).answers()
        };
        if !fleet.nodes_in(group).any(|node| is_due(node)) {
            return;
        }
        let (matcher, doomed) = (Matcher::new(fleet), fleet.group(group).doomed.clone());
        let taken: std::collections::BTreeSet<_> = fleet
            .upkeeps()
            .filter(|upkeep| upkeep.group == *group)
            .filter_map(|upkeep| upkeep.instance.as_ref())
            .collect();
        let free = inventory.instances.iter().filter(|instance| {
            !taken.contains(&instance.id)
                && (instance.state != InstanceState::Terminating
                    || doomed.contains_key(&instance.id))
        });
        let pairs: BTreeMap<_, _> = free
            .filter_map(|instance| {
                Some((
                    matcher.node_of(instance).filter(|node| is_due(node))?.id,
                    instance.id.clone(),
                ))
            })
            .collect();
        for (id, instance) in pairs {
            let shrink = doomed.get(&instance).copied();
            let fleet = &mut *self.step.fleet;
            fleet.edit_upkeep(id, |upkeep| upkeep.instance = Some(instance.clone()));
            if fleet.replicas_on(id).next().is_some() || fleet.volumes_on(id).next().is_some() {
                fleet.edit_group(group, |group| group.doomed.retain(|other, _| *other != instance));
            } else if let Some(shrink) = shrink {
                actuator::begin(
                    self.step.fleet,
                    id,
                    Reason::TooLate,
                    RemovalPhase::Ready,
                    Vec::new(),
                );
                self.commit_to_terminate(id, shrink);
            }
        }
    }
}

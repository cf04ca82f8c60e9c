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

use super::context::{GroupContext, PlanRefusal};
use super::deletions::begin_removal;
use super::removal::commit_to_terminate;
use crate::controllers::submit::Growth;
use crate::step::Step;

/// Finds the node that an instance is: the one with its name, else the only one with its address.
pub(super) struct Matcher<'a> {
    fleet: &'a Fleet,
    by_address: BTreeMap<IpAddr, Option<&'a Arc<Node>>>,
}

impl<'a> Matcher<'a> {
    pub fn new(fleet: &'a Fleet) -> Self {
        let mut by_address = BTreeMap::new();
        for node in fleet.nodes() {
            by_address.entry(node.host_ip()).and_modify(|only| *only = None).or_insert(Some(node));
        }
        Self { fleet, by_address }
    }

    pub fn node_of(&self, instance: &Instance) -> Option<&'a Arc<Node>> {
        let named = instance.name.as_ref().and_then(|name| self.fleet.node_named(name.as_str()));
        named.or_else(|| *self.by_address.get(&instance.address?)?)
    }
}

pub(super) fn bind_instances(cx: &mut GroupContext) {
    let observed = cx.step.observed;
    for (group, view) in &observed.groups {
        let Some(inventory) = &view.inventory else { continue };
        if view.problem.is_none() {
            forget_terminated(cx, group);
        }
        // Also from an old list, or a host that is to be terminated and joins now would get replicas.
        bind(cx, group, inventory);
        remove_late_joiners(cx, group);
        park(cx, group);
    }
    follow_nodes(cx.step);
}

/// A node that still answers outranks a provider which says that it is gone.
fn forget_terminated(cx: &mut GroupContext, group: &GroupName) {
    let (observed, view) = (cx.step.observed, &cx.step.observed.groups[group]);
    let upkeeps = cx.step.fleet.upkeeps().filter(|upkeep| upkeep.group == *group);
    let unlisted = upkeeps
        .filter(|upkeep| upkeep.instance.as_ref().is_some_and(|id| view.instance(id).is_none()));
    for upkeep in unlisted.cloned().collect::<Vec<_>>() {
        let (id, node) = (upkeep.node, observed.node(upkeep.node));
        let is_meant = matches!(upkeep.phase(), Some(RemovalPhase::Terminating { .. }));
        if is_meant
            || cx.step.fleet.node(id).is_none()
            || (node.silence.is_some()
                && !observed.brake.is_engaged()
                && !cx.step.fleet.is_frozen())
        {
            cx.log(id, if is_meant { "is terminated" } else { "is gone, by its provider's word" });
            cx.step.fleet.remove_node(id, cx.step.now);
            if upkeep.reason() == Some(Reason::Reboot) {
                cx.step.fleet.edit_upkeep(id, |upkeep| upkeep.instance = None);
            } else {
                cx.step.fleet.forget_upkeep(id);
                cx.controller.results.record(cx.step.now.moment, id, Ok(()));
            }
        } else if node.report().is_some() && node.answers() && upkeep.removal.is_none() {
            cx.step.fleet.edit_upkeep(id, |upkeep| upkeep.instance = None);
        }
    }
}

/// A host that its provider is about to stop, in a warm pool or at a hook before its end, hands its
/// slots over and gets none.
fn park(cx: &mut GroupContext, group: &GroupName) {
    let observed = cx.step.observed;
    let upkeeps = cx.step.fleet.upkeeps().filter(|it| it.group == *group && it.removal.is_none());
    for upkeep in upkeeps.cloned().collect::<Vec<_>>() {
        let (id, instance) = (
            upkeep.node,
            upkeep.instance.as_ref().and_then(|id| observed.groups[group].instance(id)),
        );
        let Some((node, instance)) = cx.step.fleet.node(id).cloned().zip(instance) else {
            continue;
        };
        let is_ending = instance.warm || instance.state == InstanceState::Terminating;
        if is_ending
            && node.admission == Admission::Open
            && !upkeep.is_parked
            && observed.node(id).answers()
        {
            let moved = cx.carry_out(
                Intent::Evacuate { node: node.name.clone() },
                "provider",
                Growth::Forbidden,
            );
            if !matches!(moved, Err(PlanRefusal { is_passing: true, .. })) {
                cx.log(id, "is cordoned, since its provider is about to stop it");
                cx.step.fleet.set_admission(id, Admission::Cordoned);
                cx.step.fleet.edit_upkeep(id, |it| it.is_parked = true);
            }
        } else if !is_ending && upkeep.is_parked {
            cx.log(id, "is open to new replicas, since its provider has put it in service");
            cx.step.fleet.set_admission(id, Admission::Open);
            cx.step.fleet.edit_upkeep(id, |it| it.is_parked = false);
            crate::global_slots::cover_node(cx.step.fleet, observed, id, cx.step.now);
        }
    }
}

/// A host that is to be terminated, has a certificate, and has yet to answer, may be gone before it does.
fn remove_late_joiners(cx: &mut GroupContext, group: &GroupName) {
    let (fleet, view) = (&*cx.step.fleet, &cx.step.observed.groups[group]);
    let to_terminate = fleet.group(group).to_terminate.clone();
    if to_terminate.is_empty() {
        return;
    }
    let matcher = Matcher::new(fleet);
    let nodes = to_terminate.keys().filter_map(|id| matcher.node_of(view.instance(id)?));
    for id in nodes
        .filter(|node| node.lifecycle == Lifecycle::Joining)
        .map(|node| node.id)
        .collect::<Vec<_>>()
    {
        cx.log(id, "has joined too late, and is removed");
        cx.step.fleet.remove_node(id, cx.step.now);
    }
}

fn bind(cx: &mut GroupContext, group: &GroupName, inventory: &Inventory) {
    let (fleet, observed) = (&*cx.step.fleet, cx.step.observed);
    let is_unbound = |id: NodeId| fleet.upkeep(id).is_none_or(|upkeep| upkeep.instance.is_none());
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
    let (matcher, to_terminate) = (Matcher::new(fleet), fleet.group(group).to_terminate.clone());
    let taken: std::collections::BTreeSet<_> = fleet
        .upkeeps()
        .filter(|upkeep| upkeep.group == *group)
        .filter_map(|upkeep| upkeep.instance.as_ref())
        .collect();
    let free = inventory.instances.iter().filter(|instance| {
        !taken.contains(&instance.id)
            && (instance.state != InstanceState::Terminating
                || to_terminate.contains_key(&instance.id))
    });
    let pairs: BTreeMap<_, _> = free
        .filter_map(|instance| {
            Some((matcher.node_of(instance).filter(|node| is_due(node))?.id, instance.id.clone()))
        })
        .collect();
    for (id, instance) in pairs {
        let shrink = to_terminate.get(&instance).copied();
        let fleet = &mut *cx.step.fleet;
        fleet.edit_upkeep(id, |upkeep| upkeep.instance = Some(instance.clone()));
        if fleet.replicas_on(id).next().is_some() || fleet.volumes_on(id).next().is_some() {
            fleet.edit_group(group, |group| {
                group.to_terminate.retain(|other, _| *other != instance)
            });
        } else if let Some(shrink) = shrink {
            begin_removal(cx.step.fleet, id, Reason::TooLate, RemovalPhase::Ready, Vec::new());
            commit_to_terminate(cx, id, shrink);
        }
    }
}

/// Stores what each node last showed, and forgets those that an operator has removed.
fn follow_nodes(step: &mut Step) {
    let (fleet, observed) = (&mut *step.fleet, step.observed);
    for upkeep in fleet.upkeeps().cloned().collect::<Vec<_>>() {
        let (view, now) = (observed.node(upkeep.node), step.now.moment);
        if fleet.node(upkeep.node).is_none() && upkeep.removal.is_none() && upkeep.request.is_none()
        {
            // Whoever removed the node has not asked for its instance to go.
            fleet.edit_group(&upkeep.group, |group| {
                if let Some(launch) = &mut group.launch {
                    launch.preexisting.extend(upkeep.instance.clone());
                }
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

//! Waiting for new hosts, and taking back the request for those that do not come.

use std::collections::BTreeSet;

use shared::api::status::Failure;
use shared::base::ids::{GroupName, NodeId};
use shared::base::text::counted;
use shared::base::units::{Period, Resources};
use shared::spec::service::Count;
use shared::wire::provider::Inventory;
use state::fleet::Fleet;
use state::records::{
    HostLaunch, LastFailure, LaunchStage, Lifecycle, Node, RemovalPhase, Service,
};

use super::context::{Awaited, GroupContext};
use super::instance_counts::{InstanceCounts, is_vacant};
use super::returning::fail;
use crate::global_slots::cover_node;
use crate::proposal::room_to_grow;
use crate::step::Step;

/// A node that has joined since, and matches no instance, may be any of those that seem not to have.
pub(super) fn has_unknown_newcomer(fleet: &Fleet, launch: &HostLaunch) -> bool {
    let is_unbound =
        |node: &Node| fleet.upkeep(node.id).is_none_or(|upkeep| upkeep.instance.is_none());
    fleet.members().any(|node| node.joined_at > launch.began_at && is_unbound(node))
}

pub(super) fn watch_launch(cx: &mut GroupContext, name: &GroupName) {
    let (observed, now) = (cx.step.observed, cx.step.now);
    cx.step.fleet.refresh_claims();
    let fleet = &*cx.step.fleet;
    let unused = fleet
        .nodes_in(name)
        .filter(|node| node.lifecycle == Lifecycle::Expected && !is_vacant(fleet, node));
    let unused: Vec<_> = unused.map(|node| node.id).collect();
    for id in &unused {
        cx.log(*id, "is no longer needed");
        cx.step.fleet.remove_node(*id, now);
    }
    if !unused.is_empty() {
        abandon_unless_needed(cx.step.fleet, name);
        // Or the same node would be asked for and given up without end.
        if cx.rollout.handovers.short_of_room().next().is_some() {
            back_off_group(cx.step, name, "a new node would not have taken the lost slots".into());
        }
    }
    if let Some(inventory) = observed.groups[name].settled() {
        follow_inventory(cx.step, name, inventory);
    }

    let fleet = &*cx.step.fleet;
    let is_waiting = fleet.group(name).launch.as_ref().is_some_and(|launch| !launch.is_abandoned())
        || fleet.nodes_in(name).any(|node| is_vacant(fleet, node));
    let subject = Awaited::Launch(
        name.clone(),
        fleet.nodes_in(name).filter(|node| node.lifecycle == Lifecycle::Ready).count(),
    );
    let deadline = fleet.group_spec(name).deadline;
    cx.controller.waiting_since.retain(|other, _| {
        !matches!(other, Awaited::Launch(group, _) if group == name)
            || (is_waiting && *other == subject)
    });
    if is_waiting && cx.is_overdue(subject.clone(), deadline) {
        cx.controller.waiting_since.remove(&subject);
        give_up_launch(cx, name, deadline);
    }
}

fn follow_inventory(step: &mut Step, name: &GroupName, inventory: &Inventory) {
    let (fleet, observed, now) = (&mut *step.fleet, step.observed, step.now);
    fleet.edit_group(name, |group| {
        group.to_terminate.retain(|id, _| observed.groups[name].instance(id).is_some())
    });
    let (counts, group) = (InstanceCounts::of(fleet, observed, name, inventory), fleet.group(name));
    let Some(launch) = &group.launch else {
        if counts.needs_hosts() || !counts.to_double.is_empty() {
            let size = (counts.desired + counts.to_attach)
                .saturating_sub(counts.to_shrink)
                .max(counts.min);
            fleet.edit_group(name, |group| {
                group.launch = Some(HostLaunch {
                    size,
                    preexisting: counts.unjoined,
                    began_at: now.wall,
                    recalled: BTreeSet::new(),
                    stage: LaunchStage::Awaited,
                })
            });
        }
        return;
    };
    let is_complete = !counts.needs_hosts() && counts.awaited(launch) == 0;
    if !launch.is_abandoned() {
        if is_complete {
            note_replacements(fleet, &counts, launch);
            for node in &counts.to_double {
                fleet.edit_upkeep(*node, |it| it.is_replaced = true);
            }
            fleet.edit_group(name, |group| {
                (group.launch, group.grown_at) = (None, Some(now.moment))
            });
        }
        return;
    }
    let is_in_doubt =
        !group.to_terminate.is_empty() || !counts.unjoined.is_subset(&launch.preexisting);
    if is_in_doubt && has_unknown_newcomer(fleet, launch) {
        return fleet.edit_group(name, |group| {
            let spared = std::mem::take(&mut group.to_terminate).into_keys().chain(counts.unjoined);
            if let Some(launch) = &mut group.launch {
                launch.preexisting.extend(spared);
            }
        });
    }

    if launch.stage != LaunchStage::Retreating {
        return terminate_stragglers(step, name, &counts, launch);
    }
    // Where the size is to stay, the provider launches others, and those get a deadline of their own.
    if counts.to_attach + counts.to_shrink == 0 && counts.goal(launch) == counts.desired {
        note_replacements(fleet, &counts, launch);
        let next =
            HostLaunch { stage: LaunchStage::Awaited, recalled: BTreeSet::new(), ..launch.clone() };
        fleet.edit_group(name, |group| group.launch = Some(next).filter(|_| !is_complete));
    }
}

fn terminate_stragglers(
    step: &mut Step,
    name: &GroupName,
    counts: &InstanceCounts,
    launch: &HostLaunch,
) {
    let excess =
        counts.excess(launch).min(counts.desired.saturating_sub(counts.to_shrink + counts.floor));
    // The rest are still wanted, and the provider would launch others in their place.
    let tries_others = launch.stage == LaunchStage::Overdue && !step.fleet.is_frozen();
    let stragglers = counts.unjoined.difference(&launch.preexisting).zip(0..);
    for (instance, number) in stragglers.filter(|(_, number)| tries_others || *number < excess) {
        step.fleet.log(
            step.now,
            None,
            format!("{instance} of group {name} has not joined, and is to be terminated"),
        );
        step.fleet.edit_group(name, |group| {
            group.to_terminate.extend([(instance.clone(), number < excess)])
        });
    }
    step.fleet.edit_group(name, |group| {
        group.launch = Some(HostLaunch { stage: LaunchStage::Retreating, ..launch.clone() })
    });
}

pub(super) fn abandon_unless_needed(fleet: &mut Fleet, name: &GroupName) {
    let is_needed = fleet.nodes_in(name).any(|node| is_vacant(fleet, node))
        || !detached_in(fleet, name).is_empty();
    if !is_needed {
        fleet.edit_group(name, |group| {
            if let Some(launch) = group.launch.as_mut().filter(|launch| !launch.is_abandoned()) {
                launch.stage = LaunchStage::Abandoned;
            }
        });
    }
}

fn detached_in(fleet: &Fleet, name: &GroupName) -> Vec<NodeId> {
    let upkeeps = fleet
        .active_upkeeps()
        .filter(|upkeep| upkeep.group == *name && upkeep.phase() == Some(RemovalPhase::Detached));
    upkeeps.map(|upkeep| upkeep.node).collect()
}

fn give_up_launch(cx: &mut GroupContext, name: &GroupName, deadline: Period) {
    let (fleet, now) = (&*cx.step.fleet, cx.step.now);
    let trouble = cx.step.observed.groups[name].trouble().map(|why| format!(" ({why})"));
    let reason = format!(
        "no new host of group {name} joined within {deadline}{}",
        trouble.unwrap_or_default()
    );
    let vacant: Vec<_> =
        fleet.nodes_in(name).filter(|node| is_vacant(fleet, node)).map(|node| node.id).collect();
    let services = vacant.iter().flat_map(|node| fleet.services_on(*node)).filter(|service| {
        fleet.service(service).is_some_and(|service| service.count != Count::Global)
    });
    let operations: BTreeSet<_> = services
        .filter_map(|service| fleet.operation_on_service(service))
        .map(|operation| operation.id)
        .collect();

    cx.step.fleet.log(now, None, reason.clone());
    for id in operations {
        if let Some(operation) =
            cx.step.fleet.operation(id).filter(|operation| operation.failure.is_none()).cloned()
        {
            cx.rollout.give_up(cx.step, &operation, Failure::because(&reason));
        }
    }
    for node in vacant {
        cx.step.fleet.remove_node(node, now);
    }
    for node in detached_in(cx.step.fleet, name) {
        fail(cx, node, Failure::because(&reason));
    }
    cx.step.fleet.edit_group(name, |group| {
        if let Some(launch) = &mut group.launch {
            launch.stage = LaunchStage::Overdue;
        }
    });
    back_off_group(cx.step, name, reason);
}

/// After a failure, the group begins nothing by itself for a while.
pub(super) fn back_off_group(step: &mut Step, name: &GroupName, reason: String) {
    let until = step.now.moment + step.fleet.group_spec(name).back_off;
    step.fleet.edit_group(name, |group| {
        group.last_failure = Some(LastFailure { reason, until, count: 1 })
    });
}

/// One node at a time: the next step moves the slots, and shows whether that was enough.
pub(super) fn grow_for_lost_slots(cx: &mut GroupContext) {
    let (fleet, observed, now) = (&*cx.step.fleet, cx.step.observed, cx.step.now);
    let stuck: Vec<_> =
        cx.rollout.handovers.short_of_room().filter_map(|name| fleet.service(name)).collect();
    if stuck.is_empty() || observed.brake.is_engaged() || fleet.is_frozen() {
        return;
    }
    let can_help = |name: &&GroupName| {
        let is_resting =
            fleet.group(name).last_failure.as_ref().is_some_and(|it| it.applies_at(now.moment));
        !is_resting
            && room_to_grow(fleet, observed, name, fleet.group_spec(name)).is_ok()
            && stuck.iter().any(|service| fits_on_new_node(fleet, name, service))
    };
    let Some(name) = observed.groups.keys().find(can_help) else { return };
    let reason = counted(stuck.len(), "service");
    if let Some(id) = cx.step.fleet.expect_node(name, now) {
        cover_node(cx.step.fleet, observed, id, now);
        cx.log(id, format_args!("is to be added to group {name}, for the lost slots of {reason}"));
        cx.rollout.reconsider();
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

/// As many of the nodes that were taken back as the group has kept extra hosts.
fn note_replacements(fleet: &mut Fleet, counts: &InstanceCounts, launch: &HostLaunch) {
    let extra = counts.excess(launch).saturating_sub(counts.to_double.len() as u32);
    for node in launch.recalled.iter().take(extra as usize) {
        fleet.edit_upkeep(*node, |upkeep| upkeep.is_replaced = true);
    }
}

//! Where each node and each group stands, put together for people.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::upkeep::{Budget, Eviction, GroupStatus, UpkeepState, UpkeepStatus, VerdictCode};
use shared::base::ids::GroupName;
use shared::base::text::{counted, joined};
use state::records::{Lifecycle, Node, NodeUpkeep, Operation};

use super::status::View;
use crate::controllers::groups::Deletions;
use crate::controllers::groups::instance_counts::InstanceCounts;
use crate::controllers::groups::scale_down::{NodeVerdict, utilisation};
use crate::placement::exemption::{exemption, minimum};

pub(super) fn upkeep_status(view: &View, node: &Node) -> UpkeepStatus {
    let (fleet, upkeep, group) = (view.fleet, view.fleet.upkeep_of(node), &node.grant.group);
    let NodeVerdict { code, detail } = match (upkeep.state(), node.lifecycle) {
        (UpkeepState::ReadyToDelete | UpkeepState::Deleting, _) => {
            NodeVerdict::new(VerdictCode::BeingDeleted, "it is being deleted")
        }
        (_, Lifecycle::Expected | Lifecycle::Joining) => {
            NodeVerdict::new(VerdictCode::NotReady, "it has yet to join")
        }
        _ => match exemption(fleet, view.observed, node) {
            Some(exemption) => NodeVerdict::new(exemption.code(), exemption),
            None if fleet.group_spec(group).scale_down.is_none() => NodeVerdict::new(
                VerdictCode::ScaleDownIsOff,
                format_args!("group {group} has no `scale_down`"),
            ),
            None => view.groups.verdict_on(node.id).cloned().unwrap_or_else(|| {
                NodeVerdict::new(VerdictCode::NotReady, "no pass has judged it yet")
            }),
        },
    };
    let launch = (node.lifecycle == Lifecycle::Expected)
        .then(|| format!("a new host of group {group} to join"));
    UpkeepStatus {
        utilisation: utilisation(fleet, node),
        verdict: code,
        verdict_detail: detail,
        upkeep_state: upkeep.state(),
        upkeep_reason: upkeep.reason(),
        next_step: view.groups.wait_of(node.id).map(String::from).or(launch),
        last_failure: upkeep.last_failure.as_ref().map(|it| it.reason.clone()),
        protected: upkeep.protected,
        reboot_required: view
            .observed
            .node(node.id)
            .report()
            .is_some_and(|report| report.host.reboot_required),
        instance: upkeep.instance.clone(),
    }
}

/// For each node that a recycle or a reboot is not done with, those under way first.
pub(super) fn request_waits(view: &View, operation: &Operation) -> Vec<String> {
    let is_its = |upkeep: &&std::sync::Arc<NodeUpkeep>| {
        upkeep.request.is_some_and(|request| request.operation == operation.id)
    };
    let mut pending: Vec<_> = view.fleet.active_upkeeps().filter(is_its).collect();
    pending.sort_by_key(|upkeep| (upkeep.removal.is_none(), &upkeep.name));
    let wait = |node| view.groups.wait_of(node).unwrap_or("its turn");
    pending
        .into_iter()
        .map(|upkeep| format!("{}, which waits for {}", upkeep.name, wait(upkeep.node)))
        .collect()
}

pub(super) fn group_statuses(view: &View) -> Vec<GroupStatus> {
    let names: BTreeSet<_> = view.fleet.group_names().chain(view.observed.groups.keys()).collect();
    let deletions = Deletions::of(view.fleet);
    names.into_iter().map(|name| group_status(view, name, &deletions)).collect()
}

fn group_status(view: &View, name: &GroupName, deletions: &Deletions) -> GroupStatus {
    let (fleet, spec, seen) =
        (view.fleet, view.fleet.group_spec(name), view.observed.groups.get(name));
    let desired = seen.and_then(|seen| Some(seen.inventory.as_ref()?.desired));
    let mut count_by_state = BTreeMap::new();
    let (mut surging, mut unavailable) = (0, 0);
    for node in fleet.nodes_in(name).filter(|node| node.lifecycle != Lifecycle::Expected) {
        let upkeep = fleet.upkeep_of(node);
        *count_by_state.entry(upkeep.state()).or_default() += 1;
        let is_detached = upkeep.removal.as_ref().is_some_and(|removal| removal.is_detached);
        surging += u32::from(is_detached);
        unavailable += u32::from(
            !is_detached && deletions.deletion_of(node.id).is_some() && !upkeep.shrinks_its_group(),
        );
    }
    let node_count = count_by_state.values().sum();
    let size = desired.unwrap_or(node_count as u32);
    let evictions = deletions.recent_evictions().filter(|(deletion, _)| deletion.group == *name);
    GroupStatus {
        name: name.clone(),
        provider: seen.map(|seen| seen.provider.clone()),
        desired,
        min: minimum(fleet, view.observed, name),
        max: spec.max,
        node_count,
        count_by_state,
        surge: Budget { used: surging, limit: spec.recycle.surge.rounded_up(size) },
        unavailable: Budget {
            used: unavailable,
            limit: spec.recycle.unavailable.rounded_down(size),
        },
        removal: Budget {
            used: deletions.count_in(name) as u32,
            limit: spec.removals.min(fleet.settings().fleet.removals.total),
        },
        window_is_open: spec
            .recycle
            .window
            .as_ref()
            .is_none_or(|window| window.is_open(view.now.wall)),
        evictions: evictions
            .map(|(deletion, to)| Eviction {
                service: to.service.clone(),
                slot: to.slot,
                from: fleet.node_name(deletion.node),
                to: fleet.node_name(to.node),
            })
            .collect(),
        notes: group_notes(view, name),
    }
}

fn group_notes(view: &View, name: &GroupName) -> Vec<String> {
    let (fleet, group, seen) = (view.fleet, view.fleet.group(name), view.observed.groups.get(name));
    let mut notes: Vec<_> = seen.and_then(|seen| seen.trouble()).into_iter().collect();
    if let Some(inventory) = seen.and_then(|seen| seen.inventory.as_ref()) {
        let counts = InstanceCounts::of(fleet, view.observed, name, inventory);
        match &group.launch {
            Some(launch) if launch.is_abandoned() => {
                notes.push("it is taking back its request for new hosts".into())
            }
            Some(launch) => notes.push(format!(
                "it waits for {} to join",
                counted(counts.awaited(launch) as usize, "new host")
            )),
            None if counts.unjoined.is_empty() => {}
            None => notes.push(format!(
                "no node has joined for {}",
                joined(counts.unjoined.iter().take(10), ", ")
            )),
        }
    }
    if !group.to_terminate.is_empty() {
        notes.push(format!(
            "it waits for its provider to confirm that these are terminated: {}",
            joined(group.to_terminate.keys().take(10), ", ")
        ));
    }
    let last_failure = group.last_failure.as_ref().filter(|it| it.applies_at(view.now.moment));
    notes.extend(last_failure.map(|it| format!("it rests after a failure: {}", it.reason)));
    notes.extend(group.reboots_halted.iter().map(|why| {
        format!("no node is rebooted by itself until `tidewall resume`, because {why}")
    }));
    notes
}

//! Nodes, groups and volumes, as tables.

use console::style;
use shared::api::status::{NodeState, NodeStatus, VolumeStatus};
use shared::api::upkeep::{Budget, GroupStatus, Reason, UpkeepState};
use shared::base::text::{joined, printable};

use super::status::{note, or_dash};
use super::table;

const COLUMNS: [&str; 7] = ["NODE", "STATE", "ROLES", "ADDRESS", "CPU", "MEMORY", "REPLICAS"];

fn cells(node: &NodeStatus) -> Vec<String> {
    let state = style(node.state);
    vec![
        node.name.to_string(),
        if node.state == NodeState::Ready { state.green() } else { state.yellow() }.to_string(),
        joined(&node.roles, ","),
        or_dash(Some(node.address).filter(|address| address.port() != 0)),
        format!("{}/{}", node.reserved.cpu, node.capacity.cpu),
        format!("{}/{}", node.reserved.memory, node.capacity.memory),
        node.replica_count.to_string(),
    ]
}

pub fn nodes(nodes: &[NodeStatus]) -> String {
    let rows = |node: &NodeStatus| [cells(node)].into_iter().chain(notes(node));
    table(&COLUMNS, nodes.iter().flat_map(rows).collect())
}

pub fn node_details(nodes: &[NodeStatus]) -> String {
    let rows = |node: &NodeStatus| {
        let upkeep = &node.upkeep;
        let state = match (upkeep.upkeep_state, upkeep.upkeep_reason) {
            (UpkeepState::DontWantDelete, _) if upkeep.reboot_required => "reboot required".into(),
            (UpkeepState::DontWantDelete, _) => "-".into(),
            (state, Some(reason)) if reason != Reason::Reboot => format!("{state} ({reason})"),
            (state, _) => state.to_string(),
        };
        let more = [
            upkeep.utilisation.to_string(),
            node.group.to_string(),
            upkeep.verdict.to_string(),
            state,
            joined(&node.labels, ","),
        ];
        [[cells(node), more.into()].concat()].into_iter().chain(notes(node))
    };
    table(
        &[&COLUMNS[..], &["USED", "GROUP", "VERDICT", "UPKEEP", "LABELS"]].concat(),
        nodes.iter().flat_map(rows).collect(),
    )
}

fn notes(node: &NodeStatus) -> impl Iterator<Item = Vec<String>> + use<> {
    let next_step = node.upkeep.next_step.as_ref().map(|what| format!("waiting for {what}"));
    node.problem.clone().into_iter().chain(next_step).map(note)
}

pub fn groups(groups: &[GroupStatus]) -> String {
    let budget = |budget: Budget| format!("{}/{}", budget.used, budget.limit);
    let rows = |group: &GroupStatus| {
        let states = group.count_by_state.iter().map(|(state, count)| format!("{count} {state}"));
        let row = vec![
            group.name.to_string(),
            or_dash(group.provider.as_ref()),
            or_dash(group.desired),
            group.min.to_string(),
            or_dash(group.max),
            budget(group.surge),
            budget(group.unavailable),
            budget(group.removal),
            if group.window_is_open { "open" } else { "closed" }.into(),
            joined(states, ", "),
        ];
        [row].into_iter().chain(group.notes.clone().into_iter().map(note))
    };
    table(
        &[
            "GROUP",
            "PROVIDER",
            "DESIRED",
            "MIN",
            "MAX",
            "SURGE",
            "UNAVAILABLE",
            "REMOVALS",
            "WINDOW",
            "NODES",
        ],
        groups.iter().flat_map(rows).collect(),
    )
}

pub fn volumes(volumes: &[VolumeStatus]) -> String {
    let row = |volume: &VolumeStatus| {
        let folder = printable(&joined(&volume.folder, ""));
        vec![
            volume.name.to_string(),
            volume.node.to_string(),
            volume.state.to_string().replace('_', " "),
            folder,
        ]
    };
    table(&["VOLUME", "NODE", "STATE", "FOLDER"], volumes.iter().map(row).collect())
}

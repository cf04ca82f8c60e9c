//! Nodes and volumes, as tables.

use console::style;
use shared::status::{NodeState, NodeStatus, VolumeStatus};
use shared::text::{joined, printable};

use super::status::note;
use super::table;

const COLUMNS: [&str; 7] = ["NODE", "STATE", "ROLES", "ADDRESS", "CPU", "MEMORY", "REPLICAS"];

fn cells(node: &NodeStatus) -> Vec<String> {
    let state = style(node.state);
    vec![
        node.name.to_string(),
        if node.state == NodeState::Ready { state.green() } else { state.yellow() }.to_string(),
        joined(&node.roles, ","),
        node.address.to_string(),
        format!("{}/{}", node.reserved.cpu, node.capacity.cpu),
        format!("{}/{}", node.reserved.memory, node.capacity.memory),
        node.replica_count.to_string(),
    ]
}

pub fn nodes(nodes: &[NodeStatus]) -> String {
    let rows = |node: &NodeStatus| [cells(node)].into_iter().chain(node.problem.as_ref().map(note));
    table(&COLUMNS, nodes.iter().flat_map(rows).collect())
}

pub fn node_details(nodes: &[NodeStatus]) -> String {
    let rows = |node: &NodeStatus| {
        let more = [node.group.to_string(), joined(&node.labels, ",")];
        [[cells(node), more.into()].concat()].into_iter().chain(node.problem.as_ref().map(note))
    };
    table(&[&COLUMNS[..], &["GROUP", "LABELS"]].concat(), nodes.iter().flat_map(rows).collect())
}

pub fn volumes(volumes: &[VolumeStatus]) -> String {
    let row = |volume: &VolumeStatus| {
        let host_path = printable(&joined(&volume.host_path, ""));
        vec![
            volume.name.to_string(),
            volume.node.to_string(),
            volume.state.to_string().replace('_', " "),
            host_path,
        ]
    };
    table(&["VOLUME", "NODE", "STATE", "HOST PATH"], volumes.iter().map(row).collect())
}

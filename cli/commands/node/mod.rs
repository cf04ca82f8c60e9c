//! `tidewall node`.

mod resume;

use clap::{Args, Subcommand};
use console::style;
use serde_json::json;
use shared::api::plan::Intent;
use shared::api::status::{NodeState, NodeStatus};
use shared::api::upkeep::{Reason, UpkeepState};
use shared::base::ids::NodeName;
use shared::base::text::joined;
use shared::spec::placement::Label;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::flags::pair;
use crate::output::Output;
use crate::output::table::{note, or_dash, table};

const COLUMNS: [&str; 7] = ["NODE", "STATE", "ROLES", "ADDRESS", "CPU", "MEMORY", "REPLICAS"];

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes
    Ls,
    /// Hand nodes that were driven by hand back to the coordinator, which undoes what was done
    Resume(resume::HandBackFlags),
    /// Put no new replicas on nodes. Those that they have stay
    Cordon(NodeChange),
    /// Open nodes to new replicas again, and start what a drain has stopped there
    Uncordon(NodeChange),
    /// Cordon nodes, and hand their replicas over to others
    Drain {
        #[command(flatten)]
        change: NodeChange,
        /// Stop persistent replicas where they are, until the node is uncordoned
        #[arg(long)]
        stop_persistent: bool,
        /// Migrate persistent slots and their volumes to other nodes, one after the other
        #[arg(long)]
        move_volumes: bool,
    },
    /// Change nodes' labels
    #[command(group = clap::ArgGroup::new("edits").required(true).multiple(true))]
    Label {
        #[command(flatten)]
        change: NodeChange,
        /// May be repeated
        #[arg(long, group = "edits", value_name = "NAME=VALUE", value_parser = pair::<Label, Label>)]
        set: Vec<(Label, Label)>,
        /// May be repeated
        #[arg(long, group = "edits", value_name = "NAME")]
        unset: Vec<Label>,
    },
    /// Have nodes replaced by new hosts from their groups' providers
    Recycle {
        #[command(flatten)]
        change: NodeChange,
        /// Before any other node of their groups
        #[arg(long)]
        first: bool,
        /// Also outside the group's window
        #[arg(long)]
        now: bool,
    },
    /// Drain, maintain, reboot and uncordon nodes, one by one
    Reboot {
        #[command(flatten)]
        change: NodeChange,
        /// Also outside the group's window
        #[arg(long)]
        now: bool,
        /// Stop persistent replicas where they are, until the node is back
        #[arg(long)]
        stop_persistent: bool,
    },
    /// Keep scale-down and recycling from deleting nodes, and call off what has begun
    Protect(NodeChange),
    /// Let nodes be deleted again
    Unprotect(NodeChange),
    /// Remove nodes that are dead or drained. One that ever returns stops everything
    Rm {
        #[command(flatten)]
        change: NodeChange,
        /// Also one that holds a volume, or may still be serving
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct NodeChange {
    /// Names or ids
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<NodeName>,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub async fn run(
    connection: &Connection,
    command: NodeCommand,
    output: Output,
) -> Result<(), Failure> {
    let (intent, flags) = match command {
        NodeCommand::Ls => return list(connection, output).await,
        NodeCommand::Resume(flags) => return resume::run(connection, flags, output).await,
        NodeCommand::Cordon(NodeChange { nodes, flags }) => (Intent::Cordon { nodes }, flags),
        NodeCommand::Uncordon(NodeChange { nodes, flags }) => (Intent::Uncordon { nodes }, flags),
        NodeCommand::Drain {
            change: NodeChange { nodes, flags },
            stop_persistent,
            move_volumes,
        } => (
            Intent::Drain { nodes, stop_persistent, move_volumes, destinations: Vec::new() },
            flags,
        ),
        NodeCommand::Recycle { change: NodeChange { nodes, flags }, first, now } => {
            (Intent::Recycle { nodes, first, now }, flags)
        }
        NodeCommand::Reboot { change: NodeChange { nodes, flags }, now, stop_persistent } => {
            (Intent::Reboot { nodes, now, stop_persistent }, flags)
        }
        NodeCommand::Protect(NodeChange { nodes, flags }) => (Intent::Protect { nodes }, flags),
        NodeCommand::Unprotect(NodeChange { nodes, flags }) => (Intent::Unprotect { nodes }, flags),
        NodeCommand::Label { change: NodeChange { nodes, flags }, set, unset } => {
            let unset = unset.into_iter().map(|key| (key, None));
            let labels =
                unset.chain(set.into_iter().map(|(key, value)| (key, Some(value)))).collect();
            (Intent::Label { nodes, labels }, flags)
        }
        NodeCommand::Rm { change: NodeChange { nodes, flags }, force } => {
            (Intent::RemoveNodes { nodes, force }, flags)
        }
    };
    change::run(connection, intent, &flags, output).await
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let nodes = connection.status().await?.nodes;
    output.say(details_table(&nodes));
    output.document(&json!({ "nodes": nodes }));
    Ok(())
}

pub fn summary_table(nodes: &[NodeStatus]) -> String {
    let rows = |node: &NodeStatus| [cells(node)].into_iter().chain(notes(node));
    table(&COLUMNS, nodes.iter().flat_map(rows).collect())
}

fn details_table(nodes: &[NodeStatus]) -> String {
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

fn notes(node: &NodeStatus) -> impl Iterator<Item = Vec<String>> + use<> {
    let next_step = node.upkeep.next_step.as_ref().map(|what| format!("waiting for {what}"));
    node.problem.clone().into_iter().chain(next_step).map(note)
}

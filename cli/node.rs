//! `tidewall node` and `tidewall group`.

use serde_json::json;
use shared::api::plan::Intent;

use crate::args::{ChangeFlags, NodeChange, NodeCommand};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::show;

/// `None` for the commands that make no plan.
pub fn change(command: NodeCommand) -> Option<(Intent, ChangeFlags)> {
    Some(match command {
        NodeCommand::Ls | NodeCommand::Resume(_) => return None,
        NodeCommand::Cordon(NodeChange { nodes, flags }) => (Intent::Cordon { nodes }, flags),
        NodeCommand::Uncordon(NodeChange { nodes, flags }) => (Intent::Uncordon { nodes }, flags),
        NodeCommand::Drain { change: NodeChange { nodes, flags }, stop_persistent } => {
            (Intent::Drain { nodes, stop_persistent, destinations: Vec::new() }, flags)
        }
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
    })
}

pub async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let nodes = connection.status().await?.nodes;
    output.say(show::node_details(&nodes));
    output.document(&json!({ "nodes": nodes }));
    Ok(())
}

pub async fn list_groups(connection: &Connection, output: Output) -> Result<(), Failure> {
    let groups = connection.status().await?.groups;
    output.say(show::groups(&groups));
    output.document(&json!({ "groups": groups }));
    Ok(())
}

//! `tidewall node resume`: hands nodes that were driven by hand back to the coordinator.

use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;
use shared::base::ids::NodeName;
use shared::base::text::printable;
use shared::wire::manual::HandBack;
use transport::routes::coordinator::{HandBackNode, PreviewHandBack};

use crate::commands::proxy::describe_diff;
use crate::connection::{Connection, pause};
use crate::failure::Failure;
use crate::output::Output;
use crate::prompt::confirm;

/// For each node.
const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct HandBackFlags {
    /// Names or ids
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<NodeName>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(
    connection: &Connection,
    flags: HandBackFlags,
    output: Output,
) -> Result<(), Failure> {
    let mut nodes: Vec<HandBack> = Vec::new();
    for name in &flags.nodes {
        let node = connection.execute(PreviewHandBack::request(name)).await?;
        if nodes.iter().all(|known| known.node != node.node) {
            nodes.push(node);
        }
    }
    // Proxies go first, so that none routes to a replica that the next node stops.
    nodes.sort_by_key(|node| node.proxy.is_none());
    connection.name_the_fleet(output).await?;
    for node in &nodes {
        show(node, output);
    }
    let manual: Vec<_> =
        nodes.iter().filter(|node| node.manual.is_some() && !flags.dry_run).collect();
    let mut resumed = Vec::new();
    let outcome = async {
        if !manual.is_empty() && !flags.yes {
            confirm("Hand back?", output)?;
        }
        for HandBack { node, .. } in manual {
            connection.execute(HandBackNode::request(node)).await?;
            resumed.push(node);
            await_in_step(connection, node).await?;
            output.say(format_args!("{node} is as the coordinator wants it."));
        }
        Ok(())
    };
    let outcome: Result<(), Failure> = outcome.await;
    let document = json!({ "nodes": nodes, "resumed": resumed });
    outcome.map(|()| output.document(&document)).map_err(|failure| failure.within(document))
}

fn show(node: &HandBack, output: Output) {
    let name = &node.node;
    let Some(manual) = &node.manual else {
        return output.say(format_args!("{name} is not in manual mode."));
    };
    output.say(printable(&format!("{name} is {manual}.")));
    for id in &node.stops {
        output.say(format_args!("  stop replica {id}, without draining it"));
    }
    for replica in &node.starts {
        output.say(format_args!("  start {}/{} {}", replica.service, replica.slot, replica.id));
    }
    if let Some(diff) = &node.proxy {
        output.say(describe_diff(&diff.name, &diff.reload_decision, &diff.ops));
    }
}

async fn await_in_step(connection: &Connection, name: &NodeName) -> Result<(), Failure> {
    let began = Instant::now();
    while !connection.execute(PreviewHandBack::request(name)).await?.in_step {
        if began.elapsed() > DEADLINE {
            let message = format_args!(
                "{name} was handed back, but still differs from what is wanted; see `tidewall status`"
            );
            return Err(Failure::new("deadline", message));
        }
        pause(began, Duration::from_secs(1)).await;
    }
    Ok(())
}

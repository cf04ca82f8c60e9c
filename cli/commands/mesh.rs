//! `tidewall mesh`.

use clap::Subcommand;
use serde_json::json;
use shared::api::plan::Intent;
use shared::api::status::{NodeMeshStatus, NodeStatus};
use shared::base::text::joined;
use shared::wire::mesh::MeshNetwork;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::{note, or_dash, table};

#[derive(Subcommand)]
pub enum MeshCommand {
    /// Join the nodes by WireGuard, move every replica there, and let each reach only what it uses
    Enable {
        /// A private network that no host uses [default: 10.213.0.0/16]
        #[arg(long, value_name = "CIDR")]
        network: Option<MeshNetwork>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Each node's address in the mesh, and the tunnels that it lacks
    Status,
}

pub async fn run(
    connection: &Connection,
    command: MeshCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        MeshCommand::Enable { network, flags } => {
            change::run(connection, Intent::EnableMesh { network }, &flags, output).await
        }
        MeshCommand::Status => status(connection, output).await,
    }
}

async fn status(connection: &Connection, output: Output) -> Result<(), Failure> {
    let status = connection.status().await?;
    let members = || status.nodes.iter().filter_map(|node| Some((node, node.mesh.as_ref()?)));
    let header = ["NODE", "MESH ADDRESS", "REACHED AT", "WIREGUARD", "TUNNELS"];
    output.say(match status.mesh {
        Some(network) => format!(
            "The mesh is {network}.\n\n{}",
            table(&header, members().flat_map(rows).collect())
        ),
        None => "This fleet has no mesh. `tidewall mesh enable` plans one.".into(),
    });
    let document = |(node, mesh): (&NodeStatus, _)| {
        let mut document = json!(mesh);
        document["name"] = json!(node.name);
        document
    };
    output.document(
        &json!({ "network": status.mesh, "nodes": Vec::from_iter(members().map(document)) }),
    );
    Ok(())
}

fn rows((node, mesh): (&NodeStatus, &NodeMeshStatus)) -> Vec<Vec<String>> {
    let NodeMeshStatus { address, endpoint, wireguard, peer_count, unreached } = mesh;
    let tunnels = wireguard
        .map(|_| format!("{} of {peer_count}", peer_count.saturating_sub(unreached.len())));
    let endpoint = endpoint.map_or("behind NAT".into(), |it| it.to_string());
    let mut rows = vec![vec![
        node.name.to_string(),
        address.to_string(),
        endpoint,
        or_dash(*wireguard),
        or_dash(tunnels),
    ]];
    rows.extend(
        (!unreached.is_empty()).then(|| note(format!("no tunnel to {}", joined(unreached, ", ")))),
    );
    rows.extend(node.problem.as_ref().map(note));
    rows
}

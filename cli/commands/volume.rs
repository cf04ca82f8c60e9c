//! `tidewall volume`.

use clap::Subcommand;
use serde_json::json;
use shared::api::plan::Intent;
use shared::api::status::VolumeStatus;
use shared::base::ids::{NodeName, ServiceName, Slot};
use shared::base::text::{joined, printable};
use shared::spec::volume::{HostPath, VolumeId};

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::table;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// List the volumes, with the node that holds each
    Ls,
    /// Delete the data of volumes that nothing uses, or give up on those whose node is removed
    Purge {
        /// SERVICE/SLOT/NAME; or SERVICE/SLOT or SERVICE, for all of theirs
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<String>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Give a volume's data the name that the fleet file is about to use
    Rename {
        #[arg(value_name = "SERVICE/SLOT/NAME")]
        from: VolumeId,
        #[arg(value_name = "SERVICE/SLOT/NEW")]
        to: VolumeId,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Make a volume that is lost, or new, from a copy of a folder on a node's host
    Attach {
        #[arg(value_name = "SERVICE/SLOT/NAME")]
        volume: VolumeId,
        #[arg(long, value_name = "NODE")]
        to: NodeName,
        /// The folder, on that node's host. It is left as it is
        #[arg(long, value_name = "FOLDER")]
        from: HostPath,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Move a slot and its volumes to another node: copy, stop, copy the rest, verify, start
    Migrate {
        #[arg(value_name = "SERVICE/SLOT", value_parser = slot)]
        slot: (ServiceName, Slot),
        #[arg(long, value_name = "NODE")]
        to: NodeName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

/// A volume's whole name will do too, since a slot's volumes move together.
fn slot(text: &str) -> Result<(ServiceName, Slot), String> {
    let mut parts = text.split('/');
    let service = parts
        .next()
        .unwrap_or_default()
        .parse()
        .map_err(|why: shared::base::text::Invalid| why.0)?;
    let slot = parts
        .next()
        .and_then(|slot| slot.parse().ok())
        .ok_or("expected SERVICE/SLOT, such as db/1")?;
    Ok((service, Slot(slot)))
}

pub async fn run(
    connection: &Connection,
    command: VolumeCommand,
    output: Output,
) -> Result<(), Failure> {
    let (intent, flags) = match command {
        VolumeCommand::Ls => return list(connection, output).await,
        VolumeCommand::Purge { volumes, flags } => (Intent::PurgeVolumes { volumes }, flags),
        VolumeCommand::Rename { from, to, flags } => (Intent::RenameVolume { from, to }, flags),
        VolumeCommand::Attach { volume, to, from, flags } => {
            (Intent::AttachVolume { volume, to, from }, flags)
        }
        VolumeCommand::Migrate { slot: (service, slot), to, flags } => {
            (Intent::Migrate { service, slot, to }, flags)
        }
    };
    change::run(connection, intent, &flags, output).await
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let volumes = connection.status().await?.volumes;
    output.say(if volumes.is_empty() { "No volumes.".into() } else { volumes_table(&volumes) });
    output.document(&json!({ "volumes": volumes }));
    Ok(())
}

pub fn volumes_table(volumes: &[VolumeStatus]) -> String {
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

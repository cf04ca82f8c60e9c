//! `tidewall volume`.

mod backups;

use clap::Subcommand;
use serde_json::json;
use shared::api::plan::Intent;
use shared::api::status::VolumeStatus;
use shared::base::ids::{NodeName, ServiceName};
use shared::base::text::{joined, printable};
use shared::spec::volume::{HostPath, SlotId, VolumeId};
use shared::wire::copy::BackupId;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::table::table;
use crate::output::{Output, ago};

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// List the volumes, with the node, the last backup and the standbys of each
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
        #[arg(value_name = "SERVICE/SLOT")]
        slot: SlotId,
        #[arg(long, value_name = "NODE")]
        to: NodeName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Back up a service's volumes and the coordinator's state now, and wait for that
    Backup {
        /// Without it, every service
        service: Option<ServiceName>,
        /// Stop the backups that are running instead
        #[arg(long)]
        stop: bool,
    },
    /// List the backups in the repositories
    Backups { service: Option<ServiceName> },
    /// Replace a slot's data with a backup. What it replaces is kept until it is purged
    Restore {
        #[arg(value_name = "SERVICE/SLOT")]
        slot: SlotId,
        /// The backup [default: the newest]
        #[arg(long, value_name = "ID")]
        from: Option<BackupId>,
        /// [default: the slot's own node, if that is not lost]
        #[arg(long, value_name = "NODE")]
        to: Option<NodeName>,
        /// Give your word that the slot's lost host is off
        #[arg(long, alias = "force")]
        host_is_off: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Have a slot whose node is lost go on from its standby copy
    Promote {
        #[arg(value_name = "SERVICE/SLOT")]
        slot: SlotId,
        /// [default: the node with the newest copy]
        #[arg(long, value_name = "NODE")]
        to: Option<NodeName>,
        /// Give your word that the slot's lost host is off
        #[arg(long, alias = "force")]
        host_is_off: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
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
        VolumeCommand::Migrate { slot: SlotId { service, slot }, to, flags } => {
            (Intent::Migrate { service, slot, to }, flags)
        }
        VolumeCommand::Backup { service, stop: true } => {
            return backups::stop(connection, service, output).await;
        }
        VolumeCommand::Backup { service, stop: false } => {
            return backups::make(connection, service, output).await;
        }
        VolumeCommand::Backups { service } => {
            return backups::list(connection, service, output).await;
        }
        VolumeCommand::Restore { slot, from, to, host_is_off, flags } => {
            let backup = backups::find(connection, &slot, from).await?;
            (Intent::Restore { slot, backup, to, host_is_off }, flags)
        }
        VolumeCommand::Promote { slot, to, host_is_off, flags } => {
            (Intent::Promote { slot, to, host_is_off }, flags)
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
        let backup = match volume.last_backup_at {
            Some(at) => ago(at),
            None if volume.needs_backup => "none".into(),
            None => String::new(),
        };
        let standbys = volume
            .standbys
            .iter()
            .map(|it| format!("{} ({})", it.node, it.copied_at.map_or("no copy yet".into(), ago)));
        vec![
            volume.name.to_string(),
            volume.node.to_string(),
            volume.state.to_string().replace('_', " "),
            backup,
            joined(standbys, ", "),
            folder,
        ]
    };
    table(
        &["VOLUME", "NODE", "STATE", "BACKUP", "STANDBYS", "FOLDER"],
        volumes.iter().map(row).collect(),
    )
}

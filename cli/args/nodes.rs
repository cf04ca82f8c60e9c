//! The commands about nodes, their groups and their volumes.

use clap::{Args, Subcommand};
use shared::base::ids::{NodeName, ServiceName, Slot};
use shared::spec::placement::Label;

use super::{ChangeFlags, pair};

#[derive(Args)]
pub struct NodeChange {
    /// Names or ids
    #[arg(required = true, value_name = "NODE")]
    pub nodes: Vec<NodeName>,
    #[command(flatten)]
    pub flags: ChangeFlags,
}

#[derive(Args)]
pub struct HandBackFlags {
    /// Names or ids
    #[arg(required = true, value_name = "NODE")]
    pub nodes: Vec<NodeName>,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Only show what would change
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes
    Ls,
    /// Hand nodes that were driven by hand back to the coordinator, which undoes what was done
    Resume(HandBackFlags),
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

#[derive(Subcommand)]
pub enum GroupCommand {
    /// List the groups, with their sizes and budgets
    Ls,
}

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
        from: shared::spec::volume::VolumeId,
        #[arg(value_name = "SERVICE/SLOT/NEW")]
        to: shared::spec::volume::VolumeId,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Make a volume that is lost, or new, from a copy of a folder on a node's host
    Attach {
        #[arg(value_name = "SERVICE/SLOT/NAME")]
        volume: shared::spec::volume::VolumeId,
        #[arg(long, value_name = "NODE")]
        to: NodeName,
        /// The folder, on that node's host. It is left as it is
        #[arg(long, value_name = "FOLDER")]
        from: shared::spec::volume::HostPath,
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

#[derive(Subcommand)]
pub enum FirewallCommand {
    /// In a fleet of the first release, close replicas' ports to all but the nodes and `allow_from`
    Enable {
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

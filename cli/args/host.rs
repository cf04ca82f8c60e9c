//! The commands that set up, check and retire the host that they run on.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use clap_complete::Shell;
use shared::base::ids::{GroupName, NodeName};
use shared::base::units::Period;
use shared::spec::placement::Label;

use super::pair;

#[derive(Subcommand)]
pub enum HostCommand {
    /// Make this host the first of a new fleet, and print the command with which others join it
    Init(InitFlags),
    /// Make this host a node of a fleet
    Join(JoinFlags),
    /// Give this host's node and coordinator a new address, keeping their identity and data
    Readdress(ReaddressFlags),
    /// Hand this host's replicas over, and take it out of its fleet
    Leave(LeaveFlags),
    /// Check this host, and say how to fix what is wrong
    Doctor {
        /// The agent's settings [default: /etc/tidewall/agent.toml]
        #[arg(long, value_name = "FILE")]
        settings: Option<PathBuf>,
    },
    /// Print a script that completes commands in a shell
    Completions { shell: Shell },
    /// Write the man pages
    #[command(hide = true)]
    Manuals { dir: PathBuf },
    /// What tidewall-handover.service runs at shutdown and at boot
    #[command(hide = true)]
    Handover(HandoverFlags),
}

#[derive(Args)]
pub struct InitFlags {
    /// The address at which other hosts reach this one [default: its one private address]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// This host's name as a node [default: the host's]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// This host runs services. With neither this nor --edge, it is both
    #[arg(long)]
    pub worker: bool,
    /// This host runs a proxy that faces users
    #[arg(long)]
    pub edge: bool,
    /// This host runs the coordinator, and is no node
    #[arg(long, conflicts_with_all = ["name", "worker", "edge", "group", "labels"])]
    pub coordinator_only: bool,
    /// This host's group
    #[arg(long, default_value = "default")]
    pub group: GroupName,
    /// A label for this host; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE", value_parser = pair::<Label, Label>)]
    pub labels: Vec<(Label, Label)>,
    /// How long the printed command works
    #[arg(long, value_name = "TIME", default_value = "1h")]
    pub valid_for: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

#[derive(Args)]
pub struct JoinFlags {
    /// The coordinator, as HOST or HOST:PORT
    pub coordinator: String,
    /// A join token. Other users of the host can see a flag, but not the variable
    #[arg(long, env = "TIDEWALL_JOIN_TOKEN", hide_env_values = true)]
    pub token: String,
    /// The node's name [default: the host's]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// The fleet address [default: the one from which it reaches the coordinator]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// How long to wait for the coordinator
    #[arg(long, value_name = "TIME", default_value = "5m")]
    pub wait: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

#[derive(Args)]
pub struct LeaveFlags {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Stop after the plan
    #[arg(long)]
    pub dry_run: bool,
    /// Hand over what can be, and stop the rest; also if the coordinator does not answer
    #[arg(long)]
    pub force: bool,
    /// How long to wait for the handover
    #[arg(long, value_name = "TIME", default_value = "15m")]
    pub wait: Period,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Direction {
    Away,
    Back,
}

#[derive(Args)]
pub struct HandoverFlags {
    pub direction: Direction,
    /// Do nothing unless the host is shutting down
    #[arg(long)]
    pub if_shutting_down: bool,
    /// [default: no limit]
    #[arg(long, value_name = "TIME")]
    pub wait: Option<Period>,
    /// The agent's settings [default: /etc/tidewall/agent.toml]
    #[arg(long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
}

#[derive(Args)]
pub struct ReaddressFlags {
    /// The new address [default: the host's one private address]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// The coordinator, as HOST or HOST:PORT, if that has moved too
    #[arg(long, value_name = "HOST")]
    pub coordinator: Option<String>,
    /// A join token, if the node's certificate has expired meanwhile
    #[arg(long, env = "TIDEWALL_JOIN_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// How long to wait for the coordinator
    #[arg(long, value_name = "TIME", default_value = "5m")]
    pub wait: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

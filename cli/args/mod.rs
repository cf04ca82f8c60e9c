//! The command line. The doc comments here are its help text.

mod daemons;
mod ha;
mod host;
mod inspect;
mod nodes;
mod state;
mod tokens;
mod workloads;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, value_parser};
pub use daemons::{AgentFlags, CoordinatorFlags};
pub use ha::{EtcdFlags, HaCommand, HaJoinFlags};
pub use host::{
    Direction, HandoverFlags, HostCommand, InitFlags, JoinFlags, LeaveFlags, ReaddressFlags,
};
pub use inspect::{ExecFlags, LogFlags};
pub use nodes::{
    FirewallCommand, GroupCommand, HandBackFlags, NodeChange, NodeCommand, VolumeCommand,
};
use shared::api::coordinators::MAX_COORDINATORS;
use shared::base::ids::{NodeName, ServiceName};
use shared::haproxy::op::HaproxyVersion;
use shared::spec::placement::NodeSelector;
use shared::spec::service::MAX_REPLICAS;
pub use state::{BackupFlags, PassphraseFlags, RestoreFlags, ResumeFlags};
pub use tokens::{RoleName, TokenCommand, TokenFlags};
pub use workloads::{JobCommand, RunFlags, SecretCommand, WorkloadCommand};

/// Runs services on plain Linux hosts behind HAProxy. Every change is planned first, and no
/// planned change drops a request.
#[derive(Parser)]
#[command(name = "tidewall", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document, also for an error
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    /// The client's settings file [default: .tidewall/client.toml, then
    /// ~/.config/tidewall/client.toml, then that of this host's coordinator]
    #[arg(long, global = true, env = "TIDEWALL_CONFIG", value_name = "FILE", display_order = 101)]
    pub config: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a whole fleet on this machine, until Ctrl-C
    Dev(DevFlags),
    /// Check a fleet file, without a fleet
    Validate(FileFlags),
    /// Write a fleet file from a Compose file, and list what did not carry over
    Import(crate::import::ImportFlags),
    /// Say what a proxy would do between two fleet files, without a fleet
    Diff(DiffFlags),
    /// Show what applying a fleet file would do
    Plan {
        #[command(flatten)]
        file: FileFlags,
        /// Also remove the project's services that the file no longer names
        #[arg(long)]
        prune: bool,
        /// Let a slot begin on other data than it had, as after a rename
        #[arg(long)]
        start_empty: bool,
        /// Save the plan, and upload its artifacts, for `apply PLAN`
        #[arg(long, value_name = "PLAN")]
        out: Option<PathBuf>,
        /// Instead, say whether the fleet would survive losing a node, or all with a label; may be repeated
        #[arg(long, value_name = "NODE|LABEL=VALUE", conflicts_with_all = ["file", "prune", "start_empty", "out", "vars"])]
        lose: Vec<NodeSelector>,
    },
    /// Carry out a fleet file or a saved plan
    Apply {
        #[command(flatten)]
        file: FileFlags,
        /// Also remove the project's services that the file no longer names
        #[arg(long)]
        prune: bool,
        /// Let a slot begin on other data than it had, as after a rename
        #[arg(long)]
        start_empty: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Show services, replicas, nodes and proxies
    Status,
    /// Open the dashboard in a browser, signed in as you, until Ctrl-C
    Dashboard(crate::dashboard::DashboardFlags),
    /// Say why a replica is pending, here or restarting, or what a node or an operation waits for
    Why {
        /// A service, SERVICE/SLOT, a replica's id, a node, or an operation's number
        name: String,
    },
    /// Show what a service's replicas, or a job's runs, have printed
    Logs(LogFlags),
    /// Run a command within a replica, with a terminal if this is one
    Exec(ExecFlags),
    /// Set a service's number of replicas
    Scale {
        service: ServiceName,
        #[arg(value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MAX_REPLICAS)))]
        count: u32,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Replace every replica of a service with a fresh one
    Restart {
        service: ServiceName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Remove a service, once its requests have finished
    Rm {
        service: ServiceName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    #[command(flatten)]
    Workload(WorkloadCommand),
    /// List nodes, or cordon, drain, recycle, reboot or remove them
    #[command(subcommand)]
    Node(NodeCommand),
    /// Look at the groups of nodes
    #[command(subcommand)]
    Group(GroupCommand),
    /// Spread replicas evenly again, with the fewest moves
    Rebalance {
        /// Move no more than this many
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        max_moves: Option<u32>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List volumes, move them to another node, or delete their data
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Keep other hosts of the network from the replicas
    #[command(subcommand)]
    Firewall(FirewallCommand),
    /// Stop all automatic change: fail-over, scaling of groups, recycling and reboots
    Freeze {
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Let automatic change go on: after a freeze, a restore or a failed reboot, or under the brake
    Resume(ResumeFlags),
    /// Save the coordinator's state, keys and artifacts in one file, while it runs
    Backup(BackupFlags),
    /// Put a backup in the state folder of a coordinator that is stopped
    Restore(RestoreFlags),
    /// Give the fleet several coordinators, on etcd
    #[command(subcommand)]
    Ha(HaCommand),
    /// List, follow, pause or abort operations
    #[command(subcommand)]
    Op(OpCommand),
    /// Show what has happened in the fleet
    Events {
        /// How many of the last events to show
        #[arg(long, short = 'n', default_value_t = 50, value_name = "N")]
        tail: usize,
    },
    /// Show who has applied which plan, and who has made or revoked tokens
    Audit {
        /// How many of the last entries to show
        #[arg(long, short = 'n', default_value_t = 50, value_name = "N")]
        tail: usize,
    },
    /// Look at the edge proxies, or take one out of service
    #[command(subcommand)]
    Proxy(ProxyCommand),
    /// List or renew the proxies' certificates; issue or revoke an administrator's
    #[command(subcommand)]
    Cert(crate::cert::CertCommand),
    /// Make, list or revoke tokens
    #[command(subcommand)]
    Token(TokenCommand),
    #[command(flatten)]
    Host(HostCommand),
    /// Print the fleet file's JSON Schema, or a daemon's OpenAPI document
    Schema {
        #[arg(value_name = "OF")]
        subject: crate::schema::Subject,
    },
    /// Run the daemon that plans and directs
    Coordinator(CoordinatorFlags),
    /// Run the daemon that keeps one node's replicas and proxy
    Agent(AgentFlags),
}

pub fn pair<K: std::str::FromStr<Err: ToString>, V: std::str::FromStr<Err: ToString>>(
    text: &str,
) -> Result<(K, V), String> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((
        key.parse().map_err(|why: K::Err| why.to_string())?,
        value.parse().map_err(|why: V::Err| why.to_string())?,
    ))
}

#[derive(Args, Clone)]
pub struct Vars {
    /// A value for ${var.NAME} in the fleet file; may be repeated
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = pair::<String, String>)]
    pub vars: Vec<(String, String)>,
}

#[derive(Args)]
pub struct FileFlags {
    #[arg(default_value = "fleet.toml")]
    pub file: PathBuf,
    #[command(flatten)]
    pub vars: Vars,
}

#[derive(Args, Default)]
pub struct ChangeFlags {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Stop after the plan
    #[arg(long)]
    pub dry_run: bool,
    /// Save the plan, and upload its artifacts, for `apply PLAN`. Nothing is changed, unless --yes
    /// is given too
    #[arg(long, value_name = "PLAN")]
    pub out: Option<PathBuf>,
    /// Print the operation's id instead of following it
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(Args)]
pub struct DiffFlags {
    pub old: PathBuf,
    pub new: PathBuf,
    /// The default is the oldest that is supported, which can do the least at run time
    #[arg(long, value_name = "X.Y", default_value_t = HaproxyVersion::OLDEST_SUPPORTED)]
    pub haproxy_version: HaproxyVersion,
    #[command(flatten)]
    pub vars: Vars,
}

#[derive(Subcommand)]
pub enum OpCommand {
    /// List the running and the recent operations
    Ls,
    /// Follow an operation to its end, and exit as the command that began it would
    Watch { id: u64 },
    /// Let the handovers under way finish, begin no more, and stop the deadlines
    Pause {
        id: u64,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Let a paused operation go on
    Resume {
        id: u64,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Roll a running operation back
    Abort {
        id: u64,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub enum ProxyCommand {
    /// List the proxies, each with the verdict and reasons of its last apply
    Ls,
    /// Print the files that a proxy runs, without private keys
    Config {
        /// [default: the first]
        proxy: Option<NodeName>,
        /// Only this file, as it is
        #[arg(long, value_name = "NAME")]
        file: Option<String>,
    },
    /// Say what each proxy still lacks of the files that it should have
    Diff { proxy: Option<NodeName> },
    /// Take a proxy out of service: turn its ready path, run `before_drain`, await its last request
    Drain {
        proxy: NodeName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Put a proxy back in service: turn its ready path, and run `after_return`
    Return {
        proxy: NodeName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// After an upgrade of Tidewall, reload every proxy into this version's configuration
    Upgrade {
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

#[derive(Args)]
pub struct DevFlags {
    /// A fleet file to apply once the fleet is up
    pub file: Option<PathBuf>,
    /// Worker nodes [default: 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=48))]
    pub nodes: Option<u16>,
    /// Edge proxies [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=16))]
    pub proxies: Option<u16>,
    /// Coordinators, of which more than one need --etcd [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_COORDINATORS as i64))]
    pub coordinators: Option<u16>,
    #[command(flatten)]
    pub etcd: EtcdFlags,
    /// Where the fleet keeps its state. Run again with the same, it resumes
    #[arg(long, default_value = ".tidewall")]
    pub dir: PathBuf,
    /// The first proxy's port on 127.0.0.1; the others follow it [default: 8080]
    #[arg(long, value_name = "P", value_parser = value_parser!(u16).range(1..=65_519))]
    pub port: Option<u16>,
    /// The HAProxy program. Repeat it to give each proxy its own
    #[arg(long, value_name = "PATH")]
    pub haproxy: Vec<PathBuf>,
    #[command(flatten)]
    pub vars: Vars,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::Cli::command().debug_assert();
    }
}

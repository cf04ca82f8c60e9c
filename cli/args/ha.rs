//! The commands that give a fleet several coordinators.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use shared::base::ids::NodeName;

#[derive(Subcommand)]
pub enum HaCommand {
    /// Move the running fleet's store from SQLite to etcd, so that more coordinators can join
    #[command(mut_arg("endpoints", |endpoints| endpoints.required(true)))]
    Enable {
        #[command(flatten)]
        etcd: EtcdFlags,
        /// Of the fleet's keys in etcd
        #[arg(long, default_value = "/tidewall/")]
        prefix: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Make this host one more coordinator, with the fleet's keys
    Join(HaJoinFlags),
    /// List the coordinators
    Ls,
    /// Forget a coordinator that is down for good
    Rm {
        name: NodeName,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct EtcdFlags {
    /// The client URLs of etcd's members, repeated or with commas between them
    #[arg(long = "etcd", value_name = "URL", value_delimiter = ',')]
    pub endpoints: Vec<String>,
    /// The certificate of etcd's CA, for https
    #[arg(long, value_name = "FILE", requires = "endpoints")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_ca", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct HaJoinFlags {
    /// Any coordinator of the fleet, as HOST or HOST:PORT [default: as in the client's settings]
    #[arg(requires = "token")]
    pub coordinator: Option<String>,
    /// An access token of the admin role. Other users of the host can see a flag, but not the
    /// variable
    #[arg(long, env = "TIDEWALL_ADMIN_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// The address at which other hosts reach this one [default: its one private address]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// The coordinator's name [default: the host's]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// Only put the keys in this folder, for a `tidewall coordinator` that you start yourself
    #[arg(long, value_name = "DIR", conflicts_with_all = ["address", "name"])]
    pub state_dir: Option<PathBuf>,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    pub yes: bool,
}

//! The flags of the two daemons.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

/// Each flag overrides the setting of the same name.
#[derive(Args, Serialize)]
pub struct CoordinatorFlags {
    /// A TOML file of settings. TIDEWALL_COORDINATOR_* variables override it, and flags those
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub settings: Option<PathBuf>,
    /// [default: /var/lib/tidewall/coordinator]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The fleet address to listen on [default: 127.0.0.1]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// [default: 7400]
    #[arg(long)]
    pub port: Option<u16>,
    /// Its name among several coordinators [default: the host's]
    #[arg(long)]
    pub name: Option<String>,
}

/// Each flag overrides the setting of the same name.
#[derive(Args, Serialize)]
pub struct AgentFlags {
    /// A TOML file of settings. TIDEWALL_AGENT_* variables override it, and flags those
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub settings: Option<PathBuf>,
    /// [default: /var/lib/tidewall/agent]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The coordinator, as HOST or HOST:PORT
    #[arg(long, value_name = "HOST")]
    pub coordinator: Option<String>,
    /// A join token; needed only the first time
    #[arg(long)]
    pub token: Option<String>,
    /// The node's name [default: the host's]
    #[arg(long)]
    pub name: Option<String>,
    /// The fleet address, on which the agent and its replicas listen [default: the one from which
    /// it reaches the coordinator]
    #[arg(long)]
    pub address: Option<IpAddr>,
    /// [default: 7401]
    #[arg(long)]
    pub port: Option<u16>,
    /// The ports for replicas [default: 20000-29999]
    #[arg(long, value_name = "FIRST-LAST")]
    pub replica_ports: Option<String>,
    /// The CPUs that replicas may reserve [default: all]
    #[arg(long)]
    pub cpu: Option<String>,
    /// The memory that replicas may reserve [default: all]
    #[arg(long)]
    pub memory: Option<String>,
    /// The HAProxy program, for an edge node [default: haproxy]
    #[arg(long, value_name = "PATH")]
    pub haproxy: Option<PathBuf>,
    /// Where this node's proxy listens, instead of the fleet's `[proxy] http`
    #[arg(long, value_name = "ADDRESS")]
    pub http: Option<String>,
}

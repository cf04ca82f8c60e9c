//! The flags of `tidewall dev`.

use std::path::PathBuf;

use clap::{Args, value_parser};
use shared::wire::node::MAX_COORDINATORS;

use crate::commands::ha::EtcdFlags;
use crate::dev_dir;
use crate::flags::Vars;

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
    #[arg(long, default_value = dev_dir::DEFAULT)]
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

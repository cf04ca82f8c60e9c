//! Copies a volume with rsync, from agent to agent.
//!
//! the target's rsync → its shim → TLS → the source's agent, if it has a grant → the source's rsync
//!
//! Each agent writes its own rsync's command line, so neither can ask the other for another folder.

pub mod rsync_shim;
pub mod source;
mod stamps;
pub mod target;

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use shared::base::ids::NodeId;
use transport::client::Client;
use transport::pki::identity::Identity;

use crate::node::membership::Membership;

fn client_of(state_dir: &Path, source: NodeId, address: SocketAddr) -> anyhow::Result<Client> {
    let membership = Membership::load(state_dir)?.context("this node is in no fleet")?;
    Client::new(address, &Identity::Node(source), &membership.credential.current())
}

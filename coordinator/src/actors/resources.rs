//! What the actors work with, and where they run.

use std::path::PathBuf;
use std::sync::Arc;

use actix::Arbiter;
use files::blobs::Blobs;
use transport::pki::ca::Authority;
use transport::pki::live::LiveCredential;

use crate::artifacts::replication::Replicator;
use crate::coordinators::Coordinators;
use crate::lease::Lease;
use crate::vault::Vault;

#[derive(Clone)]
pub struct ActorResources {
    pub state_dir: PathBuf,
    /// Each agent is told their addresses.
    pub coordinators: Coordinators,
    pub lease: Lease,
    pub authority: Arc<Authority>,
    pub credential: LiveCredential,
    pub blobs: Blobs,
    pub artifacts: Replicator,
    pub vault: Arc<Vault>,
}

/// With them end the actors, and every request that is under way.
pub struct Threads {
    pub fleet: Arbiter,
    pub links: Arbiter,
}

impl Threads {
    pub fn start() -> Self {
        Self { fleet: Arbiter::new(), links: Arbiter::new() }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.fleet.stop();
        self.links.stop();
    }
}

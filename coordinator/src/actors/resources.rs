//! What the actors work with, and where they run.

use std::path::PathBuf;
use std::sync::Arc;

use actix::Arbiter;
use files::blobs::Blobs;
use transport::pki::live::LiveCredential;

use crate::artifacts::replication::Replicator;
use crate::client_files::ClientFiles;
use crate::coordinators::Coordinators;
use crate::keys::Keys;
use crate::lease::Lease;

#[derive(Clone)]
pub struct ActorResources {
    pub state_dir: PathBuf,
    /// Each agent is told their addresses.
    pub coordinators: Coordinators,
    pub lease: Lease,
    pub keys: Keys,
    pub credential: LiveCredential,
    pub blobs: Blobs,
    pub artifacts: Replicator,
    pub client_files: Arc<ClientFiles>,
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

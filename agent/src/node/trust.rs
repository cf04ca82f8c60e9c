//! What the coordinator tells a node about whom to trust, and where to find it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use actix_web::HttpRequest;
use files::ballast;
use files::disk::{self, Survives};
use shared::wire::credentials::Revocations;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;

/// Apart from the wanted set, which an administrator can replace by hand.
const REVOKED_FILE: &str = "revoked.json";

#[derive(Clone)]
pub struct Trust {
    dir: PathBuf,
    revocations: watch::Sender<Revocations>,
    coordinators: watch::Sender<Vec<SocketAddr>>,
}

impl Trust {
    pub fn load(dir: &Path) -> Self {
        let revocations = disk::load(&dir.join(REVOKED_FILE)).unwrap_or_else(|error| {
            tracing::error!("{error:#}; revocations come again with the next wanted set");
            None
        });
        Self {
            dir: dir.to_owned(),
            revocations: watch::Sender::new(revocations.unwrap_or_default()),
            coordinators: watch::Sender::default(),
        }
    }

    pub fn check_caller(&self, request: &HttpRequest) -> Result<(), Problem> {
        transport::pki::certificate::check_caller(request, &self.revocations.borrow())
    }

    pub fn revocations(&self) -> Revocations {
        self.revocations.borrow().clone()
    }

    /// They are in force even if they cannot be stored.
    pub fn revoke(&self, more: &Revocations) -> Result<(), Problem> {
        let all = self.revocations.borrow().joined_by(more, SystemTime::now().into());
        self.revocations.send_replace(all.clone());
        let file = self.dir.join(REVOKED_FILE);
        if all.0.is_empty() || disk::load(&file).ok().flatten().as_ref() == Some(&all) {
            return Ok(());
        }
        ballast::make_room(&self.dir);
        let stored = disk::save(&file, &all, Survives::PowerLoss);
        stored.map_err(|error| Problem::new(ProblemCode::Storage, error))
    }

    pub fn note_coordinators(&self, all: Vec<SocketAddr>) {
        self.coordinators.send_if_modified(|known| std::mem::replace(known, all) != *known);
    }

    /// Where the coordinator that last called says that it listens, and then its standbys.
    pub fn coordinators(&self) -> watch::Receiver<Vec<SocketAddr>> {
        self.coordinators.subscribe()
    }
}

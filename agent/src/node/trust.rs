//! What the coordinator tells a node about whom to trust, and where to find it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use actix_web::HttpRequest;
use files::ballast;
use files::disk::{self, Survives};
use shared::wire::credentials::{CaTrust, Revocations};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use transport::pki::certificate::Certified;
use transport::pki::live::LiveCredential;

use crate::reports::Reporter;
use crate::wanted::stored_wanted_set;

/// Apart from the wanted set, which an administrator can replace by hand.
const REVOKED_FILE: &str = "revoked.json";

#[derive(Clone)]
pub struct Trust {
    dir: PathBuf,
    revocations: watch::Sender<Revocations>,
    coordinators: watch::Sender<Vec<SocketAddr>>,
    ca_orders: watch::Sender<Option<CaTrust>>,
    credential: LiveCredential,
    reporter: Reporter,
}

impl Trust {
    pub fn load(dir: &Path, credential: LiveCredential, reporter: Reporter) -> Self {
        let revocations = disk::load(&dir.join(REVOKED_FILE)).unwrap_or_else(|error| {
            tracing::error!("{error:#}; revocations come again with the next wanted set");
            None
        });
        let ordered = stored_wanted_set(dir).ok().flatten().and_then(|set| set.ca_trust);
        let trust = Self {
            ca_orders: watch::Sender::new(ordered),
            credential,
            reporter,
            dir: dir.to_owned(),
            revocations: watch::Sender::new(revocations.unwrap_or_default()),
            coordinators: watch::Sender::default(),
        };
        trust.report_cas();
        trust
    }

    pub fn check_caller(&self, request: &HttpRequest) -> Result<(), Problem> {
        self.credential.check_caller(request, &self.revocations.borrow())
    }

    /// For a stream, which may outlast its caller's CA. It may outlast the certificate itself.
    pub fn takes_ca_of(&self, caller: &Certified) -> bool {
        self.credential.takes_ca_of(caller)
    }

    /// It only makes the node ask the leader, so a late order does no harm.
    pub fn order_cas(&self, wanted: Option<CaTrust>) {
        if wanted.is_some_and(|wanted| wanted != self.credential.trust()) {
            self.ca_orders.send_replace(wanted);
        }
    }

    pub fn ca_orders(&self) -> watch::Receiver<Option<CaTrust>> {
        self.ca_orders.subscribe()
    }

    /// Once the credential is on disk.
    pub fn report_cas(&self) {
        self.reporter.edit_host(|host| host.ca_trust = Some(self.credential.trust()));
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

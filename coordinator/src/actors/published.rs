//! What the Fleet actor keeps current for others, so that they need not ask it.

use std::collections::BTreeMap;

use shared::api::access::Access;
use shared::base::digest::Digest;
use shared::wire::credentials::Revocations;
use state::fleet::{Fleet, Write};
use state::records::Key;
use tokio::sync::watch;

/// The committed access tokens, by the digests of their secrets.
type AccessBySecret = BTreeMap<Digest, Access>;

fn access_by_secret(fleet: &Fleet) -> AccessBySecret {
    fleet.access_tokens().map(|token| (token.secret, token.access.clone())).collect()
}

#[derive(Clone)]
pub struct Published {
    pub commits: watch::Receiver<()>,
    pub access: watch::Receiver<AccessBySecret>,
    pub revocations: watch::Receiver<Revocations>,
    /// It never changes, and closes once the nodes' first reports are no longer waited for.
    pub first_reports: watch::Receiver<()>,
}

pub struct Publisher {
    commits: watch::Sender<()>,
    access: watch::Sender<AccessBySecret>,
    revocations: watch::Sender<Revocations>,
    first_reports: Option<watch::Sender<()>>,
}

pub fn channel(fleet: &Fleet) -> (Publisher, Published) {
    let (commits, first_reports) = (watch::Sender::new(()), watch::Sender::new(()));
    let access = watch::Sender::new(access_by_secret(fleet));
    let revocations = watch::Sender::new(fleet.revocations());
    let published = Published {
        commits: commits.subscribe(),
        access: access.subscribe(),
        revocations: revocations.subscribe(),
        first_reports: first_reports.subscribe(),
    };
    (Publisher { commits, access, revocations, first_reports: Some(first_reports) }, published)
}

impl Publisher {
    pub fn note_commit(&self, writes: &[Write], fleet: &Fleet) {
        if writes.iter().any(|(key, _)| matches!(key, Key::AccessToken(_))) {
            self.access.send_replace(access_by_secret(fleet));
        }
        if writes.iter().any(|(key, _)| matches!(key, Key::Administrator(_))) {
            self.revocations.send_replace(fleet.revocations());
        }
        self.commits.send_replace(());
    }

    pub fn awaits_first_reports(&self) -> bool {
        self.first_reports.is_some()
    }

    pub fn stop_awaiting_first_reports(&mut self) {
        self.first_reports = None;
    }
}

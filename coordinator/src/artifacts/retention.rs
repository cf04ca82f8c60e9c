//! Which artifacts the coordinator may delete.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use files::blobs::{Blobs, Spare};
use shared::base::digest::Digest;
use shared::base::units::Size;
use state::fleet::Write;
use state::records::Record;

/// For artifacts that no revision has used yet, such as those of saved plans.
pub const SPARE: Spare = Spare {
    age: Duration::from_secs(7 * 24 * 3600),
    count: 1000,
    size: Size(8 << 30),
    grace: Duration::from_secs(3600),
};

pub struct Retention {
    blobs: Blobs,
    /// When a revision last took each of those in use.
    taken_at: BTreeMap<Digest, SystemTime>,
}

impl Retention {
    pub fn new(blobs: Blobs, in_use: &BTreeSet<Digest>) -> Self {
        let taken_at = in_use.iter().filter_map(|it| Some((*it, blobs.last_use(*it)?))).collect();
        Self { blobs, taken_at }
    }

    /// Returns whether the commit may have freed an artifact.
    pub fn note(&mut self, writes: &[Write]) -> bool {
        let runs = writes.iter().filter_map(|(_, record)| match record {
            Some(Record::Revision(past)) => Some(&past.spec.run),
            _ => None,
        });
        let artifacts = runs.flat_map(|run| run.artifacts());
        self.taken_at.extend(artifacts.map(|artifact| (artifact.digest, SystemTime::now())));
        writes.iter().any(|write| matches!(write, (state::records::Key::Revision(..), None)))
    }

    /// One whose last revision has gone goes with it, unless a plan has asked for it since.
    pub fn sweep(&mut self, in_use: &BTreeSet<Digest>) {
        for (digest, taken_at) in self.taken_at.extract_if(.., |it, _| !in_use.contains(it)) {
            if self.blobs.last_use(digest).is_some_and(|at| at <= taken_at) {
                self.blobs.remove(digest);
            }
        }
        self.blobs.sweep(in_use, SPARE);
    }
}

//! Verifies artifacts, and unpacks them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use anyhow::ensure;
use files::blobs::Blobs;
use shared::base::digest::Digest;
use shared::spec::service::MAX_ARTIFACT_ENTRIES;

/// The artifact's file, or why it is of no use.
type Verdict = OnceLock<Result<PathBuf, String>>;

#[derive(Clone)]
pub struct Artifacts {
    pub blobs: Blobs,
    /// A verdict lasts only while someone waits for it, since a file can be damaged at any time.
    pending: Arc<Mutex<BTreeMap<Digest, Weak<Verdict>>>>,
}

impl Artifacts {
    pub fn new(blobs: Blobs) -> Self {
        Self { blobs, pending: Arc::default() }
    }

    /// Replicas that start together share one reading of it. This blocks.
    pub fn open_verified(&self, digest: Digest) -> anyhow::Result<File> {
        let verdict = self.verdict_on(digest);
        let verify = || self.blobs.verify(digest).map_err(|error| format!("{error:#}"));
        let path = verdict.get_or_init(verify).clone().map_err(anyhow::Error::msg)?;
        Ok(File::open(path)?)
    }

    fn verdict_on(&self, digest: Digest) -> Arc<Verdict> {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        pending.retain(|_, verdict| verdict.strong_count() > 0);
        let undecided =
            pending.get(&digest).and_then(Weak::upgrade).filter(|it| it.get().is_none());
        let verdict = undecided.unwrap_or_default();
        pending.insert(digest, Arc::downgrade(&verdict));
        verdict
    }
}

pub fn unpack(artifact: File, folder: &Path) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(BufReader::with_capacity(128 << 10, artifact));
    // Artifacts carry one fixed time. Kept, it would make a new version's files look unchanged to
    // HTTP caches.
    archive.set_preserve_mtime(false);
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let (kind, name) = (entry.header().entry_type(), entry.path()?.display().to_string());
        ensure!(count < MAX_ARTIFACT_ENTRIES, "it has more than {MAX_ARTIFACT_ENTRIES} entries");
        ensure!(
            kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_hard_link(),
            "{name:?} is not a file, a folder or a link"
        );
        ensure!(entry.unpack_in(folder)?, "{name:?} would land outside the working folder");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_is_shared_by_those_who_wait_and_later_damage_is_found() {
        let dir = tempfile::tempdir().unwrap();
        let artifacts = Artifacts::new(Blobs::open(dir.path().into()).unwrap());
        let digest = Digest::of("whole");
        let path = artifacts.blobs.path(digest);
        std::fs::write(&path, "whole").unwrap();

        let awaited = artifacts.verdict_on(digest);
        artifacts.open_verified(digest).unwrap();
        assert_eq!(awaited.get(), Some(&Ok(path.clone())));

        std::fs::write(&path, "torn").unwrap();
        assert!(artifacts.open_verified(digest).is_err());
        assert!(!path.exists());
    }
}

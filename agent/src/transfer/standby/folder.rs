//! One standby on disk. All of this blocks.
//!
//! `volumes/.standbys/ID/` holds `next/`, which is being made, and `INSTANT/`, which is complete once
//! `copy.json` names it.

use std::fs;
use std::path::{Path, PathBuf};

use files::disk::{self, Survives};
use shared::base::ids::{InstantId, StandbyId, VolumeName};
use shared::wire::standby::{CompleteCopy, Seed};

use crate::storage::trees::{self, FolderLock};
use crate::storage::volumes;
use crate::transfer::copy::Copy;

const COPY_FILE: &str = "copy.json";
const NEXT_DIR: &str = "next";

pub fn complete_copy(dir: &Path) -> Option<CompleteCopy> {
    disk::load(&dir.join(COPY_FILE)).ok().flatten()
}

#[derive(Clone)]
pub struct StandbyFolder(FolderLock);

impl StandbyFolder {
    pub fn lock(state_dir: &Path, id: StandbyId) -> anyhow::Result<Self> {
        FolderLock::take(&volumes::standbys_dir(state_dir).join(id.to_string())).map(Self)
    }

    pub fn complete(&self) -> Option<CompleteCopy> {
        complete_copy(&self.0.dir)
    }

    /// Of the complete copy.
    pub fn volume(&self, name: &VolumeName) -> Option<Copy> {
        let copy = self.complete().filter(|it| it.volumes.contains(name))?;
        Some(Copy::within(&self.0.dir.join(copy.instant.to_string()), name, &self.0))
    }

    /// The complete copy's instant, if it came as btrfs's snapshots.
    pub fn received(&self) -> Option<InstantId> {
        let copy = self.complete()?;
        copy.volumes
            .iter()
            .filter_map(|it| self.volume(it))
            .any(|it| !it.was_made_by_passes())
            .then_some(copy.instant)
    }

    pub fn next_dir(&self) -> PathBuf {
        self.0.dir.join(NEXT_DIR)
    }

    /// For a snapshot to be received in its place.
    pub fn clear_next(&self, name: &VolumeName) -> anyhow::Result<()> {
        disk::create_private_dir(&self.next_dir())?;
        let mut own = trees::entries(&self.next_dir())
            .filter(|it| it.file_stem() == Some(name.as_str().as_ref()));
        own.try_for_each(|it| trees::remove(&it))
    }

    /// As an earlier try has left it, or else a clone of the complete copy.
    pub fn next_volume(&self, name: &VolumeName) -> anyhow::Result<Copy> {
        let next = Copy::within(&self.next_dir(), name, &self.0);
        if !(next.was_made_by_passes() && next.folder.exists()) {
            self.clear_next(name)?;
            match self.volume(name) {
                Some(complete) => next.become_clone_of(&complete)?,
                None => trees::create(&next.folder)?,
            }
        }
        Ok(next)
    }

    pub fn sow(&self, state_dir: &Path, seed: &Seed) -> anyhow::Result<CompleteCopy> {
        for (name, stored_as) in &seed.volumes {
            self.clear_next(name)?;
            let (next, kept) = (
                Copy::within(&self.next_dir(), name, &self.0),
                volumes::folder_of(state_dir, stored_as),
            );
            next.replace(Default::default(), |draft| trees::clone(&kept, draft, &self.0))?;
        }
        let instant = InstantId::from_bits(files::random::random_bits());
        self.finish(CompleteCopy {
            instant,
            at: seed.at,
            volumes: seed.volumes.keys().cloned().collect(),
        })
    }

    /// The next copy becomes the complete one, and only then does that go.
    pub fn finish(&self, copy: CompleteCopy) -> anyhow::Result<CompleteCopy> {
        let is_part = |path: &Path| {
            let name = trees::name_of(path);
            copy.volumes.contains(name.strip_suffix(".stamps").unwrap_or(name))
        };
        trees::entries(&self.next_dir())
            .filter(|it| !is_part(it))
            .try_for_each(|it| trees::remove(&it))?;
        let whole = self.0.dir.join(copy.instant.to_string());
        fs::rename(self.next_dir(), &whole)?;
        trees::sync(&whole)?;
        disk::save(&self.0.dir.join(COPY_FILE), &copy, Survives::PowerLoss)?;
        let mut older = trees::entries(&self.0.dir).filter(|it| it.is_dir() && *it != whole);
        older
            .try_for_each(|it| trees::remove(&it))
            .unwrap_or_else(|error| tracing::warn!("{error:#}"));
        Ok(copy)
    }

    pub fn delete(self) -> anyhow::Result<()> {
        disk::remove_any(&self.0.dir.join(COPY_FILE))?;
        disk::sync_dir(&self.0.dir)?;
        trees::remove(&self.0.dir)
    }
}

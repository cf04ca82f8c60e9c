//! Volumes: folders that outlive replicas, and that are deleted only on an order that names them.

mod folders;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, ensure};
use files::disk;
use folders::Folders;
use shared::spec::volume::{Mount, VolumeId};
use shared::wire::replica::{MovedVolume, Restart, WantedReplica};

use super::trees;

pub const VOLUMES_DIR: &str = "volumes";
/// Where version 1 of the agent's files has the trash.
const FIRST_TRASH_DIR: &str = "purged";

// These are beside the volumes, so as to be on their file system. No service's name begins with a dot.
pub fn instants_dir(state_dir: &Path) -> PathBuf {
    state_dir.join(VOLUMES_DIR).join(".instants")
}

pub fn arrivals_dir(state_dir: &Path) -> PathBuf {
    state_dir.join(VOLUMES_DIR).join(".arrivals")
}

pub fn standbys_dir(state_dir: &Path) -> PathBuf {
    state_dir.join(VOLUMES_DIR).join(".standbys")
}

/// A purge moves a volume here at once, so that a slow deletion never meets a new volume of its name.
fn trash_dir(state_dir: &Path) -> PathBuf {
    state_dir.join(VOLUMES_DIR).join(".purged")
}

/// For a node that has left its fleet. Its standbys stay with its volumes.
pub fn remove_leftovers(state_dir: &Path) -> anyhow::Result<()> {
    let slots = trees::entries(&instants_dir(state_dir)).flat_map(|it| trees::entries(&it));
    slots
        .chain([instants_dir(state_dir), arrivals_dir(state_dir)])
        .try_for_each(|it| trees::remove(&it))?;
    empty_trash(state_dir)?;
    for empty in [standbys_dir(state_dir), trash_dir(state_dir)] {
        let _ = fs::remove_dir(empty);
    }
    Ok(())
}

static START_COUNTS: Mutex<BTreeMap<VolumeId, u64>> = Mutex::new(BTreeMap::new());

/// By this a copy tells of a writer that came and went while it was made.
pub fn note_start(on: &[VolumeId]) {
    let mut counts = START_COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    for id in on {
        *counts.entry(id.clone()).or_default() += 1;
    }
}

pub fn start_count(on: &VolumeId) -> u64 {
    START_COUNTS.lock().unwrap_or_else(PoisonError::into_inner).get(on).copied().unwrap_or(0)
}

pub fn folder_of(state_dir: &Path, stored_as: &VolumeId) -> PathBuf {
    Folders::lock(state_dir).find(stored_as)
}

/// A running replica's way to its volume stays open, through the link at its number.
pub fn arrange(state_dir: &Path, volumes: &[MovedVolume]) {
    for MovedVolume { name, stored_as } in volumes {
        let folders = Folders::lock(state_dir);
        let moved = match name.copy {
            None => folders.bring(stored_as, name),
            Some(_) => folders.set_aside(stored_as).map(drop),
        };
        moved.unwrap_or_else(|error| tracing::warn!("{name} is not at its path: {error:#}"));
    }
}

/// Each volume's folder, made if need be.
pub fn sources<'a>(
    state_dir: &Path,
    replica: &'a WantedReplica,
) -> anyhow::Result<Vec<(PathBuf, &'a Mount)>> {
    let source = |(volume, mount): (MovedVolume, &'a Mount)| {
        let source = match &mount.host_path {
            Some(path) => PathBuf::from(path.as_str()),
            None => {
                create(state_dir, &volume.stored_as)?;
                // A task runs beside a replica, which may still know it by an earlier name.
                if replica.restart == Restart::Always {
                    arrange(state_dir, std::slice::from_ref(&volume));
                }
                folder_of(state_dir, &volume.stored_as)
            }
        };
        ensure!(
            source.is_dir(),
            "the host has no folder {} for the volume {}",
            source.display(),
            volume.name.name
        );
        Ok((source, mount))
    };
    replica.stored_volumes().map(source).collect()
}

pub fn create(state_dir: &Path, id: &VolumeId) -> anyhow::Result<PathBuf> {
    let folder = folder_of(state_dir, id);
    if !folder.exists() {
        // A replica and its `before_deploy` may both come to make it.
        trees::create(&folder)
            .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
        // Whatever the program syncs must still be found after a loss of power.
        folder.ancestors().skip(1).take(4).try_for_each(disk::sync_dir)?;
    }
    Ok(folder)
}

/// Moves them to the trash. Returns those that are no longer in their place, and the first error.
pub fn discard(state_dir: &Path, ids: &[VolumeId]) -> (BTreeSet<VolumeId>, Option<String>) {
    let discard = |id: &VolumeId| -> anyhow::Result<()> {
        let (folder, trash) = (Folders::lock(state_dir).set_aside(id)?, trash_dir(state_dir));
        if folder.exists() {
            disk::create_private_dir(&trash)?;
            let moved = fs::rename(&folder, trash.join(files::random::random_bits().to_string()));
            moved.with_context(|| format!("cannot move {}", folder.display()))?;
            if let Some(parent) = folder.parent() {
                disk::sync_dir(parent)?;
            }
            for empty in folder.ancestors().skip(1).take(2) {
                let _ = fs::remove_dir(empty);
            }
        }
        Ok(())
    };
    let (mut gone, mut problem) = (BTreeSet::new(), None);
    for id in ids {
        match discard(id) {
            Ok(()) => drop(gone.insert(id.clone())),
            Err(error) => problem = problem.or(Some(format!("{error:#}"))),
        }
    }
    (gone, problem)
}

/// This may take long.
pub fn empty_trash(state_dir: &Path) -> anyhow::Result<()> {
    let places = [trash_dir(state_dir), state_dir.join(FIRST_TRASH_DIR)];
    places.iter().flat_map(|it| trees::entries(it)).try_for_each(|it| trees::remove(&it))
}

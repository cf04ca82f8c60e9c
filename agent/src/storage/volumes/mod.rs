//! Volumes: folders that outlive replicas, and that are deleted only on an order that names them.

mod folders;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use files::disk;
use folders::Folders;
use shared::spec::volume::{Mount, VolumeId};
use shared::wire::replica::{MovedVolume, Restart, WantedReplica};

pub const VOLUMES_DIR: &str = "volumes";
/// A purge moves a volume here at once, so that a slow deletion never meets a new volume of its name.
const TRASH_DIR: &str = "purged";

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
        disk::create_private_dir(&folder)?;
        // Whatever the program syncs must still be found after a loss of power.
        folder.ancestors().skip(1).take(4).try_for_each(disk::sync_dir)?;
    }
    Ok(folder)
}

/// Moves them to the trash. Returns those that are no longer in their place, and the first error.
pub fn discard(state_dir: &Path, ids: &[VolumeId]) -> (BTreeSet<VolumeId>, Option<String>) {
    let discard = |id: &VolumeId| -> anyhow::Result<()> {
        let (folder, trash) = (Folders::lock(state_dir).set_aside(id)?, state_dir.join(TRASH_DIR));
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
    let mut entries = fs::read_dir(state_dir.join(TRASH_DIR)).into_iter().flatten().flatten();
    entries.try_for_each(|entry| disk::remove_tree(&entry.path()))
}

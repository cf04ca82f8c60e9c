//! Volumes: folders that outlive replicas, and that are deleted only on an order that names them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use shared::volume::VolumeId;
use shared::wire::replica::WantedReplica;
use transport::disk;

use crate::accounts::{self, Account};

pub const VOLUMES_DIR: &str = "volumes";
/// A purge moves a volume here at once, so that a slow deletion never meets a new volume of its name.
const TRASH_DIR: &str = "purged";

fn folder_of(state_dir: &Path, id: &VolumeId) -> PathBuf {
    state_dir.join(VOLUMES_DIR).join(id.to_string())
}

/// Links each volume into the working folder.
pub fn mount(
    state_dir: &Path,
    replica: &WantedReplica,
    working_folder: &Path,
    account: Option<&Account>,
) -> anyhow::Result<()> {
    for (name, mount) in &replica.volumes {
        let id =
            VolumeId { service: replica.service.clone(), slot: replica.slot, name: name.clone() };
        let source = match &mount.host_path {
            Some(path) => PathBuf::from(path.as_str()),
            None => create(state_dir, &id, account)?,
        };
        ensure!(
            source.is_dir(),
            "the host has no folder {} for the volume {name}",
            source.display()
        );
        accounts::with_rights_of(account, || link(&source, working_folder, mount.at.as_str()))
            .with_context(|| format!("cannot put the volume {name} at {}", mount.at))?;
    }
    Ok(())
}

fn create(state_dir: &Path, id: &VolumeId, account: Option<&Account>) -> anyhow::Result<PathBuf> {
    let folder = folder_of(state_dir, id);
    if !folder.exists() {
        disk::create_private_dir(&folder)?;
        // Whatever the program syncs must still be found after a loss of power.
        folder.ancestors().skip(1).take(4).try_for_each(disk::sync_dir)?;
    }
    if let Some(account) = account {
        account.give(&folder)?;
        folder.ancestors().skip(1).take(2).try_for_each(|parent| account.let_through(parent))?;
        accounts::make_passable(&state_dir.join(VOLUMES_DIR))?;
    }
    Ok(folder)
}

/// As a mount would, it hides whatever the artifact has at that path.
fn link(source: &Path, working_folder: &Path, at: &str) -> anyhow::Result<()> {
    let link = working_folder.join(at);
    if fs::read_link(&link).is_ok_and(|target| target == source) {
        return Ok(());
    }
    let parents: Vec<_> =
        link.ancestors().skip(1).take_while(|parent| *parent != working_folder).collect();
    for parent in parents.into_iter().rev() {
        ensure!(!parent.is_symlink(), "a folder on the way to it is a link");
        fs::create_dir_all(parent)?;
    }
    match fs::symlink_metadata(&link) {
        Ok(old) if old.is_dir() => disk::remove_tree(&link)?,
        Ok(_) => fs::remove_file(&link)?,
        Err(_) => {}
    }
    Ok(std::os::unix::fs::symlink(source, link)?)
}

/// Moves them to the trash. Returns those that are no longer in their place, and the first error.
pub fn discard(state_dir: &Path, ids: &[VolumeId]) -> (BTreeSet<VolumeId>, Option<String>) {
    let discard = |id: &VolumeId| -> anyhow::Result<()> {
        let (folder, trash) = (folder_of(state_dir, id), state_dir.join(TRASH_DIR));
        if folder.exists() {
            disk::create_private_dir(&trash)?;
            let moved = fs::rename(&folder, trash.join(transport::random_bits().to_string()));
            moved.with_context(|| format!("cannot move {}", folder.display()))?;
            folder.parent().into_iter().try_for_each(disk::sync_dir)?;
            folder.ancestors().skip(1).take(2).for_each(|empty| drop(fs::remove_dir(empty)));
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

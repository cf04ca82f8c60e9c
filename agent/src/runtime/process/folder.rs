//! A process's working folder: its artifact, its volumes and its files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use files::disk;
use shared::base::digest::Digest;
use shared::wire::replica::WantedReplica;

use crate::keeper;
use crate::keeper::accounts::{self, UnixUser};
use crate::runtime::secrets;
use crate::storage::artifacts::{Artifacts, unpack};
use crate::storage::volumes::{VOLUMES_DIR, sources};

/// Holds the boot in which the working folder was unpacked. Its files are not synced, so after a
/// reboot they are unpacked again.
const UNPACKED_FILE: &str = "unpacked";

pub fn working_folder(dir: &Path) -> PathBuf {
    dir.join("work")
}

/// Each replica gets its own copy, so that what one writes no other sees.
pub fn create(
    dir: &Path,
    artifact: Option<(&Artifacts, Digest)>,
    account: Option<&UnixUser>,
) -> anyhow::Result<()> {
    let (folder, marker, boot) = (working_folder(dir), dir.join(UNPACKED_FILE), keeper::boot_id());
    if fs::read_to_string(&marker).is_ok_and(|unpacked| unpacked == boot) && folder.is_dir() {
        return Ok(());
    }
    disk::remove_tree(&folder)?;
    fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    if let Some(account) = account {
        account.give(&folder)?;
        account.let_through(dir)?;
        dir.ancestors().skip(1).take(2).try_for_each(accounts::make_passable)?;
    }
    if let Some((artifacts, digest)) = artifact {
        let artifact = artifacts.open_verified(digest).context("cannot open the artifact")?;
        accounts::with_rights_of(account, || unpack(artifact, &folder))
            .context("cannot unpack the artifact")?;
    }
    fs::write(&marker, boot).with_context(|| format!("cannot write {}", marker.display()))
}

/// Links each volume, and each of its `mounts`, into the working folder.
pub fn mount(
    state_dir: &Path,
    replica: &WantedReplica,
    working_folder: &Path,
    account: Option<&UnixUser>,
) -> anyhow::Result<()> {
    for (source, mount) in sources(state_dir, replica)? {
        if let Some(account) = account.filter(|_| mount.host_path.is_none()) {
            account.take_over(&source)?;
            source
                .ancestors()
                .skip(1)
                .take(2)
                .try_for_each(|parent| account.let_through(parent))?;
            accounts::make_passable(&state_dir.join(VOLUMES_DIR))?;
        }
        accounts::with_rights_of(account, || link(&source, working_folder, mount.at.as_str()))
            .with_context(|| format!("cannot put a volume at {}", mount.at))?;
    }
    for (at, mount) in &replica.mounts {
        let source = Path::new(mount.host_path.as_str());
        accounts::with_rights_of(account, || link(source, working_folder, at.as_str()))
            .with_context(|| format!("cannot put {mount} at {at}"))?;
    }
    Ok(())
}

fn link(source: &Path, working_folder: &Path, at: &str) -> anyhow::Result<()> {
    if fs::read_link(working_folder.join(at)).is_ok_and(|target| target == source) {
        return Ok(());
    }
    Ok(std::os::unix::fs::symlink(source, make_way(working_folder, at)?)?)
}

/// The replica's files take the place of whatever the artifact has at their paths.
pub fn place_files(replica: &WantedReplica, working_folder: &Path) -> anyhow::Result<()> {
    for (at, content) in &replica.files {
        let path = make_way(working_folder, at.as_str());
        (path.and_then(|path| secrets::write_file(&path, content, &replica.secrets, 0o400)))
            .with_context(|| format!("cannot write the file {at}"))?;
    }
    Ok(())
}

/// Returns the whole path, with its parents made and nothing at it. As a mount would, that hides
/// whatever the artifact has there.
fn make_way(working_folder: &Path, at: &str) -> anyhow::Result<PathBuf> {
    let path = working_folder.join(at);
    let parents: Vec<_> =
        path.ancestors().skip(1).take_while(|parent| *parent != working_folder).collect();
    for parent in parents.into_iter().rev() {
        ensure!(!parent.is_symlink(), "a folder on the way to it is a link");
        fs::create_dir_all(parent)?;
    }
    disk::remove_any(&path)?;
    Ok(path)
}

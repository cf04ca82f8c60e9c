//! Makes, clones and removes the folders of volumes and of their copies. All of this blocks.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use files::disk;

use super::btrfs;

/// How deep within a folder of ours a subvolume can be.
const SUBVOLUME_DEPTH: usize = 3;

/// A folder's lock. The programs that work there are given it, and so hold it also if they outlive
/// their agent.
#[derive(Clone)]
pub struct FolderLock {
    pub dir: PathBuf,
    pub file: Arc<File>,
}

impl FolderLock {
    /// `None` if the folder is not there, or has been removed during the wait.
    fn open(dir: &Path, lock: impl Fn(&File) -> bool) -> Option<Self> {
        let file = File::open(dir).ok().filter(lock)?;
        let is_same = file.metadata().ok()?.ino() == dir.metadata().ok()?.ino();
        is_same.then(|| Self { dir: dir.to_owned(), file: Arc::new(file) })
    }

    /// Makes the folder if need be, and waits for it.
    pub fn take(dir: &Path) -> anyhow::Result<Self> {
        let attempt = || {
            disk::create_private_dir(dir)?;
            Self::open(dir, |it| it.lock().is_ok())
                .with_context(|| format!("cannot lock {}", dir.display()))
        };
        attempt().or_else(|_| attempt())
    }

    /// Keeps it from being removed, beside other readers.
    pub fn share(dir: &Path) -> Option<Self> {
        Self::open(dir, |it| it.lock_shared().is_ok())
    }

    pub fn stdin(&self) -> std::io::Result<File> {
        self.file.try_clone()
    }
}

/// Returns whether it is gone. One that is in use is left.
pub fn remove_if_free(dir: &Path) -> anyhow::Result<bool> {
    let Some(_lock) = FolderLock::open(dir, |it| it.try_lock().is_ok()) else {
        return Ok(!dir.exists());
    };
    // So that no crash leaves a part of it under its name.
    let doomed = dir.with_extension("removed");
    if doomed != dir {
        remove(&doomed)?;
        fs::rename(dir, &doomed)?;
    }
    remove(&doomed).map(|()| true)
}

pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path())
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|it| it.to_str()).unwrap_or_default()
}

/// As a subvolume where it can be one.
pub fn create(dir: &Path) -> anyhow::Result<()> {
    let parent = dir.parent().context("it has no parent")?;
    disk::create_private_dir(parent)?;
    if btrfs::is_usable(parent) { btrfs::create(dir) } else { disk::create_private_dir(dir) }
}

pub fn remove(dir: &Path) -> anyhow::Result<()> {
    if btrfs::is_usable(dir) {
        let all = walkdir::WalkDir::new(dir).max_depth(SUBVOLUME_DEPTH).follow_root_links(false);
        for entry in all
            .into_iter()
            .flatten()
            .filter(|it| it.file_type().is_dir() && btrfs::is_subvolume(it.path()))
        {
            // One that holds others is removed file by file.
            let _ = btrfs::delete(entry.path());
        }
    }
    disk::remove_any(dir)
}

pub fn cp(options: &[&str], from: &Path, to: &Path, lock: &FolderLock) -> anyhow::Result<()> {
    let mut cp = super::tool("cp");
    cp.args(["--archive", "--no-target-directory"]).args(options).args([from, to]);
    let output = cp.stdin(lock.stdin()?).output().context("cannot run cp")?;
    ensure!(output.status.success(), "{}", super::first_line(&output.stderr));
    Ok(())
}

/// Copies no data. The two may share their files, so neither may be written in place while the
/// other counts.
pub fn clone(from: &Path, to: &Path, lock: &FolderLock) -> anyhow::Result<()> {
    if btrfs::has_whole_snapshots(from) {
        btrfs::writable_snapshot(from, to)
    } else if btrfs::is_usable(from) {
        btrfs::create(to)?;
        cp(&["--reflink=auto"], from, to, lock)
    } else {
        cp(&["--link"], from, to, lock)
    }
}

/// Everything on its file system.
pub fn sync(dir: &Path) -> anyhow::Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

//! Subvolumes and snapshots, on a host that keeps its volumes on btrfs. All of this blocks.

use std::ffi::OsStr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

pub const MAGIC: u32 = 0x9123_683E;
/// The number that the top folder of every subvolume has.
const TOP_INODE: u64 = 256;

/// Sending and deleting snapshots takes root.
pub fn is_usable(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|it| it.f_type as u32 == MAGIC)
        && nix::unistd::geteuid().is_root()
        && super::is_installed("btrfs")
}

pub fn is_subvolume(dir: &Path) -> bool {
    dir.symlink_metadata().is_ok_and(|it| it.is_dir() && it.ino() == TOP_INODE) && is_usable(dir)
}

pub fn command() -> Command {
    super::tool("btrfs")
}

fn subvolume(words: &[&str], paths: &[&Path]) -> anyhow::Result<Vec<u8>> {
    let mut btrfs = command();
    btrfs.arg("subvolume").args(words).args(paths.iter().map(OsStr::new)).stdin(Stdio::null());
    let output = btrfs.output().context("cannot run btrfs")?;
    ensure!(output.status.success(), "btrfs: {}", super::first_line(&output.stderr));
    Ok(output.stdout)
}

pub fn create(dir: &Path) -> anyhow::Result<()> {
    subvolume(&["create"], &[dir])?;
    Ok(std::fs::set_permissions(dir, std::fs::Permissions::from_mode(0o700))?)
}

/// A snapshot would leave out the subvolumes within it.
pub fn has_whole_snapshots(dir: &Path) -> bool {
    is_subvolume(dir) && subvolume(&["list", "-o"], &[dir]).is_ok_and(|it| it.is_empty())
}

/// It is on disk once this returns.
pub fn read_only_snapshot(of: &Path, at: &Path) -> anyhow::Result<()> {
    subvolume(&["snapshot", "-r"], &[of, at]).map(drop)
}

pub fn writable_snapshot(of: &Path, at: &Path) -> anyhow::Result<()> {
    subvolume(&["snapshot"], &[of, at]).map(drop)
}

pub fn delete(dir: &Path) -> anyhow::Result<()> {
    subvolume(&["delete"], &[dir]).map(drop)
}

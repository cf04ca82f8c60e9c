//! What lies in the coordinator's state folder, and whose it is.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::{fs, io};

pub const STORE_FILE: &str = "fleet.db";
pub const BLOBS_DIR: &str = "blobs";

pub fn is_key_file(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    name.chars().all(is_plain) && (name.ends_with(".key") || name.ends_with(".pem"))
}

/// Root may restore for a coordinator that runs as a user of its own.
pub fn give_to(owner: &fs::Metadata, path: &Path) -> io::Result<()> {
    let file = fs::symlink_metadata(path)?;
    if file.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give_to(owner, &entry?.path()))?;
    }
    if file.uid() == owner.uid() {
        Ok(())
    } else {
        lchown(path, Some(owner.uid()), Some(owner.gid()))
    }
}

//! Tells which files of a volume have not changed, without reading them.
//!
//! A size and a modification time prove nothing, since a program can set both. An inode's number
//! and its change time are the kernel's own.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};
use shared::base::digest::Digest;
use shared::wire::workload::{Pass, Stamp};
use walkdir::{DirEntry, WalkDir};

/// ext4, XFS and btrfs. After a sync, they note the next write to a mapped page. tmpfs does not.
const TRUSTED_FILE_SYSTEMS: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];
/// A file that has just changed may change again within the same tick, or by the same call.
const SETTLING: Duration = Duration::from_secs(5);
const MOST_STAMPS: usize = 1_000_000;
/// A time in 1970 that no program gives its files.
const STALE: Timespec = Timespec { tv_sec: 31_415_926, tv_nsec: 0 };

fn hash(bytes: impl AsRef<[u8]>) -> u64 {
    Digest::of(bytes).as_bytes()[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn path_hash(file: &DirEntry, folder: &Path) -> u64 {
    hash(file.path().strip_prefix(folder).unwrap_or(file.path()).as_os_str().as_bytes())
}

fn version_hash(it: &Metadata) -> u64 {
    hash(format!("{} {} {} {} {}", it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec()))
}

/// Of the source's files. Any later change to one changes its stamp. One for which that is not
/// certain has none, and a folder of which nothing is certain gives `None`.
pub fn take(folder: &Path, pass: Pass, now: SystemTime) -> io::Result<Option<Vec<Stamp>>> {
    let root = File::open(folder)?;
    if !TRUSTED_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(&root)?.f_type as u32)) {
        return Ok(None);
    } else if pass == Pass::First {
        rustix::fs::syncfs(&root)?;
    }
    let settled = now.duration_since(SystemTime::UNIX_EPOCH + SETTLING).unwrap_or_default();
    let (device, mut stamps) = (root.metadata()?.dev(), Vec::new());
    // What vanishes meanwhile has no stamp.
    for file in WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_file()) {
        if stamps.len() == MOST_STAMPS {
            break;
        } else if let Ok(it) = file.metadata()
            && it.dev() == device
            && it.ctime() < settled.as_secs() as i64
        {
            stamps.push(Stamp(path_hash(&file, folder), version_hash(&it)));
        }
    }
    Ok(Some(stamps))
}

/// Backdates each file of `copy` that may have changed between the two, so that rsync takes it again.
pub fn mark_changed(copy: &Path, first: &BTreeSet<Stamp>, last: &[Stamp]) -> io::Result<()> {
    let unchanged: BTreeSet<_> =
        last.iter().filter(|it| first.contains(it)).map(|Stamp(path, _)| *path).collect();
    let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    let times = Timestamps { last_access, last_modification: STALE };
    for file in WalkDir::new(copy) {
        let file = file?;
        if file.file_type().is_file() && !unchanged.contains(&path_hash(&file, copy)) {
            rustix::fs::utimensat(CWD, file.path(), &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
    }
    Ok(())
}

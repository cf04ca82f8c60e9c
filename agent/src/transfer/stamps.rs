//! Tells which files of a volume have not changed, without reading them.
//!
//! A size and a modification time prove nothing, since a program can set both. An inode's number
//! and its change time are the kernel's own.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};
use shared::base::digest::Digest;
use shared::wire::workload::{Pass, Stamp};
use walkdir::WalkDir;

/// ext4, XFS and btrfs. After a sync, they note the next write to a mapped page. tmpfs does not.
const TRUSTED_FILE_SYSTEMS: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];
/// The change time is set when a write begins, so a file that has just changed may still be changing.
const SETTLING: Duration = Duration::from_secs(60);
const MOST_STAMPS: usize = 1_000_000;
/// A power cut can lose a file's new change time and keep its new data.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

fn hash(bytes: impl AsRef<[u8]>) -> u64 {
    Digest::of(bytes).as_bytes()[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn path_hash(path: &Path, folder: &Path) -> u64 {
    hash(path.strip_prefix(folder).unwrap_or(path).as_os_str().as_bytes())
}

fn version_hash(it: &Metadata, boot: &str) -> u64 {
    hash(format!("{boot} {:?}", (it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec())))
}

/// Returns once no write call to it is under way, however long ago one began. A write holds the
/// inode's lock, and the kernel takes that lock before it finds that there is no such attribute.
fn await_writes(file: &Path) {
    let _ = rustix::fs::lremovexattr(file, "user.tidewall.never-set");
}

/// Of the source's files and folders. Any later change to one changes its stamp. One for which that is not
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
    let boot = std::fs::read_to_string(BOOT_ID)?;
    // What vanishes meanwhile has no stamp.
    for file in WalkDir::new(folder).into_iter().flatten() {
        if stamps.len() == MOST_STAMPS {
            break;
        } else if pass == Pass::First && file.file_type().is_file() {
            await_writes(file.path());
        }
        if let Ok(it) = file.metadata()
            && it.dev() == device
            && it.ctime() < settled.as_secs() as i64
        {
            stamps.push(Stamp(path_hash(file.path(), folder), version_hash(&it, &boot)));
        }
    }
    Ok(Some(stamps))
}

/// Backdates each file of `copy` that may have changed between the two, so that rsync takes it again.
pub fn mark_changed(copy: &Path, first: &BTreeSet<Stamp>, last: &[Stamp]) -> io::Result<()> {
    let unchanged: BTreeSet<_> =
        last.iter().filter(|it| first.contains(it)).map(|Stamp(path, _)| *path).collect();
    let has_changed = |path: &Path| !unchanged.contains(&path_hash(path, copy));
    // At random in the 1970s, so that the source's file cannot have the same.
    let long_ago = (files::random::random_bits() % (1 << 28)) as i64;
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: long_ago, tv_nsec: 0 },
    };
    // A folder may have been renamed and put back while it was copied. That changes it and its
    // parent, but not its files.
    let mut doubtful = None::<PathBuf>;
    for entry in WalkDir::new(copy) {
        let entry = entry?;
        let path = entry.path();
        let is_in_doubt = doubtful.as_ref().is_some_and(|it| path.starts_with(it));
        if entry.file_type().is_file() && (is_in_doubt || has_changed(path)) {
            rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        } else if entry.file_type().is_dir()
            && entry.depth() > 0
            && !is_in_doubt
            && path.ancestors().take(2).all(has_changed)
        {
            doubtful = Some(path.to_owned());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    /// The files that are marked when those paths have changed.
    fn marked(changed: &[&str]) -> Vec<&'static str> {
        let (copy, files) =
            (tempfile::tempdir().unwrap(), ["top", "a/file", "a/b/c/file", "z/file"]);
        for file in files.map(|it| copy.path().join(it)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let paths = || ["", "a", "a/b", "a/b/c", "z"].into_iter().chain(files);
        let first = paths().map(|it| Stamp(hash(it), 0)).collect();
        let last: Vec<_> =
            paths().map(|it| Stamp(hash(it), changed.contains(&it).into())).collect();
        mark_changed(copy.path(), &first, &last).unwrap();
        let is_marked = |it: &&str| fs::metadata(copy.path().join(it)).unwrap().mtime() < 1 << 28;
        files.into_iter().filter(is_marked).collect()
    }

    #[test]
    fn a_write_that_is_under_way_is_waited_for() {
        let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), vec![1; 64 << 20]);
        let size = || file.as_file().metadata().unwrap().len();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| file.as_file().write_at(&bytes, 0).unwrap());
            while size() == 0 && !writer.is_finished() {
                std::thread::yield_now();
            }
            await_writes(file.path());
            assert_eq!(size(), bytes.len() as u64);
        });
    }

    #[test]
    fn a_file_is_marked_if_it_has_changed_or_a_folder_above_it_may_have_been_renamed() {
        assert!(marked(&[]).is_empty() && marked(&["", "a/b"]).is_empty());
        assert_eq!(marked(&["a", "a/file"]), ["a/file"]);
        assert_eq!(marked(&["a", "a/b"]), ["a/b/c/file"]);
        assert_eq!(marked(&["", "a", "a/b"]), ["a/file", "a/b/c/file"]);
    }
}

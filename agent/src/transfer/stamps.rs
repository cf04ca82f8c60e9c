//! Tells which files of a volume have not changed, without reading them.
//!
//! A size and a modification time prove nothing, since a program can set both. An inode's number
//! and its change time are the kernel's own.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use shared::base::digest::Digest;
use shared::wire::copy::{Pass, Stamp, Survey};
use walkdir::WalkDir;

use crate::keeper::boot_id;
use crate::storage::btrfs;

pub const XFS: u32 = 0x5846_5342;
/// ext4 first. After a sync, they note the next write to a mapped page. tmpfs does not.
const TRUSTED_FILE_SYSTEMS: [u32; 3] = [0xEF53, XFS, btrfs::MAGIC];
/// The change time is set when a write begins, so a file that has just changed may still be changing.
pub const SETTLING: Duration = Duration::from_secs(10);
const MOST_STAMPS: usize = 1_000_000;

/// What a file and a true copy of it share. With it, a file of a folder that was swapped for another
/// while it was copied does not pass for the first folder's.
pub fn looks(path: &Path, folder: &Path, it: &Metadata) -> u64 {
    let path = path.strip_prefix(folder).unwrap_or(path).as_os_str().as_bytes();
    let facts = format!("{:?}", (it.size(), it.mtime(), it.mtime_nsec(), it.uid()));
    Digest::of([facts.as_bytes(), path].concat()).first_bits()
}

/// A power cut can lose a file's new change time and keep its new data, so it has the boot too.
fn version(it: &Metadata, boot: &str) -> u64 {
    let facts = (it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec());
    Digest::of(format!("{boot} {facts:?}")).first_bits()
}

/// Returns once no write call to it is under way, however long ago one began. A write holds the
/// inode's lock, and the kernel takes that lock before it finds that there is no such attribute.
fn await_writes(file: &Path) {
    let _ = rustix::fs::lremovexattr(file, "user.tidewall.never-set");
}

/// Only the stamps of a first pass show every later change. Those of a last pass are to compare them with.
pub fn survey(folder: &Path, pass: Pass, now: SystemTime) -> io::Result<Survey> {
    let root = File::open(folder)?;
    let is_trusted = TRUSTED_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(&root)?.f_type as u32));
    if is_trusted && pass == Pass::First {
        rustix::fs::syncfs(&root)?;
    }
    let settled = now.duration_since(SystemTime::UNIX_EPOCH + SETTLING).unwrap_or_default();
    let (device, boot, mut survey) = (root.metadata()?.dev(), boot_id(), Survey::default());
    // What vanishes meanwhile has no stamp.
    for file in WalkDir::new(folder).into_iter().flatten().filter(|it| !it.file_type().is_dir()) {
        if pass == Pass::First && file.file_type().is_file() {
            await_writes(file.path());
        }
        let Ok(it) = file.metadata() else { continue };
        survey.size.0 += it.blocks() * 512 / it.nlink().max(1);
        // Files with several names are copied together, or they would come apart.
        if is_trusted
            && (it.dev(), it.nlink()) == (device, 1)
            && it.ctime() < settled.as_secs() as i64
            && survey.stamps.len() < MOST_STAMPS
        {
            survey.stamps.insert(Stamp(looks(file.path(), folder, &it), version(&it, &boot)));
        }
    }
    Ok(survey)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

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
}

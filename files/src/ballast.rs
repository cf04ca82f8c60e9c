//! A file that reserves disk space. On a full disk it is given up bit by bit, so that a daemon can
//! still start, finish what it has begun, and take the orders that free space.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use shared::base::units::Size;

const FILE: &str = "ballast";
const SIZE: u64 = 8 << 20;
const STEP: u64 = 512 << 10;

/// On the disk that holds `dir`.
pub fn free_space(dir: &Path) -> Option<Size> {
    let disk = nix::sys::statvfs::statvfs(dir).ok()?;
    // Some file systems count no blocks at all.
    (disk.blocks() > 0).then(|| Size(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

/// Returns false if there is none left to give up.
pub fn shed(state_dir: &Path) -> bool {
    let shrink = || -> io::Result<bool> {
        let file = OpenOptions::new().write(true).open(state_dir.join(FILE))?;
        let size = file.metadata()?.len();
        file.set_len(size.saturating_sub(STEP))?;
        Ok(size > 0)
    };
    shrink().unwrap_or(false)
}

/// Before a small write that must not fail.
pub fn make_room(state_dir: &Path) {
    if free_space(state_dir).is_some_and(|free| free.0 < STEP / 2) && shed(state_dir) {
        tracing::warn!("the disk of {} is full; using up its reserve", state_dir.display());
    }
}

/// Makes it whole, if the disk has room to spare.
pub fn refill(state_dir: &Path) {
    let fill = || -> io::Result<()> {
        let mut options = OpenOptions::new();
        let file = options.append(true).create(true).mode(0o600).open(state_dir.join(FILE))?;
        if file.metadata()?.len() < SIZE {
            nix::fcntl::posix_fallocate(&file, 0, SIZE as _)?;
        }
        Ok(())
    };
    if free_space(state_dir).is_some_and(|free| free.0 >= 2 * SIZE)
        && let Err(error) = fill()
    {
        tracing::debug!("cannot set space aside in {}: {error}", state_dir.display());
    }
}

/// Whether a full disk or quota is among the causes.
pub fn is_for_lack_of_space(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| {
        matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    })
}

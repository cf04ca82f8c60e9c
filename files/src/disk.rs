//! State folders: private, locked by one process, and changed only by whole files.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shared::base::units::Size;

/// The version of every JSON file that a daemon keeps.
const FORMAT: u32 = 1;
const SYNC_THREADS: usize = 4;

pub fn create_private_dir(dir: &Path) -> anyhow::Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.with_context(|| format!("cannot create {}", dir.display()))
}

/// Follows no link, and also removes folders that a program made read-only.
pub fn remove_tree(dir: &Path) -> anyhow::Result<()> {
    fn unlock(dir: &Path) {
        let _ = fs::set_permissions(dir, fs::Permissions::from_mode(0o700));
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        for entry in entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())) {
            unlock(&entry.path());
        }
    }
    let remove = || match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    };
    let removed = remove().or_else(|_| {
        // Root has no need of it, and must not follow a link that another user puts in its way.
        if !nix::unistd::geteuid().is_root() {
            unlock(dir);
        }
        remove()
    });
    removed.with_context(|| format!("cannot remove {}", dir.display()))
}

/// Whatever is there, if anything. A link is not followed.
pub fn remove_any(path: &Path) -> anyhow::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => remove_tree(path),
        Ok(_) => fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display())),
        Err(_) => Ok(()),
    }
}

/// Fails unless so much fits and leaves a twentieth of the disk, or 1 GiB, for what runs there.
pub fn ensure_room(dir: &Path, needed: Size) -> anyhow::Result<()> {
    let disk = nix::sys::statvfs::statvfs(dir)?;
    let [all, free] = [disk.blocks(), disk.blocks_available()].map(|it| it * disk.fragment_size());
    let spare = Size(free.saturating_sub((all / 20).min(1 << 30)));
    anyhow::ensure!(
        needed <= spare,
        "the disk of {} has {spare} to spare, and {needed} is needed",
        dir.display()
    );
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Survives {
    /// Enough for facts about processes, which do not outlive the kernel either.
    Crash,
    PowerLoss,
}

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// Files and folders alike. Syncs mostly wait, and those that overlap share a commit of the file
/// system's journal.
pub fn sync_together(paths: &[PathBuf]) -> io::Result<()> {
    let sync = |batch: &[PathBuf]| batch.iter().try_for_each(|path| File::open(path)?.sync_all());
    let mut batches = paths.chunks(paths.len().div_ceil(SYNC_THREADS).max(1));
    let own = batches.next().unwrap_or_default();
    thread::scope(|scope| {
        let others = batches.map(|it| thread::Builder::new().spawn_scoped(scope, move || sync(it)));
        let others = others.collect::<io::Result<Vec<_>>>()?;
        sync(own)?;
        others.into_iter().try_for_each(|it| it.join().unwrap_or_else(|it| resume_unwind(it)))
    })
}

/// Replaces a file as a whole. Only its owner can read it.
pub fn replace(path: &Path, bytes: &[u8], survives: Survives) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // A fixed name, so that a crash leaves at most one stray file.
        let mut draft = path.as_os_str().to_owned();
        draft.push(".new");
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(bytes)?;
        if survives == Survives::Crash {
            return fs::rename(&draft, path);
        }
        file.sync_data()?;
        fs::rename(&draft, path)?;
        sync_dir(dir)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

pub fn encode(content: &impl Serialize) -> anyhow::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: FORMAT, content })?)
}

pub fn save(path: &Path, content: &impl Serialize, survives: Survives) -> anyhow::Result<()> {
    replace(path, &encode(content)?, survives)
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let context = || format!("cannot read {}", path.display());
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.with_context(context)?,
    };
    let header: Versioned<serde::de::IgnoredAny> =
        serde_json::from_slice(&bytes).with_context(context)?;
    if header.format > FORMAT {
        bail!("{} has format {}, from a newer Tidewall", path.display(), header.format);
    }
    Ok(Some(serde_json::from_slice::<Versioned<T>>(&bytes).with_context(context)?.content))
}

/// An exclusive lock on a folder, held until it is dropped or the process ends.
///
/// It is a POSIX record lock, because those tell others who holds them. Closing any descriptor of
/// the file releases one, so its holder must never call [`lock_holder`] on the same folder.
pub struct Lock {
    _file: File,
}

const LOCK_FILE: &str = "lock";

fn whole_file() -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 }
}

impl Lock {
    /// `None` if another process holds it.
    pub fn try_take(dir: &Path) -> io::Result<Option<Self>> {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(dir.join(LOCK_FILE))?;
        match fcntl(&file, FcntlArg::F_SETLK(&whole_file())) {
            Ok(_) => Ok(Some(Self { _file: file })),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Creates the state folder if need be, and takes it.
    pub fn on_state_dir(dir: &Path) -> anyhow::Result<Self> {
        create_private_dir(dir)?;
        let lock = Self::try_take(dir).with_context(|| format!("cannot lock {}", dir.display()))?;
        lock.with_context(|| {
            let holder =
                lock_holder(dir).map_or("another process".into(), |pid| format!("process {pid}"));
            format!("{} is in use by {holder}", dir.display())
        })
    }
}

pub fn lock_holder(dir: &Path) -> Option<u32> {
    let file = File::open(dir.join(LOCK_FILE)).ok()?;
    let mut lock = whole_file();
    fcntl(&file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    u32::try_from(lock.l_pid)
        .ok()
        .filter(|pid| *pid > 0 && lock.l_type != libc::F_UNLCK as libc::c_short)
}

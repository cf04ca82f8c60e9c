//! Programs that the agent runs itself: beside a replica, and no longer than it waits for them.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// What `spawn` starts sees the files as the replica does. In a unit, that has a /tmp of its own.
pub fn beside<T: Send>(
    dir: &Path,
    is_unit: bool,
    spawn: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    if !is_unit {
        return spawn();
    }
    let keeper = files::disk::lock_holder(dir)
        .ok_or_else(|| io::Error::other("the replica is not running"))?;
    let (mounts, runtime) =
        (File::open(format!("/proc/{keeper}/ns/mnt"))?, tokio::runtime::Handle::current());
    // A thread of its own, since it cannot come back.
    let enter = move || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(mounts, CloneFlags::CLONE_NEWNS)?;
        let _context = runtime.enter();
        spawn()
    };
    std::thread::scope(|scope| scope.spawn(enter).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Kills the whole group of this leader when it is dropped.
pub struct ProcessGroup(pub Option<u32>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = killpg(Pid::from_raw(leader as i32), Signal::SIGKILL);
        }
    }
}

//! What the node keeps for its replicas, beyond their own folders.

pub mod artifacts;
pub mod btrfs;
pub mod log_archive;
pub mod rsync;
pub mod trees;
pub mod volumes;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use shared::base::units::Size;
use shared::wire::{Problem, ProblemCode};

use crate::keeper::inherited_env;

pub fn cannot_store(why: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Storage, why)
}

/// For work on disk, which goes on to its end also if no one waits for it any more.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await.map_err(cannot_store)?.map_err(cannot_store)
}

/// For work whose size is not known beforehand. It is ended before the disk is full.
pub async fn while_room_in<T>(
    dir: &Path,
    work: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    let watch = async {
        while files::disk::ensure_room(dir, Size(1)).is_ok() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        done = work => done,
        () = watch => Err(cannot_store(format_args!("the disk of {} has no room for it", dir.display()))),
    }
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|dir| dir.join(program).is_file())
}

/// In a process group of its own, and with messages in English.
fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(inherited_env()).env("LC_ALL", "C").process_group(0);
    command
}

pub fn first_line(complaint: &[u8]) -> String {
    shared::base::text::printable(
        String::from_utf8_lossy(complaint).lines().next().unwrap_or("it was killed"),
    )
}

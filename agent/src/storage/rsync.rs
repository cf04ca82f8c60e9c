//! Running rsync, at either end.

use std::path::Path;
use std::process::Stdio;

use shared::base::units::Size;
use shared::wire::workload::{Copied, Pass};
use shared::wire::{Problem, ProblemCode};
use tokio::process::Command;

use crate::keeper::{ProcessGroup, inherited_env};

/// Folders, links, modes, times, owners, devices, hard links, ACLs, extended attributes and holes.
const KEEP_ALL: &str = "-rlptgoDHAXS";
/// Its exit statuses for a broken connection, and for files that changed while it read them.
const BROKEN: [i32; 5] = [10, 12, 20, 30, 255];
const PARTIAL: [i32; 2] = [23, 24];

pub fn problem() -> Option<String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_installed = std::env::split_paths(&path).any(|dir| dir.join("rsync").is_file());
    (!is_installed).then(|| "it is not installed".into())
}

pub fn cannot_store(why: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Storage, why)
}

/// A service's files go by numbers: its user may not exist on this host yet, or only in a container.
pub fn command() -> Command {
    let mut command = Command::new("rsync");
    command.env_clear().envs(inherited_env()).env("LC_ALL", "C").process_group(0);
    command.args([KEEP_ALL, "--numeric-ids"]);
    command
}

/// How rsync tells whether it must send a file that the copy has already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Content,
    /// These alone do not prove that a file is unchanged.
    SizeAndTime,
}

/// `command` has its source already. Returns once the copy is on disk.
pub async fn copy(
    mut command: Command,
    to: &Path,
    pass: Pass,
    comparison: Comparison,
) -> Result<Copied, Problem> {
    if pass == Pass::Last {
        // rsync never takes apart a hard link that the source no longer has.
        let unlinked = Command::new("find")
            .arg(to)
            .args(["!", "-type", "d", "-links", "+1", "-delete"])
            .status()
            .await;
        unlinked
            .ok()
            .filter(|it| it.success())
            .ok_or_else(|| cannot_store("cannot prepare the copy"))?;
    }
    command
        .args((comparison == Comparison::Content).then_some("--checksum"))
        .args(["--super", "--delete", "--modify-window=-1", "--stats", "--no-human-readable"])
        .arg(to);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.map_err(|error| cannot_store(format_args!("cannot run rsync: {error}")))?;
    let _group = ProcessGroup(child.id());
    let output = child.wait_with_output().await.map_err(cannot_store)?;

    let code = output.status.code().unwrap_or(-1);
    if code != 0 && !(pass == Pass::First && PARTIAL.contains(&code)) {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let first = complaint.lines().next().unwrap_or("rsync was killed");
        let kind =
            if BROKEN.contains(&code) { ProblemCode::Unavailable } else { ProblemCode::Storage };
        return Err(Problem::new(kind, shared::base::text::printable(first)));
    }
    let folder = std::fs::File::open(to).map_err(cannot_store)?;
    let synced = tokio::task::spawn_blocking(move || rustix::fs::syncfs(folder)).await;
    synced.map_err(cannot_store)?.map_err(cannot_store)?;

    let stats = String::from_utf8_lossy(&output.stdout);
    let bytes = |label: &str| {
        let line = stats.lines().rev().find_map(|line| line.strip_prefix(label));
        Size(line.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0))
    };
    Ok(Copied { sent: bytes("Literal data:"), size: bytes("Total file size:") })
}

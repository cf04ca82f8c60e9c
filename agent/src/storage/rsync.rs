//! Running rsync, at either end.

use std::path::Path;
use std::process::Stdio;

use shared::base::units::Size;
use shared::wire::copy::{Copied, Pass};
use shared::wire::{Problem, ProblemCode};
use tokio::process::Command;

use super::{cannot_store, first_line};
use crate::keeper::ProcessGroup;

/// Folders, links, modes, times, owners, devices, hard links, ACLs, extended attributes and holes.
const KEEP_ALL: &str = "-rlptgoDHAXS";
/// Its exit statuses for a broken connection, and for files that changed while it read them.
const BROKEN: [i32; 5] = [10, 12, 20, 30, 255];
const PARTIAL: [i32; 2] = [23, 24];

pub fn problem() -> Option<String> {
    (!super::is_installed("rsync")).then(|| "it is not installed".into())
}

/// It ends if the other host falls silent, as after a loss of power.
/// A service's files go by numbers: its user may not exist on this host yet, or only in a container.
pub fn command() -> Command {
    let mut command = Command::from(super::tool("rsync"));
    command.args([KEEP_ALL, "--numeric-ids", "--timeout=600"]);
    command
}

/// Fetches the files that `to` lacks, and leaves those that it has. Of a file that `earlier` has too,
/// only what differs is sent. `command` has its source already.
pub async fn fill(
    mut command: Command,
    to: &Path,
    earlier: Option<&Path>,
    pass: Pass,
) -> Result<Copied, Problem> {
    command
        .args(["--ignore-existing", "--ignore-times", "--super", "--delete"])
        .args(["--stats", "--no-human-readable"])
        .args(earlier.into_iter().flat_map(|it| [Path::new("--copy-dest"), it]))
        .arg(to);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.map_err(|error| cannot_store(format_args!("cannot run rsync: {error}")))?;
    let _group = ProcessGroup(child.id());
    let output = child.wait_with_output().await.map_err(cannot_store)?;

    let code = output.status.code().unwrap_or(-1);
    if code != 0 && !(pass == Pass::First && PARTIAL.contains(&code)) {
        let kind =
            if BROKEN.contains(&code) { ProblemCode::Unavailable } else { ProblemCode::Storage };
        return Err(Problem::new(kind, first_line(&output.stderr)));
    }
    let stats = String::from_utf8_lossy(&output.stdout);
    let bytes = |label: &str| {
        let line = stats.lines().rev().find_map(|line| line.strip_prefix(label));
        Size(line.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0))
    };
    Ok(Copied { sent: bytes("Literal data:"), size: Some(bytes("Total file size:")) })
}

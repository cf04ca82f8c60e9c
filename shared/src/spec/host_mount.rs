//! A host's folder, file or socket within a replica. It is no data of a slot, so it ties none to a node.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require};
use super::volume::{AbsolutePath, MountPath};

pub const MAX_MOUNTS: usize = 32;

/// By where the replica finds them.
pub type HostMounts = BTreeMap<MountPath, HostMount>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HostMount {
    /// It is never created or deleted.
    pub host_path: AbsolutePath,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
}

impl fmt::Display for HostMount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the host's {}{}",
            self.host_path,
            if self.read_only { " (read-only)" } else { "" }
        )
    }
}

/// `taken` has the paths of the replica's volumes, files and the like.
pub(crate) fn check(
    mounts: &HostMounts,
    taken: &[&MountPath],
    in_container: bool,
) -> Result<(), BrokenRule> {
    require(mounts.len() <= MAX_MOUNTS, "mounts", format_args!("the limit is {MAX_MOUNTS}"))?;
    for (at, mount) in mounts {
        at.check(in_container, "mounts")?;
        require(
            in_container || !mount.read_only,
            "mounts",
            "`read_only` needs an `image`; a process has its user's rights to the host's files",
        )?;
        // A process gets links, and what is put beneath one would be written to the host.
        let clashes = |other: &&MountPath| {
            *other == at || (!in_container && (at.is_within(other) || other.is_within(at)))
        };
        let mut others = taken.iter().copied().chain(mounts.keys().filter(|other| *other != at));
        if let Some(other) = others.find(clashes) {
            return require(
                false,
                "mounts",
                format_args!("{at} overlaps what the replica has at {other}"),
            );
        }
    }
    Ok(())
}

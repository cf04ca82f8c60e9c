//! What Tidewall does with one restic repository.

mod run;

use std::fs::File;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, anyhow};
use run::Call;
pub use run::{Fault, ResticError};
use serde::Deserialize;
use shared::base::ids::NodeId;
use shared::base::units::{Size, Timestamp};
use shared::spec::secret::Opaque;
use shared::wire::backup::{BackedUp, RepositoryUpkeep};
use shared::wire::copy::{BackupId, Repository};

use crate::disk;

const CACHE_DIR: &str = "restic-cache";
/// How the user name of every node's key begins. Its host name is the node's id.
const NODE_USER: &str = "tidewall-node";
/// Followed by a volume's name, on each backup that has that volume.
pub const VOLUME_TAG: &str = "volume=";

pub struct Restic {
    repository: Repository,
    cache: std::path::PathBuf,
}

#[derive(Deserialize)]
pub struct Snapshot {
    pub id: BackupId,
    pub time: Timestamp,
    #[serde(default)]
    pub hostname: String,
    #[serde(default)]
    pub tags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    id: String,
    user_name: String,
    host_name: String,
}

impl Key {
    /// `None` for one that a person has.
    pub fn node(&self) -> Option<NodeId> {
        self.host_name.parse().ok().filter(|_| self.user_name.starts_with(NODE_USER))
    }

    /// `series` tells apart the passwords that a node has had.
    pub fn is_for(&self, node: NodeId, series: &str) -> bool {
        self.node() == Some(node) && self.user_name == node_user(series)
    }
}

fn node_user(series: &str) -> String {
    format!("{NODE_USER}-{series}")
}

#[derive(Deserialize)]
struct Summary {
    snapshot_id: BackupId,
    total_bytes_processed: u64,
    data_added: u64,
}

/// Files that no longer change.
pub struct Content<'a> {
    pub dir: &'a Path,
    /// Within `dir`.
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub at: Timestamp,
    /// restic holds it, so that the files stay also if it outlives its daemon.
    pub lock: Option<&'a File>,
}

impl Restic {
    pub fn new(repository: Repository, state_dir: &Path) -> Self {
        Self { repository, cache: state_dir.join(CACHE_DIR) }
    }

    pub async fn init(&self) -> Result<(), ResticError> {
        self.run(Call::brief(&["init"])).await.map(drop)
    }

    pub async fn keys(&self) -> Result<Vec<Key>, ResticError> {
        self.read(Call::brief(&["key", "list", "--no-lock", "--json"])).await
    }

    pub async fn add_key(
        &self,
        node: NodeId,
        series: &str,
        password: &Opaque,
    ) -> Result<(), ResticError> {
        let (node, user) = (node.to_string(), node_user(series));
        let words =
            ["key", "add", "--user", &user, "--host", &node, "--new-password-file", "/dev/stdin"];
        self.run(Call { input: Some(&password.0), ..Call::brief(&words) }).await.map(drop)
    }

    pub async fn remove_key(&self, key: &Key) -> Result<(), ResticError> {
        self.run(Call::brief(&["key", "remove", &key.id])).await.map(drop)
    }

    pub async fn snapshots(&self) -> Result<Vec<Snapshot>, ResticError> {
        let all: Option<_> = self.read(Call::brief(&["snapshots", "--no-lock", "--json"])).await?;
        Ok(all.unwrap_or_default())
    }

    /// Puts `name`, or else all of the backup, within `target`, and reads it back.
    pub async fn restore(
        &self,
        id: &BackupId,
        name: Option<&str>,
        target: &Path,
        lock: Option<&File>,
    ) -> Result<(), ResticError> {
        let only = name.map(|name| format!("--include=/{name}"));
        let mut words = vec!["restore", id.as_str(), "--verify", "--target=.", "--quiet"];
        words.extend(only.as_deref());
        self.run(Call { dir: Some(target), lock, ..Call::lengthy(&words) }).await.map(drop)
    }

    /// Backs up, restores on trial into `scratch` if that is due, and prunes.
    pub async fn back_up(
        &self,
        content: Content<'_>,
        upkeep: RepositoryUpkeep,
        scratch: &Path,
    ) -> anyhow::Result<BackedUp> {
        let work = async {
            let summary = self.store(&content, upkeep).await?;
            self.return_to_owner().await;
            let (id, size) = (summary.snapshot_id, Size(summary.total_bytes_processed));
            if upkeep.is_trial_due {
                let tried = self.try_restore(&id, size, scratch).await;
                // The fault may be this host's own. One that cannot be read must go, or a restore
                // would choose it, and it would push good ones out.
                if tried.is_err() && self.read_through(&id).await.is_err() {
                    let _ = self.run(Call::brief(&["forget", id.as_str()])).await;
                }
                tried.with_context(|| format!("backup {} does not restore", id.short()))?;
            }
            let prune_problem = self.prune(upkeep).await.err().map(|it| it.to_string());
            Ok(BackedUp {
                id,
                at: content.at,
                size,
                added: Size(summary.data_added),
                prune_problem,
            })
        };
        let result = work.await;
        self.return_to_owner().await;
        result
    }

    async fn store(
        &self,
        content: &Content<'_>,
        upkeep: RepositoryUpkeep,
    ) -> anyhow::Result<Summary> {
        let fleet = upkeep.fleet.to_string();
        // restic would take a file for unchanged by its size and times, which prove nothing in a copy.
        let mut words = vec!["backup", "--force", "--json", "--quiet", "--host", &fleet];
        let time = content.at.to_string().replace('T', " ");
        words.extend(["--time", time.trim_end_matches('Z')]);
        words.extend(content.tags.iter().flat_map(|tag| ["--tag", tag]));
        words.extend(content.names.iter().map(String::as_str));
        let call = Call { dir: Some(content.dir), lock: content.lock, ..Call::lengthy(&words) };
        let summary = |output: &[u8]| {
            output
                .rsplit(|it| *it == b'\n')
                .find_map(|it| serde_json::from_slice::<Summary>(it).ok())
        };
        match self.run(call).await {
            Ok(output) => summary(&output).ok_or_else(|| anyhow!("restic named no snapshot")),
            Err(error) => {
                // restic saves a snapshot even if it could not read some files.
                if let Some(partial) = summary(&error.output) {
                    self.run(Call::brief(&["forget", partial.snapshot_id.as_str()])).await?;
                }
                Err(error.into())
            }
        }
    }

    /// On a disk that has no room for it, the backup is only read and decrypted.
    async fn try_restore(&self, id: &BackupId, size: Size, scratch: &Path) -> anyhow::Result<()> {
        disk::create_private_dir(scratch)?;
        let restored = if disk::ensure_room(scratch, size).is_ok() {
            self.restore(id, None, scratch, None).await
        } else {
            self.read_through(id).await
        };
        let scratch = scratch.to_owned();
        tokio::task::spawn_blocking(move || disk::remove_tree(&scratch)).await??;
        Ok(restored?)
    }

    async fn read_through(&self, id: &BackupId) -> Result<(), ResticError> {
        let words = ["dump", id.as_str(), "/"];
        self.run(Call { output: Stdio::null, ..Call::lengthy(&words) }).await.map(drop)
    }

    async fn prune(&self, upkeep: RepositoryUpkeep) -> Result<(), ResticError> {
        let fleet = upkeep.fleet.to_string();
        let counts = upkeep.keep.named().map(|(name, count)| format!("--keep-{name}={count}"));
        let mut words = vec!["forget", "--prune", "--quiet", "--host", &fleet, "--group-by=host"];
        words.extend(counts.iter().map(String::as_str));
        self.run(Call::lengthy(&words)).await.map(drop)
    }

    /// A node writes to a folder as root, and the coordinator must still read it as its own user.
    async fn return_to_owner(&self) {
        let place = &self.repository.place;
        if place.starts_with('/') && nix::unistd::geteuid().is_root() {
            let mut chown = tokio::process::Command::new("chown");
            chown.args(["-R", "--from=0", &format!("--reference={place}/config"), place]);
            let _ = chown.stderr(Stdio::null()).status().await;
        }
    }
}

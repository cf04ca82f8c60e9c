//! Prepares a replica's folder and starts its keeper.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::net::TcpListener;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use shared::service::MAX_ARTIFACT_ENTRIES;
use shared::wire::replica::{Cause, Restart, RunAs, WantedReplica};
use transport::blobs::Blobs;
use transport::disk;

use super::supervisor::History;
use crate::accounts::{self, Account};
use crate::cgroups::Cgroups;
use crate::keeper::{self, Ending, Keepers, Kept, Launch, Unit};

/// Holds the boot in which the working folder was unpacked. Its files are not synced, so after a
/// reboot they are unpacked again.
const UNPACKED_FILE: &str = "unpacked";

pub fn working_folder(dir: &Path) -> PathBuf {
    dir.join("work")
}

/// What the node has for its replicas.
#[derive(Clone)]
pub struct Facilities {
    pub state_dir: PathBuf,
    pub blobs: Blobs,
    pub cgroups: Cgroups,
    pub keepers: Keepers,
}

pub async fn launch(
    replica: Arc<WantedReplica>,
    dir: &Path,
    Facilities { state_dir, blobs, cgroups, keepers }: Facilities,
) -> Result<Kept, Ending> {
    let cannot_start =
        |error: anyhow::Error| Ending::Failed(Cause::CannotStart { message: format!("{error:#}") });
    let (own_dir, artifact) = (dir.to_owned(), replica.artifact.map(|digest| blobs.path(digest)));
    let wanted = replica.clone();
    let prepare = move || {
        let account = Account::of(&wanted, keepers)?;
        prepare(&own_dir, artifact.as_deref(), account.as_ref())?;
        crate::volumes::mount(&state_dir, &wanted, &working_folder(&own_dir), account.as_ref())?;
        Ok(account)
    };
    let prepared = tokio::task::spawn_blocking(prepare).await;
    let account =
        prepared.map_err(Into::into).and_then(|prepared| prepared).map_err(cannot_start)?;

    if replica.restart == Restart::Never {
        let spent = History { spent: true, ..History::default() };
        disk::save(&dir.join(super::HISTORY_FILE), &spent, disk::Survives::PowerLoss)
            .map_err(cannot_start)?;
    }

    // A stranger on the port would pass the replica's check and get its traffic.
    if let Some(address) = replica.listen
        && TcpListener::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    {
        // The last agent may have started a keeper in the instant before it died.
        return Kept::find(dir)
            .await
            .ok_or(Ending::Failed(Cause::PortTaken { port: address.port() }));
    }
    let launch = Launch {
        command: replica.command.clone(),
        env: replica.env.clone(),
        folder: working_folder(dir),
        stop_grace: replica.stop_grace,
        confinement: cgroups.confine(replica.id, replica.limits),
        account,
        unit: keepers.unit(match replica.run_as {
            RunAs::Service => Unit::Replica,
            RunAs::Agent => Unit::Task,
        }),
    };
    match keeper::start(dir, &launch).await.map_err(cannot_start)? {
        Some(kept) => Ok(kept),
        None => Err(keeper::collect(dir).await),
    }
}

/// Each replica gets its own copy, so that what one writes no other sees.
fn prepare(dir: &Path, artifact: Option<&Path>, account: Option<&Account>) -> anyhow::Result<()> {
    let (folder, marker, boot) = (working_folder(dir), dir.join(UNPACKED_FILE), keeper::boot_id());
    if fs::read_to_string(&marker).is_ok_and(|unpacked| unpacked == boot) && folder.is_dir() {
        return Ok(());
    }
    disk::create_private_dir(dir)?;
    disk::remove_tree(&folder)?;
    fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    if let Some(account) = account {
        account.give(&folder)?;
        account.let_through(dir)?;
        dir.ancestors().skip(1).take(2).try_for_each(accounts::make_passable)?;
    }
    if let Some(artifact) = artifact {
        let artifact = File::open(artifact).context("cannot open the artifact")?;
        accounts::with_rights_of(account, || unpack(artifact, &folder))
            .context("cannot unpack the artifact")?;
    }
    fs::write(&marker, boot).with_context(|| format!("cannot write {}", marker.display()))
}

fn unpack(artifact: File, folder: &Path) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(BufReader::with_capacity(128 << 10, artifact));
    // Artifacts carry one fixed time. Kept, it would make a new version's files look unchanged to
    // HTTP caches.
    archive.set_preserve_mtime(false);
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let (kind, name) = (entry.header().entry_type(), entry.path()?.display().to_string());
        ensure!(count < MAX_ARTIFACT_ENTRIES, "it has more than {MAX_ARTIFACT_ENTRIES} entries");
        ensure!(
            kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_hard_link(),
            "{name:?} is not a file, a folder or a link"
        );
        ensure!(entry.unpack_in(folder)?, "{name:?} would land outside the working folder");
    }
    Ok(())
}

pub fn remove(dir: &Path) {
    keeper::release(dir);
    if let Err(error) = disk::remove_tree(dir) {
        tracing::warn!("{error:#}");
    }
}

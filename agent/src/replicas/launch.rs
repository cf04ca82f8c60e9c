//! Prepares a replica's folder and starts its keeper.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use files::blobs::Blobs;
use files::disk;
use shared::base::digest::Digest;
use shared::spec::service::MAX_ARTIFACT_ENTRIES;
use shared::wire::node::NodeReport;
use shared::wire::replica::{Cause, Restart, RunAs, WantedReplica, WantedSet};
use shared::wire::workload::WantedContainer;
use tokio::sync::watch;

use super::supervisor::History;
use crate::accounts::{self, Account};
use crate::cgroups::Cgroups;
use crate::docker::container::{self, Recipe};
use crate::docker::{Images, attendant, image_volumes};
use crate::keeper::{self, Ending, Keepers, Kept, Launch, Unit};
use crate::provisions;
use crate::reports::Reporter;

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
    pub images: Images,
    pub reporter: Reporter,
    /// When a coordinator should next have called.
    pub next_call: watch::Receiver<tokio::time::Instant>,
    /// The set in force.
    pub wanted: watch::Sender<Option<Arc<WantedSet>>>,
}

impl Facilities {
    pub(super) fn report_image_volumes(&self) {
        let all = image_volumes::list(&self.state_dir);
        self.reporter.edit_host(|host| host.image_volumes = all);
    }

    /// Keeps what the replicas that have gone had in their images' volumes.
    pub(super) async fn collect_image_volumes(&self) {
        let is_gone = |id| {
            let is_unwanted = self
                .wanted
                .borrow()
                .as_ref()
                .is_some_and(|set| set.replicas.iter().all(|it| it.id != id));
            is_unwanted && !super::replica_dir(&self.state_dir, id).exists()
        };
        image_volumes::collect(&self.state_dir, &self.images, is_gone).await;
        self.report_image_volumes();
    }
}

/// For a service that is down, it is not worth waiting longer.
const FIRST_CHECK_WAIT: Duration = Duration::from_secs(1);

fn cannot_start(error: anyhow::Error) -> Ending {
    Ending::Failed(Cause::CannotStart { message: format!("{error:#}") })
}

pub async fn launch(
    replica: Arc<WantedReplica>,
    dir: &Path,
    facilities: Facilities,
) -> Result<Kept, Ending> {
    // The last agent may have started a keeper in the instant before it died.
    if let Some(kept) = Kept::find(dir).await {
        return Ok(kept);
    }
    // Its history is kept there, even if it gets no further.
    disk::create_private_dir(dir).map_err(cannot_start)?;
    let mut wanted = facilities.wanted.subscribe();
    let lacks_it = |set: &Option<Arc<WantedSet>>| {
        set.iter().flat_map(|set| &set.replicas).all(|other| other.id != replica.id)
    };
    let image = tokio::select! {
        biased;
        image = await_needs(&replica, &facilities) => image.map_err(cannot_start)?,
        _ = wanted.wait_for(lacks_it) => return Err(Ending::Stopped),
    };
    let launch = match replica.container.as_ref().zip(image) {
        Some((container, image)) => {
            of_container(&replica, container, image, dir, &facilities).await
        }
        None => of_process(&replica, dir, &facilities).await,
    };
    let launch = launch.map_err(cannot_start)?;

    if replica.restart == Restart::Never {
        let spent = History { spent: true, ..History::default() };
        disk::save(&dir.join(super::HISTORY_FILE), &spent, disk::Survives::PowerLoss)
            .map_err(cannot_start)?;
    }

    // A stranger on the port would pass the replica's check and get its traffic.
    if let Some(address) = replica.listen
        && TcpListener::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    {
        return Kept::find(dir)
            .await
            .ok_or(Ending::Failed(Cause::PortTaken { port: address.port() }));
    }
    let kept = match keeper::start(dir, &launch).await.map_err(cannot_start)? {
        Some(kept) if replica.container.is_some() => container::await_start(dir, kept).await,
        kept => kept,
    };
    match kept {
        Some(kept) => Ok(kept),
        None => Err(keeper::collect(dir).await),
    }
}

/// Its local proxy, and its image, whose id it returns. Either can take long.
async fn await_needs(
    replica: &WantedReplica,
    facilities: &Facilities,
) -> anyhow::Result<Option<String>> {
    if !replica.calls.is_empty() {
        let listens = |report: &NodeReport| {
            report.proxy.as_ref().is_some_and(|proxy| {
                proxy.acknowledged.is_some()
                    && replica.calls.iter().all(|at| proxy.listeners.contains(at))
            })
        };
        let routes = |report: &NodeReport| {
            report.proxy.as_ref().is_some_and(|proxy| proxy.unrouted.is_empty())
        };
        let mut reports = facilities.reporter.watch();
        reports.wait_for(listens).await?;
        let _ = tokio::time::timeout(FIRST_CHECK_WAIT, reports.wait_for(routes)).await;
    }
    let Some(container) = &replica.container else { return Ok(None) };
    facilities.images.ensure(&container.image, replica.artifact, &replica.secrets).await.map(Some)
}

fn unit_of(replica: &WantedReplica, keepers: Keepers) -> Option<Unit> {
    keepers.unit(match replica.run_as {
        RunAs::Service => Unit::Replica,
        RunAs::Agent => Unit::Task,
    })
}

async fn of_process(
    replica: &Arc<WantedReplica>,
    dir: &Path,
    facilities: &Facilities,
) -> anyhow::Result<Launch> {
    let (replica, dir) = (replica.clone(), dir.to_owned());
    let Facilities { state_dir, blobs, cgroups, keepers, .. } = facilities.clone();
    let prepare = move || {
        let (account, folder) = (Account::of(&replica, keepers)?, working_folder(&dir));
        prepare(&dir, replica.artifact.map(|digest| (&blobs, digest)), account.as_ref())?;
        crate::volumes::mount(&state_dir, &replica, &folder, account.as_ref())?;
        if account.is_some() {
            keeper::reveal(&dir, replica.volumes.values().filter_map(|it| it.host_path.as_ref()))?;
        }
        accounts::with_rights_of(account.as_ref(), || provisions::place_files(&replica, &folder))?;
        Ok(Launch {
            command: replica.command.clone(),
            env: provisions::environment(&replica)?,
            folder,
            stop_grace: replica.stop_grace,
            stop_signal: replica.stop_signal.clone(),
            confinement: cgroups.confine(replica.id, replica.limits),
            account,
            unit: unit_of(&replica, keepers),
            hidden: provisions::to_hide(&replica),
            runs_once: replica.restart == Restart::Never,
        })
    };
    tokio::task::spawn_blocking(prepare).await?
}

async fn of_container(
    replica: &WantedReplica,
    container: &WantedContainer,
    image_id: String,
    dir: &Path,
    facilities: &Facilities,
) -> anyhow::Result<Launch> {
    let docker = facilities.images.docker()?;
    let image = docker.inspect("images", &image_id).await?.context("its image is gone")?;
    let user = container
        .options
        .user
        .as_ref()
        .map(|user| user.as_str())
        .or(image["Config"]["User"].as_str());
    let mut binds =
        crate::volumes::binds(&facilities.state_dir, replica, user.unwrap_or_default())?;
    binds.extend(provisions::bind_files(replica, dir)?);
    let env = provisions::environment(replica)?;
    image_volumes::hold(dir).await?;
    let image_volumes = image_volumes::name(&facilities.state_dir, replica, &image)?;
    if !image_volumes.is_empty() {
        facilities.report_image_volumes();
    }
    Recipe { replica, container, image: &image, env, binds, image_volumes }
        .create(&docker, dir)
        .await?;
    Ok(Launch {
        // In the keeper this is its own binary, even once an upgrade has replaced that.
        command: ["/proc/self/exe", attendant::COMMAND, "."].map(String::from).into(),
        env: Default::default(),
        folder: dir.to_owned(),
        stop_grace: (replica.stop_grace.duration() + attendant::PATIENCE).into(),
        stop_signal: None,
        confinement: Default::default(),
        account: None,
        unit: unit_of(replica, facilities.keepers),
        hidden: provisions::to_hide(replica),
        runs_once: replica.restart == Restart::Never,
    })
}

/// Each replica gets its own copy, so that what one writes no other sees.
fn prepare(
    dir: &Path,
    artifact: Option<(&Blobs, Digest)>,
    account: Option<&Account>,
) -> anyhow::Result<()> {
    let (folder, marker, boot) = (working_folder(dir), dir.join(UNPACKED_FILE), keeper::boot_id());
    if fs::read_to_string(&marker).is_ok_and(|unpacked| unpacked == boot) && folder.is_dir() {
        return Ok(());
    }
    disk::remove_tree(&folder)?;
    fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    if let Some(account) = account {
        account.give(&folder)?;
        account.let_through(dir)?;
        dir.ancestors().skip(1).take(2).try_for_each(accounts::make_passable)?;
    }
    if let Some((blobs, digest)) = artifact {
        let artifact = blobs
            .verify(digest)
            .and_then(|path| Ok(File::open(path)?))
            .context("cannot open the artifact")?;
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

//! Runs a replica under a keeper, as a process or as a container.

pub mod docker;
mod exec_channel;
pub mod exec_sessions;
pub mod exec_shim;
mod host_mounts;
pub mod process;
mod secrets;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use docker::{Images, container, container_shim, image_volumes, shipped_files};
use files::disk;
use shared::base::ids::ReplicaId;
use shared::wire::replica::{Restart, RunAs, WantedReplica};

use crate::keeper::cgroups::{Cgroups, Confinement};
use crate::keeper::{self, Ending, Keepers, Kept, Launch, Unit};
use crate::reports::Reporter;
use crate::storage::artifacts::Artifacts;
use crate::storage::volumes;

/// What the node has for running replicas.
#[derive(Clone)]
pub struct Runtime {
    pub state_dir: PathBuf,
    pub artifacts: Artifacts,
    pub cgroups: Cgroups,
    pub keepers: Keepers,
    pub images: Images,
    pub holders: docker::Holders,
    pub reporter: Reporter,
}

impl Runtime {
    /// Docker's id for a container's image. It can take long to get.
    pub async fn ensure_image(&self, replica: &WantedReplica) -> anyhow::Result<Option<String>> {
        let Some(container) = &replica.container else { return Ok(None) };
        self.images.ensure(&container.image, replica.artifact, &replica.secrets).await.map(Some)
    }

    /// Makes the replica's working folder or its container, and says what its keeper is to run.
    pub async fn prepare(
        &self,
        replica: &Arc<WantedReplica>,
        image_id: Option<String>,
        is_isolated: bool,
        dir: &Path,
    ) -> anyhow::Result<Launch> {
        // No `..`, so that a new key does not compile until something acts on it. For a container,
        // `docker::create` passes on the command, the stop signal and the limits.
        let WantedReplica {
            id,
            command,
            stop_grace,
            stop_signal,
            restart,
            run_as,
            limits,
            container,
            mounts,
            // They name its user, its volumes, its container's labels and its archived log.
            service: _,
            project: _,
            slot: _,
            // `replicas::launch` waits for these, and `replicas::probe` connects to `listen`.
            listen: _,
            calls: _,
            further_ports: _,
            // `docker::create` or `process::prepare` writes them, and `docker::Holders` or
            // `node::host_names` has them lead somewhere.
            names: _,
            slot_name: _,
            // The supervisor acts on these.
            check: _,
            restart_pid: _,
            stale_pid: _,
            // `process::prepare` unpacks it, or `ensure_image` has loaded it.
            artifact: _,
            // `storage::volumes::sources` finds their folders.
            volumes: _,
            volume_folders: _,
            volume_origins: _,
            lenders: _,
            // `secrets::environment` and `secrets::write_file` fill these in.
            env: _,
            secret_env: _,
            files: _,
            secrets: _,
        } = &**replica;
        host_mounts::require_present(mounts).await?;
        let unit = self.keepers.unit(match run_as {
            RunAs::Service => Unit::Replica,
            RunAs::Agent => Unit::Task,
        });
        let (hidden, runs_once) = (secrets::to_hide(replica), *restart == Restart::Never);
        let volumes = replica.stored_volumes().map(|(it, _)| it.stored_as).collect();

        let host = self.reporter.current().host;
        let has_names = match replica.is_on_host_network() {
            true => host.process_names_problem.is_none(),
            false => host.container_names_problem.is_none(),
        };
        anyhow::ensure!(
            has_names || replica.slot_name.is_none(),
            "this node cannot give a cluster its names"
        );
        if let Some((container, image_id)) = container.as_ref().zip(image_id) {
            let (docker, state_dir) = (self.images.docker()?, &self.state_dir);
            let creation = docker::Creation::prepare(
                &docker, state_dir, dir, replica, container, &image_id, has_names,
            );
            let creation = creation.await?.isolated(is_isolated);
            if creation.has_image_volumes() {
                self.report_image_volumes();
            }
            let unpack = {
                let (dir, replica, user) =
                    (dir.to_owned(), replica.clone(), creation.user().to_owned());
                let artifacts = self.artifacts.clone();
                move || shipped_files::prepare(&dir, &replica, &artifacts, &user)
            };
            tokio::task::spawn_blocking(unpack).await??;
            creation.create(&docker, dir).await?;
            return Ok(Launch {
                // In the keeper this is its own binary, even once an upgrade has replaced that.
                command: ["/proc/self/exe", container_shim::COMMAND, "."].map(String::from).into(),
                env: BTreeMap::new(),
                folder: dir.to_owned(),
                stop_grace: (stop_grace.duration() + container_shim::PATIENCE).into(),
                stop_signal: None,
                confinement: Confinement::default(),
                account: None,
                unit,
                hidden,
                volumes,
                runs_once,
            });
        }
        let prepare = {
            let (Self { state_dir, artifacts, keepers, .. }, replica) =
                (self.clone(), replica.clone());
            let dir = dir.to_owned();
            move || process::prepare(&state_dir, &dir, &replica, &artifacts, keepers)
        };
        let account = tokio::task::spawn_blocking(prepare).await??;
        Ok(Launch {
            command: command.clone(),
            env: secrets::environment(replica)?,
            folder: process::working_folder(dir),
            stop_grace: *stop_grace,
            stop_signal: stop_signal.clone(),
            confinement: self.cgroups.confine(*id, *limits),
            account,
            unit,
            hidden,
            volumes,
            runs_once,
        })
    }

    pub fn report_image_volumes(&self) {
        let all = image_volumes::list(&self.state_dir);
        self.reporter.edit_host(|host| host.image_volumes = all);
    }

    /// Keeps what the replicas that have gone had in their images' volumes.
    pub async fn collect_image_volumes(&self, is_gone: impl Fn(ReplicaId) -> bool) {
        image_volumes::collect(&self.state_dir, &self.images, is_gone).await;
        self.report_image_volumes();
    }
}

/// `None` if it has ended already, in which case [`collect`] says how.
pub async fn start(
    replica: &WantedReplica,
    dir: &Path,
    launch: &Launch,
) -> anyhow::Result<Option<Kept>> {
    let started = keeper::start(dir, launch).await;
    volumes::note_start(&launch.volumes);
    Ok(match started? {
        Some(kept) if replica.container.is_some() => {
            if container::await_start(dir, &kept).await {
                find(dir).await
            } else {
                None
            }
        }
        kept => kept,
    })
}

/// The replica that runs in this folder. A container's pid is its own, and not its shim's.
pub async fn find(dir: &Path) -> Option<Kept> {
    let mut kept = Kept::find(dir).await?;
    if let Some(container) = container::RunningContainer::in_folder(dir) {
        kept.pid = container.pid;
    }
    Some(kept)
}

/// As [`keeper::collect`], and for a container it also makes sure that that is gone.
pub async fn collect(dir: &Path) -> Ending {
    let ending = keeper::read_ending(dir).await;
    // A keeper that has taken the folder over meanwhile owns the files, and the container.
    if keeper::runs_in(dir) {
        return ending;
    }
    let ending = container::explain(dir, ending);
    keeper::clear(dir, &ending);
    container::reap(dir).await;
    ending
}

/// Removes the folder of a replica that does not run, and all that it has outside that.
pub async fn remove(dir: PathBuf) {
    // One that was created and never started has had no keeper to end.
    container::reap(&dir).await;
    let remove = move || {
        keeper::release(&dir);
        if let Err(error) = disk::remove_tree(&dir) {
            tracing::warn!("{error:#}");
        }
    };
    let _ = tokio::task::spawn_blocking(remove).await;
}

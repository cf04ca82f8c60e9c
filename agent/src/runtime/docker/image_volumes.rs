//! Data at a `VOLUME` of an image, which its service neither lists nor gives up.
//!
//! It is in a Docker volume that each container of the replica gets again. Once the replica has
//! gone, it is moved among the agent's own volumes, and reported until it is purged.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use files::disk::{self, Survives};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::base::digest::Digest;
use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::spec::image::declared_in;
use shared::spec::volume::{MountPath, VolumeId};
use shared::wire::copy::Pass;
use shared::wire::replica::{Restart, WantedReplica};
use shared::wire::workload::ImageVolume;

use super::Docker;
use super::container::Handle;
use crate::storage::{blocking, rsync, trees, volumes};

/// Apart from the replicas' folders, which go first.
const RECORDS_DIR: &str = "image-volumes";

#[derive(Serialize, Deserialize)]
struct ImageVolumeRecord {
    replica: ReplicaId,
    /// How often the replica has gone before. It can come back after manual mode.
    turn: u32,
    service: ServiceName,
    slot: Slot,
    /// Docker's name for each.
    volumes: BTreeMap<MountPath, String>,
    is_left: bool,
    problem: Option<String>,
}

impl ImageVolumeRecord {
    fn file(state_dir: &Path, replica: ReplicaId, turn: u32) -> PathBuf {
        state_dir.join(RECORDS_DIR).join(format!("{replica}.{turn}"))
    }

    fn turn_of(state_dir: &Path, replica: ReplicaId) -> u32 {
        let own = Self::all(state_dir).into_iter().filter(|it| it.replica == replica);
        own.map(|it| it.turn + u32::from(it.is_left)).max().unwrap_or(0)
    }

    fn all(state_dir: &Path) -> Vec<Self> {
        let files = fs::read_dir(state_dir.join(RECORDS_DIR)).into_iter().flatten().flatten();
        let load = |file: fs::DirEntry| {
            disk::load(&file.path())
                .inspect_err(|error| tracing::error!("{error:#}; its data stays in Docker"))
                .ok()?
        };
        let mut all: Vec<Self> = files.filter_map(load).collect();
        all.sort_by_key(|it| (it.replica, it.turn));
        all
    }

    fn save(&self, state_dir: &Path) -> anyhow::Result<()> {
        disk::create_private_dir(&state_dir.join(RECORDS_DIR))?;
        disk::save(&Self::file(state_dir, self.replica, self.turn), self, Survives::PowerLoss)
    }

    fn kept_as(&self, at: &MountPath) -> anyhow::Result<VolumeId> {
        let name = format!(
            "left-{}-{}",
            self.replica,
            &Digest::of(format!("{at} {}", self.turn)).hex()[..6]
        )
        .parse()?;
        Ok(VolumeId { service: self.service.clone(), slot: self.slot, name, copy: None })
    }
}

fn pinning_container(replica: ReplicaId) -> String {
    format!("tidewall-{replica}-volumes")
}

fn path_of(text: &str) -> Option<MountPath> {
    format!("/{text}").parse().ok()
}

pub fn as_mounts(volumes: &BTreeMap<MountPath, String>) -> impl Iterator<Item = Value> {
    volumes.iter().map(|(at, name)| json!({ "Type": "volume", "Source": name, "Target": at }))
}

/// Those that the replica's next container is to have. Docker deletes none that is mounted by name.
pub fn name(
    state_dir: &Path,
    replica: &WantedReplica,
    image: &Value,
) -> anyhow::Result<BTreeMap<MountPath, String>> {
    let turn = ImageVolumeRecord::turn_of(state_dir, replica.id);
    let known: Option<ImageVolumeRecord> =
        disk::load(&ImageVolumeRecord::file(state_dir, replica.id, turn))?;
    let mut volumes = known.map(|it| it.volumes).unwrap_or_default();
    let is_listed = |at: &MountPath| {
        replica.volumes.values().any(|mount| mount.at == *at)
            || replica
                .container
                .iter()
                .any(|it| it.scratch.contains(at) || it.options.sandbox.tmpfs.contains_key(at))
            || replica.mounts.contains_key(at)
            || replica.files.contains_key(at)
    };
    let declared = declared_in(&image["Config"]);
    for at in declared
        .volumes
        .into_iter()
        .filter(|at| !is_listed(at) && replica.restart == Restart::Always)
    {
        let name = format!("tidewall-{}-{}", replica.id, Digest::of(at.as_str()).short());
        volumes.entry(at).or_insert(name);
    }
    if !volumes.is_empty() {
        ImageVolumeRecord {
            replica: replica.id,
            turn,
            service: replica.service.clone(),
            slot: replica.slot,
            volumes: volumes.clone(),
            is_left: false,
            problem: None,
        }
        .save(state_dir)?;
    }
    Ok(volumes)
}

/// For a container of the first release, whose shim deletes it with its volumes. Docker spares
/// those that another container has, so one is made that is never started, and again if it is pruned.
pub async fn pin(replica_dir: &Path) -> anyhow::Result<()> {
    let Some(handle) = Handle::in_folder(replica_dir).filter(|it| !it.keeps_volumes) else {
        return Ok(());
    };
    let state_dir = replica_dir.ancestors().nth(2).context("it is in no state folder")?;
    let replica = replica_dir.file_name().unwrap_or_default().to_string_lossy().parse()?;
    let docker = Docker::new(&handle.socket)?;
    let container = docker.inspect("containers", &handle.name).await?.unwrap_or_default();
    let mounts =
        container["Mounts"].as_array().into_iter().flatten().filter(|it| it["Type"] == "volume");
    let volumes: BTreeMap<_, _> = mounts
        .filter_map(|it| {
            Some((path_of(it["Destination"].as_str()?)?, it["Name"].as_str()?.to_owned()))
        })
        .collect();
    let label = |name: &str| container["Config"]["Labels"][name].as_str().unwrap_or_default();
    // A task has the slot 0.
    if let Ok(slot @ 1..) = label("tidewall.slot").parse()
        && !volumes.is_empty()
    {
        let pinning = pinning_container(replica);
        if docker.inspect("containers", &pinning).await?.is_none() {
            let settings = json!({ "Image": container["Image"], "Cmd": ["never"], "HostConfig": { "Mounts": as_mounts(&volumes).collect::<Vec<_>>() } });
            docker
                .send(
                    docker
                        .request(Method::POST, "/containers/create")
                        .query(&[("name", pinning)])
                        .json(&settings),
                )
                .await?;
        }
        ImageVolumeRecord {
            replica,
            turn: ImageVolumeRecord::turn_of(state_dir, replica),
            service: label("tidewall.service").parse()?,
            slot: Slot(slot),
            volumes,
            is_left: false,
            problem: None,
        }
        .save(state_dir)?;
    }
    Ok(())
}

/// An empty one is not kept.
async fn move_out(docker: &Docker, name: &str, to: &Path) -> anyhow::Result<()> {
    let path = format!("/volumes/{name}");
    let Some(volume) = docker.find(docker.request(Method::GET, &path)).await? else {
        return Ok(());
    };
    let volume: Value = volume.json().await?;
    let from = Path::new(volume["Mountpoint"].as_str().context("Docker names no folder for it")?);
    let has_data = || {
        fs::read_dir(from)
            .map(|mut all| all.next().is_some())
            .with_context(|| format!("cannot read {}", from.display()))
    };
    if !to.exists() && has_data()? {
        if let Some(parent) = to.parent() {
            disk::create_private_dir(parent)?;
        }
        if fs::rename(from, to).is_err() {
            // It is on another file system.
            let (draft, mut command) = (to.with_added_extension("draft"), rsync::command());
            let (emptied, to) = (draft.clone(), to.to_owned());
            blocking(move || trees::remove(&emptied).and_then(|()| trees::create(&emptied)))
                .await?;
            command.arg(from.join(""));
            rsync::fill(command, &draft, None, Pass::Last).await?;
            blocking(move || trees::sync(&draft).and_then(|()| Ok(fs::rename(draft, to)?))).await?;
        }
        to.ancestors().skip(1).take(4).try_for_each(disk::sync_dir)?;
    }
    docker.find(docker.request(Method::DELETE, &path)).await.map(drop)
}

async fn leave(
    docker: &Docker,
    state_dir: &Path,
    record: &ImageVolumeRecord,
) -> anyhow::Result<()> {
    // The replica's own is still there if Docker was down when it went. The pinning one goes last.
    for container in [format!("tidewall-{}", record.replica), pinning_container(record.replica)] {
        docker
            .find(docker.request(Method::DELETE, &format!("/containers/{container}?force=1")))
            .await?;
    }
    for (at, name) in &record.volumes {
        let to = volumes::folder_of(state_dir, &record.kept_as(at)?);
        move_out(docker, name, &to).await.with_context(|| {
            format!(
                "what {}/{} had in {at} stays in the Docker volume {name} for now",
                record.service, record.slot
            )
        })?;
    }
    Ok(())
}

/// Takes in the data of each replica that is gone. What fails is tried again the next time.
pub async fn collect(
    state_dir: &Path,
    images: &super::Images,
    is_gone: impl Fn(ReplicaId) -> bool,
) {
    static LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    if !ImageVolumeRecord::all(state_dir).iter().any(|it| !it.is_left && is_gone(it.replica)) {
        return;
    }
    let _guard = LOCK.lock().await;
    for mut record in ImageVolumeRecord::all(state_dir)
        .into_iter()
        .filter(|it| !it.is_left && is_gone(it.replica))
    {
        let outcome = async { leave(&images.docker()?, state_dir, &record).await }.await;
        (record.is_left, record.problem) =
            (outcome.is_ok(), outcome.err().map(|error| format!("{error:#}")));
        record.save(state_dir).unwrap_or_else(|error| tracing::error!("{error:#}"));
    }
}

/// Forgets those that have been purged, or were empty.
pub fn list(state_dir: &Path) -> Vec<ImageVolume> {
    let mut all = Vec::new();
    for record in ImageVolumeRecord::all(state_dir) {
        let (replica, is_left) = (record.replica, record.is_left);
        let unreadable = |at| {
            (!is_left && !nix::unistd::geteuid().is_root()).then(|| {
                format!(
                    "only an agent that is root can move what {}/{} has in {at} out of Docker",
                    record.service, record.slot
                )
            })
        };
        let own = record.volumes.keys().filter_map(|at| {
            Some(ImageVolume {
                replica,
                at: at.clone(),
                kept_as: record.kept_as(at).ok()?,
                is_left,
                problem: record.problem.clone().or_else(|| unreadable(at)),
            })
        });
        let own: Vec<_> = own
            .filter(|it| !is_left || volumes::folder_of(state_dir, &it.kept_as).exists())
            .collect();
        if own.is_empty() {
            let _ = fs::remove_file(ImageVolumeRecord::file(state_dir, replica, record.turn));
        }
        all.extend(own);
    }
    all
}

pub async fn pin_or_warn(dir: &Path) {
    if let Err(error) = pin(dir).await {
        tracing::warn!("cannot look for volumes of the container in {}: {error:#}", dir.display());
    }
}

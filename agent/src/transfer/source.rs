//! Lets the one node that has a grant read a slot's volumes.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::SystemTime;

use actix_web::web::Payload;
use anyhow::Context;
use futures_util::StreamExt;
use shared::base::ids::{NodeId, VolumeName};
use shared::spec::volume::SlotId;
use shared::wire::copy::{
    InstantRequest, Offer, OfferedInstant, PassRequest, Purpose, ReadGrant, ReadQuery, StoredVolume,
};
use shared::wire::replica::WantedSet;
use shared::wire::{Problem, ProblemCode};
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdout, Command};

use super::instants::{Instants, live_folder};
use super::{ORDER_PATIENCE, stamps};
use crate::keeper::ProcessGroup;
use crate::storage::trees::FolderLock;
use crate::storage::{blocking, btrfs, cannot_store, rsync};
use crate::wanted::WantedReceiver;

type Asker<'a> = (NodeId, Purpose, &'a SlotId);

fn grant_in<'a>(set: &'a Option<Arc<WantedSet>>, asker: Asker) -> Option<&'a ReadGrant> {
    set.as_ref()?.grants.iter().find(|it| (it.reader, it.purpose, &it.data.slot) == asker)
}

async fn grant_for(wanted: &mut WantedReceiver, asker: Asker<'_>) -> Result<ReadGrant, Problem> {
    let granted = wanted.wait_for(|set| grant_in(set, asker).is_some());
    let set = tokio::time::timeout(ORDER_PATIENCE, granted).await.ok().and_then(Result::ok);
    set.and_then(|set| grant_in(&set, asker).cloned()).ok_or_else(|| {
        Problem::new(ProblemCode::Forbidden, "the source has no grant for this copy")
    })
}

fn volume_in(grant: &ReadGrant, name: &VolumeName) -> Result<StoredVolume, Problem> {
    let volume = grant.data.volumes.get(name).cloned();
    volume
        .ok_or_else(|| Problem::new(ProblemCode::Forbidden, format_args!("the grant lacks {name}")))
}

/// A move needs no freeze: its last pass is made once the replica has stopped.
pub async fn begin_pass(
    state_dir: PathBuf,
    mut wanted: WantedReceiver,
    reader: NodeId,
    PassRequest { volume: id, pass, received }: PassRequest,
) -> Result<Offer, Problem> {
    let grant = grant_for(&mut wanted, (reader, Purpose::Move, &id.slot_id())).await?;
    let volume = volume_in(&grant, &id.name)?;
    blocking(move || {
        let live = live_folder(&state_dir, &volume)?;
        let Some(received) = received.filter(|_| btrfs::has_whole_snapshots(&live)) else {
            return Ok(Offer::Files(stamps::survey(&live, pass, SystemTime::now())?));
        };
        let instants = Instants::of(&state_dir, &grant.data.slot);
        let (instant, lock) = instants.begin(Purpose::Move)?;
        Instants::snapshot(&live, &id.name, &volume, &lock.dir)?;
        let parent = instants.find_parent(&received, &id.name, &volume).map(|(id, _)| id);
        Ok(Offer::Snapshot { instant, parent })
    })
    .await
}

pub async fn take_instant(
    state_dir: PathBuf,
    mut wanted: WantedReceiver,
    reader: NodeId,
    InstantRequest { slot, standby, received }: InstantRequest,
) -> Result<OfferedInstant, Problem> {
    let purpose = Purpose::Standby(standby);
    let ReadGrant { data, .. } = grant_for(&mut wanted, (reader, purpose, &slot)).await?;
    blocking(move || {
        let instants = Instants::of(&state_dir, &slot);
        instants.remove_others(purpose, &received.clone().unwrap_or_default())?;
        let instant = instants.take(&data, purpose, &wanted, received.is_none())?;
        let offers = instant.volumes.into_iter().zip(data.volumes.values()).map(
            |((name, taken), volume)| {
                let offer = match received.as_ref().filter(|_| taken.is_snapshot) {
                    None => Offer::Files(taken.survey),
                    Some(received) => Offer::Snapshot {
                        instant: instant.id,
                        parent: instants.find_parent(received, &name, volume).map(|(id, _)| id),
                    },
                };
                (name, offer)
            },
        );
        Ok(OfferedInstant { id: instant.id, at: instant.at, volumes: offers.collect() })
    })
    .await
}

/// With the locks that keep what it reads from being removed.
fn sender(
    state_dir: &Path,
    query: &ReadQuery,
    volume: &StoredVolume,
) -> anyhow::Result<(Command, Vec<FolderLock>)> {
    let (instants, name, mut locks) =
        (Instants::of(state_dir, &query.volume.slot_id()), &query.volume.name, Vec::new());
    let mut hold = |dir: Option<PathBuf>| {
        let lock = dir
            .and_then(|it| FolderLock::share(&it))
            .context("the source no longer has that instant")?;
        locks.push(lock.clone());
        anyhow::Ok(lock.dir.join(name.as_str()))
    };
    let folder = match query.instant {
        None if query.purpose == Purpose::Move => live_folder(state_dir, volume)?,
        id => hold(id.map(|id| instants.dir_of(query.purpose, id)))?,
    };
    let command = if let Some(abilities) = &query.abilities {
        let mut command = rsync::command();
        command
            .args(["--server", "--sender", &format!("-e{abilities}"), ".", "./"])
            .current_dir(folder);
        command
    } else {
        let mut command = Command::from(btrfs::command());
        command.args(["--quiet", "send"]);
        if let Some(parent) = query.parent {
            command.arg("-p").arg(hold(
                instants.find_parent(&[parent].into(), name, volume).map(|(_, dir)| dir),
            )?);
        }
        command.arg(folder);
        command
    };
    Ok((command, locks))
}

/// For rsync, `body` and the output that is returned are its own protocol, in both directions at once.
pub async fn send(
    state_dir: PathBuf,
    mut wanted: WantedReceiver,
    reader: NodeId,
    query: ReadQuery,
    mut body: Payload,
) -> Result<ChildStdout, Problem> {
    let (purpose, slot) = (query.purpose, query.volume.slot_id());
    let volume =
        volume_in(&grant_for(&mut wanted, (reader, purpose, &slot)).await?, &query.volume.name)?;
    let mut abilities = query.abilities.iter().flat_map(|it| it.bytes());
    if !abilities.all(|byte| byte.is_ascii_alphanumeric() || byte == b'.') {
        return Err(Problem::new(ProblemCode::BadRequest, "`abilities` is not as rsync writes it"));
    }
    let (mut command, locks) = blocking(move || sender(&state_dir, &query, &volume)).await?;
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(cannot_store)?;
    let pipes = child.stdin.take().zip(child.stdout.take());
    let (mut input, output) = pipes.ok_or_else(|| cannot_store("the sender has no pipes"))?;
    actix_web::rt::spawn(async move {
        let _held = (ProcessGroup(child.id()), locks);
        let feed = async {
            while let Some(Ok(bytes)) = body.next().await
                && input.write_all(&bytes).await.is_ok()
            {}
            drop(input);
            std::future::pending().await
        };
        tokio::select! {
            _ = child.wait() => {}
            () = feed => {}
            _ = wanted.wait_for(|set| grant_in(set, (reader, purpose, &slot)).is_none()) => {}
        }
    });
    Ok(output)
}

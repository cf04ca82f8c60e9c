//! Brings this node's copy of a volume up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, MutexGuard, PoisonError};

use actix_web::web;
use anyhow::Context;
use shared::spec::volume::VolumeId;
use shared::wire::replica::WantedSet;
use shared::wire::workload::{Copied, CopyOrder, Pass, Source, Stamp, StampsQuery};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::Mutex;
use transport::client::UNTIMED;
use transport::routes::agent::GetStamps;

use super::{client_of, rsync_shim, stamps};
use crate::storage::rsync::Comparison;
use crate::storage::{rsync, volumes};
use crate::wanted::WantedReceiver;

/// Passes over one copy go in the order of their arrival, so that one which was given up never follows the last.
fn turn_of(copy: &VolumeId) -> Arc<Mutex<()>> {
    static TURNS: std::sync::Mutex<BTreeMap<VolumeId, Arc<Mutex<()>>>> =
        std::sync::Mutex::new(BTreeMap::new());
    let mut turns = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    turns.retain(|_, turn| Arc::strong_count(turn) > 1);
    turns.entry(copy.clone()).or_default().clone()
}

/// rsync is given the lock, and so holds it also if it outlives its agent.
fn create_and_lock(state_dir: &Path, copy: &VolumeId) -> anyhow::Result<(File, PathBuf)> {
    let folder = volumes::create(state_dir, copy)?;
    let lock = File::open(&folder).and_then(|file| file.lock().map(|()| file));
    Ok((lock.with_context(|| format!("cannot lock {}", folder.display()))?, folder))
}

/// Of each unfinished copy's source, from before the first file was copied. They are not stored: an
/// agent that has restarted cannot tell how its copy has fared, and compares all content.
fn first_stamps() -> MutexGuard<'static, BTreeMap<VolumeId, Arc<BTreeSet<Stamp>>>> {
    static ALL: std::sync::Mutex<BTreeMap<VolumeId, Arc<BTreeSet<Stamp>>>> =
        std::sync::Mutex::new(BTreeMap::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy is right without them, so a source that gives none is no failure.
async fn ask_for_stamps(state_dir: &Path, order: &CopyOrder) -> Option<Vec<Stamp>> {
    let Source::Node { node, address, volume } = &order.source else { return None };
    let request = GetStamps::request(&StampsQuery { volume: volume.clone(), pass: order.pass });
    let client = client_of(state_dir, *node, *address).ok()?;
    let answer = client.execute(request.timeout(UNTIMED)).await;
    answer.inspect_err(|why| tracing::warn!("no stamps for {volume}: {why}")).ok()?
}

/// Makes the copy ready for the quickest comparison that is sure.
async fn prepare(
    state_dir: &Path,
    folder: &Path,
    lock: &File,
    order: &CopyOrder,
) -> io::Result<Comparison> {
    if order.pass == Pass::First {
        if folder.read_dir()?.next().is_none() {
            first_stamps().remove(&order.copy);
            if let Some(stamps) = ask_for_stamps(state_dir, order).await {
                first_stamps().insert(order.copy.clone(), Arc::new(stamps.into_iter().collect()));
            }
        }
        return Ok(Comparison::SizeAndTime);
    }
    let first = first_stamps().get(&order.copy).cloned();
    if let Some(first) = first
        && let Some(last) = ask_for_stamps(state_dir, order).await
    {
        let (folder, lock) = (folder.to_owned(), lock.try_clone()?);
        let marked = web::block(move || {
            // It goes on if the pass is given up.
            let _lock = lock;
            stamps::mark_changed(&folder, &first, &last)
        });
        marked.await.map_err(io::Error::other)??;
        return Ok(Comparison::SizeAndTime);
    }
    Ok(Comparison::Content)
}

pub async fn copy(
    state_dir: &Path,
    mut wanted: WantedReceiver,
    order: CopyOrder,
) -> Result<Copied, Problem> {
    let _turn = turn_of(&order.copy).lock_owned().await;
    let admit = |set: &Option<Arc<WantedSet>>| {
        let set = set
            .as_ref()
            .ok_or_else(|| Problem::new(ProblemCode::Unavailable, "the node has no orders yet"))?;
        set.admit_copy(&order.copy, order.epoch)
    };
    admit(&wanted.borrow())?;
    // Those of copies that were called off, and have been deleted.
    first_stamps().retain(|copy, _| volumes::folder_of(state_dir, copy).exists());

    let work = async {
        let (dir, id) = (state_dir.to_owned(), order.copy.clone());
        let prepared = web::block(move || create_and_lock(&dir, &id)).await;
        let (lock, folder) = prepared.map_err(Into::into).flatten().map_err(rsync::cannot_store)?;
        let mut command = rsync::command();
        match &order.source {
            Source::Folder(path) if !Path::new(path.as_str()).is_dir() => {
                return Err(Problem::new(
                    ProblemCode::NotFound,
                    format_args!("the host has no folder {path}"),
                ));
            }
            Source::Folder(path) if folder.starts_with(path.as_str()) => {
                return Err(Problem::new(
                    ProblemCode::BadRequest,
                    format_args!("{path} holds the agent's own volumes"),
                ));
            }
            Source::Folder(path) => command.arg(format!("{path}/")),
            Source::Node { .. } => rsync_shim::set_source(&mut command, state_dir, &order.source),
        };
        let comparison =
            prepare(state_dir, &folder, &lock, &order).await.map_err(rsync::cannot_store)?;
        command.stdin(lock);
        let copied = rsync::copy(command, &folder, order.pass, comparison).await?;
        if order.pass == Pass::Last {
            first_stamps().remove(&order.copy);
        }
        Ok(copied)
    };
    tokio::select! {
        copied = work => copied,
        _ = wanted.wait_for(|set| admit(set).is_err()) => {
            Err(Problem::new(ProblemCode::Conflict, "the copy was called off"))
        }
    }
}

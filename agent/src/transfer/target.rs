//! Brings this node's copy of a volume up to date.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};

use actix_web::web;
use anyhow::Context;
use shared::spec::volume::VolumeId;
use shared::wire::replica::WantedSet;
use shared::wire::workload::{Copied, CopyOrder, Source};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::Mutex;

use super::rsync_shim;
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
        command.stdin(lock);
        rsync::copy(command, &folder, order.pass).await
    };
    tokio::select! {
        copied = work => copied,
        _ = wanted.wait_for(|set| admit(set).is_err()) => {
            Err(Problem::new(ProblemCode::Conflict, "the copy was called off"))
        }
    }
}

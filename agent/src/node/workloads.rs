//! What runs on a node, whether or not its agent does.

use std::path::{Path, PathBuf};

use crate::keeper::{self, Kept};
use crate::layout::{master_dir, proxy_dir, replicas_dir};
use crate::runtime;

fn replica_dirs(state_dir: &Path) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(replicas_dir(state_dir)).into_iter().flatten().flatten().map(|it| it.path())
}

pub fn proxy_is_running(state_dir: &Path) -> bool {
    keeper::runs_in(&master_dir(&proxy_dir(state_dir)))
}

pub fn runs_replicas(state_dir: &Path) -> bool {
    replica_dirs(state_dir).any(|dir| keeper::runs_in(&dir))
}

/// Stops HAProxy, every replica and the mesh of a node whose agent is not running, and waits until they are gone.
pub async fn stop_workloads(state_dir: &Path) {
    let dirs = replica_dirs(state_dir).chain([master_dir(&proxy_dir(state_dir))]);
    // One at a time, so that a failure under one does not hide the other's.
    let mut strays = keeper::strays(&[&replicas_dir(state_dir)]).unwrap_or_default();
    strays.extend(keeper::strays(&[&proxy_dir(state_dir)]).unwrap_or_default());
    futures_util::future::join_all(dirs.map(async |dir| {
        if let Some(kept) = Kept::find(&dir).await.or(strays.get(&dir).cloned()) {
            kept.terminate();
            kept.ended().await;
        }
        runtime::collect(&dir).await;
    }))
    .await;
    crate::mesh::remove(&crate::layout::mesh_dir(state_dir)).await;
}

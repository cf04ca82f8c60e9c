//! The folders in an agent's state folder that several of its parts use.

use std::path::{Path, PathBuf};

use shared::base::ids::ReplicaId;

pub fn replicas_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("replicas")
}

/// The replica shares it with its keeper.
pub fn replica_dir(state_dir: &Path, id: ReplicaId) -> PathBuf {
    replicas_dir(state_dir).join(id.to_string())
}

pub fn proxy_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("proxy")
}

/// That of the keeper of HAProxy's master process.
pub fn master_dir(proxy_dir: &Path) -> PathBuf {
    proxy_dir.join("haproxy")
}

/// It has the node's WireGuard key, and is that of the keeper of `wireguard-go`.
pub fn mesh_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("mesh")
}

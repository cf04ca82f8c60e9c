//! What is stored of the last worker that was seen, for the next agent.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::wire::proxy::WorkerId;

use super::tunables::Tunables;

/// The name is part of the stored format.
const RECORD_FILE: &str = "lineage.json";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub(super) worker: Option<WorkerId>,
    pub(super) master: Option<u32>,
    pub(super) running: Option<Digest>,
    pub(super) listeners: BTreeSet<SocketAddr>,
    pub(super) reload_count: u64,
    /// As that worker began.
    pub(super) tunables: Option<Tunables>,
}

impl WorkerRecord {
    pub(super) fn load(dir: &Path) -> Self {
        disk::load(&dir.join(RECORD_FILE)).ok().flatten().unwrap_or_default()
    }

    pub(super) fn save(&self, dir: &Path) {
        if let Err(error) = disk::save(&dir.join(RECORD_FILE), self, Survives::PowerLoss) {
            tracing::warn!("{error:#}");
        }
    }
}

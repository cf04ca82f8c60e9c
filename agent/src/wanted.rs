//! The wanted set in force: on disk, and for the tasks that follow it.

use std::path::Path;
use std::sync::Arc;

use files::ballast;
use files::disk::{self, Survives};
use shared::wire::replica::WantedSet;
use tokio::sync::watch;

const WANTED_FILE: &str = "wanted.json";

/// `None` until the node has had a set.
pub type WantedSender = watch::Sender<Option<Arc<WantedSet>>>;
pub type WantedReceiver = watch::Receiver<Option<Arc<WantedSet>>>;

pub fn stored_wanted_set(state_dir: &Path) -> anyhow::Result<Option<WantedSet>> {
    disk::load(&state_dir.join(WANTED_FILE))
}

pub fn store_wanted_set(state_dir: &Path, set: &WantedSet) -> anyhow::Result<()> {
    ballast::make_room(state_dir);
    disk::save(&state_dir.join(WANTED_FILE), set, Survives::PowerLoss)
}

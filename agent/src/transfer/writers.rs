//! The replicas and runs that may write to a slot's volumes. All of this blocks.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use shared::base::units::Period;
use shared::wire::copy::SlotData;

use crate::keeper::{self, Freeze, Launch};
use crate::layout::{replica_dir, replicas_dir};
use crate::runtime::docker::container::{Handle, RunningContainer};
use crate::runtime::exec_shim;
use crate::storage::trees;
use crate::wanted::WantedReceiver;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Writer {
    dir: PathBuf,
    keeper: u32,
    container: Option<String>,
    /// Of the commands that run within a replica which is a process.
    shims: Vec<u32>,
}

impl Writer {
    /// Also those that are being stopped, and so are no longer wanted.
    pub fn all(state_dir: &Path, wanted: &WantedReceiver, data: &SlotData) -> Vec<Self> {
        let is_own = |id: &_| data.volumes.values().any(|it| it.stored_as == *id);
        // The launches of the first release name no volumes.
        let set = wanted.borrow().clone();
        let ordered = set.iter().flat_map(|it| &it.replicas);
        let ordered = ordered.filter(|it| it.stored_volumes().any(|(it, _)| is_own(&it.stored_as)));
        let ordered: Vec<_> = ordered.map(|it| replica_dir(state_dir, it.id)).collect();
        let shims: Vec<_> = keeper::running(exec_shim::COMMAND).collect();
        let writer = |dir: PathBuf| {
            let keeper = files::disk::lock_holder(&dir)?;
            let writes = ordered.contains(&dir)
                || Launch::in_folder(&dir).is_ok_and(|it| it.volumes.iter().any(is_own));
            writes.then(|| Self {
                container: RunningContainer::in_folder(&dir).map(|it| it.id),
                keeper,
                shims: shims
                    .iter()
                    .filter(|it| it.1 == dir && Handle::in_folder(&dir).is_none())
                    .map(|it| it.0)
                    .collect(),
                dir,
            })
        };
        let mut all: Vec<_> = trees::entries(&replicas_dir(state_dir)).filter_map(writer).collect();
        all.sort();
        all
    }

    pub fn freeze(&self, limit: Period) -> anyhow::Result<Freeze> {
        let is_unknown = self.container.is_none() && Handle::in_folder(&self.dir).is_some();
        ensure!(!is_unknown, "its container is starting");
        Freeze::begin(&self.dir, self.container.clone(), self.shims.clone(), limit)
    }
}

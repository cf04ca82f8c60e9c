//! Where the fleet's records are kept.

mod etcd;
mod opening;
mod sqlite;

use std::path::Path;

pub use etcd::{EtcdStore, Term};
pub use opening::{Opened, open, open_whole, set_aside};
pub use sqlite::{FORMAT, Sqlite};
use state::fleet::{Fleet, Write};
use state::records::{Key, Record};

/// Every record as of one commit. Reading it delays no later one.
pub trait Snapshot: Send {
    /// Gives each record's JSON.
    fn for_each(
        self: Box<Self>,
        take: &mut dyn FnMut(&str) -> anyhow::Result<()>,
    ) -> anyhow::Result<()>;
}

pub trait Store: Send {
    /// Every record but the plans of operations.
    fn load(&mut self) -> anyhow::Result<Vec<Record>>;

    fn get(&mut self, key: &Key) -> anyhow::Result<Option<Record>>;

    fn snapshot(&mut self) -> anyhow::Result<Box<dyn Snapshot>>;

    /// All or nothing, and on disk before it returns. After an error it is nothing, unless the
    /// store's lease has ended: then only the next leader will know.
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()>;

    /// Drops what it still has of records that were replaced or deleted.
    fn forget_history(&mut self) -> anyhow::Result<()>;

    /// Takes it to this version's format, which earlier ones refuse. Until then it keeps the one it has.
    fn raise_format(&mut self) -> anyhow::Result<()>;
}

/// Unless an upgrade may yet put the version before back. `fleet` is what the store holds.
pub fn raise_format_when_due(
    store: &mut dyn Store,
    fleet: &Fleet,
    state_dir: &Path,
) -> anyhow::Result<()> {
    // The operation has given up on putting this host back, and its installer has not.
    let is_stranded =
        || fleet.has_last_upgrade_failed() && files::installer::has_way_back(state_dir);
    if fleet.may_go_back() || is_stranded() { Ok(()) } else { store.raise_format() }
}

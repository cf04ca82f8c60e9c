//! Where the fleet's records are kept.

mod sqlite;

use planner::fleet::{Key, Record, Write};
pub use sqlite::Sqlite;

pub trait Store: Send {
    /// Every record but the plans of operations.
    fn load(&mut self) -> anyhow::Result<Vec<Record>>;

    fn get(&mut self, key: &Key) -> anyhow::Result<Option<Record>>;

    /// All or nothing, and on disk before it returns.
    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()>;
}

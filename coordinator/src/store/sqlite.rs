//! The default store: one SQLite file, in WAL mode with a full sync at each commit.

use std::path::Path;

use anyhow::{Context, ensure};
use planner::fleet::{Key, Record, Write};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use rusqlite_migration::{M, Migrations};

use super::Store;

/// Append only: a store's `user_version` is the number of these that it has had.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/001-records.sql"))];

pub struct Sqlite(Connection);

impl Sqlite {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || -> anyhow::Result<Self> {
            let mut connection = Connection::open(path)?;
            let version: u32 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(
                version as usize <= MIGRATIONS.len(),
                "it has format {version}, from a newer Tidewall; this one reads up to {}",
                MIGRATIONS.len()
            );
            connection.pragma_update(None, "journal_mode", "WAL")?;
            connection.pragma_update(None, "synchronous", "FULL")?;
            Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
            Ok(Self(connection))
        };
        open().with_context(|| format!("cannot open the store {}", path.display()))
    }
}

fn decode(kind: &str, name: &str, value: &str) -> anyhow::Result<Record> {
    serde_json::from_str(value)
        .with_context(|| format!("the stored {kind} record {name:?} is damaged"))
}

impl Store for Sqlite {
    fn load(&mut self) -> anyhow::Result<Vec<Record>> {
        let mut query =
            self.0.prepare("SELECT kind, name, value FROM records WHERE kind <> 'plan'")?;
        let rows = query.query_and_then([], |row| {
            decode(row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_str()?, row.get_ref(2)?.as_str()?)
        })?;
        rows.collect()
    }

    fn get(&mut self, key: &Key) -> anyhow::Result<Option<Record>> {
        let (kind, name) = key.parts();
        let sql = "SELECT value FROM records WHERE kind = ?1 AND name = ?2";
        let value: Option<String> =
            self.0.query_row(sql, (kind, &name), |row| row.get(0)).optional()?;
        value.map(|value| decode(kind, &name, &value)).transpose()
    }

    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        {
            let mut put = transaction.prepare_cached(
                "INSERT INTO records VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3",
            )?;
            let mut delete =
                transaction.prepare_cached("DELETE FROM records WHERE kind = ?1 AND name = ?2")?;
            for (key, record) in writes {
                let (kind, name) = key.parts();
                match record {
                    Some(record) => put.execute((kind, name, serde_json::to_string(record)?))?,
                    None => delete.execute((kind, name))?,
                };
            }
        }
        Ok(transaction.commit()?)
    }
}

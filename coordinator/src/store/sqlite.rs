//! The default store: one SQLite file, in WAL mode with a full sync at each commit.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, TransactionBehavior};
use rusqlite_migration::{M, Migrations};
use state::fleet::Write;
use state::records::{Key, Record};

use super::opening::Damage;
use super::{Snapshot, Store};

/// Append only: a store's `user_version` is the number of these that it has had.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/001-records.sql"))];

pub const FORMAT: u32 = MIGRATIONS.len() as u32;
/// What the write-ahead log shrinks back to after a large commit.
const LOG_BYTES: u32 = 4 << 20;
const BATCH: usize = 256;

pub struct Sqlite(Connection, PathBuf);

impl Sqlite {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || -> anyhow::Result<Self> {
            let has_log = path.with_extension("db-wal").exists();
            let mut connection = Connection::open(path)?;
            // Closing would fold the log into the file, and a store that is refused must not change.
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
            let version: u32 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(
                version <= FORMAT,
                "it has format {version}, from a newer Tidewall; this one reads up to {FORMAT}"
            );
            connection.pragma_update(None, "journal_mode", "WAL")?;
            connection.pragma_update(None, "journal_size_limit", LOG_BYTES)?;
            connection.pragma_update(None, "synchronous", "FULL")?;
            Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
            Ok(Self(connection, path.to_owned()))
        };
        open().with_context(|| format!("cannot open the store {}", path.display()))
    }

    pub(super) fn verify(&self) -> anyhow::Result<()> {
        let verdict: String = self.0.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        ensure!(verdict == "ok", Damage(verdict.replace('\n', " ")));
        Ok(())
    }

    /// The records that can be read, up to the first page that cannot.
    pub(super) fn salvage(&self) -> Vec<Record> {
        let read = || -> rusqlite::Result<Vec<Record>> {
            let mut query = self.0.prepare("SELECT value FROM records WHERE kind <> 'plan'")?;
            let rows = query.query_map([], |row| Ok(row.get::<_, String>(0).ok()))?;
            let values = rows.map_while(Result::ok).flatten();
            Ok(values.filter_map(|value| serde_json::from_str(&value).ok()).collect())
        };
        read().unwrap_or_default()
    }
}

fn decode(kind: &str, name: &str, value: &[u8]) -> anyhow::Result<Record> {
    let damage = |why| Damage(format!("the stored {kind} record {name:?} cannot be read: {why}"));
    Ok(serde_json::from_slice(value).map_err(damage)?)
}

struct ReadTransaction(Connection);

impl Snapshot for ReadTransaction {
    fn for_each(
        self: Box<Self>,
        take: &mut dyn FnMut(&str) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut query = self.0.prepare("SELECT value FROM records")?;
        let mut rows = query.query_and_then([], |row| take(row.get_ref(0)?.as_str()?))?;
        rows.try_for_each(|taken| taken)
    }
}

impl Store for Sqlite {
    fn load(&mut self) -> anyhow::Result<Vec<Record>> {
        let mut query =
            self.0.prepare("SELECT kind, name, value FROM records WHERE kind <> 'plan'")?;
        let rows = query.query_and_then([], |row| {
            let bytes = |column| anyhow::Ok(row.get_ref(column)?.as_bytes().unwrap_or_default());
            decode(
                &String::from_utf8_lossy(bytes(0)?),
                &String::from_utf8_lossy(bytes(1)?),
                bytes(2)?,
            )
        })?;
        rows.collect()
    }

    fn get(&mut self, key: &Key) -> anyhow::Result<Option<Record>> {
        let (kind, name) = key.parts();
        let sql = "SELECT value FROM records WHERE kind = ?1 AND name = ?2";
        let value: Option<String> =
            self.0.query_row(sql, (kind, &name), |row| row.get(0)).optional()?;
        value.map(|value| decode(kind, &name, value.as_bytes())).transpose()
    }

    fn snapshot(&mut self) -> anyhow::Result<Box<dyn Snapshot>> {
        let connection = Connection::open_with_flags(&self.1, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.execute_batch("BEGIN")?;
        // The first read fixes what the transaction sees.
        connection.query_row("SELECT EXISTS (SELECT 1 FROM records)", [], |_| Ok(()))?;
        Ok(Box::new(ReadTransaction(connection)))
    }

    fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        let is_full = |error: &anyhow::Error| {
            let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
            code == Some(ErrorCode::DiskFull)
        };
        let mut committed = self.write(writes);
        while committed.as_ref().is_err_and(is_full)
            && self.1.parent().is_some_and(files::ballast::shed)
        {
            // Once it is folded in, the log is written over from its start, which takes no new room.
            let _ = self.0.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
            committed = self.write(writes);
        }
        committed
    }
}

impl Sqlite {
    fn write(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        {
            let mut put = transaction.prepare_cached(
                "INSERT INTO records VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3",
            )?;
            let mut delete =
                transaction.prepare_cached("DELETE FROM records WHERE kind = ?1 AND name = ?2")?;
            for_each_encoded(writes, |(key, _), value| {
                let (kind, name) = key.parts();
                match value {
                    Some(value) => put.execute((kind, name, value))?,
                    None => delete.execute((kind, name))?,
                };
                Ok(())
            })?;
        }
        Ok(transaction.commit()?)
    }
}

/// A large commit is encoded on another thread, a few batches ahead of `take`.
fn for_each_encoded(
    writes: &[Write],
    mut take: impl FnMut(&Write, Option<String>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let encode = |(_, record): &Write| record.as_ref().map(serde_json::to_string).transpose();
    if writes.len() <= BATCH {
        return writes.iter().try_for_each(|write| take(write, encode(write)?));
    }
    std::thread::scope(|scope| {
        let (sender, encoded) = std::sync::mpsc::sync_channel(4);
        std::thread::Builder::new().spawn_scoped(scope, move || {
            let send = |batch: &[Write]| sender.send(batch.iter().map(encode).collect::<Vec<_>>());
            // It fails only once `take` has.
            let _ = writes.chunks(BATCH).try_for_each(send);
        })?;
        let mut pairs = writes.iter().zip(encoded.into_iter().flatten());
        pairs.try_for_each(|(write, value)| take(write, value?))
    })
}

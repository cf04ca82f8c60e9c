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

/// Append only: a store's `user_version` is the number of these that it has had. While an upgrade runs,
/// the store lacks the new ones, so the queries below must work without those too.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/001-records.sql"))];

pub const FORMAT: u32 = MIGRATIONS.len() as u32;
/// What the write-ahead log shrinks back to after a large commit.
const LOG_BYTES: u32 = 4 << 20;
const BATCH: usize = 256;

/// The last has every migration, until the store has had them.
pub struct Sqlite(Connection, PathBuf, Option<Migrations<'static>>);

impl Sqlite {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Self::open_with(path, MIGRATIONS)
    }

    fn open_with(path: &Path, all: &[M<'static>]) -> anyhow::Result<Self> {
        let latest = all.len() as u32;
        let open = || -> anyhow::Result<Self> {
            let has_log = path.with_extension("db-wal").exists();
            let connection = Connection::open(path)?;
            // Closing would fold the log into the file, and a store that is refused must not change.
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
            let version: u32 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(
                version <= latest,
                "it has format {version}, from a newer Tidewall; this one reads up to {latest}"
            );
            connection.pragma_update(None, "journal_mode", "WAL")?;
            connection.pragma_update(None, "journal_size_limit", LOG_BYTES)?;
            connection.pragma_update(None, "synchronous", "FULL")?;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
            let due = (version < latest).then(|| Migrations::new(all.to_vec()));
            let mut store = Self(connection, path.to_owned(), due);
            if version == 0 {
                store.raise_format()?;
            }
            Ok(store)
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

    fn forget_history(&mut self) -> anyhow::Result<()> {
        self.0.execute_batch("VACUUM")?;
        let is_busy: bool =
            self.0.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
        ensure!(!is_busy, "a backup is reading it");
        Ok(())
    }

    fn raise_format(&mut self) -> anyhow::Result<()> {
        if let Some(migrations) = &self.2 {
            migrations.to_latest(&mut self.0)?;
            self.2 = None;
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shared::base::digest::Digest;
    use shared::base::ids::{FleetId, RequestId};
    use shared::base::units::Timestamp;
    use state::fleet::Fleet;
    use state::records::{Gates, Operation, Previous, Stage, Upgrade};

    use super::*;
    use crate::store::raise_format_when_due;

    fn an_upgrade() -> Operation {
        let upgrade = Upgrade { packages: vec![], hosts: vec![], baseline: Default::default() };
        let operation = json!({
            "id": 1, "request": RequestId::from_bits(1), "mode": "upgrade", "plan_id": Digest::of(""),
            "approver": "", "targets": [], "stage": "rolling", "paused": false, "impact": "none",
            "holds": Gates { upgrade: Some(upgrade), ..Gates::default() },
            "previous": Previous::default(), "started_at": Timestamp::default(),
        });
        serde_json::from_value(operation).unwrap()
    }

    #[test]
    fn a_later_version_migrates_the_store_only_once_its_upgrade_has_ended() {
        let dir = tempfile::tempdir().unwrap();
        let (path, id) = (dir.path().join("fleet.db"), FleetId::from_bits(1));
        let later = [MIGRATIONS, &[M::up("CREATE TABLE more (value TEXT)")]].concat();
        let lead = |store: &mut Sqlite, operation: Operation| {
            let mut fleet = Fleet::open(id, store.load().unwrap());
            fleet.set_operation(operation);
            store.commit(&fleet.uncommitted()).unwrap();
            raise_format_when_due(store, &fleet, &dir.path().join("coordinator")).unwrap();
        };
        lead(&mut Sqlite::open(&path).unwrap(), an_upgrade());

        let mut newer = Sqlite::open_with(&path, &later).unwrap();
        lead(&mut newer, an_upgrade().at(Stage::Closing, Timestamp::default()));
        assert_eq!(Sqlite::open(&path).unwrap().load().unwrap(), newer.load().unwrap());

        // Its roll-back has ended, and this host's installer still tries.
        std::fs::create_dir(dir.path().join("upgrade")).unwrap();
        std::fs::write(dir.path().join("upgrade/state"), "1-1 putting_back\n").unwrap();
        let failure = Some(shared::api::status::Failure::because("it was aborted"));
        lead(
            &mut newer,
            Operation { failure, ..an_upgrade().at(Stage::Ended, Timestamp::default()) },
        );
        Sqlite::open(&path).unwrap();

        lead(&mut newer, an_upgrade().at(Stage::Ended, Timestamp::default()));
        newer.0.execute("INSERT INTO more VALUES ('')", []).unwrap();
        let refusal = format!("{:#}", Sqlite::open(&path).err().unwrap());
        assert!(refusal.contains("from a newer Tidewall"), "{refusal}");
    }
}

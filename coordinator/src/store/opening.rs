//! Opens the store at a start, whatever has become of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use rusqlite::ErrorCode;
use shared::base::units::Timestamp;
use state::records::Record;

use super::{Sqlite, Store};

/// A stored record that is not what was written, or a file that SQLite finds inconsistent.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Damage(pub String);

pub struct Opened {
    pub store: Box<dyn Store>,
    pub records: Vec<Record>,
    /// What was wrong with the store that has been set aside.
    pub damage: Option<String>,
}

fn is_damage(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let code = cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        cause.is::<Damage>()
            || matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
    })
}

/// A damaged store is an error, and is left as it is.
pub fn open_whole(path: &Path) -> anyhow::Result<Opened> {
    let mut store = Sqlite::open(path)?;
    store.verify()?;
    Ok(Opened { records: store.load()?, store: Box::new(store), damage: None })
}

/// Moves its files to a folder `LABEL-TIME` beside it, which is made only if there are any.
pub fn set_aside(path: &Path, label: &str) -> anyhow::Result<PathBuf> {
    let aside = path.with_file_name(format!("{label}-{}", Timestamp::from(SystemTime::now())));
    // The log first: left behind, it would be taken for the next store's.
    let names = ["-wal", "-shm", ""]
        .map(|suffix| format!("{}{suffix}", path.file_name().unwrap_or_default().display()));
    for name in names.iter().filter(|name| path.with_file_name(name).exists()) {
        files::disk::create_private_dir(&aside)?;
        match fs::rename(path.with_file_name(name), aside.join(name)) {
            // Closing the store deletes its log.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            moved => moved.with_context(|| format!("cannot move {name} to {}", aside.display()))?,
        }
    }
    Ok(aside)
}

/// A damaged store is set aside, and a new one begins with the records that can still be read.
pub fn open(path: &Path) -> anyhow::Result<Opened> {
    let error = match open_whole(path) {
        Err(error) if is_damage(&error) => error,
        other => return other,
    };
    let mut records = Sqlite::open(path).map(|store| store.salvage()).unwrap_or_default();
    // Without the counters, new records would take the numbers of these.
    if !records.iter().any(|record| matches!(record, Record::Counters(_))) {
        records.clear();
    }
    let aside = set_aside(path, "damaged")
        .with_context(|| format!("{error:#}; and it cannot be set aside"))?;
    tracing::error!("{error:#}; it is now in {}", aside.display());
    let damage = Some(format!("{}; it is kept in {}", error.root_cause(), aside.display()));
    Ok(Opened { store: Box::new(Sqlite::open(path)?), records, damage })
}

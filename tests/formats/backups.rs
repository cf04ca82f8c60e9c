//! Backups, restored by the real command.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;

use coordinator::store::Sqlite;
use files::envelope::{Decrypting, MAGIC};
use kit::Scratch;
use serde_json::Value;
use state::records::{Key, Record};

use crate::whole::assert_whole;
use crate::{BINARY, sample, secrets, stores};

const PASSPHRASE: &str = "sample passphrase";

/// `content` is the backup as a tar stream.
fn restore(name: &str, content: impl Read) {
    let (scratch, backup) = (Scratch::new(BINARY), sample(name));
    scratch.write("passphrase", PASSPHRASE);
    let flags =
        ["--state-dir", "state", "--passphrase-file", "passphrase", "--keep-tokens", "--yes"];
    scratch.run(&[&["restore", backup.to_str().unwrap()], &flags[..]].concat()).ok();
    let dir = scratch.path("state");
    let records = stores::all_records(&mut Sqlite::open(&dir.join("fleet.db")).unwrap());
    let restored: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();

    let (mut record_count, mut artifact_count) = (0, 0);
    for entry in tar::Archive::new(content).entries().unwrap() {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        match entry.path().unwrap().to_str().unwrap().split_once('/') {
            Some(("keys", name)) => assert_eq!(fs::read(dir.join(name)).unwrap(), bytes),
            Some(("artifacts", name)) => {
                assert_eq!(fs::read(dir.join("blobs").join(name)).unwrap(), bytes);
                artifact_count += 1;
            }
            Some(("records", _)) => {
                for line in str::from_utf8(&bytes).unwrap().lines() {
                    let key = serde_json::from_str::<Record>(line).unwrap().key();
                    assert_whole(
                        format_args!("{key:?}"),
                        &without_hold(line, &key),
                        &restored[&key],
                    );
                    record_count += 1;
                }
            }
            other => assert_eq!(other, None),
        }
    }
    assert!(artifact_count > 0 && record_count > 0);
    secrets::assert_secrets_open(&dir, records);
}

/// A restore puts the fleet on hold, under a new epoch, and notes that in an event.
fn without_hold(record: &str, key: &Key) -> Value {
    let mut record: Value = serde_json::from_str(record).unwrap();
    let (kind, fields): (_, &[_]) = match key {
        Key::Counters => ("counters", &["epoch", "event"]),
        Key::Settings => ("settings", &["hold"]),
        _ => return record,
    };
    record[kind].as_object_mut().unwrap().retain(|field, _| !fields.contains(&field.as_str()));
    record
}

#[test]
fn a_plain_backup_is_restored_whole() {
    restore("plain.backup", File::open(sample("plain.backup")).unwrap());
}

#[test]
fn an_encrypted_backup_is_restored_whole() {
    let bytes = fs::read(sample("encrypted.backup")).unwrap();
    let sealed = bytes.strip_prefix(MAGIC).unwrap();
    restore("encrypted.backup", Decrypting::new(sealed, PASSPHRASE).unwrap());
}

//! The store. Like the real ones, it keeps each record's JSON under its key's kind and name.

use std::collections::BTreeMap;

use shared::base::digest::Digest;
use state::fleet::Write;
use state::records::{Key, Record};

#[derive(Clone, PartialEq)]
struct Row {
    json: String,
    /// Read back from the JSON, once, since promises are checked after every step.
    record: Record,
}

#[derive(Clone, Default, PartialEq)]
pub struct Store {
    rows: BTreeMap<(&'static str, String), Row>,
}

/// Moments are stored in whole milliseconds, so they alone may come back changed.
fn without_moments(record: &Record) -> String {
    let text = format!("{record:?}");
    let mut parts = text.split("Moment(");
    let first = parts.next();
    first.into_iter().chain(parts.filter_map(|part| Some(part.split_once(')')?.1))).collect()
}

impl Store {
    pub fn commit(&mut self, writes: &[Write]) {
        for (key, written) in writes {
            let Some(written) = written else {
                self.rows.remove(&key.parts());
                continue;
            };
            let json = serde_json::to_string(written).unwrap();
            let record: Record = serde_json::from_str(&json).unwrap();
            if record != *written {
                assert_eq!(without_moments(&record), without_moments(written), "JSON loses a part");
            }
            assert_eq!(record.key(), *key, "a record would be loaded under another key");
            self.rows.insert(key.parts(), Row { json, record });
        }
    }

    /// What a new leader starts from: every record but the plans of operations.
    pub fn load(&self) -> Vec<Record> {
        let rows = self.rows.iter().filter(|((kind, _), _)| *kind != "plan");
        rows.map(|(_, row)| serde_json::from_str(&row.json).unwrap()).collect()
    }

    pub fn get(&self, key: &Key) -> Option<&Record> {
        self.rows.get(&key.parts()).map(|row| &row.record)
    }

    /// By the stored keys and JSON, so that no name or order in the Rust types counts.
    pub fn digest(&self) -> Digest {
        let records: Vec<_> = self.rows.iter().map(|(key, row)| (key, &row.record)).collect();
        Digest::of(serde_json::json!(records).to_string())
    }
}

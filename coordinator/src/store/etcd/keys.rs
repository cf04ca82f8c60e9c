//! Where records lie among etcd's keys, and how they are cut to fit its limits.
//!
//! A value at `PATH` is in the keys `PATH#00000`, `PATH#00001`, …

use std::collections::BTreeMap;
use std::fmt::Write as _;

use anyhow::Context;
use bytes::Bytes;
use state::fleet::Write;
use state::records::Key;

use crate::etcd::{Range, TxnOp};

pub const RECORDS: &str = "records/";
/// Apart, since a new leader does not read them.
pub const PLANS: &str = "plans/";
pub const JOURNAL: &str = "journal";

const PART_BYTES: usize = 128 << 10;
/// etcd's default limit is 128, and each transaction also writes the head.
const OPS_IN_TXN: usize = 127;
/// etcd's default limit is 1.5 MiB, which also covers the prefixes and the encoding.
const BYTES_IN_TXN: usize = 1 << 20;

/// Records' JSON by path, or with `None` their deletion.
pub type Changes = BTreeMap<String, Option<Bytes>>;

/// No name holds `#` or a byte below it, so the parts of one value have no other key between them.
pub fn path(key: &Key) -> String {
    let (kind, name) = key.parts();
    let mut path = match key {
        Key::Plan(_) => PLANS.to_owned(),
        _ => format!("{RECORDS}{kind}/"),
    };
    for byte in name.bytes() {
        match byte {
            b'&'..=b'~' => path.push(byte.into()),
            _ => drop(write!(path, "%{byte:02X}")),
        }
    }
    path
}

pub fn path_of_part(key: &str) -> &str {
    key.split_once('#').map_or(key, |(path, _)| path)
}

fn part(path: &str, index: usize) -> String {
    format!("{path}#{index:05}")
}

pub fn parts_of(path: &str) -> Range {
    Range::under(&format!("{path}#"))
}

/// Of two writes to one key, the later counts.
pub fn changes(writes: &[Write]) -> anyhow::Result<Changes> {
    let mut changes = Changes::new();
    for (key, record) in writes {
        let json = record.as_ref().map(serde_json::to_vec).transpose()?;
        changes.insert(path(key), json.map(Bytes::from));
    }
    Ok(changes)
}

/// Writes the value's parts, and deletes those that a longer one has left.
pub fn ops(path: &str, value: Option<&Bytes>) -> Vec<TxnOp> {
    let parts =
        value.into_iter().flat_map(|all| all.chunks(PART_BYTES).map(|it| all.slice_ref(it)));
    let mut ops: Vec<_> =
        parts.enumerate().map(|(at, it)| TxnOp::put(part(path, at), it)).collect();
    ops.push(TxnOp::Delete(Range { from: part(path, ops.len()), ..parts_of(path) }));
    ops
}

/// Each fits one transaction.
pub fn batches(ops: impl IntoIterator<Item = TxnOp>) -> Vec<Vec<TxnOp>> {
    let (mut batches, mut size) = (Vec::<Vec<TxnOp>>::new(), 0);
    for op in ops {
        size += op.size();
        match batches.last_mut().filter(|last| last.len() < OPS_IN_TXN && size <= BYTES_IN_TXN) {
            Some(last) => last.push(op),
            None => {
                size = op.size();
                batches.push(vec![op]);
            }
        }
    }
    batches
}

/// A line for each change: its path, a space, and its JSON if it has any.
pub fn to_journal(changes: &Changes) -> Bytes {
    let mut journal = Vec::new();
    for (path, json) in changes {
        let line = [path.as_bytes(), b" ", json.as_deref().unwrap_or_default(), b"\n"];
        for piece in line {
            journal.extend_from_slice(piece);
        }
    }
    journal.into()
}

pub fn from_journal(journal: &Bytes) -> anyhow::Result<Changes> {
    let change = |line: &str| {
        let (path, json) = line.split_once(' ')?;
        Some((path.into(), (!json.is_empty()).then(|| journal.slice_ref(json.as_bytes()))))
    };
    let text = str::from_utf8(journal).ok().filter(|text| text.ends_with('\n'));
    text.and_then(|text| text.lines().map(change).collect())
        .context("the journal in etcd is damaged")
}

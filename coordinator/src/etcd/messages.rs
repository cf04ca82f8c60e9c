//! etcd's messages as its gateway spells them: bytes in base64, 64-bit numbers as strings, and
//! whatever is zero or false left out.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

fn number<'de, D: Deserializer<'de>>(from: D) -> Result<i64, D::Error> {
    String::deserialize(from)?.parse().map_err(D::Error::custom)
}

fn bytes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(from)?).map_err(D::Error::custom)
}

fn text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(String::from_utf8_lossy(&bytes(from)?).into_owned())
}

fn full_key(prefix: &str, key: &str) -> String {
    BASE64_STANDARD.encode([prefix, key].concat())
}

/// Counts the cluster's writes. A key that does not exist has the default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision(#[serde(deserialize_with = "number")] pub i64);

/// The default is no lease.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseId(#[serde(deserialize_with = "number")] i64);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct KeyValue {
    #[serde(deserialize_with = "text")]
    pub key: String,
    #[serde(deserialize_with = "bytes")]
    pub value: Vec<u8>,
    #[serde(rename = "mod_revision")]
    pub written_at: Revision,
    pub lease: LeaseId,
}

#[derive(Debug, Deserialize)]
pub struct Header {
    pub revision: Revision,
}

#[derive(Debug, Clone)]
pub struct Range {
    pub from: String,
    /// The first key that is left out.
    pub until: String,
    /// The default is the present one.
    pub at: Revision,
    /// With 0, there is none.
    pub limit: usize,
}

impl Range {
    pub fn key(key: &str) -> Self {
        Self { from: key.into(), until: format!("{key}\0"), at: Revision::default(), limit: 0 }
    }

    /// Every key that begins so. Keys are ASCII.
    pub fn under(start: &str) -> Self {
        Self { until: format!("{start}\x7f"), ..Self::key(start) }
    }

    pub(super) fn to_json(&self, prefix: &str) -> Value {
        json!({
            "key": full_key(prefix, &self.from),
            "range_end": full_key(prefix, &self.until),
            "revision": self.at,
            "limit": self.limit,
        })
    }
}

#[derive(Debug, Deserialize)]
pub struct KeyPage {
    pub header: Header,
    /// In order of key.
    #[serde(default, rename = "kvs")]
    pub entries: Vec<KeyValue>,
    #[serde(default)]
    pub more: bool,
}

impl KeyPage {
    pub(super) fn without(mut self, prefix: &str) -> Self {
        for entry in &mut self.entries {
            entry.key = entry.key.strip_prefix(prefix).unwrap_or(&entry.key).to_owned();
        }
        self
    }
}

#[derive(Debug, Clone)]
pub enum TxnOp {
    Put { key: String, value: Bytes, lease: LeaseId },
    Delete(Range),
}

impl TxnOp {
    pub fn put(key: impl Into<String>, value: impl Into<Bytes>) -> Self {
        Self::Put { key: key.into(), value: value.into(), lease: LeaseId::default() }
    }

    /// What it adds to a request, roughly.
    pub fn size(&self) -> usize {
        match self {
            Self::Put { key, value, .. } => key.len() + value.len(),
            Self::Delete(range) => range.from.len() + range.until.len(),
        }
    }

    fn to_json(&self, prefix: &str) -> Value {
        match self {
            Self::Put { key, value, lease } => json!({ "request_put": {
                "key": full_key(prefix, key),
                "value": BASE64_STANDARD.encode(value),
                "lease": lease,
            }}),
            Self::Delete(range) => json!({ "request_delete_range": {
                "key": full_key(prefix, &range.from),
                "range_end": full_key(prefix, &range.until),
            }}),
        }
    }
}

/// True if the key was last written at that revision.
#[derive(Debug, Clone)]
pub struct Unchanged(pub String, pub Revision);

#[derive(Debug, Clone)]
pub struct Txn {
    pub provided: Vec<Unchanged>,
    pub then: Vec<TxnOp>,
}

impl Txn {
    pub(super) fn to_json(&self, prefix: &str) -> Value {
        let compare = |Unchanged(key, at): &Unchanged| {
            let key = full_key(prefix, key);
            json!({ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": at })
        };
        json!({
            "compare": Value::from_iter(self.provided.iter().map(compare)),
            "success": Value::from_iter(self.then.iter().map(|op| op.to_json(prefix))),
        })
    }
}

#[derive(Debug, Deserialize)]
pub struct TxnOutcome {
    pub header: Header,
    #[serde(default)]
    pub succeeded: bool,
}

#[derive(Deserialize)]
pub(super) struct Granted {
    #[serde(rename = "ID")]
    pub id: LeaseId,
    #[serde(rename = "TTL", default, deserialize_with = "number")]
    seconds: i64,
}

impl Granted {
    pub fn life(&self) -> Duration {
        Duration::from_secs(self.seconds.clamp(0, 3600).unsigned_abs())
    }
}

/// A renewal is a stream, whose failures come with status 200 and without this field.
#[derive(Deserialize)]
pub(super) struct LeaseRenewal {
    pub result: Granted,
}

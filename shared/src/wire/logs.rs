//! Reading and following what replicas and runs have printed.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{NodeName, ReplicaId, Slot};
use crate::base::text::{Invalid, quoted};
use crate::base::units::Timestamp;
use crate::{invalid, serde_as_text};

pub const DEFAULT_LOG_LINES: usize = 100;
pub const MAX_LOG_LINES: usize = 10_000;

/// A place between two lines of one log. The default is before the first that it ever had.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LogPosition {
    /// The time of a file's first line, which names it through a rotation.
    pub file: Timestamp,
    pub offset: u64,
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.file, self.offset)
    }
}

impl FromStr for LogPosition {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parts = text.split_once('_').map(|(file, offset)| (file.parse(), offset.parse()));
        match parts {
            Some((Ok(file), Ok(offset))) => Ok(Self { file, offset }),
            _ => Err(invalid!("{} is not a position in a log", quoted(text))),
        }
    }
}

serde_as_text!(LogPosition, "A place in a log, as an earlier answer gave it.");

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    pub at: Timestamp,
    pub text: String,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct ReplicaLogQuery {
    pub tail: Option<usize>,
    pub since: Option<Timestamp>,
    /// The lines that follow this, in place of the last ones.
    pub after: Option<LogPosition>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReplicaLog {
    pub lines: Vec<LogLine>,
    /// Where to go on reading.
    pub position: LogPosition,
    /// Lines after `position` are there already.
    pub has_more: bool,
    /// The replica is gone, so nothing will be added.
    pub is_closed: bool,
    /// Lines after the position that was asked for have been rotated away.
    pub has_gap: bool,
    /// Earlier lines may have been rotated away.
    pub kept_since: Option<Timestamp>,
}

/// What a node keeps of a service's replicas that are gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct KeptLogs {
    pub logs: Vec<KeptLog>,
    /// Of a replica that went before this, nothing is kept.
    pub kept_since: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct KeptLog {
    pub replica: ReplicaId,
    pub slot: Slot,
    pub lines: Vec<LogLine>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct LogQuery {
    pub tail: Option<usize>,
    pub since: Option<Timestamp>,
    pub slot: Option<Slot>,
    pub run: Option<ReplicaId>,
}

pub fn line_count(tail: Option<usize>) -> usize {
    tail.unwrap_or(DEFAULT_LOG_LINES).min(MAX_LOG_LINES)
}

/// Null for a replica whose node did not answer; following it begins with its last lines.
pub type LogPositions = BTreeMap<ReplicaId, Option<LogPosition>>;

/// The body of `POST /v1/services/{name}/logs/follow`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct FollowRequest {
    #[serde(flatten)]
    pub query: LogQuery,
    /// A replica that is not here is read from its beginning.
    #[serde(default)]
    pub positions: LogPositions,
}

/// An answer, or one line of a stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceLog {
    /// Oldest first.
    pub lines: Vec<ServiceLogLine>,
    /// Each begins with the replica whose lines are missing.
    pub warnings: Vec<String>,
    /// If `since` reaches past what is kept: from when on nothing is missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_since: Option<Timestamp>,
    /// In a stream, only those that have moved.
    pub positions: LogPositions,
    /// Replicas whose positions will not be needed again.
    pub gone: Vec<ReplicaId>,
    /// The run that is followed has ended, and this is the last of its output.
    pub is_complete: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ServiceLogLine {
    /// For a run, its id.
    pub replica: ReplicaId,
    /// 0 for a run.
    pub slot: Slot,
    pub node: NodeName,
    #[serde(flatten)]
    pub line: LogLine,
}

/// `web/2`, or `web run 5f3a9c01d2e4`.
pub fn source_name(service: impl fmt::Display, slot: Slot, id: ReplicaId) -> String {
    match slot {
        Slot(0) => format!("{service} run {id}"),
        slot => format!("{service}/{slot}"),
    }
}

//! A coordinator whose store may be behind its fleet, and the ways out of that.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::units::Timestamp;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum HoldCause {
    /// The CA is there, and no record.
    Empty,
    Damaged {
        why: String,
    },
    Restored {
        backup_at: Timestamp,
    },
    /// A node has taken orders that the store does not know of.
    OutOfDate {
        node: String,
    },
}

impl std::fmt::Display for HoldCause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Empty => f.write_str("its store is empty, though the fleet is not new"),
            Self::Damaged { why } => write!(f, "its store was damaged ({why})"),
            Self::Restored { backup_at } => {
                write!(f, "it was restored from a backup of {backup_at}")
            }
            Self::OutOfDate { node } => {
                write!(f, "its store is out of date: {node} has taken later orders")
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    /// The store is changed to match what runs.
    Adopt,
    /// What runs is changed to match the store, through the usual handover.
    Enforce,
}

crate::base::text::shown_as_json_name!(Resolution);

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct ResolutionRequest {
    pub resolution: Resolution,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    pub subject: String,
    pub stored: String,
    pub running: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct HoldReport {
    /// Why the fleet is on hold, if it is.
    pub hold: Option<String>,
    pub differences: Vec<Difference>,
    /// What neither resolution can preserve, and which nodes could not be asked.
    pub warnings: Vec<String>,
}

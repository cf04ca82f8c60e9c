//! The recovery snapshot that comes with each wanted set.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::credentials::Revocations;
use crate::base::digest::Digest;

/// A copy of the records that concern one node, which it keeps for a coordinator that has lost them.
/// The agent does not read it, and cannot alter it unnoticed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename = "Deposit")]
pub struct RecoverySnapshot {
    pub text: String,
    pub seal: Option<Digest>,
}

/// The answer to `GET /v1/deposit`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename = "Deposited")]
pub struct KeptSnapshot {
    #[serde(rename = "deposit")]
    pub recovery_snapshot: Option<RecoverySnapshot>,
    pub revocations: Revocations,
}

//! Requests and answers of the coordinator's API, other than plans and status.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{EventId, GroupName, RequestId};
use crate::base::units::{Period, Timestamp};
use crate::wire::node::Grant;

/// The body of `POST /v1/operations`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Submission {
    pub request: RequestId,
    /// The plan exactly as it was reviewed; its id is checked against this JSON.
    #[schemars(with = "crate::api::plan::Plan")]
    pub plan: Box<serde_json::value::RawValue>,
}

/// `GET /v1/operations/{id}` waits up to `wait` for an event later than `after`, or the end.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct WatchQuery {
    pub after: Option<EventId>,
    pub wait: Option<Period>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TokenRequest {
    #[serde(flatten)]
    pub grant: Grant,
    pub valid_for: Period,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct IssuedToken {
    pub token: String,
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Resumed {
    /// Why the brake had been engaged, if it was.
    pub brake: Option<String>,
    #[serde(default)]
    pub was_frozen: bool,
    /// Groups whose automatic reboots a failure had stopped.
    #[serde(default)]
    pub groups: Vec<GroupName>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Frozen {
    pub was_frozen: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ExporterQuery {
    /// Only these parts of HAProxy's metrics, such as `global,frontend,backend`.
    pub scope: Option<String>,
}

impl ExporterQuery {
    pub fn scopes(&self) -> impl Iterator<Item = &str> {
        self.scope.iter().flat_map(|scopes| scopes.split(','))
    }
}

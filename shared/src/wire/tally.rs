//! What proxies count for an operation.

use std::ops::Add;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{OperationId, ServiceName};
use crate::base::proxy_text::Token;

/// A TCP connection counts as one request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RequestCounts {
    pub served: u64,
    /// Those that got a 5xx, from a proxy or a replica, no whole answer, or no connection.
    pub failed: u64,
    pub queued: u64,
    pub longest_wait_ms: u64,
    /// Some are missing, because a proxy did not answer or lost its worker.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

impl Add for RequestCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            served: self.served.saturating_add(other.served),
            failed: self.failed.saturating_add(other.failed),
            queued: self.queued.saturating_add(other.queued),
            longest_wait_ms: self.longest_wait_ms.max(other.longest_wait_ms),
            partial: self.partial || other.partial,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TallyOrder {
    pub operation: OperationId,
    /// Whose requests to count from now on, beside those that it counts already.
    pub add: Option<Counted>,
    /// The operation is ending, and waits for the counts.
    pub is_final: bool,
    /// The backends of the services' further ports, which count with their main ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further_backends: Vec<Token>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Counted {
    Everything,
    Services(Vec<ServiceName>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TallyReport {
    pub operation: OperationId,
    /// How many it has been given by name.
    pub service_count: usize,
    /// Once it has stopped counting.
    pub counts: Option<RequestCounts>,
}

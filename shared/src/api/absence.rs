//! What a node may ask about itself: how it stands, and to be taken out of service or put back.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::status::NodeState;
use crate::base::ids::NodeName;
use crate::base::units::Timestamp;
use crate::wire::node::NodeRole;

/// The answer to `GET /v1/node`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename = "Standing")]
pub struct OwnStatus {
    pub name: NodeName,
    pub state: NodeState,
    pub roles: Vec<NodeRole>,
    /// Why the last call to its agent failed.
    pub problem: Option<String>,
    pub proxy_problem: Option<String>,
    /// For an edge: one serving replica on each of some workers, which it should be able to reach.
    pub upstreams: Vec<SocketAddr>,
    /// The coordinator's clock.
    pub time: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mesh: Option<super::status::NodeMeshStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet_name: Option<crate::base::ids::FleetName>,
}

/// The body of `POST /v1/node/absence`. Each call takes the next step, so it is repeated until done.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "goal", rename_all = "snake_case")]
pub enum Goal {
    /// Its host is shutting down, whatever the answer. As much as possible is handed over.
    Away,
    /// It is to be as it was before it went away.
    Back,
    /// It is to be emptied and removed, if that loses nothing.
    Leave {
        #[serde(default)]
        dry_run: bool,
    },
    /// It has stopped all that it ran, and is to be removed even if that loses volumes.
    Abandon,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// `None` once there is nothing more to wait for.
    pub awaits: Option<String>,
    /// What this call has begun, or with `dry_run` would.
    pub steps: Vec<String>,
    /// What cannot be done, and why.
    pub blockers: Vec<String>,
}

//! Asking for a run, and what is shown of jobs and their runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{NodeName, ProjectName, ReplicaId, ServiceName, Slot};
use crate::base::units::{Period, Timestamp};
use crate::spec::job::{TaskState, Trigger};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunStatus {
    pub id: ReplicaId,
    pub service: ServiceName,
    pub trigger: Trigger,
    pub state: TaskState,
    pub node: Option<NodeName>,
    pub created_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Why it waits, failed or was skipped.
    pub reason: Option<String>,
    /// Its last lines, once it has ended.
    pub output: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    pub name: ServiceName,
    /// As that of a service.
    pub unique_name: Option<ServiceName>,
    pub project: ProjectName,
    pub schedule: Option<String>,
    pub next_run_at: Option<Timestamp>,
    pub last_run: Option<RunStatus>,
}

/// The body of `POST /v1/runs`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunRequest {
    /// The caller chooses it, so that a request repeated after a timeout takes effect once.
    pub id: ReplicaId,
    pub service: ServiceName,
    /// Empty for a job's own.
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub timeout: Option<Period>,
    /// Whose volumes it gets. A service with one slot needs none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<Slot>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct RunQuery {
    pub service: Option<ServiceName>,
}

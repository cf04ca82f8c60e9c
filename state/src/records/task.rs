//! Commands that run once, and when each job is next due.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::api::status::Failure;
use shared::base::ids::{NodeId, ReplicaId, ServiceName, Slot};
use shared::base::schedule::Timetable;
use shared::base::units::{Moment, Period, Timestamp};
use shared::spec::job::{TaskState, Trigger};
use shared::spec::placement::Placement;
use shared::spec::service::RunSpec;
use shared::wire::Fence;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub id: ReplicaId,
    pub service: ServiceName,
    /// Rises with each task of the service.
    pub number: u64,
    pub trigger: Trigger,
    pub run: Arc<RunSpec>,
    /// The slot whose volumes it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<Slot>,
    pub placement: Placement,
    /// For the wait for a node, and then again for the run.
    pub timeout: Period,
    pub deadline: Moment,
    pub node: Option<NodeId>,
    pub progress: TaskProgress,
    pub created_at: Timestamp,
    /// It counts as failed because its node was lost, and may still be running.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_lost: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskProgress {
    Queued,
    Running,
    /// `since` is the first order that leaves it out.
    Stopping {
        why: String,
        since: Fence,
    },
    Succeeded {
        at: Timestamp,
        output: Vec<String>,
    },
    Failed {
        at: Timestamp,
        failure: Failure,
    },
    Skipped {
        why: String,
    },
}

impl Task {
    /// As with `exec`, it works within the room that the slot has. With no slot it has no volumes of one.
    #[must_use]
    pub fn beside(mut self, slot: Option<Slot>) -> Self {
        let run = Arc::make_mut(&mut self.run);
        match slot {
            Some(_) => run.reserve = Default::default(),
            None => run.volumes.retain(|_, mount| mount.host_path.is_some()),
        }
        Self { slot, ..self }
    }

    pub fn state(&self) -> TaskState {
        match self.progress {
            TaskProgress::Queued => TaskState::Queued,
            TaskProgress::Running => TaskState::Running,
            TaskProgress::Stopping { .. } => TaskState::Stopping,
            TaskProgress::Succeeded { .. } => TaskState::Succeeded,
            TaskProgress::Failed { .. } => TaskState::Failed,
            TaskProgress::Skipped { .. } => TaskState::Skipped,
        }
    }

    /// The node on which it may have a process.
    pub fn occupies(&self) -> Option<NodeId> {
        self.node.filter(|_| !self.state().has_ended())
    }
}

/// It moves on in the commit that records a due time's task, so each time is taken exactly once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextRun {
    pub job: ServiceName,
    pub timetable: Timetable,
    /// Every due time up to this has been taken.
    pub since: Timestamp,
    pub due: Option<Timestamp>,
}

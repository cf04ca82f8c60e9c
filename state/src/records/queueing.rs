//! Requests that wait while a service is about to have a replica again.

use serde::{Deserialize, Serialize};
use shared::base::ids::{QueueId, ServiceName, Slot};
use shared::haproxy::queue::Scope;
use std::collections::BTreeSet;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queueing {
    pub service: ServiceName,
    /// A proxy times the wait by it, so each attempt has another.
    pub id: QueueId,
    /// The one whose replica a planned change stops. `None` after a crash.
    pub slot: Option<Slot>,
    /// Who is queued, outermost first. The service itself is last.
    pub layers: Vec<Vec<Queued>>,
    pub step: QueueStep,
    /// If it stops with others for the sake of volumes that they share: all of them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub party: BTreeSet<ServiceName>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queued {
    pub service: ServiceName,
    pub scope: Scope,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueStep {
    /// Nothing waits yet. The requests that are in flight may be slow ones, and end first.
    Watching,
    /// The layers up to this one are shut, and its requests have yet to end.
    Shutting { layer: usize },
    /// All are shut, until a replica is back.
    Down,
    /// The replica is back. Each layer opens once its `restart_with` callers are back too.
    Releasing,
    /// After a crash: the replica is ready, and HAProxy's own check may not have found that yet.
    Returning,
    /// The wait has run out. Nothing is queued again until a replica has been back.
    RunOut,
}

impl Queueing {
    pub fn members(&self) -> impl Iterator<Item = &ServiceName> {
        self.layers.iter().flatten().map(|it| &it.service)
    }

    /// Those whose replicas it is for.
    pub fn stopping(&self) -> impl Iterator<Item = &ServiceName> {
        self.party.iter().chain(self.party.is_empty().then_some(&self.service))
    }

    pub fn stops(&self, name: &ServiceName) -> bool {
        self.stopping().any(|it| it == name)
    }

    /// Whether its replica has yet to be stopped.
    pub fn is_preparing(&self) -> bool {
        matches!(self.step, QueueStep::Watching | QueueStep::Shutting { .. })
    }

    /// Whether it is part of a planned change, and has not run out.
    pub fn is_planned(&self) -> bool {
        self.slot.is_some() && self.step != QueueStep::RunOut
    }
}

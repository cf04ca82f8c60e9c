//! Which CA the fleet goes by, and how far its replacement has come. The keys are in files.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use shared::base::ids::{NodeId, NodeName};
use shared::wire::credentials::CaTrust;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaRecord {
    /// What every daemon is to go by. `None` while the fleet has only its first CA.
    pub trust: Option<CaTrust>,
    /// It outlasts an operation that stops, for the next one to go on from.
    pub rotation: Option<Rotation>,
    /// Nodes that the last rotation went on without, until they answer.
    pub left_out: BTreeSet<NodeId>,
}

impl CaRecord {
    pub fn is_untouched(&self) -> bool {
        *self == Self::default()
    }

    pub fn step(&self) -> Option<RotationStep> {
        self.rotation.as_ref().map(|it| it.step)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rotation {
    pub step: RotationStep,
    /// The switch waits for the approver to have a certificate of the new CA.
    pub awaits_approver: bool,
    /// The administrators that have one.
    pub carried_over: BTreeSet<String>,
    /// Coordinators that it goes on without, while they are down.
    pub left_out: BTreeSet<NodeName>,
}

/// Each ends once every daemon has taken it, so no two daemons are ever two steps apart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RotationStep {
    /// The leader makes new keys, and the other coordinators get them. No record names them yet, so
    /// the next leader may make others.
    #[default]
    Sharing,
    /// Both CAs are trusted, and the old one is in use.
    Trusting,
    /// The new keys are in use. The commit that begins this has sealed everything anew.
    Switching,
    /// The old keys are deleted, and their CA is no longer trusted.
    Retiring,
}

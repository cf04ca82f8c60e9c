//! Standby copies, and how each subject's backups are going.

use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::ids::{BackupNumber, NodeId, Revision, StandbyId};
use shared::base::schedule::Timetable;
use shared::base::units::Timestamp;
use shared::spec::backup::{Location, Subject};
use shared::spec::volume::SlotId;
use shared::wire::backup::BackedUp;
use shared::wire::standby::Seed;

/// A node's duty to keep a copy of a slot. What it has so far is in its report.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standby {
    pub id: StandbyId,
    pub slot: SlotId,
    pub node: NodeId,
    /// It counts for nothing, and the record goes once the node has deleted it.
    pub dropping: bool,
    pub seed: Option<Seed>,
}

impl Standby {
    pub fn new(slot: SlotId, node: NodeId, now: Timestamp) -> Self {
        let id = StandbyId::from_bits(Digest::of_json(&(&slot, node, now)).first_bits());
        Self { id, slot, node, dropping: false, seed: None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backups {
    pub subject: Subject,
    /// The rest is about this one.
    pub repository: Location,
    pub timetable: Timetable,
    /// By the timetable, or to try again.
    pub next_at: Option<Timestamp>,
    /// The first time of the timetable that no good backup has met.
    pub due_at: Option<Timestamp>,
    /// The slot has data, but is not in use or has `backup = false`.
    pub is_idle: bool,
    pub is_requested: bool,
    /// The last that has begun, with the fleet's revision and the time then.
    pub begun: (BackupNumber, Revision, Timestamp),
    pub running: Option<RunningBackup>,
    pub last_good: Option<BackedUp>,
    pub last_trial_at: Option<Timestamp>,
    /// Why the last one failed, and how many have in a row.
    pub failure: Option<(String, u32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningBackup {
    /// `None` for the coordinator's own.
    pub node: Option<NodeId>,
    pub is_trial: bool,
    /// A repository that has vanished is made anew only on request.
    pub may_create: bool,
}

impl Backups {
    pub fn number(&self) -> BackupNumber {
        self.begun.0
    }
}

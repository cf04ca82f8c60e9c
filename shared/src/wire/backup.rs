//! The order to back a slot up, and what comes of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::copy::{BackupId, Repository, SlotData};
use crate::base::ids::{BackupNumber, FleetId, ReplicaId};
use crate::base::units::{Size, Timestamp};
use crate::spec::backup::Keep;

/// The name, within a backup, of what a `backup.command` has printed.
pub const DUMP_FILE: &str = "dump";

/// The body of `POST /v1/volume/backup`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupOrder {
    pub number: BackupNumber,
    pub data: SlotData,
    pub dump: Option<Dump>,
    pub upkeep: RepositoryUpkeep,
    /// Only the sender adds it.
    pub repository: Option<Repository>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Dump {
    pub replica: ReplicaId,
    pub command: Vec<String>,
}

/// What follows a backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RepositoryUpkeep {
    /// It stands as the host of its backups, and prunes no others.
    pub fleet: FleetId,
    pub keep: Keep,
    pub is_trial_due: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackedUp {
    pub id: BackupId,
    /// The instant that it is of.
    pub at: Timestamp,
    pub size: Size,
    /// What the repository did not have already.
    pub added: Size,
    /// Why older backups could not be pruned.
    pub prune_problem: Option<String>,
}

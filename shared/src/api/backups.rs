//! Backups and standby copies, as the coordinator shows them.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{BackupNumber, NodeName, ServiceName, VolumeName};
use crate::base::units::Timestamp;
use crate::spec::backup::Subject;
use crate::wire::backup::BackedUp;
use crate::wire::copy::BackupId;

/// Without a service, it is about every slot and the coordinator's state.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct BackupQuery {
    pub service: Option<ServiceName>,
}

/// How the backups of one subject are going.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupStatus {
    pub subject: Subject,
    /// The last that has begun, and the last that has ended.
    pub begun: BackupNumber,
    pub ended: BackupNumber,
    /// What one that is due waits for.
    pub wait: Option<String>,
    pub last_good: Option<BackedUp>,
    pub last_trial_at: Option<Timestamp>,
    /// Why the last one failed.
    pub failure: Option<String>,
    /// The first time of its schedule after its last good backup.
    pub due_at: Option<Timestamp>,
}

/// A backup in a repository.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StoredBackup {
    pub id: BackupId,
    pub subject: Subject,
    pub at: Timestamp,
    /// Empty for a dump, and for the coordinator's state.
    pub volumes: BTreeSet<VolumeName>,
    /// False if another fleet, or restic by hand, has made it.
    pub is_own: bool,
}

/// Oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct StoredBackups {
    pub backups: Vec<StoredBackup>,
    /// Of the repositories that could not be read.
    pub problems: Vec<(Subject, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StandbyStatus {
    pub node: NodeName,
    /// The instant of its complete copy, once it has one.
    pub copied_at: Option<Timestamp>,
    /// Why it gets no newer one.
    pub problem: Option<String>,
}

//! What keeps an operation's services from simply rolling.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shared::base::ids::{NodeId, OperationId, ReplicaId, ServiceName, Slot, StandbyId, VolumeName};
use shared::spec::volume::{HostPath, SlotId, VolumeId};
use shared::wire::copy::{BackupId, Pass};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gates {
    #[serde(rename = "gates")]
    pub services: BTreeMap<ServiceName, Gate>,
    /// Those whose canaries have not been promoted.
    #[serde(rename = "trials")]
    pub canaries: BTreeSet<ServiceName>,
    pub migration: Option<Migration>,
    /// In a drain: those that follow it, one at a time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_migrations: Vec<Migration>,
    /// In a roll-back: each failed definition's `update.unavailable`, which its plan counted on for room.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unavailable: BTreeMap<ServiceName, u32>,
    /// Services that a proxy could not serve when the operation began, and that are not its to mend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excused: Option<BTreeSet<ServiceName>>,
    /// Those of the present migration's party that are to stop by now.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub stopped: BTreeSet<ServiceName>,
    /// The one of them whose handover queues the requests of all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue_leader: Option<ServiceName>,
    /// No gate opens until the mesh has all its tunnels.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_tunnels: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<super::Upgrade>,
}

impl Gates {
    pub fn is_closed(&self) -> bool {
        !(self.services.is_empty() && self.canaries.is_empty())
            || self.unfinished_migrations().next().is_some()
    }

    pub fn migrations(&self) -> impl Iterator<Item = &Migration> {
        self.migration.iter().chain(&self.later_migrations)
    }

    /// Those whose data the source still owns.
    pub fn unfinished_migrations(&self) -> impl Iterator<Item = &Migration> {
        self.migrations().filter(|it| it.step < MigrationStep::HandedOver)
    }
}

/// Until it opens, no replica of the service starts or stops.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gate {
    /// Nodes that must have the image.
    pub pull_on: BTreeSet<NodeId>,
    pub hook: Hook,
    /// New services that must serve before the hook can run.
    pub hook_needs: BTreeSet<ServiceName>,
    /// Services that it uses, which roll first.
    pub after: BTreeSet<ServiceName>,
    /// False for a new service that some hook needs.
    pub awaits_all_hooks: bool,
}

/// A service's `before_deploy`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hook {
    Due,
    Running(ReplicaId),
    #[default]
    Done,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    pub service: ServiceName,
    pub slot: Slot,
    pub from: NodeId,
    pub to: NodeId,
    /// The new copies, on the target.
    pub copies: Vec<VolumeId>,
    pub step: MigrationStep,
    #[serde(default, skip_serializing_if = "DataOrigin::is_owner")]
    pub origin: DataOrigin,
    /// The source is lost or removed, and someone has given their word that it runs nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub source_is_off: bool,
    /// If the slot's service shares volumes: all that stop together. Their migrations end in one commit.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub party: BTreeSet<ServiceName>,
}

/// Where a migration's new copies get their data from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DataOrigin {
    #[default]
    Owner,
    /// On the target's host.
    Folder(HostPath),
    /// A volume that it lacks begins empty.
    Backup { id: BackupId, volumes: BTreeSet<VolumeName> },
    /// On the target. A volume that it lacks begins empty too.
    Standby { id: StandbyId, volumes: BTreeSet<VolumeName> },
}

impl DataOrigin {
    pub fn is_owner(&self) -> bool {
        *self == Self::Owner
    }

    /// Whether it is an earlier instant of the slot, which one pass copies whole.
    pub fn is_past(&self) -> bool {
        matches!(self, Self::Backup { .. } | Self::Standby { .. })
    }

    pub fn has(&self, name: &VolumeName) -> bool {
        match self {
            Self::Owner | Self::Folder(_) => true,
            Self::Backup { volumes, .. } | Self::Standby { volumes, .. } => volumes.contains(name),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MigrationStep {
    /// The replica still runs on the source.
    Copying,
    Stopping,
    /// The source has stored an order without the replica, and has no process of it.
    CopyingTheRest,
    /// The target has all of it, and others of its party have yet to get as far.
    Verified,
    /// The target owns the data, so there is no way back.
    HandedOver,
}

/// One pass of one migration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId {
    pub operation: OperationId,
    /// Tells the migrations of one operation apart.
    pub later_count: usize,
    /// And those of one party, which take turns.
    pub slot: u64,
    pub step: MigrationStep,
}

impl Migration {
    pub fn slot_id(&self) -> SlotId {
        SlotId::new(&self.service, self.slot)
    }

    pub fn pass(&self) -> Option<Pass> {
        match self.step {
            MigrationStep::Copying if self.origin.is_past() => Some(Pass::Last),
            MigrationStep::Copying => Some(Pass::First),
            MigrationStep::CopyingTheRest => Some(Pass::Last),
            MigrationStep::Stopping | MigrationStep::Verified | MigrationStep::HandedOver => None,
        }
    }
}

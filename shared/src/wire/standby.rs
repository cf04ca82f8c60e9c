//! The standby copies that a node keeps of other nodes' slots.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::copy::Peer;
use crate::base::ids::{InstantId, StandbyId, VolumeName};
use crate::base::units::{Period, Timestamp};
use crate::spec::volume::{SlotId, VolumeId};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WantedStandby {
    pub id: StandbyId,
    pub slot: SlotId,
    /// Without it, the copy stays as it is.
    pub refresh: Option<Refresh>,
    pub seed: Option<Seed>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Refresh {
    pub owner: Peer,
    pub every: Period,
}

/// What a slot has left on the node that it moved from. It becomes the standby's first copy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Seed {
    /// Each as that node stores it.
    pub volumes: BTreeMap<VolumeName, VolumeId>,
    pub at: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StandbyReport {
    pub copy: Option<CompleteCopy>,
    /// Why the last try at a newer one failed.
    pub problem: Option<String>,
}

/// All of it is on disk, and it is of one instant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CompleteCopy {
    pub instant: InstantId,
    pub at: Timestamp,
    pub volumes: BTreeSet<VolumeName>,
}

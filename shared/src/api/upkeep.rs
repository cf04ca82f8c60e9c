//! Scale-down, recycling and reboots, as the coordinator shows them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{GroupName, NodeName, ServiceName, Slot};
use crate::base::text::shown_as_json_name;
use crate::spec::group::Share;
use crate::wire::provider::InstanceId;

/// How far a node is on its way out.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum UpkeepState {
    #[default]
    DontWantDelete,
    WantDelete,
    /// It still serves, and its provider is launching a replacement.
    Detached,
    ReadyToDelete,
    Deleting,
    Rebooting,
    /// Its removal or its reboot was called off.
    Returning,
}

/// Why a node is to go. For a recycle, the first of the first three that applies.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Requested,
    Outdated,
    TooOld,
    Unneeded,
    Lost,
    /// It joined after its group had given up on it.
    TooLate,
    Reboot,
}

/// What scale-down makes of a node.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum VerdictCode {
    DeleteEmpty,
    DeleteAfterDrain,
    BeingDeleted,

    NotUnneededLongEnough,
    NotLostLongEnough,
    CoolingDown,
    GroupIsChanging,
    ServiceIsChanging,
    ReplicaIsFailing,
    RemovalLimit,
    Recommended,
    Frozen,

    NoProvider,
    NoInstance,
    Protected,
    LastEdge,
    SilentEdge,
    RunsControlPlane,
    HoldsData,
    ScaleDownIsOff,
    FleetIsUnhealthy,
    NotReady,
    Cordoned,
    BackingOff,
    NotUnderutilised,
    ReservesNothing,
    GroupAtMinimum,
    LastReplica,
    NoPlaceToMove,
    WouldNarrowSpread,
    NoHeadroom,
    NoRoomToSurge,
    #[serde(other)]
    Other,
}

shown_as_json_name!(UpkeepState, Reason, VerdictCode);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename = "NodeUpkeep")]
pub struct UpkeepStatus {
    /// The reserved share of its scarcer resource.
    pub utilisation: Share,
    pub verdict: VerdictCode,
    pub verdict_detail: String,
    pub upkeep_state: UpkeepState,
    pub upkeep_reason: Option<Reason>,
    /// What it waits for.
    pub next_step: Option<String>,
    /// Why its last removal or reboot failed.
    pub last_failure: Option<String>,
    pub protected: bool,
    pub reboot_required: bool,
    pub instance: Option<InstanceId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GroupStatus {
    pub name: GroupName,
    pub provider: Option<String>,
    /// The provider's, once it has answered.
    pub desired: Option<u32>,
    pub min: u32,
    pub max: Option<u32>,
    /// Those that have joined.
    pub node_count: usize,
    pub count_by_state: BTreeMap<UpkeepState, usize>,
    pub surge: Budget,
    pub unavailable: Budget,
    pub removal: Budget,
    pub window_is_open: bool,
    /// Slots that its removals are moving.
    pub evictions: Vec<Eviction>,
    /// What it waits for, and what is wrong.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    pub used: u32,
    pub limit: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Eviction {
    pub service: ServiceName,
    pub slot: Slot,
    pub from: NodeName,
    pub to: NodeName,
}

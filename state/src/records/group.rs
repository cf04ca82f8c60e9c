//! What is kept of each group, and of each node's upkeep: its recycling, reboots and removal.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shared::api::plan::Destination;
use shared::api::upkeep::{Reason, UpkeepState};
use shared::base::ids::{GroupName, NodeId, NodeName, OperationId, RebootId, ReplicaId};
use shared::base::units::{Moment, PortRange, Resources, Timestamp};
use shared::spec::placement::Labels;
use shared::wire::provider::InstanceId;

use super::{Absence, Admission, Duty, Node};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub name: GroupName,
    /// From the worker that joined it last.
    pub template: Option<HostTemplate>,
    /// How many nodes have ever been expected, which numbers the next.
    pub expected_count: u64,
    pub launch: Option<HostLaunch>,
    /// Instances that never joined, and are to be terminated: with `true`, not to be replaced.
    #[serde(rename = "doomed")]
    pub to_terminate: BTreeMap<InstanceId, bool>,
    pub grown_at: Option<Moment>,
    #[serde(rename = "setback")]
    pub last_failure: Option<LastFailure>,
    /// The failure that has stopped its automatic reboots.
    pub reboots_halted: Option<String>,
    /// Set while this fleet has the provider's health checks suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Suspension>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspension {
    Needed,
    /// Every host is back, and a load balancer has until then to see that.
    Until(Moment),
    Ending,
}

/// What a new host of the group is taken to be like.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostTemplate {
    pub capacity: Resources,
    pub port_range: PortRange,
    pub labels: Labels,
}

/// The group waits for new hosts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostLaunch {
    /// The desired size to return to if they do not come.
    pub size: u32,
    /// Instances with no node that it did not ask for. They are left alone.
    #[serde(rename = "strangers")]
    pub preexisting: BTreeSet<InstanceId>,
    pub began_at: Timestamp,
    /// Nodes that were detached for it, and have been taken back.
    pub recalled: BTreeSet<NodeId>,
    pub stage: LaunchStage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaunchStage {
    Awaited,
    /// The hosts that are no longer wanted are about to be terminated.
    Abandoned,
    /// All that have not joined are.
    Overdue,
    /// They have been, and no later one is: the provider may replace each, and that would never end.
    Retreating,
}

impl HostLaunch {
    pub fn is_abandoned(&self) -> bool {
        self.stage != LaunchStage::Awaited
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastFailure {
    pub reason: String,
    pub until: Moment,
    /// Failures in a row.
    pub count: u32,
}

impl LastFailure {
    pub fn applies_at(&self, now: Moment) -> bool {
        now < self.until
    }
}

/// It outlives its node for as long as the provider has yet to confirm a call about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeUpkeep {
    pub node: NodeId,
    pub name: NodeName,
    pub group: GroupName,
    pub instance: Option<InstanceId>,
    pub protected: bool,
    /// As it last reported them, so that they still count while it is lost.
    pub vital_programs: BTreeSet<String>,
    pub request: Option<UpkeepRequest>,
    /// Why it is to be recycled.
    pub wanted: Option<Reason>,
    pub unneeded_since: Option<Moment>,
    pub lost_since: Option<Moment>,
    pub removal: Option<Removal>,
    #[serde(rename = "setback")]
    pub last_failure: Option<LastFailure>,
    /// A recycle that was called off has left its replacement in the group. The next needs no other.
    pub is_replaced: bool,
    /// It was taken back after a call to detach it. If it is seen detached, that is this fleet's doing.
    pub was_detached: bool,
    pub absence: Option<Absence>,
    /// The slots that a shutdown has moved off it, and where each is now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<Destination>,
    /// It is cordoned because its provider is about to stop it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_parked: bool,
}

/// A `node recycle` or a `node reboot`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpkeepRequest {
    pub operation: OperationId,
    pub reason: Reason,
    pub first: bool,
    pub now: bool,
    pub stop_persistent: bool,
}

/// The one path out of service, for good or for a reboot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub reason: Reason,
    pub phase: RemovalPhase,
    /// How the node was, and is to be again if it returns.
    pub admission: Admission,
    pub duty: Duty,
    pub is_detached: bool,
    /// It had no slot to move when it was cordoned.
    pub is_empty: bool,
    /// Where its slots go: as simulated, and then as its drain planned.
    pub moves: Vec<Destination>,
}

/// Each is stored before the call or the order that it stands for is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemovalPhase {
    Detached,
    /// Cordoned, until the provider has prepared it and its drain can begin.
    Ready,
    LeavingEdge(OperationId),
    Draining(OperationId),
    /// For a lost node: until no proxy routes to it.
    WritingOff,
    /// There is no way back from here.
    Terminating {
        shrink: bool,
    },
    Maintaining(ReplicaId),
    Rebooting(RebootId),
    /// After a reboot.
    Reopening(OperationId),
    RejoiningEdge(OperationId),
    /// Called off: until its drain has been rolled back.
    Returning,
    /// In service again, until the provider counts it too.
    Reattaching,
}

impl RemovalPhase {
    pub fn can_be_called_off(self) -> bool {
        matches!(
            self,
            Self::Detached
                | Self::Ready
                | Self::LeavingEdge(_)
                | Self::Draining(_)
                | Self::WritingOff
        )
    }

    /// Whether the node's cordon and its proxy's duty are the removal's to change.
    pub fn owns_the_node(self) -> bool {
        !matches!(self, Self::Detached | Self::Reattaching)
    }
}

impl NodeUpkeep {
    pub fn of(node: &Node) -> Self {
        Self {
            node: node.id,
            name: node.name.clone(),
            group: node.grant.group.clone(),
            instance: None,
            protected: false,
            vital_programs: BTreeSet::new(),
            request: None,
            wanted: None,
            unneeded_since: None,
            lost_since: None,
            removal: None,
            last_failure: None,
            is_replaced: false,
            was_detached: false,
            absence: None,
            displaced: Vec::new(),
            is_parked: false,
        }
    }

    pub fn phase(&self) -> Option<RemovalPhase> {
        self.removal.as_ref().map(|removal| removal.phase)
    }

    pub fn reason(&self) -> Option<Reason> {
        let requested = self.request.map(|request| request.reason);
        self.removal.as_ref().map(|removal| removal.reason).or(requested).or(self.wanted)
    }

    pub fn state(&self) -> UpkeepState {
        match self.phase() {
            None if self.wanted.is_some() => UpkeepState::WantDelete,
            None => UpkeepState::DontWantDelete,
            Some(RemovalPhase::Returning | RemovalPhase::Reattaching) => UpkeepState::Returning,
            Some(_) if self.reason() == Some(Reason::Reboot) => UpkeepState::Rebooting,
            Some(RemovalPhase::Detached) => UpkeepState::Detached,
            Some(RemovalPhase::Ready) => UpkeepState::ReadyToDelete,
            Some(_) => UpkeepState::Deleting,
        }
    }

    /// Whether the group's size goes down with it, once it is terminated.
    pub fn shrinks_its_group(&self) -> bool {
        match self.phase() {
            Some(RemovalPhase::Terminating { shrink }) => shrink,
            _ => self.is_replaced || matches!(self.reason(), Some(Reason::Unneeded | Reason::Lost)),
        }
    }
}

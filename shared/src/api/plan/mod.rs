//! A plan: what a change would do, for a person to review. This is also the saved file's format.

mod intent;

use std::fmt;

pub use intent::{Intent, Mode, PlanKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::canonical;
use crate::base::digest::Digest;
use crate::base::ids::{
    FleetId, FleetName, GroupName, NodeId, NodeName, ProjectName, Revision, ServiceName, Slot,
};
use crate::base::units::{Period, Resources, Size, Timestamp};
use crate::haproxy::decision::ReloadDecision;
use crate::spec::service::Artifact;
use crate::spec::volume::VolumeId;
use crate::wire::{Problem, ProblemCode};

pub const PLAN_FORMAT: u32 = 1;
/// The keys that its id does not cover.
const UNSEALED: [&str; 2] = ["plan_id", "created_at"];
pub const MAX_UNNAMED_SERVICES: usize = 100;
pub const MAX_PLAN_SIZE: Size = Size(64 << 20);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    pub version: u32,
    pub kind: PlanKind,
    pub mode: Mode,
    /// The digest of everything here but itself and `created_at`.
    pub plan_id: Digest,
    pub created_at: Timestamp,
    pub fleet: FleetId,
    /// The newest revision among the services that it concerns.
    #[serde(default)]
    pub input_revision: Revision,
    /// What it is about: services, tables such as `[proxy]`, nodes or volumes.
    pub targets: Vec<String>,
    pub executable: bool,
    /// False only for a plan that changes nothing.
    #[serde(default)]
    pub requires_review: bool,
    pub blockers: Vec<Blocker>,
    pub changes: Vec<Change>,
    pub moves: Vec<Move>,
    /// For a movement: every service that it concerns, also if it stays as it is.
    #[serde(default)]
    pub services: Vec<Assignments>,
    /// Replicas that stay on a node that takes no new ones.
    #[serde(default)]
    pub impacts: Vec<Impact>,
    #[serde(default)]
    pub new_nodes: Vec<NewNode>,
    pub proxies: Vec<ProxyForecast>,
    /// For each service that has replicas stopped, in order of name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stop_limits: Vec<StopLimit>,
    /// For each service whose requests wait while a replica is replaced, in order of name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<PlannedQueue>,
    /// For a restore or a promotion: the instant that the slot's data goes back to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_as_of: Option<Timestamp>,
    /// Those that will be ordered by ACME, and installed with no reload.
    #[serde(default)]
    pub certificates: Vec<crate::api::certificates::PlannedCertificate>,
    /// The project's services that the file no longer names, up to [`MAX_UNNAMED_SERVICES`].
    /// Only `--prune` removes them.
    pub unnamed_services: Vec<ServiceName>,
    pub unnamed_service_count: usize,
    pub warnings: Vec<String>,
    /// What the coordinator must hold before the plan can run.
    pub artifacts: Vec<Artifact>,
    pub intent: Intent,
    /// Absent if the fleet has been given none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet_name: Option<FleetName>,
}

/// How long a replica that is stopped may take.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StopLimit {
    pub service: ServiceName,
    /// For its open connections, if proxies send it any.
    pub drain: Option<Period>,
    /// For its program, after that.
    pub stop_grace: Period,
}

/// Who waits while a replica of one service is down.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedQueue {
    pub service: ServiceName,
    /// Its callers, outermost first, and then itself.
    pub queued: Vec<QueueLimit>,
    /// Those that have it in `restart_with`.
    pub restarted: Vec<ServiceName>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct QueueLimit {
    pub service: ServiceName,
    /// The longest that one of its requests waits.
    pub limit: Period,
}

/// What happens to one target.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub target: String,
    pub kind: ChangeKind,
    /// The revision that the plan was made against; 0 for a new service.
    pub input_revision: Revision,
    /// The digest of the target's new definition.
    pub result: Option<Digest>,
    pub edits: Vec<Edit>,
    /// What happens before its replicas are replaced, such as `before_deploy` or a canary.
    #[serde(default)]
    pub preludes: Vec<String>,
    pub actions: Vec<Action>,
    /// Of a service whose `target` is a bare name that another project has too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<ProjectName>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Create,
    Update,
    Restart,
    Remove,
    /// Its definition stays, and its slots move, stop or start.
    Move,
}

/// One key of the fleet file, before and after.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Edit {
    pub key: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// Plans have many, and their digest is quicker for the fields being in order of name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Action {
    pub kind: ActionKind,
    pub node: NodeName,
    pub node_id: NodeId,
    pub slot: Slot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    Start,
    Replace,
    Stop,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Move {
    pub service: ServiceName,
    pub slot: Slot,
    pub from: NodeName,
    pub from_id: NodeId,
    /// Absent from a held move, which does not happen.
    pub to: Option<NodeName>,
    pub to_id: Option<NodeId>,
    /// It is held, because the service is persistent.
    #[serde(default)]
    pub needs_volume_migration: bool,
    #[serde(default)]
    pub volumes: Vec<VolumeId>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Destination {
    pub service: ServiceName,
    pub slot: Slot,
    pub node: NodeId,
}

/// A node that a provider will be asked for. The host that joins takes its slots, under its own name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NewNode {
    pub name: NodeName,
    pub group: GroupName,
    pub capacity: Resources,
}

/// Where a service's replicas run, in order of slot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Assignments {
    pub service: ServiceName,
    pub current: Vec<Placed>,
    pub proposed: Vec<Placed>,
}

/// Its fields are in order of name, as those of [`Action`] are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Placed {
    pub node: NodeName,
    pub slot: Slot,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Impact {
    pub service: ServiceName,
    pub slot: Slot,
    pub node: NodeName,
    pub node_id: NodeId,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Blocker {
    pub code: BlockerCode,
    pub target: String,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BlockerCode {
    NoEligibleNode,
    NoRoom,
    NoRoomToSurge,
    NoRoomToRollBack,
    RouteTaken,
    OperationInProgress,
    BadAssignment,
    NoCertificate,
    LastProxy,
    NoDestination,
    NeedsVolumeMigration,
    LastReplica,
    NodeLost,
    NodeInUse,
    NeedsForce,
    VolumeInUse,
    VolumeUnavailable,
    CannotProgress,
    NeverDeleted,
    CannotReboot,
    NodeIsLeaving,
    UnknownSecret,
    SecretInUse,
    UnknownService,
    ServiceInUse,
    NodeCannotRun,
    AgentTooOld,
    UpgradeDue,
    CannotUpgrade,
    DataLeftBehind,
    DataWouldSplit,
    UnlistedVolume,
    HookNeedsSlots,
    NotOpen,
    PortTaken,
    PortsReordered,
    BehindNat,
    NetworkInUse,
    #[serde(other)]
    Other,
}

/// What one proxy will do, from the start of the operation to its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProxyForecast {
    pub name: NodeName,
    #[serde(flatten)]
    pub reload_decision: ReloadDecision,
    pub ops: Vec<OpCount>,
    /// The node has needed no proxy so far. The verdict is then `reload`, as for any first render.
    #[serde(default)]
    pub starts: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OpCount {
    pub kind: String,
    pub count: usize,
}

/// How people are told which fleet is meant.
pub fn fleet_label(id: FleetId, name: Option<&FleetName>) -> String {
    name.map_or_else(|| id.to_string(), |name| format!("{name} ({id})"))
}

impl Plan {
    pub fn fleet_label(&self) -> String {
        fleet_label(self.fleet, self.fleet_name.as_ref())
    }

    pub fn changes_nothing(&self) -> bool {
        self.changes.is_empty() && self.blockers.is_empty()
    }

    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).expect("our types have string keys")
    }

    /// Sets `plan_id` from the rest.
    #[must_use]
    pub fn sealed(self) -> Self {
        Self { plan_id: Digest::of(canonical::without(&self, &UNSEALED)), ..self }
    }

    /// Reads a plan, refusing one that no longer matches its id.
    ///
    /// The digest is taken of the JSON as given, so an added key counts as an edit, and a plan from
    /// an earlier release keeps its id.
    pub fn verified(json: &str) -> Result<Self, Problem> {
        #[derive(Deserialize)]
        struct PlanHead {
            plan_id: Option<String>,
            #[serde(default)]
            version: u64,
        }
        let unreadable = |why: &dyn fmt::Display| {
            Problem::new(ProblemCode::BadRequest, format_args!("this is not a plan: {why}"))
        };
        let PlanHead { plan_id, version } =
            serde_json::from_str(json).map_err(|it| unreadable(&it))?;
        let claimed = plan_id.ok_or_else(|| unreadable(&"it has no plan_id"))?;
        if version > PLAN_FORMAT.into() {
            return Err(Problem::new(
                ProblemCode::EditedPlan,
                format_args!(
                    "the plan has format {version}; this release reads up to {PLAN_FORMAT}"
                ),
            ));
        }
        let sealed = canonical::of_text(json, &UNSEALED).map_err(|error| unreadable(&error))?;
        if claimed != Digest::of(sealed).to_string() {
            return Err(Problem::new(
                ProblemCode::EditedPlan,
                "the plan was edited after it was made: it does not match its plan_id",
            ));
        }
        serde_json::from_str(json).map_err(|error| unreadable(&error))
    }
}

//! A plan: what a change would do, for a person to review. This is also the saved file's format.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::digest::Digest;
use crate::fleet_file::FleetFile;
use crate::ids::{FleetId, NodeId, NodeName, Revision, ServiceName, Slot};
use crate::proxy::decision::Ruling;
use crate::service::Artifact;
use crate::units::{Size, Timestamp};
use crate::wire::{Problem, ProblemCode};

pub const PLAN_FORMAT: u32 = 1;
pub const MAX_UNNAMED_SERVICES: usize = 100;
pub const MAX_PLAN_SIZE: Size = Size(64 << 20);

/// What the operator asked for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "mode", rename_all = "snake_case")]
pub enum Intent {
    Apply { file: FleetFile, prune: bool },
    Scale { service: ServiceName, count: u32 },
    Restart { service: ServiceName },
    Remove { service: ServiceName },
    DrainProxy { proxy: NodeName },
    ReturnProxy { proxy: NodeName },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Apply,
    Scale,
    Restart,
    Remove,
    DrainProxy,
    ReturnProxy,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Apply => "apply",
            Self::Scale => "scale",
            Self::Restart => "restart",
            Self::Remove => "remove",
            Self::DrainProxy => "proxy drain",
            Self::ReturnProxy => "proxy return",
        })
    }
}

impl Intent {
    pub fn mode(&self) -> Mode {
        match self {
            Self::Apply { .. } => Mode::Apply,
            Self::Scale { .. } => Mode::Scale,
            Self::Restart { .. } => Mode::Restart,
            Self::Remove { .. } => Mode::Remove,
            Self::DrainProxy { .. } => Mode::DrainProxy,
            Self::ReturnProxy { .. } => Mode::ReturnProxy,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanKind {
    Deployment,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub version: u32,
    pub kind: PlanKind,
    pub mode: Mode,
    /// The digest of everything here but itself and `created_at`.
    pub plan_id: Digest,
    pub created_at: Timestamp,
    pub fleet: FleetId,
    /// What changes: services, the tables `[fleet]` and `[proxy]`, or one proxy.
    pub targets: Vec<String>,
    pub executable: bool,
    pub blockers: Vec<Blocker>,
    pub changes: Vec<Change>,
    pub moves: Vec<Move>,
    pub proxies: Vec<ProxyForecast>,
    /// The project's services that the file no longer names, up to [`MAX_UNNAMED_SERVICES`].
    /// Only `--prune` removes them.
    pub unnamed_services: Vec<ServiceName>,
    pub unnamed_service_count: usize,
    pub warnings: Vec<String>,
    /// What the coordinator must hold before the plan can run.
    pub artifacts: Vec<Artifact>,
    pub intent: Intent,
}

/// What happens to one target.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub target: String,
    pub kind: ChangeKind,
    /// The revision that the plan was made against; 0 for a new service.
    pub input_revision: Revision,
    /// The digest of the target's new definition.
    pub result: Option<Digest>,
    pub edits: Vec<Edit>,
    pub actions: Vec<Action>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Create,
    Update,
    Restart,
    Remove,
}

/// One key of the fleet file, before and after.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub key: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Action {
    pub slot: Slot,
    pub kind: ActionKind,
    pub node: NodeName,
    pub node_id: NodeId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    Start,
    Replace,
    Stop,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub service: ServiceName,
    pub slot: Slot,
    pub from: NodeName,
    pub to: NodeName,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub code: BlockerCode,
    pub target: String,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockerCode {
    NoEligibleNode,
    NoRoom,
    NoRoomToSurge,
    RouteTaken,
    OwnedByAnotherProject,
    OperationInProgress,
    BadAssignment,
    NoCertificate,
    LastProxy,
    #[serde(other)]
    Other,
}

/// What one proxy will do, from the start of the operation to its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyForecast {
    pub name: NodeName,
    #[serde(flatten)]
    pub ruling: Ruling,
    pub ops: Vec<OpCount>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpCount {
    pub kind: String,
    pub count: usize,
}

impl Plan {
    pub fn changes_nothing(&self) -> bool {
        self.changes.is_empty() && self.blockers.is_empty()
    }

    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).expect("our types have string keys")
    }

    /// Sets `plan_id` from the rest.
    #[must_use]
    pub fn sealed(self) -> Self {
        Self { plan_id: id_of(self.to_json()), ..self }
    }

    /// Reads a plan, refusing one that no longer matches its id.
    ///
    /// The digest is taken of the JSON as given, so an added key counts as an edit, and a plan from
    /// an earlier release keeps its id.
    pub fn verified(json: &Value) -> Result<Self, Problem> {
        let unreadable = |why: &dyn fmt::Display| {
            Problem::new(ProblemCode::BadRequest, format_args!("this is not a plan: {why}"))
        };
        let claimed = json.get("plan_id").and_then(Value::as_str);
        let claimed = claimed.ok_or_else(|| unreadable(&"it has no plan_id"))?;
        let version = json.get("version").and_then(Value::as_u64).unwrap_or(0);
        if version > PLAN_FORMAT.into() {
            return Err(Problem::new(
                ProblemCode::EditedPlan,
                format_args!(
                    "the plan has format {version}; this release reads up to {PLAN_FORMAT}"
                ),
            ));
        }
        if claimed != id_of(json.clone()).to_string() {
            return Err(Problem::new(
                ProblemCode::EditedPlan,
                "the plan was edited after it was made: it does not match its plan_id",
            ));
        }
        Self::deserialize(json).map_err(|error| unreadable(&error))
    }
}

fn id_of(mut json: Value) -> Digest {
    if let Some(fields) = json.as_object_mut() {
        fields.remove("plan_id");
        fields.remove("created_at");
    }
    json.sort_all_objects();
    Digest::of(json.to_string())
}

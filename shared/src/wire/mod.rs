//! What the daemons and the CLI send each other. Unknown fields are tolerated, so versions can mix.

pub mod backup;
pub mod copy;
pub mod credentials;
pub mod exec;
pub mod firewall;
pub mod logs;
pub mod manual;
pub mod mesh;
pub mod names;
pub mod node;
pub mod package;
pub mod provider;
pub mod proxy;
pub mod replica;
pub mod snapshot;
pub mod standby;
pub mod tally;
pub mod workload;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{Epoch, EventId, FleetId, Generation};

/// Orders the coordinator's commands. An agent refuses any that is older than one it has taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Fence {
    pub fleet: FleetId,
    pub epoch: Epoch,
    pub generation: Generation,
    /// The last event in the sender's store. By it a coordinator finds that its own store is older.
    #[serde(default)]
    pub history: EventId,
}

/// What an administrator's write may leave out.
impl Default for Fence {
    fn default() -> Self {
        Self::by_hand(FleetId::from_bits(0), Epoch(0), EventId(0))
    }
}

impl Fence {
    /// Marks an administrator's write. A coordinator's generations begin at 1, so this confirms
    /// none of its orders, and still keeps out those of earlier epochs.
    pub fn by_hand(fleet: FleetId, epoch: Epoch, history: EventId) -> Self {
        Self { fleet, epoch, generation: Generation(0), history }
    }

    pub fn is_by_hand(self) -> bool {
        self.generation == Generation(0)
    }

    /// Whether this is `other` or a later order in the same fleet.
    pub fn covers(self, other: Self) -> bool {
        self.fleet == other.fleet
            && (self.epoch, self.generation) >= (other.epoch, other.generation)
    }

    pub fn admit(self, highest: Option<Self>) -> Result<(), Problem> {
        match highest {
            Some(highest) if !self.covers(highest) && !self.is_by_hand() => Err(Problem::new(
                ProblemCode::StaleFence,
                format_args!(
                    "the node has taken orders from fleet {}, epoch {}, generation {}",
                    highest.fleet, highest.epoch, highest.generation
                ),
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemCode {
    BadRequest,
    Unauthenticated,
    Forbidden,
    NotFound,
    TooLarge,
    RateLimited,
    Conflict,
    /// An administrator drives the node.
    ManualMode,
    /// The caller is a node that has been removed from the fleet.
    Removed,
    StaleFence,
    StaleBaseline,
    StalePlan,
    EditedPlan,
    Blocked,
    /// No answer came, so the request may or may not have taken effect.
    Unavailable,
    Storage,
    #[serde(other)]
    Internal,
}

impl ProblemCode {
    fn status_and_title(self) -> (u16, &'static str) {
        match self {
            Self::BadRequest => (400, "Bad request"),
            Self::Unauthenticated => (401, "Credential required"),
            Self::Forbidden => (403, "Not allowed"),
            Self::NotFound => (404, "Not found"),
            Self::TooLarge => (413, "Too large"),
            Self::RateLimited => (429, "Too many requests"),
            Self::ManualMode => (409, "Manual mode"),
            Self::Conflict => (409, "Conflict"),
            Self::Removed => (410, "Removed from the fleet"),
            Self::StaleFence => (409, "Stale fence"),
            Self::StaleBaseline => (409, "Stale baseline"),
            Self::StalePlan => (409, "Stale plan"),
            Self::EditedPlan => (422, "Edited plan"),
            Self::Blocked => (409, "Plan blocked"),
            Self::Unavailable => (503, "Unavailable"),
            Self::Storage => (507, "Cannot store"),
            Self::Internal => (500, "Internal error"),
        }
    }
}

/// An HTTP error, as RFC 9457 problem details.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub code: ProblemCode,
    pub status: u16,
    pub title: String,
    pub detail: String,
    /// The client made it up, since no answer came.
    #[serde(skip)]
    pub is_unanswered: bool,
}

impl Problem {
    pub fn new(code: ProblemCode, detail: impl std::fmt::Display) -> Self {
        let (status, title) = code.status_and_title();
        Self {
            code,
            status,
            title: title.to_owned(),
            detail: format!("{detail:#}"),
            is_unanswered: false,
        }
    }

    pub fn unanswered(address: &str, cause: &str) -> Self {
        let detail = format_args!("no answer from {address}: {cause}");
        Self { is_unanswered: true, ..Self::new(ProblemCode::Unavailable, detail) }
    }
}

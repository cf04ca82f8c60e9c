//! Answers to questions that change nothing: why is it so, and what if nodes were lost?

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::plan::Move;
use crate::base::ids::{NodeName, ServiceName, Slot};
use crate::spec::placement::NodeSelector;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct WhyQuery {
    /// A service, `SERVICE/SLOT`, a replica's id, a node or an operation's number.
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub subjects: Vec<Subject>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Subject {
    pub kind: SubjectKind,
    pub name: String,
    pub state: String,
    pub reasons: Vec<String>,
    /// The last lines of a program that has failed.
    pub output: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SubjectKind {
    Service,
    Slot,
    Node,
    Operation,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LossQuery {
    pub lose: Vec<NodeSelector>,
}

/// What would happen if some nodes fell silent for good, all at once.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LossForecast {
    pub nodes: Vec<NodeName>,
    /// Whether everything would be served again with no one's help.
    pub survives: bool,
    pub brake_engages: bool,
    /// Why it would not survive.
    pub reasons: Vec<String>,
    /// Those with a replica on the nodes.
    pub services: Vec<ServiceLoss>,
    /// If the brake engages, these wait for `resume`.
    pub moves: Vec<Move>,
    pub remaining_proxies: Vec<NodeName>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ServiceLoss {
    pub name: ServiceName,
    pub lost_count: usize,
    /// With none, it is down until a slot has moved.
    pub remaining_count: usize,
    /// Slots that could not be replaced.
    pub stuck_slots: Vec<Slot>,
}

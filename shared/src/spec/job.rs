//! Commands that run to an end: jobs, one-off runs, and the command before a deploy.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require, require_period};
use super::service::MAX_WAIT;
use super::template::Template;
use crate::base::ids::OperationId;
use crate::base::schedule::Timetable;
use crate::base::text::shown_as_json_name;
use crate::base::units::{Period, Timestamp};

pub const MAX_KEPT_RUNS: u32 = 100;
pub const DEFAULT_KEPT_RUNS: u32 = 10;
pub const DEFAULT_TIME_LIMIT: Period = Period::seconds(3600);
/// Of one job or service at a time.
pub const MAX_ACTIVE_RUNS: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct JobSpec {
    /// Without it, the job runs only by `tidewall run`.
    pub schedule: Option<Timetable>,
    pub overlap: Overlap,
    pub timeout: Period,
    /// How late a run may still begin, after the coordinator was down or while another ran.
    pub catch_up: Period,
    pub kept_runs: u32,
}

/// What happens when a run is due while the last is still going.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    #[default]
    Skip,
    Wait,
    Replace,
    Allow,
}

impl std::str::FromStr for Overlap {
    type Err = crate::base::text::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde_json::Value::from(text))
            .map_err(|_| crate::invalid!("use \"skip\", \"wait\", \"replace\" or \"allow\""))
    }
}

impl JobSpec {
    pub(crate) fn check(&self) -> Result<(), BrokenRule> {
        require_period("timeout", self.timeout, 100)?;
        let sound = (Period::seconds(1)..=MAX_WAIT).contains(&self.catch_up);
        require(sound, "catch_up", format_args!("use 1s to {MAX_WAIT}"))?;
        let sound = (1..=MAX_KEPT_RUNS).contains(&self.kept_runs);
        require(sound, "keep", format_args!("use 1 to {MAX_KEPT_RUNS}"))
    }
}

/// It runs once, as a replica of the new revision would, before any does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BeforeDeploy {
    pub command: Vec<Template>,
    /// For several slots with volumes: whether it runs for each, or only for the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub each_slot: Option<bool>,
    pub timeout: Period,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Trigger {
    Schedule { due: Timestamp },
    Manual { by: String },
    BeforeDeploy { operation: OperationId },
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Schedule { due } => write!(f, "due {due}"),
            Self::Manual { by } => write!(f, "by {by}"),
            Self::BeforeDeploy { operation } => write!(f, "before_deploy of operation {operation}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    Queued,
    Running,
    Stopping,
    Succeeded,
    Failed,
    Skipped,
}

shown_as_json_name!(TaskState, Overlap);

impl TaskState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Skipped)
    }
}

//! Rules that follow a service's traffic: canaries and autoscaling. And its past revisions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::group::Share;
use super::rule::{BrokenRule, require, require_period};
use super::service::MAX_REPLICAS;
use crate::base::units::{Cpu, Period};

/// A new revision first gets a share of the traffic, beside the old one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Canary {
    pub traffic: Share,
    pub replicas: u32,
    /// More failed requests than this roll it back.
    pub max_errors: Share,
    /// It is not judged on fewer.
    pub min_requests: u32,
    /// Without it, only `tidewall promote` does.
    pub promote_after: Option<Period>,
}

impl Canary {
    pub(crate) fn check(&self, surge: u32) -> Result<(), BrokenRule> {
        let sound = (0.001..=0.99).contains(&f64::from(self.traffic));
        require(sound, "update.canary.traffic", "use 0.1% to 99%")?;
        require(
            (1..=surge).contains(&self.replicas),
            "update.canary",
            "canaries run beside the old replicas, so `replicas` must be from 1 to `update.surge`",
        )?;
        require_period("update.canary.promote_after", self.promote_after.unwrap_or_default(), 0)
    }
}

/// The targets are for each replica. The one that asks for the most replicas wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Autoscale {
    pub min: u32,
    pub max: u32,
    #[serde(rename = "millicpu")]
    pub cpu: Option<Cpu>,
    pub in_flight: Option<u32>,
    /// The load is averaged over this time.
    pub up_after: Period,
    pub down_after: Period,
}

impl Autoscale {
    pub(crate) fn check(&self) -> Result<(), BrokenRule> {
        require(self.min >= 1, "replicas.min", "the least is 1")?;
        require(
            (self.min..=MAX_REPLICAS).contains(&self.max),
            "replicas.max",
            format_args!("use {} to {MAX_REPLICAS}", self.min),
        )?;
        require(
            self.cpu.is_some() || self.in_flight.is_some(),
            "replicas",
            "give a target for each replica: `cpu`, `in_flight` or both",
        )?;
        require(self.cpu != Some(Cpu(0)), "replicas.cpu", "it must be above 0")?;
        require(self.in_flight != Some(0), "replicas.in_flight", "the least is 1")?;
        let sound = (Period::seconds(1)..=Period::seconds(3600)).contains(&self.up_after);
        require(sound, "replicas.up_after", "use 1s to 1h")?;
        require_period("replicas.down_after", self.down_after, 1000)
    }
}

//! What an operator wants of a group of nodes: a `[group.NAME]` table.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require, require_period};
use super::service::MAX_LAUNCH_BYTES;
use crate::base::schedule::Window;
use crate::base::text::{Invalid, quoted};
use crate::base::units::Period;
use crate::{invalid, serde_as_text};

pub const MAX_GROUPS: usize = 1000;
pub const MAX_GROUP_SIZE: u32 = MAX_INSTANCES as u32;

/// A part of a whole, in millionths. Written `0.5` or `"50%"`.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(into = "f64", from = "f64")]
pub struct Share(pub u64);

impl Share {
    pub const WHOLE: Self = Self(1_000_000);
}

impl From<Share> for f64 {
    fn from(share: Share) -> Self {
        share.0 as f64 / 1e6
    }
}

impl From<f64> for Share {
    fn from(fraction: f64) -> Self {
        Self((fraction * 1e6).round() as u64)
    }
}

impl FromStr for Share {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (number, whole) =
            text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        let fraction = number.trim().parse::<f64>().ok().map(|number| number / whole);
        fraction.filter(|fraction| (0.0..=1.0).contains(fraction)).map(Self::from).ok_or_else(
            || invalid!("{} is not a share: use 0 to 1, such as 0.5 or \"50%\"", quoted(text)),
        )
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", (self.0 as f64 / 1000.0).round() / 10.0)
    }
}

/// A number of nodes, or a percentage of the group's desired size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quota {
    Nodes(u32),
    Percent(u32),
}

impl Quota {
    pub fn rounded_up(self, size: u32) -> u32 {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => size.saturating_mul(percent).div_ceil(100),
        }
    }

    pub fn rounded_down(self, size: u32) -> u32 {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => size.saturating_mul(percent) / 100,
        }
    }
}

impl FromStr for Quota {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let at_most =
            |number: &str, most| number.trim().parse().ok().filter(|number| *number <= most);
        let quota = match text.trim().strip_suffix('%') {
            Some(percent) => at_most(percent, 100).map(Self::Percent),
            None => at_most(text, MAX_GROUP_SIZE).map(Self::Nodes),
        };
        quota.ok_or_else(|| invalid!("{} is not a number of nodes up to {MAX_GROUP_SIZE}, or a whole percentage such as \"15%\"", quoted(text)))
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

serde_as_text!(Quota);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GroupSpec {
    pub min: u32,
    /// Without it, the group never grows for demand.
    pub max: Option<u32>,
    /// How many of its nodes may be on their way out at once.
    pub removals: u32,
    /// For each step: a host to join, a call to succeed, a reboot.
    pub deadline: Period,
    /// How long the group rests after a failure.
    pub back_off: Period,
    pub scale_down: Option<ScaleDown>,
    pub recycle: Recycle,
    pub reboot: Reboot,
}

impl Default for GroupSpec {
    fn default() -> Self {
        Self {
            min: 1,
            max: None,
            removals: 10,
            deadline: Period::seconds(900),
            back_off: Period::seconds(180),
            scale_down: None,
            recycle: Recycle::default(),
            reboot: Reboot::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ScaleDown {
    pub below: Share,
    pub after: Period,
    /// `None` keeps lost nodes.
    pub lost_after: Option<Period>,
    /// What stays free of the group's CPU and of its memory.
    pub headroom: Share,
    /// After the group has grown. It is `after` unless it is set.
    pub cool_down: Period,
    pub discount_global: bool,
    pub recommend: bool,
}

impl Default for ScaleDown {
    fn default() -> Self {
        Self {
            below: Share(500_000),
            after: Period::seconds(600),
            lost_after: Some(Period::seconds(1200)),
            headroom: Share(0),
            cool_down: Period::seconds(600),
            discount_global: false,
            recommend: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Recycle {
    pub older_than: Option<Period>,
    pub jitter: Period,
    pub outdated: bool,
    pub surge: Quota,
    pub unavailable: Quota,
    pub window: Option<Window>,
    /// How long after joining a node is neither counted nor recycled.
    pub grace: Period,
    pub recommend: bool,
}

impl Default for Recycle {
    fn default() -> Self {
        Self {
            older_than: None,
            jitter: Period::ZERO,
            outdated: false,
            surge: Quota::Nodes(1),
            unavailable: Quota::Nodes(0),
            window: None,
            grace: Period::ZERO,
            recommend: false,
        }
    }
}

impl Recycle {
    pub fn can_progress_at(&self, size: u32) -> bool {
        self.surge.rounded_up(size) + self.unavailable.rounded_down(size) > 0
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reboot {
    /// Run on the drained node, before it reboots.
    pub command: Vec<String>,
    /// Whenever the host has its reboot-required file.
    pub when_required: bool,
    pub stop_persistent: bool,
    /// It is that of `recycle` unless it is set.
    pub window: Option<Window>,
}

impl GroupSpec {
    pub fn check(&self) -> Result<(), BrokenRule> {
        let most = format_args!("the limit is {MAX_GROUP_SIZE}");
        require(self.min <= MAX_GROUP_SIZE, "min", most)?;
        let max = self.max.unwrap_or(MAX_GROUP_SIZE);
        require(max <= MAX_GROUP_SIZE, "max", most)?;
        require(max >= self.min, "max", format_args!("it is below `min`, which is {}", self.min))?;
        require(self.removals > 0, "removals", "with 0, no node could ever be removed")?;
        require_period("deadline", self.deadline, 100)?;
        require_period("back_off", self.back_off, 100)?;
        if let Some(rule) = self.scale_down {
            require(rule.below <= Share::WHOLE, "scale_down.below", "the limit is 1")?;
            require(
                rule.headroom < Share::WHOLE,
                "scale_down.headroom",
                "with all of the group kept free, no node could ever be removed",
            )?;
        }

        let Recycle { older_than, jitter, surge, unavailable, grace, .. } = self.recycle;
        require(
            self.recycle.can_progress_at(max.max(1)),
            "recycle",
            format_args!(
                "with `surge` {surge} and `unavailable` {unavailable}, no node \
                 could ever be replaced{}",
                self.max
                    .filter(|_| unavailable.rounded_up(1) > 0)
                    .map(|max| format!(" in a group of at most {max}"))
                    .unwrap_or_default()
            ),
        )?;
        require(
            older_than.is_some() || jitter == Period::ZERO,
            "recycle.jitter",
            "it needs `older_than`",
        )?;
        require(
            older_than.is_none_or(|age| age > grace && age >= Period::seconds(1)),
            "recycle.older_than",
            "it must be at least 1s and longer than `grace`, or a new node would be too old at once",
        )?;
        require_period("recycle.grace", grace, 0)?;

        let command = &self.reboot.command;
        require(
            command.iter().map(String::len).sum::<usize>() <= MAX_LAUNCH_BYTES,
            "reboot.command",
            "it is over the limit of 128KiB",
        )?;
        require(
            command.first().is_none_or(|program| !program.is_empty()),
            "reboot.command",
            "it must name a program",
        )?;
        require(
            !command.iter().any(|word| word.contains('\0')),
            "reboot.command",
            "it holds a NUL character",
        )
    }
}

pub const MAX_INSTANCES: usize = 10_000;

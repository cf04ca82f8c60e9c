//! How the rules of the fleet file's tables are stated.

use std::fmt;

use super::service::MAX_WAIT;
use crate::base::text::Invalid;
use crate::base::units::Period;
use crate::invalid;

/// A rule that a table breaks, with the fleet file key to blame.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct BrokenRule {
    pub key: &'static str,
    pub problem: Invalid,
}

pub(crate) fn require(
    is_met: bool,
    key: &'static str,
    problem: impl fmt::Display,
) -> Result<(), BrokenRule> {
    if is_met { Ok(()) } else { Err(BrokenRule { key, problem: invalid!("{problem}") }) }
}

pub(crate) fn require_period(
    key: &'static str,
    period: Period,
    least_ms: u64,
) -> Result<(), BrokenRule> {
    let checked = period.within(Period::milliseconds(least_ms), MAX_WAIT);
    checked.map(drop).map_err(|problem| BrokenRule { key, problem })
}

//! When many nodes fall silent together, the fault is more likely the coordinator's own than
//! theirs, and moving their slots would crowd the rest for nothing.

use std::collections::BTreeSet;
use std::fmt;

use shared::base::ids::NodeId;
use shared::base::units::{Moment, Period};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BrakeCause {
    Silence {
        silent: usize,
        of: usize,
    },
    /// The silence is ending. Nodes come back one by one, and the last must not count as dead.
    Recovery {
        until: Moment,
    },
    Pause {
        time: Period,
        until: Moment,
    },
}

impl fmt::Display for BrakeCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence { silent, of } => write!(f, "{silent} of {of} nodes are silent"),
            Self::Recovery { .. } => {
                f.write_str("most nodes were silent a moment ago, and some still are")
            }
            Self::Pause { time, .. } => write!(f, "the coordinator was paused for {time}"),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Brake {
    cause: Option<BrakeCause>,
    /// Silent nodes that an operator has taken for dead. They count again once they have answered.
    waived: BTreeSet<NodeId>,
}

impl Brake {
    pub fn would_engage(silent: usize, of: usize) -> bool {
        silent >= 2 && 2 * silent > of
    }

    pub fn cause(&self) -> Option<BrakeCause> {
        self.cause
    }

    pub fn is_engaged(&self) -> bool {
        self.cause.is_some()
    }

    pub fn waives(&self, node: NodeId) -> bool {
        self.waived.contains(&node)
    }

    /// `member_count` is asked only when it matters.
    pub fn review(
        &mut self,
        silent: &BTreeSet<NodeId>,
        member_count: impl FnOnce() -> usize,
        now: Moment,
        lost_after: Period,
    ) {
        self.waived.retain(|node| silent.contains(node));
        let silent = silent.len() - self.waived.len();
        let of = if silent >= 2 { member_count().saturating_sub(self.waived.len()) } else { 0 };
        self.cause = match self.cause {
            _ if Self::would_engage(silent, of) => Some(BrakeCause::Silence { silent, of }),
            Some(BrakeCause::Silence { .. }) if silent > 0 => {
                Some(BrakeCause::Recovery { until: now + lost_after })
            }
            Some(BrakeCause::Recovery { until }) if silent > 0 && now < until => self.cause,
            Some(BrakeCause::Pause { until, .. }) if now < until => self.cause,
            _ => None,
        };
    }

    pub fn note_pause(&mut self, time: Period, until: Moment) {
        self.cause = Some(BrakeCause::Pause { time, until });
    }

    pub fn lift(&mut self, silent: &BTreeSet<NodeId>) {
        *self = Self { cause: None, waived: silent.clone() };
    }

    pub fn lifts_at(&self) -> Option<Moment> {
        match self.cause? {
            BrakeCause::Silence { .. } => None,
            BrakeCause::Recovery { until } | BrakeCause::Pause { until, .. } => Some(until),
        }
    }
}

//! A store that may be behind its fleet.

use serde::{Deserialize, Serialize};
use shared::api::recovery::HoldCause;
use shared::base::ids::{EventId, Revision};

use super::Counters;

/// How far a store had come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub revision: Revision,
    pub event: EventId,
}

impl Mark {
    pub fn of(counters: Counters) -> Self {
        Self { revision: counters.revision, event: counters.event }
    }

    pub fn is_past(self, other: Self) -> bool {
        self.revision > other.revision || self.event > other.event
    }
}

/// While there is one, the coordinator sends no order to any node or provider.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub cause: HoldCause,
    /// The store is trusted up to here.
    pub known: Mark,
}

//! Every decision that Tidewall makes. Equal inputs give equal results: there is no I/O, no clock
//! and no unseeded randomness here.

pub mod absence;
pub mod acme;
pub mod authority;
pub mod coordinators;
pub mod deploy;
pub mod explain;
pub mod fleet;
pub mod lapses;
pub mod movement;
pub mod observed;
pub mod placement;
pub mod proposal;
pub mod reaper;
pub mod recovery;
pub mod render;
mod risks;
pub mod rollout;
mod runs;
pub mod scaledown;
pub mod sources;
pub mod status;
pub mod upkeep;

use shared::units::{Moment, Timestamp};

/// The time, as the caller read it. Deadlines use `moment` alone.
#[derive(Debug, Clone, Copy, Default)]
pub struct Now {
    pub moment: Moment,
    pub wall: Timestamp,
}

//! Bounds how many wanted sets are in memory at once, when a change concerns thousands of nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use shared::ids::NodeId;
use shared::units::Moment;

const MOST_AT_ONCE: usize = 500;
/// A call stops counting after this long, so that slow nodes cannot hold up the others.
const PATIENCE: Duration = Duration::from_secs(2);

/// When each call that counts began.
#[derive(Default)]
pub struct Pacing(BTreeMap<NodeId, Moment>);

impl Pacing {
    pub fn forget_slow_calls(&mut self, now: Moment) {
        self.0.retain(|_, began| now < *began + PATIENCE);
    }

    /// Counts the call, unless there are too many.
    pub fn admits(&mut self, node: NodeId, now: Moment) -> bool {
        let has_room = self.0.len() < MOST_AT_ONCE;
        self.0.extend(has_room.then_some((node, now)));
        has_room
    }

    pub fn end(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    /// When there will be room again even if no call ends.
    pub fn opens_at(&self) -> Option<Moment> {
        let full = Some(&self.0).filter(|calls| calls.len() >= MOST_AT_ONCE)?;
        full.values().min().map(|began| *began + PATIENCE)
    }
}

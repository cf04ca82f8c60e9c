//! What the engine knows of the other coordinators.

use planner::leadership::successor;
use shared::base::ids::NodeName;
use shared::base::units::Now;
use state::observed::Coordinator;

use crate::Engine;

impl Engine {
    pub fn observe_coordinators(&mut self, all: Vec<Coordinator>) {
        if self.observed.coordinators != all {
            self.fleet.mark_upkeep();
        }
        self.observed.coordinators = all;
    }

    pub fn note_election(&mut self, leader: &NodeName, now: Now) {
        self.fleet.log(now, None, format!("{leader} leads"));
    }

    /// The coordinator to hand over to, before any order of this round is sent.
    pub fn successor_of(&self, leader: &NodeName) -> Option<NodeName> {
        successor(&self.fleet, &self.observed.coordinators, leader).map(|it| it.name.clone())
    }
}

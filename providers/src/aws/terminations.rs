//! Terminating an instance in a group has no idempotency token, and AWS can go on describing the
//! instance as in service for a while. So a look at it is not enough to rule out lowering the
//! group's size twice, and recent requests are remembered too.

use std::collections::BTreeMap;
use std::time::Duration;

use shared::wire::provider::InstanceId;
use tokio::time::Instant;

/// After this long, a request that has not shown is taken to have been lost.
pub const SETTLING_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TerminationOutcome {
    Accepted,
    Unknown,
}

#[derive(Default)]
pub struct Terminations(BTreeMap<InstanceId, (TerminationOutcome, Instant)>);

impl Terminations {
    pub fn recent(&mut self, id: &InstanceId) -> Option<TerminationOutcome> {
        self.0.retain(|_, (_, noted)| noted.elapsed() < SETTLING_TIME);
        self.0.get(id).map(|(outcome, _)| *outcome)
    }

    pub fn note(&mut self, id: &InstanceId, outcome: TerminationOutcome) {
        self.0.insert(id.clone(), (outcome, Instant::now()));
    }

    pub fn forget(&mut self, id: &InstanceId) {
        self.0.remove(id);
    }
}

//! The cases in which requests may have failed, which the promise of no failed request leaves out.

use std::collections::BTreeMap;

use shared::base::ids::ServiceName;

use super::Fleet;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disruption {
    /// A replica was stopped with requests or connections that had outlived its `drain` time.
    DrainExpired(ServiceName),
    /// A replica crashed, failed to start, or was found unhealthy.
    Failure(ServiceName),
    /// A serving replica was stopped before its successor could start.
    PersistentStop(ServiceName),
    /// A plan with `--force` was carried out.
    Forced,
}

/// Since this coordinator started.
#[derive(Debug, Clone, Default)]
pub struct Disruptions(BTreeMap<Disruption, u64>);

impl Disruptions {
    pub fn add(&mut self, disruption: Disruption, count: u64, fleet: &Fleet) {
        if !self.0.contains_key(&disruption) {
            self.0.retain(|disruption, _| match disruption {
                Disruption::DrainExpired(name)
                | Disruption::Failure(name)
                | Disruption::PersistentStop(name) => fleet.service(name).is_some(),
                Disruption::Forced => true,
            });
        }
        *self.0.entry(disruption).or_default() += count;
    }

    pub fn count(&self, disruption: &Disruption) -> u64 {
        self.0.get(disruption).copied().unwrap_or_default()
    }
}

//! The cases in which requests may have failed, which the promise of no failed request leaves out.

use std::collections::BTreeMap;

use shared::ids::ServiceName;

use crate::fleet::Fleet;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lapse {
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
pub struct Lapses(BTreeMap<Lapse, u64>);

impl Lapses {
    pub fn add(&mut self, lapse: Lapse, count: u64, fleet: &Fleet) {
        if !self.0.contains_key(&lapse) {
            self.0.retain(|lapse, _| match lapse {
                Lapse::DrainExpired(name) | Lapse::Failure(name) | Lapse::PersistentStop(name) => {
                    fleet.service(name).is_some()
                }
                Lapse::Forced => true,
            });
        }
        *self.0.entry(lapse).or_default() += count;
    }

    pub fn count(&self, lapse: &Lapse) -> u64 {
        self.0.get(lapse).copied().unwrap_or_default()
    }
}

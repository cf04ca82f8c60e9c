//! The engine's part in a change of the fleet's keys, which only its caller has.

use std::sync::Arc;

use planner::operations::rotation;
use shared::api::plan::Plan;
use shared::base::digest::Digest;
use shared::base::ids::{NodeName, OperationId};
use shared::base::units::Now;
use shared::wire::Problem;
use shared::wire::credentials::CaTrust;
use state::fleet::Resealer;
use state::records::{CaRecord, Target};

use super::Engine;

impl Engine {
    /// Returns whether that is news.
    pub fn observe_own_keys(&mut self, report: Result<CaTrust, String>) -> bool {
        self.observed.keys.own.replace(report.clone()) != Some(report)
    }

    pub fn has_yet_to_report(&self, trust: CaTrust) -> bool {
        self.observed.keys.own != Some(Ok(trust))
    }

    /// As an event of the rotation's operation.
    pub fn note_in_rotation(&mut self, message: String, now: Now) {
        let operation = self.fleet.operation_on(&Target::Ca).map(|it| it.id);
        self.fleet.log(now, operation, message);
    }

    /// Of one among several coordinators, which may be this one.
    pub fn observe_keys(&mut self, coordinator: NodeName, report: Result<CaTrust, String>) {
        self.observed.keys.by_name.insert(coordinator, report);
    }

    /// The new CA, if [`Self::switch_keys`] is due.
    pub fn due_switch(&self) -> Option<Digest> {
        let may_write = self.hold.allows_orders(&self.fleet) && !self.cannot_store();
        rotation::due_switch(&self.fleet, &self.observed).filter(|_| may_write)
    }

    /// `plans` take the place of the stored ones that have sealed values.
    pub fn switch_keys(
        &mut self,
        resealer: &dyn Resealer,
        plans: Vec<(OperationId, Arc<Plan>)>,
        now: Now,
    ) {
        rotation::switch(&mut self.fleet, resealer, now);
        for (operation, plan) in plans {
            self.fleet.keep_plan(operation, plan);
        }
    }

    pub fn carry_over(&mut self, who: &str, name: String, now: Now) -> Result<(), Problem> {
        rotation::carry_over(&mut self.fleet, who, name, now)
    }

    /// For a store that is behind the coordinator's key files.
    pub fn take_later_keys(&mut self, record: CaRecord) {
        self.fleet.set_ca(record);
    }

    /// For records that have come from elsewhere, and may be under the rotation's other key.
    pub fn reseal(&mut self, resealer: &dyn Resealer) {
        self.fleet.reseal(resealer);
    }
}

//! `volume migrate` and `volume attach`: copy → stop → copy the rest and verify → hand over → start.
//!
//! Ownership changes in one commit. A failure before it leaves the slot on the source, and one after
//! it on the target.

mod plan;
mod steps;

pub(super) use plan::{attach, migrate};
use shared::api::status::Failure;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Gates, Migration, MigrationStep, Operation};
pub(crate) use steps::grants;
pub use steps::{Transfer, transfers};

use super::Kind;
use super::runner;
use crate::handover::{Constraints, Detour};
use crate::step::Step;

pub(super) struct Migrate;

impl Kind for Migrate {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        if operation.gates.migration.as_ref().is_some_and(|it| it.step == MigrationStep::HandedOver)
        {
            return runner::end_unfinished(step, operation, failure);
        }
        steps::discard_copies(step.fleet, operation);
        runner::roll_back(step, operation, failure);
    }

    fn describe(&self, fleet: &Fleet, _: &Observed, operation: &Operation) -> Option<String> {
        steps::describe(fleet, operation)
    }

    /// The slot runs on the source, and then nowhere until the target owns its data.
    fn constrain(&self, operation: &Operation, constraints: &mut Constraints) {
        let Some(Migration { slot, from, step, .. }) = operation.gates.migration else { return };
        constraints.detour = match step {
            MigrationStep::Copying => Some(Detour { slot, node: Some(from) }),
            MigrationStep::Stopping | MigrationStep::CopyingTheRest => {
                Some(Detour { slot, node: None })
            }
            MigrationStep::HandedOver => None,
        };
    }

    fn advance_gates(
        &self,
        step: &mut Step,
        operation: &Operation,
        gates: &mut Gates,
    ) -> Result<(), Failure> {
        steps::advance(step, operation, gates)
    }
}

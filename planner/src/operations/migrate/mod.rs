//! `volume migrate` and `volume attach`: copy → stop → copy the rest and verify → hand over → start.
//! `volume restore` and `volume promote` have no rest to copy.
//!
//! Ownership changes in one commit. A failure before it leaves the slot on the source, and one after
//! it on the target.

pub(super) mod party;
mod plan;
mod restore;
mod steps;

pub(super) use plan::{attach, migrate, with_moves};
pub(super) use restore::{promote, restore};
use shared::api::status::Failure;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Gates, MigrationStep, Operation};
pub use steps::{Transfer, transfers};
pub(crate) use steps::{advance, call_off, describe, detours, grants};

use super::Kind;
use super::runner;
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

    fn advance_gates(
        &self,
        _: &runner::Context,
        step: &mut Step,
        operation: &Operation,
        gates: &mut Gates,
    ) -> Result<(), Failure> {
        steps::advance(step, operation, gates, true)
    }
}

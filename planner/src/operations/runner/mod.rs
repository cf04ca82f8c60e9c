//! Takes each running operation through its stages, and gives up on it when its time has run out.
//!
//! rolling → switching → retiring → the kind's own stages → closing → counting → ended

mod account;
mod canary;
mod certificates;
mod counting;
mod deadlines;
mod gates;
mod progress;
mod proof;
mod roll_back;
mod stages;

use std::collections::BTreeMap;

pub(crate) use deadlines::Clock;
pub(crate) use gates::has_rolled;
use rand::rngs::SmallRng;
pub(crate) use roll_back::{abandon, roll_back};
use shared::api::status::Failure;
use shared::base::ids::OperationId;
use shared::base::units::Moment;
pub(crate) use stages::end_unfinished;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Operation, Stage};

use super::kind_of;
use crate::handover::Handovers;
use crate::proxy::routing::Routing;
use crate::step::Step;

/// What an operation is judged by, beside the records and the reports.
pub(crate) struct Context<'a> {
    pub routing: &'a Routing,
    pub handovers: &'a Handovers,
}

/// One step of one operation.
pub(crate) struct Turn<'a, 'b> {
    pub context: &'a Context<'a>,
    pub step: &'a mut Step<'b>,
    pub rng: &'a mut SmallRng,
    pub operation: &'a Operation,
    pub clock: &'a mut Clock,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Advance {
    Waits,
    Changed,
}

/// The timers of the running operations. Losing them only restarts deadlines.
#[derive(Default)]
pub(crate) struct Runner {
    clocks: BTreeMap<OperationId, Clock>,
}

impl Runner {
    /// Returns whether any operation changed, in which case the services need another look.
    pub fn advance(&mut self, context: &Context, step: &mut Step, rng: &mut SmallRng) -> bool {
        let running: Vec<_> = step.fleet.running_operations().cloned().collect();
        self.clocks.retain(|id, _| running.iter().any(|operation| operation.id == *id));
        // One change at a time, so that each is judged on a render that includes the last.
        running.iter().any(|operation| match self.advance_one(context, step, rng, operation) {
            Ok(advance) => advance == Advance::Changed,
            Err(failure) => {
                self.give_up(context, step, operation, failure);
                true
            }
        })
    }

    fn advance_one(
        &mut self,
        context: &Context,
        step: &mut Step,
        rng: &mut SmallRng,
        operation: &Operation,
    ) -> Result<Advance, Failure> {
        let known = self.clocks.remove(&operation.id);
        if operation.paused
            && !operation.is_settled()
            && !kind_of(operation.mode).pauses_by_itself()
        {
            let casualty = progress::casualty(context, operation);
            return casualty
                .or_else(|| canary::failure(step, operation))
                .map_or(Ok(Advance::Waits), Err);
        }
        let clock = self
            .clocks
            .entry(operation.id)
            .insert_entry(Clock::of(context, step, operation, known))
            .into_mut();
        if operation.stage == Stage::Counting {
            return Ok(counting::advance(context, step, operation, clock));
        }
        kind_of(operation.mode).advance(Turn { context, step, rng, operation, clock })
    }

    pub fn give_up(
        &self,
        context: &Context,
        step: &mut Step,
        operation: &Operation,
        failure: Failure,
    ) {
        let kind = kind_of(operation.mode);
        if operation.is_settled() {
            return;
        }
        if operation.failure.is_none() {
            kind.give_up(step, operation, failure);
        } else {
            let waits = self.describe(context, step.fleet, step.observed, operation);
            kind.abandon(step, operation, failure, waits);
        }
    }

    pub fn describe(
        &self,
        context: &Context,
        fleet: &Fleet,
        observed: &Observed,
        operation: &Operation,
    ) -> Vec<String> {
        account::describe(context, fleet, observed, operation, self.clocks.get(&operation.id))
    }

    pub fn wake_at(&self) -> Option<Moment> {
        self.clocks.values().filter_map(|clock| clock.wake_at).min()
    }

    /// For a fleet whose journal was undone.
    pub fn revert(&mut self, fleet: &Fleet) {
        self.clocks.retain(|id, clock| fleet.operation(*id).is_some_and(|it| clock.is_for(it)));
    }
}

/// The stages that most kinds share.
pub(crate) fn advance_stages(turn: Turn) -> Result<Advance, Failure> {
    let Turn { context, step, rng, operation, clock } = turn;
    let mut gates = operation.gates.clone();
    proof::note_excused(step, operation, &mut gates);
    if let Some(failure) = canary::failure(step, operation) {
        return Err(failure);
    }
    canary::promote_proven(step, operation, clock, &mut gates);
    gates::advance_gates(context, step, rng, operation, clock, &mut gates)?;
    kind_of(operation.mode).advance_gates(context, step, operation, &mut gates)?;
    if gates != operation.gates {
        clock.active_at = step.now.moment;
        step.fleet.set_operation(Operation { gates, ..operation.clone() });
        return Ok(Advance::Changed);
    }
    proof::watch(step, operation, clock)?;
    if let Some(stage) = progress::next_stage(context, step, operation, clock) {
        stages::enter(step, operation.clone(), stage);
        return Ok(Advance::Changed);
    }
    deadlines::trouble(context, step, operation, clock).map_or(Ok(Advance::Waits), Err)
}

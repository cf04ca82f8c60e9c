//! What carries changes out: the operations, the handovers that they wait for, and the renders that follow.

use std::collections::BTreeSet;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use shared::api::status::Failure;
use shared::base::units::Moment;
use shared::wire::Fence;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Operation;

use crate::handover::{Handovers, WaitKind};
use crate::operations::{self, Context, Runner};
use crate::proxy::routing::Routing;
use crate::step::Step;

/// Nothing here is stored: losing it only restarts timers.
pub struct Rollout {
    pub routing: Routing,
    pub handovers: Handovers,
    runner: Runner,
    /// For ids and ports.
    pub(crate) rng: SmallRng,
    /// Whether a slot that had nowhere to go may have somewhere now.
    room_changed: bool,
}

impl Rollout {
    pub(crate) fn new(first: Fence, seed: u64) -> Self {
        Self {
            routing: Routing::new(first),
            handovers: Handovers::default(),
            runner: Runner::default(),
            rng: SmallRng::seed_from_u64(seed),
            room_changed: false,
        }
    }

    /// A node has become eligible, or the brake has lifted.
    pub fn reconsider(&mut self) {
        self.room_changed = true;
    }

    pub(crate) fn take_room_changed(&mut self) -> bool {
        std::mem::take(&mut self.room_changed)
    }

    /// Marks the services whose waits no report would end.
    pub(crate) fn mark_due_services(&mut self, step: &mut Step) {
        let (fleet, now) = (&mut *step.fleet, step.now.moment);
        fleet.mark_services(self.handovers.due(now).cloned());
        self.room_changed |= !fleet.dirty_nodes().is_empty();
        if fleet.dirty_nodes().iter().any(|node| fleet.node(*node).is_none()) {
            let freed = self.handovers.waiting(|wait| fleet.node(wait.on).is_none());
            fleet.mark_services(freed.cloned().collect::<Vec<_>>());
        }
    }

    /// Returns whether any service was marked.
    pub(crate) fn hand_over_marked(&mut self, step: &mut Step) -> bool {
        let marked = step.fleet.take_dirty_services();
        if marked.is_empty() {
            return false;
        }
        self.room_changed = true;
        // Whatever the others free may be the room that these wait for.
        let short_of_room: BTreeSet<_> =
            self.handovers.waiting(|wait| wait.kind == WaitKind::Room).cloned().collect();
        for name in marked.iter().chain(short_of_room.difference(&marked)) {
            let constraints = operations::constraints(step.fleet, name);
            let asks_proxies = self.handovers.advance(step, &mut self.rng, name, constraints);
            self.routing.follow_service(step.fleet, name, asks_proxies, step.fence);
        }
        true
    }

    /// Returns whether an operation has changed.
    pub(crate) fn advance_operations(&mut self, step: &mut Step) -> bool {
        let Self { routing, handovers, runner, rng, .. } = self;
        routing.follow_operations(step.fleet, step.fence);
        runner.advance(&Context { routing, handovers }, step, rng)
    }

    fn context(&self) -> Context<'_> {
        Context { routing: &self.routing, handovers: &self.handovers }
    }

    /// Turns the operation round, or ends it if it has been turned already.
    pub fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        self.runner.give_up(&self.context(), step, operation, failure);
    }

    /// In words, steps under way first.
    pub fn operation_waits(
        &self,
        operation: &Operation,
        fleet: &Fleet,
        observed: &Observed,
    ) -> Vec<String> {
        self.runner.describe(&self.context(), fleet, observed, operation)
    }

    pub(crate) fn wake_at(&self) -> Option<Moment> {
        self.handovers.wake_at().into_iter().chain(self.runner.wake_at()).min()
    }

    pub(crate) fn forget_timers(&mut self, fleet: &mut Fleet) {
        self.handovers.forget_timers(fleet);
        self.runner = Runner::default();
    }

    /// Comes back in line with a fleet whose journal was undone, and takes no step.
    pub fn revert(&mut self, fleet: &Fleet, fence: Fence) {
        self.routing.revert(fleet, fence);
        self.handovers.revert(fleet);
        self.runner.revert(fleet);
    }
}

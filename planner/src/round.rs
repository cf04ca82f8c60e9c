//! The one order in which controllers, handovers and operations run.

use std::time::Duration;

use shared::base::units::Moment;
use shared::wire::Fence;
use state::fleet::Fleet;
use state::records::Volume;

use crate::controllers::autoscale::Autoscaler;
use crate::controllers::cron::Cron;
use crate::controllers::groups::GroupController;
use crate::controllers::tasks::Tasks;
use crate::controllers::{acme, backups, failover, standbys};
use crate::handover::WaitKind;
use crate::operations::{purge, rename};
use crate::ports;
use crate::rollout::Rollout;
use crate::step::Step;

/// In one round. A pass changes one operation at most, so this is far above what a round needs. It
/// keeps a fault from stalling the coordinator; what is left waits for the next round.
const MOST_PASSES: usize = 100_000;
const MOST_GROUP_PASSES: usize = 1000;
/// Keeps a planner that never comes to rest from taking a whole core.
const PAUSE_WHEN_UNFINISHED: Duration = Duration::from_secs(1);

/// The wall clock may jump, and a node's loss writes no record, so copies are looked at this often.
const COPIES_INTERVAL: Duration = Duration::from_secs(5);

/// The planner's memory between rounds. Nothing here is stored: losing it only restarts timers.
pub struct Planner {
    pub rollout: Rollout,
    pub groups: GroupController,
    cron: Cron,
    tasks: Tasks,
    autoscaler: Autoscaler,
    copies_at: Option<Moment>,
    /// Set if the last round ran out of passes.
    retry_at: Option<Moment>,
}

impl Planner {
    pub fn new(first: Fence, seed: u64) -> Self {
        Self {
            rollout: Rollout::new(first, seed),
            groups: GroupController::new(!seed),
            cron: Cron::default(),
            tasks: Tasks::default(),
            autoscaler: Autoscaler::default(),
            copies_at: None,
            retry_at: None,
        }
    }

    /// Takes every step that the facts allow. The changes are left in the fleet's journal.
    pub fn advance(&mut self, step: &mut Step) {
        self.retry_at = None;
        // Groups go first, so that a node which must never serve gets no replica.
        self.groups.advance(step, &mut self.rollout);
        for _ in 0..MOST_GROUP_PASSES {
            if !self.settle(step) {
                break;
            } else if !self.groups.advance(step, &mut self.rollout) {
                return;
            }
        }
        self.retry_at = Some(step.now.moment + PAUSE_WHEN_UNFINISHED);
        self.rollout.routing.follow_settings(step.fleet, step.fence);
    }

    /// Returns whether nothing is left to do.
    fn settle(&mut self, step: &mut Step) -> bool {
        self.rollout.mark_due_services(step);
        purge::confirm_purges(step);
        ports::prepare_new_edges(step, &mut self.rollout.rng);
        (0..MOST_PASSES).any(|_| !self.pass(step))
    }

    /// Stops at the first part that changes something, so that each sees those before it at rest.
    fn pass(&mut self, step: &mut Step) -> bool {
        self.rollout.hand_over_marked(step)
            || self.advance_workloads(step)
            || failover::advance(step, &mut self.rollout)
            || self.advance_proxies(step)
            || self.rollout.advance_operations(step)
            || self.advance_copies(step)
    }

    fn advance_copies(&mut self, step: &mut Step) -> bool {
        let is_due = self.copies_at.is_some_and(|at| at <= step.now.moment);
        if !(step.fleet.take_dirty_copies() || is_due) {
            return false;
        }
        let write_count = step.fleet.write_count();
        standbys::advance(step);
        backups::advance(step);
        let fleet = &*step.fleet;
        let asks = |it: &Volume| fleet.service(&it.id.service).is_some_and(|it| it.has_standby());
        let has_any = fleet.all_backups().next().is_some()
            || fleet.standbys().next().is_some()
            || fleet.volumes().any(asks);
        self.copies_at = has_any.then(|| step.now.moment + COPIES_INTERVAL);
        fleet.write_count() != write_count
    }

    fn advance_workloads(&mut self, step: &mut Step) -> bool {
        let (rollout, write_count) = (&mut self.rollout, step.fleet.write_count());
        self.cron.advance(step, &mut rollout.rng);
        self.tasks.advance(step, &mut rollout.rng);
        ports::close_unused_ports(step);
        rename::finish_renames(step);
        self.autoscaler.advance(step, rollout);
        for node in step.fleet.take_dirty_local_ports() {
            rollout.routing.follow_node(step.fleet, node, step.fence);
        }
        let has_changed = step.fleet.write_count() != write_count;
        if has_changed {
            // A task that has ended frees room.
            step.fleet.mark_services(
                rollout.handovers.waiting(|wait| wait.kind == WaitKind::Room).cloned(),
            );
            rollout.reconsider();
        }
        has_changed
    }

    fn advance_proxies(&mut self, step: &mut Step) -> bool {
        self.rollout.routing.follow_settings(step.fleet, step.fence);
        if step.fleet.take_dirty_certificates() {
            acme::reconcile(step.fleet, step.now);
            return true;
        }
        self.rollout.routing.follow_certificates(step.fleet, step.fence);
        false
    }

    /// Whether the last round ran out of passes, which points to a fault.
    pub fn is_unfinished(&self) -> bool {
        self.retry_at.is_some()
    }

    /// When a round is next needed even if nothing is reported.
    pub fn wake_at(&self) -> Option<Moment> {
        let Self { rollout, groups, cron, tasks, autoscaler, copies_at, retry_at } = self;
        let all = [
            rollout.wake_at(),
            groups.wake_at(),
            cron.wake_at,
            tasks.wake_at,
            autoscaler.wake_at,
            *copies_at,
            *retry_at,
        ];
        all.into_iter().flatten().min()
    }

    /// Every deadline and drain starts afresh, as after a restart of the coordinator.
    pub fn forget_timers(&mut self, fleet: &mut Fleet) {
        self.rollout.forget_timers(fleet);
        self.autoscaler.forget_trends();
    }
}

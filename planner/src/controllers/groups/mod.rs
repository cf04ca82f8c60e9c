//! The steward: it grows and shrinks groups, and recycles and reboots their nodes.
//!
//! It has no stop logic of its own. It plans drains as an operator would, and stores each intent
//! before [`calls_due`] turns it into a call to a provider.

mod actuator;
mod binding;
mod calls;
mod displaced;
mod health_checks;
pub(crate) mod launches;
pub mod reaper;
mod reboots;
mod recycling;
mod removal;
mod requests;
mod returning;
pub mod scale_down;
mod shrinking;

use std::collections::BTreeMap;
use std::time::Duration;

pub use actuator::{ActuatorStatus, Deletion, Offer, Results, start_deletions};
pub use calls::{calls_due, known_instances};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use scale_down::Verdict;
use shared::api::plan::Intent;
use shared::base::ids::{GroupName, NodeId, OperationId};
use shared::base::text::joined;
use shared::base::units::{Moment, Period};
use state::fleet::Fleet;
use state::observed::Observed;

use crate::proposal::{self, Approval};
use crate::rollout::Rollout;
use crate::step::Step;

const LONGEST_REST: Duration = Duration::from_secs(10);
const LONGEST_BUSY_REST: Duration = Duration::from_secs(1);
const SHORTEST_REST: Duration = Duration::from_millis(50);
/// The most that a restart of the coordinator takes from a running timer.
const CLOCK_INTERVAL: Duration = Duration::from_secs(60);

/// What a deadline is kept for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Node(NodeId),
    /// With how many of its hosts have joined, so that each one starts the deadline afresh.
    Launch(GroupName, usize),
    Request(OperationId),
    /// Of a host that is back from a shutdown.
    Uptime(NodeId),
}

/// Its memory between steps. Losing it only restarts deadlines.
pub struct GroupController {
    rng: SmallRng,
    waiting_since: BTreeMap<Subject, Moment>,
    /// What each node that is wanted or on its way out waits for.
    pub(crate) waits: BTreeMap<NodeId, String>,
    /// Those of the last scale-down pass.
    pub(crate) verdicts: BTreeMap<NodeId, Verdict>,
    results: Results,
    survey_at: Option<Moment>,
    scale_down_at: Moment,
}

/// One step of the steward.
struct Round<'a, 'b> {
    groups: &'a mut GroupController,
    step: &'a mut Step<'b>,
    rollout: &'a mut Rollout,
}

impl GroupController {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: SmallRng::seed_from_u64(seed),
            waiting_since: BTreeMap::new(),
            waits: BTreeMap::new(),
            verdicts: BTreeMap::new(),
            results: Results::default(),
            survey_at: None,
            scale_down_at: Moment::default(),
        }
    }

    pub fn wake_at(&self) -> Option<Moment> {
        self.survey_at
    }

    /// Returns whether it changed anything. The changes are left in the fleet's journal.
    pub fn advance(&mut self, step: &mut Step, rollout: &mut Rollout) -> bool {
        let (now, write_count) = (step.now.moment, step.fleet.write_count());
        let is_due = step.fleet.take_dirty_upkeep() || self.survey_at.is_some_and(|at| at <= now);
        if step.observed.brake.is_engaged() {
            self.waiting_since.clear();
        }
        let mut round = Round { groups: self, step, rollout };
        if is_due {
            round.bind_instances();
        }
        round.advance_removals();
        round.take_results();
        round.advance_requests();
        if is_due {
            round.survey();
        }
        // Last, since the survey would take a node that has no slot yet for one that is not needed.
        round.grow_for_lost_slots();
        let changed = step.fleet.write_count() != write_count;
        if changed
            || (is_due
                && now - step.fleet.counters().clock >= CLOCK_INTERVAL
                && has_running_timer(step.fleet))
        {
            step.fleet.store_clock(now);
        }
        changed
    }
}

fn has_running_timer(fleet: &Fleet) -> bool {
    let stored = fleet.counters().clock;
    let cools_down = |group: &state::records::Group| {
        group
            .grown_at
            .zip(fleet.group_spec(&group.name).scale_down)
            .is_some_and(|(at, rule)| stored <= at + rule.cool_down)
    };
    let last_failures = fleet
        .groups()
        .map(|group| &group.last_failure)
        .chain(fleet.upkeeps().map(|upkeep| &upkeep.last_failure));
    last_failures.flatten().any(|last_failure| last_failure.holds_at(stored))
        || fleet.groups().any(|group| cools_down(group))
        || fleet.upkeeps().any(|upkeep| upkeep.unneeded_since.or(upkeep.lost_since).is_some())
}

/// After a restart, a node that has not been asked yet could be anything.
fn has_heard_of_all(fleet: &Fleet, observed: &Observed) -> bool {
    fleet
        .members()
        .map(|node| observed.node(node.id))
        .all(|view| view.report().is_some() || view.silence.is_some())
}

impl Round<'_, '_> {
    /// Looks at every group for something to begin.
    fn survey(&mut self) {
        let observed = self.step.observed;
        self.groups.waits.retain(|node, _| {
            self.step.fleet.upkeep(*node).is_some_and(|upkeep| upkeep.removal.is_some())
        });
        if has_heard_of_all(self.step.fleet, observed) {
            observed.groups.keys().for_each(|group| self.watch_launch(group));
            observed.groups.keys().for_each(|group| self.recycle(group));
            self.begin_reboot();
            observed.groups.keys().for_each(|group| self.review_health_checks(group));
            self.shrink();
        }

        let next_return = self.bring_back_displaced();
        let fleet = &*self.step.fleet;
        let is_busy = fleet.active_upkeeps().next().is_some()
            || fleet.groups().any(|group| group.launch.is_some());
        let specs = fleet.settings().groups.values().map(|(_, spec)| spec);
        let periods = specs.flat_map(|spec| {
            [
                Some(spec.deadline),
                Some(spec.back_off),
                spec.scale_down.map(|rule| rule.after),
                spec.recycle.older_than,
            ]
        });
        let quarter = periods.flatten().min().map_or(Duration::MAX, |period| period.duration() / 4);
        let rest =
            quarter.clamp(SHORTEST_REST, if is_busy { LONGEST_BUSY_REST } else { LONGEST_REST });
        let has_work =
            is_busy || !observed.groups.is_empty() || !fleet.settings().groups.is_empty();
        self.groups.survey_at =
            has_work.then(|| self.step.now.moment + rest).into_iter().chain(next_return).min();
    }

    fn is_overdue(&mut self, subject: Subject, deadline: Period) -> bool {
        let now = self.step.now.moment;
        now >= *self.groups.waiting_since.entry(subject).or_insert(now) + deadline
    }

    /// In the account of the operation that asked for the node's removal, if one did.
    fn log(&mut self, node: NodeId, what: impl std::fmt::Display) {
        let fleet = &mut *self.step.fleet;
        let operation =
            fleet.upkeep(node).and_then(|upkeep| upkeep.request).map(|request| request.operation);
        fleet.log(self.step.now, operation, format!("{} {what}", fleet.node_name(node)));
    }

    /// Plans a change and approves it. `None` if there is nothing to do.
    fn carry_out(
        &mut self,
        intent: Intent,
        approver: &str,
        growth: Growth,
    ) -> Result<Option<OperationId>, Refusal> {
        let Step { fleet, observed, now, .. } = self.step;
        fleet.refresh_claims();
        let propose = match growth {
            Growth::Allowed => crate::operations::propose_growing,
            Growth::Forbidden => crate::operations::propose_within,
        };
        let proposal = propose(fleet, observed, self.rollout.routing.renderer(), intent, *now)
            .map_err(|problem| Refusal { why: problem.detail, is_passing: false })?;
        let plan = proposal.plan.clone();
        if !plan.executable {
            let is_passing = plan
                .blockers
                .iter()
                .all(|blocker| blocker.code == shared::api::plan::BlockerCode::OperationInProgress);
            return Err(Refusal {
                why: joined(plan.blockers.iter().map(|blocker| &blocker.message), "; "),
                is_passing,
            });
        }
        let request =
            shared::base::ids::RequestId::from_bits(rand::Rng::random(&mut self.groups.rng));
        let approval = Approval { approver: approver.into(), request };
        Ok((!plan.changes_nothing()).then(|| {
            proposal::accept(fleet, observed, proposal, plan, Default::default(), approval, *now)
        }))
    }
}

#[derive(Clone, Copy)]
enum Growth {
    Allowed,
    Forbidden,
}

struct Refusal {
    why: String,
    /// Only another operation is in the way.
    is_passing: bool,
}

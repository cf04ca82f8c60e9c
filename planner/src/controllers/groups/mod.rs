//! The group controller: it grows and shrinks groups, and recycles and reboots their nodes.
//!
//! It has no stop logic of its own. It plans drains as an operator would, and stores each intent
//! before [`calls_due`] turns it into a call to a provider. `run_concerns` has the order of its parts.

mod binding;
mod calls;
mod context;
mod deletions;
mod displaced;
mod health_checks;
pub(crate) mod instance_counts;
mod launches;
mod reboots;
pub mod recycling;
mod removal;
mod requests;
mod returning;
pub mod scale_down;
mod shrinking;
mod waits;

use std::collections::BTreeMap;
use std::time::Duration;

pub use calls::{calls_due, known_instances};
use context::{Awaited, GroupContext};
pub use deletions::{Deletion, Deletions, Offer, Results, start_deletions};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use scale_down::NodeVerdict;
use shared::base::ids::NodeId;
use shared::base::units::Moment;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Group;

use crate::rollout::Rollout;
use crate::step::Step;

const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_BUSY_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// The most that a restart of the coordinator takes from a running timer.
const CLOCK_INTERVAL: Duration = Duration::from_secs(60);

/// Its memory between steps. Losing it only restarts deadlines.
pub struct GroupController {
    rng: SmallRng,
    waiting_since: BTreeMap<Awaited, Moment>,
    /// What each node that is wanted or on its way out waits for.
    waits: BTreeMap<NodeId, String>,
    /// Those of the last scale-down pass.
    verdicts: BTreeMap<NodeId, NodeVerdict>,
    results: Results,
    survey_at: Option<Moment>,
    scale_down_at: Moment,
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

    /// What the node waits for, if it is wanted or on its way out.
    pub(crate) fn wait_of(&self, node: NodeId) -> Option<&str> {
        self.waits.get(&node).map(String::as_str)
    }

    /// That of the last scale-down pass.
    pub(crate) fn verdict_on(&self, node: NodeId) -> Option<&NodeVerdict> {
        self.verdicts.get(&node)
    }

    /// Returns whether it changed anything. The changes are left in the fleet's journal.
    pub fn advance(&mut self, step: &mut Step, rollout: &mut Rollout) -> bool {
        let (now, write_count) = (step.now.moment, step.fleet.write_count());
        let is_due = step.fleet.take_dirty_upkeep() || self.survey_at.is_some_and(|at| at <= now);
        if step.observed.brake.is_engaged() {
            self.waiting_since.clear();
        }
        run_concerns(&mut GroupContext { controller: self, step, rollout }, is_due);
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

/// The one order in which the concerns run. Without `is_due`, only what is under way goes on.
fn run_concerns(cx: &mut GroupContext, is_due: bool) {
    if is_due {
        binding::bind_instances(cx);
    }
    removal::advance_removals(cx);
    returning::take_results(cx);
    requests::advance_requests(cx);
    if is_due {
        survey(cx);
    }
    // Last, since the survey would take a node that has no slot yet for one that is not needed.
    launches::grow_for_lost_slots(cx);
}

/// Looks at every group for something to begin.
fn survey(cx: &mut GroupContext) {
    let (fleet, observed) = (&*cx.step.fleet, cx.step.observed);
    cx.controller
        .waits
        .retain(|node, _| fleet.upkeep(*node).is_some_and(|it| it.removal.is_some()));
    if has_heard_of_all(fleet, observed) {
        for group in observed.groups.keys() {
            launches::watch_launch(cx, group);
        }
        for group in observed.groups.keys() {
            recycling::recycle(cx, group);
        }
        reboots::begin_reboot(cx);
        for group in observed.groups.keys() {
            health_checks::review_health_checks(cx.step, group);
        }
        shrinking::shrink(cx);
    }
    let next_return = displaced::bring_back_displaced(cx);
    let next_survey = survey_interval(cx.step.fleet, observed).map(|it| cx.step.now.moment + it);
    cx.controller.survey_at = next_survey.into_iter().chain(next_return).min();
}

/// `None` for a fleet that has no groups to look after.
fn survey_interval(fleet: &Fleet, observed: &Observed) -> Option<Duration> {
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
    let longest = if is_busy { LONGEST_BUSY_INTERVAL } else { LONGEST_INTERVAL };
    let has_work = is_busy || !observed.groups.is_empty() || !fleet.settings().groups.is_empty();
    has_work.then(|| quarter.clamp(SHORTEST_INTERVAL, longest))
}

fn has_running_timer(fleet: &Fleet) -> bool {
    let stored = fleet.counters().clock;
    let cools_down = |group: &Group| {
        group
            .grown_at
            .zip(fleet.group_spec(&group.name).scale_down)
            .is_some_and(|(at, rule)| stored <= at + rule.cool_down)
    };
    let last_failures = fleet
        .groups()
        .map(|group| &group.last_failure)
        .chain(fleet.upkeeps().map(|upkeep| &upkeep.last_failure));
    last_failures.flatten().any(|it| it.applies_at(stored))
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

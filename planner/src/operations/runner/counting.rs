//! The last stage of every operation: the proxies give their counts of its requests.

use std::time::Duration;

use shared::base::ids::NodeId;
use shared::wire::node::Feature;
use shared::wire::tally::RequestCounts;
use state::records::{Operation, Stage};

use super::{Advance, Clock, Context};
use crate::step::Step;

/// The operation's outcome is settled, so it does not wait long for figures.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn advance(
    context: &Context,
    step: &mut Step,
    operation: &Operation,
    clock: &mut Clock,
) -> Advance {
    let (fleet, observed) = (&*step.fleet, step.observed);
    let (mut total, mut is_awaited) = (RequestCounts::default(), false);
    for proxy in context.routing.tallies().proxies_of(operation.id) {
        let report = observed.node(proxy).proxy();
        let mut tallies = report.into_iter().flat_map(|it| &it.tallies);
        match tallies.find(|it| it.operation == operation.id).and_then(|it| it.counts) {
            Some(counts) => total = total + counts,
            None if fleet.node(proxy).is_some_and(|node| fleet.has_proxy(node)) => {
                total.partial = true;
                is_awaited |= can_answer(step, proxy);
            }
            None => {}
        }
    }
    let until = clock.active_at + PATIENCE;
    if is_awaited && step.now.moment < until {
        clock.wake_at = Some(until);
        return Advance::Waits;
    }
    let counted = Operation { traffic: Some(total), ..operation.clone() };
    step.fleet.mark_services(operation.services().cloned());
    step.fleet.mark_upkeep();
    step.fleet.set_operation(counted.at(Stage::Ended, step.now.wall));
    Advance::Changed
}

fn can_answer(step: &Step, proxy: NodeId) -> bool {
    let view = step.observed.node(proxy);
    step.fleet.node(proxy).is_some_and(|node| node.features.contains(&Feature::Queue))
        && view.answers()
        && view.manual().is_none()
        && !step.observed.cannot_store.contains_key(&proxy)
        && view.proxy().is_none_or(|it| it.problem.is_none())
}

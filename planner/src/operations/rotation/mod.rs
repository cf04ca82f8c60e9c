//! `cert rotate-ca`: share new keys → trust both CAs → switch to the new → retire the old.
//!
//! It never goes back, and never goes on without a daemon that its plan has not named. If it stops,
//! the fleet works as it is, and the next plan goes on from there.

mod plan;
mod steps;

pub(super) use plan::propose;
use shared::api::status::Failure;
use shared::base::text::joined;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Operation, RotationStep, Target};
pub use steps::{carry_over, check_approver, due_switch, switch};

use super::Kind;
use super::runner::{self, Advance, Turn};
use crate::step::Step;

const SHOWN_NAMES: usize = 20;
const HOW_TO_REJOIN: &str = "run `tidewall join` there with a fresh token from `tidewall token \
                             create`. A node keeps its id, replicas and volumes";
const HOW_TO_GO_ON: &str = "`tidewall cert rotate-ca` goes on from there";

pub(super) struct Rotate;

impl Kind for Rotate {
    fn advance(&self, turn: Turn) -> Result<Advance, Failure> {
        steps::advance(turn)
    }

    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        let reason = format!("{}. The old CA is still trusted; {HOW_TO_GO_ON}", failure.reason);
        runner::end_unfinished(step, operation, Failure { reason, ..failure });
    }

    fn describe(&self, fleet: &Fleet, observed: &Observed, _: &Operation) -> Option<String> {
        steps::awaited(fleet, observed)
    }
}

/// `None` if there is none.
fn listed(names: impl IntoIterator<Item: ToString>) -> Option<String> {
    let names: Vec<_> = names.into_iter().map(|it| it.to_string()).collect();
    let more = names.len().saturating_sub(SHOWN_NAMES);
    let more = if more > 0 { format!(" and {more} more") } else { String::new() };
    (!names.is_empty()).then(|| joined(names.iter().take(SHOWN_NAMES), ", ") + &more)
}

/// What the nodes that have missed the switch must do.
fn advice_for_left_out(fleet: &Fleet) -> Option<String> {
    let left_out = &fleet.ca().left_out;
    let nodes = left_out.iter().filter_map(|id| fleet.node(*id)).map(|it| &it.name);
    let names = listed(nodes.collect::<std::collections::BTreeSet<_>>())?;
    Some(format!("{names} missed the change of CA. To bring one back, {HOW_TO_REJOIN}"))
}

/// For `status`.
pub(crate) fn warnings(fleet: &Fleet) -> Vec<String> {
    let step = fleet.ca().step();
    let has_stopped = step.is_some() && fleet.operation_on(&Target::Ca).is_none();
    let stopped = has_stopped.then(|| {
        format!(
            "the rotation of the CA has stopped, and the old one is still trusted; {HOW_TO_GO_ON}"
        )
    });
    let has_switched = step.is_none_or(|step| step >= RotationStep::Switching);
    stopped.into_iter().chain(advice_for_left_out(fleet).filter(|_| has_switched)).collect()
}

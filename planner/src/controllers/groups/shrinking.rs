//! Runs the scale-down planner, stores its timers, and starts the deletions that it offers.

use std::collections::BTreeSet;

use shared::api::upkeep::{Reason, VerdictCode};
use shared::base::text::counted;

use super::context::GroupContext;
use super::scale_down::{Input, NodeVerdict, ScaleDownDecision, ScaleDownPlanner};
use super::{Deletions, LONGEST_INTERVAL, SHORTEST_INTERVAL, start_deletions};

pub(super) fn shrink(cx: &mut GroupContext) {
    let (fleet, observed, now) = (&mut *cx.step.fleet, cx.step.observed, cx.step.now.moment);
    let rules = fleet.settings().groups.values().filter_map(|(_, spec)| spec.scale_down);
    let shortest = rules.map(|rule| rule.after.duration()).min();
    // A pass reads the whole fleet, so it runs by the clock and not at every event.
    if shortest.is_some() && now < cx.controller.scale_down_at {
        return;
    }
    cx.controller.scale_down_at = now
        + shortest.map_or_else(Default::default, |after| {
            (after / 8).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
        });

    let timers = fleet.upkeeps().filter_map(|upkeep| Some((upkeep.node, upkeep.unneeded_since?)));
    let mut planner = ScaleDownPlanner { unneeded: timers.collect() };
    let before: Vec<_> = planner.unneeded.keys().copied().collect();
    let ScaleDownDecision { verdicts, empty, to_drain, .. } = if shortest.is_some() {
        fleet.refresh_claims();
        let (all, deletions): (BTreeSet<_>, _) =
            (fleet.nodes().map(|node| node.id).collect(), Deletions::of(fleet));
        planner.plan(&Input {
            fleet,
            observed,
            candidates: &all,
            destinations: &all,
            deletions: &deletions,
            now,
        })
    } else {
        planner.reset();
        ScaleDownDecision::default()
    };
    for id in before.iter().chain(planner.unneeded.keys()) {
        fleet.edit_upkeep(*id, |upkeep| upkeep.unneeded_since = planner.unneeded.get(id).copied());
    }

    let taken = start_deletions(fleet, &empty, &to_drain);
    cx.controller.verdicts = verdicts;
    for offer in to_drain.iter().chain(&empty) {
        if !taken.contains(&offer.node) {
            cx.controller.verdicts.insert(
                offer.node,
                NodeVerdict::new(
                    VerdictCode::RemovalLimit,
                    "it is unneeded, and waits for other removals to end",
                ),
            );
        } else if offer.reason == Reason::Lost {
            cx.log(offer.node, "has been lost for too long, and is to be deleted");
        } else {
            cx.log(
                offer.node,
                format_args!(
                    "is unneeded, and is cordoned to be deleted, with {} to move",
                    counted(offer.moves.len(), "slot")
                ),
            );
        }
    }
}

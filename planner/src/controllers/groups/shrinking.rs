//! Runs the scale-down planner, stores its timers, and hands its offers to the actuator.

use std::collections::BTreeSet;

use shared::api::upkeep::{Reason, VerdictCode};
use shared::base::text::counted;

use super::scale_down::{Decision, Input, Planner, Verdict};
use super::{ActuatorStatus, LONGEST_REST, Round, SHORTEST_REST, start_deletions};

impl Round<'_, '_> {
    pub(super) fn shrink(&mut self) {
        let (fleet, observed, now) =
            (&mut *self.step.fleet, self.step.observed, self.step.now.moment);
        let rules = fleet.settings().groups.values().filter_map(|(_, spec)| spec.scale_down);
        let shortest = rules.map(|rule| rule.after.duration()).min();
        // A pass reads the whole fleet, so it runs by the clock and not at every event.
        if shortest.is_some() && now < self.groups.scale_down_at {
            return;
        }
        self.groups.scale_down_at = now
            + shortest.map_or_else(Default::default, |after| {
                (after / 8).clamp(SHORTEST_REST, LONGEST_REST)
            });

        let timers =
            fleet.upkeeps().filter_map(|upkeep| Some((upkeep.node, upkeep.unneeded_since?)));
        let mut planner = Planner { unneeded: timers.collect() };
        let before: Vec<_> = planner.unneeded.keys().copied().collect();
        let Decision { verdicts, empty, to_drain, .. } = if shortest.is_some() {
            fleet.refresh_claims();
            let (all, actuator): (BTreeSet<_>, _) =
                (fleet.nodes().map(|node| node.id).collect(), ActuatorStatus::of(fleet));
            planner.plan(&Input {
                fleet,
                observed,
                candidates: &all,
                destinations: &all,
                actuator: &actuator,
                now,
            })
        } else {
            planner.reset();
            Decision::default()
        };
        for id in before.iter().chain(planner.unneeded.keys()) {
            fleet.edit_upkeep(*id, |upkeep| {
                upkeep.unneeded_since = planner.unneeded.get(id).copied()
            });
        }

        let taken = start_deletions(fleet, &empty, &to_drain);
        self.groups.verdicts = verdicts;
        for offer in to_drain.iter().chain(&empty) {
            if !taken.contains(&offer.node) {
                self.groups.verdicts.insert(
                    offer.node,
                    Verdict::new(
                        VerdictCode::RemovalLimit,
                        "it is unneeded, and waits for other removals to end",
                    ),
                );
            } else if offer.reason == Reason::Lost {
                self.log(offer.node, "has been lost for too long, and is to be deleted");
            } else {
                self.log(
                    offer.node,
                    format_args!(
                        "is unneeded, and is cordoned to be deleted, with {} to move",
                        counted(offer.moves.len(), "slot")
                    ),
                );
            }
        }
    }
}

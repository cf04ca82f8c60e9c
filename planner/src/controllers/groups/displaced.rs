//! Slots that a shutdown has moved go back once their host has stayed up.

use std::sync::Arc;

use shared::api::plan::Intent;
use shared::api::upkeep::Reason;
use shared::base::units::Moment;
use state::records::NodeUpkeep;

use super::context::{Awaited, GroupContext, PlanRefusal};
use crate::controllers::submit::Growth;
use crate::placement::exemption::fleet_trouble;
use crate::placement::is_eligible;

/// Returns when to look again.
pub(super) fn bring_back_displaced(cx: &mut GroupContext) -> Option<Moment> {
    let waiting: Vec<Arc<NodeUpkeep>> =
        cx.step.fleet.upkeeps().filter(|it| !it.displaced.is_empty()).cloned().collect();
    cx.controller.waiting_since.retain(|subject, _| !matches!(subject, Awaited::Uptime(node) if waiting.iter().all(|it| it.node != *node)));
    waiting.first()?;
    let (fleet, observed) = (&*cx.step.fleet, cx.step.observed);
    let lost_after = fleet.settings().fleet.lost_after.duration();
    let is_calm = !fleet.is_frozen()
        && fleet_trouble(fleet, observed).is_none()
        && fleet.active_upkeeps().all(|it| it.reason() != Some(Reason::Reboot));
    for upkeep in waiting {
        let is_up = upkeep.absence.is_none()
            && upkeep.removal.is_none()
            && cx.step.fleet.node(upkeep.node).is_some_and(|it| is_eligible(it, observed));
        if !is_up {
            cx.controller.waiting_since.remove(&Awaited::Uptime(upkeep.node));
        } else if cx.is_overdue(Awaited::Uptime(upkeep.node), (2 * lost_after).into()) && is_calm {
            let intent = Intent::BringBack { node: upkeep.name.clone() };
            // It is tried once, so that a host on which they fail is not tried without end.
            if !matches!(
                cx.carry_out(intent, "return after a reboot", Growth::Forbidden),
                Err(PlanRefusal { is_passing: true, .. })
            ) {
                cx.step.fleet.edit_upkeep(upkeep.node, |it| it.displaced.clear());
            }
        }
    }
    Some(cx.step.now.moment + lost_after / 8)
}

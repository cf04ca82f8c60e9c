//! Why a node's removal or reboot may not go on yet, in the words that `status` shows.

use shared::base::schedule::Window;
use shared::base::units::Now;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{NodeUpkeep, UpkeepRequest};

pub(super) const FREEZE_TO_END: &str = "`tidewall resume`, since the fleet is frozen";
pub(super) const ANOTHER_EDGE: &str = "another edge to be in service";
/// The approver of a reboot that a host has asked for.
pub(super) const WHEN_REQUIRED: &str = "reboot-required";

pub(super) fn pause_of(fleet: &Fleet, request: UpkeepRequest) -> Option<String> {
    let operation = fleet.operation(request.operation)?;
    (operation.paused || operation.failure.is_some())
        .then(|| format!("`tidewall op resume {}`", operation.id))
}

/// A freeze stops what no person has asked for.
pub(super) fn is_frozen_out(fleet: &Fleet, request: Option<UpkeepRequest>) -> bool {
    let operation = request.and_then(|request| fleet.operation(request.operation));
    fleet.is_frozen() && operation.is_none_or(|operation| operation.approver == WHEN_REQUIRED)
}

/// `None` while it is open.
pub(super) fn window_wait(now: Now, window: Option<&Window>) -> Option<String> {
    let window = window.filter(|window| !window.is_open(now.wall))?;
    let next = window.opens_after(now.wall).map(|at| format!(", at {at}"));
    Some(format!("the window {window} to open{}", next.unwrap_or_default()))
}

pub(super) fn provider_wait(observed: &Observed, upkeep: &NodeUpkeep, what: &str) -> String {
    let view = observed.groups.get(&upkeep.group);
    let trouble = view.map_or(Some("the group no longer has one".into()), |view| view.trouble());
    format!("its provider {what}{}", trouble.map(|why| format!(" ({why})")).unwrap_or_default())
}

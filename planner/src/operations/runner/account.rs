//! What an operation waits for, in words.

use shared::base::ids::NodeId;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Operation;

use super::deadlines::Clock;
use super::progress::waits_of;
use super::{Context, canary, gates};
use crate::handover::{WaitKind, proxy_trouble};
use crate::operations::kind_of;

pub(crate) fn describe_edge_wait(
    fleet: &Fleet,
    observed: &Observed,
    edge: NodeId,
    clock: &Clock,
) -> String {
    let name = fleet.node_name(edge);
    let detail = observed
        .node(edge)
        .trouble(&name)
        .or(proxy_trouble(observed, edge))
        .map(|why| format!(" ({why})"));
    let what = clock.awaited_external.as_deref().unwrap_or("take the new configuration");
    format!("{name} to {what}{}", detail.unwrap_or_default())
}

const SHOWN: usize = 10;
const CONSIDERED: usize = 2000;

/// Steps under way come first.
pub(super) fn describe(
    context: &Context,
    fleet: &Fleet,
    observed: &Observed,
    operation: &Operation,
    clock: Option<&Clock>,
) -> Vec<String> {
    if operation.is_settled() {
        return vec!["the proxies to count its requests".into()];
    }
    let of_kind = |follows_others: bool| {
        waits_of(context, fleet, operation).filter(move |(_, wait)| {
            wait.kind.follows_others() == follows_others
                && !matches!(wait.kind, WaitKind::Turn | WaitKind::Gate)
        })
    };
    let mut waits: Vec<_> = of_kind(false).chain(of_kind(true)).take(CONSIDERED).collect();
    waits.sort_by_key(|(name, wait)| (wait.kind.follows_others(), *name, wait.slot));

    let kind = kind_of(operation.mode);
    let mut all =
        Vec::from_iter(operation.paused.then(|| format!("`tidewall op resume {}`", operation.id)));
    all.extend(gates::describe(fleet, observed, operation));
    all.extend(canary::describe(fleet, observed, operation));
    all.extend(kind.describe(fleet, observed, operation));
    if let Some(clock) = clock {
        all.extend(clock.awaited_edge.map(|edge| describe_edge_wait(fleet, observed, edge, clock)));
        all.extend(clock.proof.unserved.as_ref().map(|(_, what)| what.clone()));
        all.extend(clock.awaited_certificate.as_ref().map(|wait| wait.what.clone()));
    }
    all.extend(
        waits.into_iter().take(SHOWN).map(|(name, wait)| wait.describe(name, fleet, observed)),
    );
    all.extend(kind.awaited_cleanup(fleet, observed, operation));
    all
}

//! What an operation waits for, in words.

use shared::base::ids::NodeId;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Operation;

use super::deadlines::Clock;
use super::wait::proxy_trouble;
use super::{Rollout, WaitKind, canary, edge_service, gates, migration, node_steps};

impl Rollout {
    /// What the operation waits for, steps under way first.
    pub fn operation_waits(
        &self,
        operation: &Operation,
        fleet: &Fleet,
        observed: &Observed,
    ) -> Vec<String> {
        const SHOWN: usize = 10;
        const CONSIDERED: usize = 2000;
        let resume = operation.paused.then(|| format!("`tidewall op resume {}`", operation.id));
        let of_kind = |is_queued: bool| {
            self.waits_of(fleet, operation).filter(move |(_, wait)| {
                wait.kind.is_queued() == is_queued
                    && !matches!(wait.kind, WaitKind::Turn | WaitKind::Held)
            })
        };
        let mut waits: Vec<_> = of_kind(false).chain(of_kind(true)).take(CONSIDERED).collect();
        waits.sort_by_key(|(name, wait)| (wait.kind.is_queued(), *name, wait.slot));
        let waits =
            waits.into_iter().take(SHOWN).map(|(name, wait)| wait.describe(name, fleet, observed));
        let edge = self.operations.get(&operation.id).and_then(|clock| {
            Some(describe_edge_wait(fleet, observed, clock.awaited_edge?, clock))
        });
        let certificate = self
            .operations
            .get(&operation.id)
            .and_then(|clock| Some(clock.awaited_certificate.as_ref()?.what.clone()));
        resume
            .into_iter()
            .chain(gates::describe(fleet, observed, operation))
            .chain(canary::describe(fleet, observed, operation))
            .chain(migration::describe(fleet, operation))
            .chain(node_steps::awaited_run(fleet, operation))
            .chain(edge)
            .chain(
                self.operations
                    .get(&operation.id)
                    .and_then(|it| Some(it.proof.unserved.clone()?.1)),
            )
            .chain(certificate)
            .chain(waits)
            .chain(edge_service::describe_wait(fleet, observed, operation))
            .chain(node_steps::awaited_purge(fleet, observed, operation))
            .collect()
    }
}

pub(super) fn describe_edge_wait(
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

//! When an operation may go on to its next stage.

use std::collections::BTreeSet;

use shared::api::status::Failure;
use shared::base::ids::{NodeId, ServiceName};
use state::fleet::Fleet;
use state::records::{EdgeImpact, Operation, Service, Stage};

use super::Context;
use super::certificates::certificate_wait;
use super::deadlines::{Clock, longest_deadline};
use super::proof::unproven_proxy;
use super::stages::services_of;
use crate::handover::{Facts, Progress, Wait};
use crate::operations::kind_of;
use crate::step::Step;

pub(crate) fn progress_of<'a>(
    context: &'a Context,
    operation: &'a Operation,
) -> impl Iterator<Item = (&'a ServiceName, &'a Progress)> {
    operation.services().filter_map(|name| Some((name, context.handovers.progress(name)?)))
}

pub(crate) fn waits_of<'a>(
    context: &'a Context,
    fleet: &'a Fleet,
    operation: &'a Operation,
) -> impl Iterator<Item = (&'a ServiceName, &'a Wait)> {
    let waits = progress_of(context, operation)
        .flat_map(|(name, p)| p.waits.iter().map(move |wait| (name, wait)));
    waits.chain(watched_waits(context, fleet, operation)).filter(|(_, wait)| wait.kind.is_owed())
}

fn watched_waits<'a>(
    context: &'a Context,
    fleet: &'a Fleet,
    operation: &'a Operation,
) -> impl Iterator<Item = (&'a ServiceName, &'a Wait)> {
    let watched = watched(fleet, operation)
        .into_iter()
        .filter_map(|name| Some((name, context.handovers.progress(name)?)));
    let waits =
        watched.flat_map(|(name, progress)| progress.waits.iter().map(move |wait| (name, wait)));
    waits.filter(|(_, wait)| {
        wait.kind.is_owed() && operation.previous.nodes.contains_key(&wait.home)
    })
}

pub(super) fn next_stage(
    context: &Context,
    step: &Step,
    operation: &Operation,
    clock: &mut Clock,
) -> Option<Stage> {
    let leaving = |name: &ServiceName| step.fleet.service(name).is_some_and(|s| s.leaving);
    let (kind, mut progress) = (kind_of(operation.mode), progress_of(context, operation));
    if operation.failure.is_none() && casualty(context, operation).is_some() {
        return None;
    }
    let mut edges_have_loaded = || {
        let concerned = operation.impact != EdgeImpact::None;
        clock.awaited_edge = Facts::of(step).edge_without(clock.render).filter(|_| concerned);
        clock.awaited_edge.is_none()
    };
    let (done, next) = match operation.stage {
        Stage::Rolling => (
            !operation.gates.is_closed()
                && progress.all(|(name, p)| p.slots_to_go == 0 || leaving(name)),
            Stage::Switching,
        ),
        Stage::Switching => {
            (!operation.services().any(leaving) || edges_have_loaded(), Stage::Retiring)
        }
        Stage::Retiring => {
            let done = progress.all(|(_, p)| p.replicas_to_retire + p.slots_to_go == 0)
                && watched_waits(context, step.fleet, operation).next().is_none()
                && kind.awaited_cleanup(step.fleet, step.observed, operation).is_none();
            (done, kind.first_own_stage(operation).unwrap_or(Stage::Closing))
        }
        Stage::Closing => {
            if edges_have_loaded() {
                clock.awaited_edge = unproven_proxy(context, step, operation, clock);
            }
            (clock.awaited_edge.is_none() && clock.proof.unserved.is_none(), Stage::Counting)
        }
        Stage::Counting | Stage::Ended => (false, operation.stage),
        // Any other is the kind's own.
        _ => match kind.next_own_stage(step.fleet, step.observed, operation) {
            Some(next) => (true, next),
            None => (false, operation.stage),
        },
    };
    let done = done && !awaits_externals(context, step, operation, clock);
    let earlier = clock.awaited_certificate.take();
    if done {
        let deadline = || longest_deadline(step.fleet, operation);
        clock.awaited_certificate =
            certificate_wait(context, step, operation, earlier.as_ref(), deadline);
    }
    (done && clock.awaited_certificate.is_none()).then_some(next)
}

/// A node that calls the service, and whose proxy lacks its newest render.
fn caller_behind(context: &Context, step: &Step, service: &Service) -> Option<NodeId> {
    let callers = step.observed.callers_of(step.fleet, service.name());
    let mut callers = callers.filter_map(|id| step.fleet.node(id));
    Some(
        callers
            .find(|node| !step.observed.node(node.id).has_loaded(context.routing.fence_of(node)))?
            .id,
    )
}

/// New external servers must be routed before the switch, and old ones drained before the end.
fn awaits_externals(
    context: &Context,
    step: &Step,
    operation: &Operation,
    clock: &mut Clock,
) -> bool {
    let awaited = match operation.stage {
        Stage::Rolling => {
            let services = services_of(step.fleet, operation);
            let arriving: Vec<_> =
                services.iter().filter(|service| service.awaits_externals()).collect();
            let behind =
                Facts::of(step).edge_without(clock.render).filter(|_| !arriving.is_empty());
            let behind =
                behind.or_else(|| arriving.iter().find_map(|it| caller_behind(context, step, it)));
            let unrouted =
                || arriving.iter().find_map(|service| Facts::of(step).external_not_routed(service));
            behind
                .map(|edge| (edge, None))
                .or_else(|| unrouted().map(|(edge, what)| (edge, Some(what))))
        }
        Stage::Closing => {
            let previous = operation.previous.services.values();
            let draining =
                previous.filter(|old| step.now.moment < clock.active_at + old.spec.drain);
            let had_any = draining.filter(|old| !old.published_externals.is_empty());
            let mut undrained = had_any.filter_map(|old| {
                let proxy = caller_behind(context, step, old);
                Some((
                    proxy.or_else(|| Facts::of(step).external_not_drained(old.name()))?,
                    old.spec.drain,
                ))
            });
            undrained.next().map(|(edge, drain)| {
                clock.drain_ends = Some(clock.active_at + drain);
                (edge, Some("finish its requests to an external server".into()))
            })
        }
        _ => return false,
    };
    (clock.awaited_edge, clock.awaited_external) =
        awaited.map_or((None, None), |(edge, what)| (Some(edge), what));
    clock.awaited_edge.is_some()
}

/// A replica of the operation that has failed.
pub(super) fn casualty(context: &Context, operation: &Operation) -> Option<Failure> {
    progress_of(context, operation).find_map(|(_, progress)| progress.casualty.clone())
}

/// The services that it does not change, and whose steps on its nodes it waits for.
fn watched<'a>(fleet: &'a Fleet, operation: &Operation) -> BTreeSet<&'a ServiceName> {
    if !kind_of(operation.mode).watches_its_nodes(operation) {
        return BTreeSet::new();
    }
    let on_nodes = operation.previous.nodes.keys().flat_map(|node| fleet.services_on(*node));
    on_nodes.filter(|name| !operation.previous.services.contains_key(*name)).collect()
}

//! A deployment succeeds only once every proxy has loaded it, and can really serve its services.

use std::collections::BTreeSet;
use std::time::Duration;

use shared::api::plan::PlanKind;
use shared::api::status::Failure;
use shared::base::ids::NodeId;
use shared::base::units::{Moment, Period};
use shared::haproxy::names::ServicePort;
use shared::wire::Fence;
use state::observed::NodeView;
use state::records::{EdgeImpact, Gates, Operation, Service, Stage, Target};

use super::Context;
use super::deadlines::{Clock, longest_deadline};
use crate::handover::Facts;
use crate::step::Step;

/// After a reload, a service that no proxy can reach is down, so the deadline is too long a wait.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Default)]
pub struct ServingCheck {
    /// Since when a proxy has been unable to serve a service, and what is awaited of it.
    pub unserved: Option<(Moment, String)>,
    /// The proxies that serve calls, each with the render that it must have loaded at the end.
    callers: Option<Vec<(NodeId, Fence)>>,
}

/// A proxy that routes to none of a service's servers, though some should be well.
struct Unserved<'a> {
    proxy: NodeId,
    service: &'a Service,
    why: &'a str,
}

fn is_proved(operation: &Operation) -> bool {
    operation.mode.kind() == PlanKind::Deployment && operation.failure.is_none()
}

fn takes_orders(view: &NodeView) -> bool {
    view.answers() && view.manual().is_none()
}

/// Of the operation's services, or of all if it changes what they share.
fn unserved<'a>(step: &'a Step, operation: &Operation) -> Vec<Unserved<'a>> {
    let (fleet, mut found) = (&*step.fleet, Vec::new());
    let concerns_all = operation.targets.contains(&Target::ProxyTable);
    for proxy in fleet.edges().chain(fleet.local_proxies()).map(|node| node.id) {
        let view = step.observed.node(proxy);
        let Some(report) = view.proxy().filter(|_| takes_orders(view)) else { continue };
        for down in report.unrouted.chunk_by(|a, b| a.at.backend == b.at.backend) {
            let served = ServicePort::of_backend(down[0].at.backend.as_str());
            let Some(service) = served.and_then(|it| fleet.service(&it.service)) else {
                continue;
            };
            let owner = fleet.operation_on_service(service.name());
            if service.leaving || !owner.map_or(concerns_all, |it| it.id == operation.id) {
                continue;
            }
            let healthy =
                fleet.replicas_of(service.name()).filter(|it| Facts::of(step).is_healthy(it));
            let externals = service.published_externals.iter().filter(|it| it.weight > 0);
            let mut are_down = (healthy.map(|it| view.why_unrouted(it.id).is_some()))
                .chain(externals.map(|server| down.iter().any(|it| it.at.server == server.name)))
                .peekable();
            if are_down.peek().is_some() && are_down.all(|is_down| is_down) {
                found.push(Unserved { proxy, service, why: &down[0].why });
            }
        }
    }
    found
}

/// On the operation's record, so that neither a pause nor a new leader excuses what it has broken.
pub(crate) fn note_excused(step: &Step, operation: &Operation, gates: &mut Gates) {
    if gates.excused.is_none() && is_proved(operation) {
        let services = unserved(step, operation).into_iter().map(|it| it.service);
        let foreign = services
            .filter(|it| it.slots.is_empty() || !operation.services().any(|own| own == it.name()));
        gates.excused = Some(foreign.map(|it| it.name().clone()).collect());
    }
}

/// Fails once a proxy has been unable to serve a service for too long.
pub(crate) fn watch(step: &Step, operation: &Operation, clock: &mut Clock) -> Result<(), Failure> {
    let may_break = operation.impact == EdgeImpact::Refusable;
    if !is_proved(operation) || !(may_break || operation.stage == Stage::Closing) {
        return Ok(());
    }
    let (proof, now) = (&mut clock.proof, step.now.moment);
    let since = proof.unserved.take().map_or(now, |(since, _)| since);
    let mut found = unserved(step, operation).into_iter();
    let is_excused = |service: &Service| {
        operation.gates.excused.as_ref().is_some_and(|all| all.contains(service.name()))
    };
    let Some(Unserved { proxy, service, why }) = found.find(|it| !is_excused(it.service)) else {
        return Ok(());
    };
    let what = format!(
        "{} to reach any server of {} ({why})",
        step.fleet.node_name(proxy),
        service.name()
    );
    let deadline = longest_deadline(step.fleet, operation);
    let patience = if may_break { deadline.min(Period::from(PATIENCE)) } else { deadline };
    if now >= since + patience {
        return Err(Failure::because(format!("gave up after {patience} of waiting for {what}")));
    }
    proof.unserved = Some((since, what));
    clock.look_again_at(since + patience);
    Ok(())
}

/// For the last stage: a proxy that has yet to load its calls, or to check its servers.
pub(crate) fn unproven_proxy(
    context: &Context,
    step: &Step,
    operation: &Operation,
    clock: &mut Clock,
) -> Option<NodeId> {
    if !is_proved(operation) {
        return None;
    }
    let first_orders = clock.first_orders;
    let callers =
        clock.proof.callers.get_or_insert_with(|| renders_for_calls(context, step, operation));
    let can_answer = |id: NodeId| {
        let view = step.observed.node(id);
        let rejection = view.proxy().and_then(|proxy| proxy.rejection.as_ref());
        step.fleet.node(id).is_some_and(|node| step.fleet.has_proxy(node))
            && takes_orders(view)
            && rejection.is_none_or(|it| it.fence.covers(first_orders))
    };
    let behind = callers
        .iter()
        .find(|(id, render)| can_answer(*id) && !step.observed.node(*id).has_loaded(*render));
    let edges = step.fleet.edges().filter(|_| operation.impact != EdgeImpact::None);
    let mut concerned = edges.map(|edge| edge.id).chain(callers.iter().map(|(id, _)| *id));
    let is_checking = |id: &NodeId| {
        can_answer(*id) && step.observed.node(*id).proxy().is_some_and(|it| !it.unproven.is_empty())
    };
    behind.map(|(id, _)| *id).or_else(|| concerned.find(is_checking))
}

fn renders_for_calls(
    context: &Context,
    step: &Step,
    operation: &Operation,
) -> Vec<(NodeId, Fence)> {
    let fleet = &*step.fleet;
    let mut nodes: BTreeSet<_> =
        operation.services().flat_map(|name| fleet.callers_of(name)).collect();
    let services = operation.services().filter_map(|name| fleet.service(name));
    for service in services.chain(operation.previous.services.values()) {
        if !service.spec.run.uses.is_empty() {
            nodes.extend(service.slots.iter().map(|slot| slot.node));
            nodes.extend(fleet.proxies_for_job(service));
        }
    }
    if operation.previous.render_format.is_some() {
        nodes.extend(fleet.local_proxies().map(|node| node.id));
    }
    nodes
        .into_iter()
        .filter_map(|id| Some((id, context.routing.fence_of(fleet.node(id)?))))
        .collect()
}

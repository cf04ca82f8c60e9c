//! An operation's timers, and what makes it give up.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use shared::api::status::Failure;
use shared::base::ids::{NodeId, ServiceName};
use shared::base::units::{Moment, Period};
use shared::spec::service::UpdatePolicy;
use shared::wire::Fence;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{EdgeImpact, Operation, Service, Stage};

use super::Context;
use super::account::describe_edge_wait;
use super::certificates::CertificateWait;
use super::progress::{casualty, waits_of};
use super::proof::ServingCheck;
use super::stages::services_of;
use crate::handover::{Facts, Wait, WaitKind};
use crate::operations::kind_of;
use crate::step::Step;

/// The timers of one running operation.
#[derive(Debug, Clone)]
pub struct Clock {
    pub stage: Stage,
    pub rolling_back: bool,
    /// The first orders since it began, or turned round.
    pub first_orders: Fence,
    /// No wait is timed from before that, though it may be older.
    pub began: Moment,
    /// The render that ends this stage.
    pub render: Fence,
    /// When it last had a step under way. Waits that only follow others are timed from here.
    pub active_at: Moment,
    pub had_steps: bool,
    pub awaited_edge: Option<NodeId>,
    /// What that edge has yet to do about an external server, if that is the wait.
    pub awaited_external: Option<String>,
    pub awaited_certificate: Option<CertificateWait>,
    /// When the wait for an external server to drain ends, which is no failure.
    pub drain_ends: Option<Moment>,
    /// Since when each canary has been serving.
    pub canaries: BTreeMap<ServiceName, Moment>,
    /// When a gate next ends or fails by itself.
    pub gate_ends: Option<Moment>,
    pub wake_at: Option<Moment>,
    pub proof: ServingCheck,
}

impl Clock {
    /// `known` is the one that the operation has had.
    pub fn of(context: &Context, step: &Step, operation: &Operation, known: Option<Self>) -> Self {
        let rolling_back = operation.failure.is_some();
        let (began, first_orders, proof) = match known.filter(|it| it.rolling_back == rolling_back)
        {
            Some(clock) if clock.stage == operation.stage => return clock,
            Some(clock) => (clock.began, clock.first_orders, clock.proof),
            None => (step.now.moment, step.fence, ServingCheck::default()),
        };
        Self {
            stage: operation.stage,
            rolling_back,
            began,
            first_orders,
            render: context.routing.fence_of_edges(),
            active_at: step.now.moment,
            had_steps: false,
            awaited_edge: None,
            awaited_external: None,
            awaited_certificate: None,
            drain_ends: None,
            canaries: BTreeMap::new(),
            gate_ends: None,
            wake_at: None,
            proof,
        }
    }

    /// When a wait fails the operation, if it can.
    fn limit(&self, fleet: &Fleet, service: &Service, wait: &Wait) -> Option<Moment> {
        let deadline = service.spec.update.deadline;
        let plain = wait.since.max(self.began) + deadline;
        match wait.kind {
            WaitKind::Drain { .. }
            | WaitKind::LostCallers { .. }
            | WaitKind::Restart { .. }
            | WaitKind::Recovery
            | WaitKind::Quarantine
            | WaitKind::Stranded
            | WaitKind::Arrival
            | WaitKind::Gate
            | WaitKind::StaleCallers
            | WaitKind::Return => None,
            WaitKind::Ready => Some(plain + service.spec.run.health.min_uptime),
            WaitKind::Stop => {
                Some(plain + service.run_of(fleet.replica(wait.replica?)?.revision).stop_grace)
            }
            WaitKind::Routing | WaitKind::Withdrawal | WaitKind::Artifact => Some(plain),
            WaitKind::Queueing | WaitKind::Quiet { .. } => {
                Some(plain + service.spec.drain + service.spec.queue.unwrap_or_default())
            }
            WaitKind::Repair(_) => Some(self.began).filter(|_| !service.leaving),
            WaitKind::Room
            | WaitKind::OtherQueue
            | WaitKind::Turn
            | WaitKind::Cover
            | WaitKind::Callers
            | WaitKind::Node => Some(self.active_at + deadline)
                .filter(|_| !self.had_steps && self.awaited_edge.is_none()),
        }
    }

    pub fn look_again_at(&mut self, at: Moment) {
        self.gate_ends = Some(self.gate_ends.map_or(at, |known| known.min(at)));
    }

    pub fn is_for(&self, operation: &Operation) -> bool {
        (self.stage, self.rolling_back) == (operation.stage, operation.failure.is_some())
    }
}

/// What ends the operation's present direction, if anything does yet.
pub(crate) fn trouble(
    context: &Context,
    step: &Step,
    operation: &Operation,
    clock: &mut Clock,
) -> Option<Failure> {
    let fault = if clock.rolling_back { None } else { fault(context, step, operation, clock) };
    fault.or_else(|| overdue(context, step, operation, clock)).or_else(|| {
        let stuck = clock.rolling_back && is_hopeless(context, step, operation, clock);
        stuck.then(|| Failure::because("the roll-back cannot go on"))
    })
}

/// A replica of the operation that has failed, or a render of it that HAProxy has refused.
fn fault(context: &Context, step: &Step, operation: &Operation, clock: &Clock) -> Option<Failure> {
    let casualty = casualty(context, operation);
    let uncertified = || clock.awaited_certificate.as_ref()?.failure.clone();
    casualty.or_else(|| full_disk(context, step, operation, clock)).or_else(uncertified).or_else(
        || {
            let (edge, message) = step
                .fleet
                .edges()
                .find_map(|edge| Some((edge, refusal(step.observed, edge.id, clock)?)))?;
            let failure = Failure::because(format!("{} refused the change: {message}", edge.name));
            (operation.impact == EdgeImpact::Refusable).then_some(failure)
        },
    )
}

/// Waiting out the deadline would only delay the news. A stop goes on by itself once there is room.
fn full_disk(
    context: &Context,
    step: &Step,
    operation: &Operation,
    clock: &Clock,
) -> Option<Failure> {
    if step.observed.cannot_store.is_empty() {
        return None;
    }
    let steps = steps_of(context, step.fleet, operation).filter(|wait| wait.kind != WaitKind::Stop);
    steps.map(|wait| wait.on).chain(clock.awaited_edge).find_map(|node| {
        let why = cannot_store(step.observed, node, clock)?;
        Some(Failure::because(format!(
            "{} cannot store the change: {why}",
            step.fleet.node_name(node)
        )))
    })
}

fn steps_of<'a>(
    context: &'a Context,
    fleet: &'a Fleet,
    operation: &'a Operation,
) -> impl Iterator<Item = &'a Wait> {
    waits_of(context, fleet, operation)
        .map(|(_, wait)| wait)
        .filter(|wait| !wait.kind.follows_others())
}

/// A wait that has passed its deadline. Also sets the clock's alarm for the next one.
fn overdue(
    context: &Context,
    step: &Step,
    operation: &Operation,
    clock: &mut Clock,
) -> Option<Failure> {
    let (fleet, observed, now) = (&*step.fleet, step.observed, step.now.moment);
    let has_steps = steps_of(context, fleet, operation).next().is_some();
    if has_steps || clock.had_steps {
        clock.active_at = now;
    }
    clock.had_steps = has_steps;
    // A service's waits follow each other, and a large operation has many.
    let mut last: Option<&Service> = None;
    let timed = |(name, wait)| {
        last = last.filter(|it| it.name() == name).or_else(|| Some(&**fleet.service(name)?));
        let service = last?;
        Some((clock.limit(fleet, service, wait)?, service, wait))
    };
    let first = waits_of(context, fleet, operation).filter_map(timed).min_by_key(|(at, ..)| *at);
    let drain_ends = clock.drain_ends.take();
    let edge_deadline = LazyCell::new(|| edge_deadline(step, operation));
    let edge_limit = clock
        .awaited_edge
        .filter(|_| !has_steps && drain_ends.is_none())
        .map(|_| clock.active_at + *edge_deadline);
    let cleanup = kind_of(operation.mode).awaited_cleanup(fleet, observed, operation);
    let cleanup_limit = cleanup.as_ref().map(|_| clock.active_at + *edge_deadline);
    let certificate_limit = clock.awaited_certificate.as_ref().map(|wait| wait.until);
    clock.wake_at = [
        first.map(|(at, ..)| at),
        edge_limit,
        certificate_limit,
        drain_ends,
        clock.gate_ends.take(),
        cleanup_limit,
    ]
    .into_iter()
    .flatten()
    .min();

    let gave_up = |deadline: Period, what: String| {
        Failure::because(format!("gave up after {deadline} of waiting for {what}"))
    };
    if let Some((_, service, wait)) = first.filter(|(at, ..)| *at <= now) {
        let output = wait.trouble(fleet, observed).map(|t| t.output.clone()).unwrap_or_default();
        let what = wait.describe(service.name(), fleet, observed);
        return Some(Failure { output, ..gave_up(service.spec.update.deadline, what) });
    }
    if let Some(what) = cleanup.filter(|_| cleanup_limit.is_some_and(|at| at <= now)) {
        return Some(gave_up(*edge_deadline, what));
    }
    let edge = clock.awaited_edge.filter(|_| edge_limit.is_some_and(|at| at <= now))?;
    Some(gave_up(*edge_deadline, describe_edge_wait(fleet, observed, edge, clock)))
}

/// Whatever failed the operation by its silence would hold the roll-back just as long.
fn is_hopeless(context: &Context, step: &Step, operation: &Operation, clock: &Clock) -> bool {
    let (fleet, observed) = (&*step.fleet, step.observed);
    let patience = fleet
        .settings()
        .fleet
        .lost_after
        .duration()
        .min(edge_deadline(step, operation).duration() / 2);
    // One proxy's refusal holds back the others too.
    let refused = fleet.edges().any(|edge| refusal(observed, edge.id, clock).is_some());
    let hopeless = |node: NodeId| {
        let view = observed.node(node);
        (view.silence.is_some() && step.now.moment - view.heard >= patience)
            || (refused && view.proxy().is_some())
            || cannot_store(observed, node, clock).is_some()
            || fleet.node(node).is_none()
    };
    let waits = || waits_of(context, fleet, operation).map(|(_, wait)| wait);
    if waits().any(|wait| matches!(wait.kind, WaitKind::LostCallers { .. })) {
        return false;
    }
    let waits = waits().filter(|wait| !wait.kind.follows_others() || wait.kind == WaitKind::Node);
    let mut awaited = waits.map(|wait| wait.on).chain(clock.awaited_edge).peekable();
    awaited.peek().is_some() && awaited.all(hopeless)
}

/// Only since the operation last turned: there may be room again.
fn cannot_store<'a>(observed: &'a Observed, node: NodeId, clock: &Clock) -> Option<&'a str> {
    let (at, why) = observed.cannot_store.get(&node)?;
    (*at > clock.began).then_some(why)
}

/// HAProxy's message, if the proxy has refused a render made since the operation last turned.
fn refusal<'a>(observed: &'a Observed, edge: NodeId, clock: &Clock) -> Option<&'a str> {
    let rejection = observed.node(edge).proxy()?.rejection.as_ref()?;
    rejection.fence.covers(clock.first_orders).then_some(&rejection.message)
}

/// For a wait on the proxies: that of a service whose external server they await, else the longest.
fn edge_deadline(step: &Step, operation: &Operation) -> Period {
    let unproven = services_of(step.fleet, operation).into_iter().filter(|service| {
        operation.stage == Stage::Rolling && Facts::of(step).external_not_routed(service).is_some()
    });
    let shortest = unproven.map(|service| service.spec.update.deadline).min();
    shortest.unwrap_or_else(|| longest_deadline(step.fleet, operation))
}

pub(crate) fn longest_deadline(fleet: &Fleet, operation: &Operation) -> Period {
    let services = operation.services().filter_map(|name| fleet.service(name));
    let services = services.chain(operation.previous.services.values());
    services
        .map(|service| service.spec.update.deadline)
        .max()
        .unwrap_or(UpdatePolicy::default().deadline)
}

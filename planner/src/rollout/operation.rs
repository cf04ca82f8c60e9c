//! When an operation may go on to its next stage, and when it must give up.

use crate::fleet::{Holds, MigrationStep, Record};
use shared::ids::{NodeId, ServiceName};
use shared::service::UpdatePolicy;
use shared::status::Failure;
use shared::units::{Moment, Period};
use shared::wire::Fence;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::certificates::CertificateWait;
use super::stages::{abandon, end_unfinished, enter, roll_back, services_of};
use super::wait::proxy_trouble;
use super::{Progress, Rollout, Step, Wait, WaitKind};
use super::{canary, edge_service, gates, migration, node_steps};
use crate::fleet::{Admission, EdgeImpact, Fleet, Operation, Service, Stage, Target};
use crate::observed::Observed;
use shared::plan::Mode;

/// The timers of one running operation.
#[derive(Debug, Clone)]
pub struct Clock {
    stage: Stage,
    rolling_back: bool,
    /// The first orders since it began, or turned round.
    first_orders: Fence,
    /// No wait is timed from before that, though it may be older.
    pub began: Moment,
    /// The render that ends this stage.
    pub render: Fence,
    /// When it last had a step under way. Waits that only queue are timed from here.
    pub active_at: Moment,
    had_steps: bool,
    awaited_edge: Option<NodeId>,
    /// What that edge has yet to do about an external server, if that is the wait.
    awaited_external: Option<String>,
    awaited_certificate: Option<CertificateWait>,
    /// When the wait for an external server to drain ends, which is no failure.
    drain_ends: Option<Moment>,
    /// Since when each canary has been serving.
    pub trials: BTreeMap<ServiceName, Moment>,
    /// When a hold next ends or fails by itself.
    hold_ends: Option<Moment>,
    pub wake_at: Option<Moment>,
}

impl Clock {
    /// When a wait fails the operation, if it can.
    fn limit(&self, fleet: &Fleet, service: &Service, wait: &Wait) -> Option<Moment> {
        let deadline = service.spec.update.deadline;
        let plain = wait.since.max(self.began) + deadline;
        match wait.kind {
            WaitKind::Drain { .. }
            | WaitKind::LostCallers { .. }
            | WaitKind::Quarantine
            | WaitKind::Stranded
            | WaitKind::Arrival
            | WaitKind::Held
            | WaitKind::Return => None,
            WaitKind::Ready => Some(plain + service.spec.run.health.min_uptime),
            WaitKind::Stop => {
                Some(plain + service.run_of(fleet.replica(wait.replica?)?.revision).stop_grace)
            }
            WaitKind::Routing | WaitKind::Withdrawal => Some(plain),
            WaitKind::Repair(_) => Some(self.began).filter(|_| !service.leaving),
            WaitKind::Room | WaitKind::Turn | WaitKind::Cover | WaitKind::Node => {
                Some(self.active_at + deadline)
                    .filter(|_| !self.had_steps && self.awaited_edge.is_none())
            }
        }
    }

    pub fn look_again_at(&mut self, at: Moment) {
        self.hold_ends = Some(self.hold_ends.map_or(at, |known| known.min(at)));
    }

    pub fn is_for(&self, operation: &Operation) -> bool {
        (self.stage, self.rolling_back) == (operation.stage, operation.failure.is_some())
    }
}

impl Rollout {
    /// Returns whether any operation changed, in which case the services need another look.
    pub(super) fn advance_operations(&mut self, step: &mut Step) -> bool {
        let running: Vec<_> = step.fleet.running_operations().cloned().collect();
        self.operations.retain(|id, _| running.iter().any(|operation| operation.id == *id));
        // One change at a time, so that each is judged on a render that includes the last.
        running
            .iter()
            .any(|operation| !operation.mode.is_upkeep() && self.advance_operation(step, operation))
    }

    fn advance_operation(&mut self, step: &mut Step, operation: &Operation) -> bool {
        if operation.paused {
            self.operations.remove(&operation.id);
            let casualty = self.progress_of(operation).find_map(|(_, p)| p.casualty.clone());
            return casualty
                .or_else(|| canary::failure(step, operation))
                .map(|failure| self.give_up(step, operation, failure))
                .is_some();
        }
        if let Some(failure) = node_steps::lost_node(step, operation) {
            end_unfinished(step, operation, failure);
            return true;
        }
        let mut clock = self.clock(step, operation);
        if matches!(operation.targets[..], [Target::Edge(_)]) {
            return self.advance_edge(step, operation, clock);
        }
        match self.advance_holds(step, operation, &mut clock) {
            Ok(holds) if holds == operation.holds => {}
            Ok(holds) => {
                clock.active_at = step.now.moment;
                self.operations.insert(operation.id, clock);
                step.fleet
                    .put(Record::Operation(Arc::new(Operation { holds, ..operation.clone() })));
                return true;
            }
            Err(failure) => {
                self.give_up(step, operation, failure);
                return true;
            }
        }
        let trouble = match self.next_stage(step, operation, &mut clock) {
            Some(stage) => {
                enter(step, operation.clone(), stage);
                return true;
            }
            None => self.trouble(step, operation, &mut clock),
        };
        self.operations.insert(operation.id, clock);
        let Some(failure) = trouble else { return false };
        self.give_up(step, operation, failure);
        true
    }

    fn advance_holds(
        &mut self,
        step: &mut Step,
        operation: &Operation,
        clock: &mut Clock,
    ) -> Result<Holds, Failure> {
        let mut holds = operation.holds.clone();
        canary::failure(step, operation).map_or(Ok(()), Err)?;
        canary::promote_proven(step, operation, clock, &mut holds);
        self.advance_gates(step, operation, clock, &mut holds)?;
        migration::advance(step, operation, &mut holds)?;
        Ok(holds)
    }

    /// Turns the operation round, or ends it if it has been turned already.
    pub fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        if let Some(edge) = edge_service::edge_of(step.fleet, operation).cloned() {
            return edge_service::fail(step, operation, &edge, failure);
        }
        match &operation.failure {
            _ if operation.mode.is_upkeep() => crate::upkeep::call_off(step, operation.id, failure),
            None if operation
                .holds
                .migration
                .as_ref()
                .is_some_and(|it| it.step == MigrationStep::HandedOver) =>
            {
                end_unfinished(step, operation, failure)
            }
            None if operation.mode.is_reversible() => roll_back(step, operation, failure),
            None => end_unfinished(step, operation, failure),
            Some(first) => {
                let leftovers = self.operation_waits(operation, step.fleet, step.observed);
                let failure = Some(Failure { leftovers, ..first.clone() });
                abandon(step, Operation { failure, ..operation.clone() });
            }
        }
    }

    fn clock(&self, step: &Step, operation: &Operation) -> Clock {
        let rolling_back = operation.failure.is_some();
        let known =
            self.operations.get(&operation.id).filter(|clock| clock.rolling_back == rolling_back);
        match known {
            Some(clock) if clock.stage == operation.stage => clock.clone(),
            _ => Clock {
                stage: operation.stage,
                rolling_back,
                began: known.map_or(step.now.moment, |clock| clock.began),
                first_orders: known.map_or(step.fence, |clock| clock.first_orders),
                render: self.routing,
                active_at: step.now.moment,
                had_steps: false,
                awaited_edge: None,
                awaited_external: None,
                awaited_certificate: None,
                drain_ends: None,
                trials: BTreeMap::new(),
                hold_ends: None,
                wake_at: None,
            },
        }
    }

    fn progress_of<'a>(
        &'a self,
        operation: &'a Operation,
    ) -> impl Iterator<Item = (&'a ServiceName, &'a Progress)> {
        operation.services().filter_map(|name| Some((name, self.progress.get(name)?)))
    }

    fn waits_of<'a>(
        &'a self,
        fleet: &'a Fleet,
        operation: &'a Operation,
    ) -> impl Iterator<Item = (&'a ServiceName, &'a Wait)> {
        let waits = self
            .progress_of(operation)
            .flat_map(|(name, p)| p.waits.iter().map(move |wait| (name, wait)));
        waits.chain(self.watched_waits(fleet, operation)).filter(|(_, wait)| wait.kind.is_owed())
    }

    fn watched_waits<'a>(
        &'a self,
        fleet: &'a Fleet,
        operation: &'a Operation,
    ) -> impl Iterator<Item = (&'a ServiceName, &'a Wait)> {
        let watched = node_steps::watched(fleet, operation)
            .into_iter()
            .filter_map(|name| Some((name, self.progress.get(name)?)));
        let waits = watched
            .flat_map(|(name, progress)| progress.waits.iter().map(move |wait| (name, wait)));
        waits.filter(|(_, wait)| {
            wait.kind.is_owed() && operation.previous.nodes.contains_key(&wait.home)
        })
    }

    fn next_stage(&self, step: &Step, operation: &Operation, clock: &mut Clock) -> Option<Stage> {
        let leaving = |name: &ServiceName| step.fleet.service(name).is_some_and(|s| s.leaving);
        let mut progress = self.progress_of(operation);
        if operation.failure.is_none()
            && self.progress_of(operation).any(|(_, p)| p.casualty.is_some())
        {
            return None;
        }
        let mut edges_hold = || {
            let concerned = operation.impact != EdgeImpact::None;
            clock.awaited_edge = step.edge_not_holding(clock.render).filter(|_| concerned);
            clock.awaited_edge.is_none()
        };
        let (done, next) = match operation.stage {
            Stage::Rolling => (
                !operation.holds.is_holding()
                    && progress.all(|(name, p)| p.slots_to_go == 0 || leaving(name)),
                Stage::Switching,
            ),
            Stage::Switching => {
                (!operation.services().any(leaving) || edges_hold(), Stage::Retiring)
            }
            Stage::Retiring => {
                let done = progress.all(|(_, p)| p.replicas_to_retire + p.slots_to_go == 0)
                    && self.watched_waits(step.fleet, operation).next().is_none()
                    && node_steps::awaited_purge(step.fleet, step.observed, operation).is_none();
                let drains = operation.mode == Mode::Drain && operation.failure.is_none();
                (
                    done,
                    if drains {
                        Stage::Vacating(Admission::PersistentStopped)
                    } else {
                        Stage::Closing
                    },
                )
            }
            Stage::Vacating(admission) => {
                let next = if admission == Admission::Emptied {
                    Stage::Closing
                } else {
                    Stage::Vacating(Admission::Emptied)
                };
                (node_steps::has_vacated(step.fleet, operation, admission), next)
            }
            Stage::Closing => (edges_hold(), Stage::Ended),
            Stage::Hook(_) | Stage::Quieting | Stage::Ended => (false, Stage::Ended),
        };
        let done = done && !self.awaits_externals(step, operation, clock);
        let earlier = clock.awaited_certificate.take();
        if done {
            let deadline = || longest_deadline(step.fleet, operation);
            clock.awaited_certificate =
                self.certificate_wait(step, operation, earlier.as_ref(), deadline);
        }
        (done && clock.awaited_certificate.is_none()).then_some(next)
    }

    /// New external servers must be routed before the switch, and old ones drained before the end.
    fn awaits_externals(&self, step: &Step, operation: &Operation, clock: &mut Clock) -> bool {
        let services = services_of(step.fleet, operation);
        let awaited = match operation.stage {
            Stage::Rolling => {
                let arriving: Vec<_> =
                    services.iter().filter(|service| service.awaits_externals()).collect();
                let behind = step.edge_not_holding(clock.render).filter(|_| !arriving.is_empty());
                let unrouted =
                    || arriving.iter().find_map(|service| step.external_not_routed(service));
                behind
                    .map(|edge| (edge, None))
                    .or_else(|| unrouted().map(|(edge, what)| (edge, Some(what))))
            }
            Stage::Closing => {
                let previous = operation.previous.services.values();
                let draining =
                    previous.filter(|old| step.now.moment < clock.active_at + old.spec.drain);
                let mut undrained = draining.filter_map(|old| {
                    Some((step.external_not_drained(old.name())?, old.spec.drain))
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

    /// What ends the operation's present direction, if anything does yet.
    fn trouble(&self, step: &Step, operation: &Operation, clock: &mut Clock) -> Option<Failure> {
        let mishap = if clock.rolling_back { None } else { self.mishap(step, operation, clock) };
        mishap.or_else(|| self.overdue(step, operation, clock)).or_else(|| {
            let stuck = clock.rolling_back && self.is_hopeless(step, operation, clock);
            stuck.then(|| Failure::because("the roll-back cannot go on"))
        })
    }

    /// A replica of the operation that has failed, or a render of it that HAProxy has refused.
    fn mishap(&self, step: &Step, operation: &Operation, clock: &Clock) -> Option<Failure> {
        let casualty = self.progress_of(operation).find_map(|(_, p)| p.casualty.clone());
        let uncertified = || clock.awaited_certificate.as_ref()?.failure.clone();
        casualty.or_else(|| self.full_disk(step, operation, clock)).or_else(uncertified).or_else(
            || {
                let (edge, message) = step
                    .fleet
                    .edges()
                    .find_map(|edge| Some((edge, refusal(step.observed, edge.id, clock)?)))?;
                let failure =
                    Failure::because(format!("{} refused the change: {message}", edge.name));
                (operation.impact == EdgeImpact::Refusable).then_some(failure)
            },
        )
    }

    /// Waiting out the deadline would only delay the news. A stop goes on by itself once there is room.
    fn full_disk(&self, step: &Step, operation: &Operation, clock: &Clock) -> Option<Failure> {
        let steps = self.steps_of(step.fleet, operation).filter(|wait| wait.kind != WaitKind::Stop);
        steps.map(|wait| wait.on).chain(clock.awaited_edge).find_map(|node| {
            let why = cannot_store(step.observed, node, clock)?;
            Some(Failure::because(format!(
                "{} cannot store the change: {why}",
                step.fleet.node_name(node)
            )))
        })
    }

    fn steps_of<'a>(
        &'a self,
        fleet: &'a Fleet,
        operation: &'a Operation,
    ) -> impl Iterator<Item = &'a Wait> {
        self.waits_of(fleet, operation).map(|(_, wait)| wait).filter(|wait| !wait.kind.is_queued())
    }

    /// A wait that has passed its deadline. Also sets the clock's alarm for the next one.
    fn overdue(&self, step: &Step, operation: &Operation, clock: &mut Clock) -> Option<Failure> {
        let (fleet, observed, now) = (&*step.fleet, step.observed, step.now.moment);
        let has_steps = self.steps_of(fleet, operation).next().is_some();
        if has_steps || clock.had_steps {
            clock.active_at = now;
        }
        clock.had_steps = has_steps;
        let timed = |(name, wait)| {
            let service = fleet.service(name)?;
            Some((clock.limit(fleet, service, wait)?, service, wait))
        };
        let first = self.waits_of(fleet, operation).filter_map(timed).min_by_key(|(at, ..)| *at);
        let (drain_ends, edge_deadline) = (clock.drain_ends.take(), edge_deadline(step, operation));
        let edge_limit = clock
            .awaited_edge
            .filter(|_| !has_steps && drain_ends.is_none())
            .map(|_| clock.active_at + edge_deadline);
        let purge = node_steps::awaited_purge(fleet, observed, operation);
        let purge_limit = purge.as_ref().map(|_| clock.active_at + edge_deadline);
        let certificate_limit = clock.awaited_certificate.as_ref().map(|wait| wait.until);
        clock.wake_at = [
            first.map(|(at, ..)| at),
            edge_limit,
            certificate_limit,
            drain_ends,
            clock.hold_ends.take(),
            purge_limit,
        ]
        .into_iter()
        .flatten()
        .min();

        let gave_up = |deadline: Period, what: String| {
            Failure::because(format!("gave up after {deadline} of waiting for {what}"))
        };
        if let Some((_, service, wait)) = first.filter(|(at, ..)| *at <= now) {
            let output =
                wait.trouble(fleet, observed).map(|t| t.output.clone()).unwrap_or_default();
            let what = wait.describe(service.name(), fleet, observed);
            return Some(Failure { output, ..gave_up(service.spec.update.deadline, what) });
        }
        if let Some(what) = purge.filter(|_| purge_limit.is_some_and(|at| at <= now)) {
            return Some(gave_up(edge_deadline, what));
        }
        let edge = clock.awaited_edge.filter(|_| edge_limit.is_some_and(|at| at <= now))?;
        Some(gave_up(edge_deadline, describe_edge_wait(fleet, observed, edge, clock)))
    }

    /// Whatever failed the operation by its silence would hold the roll-back just as long.
    fn is_hopeless(&self, step: &Step, operation: &Operation, clock: &Clock) -> bool {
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
        let waits = || self.waits_of(fleet, operation).map(|(_, wait)| wait);
        if waits().any(|wait| matches!(wait.kind, WaitKind::LostCallers { .. })) {
            return false;
        }
        let waits = waits().filter(|wait| !wait.kind.is_queued() || wait.kind == WaitKind::Node);
        let mut awaited = waits.map(|wait| wait.on).chain(clock.awaited_edge).peekable();
        awaited.peek().is_some() && awaited.all(hopeless)
    }

    /// What the operation waits for, steps under way first.
    pub fn operation_waits(
        &self,
        operation: &Operation,
        fleet: &Fleet,
        observed: &Observed,
    ) -> Vec<String> {
        const SHOWN: usize = 10;
        let resume = operation.paused.then(|| format!("`tidewall op resume {}`", operation.id));
        let mut waits: Vec<_> = self
            .waits_of(fleet, operation)
            .filter(|(_, wait)| !matches!(wait.kind, WaitKind::Turn | WaitKind::Held))
            .collect();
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
            .chain(certificate)
            .chain(waits)
            .chain(edge_service::describe_wait(fleet, observed, operation))
            .chain(node_steps::awaited_purge(fleet, observed, operation))
            .collect()
    }
}

/// Only since the operation last turned: there may be room again.
fn cannot_store<'a>(observed: &'a Observed, node: NodeId, clock: &Clock) -> Option<&'a str> {
    let (at, why) = observed.node(node).cannot_store.as_ref()?;
    (*at > clock.began).then_some(why)
}

/// HAProxy's message, if the proxy has refused a render made since the operation last turned.
fn refusal<'a>(observed: &'a Observed, edge: NodeId, clock: &Clock) -> Option<&'a str> {
    let rejection = observed.node(edge).proxy()?.rejection.as_ref()?;
    rejection.fence.covers(clock.first_orders).then_some(&rejection.message)
}

fn describe_edge_wait(fleet: &Fleet, observed: &Observed, edge: NodeId, clock: &Clock) -> String {
    let name = fleet.node_name(edge);
    let detail = observed
        .node(edge)
        .trouble(&name)
        .or(proxy_trouble(observed, edge))
        .map(|why| format!(" ({why})"));
    let what = clock.awaited_external.as_deref().unwrap_or("take the new configuration");
    format!("{name} to {what}{}", detail.unwrap_or_default())
}

/// For a wait on the proxies: that of a service whose external server they await, else the longest.
fn edge_deadline(step: &Step, operation: &Operation) -> Period {
    let unproven = services_of(step.fleet, operation).into_iter().filter(|service| {
        operation.stage == Stage::Rolling && step.external_not_routed(service).is_some()
    });
    let shortest = unproven.map(|service| service.spec.update.deadline).min();
    shortest.unwrap_or_else(|| longest_deadline(step.fleet, operation))
}

fn longest_deadline(fleet: &Fleet, operation: &Operation) -> Period {
    let services = operation.services().filter_map(|name| fleet.service(name));
    let services = services.chain(operation.previous.services.values());
    services
        .map(|service| service.spec.update.deadline)
        .max()
        .unwrap_or(UpdatePolicy::default().deadline)
}

//! When an operation may go on to its next stage.

use shared::api::plan::Mode;
use shared::api::status::Failure;
use shared::base::ids::{NodeId, ServiceName};
use state::fleet::Fleet;
use state::records::{
    Admission, EdgeImpact, Gates, MigrationStep, Operation, Service, Stage, Target,
};

use super::deadlines::{Clock, longest_deadline};
use super::stages::{abandon, end_unfinished, enter, roll_back, services_of};
use super::{Progress, Rollout, Step, Wait, canary, edge_service, migration, node_steps, proof};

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
            Ok(gates) if gates == operation.gates => {}
            Ok(gates) => {
                clock.active_at = step.now.moment;
                self.operations.insert(operation.id, clock);
                step.fleet.set_operation(Operation { gates, ..operation.clone() });
                return true;
            }
            Err(failure) => {
                self.give_up(step, operation, failure);
                return true;
            }
        }
        if let Err(failure) = proof::watch(step, operation, &mut clock) {
            self.give_up(step, operation, failure);
            return true;
        }
        let trouble = match self.next_stage(step, operation, &mut clock) {
            Some(stage) => {
                self.operations.insert(operation.id, clock);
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
    ) -> Result<Gates, Failure> {
        let mut gates = operation.gates.clone();
        proof::note_excused(step, operation, &mut gates);
        canary::failure(step, operation).map_or(Ok(()), Err)?;
        canary::promote_proven(step, operation, clock, &mut gates);
        self.advance_gates(step, operation, clock, &mut gates)?;
        migration::advance(step, operation, &mut gates)?;
        Ok(gates)
    }

    /// Turns the operation round, or ends it if it has been turned already.
    pub fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        if let Some(edge) = edge_service::edge_of(step.fleet, operation).cloned() {
            return edge_service::fail(step, operation, &edge, failure);
        }
        match &operation.failure {
            _ if operation.mode.is_upkeep() => {
                crate::controllers::groups::call_off(step, operation.id, failure)
            }
            None if operation
                .gates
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

    pub(super) fn progress_of<'a>(
        &'a self,
        operation: &'a Operation,
    ) -> impl Iterator<Item = (&'a ServiceName, &'a Progress)> {
        operation.services().filter_map(|name| Some((name, self.progress.get(name)?)))
    }

    pub(super) fn waits_of<'a>(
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
                !operation.gates.is_closed()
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
            Stage::Closing => {
                if edges_hold() {
                    clock.awaited_edge = self.unproven_proxy(step, operation, clock);
                }
                (clock.awaited_edge.is_none() && clock.proof.unserved.is_none(), Stage::Ended)
            }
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

    /// A node that calls the service, and whose proxy lacks its newest render.
    fn caller_behind(&self, step: &Step, service: &Service) -> Option<NodeId> {
        let callers = step.observed.callers_of(step.fleet, service.name());
        let mut callers = callers.filter_map(|id| step.fleet.node(id));
        Some(
            callers.find(|node| !step.observed.node(node.id).has_loaded(self.routing_of(node)))?.id,
        )
    }

    /// New external servers must be routed before the switch, and old ones drained before the end.
    fn awaits_externals(&self, step: &Step, operation: &Operation, clock: &mut Clock) -> bool {
        let awaited = match operation.stage {
            Stage::Rolling => {
                let services = services_of(step.fleet, operation);
                let arriving: Vec<_> =
                    services.iter().filter(|service| service.awaits_externals()).collect();
                let behind = step.edge_not_holding(clock.render).filter(|_| !arriving.is_empty());
                let behind =
                    behind.or_else(|| arriving.iter().find_map(|it| self.caller_behind(step, it)));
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
                let had_any = draining.filter(|old| !old.published_externals.is_empty());
                let mut undrained = had_any.filter_map(|old| {
                    let proxy = self.caller_behind(step, old);
                    Some((proxy.or_else(|| step.external_not_drained(old.name()))?, old.spec.drain))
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
}

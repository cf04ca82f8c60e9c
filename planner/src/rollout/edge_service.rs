//! Taking an edge proxy out of service, and putting it back:
//!
//! `ready_path` turns → the operator's hook runs on the edge → (going out) its traffic ceases
//!
//! The proxy serves whatever still comes, so no step can fail a request.

use std::sync::Arc;

use rand::Rng;
use shared::api::status::Failure;
use shared::base::ids::ReplicaId;
use shared::base::text::counted;
use shared::base::units::Period;
use shared::wire::proxy::Traffic;
use shared::wire::replica::WantedReplica;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Duty, Node, Operation, Stage, Target};

use super::deadlines::Clock;
use super::wait::proxy_trouble;
use super::{Rollout, Step};

pub fn edge_of<'a>(fleet: &'a Fleet, operation: &Operation) -> Option<&'a Arc<Node>> {
    let [Target::Edge(name)] = &operation.targets[..] else { return None };
    fleet.edges().find(|edge| edge.name == *name)
}

/// The key and the command of the hook for where the edge is going.
fn hook<'a>(fleet: &'a Fleet, edge: &Node) -> (&'static str, &'a [String]) {
    match edge.duty {
        Duty::OutOfService => ("before_drain", &fleet.settings().proxy.before_drain),
        Duty::InService => ("after_return", &fleet.settings().proxy.after_return),
    }
}

/// The hook that a running operation wants run on the edge, as an entry of its wanted set.
pub fn hook_task(fleet: &Fleet, edge: &Node) -> Option<WantedReplica> {
    let Stage::Hook(id) = fleet.operation_on(&Target::Edge(edge.name.clone()))?.stage else {
        return None;
    };
    super::wanted::task(id, "proxy-hook", edge, hook(fleet, edge).1)
}

pub fn describe_wait(fleet: &Fleet, observed: &Observed, operation: &Operation) -> Option<String> {
    let edge = edge_of(fleet, operation)?;
    let (name, view) = (&edge.name, observed.node(edge.id));
    let (what, detail) = match operation.stage {
        Stage::Hook(_) => (format!("`{}` to finish on {name}", hook(fleet, edge).0), None),
        Stage::Quieting => {
            let detail = match view.proxy().and_then(|proxy| proxy.traffic) {
                Some(Traffic::Flowing { in_flight: count @ 1.. }) => {
                    format!("{} in flight", counted(count as usize, "request"))
                }
                _ => format!("it must have none for {}", fleet.settings().proxy.drain_quiet),
            };
            (format!("the traffic of {name} to cease"), Some(detail))
        }
        _ => (format!("{name} to turn its ready path"), proxy_trouble(observed, edge.id)),
    };
    Some(view.trouble(name).or(detail).map_or(what.clone(), |detail| format!("{what} ({detail})")))
}

impl Rollout {
    /// Returns whether the operation changed.
    pub(super) fn advance_edge(
        &mut self,
        step: &mut Step,
        operation: &Operation,
        mut clock: Clock,
    ) -> bool {
        let Some(edge) = edge_of(step.fleet, operation).cloned() else {
            enter(step, operation.clone(), Stage::Ended, None);
            return true;
        };
        let (view, spec) = (step.observed.node(edge.id), &step.fleet.settings().proxy);
        let (key, command) = hook(step.fleet, &edge);
        let after_hook =
            if edge.duty == Duty::OutOfService { Stage::Quieting } else { Stage::Ended };
        let quiet =
            if operation.stage == Stage::Quieting { spec.drain_quiet } else { Period::ZERO };
        // The quiet time counts from the end of the hook, which may have only just changed DNS.
        let earliest = clock.active_at + quiet;
        let deadline = earliest + spec.drain_deadline;
        let failure = |reason: String, output| Failure { output, ..Failure::because(reason) };

        let next = match operation.stage {
            Stage::Hook(id) => match view.task_outcome(id) {
                None => Ok(None),
                Some(Ok(())) => Ok(Some(after_hook)),
                Some(Err(end)) => Err(Failure {
                    reason: format!("`{key}` on {} {}", edge.name, end.reason),
                    ..end
                }),
            },
            Stage::Quieting => {
                let ceased =
                    view.proxy().is_some_and(|proxy| proxy.traffic == Some(Traffic::Ceased));
                Ok((ceased && view.silence.is_none() && step.now.moment >= earliest)
                    .then_some(Stage::Ended))
            }
            _ if !view.has_loaded(clock.render) => Ok(None),
            _ if command.is_empty() => Ok(Some(after_hook)),
            _ => Ok(Some(Stage::Hook(ReplicaId::from_bits(self.rng.random())))),
        };
        let wait = || describe_wait(step.fleet, step.observed, operation).unwrap_or_default();
        let next = match next {
            Ok(None) if step.now.moment >= deadline => Err(failure(
                format!("gave up after {} of waiting for {}", spec.drain_deadline, wait()),
                Vec::new(),
            )),
            next => next,
        };
        match next {
            Ok(None) => {
                clock.wake_at = Some(if step.now.moment < earliest { earliest } else { deadline });
                self.operations.insert(operation.id, clock);
                return false;
            }
            Ok(Some(stage)) => enter(step, operation.clone(), stage, Some(&edge)),
            Err(failure) => fail(step, operation, &edge, failure),
        }
        true
    }
}

fn enter(step: &mut Step, operation: Operation, stage: Stage, edge: Option<&Node>) {
    if let Some(edge) = edge {
        let what = match (stage, edge.duty) {
            (Stage::Hook(_), _) => format!("running `{}`", hook(step.fleet, edge).0),
            (Stage::Quieting, _) => "waiting for its traffic to cease".into(),
            (_, Duty::OutOfService) => "out of service, with no traffic".into(),
            (_, Duty::InService) => "in service".into(),
        };
        step.fleet.log(step.now, Some(operation.id), format!("{}: {what}", edge.name));
        step.fleet.mark_wanted_set(edge.id);
    }
    step.fleet.set_operation(operation.at(stage, step.now.wall));
}

/// An edge that could not be taken out is put back, hook and all. One that could not be put back
/// stays in service, where it does no harm.
pub fn fail(step: &mut Step, operation: &Operation, edge: &Node, failure: Failure) {
    let edge_in_service = Node { duty: Duty::InService, ..edge.clone() };
    let failed = |failure| Operation { failure: Some(failure), paused: false, ..operation.clone() };
    match &operation.failure {
        None if edge.duty == Duty::OutOfService => {
            step.fleet.log(
                step.now,
                Some(operation.id),
                format!("rolling back: {}", failure.reason),
            );
            step.fleet.set_node(edge_in_service);
            enter(step, failed(failure), Stage::Rolling, None);
        }
        None => enter(step, failed(failure), Stage::Ended, Some(edge)),
        Some(first) => {
            let failure = Failure { leftovers: vec![failure.reason], ..first.clone() };
            enter(step, failed(failure), Stage::Ended, Some(edge));
        }
    }
}

//! `proxy drain` and `proxy return`: taking an edge out of service, and putting it back.
//!
//! `ready_path` turns → the operator's hook runs on the edge → (going out) its traffic ceases
//!
//! The proxy serves whatever still comes, so no step can fail a request.

use std::sync::Arc;

use rand::Rng;
use shared::api::plan::BlockerCode;
use shared::api::status::Failure;
use shared::base::ids::{NodeName, ReplicaId};
use shared::base::text::counted;
use shared::base::units::Period;
use shared::wire::Problem;
use shared::wire::proxy::Traffic;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Duty, Node, Operation, Stage, Target};

use super::Kind;
use super::runner::{self, Advance, Turn};
use crate::handover::proxy_trouble;
use crate::placement::exemption::Exemption;
use crate::proposal::Proposer;
use crate::step::Step;

/// Asking for the duty that it has runs the steps again, which is how a failed hook is retried.
pub(super) fn propose(proposer: &mut Proposer, name: &NodeName, duty: Duty) -> Result<(), Problem> {
    let (fleet, spec) = (proposer.fleet, &proposer.fleet.settings().proxy);
    let edge = Node { duty, ..Node::clone(fleet.existing_edge(name)?) };
    // A change to `[proxy]` that is under way blocks the plan already.
    if duty == Duty::OutOfService
        && fleet.operation_on(&Target::ProxyTable).is_none()
        && Exemption::is_last_edge(fleet, proposer.observed, &edge)
    {
        proposer.block(
            BlockerCode::LastProxy,
            name,
            format!("{name} is the last proxy in service that answers"),
        );
    }
    if spec.ready_path.is_none() && spec.before_drain.is_empty() {
        let warning = "[proxy] has no `ready_path` or `before_drain`, so nothing steers traffic between edges";
        proposer.warnings.push(warning.into());
    }
    proposer.drafts.edge = Some(edge);
    Ok(())
}

pub(super) struct Edge;

impl Kind for Edge {
    fn advance(&self, mut turn: Turn) -> Result<Advance, Failure> {
        let Some(edge) = edge_of(turn.step.fleet, turn.operation).cloned() else {
            enter(turn.step, turn.operation.clone(), Stage::Counting, None);
            return Ok(Advance::Changed);
        };
        let Some(stage) = next_stage(&mut turn, &edge)? else { return Ok(Advance::Waits) };
        enter(turn.step, turn.operation.clone(), stage, Some(&edge));
        Ok(Advance::Changed)
    }

    /// An edge that could not be taken out is put back, hook and all. One that could not be put back
    /// stays in service, where it does no harm.
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        let Some(edge) = edge_of(step.fleet, operation).cloned() else {
            return runner::roll_back(step, operation, failure);
        };
        if edge.duty == Duty::InService {
            return enter(step, failed(operation, failure), Stage::Counting, Some(&edge));
        }
        step.fleet.log(step.now, Some(operation.id), format!("rolling back: {}", failure.reason));
        step.fleet.set_node(Node { duty: Duty::InService, ..Node::clone(&edge) });
        enter(step, failed(operation, failure), Stage::Rolling, None);
    }

    fn abandon(
        &self,
        step: &mut Step,
        operation: &Operation,
        failure: Failure,
        waits: Vec<String>,
    ) {
        let Some((edge, first)) =
            edge_of(step.fleet, operation).cloned().zip(operation.failure.clone())
        else {
            return runner::abandon(step, operation, waits);
        };
        let failure = Failure { leftovers: vec![failure.reason], ..first };
        enter(step, failed(operation, failure), Stage::Counting, Some(&edge));
    }

    fn describe(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        operation: &Operation,
    ) -> Option<String> {
        describe_wait(fleet, observed, operation)
    }
}

fn failed(operation: &Operation, failure: Failure) -> Operation {
    Operation { failure: Some(failure), paused: false, ..operation.clone() }
}

/// `None` while the present one goes on.
fn next_stage(turn: &mut Turn, edge: &Node) -> Result<Option<Stage>, Failure> {
    let Turn { step, rng, operation, clock, .. } = turn;
    let (view, spec, now) =
        (step.observed.node(edge.id), &step.fleet.settings().proxy, step.now.moment);
    let (key, command) = hook(step.fleet, edge);
    let after_hook =
        if edge.duty == Duty::OutOfService { Stage::Quieting } else { Stage::Counting };
    let quiet = if operation.stage == Stage::Quieting { spec.drain_quiet } else { Period::ZERO };
    // The quiet time counts from the end of the hook, which may have only just changed DNS.
    let earliest = clock.active_at + quiet;
    let deadline = earliest + spec.drain_deadline;

    let next = match operation.stage {
        Stage::Hook(id) => {
            let outcome = view.task_outcome(id).transpose();
            let blame = |end: Failure| Failure {
                reason: format!("`{key}` on {} {}", edge.name, end.reason),
                ..end
            };
            outcome.map_err(blame)?.map(|()| after_hook)
        }
        Stage::Quieting => {
            let ceased = view.proxy().is_some_and(|proxy| proxy.traffic == Some(Traffic::Ceased));
            (ceased && view.silence.is_none() && now >= earliest).then_some(Stage::Counting)
        }
        _ if !view.has_loaded(clock.render) => None,
        _ if command.is_empty() => Some(after_hook),
        _ => Some(Stage::Hook(ReplicaId::from_bits(rng.random()))),
    };
    if next.is_none() && now >= deadline {
        let what = describe_wait(step.fleet, step.observed, operation).unwrap_or_default();
        return Err(Failure::because(format!(
            "gave up after {} of waiting for {what}",
            spec.drain_deadline
        )));
    }
    clock.wake_at = Some(if now < earliest { earliest } else { deadline });
    Ok(next)
}

fn edge_of<'a>(fleet: &'a Fleet, operation: &Operation) -> Option<&'a Arc<Node>> {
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

/// The hook that a running operation wants run on the edge, with the id of its task.
pub(crate) fn hook_command<'a>(fleet: &'a Fleet, edge: &Node) -> Option<(ReplicaId, &'a [String])> {
    let Stage::Hook(id) = fleet.operation_on(&Target::Edge(edge.name.clone()))?.stage else {
        return None;
    };
    Some((id, hook(fleet, edge).1))
}

fn describe_wait(fleet: &Fleet, observed: &Observed, operation: &Operation) -> Option<String> {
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

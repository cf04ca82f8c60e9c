//! Which replicas and runs `logs` reads, and which replica `exec` enters.

use std::sync::Arc;

use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::wire::logs::LogQuery;
use shared::wire::node::{Feature, NodeRole};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Node, Phase, Replica};

/// A replica or a run, on its node.
#[derive(Debug, Clone)]
pub struct LogSource {
    pub id: ReplicaId,
    /// 0 for a run.
    pub slot: Slot,
    pub node: Arc<Node>,
    pub has_ended: bool,
}

fn source(fleet: &Fleet, replica: &Replica) -> Option<LogSource> {
    let node = fleet.node(replica.node)?.clone();
    let has_ended = replica.phase == Phase::Gone;
    Some(LogSource { id: replica.id, slot: replica.slot, node, has_ended })
}

fn not_found(what: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::NotFound, what)
}

pub(super) fn log_sources(fleet: &Fleet, name: &ServiceName, query: LogQuery) -> Vec<LogSource> {
    let replicas = fleet.replicas_of(name).filter_map(|replica| source(fleet, replica));
    let runs = fleet.tasks_of(name).filter_map(|task| {
        let (node, has_ended) = (fleet.node(task.node?)?.clone(), task.state().has_ended());
        Some(LogSource { id: task.id, slot: Slot(0), node, has_ended })
    });
    let is_chosen = |source: &LogSource| {
        query.slot.is_none_or(|slot| slot == source.slot)
            && query.run.is_none_or(|run| run == source.id)
    };
    replicas.chain(runs).filter(is_chosen).collect()
}

/// Any worker may have had a replica of the service once.
pub(super) fn nodes_with_logs(fleet: &Fleet, observed: &Observed) -> Vec<Arc<Node>> {
    let keeps = |node: &&Arc<Node>| {
        node.has_role(NodeRole::Worker)
            && node.features.contains(&Feature::KeptLogs)
            && observed.node(node.id).answers()
    };
    fleet.nodes().filter(keeps).cloned().collect()
}

/// Refuses a service, a slot or a run that there is not.
pub(super) fn check_log_query(
    fleet: &Fleet,
    name: &ServiceName,
    query: LogQuery,
) -> Result<(), Problem> {
    fleet.existing_service(name)?;
    match (query.run, query.slot) {
        (Some(run), _) if fleet.task(run).is_none_or(|task| task.service != *name) => {
            Err(not_found(format_args!("{name} has no run {run}")))
        }
        (None, Some(slot)) if log_sources(fleet, name, query).is_empty() => {
            Err(not_found(format_args!("{name} has no slot {slot}")))
        }
        _ => Ok(()),
    }
}

/// Of those with a process, one that serves, and then the lowest slot.
pub(super) fn replica_to_enter(
    fleet: &Fleet,
    observed: &Observed,
    name: &ServiceName,
    slot: Option<Slot>,
) -> Result<LogSource, Problem> {
    if fleet.existing_service(name)?.spec.job.is_some() {
        let detail = format_args!("{name} is a job, which has no replicas; use `tidewall run`");
        return Err(Problem::new(ProblemCode::BadRequest, detail));
    }
    let chosen = || fleet.replicas_of(name).filter(|it| slot.is_none_or(|s| s == it.slot));
    let runs = |replica: &&Replica| {
        replica.phase.is_wanted_on_node()
            && observed.replica(replica).is_some_and(|report| report.pid.is_some())
    };
    let best = chosen().filter(runs).min_by_key(|replica| {
        (!observed.node(replica.node).answers(), replica.phase != Phase::Serving, replica.slot)
    });
    best.and_then(|replica| source(fleet, replica)).ok_or_else(|| match slot {
        Some(slot) if chosen().next().is_none() => {
            not_found(format_args!("{name} has no slot {slot}"))
        }
        _ => {
            let name = fleet.unique_name(name);
            let name = slot.map_or(name.to_string(), |slot| format!("{name}/{slot}"));
            let detail = format_args!("{name} is not running; see `tidewall why {name}`");
            Problem::new(ProblemCode::Conflict, detail)
        }
    })
}

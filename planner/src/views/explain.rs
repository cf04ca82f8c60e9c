//! `why`: why a replica is pending, here or restarting, and what an operation or a node waits for.

use std::collections::BTreeSet;

use shared::api::explanation::{Explanation, Subject, SubjectKind};
use shared::api::status::{ReplicaState, ReplicaStatus};
use shared::api::upkeep::UpkeepStatus;
use shared::base::ids::{OperationId, Slot};
use shared::base::text::{counted, joined, printable};
use shared::spec::service::Count;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{Admission, Arrival, Departure, Node, Operation, Phase, Service, Target};

use super::nodes::node_status;
use super::operations::operation_status;
use super::runs::run_status;
use super::services::{replica_status, service_status};
use super::status::View;
use crate::handover::WaitKind;
use crate::operations::{adviser, removal_advice};

/// For a whole service. Those in trouble come first.
const MAX_SLOTS: usize = 20;

fn subject(
    kind: SubjectKind,
    name: impl ToString,
    state: impl ToString,
    reasons: Vec<String>,
) -> Subject {
    Subject { kind, name: name.to_string(), state: state.to_string(), reasons, output: Vec::new() }
}

/// Answers for everything that has the name.
pub(super) fn why(view: &View, name: &str) -> Result<Explanation, Problem> {
    let fleet = view.fleet;
    let typed = name.split('/').next().and_then(|it| it.parse().ok());
    let stored = typed.map(|it| fleet.find_service(&it)).transpose()?;
    let service = |name: &str| fleet.service(stored.as_ref().filter(|_| !name.contains('/'))?);
    let mut subjects = Vec::new();
    subjects.extend(service(name).into_iter().flat_map(|service| why_service(view, service)));
    if let Some((service, slot)) =
        name.split_once('/').and_then(|(name, slot)| service(name).zip(slot.parse().ok()))
    {
        let missing = || {
            Problem::new(
                ProblemCode::NotFound,
                format_args!("{} has no slot {slot}", service.name()),
            )
        };
        subjects.push(why_slot(view, service, Slot(slot)).ok_or_else(missing)?);
    }
    let replica = name.parse().ok().and_then(|id| fleet.replica(id));
    subjects.extend(
        replica.and_then(|replica| why_slot(view, fleet.service(&replica.service)?, replica.slot)),
    );
    let node = name.parse().ok().and_then(|name| fleet.existing_node(&name).ok());
    subjects.extend(node.map(|node| why_node(view, node)));
    let operation = name.parse().ok().and_then(|id| fleet.operation(OperationId(id)));
    subjects.extend(operation.map(|operation| why_operation(view, operation)));
    if let Some(Departure { name, at, .. }) =
        fleet.last_departure_of(name).filter(|_| node.is_none())
    {
        subjects.push(subject(
            SubjectKind::Node,
            name,
            "removed",
            vec![format!("it left the fleet at {at}; `tidewall events` says why")],
        ));
    }
    if subjects.is_empty() {
        let known = fleet
            .services()
            .map(|service| service.name().as_str())
            .chain(fleet.nodes().map(|node| node.name.as_str()));
        let name: String = printable(name).chars().take(80).collect();
        return Err(Fleet::not_found("service, replica, node or operation", &name, known));
    }
    Ok(Explanation { subjects })
}

fn why_service(view: &View, service: &Service) -> Vec<Subject> {
    if service.spec.job.is_some() {
        return vec![why_job(view, service)];
    }
    let status = service_status(view, service);
    let serving = status.replicas.iter().filter(|replica| replica.state == ReplicaState::Serving);
    let serving: BTreeSet<_> = serving.map(|replica| replica.slot).collect();
    let mut slots: Vec<_> = service.slots.iter().map(|slot| slot.slot).collect();
    slots.sort_by_key(|slot| serving.contains(slot));
    let mut reasons = status.notes;
    reasons.extend(changed_by(view.fleet, Target::Service(service.name().clone())));
    if slots.len() > MAX_SLOTS {
        reasons.push(format!(
            "{MAX_SLOTS} of its {} slots follow; name another as {}/SLOT",
            slots.len(),
            service.name()
        ));
    }
    let state = format!("{} of {} serving", serving.len(), status.wanted);
    let slots = slots.into_iter().take(MAX_SLOTS).filter_map(|slot| why_slot(view, service, slot));
    [subject(SubjectKind::Service, service.name(), state, reasons)]
        .into_iter()
        .chain(slots)
        .collect()
}

fn why_job(view: &View, job: &Service) -> Subject {
    let (fleet, name) = (view.fleet, job.name());
    let next = fleet.next_run(name).and_then(|next| next.due);
    let state = next.map_or("runs only by `tidewall run`".into(), |at| format!("is due at {at}"));
    let last =
        fleet.tasks_of(name).next_back().map(|task| run_status(view.fleet, view.observed, task));
    let account = last.iter().map(|run| {
        let reason = run.reason.as_ref().map(|why| format!(": {why}"));
        format!("its last run is {} ({}){}", run.id, run.state, reason.unwrap_or_default())
    });
    let reasons = account.chain(changed_by(view.fleet, Target::Service(name.clone()))).collect();
    let output = last.map(|run| run.output).unwrap_or_default();
    Subject { output, ..subject(SubjectKind::Service, name, state, reasons) }
}

fn changed_by(fleet: &Fleet, target: Target) -> Option<String> {
    let Operation { id, mode, .. } = **fleet.operation_on(&target)?;
    Some(format!("operation {id} ({mode}) is changing it; see `tidewall why {id}`"))
}

fn why_slot(view: &View, service: &Service, slot: Slot) -> Option<Subject> {
    let (fleet, name) = (view.fleet, service.name());
    let mut replicas: Vec<_> =
        fleet.replicas_of(name).filter(|replica| replica.slot == slot).collect();
    let home = service.home_of(slot);
    replicas.sort_by_key(|replica| {
        (
            replica.phase.is_retiring(),
            Some(replica.node) != home,
            replica.revision != service.run_revision,
        )
    });
    let replicas: Vec<_> = replicas
        .into_iter()
        .filter_map(|replica| replica_status(view.fleet, view.observed, replica))
        .collect();
    let node = home
        .map(|node| fleet.node_name(node))
        .or(replicas.first().map(|replica| replica.node.clone()))?;

    let progress = view.rollout.handovers.progress(name);
    let waits = progress.into_iter().flat_map(|progress| &progress.waits);
    let waits = waits.filter(|wait| wait.slot == slot && wait.kind != WaitKind::Quarantine);
    let mut reasons = Vec::new();
    for wait in waits {
        reasons.push(format!("it waits for {}", wait.describe(name, fleet, view.observed)));
        let shortage = progress.and_then(|progress| progress.shortage.as_ref());
        let shortage = shortage.filter(|_| matches!(wait.kind, WaitKind::Node | WaitKind::Return));
        reasons.extend(shortage.map(|why| format!("it cannot move: {why}")));
    }
    let stopped = home.is_some_and(|node| fleet.is_stopped_on(service, node));
    if stopped {
        reasons.push(format!("a drain has stopped it, until `tidewall node uncordon {node}`"));
    }
    reasons.extend(replicas.iter().filter_map(why_failing));
    match home {
        Some(_) => reasons.extend(why_here(view.fleet, service, slot)),
        None => reasons.push("the service no longer has this slot".into()),
    }
    let state = match replicas.first() {
        Some(replica) => format!("{} on {}", replica.state, replica.node),
        None => format!("{} on {node}", if stopped { "stopped" } else { "pending" }),
    };
    let output =
        replicas.into_iter().map(|replica| replica.output).find(|output| !output.is_empty());
    Some(Subject {
        output: output.unwrap_or_default(),
        ..subject(SubjectKind::Slot, format!("{name}/{slot}"), state, reasons)
    })
}

fn why_here(fleet: &Fleet, service: &Service, slot: Slot) -> Vec<String> {
    let (home, rule) = (service.home_of(slot), &service.spec.placement);
    let among = if rule.is_constrained() {
        format!("worker that {}", rule.constraints())
    } else {
        "worker".into()
    };
    let spread =
        rule.spread.as_ref().map(|label| format!("in its {label} and ")).unwrap_or_default();
    let best = format!(
        "the {among} with room, the fewest slots of {} {spread}on \
         itself, and then the least reserved",
        service.name()
    );
    let mut reasons =
        vec![match service.arrivals.get(&slot).filter(|arrival| Some(arrival.to) == home) {
            _ if service.count == Count::Global => {
                format!("it is here because the service is global: it runs on every {among}")
            }
            Some(Arrival { from, operation: Some((id, mode)), .. }) => {
                format!("it is here because operation {id} ({mode}) moved it from {from}")
            }
            Some(Arrival { from, .. }) => {
                format!("it is here because {from} was lost or removed, and this was {best}")
            }
            None => format!("it is here because, when the slot was made, this was {best}"),
        }];
    let data = joined(fleet.data_of(service, slot).map(|volume| &volume.id), ", ");
    if service.spec.run.persistent {
        reasons.push(if data.is_empty() {
            "it stays because it is persistent".into()
        } else {
            format!("it stays with its data: {data}")
        });
    }
    if home.and_then(|node| fleet.node(node)).is_some_and(|node| !service.permits(node)) {
        reasons.push("its `placement` no longer permits this node".into());
    }
    reasons
}

fn why_node(view: &View, node: &Node) -> Subject {
    let (fleet, name, status) = (view.fleet, &node.name, node_status(view, node));
    let seen = view.observed.node(node.id);
    let mut reasons: Vec<_> = seen.trouble(name).into_iter().collect();
    if seen.lost {
        reasons.push(format!(
            "it has been silent for over {}{}",
            fleet.settings().fleet.lost_after,
            removal_advice(adviser(fleet, view.observed, view.now), name)
        ));
        reasons.extend(
            view.observed
                .brake
                .cause()
                .map(|cause| format!("the brake holds its slots, because {cause}")),
        );
    }
    reasons.extend(changed_by(view.fleet, Target::Node(name.clone())));
    if node.admission != Admission::Open && fleet.upkeep_of(node).removal.is_none() {
        let also = if node.admission == Admission::Cordoned {
            ""
        } else {
            ", and its persistent and global ones are stopped,"
        };
        reasons.push(format!("it gets no new slots{also} until `tidewall node uncordon {name}`"));
    }
    let (reserved, capacity) = (status.reserved, status.capacity);
    reasons.push(format!(
        "{} of {} cpu and {} of {} of memory are reserved, by {}",
        reserved.cpu,
        capacity.cpu,
        reserved.memory,
        capacity.memory,
        counted(status.replica_count, "replica"),
    ));
    let stopping =
        fleet.replicas_on(node.id).filter(|replica| replica.phase == Phase::Stopping).count();
    if seen.lost && stopping > 0 {
        reasons.push(format!("if it returns, {} will be stopped", counted(stopping, "replica")));
    }
    let volumes = joined(fleet.volumes_on(node.id).map(|volume| &volume.id), ", ");
    reasons.extend((!volumes.is_empty()).then(|| format!("it holds {volumes}")));
    reasons.extend(why_kept(&status.upkeep));
    subject(SubjectKind::Node, name, status.state, reasons)
}

fn why_operation(view: &View, operation: &Operation) -> Subject {
    let status = operation_status(view, operation, None);
    let mut reasons: Vec<_> =
        status.waits.iter().map(|wait| format!("it waits for {wait}")).collect();
    reasons.extend(status.failure.iter().map(|failure| format!("it failed: {}", failure.reason)));
    reasons.push(format!(
        "{} approved plan {} at {}",
        status.approver,
        status.plan_id.short(),
        status.started_at
    ));
    let name =
        format!("operation {} ({} {})", status.id, status.mode, joined(&status.targets, ", "));
    let output = status.failure.map(|failure| failure.output).unwrap_or_default();
    Subject { output, ..subject(SubjectKind::Operation, name, status.state, reasons) }
}

fn why_kept(upkeep: &UpkeepStatus) -> impl Iterator<Item = String> {
    let reason = upkeep.upkeep_reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    [
        Some(format!(
            "its utilisation is {}, and its verdict {}: {}",
            upkeep.utilisation, upkeep.verdict, upkeep.verdict_detail
        )),
        Some(format!("its state is {}{reason}", upkeep.upkeep_state)),
        upkeep.reboot_required.then(|| "its host asks for a reboot".into()),
        upkeep.next_step.as_ref().map(|what| format!("it waits for {what}")),
        upkeep.last_failure.as_ref().map(|why| format!("its last removal or reboot failed: {why}")),
    ]
    .into_iter()
    .flatten()
}

fn why_failing(replica: &ReplicaStatus) -> Option<String> {
    let (id, reason) = (replica.id, replica.reason.as_ref()?);
    Some(match replica.failure_count {
        0 => format!("replica {id} {reason}"),
        count => format!(
            "replica {id} is restarted when it fails, and has had {}; last, it {reason}",
            counted(count as usize, "failure")
        ),
    })
}

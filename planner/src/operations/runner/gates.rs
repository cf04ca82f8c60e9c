//! What comes before a service's first replica in an operation: its image on every node, each
//! `before_deploy`, and the services that it uses.

use rand::Rng;
use rand::rngs::SmallRng;
use shared::api::status::Failure;
use shared::base::ids::{NodeId, ReplicaId, ServiceName, Slot};
use shared::spec::job::Trigger;
use shared::wire::workload::PullId;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Gate, Gates, Hook, Operation, TaskProgress};

use super::Context;
use super::deadlines::Clock;
use crate::step::Step;

/// A node that still lacks the image, with why it gave up on it. One that is absent holds nothing
/// back: its replica pulls for itself.
fn unpulled(
    fleet: &Fleet,
    observed: &Observed,
    id: PullId,
    gate: &Gate,
) -> Option<(NodeId, Option<String>)> {
    let present = gate.pull_on.iter().filter(|node| !observed.is_absent(fleet, **node));
    let lacking = present.filter_map(|node| {
        let pulls = observed.node(*node).report().map(|report| &report.host.pulled);
        match pulls.into_iter().flatten().find(|pulled| pulled.id == id) {
            Some(pulled) => Some((*node, Some(pulled.problem.clone()?))),
            None => Some((*node, None)),
        }
    });
    lacking.min_by_key(|(_, problem)| problem.is_none())
}

fn describe_pull(fleet: &Fleet, observed: &Observed, name: &ServiceName, node: NodeId) -> String {
    let host = fleet.node_name(node);
    let why = observed.node(node).trouble(&host).map(|why| format!(" ({why})"));
    format!("{host} to pull the image of {name}{}", why.unwrap_or_default())
}

pub(crate) fn describe(fleet: &Fleet, observed: &Observed, operation: &Operation) -> Vec<String> {
    let describe = |(name, gate): (&ServiceName, &Gate)| {
        let id = PullId { operation: operation.id, service: name.clone() };
        if let Some((node, _)) = unpulled(fleet, observed, id, gate) {
            return Some(describe_pull(fleet, observed, name, node));
        }
        let Hook::Running(id) = gate.hook else { return None };
        let task = fleet.task(id)?;
        Some(match task.node {
            Some(node) => {
                format!("`before_deploy` of {name} to finish on {}", fleet.node_name(node))
            }
            None => {
                let why = crate::placement::tasks::node_for(fleet, observed, task)
                    .err()
                    .unwrap_or_default();
                format!("a node for `before_deploy` of {name} ({why})")
            }
        })
    };
    operation.gates.services.iter().filter_map(describe).take(10).collect()
}

/// Leaves in `gates` the gates that stay shut.
pub(crate) fn advance_gates(
    context: &Context,
    step: &mut Step,
    rng: &mut SmallRng,
    operation: &Operation,
    clock: &mut Clock,
    gates: &mut Gates,
) -> Result<(), Failure> {
    let shut = &operation.gates.services;
    for (name, gate) in gates.services.iter_mut().filter(|(_, gate)| !gate.pull_on.is_empty()) {
        await_pull(step, operation, clock, name, gate)?;
    }
    // Each node has every image before anything is changed for good, as by a `before_deploy`.
    if gates.services.values().any(|gate| !gate.pull_on.is_empty()) {
        return Ok(());
    }
    for (name, gate) in &mut gates.services {
        gate.hook = match gate.hook {
            Hook::Due
                if gate.hook_needs.iter().all(|used| has_rolled(context, operation, used)) =>
            {
                begin_hook(step, rng, operation, name, None)
            }
            Hook::Running(id) => match hook_outcome(step.fleet, name, id)? {
                Hook::Done => match next_slot(step.fleet, id) {
                    Some(slot) => begin_hook(step, rng, operation, name, Some(slot)),
                    None => Hook::Done,
                },
                hook => hook,
            },
            hook => hook,
        };
    }
    let all_done = shut.values().all(|gate| gate.hook == Hook::Done);
    gates.services.retain(|_, gate| {
        gate.hook != Hook::Done
            || (gate.awaits_all_hooks && !all_done)
            || !gate.after.iter().all(|used| has_rolled(context, operation, used))
    });
    Ok(())
}

pub(crate) fn has_rolled(context: &Context, operation: &Operation, name: &ServiceName) -> bool {
    !operation.gates.services.contains_key(name)
        && context.handovers.progress(name).is_none_or(|progress| progress.slots_to_go == 0)
}

fn await_pull(
    step: &Step,
    operation: &Operation,
    clock: &mut Clock,
    name: &ServiceName,
    gate: &mut Gate,
) -> Result<(), Failure> {
    let (fleet, observed) = (&*step.fleet, step.observed);
    let id = PullId { operation: operation.id, service: name.clone() };
    let deadline = fleet.service(name).map(|it| it.spec.update.deadline).unwrap_or_default();
    match unpulled(fleet, observed, id, gate) {
        None => gate.pull_on.clear(),
        Some((node, Some(problem))) => {
            let node = fleet.node_name(node);
            return Err(Failure::because(format!(
                "{node} cannot get the image of {name}: {problem}"
            )));
        }
        Some((node, None)) if step.now.moment >= clock.began + deadline => {
            let what = describe_pull(fleet, observed, name, node);
            return Err(Failure::because(format!(
                "gave up after {deadline} of waiting for {what}"
            )));
        }
        Some(_) => clock.look_again_at(clock.began + deadline),
    }
    Ok(())
}

/// For a `before_deploy` that runs for each slot, the one after this task's.
fn next_slot(fleet: &Fleet, id: ReplicaId) -> Option<Slot> {
    let task = fleet.task(id)?;
    let (service, done) = (fleet.service(&task.service)?, task.slot?);
    let slots = fleet.slots_for_hook(service).into_iter().filter(|slot| *slot > done);
    slots.min().filter(|_| {
        service.spec.before_deploy.as_ref().is_some_and(|it| it.each_slot == Some(true))
    })
}

fn hook_outcome(fleet: &Fleet, name: &ServiceName, id: ReplicaId) -> Result<Hook, Failure> {
    match fleet.task(id).map(|task| &task.progress) {
        Some(TaskProgress::Succeeded { .. }) => Ok(Hook::Done),
        Some(TaskProgress::Failed { failure, .. }) => Err(Failure {
            reason: format!("`before_deploy` of {name} {}", failure.reason),
            ..failure.clone()
        }),
        Some(_) => Ok(Hook::Running(id)),
        None => Err(Failure::because(format!("the result of {name}'s `before_deploy` is gone"))),
    }
}

/// By default beside its first slot.
fn begin_hook(
    step: &mut Step,
    rng: &mut SmallRng,
    operation: &Operation,
    name: &ServiceName,
    slot: Option<Slot>,
) -> Hook {
    let Some(service) = step.fleet.service(name).cloned() else { return Hook::Done };
    let Some(hook) = &service.spec.before_deploy else { return Hook::Done };
    let mut earlier = step.fleet.active_tasks_of(name).map(|task| &task.trigger);
    // That of a failed operation may still be stopping.
    if earlier.any(|trigger| matches!(trigger, Trigger::BeforeDeploy { .. })) {
        return Hook::Due;
    }
    drop(earlier);
    let id = ReplicaId::from_bits(rng.random());
    let (trigger, run) = (
        Trigger::BeforeDeploy { operation: operation.id },
        service.task_run(Some(hook.command.clone())),
    );
    let task = step.fleet.new_task(id, &service, trigger, (run, hook.timeout), step.now);
    let first = step.fleet.slots_for_hook(&service).first().copied();
    step.fleet.put_task(task.beside(slot.or(first)), step.now);
    Hook::Running(id)
}

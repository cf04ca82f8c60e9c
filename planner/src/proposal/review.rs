//! What is applied is what was reviewed.

use std::sync::Arc;

use shared::ids::{OperationId, RequestId};
use shared::plan::Plan;
use shared::proxy::decision::Verdict;
use shared::text::joined;
use shared::wire::{Problem, ProblemCode};

use super::Proposal;
use crate::Now;
use crate::fleet::{EdgeImpact, Fleet, Operation, Previous, Record, Stage};

/// Refuses unless `fresh`, made just now from the same intent, is what `reviewed` promised.
pub fn confirm(reviewed: &Plan, fresh: &Plan) -> Result<(), Problem> {
    let stale = |why: String| {
        Err(Problem::new(
            ProblemCode::StalePlan,
            format_args!("the plan is out of date: {why}. Plan again"),
        ))
    };
    if reviewed.fleet != fresh.fleet {
        return Err(Problem::new(ProblemCode::StalePlan, "the plan was made for another fleet"));
    }
    if let Some(plan) = [fresh, reviewed].into_iter().find(|plan| !plan.blockers.is_empty()) {
        let reasons = joined(plan.blockers.iter().map(|blocker| &blocker.message), "; ");
        return Err(Problem::new(
            ProblemCode::Blocked,
            format_args!("the plan is blocked: {reasons}"),
        ));
    }
    let mut changes = fresh.changes.iter();
    for promised in &reviewed.changes {
        let target = &promised.target;
        match changes.next().filter(|change| change.target == *target) {
            Some(change) if change == promised => {}
            Some(change) if change.input_revision == promised.input_revision => {
                return stale(format!("the actions for {target} would differ now"));
            }
            Some(_) => return stale(format!("{target} has a newer revision")),
            None if fresh.targets.contains(target) => break,
            None => return stale(format!("{target} has a newer revision")),
        }
    }
    let summary = |plan: &Plan| (plan.kind, plan.mode, plan.executable);
    if (&reviewed.changes, &reviewed.targets, &reviewed.moves, &reviewed.artifacts)
        != (&fresh.changes, &fresh.targets, &fresh.moves, &fresh.artifacts)
        || summary(reviewed) != summary(fresh)
    {
        return stale(format!("it would now change {}", joined(&fresh.targets, ", ")));
    }
    for proxy in fresh.proxies.iter().filter(|proxy| proxy.ruling.verdict == Verdict::Reload) {
        let promised = reviewed.proxies.iter().find(|promised| promised.name == proxy.name);
        if promised.is_none_or(|promised| promised.ruling.verdict != Verdict::Reload) {
            return stale(format!("{} would now reload", proxy.name));
        }
    }
    Ok(())
}

/// Writes the proposal's revision and the operation that carries it out.
pub fn accept(
    fleet: &mut Fleet,
    proposal: Proposal,
    reviewed: Plan,
    keys: shared::edge::Keyring,
    request: RequestId,
    now: Now,
) -> OperationId {
    let Proposal { plan, drafts } = proposal;
    let (id, revision) = (fleet.next_operation(), fleet.next_revision());
    let targets = drafts.targets();
    let refusable = plan.proxies.iter().any(|proxy| proxy.ruling.verdict == Verdict::Reload);
    let impact = match drafts.reach_the_edge() {
        true if refusable
            || drafts.proxy.is_some()
            || drafts.services.iter().any(|draft| draft.new.spec.run.tls.is_some()) =>
        {
            EdgeImpact::Refusable
        }
        true => EdgeImpact::Runtime,
        false => EdgeImpact::None,
    };
    let mut previous = Previous::default();
    let mut settings = fleet.settings().clone();
    if let Some(spec) = drafts.fleet {
        previous.fleet = Some(std::mem::replace(&mut settings.fleet, spec));
        settings.fleet_revision = revision;
    }
    if let Some(spec) = drafts.proxy {
        previous.proxy = Some(settings.replace_proxy(spec, revision));
        settings.keyring.extend(keys);
        settings.prune_keyring();
    }
    if let Some(edge) = drafts.edge {
        fleet.put(Record::Node(Arc::new(edge)));
    }
    if settings != *fleet.settings() {
        fleet.put(Record::Settings(settings));
    }
    for draft in drafts.services {
        previous.services.extend(draft.old.map(|old| (old.name().clone(), old)));
        fleet.revise(draft.new, id);
    }
    fleet.put(Record::Operation(Arc::new(Operation {
        id,
        request,
        mode: plan.mode,
        plan_id: reviewed.plan_id,
        targets,
        stage: Stage::Rolling,
        impact,
        failure: None,
        previous: Arc::new(previous),
        started_at: now.wall,
        ended_at: None,
    })));
    fleet.put(Record::Plan(id, Arc::new(reviewed)));
    id
}

//! What is applied is what was reviewed.

use std::collections::BTreeSet;

use shared::api::plan::{Plan, PlanKind};
use shared::base::text::joined;
use shared::haproxy::decision::Verdict;
use shared::wire::{Problem, ProblemCode};

use crate::placement::movement;

/// Refuses unless `fresh`, made just now from the same intent, is what `reviewed` promised.
pub fn confirm(reviewed: &Plan, fresh: &Plan) -> Result<(), Problem> {
    let stale = |why: String| {
        Err(Problem::new(
            ProblemCode::StalePlan,
            format_args!("the plan is out of date: {why}. Plan again"),
        ))
    };
    if reviewed.fleet != fresh.fleet {
        let (theirs, ours) = (reviewed.fleet_label(), fresh.fleet_label());
        let detail = format_args!("the plan was made for another fleet, {theirs}; this is {ours}");
        return Err(Problem::new(ProblemCode::StalePlan, detail));
    }
    if reviewed.fleet_name.is_some() && reviewed.fleet_name != fresh.fleet_name {
        return stale(format!("the fleet is now {}", fresh.fleet_label()));
    }
    if reviewed.intent.mode().kind() == PlanKind::Movement
        && let Err(fault) = movement::validate(reviewed)
    {
        return Err(Problem::new(
            ProblemCode::EditedPlan,
            format_args!("the plan was edited after it was made: {fault}"),
        ));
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
            None if fresh.kind == PlanKind::Movement => break,
            None if fresh.targets.contains(target) => break,
            None => return stale(format!("{target} has a newer revision")),
        }
    }
    let summary = |plan: &Plan| (plan.kind, plan.mode, plan.executable);
    if (
        &reviewed.changes,
        &reviewed.targets,
        &reviewed.moves,
        &reviewed.artifacts,
        &reviewed.new_nodes,
    ) != (&fresh.changes, &fresh.targets, &fresh.moves, &fresh.artifacts, &fresh.new_nodes)
        || summary(reviewed) != summary(fresh)
    {
        return stale(if fresh.changes_nothing() {
            "it would now change nothing".into()
        } else {
            format!(
                "it would now change {}",
                joined(fresh.changes.iter().map(|change| &change.target), ", ")
            )
        });
    }
    let restarted = |plan: &Plan| -> BTreeSet<_> {
        plan.queues.iter().flat_map(|it| it.restarted.clone()).collect()
    };
    if let Some(name) = restarted(fresh).difference(&restarted(reviewed)).next() {
        return stale(format!("it would now restart {name} too"));
    }
    let Plan { plan_id, created_at, .. } = *reviewed;
    // These follow from the services' revisions, which have been compared.
    let (stop_limits, queues) = (reviewed.stop_limits.clone(), reviewed.queues.clone());
    let fleet_name = reviewed.fleet_name.clone();
    if fresh.kind == PlanKind::Movement
        && *reviewed
            != (Plan { plan_id, created_at, fleet_name, stop_limits, queues, ..fresh.clone() })
    {
        return stale("it no longer says what a new plan would".into());
    }
    for proxy in
        fresh.proxies.iter().filter(|proxy| proxy.reload_decision.verdict == Verdict::Reload)
    {
        let promised = reviewed.proxies.iter().find(|promised| promised.name == proxy.name);
        if promised.is_none_or(|promised| promised.reload_decision.verdict != Verdict::Reload) {
            let why =
                joined(proxy.reload_decision.reasons.iter().take(1).map(|it| &it.message), "");
            return stale(format!("{} would now reload ({why})", proxy.name));
        }
    }
    Ok(())
}

//! What is applied is what was reviewed.

use std::sync::Arc;

use shared::api::plan::{ChangeKind, Mode, Plan, PlanKind};
use shared::base::ids::{OperationId, RequestId};
use shared::base::text::joined;
use shared::base::units::Now;
use shared::haproxy::decision::Verdict;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Admission, EdgeImpact, Operation, Previous, Stage, Target, Volume};

use super::Proposal;
use super::drafts::{Draft, NodeDraft};
use crate::placement::movement;

const AUDITED_TARGETS: usize = 20;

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
        return stale(match fresh.changes_nothing() {
            true => "it would now change nothing".into(),
            false => format!(
                "it would now change {}",
                joined(fresh.changes.iter().map(|change| &change.target), ", ")
            ),
        });
    }
    let Plan { plan_id, created_at, .. } = *reviewed;
    // These follow from the services' revisions, which have been compared.
    let stop_limits = reviewed.stop_limits.clone();
    if fresh.kind == PlanKind::Movement
        && *reviewed != (Plan { plan_id, created_at, stop_limits, ..fresh.clone() })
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

/// Who has approved a plan, and in which request.
pub struct Approval {
    pub approver: String,
    pub request: RequestId,
}

/// Writes the proposal's revision and the operation that carries it out.
pub fn accept(
    fleet: &mut Fleet,
    observed: &Observed,
    proposal: Proposal,
    reviewed: Plan,
    keys: shared::spec::edge::Keyring,
    Approval { approver, request }: Approval,
    now: Now,
) -> OperationId {
    let Proposal { plan, drafts } = proposal;
    let (id, revision) = (fleet.next_operation(), fleet.next_revision());
    let targets = drafts.targets();
    let refusable =
        plan.proxies.iter().any(|proxy| proxy.reload_decision.verdict == Verdict::Reload);
    let impact = match drafts.reach_the_edge(&drafts.services) {
        true if plan.kind == PlanKind::Movement => EdgeImpact::Runtime,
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
    if drafts.enables_firewall {
        (previous.lacked_firewall, settings.has_firewall, settings.fleet_revision) =
            (true, true, revision);
    }
    if let Some(spec) = drafts.proxy {
        previous.proxy = Some(settings.replace_proxy(spec, revision));
        settings.keyring.extend(keys);
        settings.prune_keyring();
    }
    if let Some(format) = drafts.render_format {
        previous.render_format = Some(std::mem::replace(&mut settings.render_format, format));
        settings.proxy_revision = revision;
    }
    for (name, spec) in drafts.groups {
        previous.groups.insert(
            name.clone(),
            settings.groups.insert(name, (revision, spec)).map(|(_, old)| old),
        );
    }
    for node in super::growth::expect_nodes(fleet, observed, &drafts.growth, now) {
        fleet.log(
            now,
            Some(id),
            format!("group {} is to add a node, known as {} until it joins", node.group, node.name),
        );
    }
    for (target, mut upkeep) in drafts.upkeeps {
        if let (Target::Host(_), Some(request)) = (target, &mut upkeep.request) {
            // Someone is waiting for this one, so it sits out no earlier failure.
            (request.operation, upkeep.last_failure) = (id, None);
        }
        fleet.set_upkeep(upkeep);
    }
    if let Some(edge) = drafts.edge {
        fleet.set_node(edge);
    }
    if settings != *fleet.settings() {
        fleet.set_settings(settings);
    }
    previous.secret = drafts.secret.and_then(|secret| secret.write(fleet, now));
    let outlines: Vec<_> =
        drafts.services.iter().map(|draft| draft.outline(fleet, plan.mode)).collect();
    for draft in &drafts.services {
        previous.services.extend(draft.old.clone().map(|old| (old.name().clone(), old)));
    }
    for draft in
        drafts.services.into_iter().chain(drafts.bystanders).filter(Draft::changes_anything)
    {
        write_service(fleet, draft, &plan, id);
    }
    let mut gates = super::holds::of(fleet, &outlines);
    if let Some((migration, copies)) = drafts.migration {
        copies.into_iter().for_each(|copy| fleet.set_volume(copy));
        gates.migration = Some(migration);
    }
    for draft in drafts.nodes {
        previous.nodes.insert(draft.old.id, draft.old.admission);
        write_node(fleet, draft, plan.mode, id, now);
    }
    drafts.rename.into_iter().flatten().for_each(|volume| fleet.set_volume(volume));
    for volume in drafts.purges {
        // Purging a new name while the old one is still known takes the rename back.
        let old = fleet.twin_of(&volume).filter(|it| it.renamed_to.is_some()).cloned();
        old.iter().for_each(|old| fleet.set_volume(Volume { renamed_to: None, ..old.clone() }));
        match old.is_some() || volume.host_path.is_some() || fleet.node(volume.node).is_none() {
            true => fleet.forget_volume(volume.id),
            false => fleet.set_volume(Volume { purging: true, ..volume }),
        }
    }
    fleet.set_operation(Operation {
        id,
        request,
        mode: plan.mode,
        plan_id: reviewed.plan_id,
        approver: approver.clone(),
        paused: false,
        targets,
        stage: Stage::Rolling,
        gates,
        impact,
        failure: None,
        previous: Arc::new(previous),
        cuts: Default::default(),
        started_at: now.wall,
        ended_at: None,
    });
    let more = if plan.targets.len() > AUDITED_TARGETS { ", …" } else { "" };
    let action =
        format!("{} {}{more}", plan.mode, joined(plan.targets.iter().take(AUDITED_TARGETS), ", "));
    fleet.audit(now, &approver, action, Some(id));
    fleet.keep_plan(id, Arc::new(reviewed));
    id
}

/// A move makes no revision: the definition is the same.
fn write_service(
    fleet: &mut Fleet,
    Draft { kind, mut new, .. }: Draft,
    plan: &Plan,
    id: OperationId,
) {
    let first = plan.moves.partition_point(|moved| moved.service < *new.name());
    let spec = new.spec.clone();
    for moved in plan.moves[first..].iter().take_while(|moved| moved.service == spec.name) {
        new.take_move(moved, Some((id, plan.mode)));
    }
    let mut arrivals = std::mem::take(&mut new.arrivals);
    arrivals.retain(|slot, arrival| new.home_of(*slot) == Some(arrival.to));
    new.arrivals = arrivals;
    match kind {
        ChangeKind::Move => fleet.set_service(new),
        _ => fleet.revise(new, id),
    }
}

fn write_node(
    fleet: &mut Fleet,
    NodeDraft { old, new }: NodeDraft,
    mode: Mode,
    id: OperationId,
    now: Now,
) {
    let Some(mut new) = new else {
        fleet.log(now, Some(id), format!("{} is removed", old.name));
        return fleet.remove_node(old.id, now);
    };
    // A drain only cordons at first. Its stages stop the rest.
    if mode == Mode::Drain {
        new.admission = old.admission.max(Admission::Cordoned);
    }
    let what = match (old.admission, new.admission) {
        (before, after) if before == after => None,
        (_, Admission::Open) => Some("open to new replicas"),
        _ => Some("cordoned"),
    };
    what.into_iter().for_each(|what| fleet.log(now, Some(id), format!("{} is {what}", old.name)));
    fleet.set_node(new);
}

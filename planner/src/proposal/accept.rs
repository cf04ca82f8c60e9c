//! Writes an approved proposal, and the operation that carries it out.

use std::sync::Arc;

use shared::api::plan::{ChangeKind, Plan, PlanKind};
use shared::base::ids::{OperationId, RequestId, Revision};
use shared::base::text::joined;
use shared::base::units::Now;
use shared::haproxy::decision::Verdict;
use shared::spec::edge::Keyring;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Admission, EdgeImpact, Operation, Previous, Settings, Stage};

use super::Proposal;
use super::drafts::{Draft, Drafts, NodeDraft};

const AUDITED_TARGETS: usize = 20;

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
    keys: Keyring,
    Approval { approver, request }: Approval,
    now: Now,
) -> OperationId {
    let Proposal { plan, mut drafts } = proposal;
    let (id, revision) = (fleet.next_operation(), fleet.next_revision());
    let targets = drafts.targets();
    let impact = edge_impact(&plan, &drafts);
    let (settings, mut previous) = with_tables(fleet.settings(), &mut drafts, keys, revision);
    for node in super::growth::expect_nodes(fleet, observed, &drafts.growth, now) {
        fleet.log(
            now,
            Some(id),
            format!("group {} is to add a node, known as {} until it joins", node.group, node.name),
        );
    }
    if let Some(edge) = drafts.edge {
        fleet.set_node(edge);
    }
    if settings != *fleet.settings() {
        fleet.set_settings(settings);
    }
    let outlines: Vec<_> =
        drafts.services.iter().map(|draft| draft.outline(fleet, drafts.rules)).collect();
    for draft in &drafts.services {
        previous.services.extend(draft.old.clone().map(|old| (old.name().clone(), old)));
    }
    for draft in
        drafts.services.into_iter().chain(drafts.bystanders).filter(Draft::changes_anything)
    {
        write_service(fleet, draft, &plan, id);
    }
    let gates = super::order::gates(fleet, &outlines);
    for draft in drafts.nodes {
        previous.nodes.insert(draft.old.id, draft.old.admission);
        write_node(fleet, draft, id, now);
    }
    let mut operation = Operation {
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
        queued_services: Default::default(),
        traffic: None,
        started_at: now.wall,
        ended_at: None,
    };
    if let Some(own) = drafts.own {
        own.accept(fleet, &mut operation, now);
    }
    fleet.set_operation(operation);
    let more = if plan.targets.len() > AUDITED_TARGETS { ", …" } else { "" };
    let action =
        format!("{} {}{more}", plan.mode, joined(plan.targets.iter().take(AUDITED_TARGETS), ", "));
    fleet.audit(now, &approver, action, Some(id));
    fleet.keep_plan(id, Arc::new(reviewed));
    id
}

fn edge_impact(plan: &Plan, drafts: &Drafts) -> EdgeImpact {
    let is_refusable =
        plan.proxies.iter().any(|proxy| proxy.reload_decision.verdict == Verdict::Reload)
            || drafts.proxy.is_some()
            || drafts.services.iter().any(|draft| draft.new.spec.run.tls.is_some());
    if !drafts.reach_the_edge(&drafts.services) {
        EdgeImpact::None
    } else if is_refusable && plan.kind == PlanKind::Deployment {
        EdgeImpact::Refusable
    } else {
        EdgeImpact::Runtime
    }
}

/// The settings with the drafts' tables, and what a roll-back returns those to.
fn with_tables(
    old: &Settings,
    drafts: &mut Drafts,
    keys: Keyring,
    revision: Revision,
) -> (Settings, Previous) {
    let mut previous = Previous::default();
    let mut settings = old.clone();
    if let Some(spec) = drafts.fleet.take() {
        previous.fleet = Some(std::mem::replace(&mut settings.fleet, spec));
        settings.fleet_revision = revision;
    }
    if let Some(spec) = drafts.proxy.take() {
        previous.proxy = Some(settings.replace_proxy(spec, revision));
        settings.keyring.extend(keys);
        settings.prune_keyring();
    }
    if let Some(table) = drafts.backup.take() {
        previous.backup = Some(old.backup_table().clone());
        settings.backup = Some((revision, table));
    }
    if let Some(format) = drafts.render_format {
        previous.render_format = Some(std::mem::replace(&mut settings.render_format, format));
        settings.proxy_revision = revision;
    }
    for (name, spec) in std::mem::take(&mut drafts.groups) {
        previous.groups.insert(
            name.clone(),
            settings.groups.insert(name, (revision, spec)).map(|(_, old)| old),
        );
    }
    (settings, previous)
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
    NodeDraft { old, new, first_admission }: NodeDraft,
    id: OperationId,
    now: Now,
) {
    let Some(mut new) = new else {
        fleet.log(now, Some(id), format!("{} is removed", old.name));
        return fleet.remove_node(old.id, now);
    };
    new.admission = first_admission.unwrap_or(new.admission);
    if old.admission != new.admission {
        let what =
            if new.admission == Admission::Open { "open to new replicas" } else { "cordoned" };
        fleet.log(now, Some(id), format!("{} is {what}", old.name));
    }
    fleet.set_node(new);
}

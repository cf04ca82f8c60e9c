//! Turns what an operator asks for into a plan, and a reviewed plan into an operation.

mod blockers;
mod drafts;
mod edits;
mod forecast;
mod review;
mod slots;

use std::collections::BTreeMap;

use drafts::Drafts;
pub use forecast::offline;
pub use review::{accept, confirm};
use shared::digest::Digest;
use shared::fleet_file::FleetFile;
use shared::plan::{Change, ChangeKind, Intent, MAX_UNNAMED_SERVICES, PLAN_FORMAT, Plan, PlanKind};
use shared::service::Artifact;
use shared::wire::Problem;

use crate::Now;
use crate::fleet::{Fleet, Target};
use crate::observed::Observed;
use crate::render::Renderer;

/// A plan, and the records that carrying it out would write.
pub struct Proposal {
    pub plan: Plan,
    drafts: Drafts,
}

pub fn propose(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    intent: Intent,
    now: Now,
) -> Result<Proposal, Problem> {
    let mut drafts = Drafts::new(fleet, &intent)?;
    let mut blockers = blockers::conflicts(fleet, &drafts);
    let moves = slots::assign(fleet, observed, &mut drafts.services, &mut blockers);
    let mut changes = table_changes(fleet, &drafts);
    changes.extend(drafts.services.iter().map(|draft| draft.change(fleet)));
    let artifacts = drafts.services.iter().filter(|draft| !draft.new.leaving);
    let artifacts = artifacts.filter_map(|draft| draft.new.spec.run.artifact);
    let certificates = drafts.proxy.iter().flat_map(|spec| &spec.certificates).map(|c| c.pem);
    let certificates =
        certificates.filter(|pem| !fleet.settings().keyring.contains_key(&pem.digest));
    let artifacts: BTreeMap<Digest, Artifact> =
        artifacts.chain(certificates).map(|a| (a.digest, a)).collect();
    let kept: Vec<_> = match &intent {
        Intent::Apply { file, prune: false } => unnamed(fleet, file).collect(),
        _ => Vec::new(),
    };
    let plan = Plan {
        version: PLAN_FORMAT,
        kind: PlanKind::Deployment,
        mode: intent.mode(),
        plan_id: Digest::of([]),
        created_at: now.wall,
        fleet: fleet.counters().fleet,
        targets: drafts.targets().iter().map(Target::to_string).collect(),
        executable: blockers.is_empty(),
        blockers,
        changes,
        moves,
        proxies: forecast::per_proxy(fleet, observed, renderer, &drafts),
        unnamed_service_count: kept.len(),
        unnamed_services: kept.into_iter().take(MAX_UNNAMED_SERVICES).cloned().collect(),
        warnings: blockers::warnings(fleet, observed, &drafts, now),
        artifacts: artifacts.into_values().collect(),
        intent,
    };
    Ok(Proposal { plan: plan.sealed(), drafts })
}

/// The project's services that the file does not name.
fn unnamed<'a>(
    fleet: &'a Fleet,
    file: &'a FleetFile,
) -> impl Iterator<Item = &'a shared::ids::ServiceName> {
    let own = fleet.services().filter(|service| service.project == file.project);
    own.map(|service| service.name())
        .filter(|name| file.services.binary_search_by(|spec| spec.name.cmp(name)).is_err())
}

fn table_changes(fleet: &Fleet, drafts: &Drafts) -> Vec<Change> {
    let settings = fleet.settings();
    let change = |target: Target, input_revision, result, edits| Change {
        target: target.to_string(),
        kind: ChangeKind::Update,
        input_revision,
        result: Some(result),
        edits,
        actions: Vec::new(),
    };
    let fleet_table = drafts.fleet.as_ref().map(|spec| {
        let edits = edits::between(edits::of_fleet(&settings.fleet), edits::of_fleet(spec));
        change(Target::FleetTable, settings.fleet_revision, Digest::of_json(spec), edits)
    });
    let proxy_table = drafts.proxy.as_ref().map(|spec| {
        let edits = edits::between(edits::of_proxy(&settings.proxy), edits::of_proxy(spec));
        change(Target::ProxyTable, settings.proxy_revision, Digest::of_json(spec), edits)
    });
    let edge = drafts.edge.as_ref().map(|edge| {
        let edits = edits::between(Default::default(), edits::of_duty(&settings.proxy, edge.duty));
        change(
            Target::Edge(edge.name.clone()),
            settings.proxy_revision,
            Digest::of_json(&edge.duty),
            edits,
        )
    });
    fleet_table.into_iter().chain(proxy_table).chain(edge).collect()
}

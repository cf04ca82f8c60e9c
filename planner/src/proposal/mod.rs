//! Turns what an operator asks for into a plan, and a reviewed plan into an operation.

mod blockers;
mod certificates;
mod changes;
mod data;
mod drafts;
mod edits;
mod evacuation;
mod forecast;
mod growth;
pub mod history;
mod holds;
mod local_forecast;
mod migration;
mod moves;
mod needs;
mod nodes;
mod review;
mod secrets;
mod slots;
mod upkeep;
mod versions;
mod volumes;

use std::collections::BTreeMap;

use drafts::Drafts;
pub use forecast::offline;
pub(crate) use growth::{propose as propose_with_growth, room_to_grow};
pub use review::{Approval, accept, confirm};
use shared::api::plan::{
    Blocker, BlockerCode, Impact, Intent, MAX_UNNAMED_SERVICES, Move, PLAN_FORMAT, Plan, PlanKind,
};
use shared::base::digest::Digest;
use shared::base::units::Now;
use shared::fleet_file::FleetFile;
use shared::spec::service::Artifact;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Target;
pub use versions::features_in_use;

use crate::proxy::render::Renderer;

/// A plan, and the records that carrying it out would write.
pub struct Proposal {
    pub plan: Plan,
    drafts: Drafts,
}

/// A plan in the making.
struct Proposer<'a> {
    fleet: &'a Fleet,
    observed: &'a Observed,
    drafts: Drafts,
    now: Now,
    moves: Vec<Move>,
    impacts: Vec<Impact>,
    blockers: Vec<Blocker>,
    warnings: Vec<String>,
}

impl Proposer<'_> {
    fn block(&mut self, code: BlockerCode, target: impl ToString, message: String) {
        self.blockers.push(blockers::blocker(code, target, message));
    }

    fn draft(&mut self, intent: &Intent) -> Result<(), Problem> {
        let (fleet, revision) = (self.fleet, self.fleet.counters().revision.next());
        // What is left of a failed first deploy may be a version whose `before_deploy` never ran.
        if let Intent::Scale { service, .. }
        | Intent::Restart { service }
        | Intent::Rollback { service, .. } = intent
            && fleet.service(service).is_some_and(|it| it.leaving)
            && fleet.operation_on_service(service).is_none()
        {
            let detail = format_args!("{service} is being removed; apply its file to keep it");
            return Err(Problem::new(ProblemCode::Conflict, detail));
        }
        self.drafts = match intent {
            Intent::Apply { file, prune, .. } => Drafts::of_file(fleet, file, *prune, revision)?,
            Intent::Scale { service, count } => Drafts::scaling(fleet, service, *count, revision)?,
            Intent::Restart { service } => Drafts::restarting(fleet, service, revision)?,
            Intent::Remove { service } => Drafts::removing(fleet, service, revision)?,
            Intent::DrainProxy { proxy } => {
                Drafts::of_edge(fleet, proxy, state::records::Duty::OutOfService)?
            }
            Intent::ReturnProxy { proxy } => {
                Drafts::of_edge(fleet, proxy, state::records::Duty::InService)?
            }
            Intent::UpgradeProxies => Drafts::upgrading_proxies(fleet),
            Intent::EnableFirewall => {
                Drafts { enables_firewall: !fleet.settings().has_firewall, ..Drafts::default() }
            }
            Intent::BringBack { node } => return self.bring_back(node),
            Intent::AttachVolume { volume, to, from } => return self.attach(volume, to, from),
            Intent::Cordon { nodes } => return self.cordon(nodes),
            Intent::Uncordon { nodes } => return self.uncordon(nodes),
            Intent::Drain { nodes, stop_persistent, destinations } => {
                return self.drain(nodes, *stop_persistent, destinations);
            }
            Intent::Recycle { nodes, first, now } => return self.recycle(nodes, *first, *now),
            Intent::Reboot { nodes, now, stop_persistent } => {
                return self.reboot(nodes, *now, *stop_persistent);
            }
            Intent::Protect { nodes } => return self.protect(nodes, true),
            Intent::Unprotect { nodes } => return self.protect(nodes, false),
            Intent::Rebalance { max_moves } => return self.rebalance(*max_moves),
            Intent::Evacuate { node } => return self.evacuate(node),
            Intent::Label { nodes, labels } => return self.label(nodes, labels),
            Intent::RemoveNodes { nodes, force } => return self.remove(nodes, *force),
            Intent::PurgeVolumes { volumes } => return self.purge(volumes),
            Intent::RenameVolume { from, to } => return self.rename_volume(from, to),
            Intent::RollbackSecret { name } => return self.roll_back_secret(name),
            Intent::Rollback { service, to } => {
                Drafts::rolling_back(fleet, service, *to, revision)?
            }
            Intent::SetSecret { name, version, project } => {
                return self.set_secret(name, *version, project.as_ref());
            }
            Intent::RemoveSecret { name } => return self.remove_secret(name),
            Intent::Migrate { service, slot, to } => return self.migrate(service, *slot, to),
        };
        self.check_groups();
        self.assign_slots(intent.mode());
        Ok(())
    }
}

/// For an operator, who may not change a node while its removal or its reboot does.
pub fn propose(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    intent: Intent,
    now: Now,
) -> Result<Proposal, Problem> {
    let mut proposal = growth::propose(fleet, observed, renderer, intent, now)?;
    let blockers = upkeep::interference(fleet, &proposal);
    if !blockers.is_empty() {
        proposal.plan =
            Plan { blockers, executable: false, requires_review: true, ..proposal.plan }.sealed();
    }
    Ok(proposal)
}

/// On the nodes that the fleet has.
pub(crate) fn propose_within(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    intent: Intent,
    now: Now,
) -> Result<Proposal, Problem> {
    let mut proposer = Proposer {
        fleet,
        observed,
        drafts: Drafts::default(),
        now,
        moves: Vec::new(),
        impacts: Vec::new(),
        blockers: Vec::new(),
        warnings: Vec::new(),
    };
    proposer.draft(&intent)?;
    proposer.check_needs();
    proposer.check_data(&intent);
    proposer.check_versions();
    let Proposer { drafts, mut moves, impacts, blockers: found, mut warnings, .. } = proposer;
    let (mode, kind) = (intent.mode(), intent.mode().kind());
    let running = changes::as_they_run(fleet, observed, &drafts, &moves);
    let changes = changes::of(fleet, &drafts, &running, mode);
    let mut blockers = blockers::conflicts(fleet, observed, &drafts);
    blockers.extend(found);
    let certificates = certificates::planned(fleet, &drafts, now);
    blockers.extend(certificates::excess(fleet, &drafts, &certificates));
    warnings.extend(certificates::over_weekly_limit(&certificates));
    blockers.extend(blockers::unreachable_data(fleet, observed, &running));
    warnings.extend(blockers::warnings(fleet, observed, &drafts, &running, now));
    moves.sort_by(|a, b| (&a.service, a.slot).cmp(&(&b.service, b.slot)));

    let (unnamed_service_count, unnamed_services) = match &intent {
        Intent::Apply { file, prune: false, .. } => (
            count_unnamed(fleet, file),
            unnamed(fleet, file).take(MAX_UNNAMED_SERVICES).cloned().collect(),
        ),
        _ => (0, Vec::new()),
    };
    let plan = Plan {
        version: PLAN_FORMAT,
        kind,
        mode,
        plan_id: Digest::of([]),
        created_at: now.wall,
        fleet: fleet.counters().fleet,
        input_revision: running
            .iter()
            .filter_map(|draft| Some(draft.old.as_ref()?.revision))
            .max()
            .unwrap_or_default(),
        targets: Target::subjects(&drafts.targets()),
        executable: blockers.is_empty(),
        requires_review: !(blockers.is_empty() && changes.is_empty()),
        blockers,
        changes,
        moves,
        services: match kind {
            PlanKind::Movement => {
                running.iter().map(|draft| changes::assignments(fleet, draft)).collect()
            }
            PlanKind::Deployment => Vec::new(),
        },
        impacts,
        new_nodes: Vec::new(),
        proxies: forecast::per_proxy(fleet, observed, renderer, &drafts, &running),
        stop_limits: running.iter().filter_map(|draft| changes::stop_limit(fleet, draft)).collect(),
        certificates,
        unnamed_service_count,
        unnamed_services,
        warnings,
        artifacts: if kind == PlanKind::Deployment {
            artifacts(fleet, &drafts)
        } else {
            Vec::new()
        },
        intent,
    };
    Ok(Proposal { plan: plan.sealed(), drafts })
}

fn artifacts(fleet: &Fleet, drafts: &Drafts) -> Vec<Artifact> {
    let artifacts = drafts.services.iter().filter(|draft| !draft.new.leaving);
    let artifacts = artifacts.filter_map(|draft| draft.new.spec.run.artifact);
    let certificates = drafts.proxy.iter().flat_map(|spec| &spec.certificates).map(|c| c.pem);
    let certificates =
        certificates.filter(|pem| !fleet.settings().keyring.contains_key(&pem.digest));
    let artifacts: BTreeMap<_, _> = artifacts.chain(certificates).map(|a| (a.digest, a)).collect();
    artifacts.into_values().collect()
}

/// The project's services that the file does not name.
fn unnamed<'a>(
    fleet: &'a Fleet,
    file: &'a FleetFile,
) -> impl Iterator<Item = &'a shared::base::ids::ServiceName> {
    let own = fleet.services_of_project(&file.project).iter();
    own.filter(|name| file.services.binary_search_by(|spec| spec.name.cmp(name)).is_err())
}

/// Without visiting them.
fn count_unnamed(fleet: &Fleet, file: &FleetFile) -> usize {
    let own = fleet.services_of_project(&file.project);
    own.len().saturating_sub(file.services.iter().filter(|spec| own.contains(&spec.name)).count())
}

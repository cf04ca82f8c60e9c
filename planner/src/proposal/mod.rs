//! What every plan has in common: drafts, their checks, the plan that shows them, and accepting it.
//! Which drafts an intent leads to is up to its kind, in [`crate::operations`].

mod accept;
pub(crate) mod advice;
pub(crate) mod blockers;
mod certificates;
pub(crate) mod changes;
mod data;
pub(crate) mod drafts;
pub(crate) mod edits;
mod forecast;
pub(crate) mod groups;
pub(crate) mod growth;
pub mod history;
mod local_forecast;
pub(crate) mod moves;
mod nat;
mod needs;
mod order;
mod ports;
mod queues;
mod review;
mod sharing;
pub(crate) mod slots;
pub(crate) mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use accept::{Approval, accept};
use advice::Adviser;
use drafts::{Draft, Drafts};
pub use forecast::offline;
pub(crate) use growth::room_to_grow;
pub use review::confirm;
use shared::api::plan::{Blocker, BlockerCode, Impact, Intent, Move, PLAN_FORMAT, Plan, PlanKind};
use shared::base::digest::Digest;
use shared::base::ids::{Revision, ServiceName};
use shared::base::units::{Now, Timestamp};
use shared::fleet_file::FleetFile;
use shared::spec::service::Artifact;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Node, Service, Target};
pub use versions::features_in_use;

use crate::proxy::render::Renderer;

/// A plan, and the records that carrying it out would write.
pub struct Proposal {
    pub plan: Plan,
    pub(crate) drafts: Drafts,
}

/// What a plan is made from.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub renderer: &'a Renderer,
    pub now: Now,
    pub draft: DraftFn,
}

/// Fills in the drafts, by the intent's kind.
pub(crate) type DraftFn = for<'p> fn(&mut Proposer<'p>, &'p Intent) -> Result<(), Problem>;

/// Where the drafted definitions come from, which decides how their data is checked.
#[derive(Clone, Copy)]
pub(crate) enum DraftSource<'a> {
    Present,
    File { file: &'a FleetFile, start_empty: bool },
    History,
}

/// A plan in the making.
pub(crate) struct Proposer<'a> {
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub now: Now,
    pub adviser: Adviser<'a>,
    pub drafts: Drafts,
    pub source: DraftSource<'a>,
    pub moves: Vec<Move>,
    pub impacts: Vec<Impact>,
    pub blockers: Vec<Blocker>,
    pub warnings: Vec<String>,
    pub data_as_of: Option<Timestamp>,
    /// The first of the project's services that its file leaves out, and how many there are.
    pub unnamed: Vec<ServiceName>,
    pub unnamed_count: usize,
}

impl<'a> Proposer<'a> {
    fn new(adviser @ Adviser { fleet, observed, now, .. }: Adviser<'a>) -> Self {
        Self {
            fleet,
            observed,
            now,
            adviser,
            drafts: Drafts::default(),
            source: DraftSource::Present,
            moves: Vec::new(),
            impacts: Vec::new(),
            blockers: Vec::new(),
            warnings: Vec::new(),
            data_as_of: None,
            unnamed: Vec::new(),
            unnamed_count: 0,
        }
    }

    fn draft_and_check(&mut self, draft: DraftFn, intent: &'a Intent) -> Result<(), Problem> {
        draft(self, intent)?;
        needs::check_needs(self);
        data::check_data(self);
        sharing::check_sharing(self);
        ports::check_ports(self);
        nat::check_nat(self);
        versions::check_versions(self);
        self.blockers.splice(..0, blockers::conflicts(self.fleet, &self.drafts));
        Ok(())
    }

    pub fn block(&mut self, code: BlockerCode, target: impl ToString, message: String) {
        self.blockers.push(blockers::blocker(code, target, message));
    }

    /// The one that accepting the plan now would make.
    pub fn revision(&self) -> Revision {
        self.fleet.counters().revision.next()
    }

    /// An operation that is running may yet be rolled back, so "as it is" is a fact only without one.
    pub fn is_free(&self, node: &Node) -> bool {
        self.fleet.operation_on(&Target::Node(node.name.clone())).is_none()
    }

    /// Those of the nodes that the plan changes, by name.
    pub fn services_on(&self) -> Vec<&'a Arc<Service>> {
        let fleet = self.fleet;
        let names: BTreeSet<_> =
            self.drafts.nodes.iter().flat_map(|node| fleet.services_on(node.old.id)).collect();
        names.into_iter().filter_map(|name| fleet.service(name)).collect()
    }

    /// Adds those that have no draft yet, as they are.
    pub fn list_bystanders(&mut self, services: Vec<&Arc<Service>>) {
        let drafted = self.drafts.services.iter().chain(&self.drafts.bystanders);
        let drafted: BTreeSet<_> = drafted.map(|draft| draft.new.name().clone()).collect();
        let others = services.into_iter().filter(|service| !drafted.contains(service.name()));
        self.drafts.bystanders.extend(others.map(Draft::moving));
    }
}

/// On the nodes that the fleet has.
pub(crate) fn propose_within(inputs: Inputs, intent: Intent) -> Result<Proposal, Problem> {
    let Inputs { fleet, observed, renderer, now, draft } = inputs;
    let resolved = crate::names::resolve(fleet, &intent)?;
    let mut proposer = Proposer::new(Adviser { fleet, observed, now, draft: Some(draft) });
    proposer.draft_and_check(draft, &resolved)?;
    let Proposer {
        drafts,
        mut moves,
        impacts,
        mut blockers,
        mut warnings,
        data_as_of,
        unnamed,
        unnamed_count,
        ..
    } = proposer;
    let (mode, kind) = (intent.mode(), intent.mode().kind());
    let running = changes::as_they_run(fleet, observed, &drafts, &moves);
    let changes = changes::of(fleet, &drafts, &running);
    let certificates = certificates::planned(fleet, &drafts, now);
    blockers.extend(certificates::excess(fleet, &drafts, &certificates));
    warnings.extend(certificates::over_weekly_limit(&certificates));
    blockers.extend(blockers::unreachable_data(fleet, observed, &running));
    let blockers = blockers::distinct(blockers);
    warnings.extend(blockers::warnings(fleet, observed, &drafts, &running, now));
    let (queues, unqueued) = queues::planned(fleet, observed, &running);
    warnings.extend(unqueued);
    moves.sort_by(|a, b| (&a.service, a.slot).cmp(&(&b.service, b.slot)));

    let plan = Plan {
        version: PLAN_FORMAT,
        kind,
        mode,
        plan_id: Digest::of([]),
        created_at: now.wall,
        fleet: fleet.counters().fleet,
        fleet_name: fleet.settings().name.clone(),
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
        queues,
        data_as_of,
        certificates,
        unnamed_service_count: unnamed_count,
        unnamed_services: unnamed,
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
    let artifacts = artifacts.flat_map(|draft| draft.new.spec.run.artifacts());
    let artifacts = artifacts.chain(drafts.own.iter().flat_map(|own| own.artifacts()));
    let certificates = drafts.proxy.iter().flat_map(|spec| &spec.certificates).map(|c| c.pem);
    let certificates =
        certificates.filter(|pem| !fleet.settings().keyring.contains_key(&pem.digest));
    let artifacts: BTreeMap<_, _> = artifacts.chain(certificates).map(|a| (a.digest, a)).collect();
    artifacts.into_values().collect()
}

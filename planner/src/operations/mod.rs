//! The kinds of operation, each in a file of its own, and the two matches that lead to them.
//!
//! A kind has a function for each of its intents, which drafts the change; an [`OwnDraft`] for what it
//! writes beside tables, nodes and services; and a [`Kind`], which says how its operation runs.

mod deploy;
mod drain;
pub(crate) mod edge;
mod firewall;
pub(crate) mod host;
mod mesh;
pub mod migrate;
mod nodes;
pub mod package;
mod project;
pub(crate) mod purge;
mod rebalance;
pub(crate) mod rename;
pub mod rotation;
mod runner;
mod secret;
mod upgrade;

pub(crate) use nodes::removal_advice;
use runner::{Advance, Turn};
pub(crate) use runner::{Context, Runner};
use shared::api::plan::{Intent, Mode, Plan, PlanKind};
use shared::api::status::Failure;
use shared::base::ids::ServiceName;
use shared::base::units::Now;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Duty, Gates, Operation, Stage};

use crate::handover::Constraints;
use crate::proposal::advice::Adviser;
use crate::proposal::{self, Inputs, Proposal, Proposer, blockers, growth};
use crate::proxy::render::Renderer;
use crate::step::Step;

fn draft<'a>(proposer: &mut Proposer<'a>, intent: &'a Intent) -> Result<(), Problem> {
    match intent {
        Intent::Apply { file, prune, start_empty } => {
            deploy::apply(proposer, file, *prune, *start_empty)?
        }
        Intent::Scale { service, count } => deploy::scale(proposer, service, *count)?,
        Intent::Restart { service } => deploy::restart(proposer, service)?,
        Intent::Rollback { service, to } => deploy::return_to(proposer, service, *to)?,
        Intent::Remove { service } => deploy::remove(proposer, service)?,
        Intent::RemoveProject { project } => project::remove(proposer, project)?,
        Intent::SetSecret { name, version, project } => {
            secret::set(proposer, name, *version, project.as_ref())?
        }
        Intent::RollbackSecret { name, .. } => secret::return_to_earlier(proposer, name)?,
        Intent::RemoveSecret { name, .. } => secret::remove(proposer, name)?,
        Intent::UpgradeProxies => upgrade::proxies(proposer),
        Intent::EnableMesh { network } => mesh::propose(proposer, *network),
        Intent::EnableFirewall => firewall::enable(proposer),
        Intent::RotateCa { awaits_approver } => rotation::propose(proposer, *awaits_approver),
        Intent::Upgrade { packages } => package::propose(proposer, packages)?,
        Intent::DrainProxy { proxy } => edge::propose(proposer, proxy, Duty::OutOfService)?,
        Intent::ReturnProxy { proxy } => edge::propose(proposer, proxy, Duty::InService)?,
        Intent::Cordon { nodes } => nodes::cordon(proposer, nodes)?,
        Intent::Uncordon { nodes } => nodes::uncordon(proposer, nodes)?,
        Intent::Label { nodes, labels } => nodes::label(proposer, nodes, labels)?,
        Intent::RemoveNodes { nodes, force } => nodes::remove(proposer, nodes, *force)?,
        Intent::Drain { nodes, stop_persistent, move_volumes, destinations } => {
            let persistent = drain::Persistent { stop: *stop_persistent, migrate: *move_volumes };
            drain::propose(proposer, nodes, persistent, destinations)?
        }
        Intent::Rebalance { max_moves } => rebalance::propose(proposer, *max_moves)?,
        Intent::Evacuate { node } => rebalance::evacuate(proposer, node)?,
        Intent::BringBack { node } => rebalance::bring_back(proposer, node)?,
        Intent::Recycle { nodes, first, now } => host::recycle(proposer, nodes, *first, *now)?,
        Intent::Reboot { nodes, now, stop_persistent } => {
            host::reboot(proposer, nodes, *now, *stop_persistent)?
        }
        Intent::Protect { nodes } => host::protect(proposer, nodes, true)?,
        Intent::Unprotect { nodes } => host::protect(proposer, nodes, false)?,
        Intent::Migrate { service, slot, to } => migrate::migrate(proposer, service, *slot, to)?,
        Intent::Restore { slot, backup, to, host_is_off } => {
            migrate::restore(proposer, slot, backup, to.as_ref(), *host_is_off)?
        }
        Intent::Promote { slot, to, host_is_off } => {
            migrate::promote(proposer, slot, to.as_ref(), *host_is_off)?
        }
        Intent::AttachVolume { volume, to, from } => migrate::attach(proposer, volume, to, from)?,
        Intent::RenameVolume { from, to } => rename::propose(proposer, from, to)?,
        Intent::PurgeVolumes { volumes } => purge::propose(proposer, volumes)?,
    }
    Ok(())
}

fn kind_of(mode: Mode) -> &'static dyn Kind {
    match mode {
        Mode::Apply | Mode::Scale | Mode::Restart | Mode::Rollback | Mode::Remove => {
            &deploy::Deploy
        }
        Mode::SetSecret | Mode::RollbackSecret | Mode::RemoveSecret => &secret::Secrets,
        Mode::UpgradeProxies => &upgrade::Upgrade,
        Mode::EnableFirewall => &firewall::EnableFirewall,
        Mode::EnableMesh => &mesh::EnableMesh,
        Mode::Upgrade => &package::PackageUpgrade,
        Mode::DrainProxy | Mode::ReturnProxy => &edge::Edge,
        Mode::Cordon | Mode::Uncordon | Mode::Label | Mode::RemoveNodes => &nodes::Nodes,
        Mode::RotateCa => &rotation::Rotate,
        Mode::Drain => &drain::Drain,
        Mode::Rebalance => &rebalance::Rebalance,
        Mode::Recycle | Mode::Reboot => &host::HostRequest,
        Mode::Protect | Mode::Unprotect => &host::Protection,
        Mode::Migrate | Mode::AttachVolume | Mode::Restore | Mode::Promote => &migrate::Migrate,
        Mode::RenameVolume => &rename::Rename,
        Mode::PurgeVolumes => &purge::Purge,
    }
}

/// How an accepted operation runs. The defaults are for one that only waits for its services.
trait Kind {
    /// Takes one step, if it can. A failure leads to [`Self::give_up`].
    fn advance(&self, turn: Turn) -> Result<Advance, Failure> {
        runner::advance_stages(turn)
    }

    /// For its first failure, or an abort: it rolls back, or ends as it is.
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure);

    /// For a failure of its roll-back, which still waited for `waits`.
    fn abandon(&self, step: &mut Step, operation: &Operation, _: Failure, waits: Vec<String>) {
        runner::abandon(step, operation, waits);
    }

    /// Whether [`Self::advance`] is also called while it is paused.
    fn pauses_by_itself(&self) -> bool {
        false
    }

    /// What a step of its own waits for, to follow "it waits for".
    fn describe(&self, _: &Fleet, _: &Observed, _: &Operation) -> Option<String> {
        None
    }

    /// What it asks of its services' handovers, beyond what every operation does.
    fn constrain(&self, _: &Operation, _: &mut Constraints) {}

    /// For steps of its own that keep its services from rolling.
    fn advance_gates(
        &self,
        _: &runner::Context,
        _: &mut Step,
        _: &Operation,
        _: &mut Gates,
    ) -> Result<(), Failure> {
        Ok(())
    }

    /// Whether it also waits for the handovers of other services on its nodes.
    fn watches_its_nodes(&self, _: &Operation) -> bool {
        false
    }

    /// What a node has yet to clear away before it ends, in words. That has a deadline.
    fn awaited_cleanup(&self, _: &Fleet, _: &Observed, _: &Operation) -> Option<String> {
        None
    }

    /// Stages of its own come once its services have rolled. A roll-back is asked too.
    fn first_own_stage(&self, _: &Operation) -> Option<Stage> {
        None
    }

    /// `None` while the present one goes on. After the last comes [`Stage::Closing`].
    fn next_own_stage(&self, _: &Fleet, _: &Observed, _: &Operation) -> Option<Stage> {
        None
    }

    /// What it writes on entering a stage.
    fn on_stage(&self, _: &mut Step, _: &Operation, _: Stage) {}
}

/// For an operator, who may not change a node while its removal or its reboot does.
pub fn propose(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    intent: Intent,
    now: Now,
) -> Result<Proposal, Problem> {
    let mut proposal = propose_growing(fleet, observed, renderer, intent, now)?;
    let mut blockers = blockers::interference(fleet, &proposal.drafts);
    // A host that has the package may yet be put back.
    if !proposal.plan.changes_nothing() || proposal.plan.mode == Mode::Upgrade {
        blockers.extend(package::upgrade_in_the_way(fleet, proposal.plan.mode));
    }
    if !blockers.is_empty() {
        proposal.plan =
            Plan { blockers, executable: false, requires_review: true, ..proposal.plan }.sealed();
    }
    Ok(proposal)
}

/// With new nodes, if it is short of room and a group can add them.
pub(crate) fn propose_growing(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    intent: Intent,
    now: Now,
) -> Result<Proposal, Problem> {
    growth::propose_growing(Inputs { fleet, observed, renderer, now, draft }, intent)
}

/// On the nodes that the fleet has.
pub(crate) fn propose_within(
    fleet: &Fleet,
    observed: &Observed,
    renderer: &Renderer,
    intent: Intent,
    now: Now,
) -> Result<Proposal, Problem> {
    proposal::propose_within(Inputs { fleet, observed, renderer, now, draft }, intent)
}

pub(crate) fn adviser<'a>(fleet: &'a Fleet, observed: &'a Observed, now: Now) -> Adviser<'a> {
    Adviser { fleet, observed, now, draft: Some(draft) }
}

/// What the operation that changes a service, if there is one, asks of its handover.
pub(crate) fn constraints(fleet: &Fleet, name: &ServiceName) -> Constraints {
    let Some(operation) = fleet.operation_on_service(name) else { return Constraints::default() };
    let (gates, is_planned) = (&operation.gates, operation.failure.is_none());
    let canary = fleet.service(name).and_then(|service| fleet.canary_rule(service));
    let mut constraints = Constraints {
        operation: Some(operation.id),
        is_planned,
        is_paused: operation.paused,
        is_gated: gates.services.contains_key(name),
        is_replacing: !operation.paused && !gates.is_closed(),
        canary_count: canary.map(|rule| rule.replicas as usize),
        only_moves: is_planned && operation.mode.kind() == PlanKind::Movement,
        must_end: false,
        unavailable: gates.unavailable.get(name).copied(),
        detours: migrate::detours(operation, name),
        joint_stop: migrate::party::joint_stop(operation, name),
    };
    kind_of(operation.mode).constrain(operation, &mut constraints);
    constraints
}

//! What stands in a plan's way, other than room, and what its reviewer should know.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::plan::{ActionKind, Blocker, BlockerCode, ChangeKind};
use shared::base::units::Now;
use shared::spec::service::{DEFAULT_DRAIN, Role};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Lifecycle, Operation, Target, UpkeepRequest};

use super::drafts::{Draft, Drafts};
use crate::proxy::certificates::EXPIRY_WARNING;

pub fn blocker(code: BlockerCode, target: impl ToString, message: String) -> Blocker {
    Blocker { code, target: target.to_string(), message }
}

/// Several checks, or several slots, can come upon one obstacle.
pub fn distinct(mut blockers: Vec<Blocker>) -> Vec<Blocker> {
    let mut seen = BTreeSet::new();
    blockers.retain(|blocker| seen.insert(blocker.message.clone()));
    blockers
}

pub fn in_progress(fleet: &Fleet, first: &Operation, target: &Target) -> String {
    let (id, mode) = (first.id, first.mode);
    if first.failure.is_some() {
        return format!(
            "operation {id} ({mode}) is still changing {target}, after it failed; `tidewall op watch {id}` follows it"
        );
    }
    let canary = first.gates.canaries.first().map(|it| fleet.unique_name(it));
    let promote = canary.map(|name| format!("`tidewall promote {name}` lets it go on, and "));
    format!(
        "operation {id} ({mode}) is still changing {target}; {}`tidewall op abort {id}` rolls it back",
        promote.unwrap_or_default()
    )
}

pub fn conflicts(fleet: &Fleet, drafts: &Drafts) -> Vec<Blocker> {
    let mut blockers = Vec::new();
    for target in drafts.targets() {
        if let Some(first) = fleet.operation_on(&target) {
            let message = in_progress(fleet, first, &target);
            blockers.push(blocker(BlockerCode::OperationInProgress, target, message));
        }
    }
    // Its replicas would start outside the mesh, and nothing would move them there.
    let forming = fleet.running_operations().find(|it| it.gates.awaits_tunnels);
    if let Some(first) = forming.filter(|_| blockers.is_empty() && !drafts.services.is_empty()) {
        let message = in_progress(fleet, first, &Target::FleetTable);
        blockers.push(blocker(BlockerCode::OperationInProgress, Target::FleetTable, message));
    }
    blockers.extend(taken_routes(fleet, drafts));
    blockers.extend(unservable_routes(fleet, drafts));
    blockers.extend(edge_conflict(fleet, drafts));
    blockers
}

/// Routes that the `[proxy]` table, as it will be, cannot serve.
fn unservable_routes(fleet: &Fleet, drafts: &Drafts) -> Vec<Blocker> {
    let proxy = drafts.proxy.as_ref().unwrap_or(&fleet.settings().proxy);
    let others = drafts.proxy.iter().flat_map(|_| fleet.services()).map(|service| &**service);
    let others = others.filter(|service| drafts.service(service.name()).is_none());
    let mut blockers = Vec::new();
    for service in
        drafts.services.iter().map(|draft| &draft.new).chain(others).filter(|s| !s.leaving)
    {
        let name = service.name();
        blockers.extend(service.spec.routes.iter().find_map(|route| {
            let code = if route.tcp().is_some() {
                BlockerCode::RouteTaken
            } else {
                BlockerCode::NoCertificate
            };
            proxy
                .objection_to(route)
                .map(|objection| blocker(code, name, format!("{name} {objection}")))
        }));
    }
    blockers
}

/// A hook must stay the same from an edge's plan to the end of its operation.
fn edge_conflict(fleet: &Fleet, drafts: &Drafts) -> Option<Blocker> {
    let opposed = |target: &&Target| {
        (matches!(target, Target::Edge(_)) && drafts.changes_every_edge())
            || (**target == Target::ProxyTable && drafts.edge.is_some())
    };
    let (first, target) =
        fleet.running_operations().find_map(|it| Some((it, it.targets.iter().find(opposed)?)))?;
    Some(blocker(BlockerCode::OperationInProgress, target, in_progress(fleet, first, target)))
}

fn taken_routes(fleet: &Fleet, drafts: &Drafts) -> Vec<Blocker> {
    // A roll-back takes its old routes back, so they are not free until the operation ends.
    let previous = fleet.running_operations().flat_map(|op| op.previous.services.values());
    let mut promised: BTreeMap<_, _> = (previous
        .filter(|old| drafts.service(old.name()).is_none()))
    .flat_map(|old| old.spec.routes.iter().map(|route| (route.claim(), old.name())))
    .collect();
    let mut blockers = Vec::new();
    for new in drafts.services.iter().map(|draft| &draft.new).filter(|new| !new.leaving) {
        for claim in new.spec.routes.iter().map(|route| route.claim()) {
            let owner = fleet.claimants(&claim).find(|owner| drafts.service(owner).is_none());
            if let Some(owner) = owner.or(promised.insert(claim.clone(), new.name())) {
                let message =
                    format!("{} wants {claim}, which is a route of service {owner}", new.name());
                blockers.push(blocker(BlockerCode::RouteTaken, new.name(), message));
            }
        }
    }
    blockers
}

/// A persistent replica is never taken to have stopped while its node is lost.
pub fn unreachable_data(fleet: &Fleet, observed: &Observed, running: &[Draft]) -> Vec<Blocker> {
    let persistent = running
        .iter()
        .filter(|draft| draft.old.as_ref().is_some_and(|old| old.spec.run.persistent));
    let at_risk = |draft: &Draft| {
        let (slot, _) = draft
            .steps()
            .into_iter()
            .find(|(slot, kind)| *kind != ActionKind::Start && observed.node(slot.node).lost)?;
        let (name, node) = (draft.new.name(), fleet.node_name(slot.node));
        let message = format!(
            "{name}/{} is persistent and may still run on {node}, which is \
             lost; wait for it, or `tidewall node rm --force {node}`",
            slot.slot
        );
        Some(blocker(BlockerCode::NodeLost, name, message))
    };
    persistent.filter(|draft| draft.kind != ChangeKind::Move).filter_map(at_risk).collect()
}

pub fn warnings(
    fleet: &Fleet,
    observed: &Observed,
    drafts: &Drafts,
    running: &[Draft],
    now: Now,
) -> Vec<String> {
    let mut warnings = Vec::new();
    let certificates = drafts.proxy.iter().flat_map(|spec| &spec.certificates);
    for certificate in
        certificates.filter(|certificate| certificate.expires_at < now.wall + EXPIRY_WARNING)
    {
        let (name, at) =
            (shared::base::text::joined(certificate.names.first(), ""), certificate.expires_at);
        warnings.push(format!(
            "the certificate for {name} {} at {at}",
            if at < now.wall { "expired" } else { "expires" }
        ));
    }
    for draft in drafts.services.iter().filter(|it| it.kind != ChangeKind::Move && !it.new.leaving)
    {
        let spec = &draft.new.spec;
        let dropped = draft.old.iter().flat_map(|old| old.spec.run.volumes.iter());
        let dropped = dropped.filter(|(name, mount)| {
            !spec.run.volumes.contains_key(*name) && draft.new.volume_at(&mount.at).is_none()
        });
        warnings.extend(dropped.map(|(name, mount)| format!("{} will no longer find the data of its volume {name} at {}; that is kept until it is purged", spec.name, mount.at)));
        if spec.job.is_none() && spec.run.role == Role::Worker && spec.drain != DEFAULT_DRAIN {
            warnings.push(format!("{} has no connections to drain; `stop_grace` gives it time to finish its work, and is {}", spec.name, spec.run.stop_grace));
        }
    }
    if drafts.reach_the_edge(running) {
        if fleet.edges().next().is_none() {
            warnings.push("the fleet has no edge proxy, so no route is served".into());
        }
        for edge in fleet.edges().filter(|edge| observed.node(edge.id).silence.is_some()) {
            let name = &edge.name;
            warnings
                .push(format!("{name} is silent; no routed replica is stopped until it answers"));
        }
    }
    warnings.extend(
        running
            .iter()
            .filter(|draft| {
                draft.old.is_some()
                    && !draft.new.leaving
                    && !drafts.rules.explains_outage
                    && fleet.is_proxied(&draft.new)
            })
            .filter_map(outage),
    );
    warnings
}

/// How the plan would leave a routed service without a replica.
fn outage(draft: &Draft) -> Option<String> {
    let (new, name) = (&draft.new, draft.new.name());
    if !new.spec.traffic.externals.is_empty() || !draft.changes_anything() {
        return None;
    }
    new.slots
        .is_empty()
        .then(|| format!("{name} will have no replica, so its routes will answer 503"))
}

/// Changes to a node that its removal or its reboot is in charge of.
pub fn interference(fleet: &Fleet, drafts: &Drafts) -> Vec<Blocker> {
    let changed = drafts.nodes.iter().map(|draft| &*draft.old).chain(&drafts.edge);
    let blockers = changed.filter(|_| !drafts.rules.may_change_any_node).filter_map(|node| {
        let upkeep = fleet.upkeep(node.id)?;
        let (phase, name) = (upkeep.phase().filter(|phase| phase.owns_the_node())?, &node.name);
        let message = match upkeep.request {
            _ if node.lifecycle == Lifecycle::Leaving => {
                format!("{name} is being terminated, and never serves again")
            }
            _ if !phase.can_be_called_off() => {
                format!("{name} is {}; see `tidewall why {name}`", upkeep.state())
            }
            Some(UpkeepRequest { operation, .. }) => format!(
                "operation {operation} is taking {name} out; `tidewall op abort \
                     {operation}` calls that off"
            ),
            None => format!(
                "{name} is about to be deleted; `tidewall node protect {name}` \
                     calls that off"
            ),
        };
        Some(blocker(BlockerCode::NodeIsLeaving, name, message))
    });
    distinct(blockers.collect())
}

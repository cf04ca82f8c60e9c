//! The services at the end of a hold, once the store has the replicas that really run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::api::recovery::Resolution;
use shared::base::ids::{NodeId, OperationId, ServiceName, Slot};
use shared::spec::service::Count;
use state::fleet::Fleet;
use state::records::{Assignment, NodeRecords, Phase, Service};

/// `later` is oldest first.
pub fn merge(fleet: &mut Fleet, later: &[&NodeRecords], resolution: Resolution) {
    let idle = later.iter().rev().find_map(|it| it.edge.as_ref()?.idle_services.as_ref());
    let mut copies = BTreeMap::<&ServiceName, Vec<&Service>>::new();
    let in_snapshots = later.iter().flat_map(|records| &records.services);
    for service in in_snapshots.chain(idle.into_iter().flatten().map(Arc::as_ref)) {
        copies.entry(service.name()).or_default().push(service);
    }
    let ahead: BTreeSet<_> = later.iter().map(|records| records.node.id).collect();
    let stored = fleet.services().map(|service| service.name());
    let names: BTreeSet<_> = stored.chain(copies.keys().copied()).cloned().collect();
    // A service that the store has changed since the edge last heard cannot be missed there.
    let edge_heard = later.iter().rev().find(|it| it.edge.is_some()).map(|it| it.counters.revision);
    for name in names {
        let stored = fleet.service(&name).cloned();
        let copies = copies.remove(&name).unwrap_or_default();
        let all = || copies.iter().copied().chain(stored.as_deref());
        let Some(newest) = all().max_by_key(|service| service.revision) else { continue };
        let mut service = match (resolution, &stored) {
            (Resolution::Adopt, _) => {
                adopted(fleet, &prepared(fleet, newest), stored.as_deref(), &ahead)
            }
            (Resolution::Enforce, Some(stored)) => Service::clone(stored),
            (Resolution::Enforce, None) => leaving(newest),
        };
        // A volume may have been migrated or attached since, and that is never taken back.
        for data in
            fleet.slots_with_data(&service).into_iter().filter(|it| fleet.node(it.node).is_some())
        {
            service.rehome(data.slot, data.node);
        }
        let was_removed = resolution == Resolution::Adopt
            && service.slots.is_empty()
            && copies.is_empty()
            && idle.is_some()
            && edge_heard > Some(service.revision);
        if was_removed {
            service = leaving(&service);
        }
        let revisions: BTreeSet<_> = fleet.replicas_of(&name).map(|it| it.revision).collect();
        let runs = || {
            all().flat_map(|it| {
                it.older_runs.iter().cloned().chain([(it.run_revision, it.spec.run.clone())])
            })
        };
        let older = revisions.into_iter().filter(|revision| *revision != service.run_revision);
        service.older_runs = older.filter_map(|older| runs().find(|run| run.0 == older)).collect();
        match stored {
            Some(stored) if *stored == service => {}
            Some(stored) if stored.revision == service.revision => {
                fleet.set_service(service);
            }
            _ => fleet.revise(service, OperationId::default()),
        }
    }
}

/// Nodes hear of a version before its `before_deploy` has run. Unless a replica shows that it has,
/// the service keeps the program that it runs.
fn prepared(fleet: &Fleet, newest: &Service) -> Service {
    let mut service = newest.clone();
    let running = fleet.replicas_of(newest.name()).map(|replica| replica.revision).max();
    let has_begun = fleet.replicas_of(newest.name()).any(|it| it.revision == newest.run_revision);
    if let Some(revision) = running.filter(|_| newest.spec.before_deploy.is_some() && !has_begun) {
        Arc::make_mut(&mut service.spec).run = newest.run_of(revision).clone();
        service.run_revision = revision;
    }
    service
}

fn leaving(service: &Service) -> Service {
    Service { leaving: true, slots: Vec::new(), ..service.clone() }.switched()
}

/// `ahead` are the nodes whose replicas are known for certain.
fn adopted(
    fleet: &Fleet,
    newest: &Service,
    stored: Option<&Service>,
    ahead: &BTreeSet<NodeId>,
) -> Service {
    if newest.leaving {
        return leaving(newest);
    }
    let is_stopped = |node| fleet.is_stopped_on(newest, node);
    // Each source overrides those before it.
    let unrefuted = stored.iter().flat_map(|stored| &stored.slots).copied().filter(|slot| {
        fleet.knows_node(slot.node) && (!ahead.contains(&slot.node) || is_stopped(slot.node))
    });
    let dormant = fleet.slots_with_data(newest).into_iter().filter(|slot| is_stopped(slot.node));
    let mut running: Vec<_> =
        fleet.replicas_of(newest.name()).filter(|it| ahead.contains(&it.node)).collect();
    running.sort_by_key(|it| (it.revision == newest.run_revision, it.phase == Phase::Serving));
    let running = running.into_iter().map(|it| Assignment { slot: it.slot, node: it.node });
    let mut homes: BTreeMap<Slot, NodeId> =
        unrefuted.chain(dormant).chain(running).map(|it| (it.slot, it.node)).collect();
    let count = match newest.count {
        Count::Global => {
            let mut covered = BTreeSet::new();
            let last_on_its_node: BTreeSet<_> = homes
                .iter()
                .rev()
                .filter(|(_, node)| covered.insert(**node))
                .map(|it| *it.0)
                .collect();
            homes.retain(|slot, _| last_on_its_node.contains(slot));
            Count::Global
        }
        // A node hears of a new count only if it gains or loses a replica, so the slots say more.
        Count::Fixed(count) => {
            homes.retain(|slot, _| slot.0 <= count);
            Count::Fixed(homes.keys().next_back().map_or(0, |highest| highest.0))
        }
    };
    // A recovery snapshot is not renewed when routes switch. They cannot have, before the version
    // serves.
    let serves = fleet
        .replicas_of(newest.name())
        .any(|it| it.revision == newest.run_revision && it.phase.is_rendered());
    let routed = if serves || homes.is_empty() { newest.switched() } else { newest.clone() };
    let slots = homes.into_iter().map(|(slot, node)| Assignment { slot, node }).collect();
    let mut service = Service { count, slots, ..routed };
    let arrivals = stored.into_iter().flat_map(|stored| stored.arrivals.clone());
    service.arrivals =
        arrivals.filter(|(slot, it)| service.home_of(*slot) == Some(it.to)).collect();
    service
}

//! Keeps each slot's standby copies on other nodes.
//!
//! A complete copy is dropped only once others have taken its place, and never while the slot's own
//! node is absent, when it may be all that is left.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::upkeep::Reason;
use shared::base::ids::NodeId;
use shared::spec::placement::Label;
use shared::spec::volume::SlotId;
use shared::wire::copy::{Peer, Purpose, ReadGrant};
use shared::wire::node::{Feature, NodeRole};
use shared::wire::standby::{Refresh, WantedStandby};
use state::fleet::Fleet;
use state::observed::{Needs, Observed};
use state::records::{Admission, Lifecycle, Node, Service, Standby, Volume};

use crate::placement::is_eligible;
use crate::step::Step;

/// The label that tells zones apart, for a service that is spread by no other.
const ZONE_LABEL: &str = "zone";

pub(crate) fn advance(step: &mut Step) {
    for standby in step.fleet.standbys().cloned().collect::<Vec<_>>() {
        settle(step, standby);
    }
    let fleet = &*step.fleet;
    let asked = fleet.volumes().filter(|it| {
        it.id.copy.is_none() && fleet.service(&it.id.service).is_some_and(|it| it.has_standby())
    });
    let kept = fleet.standbys().map(|it| it.slot.clone());
    let slots: BTreeSet<_> = asked.map(|it| it.id.slot_id()).chain(kept).collect();
    // An operation may yet be rolled back, and a migration uses the standbys as they are.
    for slot in slots {
        if step.fleet.operation_on_service(&slot.service).is_none() {
            review(step, &slot);
        }
    }
}

/// Follows what its node has reported.
fn settle(step: &mut Step, standby: Standby) {
    let report = step.observed.node(standby.node).report();
    let is_deleted =
        standby.dropping && report.is_some_and(|it| it.host.dropped_standbys.contains(&standby.id));
    if is_deleted || step.fleet.node(standby.node).is_none() {
        step.fleet.forget_standby(standby.id);
    } else if standby.seed.is_some() && step.observed.copy_of(&standby).is_some() {
        purge_seed(step.fleet, &standby);
        step.fleet.set_standby(Standby { seed: None, ..standby });
    }
}

fn purge_seed(fleet: &mut Fleet, standby: &Standby) {
    let is_seed = |it: &&Volume| {
        it.id.copy.is_some() && fleet.standby_seeded_by(it).is_some_and(|it| it.id == standby.id)
    };
    for volume in fleet.volumes_on(standby.node).filter(is_seed).cloned().collect::<Vec<_>>() {
        fleet.set_volume(Volume { purging: true, ..volume });
    }
}

fn drop_standby(step: &mut Step, standby: &Standby) {
    let node = step.fleet.node_name(standby.node);
    step.fleet.log(step.now, None, format!("{}: the standby on {node} is dropped", standby.slot));
    step.fleet.set_standby(Standby { dropping: true, seed: None, ..standby.clone() });
}

fn review(step: &mut Step, slot: &SlotId) {
    let (fleet, observed) = (&*step.fleet, step.observed);
    let owner = fleet.owner_of(slot);
    if owner.is_some_and(|it| observed.is_absent(fleet, it) || !observed.node(it).answers()) {
        return;
    }
    let mut standbys: Vec<_> = fleet.standbys_of(slot).cloned().collect();
    let service = fleet.service(&slot.service).filter(|it| !it.leaving && owner.is_some());
    let service = service.filter(|it| it.home_of(slot.slot) == owner).cloned();
    let Some((service, rule)) = service.and_then(|it| Some((it.clone(), it.spec.copies.standby?)))
    else {
        return standbys.iter().for_each(|it| drop_standby(step, it));
    };
    // What a node has is not known before its first report.
    let is_unheard =
        |it: &Standby| observed.node(it.node).report().is_none() && !observed.node(it.node).lost;
    if standbys.iter().any(is_unheard) {
        return;
    }
    let is_complete = |it: &Standby| observed.copy_of(it).is_some();
    standbys.sort_by_key(|it| !is_complete(it));
    let (mut staying, mut leaving): (Vec<_>, Vec<_>) = standbys.into_iter().partition(|it| {
        Some(it.node) != owner
            && may_stay(fleet, observed, &service, it.node)
            && reaches_owner(fleet, slot, it.node)
    });
    let count = rule.count as usize;
    leaving.extend(staying.drain(count.min(staying.len())..));
    let complete_count = staying.iter().filter(|it| is_complete(it)).count();
    let new = (staying.len() < count)
        .then(|| best_node(fleet, observed, &service, slot, &staying))
        .flatten();
    // With too few nodes for them all, a node that is being removed need not wait for ever.
    let is_at_its_best = new.is_none() && complete_count == staying.len().max(1);
    let is_going = |it: &Standby| fleet.upkeep(it.node).is_some_and(|it| it.removal.is_some());
    leaving.retain(|it| {
        let has_nothing = !is_complete(it) && it.seed.is_none() && !observed.node(it.node).lost;
        complete_count == count
            || (is_at_its_best && is_going(it))
            || has_nothing
            || Some(it.node) == owner
    });
    let new = new.filter(|_| !fleet.is_frozen() && observed.brake.cause().is_none());

    for standby in &leaving {
        purge_seed(step.fleet, standby);
        drop_standby(step, standby);
    }
    if let Some(node) = new {
        let name = step.fleet.node_name(node);
        step.fleet.log(step.now, None, format!("{slot}: {name} is to keep a standby"));
        step.fleet.set_standby(Standby::new(slot.clone(), node, step.now.wall));
    }
}

/// Whether the slot could run there, room apart.
fn suits(observed: &Observed, service: &Service, node: &Node) -> bool {
    let needs = Needs::of(&service.spec.run, Some(&service.spec));
    node.lifecycle == Lifecycle::Ready
        && node.has_role(NodeRole::Worker)
        && node.features.contains(&Feature::Copies)
        && service.permits(node)
        && observed.node(node.id).cannot_run(&needs).is_none()
}

fn reaches_owner(fleet: &Fleet, slot: &SlotId, node: NodeId) -> bool {
    let owner = fleet.owner_of(slot).and_then(|it| fleet.node(it));
    owner.zip(fleet.node(node)).is_none_or(|(owner, node)| node.can_reach(owner))
}

/// A node that is away for a reboot or a shutdown comes back with its copy.
fn may_stay(fleet: &Fleet, observed: &Observed, service: &Service, id: NodeId) -> bool {
    let (Some(node), upkeep) = (fleet.node(id), fleet.upkeep(id)) else { return false };
    let is_away =
        upkeep.is_some_and(|it| it.absence.is_some() || it.reason() == Some(Reason::Reboot));
    suits(observed, service, node)
        && !observed.node(id).lost
        && (node.admission == Admission::Open || is_away)
}

fn open_nodes<'a>(
    fleet: &'a Fleet,
    observed: &Observed,
    service: &Service,
) -> impl Iterator<Item = &'a Node> {
    let all = fleet.nodes_by_name().map(|it| &**it);
    all.filter(|it| is_eligible(it, observed) && suits(observed, service, it))
}

/// In the zone with the fewest copies of the slot, then with room to run it, then with the fewest standbys.
fn best_node(
    fleet: &Fleet,
    observed: &Observed,
    service: &Service,
    slot: &SlotId,
    staying: &[Standby],
) -> Option<NodeId> {
    let label = service.spec.placement.spread.as_ref().map_or(ZONE_LABEL, Label::as_str);
    let zone_of = |id| fleet.node(id)?.grant.labels.get(label);
    let holders: Vec<_> =
        fleet.owner_of(slot).into_iter().chain(staying.iter().map(|it| it.node)).collect();
    let (mut counts, mut taken) = (BTreeMap::<_, usize>::new(), holders.clone());
    for standby in fleet.standbys() {
        *counts.entry(standby.node).or_default() += 1;
        taken.extend((standby.slot == *slot).then_some(standby.node));
    }
    let free = open_nodes(fleet, observed, service)
        .filter(|it| !taken.contains(&it.id) && reaches_owner(fleet, slot, it.id));
    let best = free.min_by_key(|node| {
        let room = node.host.capacity - fleet.claims().on(node.id).resources;
        (
            holders.iter().filter(|it| zone_of(**it) == zone_of(node.id)).count(),
            !service.spec.run.reserve.fits_in(room),
            fleet.upkeep(node.id).is_some_and(|it| it.removal.is_some()),
            counts.get(&node.id).copied(),
        )
    });
    best.map(|node| node.id)
}

/// A slot that would be short of nodes for itself and its standbys without this one.
pub(crate) fn slot_that_needs(fleet: &Fleet, observed: &Observed, node: NodeId) -> Option<SlotId> {
    let own = fleet.volumes_on(node).map(|it| it.id.slot_id());
    own.chain(fleet.standbys_on(node).map(|it| it.slot.clone())).find(|slot| {
        let Some(service) = fleet.service(&slot.service) else { return false };
        let others = || open_nodes(fleet, observed, service).filter(|it| it.id != node).count();
        service.spec.copies.standby.is_some_and(|rule| others() <= rule.count as usize)
    })
}

/// While the slot migrates, its standbys stay as they are.
fn refresh_of(fleet: &Fleet, standby: &Standby) -> Option<Refresh> {
    let rule = fleet.service(&standby.slot.service)?.spec.copies.standby?;
    let owner = fleet.node(fleet.owner_of(&standby.slot)?)?;
    let peer = Peer { node: owner.id, address: fleet.copy_address(owner) };
    let is_on = owner.id != standby.node && fleet.migration_of(&standby.slot).is_none();
    is_on.then_some(Refresh { owner: peer, every: rule.every })
}

pub(crate) fn wanted_on(fleet: &Fleet, node: NodeId) -> Vec<WantedStandby> {
    let wanted = |it: &Standby| WantedStandby {
        id: it.id,
        slot: it.slot.clone(),
        refresh: refresh_of(fleet, it),
        seed: it.seed.clone(),
    };
    fleet.standbys_on(node).map(wanted).collect()
}

/// They outlast a pause, so that the owner keeps the snapshots which a move can build on.
pub(crate) fn grants(fleet: &Fleet, owner: NodeId) -> impl Iterator<Item = ReadGrant> {
    let theirs =
        fleet.standbys().filter(move |it| !it.dropping && fleet.owner_of(&it.slot) == Some(owner));
    theirs.filter_map(|it| {
        let data = fleet.slot_data(&it.slot)?;
        Some(ReadGrant { reader: it.node, purpose: Purpose::Standby(it.id), data })
    })
}

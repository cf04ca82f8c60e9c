//! The room that each service takes on each node: what runs, and what is promised to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, Sub};

use shared::base::ids::{NodeId, ServiceName};
use shared::base::units::Resources;

use super::Fleet;
use crate::records::Phase;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Claim {
    pub resources: Resources,
    pub replicas: usize,
}

impl Claim {
    pub fn one(resources: Resources) -> Self {
        Self { resources, replicas: 1 }
    }
}

impl Add for Claim {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            resources: self.resources + other.resources,
            replicas: self.replicas + other.replicas,
        }
    }
}

impl Sub for Claim {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let replicas = self.replicas.saturating_sub(other.replicas);
        Self { resources: self.resources - other.resources, replicas }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Claims {
    by_service: BTreeMap<ServiceName, Vec<(NodeId, Claim)>>,
    by_node: BTreeMap<NodeId, Claim>,
    services_on: BTreeMap<NodeId, BTreeSet<ServiceName>>,
    stale: BTreeSet<ServiceName>,
}

impl Claims {
    pub fn on(&self, node: NodeId) -> Claim {
        self.by_node.get(&node).copied().unwrap_or_default()
    }

    pub fn of(&self, service: &ServiceName) -> &[(NodeId, Claim)] {
        self.by_service.get(service).map_or(&[], Vec::as_slice)
    }

    /// Those with a slot or a replica there, or a slot that a roll-back would bring back.
    pub fn services_on(&self, node: NodeId) -> impl Iterator<Item = &ServiceName> {
        self.services_on.get(&node).into_iter().flatten()
    }

    pub fn invalidate(&mut self, service: &ServiceName) {
        self.stale.insert(service.clone());
    }

    pub fn refresh(&mut self, fleet: &Fleet) {
        for name in std::mem::take(&mut self.stale) {
            let claims = claims_of(fleet, &name);
            if claims == self.of(&name) {
                continue;
            }
            for (node, claim) in self.by_service.remove(&name).unwrap_or_default() {
                self.by_node.insert(node, self.on(node) - claim);
                let services = self.services_on.entry(node).or_default();
                services.remove(&name);
                if services.is_empty() {
                    self.services_on.remove(&node);
                    self.by_node.remove(&node);
                }
            }
            for (node, claim) in &claims {
                self.by_node.insert(*node, self.on(*node) + *claim);
                self.services_on.entry(*node).or_default().insert(name.clone());
            }
            if !claims.is_empty() {
                self.by_service.insert(name, claims);
            }
        }
    }
}

/// A slot being replaced in place counts as the larger of its two revisions, and its node also
/// keeps room for one such slot to run both. Until its operation ends, a service also keeps
/// the room that it had. So another plan can starve neither a roll-out nor a roll-back.
fn claims_of(fleet: &Fleet, name: &ServiceName) -> Vec<(NodeId, Claim)> {
    let operation = fleet.operation_on_service(name);
    let previous = operation.and_then(|operation| operation.previous.services.get(name));
    let Some(service) = fleet.service(name).or(previous) else { return Vec::new() };
    let wanted = service.spec.run.reserve;
    // A persistent slot never runs both.
    let overlaps = !service.spec.run.persistent;
    let mut places: BTreeMap<_, _> =
        service.slots.iter().map(|slot| ((slot.node, slot.slot), wanted)).collect();
    let mut nodes = BTreeMap::<NodeId, (Claim, Resources)>::new();
    for (old, slot) in previous.iter().flat_map(|old| old.slots.iter().map(move |slot| (old, slot)))
    {
        let (before, (_, overlap)) = (old.spec.run.reserve, nodes.entry(slot.node).or_default());
        let place = places.entry((slot.node, slot.slot)).or_default();
        if old.run_revision != service.run_revision {
            *overlap = overlap.max(place.min(before));
        }
        *place = place.max(before);
    }
    for replica in fleet.replicas_of(name).filter(|replica| replica.phase != Phase::Gone) {
        let (claim, overlap) = nodes.entry(replica.node).or_default();
        match places.get_mut(&(replica.node, replica.slot)) {
            Some(_) if replica.revision == service.run_revision => {}
            Some(place) => {
                *place = place.max(replica.reserve);
                *overlap = overlap.max(wanted.min(replica.reserve));
            }
            None => *claim = *claim + Claim::one(replica.reserve),
        }
    }
    for task in fleet.active_tasks_of(name) {
        let Some(node) = task.node else { continue };
        let (claim, _) = nodes.entry(node).or_default();
        *claim = *claim + Claim::one(task.run.reserve);
    }
    for ((node, _), resources) in places {
        let (claim, _) = nodes.entry(node).or_default();
        *claim = *claim + Claim::one(resources);
    }
    let total = |(node, (claim, overlap)): (NodeId, (Claim, Resources))| {
        let resources = if overlaps { overlap } else { Resources::default() };
        (node, claim + Claim { resources, replicas: 0 })
    };
    nodes.into_iter().map(total).collect()
}

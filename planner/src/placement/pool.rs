//! The one order in which nodes are chosen for a slot, and the rankings that make it quick.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::Resources;
use shared::spec::service::ServiceSpec;
use state::fleet::Claim;
use state::records::Assignment;

use super::room::{Fullness, Space};
use super::{Room, Rule, Shortage};

/// Each takes memory for every node. One that is dropped is built again when it is needed.
const KEPT_POOLS: usize = 16;

/// Ties go to the position, which is the order of names.
type Rank = (Fullness, usize);

/// The nodes that one rule permits. Services with equal rules share it.
pub(super) struct Pool {
    rule: Rule,
    /// For each value of the `spread` label, its eligible nodes, emptiest first.
    domains: Vec<BTreeSet<Rank>>,
    /// By position: the domain of each permitted node, and the fullness that it is ranked by.
    members: Vec<Option<(usize, Fullness)>>,
    /// How many of the room's changes it has taken in.
    synced: usize,
}

impl Pool {
    fn new(rule: &Rule, spaces: &[Space], synced: usize) -> Self {
        let (mut numbers, mut domains) = (BTreeMap::new(), Vec::<Vec<Rank>>::new());
        let mut members = vec![None; spaces.len()];
        for (at, space) in spaces.iter().enumerate().filter(|(_, space)| space.is_permitted(rule)) {
            let value =
                rule.placement.spread.as_ref().and_then(|key| space.node.grant.labels.get(key));
            let domain = *numbers.entry(value).or_insert_with(|| {
                domains.push(Vec::new());
                domains.len() - 1
            });
            let fullness = space.fullness();
            members[at] = Some((domain, fullness));
            domains[domain].extend(space.eligible.then_some((fullness, at)));
        }
        let domains = domains.into_iter().map(BTreeSet::from_iter).collect();
        Self { rule: rule.clone(), domains, members, synced }
    }

    fn catch_up(&mut self, spaces: &[Space], changes: &[usize]) {
        let missed = &changes[self.synced..];
        if missed.len() > spaces.len() / 4 + 64 {
            *self = Self::new(&self.rule, spaces, changes.len());
            return;
        }
        for &at in missed {
            let Some((domain, fullness)) = &mut self.members[at] else { continue };
            self.domains[*domain].remove(&(*fullness, at));
            *fullness = spaces[at].fullness();
            if spaces[at].eligible {
                self.domains[*domain].insert((*fullness, at));
            }
        }
        self.synced = changes.len();
    }
}

/// How one service's slots are spread over the nodes of a room.
pub struct Load {
    spec: Arc<ServiceSpec>,
    rule: Rule,
    need: Resources,
    /// By position.
    on_node: BTreeMap<usize, usize>,
    domains: Vec<DomainLoad>,
    /// The room's `freed` when it was last searched. Room that is freed voids what was learnt.
    searched_at: usize,
}

#[derive(Clone, Copy, Default)]
struct DomainLoad {
    slots: usize,
    /// No node with room has fewer slots, so a search can stop at the first that has this many.
    floor: usize,
    /// No node with room that ranks before this is at the floor.
    resume: Rank,
    is_full: bool,
}

impl DomainLoad {
    /// The node with room that has the fewest slots, and of those the emptiest.
    fn best(
        &mut self,
        ranking: &BTreeSet<Rank>,
        slots_on: impl Fn(usize) -> Option<usize>,
    ) -> Option<(usize, Rank)> {
        let with_slots = |rank: &Rank| Some((slots_on(rank.1)?, *rank));
        let at_floor = ranking
            .range(self.resume..)
            .filter_map(with_slots)
            .find(|(slots, _)| *slots <= self.floor);
        let best = at_floor.or_else(|| ranking.iter().filter_map(with_slots).min());
        match best {
            Some(found) => (self.floor, self.resume) = found,
            None => self.is_full = true,
        }
        best
    }
}

impl Room {
    /// Brings the rule's pool up to date, and returns its number.
    fn pool(&mut self, rule: &Rule) -> usize {
        if let Some(known) = self.pools.iter().position(|pool| pool.rule == *rule) {
            self.pools[known].catch_up(&self.spaces, &self.changes);
            return known;
        }
        if self.pools.len() == KEPT_POOLS {
            self.pools.remove(0);
        }
        self.pools.push(Pool::new(rule, &self.spaces, self.changes.len()));
        self.pools.len() - 1
    }

    /// The position and the domain of each eligible node that the rule permits, by position.
    pub fn domains(&self, rule: &Rule) -> Vec<(usize, usize)> {
        let members = Pool::new(rule, &self.spaces, 0).members.into_iter().enumerate();
        let eligible = members.filter(|(at, _)| self.spaces[*at].eligible);
        eligible.filter_map(|(at, member)| Some((at, member?.0))).collect()
    }

    /// Slots on nodes that are not eligible count too, so leave out those that are about to move.
    pub fn load<'a>(
        &mut self,
        spec: &Arc<ServiceSpec>,
        slots: impl IntoIterator<Item = &'a Assignment>,
    ) -> Load {
        let rule = Rule::of(spec);
        let pool = self.pool(&rule);
        let pool = &self.pools[pool];
        let mut domains = vec![DomainLoad::default(); pool.domains.len()];
        let mut on_node = BTreeMap::new();
        for at in slots.into_iter().filter_map(|slot| self.position(slot.node)) {
            *on_node.entry(at).or_default() += 1;
            if let Some((domain, _)) = pool.members[at] {
                domains[domain].slots += 1;
            }
        }
        Load {
            spec: spec.clone(),
            rule,
            need: spec.run.reserve,
            on_node,
            domains,
            searched_at: self.freed,
        }
    }

    /// Claims room for one more slot. Of the eligible nodes that are permitted and have room, it
    /// takes the one with, in this order: the fewest slots of the service in its `spread` domain,
    /// the fewest on the node, no removal ahead, the smallest share of its capacity claimed, the
    /// fewest replicas, the first name.
    pub fn place(&mut self, load: &mut Load) -> Result<NodeId, Shortage> {
        let need = load.need;
        let (domain, at) =
            self.best(load, need).ok_or_else(|| self.shortage_for(&load.spec, &load.rule, need))?;
        *load.on_node.entry(at).or_default() += 1;
        load.domains[domain].slots += 1;
        let node = self.spaces[at].node.id;
        self.claim(node, Claim::one(need));
        self.nat.add(&load.spec, node);
        Ok(node)
    }

    fn best(&mut self, load: &mut Load, need: Resources) -> Option<(usize, usize)> {
        let pool = self.pool(&load.rule);
        let Load { spec, on_node, domains, searched_at, .. } = load;
        if std::mem::replace(searched_at, self.freed) != self.freed {
            for domain in domains.iter_mut() {
                *domain = DomainLoad { slots: domain.slots, ..DomainLoad::default() };
            }
        }
        let is_cut_off =
            |it: &Space| !self.nat.is_empty() && self.nat.out_of_reach(spec, it.node.id).is_some();
        let slots_on = |at: usize| {
            let suits = self.spaces[at].fits(need) && !is_cut_off(&self.spaces[at]);
            suits.then(|| on_node.get(&at).copied().unwrap_or(0))
        };
        // A try that finds no node marks at least one domain as full.
        for _ in 0..domains.len() {
            let fewest =
                domains.iter().filter(|domain| !domain.is_full).map(|domain| domain.slots).min()?;
            let tied = domains.iter_mut().zip(&self.pools[pool].domains).enumerate();
            let tied = tied.filter(|(_, (domain, _))| domain.slots == fewest && !domain.is_full);
            let found = tied.filter_map(|(number, (domain, ranking))| {
                Some((domain.best(ranking, slots_on)?, number))
            });
            if let Some(((_, (_, at)), domain)) = found.min() {
                return Some((domain, at));
            }
        }
        None
    }
}

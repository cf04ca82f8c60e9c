//! Evens the fleet out with as few moves as it can, in this order of need:
//!
//! 1. slots leave nodes that are cordoned, or that their service no longer permits;
//! 2. each service is spread evenly over its domains, then over its nodes;
//! 3. nodes are filled evenly, as far as that costs no service its spread.
//!
//! Every move lowers one of these measures and raises none before it, so the search ends, and a
//! second one finds nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use shared::api::plan::Move;
use shared::base::ids::Slot;
use shared::base::units::Resources;
use shared::spec::service::Count;
use state::fleet::{Claim, Fleet};
use state::observed::Observed;
use state::records::{Admission, Assignment, Service};

use super::{Evacuation, Evacuee, Turns, evacuate, move_of};
use crate::placement::{Room, Rule, share};

/// Over all services. The search ends by itself long before; this keeps a fault from stalling it.
const MOST_SWEEPS: usize = 100_000;

#[derive(Default)]
pub struct Rebalancing {
    /// With the held moves of persistent services.
    pub outcome: Evacuation,
    /// Whether another plan, after this one, would find more to move.
    pub has_more: bool,
    /// Those that an operation is changing, and that are left alone.
    pub busy: Vec<Arc<Service>>,
}

/// One service's slots, by the positions of their nodes.
struct Spread {
    service: Arc<Service>,
    /// Only those on eligible nodes that it permits.
    slots_on: BTreeMap<usize, Vec<Slot>>,
    /// The eligible nodes that it permits, with their domains.
    candidates: Arc<[(usize, usize)]>,
    in_domain: Vec<usize>,
}

struct Balancer<'a> {
    fleet: &'a Fleet,
    /// What a plan may count on: room that a move frees is not free until its handover has ended.
    room: Room,
    /// What each node will hold afterwards.
    after: Vec<Claim>,
    spreads: Vec<Spread>,
    /// By the number of the service: where each slot that moves is going.
    moves: BTreeMap<(usize, Slot), usize>,
    limit: usize,
}

pub fn rebalance(fleet: &Fleet, observed: &Observed, max_moves: Option<u32>) -> Rebalancing {
    let fixed =
        fleet.services().filter(|service| service.count != Count::Global && !service.leaving);
    let (busy, services): (Vec<_>, Vec<_>) =
        fixed.cloned().partition(|service| fleet.operation_on_service(service.name()).is_some());
    let limit = max_moves.map_or(usize::MAX, |most| most as usize);

    // Slots on lost nodes are not a plan's to move.
    let misplaced = |service: &Service, slot: &Assignment| {
        let node = fleet.node(slot.node).filter(|_| !observed.node(slot.node).lost);
        node.is_some_and(|node| node.admission != Admission::Open || !service.permits(node))
    };
    let (mut allowance, mut has_more, mut evacuees, mut staying) =
        (limit, false, Vec::new(), Vec::new());
    for mut evacuee in services.iter().filter_map(|s| Evacuee::of(s, |slot| misplaced(s, slot))) {
        if evacuee.service.can_move() {
            has_more |= evacuee.slots.len() > allowance;
            evacuee.slots.truncate(allowance);
            allowance -= evacuee.slots.len();
            evacuees.push(evacuee);
        } else {
            staying.extend(evacuee.slots.iter().map(|slot| (evacuee.service.clone(), *slot)));
        }
    }
    let mut room = Room::new(fleet, observed);
    let before: Vec<_> = room.spaces().iter().map(|space| space.claimed).collect();
    let Evacuation { moves: forced, stuck } = evacuate(fleet, &mut room, &evacuees, Turns::BySize);

    let mut balancer = Balancer::new(fleet, room, before, &services, limit);
    for moved in forced {
        let number = services.partition_point(|service| *service.name() < moved.service);
        let ends = [Some(moved.from_id), moved.to_id].map(|node| balancer.room.position(node?));
        if let [Some(from), Some(to)] = ends {
            balancer.shift(number, moved.slot, from, to);
        }
    }
    balancer.run();
    let mut moves = balancer.planned();
    staying.extend(balancer.staying());
    moves.extend(
        staying.iter().map(|(service, slot)| move_of(fleet, &balancer.room, service, *slot, None)),
    );
    moves.sort_by(|a, b| (&a.service, a.slot).cmp(&(&b.service, b.slot)));
    has_more |= balancer.would_find_more();
    Rebalancing { outcome: Evacuation { moves, stuck }, has_more, busy }
}

impl Spread {
    fn on(&self, at: usize) -> usize {
        self.slots_on.get(&at).map_or(0, Vec::len)
    }

    fn domain_of(&self, at: usize) -> Option<usize> {
        let found = self.candidates.binary_search_by_key(&at, |(at, _)| *at).ok()?;
        Some(self.candidates[found].1)
    }

    fn add(&mut self, slot: Slot, at: usize) {
        if let Some(domain) = self.domain_of(at) {
            self.in_domain[domain] += 1;
            self.slots_on.entry(at).or_default().push(slot);
        }
    }

    fn remove(&mut self, slot: Slot, at: usize) {
        if let (Some(domain), Some(slots)) = (self.domain_of(at), self.slots_on.get_mut(&at)) {
            self.in_domain[domain] -= 1;
            slots.retain(|other| *other != slot);
        }
    }

    /// What a move does for the domains, then for the nodes. Above zero, it evens them.
    fn gain(
        &self,
        (from, from_domain): (usize, usize),
        (to, to_domain): (usize, usize),
    ) -> (isize, isize) {
        let gain = |from: usize, to: usize| from as isize - to as isize - 1;
        let domains = gain(self.in_domain[from_domain], self.in_domain[to_domain]);
        (if from_domain == to_domain { 0 } else { domains }, gain(self.on(from), self.on(to)))
    }
}

impl<'a> Balancer<'a> {
    fn new(
        fleet: &'a Fleet,
        room: Room,
        after: Vec<Claim>,
        services: &[Arc<Service>],
        limit: usize,
    ) -> Self {
        let mut spreads: Vec<Spread> = Vec::new();
        for service in services {
            let rule = &Rule::of(&service.spec);
            let twin = spreads.iter().rev().find(|other| Rule::of(&other.service.spec) == *rule);
            let candidates =
                twin.map_or_else(|| room.domains(rule).into(), |twin| twin.candidates.clone());
            let domain_count = twin.map_or_else(
                || candidates.iter().map(|(_, domain)| domain + 1).max().unwrap_or(0),
                |twin| twin.in_domain.len(),
            );
            let mut spread = Spread {
                service: service.clone(),
                slots_on: BTreeMap::new(),
                candidates,
                in_domain: vec![0; domain_count],
            };
            for slot in &service.slots {
                if let Some(at) = room.position(slot.node) {
                    spread.add(slot.slot, at);
                }
            }
            spreads.push(spread);
        }
        Self { fleet, room, after, spreads, moves: BTreeMap::new(), limit }
    }

    fn fullness(&self, at: usize, claim: Claim) -> (u64, usize) {
        (share(claim.resources, self.room.spaces()[at].node.host.capacity), claim.replicas)
    }

    fn need(&self, number: usize) -> Resources {
        self.spreads[number].service.spec.run.reserve
    }

    fn run(&mut self) {
        for _ in 0..MOST_SWEEPS {
            let mut changed = false;
            for number in self.movable() {
                while self.spread_move(number).is_some_and(|(from, to)| self.take(number, from, to))
                {
                    changed = true;
                }
            }
            if !changed && !self.even_nodes() {
                return;
            }
        }
    }

    fn movable(&self) -> Vec<usize> {
        (0..self.spreads.len()).filter(|number| self.spreads[*number].service.can_move()).collect()
    }

    /// From the heaviest node of one domain to the lightest of another or the same, for most gain.
    fn spread_move(&self, number: usize) -> Option<(usize, usize)> {
        let (spread, need) = (&self.spreads[number], self.need(number));
        let weight = |at: usize| (spread.on(at), self.fullness(at, self.after[at]));
        let mut heaviest = BTreeMap::new();
        for (&at, _) in spread.slots_on.iter().filter(|(_, slots)| !slots.is_empty()) {
            let source = (weight(at), Reverse(at));
            let known = heaviest.entry(spread.domain_of(at)?).or_insert(source);
            *known = source.max(*known);
        }
        if spread.in_domain.len() == 1 && heaviest.values().all(|((slots, _), _)| *slots <= 1) {
            return None;
        }
        let mut lightest = vec![None; spread.in_domain.len()];
        for &(at, domain) in
            spread.candidates.iter().filter(|(at, _)| self.room.spaces()[*at].fits(need))
        {
            let destination = (weight(at), at);
            lightest[domain] =
                Some(lightest[domain].map_or(destination, |known| destination.min(known)));
        }
        let pairs = heaviest.iter().flat_map(|(&from_domain, &source @ (_, Reverse(from)))| {
            lightest.iter().enumerate().filter_map(move |(to_domain, destination)| {
                let destination @ (_, to) = (*destination)?;
                Some((
                    spread.gain((from, from_domain), (to, to_domain)),
                    source,
                    Reverse(destination),
                ))
            })
        });
        let (_, (_, Reverse(from)), Reverse((_, to))) =
            pairs.filter(|(gain, ..)| *gain > (0, 0)).max()?;
        Some((from, to))
    }

    /// Takes from the fullest node each time. Returns whether it moved anything.
    fn even_nodes(&mut self) -> bool {
        let mut services_by_node = vec![Vec::new(); self.after.len()];
        for number in self.movable() {
            for at in self.spreads[number].slots_on.keys() {
                services_by_node[*at].push(number);
            }
        }
        let rank = |this: &Self, at: usize| (this.fullness(at, this.after[at]), Reverse(at));
        let eligible = (0..self.after.len()).filter(|at| self.room.spaces()[*at].eligible);
        let mut nodes: Vec<_> = eligible.collect();
        nodes.sort_by_key(|at| (self.fullness(*at, self.after[*at]), *at));
        let mut sources: std::collections::BinaryHeap<_> =
            nodes.iter().map(|at| rank(self, *at)).collect();
        let mut fewest = nodes.iter().map(|at| self.after[*at].replicas).min().unwrap_or(0);
        let mut moved = false;
        while let Some((_, Reverse(from))) = sources.pop() {
            let options = services_by_node[from].iter().filter_map(|number| {
                Some((self.levelling_move(*number, from, &nodes, fewest)?, *number))
            });
            if options.min().is_some_and(|((_, to), number)| self.take(number, from, to)) {
                moved = true;
                nodes.sort_by_key(|at| (self.fullness(*at, self.after[*at]), *at));
                fewest = nodes.iter().map(|at| self.after[*at].replicas).min().unwrap_or(0);
                sources.push(rank(self, from));
            }
        }
        moved
    }

    /// Where a slot could go so that both nodes end up emptier than its own is now, with the
    /// fullness of the fuller one. A replica that reserves nothing is judged by counts alone.
    fn levelling_move(
        &self,
        number: usize,
        from: usize,
        emptiest_first: &[usize],
        fewest: usize,
    ) -> Option<((u64, usize), usize)> {
        let (spread, need) = (&self.spreads[number], self.need(number));
        let source = (from, spread.domain_of(from).filter(|_| spread.on(from) > 0)?);
        let (now, left) = (
            self.fullness(from, self.after[from]),
            self.fullness(from, self.after[from] - Claim::one(need)),
        );
        let filled = |to: usize| self.fullness(to, self.after[to] + Claim::one(need));
        let acceptable = |to: &usize| {
            let keeps_spread = |domain| spread.gain(source, (*to, domain)) >= (0, 0);
            self.room.spaces()[*to].fits(need) && spread.domain_of(*to).is_some_and(keeps_spread)
        };
        let nodes = emptiest_first.iter().copied();
        let to = if need == Resources::default() && fewest + 1 < now.1 {
            nodes
                .filter(|to| filled(*to).1 < now.1)
                .filter(acceptable)
                .min_by_key(|to| filled(*to).1)?
        } else if left.0 < now.0 {
            let emptier = nodes.take_while(|to| self.fullness(*to, self.after[*to]).0 < now.0);
            emptier.filter(|to| filled(*to).0 < now.0).find(acceptable)?
        } else {
            return None;
        };
        Some((left.max(filled(to)), to))
    }

    /// Moves one of the service's slots, if the limit allows. One that moves anyway costs nothing.
    fn take(&mut self, number: usize, from: usize, to: usize) -> bool {
        let is_new = |slot: &Slot| !self.moves.contains_key(&(number, *slot));
        let slots = self.spreads[number].slots_on.get(&from).into_iter().flatten();
        let Some((is_new, slot)) = slots.map(|slot| (is_new(slot), *slot)).min() else {
            return false;
        };
        if is_new && self.moves.len() >= self.limit {
            return false;
        }
        let [source, destination] = [from, to].map(|at| self.room.spaces()[at].node.id);
        let claim = Claim::one(self.need(number));
        if !is_new {
            self.room.release(source, claim);
        }
        if self.spreads[number].service.home_of(slot) != Some(destination) {
            self.room.claim(destination, claim);
        }
        self.shift(number, slot, from, to);
        true
    }

    fn shift(&mut self, number: usize, slot: Slot, from: usize, to: usize) {
        let claim = Claim::one(self.need(number));
        self.after[from] = self.after[from] - claim;
        self.after[to] = self.after[to] + claim;
        let spread = &mut self.spreads[number];
        spread.remove(slot, from);
        spread.add(slot, to);
        if spread.service.home_of(slot) == Some(self.room.spaces()[to].node.id) {
            self.moves.remove(&(number, slot));
        } else {
            self.moves.insert((number, slot), to);
        }
    }

    fn planned(&self) -> Vec<Move> {
        let planned = |(&(number, slot), &to): (&(usize, Slot), &usize)| {
            let service = &self.spreads[number].service;
            let from = Assignment { slot, node: service.home_of(slot)? };
            Some(move_of(
                self.fleet,
                &self.room,
                service,
                from,
                Some(self.room.spaces()[to].node.id),
            ))
        };
        self.moves.iter().filter_map(planned).collect()
    }

    /// The slots that would move to spread a persistent service.
    fn staying(&mut self) -> Vec<(Arc<Service>, Assignment)> {
        let mut staying = Vec::new();
        for number in 0..self.spreads.len() {
            while !self.spreads[number].service.can_move()
                && let Some((from, to)) = self.spread_move(number)
            {
                let spread = &mut self.spreads[number];
                let slot = spread.slots_on[&from][0];
                spread.remove(slot, from);
                spread.add(slot, to);
                let node = self.room.spaces()[from].node.id;
                if spread.service.home_of(slot) == Some(node) {
                    staying.push((spread.service.clone(), Assignment { slot, node }));
                }
            }
        }
        staying
    }

    /// With no limit, and with the room that the moves so far will have freed.
    fn would_find_more(mut self) -> bool {
        for (at, after) in self.after.iter().enumerate() {
            let space = &self.room.spaces()[at];
            self.room.release(space.node.id, space.claimed - *after);
        }
        self.limit = usize::MAX;
        self.movable().into_iter().any(|number| self.spread_move(number).is_some())
            || self.even_nodes()
    }
}

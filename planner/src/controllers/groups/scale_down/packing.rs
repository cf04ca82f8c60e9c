//! A throw-away copy of the fleet, from which nodes are taken one after another.
//!
//! Unlike placement, it fills the nodes that are likeliest to stay, so that most slots move once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::api::plan::Destination;
use shared::api::upkeep::VerdictCode;
use shared::base::ids::{GroupName, NodeId};
use shared::base::units::Resources;
use shared::spec::service::Count;
use state::fleet::Fleet;
use state::records::Service;

use super::NodeVerdict;
use crate::placement::{self, Room, Space, share};

/// How many of the first nodes with room a slot chooses from.
const CHOICES: usize = 12;

/// The number of a service in `movables`, and the place of a slot among its slots.
type Item = (usize, usize);

pub(super) struct Bin {
    pub free: Resources,
    pub is_open: bool,
    capacity: Resources,
    group: usize,
    free_ports: usize,
    /// What its global replicas need in order to be replaced, which they can be nowhere else.
    floor: Resources,
    /// In order.
    items: Vec<Item>,
}

/// A service whose slots can move.
pub(super) struct Movable {
    pub service: Arc<Service>,
    pub need: Resources,
    pub rule: usize,
    /// For each slot, its node's position.
    pub homes: Vec<usize>,
    /// For one that is spread: its slots in each domain.
    in_domain: Vec<usize>,
}

pub(super) struct PackingRule {
    rule: placement::Rule,
    /// By position, for each node that it permits.
    domains: Vec<Option<usize>>,
    pub permitted: Vec<usize>,
}

/// The open nodes of one group, together.
#[derive(Default)]
struct Totals {
    name: GroupName,
    free: Resources,
    capacity: Resources,
    headroom: u64,
}

pub(super) struct Packing<'a> {
    room: &'a Room,
    pub bins: Vec<Bin>,
    pub movables: Vec<Movable>,
    pub rules: Vec<PackingRule>,
    groups: Vec<Totals>,
    /// Destinations, likeliest to stay first.
    order: Vec<usize>,
    /// What every slot needs at least.
    least: Resources,
    /// Each move since the last [`Self::keep`], with where the slot was.
    journal: Vec<(Item, usize)>,
}

/// Whether replacing one of its replicas takes room for two.
pub(super) fn surges(service: &Service) -> bool {
    !service.spec.run.persistent && service.spec.update.unavailable == 0
}

impl PackingRule {
    fn new(rule: &placement::Rule, room: &Room) -> Self {
        let placement = &rule.placement;
        let mut numbers = BTreeMap::new();
        let domain = |space: &'_ Space| {
            let value =
                placement.spread.as_ref().and_then(|key| space.node.grant.labels.get(key)).cloned();
            let next = numbers.len();
            space.is_permitted(rule).then(|| *numbers.entry(value).or_insert(next))
        };
        let domains: Vec<_> = room.spaces().iter().map(domain).collect();
        let permitted = (0..domains.len()).filter(|at| domains[*at].is_some()).collect();
        Self { rule: rule.clone(), domains, permitted }
    }
}

impl<'a> Packing<'a> {
    pub fn new(fleet: &Fleet, room: &'a Room, is_destination: impl Fn(NodeId) -> bool) -> Self {
        let (mut groups, mut numbers, mut bins) =
            (Vec::<Totals>::new(), BTreeMap::new(), Vec::new());
        for space in room.spaces() {
            let (node, name) = (&space.node, &space.node.grant.group);
            let group = *numbers.entry(name).or_insert_with(|| {
                let headroom = fleet.group_spec(name).scale_down.map_or(0, |rule| rule.headroom.0);
                groups.push(Totals { name: name.clone(), headroom, ..Totals::default() });
                groups.len() - 1
            });
            let free_ports =
                node.host.port_range.ports().len().saturating_sub(space.claimed.replicas + 1);
            bins.push(Bin {
                free: space.free(),
                is_open: false,
                capacity: node.host.capacity,
                group,
                free_ports,
                floor: Resources::default(),
                items: Vec::new(),
            });
        }
        let mut packing = Self {
            room,
            bins,
            movables: Vec::new(),
            rules: Vec::new(),
            groups,
            order: Vec::new(),
            least: Resources::default(),
            journal: Vec::new(),
        };
        for (at, space) in room.spaces().iter().enumerate() {
            packing.set_open(at, space.eligible && is_destination(space.node.id));
        }
        for service in fleet.services() {
            packing.add(service);
        }
        packing.least = packing
            .movables
            .iter()
            .map(|movable| movable.need)
            .reduce(Resources::min)
            .unwrap_or_default();
        packing
    }

    fn add(&mut self, service: &Arc<Service>) {
        let wanted = placement::Rule::of(&service.spec);
        let (need, placement) = (service.spec.run.reserve, &service.spec.placement);
        // A slot on a removed node has no position, and nothing to move.
        let homes =
            service.slots.iter().map(|slot| self.room.position(slot.node).unwrap_or(usize::MAX));
        let homes: Vec<_> = homes.collect();
        if !service.moves_in_a_drain() {
            for at in
                homes.into_iter().filter(|_| service.count == Count::Global && surges(service))
            {
                if let Some(bin) = self.bins.get_mut(at) {
                    bin.floor = bin.floor.max(need);
                }
            }
            return;
        }
        let rule = self.rules.iter().position(|known| known.rule == wanted).unwrap_or_else(|| {
            self.rules.push(PackingRule::new(&wanted, self.room));
            self.rules.len() - 1
        });
        let (domains, mut in_domain) = (&self.rules[rule].domains, Vec::new());
        for (index, &at) in homes.iter().enumerate().filter(|(_, at)| **at != usize::MAX) {
            self.bins[at].items.push((self.movables.len(), index));
            if let Some(domain) = domains[at].filter(|_| placement.spread.is_some()) {
                *count_of(&mut in_domain, domain) += 1;
            }
        }
        self.movables.push(Movable { service: service.clone(), need, rule, homes, in_domain });
    }

    pub fn prefer(&mut self, order: Vec<usize>) {
        self.order = order;
        self.keep();
    }

    pub fn set_open(&mut self, at: usize, is_open: bool) {
        let bin = &mut self.bins[at];
        let totals = &mut self.groups[bin.group];
        if std::mem::replace(&mut bin.is_open, is_open) != is_open {
            (totals.free, totals.capacity) = if is_open {
                (totals.free + bin.free, totals.capacity + bin.capacity)
            } else {
                (totals.free - bin.free, totals.capacity - bin.capacity)
            };
        }
    }

    /// The services of the slots that would have to leave it.
    pub fn services_on(&self, at: usize) -> impl Iterator<Item = &Arc<Service>> {
        self.bins[at].items.iter().map(|(movable, _)| &self.movables[*movable].service)
    }

    fn shift(&mut self, item @ (movable, index): Item, to: usize) -> usize {
        let movable = &mut self.movables[movable];
        let (from, need) = (std::mem::replace(&mut movable.homes[index], to), movable.need);
        for (at, arrives) in [(from, false), (to, true)] {
            let bin = &mut self.bins[at];
            let change = |free: Resources| if arrives { free - need } else { free + need };
            match bin.items.binary_search(&item) {
                Ok(place) => drop(bin.items.remove(place)),
                Err(place) => bin.items.insert(place, item),
            }
            // A closed node's room is as it was, in case it opens again.
            if bin.is_open {
                bin.free = change(bin.free);
                bin.free_ports = if arrives { bin.free_ports - 1 } else { bin.free_ports + 1 };
                self.groups[bin.group].free = change(self.groups[bin.group].free);
            }
            if let Some(domain) =
                self.rules[movable.rule].domains[at].filter(|_| !movable.in_domain.is_empty())
            {
                let count = count_of(&mut movable.in_domain, domain);
                *count = if arrives { *count + 1 } else { *count - 1 };
            }
        }
        from
    }

    fn fits(&self, movable: &Movable, at: usize) -> bool {
        let bin = &self.bins[at];
        bin.is_open
            && (movable.need + bin.floor).fits_in(bin.free)
            && bin.free_ports > 0
            && self.rules[movable.rule].domains[at].is_some()
    }

    /// A spread slot stays in its domain if it can, and never leaves its service in fewer domains.
    fn destination(
        &self,
        (number, index): Item,
        packs_tightly: bool,
    ) -> Result<usize, VerdictCode> {
        let movable = &self.movables[number];
        let domains = &self.rules[movable.rule].domains;
        let choose = |suits: &dyn Fn(usize) -> bool| {
            let fitting =
                self.order.iter().copied().filter(|at| self.fits(movable, *at) && suits(*at));

            let siblings = |at: &usize| {
                let items = &self.bins[*at].items;
                items[items.partition_point(|item| item.0 < number)..]
                    .iter()
                    .take_while(|item| item.0 == number)
                    .count()
            };
            if packs_tightly {
                return fitting.max_by_key(|at| share(movable.need, self.bins[*at].free));
            }
            let mut fewest: Option<(usize, usize)> = None;
            for (count, at) in fitting.take(CHOICES).map(|at| (siblings(&at), at)) {
                if count == 0 {
                    return Some(at);
                }
                fewest = fewest.filter(|(least, _)| *least <= count).or(Some((count, at)));
            }
            fewest.map(|(_, at)| at)
        };
        let Some(own) = domains[movable.homes[index]].filter(|_| !movable.in_domain.is_empty())
        else {
            return choose(&|_| true).ok_or(VerdictCode::NoPlaceToMove);
        };
        let slots_in = |domain: Option<usize>| {
            domain.and_then(|domain| movable.in_domain.get(domain).copied()).unwrap_or(0)
        };
        choose(&|at| domains[at] == Some(own))
            .or_else(|| choose(&|at| movable.in_domain[own] > 1 || slots_in(domains[at]) == 0))
            .ok_or_else(|| {
                choose(&|_| true)
                    .map_or(VerdictCode::NoPlaceToMove, |_| VerdictCode::WouldNarrowSpread)
            })
    }

    /// Moves every slot off a closed node, largest first, or none. A pinned one goes as it is told.
    pub fn evacuate(&mut self, at: usize, pinned: &[Destination]) -> Result<(), NodeVerdict> {
        let mut items = self.bins[at].items.clone();
        items.sort_by_key(|(movable, _)| {
            Reverse((self.movables[*movable].need.memory, self.movables[*movable].need.cpu))
        });
        let mut attempt = |packs_tightly| -> Result<(), (Item, VerdictCode)> {
            for &item in &items {
                let to = self
                    .pin_of(item, pinned)
                    .map_or_else(|| self.destination(item, packs_tightly), Ok);
                let to = to.map_err(|code| (item, code)).inspect_err(|_| self.undo())?;
                let from = self.shift(item, to);
                self.journal.push((item, from));
            }
            Ok(())
        };
        // If even the first has no place, packing the rest otherwise cannot help.
        let packed = attempt(false)
            .or_else(|failure| if failure.0 == items[0] { Err(failure) } else { attempt(true) });
        packed.map_err(|((movable, index), code)| {
            let service = &self.movables[movable].service;
            let (name, slot) = (service.name(), service.slots[index].slot);
            NodeVerdict::new(
                code,
                match code {
                    VerdictCode::WouldNarrowSpread => {
                        format!("without it, {name} would be spread less widely")
                    }
                    _ => format!("no node that stays would have room for {name}/{slot}"),
                },
            )
        })
    }

    fn pin_of(&self, (movable, index): Item, pinned: &[Destination]) -> Option<usize> {
        let movable = &self.movables[movable];
        let is_its = |pin: &&Destination| {
            (&pin.service, pin.slot) == (movable.service.name(), movable.service.slots[index].slot)
        };
        self.room.position(pinned.iter().find(is_its)?.node).filter(|at| self.fits(movable, *at))
    }

    /// A group that has lost room since the last [`Self::keep`], and now has less than it is to keep.
    pub fn short_of_headroom(&self, removed: usize) -> Option<&GroupName> {
        let filled =
            self.journal.iter().map(|((movable, index), _)| self.movables[*movable].homes[*index]);
        let groups: BTreeSet<_> = filled.chain([removed]).map(|at| self.bins[at].group).collect();
        let is_short = |totals: &&Totals| {
            totals.headroom > 0
                && share(totals.capacity - totals.free, totals.capacity) + totals.headroom
                    > 1_000_000
        };
        groups
            .into_iter()
            .map(|group| &self.groups[group])
            .find(is_short)
            .map(|totals| &totals.name)
    }

    pub fn undo(&mut self) {
        while let Some((item, from)) = self.journal.pop() {
            self.shift(item, from);
        }
    }

    pub fn keep(&mut self) {
        self.journal.clear();
        self.order.retain(|at| self.bins[*at].is_open && self.least.fits_in(self.bins[*at].free));
    }

    /// Where each slot that has moved ends up, by the node that it is on now.
    pub fn moves_from(&self, nodes: &BTreeSet<NodeId>) -> BTreeMap<NodeId, Vec<Destination>> {
        let mut moves = BTreeMap::<_, Vec<_>>::new();
        for Movable { service, homes, .. } in &self.movables {
            for (slot, at) in
                service.slots.iter().zip(homes).filter(|(slot, _)| nodes.contains(&slot.node))
            {
                let node = self.room.spaces()[*at].node.id;
                moves.entry(slot.node).or_default().push(Destination {
                    service: service.name().clone(),
                    slot: slot.slot,
                    node,
                });
            }
        }
        moves
    }
}

fn count_of(counts: &mut Vec<usize>, domain: usize) -> &mut usize {
    if counts.len() <= domain {
        counts.resize(domain + 1, 0);
    }
    &mut counts[domain]
}

//! Whether every service could still be deployed with no replica stopped first.

use std::collections::BTreeSet;

use shared::base::ids::ServiceName;
use shared::base::units::Resources;

use super::packing::{Movable, Packing, surges};

/// The services of one placement rule, and bounds that hold for them all.
#[derive(Default)]
struct Class {
    movables: Vec<usize>,
    largest: Resources,
    most_slots: usize,
}

/// By the number of the rule.
pub(super) struct SurgeCheck(Vec<Class>);

impl SurgeCheck {
    /// A service that lacks the room already is not a removal's fault, and is left out.
    pub fn new(packing: &Packing) -> Self {
        let mut classes: Vec<_> = packing.rules.iter().map(|_| Class::default()).collect();
        for (number, movable) in packing.movables.iter().enumerate() {
            if surges(&movable.service)
                && movable.need != Resources::default()
                && can_surge(packing, movable, 1)
            {
                let class = &mut classes[movable.rule];
                class.movables.push(number);
                class.largest = class.largest.max(movable.need);
                class.most_slots = class.most_slots.max(movable.homes.len());
            }
        }
        Self(classes)
    }

    pub fn starved<'a>(&self, packing: &'a Packing) -> Option<&'a ServiceName> {
        let in_doubt =
            self.0.iter().enumerate().filter(|(rule, class)| {
                !has_spots(packing, *rule, class.largest, class.most_slots)
            });
        let mut movables = in_doubt
            .flat_map(|(_, class)| &class.movables)
            .map(|number| &packing.movables[*number]);
        movables
            .find(|movable| {
                !can_surge(packing, movable, movable.service.spec.update.surge as usize)
            })
            .map(|movable| movable.service.name())
    }
}

/// It needs room for `surge` new replicas, and for one from each node that cannot replace its own.
fn can_surge(packing: &Packing, movable: &Movable, surge: usize) -> bool {
    let is_full =
        |at: &&usize| packing.bins.get(**at).is_some_and(|bin| !movable.need.fits_in(bin.free));
    let full_nodes = movable.homes.iter().filter(is_full).collect::<BTreeSet<_>>().len();
    has_spots(packing, movable.rule, movable.need, full_nodes.max(surge.min(movable.homes.len())))
}

fn has_spots(packing: &Packing, rule: usize, need: Resources, mut wanted: usize) -> bool {
    let times = |free: u64, need: u64| free.checked_div(need).unwrap_or(u64::MAX);
    let mut bins = packing.rules[rule]
        .permitted
        .iter()
        .map(|at| &packing.bins[*at])
        .filter(|bin| bin.is_open && need.fits_in(bin.free));
    while wanted > 0 {
        let Some(bin) = bins.next() else { return false };
        let spots = times(bin.free.cpu.0, need.cpu.0).min(times(bin.free.memory.0, need.memory.0));
        wanted = wanted.saturating_sub(spots.try_into().unwrap_or(usize::MAX));
    }
    true
}

//! A working copy of the room on every node, which one plan fills.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use shared::ids::NodeId;
use shared::units::Resources;
use shared::wire::node::NodeRole;

use super::{Assignment, Claim};
use crate::fleet::{Fleet, Lifecycle, Node};
use crate::observed::Observed;

/// Whether a replica may be added to the node. One that is there already may always stay.
pub fn is_eligible(node: &Node, observed: &Observed) -> bool {
    node.has_role(NodeRole::Worker)
        && node.lifecycle == Lifecycle::Ready
        && !observed.node(node.id).lost
}

struct Space<'a> {
    node: &'a Node,
    eligible: bool,
    claimed: Claim,
    /// Kept free so that replicas can be replaced in place.
    headroom: Resources,
    /// Held by replicas that this plan moves away or shrinks.
    vacating: Resources,
}

impl Space<'_> {
    fn free(&self) -> Resources {
        self.node.host.capacity - self.claimed.resources
    }

    fn fits(&self, claim: Claim) -> bool {
        // One port always stays free for a handover.
        let ports = self.node.host.port_range.ports().len();
        claim.resources.fits_in(self.free() - self.headroom)
            && (claim.replicas == 0 || self.claimed.replicas + claim.replicas < ports)
    }

    /// Millionths of its scarcer resource that are claimed, then its replica count.
    fn fullness(&self) -> (u64, usize) {
        let share =
            |used: u64, all: u64| (u128::from(used) * 1_000_000 / u128::from(all.max(1))) as u64;
        let (used, all) = (self.claimed.resources, self.node.host.capacity);
        (
            share(used.cpu.0, all.cpu.0).max(share(used.memory.0, all.memory.0)),
            self.claimed.replicas,
        )
    }
}

/// How many slots one service has on each node.
#[derive(Default)]
pub struct Load {
    on_node: BTreeMap<NodeId, usize>,
    /// No node with room has fewer, so a search can stop at the first that has this many.
    floor: usize,
}

impl Load {
    pub fn of(slots: &[Assignment]) -> Self {
        let mut load = Self::default();
        slots.iter().for_each(|slot| *load.on_node.entry(slot.node).or_default() += 1);
        load
    }

    pub fn leave(&mut self, node: NodeId) {
        self.on_node.entry(node).and_modify(|count| *count = count.saturating_sub(1));
        self.floor = 0;
    }
}

pub struct Room<'a> {
    /// In order of name.
    spaces: Vec<Space<'a>>,
    position: BTreeMap<NodeId, usize>,
    /// Eligible nodes, emptiest first.
    ranking: BTreeSet<((u64, usize), usize)>,
}

impl<'a> Room<'a> {
    pub fn new(fleet: &'a Fleet, observed: &Observed) -> Self {
        let space = |node: &'a std::sync::Arc<Node>| Space {
            node,
            eligible: is_eligible(node, observed),
            claimed: fleet.claims().on(node.id),
            headroom: Resources::default(),
            vacating: Resources::default(),
        };
        let mut spaces: Vec<_> = fleet.nodes().map(space).collect();
        spaces.sort_by(|a, b| a.node.name.cmp(&b.node.name));
        let numbered = || spaces.iter().enumerate();
        let position = numbered().map(|(at, space)| (space.node.id, at)).collect();
        let eligible = numbered().filter(|(_, space)| space.eligible);
        let ranking = eligible.map(|(at, space)| (space.fullness(), at)).collect();
        Self { spaces, position, ranking }
    }

    /// In order of name.
    pub fn eligible(&self) -> Vec<NodeId> {
        self.spaces.iter().filter(|space| space.eligible).map(|space| space.node.id).collect()
    }

    fn space(&self, node: NodeId) -> Option<&Space<'a>> {
        self.position.get(&node).map(|at| &self.spaces[*at])
    }

    fn update(&mut self, node: NodeId, change: impl FnOnce(&mut Space)) {
        let Some(&at) = self.position.get(&node) else { return };
        let space = &mut self.spaces[at];
        self.ranking.remove(&(space.fullness(), at));
        change(space);
        if space.eligible {
            self.ranking.insert((space.fullness(), at));
        }
    }

    pub fn claim(&mut self, node: NodeId, claim: Claim) {
        self.update(node, |space| space.claimed = space.claimed + claim);
    }

    pub fn release(&mut self, node: NodeId, claim: Claim) {
        self.update(node, |space| space.claimed = space.claimed - claim);
    }

    pub fn vacate(&mut self, node: NodeId, resources: Resources) {
        self.update(node, |space| space.vacating = space.vacating + resources);
    }

    pub fn claim_on(&mut self, node: NodeId, need: Resources) -> Result<(), Shortage> {
        if !self.space(node).is_some_and(|space| space.fits(Claim::one(need))) {
            return Err(self.shortage_on(node, need));
        }
        self.claim(node, Claim::one(need));
        Ok(())
    }

    /// Takes room for a replica to grow by `growth` where it is, with `overlap` more for as long as
    /// both revisions run.
    ///
    /// Only the overlap may count on room that the plan frees. What stays for good never does, so
    /// no order of execution can leave two replicas each waiting for the other's room.
    pub fn grow(
        &mut self,
        node: NodeId,
        growth: Resources,
        overlap: Resources,
    ) -> Result<(), Shortage> {
        let growth = Claim { resources: growth, replicas: 0 };
        let headroom = self.space(node).and_then(|space| {
            let headroom = space.headroom.max(overlap - space.vacating);
            (growth.resources + headroom).fits_in(space.free()).then_some(headroom)
        });
        let headroom =
            headroom.ok_or_else(|| self.shortage_on(node, growth.resources + overlap))?;
        self.update(node, |space| space.headroom = headroom);
        self.claim(node, growth);
        Ok(())
    }

    /// Claims room on the best node: the fewest slots of this service, then the smallest share of
    /// its capacity claimed, then the fewest replicas, then the first name.
    pub fn place(
        &mut self,
        load: &mut Load,
        need: Resources,
        not: Option<NodeId>,
    ) -> Result<NodeId, Shortage> {
        let mut best: Option<(usize, NodeId)> = None;
        for space in self.ranking.iter().map(|(_, at)| &self.spaces[*at]) {
            let node = space.node.id;
            if Some(node) == not || !space.fits(Claim::one(need)) {
                continue;
            }
            let slots = load.on_node.get(&node).copied().unwrap_or(0);
            if best.is_none_or(|(fewest, _)| slots < fewest) {
                best = Some((slots, node));
            }
            if slots <= load.floor {
                break;
            }
        }
        let (slots, node) = best.ok_or_else(|| self.shortage(need))?;
        load.floor = slots;
        load.on_node.insert(node, slots + 1);
        self.claim(node, Claim::one(need));
        Ok(node)
    }

    fn shortage(&self, need: Resources) -> Shortage {
        let eligible = || self.spaces.iter().filter(|space| space.eligible);
        let free = |space: &Space| space.free() - space.headroom;
        let most = eligible().map(free).reduce(Resources::max);
        match most {
            None => Shortage::NoEligibleNode,
            Some(_) if eligible().any(|space| need.fits_in(free(space))) => Shortage::Ports,
            Some(most) => Shortage::Resources { need, free: most, on: None },
        }
    }

    fn shortage_on(&self, node: NodeId, need: Resources) -> Shortage {
        let Some(space) = self.space(node) else { return Shortage::NoEligibleNode };
        let free = space.free() - space.headroom;
        if need.fits_in(free) {
            return Shortage::Ports;
        }
        Shortage::Resources { need, free, on: Some(space.node.name.to_string()) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shortage {
    NoEligibleNode,
    Ports,
    /// `free` is that of the named node, or else the most that any has of each resource.
    Resources {
        need: Resources,
        free: Resources,
        on: Option<String>,
    },
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (need, free, on) = match self {
            Self::NoEligibleNode => return f.write_str("no worker node is ready to take it"),
            Self::Ports => return f.write_str("it needs a port, and all are given out"),
            Self::Resources { need, free, on } => (need, free, on),
        };
        let describe = |amount: &Resources| {
            let (cpu, memory) =
                (format!("{} cpu", amount.cpu), format!("{} of memory", amount.memory));
            match (need.cpu > free.cpu, need.memory > free.memory) {
                (true, false) => cpu,
                (false, true) => memory,
                _ => format!("{cpu} and {memory}"),
            }
        };
        write!(f, "it needs {}, and ", describe(need))?;
        match on {
            Some(node) => write!(f, "{node} has {} free", describe(free)),
            None if need.fits_in(*free) => f.write_str("no node has both free"),
            None => write!(f, "no node has more than {} free", describe(free)),
        }
    }
}

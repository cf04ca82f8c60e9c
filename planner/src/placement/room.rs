//! A working copy of the room on every node, which one plan fills.

use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::Resources;
use shared::spec::service::ServiceSpec;
use shared::wire::node::{NodeReport, NodeRole};
use state::fleet::nat::NatSites;
use state::fleet::{Claim, Fleet};
use state::observed::Observed;
use state::records::{Admission, Lifecycle, Node, RemovalPhase};

use super::pool::Pool;
use super::{Rule, Shortage};

/// Whether a replica may be added to the node. One that is there already may always stay.
pub fn is_eligible(node: &Node, observed: &Observed) -> bool {
    node.has_role(NodeRole::Worker)
        && matches!(node.lifecycle, Lifecycle::Ready | Lifecycle::Expected)
        && node.admission == Admission::Open
        && observed.node(node.id).answers()
        && observed.node(node.id).manual().is_none()
        && (node.mesh.is_none()
            || observed.node(node.id).report().is_none_or(|it| it.host.mesh_problem.is_none()))
}

/// Millionths of the scarcer resource.
pub fn share(used: Resources, all: Resources) -> u64 {
    let share = |used: u64, all: u64| (used as f64 * 1e6 / all.max(1) as f64) as u64;
    share(used.cpu.0, all.cpu.0).max(share(used.memory.0, all.memory.0))
}

/// The share of a node that is claimed, then its replica count. An avoided node is fuller than any other.
pub(super) type Fullness = (u64, usize);

pub struct Space {
    pub node: Arc<Node>,
    pub eligible: bool,
    pub claimed: Claim,
    /// Copied from the node, since following 5,000 pointers again and again takes longer than the rest.
    capacity: Resources,
    port_count: usize,
    is_worker: bool,
    report: Option<Arc<NodeReport>>,
    /// It is unneeded or detached, so what is put on it will have to move.
    is_avoided: bool,
    /// Kept free so that replicas can be replaced in place.
    pub headroom: Resources,
    /// Held by replicas that this plan moves away or shrinks.
    vacating: Resources,
}

impl Space {
    pub fn free(&self) -> Resources {
        self.capacity - self.claimed.resources - self.headroom
    }

    /// Whether it has room for one more replica. One port always stays free for a handover.
    pub fn fits(&self, need: Resources) -> bool {
        need.fits_in(self.free()) && self.claimed.replicas + 1 < self.port_count
    }

    pub(super) fn fullness(&self) -> Fullness {
        let share = share(self.claimed.resources, self.capacity);
        (share.saturating_add(u64::from(self.is_avoided) << 32), self.claimed.replicas)
    }

    fn is_wanted_by(&self, Rule { placement, .. }: &Rule) -> bool {
        self.is_worker
            && (!placement.is_constrained()
                || placement.permits(&self.node.name, &self.node.grant.labels))
    }

    fn lack(&self, rule: &Rule) -> Option<String> {
        rule.needs.lack_in(&self.report.as_ref().filter(|_| rule.needs != Default::default())?.host)
    }

    pub fn is_permitted(&self, rule: &Rule) -> bool {
        self.is_wanted_by(rule) && self.lack(rule).is_none()
    }
}

pub struct Room {
    /// In order of name.
    pub(super) spaces: Vec<Space>,
    /// In order of id.
    positions: Vec<(NodeId, usize)>,
    /// The position of each change so far, with which a pool catches up when it is next used.
    pub(super) changes: Vec<usize>,
    pub(super) pools: Vec<Pool>,
    /// How often an eligible node has gained room.
    pub(super) freed: usize,
    pub(super) nat: NatSites,
}

impl Room {
    pub fn new(fleet: &Fleet, observed: &Observed) -> Self {
        let mut positions = Vec::new();
        let space = |node: &Arc<Node>| Space {
            node: node.clone(),
            eligible: is_eligible(node, observed),
            claimed: fleet.claims().on(node.id),
            capacity: node.host.capacity,
            port_count: node.host.port_range.ports().len(),
            is_worker: node.has_role(NodeRole::Worker),
            report: observed.node(node.id).report().cloned(),
            is_avoided: fleet.upkeep(node.id).is_some_and(|upkeep| {
                let shrinks = || {
                    fleet.group_spec(&upkeep.group).scale_down.is_some_and(|rule| !rule.recommend)
                };
                upkeep.phase() == Some(RemovalPhase::Detached)
                    || (upkeep.unneeded_since.is_some() && shrinks())
            }),
            headroom: Resources::default(),
            vacating: Resources::default(),
        };
        let nodes =
            fleet.nodes_by_name().inspect(|node| positions.push((node.id, positions.len())));
        let spaces: Vec<_> = nodes.map(space).collect();
        positions.sort_unstable_by_key(|(id, _)| *id);
        let nat = NatSites::of(fleet, |node| observed.node(node).lost);
        Self { spaces, positions, changes: Vec::new(), pools: Vec::new(), freed: 0, nat }
    }

    /// In order of name.
    pub fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    /// The nodes to which the rule lets a replica be added, in order of name.
    pub fn candidates<'a>(&'a self, rule: &'a Rule) -> impl Iterator<Item = &'a Space> {
        self.spaces.iter().filter(|space| space.eligible && space.is_permitted(rule))
    }

    pub fn position(&self, node: NodeId) -> Option<usize> {
        let found = self.positions.binary_search_by_key(&node, |(id, _)| *id).ok()?;
        Some(self.positions[found].1)
    }

    pub fn space(&self, node: NodeId) -> Option<&Space> {
        self.position(node).map(|at| &self.spaces[at])
    }

    fn update(&mut self, node: NodeId, change: impl FnOnce(&mut Space)) {
        if let Some(at) = self.position(node) {
            change(&mut self.spaces[at]);
            self.changes.push(at);
        }
    }

    /// Nothing more is placed on it.
    pub fn close(&mut self, node: NodeId) {
        self.update(node, |space| space.eligible = false);
    }

    pub fn claim(&mut self, node: NodeId, claim: Claim) {
        self.update(node, |space| space.claimed = space.claimed + claim);
    }

    pub fn release(&mut self, node: NodeId, claim: Claim) {
        self.update(node, |space| space.claimed = space.claimed - claim);
        self.freed += usize::from(self.space(node).is_some_and(|space| space.eligible));
    }

    pub fn vacate(&mut self, node: NodeId, resources: Resources) {
        self.update(node, |space| space.vacating = space.vacating + resources);
    }

    /// By position.
    pub fn claimed_and_vacating(&self) -> Vec<(Resources, Resources)> {
        self.spaces.iter().map(|it| (it.claimed.resources, it.vacating)).collect()
    }

    /// Takes back whatever has been freed since then, and returns it.
    pub fn withhold(&mut self, earlier: &[(Resources, Resources)]) -> Vec<(NodeId, Claim)> {
        let mut withheld = Vec::new();
        for (space, (claimed, vacating)) in self.spaces.iter_mut().zip(earlier) {
            space.vacating = *vacating;
            let resources = *claimed - space.claimed.resources;
            withheld.extend(
                (resources != Resources::default())
                    .then_some((space.node.id, Claim { resources, replicas: 0 })),
            );
        }
        for (node, claim) in &withheld {
            self.claim(*node, *claim);
        }
        withheld
    }

    pub fn claim_on(&mut self, node: NodeId, need: Resources) -> Result<(), Shortage> {
        if !self.space(node).is_some_and(|space| space.fits(need)) {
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
        let headroom = self.space(node).and_then(|space| {
            let headroom = space.headroom.max(overlap - space.vacating);
            (growth + headroom)
                .fits_in(space.node.host.capacity - space.claimed.resources)
                .then_some(headroom)
        });
        let headroom = headroom.ok_or_else(|| self.shortage_on(node, growth + overlap))?;
        self.update(node, |space| space.headroom = headroom);
        self.claim(node, Claim { resources: growth, replicas: 0 });
        Ok(())
    }

    /// Lets the room that has been kept for replacing in place be given out, but for `earlier`.
    pub fn limit_headroom(&mut self, node: NodeId, earlier: Resources) {
        self.update(node, |space| space.headroom = earlier);
        self.freed += 1;
    }

    /// Why NAT keeps the service off the node, if it does.
    pub fn nat_obstacle(&self, spec: &ServiceSpec, node: NodeId) -> Option<Shortage> {
        let other = &self.space(self.nat.out_of_reach(spec, node)?)?.node.name;
        let lack = format!("is behind NAT, and so is {other}, which it would have to reach");
        Some(Shortage::Unable { node: self.space(node)?.node.name.clone(), lack })
    }

    /// For a service that has found no node.
    pub fn shortage_for(&self, spec: &ServiceSpec, rule: &Rule, need: Resources) -> Shortage {
        let mut fitting = self.candidates(rule).filter(|it| it.fits(need));
        let obstacle = fitting.find_map(|it| self.nat_obstacle(spec, it.node.id));
        obstacle.unwrap_or_else(|| self.shortage(rule, need))
    }

    pub fn shortage(&self, rule: &Rule, need: Resources) -> Shortage {
        let unable = || {
            self.spaces
                .iter()
                .filter(|it| it.eligible && it.is_wanted_by(rule))
                .find_map(|it| Some((it, it.lack(rule)?)))
        };
        match self.candidates(rule).map(Space::free).reduce(Resources::max) {
            None if let Some((space, lack)) = unable() => {
                Shortage::Unable { node: space.node.name.clone(), lack }
            }
            None if rule.placement.is_constrained() => Shortage::NotPermitted {
                constraints: rule.placement.constraints(),
                exists: self.spaces.iter().any(|space| space.is_permitted(rule)),
            },
            None => Shortage::NoEligibleNode,
            Some(_) if self.candidates(rule).any(|space| need.fits_in(space.free())) => {
                Shortage::Ports
            }
            Some(most) => Shortage::Resources { need, free: most, on: None },
        }
    }

    fn shortage_on(&self, node: NodeId, need: Resources) -> Shortage {
        let Some(space) = self.space(node) else { return Shortage::NoEligibleNode };
        if need.fits_in(space.free()) {
            return Shortage::Ports;
        }
        Shortage::Resources { need, free: space.free(), on: Some(space.node.name.to_string()) }
    }
}

//! Which nodes are worth simulating, and what must be left whichever of them go.

use std::collections::BTreeMap;

use shared::api::upkeep::VerdictCode;
use shared::base::ids::{GroupName, NodeId, ServiceName};
use shared::base::units::Resources;
use shared::spec::group::{ScaleDown, Share};
use shared::spec::service::Count;
use state::fleet::Fleet;
use state::records::{Admission, Duty, Lifecycle, Node};

use super::packing::Packing;
use super::{Input, NodeVerdict, ScaleDownDecision};
use crate::controllers::standbys;
use crate::placement::exemption::{Exemption, exemption, fleet_trouble};
use crate::placement::{Room, share};

pub(super) struct Candidate<'a> {
    pub node: &'a Node,
    /// Its position in the room.
    pub at: usize,
    pub rule: ScaleDown,
    pub utilisation: Share,
    /// It has no slot that would have to move.
    pub is_empty: bool,
    pub is_lost: bool,
}

/// The reserved share of its scarcer resource. Measured use plays no part.
pub fn utilisation(fleet: &Fleet, node: &Node) -> Share {
    let discounts =
        fleet.group_spec(&node.grant.group).scale_down.is_some_and(|rule| rule.discount_global);
    let services = discounts
        .then(|| fleet.claims().services_on(node.id))
        .into_iter()
        .flatten()
        .filter_map(|name| fleet.service(name));
    let global = services.filter(|service| service.count == Count::Global);
    let discount = global.fold(Resources::default(), |sum, service| sum + service.spec.run.reserve);
    Share(share(fleet.claims().on(node.id).resources - discount, node.host.capacity - discount))
}

/// Gives every node its utilisation, and every node but the candidates its verdict.
pub(super) fn screen<'a>(
    input: &Input,
    room: &'a Room,
    packing: &Packing,
    decision: &mut ScaleDownDecision,
) -> Vec<Candidate<'a>> {
    let trouble = fleet_trouble(input.fleet, input.observed);
    let mut candidates = Vec::new();
    for (at, space) in room.spaces().iter().enumerate() {
        let (node, utilisation) = (&*space.node, utilisation(input.fleet, &space.node));
        decision.utilisation.insert(node.id, utilisation);
        match candidate(input, packing, node, at, utilisation, trouble.as_deref()) {
            Ok(candidate) => candidates.push(candidate),
            Err(verdict) => drop(decision.verdicts.insert(node.id, verdict)),
        }
    }
    candidates
}

fn candidate<'a>(
    input: &Input,
    packing: &Packing,
    node: &'a Node,
    at: usize,
    utilisation: Share,
    trouble: Option<&str>,
) -> Result<Candidate<'a>, NodeVerdict> {
    let Input { fleet, observed, now, .. } = *input;
    let refuse = |code, detail: &dyn std::fmt::Display| Err(NodeVerdict::new(code, detail));
    let (view, group, upkeep) = (observed.node(node.id), &node.grant.group, fleet.upkeep_of(node));
    if input.deletions.deletion_of(node.id).is_some() {
        return refuse(VerdictCode::BeingDeleted, &"it is being deleted");
    } else if node.lifecycle != Lifecycle::Ready {
        return refuse(VerdictCode::NotReady, &"it has yet to join");
    } else if let Some(exemption) = exemption(fleet, observed, node) {
        return refuse(exemption.code(), &exemption);
    }
    let Some(rule) =
        fleet.group_spec(group).scale_down.filter(|_| input.candidates.contains(&node.id))
    else {
        return refuse(
            VerdictCode::ScaleDownIsOff,
            &format_args!("group {group} has no `scale_down`"),
        );
    };
    if let Some(why) = trouble {
        refuse(VerdictCode::FleetIsUnhealthy, &why)
    } else if upkeep.removal.is_some() || upkeep.request.is_some() {
        refuse(VerdictCode::GroupIsChanging, &"it is being recycled or rebooted")
    } else if let Some(failure) = upkeep.last_failure.as_ref().filter(|it| it.applies_at(now)) {
        refuse(
            VerdictCode::BackingOff,
            &format_args!("its last removal failed: {}", failure.reason),
        )
    } else if view.lost && rule.lost_after.is_none() {
        refuse(VerdictCode::NotReady, &"it is lost, and `scale_down.lost_after` is false")
    } else if !view.lost && !view.answers() {
        refuse(VerdictCode::NotReady, &"it is silent")
    } else if !view.lost && node.admission != Admission::Open {
        refuse(VerdictCode::Cordoned, &"an operator has cordoned it")
    } else if !view.lost && utilisation > rule.below {
        refuse(
            VerdictCode::NotUnderutilised,
            &format_args!("more than {} of it is reserved", rule.below),
        )
    } else if let Some(slot) =
        standbys::slot_that_needs(fleet, observed, node.id).filter(|_| !view.lost)
    {
        refuse(
            VerdictCode::HoldsData,
            &format_args!("{slot} would be short of nodes for its `standby`"),
        )
    } else if let Some(service) = packing
        .services_on(at)
        .find(|service| !view.lost && service.spec.run.reserve == Resources::default())
    {
        refuse(
            VerdictCode::ReservesNothing,
            &format_args!(
                "{} reserves no `cpu` or `memory`, so what it needs is not known",
                service.name()
            ),
        )
    } else {
        Ok(Candidate {
            node,
            at,
            rule,
            utilisation,
            is_empty: view.lost || packing.services_on(at).next().is_none(),
            is_lost: view.lost,
        })
    }
}

/// What is left in service: of each group, of the edges, and of each global service that is routed.
pub(super) struct Remainder<'a> {
    groups: BTreeMap<&'a GroupName, u32>,
    edges: usize,
    global: BTreeMap<&'a ServiceName, usize>,
}

impl<'a> Remainder<'a> {
    pub fn new(input: &Input<'a>) -> Self {
        let fleet = input.fleet;
        let stays = |id: NodeId| {
            let is_open = fleet.node(id).is_some_and(|node| {
                node.lifecycle == Lifecycle::Ready && node.admission == Admission::Open
            });
            is_open
                && input.observed.node(id).answers()
                && fleet.upkeep(id).is_none_or(|upkeep| upkeep.removal.is_none())
        };
        let mut groups = BTreeMap::new();
        for node in fleet.nodes().filter(|node| stays(node.id)) {
            *groups.entry(&node.grant.group).or_default() += 1;
        }
        let global = fleet.global_services().filter(|service| fleet.is_proxied(service));
        Self {
            groups,
            edges: fleet
                .edges()
                .filter(|edge| stays(edge.id) && edge.duty == Duty::InService)
                .count(),
            global: global
                .map(|service| {
                    (service.name(), service.slots.iter().filter(|slot| stays(slot.node)).count())
                })
                .collect(),
        }
    }

    fn is_serving_edge(input: &Input, node: &Node) -> bool {
        node.duty == Duty::InService && input.fleet.edges().any(|edge| edge.id == node.id)
    }

    pub fn objection(
        &self,
        input: &Input,
        Candidate { node, .. }: &Candidate,
    ) -> Option<NodeVerdict> {
        let group = &node.grant.group;
        let min = crate::placement::exemption::minimum(input.fleet, input.observed, group);
        if self.groups.get(group).is_none_or(|size| *size <= min) {
            Some(NodeVerdict::new(
                VerdictCode::GroupAtMinimum,
                format_args!(
                    "group {group} must keep {}",
                    shared::base::text::counted(min as usize, "healthy node")
                ),
            ))
        } else if self.edges <= 1 && Self::is_serving_edge(input, node) {
            Some(NodeVerdict::new(VerdictCode::LastEdge, Exemption::LastEdge))
        } else {
            let is_last =
                |name: &&ServiceName| self.global.get(*name).is_some_and(|count| *count <= 1);
            let last = input.fleet.claims().services_on(node.id).find(is_last)?;
            Some(NodeVerdict::new(
                VerdictCode::LastReplica,
                format_args!("it would be the last node to run {last}"),
            ))
        }
    }

    pub fn count_out(&mut self, input: &Input, Candidate { node, .. }: &Candidate) {
        if let Some(size) = self.groups.get_mut(&node.grant.group) {
            *size -= 1;
        }
        self.edges -= usize::from(Self::is_serving_edge(input, node));
        for name in input.fleet.claims().services_on(node.id) {
            if let Some(count) = self.global.get_mut(name) {
                *count -= 1;
            }
        }
    }
}

//! What is never deleted, and when nothing is.

use std::fmt;

use shared::api::status::VolumeState;
use shared::api::upkeep::{Reason, VerdictCode};
use shared::base::ids::{GroupName, ServiceName};
use shared::spec::volume::{SlotId, VolumeId};
use shared::wire::node::COORDINATOR_PROGRAM;
use shared::wire::provider::InstanceState;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Duty, Node, NodeUpkeep, Volume};

use crate::leadership::can_spare;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Exemption {
    NoProvider(GroupName),
    NoInstance,
    Protected,
    Manual,
    LastEdge,
    SilentEdge,
    Runs(String),
    Volume(VolumeId),
    Persistent(ServiceName),
    Standby(SlotId),
}

impl Exemption {
    pub fn code(&self) -> VerdictCode {
        match self {
            Self::NoProvider(_) => VerdictCode::NoProvider,
            Self::NoInstance => VerdictCode::NoInstance,
            Self::Protected | Self::Manual => VerdictCode::Protected,
            Self::LastEdge => VerdictCode::LastEdge,
            Self::SilentEdge => VerdictCode::SilentEdge,
            Self::Runs(_) => VerdictCode::RunsControlPlane,
            Self::Volume(_) | Self::Persistent(_) | Self::Standby(_) => VerdictCode::HoldsData,
        }
    }

    pub fn is_last_edge(fleet: &Fleet, observed: &Observed, node: &Node) -> bool {
        let serves = |edge: &Node| edge.duty == Duty::InService && observed.node(edge.id).answers();
        fleet.edges().any(|edge| edge.id == node.id)
            && !fleet.edges().any(|edge| edge.id != node.id && serves(edge))
    }
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoProvider(group) => write!(f, "group {group} has no provider"),
            Self::NoInstance => f.write_str(
                "its group's provider lists no attached instance with its name or address",
            ),
            Self::Protected => f.write_str("it is protected"),
            Self::Manual => f.write_str("it is in manual mode"),
            Self::LastEdge => f.write_str("it is the last edge in service"),
            Self::SilentEdge => f.write_str("it is a lost edge, and may still be serving"),
            Self::Runs(program) => {
                write!(f, "its host runs {}", shared::base::text::printable(program))
            }
            Self::Volume(id) => write!(f, "it holds the volume {id}"),
            Self::Standby(slot) => write!(f, "it has a standby of {slot}, whose own node is lost"),
            Self::Persistent(service) => {
                write!(f, "it has a slot of {service}, which is persistent")
            }
        }
    }
}

/// The part of a control plane that must not go with the node.
fn vital_program(
    fleet: &Fleet,
    observed: &Observed,
    node: &Node,
    upkeep: &NodeUpkeep,
    is_requested: bool,
) -> Option<String> {
    let is_coordinator = observed.coordinator == Some(node.host_ip())
        || observed.coordinators.iter().any(|it| it.is_hosted_by(node));
    let is_spared = || is_requested && can_spare(fleet, &observed.coordinators, node);
    let reported = upkeep.vital_programs.iter().map(String::as_str);
    let mut programs = reported.chain(is_coordinator.then_some(COORDINATOR_PROGRAM));
    programs.find(|program| *program != COORDINATOR_PROGRAM || !is_spared()).map(String::from)
}

/// One of a slot that has a standby moves, and what it leaves behind goes once that is covered.
fn leaves_in_a_drain(fleet: &Fleet, volume: &Volume) -> bool {
    let is_used = matches!(fleet.volume_state(volume), VolumeState::InUse | VolumeState::Purging);
    fleet.service(&volume.id.service).is_some_and(|it| it.has_standby())
        && (is_used || fleet.standby_seeded_by(volume).is_some())
}

pub fn exemption(fleet: &Fleet, observed: &Observed, node: &Node) -> Option<Exemption> {
    let request = fleet.upkeep(node.id).and_then(|upkeep| upkeep.request);
    exemption_given(fleet, observed, node, request.is_some_and(|it| it.reason == Reason::Requested))
}

/// Nothing replaces a coordinator, so only a person's request takes one away.
pub fn exemption_given(
    fleet: &Fleet,
    observed: &Observed,
    node: &Node,
    is_requested: bool,
) -> Option<Exemption> {
    let (view, upkeep) = (observed.node(node.id), fleet.upkeep(node.id));
    let Some(group) = observed.groups.get(&node.grant.group) else {
        return Some(Exemption::NoProvider(node.grant.group.clone()));
    };
    let Some((upkeep, instance)) =
        upkeep.and_then(|upkeep| Some((upkeep, upkeep.instance.as_ref()?)))
    else {
        return Some(Exemption::NoInstance);
    };
    // An instance that someone else has detached is theirs.
    let is_foreign = upkeep.removal.is_none()
        && !upkeep.was_detached
        && group
            .instance(instance)
            .is_some_and(|instance| instance.state != InstanceState::Attached);
    let mut services = fleet.claims().services_on(node.id).filter_map(|name| fleet.service(name));

    if upkeep.protected {
        Some(Exemption::Protected)
    } else if view.manual().is_some() {
        Some(Exemption::Manual)
    } else if is_foreign {
        Some(Exemption::NoInstance)
    } else if Exemption::is_last_edge(fleet, observed, node) {
        Some(Exemption::LastEdge)
    } else if view.lost && fleet.edges().any(|edge| edge.id == node.id) {
        Some(Exemption::SilentEdge)
    } else if let Some(program) = vital_program(fleet, observed, node, upkeep, is_requested) {
        Some(Exemption::Runs(program))
    } else if let Some(volume) =
        fleet.volumes_on(node.id).find(|it| view.lost || !leaves_in_a_drain(fleet, it))
    {
        Some(Exemption::Volume(volume.id.clone()))
    } else if let Some(slot) = observed.orphaned_standby(fleet, node.id) {
        Some(Exemption::Standby(slot.clone()))
    } else if let Some(volume) =
        view.report().and_then(|it| it.host.image_volumes.iter().find(|it| it.problem.is_some()))
    {
        Some(Exemption::Volume(volume.kept_as.clone()))
    } else {
        services
            .find(|service| service.is_tied() && (view.lost || !service.has_standby()))
            .map(|service| Exemption::Persistent(service.name().clone()))
    }
}

/// Why no removal or reboot begins: with so much wrong, what looks spare may not be.
pub fn fleet_trouble(fleet: &Fleet, observed: &Observed) -> Option<String> {
    let silent = fleet.members().filter(|node| !observed.node(node.id).answers()).count();
    let brake =
        observed.brake.cause().map(|cause| format!("the brake is engaged, because {cause}"));
    brake.or_else(|| {
        let all = fleet.members().count();
        (silent > 3 && 100 * silent > 45 * all)
            .then(|| format!("{silent} of {all} nodes are silent"))
    })
}

/// The larger of its table's and its provider's.
pub fn minimum(fleet: &Fleet, observed: &Observed, group: &GroupName) -> u32 {
    let providers = observed.groups.get(group).and_then(|view| view.inventory.as_ref()?.min);
    fleet.group_spec(group).min.max(providers.unwrap_or(0))
}

//! Whether the fleet would survive the loss of some nodes.

use std::collections::BTreeSet;

use shared::api::explanation::{LossForecast, ServiceLoss};
use shared::base::ids::NodeId;
use shared::spec::placement::NodeSelector;
use shared::spec::service::Count;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;
use state::observed::brake::Brake;
use state::records::{Assignment, Duty, Service};

use super::{Evacuee, Turns, evacuate};
use crate::placement::Room;

fn select(fleet: &Fleet, selectors: &[NodeSelector]) -> Result<BTreeSet<NodeId>, Problem> {
    let mut chosen = BTreeSet::new();
    for selector in selectors {
        match selector {
            NodeSelector::Named(name) => drop(chosen.insert(fleet.existing_node(name)?.id)),
            NodeSelector::Labelled(key, value) => {
                let mut nodes = fleet
                    .members()
                    .filter(|node| node.grant.labels.get(key) == Some(value))
                    .peekable();
                if nodes.peek().is_none() {
                    return Err(Problem::new(
                        ProblemCode::NotFound,
                        format_args!("no node has the label {selector}"),
                    ));
                }
                chosen.extend(nodes.map(|node| node.id));
            }
        }
    }
    Ok(chosen)
}

pub fn forecast_loss(
    fleet: &Fleet,
    observed: &Observed,
    selectors: &[NodeSelector],
) -> Result<LossForecast, Problem> {
    let lost = select(fleet, selectors)?;
    let is_gone = |node: NodeId| lost.contains(&node) || observed.is_absent(fleet, node);
    let counted: Vec<_> = fleet.members().filter(|node| !observed.brake.waives(node.id)).collect();
    let silent =
        counted.iter().filter(|node| lost.contains(&node.id) || !observed.node(node.id).answers());
    let brake_engages = Brake::would_engage(silent.count(), counted.len());

    let names: BTreeSet<_> = lost.iter().flat_map(|node| fleet.services_on(*node)).collect();
    let runs =
        |service: &Service, slot: &Assignment| !observed.is_dormant(fleet, service, slot.node);
    let mut hit: Vec<_> = (names.into_iter().filter_map(|name| fleet.service(name)))
        .filter_map(|service| {
            Evacuee::of(service, |slot| is_gone(slot.node) && runs(service, slot))
        })
        .collect();
    let loss = |Evacuee { service, slots }: &Evacuee| ServiceLoss {
        name: service.name().clone(),
        lost_count: slots.len(),
        remaining_count: service.slots.iter().filter(|slot| runs(service, slot)).count()
            - slots.len(),
        stuck_slots: slots.iter().map(|slot| slot.slot).filter(|_| service.is_tied()).collect(),
    };
    let mut services: Vec<_> = hit.iter().map(loss).collect();

    let (mut reasons, mut warnings) = judge_services(fleet, &hit, &services);
    hit.retain(|evacuee| evacuee.service.can_move());
    let mut room = Room::new(fleet, observed);
    for node in &lost {
        room.close(*node);
    }
    let outcome = evacuate(fleet, &mut room, &hit, Turns::ByService);
    for (service, slot, shortage) in &outcome.stuck {
        let Ok(at) = services.binary_search_by(|loss| loss.name.cmp(service.name())) else {
            continue;
        };
        if services[at].stuck_slots.is_empty() {
            reasons.push(format!("no room for {}/{}: {shortage}", service.name(), slot.slot));
        }
        services[at].stuck_slots.push(slot.slot);
    }
    if brake_engages && !outcome.moves.is_empty() {
        reasons.push("the brake would hold every move until `tidewall resume`".into());
    }

    let edges = fleet.edges().filter(|edge| edge.duty == Duty::InService);
    let remaining_proxies: Vec<_> =
        edges.filter(|edge| !is_gone(edge.id)).map(|edge| edge.name.clone()).collect();
    if remaining_proxies.is_empty() && fleet.services().any(|service| service.has_backend()) {
        reasons.push("no proxy would be left in service".into());
    }
    for edge in fleet.edges().filter(|edge| lost.contains(&edge.id)) {
        warnings.push(format!(
            "no routed replica could be stopped until {} is back or removed",
            edge.name
        ));
    }
    let nodes = fleet.nodes_by_name().filter(|node| lost.contains(&node.id));
    Ok(LossForecast {
        nodes: nodes.map(|node| node.name.clone()).collect(),
        survives: reasons.is_empty(),
        brake_engages,
        reasons,
        services,
        moves: outcome.moves,
        remaining_proxies,
        warnings,
    })
}

/// The reasons and the warnings that no move could take away.
fn judge_services(
    fleet: &Fleet,
    hit: &[Evacuee],
    services: &[ServiceLoss],
) -> (Vec<String>, Vec<String>) {
    let (mut reasons, mut warnings) = (Vec::new(), Vec::new());
    for (Evacuee { service, slots }, loss) in hit.iter().zip(services) {
        let name = service.name();
        if service.is_tied() {
            let waits = |slot: &Assignment| {
                format!(
                    "{name}/{} is persistent, and would wait for {} to return",
                    slot.slot,
                    fleet.node_name(slot.node)
                )
            };
            reasons.extend(slots.iter().map(waits));
        } else if loss.remaining_count == 0 && service.count == Count::Global {
            reasons.push(format!("{name} is global, and would have no node left"));
        } else if loss.remaining_count == 0 {
            warnings
                .push(format!("{name} would lose every replica, and be down until one has moved"));
        }
    }
    (reasons, warnings)
}

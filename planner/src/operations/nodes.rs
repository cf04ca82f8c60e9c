//! Changes to a node's own record: `cordon`, `uncordon`, `label` and `rm`. Each is made at once, and
//! then only waits.

use std::collections::BTreeMap;

use shared::api::plan::{BlockerCode, Impact, Intent, Mode};
use shared::api::status::Failure;
use shared::base::ids::NodeName;
use shared::base::text::{counted, joined};
use shared::spec::placement::{Label, MAX_LABELS};
use shared::spec::service::Count;
use shared::wire::Problem;
use state::fleet::bad_request;
use state::records::{Admission, Assignment, Duty, Lifecycle, Node, Operation, Phase};

use super::{Kind, runner};
use crate::placement::movement::{Evacuee, Turns, evacuate};
use crate::placement::{Room, cover};
use crate::proposal::Proposer;
use crate::proposal::advice::Adviser;
use crate::proposal::drafts::{Draft, NodeDraft};
use crate::proposal::moves::moved;
use crate::step::Step;

pub(super) struct Nodes;

impl Kind for Nodes {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::end_unfinished(step, operation, failure);
    }

    /// Global services start or stop there.
    fn watches_its_nodes(&self, operation: &Operation) -> bool {
        matches!(operation.mode, Mode::Uncordon | Mode::Label)
    }
}

fn edit_nodes(
    proposer: &mut Proposer,
    names: &[NodeName],
    edit: impl Fn(&mut Node),
) -> Result<(), Problem> {
    for old in proposer.fleet.existing_nodes(names)? {
        let mut new = Node::clone(old);
        edit(&mut new);
        if new != **old || !proposer.is_free(old) {
            proposer.drafts.nodes.push(NodeDraft::new(old, Some(new)));
        }
    }
    Ok(())
}

pub(super) fn cordon(proposer: &mut Proposer, names: &[NodeName]) -> Result<(), Problem> {
    edit_nodes(proposer, names, |node| node.admission = node.admission.max(Admission::Cordoned))?;
    for service in proposer.services_on() {
        let staying =
            service.slots.iter().filter(|slot| proposer.drafts.admission_of(slot.node).is_some());
        let running = staying
            .filter(|slot| !proposer.observed.is_dormant(proposer.fleet, service, slot.node));
        proposer.impacts.extend(running.map(|slot| Impact {
            service: service.name().clone(),
            slot: slot.slot,
            node: proposer.fleet.node_name(slot.node),
            node_id: slot.node,
        }));
    }
    proposer.list_bystanders(proposer.services_on());
    Ok(())
}

pub(super) fn uncordon(proposer: &mut Proposer, names: &[NodeName]) -> Result<(), Problem> {
    edit_nodes(proposer, names, |node| node.admission = Admission::Open)?;
    fit_global_services(proposer);
    proposer.list_bystanders(proposer.services_on());
    Ok(())
}

pub(super) fn label(
    proposer: &mut Proposer,
    names: &[NodeName],
    labels: &BTreeMap<Label, Option<Label>>,
) -> Result<(), Problem> {
    proposer.drafts.rules.may_change_any_node = true;
    edit_nodes(proposer, names, |node| {
        for (key, value) in labels {
            match value {
                Some(value) => node.grant.labels.insert(key.clone(), value.clone()),
                None => node.grant.labels.remove(key),
            };
        }
    })?;
    let services = proposer.services_on();
    for node in proposer.drafts.nodes.iter().filter_map(|draft| draft.new.as_ref()) {
        if node.grant.labels.len() > MAX_LABELS {
            return Err(bad_request(format_args!(
                "{} would be over the limit of {MAX_LABELS} labels",
                node.name
            )));
        }
        let misplaced = services.iter().filter(|service| {
            service.count != Count::Global
                && !service.permits(node)
                && service.slots.iter().any(|slot| slot.node == node.id)
        });
        proposer.warnings.extend(misplaced.map(|service| {
            let remedy = if service.can_move() {
                "until `tidewall rebalance`"
            } else {
                "since it is persistent"
            };
            format!(
                "{} will no longer permit {}, and stays there {remedy}",
                service.name(),
                node.name
            )
        }));
    }
    fit_global_services(proposer);
    Ok(())
}

/// Gives them a slot on each changed node that is open to them, and none on one that they forbid.
fn fit_global_services(proposer: &mut Proposer) {
    let (fleet, observed) = (proposer.fleet, proposer.observed);
    let nodes: Vec<_> =
        proposer.drafts.nodes.iter().filter_map(|draft| draft.new.as_ref()).collect();
    let mut room = Room::new(fleet, observed);
    for service in fleet.services().filter(|service| service.count == Count::Global) {
        let mut draft = Draft::moving(service);
        draft
            .new
            .slots
            .retain(|slot| nodes.iter().all(|node| node.id != slot.node || service.permits(node)));
        for node in &nodes {
            let shortage = cover(fleet, observed, &mut room, &mut draft.new, node).err();
            proposer.warnings.extend(
                shortage.map(|why| format!("no room for global service {}: {why}", service.name())),
            );
        }
        proposer.drafts.bystanders.extend(Some(draft).filter(Draft::changes_anything));
    }
}

pub(super) fn remove(
    proposer: &mut Proposer,
    names: &[NodeName],
    force: bool,
) -> Result<(), Problem> {
    proposer.drafts.rules.may_change_any_node = true;
    let fleet = proposer.fleet;
    let (nodes, mut room) = (fleet.existing_nodes(names)?, Room::new(fleet, proposer.observed));
    for node in &nodes {
        room.close(node.id);
        check_removal(proposer, node, force);
        proposer.drafts.nodes.push(NodeDraft::new(node, None));
    }
    let is_removed = |slot: &Assignment| nodes.iter().any(|node| node.id == slot.node);
    let fixed = proposer.services_on().into_iter().filter(|service| service.count != Count::Global);
    let evacuees: Vec<_> = fixed
        .filter_map(|service| {
            Evacuee::of(service, |slot| {
                is_removed(slot) && fleet.data_of(service, slot.slot).next().is_none()
            })
        })
        .collect();
    let outcome = evacuate(fleet, &mut room, &evacuees, Turns::ByService);
    for (service, slot, shortage) in &outcome.stuck {
        proposer.warnings.push(format!(
            "{}/{} has no node until there is room: {shortage}",
            service.name(),
            slot.slot
        ));
    }
    proposer.drafts.bystanders = moved(proposer, &outcome.moves);
    proposer.moves = outcome.moves;
    Ok(())
}

/// The command that removes a lost node, as the end of a message. Empty if none would be taken.
pub(crate) fn removal_advice(adviser: Adviser, name: &NodeName) -> String {
    let is_taken =
        |force| adviser.would_take(&Intent::RemoveNodes { nodes: vec![name.clone()], force });
    let flag = [(false, ""), (true, "--force ")].into_iter().find(|(force, _)| is_taken(*force));
    flag.map(|(_, flag)| format!("; if it is gone for good, `tidewall node rm {flag}{name}`"))
        .unwrap_or_default()
}

/// The mildest drain that would be taken, or else why none would.
fn drain_advice(adviser: Adviser, name: &NodeName) -> String {
    let mut objection = String::new();
    for (flags, move_volumes, stop_persistent) in
        [("", false, false), (" --move-volumes", true, false), (" --stop-persistent", false, true)]
    {
        let (nodes, destinations) = (vec![name.clone()], Vec::new());
        match adviser.objection_to(&Intent::Drain {
            nodes,
            stop_persistent,
            move_volumes,
            destinations,
        }) {
            Some(why) => objection = why,
            None => return format!("first `tidewall node drain {name}{flags}`"),
        }
    }
    format!("nor can it be drained: {objection}")
}

fn check_removal(proposer: &mut Proposer, node: &Node, force: bool) {
    let (fleet, name, view) = (proposer.fleet, &node.name, proposer.observed.node(node.id));
    let running = fleet.replicas_on(node.id).filter(|replica| replica.phase != Phase::Gone).count();
    let serves = fleet.edges().any(|edge| edge.id == node.id && edge.duty == Duty::InService);
    let is_dead = view.lost || node.lifecycle != Lifecycle::Ready;
    if !is_dead && view.answers() && running > 0 {
        let message = format!(
            "{name} answers, and runs {}; {}",
            counted(running, "replica"),
            drain_advice(proposer.adviser, name)
        );
        return proposer.block(BlockerCode::NodeInUse, name, message);
    }
    let mut risks = Vec::new();
    if !is_dead && running > 0 {
        risks.push(format!(
            "{name} is silent but not yet lost, and may still run {}",
            counted(running, "replica")
        ));
    }
    if !is_dead && serves {
        let unless = format!(" unless `tidewall proxy drain {name}` comes first");
        let unless = proposer.adviser.if_taken(&Intent::DrainProxy { proxy: name.clone() }, unless);
        risks.push(format!("{name} is a proxy in service, and its requests will fail{unless}"));
    }
    let volumes = joined(fleet.volumes_on(node.id).map(|volume| &volume.id), ", ");
    if !volumes.is_empty() {
        risks.push(format!(
            "{name} holds {volumes}; a slot that has lost a volume starts \
             again only after `tidewall volume promote`, `restore` or `attach`, or empty after `purge`"
        ));
    }
    if let Some(slot) = proposer.observed.orphaned_standby(fleet, node.id) {
        risks.push(format!("{name} has a standby of {slot}, whose own node is lost"));
    }
    for service in fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name)) {
        if service.spec.run.persistent && service.spec.run.volumes.is_empty() && running > 0 {
            risks.push(format!(
                "{} is persistent, and will run twice if {name} is still up",
                service.name()
            ));
        }
    }
    for risk in risks {
        if force {
            proposer.warnings.push(risk)
        } else {
            proposer.block(BlockerCode::NeedsForce, name, format!("{risk}. --force accepts that"))
        }
    }
}

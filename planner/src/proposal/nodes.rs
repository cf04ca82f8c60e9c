//! Plans that change a node's own record: cordon, uncordon, label and removal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::api::plan::{BlockerCode, Impact};
use shared::base::ids::NodeName;
use shared::base::text::{counted, joined};
use shared::spec::placement::{Label, MAX_LABELS};
use shared::spec::service::Count;
use shared::wire::Problem;
use state::fleet::bad_request;
use state::records::{Admission, Duty, Lifecycle, Node, Phase, Service, Target};

use super::Proposer;
use super::drafts::{Draft, NodeDraft};
use crate::placement::movement::{Evacuee, Turns, evacuate};
use crate::placement::{Room, cover};

impl<'a> Proposer<'a> {
    /// An operation that is running may yet be rolled back, so "as it is" is a fact only without one.
    pub(super) fn is_free(&self, node: &Node) -> bool {
        self.fleet.operation_on(&Target::Node(node.name.clone())).is_none()
    }

    pub(super) fn edit_nodes(
        &mut self,
        names: &[NodeName],
        edit: impl Fn(&mut Node),
    ) -> Result<(), Problem> {
        for old in self.fleet.existing_nodes(names)? {
            let mut new = Node::clone(old);
            edit(&mut new);
            if new != **old || !self.is_free(old) {
                self.drafts.nodes.push(NodeDraft { old: old.clone(), new: Some(new) });
            }
        }
        Ok(())
    }

    /// Those of the nodes that the plan changes, by name.
    pub(super) fn services_on(&self) -> Vec<&'a Arc<Service>> {
        let fleet = self.fleet;
        let names: BTreeSet<_> =
            self.drafts.nodes.iter().flat_map(|node| fleet.services_on(node.old.id)).collect();
        names.into_iter().filter_map(|name| fleet.service(name)).collect()
    }

    /// Adds those that have no draft yet, as they are.
    pub(super) fn list_bystanders(&mut self, services: Vec<&Arc<Service>>) {
        let drafted = self.drafts.services.iter().chain(&self.drafts.bystanders);
        let drafted: BTreeSet<_> = drafted.map(|draft| draft.new.name().clone()).collect();
        let others = services.into_iter().filter(|service| !drafted.contains(service.name()));
        self.drafts.bystanders.extend(others.map(Draft::moving));
    }

    pub(super) fn cordon(&mut self, names: &[NodeName]) -> Result<(), Problem> {
        self.edit_nodes(names, |node| node.admission = node.admission.max(Admission::Cordoned))?;
        for service in self.services_on() {
            let staying =
                service.slots.iter().filter(|slot| self.drafts.admission_of(slot.node).is_some());
            let running =
                staying.filter(|slot| !self.observed.is_dormant(self.fleet, service, slot.node));
            self.impacts.extend(running.map(|slot| Impact {
                service: service.name().clone(),
                slot: slot.slot,
                node: self.fleet.node_name(slot.node),
                node_id: slot.node,
            }));
        }
        self.list_bystanders(self.services_on());
        Ok(())
    }

    pub(super) fn uncordon(&mut self, names: &[NodeName]) -> Result<(), Problem> {
        self.edit_nodes(names, |node| node.admission = Admission::Open)?;
        self.fit_global_services();
        self.list_bystanders(self.services_on());
        Ok(())
    }

    pub(super) fn label(
        &mut self,
        names: &[NodeName],
        labels: &BTreeMap<Label, Option<Label>>,
    ) -> Result<(), Problem> {
        self.edit_nodes(names, |node| {
            for (key, value) in labels {
                match value {
                    Some(value) => node.grant.labels.insert(key.clone(), value.clone()),
                    None => node.grant.labels.remove(key),
                };
            }
        })?;
        let services_on = self.services_on();
        for node in self.drafts.nodes.iter().filter_map(|draft| draft.new.as_ref()) {
            if node.grant.labels.len() > MAX_LABELS {
                return Err(bad_request(format_args!(
                    "{} would be over the limit of {MAX_LABELS} labels",
                    node.name
                )));
            }
            let misplaced = services_on.iter().filter(|service| {
                service.count != Count::Global
                    && !service.permits(node)
                    && service.slots.iter().any(|slot| slot.node == node.id)
            });
            self.warnings.extend(misplaced.map(|service| {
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
        self.fit_global_services();
        Ok(())
    }

    /// Gives them a slot on each changed node that is open to them, and none on one that they forbid.
    fn fit_global_services(&mut self) {
        let (fleet, observed) = (self.fleet, self.observed);
        let nodes: Vec<_> =
            self.drafts.nodes.iter().filter_map(|draft| draft.new.as_ref()).collect();
        let mut room = Room::new(fleet, observed);
        for service in fleet.services().filter(|service| service.count == Count::Global) {
            let mut draft = Draft::moving(service);
            draft.new.slots.retain(|slot| {
                nodes.iter().all(|node| node.id != slot.node || service.permits(node))
            });
            for node in &nodes {
                let shortage = cover(fleet, observed, &mut room, &mut draft.new, node).err();
                self.warnings
                    .extend(shortage.map(|why| {
                        format!("no room for global service {}: {why}", service.name())
                    }));
            }
            self.drafts.bystanders.extend(Some(draft).filter(Draft::changes_anything));
        }
    }

    pub(super) fn remove(&mut self, names: &[NodeName], force: bool) -> Result<(), Problem> {
        let fleet = self.fleet;
        let (nodes, mut room) = (fleet.existing_nodes(names)?, Room::new(fleet, self.observed));
        for node in &nodes {
            room.close(node.id);
            self.check_removal(node, force);
            self.drafts.nodes.push(NodeDraft { old: Arc::clone(node), new: None });
        }
        let is_removed =
            |slot: &state::records::Assignment| nodes.iter().any(|node| node.id == slot.node);
        let fixed = self.services_on().into_iter().filter(|service| service.count != Count::Global);
        let evacuees: Vec<_> = fixed
            .filter_map(|service| {
                Evacuee::of(service, |slot| {
                    is_removed(slot) && fleet.data_of(service, slot.slot).next().is_none()
                })
            })
            .collect();
        let outcome = evacuate(fleet, &mut room, &evacuees, Turns::ByService);
        for (service, slot, shortage) in &outcome.stuck {
            self.warnings.push(format!(
                "{}/{} has no node until there is room: {shortage}",
                service.name(),
                slot.slot
            ));
        }
        self.drafts.bystanders = self.moved(&outcome.moves);
        self.moves = outcome.moves;
        Ok(())
    }

    fn check_removal(&mut self, node: &Node, force: bool) {
        let (fleet, name, view) = (self.fleet, &node.name, self.observed.node(node.id));
        let running =
            fleet.replicas_on(node.id).filter(|replica| replica.phase != Phase::Gone).count();
        let serves = fleet.edges().any(|edge| edge.id == node.id && edge.duty == Duty::InService);
        let is_dead = view.lost || node.lifecycle != Lifecycle::Ready;
        if !is_dead && view.answers() && running > 0 {
            let message = format!(
                "{name} answers, and runs {}; first `tidewall node drain {name}`",
                counted(running, "replica")
            );
            return self.block(BlockerCode::NodeInUse, name, message);
        }
        let mut risks = Vec::new();
        if !is_dead && running > 0 {
            risks.push(format!(
                "{name} is silent but not yet lost, and may still run {}",
                counted(running, "replica")
            ));
        }
        if !is_dead && serves {
            risks.push(format!(
                "{name} is a proxy in service, and its requests will fail \
                 unless `tidewall proxy drain {name}` comes first"
            ));
        }
        let volumes = joined(fleet.volumes_on(node.id).map(|volume| &volume.id), ", ");
        if !volumes.is_empty() {
            risks.push(format!(
                "{name} holds {volumes}; a slot that has lost a volume starts \
                 again only after `tidewall volume attach`, or empty after `tidewall volume purge`"
            ));
        }
        for service in fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name))
        {
            if service.spec.run.persistent && service.spec.run.volumes.is_empty() && running > 0 {
                risks.push(format!(
                    "{} is persistent, and will run twice if {name} is still up",
                    service.name()
                ));
            }
        }
        for risk in risks {
            match force {
                true => self.warnings.push(risk),
                false => self.block(
                    BlockerCode::NeedsForce,
                    name,
                    format!("{risk}. --force accepts that"),
                ),
            }
        }
    }
}

//! Groups, their nodes, and the nodes that they expect.

use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};

use shared::api::plan::Destination;
use shared::base::digest::Digest;
use shared::base::ids::{GroupName, NodeId, NodeName, OperationId};
use shared::base::units::{Moment, Now};
use shared::spec::group::GroupSpec;
use shared::wire::node::{Feature, Grant, HostFacts, NodeRole};

use super::Fleet;
use crate::records::{Counters, Group, HostTemplate, Lifecycle, Node, NodeUpkeep, Record};

impl Fleet {
    /// The defaults, if it has no table.
    pub fn group_spec(&self, name: &GroupName) -> &Arc<GroupSpec> {
        static DEFAULT: LazyLock<Arc<GroupSpec>> = LazyLock::new(Arc::default);
        self.settings.groups.get(name).map_or(&DEFAULT, |(_, spec)| spec)
    }

    pub fn group(&self, name: &GroupName) -> Arc<Group> {
        let new = || Arc::new(Group { name: name.clone(), ..Group::default() });
        self.groups.get(name).cloned().unwrap_or_else(new)
    }

    pub fn groups(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.groups.values()
    }

    /// Those with a node or a table. One may come twice.
    pub fn group_names(&self) -> impl Iterator<Item = &GroupName> {
        self.index.by_group.keys().chain(self.settings.groups.keys())
    }

    pub fn edit_group(&mut self, name: &GroupName, edit: impl FnOnce(&mut Group)) {
        let old = self.group(name);
        let mut new = Group::clone(&old);
        edit(&mut new);
        if new != *old {
            self.put(Record::Group(Arc::new(new)));
        }
    }

    pub fn nodes_in(&self, group: &GroupName) -> impl Iterator<Item = &Arc<Node>> {
        self.index.by_group.get(group).into_iter().flatten().filter_map(|id| self.nodes.get(id))
    }

    pub fn upkeep(&self, node: NodeId) -> Option<&Arc<NodeUpkeep>> {
        self.upkeeps.get(&node)
    }

    pub fn upkeeps(&self) -> impl Iterator<Item = &Arc<NodeUpkeep>> {
        self.upkeeps.values()
    }

    /// Those with a removal, or a request for one.
    pub fn active_upkeeps(&self) -> impl Iterator<Item = &Arc<NodeUpkeep>> {
        self.index.in_upkeep.iter().filter_map(|id| self.upkeeps.get(id))
    }

    /// A blank one, if none is stored.
    pub fn upkeep_of(&self, node: &Node) -> Arc<NodeUpkeep> {
        self.upkeep(node.id).cloned().unwrap_or_else(|| Arc::new(NodeUpkeep::of(node)))
    }

    pub fn edit_upkeep(&mut self, node: NodeId, edit: impl FnOnce(&mut NodeUpkeep)) {
        let known = self.node(node).map(|node| self.upkeep_of(node));
        let Some(old) = known.or_else(|| self.upkeep(node).cloned()) else { return };
        let mut new = NodeUpkeep::clone(&old);
        edit(&mut new);
        if new != *old {
            self.put(Record::NodeUpkeep(Arc::new(new)));
        }
    }

    /// The moves that an operation has made.
    pub fn moves_of(&self, operation: OperationId) -> Vec<Destination> {
        let services = self
            .operation(operation)
            .into_iter()
            .flat_map(|it| it.services())
            .filter_map(|name| self.service(name));
        let moves = services.flat_map(|service| {
            let own = service
                .arrivals
                .iter()
                .filter(|(_, arrival)| arrival.operation.is_some_and(|(by, _)| by == operation));
            own.map(|(slot, arrival)| Destination {
                service: service.name().clone(),
                slot: *slot,
                node: arrival.to,
            })
        });
        moves.collect()
    }

    /// A slot that another shutdown had brought to the node stays that other host's.
    pub fn note_displaced(&mut self, from: NodeId, moves: Vec<Destination>) {
        for moved in moves {
            let is_it = |it: &Destination| (&it.service, it.slot) == (&moved.service, moved.slot);
            let owner = self
                .upkeeps()
                .find(|upkeep| upkeep.displaced.iter().any(|it| is_it(it) && it.node == from))
                .map_or(from, |it| it.node);
            self.edit_upkeep(owner, |upkeep| {
                upkeep.displaced.retain(|it| !is_it(it));
                upkeep.displaced.extend((moved.node != owner).then(|| moved.clone()));
            });
        }
    }

    pub fn store_clock(&mut self, clock: Moment) {
        self.put(Record::Counters(Counters { clock, ..self.counters }));
    }

    /// Adds a stand-in for the group's next host. Equal fleets get equal ones, so that a plan which
    /// counts on it can be made again.
    pub fn expect_node(&mut self, name: &GroupName, now: Now) -> Option<NodeId> {
        let group = self.group(name);
        let HostTemplate { capacity, port_range, labels } = group.template.clone()?;
        let stem: String = name.as_str().chars().take(38).collect();
        let (number, id, node_name) = (group.expected_count + 1..).find_map(|number| {
            let digest = Digest::of_json(&(self.counters.fleet, name, number));
            let id = NodeId::from_bits(u64::from_be_bytes(*digest.as_bytes().first_chunk()?));
            let node_name: NodeName = format!("{stem}.new-{number}").parse().unwrap_or(id.into());
            let is_free = !self.knows_node(id) && self.node_named(node_name.as_str()).is_none();
            is_free.then_some((number, id, node_name))
        })?;
        self.edit_group(name, |group| group.expected_count = number);
        self.put(Record::Node(Arc::new(Node {
            id,
            name: node_name,
            key: Digest::of([]),
            grant: Grant { roles: vec![NodeRole::Worker], group: name.clone(), labels },
            host: HostFacts {
                address: (Ipv4Addr::UNSPECIFIED, 0).into(),
                capacity,
                port_range,
                listen: Default::default(),
            },
            lifecycle: Lifecycle::Expected,
            features: Feature::ALL.into(),
            has_ipv6: false,
            firewall_sources: Default::default(),
            mesh: None,
            duty: Default::default(),
            admission: Default::default(),
            joined_at: now.wall,
        })));
        Some(id)
    }

    /// Gives a joining worker the id, and so the slots, of a node that its group expects. If it suits
    /// none, one is given up, and its slots find room as those of any removed node do.
    pub(super) fn fill_vacancy(&mut self, node: &mut Node, now: Now) {
        if !node.has_role(NodeRole::Worker) {
            return;
        }
        let (group, host) = (&node.grant.group, &node.host);
        let template = HostTemplate {
            capacity: host.capacity,
            port_range: host.port_range,
            labels: node.grant.labels.clone(),
        };
        self.edit_group(group, |group| group.template = Some(template));
        self.refresh_claims();
        let mut vacancies: Vec<_> = self
            .nodes_in(group)
            .filter(|other| other.lifecycle == Lifecycle::Expected)
            .cloned()
            .collect();
        vacancies.sort_by(|a, b| {
            (a.name.as_str().len(), &a.name).cmp(&(b.name.as_str().len(), &b.name))
        });
        let suits = |vacancy: &&Arc<Node>| {
            let claim = self.claims.on(vacancy.id);
            let mut services =
                self.services_on(vacancy.id).into_iter().filter_map(|name| self.service(name));
            claim.resources.fits_in(host.capacity)
                && claim.replicas < host.port_range.ports().len()
                && services.all(|service| service.permits(node))
        };
        if let Some(vacancy) = vacancies.iter().find(suits) {
            node.id = vacancy.id;
            self.log(now, None, format!("{} takes the place of {}", node.name, vacancy.name));
        } else if let Some(vacancy) = vacancies.first() {
            self.log(
                now,
                None,
                format!(
                    "{} is too small for what was planned on {}, or lacks its labels",
                    node.name, vacancy.name
                ),
            );
            self.remove_node(vacancy.id, now);
        }
    }
}

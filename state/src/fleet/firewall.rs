//! Who may reach the ports that the fleet has given out.

use std::net::IpAddr;

use shared::base::ids::NodeId;
use shared::wire::firewall::Firewall;

use super::Fleet;
use crate::records::{Lifecycle, MeshStage, Node, Record, Settings};

/// All by which the others know it.
pub(super) fn addresses_of(node: &Node) -> impl Iterator<Item = IpAddr> {
    let public = node.mesh.as_ref().and_then(|it| it.public_address);
    plain_addresses_of(node).chain(node.mesh_ip()).chain(public)
}

fn plain_addresses_of(node: &Node) -> impl Iterator<Item = IpAddr> {
    node.firewall_sources.iter().copied().chain([node.host_ip()])
}

impl Fleet {
    pub fn firewall_of(&self, id: NodeId) -> Option<Firewall> {
        let node = self
            .node(id)
            .filter(|it| self.settings.has_firewall && !it.firewall_sources.is_empty())?;
        let members = self.nodes().filter(|it| it.lifecycle != Lifecycle::Expected);
        let is_meshed = self.mesh_stage() == Some(MeshStage::Complete);
        let members = members
            .flat_map(|it| plain_addresses_of(it).filter(move |_| !is_meshed).chain(it.mesh_ip()));
        Some(Firewall {
            addresses: addresses_of(node).collect(),
            ports: self
                .contents(id)
                .map(|it| it.ports.iter().copied().collect())
                .unwrap_or_default(),
            members: members.collect(),
            allow_from: self.settings.fleet.allow_from.clone(),
            isolation: self.settings.isolates_replicas.then(|| self.isolation_of(id)),
        })
    }

    pub(super) fn mark_firewalls(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let admits_others = match (old, new) {
            (Some(Record::Settings(old)), Some(Record::Settings(new))) => {
                let switches = |it: &Settings| (it.has_firewall, it.isolates_replicas, it.mesh);
                switches(old) != switches(new) || old.fleet.allow_from != new.fleet.allow_from
            }
            (Some(Record::Node(old)), Some(Record::Node(new))) => {
                !addresses_of(old).eq(addresses_of(new))
            }
            _ => matches!(old.or(new), Some(Record::Node(_))),
        };
        match old.or(new) {
            Some(Record::Node(node)) if admits_others => {
                let filters =
                    matches!(new, Some(Record::Node(new)) if !new.firewall_sources.is_empty());
                if filters {
                    self.index.filtering.insert(node.id)
                } else {
                    self.index.filtering.remove(&node.id)
                };
            }
            // Its port is given up.
            Some(Record::Replica(replica))
                if new.is_none() && self.index.filtering.contains(&replica.node) =>
            {
                self.dirty.wanted_sets.insert(replica.node);
            }
            _ => {}
        }
        if admits_others {
            self.dirty.wanted_sets.extend(&self.index.filtering);
        }
        self.mark_isolation(old, new);
    }
}

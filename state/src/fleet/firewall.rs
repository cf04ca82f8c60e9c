//! Who may reach the ports that the fleet has given out.

use shared::base::ids::NodeId;
use shared::wire::firewall::Firewall;

use super::Fleet;
use crate::records::{Lifecycle, Record};

impl Fleet {
    pub fn firewall_of(&self, id: NodeId) -> Option<Firewall> {
        let node = self
            .node(id)
            .filter(|it| self.settings.has_firewall && !it.firewall_sources.is_empty())?;
        let members = self.nodes().filter(|it| it.lifecycle != Lifecycle::Expected);
        let is_meshed = self.mesh_stage() == Some(crate::records::MeshStage::Complete);
        let members = members.flat_map(|it| {
            let plain = it.firewall_sources.iter().copied().chain([it.host_ip()]);
            plain.filter(move |_| !is_meshed).chain(it.mesh_ip())
        });
        Some(Firewall {
            address: node.host_ip(),
            ports: self
                .contents(id)
                .map(|it| it.ports.iter().copied().collect())
                .unwrap_or_default(),
            members: members.collect(),
            allow_from: self.settings.fleet.allow_from.clone(),
        })
    }

    pub(super) fn mark_firewalls(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let admits_others = match (old, new) {
            (Some(Record::Settings(old)), Some(Record::Settings(new))) => {
                (old.has_firewall, &old.fleet.allow_from)
                    != (new.has_firewall, &new.fleet.allow_from)
            }
            (Some(Record::Node(old)), Some(Record::Node(new))) => {
                (old.host_ip(), &old.firewall_sources) != (new.host_ip(), &new.firewall_sources)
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
    }
}

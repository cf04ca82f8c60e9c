//! A fleet of the first release: its agents are upgraded one by one, and then its proxies by a plan.

use std::time::Duration;

use engine::Order;
use shared::base::ids::NodeId;
use shared::spec::service::default_restart_after;
use shared::wire::node::Feature;
use state::records::Key;

use crate::agents::HostEvent;
use crate::world::{Happening, World};

impl World {
    /// Before any node joins. Such a fleet names no format of render, and its agents no feature.
    pub fn go_back_to_the_release(&mut self) {
        self.round(false);
        self.store.commit(&[(Key::Settings, None)]);
        self.restart_coordinator();
        self.joins_old_agents = true;
    }

    pub fn upgrade_agents_within(&mut self, most_ms: u64) {
        let old = self.hosts.iter().filter(|(_, host)| host.facts.features.is_empty());
        for node in old.map(|(node, _)| *node).collect::<Vec<_>>() {
            self.after(most_ms, Happening::Host(node, HostEvent::Upgrade));
        }
    }

    pub fn upgrade_agent(&mut self, node: NodeId) {
        if !self.hosts[&node].is_agent_down {
            self.crash_agent(node, Duration::from_secs(1));
        }
        self.host(node).facts.features = Feature::ALL.into();
    }

    /// An agent would ignore what it does not know, so it must never be sent any.
    pub fn check_features(&self, node: NodeId, order: &Order) {
        let host = &self.hosts[&node];
        let lacks = |feature| !host.facts.features.contains(&feature);
        if let Order::PutReplicas(set) = order {
            let own_times = set.replicas.iter().filter_map(|it| it.check.restart_after);
            assert!(
                !lacks(Feature::RestartAfter)
                    || own_times.map(Some).all(|it| it == default_restart_after()),
                "{} is sent `restart_after`, which its agent does not know",
                host.name
            );
        }
    }

    pub fn check_format(&self, node: NodeId) {
        let host = &self.hosts[&node];
        let mut renders = host.proxy.iter().flat_map(|proxy| &proxy.render);
        assert!(
            renders.all(|it| it.core().format == 1)
                || !self.joins_old_agents
                || (self.ledger.has_asked_for_upgrade
                    && host.facts.features.contains(&Feature::Forwarding)),
            "{} is sent a render of the new format too early",
            host.name
        );
    }
}

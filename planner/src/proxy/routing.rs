//! The renders that proxies should have, and the fence since which each should have had its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use shared::base::ids::{NodeId, ServiceName};
use shared::haproxy::render::Render;
use shared::wire::Fence;
use shared::wire::node::{Feature, NodeRole};
use state::fleet::Fleet;
use state::records::{Node, Replica};

use super::render::{Contribution, Renderer, Site};
use super::tallies::Tallies;

pub struct Routing {
    renderer: Renderer,
    /// The fence at which the edges' render last changed, or a fresh answer was last needed.
    edges: Fence,
    /// The fence at which the automatic certificates or their challenges last changed.
    certificates: Fence,
    /// The same as `edges`, for each proxy that is no edge.
    local: BTreeMap<NodeId, Fence>,
    first: Fence,
    tallies: Tallies,
}

impl Routing {
    pub(crate) fn new(first: Fence) -> Self {
        Self {
            renderer: Renderer::default(),
            edges: first,
            certificates: first,
            local: BTreeMap::new(),
            first,
            tallies: Tallies::default(),
        }
    }

    pub fn renderer(&self) -> &Renderer {
        &self.renderer
    }

    pub fn tallies(&self) -> &Tallies {
        &self.tallies
    }

    pub fn render(&mut self, site: Site) -> Arc<Render> {
        self.renderer.render(site)
    }

    /// The node's proxy is in sync once it has loaded this fence.
    pub fn fence_of(&self, node: &Node) -> Fence {
        if node.has_role(NodeRole::Edge) {
            self.edges
        } else {
            self.local.get(&node.id).copied().unwrap_or(self.first)
        }
    }

    pub(crate) fn fence_of_edges(&self) -> Fence {
        self.edges
    }

    /// A proxy that has loaded this fence has every automatic certificate and every challenge.
    pub fn fence_of_certificates(&self) -> Fence {
        self.certificates
    }

    /// With `asks_proxies`, those that serve it are asked to answer even if their render is the same.
    pub(crate) fn follow_service(
        &mut self,
        fleet: &Fleet,
        name: &ServiceName,
        asks_proxies: bool,
        fence: Fence,
    ) {
        let has_new_queue = self.renderer.set_queue(name, fleet.queue_order(name));
        let is_public = |replica: &Replica| replica.exposed && !replica.internal_only;
        let asks_edges = (asks_proxies && fleet.replicas_of(name).any(is_public))
            || (has_new_queue && fleet.service(name).is_some_and(|it| it.has_backend()));
        let asks_proxies = asks_proxies || has_new_queue;
        if self.renderer.set_service(name, Contribution::of(fleet, name)) || asks_edges {
            self.edges = fence;
        }
        if self.renderer.set_called(name, Contribution::of_called(fleet, name)) || asks_proxies {
            for node in fleet.callers_of(name) {
                self.follow_node(fleet, node, fence);
            }
        }
    }

    /// An order to count comes with an apply, even if the render is the same.
    pub(crate) fn follow_operations(&mut self, fleet: &Fleet, fence: Fence) {
        for node in self.tallies.follow(fleet) {
            if fleet.node(node).is_some_and(|it| it.features.contains(&Feature::Queue)) {
                self.follow_node(fleet, node, fence);
            }
        }
    }

    pub(crate) fn follow_node(&mut self, fleet: &Fleet, id: NodeId, fence: Fence) {
        match fleet.node(id) {
            Some(node) if node.has_role(NodeRole::Edge) => self.edges = fence,
            Some(_) => drop(self.local.insert(id, fence)),
            None => drop(self.local.remove(&id)),
        }
    }

    pub(crate) fn follow_settings(&mut self, fleet: &Fleet, fence: Fence) {
        if self.renderer.format() != fleet.settings().render_format {
            self.local = fleet.local_proxies().map(|node| (node.id, fence)).collect();
        }
        // An edge's own record is part of its render.
        let is_edge = |node: &NodeId| fleet.edges().any(|edge| edge.id == *node);
        if self.renderer.set_proxy(fleet.settings()) | fleet.dirty_nodes().iter().any(is_edge) {
            self.edges = fence;
        }
    }

    pub(crate) fn follow_certificates(&mut self, fleet: &Fleet, fence: Fence) {
        if self.renderer.set_automatic(fleet.acme_hosts()) {
            (self.edges, self.certificates) = (fence, fence);
        }
    }

    /// Brings the render back in line with a fleet whose journal was undone.
    pub(crate) fn revert(&mut self, fleet: &Fleet, fence: Fence) {
        for name in fleet.dirty_services() {
            self.renderer.set_queue(name, fleet.queue_order(name));
            self.renderer.set_called(name, Contribution::of_called(fleet, name));
            self.renderer.set_service(name, Contribution::of(fleet, name));
        }
        self.tallies.follow(fleet);
        self.renderer.set_proxy(fleet.settings());
        self.renderer.set_automatic(fleet.acme_hosts());
        (self.edges, self.certificates) = (fence, fence);
        self.local = fleet.local_proxies().map(|node| (node.id, fence)).collect();
    }
}

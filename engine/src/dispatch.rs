//! The orders that follow a commit: whom to watch, and which wanted sets and artifacts to send.

use std::mem::take;

use planner::wanted::{artifacts_for, wanted_set};
use shared::base::ids::NodeId;
use shared::base::units::{Now, Period};
use state::observed::NodeView;
use state::records::Lifecycle;

use crate::lane::Lane;
use crate::{Engine, Order, Peer};

const LONGEST_HEARTBEAT: Period = Period::seconds(10);

impl Engine {
    pub(super) fn dispatch(&mut self, now: Now) -> Vec<(NodeId, Order)> {
        let mut orders = self.watches(now);
        if !self.gives_orders() {
            return orders;
        }
        for node in self.fleet.take_dirty_wanted_sets() {
            if let Some(peer) = self.peers.get_mut(&node) {
                peer.wanted = self.fence;
                peer.replicas.hurry();
                self.due.insert(node);
            }
        }
        self.pacing.begin_round(now.moment);
        for node in take(&mut self.due) {
            orders.extend(self.workload_orders(node, now).into_iter().map(|order| (node, order)));
        }
        orders.extend(self.proxy_orders(now));
        orders
    }

    fn watches(&mut self, now: Now) -> Vec<(NodeId, Order)> {
        // A call times out after two heartbeats, which leaves a second try before a node is lost.
        let quarter = self.fleet.settings().fleet.lost_after.duration() / 4;
        let heartbeat = Period::from(quarter).min(LONGEST_HEARTBEAT);
        let mut nodes = self.fleet.take_dirty_nodes();
        if std::mem::replace(&mut self.heartbeat, heartbeat) != heartbeat {
            nodes.extend(self.fleet.nodes().map(|node| node.id));
        }
        let mut orders = Vec::new();
        for id in nodes {
            let Some(node) = self.fleet.node(id) else {
                orders.extend(self.forget(id));
                continue;
            };
            if node.lifecycle == Lifecycle::Expected {
                continue;
            }
            self.observed.nodes.entry(node.id).or_insert_with(|| NodeView::new(now.moment));
            self.peers.entry(node.id).or_insert_with(|| Peer {
                replicas: Lane::default(),
                blobs: Lane::default(),
                proxy: Lane::default(),
                wanted: self.fence,
                renders: Vec::new(),
                attempted: None,
                offered: None,
                unreadable: None,
            });
            orders.push((node.id, Order::Watch { address: node.control_address(), heartbeat }));
        }
        orders
    }

    fn forget(&mut self, node: NodeId) -> Option<(NodeId, Order)> {
        self.observed.nodes.remove(&node);
        self.observed.cannot_store.remove(&node);
        self.silent.remove(&node);
        self.fading.remove(&node);
        self.peers.remove(&node).map(|_| (node, Order::Forget))
    }

    fn workload_orders(&mut self, node: NodeId, now: Now) -> Vec<Order> {
        let view = self.observed.node(node);
        let report = view.report().filter(|_| view.silence.is_none());
        let (Some(peer), Some(report)) = (self.peers.get_mut(&node), report) else {
            return Vec::new();
        };
        let mut orders = Vec::new();
        // A node in manual mode refuses a set, but takes the revocations in it, so it gets each once.
        let is_manual = view.manual().is_some();
        let taken = if is_manual { peer.offered } else { report.workloads.fence };
        let behind = !taken.is_some_and(|taken| taken.covers(peer.wanted));
        if behind && peer.replicas.is_open(now.moment) {
            if self.pacing.admits(node, now.moment) {
                peer.replicas.begin();
                peer.offered = Some(self.fence);
                orders.push(Order::PutReplicas(wanted_set(&self.fleet, node, self.fence).into()));
            } else {
                self.due.insert(node);
            }
        }
        // A node gets only the artifacts of its own replicas, whatever it asks for.
        let is_its_own = |digest: &&_| artifacts_for(&self.fleet, node).contains(*digest);
        if !is_manual
            && peer.blobs.is_open(now.moment)
            && let Some(digest) = report.workloads.missing_blobs.iter().find(is_its_own)
        {
            peer.blobs.begin();
            orders.push(Order::ShipBlob(*digest));
        }
        if [&peer.replicas, &peer.blobs].iter().any(|lane| lane.rests_until(now.moment).is_some()) {
            self.due.insert(node);
        }
        orders
    }
}

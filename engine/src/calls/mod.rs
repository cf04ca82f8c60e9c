//! The calls in flight to nodes: whom to watch, what to send after a commit, and how each call ended.

mod lane;
mod pacing;
mod proxies;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use lane::Lane;
use pacing::Pacing;
use planner::proxy::diff::Baseline;
use planner::proxy::render::Site;
use planner::proxy::routing::Routing;
use proxies::ProxyCalls;
use shared::base::ids::{NodeId, ServiceName};
use shared::base::units::{Moment, Period};
use shared::haproxy::render::Render;
use shared::wire::Fence;
use shared::wire::node::NodeReport;
use shared::wire::proxy::ProxyDiff;
use state::fleet::Fleet;
use state::observed::{NodeView, Observed};
use state::records::{Lifecycle, Node};
use workloads::WorkloadCalls;

use crate::messages::{News, Order};

const LONGEST_HEARTBEAT: Period = Period::seconds(10);

/// The calls to one node: one of each kind at a time, always towards the newest target.
struct Peer {
    workloads: WorkloadCalls,
    proxy: ProxyCalls,
}

impl Peer {
    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.workloads.lanes().into_iter().chain([self.proxy.lane()])
    }

    fn show_refusals(&self, node: NodeId, observed: &mut Observed) {
        let Some(view) = observed.nodes.get_mut(&node) else { return };
        view.refusal = self.lanes().find_map(Lane::refusal);
        match self.lanes().filter_map(Lane::storage_failure).max() {
            Some(latest) => observed.cannot_store.insert(node, latest),
            None => observed.cannot_store.remove(&node),
        };
    }
}

/// What a piece of news says of the node itself.
pub enum Sign {
    Heartbeat(Option<Arc<NodeReport>>),
    Silence(String),
    Report(Arc<NodeReport>),
}

pub struct NodeCalls {
    peers: BTreeMap<NodeId, Peer>,
    /// Nodes that may be owed a call.
    due: BTreeSet<NodeId>,
    pacing: Pacing,
    heartbeat: Period,
}

impl NodeCalls {
    pub fn new() -> Self {
        Self {
            peers: BTreeMap::new(),
            due: BTreeSet::new(),
            pacing: Pacing::default(),
            heartbeat: Period::ZERO,
        }
    }

    pub fn heartbeat(&self) -> Period {
        self.heartbeat
    }

    /// The fence at which the node's wanted set last changed.
    pub fn wanted_fence(&self, node: NodeId) -> Option<Fence> {
        self.peers.get(&node).map(|peer| peer.workloads.wanted())
    }

    /// Ends the call that the news answers, if any.
    pub fn take_news(
        &mut self,
        node: NodeId,
        news: News,
        observed: &mut Observed,
        now: Moment,
    ) -> Option<Sign> {
        let (peer, view) = (self.peers.get_mut(&node)?, observed.nodes.get(&node)?);
        self.due.insert(node);
        let report = match news {
            News::Heard(report) => return Some(Sign::Heartbeat(report)),
            News::Silent(problem) => return Some(Sign::Silence(problem.detail)),
            News::ReplicasPut(answer) => {
                self.pacing.end(node);
                peer.workloads.end_put(answer, now)
            }
            News::BlobShipped(answer) => peer.workloads.end_shipment(answer, now),
            News::Applied(answer) => peer.proxy.end_apply(answer, now),
            News::RenderFetched(answer) => {
                peer.proxy.end_fetch(answer, view, now);
                None
            }
        };
        // Only the watch, whose answers are in order, may tell of a restart of the agent.
        let boot = view.report().map(|known| known.version.boot);
        peer.show_refusals(node, observed);
        report.filter(|report| Some(report.version.boot) == boot).map(Sign::Report)
    }

    /// What made calls to the node fail may be over.
    pub fn hurry(&mut self, node: NodeId) {
        if let Some(peer) = self.peers.get_mut(&node) {
            peer.workloads.hurry();
            peer.proxy.hurry();
        }
    }

    pub fn note_no_blob_missing(&mut self, node: NodeId, observed: &mut Observed) {
        if let Some(peer) = self.peers.get_mut(&node) {
            peer.workloads.note_no_blob_missing();
            peer.show_refusals(node, observed);
        }
    }

    /// Begins to watch new nodes, and forgets those that were removed.
    pub fn watch_orders(
        &mut self,
        fleet: &mut Fleet,
        observed: &mut Observed,
        fence: Fence,
        now: Moment,
    ) -> Vec<(NodeId, Order)> {
        // A call times out after two heartbeats, which leaves a second try before a node is lost.
        let quarter = fleet.settings().fleet.lost_after.duration() / 4;
        let heartbeat = Period::from(quarter).min(LONGEST_HEARTBEAT);
        let mut nodes = fleet.take_dirty_nodes();
        if std::mem::replace(&mut self.heartbeat, heartbeat) != heartbeat {
            nodes.extend(fleet.nodes().map(|node| node.id));
        }
        let mut orders = Vec::new();
        for id in nodes {
            let Some(node) = fleet.node(id) else {
                observed.nodes.remove(&id);
                observed.cannot_store.remove(&id);
                if self.peers.remove(&id).is_some() {
                    orders.push((id, Order::Forget));
                }
                continue;
            };
            if node.lifecycle == Lifecycle::Expected {
                continue;
            }
            observed.nodes.entry(id).or_insert_with(|| NodeView::new(now));
            self.peers.entry(id).or_insert_with(|| Peer {
                workloads: WorkloadCalls::new(fence),
                proxy: ProxyCalls::default(),
            });
            orders.push((id, Order::Watch { address: node.control_address(), heartbeat }));
        }
        orders
    }

    /// The wanted sets and artifacts to send.
    pub fn workload_orders(
        &mut self,
        fleet: &mut Fleet,
        observed: &Observed,
        fence: Fence,
        now: Moment,
    ) -> Vec<(NodeId, Order)> {
        for node in fleet.take_dirty_wanted_sets() {
            if let Some(peer) = self.peers.get_mut(&node) {
                peer.workloads.note_new_set(fence);
                self.due.insert(node);
            }
        }
        self.pacing.begin_round(now);
        let mut orders = Vec::new();
        for node in std::mem::take(&mut self.due) {
            let view = observed.node(node);
            let report = view.report().filter(|_| view.silence.is_none());
            let (Some(Peer { workloads, .. }), Some(report)) = (self.peers.get_mut(&node), report)
            else {
                continue;
            };
            if workloads.is_set_due(report, now) {
                if self.pacing.admits(node, now) {
                    orders.push((node, workloads.put_set(fleet, node, fence)));
                } else {
                    self.due.insert(node);
                }
            }
            if let Some(order) = workloads.ship_blob(fleet, node, report, now) {
                orders.push((node, order));
            }
            if workloads.lanes().iter().any(|lane| lane.rests_until(now).is_some()) {
                self.due.insert(node);
            }
        }
        orders
    }

    pub fn proxy_orders(
        &mut self,
        fleet: &Fleet,
        observed: &Observed,
        routing: &mut Routing,
        fence: Fence,
        now: Moment,
    ) -> Vec<(NodeId, Order)> {
        let mut orders = Vec::new();
        for nodes in proxies::reload_groups(fleet, observed, routing) {
            let assess = |node: &Arc<Node>| {
                let calls = &mut self.peers.get_mut(&node.id)?.proxy;
                calls.assess(node, observed.node(node.id), fleet, routing, now)
            };
            let answering = nodes.into_iter().filter_map(assess).collect();
            for (proxy, decision) in proxies::whose_turn(answering) {
                if let Some(peer) = self.peers.get_mut(&proxy.node())
                    && let Some(order) = peer.proxy.begin(&proxy, &decision, fence)
                {
                    orders.push((proxy.node(), order));
                }
            }
        }
        orders
    }

    /// A proxy's baseline, and the render that it should have.
    pub fn baseline_and_target(
        &self,
        node: &Node,
        fleet: &Fleet,
        observed: &Observed,
        routing: &Routing,
    ) -> (Baseline, Arc<Render>) {
        let target = routing.renderer().clone().render(Site::of(fleet, node));
        let known = self.peers.get(&node.id).zip(observed.node(node.id).proxy());
        let baseline = known.map(|(peer, report)| peer.proxy.baseline(report, &target));
        (baseline.unwrap_or_default(), target)
    }

    pub fn proxy_diff(
        &self,
        node: &Node,
        fleet: &Fleet,
        observed: &Observed,
        routing: &Routing,
    ) -> ProxyDiff {
        let (baseline, target) = self.baseline_and_target(node, fleet, observed, routing);
        proxies::describe(node, baseline, &target)
    }

    /// During a wave, keeps the service to be planned at its end. Returns whether it did.
    pub fn postpone(&mut self, service: &ServiceName) -> bool {
        let Some(postponed) = self.pacing.postponed() else { return false };
        postponed.insert(service.clone());
        true
    }

    /// The postponed services, once their wave has ended.
    pub fn take_postponed(&mut self, now: Moment) -> BTreeSet<ServiceName> {
        self.pacing.take_due(now)
    }

    pub fn is_in_wave(&self) -> bool {
        self.pacing.is_in_wave()
    }

    pub fn gathering_time(&self) -> Option<Duration> {
        self.pacing.gathering_time()
    }

    /// When a call that had to wait at `dispatched_at` may be made.
    pub fn wake_at(&self, fleet: &Fleet, dispatched_at: Moment) -> Option<Moment> {
        let proxies = fleet.edges().chain(fleet.local_proxies()).map(|proxy| &proxy.id);
        let peers = self.due.iter().chain(proxies).filter_map(|node| self.peers.get(node));
        let rests = peers.flat_map(Peer::lanes).filter_map(|lane| lane.rests_until(dispatched_at));
        rests.chain(self.pacing.wake_at()).min()
    }
}

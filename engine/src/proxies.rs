//! Brings each proxy to the newest render. A render that needs a reload reaches one proxy first.

use std::rc::Rc;
use std::sync::Arc;

use planner::proxy::diff::{Baseline, Decision, diff};
use planner::proxy::render::Site;
use shared::base::ids::{NodeId, NodeName};
use shared::base::units::Now;
use shared::haproxy::decision::Verdict;
use shared::haproxy::render::Render;
use shared::wire::proxy::{ProxyDiff, ProxyReport};
use shared::wire::{Problem, ProblemCode};
use state::records::Node;

use crate::{Engine, Order, Peer};

/// A proxy that answers, and where it stands.
struct Edge {
    node: Arc<Node>,
    target: Arc<Render>,
    baseline: Baseline,
    has_worker: bool,
    is_manual: bool,
    need: Need,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Nothing,
    /// It is behind, but a call is in flight or has just failed, or it is driven by hand.
    Patience,
    /// After a restart of the coordinator, its render must be read back before a diff.
    Baseline,
    Apply,
}

impl Engine {
    pub(super) fn proxy_orders(&mut self, now: Now) -> Vec<(NodeId, Order)> {
        let is_behind = |node: &&Arc<Node>| {
            let view = self.observed.node(node.id);
            !view.has_acknowledged(self.planner.rollout.routing.fence_of(node))
                || view.proxy().is_some_and(|it| it.rejection.is_some())
        };
        // A local proxy's render holds nothing of the operator's, so it needs no trial on another.
        let locals = self.fleet.local_proxies().filter(is_behind).map(|node| vec![node.clone()]);
        let groups: Vec<_> =
            [self.fleet.edges().cloned().collect()].into_iter().chain(locals).collect();
        groups.into_iter().flat_map(|nodes| self.orders_for(nodes, now)).collect()
    }

    fn orders_for(&mut self, nodes: Vec<Arc<Node>>, now: Now) -> Vec<(NodeId, Order)> {
        let mut edges: Vec<_> = nodes.into_iter().filter_map(|node| self.edge(node, now)).collect();
        if edges.iter().all(|edge| matches!(edge.need, Need::Nothing | Need::Patience)) {
            return Vec::new();
        }
        edges.sort_by_key(|edge| !edge.baseline.reload_pending);
        let decisions = decide(&edges);
        let reloads = |decision: &Decision| decision.reload_decision.verdict == Verdict::Reload;
        let serving =
            || edges.iter().zip(&decisions).filter(|(edge, _)| edge.has_worker && !edge.is_manual);
        let proven = serving().any(|(_, decision)| !reloads(decision));
        let trial = serving().next().map(|(edge, _)| edge.node.id);

        let mut orders = Vec::new();
        for (edge, decision) in edges.iter().zip(&decisions) {
            let id = edge.node.id;
            let (Some(peer), Some(report)) =
                (self.peers.get_mut(&id), self.observed.node(id).proxy())
            else {
                continue;
            };
            let its_turn =
                proven || trial == Some(id) || !edge.has_worker || edge.baseline.reload_pending;
            let order = match edge.need {
                Need::Baseline => Order::FetchRender,
                Need::Apply if its_turn || !reloads(decision) => {
                    peer.attempted = Some(self.planner.rollout.routing.fence_of(&edge.node));
                    peer.remember(report, edge, decision);
                    Order::Apply(Box::new(decision.request(self.fence, report.basis.clone())))
                }
                _ => continue,
            };
            peer.proxy.begin();
            orders.push((id, order));
        }
        orders
    }

    fn edge(&mut self, node: Arc<Node>, now: Now) -> Option<Edge> {
        let view = self.observed.node(node.id);
        let report = view.proxy().filter(|_| view.silence.is_none())?;
        let peer = self.peers.get_mut(&node.id)?;
        let (target, routing) = (
            self.planner.rollout.routing.render(Site::of(&self.fleet, &node)),
            self.planner.rollout.routing.fence_of(&node),
        );
        if peer.attempted != Some(routing) {
            peer.proxy.hurry();
        }
        let baseline = peer.baseline(report, &target);
        let (applied, is_manual) = (report.basis.applied, view.manual().is_some());
        if is_manual {
            // No apply comes to prune those that were fetched after each edit.
            peer.renders
                .retain(|render| [applied, report.basis.worker_ops].contains(&Some(render.id())));
        }
        let need = if applied == Some(target.id())
            && view.has_acknowledged(routing)
            && report.rejection.is_none()
        {
            Need::Nothing
        } else if !peer.proxy.is_open(now.moment) {
            Need::Patience
        } else if applied.is_some() && baseline.applied.is_none() && peer.unreadable != applied {
            Need::Baseline
        } else if is_manual {
            Need::Patience
        } else {
            Need::Apply
        };
        if need == Need::Nothing && !peer.renders.iter().any(|render| render.id() == target.id()) {
            peer.renders.push(target.clone());
        }
        Some(Edge {
            has_worker: report.basis.worker.is_some(),
            is_manual,
            node,
            target,
            baseline,
            need,
        })
    }
}

/// Proxies with the same target and equivalent baselines share one diff.
fn decide(edges: &[Edge]) -> Vec<Rc<Decision>> {
    let mut decisions: Vec<Rc<Decision>> = Vec::new();
    for edge in edges {
        let twin = |(other, _): &(&Edge, _)| {
            other.target.id() == edge.target.id() && other.baseline.is_equivalent(&edge.baseline)
        };
        let shared =
            edges.iter().zip(&decisions).find(twin).map(|(_, decision)| Rc::clone(decision));
        decisions.push(shared.unwrap_or_else(|| Rc::new(diff(&edge.target, &edge.baseline))));
    }
    decisions
}

impl Engine {
    /// A proxy's baseline, and the render that it should have.
    fn standing(&self, edge: &Node) -> (Baseline, Arc<Render>) {
        let target =
            self.planner.rollout.routing.renderer().clone().render(Site::of(&self.fleet, edge));
        let known = self.peers.get(&edge.id).zip(self.observed.node(edge.id).proxy());
        (known.map(|(peer, report)| peer.baseline(report, &target)).unwrap_or_default(), target)
    }

    pub fn applied_render(&self, name: &NodeName) -> Result<Arc<Render>, Problem> {
        let local = self.fleet.local_proxies().find(|node| node.name == *name);
        let (baseline, _) =
            self.standing(local.map_or_else(|| self.fleet.existing_edge(name), Ok)?);
        baseline.applied.ok_or_else(|| {
            Problem::new(ProblemCode::NotFound, format_args!("what {name} runs is not known"))
        })
    }

    pub fn proxy_diffs(&self) -> Vec<ProxyDiff> {
        self.fleet
            .edges()
            .chain(self.fleet.local_proxies())
            .map(|edge| self.proxy_diff(edge))
            .collect()
    }

    pub(super) fn proxy_diff(&self, edge: &Node) -> ProxyDiff {
        let (baseline, target) = self.standing(edge);
        let Decision { reload_decision, ops, files, .. } = diff(&target, &baseline);
        let changed_files = files
            .files
            .into_iter()
            .filter(|file| file.text.is_some())
            .map(|file| file.name)
            .collect();
        let applied = baseline.applied.map(|render| render.id());
        ProxyDiff {
            name: edge.name.clone(),
            applied,
            wanted: target.id(),
            reload_decision,
            ops,
            changed_files,
        }
    }
}

impl Peer {
    fn baseline(&self, report: &ProxyReport, target: &Arc<Render>) -> Baseline {
        let known = || self.renders.iter().chain([target]);
        Baseline::reported(report, |id| known().find(|render| render.id() == id).cloned())
    }

    /// Keeps every render that the proxy could name after this apply, whatever its outcome.
    fn remember(&mut self, report: &ProxyReport, edge: &Edge, decision: &Decision) {
        let named = [report.basis.applied, report.basis.worker_ops];
        self.renders
            .retain(|render| named.contains(&Some(render.id())) && render.id() != edge.target.id());
        self.renders.push(edge.target.clone());
        self.renders.extend(decision.in_place.as_ref().map(|in_place| in_place.worker.clone()));
    }
}

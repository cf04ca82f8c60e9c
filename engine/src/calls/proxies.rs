//! Brings each proxy to the newest render. A render that needs a reload reaches one proxy first.

use std::rc::Rc;
use std::sync::Arc;

use planner::proxy::diff::{Baseline, Decision, diff};
use planner::proxy::render::Site;
use planner::proxy::routing::Routing;
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::base::units::Moment;
use shared::haproxy::decision::Verdict;
use shared::haproxy::render::Render;
use shared::wire::node::NodeReport;
use shared::wire::proxy::{ApplyAck, ApplyRequest, Outcome, ProxyDiff, ProxyReport};
use shared::wire::tally::TallyOrder;
use shared::wire::{Fence, Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::{NodeView, Observed};
use state::records::Node;

use super::lane::Lane;
use crate::messages::Order;

/// The calls to one node's proxy.
#[derive(Default)]
pub struct ProxyCalls {
    lane: Lane,
    /// Renders that it may name as its baseline.
    renders: Vec<Arc<Render>>,
    /// The routing fence that its last apply was for.
    attempted: Option<Fence>,
    /// An applied render that it could not hand over.
    unreadable: Option<Digest>,
}

/// A proxy that answers, and where it stands.
pub struct AnsweringProxy<'a> {
    node: NodeId,
    report: &'a ProxyReport,
    /// The routing fence of the target.
    routing: Fence,
    target: Arc<Render>,
    baseline: Baseline,
    has_worker: bool,
    is_manual: bool,
    need: Need,
    tallies: Vec<TallyOrder>,
    local_ports: Vec<u16>,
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

impl ProxyCalls {
    pub fn lane(&self) -> &Lane {
        &self.lane
    }

    pub fn hurry(&mut self) {
        self.lane.hurry();
    }

    pub fn baseline(&self, report: &ProxyReport, target: &Arc<Render>) -> Baseline {
        let known = || self.renders.iter().chain([target]);
        Baseline::reported(report, |id| known().find(|render| render.id() == id).cloned())
    }

    /// `None` if the proxy does not answer.
    pub fn assess<'a>(
        &mut self,
        node: &Node,
        view: &'a NodeView,
        fleet: &Fleet,
        routing: &mut Routing,
        now: Moment,
    ) -> Option<AnsweringProxy<'a>> {
        let report = view.proxy().filter(|_| view.silence.is_none())?;
        let target = routing.render(Site::of(fleet, node));
        let (all_tallies, routing) = (routing.tallies(), routing.fence_of(node));
        if self.attempted != Some(routing) {
            self.lane.hurry();
        }
        let baseline = self.baseline(report, &target);
        let (applied, is_manual) = (report.basis.applied, view.manual().is_some());
        if is_manual {
            // No apply comes to prune those that were fetched after each edit.
            self.renders
                .retain(|render| [applied, report.basis.worker_ops].contains(&Some(render.id())));
        }
        let need = if applied == Some(target.id())
            && view.has_acknowledged(routing)
            && report.rejection.is_none()
        {
            Need::Nothing
        } else if !self.lane.is_open(now) {
            Need::Patience
        } else if applied.is_some() && baseline.applied.is_none() && self.unreadable != applied {
            Need::Baseline
        } else if is_manual {
            Need::Patience
        } else {
            Need::Apply
        };
        if need == Need::Nothing && !self.renders.iter().any(|render| render.id() == target.id()) {
            self.renders.push(target.clone());
        }
        let has_worker = report.basis.worker.is_some();
        let tallies =
            if need == Need::Apply { all_tallies.orders(fleet, node, report) } else { Vec::new() };
        let local = fleet.local_ports_on(node.id).take_while(|_| need == Need::Apply);
        let local_ports = local.flat_map(|it| it.ports()).map(|(_, port)| port).collect();
        Some(AnsweringProxy {
            node: node.id,
            report,
            routing,
            target,
            baseline,
            has_worker,
            is_manual,
            need,
            tallies,
            local_ports,
        })
    }

    pub fn begin(
        &mut self,
        proxy: &AnsweringProxy,
        decision: &Decision,
        fence: Fence,
    ) -> Option<Order> {
        let order = match proxy.need {
            Need::Nothing | Need::Patience => return None,
            Need::Baseline => Order::FetchRender,
            Need::Apply => {
                self.attempted = Some(proxy.routing);
                self.remember(proxy, decision);
                let request = decision.request(fence, proxy.report.basis.clone());
                Order::Apply(Box::new(ApplyRequest {
                    tallies: Some(proxy.tallies.clone()),
                    local_ports: proxy.local_ports.clone(),
                    ..request
                }))
            }
        };
        self.lane.begin();
        Some(order)
    }

    /// Keeps every render that the proxy could name after this apply, whatever its outcome.
    fn remember(&mut self, proxy: &AnsweringProxy, decision: &Decision) {
        let named = [proxy.report.basis.applied, proxy.report.basis.worker_ops];
        self.renders.retain(|render| {
            named.contains(&Some(render.id())) && render.id() != proxy.target.id()
        });
        self.renders.push(proxy.target.clone());
        self.renders.extend(decision.in_place.as_ref().map(|in_place| in_place.worker.clone()));
    }

    pub fn end_apply(
        &mut self,
        answer: Result<Box<ApplyAck>, Problem>,
        now: Moment,
    ) -> Option<Arc<NodeReport>> {
        let ack = match answer {
            Ok(ack) if matches!(ack.outcome, Outcome::Rejected { .. }) => {
                self.lane.fail(now, None);
                ack
            }
            answer => self.lane.end(answer, now)?,
        };
        Some(Arc::new(ack.report))
    }

    pub fn end_fetch(
        &mut self,
        answer: Result<Arc<Render>, Problem>,
        view: &NodeView,
        now: Moment,
    ) {
        if answer.as_ref().is_err_and(|problem| problem.code != ProblemCode::Unavailable) {
            self.unreadable = view.proxy().and_then(|proxy| proxy.basis.applied);
        }
        self.renders.extend(self.lane.end(answer, now));
    }
}

impl AnsweringProxy<'_> {
    pub fn node(&self) -> NodeId {
        self.node
    }
}

/// The proxies to look at, in sets within which a reload is tried on one first.
pub fn reload_groups<'a>(
    fleet: &'a Fleet,
    observed: &Observed,
    routing: &Routing,
) -> Vec<Vec<&'a Arc<Node>>> {
    let is_behind = |node: &&Arc<Node>| {
        let view = observed.node(node.id);
        !view.has_acknowledged(routing.fence_of(node))
            || view.proxy().is_some_and(|it| it.rejection.is_some())
    };
    // A local proxy's render holds nothing of the operator's, so it needs no trial on another.
    let locals = fleet.local_proxies().filter(is_behind).map(|node| vec![node]);
    [fleet.edges().collect()].into_iter().chain(locals).collect()
}

/// Those of one set that need not wait for another's reload, each with its diff.
pub fn whose_turn(mut proxies: Vec<AnsweringProxy<'_>>) -> Vec<(AnsweringProxy<'_>, Rc<Decision>)> {
    if proxies.iter().all(|proxy| matches!(proxy.need, Need::Nothing | Need::Patience)) {
        return Vec::new();
    }
    proxies.sort_by_key(|proxy| !proxy.baseline.reload_pending);
    let decisions = decide(&proxies);
    let mut all: Vec<_> = proxies.into_iter().zip(decisions).collect();
    let reloads = |decision: &Decision| decision.reload_decision.verdict == Verdict::Reload;
    let serving = || all.iter().filter(|(proxy, _)| proxy.has_worker && !proxy.is_manual);
    let proven = serving().any(|(_, decision)| !reloads(decision));
    let trial = serving().next().map(|(proxy, _)| proxy.node);
    all.retain(|(proxy, decision)| {
        let may_reload = proven
            || trial == Some(proxy.node)
            || !proxy.has_worker
            || proxy.baseline.reload_pending;
        may_reload || proxy.need != Need::Apply || !reloads(decision)
    });
    all
}

/// Proxies with the same target and equivalent baselines share one diff.
fn decide(proxies: &[AnsweringProxy]) -> Vec<Rc<Decision>> {
    let mut decisions: Vec<Rc<Decision>> = Vec::new();
    for proxy in proxies {
        let twin = |(other, _): &(&AnsweringProxy, _)| {
            other.target.id() == proxy.target.id() && other.baseline.is_equivalent(&proxy.baseline)
        };
        let shared =
            proxies.iter().zip(&decisions).find(twin).map(|(_, decision)| Rc::clone(decision));
        decisions.push(shared.unwrap_or_else(|| Rc::new(diff(&proxy.target, &proxy.baseline))));
    }
    decisions
}

/// What an apply would do now.
pub fn describe(node: &Node, baseline: Baseline, target: &Arc<Render>) -> ProxyDiff {
    let Decision { reload_decision, ops, files, .. } = diff(target, &baseline);
    let changed_files =
        files.files.into_iter().filter(|file| file.text.is_some()).map(|file| file.name).collect();
    let applied = baseline.applied.map(|render| render.id());
    ProxyDiff {
        name: node.name.clone(),
        applied,
        wanted: target.id(),
        reload_decision,
        ops,
        changed_files,
    }
}

//! Takes in what the Links hear, and decides when a silent node counts as lost.

use std::sync::Arc;

use planner::Now;
use planner::observed::NodeView;
use shared::ids::NodeId;
use shared::units::Moment;
use shared::wire::node::NodeReport;
use shared::wire::proxy::Outcome;
use shared::wire::{Problem, ProblemCode};

use super::lane::Lane;
use super::{Engine, News};

const AHEAD: &str = "it has taken orders that this coordinator's store does not know of, so the \
                     store is out of date and the node is left alone";

/// Ends a call, and returns its answer if it succeeded.
fn settle<T>(lane: &mut Lane, answer: Result<T, Problem>, now: Now) -> Option<T> {
    match answer {
        Ok(answer) => {
            lane.succeed();
            Some(answer)
        }
        Err(problem) => {
            // These two mend themselves with the next report.
            let passing =
                matches!(problem.code, ProblemCode::Unavailable | ProblemCode::StaleBaseline);
            lane.fail(now.moment, Some(problem.detail).filter(|_| !passing));
            None
        }
    }
}

impl Engine {
    pub fn handle(&mut self, node: NodeId, news: News, now: Now) {
        let (Some(peer), Some(view)) =
            (self.peers.get_mut(&node), self.observed.nodes.get_mut(&node))
        else {
            return;
        };
        self.due.insert(node);
        let answer = match news {
            News::Heard(report) => return self.heard(node, report, now),
            News::Silent(problem) => return self.silent(node, problem.detail),
            News::ReplicasPut(answer) => settle(&mut peer.replicas, answer, now),
            News::BlobShipped(answer) => settle(&mut peer.blobs, answer, now),
            News::Applied(Ok(ack)) if matches!(ack.outcome, Outcome::Rejected { .. }) => {
                peer.proxy.fail(now.moment, None);
                Some(Arc::new(ack.report))
            }
            News::Applied(answer) => {
                settle(&mut peer.proxy, answer, now).map(|ack| Arc::new(ack.report))
            }
            News::RenderFetched(answer) => {
                if answer.as_ref().is_err_and(|problem| problem.code != ProblemCode::Unavailable) {
                    peer.unreadable = view.proxy().and_then(|proxy| proxy.basis.applied);
                }
                peer.renders.extend(settle(&mut peer.proxy, answer, now));
                None
            }
        };
        let lanes = [&peer.replicas, &peer.blobs, &peer.proxy];
        view.refusal = lanes.into_iter().find_map(|lane| lane.refusal.clone());
        // Only the watch, whose answers are in order, may tell of a restart of the agent.
        let boot = view.report().map(|known| known.version.boot);
        if let Some(report) = answer.filter(|report| Some(report.version.boot) == boot) {
            self.take_report(node, report);
        }
    }

    fn heard(&mut self, node: NodeId, report: Option<Arc<NodeReport>>, now: Now) {
        let (Some(peer), Some(view)) =
            (self.peers.get_mut(&node), self.observed.nodes.get_mut(&node))
        else {
            return;
        };
        let taken = report.iter().flat_map(|report| {
            [report.workloads.fence, report.proxy.as_ref().and_then(|proxy| proxy.acknowledged)]
        });
        peer.ahead |= taken.flatten().any(|taken| !self.fence.covers(taken));
        view.heard = now.moment;
        if peer.ahead {
            view.silence = Some(AHEAD.into());
            return;
        }
        if view.silence.take().is_some() || view.report().is_none() {
            [&mut peer.replicas, &mut peer.blobs, &mut peer.proxy]
                .into_iter()
                .for_each(Lane::hurry);
            self.fading.remove(&node);
            self.arrived.insert(node);
        }
        if let Some(report) = report {
            self.take_report(node, report);
        }
    }

    fn silent(&mut self, node: NodeId, why: String) {
        let Some(view) = self.observed.nodes.get_mut(&node) else { return };
        if view.silence.replace(why).is_none() && !view.lost {
            self.fading.insert(node);
        }
    }

    fn take_report(&mut self, node: NodeId, report: Arc<NodeReport>) {
        let Some(view) = self.observed.nodes.get_mut(&node) else { return };
        let old = view.report().cloned();
        let stale = |old: &Arc<NodeReport>| {
            old.version.boot == report.version.boot
                && old.version.sequence >= report.version.sequence
        };
        if old.as_ref().is_some_and(stale) {
            return;
        }
        view.set_report(report.clone());
        let changed = self.fleet.replicas_on(node).filter(|replica| {
            let before = old.as_ref().map(|old| old.workloads.replica(replica.id));
            before != Some(report.workloads.replica(replica.id))
                || !replica.phase.is_wanted_on_node()
        });
        let mut services: Vec<_> = changed.map(|replica| replica.service.clone()).collect();
        if old.as_ref().map(|old| &old.proxy) != Some(&report.proxy) && report.proxy.is_some() {
            services.extend(self.rollout.awaiting_proxies().cloned());
        }
        self.fleet.touched.services.extend(services);
    }

    fn lost_at(&self, view: &NodeView) -> Moment {
        view.heard + self.fleet.settings().fleet.lost_after
    }

    pub(super) fn next_loss(&self) -> Option<Moment> {
        self.fading.iter().map(|node| self.lost_at(self.observed.node(*node))).min()
    }

    pub(super) fn review_contacts(&mut self, now: Now) {
        let overdue = |node: &&NodeId| self.lost_at(self.observed.node(**node)) <= now.moment;
        for node in self.fading.iter().filter(overdue).copied().collect::<Vec<_>>() {
            self.fading.remove(&node);
            self.set_lost(node, true, now);
        }
        for node in self.arrived.clone() {
            if self.observed.node(node).silence.is_none() {
                self.set_lost(node, false, now);
                self.fleet.welcome(node);
                planner::rollout::cover_node(&mut self.fleet, &self.observed, node, now);
            }
        }
    }

    fn set_lost(&mut self, node: NodeId, lost: bool, now: Now) {
        let Some(view) = self.observed.nodes.get_mut(&node).filter(|view| view.lost != lost) else {
            return;
        };
        view.lost = lost;
        let what = if lost { "is lost" } else { "is back" };
        self.fleet.log(now, None, format!("{} {what}", self.fleet.node_name(node)));
        let services: Vec<_> = self.fleet.replicas_on(node).map(|r| r.service.clone()).collect();
        self.fleet.touched.services.extend(services);
    }
}

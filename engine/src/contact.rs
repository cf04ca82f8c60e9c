//! Takes in what the Links hear, and decides when a silent node counts as lost.

use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::{Moment, Now};
use shared::wire::node::NodeReport;
use shared::wire::proxy::Outcome;
use shared::wire::replica::{ReplicaReport, RunState};
use shared::wire::{Problem, ProblemCode};
use state::fleet::disruptions::Disruption;
use state::observed::NodeView;
use state::records::Lifecycle;

use crate::lane::Lane;
use crate::{Engine, News};

/// Ends a call, and returns its answer if it succeeded.
fn settle<T>(lane: &mut Lane, answer: Result<T, Problem>, now: Now) -> Option<T> {
    match answer {
        Ok(answer) => {
            lane.succeed();
            Some(answer)
        }
        Err(problem) => {
            // These mend themselves with the next report.
            let passing = matches!(
                problem.code,
                ProblemCode::Unavailable | ProblemCode::StaleBaseline | ProblemCode::ManualMode
            );
            lane.fail(now.moment, Some(problem.detail).filter(|_| !passing));
            lane.unstored_at = Some(now.moment).filter(|_| problem.code == ProblemCode::Storage);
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
            News::Silent(problem) => return self.silent(node, problem.detail, now),
            News::ReplicasPut(answer) => {
                self.pacing.end(node);
                if answer.as_ref().is_err_and(|problem| problem.code != ProblemCode::ManualMode) {
                    peer.offered = None;
                }
                settle(&mut peer.replicas, answer, now)
            }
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
        // Only the watch, whose answers are in order, may tell of a restart of the agent.
        let boot = view.report().map(|known| known.version.boot);
        self.show_refusals(node);
        if let Some(report) = answer.filter(|report| Some(report.version.boot) == boot) {
            self.take_report(node, report, now);
        }
    }

    /// Whether each has reported, or failed to, since this coordinator took office.
    pub fn has_tried_every_node(&self) -> bool {
        self.observed.nodes.values().all(|view| view.report().is_some() || view.silence.is_some())
    }

    fn show_refusals(&mut self, node: NodeId) {
        let (Some(peer), Some(view)) = (self.peers.get(&node), self.observed.nodes.get_mut(&node))
        else {
            return;
        };
        let lanes = [&peer.replicas, &peer.blobs, &peer.proxy];
        view.refusal = lanes.into_iter().find_map(|lane| lane.refusal.clone());
        let unstored =
            lanes.into_iter().filter_map(|lane| lane.unstored_at.zip(lane.refusal.clone()));
        match unstored.max() {
            Some(latest) => self.observed.cannot_store.insert(node, latest),
            None => self.observed.cannot_store.remove(&node),
        };
    }

    fn heard(&mut self, node: NodeId, report: Option<Arc<NodeReport>>, now: Now) {
        report.iter().for_each(|report| self.check_progress(node, report));
        let (Some(peer), Some(view)) =
            (self.peers.get_mut(&node), self.observed.nodes.get_mut(&node))
        else {
            return;
        };
        view.heard = now.moment;
        if view.silence.take().is_some() || view.report().is_none() {
            [&mut peer.replicas, &mut peer.blobs, &mut peer.proxy]
                .into_iter()
                .for_each(Lane::hurry);
            self.silent.remove(&node);
            self.fading.remove(&node);
            self.arrived.insert(node);
        }
        if let Some(report) = report {
            self.take_report(node, report, now);
        }
    }

    fn silent(&mut self, node: NodeId, why: String, now: Now) {
        let Some(view) = self.observed.nodes.get_mut(&node) else { return };
        let is_member =
            self.fleet.node(node).is_some_and(|node| node.lifecycle == Lifecycle::Ready);
        // It may have been well until its next heartbeat was due.
        if view.silence.replace(why).is_none() {
            view.heard = now.moment.min(view.heard + self.heartbeat);
        }
        if is_member && self.silent.insert(node) && !view.lost {
            self.fading.insert(node);
            self.hurry_provider(node);
        }
    }

    fn take_report(&mut self, node: NodeId, report: Arc<NodeReport>, now: Now) {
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
        let runtimes =
            |it: &NodeReport| (it.host.docker_problem.is_some(), it.host.haproxy_problem.is_some());
        let has_news = old.as_ref().is_some_and(|old| {
            old.host.image_volumes != report.host.image_volumes
                || runtimes(old) != runtimes(&report)
        });
        if self.fleet.node(node).is_some_and(|record| !record.agrees_with(&report.host)) || has_news
        {
            self.arrived.insert(node);
        }
        if let Some(peer) =
            self.peers.get_mut(&node).filter(|_| report.workloads.missing_blobs.is_empty())
        {
            peer.blobs.drop_refusal();
            self.show_refusals(node);
        }
        if old.as_ref().is_none_or(|old| old.host != report.host) {
            self.fleet.mark_upkeep();
        }
        let changed = self.fleet.replicas_on(node).filter(|replica| {
            let before = old.as_ref().map(|old| old.workloads.replica(replica.id));
            before != Some(report.workloads.replica(replica.id))
                || !replica.phase.is_wanted_on_node()
        });
        let mut services = Vec::new();
        for replica in changed {
            let is_ready = |it: &ReplicaReport| it.state == RunState::Ready;
            let can_wait = report.workloads.replica(replica.id).is_some_and(is_ready);
            match can_wait.then(|| self.pacing.postponed()).flatten() {
                Some(postponed) => drop(postponed.insert(replica.service.clone())),
                None => services.push(replica.service.clone()),
            }
        }
        if old.as_ref().map(|old| &old.proxy) != Some(&report.proxy) && report.proxy.is_some() {
            services.extend(self.planner.rollout.handovers.awaiting_proxies().cloned());
        }
        self.fleet.mark_services(services);
        if old.as_ref().is_some_and(|old| old.host.manual.is_some()) != report.host.manual.is_some()
        {
            self.note_change_of_hands(node, now);
        }
        // What a node's first report tells of may have been counted before a restart.
        if let Some(old) = old {
            self.count_failures(&old, &report);
        }
    }

    fn count_failures(&mut self, old: &NodeReport, new: &NodeReport) {
        for report in new.workloads.replicas.iter().filter(|report| report.failure_count > 0) {
            let before = old.workloads.replica(report.id).map_or(0, |old| old.failure_count);
            let more = report.failure_count.saturating_sub(before);
            if let Some(replica) = self.fleet.replica(report.id).filter(|_| more > 0) {
                self.disruptions.add(
                    Disruption::Failure(replica.service.clone()),
                    more.into(),
                    &self.fleet,
                );
            }
        }
    }

    fn lost_at(&self, view: &NodeView) -> Moment {
        view.heard + self.fleet.settings().fleet.lost_after
    }

    pub(super) fn next_loss(&self) -> Option<Moment> {
        self.fading.iter().map(|node| self.lost_at(self.observed.node(*node))).min()
    }

    pub(super) fn next_pulse(&self) -> Option<Moment> {
        let pulse = self.fleet.settings().fleet.lost_after.duration() / 4;
        self.planned_at.map(|at| at + pulse)
    }

    /// Time that passed while this process did not run counts against no node and no operation.
    pub(super) fn watch_for_pause(&mut self, now: Now) {
        let lost_after = self.fleet.settings().fleet.lost_after;
        let gap = now.moment - self.planned_at.replace(now.moment).unwrap_or(now.moment);
        if gap <= std::mem::replace(&mut self.longest_gap, lost_after.duration() / 2) {
            return;
        }
        self.observed.nodes.values_mut().for_each(|view| view.heard = now.moment);
        self.observed.brake.note_pause(gap.into(), now.moment + lost_after);
        self.planner.forget_timers(&mut self.fleet);
    }

    /// Returns why it was engaged. The nodes that are silent now no longer count towards it.
    pub fn lift_brake(&mut self) -> Option<String> {
        let cause = self.observed.brake.cause()?;
        self.observed.brake.lift(&self.silent);
        Some(cause.to_string())
    }

    fn review_brake(&mut self, now: Now) {
        // A pause makes every call time out, and the silence that follows would hide the cause.
        self.announce_brake(now);
        let lost_after = self.fleet.settings().fleet.lost_after;
        self.observed.brake.review(
            &self.silent,
            || self.fleet.members().count(),
            now.moment,
            lost_after,
        );
        self.announce_brake(now);
    }

    fn announce_brake(&mut self, now: Now) {
        let cause = self.observed.brake.cause();
        if std::mem::replace(&mut self.was_braking, cause.is_some()) != cause.is_some() {
            let message = cause.map_or("the brake is lifted".into(), |cause| {
                format!("the brake holds all automatic moves, because {cause}")
            });
            self.fleet.log(now, None, message);
            self.planner.rollout.reconsider();
        }
    }

    pub(super) fn review_contacts(&mut self, now: Now) {
        self.review_brake(now);
        let overdue = |node: &&NodeId| self.lost_at(self.observed.node(**node)) <= now.moment;
        for node in self.fading.iter().filter(overdue).copied().collect::<Vec<_>>() {
            self.fading.remove(&node);
            self.set_lost(node, true, now);
        }
        for node in self.arrived.clone() {
            if self.observed.node(node).silence.is_none() {
                self.set_lost(node, false, now);
                self.fleet.welcome(node);
                if let Some(report) = self.observed.node(node).report() {
                    self.fleet.note_abilities(node, &report.host);
                    self.fleet.note_image_volumes(node, &report.host.image_volumes, now);
                }
                self.hurry_provider(node);
                planner::global_slots::cover_node(&mut self.fleet, &self.observed, node, now);
                self.planner.rollout.reconsider();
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
        if lost {
            self.fleet.note_lost_caller(node);
        }
        self.fleet.mark_services_on(node);
        self.fleet.mark_upkeep();
    }
}

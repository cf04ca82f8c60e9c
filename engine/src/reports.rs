//! Takes in a node's report, and marks the work that follows from what has changed in it.

use std::sync::Arc;

use planner::handover::Handovers;
use shared::base::ids::NodeId;
use shared::base::units::Now;
use shared::wire::node::NodeReport;
use shared::wire::replica::RunState;
use state::fleet::Fleet;
use state::fleet::disruptions::{Disruption, Disruptions};
use state::observed::Observed;

use crate::calls::NodeCalls;
use crate::contact::Contact;

/// All that a report can bear on.
pub struct ReportIntake<'a> {
    pub fleet: &'a mut Fleet,
    pub observed: &'a mut Observed,
    pub disruptions: &'a mut Disruptions,
    pub calls: &'a mut NodeCalls,
    pub contact: &'a mut Contact,
    pub handovers: &'a Handovers,
}

impl ReportIntake<'_> {
    pub fn take(&mut self, node: NodeId, report: &Arc<NodeReport>, now: Now) {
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
                || old.host.mesh.is_some() != report.host.mesh.is_some()
                || runtimes(old) != runtimes(report)
        });
        if self.fleet.node(node).is_some_and(|record| !record.agrees_with(&report.host)) || has_news
        {
            self.contact.note_arrival(node);
        }
        if report.workloads.missing_blobs.is_empty() {
            self.calls.note_no_blob_missing(node, self.observed);
        }
        if old.as_ref().is_none_or(|old| old.host != report.host) {
            self.fleet.mark_upkeep();
            self.fleet.mark_copies();
        }
        self.mark_services(node, old.as_deref(), report);
        if old.as_ref().is_some_and(|old| old.host.manual.is_some()) != report.host.manual.is_some()
        {
            self.note_manual_mode(node, now);
        }
        // What a node's first report tells of may have been counted before a restart.
        if let Some(old) = old {
            self.count_failures(&old, report);
        }
    }

    fn mark_services(&mut self, node: NodeId, old: Option<&NodeReport>, new: &NodeReport) {
        let mut services = Vec::new();
        for replica in self.fleet.replicas_on(node) {
            let reported = new.workloads.replica(replica.id);
            let is_same = old.is_some_and(|old| old.workloads.replica(replica.id) == reported);
            if is_same && replica.phase.is_wanted_on_node() {
                continue;
            }
            let can_wait = reported.is_some_and(|it| it.state == RunState::Ready);
            if !(can_wait && self.calls.postpone(&replica.service)) {
                services.push(replica.service.clone());
            }
        }
        if old.map(|old| &old.workloads.blobs) != Some(&new.workloads.blobs) {
            services.extend(self.fleet.planned_queueings().map(|it| it.service.clone()));
        }
        if old.map(|old| &old.proxy) != Some(&new.proxy) && new.proxy.is_some() {
            services.extend(self.handovers.awaiting_proxies().cloned());
        }
        self.fleet.mark_services(services);
    }

    /// The node's last report has begun or ended its manual mode.
    fn note_manual_mode(&mut self, node: NodeId, now: Now) {
        let name = self.fleet.node_name(node);
        let message = match self.observed.node(node).manual() {
            Some(manual) => format!("{name} is {manual}"),
            None => format!("{name} is out of manual mode"),
        };
        self.fleet.log(now, None, message);
        self.fleet.mark_services_on(node);
        self.contact.note_arrival(node);
        self.calls.hurry(node);
    }

    fn count_failures(&mut self, old: &NodeReport, new: &NodeReport) {
        for report in new.workloads.replicas.iter().filter(|report| report.failure_count > 0) {
            let before = old.workloads.replica(report.id).map_or(0, |old| old.failure_count);
            let more = report.failure_count.saturating_sub(before);
            if let Some(replica) = self.fleet.replica(report.id).filter(|_| more > 0) {
                self.disruptions.add(
                    Disruption::Failure(replica.service.clone()),
                    more.into(),
                    self.fleet,
                );
            }
        }
    }
}

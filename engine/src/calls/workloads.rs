//! Brings one node its wanted set, and the artifacts that it lacks.

use std::sync::Arc;

use planner::wanted::{artifacts_for, wanted_set};
use shared::base::ids::NodeId;
use shared::base::units::Moment;
use shared::wire::node::NodeReport;
use shared::wire::{Fence, Problem, ProblemCode};
use state::fleet::Fleet;

use super::lane::Lane;
use crate::messages::Order;

type Answer = Result<Arc<NodeReport>, Problem>;

pub struct WorkloadCalls {
    replicas: Lane,
    blobs: Lane,
    /// The fence at which its wanted set last changed.
    wanted: Fence,
    /// The fence of the last set that was sent, unless that call has failed.
    offered: Option<Fence>,
}

impl WorkloadCalls {
    pub fn new(wanted: Fence) -> Self {
        Self { replicas: Lane::default(), blobs: Lane::default(), wanted, offered: None }
    }

    pub fn lanes(&self) -> [&Lane; 2] {
        [&self.replicas, &self.blobs]
    }

    pub fn hurry(&mut self) {
        self.replicas.hurry();
        self.blobs.hurry();
    }

    pub fn wanted(&self) -> Fence {
        self.wanted
    }

    pub fn note_new_set(&mut self, fence: Fence) {
        self.wanted = fence;
        self.replicas.hurry();
    }

    /// Whether the node lacks its newest set, and may be called.
    pub fn is_set_due(&self, report: &NodeReport, now: Moment) -> bool {
        // A node in manual mode refuses a set, but takes the revocations in it, so it gets each once.
        let taken =
            if report.host.manual.is_some() { self.offered } else { report.workloads.fence };
        !taken.is_some_and(|taken| taken.covers(self.wanted)) && self.replicas.is_open(now)
    }

    pub fn put_set(&mut self, fleet: &Fleet, node: NodeId, fence: Fence) -> Order {
        self.replicas.begin();
        self.offered = Some(fence);
        Order::PutReplicas(wanted_set(fleet, node, fence).into())
    }

    pub fn end_put(&mut self, answer: Answer, now: Moment) -> Option<Arc<NodeReport>> {
        if answer.as_ref().is_err_and(|problem| problem.code != ProblemCode::ManualMode) {
            self.offered = None;
        }
        self.replicas.end(answer, now)
    }

    pub fn ship_blob(
        &mut self,
        fleet: &Fleet,
        node: NodeId,
        report: &NodeReport,
        now: Moment,
    ) -> Option<Order> {
        if report.host.manual.is_some() || !self.blobs.is_open(now) {
            return None;
        }
        // A node gets only the artifacts of its own replicas, whatever it asks for.
        let is_its_own = |digest: &&_| artifacts_for(fleet, node).contains(*digest);
        let digest = report.workloads.missing_blobs.iter().find(is_its_own)?;
        self.blobs.begin();
        Some(Order::ShipBlob(*digest))
    }

    pub fn end_shipment(&mut self, answer: Answer, now: Moment) -> Option<Arc<NodeReport>> {
        self.blobs.end(answer, now)
    }

    pub fn note_no_blob_missing(&mut self) {
        self.blobs.drop_refusal();
    }
}

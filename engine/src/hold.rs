//! A store that may be behind the fleet gives no orders, until an operator says which of the two counts.

use std::collections::BTreeMap;

use planner::recovery::{self, NodeAnswers};
use shared::api::recovery::{HoldCause, Resolution};
use shared::base::ids::{Epoch, NodeId};
use shared::base::units::Now;
use shared::wire::Fence;
use shared::wire::credentials::Revocations;
use shared::wire::node::{HostFacts, NodeReport};
use state::fleet::Fleet;
use state::records::{Lifecycle, Mark};

const MAX_STRANGERS: usize = 10_000;

pub struct HoldState {
    /// That of the orders that are being given.
    epoch: Epoch,
    /// How far the store had come when this epoch began.
    known: Mark,
    /// A node that has taken orders which the store knows nothing of.
    outrun_by: Option<NodeId>,
    /// The one that began the last hold, and was heard at its end. It cannot begin the next alone, or
    /// a node that lies could keep the fleet on hold and so escape `node rm`.
    heard_out: Option<NodeId>,
    /// Nodes with a certificate of the fleet, and no record.
    strangers: BTreeMap<NodeId, HostFacts>,
    /// The planner has yet to look at the fleet under a new epoch, so there is nothing to send.
    unplanned: bool,
}

impl HoldState {
    pub fn new(fleet: &Fleet) -> Self {
        Self {
            epoch: fleet.counters().epoch,
            known: Mark::of(fleet.counters()),
            outrun_by: None,
            heard_out: None,
            strangers: BTreeMap::new(),
            unplanned: false,
        }
    }

    pub fn begin(&self, cause: HoldCause, fleet: &mut Fleet, now: Now) {
        // Any record of a damaged store may be missing, so every node knows better.
        let damaged = matches!(cause, HoldCause::Damaged { .. });
        fleet.begin_hold(cause, if damaged { Mark::default() } else { self.known }, now);
    }

    pub fn is_holding(&self, fleet: &Fleet) -> bool {
        fleet.hold().is_some() || self.outrun_by.is_some() || self.has_new_epoch(fleet)
    }

    pub fn allows_orders(&self, fleet: &Fleet) -> bool {
        !self.is_holding(fleet) && !self.unplanned
    }

    /// The end of a hold has raised the epoch, and [`Self::begin_epoch`] is yet to follow.
    pub fn has_new_epoch(&self, fleet: &Fleet) -> bool {
        fleet.counters().epoch > self.epoch
    }

    pub fn begin_epoch(&mut self, fleet: &Fleet) {
        *self = Self { unplanned: true, heard_out: self.heard_out, ..Self::new(fleet) };
    }

    pub fn is_unplanned(&self) -> bool {
        self.unplanned
    }

    pub fn note_planned(&mut self) {
        self.unplanned = false;
    }

    fn cause(&self, fleet: &Fleet) -> Option<HoldCause> {
        let outrun = |node| HoldCause::OutOfDate { node: fleet.node_name(node).to_string() };
        fleet.hold().map(|hold| hold.cause.clone()).or(self.outrun_by.map(outrun))
    }

    pub fn notice(&self, fleet: &Fleet) -> Option<String> {
        self.cause(fleet).map(|cause| {
            format!(
                "the coordinator changes nothing, because {cause}. `tidewall resume` shows how \
                 the fleet differs from it"
            )
        })
    }

    /// A store that was put back by hand can have the right epoch, but never the later events.
    pub fn check_progress(
        &mut self,
        node: NodeId,
        report: &NodeReport,
        fence: Fence,
        fleet: &Fleet,
    ) {
        let proxy = report.proxy.as_ref().and_then(|proxy| proxy.acknowledged);
        let is_ahead = |taken: Fence| {
            !fence.covers(taken) || (taken.epoch < fence.epoch && taken.history > self.known.event)
        };
        let is_ignored = self.heard_out == Some(node) && fleet.members().nth(1).is_some();
        if !is_ignored && report.workloads.fence.into_iter().chain(proxy).any(is_ahead) {
            self.outrun_by.get_or_insert(node);
        }
    }

    /// Records a hold that a report has called for.
    pub fn record(&self, fleet: &mut Fleet, now: Now) {
        if fleet.hold().is_none()
            && !self.has_new_epoch(fleet)
            && let Some(cause) = self.cause(fleet)
        {
            fleet.begin_hold(cause, self.known, now);
        }
    }

    /// Returns whether the node is one that the end of the hold may bring in.
    pub fn note_stranger(&mut self, id: NodeId, host: &HostFacts, fleet: &Fleet) -> bool {
        let is_stranger = self.is_holding(fleet)
            && fleet.departure(id).is_none()
            && fleet.node(id).is_none_or(|node| node.lifecycle == Lifecycle::Expected)
            && self.strangers.len() < MAX_STRANGERS;
        if is_stranger {
            self.strangers.insert(id, host.clone());
        }
        is_stranger
    }

    pub fn nodes_to_ask(&self, fleet: &Fleet) -> BTreeMap<NodeId, HostFacts> {
        let members = fleet.nodes().filter(|node| node.lifecycle != Lifecycle::Expected);
        let members = members.map(|node| (node.id, node.host.clone()));
        self.strangers
            .clone()
            .into_iter()
            .chain(members)
            .filter(|_| self.is_holding(fleet))
            .collect()
    }

    pub fn end(
        &mut self,
        node_answers: &NodeAnswers,
        revocations: &Revocations,
        resolution: Resolution,
        who: &str,
        fleet: &mut Fleet,
        now: Now,
    ) {
        let has_answered = |node: &NodeId| node_answers.get(node).is_some_and(Result::is_ok);
        self.heard_out = self.outrun_by.filter(has_answered);
        recovery::resolve(fleet, node_answers, revocations, resolution, now);
        fleet.log(now, None, format!("{who} has ended the hold with --{resolution}"));
        fleet.audit(now, who, format!("resume --{resolution}"), None);
    }
}

//! A store that may be behind the fleet gives no orders, until an operator says which of the two counts.

use std::collections::BTreeMap;

use planner::recovery::{self, NodeAnswers};
use planner::round::Planner;
use shared::api::recovery::{HoldCause, HoldReport, Resolution};
use shared::base::ids::{Generation, NodeId};
use shared::base::units::Now;
use shared::wire::credentials::Revocations;
use shared::wire::node::{HostFacts, NodeReport};
use shared::wire::{Fence, Problem, ProblemCode};
use state::records::{Lifecycle, Mark};

use crate::Engine;

const MAX_STRANGERS: usize = 10_000;

pub(super) struct HoldState {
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
    pub unplanned: bool,
    seed: u64,
}

impl HoldState {
    pub fn new(known: Mark, seed: u64) -> Self {
        Self {
            known,
            outrun_by: None,
            heard_out: None,
            strangers: BTreeMap::new(),
            unplanned: false,
            seed,
        }
    }
}

impl Engine {
    /// For a store that is known to be empty, damaged or restored.
    #[must_use]
    pub fn holding(mut self, cause: HoldCause, now: Now) -> Self {
        // Any record of a damaged store may be missing, so every node knows better.
        let damaged = matches!(cause, HoldCause::Damaged { .. });
        let known = if damaged { Mark::default() } else { self.hold_state.known };
        self.fleet.begin_hold(cause, known, now);
        self
    }

    pub(super) fn is_holding(&self) -> bool {
        self.fleet.hold().is_some() || self.hold_state.outrun_by.is_some() || self.has_new_epoch()
    }

    pub(super) fn gives_orders(&self) -> bool {
        !self.is_holding() && !self.hold_state.unplanned
    }

    pub(super) fn has_new_epoch(&self) -> bool {
        self.fleet.counters().epoch > self.fence.epoch
    }

    pub fn refuse_on_hold(&self) -> Result<(), Problem> {
        self.hold_notice().map_or(Ok(()), |notice| Err(Problem::new(ProblemCode::Conflict, notice)))
    }

    pub(super) fn hold_cause(&self) -> Option<HoldCause> {
        let outrun = |node| HoldCause::OutOfDate { node: self.fleet.node_name(node).to_string() };
        self.fleet.hold().map(|hold| hold.cause.clone()).or(self.hold_state.outrun_by.map(outrun))
    }

    pub(super) fn hold_notice(&self) -> Option<String> {
        self.hold_cause().map(|cause| {
            format!(
                "the coordinator changes nothing, because {cause}. `tidewall resume` shows how \
                 the fleet differs from it"
            )
        })
    }

    /// A store that was put back by hand can have the right epoch, but never the later events.
    pub(super) fn check_progress(&mut self, node: NodeId, report: &NodeReport) {
        let proxy = report.proxy.as_ref().and_then(|proxy| proxy.acknowledged);
        let is_ahead = |taken: Fence| {
            !self.fence.covers(taken)
                || (taken.epoch < self.fence.epoch && taken.history > self.hold_state.known.event)
        };
        let is_ignored =
            self.hold_state.heard_out == Some(node) && self.fleet.members().nth(1).is_some();
        if !is_ignored && report.workloads.fence.into_iter().chain(proxy).any(is_ahead) {
            self.hold_state.outrun_by.get_or_insert(node);
        }
    }

    pub(super) fn store_hold(&mut self, now: Now) {
        if self.fleet.hold().is_none()
            && !self.has_new_epoch()
            && let Some(cause) = self.hold_cause()
        {
            self.fleet.begin_hold(cause, self.hold_state.known, now);
        }
    }

    /// Returns whether the node is one that the end of the hold may bring in.
    pub(super) fn note_stranger(&mut self, id: NodeId, host: &HostFacts) -> bool {
        let is_stranger = self.is_holding()
            && self.fleet.departure(id).is_none()
            && self.fleet.node(id).is_none_or(|node| node.lifecycle == Lifecycle::Expected)
            && self.hold_state.strangers.len() < MAX_STRANGERS;
        if is_stranger {
            self.hold_state.strangers.insert(id, host.clone());
        }
        is_stranger
    }

    /// Whom to ask what runs. Nobody, unless the fleet is on hold.
    pub fn witnesses(&self) -> BTreeMap<NodeId, HostFacts> {
        let members = self.fleet.nodes().filter(|node| node.lifecycle != Lifecycle::Expected);
        let members = members.map(|node| (node.id, node.host.clone()));
        self.hold_state
            .strangers
            .clone()
            .into_iter()
            .chain(members)
            .filter(|_| self.is_holding())
            .collect()
    }

    pub fn compare(&self, node_answers: &NodeAnswers, now: Now) -> HoldReport {
        recovery::compare(&self.fleet, node_answers, now)
    }

    /// Returns the differences that it has settled. Repeating it changes nothing.
    pub fn end_hold(
        &mut self,
        node_answers: &NodeAnswers,
        revocations: &Revocations,
        resolution: Resolution,
        who: &str,
        now: Now,
    ) -> HoldReport {
        self.store_hold(now);
        let report = self.compare(node_answers, now);
        if report.hold.is_some() {
            let has_answered = |node: &NodeId| node_answers.get(node).is_some_and(Result::is_ok);
            self.hold_state.heard_out = self.hold_state.outrun_by.filter(has_answered);
            recovery::resolve(&mut self.fleet, node_answers, revocations, resolution, now);
            self.fleet.log(now, None, format!("{who} has ended the hold with --{resolution}"));
            self.fleet.audit(now, who, format!("resume --{resolution}"), None);
        }
        report
    }

    /// Once the new epoch is on disk. All that the planner remembers is of the time before it.
    pub(super) fn take_charge(&mut self, now: Now) {
        let counters = self.fleet.counters();
        let seed = self.hold_state.seed.wrapping_add(counters.epoch.0);
        self.fence = Fence {
            fleet: counters.fleet,
            epoch: counters.epoch,
            generation: Generation(1),
            history: counters.event,
        };
        let heard_out = self.hold_state.heard_out;
        self.hold_state =
            HoldState { unplanned: true, heard_out, ..HoldState::new(Mark::of(counters), seed) };
        self.planner = Planner::new(self.fence, seed);
        self.fleet.mark_everything();
        let nodes: Vec<_> = self.fleet.nodes().map(|node| node.id).collect();
        self.arrived.extend(nodes.iter().filter(|id| self.observed.node(**id).report().is_some()));
        self.observed.nodes.values_mut().for_each(|view| view.heard = now.moment);
    }
}

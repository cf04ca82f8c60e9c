//! What callers may read. Nothing here changes the fleet.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use planner::leadership::successor;
use planner::proposal::{self, Proposal};
use planner::proxy::routing::Routing;
use planner::recovery::{self, NodeAnswers};
use planner::views::status::View;
use shared::api::absence::OwnStatus;
use shared::api::explanation::LossForecast;
use shared::api::plan::{Intent, Plan};
use shared::api::recovery::HoldReport;
use shared::api::status::{OperationStatus, Status};
use shared::base::ids::{EventId, NodeId, NodeName, OperationId, ReplicaId};
use shared::base::units::Now;
use shared::haproxy::render::Render;
use shared::spec::placement::NodeSelector;
use shared::wire::manual::HandBack;
use shared::wire::node::HostFacts;
use shared::wire::proxy::ProxyDiff;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::fleet::disruptions::Disruptions;
use state::records::{Node, Operation, Task};

use super::Engine;
use crate::{absence, manual};

impl Engine {
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn disruptions(&self) -> &Disruptions {
        &self.disruptions
    }

    pub fn cannot_store(&self) -> bool {
        self.store_failure.is_some()
    }

    pub fn view(&self) -> View<'_> {
        View {
            fleet: &self.fleet,
            observed: &self.observed,
            rollout: &self.planner.rollout,
            groups: &self.planner.groups,
            now: self.now,
        }
    }

    fn routing(&self) -> &Routing {
        &self.planner.rollout.routing
    }

    pub fn status(&self) -> Status {
        let failure = self.store_failure.as_ref();
        let warning = failure.map(|it| format!("no change can be stored: {}", it.cause));
        let unfinished = self
            .planner
            .is_unfinished()
            .then(|| "planning does not come to rest, which is a fault in Tidewall".into());
        self.view().status(
            [warning, unfinished, self.hold.notice(&self.fleet)].into_iter().flatten().collect(),
        )
    }

    /// Whether each has reported, or failed to, since this coordinator began to lead.
    pub fn has_tried_every_node(&self) -> bool {
        self.observed.nodes.values().all(|view| view.report().is_some() || view.silence.is_some())
    }

    /// The coordinator to hand over to, before any order of this round is sent.
    pub fn successor_of(&self, leader: &NodeName) -> Option<NodeName> {
        successor(&self.fleet, &self.observed.coordinators, leader).map(|it| it.name.clone())
    }

    fn propose(&self, intent: Intent, now: Now) -> Result<Proposal, Problem> {
        self.refuse_on_hold()?;
        planner::operations::propose(
            &self.fleet,
            &self.observed,
            self.routing().renderer(),
            intent,
            now,
        )
    }

    pub fn preview(&self, intent: Intent, now: Now) -> Result<Plan, Problem> {
        self.propose(intent, now).map(|proposal| proposal.plan)
    }

    /// Plans again, and refuses unless that gives what was reviewed.
    pub fn replan(&self, reviewed: &Plan, now: Now) -> Result<Proposal, Problem> {
        let fresh = self.propose(reviewed.intent.clone(), now)?;
        proposal::confirm(reviewed, &fresh.plan)?;
        Ok(fresh)
    }

    pub fn existing_operation(&self, id: OperationId) -> Result<&Arc<Operation>, Problem> {
        let unknown =
            || Problem::new(ProblemCode::NotFound, format_args!("there is no operation {id}"));
        self.fleet.operation(id).ok_or_else(unknown)
    }

    pub fn operation(&self, id: OperationId, after: EventId) -> Result<OperationStatus, Problem> {
        Ok(self.view().operation(self.existing_operation(id)?, Some(after)))
    }

    pub fn forecast_loss(&self, nodes: &[NodeSelector]) -> Result<LossForecast, Problem> {
        planner::placement::movement::forecast_loss(&self.fleet, &self.observed, nodes)
    }

    pub fn existing_task(&self, id: ReplicaId) -> Result<&Arc<Task>, Problem> {
        let unknown = || Problem::new(ProblemCode::NotFound, format_args!("there is no run {id}"));
        self.fleet.task(id).ok_or_else(unknown)
    }

    pub fn refuse_on_hold(&self) -> Result<(), Problem> {
        self.hold
            .notice(&self.fleet)
            .map_or(Ok(()), |notice| Err(Problem::new(ProblemCode::Conflict, notice)))
    }

    /// Whom to ask what runs. Nobody, unless the fleet is on hold.
    pub fn nodes_to_ask(&self) -> BTreeMap<NodeId, HostFacts> {
        self.hold.nodes_to_ask(&self.fleet)
    }

    pub fn compare(&self, node_answers: &NodeAnswers, now: Now) -> HoldReport {
        recovery::compare(&self.fleet, node_answers, now)
    }

    pub fn own_status(&self, id: NodeId, now: Now) -> Result<OwnStatus, Problem> {
        self.fleet.member(id)?;
        absence::own_status(id, self.status(), now)
    }

    pub fn peers_to_ask(&self, id: NodeId, address: SocketAddr) -> Result<Vec<Arc<Node>>, Problem> {
        absence::peers_to_ask(id, address, &self.fleet, &self.observed)
    }

    pub fn hand_back(&self, name: &NodeName) -> Result<HandBack, Problem> {
        manual::hand_back(name, &self.fleet, &self.observed, self.routing(), &self.calls)
    }

    pub fn applied_render(&self, name: &NodeName) -> Result<Arc<Render>, Problem> {
        let Self { fleet, observed, calls, .. } = self;
        let local = fleet.local_proxies().find(|node| node.name == *name);
        let node = local.map_or_else(|| fleet.existing_edge(name), Ok)?;
        let (baseline, _) = calls.baseline_and_target(node, fleet, observed, self.routing());
        baseline.applied.ok_or_else(|| {
            Problem::new(ProblemCode::NotFound, format_args!("what {name} runs is not known"))
        })
    }

    pub fn proxy_diffs(&self) -> Vec<ProxyDiff> {
        let Self { fleet, observed, calls, .. } = self;
        let nodes = fleet.edges().chain(fleet.local_proxies());
        nodes.map(|node| calls.proxy_diff(node, fleet, observed, self.routing())).collect()
    }
}

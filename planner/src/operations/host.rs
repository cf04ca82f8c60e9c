//! `node recycle`, `reboot`, `protect` and `unprotect`. These only note what is asked of a host. The
//! group controller takes it from there, by operations of its own, and ends this one.

use shared::api::plan::{BlockerCode, Change, Edit, Intent};
use shared::api::status::Failure;
use shared::api::upkeep::Reason;
use shared::base::digest::Digest;
use shared::base::ids::{NodeName, OperationId};
use shared::base::schedule::Window;
use shared::base::units::Now;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::records::{Duty, Lifecycle, Node, NodeUpkeep, Operation, Target, UpkeepRequest};

use super::Kind;
use super::runner::{self, Advance, Turn};
use crate::placement::exemption::{Exemption, exemption_given};
use crate::proposal::changes::update;
use crate::proposal::drafts::OwnDraft;
use crate::proposal::groups::check_progress;
use crate::proposal::{Proposer, edits};
use crate::step::Step;

fn with_request(
    proposer: &mut Proposer,
    node: &Node,
    request: UpkeepRequest,
    window: Option<&Window>,
) -> NodeUpkeep {
    let upkeep = proposer.fleet.upkeep_of(node);
    if let Some(window) = window.filter(|window| !request.now && !window.is_open(proposer.now.wall))
    {
        proposer
            .warnings
            .push(format!("{} waits for the window {window}; --now does not", node.name));
    }
    NodeUpkeep { request: Some(request), ..NodeUpkeep::clone(&upkeep) }
}

pub(super) fn recycle(
    proposer: &mut Proposer,
    names: &[NodeName],
    first: bool,
    now: bool,
) -> Result<(), Problem> {
    let (fleet, mut requested) = (proposer.fleet, Vec::new());
    for node in fleet.existing_nodes(names)? {
        let (name, group) = (&node.name, &node.grant.group);
        if let Some(why) = exemption_given(fleet, proposer.observed, node, true) {
            proposer.block(
                BlockerCode::NeverDeleted,
                name,
                format!("{name} cannot be recycled: {why}"),
            );
        } else {
            check_progress(proposer, group, fleet.group_spec(group));
        }
        let request = UpkeepRequest {
            operation: Default::default(),
            reason: Reason::Requested,
            first,
            now,
            stop_persistent: false,
        };
        requested.push(with_request(
            proposer,
            node,
            request,
            fleet.group_spec(group).recycle.window.as_ref(),
        ));
    }
    proposer.blockers.dedup();
    proposer.drafts.own = Some(Box::new(RequestDraft(requested)));
    Ok(())
}

pub(super) fn reboot(
    proposer: &mut Proposer,
    names: &[NodeName],
    now: bool,
    stop_persistent: bool,
) -> Result<(), Problem> {
    let (fleet, observed, mut requested) = (proposer.fleet, proposer.observed, Vec::new());
    for node in fleet.existing_nodes(names)? {
        let (name, view, rule) =
            (&node.name, observed.node(node.id), &fleet.group_spec(&node.grant.group).reboot);
        let stop_persistent = stop_persistent || rule.stop_persistent;
        let refusal = match view.report().filter(|_| view.answers()) {
            None => Some("it does not answer".into()),
            Some(report) if !report.host.can_reboot => {
                Some("its agent has no `reboot` setting".into())
            }
            Some(_)
                if fleet.upkeep_of(node).removal.is_some()
                    && fleet.upkeep_of(node).request.is_none() =>
            {
                Some("it is being removed".into())
            }
            Some(_) => (node.duty == Duty::InService
                && Exemption::is_last_edge(fleet, observed, node))
            .then(|| Exemption::LastEdge.to_string()),
        };
        if let Some(why) = refusal {
            proposer.block(
                BlockerCode::CannotReboot,
                name,
                format!("{name} cannot be rebooted: {why}"),
            );
            continue;
        }
        let drain = Intent::Drain {
            nodes: vec![name.clone()],
            stop_persistent,
            move_volumes: false,
            destinations: Vec::new(),
        };
        let drain =
            super::propose_growing(fleet, observed, &Default::default(), drain, proposer.now)?.plan;
        // Those will have ended by its turn.
        proposer.blockers.extend(
            drain
                .blockers
                .into_iter()
                .filter(|blocker| blocker.code != BlockerCode::OperationInProgress),
        );
        let stopped = fleet.services_on(node.id).into_iter().filter_map(|name| fleet.service(name));
        let stopped = stopped.filter(|service| {
            let moves =
                drain.moves.iter().any(|it| it.service == *service.name() && it.to.is_some());
            service.is_tied() && stop_persistent && !moves
        });
        proposer.warnings.extend(
            stopped
                .map(|service| format!("{} is down on {name} until that is back", service.name())),
        );
        if !drain.new_nodes.is_empty() {
            proposer
                .warnings
                .push(format!("the drain of {name} will add a node, for lack of room"));
        }
        let request = UpkeepRequest {
            operation: Default::default(),
            reason: Reason::Reboot,
            first: false,
            now,
            stop_persistent,
        };
        requested.push(with_request(proposer, node, request, rule.window.as_ref()));
    }
    proposer.drafts.own = Some(Box::new(RequestDraft(requested)));
    Ok(())
}

pub(super) fn protect(
    proposer: &mut Proposer,
    names: &[NodeName],
    protected: bool,
) -> Result<(), Problem> {
    let mut changed = Vec::new();
    for node in proposer.fleet.existing_nodes(names)? {
        let (name, upkeep) = (&node.name, proposer.fleet.upkeep_of(node));
        if protected && node.lifecycle == Lifecycle::Leaving {
            proposer.block(
                BlockerCode::NodeIsLeaving,
                name,
                format!("it is too late: {name} is being terminated"),
            );
        } else if upkeep.protected != protected {
            if upkeep
                .removal
                .as_ref()
                .is_some_and(|removal| removal.reason != Reason::Reboot && protected)
            {
                proposer.warnings.push(format!("this calls off the removal of {name}"));
            }
            changed.push(NodeUpkeep { protected, ..NodeUpkeep::clone(&upkeep) });
        }
    }
    proposer.drafts.own = Some(Box::new(ProtectionDraft(changed)));
    Ok(())
}

/// Its `result` holds the node's id, so a plan never acts on another host of the same name.
fn change(target: Target, upkeep: &NodeUpkeep, edits: Vec<Edit>) -> Change {
    Change { result: Some(Digest::of_json(&upkeep.node)), ..update(target, edits) }
}

struct RequestDraft(Vec<NodeUpkeep>);

impl OwnDraft for RequestDraft {
    fn targets(&self) -> Vec<Target> {
        self.0.iter().map(|upkeep| Target::Host(upkeep.name.clone())).collect()
    }

    fn changes(&self, fleet: &Fleet) -> Vec<Change> {
        let edits = |upkeep| edits::between(Default::default(), edits::of_request(fleet, upkeep));
        self.targets()
            .into_iter()
            .zip(&self.0)
            .map(|(target, it)| change(target, it, edits(it)))
            .collect()
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, _: Now) {
        for upkeep in self.0 {
            let request =
                upkeep.request.map(|request| UpkeepRequest { operation: operation.id, ..request });
            // Someone is waiting for this one, so it sits out no earlier failure.
            fleet.set_upkeep(NodeUpkeep { request, last_failure: None, ..upkeep });
        }
    }
}

struct ProtectionDraft(Vec<NodeUpkeep>);

impl OwnDraft for ProtectionDraft {
    fn targets(&self) -> Vec<Target> {
        self.0.iter().map(|upkeep| Target::Protection(upkeep.name.clone())).collect()
    }

    fn changes(&self, _: &Fleet) -> Vec<Change> {
        let edits =
            |is_on: bool| edits::between(edits::of_protection(!is_on), edits::of_protection(is_on));
        self.targets()
            .into_iter()
            .zip(&self.0)
            .map(|(target, it)| change(target, it, edits(it.protected)))
            .collect()
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, _: &mut Operation, _: Now) {
        for upkeep in self.0 {
            fleet.set_upkeep(upkeep);
        }
    }
}

pub(super) struct Protection;

impl Kind for Protection {
    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        runner::end_unfinished(step, operation, failure);
    }
}

pub(super) struct HostRequest;

impl Kind for HostRequest {
    /// The group controller takes its steps.
    fn advance(&self, _: Turn) -> Result<Advance, Failure> {
        Ok(Advance::Waits)
    }

    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        call_off(step, operation.id, failure);
    }

    /// It goes on until its nodes have been turned back, and keeps its first failure.
    fn abandon(&self, _: &mut Step, _: &Operation, _: Failure, _: Vec<String>) {}
}

/// The group controller's next step turns its nodes back. The first failure is the one that is kept.
pub(crate) fn call_off(step: &mut Step, id: OperationId, failure: Failure) {
    let running = step.fleet.operation(id).filter(|it| it.failure.is_none() && !it.is_settled());
    if let Some(operation) = running.cloned() {
        step.fleet.log(step.now, Some(id), format!("stopping: {}", failure.reason));
        step.fleet.set_operation(Operation {
            failure: Some(failure),
            paused: false,
            ..Operation::clone(&operation)
        });
    }
}

//! A node that takes itself out of service: for a shutdown, or for good.
//!
//! It has no stop logic of its own. It plans drains as an operator would, and notes how the node was,
//! so that a node can undo only what it has asked for itself.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use shared::api::absence::{Goal, Progress};
use shared::api::plan::{BlockerCode, Intent, Plan};
use shared::base::ids::{NodeId, NodeName, OperationId};
use shared::base::units::Now;
use shared::wire::Problem;
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Absence, Admission, Attempt, Duty, Node, Phase, Target};

use super::submit::{Growth, Submitter, approval_by};
use crate::global_slots::cover_node;
use crate::proxy::render::Renderer;

/// Takes the next step towards the goal. The changes are left in the fleet's journal.
pub fn advance(
    fleet: &mut Fleet,
    observed: &Observed,
    renderer: &Renderer,
    (node, goal): (NodeId, Goal),
    seed: u64,
    now: Now,
) -> Result<Progress, Problem> {
    let node = Node::clone(fleet.member(node)?);
    let rng = SmallRng::seed_from_u64(seed);
    let mut request =
        NodeRequest { fleet, observed, renderer, node, rng, now, progress: Progress::default() };
    match goal {
        Goal::Away => request.go_away()?,
        Goal::Back => request.come_back()?,
        Goal::Leave { dry_run } => request.leave(dry_run)?,
        Goal::Abandon => request.abandon()?,
    }
    Ok(request.progress)
}

/// One request of a node, and what has come of it so far.
struct NodeRequest<'a> {
    fleet: &'a mut Fleet,
    observed: &'a Observed,
    renderer: &'a Renderer,
    node: Node,
    rng: SmallRng,
    now: Now,
    progress: Progress,
}

/// Whether another operation is in its way.
fn must_wait(plan: &Plan) -> bool {
    !plan.executable && plan.blockers.iter().any(|it| it.code == BlockerCode::OperationInProgress)
}

impl NodeRequest<'_> {
    fn names(&self) -> Vec<NodeName> {
        vec![self.node.name.clone()]
    }

    fn drain(&self, stop_persistent: bool) -> Intent {
        Intent::Drain {
            nodes: self.names(),
            stop_persistent,
            move_volumes: false,
            destinations: Vec::new(),
        }
    }

    fn drain_proxy(&self) -> Option<Intent> {
        let serves = self.node.has_role(NodeRole::Edge) && self.node.duty == Duty::InService;
        serves.then(|| Intent::DrainProxy { proxy: self.node.name.clone() })
    }

    fn absence(&self) -> Option<Absence> {
        self.fleet.upkeep(self.node.id).and_then(|upkeep| upkeep.absence)
    }

    fn note(&mut self, edit: impl FnOnce(&mut Absence)) {
        let Node { id, admission, duty, .. } = self.node;
        let mut absence =
            self.absence().unwrap_or(Absence { admission, duty, drain: None, proxy_drain: None });
        edit(&mut absence);
        self.fleet.edit_upkeep(id, |upkeep| upkeep.absence = Some(absence));
    }

    fn forget_absence(&mut self) {
        self.fleet.edit_upkeep(self.node.id, |upkeep| upkeep.absence = None);
    }

    fn wait_for(&mut self, what: impl ToString) {
        self.progress.awaits.get_or_insert(what.to_string());
    }

    fn submitter(&mut self) -> Submitter<'_> {
        Submitter {
            fleet: self.fleet,
            observed: self.observed,
            renderer: self.renderer,
            now: self.now,
        }
    }

    fn describe(&mut self, plan: &Plan) {
        self.progress.blockers.extend(plan.blockers.iter().map(|it| it.message.clone()));
        if plan.executable && !plan.changes_nothing() {
            self.progress.steps.push(format!("{} {}", plan.mode, self.node.name));
            self.progress.steps.extend(plan.moves.iter().filter_map(|moved| {
                Some(format!("{}/{} moves to {}", moved.service, moved.slot, moved.to.as_ref()?))
            }));
        }
    }

    /// `None` if it must be tried again later.
    fn attempt(&mut self, intent: Intent) -> Result<Option<Attempt>, Problem> {
        let proposal = self.submitter().propose(intent, Growth::Forbidden)?;
        let plan = &proposal.plan;
        if must_wait(plan) {
            self.wait_for("another operation to end");
            return Ok(None);
        }
        self.describe(plan);
        if !plan.executable {
            return Ok(Some(Attempt::Blocked));
        } else if plan.changes_nothing() {
            return Ok(Some(Attempt::Needless));
        }
        let approval = approval_by(format!("node {}", self.node.name), &mut self.rng);
        let id = self.submitter().accept(proposal, approval);
        self.follow(id);
        Ok(Some(Attempt::Begun(id)))
    }

    fn follow(&mut self, id: OperationId) {
        let Some(operation) = self.fleet.operation(id).cloned() else { return };
        if !operation.state().has_ended() {
            self.wait_for(format_args!("operation {id} ({}) to end", operation.mode));
        } else if let Some(failure) = &operation.failure {
            self.progress.blockers.push(format!("operation {id} failed: {}", failure.reason));
        }
    }

    fn follow_attempts(&mut self) {
        let attempts = self.absence().into_iter().flat_map(|it| [it.drain, it.proxy_drain]);
        for attempt in attempts {
            if let Some(Attempt::Begun(id)) = attempt {
                self.follow(id);
            }
        }
    }

    /// Whether a reboot or a removal that the fleet has planned is in charge of the node.
    fn is_in_upkeep(&self) -> bool {
        let phase = self.fleet.upkeep(self.node.id).and_then(|upkeep| upkeep.phase());
        phase.is_some_and(|phase| phase.owns_the_node())
    }

    /// Returns whether it has to wait.
    fn await_others(&mut self) -> bool {
        if self.is_in_upkeep() {
            self.wait_for("its planned reboot or removal to end");
        }
        let name = &self.node.name;
        let operations = [Target::Node(name.clone()), Target::Edge(name.clone())]
            .map(|target| self.fleet.operation_on(&target).map(|operation| operation.id));
        for id in operations.into_iter().flatten() {
            self.follow(id);
        }
        self.progress.awaits.is_some()
    }

    fn go_away(&mut self) -> Result<(), Problem> {
        if self.is_in_upkeep() {
            if self.fleet.replicas_on(self.node.id).any(|replica| replica.phase != Phase::Gone) {
                self.wait_for("its planned drain to end");
            }
            return Ok(());
        }
        self.follow_attempts();
        let absence = self.absence();
        // Without either of these nothing tells users to go elsewhere, and its traffic would not cease.
        let spec = &self.fleet.settings().proxy;
        let can_divert = spec.ready_path.is_some() || !spec.before_drain.is_empty();
        if let Some(intent) = self.drain_proxy()
            && can_divert
            && absence.is_none_or(|absence| absence.proxy_drain.is_none())
            && let Some(attempt) = self.attempt(intent)?
        {
            self.note(|absence| absence.proxy_drain = Some(attempt));
        }
        if absence.is_some_and(|absence| absence.drain.is_some()) {
            return Ok(());
        }
        let attempt = match self.attempt(self.drain(true))? {
            // One slot with nowhere to go must not keep the others here.
            Some(Attempt::Blocked) => {
                self.attempt(Intent::Evacuate { node: self.node.name.clone() })?
            }
            attempt => attempt,
        };
        if let Some(Attempt::Begun(operation)) = attempt {
            self.fleet.note_displaced(self.node.id, self.fleet.moves_of(operation));
        }
        if attempt.is_some() {
            self.note(|absence| absence.drain = attempt);
            self.fleet.log(self.now, None, format!("{} is shutting down", self.node.name));
        }
        Ok(())
    }

    fn come_back(&mut self) -> Result<(), Problem> {
        let Some(absence) = self.absence() else { return Ok(()) };
        // It may shut down again before it is back in service.
        self.note(|absence| (absence.drain, absence.proxy_drain) = (None, None));
        let (id, name) = (self.node.id, self.node.name.clone());
        let view = self.observed.node(id);
        if !view.answers() || view.report().is_none() {
            self.wait_for("the coordinator to reach its agent");
        }
        if self.await_others() {
            return Ok(());
        }
        if absence.admission == Admission::Open && self.node.admission != Admission::Open {
            self.attempt(Intent::Uncordon { nodes: self.names() })?;
        } else if absence.admission < self.node.admission {
            self.fleet.set_admission(id, absence.admission);
            cover_node(self.fleet, self.observed, id, self.now);
        }
        if self.progress.awaits.is_some() {
            return Ok(());
        }
        // The operation goes on by itself, so a hook that fails is run only once.
        if (absence.duty, self.node.duty) != (Duty::InService, Duty::OutOfService)
            || self.attempt(Intent::ReturnProxy { proxy: name })?.is_some()
        {
            self.forget_absence();
        }
        Ok(())
    }

    fn leave(&mut self, dry_run: bool) -> Result<(), Problem> {
        if !dry_run {
            self.follow_attempts();
            if !self.progress.blockers.is_empty() {
                self.note(|absence| (absence.drain, absence.proxy_drain) = (None, None));
                return Ok(());
            } else if self.await_others() {
                return Ok(());
            }
        }
        // Nothing is begun unless all of it can be done.
        let name = self.node.name.clone();
        self.progress.blockers.extend(
            self.fleet
                .volumes_on(self.node.id)
                .map(|volume| format!("{name} holds the volume {}", volume.id)),
        );
        for intent in [Some(self.drain(false)), self.drain_proxy()].into_iter().flatten() {
            let plan = self.submitter().propose(intent, Growth::Forbidden)?.plan;
            if must_wait(&plan) {
                self.wait_for("another operation to end");
            } else if dry_run || !plan.executable {
                self.describe(&plan);
            }
        }
        if dry_run {
            self.progress.steps.push(format!("node rm {name}"));
        }
        if dry_run || !self.progress.blockers.is_empty() || self.progress.awaits.is_some() {
            return Ok(());
        }
        let drain = self.attempt(self.drain(false))?;
        if drain != Some(Attempt::Needless) {
            self.note(|absence| absence.drain = drain);
        } else if let Some(intent) = self.drain_proxy() {
            let attempt = self.attempt(intent)?;
            self.note(|absence| absence.proxy_drain = attempt);
        } else {
            self.remove(false)?;
        }
        Ok(())
    }

    fn abandon(&mut self) -> Result<(), Problem> {
        if self.observed.node(self.node.id).answers() {
            self.wait_for("the coordinator to see that its agent has stopped");
            return Ok(());
        }
        self.remove(true)
    }

    /// Its record goes at once, and with it the right to ask again.
    fn remove(&mut self, force: bool) -> Result<(), Problem> {
        if let Some(Attempt::Begun(_)) =
            self.attempt(Intent::RemoveNodes { nodes: self.names(), force })?
        {
            self.progress.awaits = None;
        }
        Ok(())
    }
}

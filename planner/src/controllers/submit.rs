//! How a controller gets a change made: it has an intent planned, as an operator would, and approves
//! the plan itself.

use rand::Rng;
use shared::api::plan::{Intent, Plan};
use shared::base::ids::{OperationId, RequestId};
use shared::base::text::joined;
use shared::base::units::Now;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::observed::Observed;

use crate::operations;
use crate::proposal::{self, Approval, Proposal};
use crate::proxy::render::Renderer;
use crate::step::Step;

/// Whether a plan may add nodes.
#[derive(Clone, Copy)]
pub(super) enum Growth {
    Allowed,
    Forbidden,
}

pub(super) struct Submitter<'a> {
    pub fleet: &'a mut Fleet,
    pub observed: &'a Observed,
    pub renderer: &'a Renderer,
    pub now: Now,
}

impl<'a> Submitter<'a> {
    pub fn new(step: &'a mut Step, renderer: &'a Renderer) -> Self {
        Self { fleet: step.fleet, observed: step.observed, renderer, now: step.now }
    }

    /// For the controller that is in charge of the nodes which the plan touches.
    pub fn propose(&mut self, intent: Intent, growth: Growth) -> Result<Proposal, Problem> {
        self.fleet.refresh_claims();
        let propose = match growth {
            Growth::Allowed => operations::propose_growing,
            Growth::Forbidden => operations::propose_within,
        };
        propose(self.fleet, self.observed, self.renderer, intent, self.now)
    }

    /// With every blocker that an operator would meet.
    pub fn propose_as_operator(&mut self, intent: Intent) -> Result<Proposal, Problem> {
        self.fleet.refresh_claims();
        operations::propose(self.fleet, self.observed, self.renderer, intent, self.now)
    }

    /// Its plan must be executable.
    pub fn accept(self, proposal: Proposal, approval: Approval) -> OperationId {
        let (plan, keys) = (proposal.plan.clone(), Default::default());
        proposal::accept(self.fleet, self.observed, proposal, plan, keys, approval, self.now)
    }
}

pub(super) fn approval_by(approver: impl Into<String>, rng: &mut impl Rng) -> Approval {
    Approval { approver: approver.into(), request: RequestId::from_bits(rng.random()) }
}

pub(super) fn why_blocked(plan: &Plan) -> String {
    joined(plan.blockers.iter().map(|blocker| &blocker.message), "; ")
}

//! A command that a message advises is first tried by the rules that would judge it.

use shared::api::plan::Intent;
use shared::base::units::Now;
use state::fleet::Fleet;
use state::observed::Observed;

use super::{DraftFn, Proposer, blockers, changes};

#[derive(Clone, Copy)]
pub(crate) struct Adviser<'a> {
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub now: Now,
    /// `None` within a trial, which advises nothing and so tries nothing more.
    pub draft: Option<DraftFn>,
}

impl Adviser<'_> {
    /// The first reason for which its plan would be refused, on the nodes that the fleet has. The
    /// intent has stored names.
    pub fn objection_to(self, intent: &Intent) -> Option<String> {
        let Some(draft) = self.draft else { return Some(String::new()) };
        let mut trial = Proposer::new(Adviser { draft: None, ..self });
        if let Err(problem) = trial.draft_and_check(draft, intent) {
            return Some(problem.detail);
        }
        let running = changes::as_they_run(self.fleet, self.observed, &trial.drafts, &trial.moves);
        let lost = blockers::unreachable_data(self.fleet, self.observed, &running);
        let all = blockers::interference(self.fleet, &trial.drafts).into_iter();
        all.chain(trial.blockers).chain(lost).map(|blocker| blocker.message).next()
    }

    pub fn would_take(self, intent: &Intent) -> bool {
        self.objection_to(intent).is_none()
    }

    /// `advice`, if that plan would be taken, and else nothing.
    pub fn if_taken(self, intent: &Intent, advice: String) -> String {
        if self.would_take(intent) { advice } else { String::new() }
    }
}

//! One kind of call to one node.

use std::time::Duration;

use shared::base::backoff::Backoff;
use shared::base::units::Moment;
use shared::wire::{Problem, ProblemCode};

const RETRIES: Backoff =
    Backoff::new(Duration::from_millis(2), Duration::from_secs(5)).with_factor(4);

#[derive(Debug, Default)]
pub struct Lane {
    in_flight: bool,
    failure_count: u32,
    not_before: Moment,
    /// Why the agent refused the last call.
    refusal: Option<String>,
    /// When, if that was because it could not store what the call brought.
    unstored_at: Option<Moment>,
}

impl Lane {
    pub fn is_open(&self, now: Moment) -> bool {
        !self.in_flight && self.not_before <= now
    }

    pub fn rests_until(&self, now: Moment) -> Option<Moment> {
        Some(self.not_before).filter(|at| *at > now && !self.in_flight)
    }

    pub fn begin(&mut self) {
        self.in_flight = true;
    }

    /// Ends the call, and returns its answer if it succeeded.
    pub fn end<T>(&mut self, answer: Result<T, Problem>, now: Moment) -> Option<T> {
        match answer {
            Ok(answer) => {
                *self = Self::default();
                Some(answer)
            }
            Err(problem) => {
                // These mend themselves with the next report.
                let passing = matches!(
                    problem.code,
                    ProblemCode::Unavailable | ProblemCode::StaleBaseline | ProblemCode::ManualMode
                );
                self.fail(now, Some(problem.detail).filter(|_| !passing));
                self.unstored_at = Some(now).filter(|_| problem.code == ProblemCode::Storage);
                None
            }
        }
    }

    pub fn fail(&mut self, now: Moment, refusal: Option<String>) {
        let not_before = now + RETRIES.pause_after(self.failure_count);
        let failure_count = self.failure_count.saturating_add(1);
        *self = Self { in_flight: false, failure_count, not_before, refusal, unstored_at: None };
    }

    pub fn refusal(&self) -> Option<String> {
        self.refusal.clone()
    }

    /// When and why the agent could not store what the last call brought.
    pub fn storage_failure(&self) -> Option<(Moment, String)> {
        self.unstored_at.zip(self.refusal())
    }

    /// The call is no longer needed.
    pub fn drop_refusal(&mut self) {
        (self.refusal, self.unstored_at) = (None, None);
    }

    /// What made calls fail may be over.
    pub fn hurry(&mut self) {
        (self.failure_count, self.not_before) = Default::default();
    }
}

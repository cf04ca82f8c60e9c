//! One kind of call to one node.

use std::time::Duration;

use shared::base::units::Moment;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Lane {
    in_flight: bool,
    pause: Duration,
    not_before: Moment,
    /// Why the agent refused the last call.
    pub refusal: Option<String>,
    /// When, if that was because it could not store what the call brought.
    pub unstored_at: Option<Moment>,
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

    pub fn succeed(&mut self) {
        *self = Self::default();
    }

    pub fn fail(&mut self, now: Moment, refusal: Option<String>) {
        let pause = (self.pause * 4).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        *self =
            Self { in_flight: false, pause, not_before: now + pause, refusal, unstored_at: None };
    }

    /// The call is no longer needed.
    pub fn drop_refusal(&mut self) {
        (self.refusal, self.unstored_at) = (None, None);
    }

    /// What made calls fail may be over.
    pub fn hurry(&mut self) {
        (self.pause, self.not_before) = Default::default();
    }
}

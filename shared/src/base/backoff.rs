//! Pauses that grow with each failure in a row.

use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    factor: u32,
    count: u32,
}

impl Backoff {
    /// Each pause is twice the last.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, factor: 2, count: 0 }
    }

    #[must_use]
    pub const fn with_factor(self, factor: u32) -> Self {
        Self { factor, ..self }
    }

    /// The pause that follows `earlier` others. For a count that is kept elsewhere.
    pub fn pause_after(self, earlier: u32) -> Duration {
        self.first.saturating_mul(self.factor.saturating_pow(earlier)).min(self.longest)
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = self.pause_after(self.count);
        self.count = self.count.saturating_add(1);
        pause
    }

    /// The pause that was last given, or zero.
    pub fn last_pause(self) -> Duration {
        self.count.checked_sub(1).map_or(Duration::ZERO, |earlier| self.pause_after(earlier))
    }

    pub fn reset(&mut self) {
        self.count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_up_to_the_longest_and_begin_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!(backoff.last_pause(), Duration::ZERO);
        assert_eq!([(); 5].map(|()| backoff.next_pause().as_secs()), [1, 2, 4, 5, 5]);
        assert_eq!(backoff.pause_after(u32::MAX).as_secs(), 5);
        backoff.reset();
        assert_eq!((backoff.next_pause().as_secs(), backoff.last_pause().as_secs()), (1, 1));
        assert_eq!(backoff.with_factor(4).pause_after(1).as_secs(), 4);
    }
}

//! The addresses at which one service answers, and which of them to try first.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Each is `host:port`, and there is at least one. Clones share their preference.
#[derive(Debug, Clone)]
pub struct Addresses {
    all: Arc<[String]>,
    preferred: Arc<AtomicUsize>,
    is_proven: Arc<AtomicBool>,
}

impl<T: Display> From<T> for Addresses {
    fn from(only: T) -> Self {
        Self::of([only.to_string()].into())
    }
}

impl Addresses {
    fn of(all: Arc<[String]>) -> Self {
        Self { all, preferred: Arc::default(), is_proven: Arc::default() }
    }

    /// `None` if there is none.
    pub fn any_of(all: impl IntoIterator<Item: Display>) -> Option<Self> {
        let all: Arc<[_]> = all.into_iter().map(|it| it.to_string()).collect();
        (!all.is_empty()).then(|| Self::of(all))
    }

    pub fn all(&self) -> &[String] {
        &self.all
    }

    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    pub fn preferred(&self) -> &str {
        &self.all[self.preferred.load(Relaxed)]
    }

    /// All of them, from the preferred one on.
    pub fn in_turn(&self) -> impl Iterator<Item = &String> {
        self.all.iter().cycle().skip(self.preferred.load(Relaxed)).take(self.all.len())
    }

    /// Whether there is a choice, and nothing speaks for the preferred one.
    pub fn are_in_doubt(&self) -> bool {
        self.are_several() && !self.is_proven.load(Relaxed)
    }

    /// For one that has answered.
    pub fn prefer(&self, address: &str) {
        if let Some(at) = self.all.iter().position(|it| it == address) {
            self.preferred.store(at, Relaxed);
            self.is_proven.store(true, Relaxed);
        }
    }

    /// Moves on from one that has failed, unless another call has done so.
    pub fn pass_over(&self, failed: &str) {
        let at = self.preferred.load(Relaxed);
        let next = (at + 1) % self.all.len();
        if self.all[at] == failed
            && self.preferred.compare_exchange(at, next, Relaxed, Relaxed).is_ok()
        {
            self.is_proven.store(false, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_calls_that_fail_together_skip_no_address() {
        let addresses = Addresses::any_of(["a", "b", "c"]).unwrap();
        for (failed, next) in [("a", "b"), ("a", "b"), ("b", "c"), ("c", "a")] {
            addresses.clone().pass_over(failed);
            assert_eq!(addresses.preferred(), next);
        }
    }
}

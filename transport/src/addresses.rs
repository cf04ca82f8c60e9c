//! The addresses at which one service answers, and which of them to try first.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Each is `host:port`, and there is at least one. Clones share their preference.
#[derive(Debug, Clone)]
pub struct Addresses {
    all: Arc<[String]>,
    preferred: Arc<AtomicUsize>,
}

impl<T: Display> From<T> for Addresses {
    fn from(only: T) -> Self {
        Self { all: [only.to_string()].into(), preferred: Arc::default() }
    }
}

impl Addresses {
    /// `None` if there is none.
    pub fn any_of(all: impl IntoIterator<Item: Display>) -> Option<Self> {
        let all: Arc<[_]> = all.into_iter().map(|it| it.to_string()).collect();
        (!all.is_empty()).then(|| Self { all, preferred: Arc::default() })
    }

    pub fn all(&self) -> &[String] {
        &self.all
    }

    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    pub fn preferred(&self) -> &str {
        &self.all[self.preferred.load(Ordering::Relaxed)]
    }

    /// Moves on from one that has failed, unless another call has done so.
    pub fn pass_over(&self, failed: &str) {
        let next = |at: usize| (self.all[at] == failed).then_some((at + 1) % self.all.len());
        let at = self.preferred.load(Ordering::Relaxed);
        if let Some(next) = next(at) {
            let _ = self.preferred.compare_exchange(at, next, Ordering::Relaxed, Ordering::Relaxed);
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

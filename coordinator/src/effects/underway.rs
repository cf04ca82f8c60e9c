//! Long work that goes on for as long as each round still calls for it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use tokio::sync::oneshot;

/// Dropping its sender ends one.
pub struct Underway<Id>(BTreeMap<Id, oneshot::Sender<()>>);

pub struct Permit(oneshot::Receiver<()>);

impl Permit {
    /// `None` if the work is no longer wanted, as when a node is lost or an operation aborted.
    pub async fn cover<T>(self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => Some(result),
            _ = self.0 => None,
        }
    }
}

impl<Id: Ord> Underway<Id> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Ends all that `wanted` lacks, and returns those of it that are new.
    pub fn reconcile<T>(&mut self, wanted: Vec<T>, id_of: fn(&T) -> Id) -> Vec<(T, Permit)> {
        self.0.retain(|id, _| wanted.iter().any(|it| id_of(it) == *id));
        let begin = |work: T| {
            let Entry::Vacant(entry) = self.0.entry(id_of(&work)) else { return None };
            let (keep, dropped) = oneshot::channel();
            entry.insert(keep);
            Some((work, Permit(dropped)))
        };
        wanted.into_iter().filter_map(begin).collect()
    }
}

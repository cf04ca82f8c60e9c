//! Sticky slots: once bound to a node, a slot stays there until a plan moves it.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::ids::{NodeId, Slot};
use state::records::Assignment;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum AssignmentError {
    #[error("slots are numbered from 1, but one is 0")]
    BadEntry,
    #[error("slot {0} is assigned twice")]
    DuplicateSlot(Slot),
    #[error("slot {0} is on node {1}, which is not in the fleet")]
    UnknownNode(Slot, NodeId),
    #[error("a global service has two slots on node {0}")]
    DuplicateNode(NodeId),
}

/// Returns the first fault, in input order. Gaps and any order are fine.
pub fn validate(
    assignments: &[Assignment],
    is_member: impl Fn(NodeId) -> bool,
) -> Result<(), AssignmentError> {
    let mut seen = BTreeSet::new();
    for &Assignment { slot, node } in assignments {
        if slot == Slot(0) {
            return Err(AssignmentError::BadEntry);
        } else if !seen.insert(slot) {
            return Err(AssignmentError::DuplicateSlot(slot));
        } else if !is_member(node) {
            return Err(AssignmentError::UnknownNode(slot, node));
        }
    }
    Ok(())
}

/// The slots that survive a change to `count`, in order: scaling in drops the highest.
pub fn kept(count: u32, prior: &[Assignment]) -> Vec<Assignment> {
    let mut kept: Vec<_> = prior.iter().copied().filter(|kept| kept.slot <= Slot(count)).collect();
    kept.sort();
    kept
}

/// Slots 1 to `count`. Those in `prior` stay where they are; `place` finds a node for each other.
pub fn sticky<E>(
    count: u32,
    prior: &[Assignment],
    mut place: impl FnMut(Slot) -> Result<NodeId, E>,
) -> Result<Vec<Assignment>, E> {
    let prior: BTreeMap<_, _> = prior.iter().map(|kept| (kept.slot, kept.node)).collect();
    let assign = |slot| {
        let node = prior.get(&slot).map_or_else(|| place(slot), |node| Ok(*node))?;
        Ok(Assignment { slot, node })
    };
    (1..=count).map(Slot).map(assign).collect()
}

/// Keeps every prior slot, and gives each eligible node without one the next number. A node that
/// has the data of an earlier slot gets that number back, and no other node does.
pub fn global(
    eligible: impl IntoIterator<Item = NodeId>,
    prior: &[Assignment],
    with_data: &[Assignment],
) -> Result<Vec<Assignment>, AssignmentError> {
    let mut covered = BTreeSet::new();
    if let Some(twice) = prior.iter().find(|kept| !covered.insert(kept.node)) {
        return Err(AssignmentError::DuplicateNode(twice.node));
    }
    let mut slots: BTreeMap<_, _> = prior.iter().map(|kept| (kept.slot, kept.node)).collect();
    let mut highest = prior.iter().chain(with_data).map(|old| old.slot).max().unwrap_or_default();
    let with_data: BTreeMap<_, _> = with_data.iter().map(|old| (old.node, old.slot)).collect();
    for node in eligible.into_iter().filter(|node| covered.insert(*node)) {
        let earlier = with_data.get(&node).filter(|slot| !slots.contains_key(slot));
        let slot = earlier.copied().unwrap_or_else(|| highest.next());
        highest = highest.max(slot);
        slots.insert(slot, node);
    }
    Ok(slots.into_iter().map(|(slot, node)| Assignment { slot, node }).collect())
}

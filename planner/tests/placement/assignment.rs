//! Sticky and global slots, and the validation of stored ones.

use planner::placement::{AssignmentError, global, sticky, validate};
use shared::base::ids::{NodeId, Slot};
use state::records::Assignment;

const ASH: NodeId = NodeId::from_bits(1);
const ELM: NodeId = NodeId::from_bits(2);
const FIR: NodeId = NodeId::from_bits(3);
const OAK: NodeId = NodeId::from_bits(4);

fn slots(pairs: &[(u32, NodeId)]) -> Vec<Assignment> {
    pairs.iter().map(|&(slot, node)| Assignment { slot: Slot(slot), node }).collect()
}

#[test]
fn validation_takes_gaps_and_any_order_and_returns_the_first_fault() {
    let check = |pairs: &[(u32, NodeId)]| validate(&slots(pairs), |node| node != OAK);
    assert_eq!(check(&[]), Ok(()));
    assert_eq!(check(&[(9, ELM), (3, ELM)]), Ok(()));
    assert_eq!(check(&[(0, ASH)]), Err(AssignmentError::BadEntry));
    assert_eq!(
        check(&[(3, ASH), (3, ELM), (0, FIR)]),
        Err(AssignmentError::DuplicateSlot(Slot(3)))
    );
    assert_eq!(check(&[(1, ASH), (2, OAK)]), Err(AssignmentError::UnknownNode(Slot(2), OAK)));
}

#[test]
fn sticky_keeps_prior_slots_fills_gaps_and_drops_the_highest() {
    let prior = slots(&[(7, ELM), (4, ASH), (2, ASH)]);
    assert_eq!(
        sticky(4, &prior, |_| Ok::<_, Slot>(FIR)),
        Ok(slots(&[(1, FIR), (2, ASH), (3, FIR), (4, ASH)]))
    );

    let full = slots(&[(1, ASH), (2, ASH)]);
    assert_eq!(
        [0, 2, 3].map(|count| sticky(count, &full, Err)),
        [Ok(vec![]), Ok(full.clone()), Err(Slot(3))]
    );
}

#[test]
fn global_keeps_every_slot_and_numbers_new_nodes_after_the_highest() {
    let covered = global([OAK, ASH, FIR], &slots(&[(5, ELM), (2, ASH)]), &[]);
    assert_eq!(covered, Ok(slots(&[(2, ASH), (5, ELM), (6, OAK), (7, FIR)])));
    assert_eq!(
        global([ASH], &slots(&[(1, ASH), (3, ASH)]), &[]),
        Err(AssignmentError::DuplicateNode(ASH))
    );
}

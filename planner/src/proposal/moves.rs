//! Turns the moves that placement has found into drafts.

use shared::api::plan::{BlockerCode, Move};

use super::Proposer;
use super::drafts::Draft;
use crate::placement::movement::Evacuation;

/// Each service that moves becomes a target. One slot with nowhere to go blocks the plan.
pub(crate) fn draft_moves(proposer: &mut Proposer, Evacuation { moves, stuck }: Evacuation) {
    proposer.drafts.services = moved(proposer, &moves);
    proposer.moves.extend(moves);
    for slots in stuck.chunk_by(|a, b| a.0.name() == b.0.name()) {
        let (service, first, shortage) = &slots[0];
        let (name, node) = (service.name(), proposer.fleet.node_name(first.node));
        let why = match proposer.fleet.node(first.node) {
            _ if proposer.drafts.admission_of(first.node).is_some() => "",
            Some(node) if service.permits(node) => ", which is cordoned,",
            _ => ", which it no longer permits,",
        };
        let more = if slots.len() > 1 {
            format!(" ({} of its slots have none)", slots.len())
        } else {
            String::new()
        };
        let message =
            format!("{name}/{} on {node}{why} has no node to go to{more}: {shortage}", first.slot);
        proposer.block(BlockerCode::NoDestination, name, message);
    }
}

/// A draft for each service that has a move with a destination. They are in order of service.
pub(crate) fn moved(proposer: &Proposer, moves: &[Move]) -> Vec<Draft> {
    let draft = |moves: &[Move]| {
        let mut draft = Draft::moving(proposer.fleet.service(&moves[0].service)?);
        for moved in moves {
            if let Some(to) = moved.to_id {
                draft.new.rehome(moved.slot, to);
            }
        }
        Some(draft).filter(Draft::changes_anything)
    };
    moves.chunk_by(|a, b| a.service == b.service).filter_map(draft).collect()
}

//! The only moves that no one reviews: slots leave a node that is lost or removed.

use shared::spec::service::Count;
use state::records::{Assignment, Replica, Service};

use crate::handover::WaitKind;
use crate::placement::Room;
use crate::placement::movement::{Evacuee, Turns, evacuate};
use crate::rollout::Rollout;
use crate::step::Step;

/// A persistent slot may still be running on a lost node, and is nothing without its data.
fn may_fail_over(step: &Step, service: &Service, slot: Assignment) -> bool {
    match step.fleet.node(slot.node) {
        None => step.fleet.data_of(service, slot.slot).next().is_none(),
        Some(_) => {
            let persistent = |replica: &Replica| {
                replica.service == *service.name() && service.run_of(replica.revision).persistent
            };
            step.observed.node(slot.node).lost
                && !step.observed.brake.is_engaged()
                && !step.fleet.is_frozen()
                && service.can_move()
                && !step.fleet.replicas_on(slot.node).any(persistent)
        }
    }
}

/// Its slots on a removed node go to where the volumes that it borrows are now. Returns whether any has.
fn follow_lender(step: &mut Step, old: &Service) -> bool {
    let home =
        step.fleet.node_of_borrowed(&old.spec.run).filter(|it| step.fleet.node(*it).is_some());
    let Some(home) = home.filter(|_| !old.leaving) else { return false };
    let mut service = old.clone();
    for slot in old.slots.iter().filter(|it| may_fail_over(step, old, **it)) {
        service.rehome(slot.slot, home);
    }
    let has_moved = service.slots != old.slots;
    if has_moved {
        let message =
            format!("{} follows its volumes to {}", old.name(), step.fleet.node_name(home));
        step.fleet.log(step.now, None, message);
        step.fleet.set_service(service);
    }
    has_moved
}

/// Returns whether any slot has moved.
pub(crate) fn advance(step: &mut Step, rollout: &mut Rollout) -> bool {
    if !rollout.take_room_changed() {
        return false;
    }
    let waiting =
        rollout.handovers.waiting(|wait| matches!(wait.kind, WaitKind::Node | WaitKind::Return));
    let waiting: Vec<_> = waiting.filter_map(|name| step.fleet.service(name)).cloned().collect();
    let (waiting, borrowers): (Vec<_>, Vec<_>) =
        waiting.iter().partition(|it| it.spec.run.borrowed.is_empty());
    if borrowers.into_iter().any(|it| follow_lender(step, it)) {
        return true;
    }
    let evacuees: Vec<_> = waiting
        .into_iter()
        .filter(|service| !service.leaving && service.count != Count::Global)
        .filter_map(|service| Evacuee::of(service, |slot| may_fail_over(step, service, *slot)))
        .collect();
    if evacuees.is_empty() {
        return false;
    }
    step.fleet.refresh_claims();
    let mut room = Room::new(step.fleet, step.observed);
    let outcome = evacuate(step.fleet, &mut room, &evacuees, Turns::ByService);
    for (service, _, shortage) in outcome.stuck {
        rollout.handovers.note_shortage(service.name(), shortage);
    }
    for moves in outcome.moves.chunk_by(|a, b| a.service == b.service) {
        let Some(mut service) =
            step.fleet.service(&moves[0].service).map(|old| Service::clone(old))
        else {
            continue;
        };
        for moved in moves {
            service.take_move(moved, None);
            let to = shared::base::text::joined(&moved.to, "");
            step.fleet.log(
                step.now,
                None,
                format!(
                    "{}/{} moves from {}, which is gone, to {to}",
                    moved.service, moved.slot, moved.from
                ),
            );
        }
        step.fleet.set_service(service);
    }
    !outcome.moves.is_empty()
}

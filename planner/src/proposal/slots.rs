//! Places a plan's slots, leaving the room that its handovers will need.

use std::collections::{BTreeMap, BTreeSet};

use shared::ids::{NodeId, Slot};
use shared::plan::{Blocker, BlockerCode, Move};
use shared::service::Count;
use shared::units::Resources;

use super::blockers::blocker;
use super::drafts::Draft;
use crate::fleet::{Fleet, Phase, Service};
use crate::observed::Observed;
use crate::placement::{self, Assignment, Claim, Load, Room, Shortage};

pub fn assign(
    fleet: &Fleet,
    observed: &Observed,
    drafts: &mut [Draft],
    blockers: &mut Vec<Blocker>,
) -> Vec<Move> {
    // A service that is leaving keeps its room until the others serve.
    let mut staying: Vec<_> = drafts.iter_mut().filter(|draft| !draft.new.leaving).collect();
    let mut placer = Placer { fleet, room: Room::new(fleet, observed), moves: Vec::new() };
    // What runs has first call on the room, then its replacements, then new slots.
    for step in [Placer::keep, Placer::replace, Placer::add] {
        staying
            .retain_mut(|draft| step(&mut placer, draft).map_err(|why| blockers.push(why)).is_ok());
    }
    placer.moves
}

struct Placer<'a> {
    fleet: &'a Fleet,
    room: Room<'a>,
    moves: Vec<Move>,
}

/// What a slot runs on its node now.
#[derive(Clone, Copy, Default)]
struct Tenant {
    reserve: Resources,
    serving: bool,
}

impl Placer<'_> {
    fn tenants(&self, service: &Service) -> BTreeMap<(Slot, NodeId), Tenant> {
        let mut tenants = BTreeMap::<_, Tenant>::new();
        for replica in self.fleet.replicas_of(service.name()).filter(|r| !r.phase.is_retiring()) {
            let tenant = tenants.entry((replica.slot, replica.node)).or_default();
            tenant.reserve = tenant.reserve.max(replica.reserve);
            tenant.serving |= replica.phase == Phase::Serving;
        }
        tenants
    }

    /// Drops the slots that go, and counts the rest at what they reserve now.
    fn keep(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let new = &mut draft.new;
        placement::validate(&new.slots, |node| self.fleet.node(node).is_some()).map_err(
            |fault| {
                let message = format!("the stored slots of {} are not valid: {fault}", new.name());
                blocker(BlockerCode::BadAssignment, new.name(), message)
            },
        )?;
        match new.count {
            Count::Fixed(count) => new.slots = placement::kept(count, &new.slots),
            Count::Global => {
                let mut covered = BTreeSet::new();
                new.slots.retain(|kept| covered.insert(kept.node));
            }
        }
        for (node, claim) in self.fleet.claims().of(new.name()) {
            self.room.release(*node, *claim);
        }
        let tenants = self.tenants(new);
        for kept in &new.slots {
            let reserve = reserved_now(&tenants, *kept, draft.old.as_deref());
            self.room.claim(kept.node, Claim::one(reserve));
        }
        Ok(())
    }

    /// Finds room for each successor: on its slot's node, else on another.
    fn replace(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let Some(old) = draft.old.as_ref().filter(|old| old.run_revision != draft.new.run_revision)
        else {
            return Ok(());
        };
        let tenants = self.tenants(old);
        let (spec, count) = (draft.new.spec.clone(), draft.new.count);
        let need = spec.run.reserve;
        let mut load = Load::of(&draft.new.slots);
        for kept in &mut draft.new.slots {
            let now = reserved_now(&tenants, *kept, Some(old));
            let serving = tenants.get(&(kept.slot, kept.node)).is_some_and(|tenant| tenant.serving);
            let must_overlap = serving && spec.update.unavailable == 0;
            let overlap = if must_overlap { now.min(need) } else { Resources::default() };
            let Err(shortage) = self.room.grow(kept.node, need - now, overlap) else {
                self.room.vacate(kept.node, now - need);
                continue;
            };
            let elsewhere = match count {
                Count::Fixed(_) => self.room.place(&mut load, need, Some(kept.node)).ok(),
                Count::Global => None,
            };
            let Some(to) = elsewhere else {
                return Err(no_room_to_replace(old, kept.slot, &shortage, must_overlap));
            };
            load.leave(kept.node);
            self.room.vacate(kept.node, now);
            if let (Some(from), Some(to)) = (self.fleet.node(kept.node), self.fleet.node(to)) {
                let (from, to) = (from.name.clone(), to.name.clone());
                self.moves.push(Move { service: spec.name.clone(), slot: kept.slot, from, to });
            }
            kept.node = to;
        }
        Ok(())
    }

    fn add(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let new = &mut draft.new;
        let need = new.spec.run.reserve;
        let refuse = |slot: Slot, shortage: Shortage| {
            let code = match shortage {
                Shortage::NoEligibleNode => BlockerCode::NoEligibleNode,
                _ => BlockerCode::NoRoom,
            };
            blocker(code, new.name(), format!("no room for {}/{slot}: {shortage}", new.name()))
        };
        new.slots = match new.count {
            Count::Fixed(count) => {
                let mut load = Load::of(&new.slots);
                placement::sticky(count, &new.slots, |slot| {
                    self.room.place(&mut load, need, None).map_err(|why| refuse(slot, why))
                })?
            }
            Count::Global => {
                let slots =
                    placement::global(self.room.eligible(), &new.slots).map_err(|fault| {
                        blocker(BlockerCode::BadAssignment, new.name(), fault.to_string())
                    })?;
                if slots.is_empty() {
                    return Err(refuse(Slot(1), Shortage::NoEligibleNode));
                }
                for added in &slots[new.slots.len()..] {
                    self.room.claim_on(added.node, need).map_err(|why| refuse(added.slot, why))?;
                }
                slots
            }
        };
        Ok(())
    }
}

fn reserved_now(
    tenants: &BTreeMap<(Slot, NodeId), Tenant>,
    kept: Assignment,
    old: Option<&Service>,
) -> Resources {
    let running = tenants.get(&(kept.slot, kept.node)).map(|tenant| tenant.reserve);
    running.or(old.map(|old| old.spec.run.reserve)).unwrap_or_default()
}

fn no_room_to_replace(
    service: &Service,
    slot: Slot,
    shortage: &Shortage,
    overlaps: bool,
) -> Blocker {
    let name = service.name();
    if !overlaps {
        return blocker(
            BlockerCode::NoRoom,
            name,
            format!("no room for {name}/{slot} to grow: {shortage}"),
        );
    }
    let message = format!(
        "no room to start the new {name}/{slot} beside the old one: {shortage}, and no other node can \
         take it. Add room, or set update.unavailable to stop a replica first"
    );
    blocker(BlockerCode::NoRoomToSurge, name, message)
}

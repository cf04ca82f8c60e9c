//! Places a deployment's slots, leaving the room that its handovers will need.

use std::collections::{BTreeMap, BTreeSet};

use shared::api::plan::{Blocker, BlockerCode, Intent, Move};
use shared::base::ids::{NodeId, ServiceName, Slot};
use shared::base::units::Resources;
use shared::spec::service::Count;
use shared::spec::service::ServiceSpec;
use state::fleet::{Claim, Fleet};
use state::observed::Observed;
use state::records::{Admission, Assignment, Phase, Service};

use super::Proposer;
use super::advice::Adviser;
use super::blockers::blocker;
use super::drafts::{Draft, Drafts, Rules};
use crate::placement::Load;
use crate::placement::movement::{move_of, why_immovable};
use crate::placement::{self, Room, Rule, Shortage};

pub(crate) fn assign_slots(proposer: &mut Proposer) {
    let rules = proposer.drafts.rules;
    let Proposer { fleet, observed, adviser, drafts, blockers, .. } = proposer;
    let delayed = delayed(fleet, drafts, rules);
    if drafts.services.iter().all(|draft| draft.new.leaving) {
        return;
    }
    let room = Room::new(fleet, observed);
    let homes = super::sharing::homes(*adviser, drafts, &room, blockers);
    // A service that is leaving keeps its room until the others serve.
    let mut staying: Vec<_> =
        drafts.services.iter_mut().filter(|draft| !draft.new.leaving).collect();
    let mut placer = Placer {
        fleet,
        observed,
        adviser: *adviser,
        rules,
        room,
        homes,
        moves: Vec::new(),
        withheld: BTreeMap::new(),
    };
    // What runs has first call on the room, then its replacements, then new slots: first those
    // that have no choice of node.
    for step in [Placer::keep, Placer::replace, Placer::add_tied, Placer::add] {
        staying.retain_mut(|draft| {
            let placed = if delayed.contains(draft.new.name()) {
                placer.withholding(draft, step)
            } else {
                step(&mut placer, draft)
            };
            placed.map_err(|why| blockers.push(why)).is_ok()
        });
    }
    proposer.warnings.extend(staying.iter().filter_map(|draft| placer.skew(draft)));
    proposer.moves = placer.moves;
}

/// The services that free room, and may have to wait for others that would count on it.
fn delayed(fleet: &Fleet, drafts: &Drafts, rules: Rules) -> BTreeSet<ServiceName> {
    let uses = |draft: &Draft, only_new: bool| {
        let mut used = draft
            .new
            .spec
            .run
            .uses
            .iter()
            .flat_map(|it| fleet.needs_of(it).into_iter().chain([it.clone()]));
        used.any(|name| drafts.service(&name).is_some_and(|it| it.old.is_none() || !only_new))
    };
    // Every service waits for every `before_deploy`.
    let hook_waits = drafts.services.iter().any(|it| it.runs_hook(rules) && uses(it, true));
    let waits = |it: &&Draft| {
        it.old.is_some() && (hook_waits || it.has_canary(fleet, rules) || uses(it, false))
    };
    drafts.services.iter().filter(waits).map(|it| it.new.name().clone()).collect()
}

struct Placer<'a> {
    fleet: &'a Fleet,
    observed: &'a Observed,
    adviser: Adviser<'a>,
    rules: Rules,
    room: Room,
    /// The one node of each service that shares volumes.
    homes: BTreeMap<ServiceName, NodeId>,
    moves: Vec<Move>,
    /// What each service that is delayed frees, and so far has not taken itself.
    withheld: BTreeMap<ServiceName, Vec<(NodeId, Claim)>>,
}

/// What a slot runs on its node now.
#[derive(Clone, Copy, Default)]
struct Occupant {
    reserve: Resources,
    serving: bool,
}

impl Placer<'_> {
    /// The room that the step frees is for this service alone. A canary starts before any is freed.
    fn withholding(
        &mut self,
        draft: &mut Draft,
        step: fn(&mut Self, &mut Draft) -> Result<(), Blocker>,
    ) -> Result<(), Blocker> {
        let (name, before) = (draft.new.name().clone(), self.room.claimed_and_vacating());
        if !draft.has_canary(self.fleet, self.rules) {
            for (node, claim) in self.withheld.remove(&name).unwrap_or_default() {
                self.room.release(node, claim);
            }
        }
        let placed = step(self, draft);
        self.withheld.insert(name, self.room.withhold(&before));
        placed
    }

    /// Claims room for one more slot.
    fn place(&mut self, spec: &ServiceSpec, load: &mut Load) -> Result<NodeId, Shortage> {
        let Some(&home) = self.homes.get(&spec.name) else { return self.room.place(load) };
        if !self.room.space(home).is_some_and(|it| it.eligible && it.is_permitted(&Rule::of(spec)))
        {
            return Err(Shortage::Closed(self.fleet.node_name(home)));
        }
        self.room.claim_on(home, spec.run.reserve).map(|()| home)
    }

    fn occupants(&self, service: &Service) -> BTreeMap<(Slot, NodeId), Occupant> {
        let mut occupants = BTreeMap::<_, Occupant>::new();
        for replica in self.fleet.replicas_of(service.name()).filter(|r| !r.phase.is_retiring()) {
            let occupant = occupants.entry((replica.slot, replica.node)).or_default();
            occupant.reserve = occupant.reserve.max(replica.reserve);
            occupant.serving |= replica.phase == Phase::Serving;
        }
        occupants
    }

    /// Drops the slots that go, and counts the rest at what they reserve now.
    fn keep(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let new = &mut draft.new;
        placement::validate(&new.slots, |node| self.fleet.knows_node(node)).map_err(|fault| {
            let message = format!("the stored slots of {} are not valid: {fault}", new.name());
            blocker(BlockerCode::BadAssignment, new.name(), message)
        })?;
        new.slots = match new.count {
            Count::Fixed(count) => placement::kept(count, &new.slots),
            Count::Global => {
                let mut covered = BTreeSet::new();
                let permitted = |kept: &Assignment| {
                    self.fleet.node(kept.node).is_some_and(|node| new.permits(node))
                };
                new.slots
                    .iter()
                    .copied()
                    .filter(|kept| permitted(kept) && covered.insert(kept.node))
                    .collect()
            }
        };
        for (node, claim) in self.fleet.claims().of(new.name()) {
            self.room.release(*node, *claim);
        }
        let occupants = self.occupants(new);
        for kept in &new.slots {
            self.check_data(new, *kept)?;
            let reserve = reserved_now(&occupants, *kept, draft.old.as_deref());
            self.room.claim(kept.node, Claim::one(reserve));
        }
        Ok(())
    }

    /// A slot runs only where all its data is.
    fn check_data(
        &self,
        service: &Service,
        Assignment { slot, node }: Assignment,
    ) -> Result<(), Blocker> {
        for volume in self.fleet.data_of(service, slot) {
            let (id, owner) =
                (self.fleet.unique_volume(&volume.id), self.fleet.node_name(volume.node));
            let afresh = |joint: &str| {
                let advice =
                    format!("{joint} `tidewall volume purge {id}` lets the slot start empty");
                self.adviser
                    .if_taken(&Intent::PurgeVolumes { volumes: vec![id.to_string()] }, advice)
            };
            let message = if volume.purging {
                format!("the volume {id} is still being purged on {owner}")
            } else if self.fleet.node(volume.node).is_none() {
                format!(
                    "the volume {id} was on {owner}, which has been removed; `tidewall volume attach` brings its data back{}",
                    afresh(", and")
                )
            } else if volume.node != node {
                format!(
                    "the volume {id} is on {owner}, and its slot on {}{}",
                    self.fleet.node_name(node),
                    afresh(";")
                )
            } else {
                continue;
            };
            return Err(blocker(BlockerCode::VolumeUnavailable, service.name(), message));
        }
        Ok(())
    }

    /// Why a slot cannot stay on its node, whatever room there is.
    fn eviction(&self, draft: &Draft, node: NodeId) -> Option<&'static str> {
        match self.fleet.node(node) {
            None => Some("has been removed"),
            Some(node) if !draft.new.permits(node) => Some("is no longer permitted"),
            Some(node) if self.homes.get(draft.new.name()).is_some_and(|home| *home != node.id) => {
                Some("lacks the volumes that it shares")
            }
            // A drain leaves only slots that it can stop in place, and this is no longer one.
            Some(node)
                if draft.new.can_move()
                    && (node.admission > Admission::Cordoned
                        || self.fleet.is_being_drained(node.id)) =>
            {
                Some("is drained")
            }
            Some(_) => {
                let movable = draft.replaces_replicas()
                    && draft.new.can_move()
                    && draft.old.as_ref()?.can_move();
                (movable && self.observed.node(node).lost).then_some("is lost")
            }
        }
    }

    /// Finds room for each successor: on its slot's node, else on another.
    fn replace(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let Some(old) = draft.old.clone() else { return Ok(()) };
        let (occupants, spec) = (self.occupants(&old), draft.new.spec.clone());
        let (name, need) = (&spec.name, spec.run.reserve);
        let may_overlap = !(spec.run.persistent || old.spec.run.persistent);
        let holds_data =
            |slot: &Assignment| self.observed.image_volumes_of(name, *slot).any(|it| !it.is_left);
        let pinned = draft.new.count == Count::Global
            || old.spec.run.persistent
            || (draft.gains_volume_in_container() && old.slots.iter().any(holds_data));
        // On the way back, the slots that this plan drops count as unavailable until they have room.
        let dropped = old.slots.len().saturating_sub(draft.new.slots.len());
        let overlaps_back = self.rules.keeps_room_to_roll_back
            && old.spec.update.unavailable.max(spec.update.unavailable) as usize <= dropped;
        let (mut staying, mut leaving) = (Vec::new(), Vec::new());
        let headroom = |slot: &Assignment| Some((slot.node, self.room.space(slot.node)?.headroom));
        let mut earlier_headroom: BTreeMap<_, _> =
            draft.new.slots.iter().filter_map(headroom).collect();
        for &kept in &draft.new.slots {
            let now = reserved_now(&occupants, kept, Some(&old));
            let serving =
                occupants.get(&(kept.slot, kept.node)).is_some_and(|occupant| occupant.serving);
            let must_overlap =
                serving && may_overlap && (spec.update.unavailable == 0 || overlaps_back);
            let overlap = if must_overlap { now.min(need) } else { Resources::default() };
            let slot = format_args!("{name}/{}", kept.slot);
            if let Some(why) = self.eviction(draft, kept.node) {
                let what = format!("{slot} is on {}, which {why}", self.fleet.node_name(kept.node));
                if pinned && self.fleet.node(kept.node).is_some() {
                    let refused = move_of(self.fleet, &self.room, &old, kept, None);
                    let message =
                        format!("{what}, and it cannot move: {}", why_immovable(&refused));
                    self.moves.push(refused);
                    return Err(blocker(BlockerCode::NeedsVolumeMigration, name, message));
                }
                self.room.vacate(kept.node, now);
                leaving.push((kept, Err(what)));
            } else if draft.replaces_replicas()
                && let Err(shortage) = self.room.grow(kept.node, need - now, overlap)
            {
                let refusal = if must_overlap && spec.update.unavailable > 0 {
                    no_room_to_roll_back(
                        &old,
                        &self.fleet.unique_name(name),
                        kept.slot,
                        &shortage,
                        draft.new.slots.len(),
                    )
                } else {
                    no_room_to_replace(&old, kept.slot, &shortage, must_overlap)
                };
                if pinned
                    || self.homes.contains_key(name)
                    || self.fleet.data_of(&draft.new, kept.slot).next().is_some()
                {
                    return Err(refusal);
                }
                // Its siblings there can be replaced in the room that it leaves.
                self.room.vacate(kept.node, now);
                leaving.push((kept, Ok(refusal)));
            } else {
                self.room.vacate(kept.node, now - need);
                staying.push(kept);
            }
        }
        if leaving.is_empty() {
            return Ok(());
        }
        let mut load = self.room.load(&spec, &staying);
        for (kept, cause) in leaving {
            let placed = self.place(&spec, &mut load).or_else(|_| {
                // A slot arrives only once its siblings there have been replaced, so it can have their room.
                for (node, earlier) in std::mem::take(&mut earlier_headroom) {
                    self.room.limit_headroom(node, earlier);
                }
                self.place(&spec, &mut load)
            });
            let to = placed.map_err(|shortage| {
                cause.unwrap_or_else(|what| {
                    blocker(
                        BlockerCode::NoDestination,
                        name,
                        format!("{what}, and it has nowhere to go: {shortage}"),
                    )
                })
            })?;
            self.moves.push(move_of(self.fleet, &self.room, &draft.new, kept, Some(to)));
            draft.new.rehome(kept.slot, to);
        }
        Ok(())
    }

    /// The new slots of a global service, and those whose data is on a node already.
    fn add_tied(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let new = &mut draft.new;
        let (rule, with_data) = (&Rule::of(&new.spec), self.fleet.slots_with_data(new));
        let slots = match new.count {
            Count::Global => {
                let eligible = self.room.candidates(rule).map(|space| space.node.id);
                placement::global(eligible, &new.slots, &with_data).map_err(|fault| {
                    blocker(BlockerCode::BadAssignment, new.name(), fault.to_string())
                })?
            }
            Count::Fixed(count) => {
                let all: BTreeMap<_, _> =
                    with_data.iter().chain(&new.slots).map(|slot| (slot.slot, *slot)).collect();
                placement::kept(count, &all.into_values().collect::<Vec<_>>())
            }
        };
        if slots.is_empty() && new.count == Count::Global {
            return Err(no_room(new, Slot(1), self.room.shortage(rule, new.spec.run.reserve)));
        }
        for added in slots.iter().filter(|slot| new.home_of(slot.slot).is_none()) {
            self.check_data(new, *added)?;
            if !self
                .room
                .space(added.node)
                .is_some_and(|space| space.eligible && space.is_permitted(rule))
            {
                let (name, node) = (new.name(), self.fleet.node_name(added.node));
                let message = format!(
                    "the data of {name}/{} is on {node}, which is cordoned, silent or not permitted",
                    added.slot
                );
                return Err(blocker(BlockerCode::VolumeUnavailable, name, message));
            }
            self.room
                .claim_on(added.node, new.spec.run.reserve)
                .map_err(|why| no_room(new, added.slot, why))?;
        }
        new.slots = slots;
        Ok(())
    }

    fn add(&mut self, draft: &mut Draft) -> Result<(), Blocker> {
        let new = &mut draft.new;
        if let Count::Fixed(count) = new.count
            && new.slots.len() < count as usize
        {
            let mut load = self.room.load(&new.spec, &new.slots);
            let place =
                |slot| self.place(&new.spec, &mut load).map_err(|why| no_room(new, slot, why));
            new.slots = placement::sticky(count, &new.slots, place)?;
        }
        Ok(())
    }

    /// Scaling in drops the highest slots, wherever they are.
    fn skew(&self, draft: &Draft) -> Option<String> {
        let new = &draft.new;
        if !new.can_move() || new.slots.len() >= draft.old_slots().len() {
            return None;
        }
        let mut counts: BTreeMap<_, usize> =
            self.room.candidates(&Rule::of(&new.spec)).map(|space| (space.node.id, 0)).collect();
        for slot in &new.slots {
            counts.entry(slot.node).and_modify(|count| *count += 1);
        }
        let (most, fewest) = (counts.values().max()?, counts.values().min()?);
        (most - fewest > 1).then(|| {
            format!(
                "{} will have {most} replicas on one node and {fewest} on \
                 another; `tidewall rebalance` evens that out",
                new.name()
            )
        })
    }
}

fn reserved_now(
    occupants: &BTreeMap<(Slot, NodeId), Occupant>,
    kept: Assignment,
    old: Option<&Service>,
) -> Resources {
    let running = occupants.get(&(kept.slot, kept.node)).map(|occupant| occupant.reserve);
    running.or(old.map(|old| old.spec.run.reserve)).unwrap_or_default()
}

fn no_room(service: &Service, slot: Slot, shortage: Shortage) -> Blocker {
    let code = match shortage {
        Shortage::NoEligibleNode | Shortage::Closed(_) | Shortage::NotPermitted { .. } => {
            BlockerCode::NoEligibleNode
        }
        Shortage::Unable { .. } => BlockerCode::NodeCannotRun,
        Shortage::Ports | Shortage::Resources { .. } => BlockerCode::NoRoom,
    };
    blocker(code, service.name(), format!("no room for {}/{slot}: {shortage}", service.name()))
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

fn no_room_to_roll_back(
    service: &Service,
    name: &ServiceName,
    slot: Slot,
    shortage: &Shortage,
    count: usize,
) -> Blocker {
    // This is asked for each slot, so the scaling is not tried in full.
    let may_scale = service.count != Count::Global
        && service.spec.check_count(Count::Fixed(count as u32)).is_ok();
    let or_scale = if may_scale {
        format!(", or first `tidewall scale {name} {count}`")
    } else {
        String::new()
    };
    let message = format!(
        "if this failed, there would be no room to start the old {name}/{slot} beside the new one: {shortage}. \
Add room{or_scale}"
    );
    blocker(BlockerCode::NoRoomToRollBack, name, message)
}

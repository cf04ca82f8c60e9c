//! The handover, slot by slot: what starts and what leaves, within the disruption budget.

use std::collections::{BTreeMap, BTreeSet};

use rand::Rng;
use shared::api::plan::{Mode, PlanKind};
use shared::base::ids::{NodeId, OperationId, ReplicaId, Slot};
use shared::haproxy::render::server_id;
use shared::spec::service::{Count, Role, UpdatePolicy};
use shared::wire::replica::RunState;
use state::observed::Condition;
use state::records::{Assignment, Lifecycle, MigrationStep, Phase, Replica, Service, origin_of};

use super::crowding::Crowding;
use super::handover::Handover;
use super::{Wait, WaitKind};
use crate::placement;

struct Budget {
    /// Slots that may still run a second replica.
    surge: usize,
    /// Available replicas that may still be taken away.
    spare: isize,
    is_any_available: bool,
}

/// The replicas of one slot that have a process, or are about to.
#[derive(Default)]
struct Occupants {
    /// Of the wanted revision, on the wanted node.
    current: Option<Replica>,
    outdated: Vec<Replica>,
    leaving: Vec<Replica>,
}

impl Occupants {
    fn len(&self) -> usize {
        usize::from(self.current.is_some()) + self.outdated.len() + self.leaving.len()
    }

    /// Whether it must be empty before a replica starts.
    fn is_exclusive(&self, service: &Service) -> bool {
        let mut old = self.outdated.iter().chain(&self.leaving);
        service.spec.run.persistent
            || old.any(|replica| service.run_of(replica.revision).persistent)
    }

    fn staying(&self) -> impl Iterator<Item = &Replica> {
        self.current.iter().chain(&self.outdated)
    }
}

impl Handover<'_, '_> {
    pub(super) fn fill_slots(&mut self, service: &Service) {
        let fleet = &*self.step.fleet;
        if let Err(fault) = placement::validate(&service.slots, |node| fleet.knows_node(node)) {
            self.progress.slots_to_go = service.slots.len();
            return service
                .slots
                .iter()
                .take(1)
                .for_each(|slot| self.queue(*slot, WaitKind::Repair(fault)));
        }
        let observed = self.step.observed;
        let awake =
            service.slots.iter().filter_map(|slot| self.present_home(*slot)).filter(|slot| {
                !observed.is_dormant(fleet, service, slot.node)
                    && !fleet.must_yield_data(service, slot.slot)
            });
        let homes: BTreeMap<_, _> = awake.map(|slot| (slot.slot, slot.node)).collect();
        let is_wanted = |replica: &Replica| {
            replica.revision == service.run_revision
                && homes.get(&replica.slot) == Some(&replica.node)
        };
        let slots = self.occupants(service, is_wanted);
        self.progress.replicas_to_retire =
            slots.values().map(|slot| slot.outdated.len() + slot.leaving.len()).sum();

        let update = UpdatePolicy { unavailable: self.unavailable(service), ..service.spec.update };
        // A persistent slot can only be replaced by being down for a while.
        let exclusive = |slot: &Occupants| slot.is_exclusive(service) && !slot.outdated.is_empty();
        let replacing =
            slots.iter().any(|(number, slot)| homes.contains_key(number) && exclusive(slot));
        let unavailable = update.unavailable.max(replacing.into());
        let available =
            slots.values().filter(|slot| slot.staying().any(|r| self.step.is_available(r))).count();
        let starved = if replacing { self.starved_count(service, &homes, &slots) } else { 0 };
        let mut budget = Budget {
            surge: (update.surge as usize)
                .saturating_sub(slots.values().filter(|slot| slot.len() > 1).count()),
            spare: (available + starved) as isize + unavailable as isize - homes.len() as isize,
            is_any_available: available > 0,
        };
        // External servers, or another service, that take over its traffic must be there first.
        let hands_on_routes = homes.is_empty()
            && self.operation.is_some()
            && !service.leaving
            && service.published != service.spec.routes;
        let user = service.leaving.then(|| self.step.node_of_live_user(service.name())).flatten();
        let relieved = !(service.awaits_externals() || hands_on_routes || user.is_some());
        // Even with no replica left it keeps its local ports, or they could go to another service.
        if let Some(node) = user.filter(|_| homes.is_empty() && slots.is_empty()) {
            self.progress.replicas_to_retire += 1;
            self.queue(Assignment { slot: Slot(1), node }, WaitKind::Callers);
        }
        let is_gated = self
            .operation
            .as_ref()
            .is_some_and(|it| it.gates.services.contains_key(service.name()));
        let trial = self.step.fleet.canary_rule(service);
        let canaries: BTreeSet<_> =
            homes.keys().take(trial.map_or(0, |rule| rule.replicas as usize)).collect();
        // Slots that are scaled away go first, highest first, since they free room.
        let (kept, dropped): (BTreeMap<_, _>, BTreeMap<_, _>) =
            slots.into_iter().partition(|(slot, _)| homes.contains_key(slot));
        // Global slots are dormant on lost nodes, but what they replace may be all that serves.
        let awaits_nodes = homes.is_empty()
            && service.slots.iter().any(|slot| {
                observed.node(slot.node).lost && !self.step.fleet.is_stopped_on(service, slot.node)
            });
        for replica in dropped.into_values().rev().flat_map(|slot| slot.outdated) {
            let is_last_resort = awaits_nodes
                && replica.exposed
                && !self.step.fleet.is_stopped_on(service, replica.node);
            if self.step.fleet.must_yield_data(service, replica.slot) && !self.is_paused() {
                self.retire(replica);
            } else if is_gated || trial.is_some() {
                self.queue(Assignment { slot: replica.slot, node: replica.node }, WaitKind::Held);
            } else if relieved
                && !is_last_resort
                && !self.is_paused()
                && (homes.is_empty() || self.may_take(&replica, &mut budget))
            {
                self.retire(replica);
            } else {
                self.queue(Assignment { slot: replica.slot, node: replica.node }, WaitKind::Cover);
            }
        }
        let mut kept = kept;
        let is_replaced_in_place = |(number, slot): (&Slot, &Occupants)| {
            let home = homes.get(number)?;
            slot.outdated
                .iter()
                .any(|old| old.node == *home && slot.current.is_none())
                .then_some(*home)
        };
        let replacing_on: BTreeSet<_> = kept.iter().filter_map(is_replaced_in_place).collect();
        for assignment in homes.iter().map(|(&slot, &node)| Assignment { slot, node }) {
            let mut slot = kept.remove(&assignment.slot).unwrap_or_default();
            // One that never got as far as serving has nothing to hand over.
            for unused in
                slot.outdated.extract_if(.., |old| old.phase == Phase::Starting).collect::<Vec<_>>()
            {
                slot.leaving.push(unused.clone());
                self.retire(unused);
            }
            if slot.current.is_none() {
                self.keep_one_outdated(service, &mut slot);
            }
            let returning = |r: &&Replica| {
                r.phase == Phase::Withdrawn
                    && is_wanted(r)
                    && self.step.observed.condition(r) == Condition::Ready
            };
            let lost = observed.node(assignment.node).lost;
            let lifecycle = self.step.fleet.node(assignment.node).map(|node| node.lifecycle);
            let is_moving_in = slot.outdated.iter().all(|old| old.node != assignment.node)
                && slot.outdated.iter().any(|old| !self.step.is_out_of_action(old));
            let is_held = match &slot.current {
                Some(current) => trial.is_some() && self.step.is_available(current),
                None => is_gated || (trial.is_some() && !canaries.contains(&assignment.slot)),
            };
            if is_held {
                self.progress.slots_to_go += 1;
                self.queue(assignment, WaitKind::Held);
            } else if let Some(current) = slot.current.take() {
                if lost {
                    self.queue(assignment, WaitKind::Return);
                }
                self.succeed(assignment, &current, slot.outdated);
            } else if let Some(withdrawn) = slot.leaving.iter().find(returning) {
                self.offer(service, withdrawn.clone());
            } else if lost || lifecycle != Some(Lifecycle::Ready) {
                self.progress.slots_to_go += 1;
                let is_coming = matches!(lifecycle, Some(Lifecycle::Expected | Lifecycle::Joining));
                self.queue(assignment, if is_coming { WaitKind::Arrival } else { WaitKind::Node });
            } else if is_moving_in && replacing_on.contains(&assignment.node) {
                // The plan may have given it the room that its siblings there need first.
                self.progress.slots_to_go += 1;
                self.queue(assignment, WaitKind::Turn);
            } else {
                self.progress.slots_to_go += 1;
                self.begin(service, assignment, slot, &mut budget);
            }
        }
    }

    /// Empty slots that lack the room which a larger, outdated sibling holds. If they counted as
    /// unavailable, that one could never be replaced.
    fn starved_count(
        &self,
        service: &Service,
        homes: &BTreeMap<Slot, NodeId>,
        slots: &BTreeMap<Slot, Occupants>,
    ) -> usize {
        let need = service.spec.run.reserve;
        let outdated = slots.values().flat_map(|slot| &slot.outdated);
        let hogged: BTreeSet<_> =
            outdated.filter(|old| !old.reserve.fits_in(need)).map(|old| old.node).collect();
        let empty = homes.iter().filter(|(slot, _)| !slots.contains_key(slot));
        let lacks_room = |node| !Crowding::on(self.step.fleet, node).will_hold(need);
        empty.filter(|(_, node)| hogged.contains(node) && lacks_room(**node)).count()
    }

    /// A roll-back can find a slot in mid-handover, with neither replica wanted. The two would use up
    /// the surge that their successor needs.
    fn keep_one_outdated(&mut self, service: &Service, slot: &mut Occupants) {
        let available = slot.outdated.iter().filter(|old| self.step.is_available(old));
        let Some(best) = available.max_by_key(|old| old.revision == service.run_revision) else {
            return;
        };
        let best = best.id;
        for spare in slot.outdated.extract_if(.., |old| old.id != best).collect::<Vec<_>>() {
            slot.leaving.push(spare.clone());
            self.retire(spare);
        }
    }

    /// While its data is migrated a slot runs on the source, and then nowhere until the target owns it.
    fn present_home(&self, slot: Assignment) -> Option<Assignment> {
        let migration =
            self.operation.as_ref().and_then(|operation| operation.gates.migration.as_ref());
        match migration.filter(|it| it.slot == slot.slot).map(|it| (it.step, it.from)) {
            Some((MigrationStep::Copying, node)) => Some(Assignment { node, ..slot }),
            Some((MigrationStep::Stopping | MigrationStep::CopyingTheRest, _)) => None,
            Some((MigrationStep::HandedOver, _)) | None => Some(slot),
        }
    }

    fn occupants(
        &self,
        service: &Service,
        is_wanted: impl Fn(&Replica) -> bool,
    ) -> BTreeMap<Slot, Occupants> {
        // A global replica has no other node to go to, so it is left for its own to return.
        let is_parked = |replica: &Replica| {
            service.count == Count::Global
                && self.step.observed.node(replica.node).lost
                && self
                    .step
                    .fleet
                    .node(replica.node)
                    .is_some_and(|node| !node.admission.stops(service))
                && (replica.phase, replica.revision) == (Phase::Serving, service.run_revision)
                && service.home_of(replica.slot) == Some(replica.node)
        };
        let mut slots = BTreeMap::<Slot, Occupants>::new();
        for replica in self.replicas() {
            if replica.phase == Phase::Gone
                || self.step.is_stranded(&replica)
                || is_parked(&replica)
            {
                continue;
            }
            let slot = slots.entry(replica.slot).or_default();
            if replica.phase.is_retiring() {
                slot.leaving.push(replica);
            } else if is_wanted(&replica) && slot.current.is_none() {
                slot.current = Some(replica);
            } else {
                slot.outdated.push(replica);
            }
        }
        slots
    }

    fn unavailable(&self, service: &Service) -> u32 {
        let granted =
            self.operation.as_ref().and_then(|it| it.gates.unavailable.get(service.name()));
        let is_full = |slot: &Assignment| {
            !Crowding::on(self.step.fleet, slot.node).will_hold(service.spec.run.reserve)
        };
        granted
            .copied()
            .filter(|_| service.slots.iter().any(is_full))
            .unwrap_or(service.spec.update.unavailable)
    }

    fn only_moves(&self) -> bool {
        self.operation.as_ref().is_some_and(|operation| {
            operation.mode.kind() == PlanKind::Movement && operation.failure.is_none()
        })
    }

    fn is_paused(&self) -> bool {
        self.operation.as_ref().is_some_and(|operation| operation.paused)
    }

    /// Those that fail their checks, and still take the requests since no replica passes.
    fn last_resorts(&self) -> impl Iterator<Item = &Replica> {
        let own = || self.step.fleet.replicas_of(self.name);
        let is_needed = !own().any(|it| self.step.is_available(it));
        own().filter(move |it| {
            is_needed && it.exposed && it.phase.is_rendered() && self.is_unhealthy(it)
        })
    }

    fn is_unhealthy(&self, replica: &Replica) -> bool {
        let report = self.step.observed.replica(replica);
        report.is_some_and(|it| matches!(it.state, RunState::Unhealthy | RunState::Stuck))
    }

    fn is_last_resort(&self, replica: &Replica) -> bool {
        self.is_unhealthy(replica) && self.last_resorts().any(|it| it.id == replica.id)
    }

    /// Whether a replica can go without leaving too few; if so, the budget pays for it.
    fn may_take(&self, replica: &Replica, budget: &mut Budget) -> bool {
        if self.step.observed.node(replica.node).lost {
            // Its node may only be cut off, and it the last that serves.
            return budget.is_any_available || !replica.exposed;
        } else if self.is_last_resort(replica) {
            return self.last_resorts().any(|other| other.id != replica.id);
        } else if self.step.is_out_of_action(replica) {
            return true;
        }
        // One that has not been serving was never counted.
        if replica.phase != Phase::Serving {
            return budget.spare >= 0;
        }
        let allowed = budget.spare > 0;
        budget.spare -= isize::from(allowed);
        allowed
    }

    /// Retires a slot's other replicas once `current` can take their traffic.
    fn succeed(&mut self, assignment: Assignment, current: &Replica, outdated: Vec<Replica>) {
        let condition = self.step.observed.condition(current);
        let arriving = match current.phase {
            Phase::Starting => current.restart_pid.is_none(),
            // After a restart of the coordinator, its node may not have been heard from yet.
            Phase::Routing => !self.step.is_out_of_action(current),
            _ => false,
        };
        // A replica that was sick before the operation began is not the operation's to mend.
        let owed = current.operation.is_some() && current.operation == self.operation_id();
        let available = self.step.is_available(current);
        // A drain must be able to end. No other move is worth the requests of a last resort.
        let is_drain = self.operation.as_ref().is_some_and(|it| it.mode == Mode::Drain);
        let is_spare =
            |old| self.step.is_out_of_action(old) && (is_drain || !self.is_last_resort(old));
        let is_excused =
            self.only_moves() && current.operation.is_none() && outdated.iter().all(is_spare);
        if available || is_excused {
            return outdated.into_iter().for_each(|old| self.retire(old));
        } else if arriving {
            self.progress.slots_to_go += 1;
        } else if owed || !outdated.is_empty() {
            self.progress.slots_to_go += 1;
            self.queue(assignment, WaitKind::Cover);
        }
        for old in outdated {
            if condition == Condition::Unready
                && !arriving
                && !self.step.is_healthy(&old)
                && !self.is_last_resort(&old)
            {
                self.retire(old);
            }
        }
    }

    /// Starts the slot's successor, or makes way for it.
    fn begin(
        &mut self,
        service: &Service,
        assignment: Assignment,
        slot: Occupants,
        budget: &mut Budget,
    ) {
        let observed = self.step.observed;
        let unready = |replica: &Replica| observed.condition(replica) == Condition::Unready;
        let idle = slot.outdated.iter().all(|old| self.step.is_out_of_action(old));
        if self.is_paused() && !idle {
            return self.queue(assignment, WaitKind::Turn);
        }
        let must_empty = slot.is_exclusive(service) && slot.len() > 0;
        // Replacing a replica that serves nobody spends no budget, unless it is still on its way
        // out: waiting for that is what `surge = 0` asks for.
        let within_budget = !must_empty && ((idle && slot.leaving.is_empty()) || budget.surge > 0);
        // A move does not make a broken service its own concern, or no node could be drained of one.
        let was_failing =
            self.only_moves() && !slot.outdated.is_empty() && slot.outdated.iter().all(unready);
        let operation = self.operation_id().filter(|_| !was_failing);
        let is_planned = self.operation.as_ref().is_some_and(|it| it.failure.is_none());
        let (need, crowding) =
            (service.spec.run.reserve, || Crowding::on(self.step.fleet, assignment.node));
        let may_crowd = within_budget && !is_planned;
        let in_place = slot.staying().find(|old| old.node == assignment.node);
        let growing = in_place.filter(|old| may_crowd && !need.fits_in(old.reserve));
        if growing.is_some_and(|old| crowding().bars_growth(service, old)) {
            return self.queue(assignment, WaitKind::Room);
        }
        let gives_way = may_crowd && in_place.is_none() && crowding().bars_arrival(need);
        if within_budget && !gives_way && self.start(service, assignment, &slot, operation) {
            budget.surge = budget.surge.saturating_sub(usize::from(slot.len() > 0));
            return;
        }
        self.queue(assignment, if within_budget { WaitKind::Room } else { WaitKind::Turn });
        let is_canary = self.step.fleet.canary_rule(service).is_some();
        let may_stop_first = must_empty || (self.unavailable(service) > 0 && !is_canary);
        for old in slot.outdated {
            let may_go = match self.is_last_resort(&old) {
                // One at a time, and only if its successor could not start otherwise.
                true => {
                    (may_stop_first || within_budget)
                        && self.replicas().iter().all(|it| {
                            it.phase.is_rendered()
                                || it.phase == Phase::Gone
                                || it.restart_pid.is_some()
                        })
                        && (may_stop_first || self.may_take(&old, budget))
                }
                false => (unready(&old) || may_stop_first) && self.may_take(&old, budget),
            };
            if may_go {
                self.retire(old);
            }
        }
    }

    fn queue(&mut self, Assignment { slot, node }: Assignment, kind: WaitKind) {
        self.progress.waits.push(Wait {
            slot,
            replica: None,
            home: node,
            on: node,
            kind,
            since: self.step.now.moment,
        });
    }

    /// Returns false if the node has no room for it now.
    fn start(
        &mut self,
        service: &Service,
        Assignment { slot, node }: Assignment,
        occupants: &Occupants,
        operation: Option<OperationId>,
    ) -> bool {
        let (fleet, run) = (&*self.step.fleet, &service.spec.run);
        let reserved = fleet.contents(node).map(|contents| contents.reserved).unwrap_or_default();
        if !fleet.node(node).is_some_and(|node| run.reserve.fits_in(node.host.capacity - reserved))
        {
            return false;
        }
        // A plan never asks for this. It keeps a fault elsewhere from costing anyone's data.
        if fleet.data_of(service, slot).any(|volume| volume.purging || volume.node != node) {
            return false;
        }
        if fleet.is_data_lent(service, slot)
            || self.step.observed.awaits_image_volume(fleet, service, Assignment { slot, node })
            || !self.step.open_local_ports(self.rng, node, run)
        {
            return false;
        }
        let port = match run.role {
            Role::Worker => None,
            Role::Server => match self.step.free_port(self.rng, node) {
                None => return false,
                port => port,
            },
        };
        let mut ids = std::iter::repeat_with(|| ReplicaId::from_bits(self.rng.random()));
        let as_server = |id: ReplicaId| server_id(&id.to_string(), Some(slot));
        let siblings = || occupants.staying().chain(&occupants.leaving);
        let is_free = |id: &ReplicaId| {
            self.step.fleet.replica(*id).is_none()
                && siblings().all(|other| as_server(other.id) != as_server(*id))
        };
        let Some(id) = ids.find(is_free) else { return false };
        let replica = Replica {
            id,
            service: service.name().clone(),
            slot,
            node,
            port,
            revision: service.run_revision,
            reserve: run.reserve,
            origin: origin_of(&service.spec),
            phase: Phase::Starting,
            exposed: false,
            internal_only: false,
            failed_starts: 0,
            has_exited: false,
            lost_callers: BTreeSet::new(),
            restart_pid: None,
            operation,
        };
        self.log(&replica, "starting");
        self.step.fleet.set_replica(replica);
        self.step.fleet.record_volumes(service, slot, node);
        true
    }
}

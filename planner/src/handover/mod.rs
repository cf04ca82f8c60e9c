//! The handover. Every change to what runs goes through these steps and no others:
//!
//! ready → routed by every proxy → old one withdrawn by every proxy → drained → stopped → port free
//!
//! It moves a service towards its record, within the [`Constraints`] that it is given, and never
//! learns what kind of operation asks for that.

mod budget;
mod crowding;
mod facts;
mod fill;
mod pass;
mod queue;
mod replica;
mod restart;
mod retire;
mod slots;
mod tidy;
mod wait;

use std::collections::{BTreeMap, BTreeSet};

use budget::UpdateBudget;
pub(crate) use facts::Facts;
use pass::{Handover, Stamps};
use queue::QueueClocks;
pub(crate) use queue::layers as queue_layers;
use rand::rngs::SmallRng;
use shared::api::status::Failure;
use shared::base::ids::{NodeId, OperationId, ServiceName, Slot};
use shared::base::units::{Moment, Period};
use slots::Slots;
use state::fleet::Fleet;
use state::records::Service;
pub(crate) use tidy::switch_routes;
pub(crate) use wait::proxy_trouble;
pub use wait::{Wait, WaitKind};

use crate::placement::{self, Shortage};
use crate::ports::open_local_ports;
use crate::step::Step;

/// What the service's operation asks of its handover. The default is for a service that has none.
#[derive(Debug, Clone, Default)]
pub(crate) struct Constraints {
    /// It fails if a replica that is started for it does.
    pub operation: Option<OperationId>,
    /// A plan has kept room for what starts. A roll-back has no such plan.
    pub is_planned: bool,
    /// No further slot begins.
    pub is_paused: bool,
    /// No replica starts or stops yet.
    pub is_gated: bool,
    /// Nothing of the operation keeps slots waiting, so it replaces stuck replicas itself.
    pub is_replacing: bool,
    /// Only so many slots get the new version, and keep their old replicas.
    pub canary_count: Option<usize>,
    /// The definition stays, so a replica that was failing before is not the operation's concern.
    pub only_moves: bool,
    /// Ending matters more than the requests that a last resort may still serve.
    pub must_end: bool,
    /// In place of `update.unavailable`, where a node is full.
    pub unavailable: Option<u32>,
    pub detours: Vec<Detour>,
    pub joint_stop: Option<JointStop>,
}

/// Its part in stopping all the services that share a volume, behind one queue.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum JointStop {
    /// It queues the requests of all these.
    Leads(BTreeSet<ServiceName>),
    /// Its requests wait already, or it has none.
    Follows,
}

/// A slot that does not run on its home yet.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Detour {
    pub slot: Slot,
    /// `None` is nowhere.
    pub node: Option<NodeId>,
}

/// Where one service stands. Kept only while it has something to wait for.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    pub waits: Vec<Wait>,
    /// Slots that have no serving replica of the wanted revision yet.
    pub slots_to_go: usize,
    /// Replicas that are not wanted and have not gone yet.
    pub replicas_to_retire: usize,
    /// A replica that failed the operation that started it.
    pub(crate) casualty: Option<Failure>,
    /// Why a slot cannot leave a node that is lost or removed.
    pub shortage: Option<Shortage>,
}

/// Where every service's handover stands. Losing it only restarts timers.
#[derive(Default)]
pub struct Handovers {
    stamps: Stamps,
    queue_clocks: QueueClocks,
    progress: BTreeMap<ServiceName, Progress>,
}

impl Handovers {
    /// Takes every step that the service can take now. Returns whether one of them waits for an
    /// answer that the proxies have not been asked for.
    pub(crate) fn advance(
        &mut self,
        step: &mut Step,
        rng: &mut SmallRng,
        name: &ServiceName,
        constraints: Constraints,
    ) -> bool {
        if let Some(clock) = self.queue_clocks.get_mut(name) {
            clock.wake_at = None;
        }
        let mut handover = Handover {
            step,
            rng,
            name,
            constraints,
            stamps: &mut self.stamps,
            queue_clocks: &mut self.queue_clocks,
            is_stop_prepared: false,
            progress: Progress::default(),
            asks_proxies: false,
        };
        hand_over(&mut handover);
        let Handover { progress, asks_proxies, .. } = handover;
        if progress.waits.is_empty() && progress.casualty.is_none() {
            self.progress.remove(name);
        } else {
            self.progress.insert(name.clone(), progress);
        }
        asks_proxies
    }

    pub fn progress(&self, service: &ServiceName) -> Option<&Progress> {
        self.progress.get(service)
    }

    /// The services that a proxy's report could move on.
    pub fn awaiting_proxies(&self) -> impl Iterator<Item = &ServiceName> {
        self.waiting(|wait| wait.kind.is_on_a_proxy())
    }

    pub(crate) fn waiting(&self, on: impl Fn(&Wait) -> bool) -> impl Iterator<Item = &ServiceName> {
        self.progress.iter().filter(move |(_, p)| p.waits.iter().any(&on)).map(|(name, _)| name)
    }

    /// Those with a slot that has nowhere to go from a node that is lost or removed.
    pub fn short_of_room(&self) -> impl Iterator<Item = &ServiceName> {
        self.progress
            .iter()
            .filter(|(_, progress)| progress.shortage.is_some())
            .map(|(name, _)| name)
    }

    pub(crate) fn note_shortage(&mut self, service: &ServiceName, shortage: Shortage) {
        if let Some(progress) = self.progress.get_mut(service) {
            progress.shortage = Some(shortage);
        }
    }

    pub(crate) fn wake_at(&self) -> Option<Moment> {
        let waits = self.progress.values().flat_map(|progress| &progress.waits);
        let queues = self.queue_clocks.values().filter_map(|clock| clock.wake_at);
        waits.filter_map(Wait::ends_at).chain(queues).min()
    }

    /// The services whose waits end by the clock, and have.
    pub(crate) fn due(&self, now: Moment) -> impl Iterator<Item = &ServiceName> {
        let is_due = move |at: Option<Moment>| at.is_some_and(|at| at <= now);
        let queues = self.queue_clocks.iter().filter(move |(_, clock)| is_due(clock.wake_at));
        self.waiting(move |wait| is_due(wait.ends_at())).chain(queues.map(|(name, _)| name))
    }

    pub(crate) fn forget_timers(&mut self, fleet: &mut Fleet) {
        self.stamps.clear();
        fleet.mark_services(std::mem::take(&mut self.queue_clocks).into_keys());
        fleet.mark_services(self.progress.keys().cloned());
    }

    /// For a fleet whose journal was undone.
    pub(crate) fn revert(&mut self, fleet: &Fleet) {
        self.stamps.retain(|id, _| fleet.replica(*id).is_some());
        // The record may be back at a step that its clock has left.
        self.queue_clocks.retain(|name, _| !fleet.dirty_services().contains(name));
    }
}

fn hand_over(handover: &mut Handover) {
    let service = handover.step.fleet.service(handover.name).cloned();
    let replicas = handover.replicas();
    let any_healthy = replicas.iter().any(|replica| handover.facts().is_healthy(replica));
    let drain =
        service.as_ref().map_or(Period::ZERO, |it| queue::drain_of(handover.step.fleet, it));
    for replica in replicas {
        replica::watch_for_failure(handover, &replica);
        match &service {
            Some(service) if !replica.phase.is_retiring() => {
                replica::route(handover, service, replica, any_healthy)
            }
            _ => replica::retire_further(handover, replica, drain),
        }
    }
    if let Some(service) = &service {
        restart::restart_one_stuck(handover, service);
        crate::ports::follow_further_ports(handover.step, handover.rng, service);
        open_job_ports(handover, service);
        hand_over_slots(handover, service);
    }
    queue::advance(handover, service.as_deref());
    if let Some(service) = &service {
        tidy::tidy(handover, service);
    }
}

/// Now, as its plan says, so that no run has to reload a proxy.
fn open_job_ports(handover: &mut Handover, service: &Service) {
    if handover.constraints.operation.is_some() && service.spec.job.is_some() {
        for node in handover.step.fleet.proxies_for_job(service).collect::<Vec<_>>() {
            open_local_ports(handover.step, handover.rng, node, &service.spec.run);
        }
    }
}

fn hand_over_slots(handover: &mut Handover, service: &Service) {
    let fleet = &*handover.step.fleet;
    if let Err(fault) = placement::validate(&service.slots, |node| fleet.knows_node(node)) {
        handover.progress.slots_to_go = service.slots.len();
        if let Some(first) = service.slots.first() {
            handover.wait_in_slot(*first, WaitKind::Repair(fault));
        }
        return;
    }
    let mut slots = Slots::of(handover, service);
    handover.progress.replicas_to_retire =
        slots.occupants.values().map(|slot| slot.outdated.len() + slot.leaving.len()).sum();
    let mut budget = UpdateBudget::of(handover, service, &slots);
    retire::retire_dropped(handover, service, &mut slots, &mut budget);
    fill::fill(handover, service, slots, &mut budget);
}

//! One pass over one service, and the only place where a replica's phase changes.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use rand::rngs::SmallRng;
use shared::api::status::Cuts;
use shared::base::ids::{NodeId, ReplicaId, ServiceName};
use shared::base::units::Moment;
use shared::wire::Fence;
use state::fleet::disruptions::Disruption;
use state::observed::Condition;
use state::records::{Assignment, Operation, Phase, Replica, Service, Target};

use super::queue::QueueClocks;
use super::{Constraints, Facts, Progress, Wait, WaitKind};
use crate::step::Step;

/// When a replica was first seen in its phase, and the first orders that told of it.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    pub phase: Phase,
    pub since: Moment,
    pub fence: Fence,
    pub withdrawn_at: Option<Moment>,
}

pub type Stamps = HashMap<ReplicaId, Stamp>;

/// One pass over one service.
pub(super) struct Handover<'a, 'b> {
    pub step: &'a mut Step<'b>,
    pub rng: &'a mut SmallRng,
    pub name: &'a ServiceName,
    pub constraints: Constraints,
    pub stamps: &'a mut Stamps,
    pub queue_clocks: &'a mut QueueClocks,
    /// Whether a stop still waits for the service's queue to be shut.
    pub is_stop_prepared: bool,
    pub progress: Progress,
    /// A step now waits for an answer that the proxies have not been asked for.
    pub asks_proxies: bool,
}

impl Handover<'_, '_> {
    pub fn facts(&self) -> Facts<'_> {
        Facts::of(self.step)
    }

    pub fn wait_in_slot(&mut self, Assignment { slot, node }: Assignment, kind: WaitKind) {
        self.progress.waits.push(Wait {
            slot,
            replica: None,
            home: node,
            on: node,
            kind,
            since: self.step.now.moment,
        });
    }

    pub fn replicas(&self) -> Vec<Replica> {
        self.step.fleet.replicas_of(self.name).cloned().collect()
    }

    pub fn log(&mut self, replica: &Replica, what: impl Display) {
        let node = self.step.fleet.node_name(replica.node);
        let message =
            format!("{}/{} {} on {node}: {what}", replica.service, replica.slot, replica.id);
        let operation = self.accountable(replica).map(|operation| operation.id);
        self.step.fleet.log(self.step.now, operation, message);
    }

    /// What a drain or an uncordon stops or starts belongs in its account too.
    fn accountable(&self, replica: &Replica) -> Option<&Arc<Operation>> {
        let fleet = &*self.step.fleet;
        let on_node = || fleet.operation_on(&Target::Node(fleet.node_name(replica.node)));
        fleet.operation_on_service(self.name).or_else(on_node)
    }

    pub fn count_cut(&mut self, replica: &Replica, add: impl FnOnce(&mut Cuts)) {
        if let Some(mut operation) = self.accountable(replica).cloned() {
            add(&mut Arc::make_mut(&mut operation).cuts);
            self.step.fleet.set_operation(operation);
        }
    }

    pub fn enter(&mut self, replica: Replica, phase: Phase) {
        self.stamps.remove(&replica.id);
        self.step.fleet.set_replica(Replica { phase, ..replica });
    }

    pub fn forget(&mut self, replica: &Replica) {
        self.stamps.remove(&replica.id);
        self.step.fleet.forget_replica(replica.id);
    }

    pub fn stamp(&mut self, replica: &Replica) -> Stamp {
        if let Some(stamp) =
            self.stamps.get(&replica.id).filter(|stamp| stamp.phase == replica.phase)
        {
            return *stamp;
        }
        let Step { now, fence, .. } = *self.step;
        let stamp = Stamp { phase: replica.phase, since: now.moment, fence, withdrawn_at: None };
        self.asks_proxies |= matches!(
            replica.phase,
            Phase::Routing | Phase::Restarting | Phase::Withdrawn | Phase::Gone
        );
        if replica.phase == Phase::Stopping {
            self.step.fleet.mark_wanted_set(replica.node);
        }
        self.stamps.insert(replica.id, stamp);
        stamp
    }

    pub fn wait(&mut self, replica: &Replica, kind: WaitKind, on: NodeId) {
        let since = self.stamp(replica).since;
        self.progress.waits.push(Wait {
            slot: replica.slot,
            replica: Some(replica.id),
            home: replica.node,
            on,
            kind,
            since,
        });
    }

    /// Puts a ready replica in the render, if its service has a backend.
    pub fn offer(&mut self, service: &Service, replica: Replica) {
        let is_ready = self.step.observed.condition(&replica) == Condition::Ready;
        let replica =
            Replica { has_exited: replica.has_exited && !is_ready, restart_pid: None, ..replica };
        if self.step.fleet.is_proxied(service) && replica.port.is_some() {
            let internal_only =
                !service.has_backend() && (replica.internal_only || !replica.exposed);
            self.enter(Replica { exposed: true, internal_only, ..replica }, Phase::Routing);
        } else {
            self.log(&replica, "ready");
            self.enter(Replica { stale_pid: None, ..replica }, Phase::Serving);
        }
    }

    /// The first step out. A replica that no proxy knows has nothing to drain.
    pub fn retire(&mut self, replica: Replica) {
        let (phase, what) = if replica.exposed {
            (Phase::Withdrawn, "draining")
        } else {
            (Phase::Stopping, "stopping")
        };
        let service = self.step.fleet.service(self.name);
        if service
            .is_some_and(|service| !service.leaving && service.run_of(replica.revision).persistent)
            && self.facts().is_healthy(&replica)
        {
            self.step.fleet.note_disruption(Disruption::PersistentStop(self.name.clone()));
        }
        self.log(&replica, what);
        self.enter(replica, phase);
    }
}

//! The handover, replica by replica. Every planned change goes through these steps and no others:
//!
//! ready → routed by every proxy → old one withdrawn by every proxy → drained → stopped → port free

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use rand::rngs::SmallRng;
use shared::api::status::{Cuts, Failure};
use shared::base::ids::{NodeId, OperationId, ReplicaId, ServiceName};
use shared::base::text::counted;
use shared::base::units::{Moment, Period};
use shared::spec::route::Route;
use shared::spec::service::Count;
use shared::wire::Fence;
use state::fleet::disruptions::Disruption;
use state::observed::{Condition, taken_port};
use state::records::{Operation, Phase, Replica, Service, Target};

use super::{Progress, Step, Wait, WaitKind};

/// How often a new replica may fail to come up before its operation gives up on the version.
const START_ATTEMPTS: u32 = 3;

/// When a replica was first seen in its phase, and the first orders that told of it.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    phase: Phase,
    pub(super) since: Moment,
    pub(super) fence: Fence,
    withdrawn_at: Option<Moment>,
}

pub type Stamps = HashMap<ReplicaId, Stamp>;

/// One pass over one service.
pub struct Handover<'a, 'b> {
    pub(super) step: &'a mut Step<'b>,
    pub(super) rng: &'a mut SmallRng,
    pub(super) operation: Option<Arc<Operation>>,
    pub(super) progress: Progress,
    stamps: &'a mut Stamps,
    pub(super) name: &'a ServiceName,
    asks_proxies: bool,
}

impl<'a, 'b> Handover<'a, 'b> {
    pub fn new(
        step: &'a mut Step<'b>,
        stamps: &'a mut Stamps,
        rng: &'a mut SmallRng,
        name: &'a ServiceName,
    ) -> Self {
        let operation = step.fleet.operation_on_service(name).cloned();
        Self {
            step,
            stamps,
            rng,
            name,
            operation,
            progress: Progress::default(),
            asks_proxies: false,
        }
    }

    pub fn run(&mut self) {
        let service = self.step.fleet.service(self.name).cloned();
        let replicas = self.replicas();
        let any_healthy = replicas.iter().any(|replica| self.step.is_healthy(replica));
        for replica in replicas {
            self.watch_for_failure(&replica);
            match &service {
                Some(service) if !replica.phase.is_retiring() => {
                    self.route(service, replica, any_healthy)
                }
                _ => self.retire_further(
                    replica,
                    service.as_ref().map_or(Period::ZERO, |s| s.spec.drain),
                ),
            }
        }
        if let Some(service) = service {
            self.restart_one_stuck(&service);
            self.open_job_ports(&service);
            self.fill_slots(&service);
            self.tidy(&service);
        }
    }

    /// Also says whether a step now waits for an answer that the proxies have not been asked for.
    pub fn finish(self) -> (Progress, bool) {
        (self.progress, self.asks_proxies)
    }

    pub(super) fn replicas(&self) -> Vec<Replica> {
        self.step.fleet.replicas_of(self.name).cloned().collect()
    }

    pub(super) fn operation_id(&self) -> Option<OperationId> {
        self.operation.as_ref().map(|operation| operation.id)
    }

    pub(super) fn log(&mut self, replica: &Replica, what: impl Display) {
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

    fn count_cut(&mut self, replica: &Replica, add: impl FnOnce(&mut Cuts)) {
        if let Some(mut operation) = self.accountable(replica).cloned() {
            add(&mut Arc::make_mut(&mut operation).cuts);
            self.step.fleet.set_operation(operation);
        }
    }

    pub(super) fn enter(&mut self, replica: Replica, phase: Phase) {
        self.stamps.remove(&replica.id);
        self.step.fleet.set_replica(Replica { phase, ..replica });
    }

    fn forget(&mut self, replica: &Replica) {
        self.stamps.remove(&replica.id);
        self.step.fleet.forget_replica(replica.id);
    }

    pub(super) fn stamp(&mut self, replica: &Replica) -> Stamp {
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

    pub(super) fn wait(&mut self, replica: &Replica, kind: WaitKind, on: NodeId) {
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
    pub(super) fn offer(&mut self, service: &Service, replica: Replica) {
        let is_ready = self.step.observed.condition(&replica) == Condition::Ready;
        let replica =
            Replica { has_exited: replica.has_exited && !is_ready, restart_pid: None, ..replica };
        if self.step.fleet.is_proxied(service) && replica.port.is_some() {
            let internal_only =
                !service.has_backend() && (replica.internal_only || !replica.exposed);
            self.enter(Replica { exposed: true, internal_only, ..replica }, Phase::Routing);
        } else {
            self.log(&replica, "ready");
            self.enter(replica, Phase::Serving);
        }
    }

    /// The first step out. A replica that no proxy knows has nothing to drain.
    pub(super) fn retire(&mut self, replica: Replica) {
        let (phase, what) = if replica.exposed {
            (Phase::Withdrawn, "draining")
        } else {
            (Phase::Stopping, "stopping")
        };
        let service = self.step.fleet.service(self.name);
        if service
            .is_some_and(|service| !service.leaving && service.run_of(replica.revision).persistent)
            && self.step.is_healthy(&replica)
        {
            self.step.fleet.note_disruption(Disruption::PersistentStop(self.name.clone()));
        }
        self.log(&replica, what);
        self.enter(replica, phase);
    }

    fn route(&mut self, service: &Service, replica: Replica, any_healthy: bool) {
        let report = self.step.observed.replica(&replica);
        if let Some(port) = report.and_then(taken_port) {
            self.log(&replica, format_args!("port {port} is in use, so the slot gets another"));
            return self.retire(replica);
        }
        let has_exited = self.step.has_exited(&replica).filter(|_| replica.phase.is_rendered());
        let mut replica = replica;
        if let Some(has_exited) = has_exited.filter(|it| *it != replica.has_exited) {
            replica.has_exited = has_exited;
            self.step.fleet.set_replica(replica.clone());
        }
        let unlisted = replica.port.is_some()
            && match replica.exposed {
                true => replica.internal_only && service.has_backend(),
                false => self.step.fleet.is_proxied(service),
            };
        match (replica.phase, self.step.observed.condition(&replica)) {
            (Phase::Starting, Condition::Ready) => {
                let failed_starts = report.map_or(0, |report| report.failure_count);
                self.offer(service, Replica { failed_starts, ..replica });
            }
            (Phase::Benched | Phase::Restarting, Condition::Ready) => self.offer(service, replica),
            (Phase::Restarting, _) => self.drain_for_restart(service, replica),
            (Phase::Starting, _) if replica.restart_pid.is_some() => {
                self.wait(&replica, WaitKind::Recovery, replica.node)
            }
            (Phase::Starting, _) => self.wait(&replica, WaitKind::Ready, replica.node),
            (Phase::Serving | Phase::Routing, _) if unlisted => self.offer(service, replica),
            // With no healthy sibling it stays enabled, as a last resort, and so that HAProxy's own
            // check can bring it back even if the coordinator is down by then.
            (Phase::Benched, _) if !any_healthy => self.offer(service, replica),
            (Phase::Routing | Phase::Serving, Condition::Unready)
                if any_healthy && replica.exposed =>
            {
                let cause = report.and_then(|it| it.unready.as_ref().or(it.last_failure.as_ref()));
                let cause =
                    cause.map_or("is not ready".into(), |trouble| trouble.cause.to_string());
                self.log(&replica, format_args!("unrouted, because it {cause}"));
                self.enter(replica, Phase::Benched);
            }
            (Phase::Routing, Condition::Unknown) if !self.step.is_out_of_action(&replica) => {
                self.wait(&replica, WaitKind::Ready, replica.node)
            }
            (Phase::Routing, Condition::Ready) => {
                let since = self.stamp(&replica).fence;
                match self.step.proxy_not_routing(&replica, since) {
                    Some(edge) => self.wait(&replica, WaitKind::Routing, edge),
                    None => {
                        self.log(&replica, "serving");
                        self.enter(replica, Phase::Serving);
                    }
                }
            }
            _ => {}
        }
    }

    fn retire_further(&mut self, replica: Replica, drain: Period) {
        if !replica.phase.is_retiring() {
            return self.retire(replica);
        }
        let stamp = self.stamp(&replica);
        if replica.phase == Phase::Stopping {
            if !self.step.has_stopped(&replica, stamp.fence) {
                let kind = if self.step.is_stranded(&replica) {
                    WaitKind::Stranded
                } else {
                    WaitKind::Stop
                };
                return self.wait(&replica, kind, replica.node);
            }
            if self.step.was_killed(&replica) {
                self.log(&replica, "killed, because it had not stopped within its `stop_grace`");
                self.count_cut(&replica, |cuts| cuts.killed_replicas += 1);
            } else {
                self.log(&replica, "stopped");
            }
            return if replica.exposed {
                self.enter(replica, Phase::Gone)
            } else {
                self.forget(&replica)
            };
        }
        let unconfirmed = self.step.proxy_not_withdrawn(&replica, stamp.fence);
        let undrained = self.step.proxy_not_drained(&replica);
        if replica.phase == Phase::Gone {
            return match unconfirmed
                .or(undrained.map(|(edge, _)| edge))
                .or(self.step.stale_caller(&replica))
            {
                Some(edge) => self.wait(&replica, WaitKind::Quarantine, edge),
                None => self.forget(&replica),
            };
        }
        if let Some(edge) = unconfirmed {
            return self.wait(&replica, WaitKind::Withdrawal, edge);
        }
        let withdrawn_at = stamp.withdrawn_at.unwrap_or(self.step.now.moment);
        let until = withdrawn_at + drain;
        let holder =
            undrained.map(|(edge, drain_state)| (edge, WaitKind::Drain { drain_state, until }));
        let lost =
            || Some((self.step.lost_node_calling(&replica)?, WaitKind::LostCallers { until }));
        let Some((edge, kind)) = holder.or_else(lost) else {
            let exposed = self.step.stale_caller(&replica).is_some();
            return self.enter(Replica { exposed, ..replica }, Phase::Stopping);
        };
        self.stamps.insert(replica.id, Stamp { withdrawn_at: Some(withdrawn_at), ..stamp });
        if self.step.now.moment < until {
            return self.wait(&replica, kind, edge);
        }
        self.step.fleet.note_disruption(Disruption::DrainExpired(self.name.clone()));
        let (edge, count) = (self.step.fleet.node_name(edge), self.step.in_flight_to(&replica));
        let loss = match count {
            0 => format!("though {edge} still holds it"),
            count => format!("which cuts {}", counted(count as usize, "connection")),
        };
        self.log(&replica, format_args!("stopping after {drain} of drain, {loss}"));
        self.count_cut(&replica, |cuts| cuts.connections = cuts.connections.saturating_add(count));
        self.enter(replica, Phase::Stopping);
    }

    fn watch_for_failure(&mut self, replica: &Replica) {
        let ours = replica.operation.is_some() && replica.operation == self.operation_id();
        let Some(report) = self.step.observed.replica(replica).filter(|_| ours) else { return };
        let allowed = if replica.phase == Phase::Starting {
            START_ATTEMPTS
        } else {
            replica.failed_starts.saturating_add(1)
        };
        if let Some(trouble) = &report.last_failure
            && report.failure_count >= allowed
            && !replica.phase.is_retiring()
            && taken_port(report).is_none()
        {
            let node = self.step.fleet.node_name(replica.node);
            let reason =
                format!("{}/{} on {node} {}", replica.service, replica.slot, trouble.cause);
            self.progress.casualty.get_or_insert(Failure {
                output: trouble.output.clone(),
                ..Failure::because(reason)
            });
        }
    }

    /// Now, as its plan says, so that no run has to reload a proxy.
    fn open_job_ports(&mut self, service: &Service) {
        if self.operation.is_some() && service.spec.job.is_some() {
            for node in self.step.fleet.proxies_for_job(service).collect::<Vec<_>>() {
                self.step.open_local_ports(self.rng, node, &service.spec.run);
            }
        }
    }

    /// Those that an abandoned roll-back could not return. One that another service has too must
    /// change hands in one step, which takes an operation.
    fn may_settle_routes(&self, service: &Service) -> bool {
        let is_its_own = |route: &Route| self.step.fleet.claimants(&route.claim()).count() == 1;
        let mut replicas = self.step.fleet.replicas_of(self.name);
        self.operation.is_none()
            && !service.leaving
            && service.published != service.spec.routes
            && self.progress.slots_to_go == 0
            && !service.awaits_externals()
            && replicas.any(|replica| replica.exposed && self.step.is_available(replica))
            && service.published.iter().chain(&service.spec.routes).all(is_its_own)
    }

    /// Forgets what no replica runs any more, global slots whose node has been removed, and a
    /// service whose abandoned removal has finished.
    fn tidy(&mut self, service: &Service) {
        let empty = service.slots.is_empty() && self.progress.replicas_to_retire == 0;
        if service.leaving && empty && self.operation.is_none() {
            return self.step.fleet.delete_service(self.name);
        }
        let fleet = &*self.step.fleet;
        if self.may_settle_routes(service) {
            return super::stages::switch(self.step.fleet, service, None, self.step.now);
        }
        let used = |revision| fleet.replicas_of(self.name).any(|r| r.revision == revision);
        let obsolete = |slot: &state::records::Assignment| {
            service.count == Count::Global
                && fleet.departure(slot.node).is_some()
                && fleet.data_of(service, slot.slot).next().is_none()
        };
        if service.older_runs.iter().any(|(revision, _)| !used(*revision))
            || service.slots.iter().any(obsolete)
        {
            let mut service = service.clone();
            service.older_runs.retain(|(revision, _)| used(*revision));
            service.slots.retain(|slot| !obsolete(slot));
            self.step.fleet.set_service(service);
        }
    }
}

//! Replicas that run and fail their checks, and what is promised about restarting them.

use std::time::Duration;

use agent::supervisor::{Event, LaunchNumber};
use rand::seq::IteratorRandom;
use shared::api::plan::Mode;
use shared::base::ids::{NodeId, ReplicaId};
use shared::base::units::Moment;
use shared::wire::replica::{Cause, Trouble};
use state::records::{Phase, Replica};

use crate::hosts::Process;
use crate::proxying::ProxyEvent;
use crate::world::World;

/// How long HAProxy's own checks take to find a server down.
const FALL_MS: u64 = 6000;
/// After this long with no word from a coordinator, an agent is on its own.
const ALONE_AFTER: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Illness {
    /// One replica, for a while.
    Busy(Duration),
    /// Every replica of a service for a while, new ones too, as with a sick dependency.
    Outage(Duration),
    /// One replica, until it is restarted.
    Stuck,
}

/// The last that a coordinator began for a replica.
pub struct Restart {
    began: Moment,
    drain_ends: Moment,
}

/// Of one process.
#[derive(Default)]
pub struct Health {
    busy_until: Moment,
    pub is_stuck: bool,
    /// The first of the checks that it has failed since it last passed one.
    failing_since: Option<Moment>,
    longest_failure: Duration,
}

const HALF_A_QUEUE: Duration = Duration::from_secs(15);

impl World {
    pub fn is_ill(&self, process: &Process) -> bool {
        let outage = self.outages.get(&process.replica.service).copied().unwrap_or_default();
        process.health.is_stuck || self.now.moment < outage.max(process.health.busy_until)
    }

    /// `None` if it does not run.
    pub fn passes_checks(&self, id: ReplicaId) -> Option<bool> {
        let process = self.hosts.values().find_map(|host| host.processes.get(&id));
        process.map(|process| !self.is_ill(process))
    }

    /// Only among those that are checked often enough for it to show.
    pub fn make_some_replica_ill(&mut self, illness: Illness) {
        let processes = self.hosts.values().flat_map(|host| host.processes.values());
        let watched =
            processes.filter(|it| !it.is_task() && it.replica.env.contains_key("WATCHED"));
        if let Some(id) = watched.map(|it| it.replica.id).choose(&mut self.rng) {
            self.make_ill(id, illness);
        }
    }

    pub fn make_ill(&mut self, id: ReplicaId, illness: Illness) {
        let process = self.hosts.values_mut().find_map(|it| it.processes.get_mut(&id)).unwrap();
        let (now, service) = (self.now.moment, process.replica.service.clone());
        match illness {
            Illness::Busy(time) => process.health.busy_until = now + time,
            Illness::Outage(time) => drop(self.outages.insert(service.clone(), now + time)),
            Illness::Stuck => process.health.is_stuck = true,
        }
        self.trace(format_args!("{id} of {service}: {illness:?}"));
        for node in self.hosts.keys().copied().collect::<Vec<_>>() {
            let delay = self.up_to(FALL_MS);
            self.tell_the_proxy(node, delay, ProxyEvent::ChecksFail);
        }
    }

    pub fn probe(&mut self, node: NodeId, id: ReplicaId, pid: Option<u32>, attempt: LaunchNumber) {
        let (now, host) = (self.now.moment, &self.hosts[&node]);
        let process = host.processes.get(&id).filter(|process| Some(process.pid) == pid);
        let passes = process.is_some_and(|it| !it.does("hangs") && !self.is_ill(it));
        let is_in_contact = self.has_leader() && host.answers();

        let host = self.host(node);
        if is_in_contact {
            host.contact_at = now;
        }
        host.is_alone = now - host.contact_at >= ALONE_AFTER;
        host.supervisor.set_alone(host.is_alone, now);
        if let Some(Process { health, .. }) =
            host.processes.get_mut(&id).filter(|it| Some(it.pid) == pid)
        {
            let since = health.failing_since.take();
            health.longest_failure = health.longest_failure.max(now - since.unwrap_or(now));
            if !passes {
                health.failing_since = since.or(Some(now));
            } else if since.is_some() {
                self.count("recovery with no restart");
            }
        }
        let trouble =
            Trouble { cause: Cause::CheckFailed { message: String::new() }, output: Vec::new() };
        let result = if passes { Ok(()) } else { Err(trouble) };
        self.supervise(node, Event::Probed { id, attempt, result });
    }

    /// Of a replica that has been ready, and is still wanted.
    pub fn check_restart(&mut self, node: NodeId, id: ReplicaId) {
        self.trace(format_args!("{node} restarts {id}"));
        let (now, host) = (self.now.moment, &self.hosts[&node]);
        let Process { replica, pid, health } = &host.processes[&id];
        let failure = health.longest_failure.max(now - health.failing_since.unwrap_or(now));
        assert!(
            replica.check.restart_after.is_some_and(|it| it.duration() <= failure),
            "{id} is restarted after failing its checks for only {failure:?}"
        );
        let mut wanted = host.wanted.iter().flat_map(|set| &set.replicas);
        if !wanted.any(|it| it.id == id && it.restart_pid == Some(*pid)) {
            assert!(host.is_alone, "{id} is restarted unasked, though a coordinator is in contact");
            self.ledger.crashed.insert(replica.service.clone());
            return self.count("restart with no coordinator");
        }
        let drain_ends =
            self.ledger.restarts.get(&id).expect("a restart is committed first").drain_ends;
        if let Some((host, _)) = self.reachable().find(|(_, server)| server.replica == id) {
            // Requests that wait for it have only so long.
            let began = self.ledger.restarts[&id].began;
            let is_awaited = self.ledger.queued.contains(&replica.service);
            let drain_ends =
                if is_awaited { drain_ends.min(began + HALF_A_QUEUE) } else { drain_ends };
            assert!(drain_ends <= now, "{id} is restarted while {} can reach it", host.name);
        }
        self.count("ordered restart");
    }

    pub fn note_restart(&mut self, old: &Replica, replica: &Replica) {
        // A stated limit: a drain does not wait for a service that fails its checks.
        let operation = self.engine.fleet().operation_on_service(&replica.service);
        let is_drained =
            replica.phase.is_retiring() && operation.is_some_and(|it| it.mode == Mode::Drain);
        if is_drained && self.passes_checks(replica.id) == Some(false) {
            self.ledger.crashed.insert(replica.service.clone());
        }
        // They all restart at once, behind a queue.
        if replica.stale_pid.is_some() {
            self.ledger.crashed.insert(replica.service.clone());
            return;
        }
        // An apply may have shortened the drain meanwhile.
        if let Some(restart) = self.ledger.restarts.get_mut(&replica.id)
            && let Some(service) = self.engine.fleet().service(&replica.service)
        {
            restart.drain_ends = restart.drain_ends.min(restart.began + service.spec.drain);
        }
        // With nothing to drain, one commit has both steps.
        let is_ordered = replica.restart_pid.is_some() && replica.restart_pid != old.restart_pid;
        if old.phase == Phase::Restarting || !(replica.phase == Phase::Restarting || is_ordered) {
            return;
        }
        let (now, view) = (self.now.moment, self.engine.view());
        let service = view.fleet.service(&replica.service).unwrap().clone();
        let siblings = || view.fleet.replicas_of(service.name()).filter(|it| it.id != replica.id);
        for other in siblings().filter(|it| !view.observed.node(it.node).lost) {
            // One that does not come back must not keep the others stuck for ever.
            let is_awaited = other.phase == Phase::Starting
                && self
                    .ledger
                    .restarts
                    .get(&other.id)
                    .is_some_and(|it| now < it.began + service.spec.update.deadline);
            assert!(
                other.phase != Phase::Restarting && !is_awaited,
                "{} and {} are restarted together",
                replica.id,
                other.id
            );
        }
        if !siblings().any(|it| matches!(it.phase, Phase::Routing | Phase::Serving)) {
            self.ledger.crashed.insert(service.name().clone());
            self.count("restart of an only replica");
        }
        self.ledger
            .restarts
            .insert(replica.id, Restart { began: now, drain_ends: now + service.spec.drain });
    }
}

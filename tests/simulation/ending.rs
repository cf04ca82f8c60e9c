//! Once the faults have ended, the fleet converges within a bound, and nothing is orphaned.

use std::collections::BTreeSet;
use std::time::Duration;

use shared::api::plan::Intent;
use shared::base::units::Moment;
use state::fleet::Fleet;
use state::records::{Key, Service};

use crate::proxy::Proxy;
use crate::world::{CAPACITY, World};

const CONVERGES_WITHIN: Duration = Duration::from_secs(1200);

/// A stated limit: a roll-back has left a slot empty, its room is held by a larger replica of the
/// failed version, and stopping that one would exceed `unavailable`.
fn is_boxed_in(fleet: &Fleet, service: &Service) -> bool {
    let (need, replicas) = (service.spec.run.reserve, || fleet.replicas_of(service.name()));
    let mut empty = service.slots.iter().filter(|it| replicas().all(|other| other.slot != it.slot));
    service.can_move()
        && empty.any(|slot| {
            let reserved = fleet.contents(slot.node).map(|it| it.reserved).unwrap_or_default();
            !need.fits_in(CAPACITY - reserved)
                && replicas().any(|it| it.node == slot.node && !it.reserve.fits_in(need))
        })
}

impl World {
    /// Lets the faults end, then opens every node again.
    pub fn run(&mut self) {
        self.pass(self.faults_end - self.now.moment);
        self.calm_down();
        let began = self.now.moment;
        self.await_repairs();
        while let Some(intent) = self.next_chore() {
            if let Some(intent) = intent {
                self.ask(intent);
            }
            self.pass(Duration::from_secs(3));
            self.check_patience(began);
        }
        self.settle();
        self.check_patience(began);
        self.wake_idle_clients();
        self.check_nothing_is_orphaned();
        self.check_names();
        self.check_acknowledged();
    }

    pub fn await_repairs(&mut self) {
        self.until(|world| {
            let is_well = |host: &crate::hosts::Host| {
                host.answers() && host.full_until.max(host.heard_at) <= world.now.moment
            };
            world.has_leader()
                && world.store_full_until <= world.now.moment
                && world.hosts.values().all(is_well)
        });
    }

    /// What only an operator can put right. `Some(None)` is to wait.
    fn next_chore(&mut self) -> Option<Option<Intent>> {
        let now = self.clock();
        for operation in self.engine.fleet().running_operations().cloned().collect::<Vec<_>>() {
            let _ = self.engine.set_paused(operation.id, false, now);
            // A canary that no proxy sends requests to is never judged.
            if self.now.moment > self.faults_end + Duration::from_secs(150) {
                for service in &operation.gates.canaries {
                    let _ = self.engine.promote(service, "me", now);
                }
            }
            self.round(false);
        }
        let fleet = self.engine.fleet();
        let closed = fleet.nodes().filter(|node| node.admission != Default::default());
        let nodes: Vec<_> = closed.map(|node| node.name.clone()).collect();
        // A broken version is not rolled back if the slots that it breaks were stopped when it came.
        let is_broken = |service: &Service| {
            let behaviour = service.spec.run.command[0].to_string();
            service.spec.job.is_none() && !["works", "errs"].contains(&&*behaviour)
        };
        if fleet.running_operations().next().is_some() {
            return Some(None);
        } else if !nodes.is_empty() {
            return Some(Some(Intent::Uncordon { nodes }));
        } else if let Some(migration) = crate::parties::reunion(fleet) {
            return Some(Some(migration));
        } else if let Some(service) = fleet.services().find(|it| is_boxed_in(fleet, it)) {
            return Some(Some(Intent::Scale { service: service.name().clone(), count: 1 }));
        }
        let broken = fleet.services().find(|service| is_broken(service))?.name();
        let is_used = |name| fleet.services().any(|it| it.spec.run.uses.contains(name));
        let users = fleet.services().filter(|it| fleet.needs_of(it.name()).contains(broken));
        let first = users.map(|user| user.name()).find(|name| !is_used(*name));
        Some(Some(Intent::Remove { service: fleet.unique_name(first.unwrap_or(broken)) }))
    }

    fn check_patience(&self, since: Moment) {
        if self.now.moment >= since + CONVERGES_WITHIN {
            let status = self.engine.status();
            self.trace(format_args!("{status:#?}"));
            let waits = status.services.iter().flat_map(|service| &service.waits);
            let operations = self.engine.fleet().running_operations().map(|it| (it.mode, it.stage));
            panic!(
                "it did not converge: {:?} {:?} {:?}",
                waits.collect::<Vec<_>>(),
                operations.collect::<Vec<_>>(),
                status.warnings
            );
        }
    }

    pub fn until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let began = self.now.moment;
        while !is_done(self) {
            self.step();
            self.check_patience(began);
        }
    }

    /// Until the fleet has converged, with exactly the processes that it wants.
    pub fn settle(&mut self) {
        let began = self.now.moment;
        loop {
            self.pass(Duration::from_secs(1));
            if self.has_settled() {
                let commit_count = self.commit_count;
                self.round(false);
                let has_job = self.engine.fleet().jobs().next().is_some();
                return assert!(has_job || self.commit_count == commit_count, "it still plans");
            }
            self.check_patience(began);
        }
    }

    fn has_settled(&self) -> bool {
        let fleet = self.engine.fleet();
        let is_run = |id| fleet.task(id).is_some_and(|task| task.occupies().is_some());
        let running = self.processes().filter(|(_, it)| !is_run(it.replica.id)).count();
        let on_record: usize = fleet.nodes().map(|node| fleet.replicas_on(node.id).count()).sum();
        let mut proxies = self.hosts.values().filter_map(|host| host.proxy.as_ref());
        let is_taken = |(id, host): (&_, &crate::hosts::Host)| {
            let has_ports = fleet.local_ports_on(*id).next().is_some();
            host.wanted.as_ref().is_none_or(|set| set.local_proxy == has_ports)
        };
        let is_at_rest = on_record <= running
            && !self.processes().any(|(_, process)| self.is_ill(process))
            && self.has_leader()
            && fleet.running_operations().next().is_none()
            && fleet.purging_volumes().next().is_none()
            && proxies.all(Proxy::is_at_rest)
            && self.has_no_queue()
            && self.hosts.iter().all(is_taken);
        is_at_rest && self.has_its_standbys() && {
            let status = self.engine.status();
            status.converged && running == status.services.iter().map(|it| it.wanted).sum::<usize>()
        }
    }

    pub fn check_nothing_is_orphaned(&self) {
        let fleet = self.engine.fleet();
        for (host, process) in self.processes().filter(|(_, process)| !process.is_task()) {
            let (replica, node) = (&process.replica, fleet.node_named(&host.name).unwrap());
            let service = self.stored_service(&replica.service).expect("a replica has a service");
            let command: Vec<_> =
                service.spec.run.command.iter().map(|it| it.to_string()).collect();
            let found = (Some(node.id), &replica.command);
            assert_eq!(found, (service.home_of(replica.slot), &command), "{}", replica.id);
        }
        for service in fleet.services() {
            assert_eq!(service.published, service.spec.routes, "{} is not routed", service.name());
        }
        for (node, host) in &self.hosts {
            for (.., server) in host.proxy.iter().flat_map(Proxy::servers) {
                let is_stored = self.store.get(&Key::Replica(server.replica)).is_some();
                assert!(is_stored, "{} has an orphaned server {}", host.name, server.replica);
            }
            let recorded: BTreeSet<_> = fleet.volumes_on(*node).map(|it| it.stored_as()).collect();
            for folder in host.volumes.keys() {
                assert!(recorded.contains(folder), "{} has an orphaned volume {folder}", host.name);
            }
            for id in host.standbys.keys() {
                assert!(
                    fleet.standbys_on(*node).any(|it| it.id == *id),
                    "{} has an orphaned standby",
                    host.name
                );
            }
            for port in fleet.local_ports_on(*node) {
                let is_used = fleet.runs_on(*node).any(|(_, run)| run.uses.contains(&port.service));
                let is_kept = fleet.services().any(|it| it.spec.run.uses.contains(&port.service));
                assert!(
                    is_used || is_kept,
                    "{} has an orphaned port for {}",
                    host.name,
                    port.service
                );
            }
        }
        for (volume, last) in &self.ledger.writes {
            let volume = fleet.volume(volume).expect("a volume that was written to is on record");
            let held = self.hosts[&volume.node].volumes.get(&volume.stored_as());
            assert_eq!(held, Some(last), "{} lacks a write", volume.id);
        }
    }
}

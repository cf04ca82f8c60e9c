//! Revisions, ended operations and events, each kept up to a bound.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use shared::api::access::AuditEntry;
use shared::api::status::Event;
use shared::base::digest::Digest;
use shared::base::ids::{EventId, OperationId, Revision, ServiceName};
use shared::base::units::Now;

use super::Fleet;
use crate::records::{Counters, Key, PastRevision, Phase, Record, Replica, Service, Stage};

const KEPT_EVENTS: usize = 5000;
const KEPT_OPERATIONS: usize = 200;
const KEPT_REVISIONS_PER_SERVICE: usize = 10;
const KEPT_VERSIONS: usize = 3;

impl Fleet {
    pub fn log(&mut self, now: Now, operation: Option<OperationId>, message: String) {
        let id = self.counters.event.next();
        self.put(Record::Counters(Counters { event: id, ..self.counters }));
        self.put(Record::Event(Event { id, at: now.wall, operation, message }));
        if self.events.len() > KEPT_EVENTS
            && let Some(oldest) = self.events.keys().next()
        {
            self.delete(Key::Event(*oldest));
        }
    }

    pub fn events_after(&self, id: EventId) -> impl Iterator<Item = &Event> {
        self.events.range((Excluded(id), Unbounded)).map(|(_, event)| event)
    }

    pub fn next_revision(&mut self) -> Revision {
        let revision = self.counters.revision.next();
        self.put(Record::Counters(Counters { revision, ..self.counters }));
        revision
    }

    pub fn next_operation(&mut self) -> OperationId {
        let operation = self.counters.operation.next();
        self.put(Record::Counters(Counters { operation, ..self.counters }));
        let ended = self.operations().filter(|operation| operation.stage == Stage::Ended);
        let expired: Vec<_> = ended.rev().skip(KEPT_OPERATIONS).map(|old| old.id).collect();
        for id in expired {
            self.delete(Key::Operation(id));
            self.delete(Key::Plan(id));
        }
        operation
    }

    /// Stores a new revision of a service.
    pub fn revise(&mut self, service: Service, operation: OperationId) {
        let Service { revision, count, .. } = service;
        let spec = service.spec.clone();
        if service.has_backend() && self.service(&spec.name).is_some_and(|old| !old.has_backend()) {
            self.route_again(&spec.name);
        }
        self.put(Record::Service(Arc::new(service)));
        let targets = self.roll_back_targets(&spec.name);
        self.forget_revisions(&spec.name, KEPT_REVISIONS_PER_SERVICE - 1, &targets);
        self.put(Record::Revision(PastRevision {
            revision,
            operation,
            spec,
            count,
            failed: false,
        }));
    }

    /// The edges dropped its replicas with its last route, and must check them before a new one counts.
    fn route_again(&mut self, name: &ServiceName) {
        let served = self.replicas_of(name).filter(|it| it.exposed && it.phase == Phase::Serving);
        for replica in served.cloned().collect::<Vec<_>>() {
            self.put(Record::Replica(Replica { phase: Phase::Routing, ..replica }));
        }
    }

    pub fn delete_service(&mut self, name: &ServiceName) {
        self.note_volumes_left(name);
        self.spell_out_in_tokens(name);
        self.delete(Key::Service(name.clone()));
        self.forget_runs(name);
        self.forget_revisions(name, 0, &[]);
    }

    /// Oldest first.
    pub fn revisions_of(
        &self,
        name: &ServiceName,
    ) -> impl DoubleEndedIterator<Item = &PastRevision> + use<'_> {
        let all = (name.clone(), Revision(0))..=(name.clone(), Revision(u64::MAX));
        self.revisions.range(all).map(|(_, past)| past)
    }

    /// The audit log outlasts the operation itself.
    pub fn approval_of(&self, operation: OperationId) -> Option<&AuditEntry> {
        self.audit.values().find(|entry| entry.operation == Some(operation))
    }

    pub fn mark_failed(&mut self, name: &ServiceName, operation: OperationId) {
        let failed = self.revisions_of(name).filter(|past| past.operation == operation);
        for past in failed.cloned().collect::<Vec<_>>() {
            self.put(Record::Revision(PastRevision { failed: true, ..past }));
        }
    }

    /// The last revision of each of the three last versions that did not fail: the one that runs, the
    /// one that a roll-back returns to, and one that is on its way in. No number of scalings, route
    /// edits or failed deploys pushes them out.
    fn roll_back_targets(&self, name: &ServiceName) -> Vec<Revision> {
        let mut targets: Vec<&PastRevision> = Vec::new();
        for past in self.revisions_of(name).rev().filter(|past| !past.failed) {
            if targets.len() < KEPT_VERSIONS
                && targets.iter().all(|it| it.spec.run != past.spec.run)
            {
                targets.push(past);
            }
        }
        targets.iter().map(|past| past.revision).collect()
    }

    fn forget_revisions(&mut self, name: &ServiceName, kept: usize, spared: &[Revision]) {
        let older = self.revisions_of(name).rev().skip(kept).map(|past| past.revision);
        let expired: Vec<_> = older.filter(|revision| !spared.contains(revision)).collect();
        for revision in expired {
            self.delete(Key::Revision(name.clone(), revision));
        }
    }

    /// The artifacts of every service and of every revision that is kept, and an upgrade's packages.
    pub fn artifacts_in_use(&self) -> BTreeSet<Digest> {
        let previous = self.running_operations().flat_map(|op| op.previous.services.values());
        let runs = self.services().chain(previous).flat_map(|service| service.runs());
        let runs = runs.chain(self.revisions.values().map(|past| &past.spec.run));
        let runs = runs.chain(self.active_tasks().map(|task| &task.run));
        let packages = self.upgrade().into_iter().flat_map(|(_, upgrade)| &upgrade.packages);
        let all = runs.flat_map(|run| run.artifacts()).chain(packages.map(|it| it.artifact));
        all.map(|it| it.digest).collect()
    }
}

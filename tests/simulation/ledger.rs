//! What the world remembers of the past, and what must hold at each commit.

use std::collections::{BTreeMap, BTreeSet};

use planner::controllers::groups::Deletions;
use shared::api::backups::StoredBackup;
use shared::api::plan::Mode;
use shared::api::status::OperationState;
use shared::base::ids::{NodeId, OperationId, ReplicaId, RequestId, ServiceName, Slot};
use shared::base::units::{Moment, Period, Resources, Timestamp};
use shared::spec::job::Trigger;
use shared::spec::volume::{SlotId, VolumeId};
use shared::wire::copy::BackupId;
use shared::wire::replica::{Cause, Trouble};
use state::fleet::Write;
use state::observed::Condition;
use state::records::{Key, MigrationStep, Operation, Phase, QueueStep, Record, Replica, Service};

use crate::copies::Content;
use crate::hosts::Process;
use crate::illness::Restart;
use crate::world::World;

#[derive(Default)]
pub struct Ledger {
    /// The nodes that a plan for a new CA has named.
    pub left_out: BTreeSet<NodeId>,
    /// The changes that an operator was told are stored.
    pub acknowledged: BTreeMap<OperationId, RequestId>,
    requests: BTreeMap<RequestId, OperationId>,
    /// Of each replica and task that was ever committed.
    pub reserves: BTreeMap<ReplicaId, Resources>,
    pub triggers: BTreeMap<ReplicaId, Trigger>,
    /// For each replica whose stop is committed, the `drain` that it was owed.
    pub drains: BTreeMap<ReplicaId, Period>,
    pub writes: BTreeMap<VolumeId, u64>,
    pub write_count: u64,
    pub backups: BTreeMap<BackupId, (StoredBackup, Content)>,
    /// Replicas whose slot went on elsewhere while their host was off.
    pub written_off: BTreeSet<ReplicaId>,
    /// Those of clusters that a plan has stopped, and that have not started since.
    pub down_slots: BTreeSet<SlotId>,
    /// Those whose roll-back began when no replica had the further port of a route any more.
    pub lost_ports: BTreeSet<ServiceName>,
    /// Replicas that were withdrawn with their slot, which a roll-back may bring back.
    pub dropped: BTreeSet<ReplicaId>,
    /// Those whose queue has run out, and that have not served since.
    pub run_out: BTreeSet<ServiceName>,
    served: BTreeSet<ReplicaId>,
    pub stopped: BTreeMap<ReplicaId, Moment>,
    pub restarts: BTreeMap<ReplicaId, Restart>,
    pub has_asked_for_upgrade: bool,
    pub spent: BTreeSet<ReplicaId>,
    pub due_times: BTreeSet<Timestamp>,
    pub hooks: BTreeSet<(OperationId, ServiceName)>,
    /// The versions whose `before_deploy` has succeeded.
    pub prepared: BTreeSet<(ServiceName, String)>,
    /// Those whose requests have ever waited after a crash or for a restart.
    pub queued: BTreeSet<ServiceName>,
    pub crashed: BTreeSet<ServiceName>,
    pub removed: BTreeSet<ServiceName>,
    /// The commits of a restore are not the planner's, and take back what was acknowledged.
    pub is_restoring: bool,
}

impl Ledger {
    pub fn note_end(&mut self, process: &Process, trouble: Option<&Trouble>) {
        let (replica, cause) = (&process.replica, trouble.map(|trouble| &trouble.cause));
        if let Some(Trigger::BeforeDeploy { .. }) = self.triggers.get(&replica.id) {
            if cause == Some(&Cause::Exited { code: 0 }) {
                self.prepared.insert((replica.service.clone(), replica.command[1].clone()));
            }
        } else if cause.is_some()
            && !process.is_task()
            && (process.does("works") || process.does("errs"))
        {
            self.crashed.insert(replica.service.clone());
        }
    }

    /// A backup knows nothing of what came after it.
    pub fn begin_restore(&mut self) {
        self.is_restoring = true;
        (self.acknowledged, self.requests, self.due_times, self.hooks) = Default::default();
    }
}

impl World {
    pub fn check_acknowledged(&self) {
        // Only so many ended operations are kept.
        for (id, request) in self.ledger.acknowledged.iter().rev().take(50) {
            let stored = self.store.get(&Key::Operation(*id));
            assert!(
                matches!(stored, Some(Record::Operation(it)) if it.request == *request),
                "operation {id} was acknowledged, and is lost"
            );
        }
    }

    /// Before the commit, so that a stop and the return of the node cannot come in between.
    pub fn note_lost_nodes(&mut self) {
        let view = self.engine.view();
        for (_, host) in self.hosts.iter_mut().filter(|(id, _)| view.observed.node(**id).lost) {
            let known = self.ledger.reserves.keys();
            let is_given_up = |id: &&ReplicaId| {
                view.fleet
                    .replica(**id)
                    .is_none_or(|it| it.phase.is_retiring() || it.phase == Phase::Restarting)
            };
            host.overlooked.extend(known.filter(is_given_up));
        }
    }

    /// The engine has the state after the commit, and the store the one before.
    pub fn check_commit(&mut self, writes: &[Write]) {
        for record in writes.iter().filter_map(|(_, record)| record.as_ref()) {
            match record {
                Record::Event(event) => self.trace(format_args!("  {}", event.message)),
                Record::Queueing(queueing) => self.trace(format_args!("  {queueing:?}")),
                Record::LocalPort(port) => self.trace(format_args!("  {port:?}")),
                _ => {}
            }
        }
        for (key, new) in writes {
            match (self.store.get(key).cloned(), new) {
                (old, Some(Record::Replica(new))) => {
                    if let Some(Record::Replica(old)) = &old {
                        self.note_restart(old, new);
                        if old.phase == Phase::Serving && new.phase == Phase::Withdrawn {
                            self.check_queued(new.id);
                        }
                    }
                    let old = old.map(|old| match old {
                        Record::Replica(old) => old.phase,
                        _ => unreachable!("a key has one kind of record"),
                    });
                    self.note_replica(old, new);
                }
                (Some(Record::Replica(old)), None) => {
                    self.ledger.drains.entry(old.id).or_default();
                }
                (_, Some(Record::Task(task))) => {
                    self.ledger.reserves.insert(task.id, task.run.reserve);
                    self.ledger.triggers.insert(task.id, task.trigger.clone());
                }
                (old, Some(Record::Operation(new))) => self.note_operation(old, new),
                (Some(Record::Service(old)), new) => self.check_definition(&old, new, writes),
                // A job that is removed and added again starts afresh.
                (Some(Record::NextRun(_)), None) => self.ledger.due_times.clear(),
                (Some(Record::Volume(old)), None) if old.id.copy.is_none() => {
                    assert!(old.purging, "{} is forgotten", old.id);
                    self.ledger.writes.remove(&old.id);
                }
                (_, Some(Record::Queueing(it))) => {
                    self.ledger
                        .run_out
                        .extend(it.stopping().filter(|_| it.step == QueueStep::RunOut).cloned());
                    self.ledger.queued.extend(it.slot.is_none().then(|| it.service.clone()))
                }
                (_, Some(Record::NodeUpkeep(_))) => self.check_deletions(),
                (_, Some(Record::Event(event))) => self.note_event(&event.message),
                _ => {}
            }
        }
    }

    fn note_event(&mut self, message: &str) {
        if let Some((name, _)) = message.split_once(": not every proxy has it back in time") {
            self.ledger.run_out.insert(name.parse().unwrap());
        }
        if let Some((name, _)) = message.split_once(": the canary is promoted after") {
            let service = self.stored_service(&name.parse().unwrap()).unwrap();
            assert!(service.spec.run.command[0].to_string() != "errs", "a bad canary is promoted");
            self.count("canary judged");
        } else if message.contains("is over its limit of") {
            self.count("canary judged");
        }
    }

    fn note_operation(&mut self, old: Option<Record>, new: &Operation) {
        let first = *self.ledger.requests.entry(new.request).or_insert(new.id);
        assert!(first == new.id, "one request has two operations");
        self.ledger.has_asked_for_upgrade |= new.mode == Mode::UpgradeProxies;
        let Some(Record::Operation(old)) = old else { return };
        let step = |it: &Operation| it.gates.migration.as_ref().map(|migration| migration.step);
        // By the volumes, since an operation that ends in the same commit has no gates left.
        for migration in old.gates.unfinished_migrations() {
            let is_live = |copy: &VolumeId| {
                self.engine
                    .fleet()
                    .volume(&copy.original())
                    .is_some_and(|it| it.stored_as() == *copy)
            };
            // The end of a hold only learns of a handover that came after its backup.
            let is_news = !self.ledger.is_restoring || step(new) == Some(MigrationStep::HandedOver);
            if is_news && migration.copies.iter().any(is_live) {
                self.note_handover(migration);
            }
        }
        if old.failure.is_none() && new.failure.is_some() {
            self.count("roll-back");
            self.note_lost_ports(new);
        } else if new.mode == Mode::UpgradeProxies && new.state() == OperationState::Succeeded {
            self.count("proxies upgraded");
        } else if step(&old) != step(new) && step(new) == Some(MigrationStep::HandedOver) {
            self.count(match new.mode {
                Mode::Drain => "volume moved by a drain",
                Mode::Restore => "volume restored",
                Mode::Promote => "standby promoted",
                _ => "volume handed over",
            });
        }
    }

    /// What an operator has set changes only with an operation on it.
    fn check_definition(&mut self, old: &Service, new: &Option<Record>, writes: &[Write]) {
        let name = old.name();
        let is_same = matches!(new, Some(Record::Service(new))
            if (&new.spec, new.count) == (&old.spec, old.count));
        let has_operation = || {
            writes.iter().any(|(_, record)| {
                matches!(record, Some(Record::Operation(it)) if it.services().any(|it| it == name))
            })
        };
        assert!(
            is_same || old.leaving || self.ledger.is_restoring || has_operation(),
            "{name} has changed by itself"
        );
        if new.is_none() {
            self.ledger.removed.insert(name.clone());
        }
    }

    fn check_deletions(&self) {
        let (fleet, status) = (self.engine.fleet(), Deletions::of(self.engine.fleet()));
        let total = fleet.settings().fleet.removals.total as usize;
        for group in status.iter().map(|deletion| &deletion.group) {
            let limit = total.min(fleet.group_spec(group).removals as usize);
            assert!(status.count_in(group) <= limit, "{group} is over its budget of deletions");
        }
    }

    fn note_replica(&mut self, old: Option<Phase>, new: &Replica) {
        self.ledger.reserves.insert(new.id, new.reserve);
        let service = self.engine.fleet().service(&new.service).cloned();
        if !new.phase.is_wanted_on_node() {
            let specs = service.as_deref().into_iter().chain(self.stored_service(&new.service));
            let drain = specs.map(|service| service.spec.drain).min().unwrap_or_default();
            // Behind a queue, its requests have had their time before it was withdrawn.
            let mut queueings = self.engine.fleet().planned_queueings();
            let is_quiet = queueings.any(|it| it.stops(&new.service) && it.step == QueueStep::Down);
            let drain = if is_quiet { drain.min(Period::seconds(1)) } else { drain };
            self.ledger.drains.entry(new.id).or_insert(drain);
        }

        if new.phase == Phase::Serving {
            self.ledger.served.insert(new.id);
            self.ledger.run_out.remove(&new.service);
        } else if service.as_ref().is_none_or(|it| it.leaving || it.home_of(new.slot).is_none())
            && new.phase.is_retiring()
        {
            self.ledger.dropped.insert(new.id);
        }
        let is_bound = self.engine.fleet().operation_on_service(&new.service).is_none_or(|it| {
            // Steps that one commit holds together with a roll-back had the other budget.
            let stored = self.store.get(&Key::Operation(it.id));
            it.failure.is_none()
                || matches!(stored, Some(Record::Operation(stored)) if stored.failure.is_some())
        });
        match (old, service.filter(|it| it.can_move() && is_bound && !self.ledger.is_restoring)) {
            (None, Some(service)) => self.check_surge(&service, new),
            (Some(Phase::Serving), Some(service)) if new.phase.is_retiring() => {
                self.check_availability(&service, new)
            }
            _ => {}
        }
    }

    fn is_sound(&self, replica: &Replica) -> bool {
        self.engine.view().observed.condition(replica) == Condition::Ready
    }

    fn in_slot<'a>(
        &'a self,
        service: &'a Service,
        slot: Slot,
    ) -> impl Iterator<Item = &'a Replica> {
        self.engine.fleet().replicas_of(service.name()).filter(move |it| it.slot == slot)
    }

    /// Replacing a replica that is sick or lost spends nothing.
    fn check_surge(&self, service: &Service, new: &Replica) {
        let is_doubled = |slot| {
            let others = self.in_slot(service, slot).filter(|it| it.phase != Phase::Gone);
            others.filter(|it| it.id == new.id || self.is_sound(it)).count() > 1
        };
        let doubled = service.slots.iter().filter(|it| is_doubled(it.slot)).count();
        assert!(
            !is_doubled(new.slot)
                || doubled <= service.spec.update.surge as usize
                || self.ledger.crashed.contains(service.name()),
            "{} is over its surge",
            service.name()
        );
    }

    fn check_availability(&self, service: &Service, leaving: &Replica) {
        // One that serves goes back to `Routing` when its service gets its first caller or route.
        let serves = |it: &Replica| {
            let has_served = it.internal_only || self.ledger.served.contains(&it.id);
            it.phase == Phase::Serving || (it.phase == Phase::Routing && has_served)
        };
        let serving =
            self.engine.fleet().replicas_of(service.name()).filter(|it| serves(it)).count();
        assert!(
            !self.is_sound(leaving)
                || service.home_of(leaving.slot).is_none()
                || self.in_slot(service, leaving.slot).any(serves)
                || serving + service.spec.update.unavailable as usize >= service.slots.len(),
            "{} has too many slots unavailable",
            service.name()
        );
    }
}

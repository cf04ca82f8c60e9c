//! Standby copies on the hosts, and backups in a made-up repository.

use std::collections::BTreeMap;

use planner::controllers::backups::{BackupJob, BackupWork};
use shared::api::backups::StoredBackup;
use shared::base::ids::{InstantId, NodeId, StandbyId, VolumeName};
use shared::base::units::{Size, Timestamp};
use shared::spec::volume::{SlotId, VolumeId};
use shared::wire::backup::BackedUp;
use shared::wire::copy::{Purpose, SlotData};
use shared::wire::replica::WantedReplica;
use shared::wire::standby::{CompleteCopy, StandbyReport, WantedStandby};
use state::records::{Key, Migration, Record};

use crate::agents::HostEvent;
use crate::hosts::Host;
use crate::parties::mounts;
use crate::volumes::TRIES;
use crate::world::{Happening, World};

/// The last write that each of a slot's volumes holds.
pub type Content = BTreeMap<VolumeName, u64>;

/// What a copy holds once a file that it shares has been written to.
const TORN: u64 = u64::MAX;

/// Each ends with the agent's boot, and with any change to the duty.
pub enum Refresh {
    Take,
    Finish(Content, Timestamp),
}

impl Host {
    pub fn tear_standby_sharing(&mut self, folder: &VolumeId) {
        let standby = self.sharing.remove(folder).and_then(|id| self.standbys.get_mut(&id));
        if let Some(write) = standby.and_then(|it| it.get_mut(&folder.name)) {
            *write = TORN;
        }
    }

    fn read(&self, data: &SlotData) -> Option<Content> {
        data.volumes
            .iter()
            .map(|(name, it)| Some((name.clone(), *self.volumes.get(&it.stored_as)?)))
            .collect()
    }

    fn complete_standby(&mut self, id: StandbyId, content: Content, at: Timestamp) {
        let copy = CompleteCopy {
            instant: InstantId::from_bits(0),
            at,
            volumes: content.keys().cloned().collect(),
        };
        self.facts.standbys.insert(id, StandbyReport { copy: Some(copy), problem: None });
        self.sharing.retain(|_, it| *it != id);
        self.standbys.insert(id, content);
    }
}

impl World {
    pub fn read_granted(
        &self,
        owner: NodeId,
        asker: (NodeId, Purpose),
        slot: &SlotId,
    ) -> Option<Content> {
        let source = self.hosts.get(&owner).filter(|host| host.answers())?;
        let mut grants = source.wanted.iter().flat_map(|set| &set.grants);
        source.read(
            &grants.find(|it| (it.reader, it.purpose) == asker && it.data.slot == *slot)?.data,
        )
    }

    pub fn follow_standbys(&mut self, node: NodeId) {
        let host = self.host(node);
        let Some(set) = host.wanted.clone() else { return };
        for id in &set.dropped_standbys {
            host.standbys.remove(id);
            host.facts.standbys.remove(id);
        }
        host.facts.dropped_standbys = set.dropped_standbys;
        let boot = host.boot;
        let duties: Vec<_> = set.standbys.into_iter().map(|it| (boot, it)).collect();
        let before = std::mem::replace(&mut host.duties, duties.clone());
        for (_, standby) in duties.into_iter().filter(|it| !before.contains(it)) {
            self.after(
                1000,
                Happening::Host(node, HostEvent::Refresh(boot, Box::new(standby), Refresh::Take)),
            );
        }
    }

    pub fn refresh(&mut self, node: NodeId, boot: u64, standby: WantedStandby, step: Refresh) {
        let (id, now, has_room) = (standby.id, self.now.wall, self.check_room(node).is_ok());
        let host = self.host(node);
        if host.boot != boot || !host.duties.contains(&(boot, standby.clone())) {
            return;
        }
        let report = host.facts.standbys.entry(id).or_default();
        if let Some(seed) = standby.seed.as_ref().filter(|_| report.copy.is_none()) {
            let kept =
                seed.volumes.iter().map(|(name, it)| Some((name.clone(), *host.volumes.get(it)?)));
            if let Some(content) = kept.collect() {
                host.complete_standby(id, content, seed.at);
                self.count("standby made from what a move left");
            }
        }
        let next = standby.refresh.map(|refresh| match step {
            Refresh::Take => {
                let read = self.read_granted(
                    refresh.owner.node,
                    (node, Purpose::Standby(id)),
                    &standby.slot,
                );
                let read = read.filter(|_| self.hosts[&node].answers());
                (3000, read.map_or(Refresh::Take, |content| Refresh::Finish(content, now)))
            }
            Refresh::Finish(content, at) => {
                if has_room {
                    self.host(node).complete_standby(id, content, at);
                    self.count("standby refreshed");
                }
                (refresh.every.as_millis(), Refresh::Take)
            }
        });
        self.publish(node);
        if let Some((most_ms, next)) = next {
            self.after(
                most_ms,
                Happening::Host(node, HostEvent::Refresh(boot, Box::new(standby), next)),
            );
        }
    }

    pub fn begin_backups(&mut self, wanted: Vec<BackupJob>) {
        let id_of = |job: &BackupJob| (job.subject.clone(), job.number);
        self.term.backups.retain(|id| wanted.iter().any(|job| id_of(job) == *id));
        for job in wanted {
            if self.term.backups.insert(id_of(&job)) {
                self.after(3000, Happening::Backup(self.term.run, Box::new(job), 1));
            }
        }
    }

    pub fn go_on_backing_up(&mut self, run: u64, job: BackupJob, tries: u32) {
        if run != self.term.run || !self.term.backups.contains(&(job.subject.clone(), job.number)) {
            return;
        }
        let content = match &job.work {
            BackupWork::OwnState(_) => Some(Content::new()),
            BackupWork::Impossible(_) => None,
            BackupWork::OnNode(node, order) => {
                self.hosts.get(&node.id).filter(|it| it.answers()).and_then(|host| {
                    let is_wanted =
                        host.wanted.as_ref()?.backups.get(&order.data.slot) == Some(&order.number);
                    host.read(&order.data).filter(|_| is_wanted)
                })
            }
        };
        if content.is_none() && tries < TRIES {
            return self.after(2000, Happening::Backup(run, Box::new(job), tries + 1));
        }
        let result = content.ok_or_else(|| "it cannot be read".to_owned()).map(|content| {
            let (id, at) =
                (format!("{:08x}", self.ledger.backups.len()).parse().unwrap(), self.now.wall);
            let volumes = content.keys().cloned().collect();
            let stored =
                StoredBackup { id, subject: job.subject.clone(), at, volumes, is_own: true };
            self.count(if content.is_empty() {
                "coordinator backed up"
            } else {
                "volume backed up"
            });
            self.ledger.backups.insert(stored.id.clone(), (stored.clone(), content));
            BackedUp { id: stored.id, at, size: Size(1), added: Size(1), prune_problem: None }
        });
        self.engine.take_backup(job.subject, job.number, result);
        self.round(true);
    }

    /// At the commit that gives a slot an earlier instant of its data.
    pub fn note_going_back(&mut self, migration: &Migration) {
        for copy in &migration.copies {
            let held = self.hosts[&migration.to].volumes[copy];
            assert_ne!(held, TORN, "{copy} is torn");
            self.ledger.writes.insert(copy.original(), held);
        }
        let is_own = |it: &WantedReplica| {
            mounts(it, &migration.slot_id()) || migration.party.contains(&it.service)
        };
        let source = self.hosts.get(&migration.from).and_then(|it| it.wanted.as_ref());
        let left =
            source.filter(|_| migration.source_is_off).into_iter().flat_map(|it| &it.replicas);
        self.ledger.written_off.extend(left.filter(|it| is_own(it)).map(|it| it.id));
    }

    /// A standby that counts is one that could be promoted.
    pub fn check_standbys(&self) {
        for (node, host) in &self.hosts {
            for (id, _) in host.standbys.iter().filter(|(_, it)| it.values().any(|it| *it == TORN))
            {
                let stored = self.store.get(&Key::Standby(*id));
                let counts = matches!(stored, Some(Record::Standby(it)) if !it.dropping);
                assert!(!counts || self.ledger.is_restoring, "the standby {id} on {node} is torn");
            }
        }
    }

    pub fn has_its_standbys(&self) -> bool {
        let fleet = self.engine.fleet();
        fleet.standbys().all(|it| !it.dropping && it.seed.is_none())
            && self.engine.status().volumes.iter().all(|it| it.missing_standby_count == 0)
    }
}

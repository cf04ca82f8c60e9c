//! Which slots have standby copies and backups, and whose orders follow from that.

use std::sync::Arc;

use shared::base::ids::{NodeId, ServiceName, StandbyId};
use shared::spec::backup::{BackupSpec, Subject};
use shared::spec::volume::SlotId;
use shared::wire::backup::BackedUp;
use shared::wire::copy::{SlotData, StoredVolume};
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{Backups, Key, Migration, Record, Standby, Volume};

impl Fleet {
    /// Also those that are being dropped.
    pub fn standbys(&self) -> impl Iterator<Item = &Standby> {
        self.standbys.values()
    }

    pub fn standbys_of(&self, slot: &SlotId) -> impl Iterator<Item = &Standby> {
        self.standbys().filter(move |it| it.slot == *slot && !it.dropping)
    }

    pub fn standbys_on(&self, node: NodeId) -> impl Iterator<Item = &Standby> {
        self.standbys().filter(move |it| it.node == node && !it.dropping)
    }

    pub fn set_standby(&mut self, standby: Standby) {
        self.put(Record::Standby(standby));
    }

    pub fn forget_standby(&mut self, id: StandbyId) {
        self.delete(Key::Standby(id));
    }

    pub fn backup_spec(&self) -> Result<&Arc<BackupSpec>, Problem> {
        self.settings().backup_table().spec().ok_or_else(|| {
            Problem::new(
                ProblemCode::Conflict,
                "the fleet has no backups; apply a file with a [backup] table",
            )
        })
    }

    pub fn all_backups(&self) -> impl Iterator<Item = &Arc<Backups>> {
        self.backups.values()
    }

    pub fn scheduled_backups(&self) -> impl Iterator<Item = &Arc<Backups>> {
        self.all_backups().filter(|it| !it.is_idle)
    }

    pub fn backups_of(&self, subject: &Subject) -> Option<&Arc<Backups>> {
        self.backups.get(subject)
    }

    /// The slot's last good backup, if a plan can restore it.
    pub fn restorable(&self, slot: &SlotId) -> Option<&BackedUp> {
        let spec = &self.service(&slot.service)?.spec;
        let is_own = spec.copies.backup.as_ref().is_none_or(|it| it.command.is_empty())
            && spec.run.volumes.values().all(|it| it.host_path.is_none());
        self.backups_of(&Subject::Slot(slot.clone()))?.last_good.as_ref().filter(|_| is_own)
    }

    pub fn set_backups(&mut self, backups: Backups) {
        self.put(Record::Backups(Arc::new(backups)));
    }

    pub fn forget_backups(&mut self, subject: Subject) {
        self.delete(Key::Backups(subject));
    }

    /// The node that has a slot's data. In a migration, that is not yet its home.
    pub fn owner_of(&self, slot: &SlotId) -> Option<NodeId> {
        let named = self.service(&slot.service).and_then(|it| self.data_of(it, slot.slot).next());
        let left = || self.volumes_of(&slot.service).find(|it| it.id.slot == slot.slot);
        named.or_else(left).map(|volume| volume.node)
    }

    /// The volumes that its service names, if it has any yet.
    pub fn slot_data(&self, slot: &SlotId) -> Option<SlotData> {
        let service = self.service(&slot.service)?;
        let stored = |volume: &Volume| {
            let mount = service.spec.run.volumes.get(&volume.id.name);
            let host_path = mount.and_then(|it| it.host_path.clone());
            (volume.id.name.clone(), StoredVolume { stored_as: volume.stored_as(), host_path })
        };
        let volumes =
            self.data_of(service, slot.slot).filter(|it| !it.purging).map(stored).collect();
        let max_freeze = service.spec.copies.max_freeze;
        Some(SlotData { slot: slot.clone(), volumes, max_freeze })
            .filter(|it| !it.volumes.is_empty())
    }

    pub fn migration_of(&self, slot: &SlotId) -> Option<&Migration> {
        let mut all = self.operation_on_service(&slot.service)?.gates.unfinished_migrations();
        all.find(|it| it.service == slot.service && it.slot == slot.slot)
    }

    /// The standby that is to be made from a volume which a move has left behind.
    pub fn standby_seeded_by(&self, volume: &Volume) -> Option<&Standby> {
        self.standbys_on(volume.node).find(|standby| {
            standby
                .seed
                .iter()
                .flat_map(|it| it.volumes.values())
                .any(|it| *it == volume.stored_as())
        })
    }

    /// Both ends of each of the service's standbys.
    pub(super) fn mark_standbys_of(&mut self, service: &ServiceName) {
        let own = self.standbys().filter(|it| it.slot.service == *service);
        let ends: Vec<_> = own.flat_map(|it| [Some(it.node), self.owner_of(&it.slot)]).collect();
        self.dirty.wanted_sets.extend(ends.into_iter().flatten());
        self.dirty.copies = true;
    }

    /// Its standbys go by its address.
    pub(super) fn mark_standbys_from(&mut self, owner: NodeId) {
        let theirs = self.standbys().filter(|it| self.owner_of(&it.slot) == Some(owner));
        let nodes: Vec<_> = theirs.map(|it| it.node).collect();
        self.dirty.wanted_sets.extend(nodes);
        self.dirty.copies = true;
    }
}

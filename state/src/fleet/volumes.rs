//! Which node has each volume.

use std::collections::BTreeSet;

use shared::api::status::VolumeState;
use shared::base::ids::{NodeId, ServiceName, Slot};
use shared::spec::volume::VolumeId;

use super::Fleet;
use crate::records::{Assignment, Phase, Record, Replica, Service, Volume};

impl Fleet {
    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.volumes.values()
    }

    pub fn volume(&self, id: &VolumeId) -> Option<&Volume> {
        self.volumes.get(id)
    }

    pub fn volumes_on(&self, node: NodeId) -> impl Iterator<Item = &Volume> {
        let ids = self.contents(node).into_iter().flat_map(|contents| &contents.volumes);
        ids.filter_map(|id| self.volumes.get(id))
    }

    pub fn purging_volumes(&self) -> impl Iterator<Item = &Volume> {
        self.index.purging.iter().filter_map(|id| self.volumes.get(id))
    }

    /// The data that a slot has from before, of the volumes that the service names now.
    pub fn data_of<'a>(
        &'a self,
        service: &'a Service,
        slot: Slot,
    ) -> impl Iterator<Item = &'a Volume> {
        service.volumes_of(slot).filter_map(|id| self.volumes.get(&id))
    }

    /// The slots that have data, with where it is.
    pub fn slots_with_data(&self, service: &Service) -> Vec<Assignment> {
        let named = &service.spec.run.volumes;
        let Some(name) = named.keys().next().cloned() else { return Vec::new() };
        let first = VolumeId { service: service.name().clone(), slot: Slot(0), name, copy: None };
        let own = self.volumes.range(first..).take_while(|(id, _)| id.service == *service.name());
        let own = own.filter(|(id, _)| id.copy.is_none() && named.contains_key(&id.name));
        own.map(|(id, volume)| Assignment { slot: id.slot, node: volume.node }).collect()
    }

    /// Where its `before_deploy` can run, in order. With no replica, its data still needs it.
    pub fn slots_for_hook(&self, service: &Service) -> Vec<Slot> {
        let slots =
            if service.slots.is_empty() { &self.slots_with_data(service) } else { &service.slots };
        let slots: BTreeSet<_> =
            slots.iter().map(|it| it.slot).filter(|_| service.has_slot_volumes()).collect();
        slots.into_iter().collect()
    }

    pub fn record_volumes(&mut self, service: &Service, slot: Slot, node: NodeId) {
        for (id, mount) in service.volumes_of(slot).zip(service.spec.run.volumes.values()) {
            let known = self.volumes.get(&id);
            // One that has had a folder of the agent's keeps it until it is purged.
            let own_folder = known.is_some_and(|known| known.host_path.is_none());
            let host_path = mount.host_path.clone().filter(|_| !own_folder);
            let folder = known.map_or_else(|| self.next_folder(&id), |known| known.folder);
            let (origin, renamed_to) =
                known.map(|it| (it.origin.clone(), it.renamed_to.clone())).unwrap_or_default();
            let volume = Volume {
                id,
                node,
                host_path,
                purging: false,
                folder,
                origin,
                renamed_to,
                left_by: None,
            };
            if known != Some(&volume) {
                self.put(Record::Volume(volume));
            }
        }
    }

    /// For a service that is about to be deleted.
    pub(super) fn note_volumes_left(&mut self, name: &ServiceName) {
        let left_by = self.service(name).map(|it| it.project.clone());
        for volume in
            self.volumes_of(name).filter(|it| it.left_by.is_none()).cloned().collect::<Vec<_>>()
        {
            self.put(Record::Volume(Volume { left_by: left_by.clone(), ..volume }));
        }
    }

    /// A folder that neither the volume nor any copy of it has.
    pub fn next_folder(&self, id: &VolumeId) -> u32 {
        let all = self.volumes.range(id.original()..=id.numbered(u32::MAX));
        let lent =
            self.index.origins.iter().filter(|(origin, _)| origin.original() == id.original());
        let taken =
            all.map(|(_, volume)| volume.folder).chain(lent.map(|(it, _)| it.copy.unwrap_or(0)));
        taken.max().map_or(0, |last| last.saturating_add(1))
    }

    /// Without copies.
    pub fn volumes_of(&self, service: &ServiceName) -> impl Iterator<Item = &Volume> {
        let first = "0".parse().map(|name| VolumeId {
            service: service.clone(),
            slot: Slot(0),
            name,
            copy: None,
        });
        let own = first
            .into_iter()
            .flat_map(|first| self.volumes.range(first..))
            .map(|(_, volume)| volume);
        own.take_while(move |it| it.id.service == *service).filter(|it| it.id.copy.is_none())
    }

    /// By their old names.
    pub fn renamed_volumes(&self) -> impl Iterator<Item = &Volume> {
        self.index.renamed.iter().filter_map(|id| self.volumes.get(id))
    }

    /// The same data under its other name, while a rename is under way.
    pub fn twin_of(&self, volume: &Volume) -> Option<&Volume> {
        let old = || self.renamed_volumes().find(|it| it.renamed_to.as_ref() == Some(&volume.id));
        volume.renamed_to.as_ref().map_or_else(old, |new| self.volumes.get(new))
    }

    /// Whether a replica of another slot may still have the slot's data open, under its other name.
    pub fn is_data_lent(&self, service: &Service, slot: Slot) -> bool {
        let mut twins = self.data_of(service, slot).filter_map(|it| self.twin_of(it));
        twins.any(|Volume { id, .. }| {
            let is_other = (&id.service, id.slot) != (service.name(), slot);
            let has_it = |it: &Replica| {
                self.service(&id.service)
                    .is_none_or(|other| other.run_of(it.revision).volumes.contains_key(&id.name))
            };
            is_other
                && self
                    .replicas_of(&id.service)
                    .any(|it| it.slot == id.slot && it.phase != Phase::Gone && has_it(it))
        })
    }

    /// Whether the slot must stop, so that another service can start on its data.
    pub fn must_yield_data(&self, service: &Service, slot: Slot) -> bool {
        let mut twins = self.data_of(service, slot).filter_map(|it| self.twin_of(it));
        let is_gated = |name| {
            self.operation_on_service(name).is_some_and(|it| it.gates.services.contains_key(name))
        };
        let is_awaited = |it: &Volume| {
            self.service(&it.id.service).is_some_and(|other| {
                !other.leaving && !is_gated(other.name()) && other.home_of(it.id.slot).is_some()
            })
        };
        service.leaving && twins.any(is_awaited)
    }

    pub fn volume_state(&self, volume: &Volume) -> VolumeState {
        if volume.purging {
            VolumeState::Purging
        } else if self.node(volume.node).is_none() {
            VolumeState::Lost
        } else if volume.id.copy.is_none()
            && (self.uses(&volume.id.service, volume) || self.borrower_of(&volume.id).is_some())
        {
            VolumeState::InUse
        } else {
            VolumeState::Unused
        }
    }

    fn uses(&self, name: &ServiceName, volume: &Volume) -> bool {
        let (Some(service), id) = (self.service(name), &volume.id) else { return false };
        let running =
            self.replicas_of(name).filter(|r| r.slot == id.slot && r.phase != Phase::Gone);
        let runs = running.map(|replica| service.run_of(replica.revision));
        let wanted = service.home_of(id.slot).map(|_| &service.spec.run);
        let tasks =
            self.active_tasks_of(name).filter(|it| it.slot == Some(id.slot)).map(|it| &it.run);
        runs.chain(wanted).chain(tasks).any(|run| run.volumes.contains_key(&id.name))
    }
}

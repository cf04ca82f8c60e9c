//! Which node holds each volume.

use shared::ids::{NodeId, ServiceName, Slot};
use shared::status::VolumeState;
use shared::volume::VolumeId;

use super::{Fleet, Phase, Record, Service, Volume};
use crate::placement::Assignment;

impl Fleet {
    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.volumes.values()
    }

    pub fn volume(&self, id: &VolumeId) -> Option<&Volume> {
        self.volumes.get(id)
    }

    pub fn volumes_on(&self, node: NodeId) -> impl Iterator<Item = &Volume> {
        let ids = self.tenancy(node).into_iter().flat_map(|tenancy| &tenancy.volumes);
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

    pub(crate) fn record_volumes(&mut self, service: &Service, slot: Slot, node: NodeId) {
        for (id, mount) in service.volumes_of(slot).zip(service.spec.run.volumes.values()) {
            let known = self.volumes.get(&id);
            // One that has had a folder of the agent's keeps it until it is purged.
            let own_folder = known.is_some_and(|known| known.host_path.is_none());
            let host_path = mount.host_path.clone().filter(|_| !own_folder);
            let folder = known.map_or_else(|| self.next_folder(&id), |known| known.folder);
            let volume = Volume { id, node, host_path, purging: false, folder };
            if known != Some(&volume) {
                self.put(Record::Volume(volume));
            }
        }
    }

    /// A folder that neither the volume nor any copy of it has.
    pub fn next_folder(&self, id: &VolumeId) -> u32 {
        let all = self.volumes.range(id.original()..=id.numbered(u32::MAX));
        all.map(|(_, volume)| volume.folder.saturating_add(1)).max().unwrap_or(0)
    }

    pub fn volume_state(&self, volume: &Volume) -> VolumeState {
        if volume.purging {
            VolumeState::Purging
        } else if self.node(volume.node).is_none() {
            VolumeState::Lost
        } else if volume.id.copy.is_none() && self.uses(&volume.id.service, volume) {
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
        runs.chain(wanted).any(|run| run.volumes.contains_key(&id.name))
    }
}

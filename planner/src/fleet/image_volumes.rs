//! Data at an image's `VOLUME` that its service does not list. Only a service of the first release
//! has any. It becomes a volume when its replica goes.

use std::sync::Arc;

use shared::ids::{NodeId, VolumeName};
use shared::volume::{MountPath, VolumeId};
use shared::wire::workload::ImageVolume;

use super::{Fleet, Record, Service, Volume};
use crate::Now;
use crate::observed::Observed;
use crate::placement::Assignment;

impl Service {
    /// Its own volume at that path.
    pub(crate) fn volume_at(&self, at: &MountPath) -> Option<&VolumeName> {
        let mut own = self.spec.run.volumes.iter().filter(|(_, mount)| mount.host_path.is_none());
        own.find(|(_, mount)| mount.at == *at).map(|(name, _)| name)
    }

    /// For a roll-back. The data may be in the failed definition's volumes by now, so those stay.
    #[must_use]
    pub(crate) fn keeping_image_volumes(mut self, failed: &Self, observed: &Observed) -> Self {
        let held =
            self.slots.iter().flat_map(|slot| observed.image_volumes_of(failed.name(), *slot));
        let names = held
            .filter(|it| self.volume_at(&it.at).is_none())
            .filter_map(|it| failed.volume_at(&it.at));
        for name in names.collect::<Vec<_>>() {
            let run = Arc::make_mut(&mut Arc::make_mut(&mut self.spec).run);
            run.volumes.insert(name.clone(), failed.spec.run.volumes[name].clone());
            (run.persistent, self.run_revision) = (true, self.revision);
        }
        self
    }
}

impl Fleet {
    /// The volume that is to take it over: one at the same path, which has no data yet.
    pub(crate) fn heir_of(&self, service: &Service, held: &ImageVolume) -> Option<VolumeId> {
        let id = VolumeId { name: service.volume_at(&held.at)?.clone(), ..held.kept_as.clone() };
        self.volume(&id).is_none().then_some(id)
    }

    pub(crate) fn awaits_image_volume(
        &self,
        observed: &Observed,
        service: &Service,
        slot: Assignment,
    ) -> bool {
        let mut held = observed.image_volumes_of(service.name(), slot);
        let is_unknown = observed.node(slot.node).report().is_none()
            && service.spec.run.container.is_some()
            && service.volumes_of(slot.slot).any(|id| self.volume(&id).is_none());
        is_unknown || held.any(|it| !it.is_left && self.heir_of(service, it).is_some())
    }

    /// Records each that the node has kept, unless it is known.
    pub fn note_image_volumes(&mut self, node: NodeId, reported: &[ImageVolume], now: Now) {
        self.touch_tenants(node);
        for held in reported.iter().filter(|it| it.is_left) {
            let kept_as = &held.kept_as;
            if self.volume(kept_as).is_some()
                || self.volumes_on(node).any(|it| it.stored_as() == *kept_as)
            {
                continue;
            }
            let service = self.service(&kept_as.service);
            let heir = service
                .filter(|it| it.home_of(kept_as.slot) == Some(node))
                .and_then(|it| self.heir_of(it, held));
            let id = heir.clone().unwrap_or_else(|| kept_as.clone());
            let purging =
                heir.is_none() && service.is_some_and(|it| it.spec.scratch.contains(&held.at));
            if !purging {
                self.log(
                    now,
                    None,
                    format!(
                        "what {}/{} had in {} is now the volume {id}, on {}",
                        id.service,
                        id.slot,
                        held.at,
                        self.node_name(node)
                    ),
                );
            }
            let (folder, origin) = (self.next_folder(&id), heir.map(|_| kept_as.clone()));
            self.put(Record::Volume(Volume {
                id,
                node,
                host_path: None,
                purging,
                folder,
                origin,
                renamed_to: None,
                left_by: None,
            }));
        }
    }
}

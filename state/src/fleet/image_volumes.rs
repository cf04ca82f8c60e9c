//! Data at an image's `VOLUME` that its service does not list. Only a service of the first release
//! has any. It becomes a volume when its replica goes.

use shared::base::ids::{NodeId, VolumeName};
use shared::base::units::Now;
use shared::spec::volume::{MountPath, VolumeId};
use shared::wire::workload::ImageVolume;

use super::Fleet;
use crate::records::{Service, Volume};

impl Service {
    /// Its own volume at that path.
    pub fn volume_at(&self, at: &MountPath) -> Option<&VolumeName> {
        let mut own = self.spec.run.volumes.iter().filter(|(_, mount)| mount.host_path.is_none());
        own.find(|(_, mount)| mount.at == *at).map(|(name, _)| name)
    }
}

impl Fleet {
    /// The volume that is to take it over: one at the same path, which has no data yet.
    pub fn heir_of(&self, service: &Service, reported: &ImageVolume) -> Option<VolumeId> {
        let id =
            VolumeId { name: service.volume_at(&reported.at)?.clone(), ..reported.kept_as.clone() };
        self.volume(&id).is_none().then_some(id)
    }

    /// Records each that the node has kept, unless it is known.
    pub fn note_image_volumes(&mut self, node: NodeId, reported: &[ImageVolume], now: Now) {
        self.mark_services_on(node);
        for reported in reported.iter().filter(|it| it.is_left) {
            let kept_as = &reported.kept_as;
            if self.volume(kept_as).is_some()
                || self.volumes_on(node).any(|it| it.stored_as() == *kept_as)
            {
                continue;
            }
            let service = self.service(&kept_as.service);
            let heir = service
                .filter(|it| it.home_of(kept_as.slot) == Some(node))
                .and_then(|it| self.heir_of(it, reported));
            let id = heir.clone().unwrap_or_else(|| kept_as.clone());
            let purging =
                heir.is_none() && service.is_some_and(|it| it.spec.scratch.contains(&reported.at));
            if !purging {
                self.log(
                    now,
                    None,
                    format!(
                        "what {}/{} had in {} is now the volume {id}, on {}",
                        id.service,
                        id.slot,
                        reported.at,
                        self.node_name(node)
                    ),
                );
            }
            let (folder, origin) = (self.next_folder(&id), heir.map(|_| kept_as.clone()));
            self.set_volume(Volume {
                id,
                node,
                host_path: None,
                purging,
                folder,
                origin,
                renamed_to: None,
                left_by: None,
            });
        }
    }
}

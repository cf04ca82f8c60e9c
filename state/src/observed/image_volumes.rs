//! What nodes report of data at an image's `VOLUME` that its service does not list.

use std::sync::Arc;

use shared::base::ids::ServiceName;
use shared::wire::workload::ImageVolume;

use super::Observed;
use crate::fleet::Fleet;
use crate::records::{Assignment, Service};

impl Observed {
    pub fn image_volumes_of(
        &self,
        service: &ServiceName,
        slot: Assignment,
    ) -> impl Iterator<Item = &ImageVolume> {
        let all = self.node(slot.node).report().into_iter().flat_map(|it| &it.host.image_volumes);
        all.filter(move |it| (&it.kept_as.service, it.kept_as.slot) == (service, slot.slot))
    }

    pub fn awaits_image_volume(&self, fleet: &Fleet, service: &Service, slot: Assignment) -> bool {
        let mut reported = self.image_volumes_of(service.name(), slot);
        let is_unknown = self.node(slot.node).report().is_none()
            && service.spec.run.container.is_some()
            && service.volumes_of(slot.slot).any(|id| fleet.volume(&id).is_none());
        is_unknown || reported.any(|it| !it.is_left && fleet.heir_of(service, it).is_some())
    }

    /// For a roll-back. The data may be in the failed definition's volumes by now, so those stay.
    pub fn keeping_image_volumes(&self, mut restored: Service, failed: &Service) -> Service {
        let reported =
            restored.slots.iter().flat_map(|slot| self.image_volumes_of(failed.name(), *slot));
        let names = reported
            .filter(|it| restored.volume_at(&it.at).is_none())
            .filter_map(|it| failed.volume_at(&it.at));
        for name in names.collect::<Vec<_>>() {
            let run = Arc::make_mut(&mut Arc::make_mut(&mut restored.spec).run);
            run.volumes.insert(name.clone(), failed.spec.run.volumes[name].clone());
            (run.persistent, restored.run_revision) = (true, restored.revision);
        }
        restored
    }
}

//! The order of starts on a tight node. A plan keeps room for each replica to be replaced beside
//! itself, but the node that a roll-back returns to may have been full.

use shared::ids::NodeId;
use shared::units::Resources;

use crate::fleet::{Fleet, Phase, Replica};

/// A replica that is yet to be replaced where it runs.
struct Replacement {
    old: Resources,
    new: Resources,
    must_overlap: bool,
}

#[derive(Default)]
pub struct Crowding {
    /// Once all that is leaving has gone.
    free: Resources,
    pending: Vec<Replacement>,
}

impl Crowding {
    pub fn on(fleet: &Fleet, node: NodeId) -> Self {
        let Some((node, tenancy)) = fleet.node(node).zip(fleet.tenancy(node)) else {
            return Self::default();
        };
        let (mut free, mut pending) = (node.host.capacity - tenancy.reserved, Vec::new());
        for old in fleet.replicas_on(node.id).filter(|it| it.phase != Phase::Gone) {
            let Some(service) = fleet.service(&old.service) else { continue };
            let spec = &service.spec;
            let is_wanted = |it: &&Replica| {
                (it.slot, it.node, it.revision) == (old.slot, node.id, service.run_revision)
                    && !it.phase.is_retiring()
            };
            match fleet.replicas_of(&old.service).find(is_wanted) {
                Some(wanted) if wanted.id == old.id => {}
                None if !old.phase.is_retiring() && service.home_of(old.slot) == Some(node.id) => {
                    let must_overlap = !spec.run.persistent && spec.update.unavailable == 0;
                    pending.push(Replacement {
                        old: old.reserve,
                        new: spec.run.reserve,
                        must_overlap,
                    });
                }
                _ => free = free + old.reserve,
            }
        }
        Self { free, pending }
    }

    /// Whether a replica that is new to the node would take the room for the replacements.
    pub fn bars_arrival(&self, reserve: Resources) -> bool {
        let (mut growth, mut overlap) = (Resources::default(), Resources::default());
        for Replacement { old, new, must_overlap } in &self.pending {
            growth = growth + (*new - *old);
            if *must_overlap {
                overlap = overlap.max(new.min(*old));
            }
        }
        (growth + overlap).fits_in(self.free) && !(growth + overlap).fits_in(self.free - reserve)
    }

    /// Only a replacement that does not grow is waited for, so that no two wait for each other.
    pub fn bars_growth(&self, growth: Resources) -> bool {
        self.pending.iter().any(|it| {
            it.must_overlap
                && it.new.fits_in(it.old)
                && it.new.fits_in(self.free)
                && !it.new.fits_in(self.free - growth)
        })
    }
}

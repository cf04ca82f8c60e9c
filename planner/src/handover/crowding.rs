//! The order of starts on a tight node. A plan keeps room for each replica to be replaced beside
//! itself, but the node that a roll-back returns to may have been full.

use shared::base::ids::NodeId;
use shared::base::units::Resources;
use state::fleet::Fleet;
use state::records::{Phase, Replica, Service};

/// A replica that is yet to be replaced where it runs.
struct Replacement {
    old: Resources,
    new: Resources,
    must_overlap: bool,
}

impl Replacement {
    fn of(service: &Service, old: &Replica) -> Self {
        let spec = &service.spec;
        let must_overlap = !spec.run.persistent && spec.update.unavailable == 0;
        Self { old: old.reserve, new: spec.run.reserve, must_overlap }
    }

    /// `growing` is larger than what it replaces. Of two that grow and overlap, less room is needed
    /// if the one that frees more goes first. The order has no cycle, so no two wait for each other.
    fn goes_before(&self, growing: &Self) -> bool {
        let frees_more = growing.old.fits_in(self.old) && growing.old != self.old;
        self.must_overlap && (self.new.fits_in(self.old) || !growing.must_overlap || frees_more)
    }
}

#[derive(Default)]
pub struct Crowding {
    /// Once all that is leaving has gone.
    free: Resources,
    pending: Vec<Replacement>,
}

impl Crowding {
    pub fn on(fleet: &Fleet, node: NodeId) -> Self {
        let Some((node, contents)) = fleet.node(node).zip(fleet.contents(node)) else {
            return Self::default();
        };
        let (mut free, mut pending) = (node.host.capacity - contents.reserved, Vec::new());
        let here: Vec<_> =
            fleet.replicas_on(node.id).filter(|it| it.phase != Phase::Gone).collect();
        for old in &here {
            let Some(service) = fleet.service(&old.service) else { continue };
            let is_wanted = |it: &&Replica| {
                (it.slot, it.revision, &it.service)
                    == (old.slot, service.run_revision, &old.service)
                    && !it.phase.is_retiring()
            };
            match here.iter().copied().find(is_wanted) {
                Some(wanted) if wanted.id == old.id => {}
                None if !old.phase.is_retiring() && service.home_of(old.slot) == Some(node.id) => {
                    pending.push(Replacement::of(service, old));
                }
                _ => free = free + old.reserve,
            }
        }
        Self { free, pending }
    }

    pub fn will_hold(&self, reserve: Resources) -> bool {
        reserve.fits_in(self.free)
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

    /// Whether replacing `old` now would take the room of a replacement that should go first.
    pub fn bars_growth(&self, service: &Service, old: &Replica) -> bool {
        let own = Replacement::of(service, old);
        let left = self.free - (own.new - own.old);
        let mut earlier = self.pending.iter().filter(|other| other.goes_before(&own));
        earlier.any(|other| other.new.fits_in(self.free) && !other.new.fits_in(left))
    }
}

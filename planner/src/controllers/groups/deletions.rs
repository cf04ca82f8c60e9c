//! Starts deletions within the limits, says which are in progress, and keeps their results.

use std::collections::BTreeMap;

use shared::api::plan::Destination;
use shared::api::status::Failure;
use shared::api::upkeep::{Reason, UpkeepState};
use shared::base::ids::{GroupName, NodeId};
use shared::base::units::Moment;
use state::fleet::Fleet;
use state::records::{Admission, Removal, RemovalPhase};

/// A node that may be deleted, and where its slots are to go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offer {
    pub node: NodeId,
    pub group: GroupName,
    pub reason: Reason,
    pub moves: Vec<Destination>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Deletion {
    pub node: NodeId,
    pub group: GroupName,
    pub is_empty: bool,
    /// It still has slots to hand over.
    pub is_draining: bool,
    pub moves: Vec<Destination>,
}

/// The deletions in progress at one moment, whatever their reason.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Deletions(BTreeMap<NodeId, Deletion>);

impl Deletions {
    pub fn of(fleet: &Fleet) -> Self {
        let deleting = fleet.active_upkeeps().filter(|upkeep| {
            matches!(upkeep.state(), UpkeepState::ReadyToDelete | UpkeepState::Deleting)
        });
        let deletions = deleting.filter_map(|upkeep| {
            let Removal { phase, is_empty, moves, .. } = upkeep.removal.clone()?;
            let is_draining = !is_empty && !matches!(phase, RemovalPhase::Terminating { .. });
            Some((
                upkeep.node,
                Deletion {
                    node: upkeep.node,
                    group: upkeep.group.clone(),
                    is_empty,
                    is_draining,
                    moves,
                },
            ))
        });
        Self(deletions.collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Deletion> {
        self.0.values()
    }

    pub fn deletion_of(&self, node: NodeId) -> Option<&Deletion> {
        self.0.get(&node)
    }

    pub fn empty(&self) -> impl Iterator<Item = NodeId> {
        self.iter().filter(|it| it.is_empty).map(|it| it.node)
    }

    pub fn drained(&self) -> impl Iterator<Item = NodeId> {
        self.iter().filter(|it| !it.is_empty).map(|it| it.node)
    }

    pub fn count_in(&self, group: &GroupName) -> usize {
        self.iter().filter(|it| it.group == *group).count()
    }

    /// Each is kept until its node is gone, which is after its replacement has been serving.
    pub fn recent_evictions(&self) -> impl Iterator<Item = (&Deletion, &Destination)> {
        self.iter().flat_map(|deletion| deletion.moves.iter().map(move |to| (deletion, to)))
    }

    /// How many more may begin in the group.
    pub fn room_in(&self, fleet: &Fleet, group: &GroupName) -> usize {
        let in_fleet =
            (fleet.settings().fleet.removals.total as usize).saturating_sub(self.0.len());
        in_fleet
            .min((fleet.group_spec(group).removals as usize).saturating_sub(self.count_in(group)))
    }
}

/// Returns the nodes that it took. Drains go first, or a run of empty nodes could starve them.
pub fn start_deletions(fleet: &mut Fleet, empty: &[Offer], to_drain: &[Offer]) -> Vec<NodeId> {
    let (mut deletions, mut taken) = (Deletions::of(fleet), Vec::new());
    for offer in to_drain.iter().chain(empty) {
        let draining = deletions.iter().filter(|it| it.is_draining).count();
        let may_drain =
            offer.moves.is_empty() || draining < fleet.settings().fleet.removals.draining as usize;
        if may_drain && deletions.room_in(fleet, &offer.group) > 0 {
            begin_removal(
                fleet,
                offer.node,
                offer.reason,
                RemovalPhase::Ready,
                offer.moves.clone(),
            );
            taken.push(offer.node);
            deletions = Deletions::of(fleet);
        }
    }
    taken
}

/// Enters `Detached` or `Ready`. The second cordons the node, so that no slot comes after the count.
pub(super) fn begin_removal(
    fleet: &mut Fleet,
    id: NodeId,
    reason: Reason,
    phase: RemovalPhase,
    moves: Vec<Destination>,
) {
    let Some(node) = fleet.node(id).cloned() else { return };
    let is_empty = !fleet
        .services_on(id)
        .into_iter()
        .filter_map(|name| fleet.service(name))
        .any(|service| service.moves_in_a_drain());
    fleet.edit_upkeep(id, |upkeep| {
        let is_detached =
            phase == RemovalPhase::Detached || upkeep.phase() == Some(RemovalPhase::Detached);
        upkeep.removal = Some(Removal {
            reason,
            phase,
            admission: node.admission,
            duty: node.duty,
            is_detached,
            is_empty,
            moves,
        });
        upkeep.unneeded_since = None;
    });
    if phase == RemovalPhase::Ready {
        fleet.set_admission(id, node.admission.max(Admission::Cordoned));
    }
}

/// How removals have ended, oldest first.
#[derive(Debug, Clone, Default)]
pub struct Results(Vec<(Moment, NodeId, Result<(), Failure>)>);

impl Results {
    pub fn record(&mut self, at: Moment, node: NodeId, result: Result<(), Failure>) {
        self.0.push((at, node, result));
    }

    /// The latest for each node, and the time of the newest: `now`, if there is none.
    pub fn read(&self, now: Moment) -> (BTreeMap<NodeId, Result<(), Failure>>, Moment) {
        let newest = self.0.iter().map(|(at, ..)| *at).max().unwrap_or(now);
        (self.0.iter().map(|(_, node, result)| (*node, result.clone())).collect(), newest)
    }

    /// Those that came later stay.
    pub fn clear_up_to(&mut self, time: Moment) {
        self.0.retain(|(at, ..)| *at > time);
    }
}

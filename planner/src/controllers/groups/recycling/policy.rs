//! Which nodes of a group are replaced now, within its limits.

use shared::api::upkeep::UpkeepState;
use shared::base::ids::{NodeId, NodeName};
use shared::base::units::Timestamp;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeHealth {
    Good,
    /// Too new, silent, or not yet running all that it should. It is neither counted nor taken.
    Unproven,
    /// It is not counted, so taking it costs nothing.
    Lost,
}

#[derive(Debug, Clone)]
pub struct GroupNode {
    pub id: NodeId,
    pub name: NodeName,
    pub born: Timestamp,
    pub state: UpkeepState,
    pub health: NodeHealth,
    /// It is counted, and makes no transition.
    pub is_paused: bool,
    /// An earlier attempt has launched its replacement, which still counts as surge.
    pub is_replaced: bool,
    pub is_first: bool,
    pub ignores_window: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct RecycleLimits {
    pub desired: u32,
    pub surge: u32,
    pub unavailable: u32,
    pub window_is_open: bool,
    /// How many more deletions the fleet and the group allow.
    pub removals: usize,
}

/// Why a node that is wanted or detached goes no further now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delay {
    Window,
    Priority,
    Health,
    Replacement,
    RemovalLimit,
    Surge,
    /// A replacement would only make up for a node that is unhealthy.
    Shortfall {
        healthy: u32,
    },
}

/// For each node that is wanted or detached and not paused, oldest first: its next state, or its delay.
pub fn decide(
    nodes: &[GroupNode],
    limits: RecycleLimits,
) -> Vec<(NodeId, Result<UpkeepState, Delay>)> {
    use UpkeepState::{Deleting, Detached, DontWantDelete, ReadyToDelete, Returning, WantDelete};

    let count =
        |is: &dyn Fn(&GroupNode) -> bool| nodes.iter().filter(|node| is(node)).count() as i64;
    let healthy = count(&|it| {
        it.health == NodeHealth::Good
            && matches!(it.state, DontWantDelete | WantDelete | Detached | Returning)
    });
    let mut spare = healthy - i64::from(limits.desired) + i64::from(limits.unavailable);
    let mut detached = count(&|it| it.state == Detached);
    let mut room = i64::from(limits.surge)
        - detached
        - count(&|it| {
            matches!(it.state, ReadyToDelete | Deleting) || (it.is_replaced && it.state != Detached)
        });
    let mut removals = limits.removals;

    let mut queue: Vec<_> = nodes
        .iter()
        .filter(|it| matches!(it.state, WantDelete | Detached) && !it.is_paused)
        .collect();
    queue.sort_by_key(|it| (it.state != Detached, it.born, &it.name));
    let has_priority = queue.iter().any(|it| it.is_first);

    let mut outcomes = Vec::new();
    for node in &queue {
        let outcome = match (node.state, node.health) {
            // One that is detached already holds surge room, which the first ones may need.
            (WantDelete, _) if has_priority && !node.is_first => Err(Delay::Priority),
            (WantDelete, _) if !limits.window_is_open && !node.ignores_window => Err(Delay::Window),
            (_, NodeHealth::Unproven) => Err(Delay::Health),
            (state, NodeHealth::Good) if spare <= 0 && (state == Detached || node.is_replaced) => {
                Err(Delay::Replacement)
            }
            (_, NodeHealth::Good) if spare <= 0 => Err(Delay::Surge),
            _ if removals == 0 => Err(Delay::RemovalLimit),
            (state, health) => {
                spare -= i64::from(health == NodeHealth::Good);
                removals -= 1;
                detached -= i64::from(state == Detached);
                room -= i64::from(state != Detached && !node.is_replaced);
                Ok(ReadyToDelete)
            }
        };
        outcomes.push((node.id, outcome));
    }

    let is_idle = room == i64::from(limits.surge);
    for (_, outcome) in outcomes.iter_mut().filter(|(_, outcome)| *outcome == Err(Delay::Surge)) {
        if room > 0 && spare + detached + room > 0 {
            (room, detached, *outcome) = (room - 1, detached + 1, Ok(Detached));
        } else if is_idle && detached == 0 {
            *outcome = Err(Delay::Shortfall { healthy: healthy as u32 });
        }
    }
    outcomes
}

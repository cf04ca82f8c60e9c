//! The calls to each group's provider: one at a time, and each followed by a fresh inventory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use planner::controllers::groups::{calls_due, known_instances};
use shared::base::backoff::Backoff;
use shared::base::ids::{GroupName, NodeId};
use shared::base::units::Moment;
use shared::wire::provider::{Call, InstanceId, Inventory};
use state::fleet::Fleet;
use state::observed::{GroupView, Observed};
use state::records::RemovalPhase;

/// Between two lists of a group.
const LISTS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// The same, while something is awaited.
const LONGEST_BUSY_PAUSE: Duration = Duration::from_secs(5);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));

/// Make the call, if there is one, and then list the group.
#[derive(Debug)]
pub struct ProviderRequest {
    pub call: Option<Call>,
    pub known: Vec<InstanceId>,
}

#[derive(Debug)]
pub struct ProviderAnswer {
    pub call: Result<(), String>,
    pub inventory: Result<Inventory, String>,
}

struct ProviderLane {
    in_flight: bool,
    listed_at: Option<Moment>,
    /// It grows while the list stays the same.
    pause: Backoff,
    /// For each call that has been made and is still due: when it may be made again.
    retries: BTreeMap<Call, (Moment, Backoff)>,
    wake_at: Option<Moment>,
}

impl ProviderLane {
    fn new() -> Self {
        Self {
            in_flight: false,
            listed_at: None,
            pause: LISTS,
            retries: BTreeMap::new(),
            wake_at: None,
        }
    }

    /// The next list follows the shortest pause.
    fn list_soon(&mut self) {
        self.pause.reset();
        self.pause.next_pause();
    }
}

#[derive(Default)]
pub struct Providers {
    lanes: BTreeMap<GroupName, ProviderLane>,
}

impl Providers {
    pub fn add(&mut self, group: GroupName, kind: &str, observed: &mut Observed) {
        let view = GroupView { provider: kind.into(), ..GroupView::default() };
        observed.groups.insert(group.clone(), view);
        self.lanes.insert(group, ProviderLane::new());
    }

    pub fn requests(
        &mut self,
        fleet: &Fleet,
        observed: &mut Observed,
        now: Moment,
    ) -> Vec<(GroupName, ProviderRequest)> {
        let mut requests = Vec::new();
        for (group, lane) in self.lanes.iter_mut().filter(|(_, lane)| !lane.in_flight) {
            let due = calls_due(fleet, observed, group);
            let Some(view) = observed.groups.get_mut(group) else { continue };
            if view.problem.is_none() {
                lane.retries.retain(|call, _| due.contains(call));
                view.failures.retain(|call, _| due.contains(call));
            }
            let is_leaving = |id: &InstanceId| {
                fleet.active_upkeeps().any(|upkeep| {
                    upkeep.instance.as_ref() == Some(id)
                        && upkeep.phase().is_some_and(RemovalPhase::owns_the_node)
                })
            };
            view.prepared.retain(is_leaving);

            let record = fleet.group(group);
            let is_busy = record.launch.is_some()
                || !record.to_terminate.is_empty()
                || fleet
                    .active_upkeeps()
                    .any(|upkeep| upkeep.group == *group && upkeep.removal.is_some());
            let list_at = lane.listed_at.map_or(now, |at| {
                let pause = lane.pause.last_pause();
                at + if is_busy { pause.min(LONGEST_BUSY_PAUSE) } else { pause }
            });
            // One that has never been tried goes first, so that a call which hangs starves no other.
            let next = due
                .into_iter()
                .map(|call| (lane.retries.get(&call).map(|(at, _)| *at), call))
                .min();
            let wake_at = next.as_ref().map_or(list_at, |(at, _)| list_at.min(at.unwrap_or(now)));
            lane.wake_at = Some(wake_at).filter(|at| *at > now);
            if lane.wake_at.is_none() {
                let call =
                    next.filter(|(at, _)| at.is_none_or(|at| at <= now)).map(|(_, call)| call);
                (lane.in_flight, view.calling) = (true, call.clone());
                requests.push((
                    group.clone(),
                    ProviderRequest { call, known: known_instances(fleet, group) },
                ));
            }
        }
        requests
    }

    pub fn take_provider_answer(
        &mut self,
        group: &GroupName,
        ProviderAnswer { call: outcome, inventory }: ProviderAnswer,
        fleet: &mut Fleet,
        observed: &mut Observed,
        now: Moment,
    ) {
        let (Some(lane), Some(view)) = (self.lanes.get_mut(group), observed.groups.get_mut(group))
        else {
            return;
        };
        (lane.in_flight, lane.listed_at) = (false, Some(now));
        lane.pause.next_pause();
        if let Some(call) = view.calling.take() {
            // Also after a success: a provider's list may lag behind its answer.
            let (retry_at, backoff) = lane.retries.entry(call.clone()).or_insert((now, RETRIES));
            *retry_at = now + backoff.next_pause();
            lane.list_soon();
            view.failures.remove(&call);
            match (outcome, call) {
                (Err(why), call) => drop(view.failures.insert(call, why)),
                (Ok(()), Call::PreDrain { instance }) => drop(view.prepared.insert(instance)),
                (Ok(()), _) => {}
            }
        }
        view.problem = inventory.as_ref().err().cloned();
        if let Ok(mut inventory) = inventory {
            inventory.instances.sort_by(|a, b| a.id.cmp(&b.id));
            if view.inventory.as_deref() != Some(&inventory) {
                view.inventory = Some(Arc::new(inventory));
                lane.list_soon();
            }
        }
        fleet.mark_upkeep();
    }

    /// A node has joined or fallen silent, and its provider may know more.
    pub fn hurry(&mut self, node: NodeId, fleet: &mut Fleet) {
        if let Some(lane) = fleet.node(node).and_then(|it| self.lanes.get_mut(&it.grant.group)) {
            lane.list_soon();
        }
        fleet.mark_upkeep();
    }

    pub fn wake_at(&self) -> Option<Moment> {
        self.lanes.values().filter_map(|lane| lane.wake_at).min()
    }
}

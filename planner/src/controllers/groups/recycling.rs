//! Tells the reaper how a group stands, and stores what it decides.

use std::sync::Arc;

use shared::api::status::Failure;
use shared::api::upkeep::{Reason, UpkeepState};
use shared::base::ids::{GroupName, NodeId};
use shared::base::schedule::Window;
use shared::wire::provider::{InstanceState, Inventory};
use shared::wire::proxy::ProxyReport;
use state::observed::Condition;
use state::records::{Lifecycle, Node, NodeUpkeep, RemovalPhase};

use super::reaper::{self, Age, Delay, Health, Limits, Member};
use super::removal::{ANOTHER_EDGE, THAW};
use super::{ActuatorStatus, Round, Subject, actuator};
use crate::placement::exemption::{Exemption, disorder, exemption};

impl Round<'_, '_> {
    pub(super) fn recycle(&mut self, name: &GroupName) {
        let observed = self.step.observed;
        let nodes: Vec<_> = self
            .step
            .fleet
            .nodes_in(name)
            .filter(|node| matches!(node.lifecycle, Lifecycle::Ready | Lifecycle::Leaving))
            .cloned()
            .collect();
        nodes.iter().for_each(|node| self.review_reason(node));
        let fleet = &*self.step.fleet;
        let upkeeps: Vec<_> = nodes
            .iter()
            .filter_map(|node| {
                Some((
                    node,
                    fleet.upkeep(node.id).filter(|upkeep| upkeep.instance.is_some())?.clone(),
                ))
            })
            .collect();
        let waiting: Vec<_> = upkeeps
            .iter()
            .filter(|(_, upkeep)| {
                matches!(upkeep.state(), UpkeepState::WantDelete | UpkeepState::Detached)
            })
            .collect();
        if waiting.is_empty() {
            return;
        }

        let view = &observed.groups[name];
        let obstacle = disorder(fleet, observed).map(|why| format!("the fleet to recover ({why})"));
        let inventory = obstacle.map_or_else(
            || {
                view.settled().ok_or_else(|| {
                    format!(
                        "its provider to answer{}",
                        view.trouble().map(|why| format!(" ({why})")).unwrap_or_default()
                    )
                })
            },
            Err,
        );
        let inventory = match inventory {
            Ok(inventory) => inventory,
            Err(what) => {
                return waiting
                    .iter()
                    .for_each(|(node, _)| drop(self.groups.waits.insert(node.id, what.clone())));
            }
        };
        let members: Vec<_> =
            upkeeps.iter().filter_map(|(node, upkeep)| self.member(node, upkeep)).collect();
        let limits = self.limits(name, inventory, &upkeeps);
        for (id, outcome) in reaper::poll(&members, limits) {
            let Some((node, upkeep)) = upkeeps.iter().find(|(node, _)| node.id == id) else {
                continue;
            };
            let Some(reason) = upkeep.reason() else { continue };
            match outcome {
                Ok(state) => {
                    let is_ready = state == UpkeepState::ReadyToDelete;
                    self.log(
                        id,
                        if is_ready {
                            "is cordoned, to be recycled"
                        } else {
                            "is to be detached, so that a replacement is launched"
                        },
                    );
                    self.groups.waiting_since.remove(&Subject::Node(id));
                    if is_ready && upkeep.removal.is_none() {
                        self.claim_spare_host(id, name);
                    }
                    actuator::begin(
                        self.step.fleet,
                        id,
                        reason,
                        if is_ready { RemovalPhase::Ready } else { RemovalPhase::Detached },
                        Vec::new(),
                    );
                }
                Err(delay) => self.delay(node, upkeep, delay, limits),
            }
        }
    }

    /// The host that an abandoned recycle left replaces whichever node goes next.
    fn claim_spare_host(&mut self, id: NodeId, group: &GroupName) {
        let fleet = &mut *self.step.fleet;
        let has_spare =
            |it: &NodeUpkeep| it.group == *group && it.is_replaced && it.removal.is_none();
        let holder = fleet.upkeeps().find(|it| has_spare(it)).map(|it| it.node);
        if let Some(holder) = holder.filter(|_| fleet.upkeep(id).is_some_and(|it| !it.is_replaced))
        {
            fleet.edit_upkeep(holder, |upkeep| upkeep.is_replaced = false);
            fleet.edit_upkeep(id, |upkeep| upkeep.is_replaced = true);
        }
    }

    /// A reason that has lapsed takes the node back, unless its drain has begun.
    fn review_reason(&mut self, node: &Node) {
        let (fleet, observed) = (&*self.step.fleet, self.step.observed);
        let Some(upkeep) = fleet.upkeep(node.id).cloned() else { return };
        let Some(instance) =
            upkeep.instance.as_ref().and_then(|id| observed.groups[&upkeep.group].instance(id))
        else {
            return;
        };
        if upkeep.removal.is_none()
            && upkeep.was_detached
            && let Some(inventory) = observed.groups[&upkeep.group].settled()
        {
            let is_resting = upkeep
                .last_failure
                .as_ref()
                .is_some_and(|last_failure| last_failure.holds_at(self.step.now.moment));
            if instance.state == InstanceState::Detached
                && !inventory.is_full()
                && !upkeep.last_failure.as_ref().is_some_and(|it| is_resting && it.count > 1)
            {
                actuator::begin(
                    self.step.fleet,
                    node.id,
                    Reason::Requested,
                    RemovalPhase::Detached,
                    Vec::new(),
                );
                return self.turn_back(node.id, "is still detached, and is taken back");
            } else if instance.state == InstanceState::Attached && !is_resting {
                self.step.fleet.edit_upkeep(node.id, |upkeep| upkeep.was_detached = false);
            }
        }
        let fleet = &*self.step.fleet;
        let is_requested =
            upkeep.request.is_some_and(|request| request.reason == Reason::Requested);
        let age = Age { name: &node.name, born: instance.launched_at.unwrap_or(node.joined_at) };
        let reason = reaper::reason(
            &fleet.group_spec(&upkeep.group).recycle,
            is_requested,
            instance.outdated,
            &age,
            self.step.now.wall,
        );
        match reason.and_then(|_| exemption(fleet, observed, node)) {
            _ if reason.is_none() && upkeep.phase() == Some(RemovalPhase::Detached) => {
                self.turn_back(node.id, "no longer needs to be recycled")
            }
            _ if upkeep.removal.is_some() => {}
            Some(Exemption::LastEdge) if is_requested => self.queue(node.id, ANOTHER_EDGE.into()),
            Some(_)
                if upkeep
                    .request
                    .is_some_and(|request| is_requested && self.pause_of(request).is_some()) => {}
            Some(why) if is_requested => self.fail(
                node.id,
                Failure::because(format!("{} is not deleted after all: {why}", node.name)),
            ),
            exempt => {
                let wanted = reason.filter(|_| exempt.is_none());
                if wanted != upkeep.wanted {
                    wanted.into_iter().for_each(|reason| {
                        self.log(node.id, format_args!("is due to be recycled ({reason})"))
                    });
                    self.step.fleet.edit_upkeep(node.id, |upkeep| upkeep.wanted = wanted);
                }
            }
        }
    }

    /// `None` for one that leaves for some other reason, and takes its place in the group with it.
    fn member(&mut self, node: &Node, upkeep: &NodeUpkeep) -> Option<Member> {
        let (fleet, observed, now) = (&*self.step.fleet, self.step.observed, self.step.now);
        if matches!(upkeep.reason(), Some(Reason::Unneeded | Reason::Lost | Reason::TooLate)) {
            return None;
        }
        let (view, rule, group) = (
            observed.node(node.id),
            &fleet.group_spec(&upkeep.group).recycle,
            fleet.group(&upkeep.group),
        );
        let instance = observed.groups[&upkeep.group].instance(upkeep.instance.as_ref()?)?;
        // A global service that is broken everywhere says nothing about this node.
        let works_elsewhere = |service| {
            fleet.replicas_of(service).any(|other| observed.condition(other) == Condition::Ready)
        };
        let is_global = |service| {
            fleet
                .service(service)
                .is_some_and(|service| service.count == shared::spec::service::Count::Global)
        };
        let lacks_global = || {
            fleet.replicas_on(node.id).any(|it| {
                is_global(&it.service)
                    && !it.phase.is_retiring()
                    && observed.condition(it) != Condition::Ready
                    && works_elsewhere(&it.service)
            })
        };
        let unrouted = |edge: &Arc<Node>| Some(observed.node(edge.id).proxy()?.unrouted.len());
        let routes_less = |proxy: &ProxyReport| {
            fleet.edges().filter_map(unrouted).any(|count| count < proxy.unrouted.len())
        };
        let is_behind = view.proxy().filter(|_| fleet.has_proxy(node)).is_some_and(|proxy| {
            !view.has_acknowledged(self.rollout.routing.fence_of(node)) || routes_less(proxy)
        });
        let health = match () {
            () if view.lost => Health::Lost,
            () if !view.answers() || node.is_newer_than(rule.grace, now.wall) || is_behind => {
                Health::Unproven
            }
            () if upkeep.state() == UpkeepState::DontWantDelete && lacks_global() => {
                Health::Unproven
            }
            // It never counted, so it must be possible to be rid of it.
            () if upkeep.request.is_some() && upkeep.removal.is_none() && lacks_global() => {
                Health::Lost
            }
            () => Health::Good,
        };

        let request = upkeep.request.filter(|request| request.reason == Reason::Requested);
        let last_failure = [&upkeep.last_failure, &group.last_failure]
            .into_iter()
            .flatten()
            .find(|last_failure| last_failure.holds_at(now.moment));
        let hold = match upkeep.request {
            Some(request) if request.reason == Reason::Reboot => Some("its reboot".into()),
            Some(request) => self.pause_of(request),
            None if fleet.is_frozen() => Some(THAW.into()),
            None if upkeep.removal.is_some() => None,
            None if rule.recommend => {
                Some("`tidewall node recycle`, since `recycle` only recommends".into())
            }
            None => last_failure
                .map(|last_failure| format!("a back-off to end ({})", last_failure.reason)),
        };
        let is_retreating = group.launch.as_ref().is_some_and(|launch| launch.is_abandoned());
        let hold = hold.or_else(|| {
            is_retreating
                .then(|| format!("group {} to take back hosts that did not join", upkeep.group))
        });
        let is_held = hold.is_some();
        self.groups.waits.extend(
            hold.filter(|_| upkeep.wanted.is_some() && upkeep.removal.is_none())
                .map(|hold| (node.id, hold)),
        );
        Some(Member {
            id: node.id,
            name: node.name.clone(),
            born: instance.launched_at.unwrap_or(node.joined_at),
            state: upkeep.state(),
            health,
            is_held,
            is_replaced: upkeep.is_replaced,
            is_first: request.is_some_and(|request| request.first),
            ignores_window: request.is_some_and(|request| request.now),
        })
    }

    fn limits(
        &self,
        name: &GroupName,
        inventory: &Inventory,
        upkeeps: &[(&Arc<Node>, Arc<NodeUpkeep>)],
    ) -> Limits {
        let (fleet, view) = (&*self.step.fleet, &self.step.observed.groups[name]);
        let is_attached = |upkeep: &NodeUpkeep| {
            upkeep
                .instance
                .as_ref()
                .and_then(|id| view.instance(id))
                .is_some_and(|it| it.state == InstanceState::Attached)
        };
        let shrinking = upkeeps
            .iter()
            .filter(|(_, upkeep)| upkeep.shrinks_its_group() && is_attached(upkeep))
            .count();
        let (desired, rule) =
            (inventory.desired.saturating_sub(shrinking as u32), &fleet.group_spec(name).recycle);
        Limits {
            desired,
            surge: rule.surge.rounded_up(desired.max(1)),
            unavailable: rule.unavailable.rounded_down(desired),
            window_is_open: rule
                .window
                .as_ref()
                .is_none_or(|window| window.is_open(self.step.now.wall)),
            removals: ActuatorStatus::of(fleet).room_in(fleet, name),
        }
    }

    fn delay(&mut self, node: &Node, upkeep: &NodeUpkeep, delay: Delay, limits: Limits) {
        let (fleet, group) = (&*self.step.fleet, &upkeep.group);
        let trouble = self.step.observed.groups[group]
            .trouble()
            .map(|why| format!(" ({why})"))
            .unwrap_or_default();
        let what = match delay {
            Delay::Window => self
                .window_wait(fleet.group_spec(group).recycle.window.as_ref())
                .unwrap_or_default(),
            Delay::Priority => "the nodes that were asked for with --first".into(),
            Delay::Health => "itself to be healthy, and past `grace`".into(),
            Delay::Replacement => format!("a replacement to join and be healthy{trouble}"),
            Delay::RemovalLimit => "other removals to end".into(),
            Delay::Surge => format!(
                "its turn, within `surge` {} and `unavailable` {}",
                limits.surge, limits.unavailable
            ),
            Delay::Shortfall { healthy } => format!(
                "group {group} to be whole: {healthy} of its {} nodes are healthy",
                limits.desired
            ),
        };
        // Until the replacement has joined, the launch has the deadline. Then its grace runs.
        let is_in_grace = || {
            fleet.nodes_in(group).any(|other| {
                other.is_newer_than(fleet.group_spec(group).recycle.grace, self.step.now.wall)
            })
        };
        if upkeep.removal.is_some()
            && delay != Delay::RemovalLimit
            && fleet.group(group).launch.is_none()
            && !is_in_grace()
        {
            self.wait(node, what);
        } else {
            self.queue(node.id, what);
        }
    }

    /// `None` while it is open.
    pub(super) fn window_wait(&self, window: Option<&Window>) -> Option<String> {
        let window = window.filter(|window| !window.is_open(self.step.now.wall))?;
        let next = window.opens_after(self.step.now.wall).map(|at| format!(", at {at}"));
        Some(format!("the window {window} to open{}", next.unwrap_or_default()))
    }
}

//! Replaces nodes that are old, outdated or asked for: tells [`policy`] how a group stands, and
//! stores what it decides.

pub mod policy;
pub mod reasons;

use std::sync::Arc;

use policy::{Delay, GroupNode, NodeHealth, RecycleLimits};
use reasons::Age;
use shared::api::status::Failure;
use shared::api::upkeep::{Reason, UpkeepState};
use shared::base::ids::{GroupName, NodeId};
use shared::spec::service::Count;
use shared::wire::provider::{InstanceState, Inventory};
use shared::wire::proxy::ProxyReport;
use state::fleet::Fleet;
use state::observed::{Condition, Observed};
use state::records::{Lifecycle, Node, NodeUpkeep, RemovalPhase};

use super::Deletions;
use super::context::{Awaited, GroupContext};
use super::deletions::begin_removal;
use super::removal::wait;
use super::returning::{fail, turn_back};
use super::waits::{ANOTHER_EDGE, FREEZE_TO_END, pause_of, window_wait};
use crate::placement::exemption::{Exemption, exemption, fleet_trouble};
use crate::proxy::routing::Routing;
use crate::step::Step;

pub(super) fn recycle(cx: &mut GroupContext, name: &GroupName) {
    let observed = cx.step.observed;
    let nodes: Vec<_> = cx
        .step
        .fleet
        .nodes_in(name)
        .filter(|node| matches!(node.lifecycle, Lifecycle::Ready | Lifecycle::Leaving))
        .cloned()
        .collect();
    for node in &nodes {
        review_reason(cx, node);
    }
    let fleet = &*cx.step.fleet;
    let upkeeps: Vec<_> = nodes
        .iter()
        .filter_map(|node| {
            Some((node, fleet.upkeep(node.id).filter(|upkeep| upkeep.instance.is_some())?.clone()))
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

    let inventory = match inventory_to_act_on(fleet, observed, name) {
        Ok(inventory) => inventory,
        Err(what) => {
            cx.controller.waits.extend(waiting.iter().map(|(node, _)| (node.id, what.clone())));
            return;
        }
    };
    let group_nodes: Vec<_> =
        upkeeps.iter().filter_map(|(node, upkeep)| group_node(cx, node, upkeep)).collect();
    let limits = limits_of(cx.step, name, inventory, &upkeeps);
    for (id, outcome) in policy::decide(&group_nodes, limits) {
        let Some((node, upkeep)) = upkeeps.iter().find(|(node, _)| node.id == id) else {
            continue;
        };
        let Some(reason) = upkeep.reason() else { continue };
        match outcome {
            Ok(state) => begin_recycle(cx, name, upkeep, reason, state),
            Err(delay) => note_delay(cx, node, upkeep, delay, limits),
        }
    }
}

fn begin_recycle(
    cx: &mut GroupContext,
    group: &GroupName,
    upkeep: &NodeUpkeep,
    reason: Reason,
    state: UpkeepState,
) {
    let (id, is_ready) = (upkeep.node, state == UpkeepState::ReadyToDelete);
    let (phase, what) = if is_ready {
        (RemovalPhase::Ready, "is cordoned, to be recycled")
    } else {
        (RemovalPhase::Detached, "is to be detached, so that a replacement is launched")
    };
    cx.log(id, what);
    cx.controller.waiting_since.remove(&Awaited::Node(id));
    if is_ready && upkeep.removal.is_none() {
        claim_spare_host(cx.step.fleet, id, group);
    }
    begin_removal(cx.step.fleet, id, reason, phase, Vec::new());
}

/// The host that an abandoned recycle left replaces whichever node goes next.
fn claim_spare_host(fleet: &mut Fleet, id: NodeId, group: &GroupName) {
    let has_spare = |it: &NodeUpkeep| it.group == *group && it.is_replaced && it.removal.is_none();
    let owner = fleet.upkeeps().find(|it| has_spare(it)).map(|it| it.node);
    if let Some(owner) = owner.filter(|_| fleet.upkeep(id).is_some_and(|it| !it.is_replaced)) {
        fleet.edit_upkeep(owner, |upkeep| upkeep.is_replaced = false);
        fleet.edit_upkeep(id, |upkeep| upkeep.is_replaced = true);
    }
}

/// A reason that no longer applies takes the node back, unless its drain has begun.
fn review_reason(cx: &mut GroupContext, node: &Node) {
    let (fleet, observed) = (&*cx.step.fleet, cx.step.observed);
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
        let is_resting =
            upkeep.last_failure.as_ref().is_some_and(|it| it.applies_at(cx.step.now.moment));
        if instance.state == InstanceState::Detached
            && !inventory.is_full()
            && !upkeep.last_failure.as_ref().is_some_and(|it| is_resting && it.count > 1)
        {
            begin_removal(
                cx.step.fleet,
                node.id,
                Reason::Requested,
                RemovalPhase::Detached,
                Vec::new(),
            );
            return turn_back(cx, node.id, "is still detached, and is taken back");
        } else if instance.state == InstanceState::Attached && !is_resting {
            cx.step.fleet.edit_upkeep(node.id, |upkeep| upkeep.was_detached = false);
        }
    }
    let fleet = &*cx.step.fleet;
    let is_requested = upkeep.request.is_some_and(|request| request.reason == Reason::Requested);
    let age = Age { name: &node.name, born: instance.launched_at.unwrap_or(node.joined_at) };
    let reason = reasons::reason(
        &fleet.group_spec(&upkeep.group).recycle,
        is_requested,
        instance.outdated,
        &age,
        cx.step.now.wall,
    );
    match reason.and_then(|_| exemption(fleet, observed, node)) {
        _ if reason.is_none() && upkeep.phase() == Some(RemovalPhase::Detached) => {
            turn_back(cx, node.id, "no longer needs to be recycled")
        }
        _ if upkeep.removal.is_some() => {}
        Some(Exemption::LastEdge) if is_requested => cx.queue(node.id, ANOTHER_EDGE.into()),
        Some(_)
            if upkeep.request.is_some_and(|request| {
                is_requested && pause_of(cx.step.fleet, request).is_some()
            }) => {}
        Some(why) if is_requested => fail(
            cx,
            node.id,
            Failure::because(format!("{} is not deleted after all: {why}", node.name)),
        ),
        exempt => {
            let wanted = reason.filter(|_| exempt.is_none());
            if wanted != upkeep.wanted {
                if let Some(reason) = wanted {
                    cx.log(node.id, format_args!("is due to be recycled ({reason})"));
                }
                cx.step.fleet.edit_upkeep(node.id, |upkeep| upkeep.wanted = wanted);
            }
        }
    }
}

/// `None` for one that leaves for some other reason, and takes its place in the group with it.
fn group_node(cx: &mut GroupContext, node: &Node, upkeep: &NodeUpkeep) -> Option<GroupNode> {
    let (fleet, observed, now) = (&*cx.step.fleet, cx.step.observed, cx.step.now);
    if matches!(upkeep.reason(), Some(Reason::Unneeded | Reason::Lost | Reason::TooLate)) {
        return None;
    }
    let (rule, group) = (&fleet.group_spec(&upkeep.group).recycle, fleet.group(&upkeep.group));
    let instance = observed.groups[&upkeep.group].instance(upkeep.instance.as_ref()?)?;
    let health = health_of(cx.step, &cx.rollout.routing, node, upkeep);
    let request = upkeep.request.filter(|request| request.reason == Reason::Requested);
    let last_failure = [&upkeep.last_failure, &group.last_failure]
        .into_iter()
        .flatten()
        .find(|it| it.applies_at(now.moment));
    let pause = match upkeep.request {
        Some(request) if request.reason == Reason::Reboot => Some("its reboot".into()),
        Some(request) => pause_of(cx.step.fleet, request),
        None if fleet.is_frozen() => Some(FREEZE_TO_END.into()),
        None if upkeep.removal.is_some() => None,
        None if rule.recommend => {
            Some("`tidewall node recycle`, since `recycle` only recommends".into())
        }
        None => last_failure.map(|it| format!("a back-off to end ({})", it.reason)),
    };
    let is_retreating = group.launch.as_ref().is_some_and(|launch| launch.is_abandoned());
    let pause = pause.or_else(|| {
        is_retreating
            .then(|| format!("group {} to take back hosts that did not join", upkeep.group))
    });
    let is_paused = pause.is_some();
    cx.controller.waits.extend(
        pause
            .filter(|_| upkeep.wanted.is_some() && upkeep.removal.is_none())
            .map(|pause| (node.id, pause)),
    );
    Some(GroupNode {
        id: node.id,
        name: node.name.clone(),
        born: instance.launched_at.unwrap_or(node.joined_at),
        state: upkeep.state(),
        health,
        is_paused,
        is_replaced: upkeep.is_replaced,
        is_first: request.is_some_and(|request| request.first),
        ignores_window: request.is_some_and(|request| request.now),
    })
}

fn limits_of(
    step: &Step,
    name: &GroupName,
    inventory: &Inventory,
    upkeeps: &[(&Arc<Node>, Arc<NodeUpkeep>)],
) -> RecycleLimits {
    let (fleet, view) = (&*step.fleet, &step.observed.groups[name]);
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
    RecycleLimits {
        desired,
        surge: rule.surge.rounded_up(desired.max(1)),
        unavailable: rule.unavailable.rounded_down(desired),
        window_is_open: rule.window.as_ref().is_none_or(|window| window.is_open(step.now.wall)),
        removals: Deletions::of(fleet).room_in(fleet, name),
    }
}

fn note_delay(
    cx: &mut GroupContext,
    node: &Node,
    upkeep: &NodeUpkeep,
    delay: Delay,
    limits: RecycleLimits,
) {
    let (fleet, group) = (&*cx.step.fleet, &upkeep.group);
    let trouble =
        cx.step.observed.groups[group].trouble().map(|why| format!(" ({why})")).unwrap_or_default();
    let what = match delay {
        Delay::Window => window_wait(cx.step.now, fleet.group_spec(group).recycle.window.as_ref())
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
            other.is_newer_than(fleet.group_spec(group).recycle.grace, cx.step.now.wall)
        })
    };
    if upkeep.removal.is_some()
        && delay != Delay::RemovalLimit
        && fleet.group(group).launch.is_none()
        && !is_in_grace()
    {
        wait(cx, node, what);
    } else {
        cx.queue(node.id, what);
    }
}

/// The provider's list, or else what the group's nodes wait for.
fn inventory_to_act_on<'a>(
    fleet: &Fleet,
    observed: &'a Observed,
    name: &GroupName,
) -> Result<&'a Arc<Inventory>, String> {
    if let Some(why) = fleet_trouble(fleet, observed) {
        return Err(format!("the fleet to recover ({why})"));
    }
    let view = &observed.groups[name];
    view.settled().ok_or_else(|| {
        let trouble = view.trouble().map(|why| format!(" ({why})"));
        format!("its provider to answer{}", trouble.unwrap_or_default())
    })
}

fn health_of(step: &Step, routing: &Routing, node: &Node, upkeep: &NodeUpkeep) -> NodeHealth {
    let (fleet, observed) = (&*step.fleet, step.observed);
    let (view, grace) = (observed.node(node.id), fleet.group_spec(&upkeep.group).recycle.grace);
    // A global service that is broken everywhere says nothing about this node.
    let works_elsewhere = |service| {
        fleet.replicas_of(service).any(|other| observed.condition(other) == Condition::Ready)
    };
    let is_global =
        |service| fleet.service(service).is_some_and(|service| service.count == Count::Global);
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
    let is_behind = view
        .proxy()
        .filter(|_| fleet.has_proxy(node))
        .is_some_and(|proxy| !view.has_acknowledged(routing.fence_of(node)) || routes_less(proxy));
    if view.lost {
        NodeHealth::Lost
    } else if !view.answers()
        || node.is_newer_than(grace, step.now.wall)
        || is_behind
        || (upkeep.state() == UpkeepState::DontWantDelete && lacks_global())
    {
        NodeHealth::Unproven
    } else if upkeep.request.is_some() && upkeep.removal.is_none() && lacks_global() {
        // It never counted, so it must be possible to be rid of it.
        NodeHealth::Lost
    } else {
        NodeHealth::Good
    }
}

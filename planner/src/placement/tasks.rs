//! Which node a task runs on.

use shared::base::ids::ServiceName;
use shared::base::ids::{NodeId, Slot};
use state::fleet::Fleet;
use state::observed::{Needs, Observed};
use state::records::{Lifecycle, Task};

use super::{Room, Rule, Space, share};

fn lacks_ports(fleet: &Fleet, task: &Task, node: NodeId) -> bool {
    task.run.uses.iter().any(|used| fleet.local_port(node, used).is_none())
}

/// A plan opens a service's ports on the nodes of its slots, and a job's wherever it may run.
pub(crate) fn reloads_unplanned(fleet: &Fleet, task: &Task, node: NodeId) -> bool {
    let has_slot = || {
        fleet.service(&task.service).is_some_and(|it| it.slots.iter().any(|slot| slot.node == node))
    };
    lacks_ports(fleet, task, node)
        && fleet.node(node).is_some_and(|it| fleet.has_proxy(it))
        && !has_slot()
}

fn node_with_data(
    fleet: &Fleet,
    observed: &Observed,
    name: &ServiceName,
    slot: Slot,
) -> Result<NodeId, String> {
    let node = fleet.service(name).and_then(|service| fleet.node_of_data(service, slot));
    let node = node.ok_or_else(|| format!("{name} has no slot {slot}"))?;
    let gates = fleet.operation_on_service(name).map(|it| &it.gates).into_iter();
    let mut migrations = gates.flat_map(|it| it.migrations());
    if migrations.any(|it| (&it.service, it.slot) == (name, slot)) {
        Err(format!("{name}/{slot} is being migrated"))
    } else if observed.is_absent(fleet, node) || observed.node(node).report().is_none() {
        Err(format!("{} has the data of {name}/{slot}, and does not answer", fleet.node_name(node)))
    } else {
        Ok(node)
    }
}

/// The emptiest node that can run it with no reload, else with one, or why there is none.
pub fn node_for(fleet: &Fleet, observed: &Observed, task: &Task) -> Result<NodeId, String> {
    if let Some(id) = task.run.borrowed_volumes().next() {
        for id in task.run.borrowed_volumes() {
            node_with_data(fleet, observed, &id.service, id.slot)?;
        }
        let node =
            fleet.node_of_borrowed(&task.run).ok_or_else(|| format!("{id} is not to be had"))?;
        if !fleet.node(node).is_some_and(|it| task.placement.permits(&it.name, &it.grant.labels)) {
            let node = fleet.node_name(node);
            return Err(format!("{id} is on {node}, which its placement does not permit"));
        }
        let Some(slot) = task.slot else { return Ok(node) };
        if node_with_data(fleet, observed, &task.service, slot)? != node {
            return Err(format!(
                "{id} is on {}, and the data of {}/{slot} is not",
                fleet.node_name(node),
                task.service
            ));
        }
        return Ok(node);
    }
    if let Some(slot) = task.slot {
        return node_with_data(fleet, observed, &task.service, slot);
    }
    let (room, need) = (Room::new(fleet, observed), task.run.reserve);
    let reserved = |space: &Space| {
        let contents = fleet.contents(space.node.id);
        contents.map(|contents| (contents.reserved, contents.tasks.len())).unwrap_or_default()
    };
    let spec = fleet.service(&task.service).map(|it| &*it.spec);
    let has_room = |space: &&Space| {
        space.node.lifecycle == Lifecycle::Ready
            && spec.is_none_or(|it| room.nat_obstacle(it, space.node.id).is_none())
            && observed.node(space.node.id).report().is_some()
            && space.fits(need)
            && need.fits_in(space.node.host.capacity - reserved(space).0)
    };
    let needs = Needs::of(&task.run, spec);
    let rule = Rule { placement: task.placement.clone(), needs };
    let best = room.candidates(&rule).filter(has_room).min_by_key(|space| {
        let new_ports = lacks_ports(fleet, task, space.node.id);
        let (resources, task_count) = reserved(space);
        (
            reloads_unplanned(fleet, task, space.node.id),
            new_ports,
            task_count,
            share(resources, space.node.host.capacity),
        )
    });
    let shortage =
        || spec.map_or_else(|| room.shortage(&rule, need), |it| room.shortage_for(it, &rule, need));
    best.map(|space| space.node.id).ok_or_else(|| shortage().to_string())
}

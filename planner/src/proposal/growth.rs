//! A plan that is short of room adds the fewest nodes that give it enough.

use std::collections::BTreeMap;

use shared::api::plan::{BlockerCode, Intent, NewNode, Plan};
use shared::base::ids::{GroupName, NodeId};
use shared::base::text::counted;
use shared::base::units::Now;
use shared::spec::group::GroupSpec;
use shared::spec::service::Count;
use shared::wire::Problem;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Lifecycle, RemovalPhase};

use super::{Inputs, Proposal, propose_within};
use crate::global_slots::cover_node;

/// For each group, in one plan.
const MAX_NEW_NODES: usize = 500;

type Counts = BTreeMap<GroupName, usize>;

/// How many nodes it may add; or why none, unless it is not meant to grow at all.
pub fn room_to_grow(
    fleet: &Fleet,
    observed: &Observed,
    name: &GroupName,
    spec: &GroupSpec,
) -> Result<usize, Option<String>> {
    let (Some(max), Some(view), group) = (spec.max, observed.groups.get(name), fleet.group(name))
    else {
        return Err(None);
    };
    let max = view
        .inventory
        .as_ref()
        .and_then(|inventory| inventory.max)
        .map_or(max, |most| most.min(max));
    // A detached node's replacement counts in its place.
    let is_counted = |id: NodeId| {
        let removal = fleet.upkeep(id).and_then(|upkeep| upkeep.removal.as_ref());
        removal.is_none_or(|removal| {
            !removal.is_detached || removal.phase == RemovalPhase::Reattaching
        })
    };
    let size = fleet
        .nodes_in(name)
        .filter(|node| node.lifecycle != Lifecycle::Leaving && is_counted(node.id))
        .count();
    let size = size + group.launch.as_ref().map_or(0, |launch| launch.preexisting.len());
    let why = if size >= max as usize {
        format!("is at its limit of {max} nodes")
    } else if group.launch.as_ref().is_some_and(|launch| launch.is_abandoned()) {
        "is still taking back hosts that did not join".into()
    } else if group.template.is_none() {
        "has never had a worker, so the size of a new one is not known".into()
    } else {
        return Ok(max as usize - size);
    };
    Err(Some(format!("group {name} {why}")))
}

fn is_short_of_room(plan: &Plan) -> bool {
    use BlockerCode::{NoDestination, NoEligibleNode, NoRoom, NoRoomToRollBack, NoRoomToSurge};
    plan.blockers.iter().any(|blocker| {
        matches!(
            blocker.code,
            NoDestination | NoEligibleNode | NoRoom | NoRoomToSurge | NoRoomToRollBack
        )
    })
}

/// Adds the stand-ins, each with its global services.
pub fn expect_nodes(
    fleet: &mut Fleet,
    observed: &Observed,
    counts: &Counts,
    now: Now,
) -> Vec<NewNode> {
    let mut added = Vec::new();
    for group in counts.iter().flat_map(|(group, count)| std::iter::repeat_n(group, *count)) {
        let Some(id) = fleet.expect_node(group, now) else { continue };
        cover_node(fleet, observed, id, now);
        added.extend(fleet.node(id).map(|node| NewNode {
            name: node.name.clone(),
            group: group.clone(),
            capacity: node.host.capacity,
        }));
    }
    added
}

/// Of groups that could each provide the room, the first by name does.
pub(crate) fn propose_growing(inputs: Inputs, intent: Intent) -> Result<Proposal, Problem> {
    let Inputs { fleet, observed, now, .. } = inputs;
    let mut within = propose_within(inputs, intent)?;
    // A global service asks for no node: it runs on those that there are.
    let mut global = within.drafts.services.iter().filter(|draft| draft.new.count == Count::Global);
    let blocks_global = global.any(|draft| {
        within.plan.blockers.iter().any(|blocker| blocker.target == draft.new.name().as_str())
    });
    if !is_short_of_room(&within.plan) || within.drafts.rules.never_adds_nodes || blocks_global {
        return Ok(within);
    }
    let (mut counts, mut notes) = (Counts::new(), Vec::new());
    for name in observed.groups.keys() {
        let spec = within.drafts.groups.get(name).unwrap_or(fleet.group_spec(name));
        match room_to_grow(fleet, observed, name, spec) {
            Ok(count) => drop(counts.insert(name.clone(), count.min(MAX_NEW_NODES))),
            Err(why) => notes.extend(why),
        }
    }
    if !counts.is_empty() {
        let mut trial = fleet.clone();
        trial.confirm();
        let mut attempt = |counts: &Counts| {
            let new_nodes = expect_nodes(&mut trial, observed, counts, now);
            let proposal =
                propose_within(Inputs { fleet: &trial, ..inputs }, within.plan.intent.clone());
            trial.undo();
            let mut proposal =
                proposal.ok().filter(|proposal| !is_short_of_room(&proposal.plan))?;
            (proposal.plan.new_nodes, proposal.drafts.growth) = (new_nodes, counts.clone());
            Some(proposal)
        };
        if let Some(mut best) = attempt(&counts) {
            for name in counts.keys().rev() {
                let mut too_few = 0..best.drafts.growth[name];
                while !too_few.is_empty() {
                    let (mut fewer, middle) =
                        (best.drafts.growth.clone(), too_few.start.midpoint(too_few.end));
                    fewer.insert(name.clone(), middle);
                    match attempt(&fewer) {
                        Some(proposal) => (best, too_few.end) = (proposal, middle),
                        None => too_few.start = middle + 1,
                    }
                }
            }
            return Ok(Proposal { plan: best.plan.sealed(), ..best });
        }
        notes.extend(counts.iter().map(|(name, count)| {
            format!(
                "group {name} can add only {}, which would not be enough",
                counted(*count, "more node")
            )
        }));
    }
    within.plan.warnings.extend(notes);
    Ok(Proposal { plan: within.plan.sealed(), ..within })
}

//! Drafts as a reviewer sees them: what is edited, and what starts and stops where.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::api::plan::{
    Action, ActionKind, Assignments, Change, ChangeKind, Edit, Move, Placed, StopLimit,
};
use shared::base::digest::Digest;
use shared::spec::template::quoted_words;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{Assignment, Service, Target};

use super::drafts::{Draft, Drafts, NodeDraft, Rules};
use super::edits;

/// Every service that the plan concerns, by name, with only the slots that run: before, and after.
pub fn as_they_run(
    fleet: &Fleet,
    observed: &Observed,
    drafts: &Drafts,
    moves: &[Move],
) -> Vec<Draft> {
    let staying: BTreeSet<_> = moves
        .iter()
        .filter(|moved| moved.to.is_none())
        .map(|staying| (&staying.service, staying.slot))
        .collect();
    let running = |service: &Service, is_dormant: &dyn Fn(&Assignment) -> bool| {
        let mut service = service.clone();
        service.slots.retain(|slot| !is_dormant(slot));
        service
    };
    let of = |draft: &Draft| {
        // No slot of a service that can move is ever dormant, and it may have thousands.
        if draft.new.can_move() && draft.old.as_ref().is_none_or(|old| old.can_move()) {
            return Draft { old: draft.old.clone(), new: draft.new.clone(), ..*draft };
        }
        let before =
            |old: &Arc<Service>| running(old, &|slot| observed.is_dormant(fleet, old, slot.node));
        let after = |slot: &Assignment| match drafts.admission_of(slot.node) {
            Some(admission) if !observed.node(slot.node).lost => {
                admission.stops(&draft.new) && !staying.contains(&(draft.new.name(), slot.slot))
            }
            _ => observed.is_dormant(fleet, &draft.new, slot.node),
        };
        Draft {
            old: draft.old.as_ref().map(before).map(Arc::new),
            new: running(&draft.new, &after),
            ..*draft
        }
    };
    let mut all: Vec<_> = drafts.services.iter().chain(&drafts.bystanders).map(of).collect();
    all.sort_by(|a, b| a.new.name().cmp(b.new.name()));
    all
}

pub fn of(fleet: &Fleet, drafts: &Drafts, running: &[Draft]) -> Vec<Change> {
    let (ahead, behind) = drafts.own_around_services();
    let services = running.iter().filter(|draft| draft.changes_anything());
    let mut changes = of_tables(fleet, drafts);
    changes.extend(ahead.map(|own| own.changes(fleet)).unwrap_or_default());
    changes.extend(drafts.nodes.iter().map(of_node));
    changes.extend(services.map(|draft| of_service(fleet, draft, drafts.rules)));
    changes.extend(behind.map(|own| own.changes(fleet)).unwrap_or_default());
    changes
}

pub fn update(target: Target, edits: Vec<Edit>) -> Change {
    Change {
        target: target.to_string(),
        kind: ChangeKind::Update,
        input_revision: Default::default(),
        result: None,
        edits,
        actions: Vec::new(),
        preludes: Vec::new(),
        project: None,
    }
}

fn of_tables(fleet: &Fleet, drafts: &Drafts) -> Vec<Change> {
    let settings = fleet.settings();
    let change = |target, input_revision, result, edits| Change {
        input_revision,
        result: Some(result),
        ..update(target, edits)
    };
    let fleet_table = drafts.fleet.as_ref().map(|spec| {
        let edits = edits::between(edits::of_fleet(&settings.fleet), edits::of_fleet(spec));
        change(Target::FleetTable, settings.fleet_revision, Digest::of_json(spec), edits)
    });
    let proxy_table = drafts.proxy.as_ref().map(|spec| {
        let edits = edits::between(edits::of_proxy(&settings.proxy), edits::of_proxy(spec));
        change(Target::ProxyTable, settings.proxy_revision, Digest::of_json(spec), edits)
    });
    let backup_table = drafts.backup.as_ref().map(|table| {
        let edits =
            edits::between(edits::of_backup(settings.backup_table()), edits::of_backup(table));
        let revision = settings.backup.as_ref().map(|(revision, _)| *revision).unwrap_or_default();
        change(Target::BackupTable, revision, Digest::of_json(table), edits)
    });
    let edge = drafts.edge.as_ref().map(|edge| {
        let edits = edits::between(Default::default(), edits::of_duty(&settings.proxy, edge.duty));
        change(
            Target::Edge(edge.name.clone()),
            settings.proxy_revision,
            Digest::of_json(&edge.duty),
            edits,
        )
    });
    let groups = drafts.groups.iter().map(|(name, spec)| {
        let edits = edits::between(edits::of_group(fleet.group_spec(name)), edits::of_group(spec));
        let revision = settings.groups.get(name).map(|(revision, _)| *revision).unwrap_or_default();
        change(Target::Group(name.clone()), revision, Digest::of_json(spec), edits)
    });
    let format = drafts.render_format.map(|format| {
        let [from, to] = [settings.render_format, format].map(|it| Some(it.number().to_string()));
        let edits = vec![Edit { key: "format of the configuration".into(), from, to }];
        change(Target::ProxyTable, settings.proxy_revision, Digest::of_json(&format), edits)
    });
    fleet_table
        .into_iter()
        .chain(proxy_table)
        .chain(format)
        .chain(backup_table)
        .chain(groups)
        .chain(edge)
        .collect()
}

/// Its `result` holds the node's id, so a plan never acts on another host of the same name.
fn of_node(NodeDraft { old, new, .. }: &NodeDraft) -> Change {
    let edits = new.as_ref().map(|new| edits::between(edits::of_node(old), edits::of_node(new)));
    Change {
        kind: if new.is_some() { ChangeKind::Update } else { ChangeKind::Remove },
        result: Some(Digest::of_json(&old.id)),
        ..update(Target::Node(old.name.clone()), edits.unwrap_or_default())
    }
}

fn of_service(fleet: &Fleet, draft: &Draft, rules: Rules) -> Change {
    let (new, redefines) = (&draft.new, draft.kind != ChangeKind::Move);
    let mut edits = Vec::new();
    if redefines {
        let before = draft
            .old
            .as_ref()
            .map(|old| edits::of_service(&old.spec, old.count))
            .unwrap_or_default();
        edits = edits::between(before, edits::of_service(&new.spec, new.count));
        edits.retain(|edit| draft.old.is_some() || edits::is_notable(edit));
        edits::hide_earlier_values(&mut edits, &new.spec);
    }
    let action = |(Assignment { slot, node }, kind)| Action {
        slot,
        kind,
        node: fleet.node_name(node),
        node_id: node,
    };
    Change {
        target: new.name().to_string(),
        kind: draft.kind,
        input_revision: draft.old.as_ref().map(|old| old.revision).unwrap_or_default(),
        result: (redefines && !new.leaving)
            .then(|| Digest::of_json(&(&new.project, &new.spec, new.count))),
        edits,
        preludes: preludes(fleet, draft, rules),
        actions: draft.steps().into_iter().map(action).collect(),
        project: fleet.unique_name(new.name()).project().filter(|_| new.name().project().is_none()),
    }
}

fn preludes(fleet: &Fleet, draft: &Draft, rules: Rules) -> Vec<String> {
    let spec = &draft.new.spec;
    let hook = spec.before_deploy.as_ref().filter(|_| draft.runs_hook(rules));
    let canary = spec.update.canary.filter(|_| draft.has_canary(fleet, rules)).map(|rule| {
        let end = rule.promote_after.map_or(
            format!("until `tidewall promote {}`", fleet.unique_name(&spec.name)),
            |time| format!("for {time}"),
        );
        format!(
            "give a canary {} of the traffic {end}; over {} errors roll it back",
            rule.traffic, rule.max_errors
        )
    });
    hook.map(|hook| {
        let times = if hook.each_slot == Some(true) { "for each slot" } else { "once" };
        format!("run {} {times}", quoted_words(&hook.command))
    })
    .into_iter()
    .chain(canary)
    .collect()
}

/// `None` unless the plan stops a replica of the service.
pub fn stop_limit(fleet: &Fleet, draft: &Draft) -> Option<StopLimit> {
    let old = draft.old.as_ref().filter(|_| draft.changes_anything())?;
    draft.steps().iter().any(|(_, kind)| *kind != ActionKind::Start).then(|| StopLimit {
        service: old.name().clone(),
        drain: fleet.is_proxied(old).then_some(draft.new.spec.drain),
        stop_grace: old.spec.run.stop_grace,
    })
}

pub fn assignments(fleet: &Fleet, draft: &Draft) -> Assignments {
    let placed = |slot: &Assignment| Placed { slot: slot.slot, node: fleet.node_name(slot.node) };
    let current: Vec<_> = draft.old_slots().iter().map(placed).collect();
    let proposed = draft.new.slots.iter().enumerate().map(|(at, slot)| {
        if draft.old_slots().get(at) == Some(slot) { current[at].clone() } else { placed(slot) }
    });
    Assignments { service: draft.new.name().clone(), proposed: proposed.collect(), current }
}

impl Draft {
    pub fn changes_anything(&self) -> bool {
        self.kind != ChangeKind::Move
            || self.old_slots() != self.new.slots
            || self.restarted_slot.is_some()
    }

    pub fn steps(&self) -> Vec<(Assignment, ActionKind)> {
        let (before, after) = (self.old_slots(), self.final_slots());
        let find =
            |slots: &[Assignment], slot| slots.binary_search_by_key(&slot, |it| it.slot).ok();
        let mut steps = Vec::new();
        for (at, slot) in after.iter().enumerate() {
            let in_place = before.get(at).filter(|old| old.slot == slot.slot).map(|_| at);
            match in_place.or_else(|| find(before, slot.slot)).map(|at| before[at]) {
                None => steps.push((*slot, ActionKind::Start)),
                Some(was)
                    if was != *slot
                        || self.replaces_replicas()
                        || self.restarted_slot == Some(slot.slot) =>
                {
                    steps.push((*slot, ActionKind::Replace))
                }
                Some(_) => {}
            }
        }
        let dropped = before.iter().enumerate().filter(|(at, old)| {
            after.get(*at).is_none_or(|new| new.slot != old.slot) && find(after, old.slot).is_none()
        });
        steps.extend(dropped.map(|(_, slot)| (*slot, ActionKind::Stop)));
        steps
    }
}

//! How much a service may use, where it may run, and how many of it there are.

use shared::base::units::Size;
use shared::fleet_file::FileError;

use super::draft::{NoteKind, TableDraft, key, number, text};
use crate::import::load::node::Node;

pub fn write(service: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
    let amounts = [
        ("deploy.resources.reservations.cpus", "cpu"),
        ("deploy.resources.reservations.memory", "memory"),
        ("mem_reservation", "memory"),
        ("deploy.resources.limits.cpus", "limits.cpu"),
        ("cpus", "limits.cpu"),
        ("deploy.resources.limits.memory", "limits.memory"),
        ("mem_limit", "limits.memory"),
        ("deploy.resources.limits.pids", "limits.pids"),
        ("pids_limit", "limits.pids"),
    ];
    for (from, to) in amounts {
        let Some(node) = service.at(from) else { continue };
        match (node.text()?, to.ends_with("memory")) {
            // To Docker these mean no limit.
            (amount, _) if amount.is_empty() || amount.parse::<f64>().is_ok_and(|it| it <= 0.0) => {
            }
            (bytes, true) if bytes.parse::<u64>().is_ok() => {
                draft.set(to, Size(bytes.parse().unwrap_or_default()).to_string(), node);
            }
            (amount, _) => draft.set(to, number(&amount), node),
        }
    }
    draft.drop_others(service, "deploy.resources.limits", &["cpus", "memory", "pids"]);
    draft.drop_others(service, "deploy.resources.reservations", &["cpus", "memory", "devices"]);
    for node in service.items_at("deploy.placement.constraints") {
        let rule = node.text()?;
        let sides = rule.split_once("==").map(|(left, right)| (left.trim(), right.trim()));
        match sides.map(|(left, right)| (left.strip_prefix("node.labels."), left, text(right))) {
            Some((Some(label), _, value)) => draft.set(key("placement.labels", label), value, node),
            Some((_, "node.hostname", name)) => draft.set("placement.nodes", name, node),
            _ => draft.note(NoteKind::Dropped, node, format_args!("the constraint `{rule}`")),
        }
    }
    draft.drop_others(service, "deploy.placement", &["constraints"]);
    draft.drop_others(
        service,
        "deploy",
        &["replicas", "mode", "resources", "placement", "labels", "restart_policy"],
    );
    Ok(())
}

pub fn count(service: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
    if service.text_at("deploy.mode")?.is_some_and(|mode| mode == "global") {
        draft.set("replicas", "global", service);
    } else if let Some(node) = service.at("deploy.replicas").or(service.get("scale")) {
        draft.set("replicas", number(&node.text()?), node);
    }
    Ok(())
}

//! The keys of a node or a volume, and the steps that a plan takes on a node.

use serde_json::json;
use shared::api::upkeep::Reason;
use shared::spec::edge::ProxySpec;
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::records::{Admission, Duty, Node, NodeUpkeep, Volume};

use super::keys::Keys;

pub fn of_node(node: &Node) -> Keys {
    let mut keys = Keys::default();
    keys.add(
        "state",
        match node.admission {
            Admission::Open => "open to new replicas",
            Admission::Cordoned | Admission::PersistentStopped => "cordoned",
            Admission::Emptied => "cordoned and drained",
        },
    );
    for (key, value) in &node.grant.labels {
        keys.add(format!("label {key}"), value);
    }
    keys
}

pub fn of_volume(fleet: &Fleet, volume: &Volume) -> Keys {
    let (mut keys, node) = (Keys::default(), fleet.node_name(volume.node));
    let what = match &volume.host_path {
        _ if fleet.node(volume.node).is_none() => {
            format!("its tie to {node}, which has been removed")
        }
        Some(path) => format!("its tie to {node}; the data in {path} stays"),
        None if let Some(old) = fleet.twin_of(volume) => {
            format!("its name; the data stays as {}", old.id)
        }
        None => format!("its data on {node}, for good"),
    };
    keys.add(what, "");
    keys
}

pub fn of_protection(protected: bool) -> Keys {
    let mut keys = Keys::default();
    keys.add("protected", protected);
    keys
}

/// The steps of a recycle or a reboot.
pub fn of_request(fleet: &Fleet, upkeep: &NodeUpkeep) -> Keys {
    let (mut keys, spec) = (Keys::default(), fleet.group_spec(&upkeep.group));
    let is_reboot = upkeep.request.is_some_and(|request| request.reason == Reason::Reboot);
    if !is_reboot {
        keys.add(
            format!(
                "have its provider replace it (surge {}, unavailable {})",
                spec.recycle.surge, spec.recycle.unavailable
            ),
            "",
        );
    }
    if fleet.node(upkeep.node).is_some_and(|node| node.has_role(NodeRole::Edge)) {
        keys.add("take its proxy out of service", "");
    }
    keys.add("drain it, by a plan that is made when its turn comes", "");
    if !is_reboot {
        let id = upkeep.instance.as_ref().map(|id| format!(", {id}")).unwrap_or_default();
        keys.add(format!("terminate its instance{id}"), "");
        return keys;
    }
    if !spec.reboot.command.is_empty() {
        keys.add(format!("run {}", json!(spec.reboot.command)), "");
    }
    keys.add("reboot it, wait until it is healthy, and put it back in service", "");
    keys
}

/// The steps that give an edge its `duty`.
pub fn of_duty(spec: &ProxySpec, duty: Duty) -> Keys {
    let mut keys = Keys::default();
    let (state, status, hook) = match duty {
        Duty::InService => ("in service", 200, &spec.after_return),
        Duty::OutOfService => ("out of service", 503, &spec.before_drain),
    };
    keys.add("state", state);
    if let Some(path) = &spec.ready_path {
        keys.add(format!("answer {status} on {path}"), "");
    }
    if !hook.is_empty() {
        keys.add(format!("run {}", json!(hook)), "");
    }
    if duty == Duty::OutOfService {
        keys.add(format!("wait until it has had no request for {}", spec.drain_quiet), "");
    }
    keys
}

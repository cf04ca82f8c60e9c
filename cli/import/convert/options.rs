//! The keys that a fleet file has under Compose's own names.

use shared::fleet_file::FileError;
use toml::Value;

use super::draft::{NoteKind, TableDraft, number, text};
use crate::import::load::node::{Content, Node};

#[rustfmt::skip]
pub const VALUES: [&str; 15] = [
    "user", "stop_signal", "working_dir", "hostname", "shm_size", "ulimits", "tmpfs", "sysctls", "cap_add", "cap_drop",
    "devices", "security_opt", "group_add", "extra_hosts", "dns",
];
pub const FLAGS: [&str; 5] = ["init", "read_only", "privileged", "tty", "stdin_open"];
pub const OTHERS: [&str; 5] = ["stop_grace_period", "gpus", "runtime", "pid", "network_mode"];

/// `None` if nothing is left of it.
fn value(node: &Node, scalar: fn(&str) -> Value) -> Result<Option<Value>, FileError> {
    Ok(match &node.value {
        Content::Null => None,
        // As of `${UID}:${GID}`, when neither is set.
        Content::Text(_) => {
            Some(node.text()?).filter(|it| !matches!(&**it, "" | ":")).map(|it| scalar(&it))
        }
        Content::List(items) => {
            let items = items.iter().filter_map(|it| value(it, scalar).transpose());
            Some(items.collect::<Result<Vec<_>, _>>()?).filter(|it| !it.is_empty()).map(Value::from)
        }
        Content::Map(entries) => {
            let mut table = toml::Table::new();
            for (key, node) in entries {
                table.extend(value(node, scalar)?.map(|value| (key.clone(), value)));
            }
            Some(table).filter(|it| !it.is_empty()).map(Value::from)
        }
    })
}

pub fn write(service: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
    for (from, to) in
        VALUES.map(|key| (key, key)).into_iter().chain([("stop_grace_period", "stop_grace")])
    {
        let Some(node) = service.get(from) else { continue };
        if let Some(value) = value(node, if from == "ulimits" { number } else { text })? {
            super::program::note_secrets(node.items(), &format!("`{to}`"), draft);
            draft.set(to, value, node);
        }
    }
    for key in FLAGS {
        if let Some(node) = service.get(key)
            && service.is_on(key)?
        {
            draft.set(key, true, node);
        }
    }
    for key in ["pid", "network_mode", "runtime"] {
        let Some(node) = service.get(key) else { continue };
        match (key, &*node.text()?) {
            ("pid" | "network_mode", "host") => draft.set(key, "host", node),
            (_, "") | ("network_mode", "bridge" | "default") | ("runtime", "runc" | "nvidia") => {}
            (_, other) => draft.note(NoteKind::Dropped, node, format_args!("`{key}: {other}`")),
        }
    }
    gpus(service, draft)
}

fn gpus(service: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
    let mut requests: Vec<_> = service.items_at("gpus").iter().collect();
    for device in service.items_at("deploy.resources.reservations.devices") {
        let is_nvidia = device.text_at("driver")?.is_some_and(|it| it == "nvidia");
        if is_nvidia || device.texts_at("capabilities")?.iter().any(|it| it == "gpu") {
            requests.push(device);
        } else {
            draft.note(NoteKind::Dropped, device, "a reserved device that is not a GPU");
        }
    }
    let mut all = Vec::new();
    for request in &requests {
        all.push(if request.is_map() { value(request, text)? } else { None });
    }
    match (requests.first(), all.into_iter().collect::<Option<Vec<_>>>()) {
        (Some(first), Some(all)) => draft.set("gpus", all, first),
        (Some(first), None) => draft.set("gpus", "all", first),
        (None, _) if service.text_at("runtime")?.is_some_and(|it| it == "nvidia") => {
            draft.set("gpus", "all", service)
        }
        (None, _) => {}
    }
    Ok(())
}

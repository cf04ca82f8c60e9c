//! Notes on all that no other part of the import reads, so that nothing goes unmentioned.

use shared::base::text::joined;
use shared::fleet_file::FileError;

use super::draft::{Note, NoteKind, TableDraft};
use super::options;
use super::service::Service;
use crate::import::load::Project;

#[rustfmt::skip]
const READ_KEYS: [&str; 27] = [
    "image", "build", "pull_policy", "platform", "command", "entrypoint", "healthcheck", "environment", "env_file", "ports",
    "expose", "labels", "depends_on", "links", "volumes", "volumes_from", "secrets", "configs", "deploy", "scale",
    "cpus", "mem_limit", "mem_reservation", "pids_limit", "container_name", "networks", "profiles",
];
/// These are about Compose's own commands.
const NEEDLESS_KEYS: [&str; 2] = ["develop", "attach"];
#[rustfmt::skip]
const READ_SECTIONS: [&str; 8] =
    ["services", "version", "name", "include", "volumes", "networks", "secrets", "configs"];

pub fn of_project(compose: &Project) -> Result<Vec<Note>, FileError> {
    let mut notes = Vec::new();
    for (key, node) in compose.root.entries() {
        if !READ_SECTIONS.contains(&&**key) && !key.starts_with("x-") {
            notes.push(Note::new(NoteKind::Dropped, None, &node.position, format_args!("`{key}`")));
        }
    }
    for (name, node) in compose.root.entries_at("networks") {
        let is_external =
            node.get("external").is_some() && !matches!(node.flag_at("external"), Ok(Some(false)));
        let what = match node.text_at("driver")? {
            Some(driver) if !["bridge", "overlay"].contains(&&*driver) => {
                format!("its driver {driver}")
            }
            _ if is_external => {
                "what else is on it. Name another project's service in `uses`".into()
            }
            _ if node.is_on("internal")? => {
                "`internal`. Its services can reach the internet".into()
            }
            _ => continue,
        };
        notes.push(Note::new(
            NoteKind::Dropped,
            None,
            &node.position,
            format_args!("of the network {name}, {what}"),
        ));
    }
    if let Some(first) = compose.left_empty.values().next() {
        let message = format!(
            "left empty, since neither .env nor --var has them: {}",
            joined(compose.left_empty.keys(), ", ")
        );
        notes.push(Note::new(NoteKind::Changed, None, first, message));
    }
    for (name, node) in &compose.switched_off {
        let message = format!(
            "the service {name}, which needs --profile {}",
            joined(node.texts_at("profiles")?, " or ")
        );
        notes.push(Note::new(NoteKind::Dropped, Some(name), &node.position, message));
    }
    Ok(notes)
}

pub fn of_service(service: &Service, draft: &mut TableDraft) -> Result<(), FileError> {
    let read =
        [&READ_KEYS[..], &NEEDLESS_KEYS, &options::VALUES, &options::FLAGS, &options::OTHERS]
            .concat();
    for (key, node) in service.node.entries().iter().filter(|(_, node)| !node.is_null()) {
        match &**key {
            "restart" if service.is_job || !["no", "false"].contains(&&*node.text()?) => {}
            "restart" => draft.note(
                NoteKind::Changed,
                node,
                "`restart`: a replica that ends is always started again",
            ),
            "logging" => draft.note(
                NoteKind::Changed,
                node,
                "`logging`: its output is read with `tidewall logs`",
            ),
            _ if read.contains(&&**key) || key.starts_with("x-") => {}
            _ => draft.note(NoteKind::Dropped, node, format_args!("`{key}`")),
        }
    }
    for (name, network) in service.node.entries_at("networks") {
        for (key, node) in network.entries().iter().filter(|(key, _)| key != "aliases") {
            draft.note(
                NoteKind::Dropped,
                node,
                format_args!("`networks.{name}.{key}`: a service is reached by its name"),
            );
        }
    }
    for node in service.node.items_at("volumes_from") {
        if node.text()?.starts_with("container:") {
            draft.note(
                NoteKind::Dropped,
                node,
                "the volumes of a container that is not a service here",
            );
        }
    }
    Ok(())
}

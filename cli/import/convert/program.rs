//! What a service runs, and how it is checked.

use shared::fleet_file::FileError;

use super::draft::{NoteKind, TableDraft, key, text};
use super::image::HealthCheck;
use super::service::Service;
use crate::import::load::node::{Content, Node};
use crate::import::load::variables::{Place, holes, words};

enum Check {
    Off,
    OfImage,
    Command(Vec<String>),
}

pub struct Program {
    pub entrypoint: Option<Vec<String>>,
    command: Option<Vec<String>>,
    check: Check,
}

fn command(node: &Node) -> Result<Vec<String>, FileError> {
    match &node.value {
        Content::List(items) => items.iter().map(Node::text).collect(),
        _ => words(&node.text()?).map_err(|why| node.error(why)),
    }
}

fn check(node: &Node) -> Result<Check, FileError> {
    let words = node.texts_at("test")?;
    Ok(match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        _ if node.is_on("disable")? => Check::Off,
        ["NONE", ..] => Check::Off,
        [] => Check::OfImage,
        ["CMD", ..] => Check::Command(words[1..].into()),
        ["CMD-SHELL", script, ..] | [script] => {
            Check::Command(["/bin/sh", "-c", script].map(String::from).into())
        }
        _ => return Err(node.error("`test` must begin with CMD, CMD-SHELL or NONE")),
    })
}

/// For values that go where a secret cannot.
pub fn note_secrets(written: &[Node], place: &str, draft: &mut TableDraft) {
    for node in written {
        node.children().for_each(|it| note_secrets(std::slice::from_ref(it), place, draft));
        let (text, variables) = (node.filled(Place::Environment), &node.position.source.variables);
        for name in holes(&text.unwrap_or_default()).filter(|it| variables.values.contains_key(*it))
        {
            let message = format!(
                "the value of {name} is written into {place}, where a secret cannot go. Have the program read a variable"
            );
            draft.note(NoteKind::ToDo, node, message);
        }
    }
}

fn list(words: &[String]) -> Vec<toml::Value> {
    words.iter().map(|word| text(word)).collect()
}

impl Program {
    pub fn read(service: &Node) -> Result<Self, FileError> {
        Ok(Self {
            entrypoint: service.get("entrypoint").map(command).transpose()?,
            command: service.get("command").map(command).transpose()?,
            check: service.get("healthcheck").map_or(Ok(Check::OfImage), check)?,
        })
    }

    /// Of both the entry point and the command.
    pub fn words(&self) -> Vec<String> {
        self.entrypoint.iter().chain(&self.command).flatten().cloned().collect()
    }

    pub fn check_words(&self) -> &[String] {
        if let Check::Command(words) = &self.check { words } else { &[] }
    }

    pub fn has_image_check(&self) -> bool {
        matches!(self.check, Check::OfImage)
    }

    pub fn write(&self, service: &Node, draft: &mut TableDraft) {
        for (key, words) in [("entrypoint", &self.entrypoint), ("command", &self.command)] {
            let (Some(node), Some(words)) = (service.get(key), words) else { continue };
            note_secrets(node.items(), "a command", draft);
            if key == "entrypoint" || !words.is_empty() {
                draft.set(key, list(words), node);
            } else if self.entrypoint.is_none() {
                draft.note(NoteKind::Dropped, node, "an empty `command`; the image's own applies");
            }
        }
    }

    pub fn write_health(
        &self,
        service: &Service,
        listens: bool,
        draft: &mut TableDraft,
    ) -> Result<(), FileError> {
        let node = service.node.get("healthcheck").unwrap_or(service.node);
        let is_unheard_of = service.image.health_check == HealthCheck::Unknown
            && service.node.get("healthcheck").is_none();
        match &self.check {
            Check::Off => return Ok(()),
            Check::OfImage if service.image.health_check == HealthCheck::None => return Ok(()),
            // The image's check is for the server that it no longer runs. Compose lets such a
            // container be unhealthy for ever, and here it would never be ready.
            Check::OfImage if !listens && !service.runs_image_program() => return Ok(()),
            // No request and no other service waits for such a worker, which seldom has a check.
            Check::OfImage if !listens && is_unheard_of => return Ok(()),
            Check::OfImage => draft.set("health.image", true, node),
            Check::Command(words) => {
                note_secrets(node.items_at("test"), "a command", draft);
                draft.set("health.command", list(words), node);
            }
        }
        for name in ["interval", "timeout"] {
            if let Some(time) = service.node.text_at(&format!("healthcheck.{name}"))? {
                draft.set(key("health", name), text(&time), node);
            }
        }
        // One that starts is checked until `update.deadline`, and one that fails until `restart_after`.
        let known =
            ["test", "interval", "timeout", "retries", "disable", "start_period", "start_interval"];
        draft.drop_others(service.node, "healthcheck", &known);
        Ok(())
    }
}

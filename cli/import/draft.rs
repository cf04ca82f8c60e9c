//! One table of the fleet file as it is put together, with the notes on what did not carry over.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use serde::Serialize;
use shared::base::text::printable;
use toml::Value;

use super::variables::MARK;
use super::yaml::YamlNode;

/// Of one table, and of its notes. Each key may have to be checked by itself.
pub const MAX_KEYS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NoteKind {
    Dropped,
    Changed,
    ToDo,
}

#[derive(Debug, Clone, Serialize)]
pub struct Note {
    pub kind: NoteKind,
    /// As the Compose file names it.
    pub service: Option<String>,
    pub line: usize,
    pub message: String,
}

impl Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            NoteKind::Dropped => "Not carried over",
            NoteKind::Changed => "Changed",
            NoteKind::ToDo => "To do",
        };
        write!(f, "{kind}: {}", printable(&self.message))
    }
}

pub struct DraftEntry {
    /// As TOML, such as `env.MODE`.
    pub key: String,
    pub value: Value,
    /// Where it came from.
    pub line: usize,
}

#[derive(Default)]
pub struct TableDraft {
    /// As the Compose file names it.
    pub origin: String,
    /// Such as `service.web`.
    pub table: String,
    pub entries: Vec<DraftEntry>,
    pub notes: Vec<Note>,
    /// The services that it uses, each with the port that it called, if that is known.
    pub calls: BTreeMap<String, Option<u16>>,
    /// Those whose address was found in its settings.
    pub addressed: BTreeSet<String>,
    /// Something that is not carried over may have kept strangers from its routes.
    pub is_guarded: bool,
}

/// As a fleet file has it, where `${` would begin a variable.
pub fn text(text: &str) -> Value {
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace("${", "$${"),
        _ => format!("${{{part}}}"),
    };
    text.split(MARK).enumerate().map(part).collect::<String>().into()
}

pub fn table<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Table(entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
}

/// `name` within the table `outer`.
pub fn key(outer: &str, name: &str) -> String {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    if !name.is_empty() && name.chars().all(is_bare) {
        format!("{outer}.{name}")
    } else {
        format!("{outer}.{}", serde_json::Value::from(name))
    }
}

/// The nearest that Tidewall takes as the name of a service, a volume or a project.
pub fn name(text: &str) -> String {
    let plain =
        |c: char| if c.is_ascii_alphanumeric() || c == '_' { c.to_ascii_lowercase() } else { '-' };
    let name: String = text.chars().map(plain).collect();
    let name: String = name.trim_matches(['-', '_']).chars().take(60).collect();
    if name.is_empty() { "default".into() } else { name }
}

impl TableDraft {
    /// The first value for a key stands.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>, from: &YamlNode) {
        let key = key.into();
        if !self.is_overfull() && !self.has(&key) {
            self.entries.push(DraftEntry { key, value: value.into(), line: from.line });
        }
    }

    pub fn is_overfull(&self) -> bool {
        self.entries.len().max(self.notes.len()) > MAX_KEYS
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key)
    }

    pub fn note(&mut self, kind: NoteKind, about: &YamlNode, message: impl Display) {
        self.note_line(kind, about.line, message);
    }

    pub fn note_line(&mut self, kind: NoteKind, line: usize, message: impl Display) {
        let (service, message) = (Some(self.origin.clone()), message.to_string());
        if !self.is_overfull() && !self.notes.iter().any(|note| note.message == message) {
            self.notes.push(Note { kind, service, line, message });
        }
    }

    /// Notes every key of the map at `path` but those that are `known`.
    pub fn drop_others(&mut self, service: &YamlNode, path: &str, known: &[&str]) {
        let entries = service.at(path).map_or(&[][..], YamlNode::entries);
        for (key, node) in entries.iter().filter(|(key, _)| !known.contains(&&**key)) {
            self.note(NoteKind::Dropped, node, format_args!("`{path}.{key}`"));
        }
    }

    pub fn to_toml(&self) -> String {
        let lines = self.entries.iter().map(|entry| format!("{} = {}\n", entry.key, entry.value));
        format!("[{}]\n{}", self.table, lines.collect::<String>())
    }
}

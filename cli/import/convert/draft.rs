//! One table of the fleet file as it is put together, with the notes on what did not carry over.

use std::fmt::{self, Display};
use std::path::PathBuf;

use serde::Serialize;
use shared::base::text::printable;
use toml::Value;

use super::Target;
use crate::import::load::node::Node;
use crate::import::load::source::Position;
use crate::import::load::variables::MARK;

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
    pub file: String,
    pub line: usize,
    pub message: String,
}

impl Note {
    pub fn new(
        kind: NoteKind,
        service: Option<&str>,
        at: &Position,
        message: impl Display,
    ) -> Self {
        let (file, line) = (at.source.file.to_string_lossy().into(), at.line);
        Self { kind, service: service.map(String::from), file, line, message: message.to_string() }
    }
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
    pub from: Position,
}

#[derive(Default)]
pub struct TableDraft {
    /// As the Compose file names it.
    pub origin: String,
    /// Such as `service.web`.
    pub table: String,
    pub entries: Vec<DraftEntry>,
    pub notes: Vec<Note>,
    pub project: String,
    /// What the Compose file had inline and a fleet file must name: each file's path, and its text.
    pub attachments: Vec<(String, String)>,
}

/// As a fleet file has it, where `${` would begin a variable.
pub fn text(text: &str) -> Value {
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace("${", "$${"),
        _ => format!("${{{part}}}"),
    };
    text.split(MARK).enumerate().map(part).collect::<String>().into()
}

pub fn number(amount: &str) -> Value {
    let fraction = || amount.parse::<f64>().map_or_else(|_| text(amount), Value::from);
    amount.parse::<i64>().map_or_else(|_| fraction(), Value::from)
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
    // A letter with an accent is one character, however it is encoded.
    let is_accent = |c: &char| ('\u{300}'..='\u{36f}').contains(c);
    let followers = text.chars().skip(1).map(Some).chain([None]);
    let letters =
        text.chars().zip(followers).filter(|(_, next)| !next.as_ref().is_some_and(is_accent));
    let name: String = letters.map(|(c, _)| plain(c)).collect();
    let name: String = name.trim_start_matches(['-', '_']).chars().take(60).collect();
    let name = name.trim_end_matches(['-', '_']).to_owned();
    if name.is_empty() { "default".into() } else { name }
}

impl TableDraft {
    /// The first value for a key stands.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>, from: &Node) {
        let key = key.into();
        if !self.is_overfull() && self.get(&key).is_none() {
            self.entries.push(DraftEntry { key, value: value.into(), from: from.position.clone() });
        }
    }

    pub fn is_overfull(&self) -> bool {
        self.entries.len().max(self.notes.len()) > MAX_KEYS
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub fn remove(&mut self, key: &str) {
        self.entries.retain(|entry| entry.key != key);
    }

    /// Onto the list at `key`.
    pub fn push(&mut self, key: &str, item: impl Into<Value>, from: &Node) {
        self.set(key, Value::Array(Vec::new()), from);
        let (item, entry) = (item.into(), self.entries.iter_mut().find(|entry| entry.key == key));
        if let Some(list) =
            entry.and_then(|it| it.value.as_array_mut()).filter(|it| !it.contains(&item))
        {
            list.push(item);
        }
    }

    /// Returns where that file will be.
    pub fn attach(&mut self, out: &Target, wish: &str, text: String) -> PathBuf {
        let (stem, number) = (&out.stem, self.attachments.len() + 1);
        let path = format!("{stem}.files/{}.{number}.{}", name(&self.origin), name(wish));
        self.attachments.push((path.clone(), text));
        out.dir.join(path)
    }

    pub fn secret_command(&self, arguments: &str) -> String {
        format!("`tidewall secret set {arguments} --project {}`", self.project)
    }

    pub fn note(&mut self, kind: NoteKind, about: &Node, message: impl Display) {
        self.note_at(kind, &about.position, message);
    }

    pub fn note_at(&mut self, kind: NoteKind, at: &Position, message: impl Display) {
        let note = Note::new(kind, Some(&self.origin), at, message);
        if !self.is_overfull() && !self.notes.iter().any(|it| it.message == note.message) {
            self.notes.push(note);
        }
    }

    /// Notes every key of the map at `path` but those that are `known`.
    pub fn drop_others(&mut self, service: &Node, path: &str, known: &[&str]) {
        let entries = service.entries_at(path);
        for (key, node) in
            entries.iter().filter(|(key, _)| !known.contains(&&**key) && !key.starts_with("x-"))
        {
            self.note(NoteKind::Dropped, node, format_args!("`{path}.{key}`"));
        }
    }

    pub fn to_toml(&self) -> String {
        let lines = self.entries.iter().map(|entry| format!("{} = {}\n", entry.key, entry.value));
        format!("[{}]\n{}", self.table, lines.collect::<String>())
    }
}

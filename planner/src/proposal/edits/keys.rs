//! A list of keys with their values, and the edits between two such lists.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use shared::api::plan::Edit;
use shared::base::digest::Digest;
use shared::base::units::Period;
use shared::spec::traffic::Snippet;

/// For one target. The digest of its new definition covers the rest.
const MAX_EDITS: usize = 200;

/// A value is empty where the key says it all, as for one route of several.
#[derive(Default)]
pub struct Keys(Vec<(String, String)>);

impl Keys {
    pub(super) fn add(&mut self, key: impl Into<String>, value: impl ToString) {
        self.0.push((key.into(), value.to_string()));
    }

    pub(super) fn add_some(&mut self, key: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.add(key, value);
        }
    }

    /// A line for each item, so that a plan shows those that come and go.
    pub(super) fn add_each(&mut self, key: &str, items: impl IntoIterator<Item: Display>) {
        for item in items {
            self.add(format!("{key} {item}"), "");
        }
    }

    /// The file says `false` for never.
    pub(super) fn add_or_never(&mut self, key: &str, time: Option<Period>) {
        self.add(key, time.map_or("false".into(), |time| time.to_string()));
    }

    /// A key that is at its default is left out, as it would be in the file.
    pub(super) fn add_unless<T: PartialEq + ToString>(&mut self, key: &str, value: T, default: T) {
        if value != default {
            self.add(key, value);
        }
    }

    /// Line by line, so that a plan shows the lines that change. The digest tells of a reordering.
    pub(super) fn add_snippet(&mut self, key: &str, snippet: &Snippet) {
        self.add(key, Digest::of(snippet.as_str()).short());
        for line in snippet.as_str().lines().map(str::trim).filter(|line| !line.is_empty()) {
            self.add(format!("{key} | {line}"), "");
        }
    }
}

pub fn between(before: Keys, after: Keys) -> Vec<Edit> {
    let mut before: BTreeMap<_, _> = before.0.into_iter().collect();
    let (mut edits, mut seen) = (Vec::new(), BTreeSet::new());
    for (key, value) in after.0.into_iter().filter(|(key, _)| seen.insert(key.clone())) {
        let (from, to) = (before.remove(&key), Some(value));
        if from != to {
            edits.push(Edit { key, from, to });
        }
    }
    edits.extend(before.into_iter().map(|(key, from)| Edit { key, from: Some(from), to: None }));
    if edits.len() > MAX_EDITS {
        let more = edits.split_off(MAX_EDITS).len();
        edits.push(Edit { key: format!("and {more} more"), from: None, to: Some(String::new()) });
    }
    edits
}

//! A map file that every service has entries in. An edit copies its text once, and visits no other entry.

use std::collections::BTreeMap;
use std::sync::Arc;

use shared::base::proxy_text::Token;
use shared::haproxy::render::File;

#[derive(Debug, Clone)]
pub struct MapPart {
    /// A line for each entry, in order of key.
    written: File,
    /// Since then. `None` removes a written entry.
    edits: Arc<BTreeMap<Token, Option<Token>>>,
}

impl Default for MapPart {
    fn default() -> Self {
        Self { written: File::new(""), edits: Arc::default() }
    }
}

/// The lines before the key's place, its value if it has one, and the lines after it. Tokens are
/// ASCII without blanks, so any offset is a character's.
fn split_at_key<'a>(text: &'a str, key: &Token) -> (&'a str, Option<&'a str>, &'a str) {
    let (mut low, mut high) = (0, text.len());
    while low < high {
        let middle = low.midpoint(high);
        let start = text[..middle].rfind('\n').map_or(0, |at| at + 1);
        let end = text[middle..].find('\n').map_or(text.len(), |at| middle + at + 1);
        let (found, value) = text[start..end].trim_end().split_once(' ').unwrap_or_default();
        match found.cmp(key.as_str()) {
            std::cmp::Ordering::Less => low = end,
            std::cmp::Ordering::Greater => high = start,
            std::cmp::Ordering::Equal => return (&text[..start], Some(value), &text[end..]),
        }
    }
    (&text[..low], None, &text[low..])
}

impl MapPart {
    /// Replaces one service's entries.
    pub fn swap(&mut self, old: &[(Token, Token)], new: &[(Token, Token)]) {
        if old == new {
            return;
        }
        let edits = Arc::make_mut(&mut self.edits);
        for (key, value) in old {
            let (_, written, _) = split_at_key(self.written.text(), key);
            let present = edits.get(key).map_or(written, |edit| edit.as_ref().map(Token::as_str));
            // Another service may have taken the key over already.
            if present == Some(value.as_str()) {
                match written {
                    Some(_) => edits.insert(key.clone(), None),
                    None => edits.remove(key),
                };
            }
        }
        edits.extend(new.iter().map(|(key, value)| (key.clone(), Some(value.clone()))));
    }

    pub fn file(&mut self) -> File {
        self.write(File::new)
    }

    pub fn sketch(&mut self) -> File {
        self.write(File::sketched_map)
    }

    fn write(&mut self, file_of: fn(String) -> File) -> File {
        if !self.edits.is_empty() {
            let mut rest: &str = self.written.text();
            let mut text = String::with_capacity(rest.len() + 128);
            for (key, value) in std::mem::take(&mut self.edits).iter() {
                let (before, _, after) = split_at_key(rest, key);
                text.push_str(before);
                text.extend(value.iter().flat_map(|it| [key.as_str(), " ", it.as_str(), "\n"]));
                rest = after;
            }
            self.written = file_of(text + rest);
        }
        self.written.clone()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::proxy::render::token;

    #[test]
    fn any_edits_give_the_file_of_a_plain_map() {
        let mut rng = SmallRng::seed_from_u64(1);
        let (mut part, mut plain) = (MapPart::default(), BTreeMap::new());
        for _ in 0..5000 {
            // Some keys are the start of others.
            let [old, new] = [12, 3].map(|most| {
                let entry =
                    |_| [30, 2].map(|end| token(rng.random_range(0..end).to_string())).into();
                (0..most).map(entry).collect::<Vec<(Token, Token)>>()
            });
            plain.retain(|key: &Token, value: &mut Token| {
                !old.contains(&(key.clone(), value.clone()))
            });
            plain.extend(new.clone());
            part.swap(&old, &new);
            if rng.random_bool(0.3) {
                let text: String =
                    plain.iter().map(|(key, value)| format!("{key} {value}\n")).collect();
                assert_eq!(**part.file().text(), text);
            }
        }
    }
}

//! Compact JSON with the keys of every object in order, written without building a tree.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::io::{self, Write};
use std::ops::Range;

use serde::Serialize;
use serde_json::ser::Formatter;
use serde_transcode::Transcoder;

pub fn to_vec(value: &impl Serialize) -> Vec<u8> {
    without(value, &[])
}

/// Leaves those keys out of the outermost object.
pub fn without(value: &impl Serialize, left_out: &[&str]) -> Vec<u8> {
    write(value, left_out).expect("our types have string keys")
}

/// The same for JSON from outside.
pub fn of_text(json: &str, left_out: &[&str]) -> serde_json::Result<Vec<u8>> {
    write(&Transcoder::new(&mut serde_json::Deserializer::from_str(json)), left_out)
}

fn write(value: &impl Serialize, left_out: &[&str]) -> serde_json::Result<Vec<u8>> {
    let text = Text::default();
    let sorter = Sorter {
        text: &text,
        left_out,
        keys_at: Vec::new(),
        objects: Vec::new(),
        entries: Vec::new(),
        scratch: Vec::new(),
    };
    let mut serializer = serde_json::Serializer::with_formatter(&text, sorter);
    value.serialize(&mut serializer)?;
    Ok(text.0.into_inner())
}

/// Shared, since a formatter is not otherwise given what has been written.
#[derive(Default)]
struct Text(std::cell::RefCell<Vec<u8>>);

impl Write for &Text {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.borrow_mut().extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Sorter<'a> {
    text: &'a Text,
    left_out: &'a [&'a str],
    /// Where the key of each entry of each open object is, with its quotes.
    keys_at: Vec<Range<usize>>,
    /// For each open object, how many of those came before it.
    objects: Vec<usize>,
    /// Each as its key, and where it ends.
    entries: Vec<(Range<usize>, usize)>,
    scratch: Vec<u8>,
}

fn unescaped(key: &[u8]) -> Cow<'_, [u8]> {
    let decoded =
        key.contains(&b'\\').then(|| serde_json::from_slice::<String>(key).ok()).flatten();
    decoded.map_or(Cow::Borrowed(&key[1..key.len() - 1]), |key| Cow::Owned(key.into_bytes()))
}

/// Of two keys in their quotes. Most differ before their first escape, if they have any.
fn order(a: &[u8], b: &[u8]) -> Ordering {
    match a[1..].iter().zip(&b[1..]).find(|(a, b)| a != b || **a == b'\\') {
        Some((a, b)) if ![a, b].into_iter().any(|byte| matches!(byte, b'\\' | b'"')) => a.cmp(b),
        _ => unescaped(a).cmp(&unescaped(b)),
    }
}

impl Formatter for Sorter<'_> {
    fn begin_object<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.objects.push(self.keys_at.len());
        writer.write_all(b"{")
    }

    fn begin_object_key<W: ?Sized + Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        if !first {
            writer.write_all(b",")?;
        }
        let at = self.text.0.borrow().len();
        self.keys_at.push(at..at);
        Ok(())
    }

    fn end_object_key<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
        if let Some(key) = self.keys_at.last_mut() {
            key.end = self.text.0.borrow().len();
        }
        Ok(())
    }

    fn end_object<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
        let (first, mut text) = (self.objects.pop().unwrap_or(0), self.text.0.borrow_mut());
        let keys = &self.keys_at[first..];
        let is_outermost = self.objects.is_empty() && !keys.is_empty();
        if is_outermost
            || !keys.is_sorted_by(|a, b| order(&text[a.clone()], &text[b.clone()]).is_le())
        {
            let (start, ends) =
                (keys[0].start, keys[1..].iter().map(|next| next.start - 1).chain([text.len()]));
            self.entries.splice(.., keys.iter().cloned().zip(ends));
            self.entries
                .sort_unstable_by(|(a, _), (b, _)| order(&text[a.clone()], &text[b.clone()]));
            if is_outermost {
                self.entries.retain(|(key, _)| {
                    self.left_out
                        .iter()
                        .all(|name| name.as_bytes() != &*unescaped(&text[key.clone()]))
                });
            }
            self.scratch.clear();
            for (key, end) in &self.entries {
                self.scratch.extend_from_slice(&text[key.start..*end]);
                self.scratch.push(b',');
            }
            self.scratch.pop();
            text.truncate(start);
            text.extend_from_slice(&self.scratch);
        }
        self.keys_at.truncate(first);
        text.push(b'}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_writes_what_a_sorted_tree_would() {
        #[derive(Serialize)]
        struct Unsorted {
            z: Vec<Unsorted>,
            a_b: HashMap<&'static str, f64>,
            a: Option<&'static str>,
        }
        let keys = ["a", "a b", "a!", "\"", "#", "\n", "é", "", "\\", "]"];
        let leaf = |a| Unsorted {
            z: Vec::new(),
            a_b: keys.into_iter().map(|key| (key, 0.5)).collect(),
            a,
        };
        let value =
            Unsorted { z: vec![leaf(None), leaf(Some("},\""))], a_b: HashMap::new(), a: None };
        let mut tree = serde_json::to_value(&value).unwrap();
        tree.sort_all_objects();
        assert_eq!(String::from_utf8(to_vec(&value)).unwrap(), tree.to_string());
        let as_saved = serde_json::to_string_pretty(&value).unwrap().replace('é', "\\u00e9");
        assert_eq!(of_text(&as_saved, &[]).unwrap(), to_vec(&value));
    }
}

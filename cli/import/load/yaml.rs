//! YAML as a tree that knows its lines, with aliases and merge keys resolved. Every scalar stays
//! text, so `1.10` and `22:22` mean what they say.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use shared::base::text::quoted;
use shared::fleet_file::FileError;
use yaml_rust2::parser::{Event, Parser, Tag};
use yaml_rust2::scanner::{Scanner, TScalarStyle};

use super::node::{Content, MergeTag, NODE_BYTES, Node};
use super::source::{Position, Source};

const MAX_DEPTH: usize = 32;
/// Each takes a pass over the file.
const MAX_CONTINUATIONS: usize = 200;
/// With every alias written out.
pub const MAX_EXPANDED_BYTES: usize = 16 << 20;

struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    source: Rc<Source>,
    /// Each with its expanded size.
    anchors: BTreeMap<usize, (Node, usize)>,
    size: usize,
}

/// The file's documents, but for empty ones.
pub fn read(text: &str, source: Rc<Source>) -> Result<Vec<Node>, FileError> {
    documents(&indent_continuations(text), source).map_err(|mut error| {
        let mut so_far = text.lines().zip(1..).take(error.line.unwrap_or(0));
        if let Some((_, line)) = so_far.find(|(line, _)| line.contains('\u{a0}')) {
            error
                .message
                .push_str(&format!(" (line {line} has a no-break space; use a plain one)"));
        }
        error
    })
}

fn documents(text: &str, source: Rc<Source>) -> Result<Vec<Node>, FileError> {
    let parser = Parser::new_from_str(text);
    let mut reader = Reader { parser, source, anchors: BTreeMap::new(), size: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.next()?.0 {
            Event::StreamEnd => return Ok(documents),
            Event::DocumentStart => documents.extend(reader.node(0)?.filter(|it| !it.is_null())),
            _ => {}
        }
    }
}

/// YAML wants the further lines of a `[…]`, a `{…}` or a quoted text indented beyond its key, and
/// Compose does not. Indenting such a line changes no value.
fn indent_continuations(text: &str) -> String {
    let mut lines: Vec<_> = text.split('\n').map(String::from).collect();
    let deepest = lines.iter().map(|it| it.len() - it.trim_start_matches([' ', '-']).len()).max();
    let (padding, mut padded) = (" ".repeat(deepest.unwrap_or(0).min(200) + 1), 0);
    for _ in 0..MAX_CONTINUATIONS {
        let text = lines.join("\n");
        let mut scanner = Scanner::new(text.chars());
        scanner.by_ref().for_each(drop);
        let is_too_shallow =
            scanner.get_error().is_some_and(|it| it.info().starts_with("invalid indentation"));
        let number = scanner.mark().line();
        match lines.get_mut(number.saturating_sub(1)).filter(|_| is_too_shallow && number > padded)
        {
            Some(line) => line.insert_str(0, &padding),
            None if scanner.get_error().is_none() => return text,
            None => break,
        }
        padded = number;
    }
    // The first fault is the true one, as of a quote that is never closed.
    text.into()
}

fn merge_tag(tag: Option<Tag>) -> Option<MergeTag> {
    match tag.filter(|tag| tag.handle == "!")?.suffix.as_str() {
        "reset" => Some(MergeTag::Reset),
        "override" => Some(MergeTag::Override),
        _ => None,
    }
}

impl Reader<'_> {
    fn next(&mut self) -> Result<(Event, Position), FileError> {
        let at = |line| Position { source: self.source.clone(), line };
        match self.parser.next_token() {
            Ok((event, marker)) => Ok((event, at(marker.line()))),
            Err(error) => {
                Err(at(error.marker().line())
                    .error(format_args!("not valid YAML: {}", error.info())))
            }
        }
    }

    /// `None` at the end of a list or a map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, FileError> {
        let ((event, position), size_before) = (self.next()?, self.size);
        let refuse = |message: &str| Err(position.error(message));
        let too_deep = || refuse(&format!("it is nested deeper than the limit of {MAX_DEPTH}"));
        if depth > MAX_DEPTH {
            return too_deep();
        } else if self.size > MAX_EXPANDED_BYTES {
            return refuse("with its aliases written out, the file is over the limit of 16MiB");
        }
        self.size += NODE_BYTES;
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => match self.anchors.get(&anchor) {
                Some((node, _)) if depth + node.depth() > MAX_DEPTH => return too_deep(),
                Some((node, size)) => {
                    self.size += size;
                    return Ok(Some(node.clone()));
                }
                None => return refuse("this alias is within its own anchor"),
            },
            Event::Scalar(text, ..) if text.contains('\0') => {
                return refuse("this holds a NUL character");
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.size += text.len();
                let is_null = style == TScalarStyle::Plain
                    && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                (if is_null { Content::Null } else { Content::Text(text) }, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Content::List(items.collect::<Result<_, _>>()?), anchor, tag)
            }
            Event::MappingStart(anchor, tag) => (self.map(depth + 1)?, anchor, tag),
            _ => return Ok(None),
        };
        let tag = merge_tag(tag);
        let value = if tag == Some(MergeTag::Reset) { Content::Null } else { value };
        let node = Node { position, value, tag };
        if anchor > 0 {
            self.anchors.insert(anchor, (node.clone(), self.size - size_before));
        }
        Ok(Some(node))
    }

    /// A map's own keys win over merged ones, and an earlier merge over a later.
    fn map(&mut self, depth: usize) -> Result<Content, FileError> {
        let (mut entries, mut merged, mut names) = (Vec::new(), Vec::new(), BTreeSet::new());
        while let Some(key) = self.node(depth)? {
            let Node { value, tag, .. } = self.node(depth)?.unwrap_or(key.with(Content::Null));
            match (key.raw()?, value) {
                ("<<", Content::Map(more)) => merged.extend(more),
                ("<<", Content::List(maps)) if maps.iter().all(Node::is_map) => {
                    merged.extend(maps.iter().flat_map(Node::entries).cloned());
                }
                ("<<", _) => return Err(key.error("`<<` takes a map, or a list of maps")),
                (name, _) if !names.insert(name.to_owned()) => {
                    return Err(key.error(format_args!("the key {} is here twice", quoted(name))));
                }
                (name, value) => entries.push((name.to_owned(), Node { tag, ..key.with(value) })),
            }
        }
        entries.extend(merged.into_iter().filter(|(name, _)| names.insert(name.clone())));
        Ok(Content::Map(entries))
    }
}

//! YAML as a tree that knows its lines, with aliases and merge keys resolved. Every scalar stays
//! text, so `1.10` and `22:22` mean what they say.

use std::collections::BTreeMap;

use shared::base::text::quoted;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

const MAX_DEPTH: usize = 32;
/// With every alias written out, and each value counted as at least `NODE_BYTES`.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const NODE_BYTES: usize = 64;

#[derive(Debug)]
pub struct LineError {
    pub line: usize,
    pub message: String,
}

#[derive(Debug, Clone)]
pub struct YamlNode {
    pub line: usize,
    pub value: YamlValue,
}

#[derive(Debug, Clone)]
pub enum YamlValue {
    Null,
    Text(String),
    List(Vec<YamlNode>),
    Map(Vec<(String, YamlNode)>),
}

impl YamlNode {
    pub fn error(&self, message: impl std::fmt::Display) -> LineError {
        LineError { line: self.line, message: message.to_string() }
    }

    pub fn entries(&self) -> &[(String, Self)] {
        if let YamlValue::Map(entries) = &self.value { entries } else { &[] }
    }

    /// A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let found = self.entries().iter().find(|(name, _)| name == key);
        found.map(|(_, node)| node).filter(|node| !matches!(node.value, YamlValue::Null))
    }

    /// Such as `deploy.resources.limits`.
    pub fn at(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, key| node.get(key))
    }

    /// Of a list, or a lone value, at that path.
    pub fn items_at(&self, path: &str) -> &[Self] {
        self.at(path).map_or(&[], |node| match &node.value {
            YamlValue::List(items) => items,
            _ => std::slice::from_ref(node),
        })
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, YamlValue::Map(_))
    }

    pub fn raw(&self) -> Result<&str, LineError> {
        match &self.value {
            YamlValue::Text(text) => Ok(text),
            _ => Err(self.error("expected a single value here")),
        }
    }

    /// Of a map, or of a list of `NAME=value` and `NAME`, at that path.
    pub fn pairs_at(&self, path: &str) -> Result<Vec<(String, Self)>, LineError> {
        let pair = |item: &Self| {
            let text = item.raw()?;
            let (name, value) = match text.split_once('=') {
                Some((name, value)) => (name, YamlValue::Text(value.into())),
                None => (text, YamlValue::Null),
            };
            Ok((name.to_owned(), Self { line: item.line, value }))
        };
        match self.at(path) {
            Some(map) if map.is_map() => Ok(map.entries().to_vec()),
            _ => self.items_at(path).iter().map(pair).collect(),
        }
    }

    fn depth(&self) -> usize {
        1 + match &self.value {
            YamlValue::List(items) => items.iter().map(Self::depth).max().unwrap_or(0),
            _ => self.entries().iter().map(|(_, node)| node.depth()).max().unwrap_or(0),
        }
    }
}

struct Loader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// Each with its expanded size.
    anchors: BTreeMap<usize, (YamlNode, usize)>,
    size: usize,
}

pub fn load(text: &str) -> Result<YamlNode, LineError> {
    let mut loader =
        Loader { parser: Parser::new_from_str(text), anchors: BTreeMap::new(), size: 0 };
    let mut document = None;
    loop {
        match loader.next()? {
            (Event::StreamEnd, line) => {
                return Ok(document.unwrap_or(YamlNode { line, value: YamlValue::Null }));
            }
            (Event::DocumentStart, line) => match loader.node(0)? {
                None | Some(YamlNode { value: YamlValue::Null, .. }) => {}
                Some(_) if document.is_some() => {
                    return Err(LineError {
                        line,
                        message: "a second document begins here".into(),
                    });
                }
                first => document = first,
            },
            _ => {}
        }
    }
}

impl Loader<'_> {
    fn next(&mut self) -> Result<(Event, usize), LineError> {
        let next = self.parser.next_token().map(|(event, at)| (event, at.line()));
        next.map_err(|error| LineError {
            line: error.marker().line(),
            message: format!("not valid YAML: {}", error.info()),
        })
    }

    /// `None` at the end of a list or a map.
    fn node(&mut self, depth: usize) -> Result<Option<YamlNode>, LineError> {
        let ((event, line), size_before) = (self.next()?, self.size);
        let refuse = |message: String| Err(LineError { line, message });
        let too_deep = || refuse(format!("it is nested deeper than the limit of {MAX_DEPTH}"));
        if depth > MAX_DEPTH {
            return too_deep();
        } else if self.size > MAX_EXPANDED_BYTES {
            return refuse(
                "with its aliases written out, the file is over the limit of 16MiB".into(),
            );
        }
        self.size += NODE_BYTES;
        let (value, anchor) = match event {
            Event::Alias(anchor) => match self.anchors.get(&anchor) {
                Some((node, _)) if depth + node.depth() > MAX_DEPTH => return too_deep(),
                Some((node, size)) => {
                    self.size += size;
                    return Ok(Some(node.clone()));
                }
                None => return refuse("this alias is within its own anchor".into()),
            },
            Event::Scalar(text, ..) if text.contains('\0') => {
                return refuse("this holds a NUL character".into());
            }
            Event::Scalar(text, style, anchor, _) => {
                self.size += text.len();
                let is_null = style == TScalarStyle::Plain
                    && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                (if is_null { YamlValue::Null } else { YamlValue::Text(text) }, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (YamlValue::List(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            _ => return Ok(None),
        };
        let node = YamlNode { line, value };
        if anchor > 0 {
            self.anchors.insert(anchor, (node.clone(), self.size - size_before));
        }
        Ok(Some(node))
    }

    /// A map's own keys win over merged ones, and an earlier merge over a later.
    fn map(&mut self, depth: usize) -> Result<YamlValue, LineError> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut names = std::collections::BTreeSet::new();
        while let Some(key) = self.node(depth)? {
            let value = self.node(depth)?.map_or(YamlValue::Null, |node| node.value);
            match (key.raw()?, value) {
                ("<<", YamlValue::Map(more)) => merged.extend(more),
                ("<<", YamlValue::List(maps)) if maps.iter().all(YamlNode::is_map) => {
                    merged.extend(maps.iter().flat_map(YamlNode::entries).cloned());
                }
                ("<<", _) => return Err(key.error("`<<` takes a map, or a list of maps")),
                (name, _) if !names.insert(name.to_owned()) => {
                    return Err(key.error(format_args!("the key {} is here twice", quoted(name))));
                }
                (name, value) => {
                    entries.push((name.to_owned(), YamlNode { line: key.line, value }))
                }
            }
        }
        entries.extend(merged.into_iter().filter(|(name, _)| names.insert(name.clone())));
        Ok(YamlValue::Map(entries))
    }
}

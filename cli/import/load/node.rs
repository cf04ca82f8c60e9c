//! A value of a Compose file. Its variables are filled in only when it is read, since what
//! becomes of a password depends on where it stands.

use std::path::PathBuf;

use shared::fleet_file::FileError;

use super::source::{Position, plain, with_home};
use super::variables::Place;

#[derive(Clone)]
pub struct Node {
    pub position: Position,
    pub value: Content,
    pub tag: Option<MergeTag>,
}

#[derive(Clone)]
pub enum Content {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum MergeTag {
    Reset,
    Override,
}

impl Node {
    pub fn error(&self, message: impl std::fmt::Display) -> FileError {
        self.position.error(message)
    }

    /// Another value at the same place.
    pub fn with(&self, value: Content) -> Self {
        Self { position: self.position.clone(), value, tag: None }
    }

    pub fn entries(&self) -> &[(String, Self)] {
        if let Content::Map(entries) = &self.value { entries } else { &[] }
    }

    pub fn entries_at(&self, path: &str) -> &[(String, Self)] {
        self.at(path).map_or(&[], Self::entries)
    }

    /// A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let found = self.entries().iter().find(|(name, _)| name == key);
        found.map(|(_, node)| node).filter(|node| !node.is_null())
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        let Content::Map(entries) = &mut self.value else { return None };
        entries.iter_mut().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Such as `deploy.resources.limits`.
    pub fn at(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, key| node.get(key))
    }

    /// Of a list, or a lone value.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Content::Null => &[],
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn items_at(&self, path: &str) -> &[Self] {
        self.at(path).map_or(&[], Self::items)
    }

    pub fn children(&self) -> impl Iterator<Item = &Self> {
        let items = if let Content::List(items) = &self.value { &items[..] } else { &[] };
        items.iter().chain(self.entries().iter().map(|(_, node)| node))
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Content::Map(_))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Content::Null)
    }

    pub fn raw(&self) -> Result<&str, FileError> {
        match &self.value {
            Content::Text(text) => Ok(text),
            _ => Err(self.error("expected a single value here")),
        }
    }

    pub fn filled(&self, place: Place) -> Result<String, FileError> {
        self.position.source.variables.fill(self.raw()?, place).map_err(|why| self.error(why))
    }

    pub fn text(&self) -> Result<String, FileError> {
        self.filled(Place::Elsewhere)
    }

    /// An empty one counts as absent, as after `${UNSET}`.
    pub fn text_at(&self, path: &str) -> Result<Option<String>, FileError> {
        Ok(self.at(path).map(Self::text).transpose()?.filter(|text| !text.is_empty()))
    }

    pub fn texts_at(&self, path: &str) -> Result<Vec<String>, FileError> {
        self.items_at(path).iter().map(Self::text).collect()
    }

    pub fn flag_at(&self, path: &str) -> Result<Option<bool>, FileError> {
        let is_on = |text: String| ["true", "yes", "y", "on"].contains(&&*text.to_lowercase());
        Ok(self.text_at(path)?.map(is_on))
    }

    pub fn is_on(&self, path: &str) -> Result<bool, FileError> {
        Ok(self.flag_at(path)? == Some(true))
    }

    /// A path that this value holds.
    pub fn resolve(&self, path: &str) -> PathBuf {
        plain(&self.position.source.dir.join(with_home(&path.replace('\\', "/"))))
    }

    pub fn path(&self) -> Result<PathBuf, FileError> {
        Ok(self.resolve(&self.filled(Place::Path)?))
    }

    /// Each value counts as at least `NODE_BYTES`.
    pub fn size(&self) -> usize {
        let own = if let Content::Text(text) = &self.value { text.len() } else { 0 };
        NODE_BYTES + own + self.children().map(Self::size).sum::<usize>()
    }

    pub fn depth(&self) -> usize {
        1 + self.children().map(Self::depth).max().unwrap_or(0)
    }
}

pub const NODE_BYTES: usize = 64;

//! Secrets, and the files that a replica is given.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::service::Artifact;
use crate::base::ids::ProjectName;
use crate::base::ids::SecretVersion;
use crate::base::text::{Invalid, checked_text};
use crate::base::units::Size;
use crate::{invalid, serde_as_text};

pub const MAX_SECRET_SIZE: Size = Size(64 << 10);
pub const MAX_SECRETS: usize = 5000;
pub const MAX_FILES: usize = 64;
/// Of the text that one service's definition holds for its files.
pub const MAX_FILES_SIZE: Size = Size(256 << 10);

checked_text!(
    /// `NAME`, or `PROJECT/NAME` for a project's own.
    SecretName,
    |text| {
        let (project, name) = text.split_once('/').map_or((None, text), |(a, b)| (Some(a), b));
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
        if name.len() <= 128
            && name.starts_with(char::is_alphanumeric)
            && name.bytes().all(plain)
            && project.is_none_or(|it| it.parse::<ProjectName>().is_ok())
        {
            return Ok(text.to_owned());
        }
        // It is not repeated, since it may be a value that was typed in the wrong place.
        Err(invalid!(
            "a secret's name is up to 128 of A-Z, a-z, 0-9 and \"-_.\", starting with a letter or digit"
        ))
    }
);

impl SecretName {
    /// Without any project.
    #[must_use]
    pub fn bare(&self) -> Self {
        self.0.split_once('/').map_or_else(|| self.clone(), |(_, bare)| Self(bare.into()))
    }

    /// The one that it spells out.
    pub fn project(&self) -> Option<ProjectName> {
        self.0.split_once('/')?.0.parse().ok()
    }

    #[must_use]
    pub fn within(&self, project: &ProjectName) -> Self {
        Self(format!("{project}/{}", self.bare()).into())
    }

    /// This one if `other` is its namesake, and else `other`.
    #[must_use]
    pub fn in_place_of(&self, other: &Self) -> Self {
        if other.bare() == self.bare() { self } else { other }.clone()
    }

    /// As `tidewall secret` takes it.
    pub fn arguments(&self) -> String {
        self.project().map_or(self.to_string(), |it| format!("{} --project {it}", self.bare()))
    }
}

/// Bytes that no log or error shows. Hex in JSON.
#[derive(Clone, PartialEq, Eq)]
pub struct Opaque(pub Arc<[u8]>);

impl fmt::Debug for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

impl Serialize for Opaque {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(&self.0))
    }
}

impl std::str::FromStr for Opaque {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        hex::decode(text).map(|bytes| Self(bytes.into())).map_err(|_| invalid!("it is not hex"))
    }
}

serde_as_text!(from Opaque, "Bytes, in hex.");

impl Opaque {
    /// As a variable's value: without the line end that `echo` and editors add.
    pub fn as_text(&self) -> Option<&str> {
        let text = str::from_utf8(&self.0).ok().filter(|text| !text.contains('\0'))?;
        Some(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text))
    }
}

/// Part of a variable's value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EnvPiece {
    Text(Arc<str>),
    Secret(SecretName),
    SecretInUrl(SecretName),
    /// The sender turns it into text.
    Sealed(Opaque),
}

/// A file's content.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    Text(Arc<str>),
    Secret(SecretName),
    /// Only a container has these.
    Shipped(ShippedFile),
}

impl Piece {
    pub fn shipped(&self) -> Option<&ShippedFile> {
        match self {
            Self::Shipped(file) => Some(file),
            Self::Text(_) | Self::Secret(_) => None,
        }
    }

    pub fn is_folder(&self) -> bool {
        self.shipped().is_some_and(|it| it.kind == FileKind::Folder)
    }
}

/// A folder, or a file that is not plain text. It travels as an artifact does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ShippedFile {
    /// A tar file of the folder's content, or of the one entry [`Self::ENTRY`].
    pub archive: Artifact,
    pub kind: FileKind,
    /// The replica may change its own copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub writable: bool,
}

impl ShippedFile {
    pub const ENTRY: &str = "file";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ShippedFileKind")]
pub enum FileKind {
    File,
    Folder,
}

/// A secret on its way to a node. The planner names the version; only the sender adds the value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Delivery {
    #[serde(default)]
    pub version: SecretVersion,
    pub value: Option<Opaque>,
}

/// By its name, or by being a URL with a password.
pub fn is_secret(name: &str, value: &str) -> bool {
    let user = value.split_once("://").and_then(|(_, rest)| Some(rest.rsplit_once('@')?.0));
    !value.is_empty() && (looks_secret(name) || user.is_some_and(|it| it.contains(':')))
}

pub fn looks_secret(name: &str) -> bool {
    let name = name.to_uppercase();
    let is_telling = |word: &str| {
        ["PASS", "PWD", "KEY", "APIKEY", "SALT"].contains(&word)
            || ["PASSWORD", "PASSWD", "SECRET", "TOKEN"].iter().any(|end| word.ends_with(end))
    };
    name.split('_').any(is_telling) && !name.ends_with("_FILE")
}

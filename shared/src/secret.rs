//! Secrets, and the files that a replica is given.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::{ProjectName, SecretVersion, ServiceName};
use crate::text::{Invalid, checked_text, quoted};
use crate::units::{Size, Timestamp};
use crate::{invalid, serde_as_text};

pub const MAX_SECRET_SIZE: Size = Size(64 << 10);
pub const MAX_SECRETS: usize = 5000;
pub const MAX_FILES: usize = 64;
/// Of one service's files together.
pub const MAX_FILES_SIZE: Size = Size(256 << 10);

checked_text!(SecretName, |text| {
    let plain = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
    if text.len() <= 128 && text.starts_with(char::is_alphanumeric) && text.bytes().all(plain) {
        return Ok(text.to_owned());
    }
    // It is not repeated, since it may be a value that was typed in the wrong place.
    Err(invalid!(
        "a secret's name is up to 128 of A-Z, a-z, 0-9 and \"-_.\", starting with a letter or digit"
    ))
});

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

/// Part of a variable's value, or a file's content.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    Text(Arc<str>),
    Secret(SecretName),
}

/// A secret on its way to a node. The planner names the version; only the sender adds the value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Delivery {
    #[serde(default)]
    pub version: SecretVersion,
    pub value: Option<Opaque>,
}

/// The body of `PUT /v1/secrets/{name}`. No service gets the value until a plan says so.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretUpload {
    pub value: Opaque,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StagedSecret {
    pub version: SecretVersion,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretStatus {
    pub name: SecretName,
    pub project: Option<ProjectName>,
    pub version: SecretVersion,
    pub set_at: Timestamp,
    pub services: Vec<ServiceName>,
}

/// The `NAME=value` lines of an environment file. Values are text: nothing in them is expanded.
pub fn read_env_file(text: &str) -> Result<Vec<(String, String)>, Invalid> {
    let (mut entries, mut lines) = (Vec::new(), text.lines().zip(1..));
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) = (line.strip_prefix("export ").unwrap_or(line).split_once('='))
            .ok_or_else(|| invalid!("line {number} is not NAME=value"))?;
        let (name, trimmed) = (name.trim(), value.trim_start());
        let value = match trimmed.chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let rest = lines.by_ref().map(|(line, _)| line);
                unquote(quote, std::iter::once(&trimmed[1..]).chain(rest))
                    .map_err(|why| invalid!("line {number}: the value of {} {why}", quoted(name)))?
            }
            _ => value.split(" #").next().unwrap_or_default().trim().to_owned(),
        };
        entries.push((name.to_owned(), value));
    }
    Ok(entries)
}

/// Reads on until the closing quote. Only double quotes know escapes.
fn unquote<'a>(quote: char, lines: impl Iterator<Item = &'a str>) -> Result<String, &'static str> {
    let mut value = String::new();
    for line in lines {
        let mut rest = line.chars();
        while let Some(next) = rest.next() {
            match next {
                _ if next == quote => {
                    let after = rest.as_str().trim();
                    let is_end = after.is_empty() || after.starts_with('#');
                    return is_end.then_some(value).ok_or("goes on after its closing quote");
                }
                '\\' if quote == '"' => match rest.next() {
                    Some('n') => value.push('\n'),
                    Some('t') => value.push('\t'),
                    Some('r') => value.push('\r'),
                    Some(plain @ ('"' | '\\' | '$')) => value.push(plain),
                    other => value.extend(['\\'].into_iter().chain(other)),
                },
                _ => value.push(next),
            }
        }
        value.push('\n');
    }
    Err("has no closing quote")
}

#[cfg(test)]
mod tests {
    use super::read_env_file;

    #[test]
    fn environment_files_are_read_as_people_write_them() {
        let text = "# note\n\nA=1\nexport B = two words # note\nC=\"x\\n#y\" # note\nD='${A}\\n'\n\
                    E=\nF=a=b#c\nG=\"one\ntwo\"\n";
        let values: Vec<_> = read_env_file(text).unwrap().into_iter().map(|(_, v)| v).collect();
        assert_eq!(values, ["1", "two words", "x\n#y", "${A}\\n", "", "a=b#c", "one\ntwo"]);
        let error = |text| read_env_file(text).unwrap_err().0;
        assert_eq!(error("A=1\nhunter2"), "line 2 is not NAME=value");
        assert_eq!(error("A=\"open"), "line 1: the value of \"A\" has no closing quote");
    }
}

//! Words, file names and map entries that are safe to give to HAProxy.

use super::text::{checked_text, quoted};
use crate::invalid;

checked_text!(
    /// One word for HAProxy's socket or configuration. What could end it early is refused.
    Token,
    |text| {
        let safe = |b: u8| b.is_ascii_graphic() && !b";<>\\\"'#".contains(&b);
        if (1..=1024).contains(&text.len()) && text.bytes().all(safe) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not safe to send to HAProxy", quoted(text)))
        }
    }
);

checked_text!(
    /// A file in a render. Renders are flat folders, so this is one path component.
    FileName,
    |text| {
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
        if (1..=200).contains(&text.len()) && text.bytes().all(plain) && !text.starts_with('.') {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not a valid name for a proxy file", quoted(text)))
        }
    }
);

/// The link, in HAProxy's working folder, to the render in force.
pub const CURRENT: &str = "current";

pub const ROUTES_MAP: &str = "routes.map";

/// Tells HAProxy's own health checks what to request.
pub const CHECKS_MAP: &str = "checks.map";

pub const TRUSTED_MAP: &str = "trusted.map";

/// Says whether this one edge is in service.
pub const EDGE_MAP: &str = "edge.map";

/// The answers to ACME challenges, by path.
pub const ACME_MAP: &str = "acme.map";

/// Says whose requests wait. Its name leaves `queue` to the operator's own maps.
pub const QUEUE_MAP: &str = "tidewall-queue.map";

pub const BUILT_IN_MAPS: [&str; 6] =
    [ROUTES_MAP, CHECKS_MAP, TRUSTED_MAP, EDGE_MAP, ACME_MAP, QUEUE_MAP];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Config,
    /// The record of what a configuration file of the same stem holds.
    Structure,
    Map,
    Certificate,
    CaFile,
    CrtList,
    Other,
}

impl FileName {
    pub fn kind(&self) -> FileKind {
        match self.0.rsplit_once('.').map(|(_, extension)| extension) {
            Some("cfg") => FileKind::Config,
            Some("json") => FileKind::Structure,
            Some("map") => FileKind::Map,
            Some("pem") => FileKind::Certificate,
            Some("ca") => FileKind::CaFile,
            Some("crtlist") => FileKind::CrtList,
            _ => FileKind::Other,
        }
    }

    pub fn is_operators_map(&self) -> bool {
        self.kind() == FileKind::Map && !BUILT_IN_MAPS.contains(&self.as_str())
    }

    /// The name by which HAProxy knows the file.
    pub fn path(&self) -> String {
        format!("{CURRENT}/{self}")
    }

    pub fn from_path(path: &str) -> Option<Self> {
        path.strip_prefix(CURRENT)?.strip_prefix('/')?.parse().ok()
    }
}

pub type MapEntry<'a> = (&'a str, &'a str);

pub fn map_entries(text: &str) -> impl Iterator<Item = MapEntry<'_>> {
    const BLANK: [char; 2] = [' ', '\t'];
    let lines = text.lines().map(|line| line.trim_matches(BLANK));
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
        line.split_once(BLANK).map_or((line, ""), |(key, value)| (key, value.trim_matches(BLANK)))
    })
}

//! A render: the whole file set of one proxy, and the record of what those files say.
//!
//! The record travels as JSON files beside the configuration, so a render can be rebuilt from its
//! files alone and nothing ever parses HAProxy configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::digest::{Digest, Hasher};
use crate::base::ids::Slot;
use crate::base::proxy_text::{EDGE_MAP, FileKind, FileName, Token, map_entries};
use crate::base::text::Invalid;
use crate::base::units::Period;
use crate::invalid;
use crate::spec::edge::Snippets;
use crate::spec::service::{Artifact, MAX_REPLICAS};
use crate::spec::traffic::Snippet;

/// Backends are spread over this many files, so that a small change writes little.
pub const SHARDS: usize = 32;
/// Sorts before the shards, which is the order in which HAProxy reads a folder.
pub const CORE_STEM: &str = "00-main";

/// A fleet's renders keep their format through an upgrade, until a plan reloads its proxies.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RenderFormat {
    V1,
    /// After an upgrade that was rolled back: format 1, with the sockets that the workers of that
    /// upgrade still forward to.
    V1Receiving,
    /// Old workers forward, and servers have ids and last resorts.
    #[default]
    V2,
}

impl RenderFormat {
    pub fn number(self) -> u32 {
        if self >= Self::V2 { 2 } else { 1 }
    }

    /// That of a record which names none.
    pub fn unnamed() -> Self {
        Self::V1
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct File {
    digest: Digest,
    size: usize,
    text: Arc<str>,
}

impl File {
    pub fn new(text: impl Into<Arc<str>>) -> Self {
        let text = text.into();
        Self { digest: Digest::of(&*text), size: text.len(), text }
    }

    /// A file whose content is not at hand. It can be compared, but no agent would take it.
    pub fn stand_in(content: Artifact) -> Self {
        Self { digest: content.digest, size: content.size.0 as usize, text: "".into() }
    }

    /// Saves hashing a large map. It differs from every real one, so a comparison reads its lines.
    pub fn sketched_map(text: String) -> Self {
        Self {
            digest: Digest::of("no map ends without a newline"),
            size: text.len(),
            text: text.into(),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn text(&self) -> &Arc<str> {
        &self.text
    }
}

/// Files may hold private keys.
impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.digest.fmt(f)
    }
}

pub type Files = BTreeMap<FileName, File>;

/// Everything in the configuration but the backends of services.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Core {
    pub format: u32,
    /// In order, each with the digest of its text.
    pub sections: Vec<(String, Digest)>,
    /// Named `defaults` sections that backends inherit from.
    pub profiles: BTreeMap<Token, Digest>,
    pub binds: BTreeSet<SocketAddr>,
    /// Maps in which the first match wins, so that their order is part of their meaning.
    pub ordered_maps: BTreeSet<FileName>,
    #[serde(default)]
    pub snippets: Snippets,
    /// The profile for a service that is added by hand.
    pub plain_profile: Option<Token>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Http,
    Tcp,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "http",
            Self::Tcp => "tcp",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Backend {
    pub profile: Token,
    pub mode: Mode,
    /// The operator's own lines. A backend that has any cannot be created at run time.
    pub snippet: Option<Snippet>,
    /// Its profile sets a cookie, with the backend's name as the key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sticky: bool,
    pub servers: BTreeMap<Token, Server>,
}

impl Backend {
    /// Whether the two differ in their servers at most.
    pub fn same_shape(&self, other: &Self) -> bool {
        (&self.profile, self.mode, &self.snippet) == (&other.profile, other.mode, &other.snippet)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Server {
    /// HAProxy's hashes and stick tables go by it, so it is the same on every proxy and in every worker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<u32>,
    pub address: SocketAddr,
    pub weight: u16,
    pub enabled: bool,
    /// Further keywords and their arguments, the same in the file and on `add server`.
    pub options: Arc<[Token]>,
}

impl Server {
    pub fn is_last_resort(&self) -> bool {
        self.has_option("backup")
    }

    /// Where it is checked, if that is not at its own port.
    pub fn check_port(&self) -> Option<u16> {
        self.options.iter().skip_while(|word| word.as_str() != "port").nth(1)?.as_str().parse().ok()
    }

    pub fn has_option(&self, keyword: &str) -> bool {
        self.options.iter().any(|word| word.as_str() == keyword)
    }
}

/// Added to a server's id, it gives that of its last resort.
pub const LAST_RESORT_ID: u32 = 1 << 30;

/// A replica's id has its slot in the low bits, so only replicas of one slot can have the same.
pub fn server_id(name: &str, slot: Option<Slot>) -> u32 {
    const SLOT_BITS: u32 = 14;
    const FIRST_WITHOUT_SLOT: u32 = MAX_REPLICAS + 1;
    let digest = Digest::of(name);
    let word = |at: usize| {
        u32::from(u16::from_be_bytes([digest.as_bytes()[at], digest.as_bytes()[at + 1]]))
    };
    let low = match slot {
        Some(slot) => slot.0 % FIRST_WITHOUT_SLOT,
        None => FIRST_WITHOUT_SLOT + word(2) % ((1 << SLOT_BITS) - FIRST_WITHOUT_SLOT),
    };
    word(0).max(1) << SLOT_BITS | low
}

/// What follows the server's name, in the file and on `add server`, apart from `disabled`.
impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} weight {}", self.address, self.weight)?;
        if let Some(id) = self.id {
            write!(f, " id {id}")?;
        }
        self.options.iter().try_for_each(|word| write!(f, " {word}"))
    }
}

pub type Shard = BTreeMap<Token, Arc<Backend>>;

pub fn shard_of(backend: &str) -> usize {
    usize::from(Digest::of(backend).as_bytes()[0]) % SHARDS
}

pub fn shard_stem(index: usize) -> String {
    format!("backends-{index:02}")
}

/// Written from the record alone, so the two cannot disagree.
pub fn shard_text(shard: &Shard) -> String {
    let mut text = String::new();
    for (name, backend) in shard {
        let _ = writeln!(text, "backend {name} from {}", backend.profile);
        text.push_str(&lines(backend.snippet.as_ref()));
        for (name, server) in &backend.servers {
            let state = if server.enabled { "" } else { " disabled" };
            let _ = writeln!(text, "  server {name} {server}{state}");
        }
        text.push('\n');
    }
    text
}

/// A snippet as whole lines.
pub fn lines(snippet: Option<&Snippet>) -> String {
    let text = snippet.map_or("", Snippet::as_str);
    format!("{text}{}", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" })
}

#[derive(Debug, Clone)]
pub struct Render {
    id: Digest,
    files: Files,
    core: Arc<Core>,
    shards: [Arc<Shard>; SHARDS],
}

impl Render {
    pub fn new(files: Files, core: Arc<Core>, shards: [Arc<Shard>; SHARDS]) -> Self {
        let mut id = Hasher::default();
        for (name, file) in &files {
            id.update(name.as_str());
            id.update([0]);
            id.update(file.digest.as_bytes());
        }
        Self { id: id.finish(), files, core, shards }
    }

    /// Reads the structure back, taking from `known` the parts whose files are the same.
    pub fn from_files(files: Files, known: Option<&Self>) -> Result<Self, Invalid> {
        fn record<T: serde::de::DeserializeOwned>(
            name: &str,
            files: &Files,
            known: Option<(&Files, &Arc<T>)>,
        ) -> Result<Option<Arc<T>>, Invalid> {
            let Some(file) = files.get(name) else { return Ok(None) };
            match known {
                Some((known, part)) if known.get(name).map(File::digest) == Some(file.digest) => {
                    Ok(Some(part.clone()))
                }
                _ => serde_json::from_str(&file.text).map_err(|error| invalid!("{name}: {error}")),
            }
        }

        let name = format!("{CORE_STEM}.json");
        let core = record(&name, &files, known.map(|known| (&known.files, &known.core)))?
            .ok_or_else(|| invalid!("the render has no {name}"))?;
        let mut shards: [Arc<Shard>; SHARDS] = Default::default();
        for (index, shard) in shards.iter_mut().enumerate() {
            let name = format!("{}.json", shard_stem(index));
            let known = known.map(|known| (&known.files, &known.shards[index]));
            *shard = record(&name, &files, known)?.unwrap_or_default();
        }
        Ok(Self::new(files, core, shards))
    }

    pub fn id(&self) -> Digest {
        self.id
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn files_of(&self, kind: FileKind) -> impl Iterator<Item = (&FileName, &File)> {
        self.files.iter().filter(move |(name, _)| name.kind() == kind)
    }

    pub fn core(&self) -> &Arc<Core> {
        &self.core
    }

    pub fn shards(&self) -> &[Arc<Shard>; SHARDS] {
        &self.shards
    }

    pub fn backends(&self) -> impl Iterator<Item = (&Token, &Arc<Backend>)> {
        self.shards.iter().flat_map(|shard| shard.iter())
    }

    pub fn backend(&self, name: &str) -> Option<&Arc<Backend>> {
        self.shards[shard_of(name)].get(name)
    }

    fn snippets(&self) -> impl Iterator<Item = &str> {
        let own = self.backends().filter_map(|(_, backend)| backend.snippet.as_ref());
        self.core.snippets.named().map(|(_, snippet)| snippet).chain(own).map(Snippet::as_str)
    }

    /// Whether a snippet that applies to the backend has that word.
    pub fn backend_has_word(&self, backend: &Backend, word: &str) -> bool {
        let defaults = self.core.snippets.defaults.as_ref().filter(|_| backend.mode == Mode::Http);
        defaults.into_iter().chain(&backend.snippet).any(|snippet| snippet.has_word(word))
    }

    /// Whether any snippet has `name` as a whole word.
    pub fn mentions(&self, name: &str) -> bool {
        let goes_on =
            |rest: &str| rest.starts_with(|c: char| c.is_ascii_alphanumeric() || "-_.".contains(c));
        self.snippets().any(|snippet| {
            snippet.match_indices(name).any(|(at, _)| !goes_on(&snippet[at + name.len()..]))
        })
    }

    /// What a worker started from these files would have loaded.
    pub fn inventory(&self) -> Inventory {
        let loaded = |name: &&FileName| match name.kind() {
            // Only as a converter's argument is it loaded as a map.
            FileKind::Map if name.is_operators_map() => self.mentions(&format!("({}", name.path())),
            FileKind::Map | FileKind::Certificate | FileKind::CaFile | FileKind::CrtList => true,
            FileKind::Config | FileKind::Structure | FileKind::Other => false,
        };
        self.files.keys().filter(loaded).cloned().collect()
    }

    /// For an edge that is out of service: how long it must be quiet for its traffic to have ceased.
    pub fn out_of_service(&self) -> Option<Period> {
        map_entries(self.files.get(EDGE_MAP)?.text())
            .find(|(key, _)| *key == "quiet")?
            .1
            .parse()
            .ok()
    }
}

/// The content of [`EDGE_MAP`], which [`Render::out_of_service`] reads back.
pub fn edge_map(out_of_service: Option<Period>) -> File {
    File::new(
        out_of_service.map_or("state in\n".into(), |quiet| format!("quiet {quiet}\nstate out\n")),
    )
}

/// The files that a worker holds in memory, and can therefore change at run time.
pub type Inventory = BTreeSet<FileName>;

/// One passing check is enough, because the agent has already found the replica ready.
pub fn check_options(interval: crate::base::units::Period) -> String {
    // HAProxy also takes `inter` as the check's connect timeout.
    let inter = interval.as_millis().max(1000);
    format!("check inter {inter}ms fastinter 250ms downinter 250ms rise 1 fall 3")
}

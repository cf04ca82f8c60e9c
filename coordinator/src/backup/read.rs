//! Reads a backup through, checking all of it, and says what it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use shared::base::digest::{Digest, Hasher};
use shared::base::ids::FleetId;
use shared::base::text::{joined, quoted};
use shared::base::units::{Size, Timestamp};
use shared::spec::service::MAX_ARTIFACT_SIZE;
use state::fleet::Fleet;
use state::records::Record;
use transport::pki::ca::{self, Authority};

use super::{CHECKSUM, Checksum, FORMAT, MANIFEST, Manifest};
use crate::state_dir::is_key_file;
use crate::store;

/// For an entry that is held in memory. A batch of records ends with a whole one, such as a plan.
const MAX_ENTRY_SIZE: Size = Size(256 << 20);
const NOT_A_BACKUP: &str = "it is not a backup of Tidewall";

#[derive(Debug, Serialize)]
pub struct Summary {
    pub fleet: FleetId,
    pub created_at: Timestamp,
    pub tidewall_version: String,
    pub node_count: usize,
    pub service_count: usize,
    pub artifact_count: usize,
    /// Those that a kept revision uses, and the coordinator did not have.
    pub missing_artifacts: Vec<Digest>,
    pub keys: Vec<String>,
    /// Those that would work after a restore, even if they have been revoked since.
    pub credentials: Vec<BackedUpCredential>,
}

#[derive(Debug, Serialize)]
pub struct BackedUpCredential {
    pub kind: CredentialKind,
    pub name: String,
    pub grants: String,
    /// None, for one that renews itself.
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CredentialKind {
    Administrator,
    AccessToken,
    JoinToken,
    Node,
}

impl std::fmt::Display for CredentialKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Administrator => "certificate",
            Self::AccessToken => "access token",
            Self::JoinToken => "join token",
            Self::Node => "node",
        })
    }
}

/// Where the parts go. None of them can be trusted until [`read`] has succeeded.
pub(super) trait Sink {
    fn key(&mut self, _name: &str, _content: &[u8]) -> anyhow::Result<()> {
        Ok(())
    }

    fn records(&mut self, _: &[Record]) -> anyhow::Result<()> {
        Ok(())
    }

    fn artifact(&mut self, _: Digest, content: &mut dyn Read) -> anyhow::Result<()> {
        Ok(io::copy(content, &mut io::sink()).map(drop)?)
    }
}

struct Nowhere;

impl Sink for Nowhere {}

pub fn check(input: impl Read) -> anyhow::Result<Summary> {
    read(input, &mut Nowhere).map(|(summary, _)| summary)
}

struct Hashing<R>(R, Hasher);

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count]).map(|()| count)
    }
}

fn whole(entry: &mut tar::Entry<impl Read>, name: &str) -> anyhow::Result<Vec<u8>> {
    ensure!(entry.size() <= MAX_ENTRY_SIZE.0, "{name} is over the limit of {MAX_ENTRY_SIZE}");
    let mut content = Vec::new();
    entry.read_to_end(&mut content)?;
    ensure!(content.len() as u64 == entry.size(), "it is cut short, in {name}");
    Ok(content)
}

fn manifest(content: &[u8]) -> anyhow::Result<Manifest> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let Version { format } = serde_json::from_slice(content).context(NOT_A_BACKUP)?;
    ensure!(
        format <= FORMAT,
        "it has format {format}, from a newer Tidewall; this one reads up to {FORMAT}"
    );
    let manifest: Manifest = serde_json::from_slice(content).context("its manifest is damaged")?;
    ensure!(
        manifest.store_format <= store::FORMAT,
        "its records have format {}, from a newer Tidewall; this one reads up to {}",
        manifest.store_format,
        store::FORMAT
    );
    Ok(manifest)
}

fn entry_name(entry: &tar::Entry<impl Read>) -> String {
    String::from_utf8_lossy(&entry.path_bytes()).into_owned()
}

pub(super) fn read(input: impl Read, sink: &mut impl Sink) -> anyhow::Result<(Summary, Fleet)> {
    let mut archive = tar::Archive::new(input);
    // Raw, so that no entry can make the reader gather a name of any length.
    let mut entries = archive.entries()?.raw(true);
    let first = entries.next().and_then(Result::ok).filter(|first| entry_name(first) == MANIFEST);
    let content = whole(&mut first.context(NOT_A_BACKUP)?, MANIFEST)?;
    let (manifest, mut checksum) = (manifest(&content)?, Checksum::default());
    checksum.add(MANIFEST, Digest::of(content));

    let (mut keys, mut records, mut artifacts) = (BTreeMap::new(), Vec::new(), BTreeSet::new());
    let stated = loop {
        let mut entry = entries.next().context("it is cut short")?.context("it is damaged")?;
        let name = entry_name(&entry);
        let digest = match name.split_once('/') {
            None if name == CHECKSUM => break whole(&mut entry, CHECKSUM)?,
            Some(("keys", file)) if is_key_file(file) => {
                let content = whole(&mut entry, &name)?;
                sink.key(file, &content)?;
                let digest = Digest::of(&content);
                keys.insert(file.to_owned(), String::from_utf8_lossy(&content).into_owned());
                digest
            }
            Some(("records", _)) => {
                let content = whole(&mut entry, &quoted(&name))?;
                let batch = serde_json::Deserializer::from_slice(&content).into_iter();
                let batch: Vec<Record> = batch
                    .collect::<Result<_, _>>()
                    .with_context(|| format!("{} is damaged", quoted(&name)))?;
                sink.records(&batch)?;
                records.extend(batch.into_iter().filter(|it| !matches!(it, Record::Plan(..))));
                Digest::of(content)
            }
            Some(("artifacts", digest)) if entry.size() <= MAX_ARTIFACT_SIZE.0 => {
                let digest = digest.parse().context("it is damaged")?;
                let mut content = Hashing(entry, Hasher::default());
                sink.artifact(digest, &mut content)?;
                ensure!(content.1.finish() == digest, "artifact {digest} is damaged or cut short");
                artifacts.insert(digest);
                digest
            }
            _ => bail!("it holds {}, which no backup does", quoted(&name)),
        };
        checksum.add(&name, digest);
    };
    ensure!(stated == checksum.finish().as_bytes(), "it is damaged: its checksum is wrong");
    io::copy(&mut archive.into_inner(), &mut io::sink())?;

    let key = |name| keys.get(name).with_context(|| format!("it lacks {name}"));
    Authority::of_pem(key(ca::CA_FILE)?.clone(), key(ca::KEY_FILE)?)
        .context("its CA is not usable")?;
    ensure!(records.iter().any(|it| matches!(it, Record::Counters(_))), "it holds no fleet");
    let credentials = |fleet: &Fleet| credentials(fleet, SystemTime::now().into());
    let fleet = Fleet::open(FleetId::from_bits(0), records);
    let summary = Summary {
        fleet: fleet.counters().fleet,
        created_at: manifest.created_at,
        tidewall_version: manifest.tidewall_version,
        node_count: fleet.nodes().count(),
        service_count: fleet.services().count(),
        artifact_count: artifacts.len(),
        missing_artifacts: fleet.artifacts_in_use().difference(&artifacts).copied().collect(),
        keys: keys.into_keys().collect(),
        credentials: credentials(&fleet),
    };
    Ok((summary, fleet))
}

fn credentials(fleet: &Fleet, now: Timestamp) -> Vec<BackedUpCredential> {
    let administrators = fleet.administrators().into_iter().filter(|it| it.has_access(now));
    let administrators = administrators.map(|it| BackedUpCredential {
        kind: CredentialKind::Administrator,
        expires_at: it
            .expires_at
            .filter(|_| it.name != shared::wire::credentials::FIRST_ADMINISTRATOR),
        name: it.name,
        grants: "admin".into(),
    });
    let access = fleet.access_tokens().map(|token| BackedUpCredential {
        kind: CredentialKind::AccessToken,
        name: token.access.name.to_string(),
        grants: token.access.role.to_string(),
        expires_at: Some(token.access.expires_at),
    });
    let place = |grant: &shared::wire::node::Grant| {
        format!("{} in group {}", joined(&grant.roles, " and "), grant.group)
    };
    let joining = fleet.join_tokens().map(|token| BackedUpCredential {
        kind: CredentialKind::JoinToken,
        name: token.name(),
        grants: place(&token.grant),
        expires_at: Some(token.expires_at),
    });
    let nodes = fleet.nodes_by_name().map(|node| BackedUpCredential {
        kind: CredentialKind::Node,
        name: node.name.to_string(),
        grants: place(&node.grant),
        expires_at: None,
    });
    let all = administrators.chain(access).chain(joining).chain(nodes);
    all.filter(|credential| credential.expires_at.is_none_or(|at| at > now)).collect()
}

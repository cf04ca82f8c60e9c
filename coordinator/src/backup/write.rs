//! Writes a backup, with no room needed on the coordinator's disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Context;
use files::blobs::Blobs;
use shared::base::digest::Digest;

use super::{CHECKSUM, Checksum, FORMAT, MANIFEST, Manifest};
use crate::store::{self, Snapshot};

/// A tar entry states its size first, so records are gathered into batches of about this much.
const BATCH_BYTES: usize = 1 << 20;

pub struct Contents {
    pub state_dir: PathBuf,
    /// By file name. They are those that the records are sealed with.
    pub keys: BTreeMap<String, Vec<u8>>,
    pub records: Box<dyn Snapshot>,
    pub blobs: Blobs,
    pub artifacts: BTreeSet<Digest>,
}

struct Archive<W: Write> {
    tar: tar::Builder<W>,
    checksum: Checksum,
}

impl<W: Write> Archive<W> {
    fn stream(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        self.tar.append_data(&mut header, name, content)
    }

    fn add(&mut self, name: &str, content: &[u8]) -> io::Result<()> {
        self.checksum.add(name, Digest::of(content));
        self.stream(name, content.len() as u64, content)
    }
}

impl Contents {
    /// It blocks.
    pub fn write(self, out: impl Write) -> anyhow::Result<()> {
        let mut archive = Archive { tar: tar::Builder::new(out), checksum: Checksum::default() };
        let manifest = Manifest {
            format: FORMAT,
            store_format: store::FORMAT,
            tidewall_version: env!("CARGO_PKG_VERSION").into(),
            created_at: SystemTime::now().into(),
        };
        archive.add(MANIFEST, &serde_json::to_vec(&manifest)?)?;
        for (name, key) in &self.keys {
            archive.add(&format!("keys/{name}"), key)?;
        }

        let (mut batch, mut count) = (Vec::new(), 0);
        let mut flush = |batch: &mut Vec<u8>| {
            count += 1;
            archive.add(&format!("records/{count:06}.jsonl"), &std::mem::take(batch))
        };
        self.records.for_each(&mut |record| {
            writeln!(batch, "{record}")?;
            Ok(if batch.len() < BATCH_BYTES { Ok(()) } else { flush(&mut batch) }?)
        })?;
        flush(&mut batch)?;

        for digest in self.artifacts {
            let file = match File::open(self.blobs.path(digest)) {
                // Whoever reads the backup reports it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.with_context(|| format!("cannot read artifact {digest}"))?,
            };
            let name = format!("artifacts/{}", digest.hex());
            archive.checksum.add(&name, digest);
            archive.stream(&name, file.metadata()?.len(), file)?;
        }
        let checksum = std::mem::take(&mut archive.checksum).finish();
        archive.add(CHECKSUM, checksum.as_bytes())?;
        Ok(archive.tar.into_inner()?.flush()?)
    }
}

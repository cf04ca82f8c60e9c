//! The streams of a copy: lines of JSON, some followed by raw bytes.

use std::ffi::OsStr;
use std::io::{BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use shared::digest::Digest;
use shared::secret::Opaque;
use shared::units::Size;

pub const CHUNK_BYTES: usize = 1 << 20;
/// Files, folders and chunks of one volume.
pub const MAX_PARTS: usize = 10_000_000;
const MAX_LINE_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frame {
    /// A folder comes before what it holds.
    Entry(Entry),
    /// Of the last entry's next chunk.
    Sum(Digest),
    /// Of the last entry. That many bytes follow.
    Chunk {
        offset: u64,
        length: usize,
    },
    End(Summary),
    Failed(String),
}

/// The digest covers every entry and every byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub digest: Digest,
    pub size: Size,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Within the volume. It need not be text.
    pub path: Opaque,
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u32, u32),
    /// Seconds and nanoseconds.
    pub modified: (u64, u32),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Folder,
    File { size: u64 },
    Link { target: Opaque },
}

pub fn from_path(path: &Path) -> Opaque {
    Opaque(path.as_os_str().as_bytes().into())
}

pub fn to_path(bytes: &Opaque) -> &Path {
    OsStr::from_bytes(&bytes.0).as_ref()
}

impl Frame {
    pub fn write(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        Ok(out.write_all(b"\n")?)
    }

    pub fn read(input: &mut dyn BufRead) -> anyhow::Result<Self> {
        let mut line = Vec::new();
        input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        anyhow::ensure!(line.ends_with(b"\n"), "the copy was cut off");
        match serde_json::from_slice(&line).context("the other node's stream cannot be read")? {
            Self::Failed(why) => bail!("{why}"),
            frame => Ok(frame),
        }
    }
}

//! Reads a volume, which its program may be changing meanwhile.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{BufRead, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use shared::digest::{Digest, Hasher};
use shared::units::Size;

use super::frames::{CHUNK_BYTES, Entry, Frame, Kind, MAX_PARTS, Summary, from_path, to_path};

const MAX_DEPTH: usize = 256;

/// The digest of each chunk of each file.
pub type Sums = BTreeMap<PathBuf, Vec<Digest>>;

enum Found<'a> {
    Entry(&'a Entry),
    Chunk { path: &'a Path, index: usize, digest: Digest, bytes: &'a [u8] },
}

struct Scan<'a> {
    visit: &'a mut dyn FnMut(Found) -> anyhow::Result<()>,
    hasher: Hasher,
    size: u64,
    chunk: Vec<u8>,
}

fn scan(
    root: &Path,
    visit: &mut dyn FnMut(Found) -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    let mut scan = Scan { visit, hasher: Hasher::default(), size: 0, chunk: Vec::new() };
    scan.item(root, Path::new(""))?;
    Ok(Summary { digest: scan.hasher.finish(), size: Size(scan.size) })
}

impl Scan<'_> {
    fn note(&mut self, path: &Path, kind: Kind, facts: &Metadata) -> anyhow::Result<()> {
        let modified = match kind {
            Kind::Link { .. } => (0, 0),
            _ => (facts.mtime().max(0) as u64, facts.mtime_nsec() as u32),
        };
        let (mode, owner) = (facts.mode() & 0o7777, (facts.uid(), facts.gid()));
        let entry = Entry { path: from_path(path), kind, mode, owner, modified };
        serde_json::to_writer(&mut self.hasher, &entry)?;
        (self.visit)(Found::Entry(&entry))
    }

    /// `place` leads through the open parent, and no link is followed, so the program cannot make
    /// it read outside the volume. Sockets, pipes and devices hold no data, and are left out.
    fn item(&mut self, place: &Path, path: &Path) -> anyhow::Result<()> {
        ensure!(path.iter().count() <= MAX_DEPTH, "its folders are over {MAX_DEPTH} deep");
        let open = || -> std::io::Result<_> {
            let facts = fs::symlink_metadata(place)?;
            let target = facts.is_symlink().then(|| fs::read_link(place)).transpose()?;
            let mut options = OpenOptions::new();
            options.read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK);
            let file =
                (facts.is_file() || facts.is_dir()).then(|| options.open(place)).transpose()?;
            Ok((file.as_ref().map_or(Ok(facts), File::metadata)?, file, target))
        };
        match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
            Ok((facts, _, Some(target))) => {
                self.note(path, Kind::Link { target: from_path(&target) }, &facts)
            }
            Ok((facts, Some(file), _)) if facts.is_file() => self.file(file, path, &facts),
            Ok((facts, Some(folder), _)) if facts.is_dir() => {
                self.note(path, Kind::Folder, &facts)?;
                let open = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
                let names = fs::read_dir(&open)?.map(|entry| entry.map(|entry| entry.file_name()));
                let mut names = names.collect::<Result<Vec<_>, _>>()?;
                names.sort();
                names.iter().try_for_each(|name| self.item(&open.join(name), &path.join(name)))
            }
            Ok(_) => Ok(()),
        }
    }

    fn file(&mut self, file: File, path: &Path, facts: &Metadata) -> anyhow::Result<()> {
        let size = facts.len();
        self.note(path, Kind::File { size }, facts)?;
        self.size += size;
        for (index, offset) in (0..size).step_by(CHUNK_BYTES).enumerate() {
            let length = (size - offset).min(CHUNK_BYTES as u64);
            self.chunk.clear();
            let read = (&file).take(length).read_to_end(&mut self.chunk);
            read.with_context(|| format!("cannot read {}", path.display()))?;
            // It has shrunk meanwhile, which the next pass will see.
            self.chunk.resize(length as usize, 0);
            let digest = Digest::of(&self.chunk);
            self.hasher.update(digest.as_bytes());
            (self.visit)(Found::Chunk { path, index, digest, bytes: &self.chunk })?;
        }
        Ok(())
    }
}

pub fn summary(root: &Path) -> anyhow::Result<Summary> {
    scan(root, &mut |_| Ok(()))
}

pub fn write_sums(root: &Path, out: &mut dyn Write) -> anyhow::Result<()> {
    let summary = scan(root, &mut |found| match found {
        Found::Entry(entry) => Frame::Entry(entry.clone()).write(out),
        Found::Chunk { digest, .. } => Frame::Sum(digest).write(out),
    })?;
    Frame::End(summary).write(out)
}

pub fn read_sums(input: &mut dyn BufRead) -> anyhow::Result<Sums> {
    let (mut sums, mut path) = (Sums::new(), PathBuf::new());
    for _ in 0..=MAX_PARTS {
        match Frame::read(input)? {
            Frame::Entry(entry) => path = to_path(&entry.path).to_owned(),
            Frame::Sum(digest) => sums.entry(path.clone()).or_default().push(digest),
            Frame::End(_) => return Ok(sums),
            _ => bail!("this is not a list of sums"),
        }
    }
    bail!("the volume has over {MAX_PARTS} files and mebibytes")
}

pub fn write_changes(root: &Path, theirs: &Sums, out: &mut dyn Write) -> anyhow::Result<()> {
    let summary = scan(root, &mut |found| match found {
        Found::Entry(entry) => Frame::Entry(entry.clone()).write(out),
        Found::Chunk { path, index, digest, bytes } => {
            // A file grows by zeros, so holes stay holes.
            let known = theirs.get(path).and_then(|sums| sums.get(index));
            if known.map_or_else(|| bytes.iter().all(|byte| *byte == 0), |known| *known == digest) {
                return Ok(());
            }
            Frame::Chunk { offset: (index * CHUNK_BYTES) as u64, length: bytes.len() }
                .write(out)?;
            Ok(out.write_all(bytes)?)
        }
    })?;
    Frame::End(summary).write(out)
}

//! Makes a folder equal to what the source has read, and proves it.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::BufRead;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use shared::wire::workload::Copied;
use transport::disk;

use super::frames::{CHUNK_BYTES, Entry, Frame, Kind, MAX_PARTS, to_path};
use super::scan;

pub fn apply(root: &Path, input: &mut dyn BufRead) -> anyhow::Result<Copied> {
    let (mut entries, mut folders) = (Vec::new(), BTreeSet::<PathBuf>::new());
    let (mut file, mut copied, mut chunk) = (None, Copied::default(), Vec::new());
    let theirs = loop {
        match Frame::read(input)? {
            Frame::Entry(entry) => {
                let path = to_path(&entry.path);
                let is_folder = matches!(entry.kind, Kind::Folder);
                let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)))
                    && path.parent().map_or(is_folder, |parent| folders.contains(parent))
                    && !folders.contains(path);
                ensure!(is_inside, "{} would land outside the volume", path.display());
                ensure!(entries.len() < MAX_PARTS, "the volume has over {MAX_PARTS} files");
                file = make(&root.join(path), &entry.kind)
                    .with_context(|| format!("cannot write {}", path.display()))?;
                folders.extend(is_folder.then(|| path.to_owned()));
                entries.push(entry);
            }
            Frame::Chunk { offset, length: length @ ..=CHUNK_BYTES } => {
                chunk.resize(length, 0);
                input.read_exact(&mut chunk).context("the copy was cut off")?;
                let file = file.as_ref().context("a chunk belongs to no file")?;
                let end = offset.saturating_add(length as u64);
                ensure!(end <= file.metadata()?.len(), "a chunk ends past its file");
                file.write_all_at(&chunk, offset).context("the target cannot store it")?;
                copied.sent.0 += length as u64;
            }
            Frame::End(summary) => break summary,
            _ => bail!("this is not a list of changes"),
        }
    };
    // A damaged size would otherwise show only after a sparse file of that size was read back.
    let size_of = |entry: &Entry| if let Kind::File { size } = entry.kind { size } else { 0 };
    let size = entries.iter().map(size_of).fold(0, u64::saturating_add);
    ensure!(size == theirs.size.0, "the sizes of the files do not add up");
    let wanted: BTreeSet<_> = entries.iter().map(|entry| to_path(&entry.path)).collect();
    for folder in &folders {
        for found in fs::read_dir(root.join(folder))? {
            let path = folder.join(found?.file_name());
            if !wanted.contains(&*path) {
                disk::remove_any(&root.join(path))?;
            }
        }
    }
    // Backwards, so that a folder is closed and dated after what it holds.
    for entry in entries.iter().rev() {
        let path = to_path(&entry.path);
        finish(&root.join(path), entry)
            .with_context(|| format!("cannot set the owner and mode of {}", path.display()))?;
    }
    nix::unistd::syncfs(File::open(root)?).context("the target cannot store it")?;
    ensure!(scan::summary(root)? == theirs, "read back, the copy differs from the source");
    Ok(Copied { size: theirs.size, ..copied })
}

/// Keeps what is there if it is of the same kind. Returns a file open.
fn make(place: &Path, kind: &Kind) -> anyhow::Result<Option<File>> {
    let stays = match (fs::symlink_metadata(place), kind) {
        (Err(_), _) => false,
        (Ok(old), Kind::Folder) if old.is_dir() => true,
        (Ok(old), Kind::File { .. }) if old.is_file() => true,
        (Ok(_), _) => disk::remove_any(place).map(|()| false)?,
    };
    if stays {
        fs::set_permissions(place, Permissions::from_mode(0o700))?;
    }
    match kind {
        Kind::Folder if stays => {}
        Kind::Folder => fs::create_dir(place)?,
        Kind::Link { target } => symlink(to_path(target), place)?,
        Kind::File { size } => {
            let file = OpenOptions::new().write(true).create(true).truncate(false).open(place)?;
            file.set_len(*size)?;
            return Ok(Some(file));
        }
    }
    Ok(None)
}

fn finish(place: &Path, entry: &Entry) -> anyhow::Result<()> {
    lchown(place, Some(entry.owner.0), Some(entry.owner.1))?;
    if !fs::symlink_metadata(place)?.is_symlink() {
        let since = Duration::new(entry.modified.0, entry.modified.1 % 1_000_000_000);
        let modified =
            SystemTime::UNIX_EPOCH.checked_add(since).context("its time is out of range")?;
        File::open(place)?.set_modified(modified)?;
        fs::set_permissions(place, Permissions::from_mode(entry.mode))?;
    }
    Ok(())
}

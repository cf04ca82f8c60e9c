//! Packs a file, a folder or an archive as one plain tar file, the same for the same content.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use shared::base::digest::Hasher;
use shared::base::units::Size;
use shared::spec::secret::{FileKind, ShippedFile};
use shared::spec::service::{Artifact, MAX_ARTIFACT_ENTRIES, MAX_ARTIFACT_SIZE};
use tar::{EntryType, Header};
use tempfile::{NamedTempFile, TempPath};

use crate::dev_dir;

/// They change all the time, and a `dev` fleet's folder holds its keys.
const LEFT_OUT: [&str; 2] = [".git", dev_dir::DEFAULT];
const MAX_PADDING_BYTES: u64 = 64 << 20;
/// 2000-01-01. Some programs refuse files dated 1970.
pub const FIXED_TIME: u64 = 946_684_800;

pub struct Packed {
    pub artifact: Artifact,
    pub file: TempPath,
}

pub struct HashedFile {
    file: BufWriter<File>,
    hasher: Hasher,
    size: u64,
}

impl Write for HashedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.size += bytes.len() as u64;
        if self.size > MAX_ARTIFACT_SIZE.0 {
            return Err(io::Error::other(format!("it is over the limit of {MAX_ARTIFACT_SIZE}")));
        }
        self.hasher.update(bytes);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Follows a tar archive, whose reader would take an end between two entries for a proper one.
struct CutOff;

impl Read for CutOff {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut off"))
    }
}

enum EntryContent<'a> {
    Folder,
    File { size: u64, mode: u32, bytes: &'a mut dyn Read },
    Symlink(PathBuf),
    HardLink(PathBuf),
}

struct Packer<'a> {
    tar: tar::Builder<&'a mut HashedFile>,
    entries: usize,
    symlinks: BTreeSet<PathBuf>,
}

/// Whatever `fill` writes, in a temporary file.
pub fn store(fill: impl FnOnce(&mut HashedFile) -> anyhow::Result<()>) -> anyhow::Result<Packed> {
    let (file, temporary) =
        NamedTempFile::new().context("cannot make a temporary file")?.into_parts();
    let mut sink = HashedFile { file: BufWriter::new(file), hasher: Hasher::default(), size: 0 };
    fill(&mut sink)?;
    sink.flush()?;
    let artifact = Artifact { digest: sink.hasher.finish(), size: Size(sink.size) };
    Ok(Packed { artifact, file: temporary })
}

fn pack_with(
    path: &Path,
    fill: impl FnOnce(&mut Packer) -> anyhow::Result<()>,
) -> anyhow::Result<Packed> {
    let packed = store(|sink| {
        let mut packer =
            Packer { tar: tar::Builder::new(sink), entries: 0, symlinks: Default::default() };
        fill(&mut packer)?;
        Ok(packer.tar.finish()?)
    });
    packed.with_context(|| format!("cannot pack {}", path.display()))
}

fn metadata(path: &Path) -> anyhow::Result<fs::Metadata> {
    fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))
}

/// For an entry of `files`, where an archive is a file like any other.
pub fn pack_as_it_is(
    path: &Path,
    private: &BTreeSet<PathBuf>,
) -> anyhow::Result<(Packed, FileKind)> {
    let metadata = metadata(path)?;
    if !metadata.is_file() {
        return Ok((pack(path, private)?, FileKind::Folder));
    }
    let add = |packer: &mut Packer| packer.add_file(path, ShippedFile::ENTRY.as_ref(), &metadata);
    Ok((pack_with(path, add)?, FileKind::File))
}

pub fn pack_tar(name: &str, archive: impl Read) -> anyhow::Result<Packed> {
    pack_with(name.as_ref(), |packer| packer.add_tar(archive))
}

/// A folder is packed without the `private` files.
pub fn pack(path: &Path, private: &BTreeSet<PathBuf>) -> anyhow::Result<Packed> {
    let metadata = metadata(path)?;
    let name = path.file_name().unwrap_or_default();
    let ends_with = |endings: &[&str]| {
        endings.iter().any(|end| name.to_string_lossy().to_lowercase().ends_with(end))
    };
    let open = || File::open(path).map(BufReader::new);
    pack_with(path, |packer| {
        if metadata.is_dir() {
            packer.add_folder(&path.canonicalize()?, Path::new(""), private)?;
        } else if !metadata.is_file() {
            bail!("it is neither a file nor a folder");
        } else if ends_with(&[".tar"]) {
            packer.add_tar(open()?)?;
        } else if ends_with(&[".tar.gz", ".tgz"]) {
            packer.add_tar(flate2::bufread::MultiGzDecoder::new(open()?))?;
        } else if ends_with(&[".zip"]) {
            packer.add_zip(open()?)?;
        } else if ends_with(&[".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst", ".7z"]) {
            bail!(
                "only .tar, .tar.gz, .tgz and .zip archives can be unpacked; \
                 name the unpacked folder instead"
            );
        } else {
            packer.add_file(path, name.as_ref(), &metadata)?;
        }
        Ok(())
    })
}

impl Packer<'_> {
    fn add(&mut self, name: &Path, content: EntryContent) -> anyhow::Result<()> {
        let name = self.inside(name)?;
        if name.as_os_str().is_empty() {
            return Ok(());
        }
        self.entries += 1;
        ensure!(
            self.entries <= MAX_ARTIFACT_ENTRIES,
            "it has more than {MAX_ARTIFACT_ENTRIES} entries"
        );
        let mut header = Header::new_gnu();
        header.set_mtime(FIXED_TIME);
        header.set_mode(0o755);
        header.set_size(0);
        match content {
            EntryContent::Folder => {
                header.set_entry_type(EntryType::Directory);
                self.tar.append_data(&mut header, name, io::empty())?;
            }
            EntryContent::File { size, mode, bytes } => {
                ensure!(
                    size <= MAX_ARTIFACT_SIZE.0,
                    "{} is over the limit of {MAX_ARTIFACT_SIZE}",
                    name.display()
                );
                header.set_mode(if mode & 0o111 == 0 { 0o644 } else { 0o755 });
                header.set_size(size);
                let mut bytes = bytes.take(size);
                self.tar.append_data(&mut header, &name, &mut bytes)?;
                ensure!(bytes.limit() == 0, "{} ended early", name.display());
            }
            EntryContent::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                self.tar.append_link(&mut header, &name, target)?;
                self.symlinks.insert(name);
            }
            EntryContent::HardLink(target) => {
                header.set_entry_type(EntryType::Link);
                let target = self.inside(&target)?;
                self.tar.append_link(&mut header, name, target)?;
            }
        }
        Ok(())
    }

    /// The name without "./", unless unpacking it could write outside the working folder.
    fn inside(&self, name: &Path) -> anyhow::Result<PathBuf> {
        let plain: PathBuf = name.components().filter(|part| *part != Component::CurDir).collect();
        let escapes = plain.components().any(|part| !matches!(part, Component::Normal(_)))
            || plain.ancestors().skip(1).any(|folder| self.symlinks.contains(folder));
        ensure!(!escapes, "{} would be unpacked outside the working folder", name.display());
        Ok(plain)
    }

    fn add_file(
        &mut self,
        path: &Path,
        name: &Path,
        metadata: &fs::Metadata,
    ) -> anyhow::Result<()> {
        let mut file =
            File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        self.add(
            name,
            EntryContent::File {
                size: metadata.len(),
                mode: metadata.permissions().mode(),
                bytes: &mut file,
            },
        )
    }

    fn add_folder(
        &mut self,
        dir: &Path,
        prefix: &Path,
        private: &BTreeSet<PathBuf>,
    ) -> anyhow::Result<()> {
        let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = entries.with_context(|| format!("cannot read {}", dir.display()))?;
        entries.sort_by_key(fs::DirEntry::file_name);
        entries.retain(|entry| !private.contains(&entry.path()));
        for entry in
            entries.iter().filter(|entry| !LEFT_OUT.iter().any(|name| entry.file_name() == *name))
        {
            let (path, name, metadata) =
                (entry.path(), prefix.join(entry.file_name()), entry.metadata()?);
            if metadata.is_symlink() {
                self.add(&name, EntryContent::Symlink(fs::read_link(&path)?))?;
            } else if metadata.is_file() {
                self.add_file(&path, &name, &metadata)?;
            } else if !metadata.is_dir() {
                bail!("{} is not a file, a folder or a link", path.display());
            } else if !dev_dir::is_fleet_dir(&path) {
                self.add(&name, EntryContent::Folder)?;
                self.add_folder(&path, &name, private)?;
            }
        }
        Ok(())
    }

    fn add_tar(&mut self, archive: impl Read) -> anyhow::Result<()> {
        let mut archive = tar::Archive::new(archive.chain(CutOff));
        for entry in archive.entries()? {
            let mut entry = entry.context("it is not a whole tar archive")?;
            let (name, size, mode) =
                (entry.path()?.into_owned(), entry.size(), entry.header().mode().unwrap_or(0));
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            let content = match entry.header().entry_type() {
                EntryType::Directory => EntryContent::Folder,
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    EntryContent::File { size, mode, bytes: &mut entry }
                }
                EntryType::Symlink => EntryContent::Symlink(target),
                EntryType::Link => EntryContent::HardLink(target),
                // `git archive` writes one.
                EntryType::XGlobalHeader => continue,
                _ => bail!("{} is not a file, a folder or a link", name.display()),
            };
            self.add(&name, content)?;
        }
        // gzip compares its checksum only at the very end, after the padding.
        io::copy(&mut archive.into_inner().into_inner().0.take(MAX_PADDING_BYTES), &mut io::sink())
            .context("it is damaged")?;
        Ok(())
    }

    fn add_zip(&mut self, archive: BufReader<File>) -> anyhow::Result<()> {
        let mut archive = zip::ZipArchive::new(archive)?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            // Some Windows programs write backslashes.
            let name = entry.name().replace('\\', "/");
            let content = if entry.is_dir() {
                EntryContent::Folder
            } else if entry.is_symlink() {
                EntryContent::Symlink(io::read_to_string(entry.by_ref().take(4096))?.into())
            } else {
                EntryContent::File {
                    size: entry.size(),
                    mode: entry.unix_mode().unwrap_or(0),
                    bytes: &mut entry,
                }
            };
            self.add(name.as_ref(), content)?;
            // The checksum is compared only at the end of an entry.
            ensure!(entry.read(&mut [0])? == 0, "{name} is longer than the archive says");
        }
        Ok(())
    }
}

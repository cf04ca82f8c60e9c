//! Renders on disk. Each has a folder of its own, and one link names the folder in force, so the
//! files switch as a unit and a crash at any point leaves a whole render.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use shared::digest::Digest;
use shared::proxy::decision::Ruling;
use shared::proxy::render::{File, Files, Render};
use shared::proxy::{CURRENT, FileName};
use shared::wire::Fence;
use shared::wire::proxy::WorkerId;
use transport::disk::{self, Survives};

const RENDERS_DIR: &str = "renders";
/// Has a `current` link of its own, so that HAProxy can check a render that is not in force.
const TRIAL_DIR: &str = "trial";
/// No render's file starts with a dot.
const MANIFEST_FILE: &str = ".manifest";
const SYNC_THREADS: usize = 4;

/// The circumstances of an apply, which switch together with its files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Note {
    pub fence: Fence,
    pub ruling: Ruling,
    /// A worker that cannot take this render. A reload is owed for as long as it is the live one.
    pub outgrown: Option<WorkerId>,
    /// The folder of the last render that a worker held in full, while this one is unproven.
    pub fallback: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    files: Vec<(FileName, Digest)>,
    note: Note,
}

#[derive(Debug, Clone)]
pub struct Stored {
    pub folder: u64,
    pub render: Arc<Render>,
    pub note: Note,
}

impl Stored {
    fn manifest(&self) -> Manifest {
        let files = self.render.files().iter().map(|(name, file)| (name.clone(), file.digest()));
        Manifest { files: files.collect(), note: self.note.clone() }
    }
}

#[derive(Clone)]
pub struct Renders {
    dir: PathBuf,
}

fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(bytes)
}

fn sync(path: &Path) -> io::Result<()> {
    fs::File::open(path)?.sync_all()
}

/// Syncs mostly wait, and those that overlap share a commit of the file system's journal.
fn sync_during(paths: &[PathBuf], work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    thread::scope(|scope| {
        let start = |batch| {
            let sync_all = move || <[PathBuf]>::iter(batch).try_for_each(|path| sync(path));
            thread::Builder::new().spawn_scoped(scope, sync_all)
        };
        let batches = paths.chunks(paths.len().div_ceil(SYNC_THREADS));
        let threads = batches.map(start).collect::<io::Result<Vec<_>>>()?;
        work()?;
        threads.into_iter().try_for_each(|it| it.join().unwrap_or_else(|it| resume_unwind(it)))
    })
}

fn point(link: &Path, target: PathBuf) -> io::Result<()> {
    let draft = link.with_extension("new");
    let _ = fs::remove_file(&draft);
    symlink(target, &draft)?;
    fs::rename(draft, link)
}

impl Renders {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        disk::create_private_dir(&dir.join(RENDERS_DIR))?;
        disk::create_private_dir(&dir.join(TRIAL_DIR))?;
        let renders = Self { dir: dir.to_owned() };
        // The last agent may have died before it did.
        renders.sync_switch().map(|()| renders)
    }

    fn relative(folder: u64) -> PathBuf {
        Path::new(RENDERS_DIR).join(folder.to_string())
    }

    fn path(&self, folder: u64) -> PathBuf {
        self.dir.join(Self::relative(folder))
    }

    fn folders(&self) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(self.dir.join(RENDERS_DIR)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// No render is in force any more.
    pub fn clear(&mut self) {
        if let Err(error) = fs::remove_file(self.dir.join(CURRENT)) {
            tracing::warn!("cannot remove the proxy's render: {error}");
        }
        self.prune(None);
    }

    pub fn current_folder(&self) -> Option<u64> {
        fs::read_link(self.dir.join(CURRENT)).ok()?.file_name()?.to_str()?.parse().ok()
    }

    /// Fails if any file is not what was written.
    pub fn load(&self, folder: u64) -> anyhow::Result<Stored> {
        let dir = self.path(folder);
        let manifest: Manifest =
            disk::load(&dir.join(MANIFEST_FILE))?.context("the render has no manifest")?;
        let mut files = Files::new();
        for (name, digest) in manifest.files {
            let text = fs::read_to_string(dir.join(name.as_str()))
                .with_context(|| format!("cannot read {name}"))?;
            let file = File::new(text);
            ensure!(file.digest() == digest, "{name} has been edited");
            files.insert(name, file);
        }
        Ok(Stored {
            folder,
            render: Arc::new(Render::from_files(files, None)?),
            note: manifest.note,
        })
    }

    /// How the files in force differ from `stored`.
    pub fn drift(&self, stored: &Stored) -> Vec<String> {
        let (dir, files) = (self.dir.join(CURRENT), stored.render.files());
        let differs = |name: &FileName, file: &File| {
            !fs::read(dir.join(name.as_str())).is_ok_and(|bytes| bytes == file.text().as_bytes())
        };
        let changed = files
            .iter()
            .filter(|(name, file)| differs(name, file))
            .map(|(name, _)| format!("{name} was changed on disk"));
        // HAProxy would load any such file at its next reload.
        let names = fs::read_dir(&dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned());
        let added =
            names.filter(|name| name.ends_with(".cfg") && !files.contains_key(name.as_str()));
        changed.chain(added.map(|name| format!("{name} was added on disk"))).collect()
    }

    /// Writes a new folder, durably. Files that `base` has too are linked, not written.
    pub fn stage(
        &self,
        render: Arc<Render>,
        note: Note,
        base: Option<&Stored>,
    ) -> anyhow::Result<Stored> {
        let stored =
            Stored { folder: self.folders().max().map_or(1, |last| last + 1), render, note };
        let dir = self.path(stored.folder);
        let write = || -> anyhow::Result<()> {
            fs::create_dir(&dir)?;
            let same = |name: &FileName, file: &File| {
                base.filter(|base| {
                    base.render.files().get(name).map(File::digest) == Some(file.digest())
                })
            };
            let (mut written, mut kept) = (vec![dir.join(MANIFEST_FILE)], Vec::new());
            write_new(&written[0], &disk::encode(&stored.manifest())?)?;
            for (name, file) in stored.render.files() {
                let path = dir.join(name.as_str());
                match same(name, file) {
                    Some(base) => {
                        kept.push((self.path(base.folder).join(name.as_str()), path, file))
                    }
                    None => {
                        write_new(&path, file.text().as_bytes())?;
                        written.push(path);
                    }
                }
            }
            written.push(self.dir.join(RENDERS_DIR));
            Ok(sync_during(&written, || {
                for (original, path, file) in kept {
                    fs::hard_link(original, &path).or_else(|_| {
                        write_new(&path, file.text().as_bytes()).and_then(|()| sync(&path))
                    })?;
                }
                sync(&dir)
            })?)
        };
        write()
            .inspect_err(|_| drop(fs::remove_dir_all(&dir)))
            .with_context(|| format!("cannot write {}", dir.display()))?;
        Ok(stored)
    }

    /// A folder in which `current` is the staged render.
    pub fn trial(&self, staged: &Stored) -> anyhow::Result<PathBuf> {
        let dir = self.dir.join(TRIAL_DIR);
        point(&dir.join(CURRENT), Path::new("..").join(Self::relative(staged.folder)))?;
        Ok(dir)
    }

    /// Until [`Self::sync_switch`], a loss of power may bring back the render before.
    pub fn switch_to(&self, stored: &Stored) -> anyhow::Result<()> {
        point(&self.dir.join(CURRENT), Self::relative(stored.folder))
            .context("cannot switch the proxy's files")
    }

    pub fn sync_switch(&self) -> anyhow::Result<()> {
        disk::sync_dir(&self.dir).context("cannot sync the proxy's folder")
    }

    pub fn save_note(&self, stored: &Stored) -> anyhow::Result<()> {
        disk::save(
            &self.path(stored.folder).join(MANIFEST_FILE),
            &stored.manifest(),
            Survives::PowerLoss,
        )
    }

    pub fn prune(&self, applied: Option<&Stored>) {
        let kept = [self.current_folder(), applied.and_then(|applied| applied.note.fallback)];
        for folder in self.folders().filter(|folder| !kept.contains(&Some(*folder))) {
            if let Err(error) = fs::remove_dir_all(self.path(folder)) {
                tracing::warn!("cannot remove an old render: {error}");
            }
        }
    }
}

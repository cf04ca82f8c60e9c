//! Renders on disk. Each has a folder of its own, and one link names the folder in force, so the
//! files switch as a unit and a crash at any point leaves a whole render.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirEntryExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::proxy_text::{CURRENT, FileName};
use shared::haproxy::decision::ReloadDecision;
use shared::haproxy::render::{File, Files, Render};
use shared::wire::Fence;
use shared::wire::proxy::WorkerId;

const RENDERS_DIR: &str = "renders";
/// Has a `current` link of its own, so that HAProxy can check a render that is not in force.
const TRIAL_DIR: &str = "trial";
/// Has old files until a quiet moment, since freeing their blocks waits for the disk.
const SCRAP_DIR: &str = "scrap";
/// No render's file starts with a dot.
const MANIFEST_FILE: &str = ".manifest";

/// The circumstances of an apply, which switch together with its files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApplyNote {
    pub fence: Fence,
    #[serde(rename = "ruling")]
    pub reload_decision: ReloadDecision,
    /// A worker that cannot take this render. A reload is owed for as long as it is the live one.
    pub outgrown: Option<WorkerId>,
    /// The folder of the last render that a worker had in full, while this one is unproven.
    pub fallback: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct RenderManifest {
    files: Vec<(FileName, Digest)>,
    note: ApplyNote,
}

#[derive(Debug, Clone)]
pub struct StoredRender {
    pub folder: u64,
    pub render: Arc<Render>,
    pub note: ApplyNote,
}

impl StoredRender {
    fn manifest(&self) -> RenderManifest {
        let files = self.render.files().iter().map(|(name, file)| (name.clone(), file.digest()));
        RenderManifest { files: files.collect(), note: self.note.clone() }
    }
}

pub struct Renders {
    dir: PathBuf,
    /// Until it is, a loss of power may bring back the render before.
    is_switch_synced: Cell<bool>,
}

fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(bytes)
}

fn inodes(dir: &Path) -> io::Result<BTreeMap<OsString, u64>> {
    fs::read_dir(dir)?.map(|entry| entry.map(|it| (it.file_name(), it.ino()))).collect()
}

fn point(link: &Path, target: PathBuf) -> io::Result<()> {
    let draft = link.with_extension("new");
    let _ = fs::remove_file(&draft);
    symlink(target, &draft)?;
    fs::rename(draft, link)
}

impl Renders {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        for name in [RENDERS_DIR, TRIAL_DIR, SCRAP_DIR] {
            disk::create_private_dir(&dir.join(name))?;
        }
        // The last agent may have died before it synced.
        Ok(Self { dir: dir.to_owned(), is_switch_synced: false.into() })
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
    pub fn load(&self, folder: u64) -> anyhow::Result<StoredRender> {
        let dir = self.path(folder);
        let manifest: RenderManifest =
            disk::load(&dir.join(MANIFEST_FILE))?.context("the render has no manifest")?;
        let mut files = Files::new();
        for (name, digest) in manifest.files {
            let text = fs::read_to_string(dir.join(name.as_str()))
                .with_context(|| format!("cannot read {name}"))?;
            let file = File::new(text);
            ensure!(file.digest() == digest, "{name} has been edited");
            files.insert(name, file);
        }
        Ok(StoredRender {
            folder,
            render: Arc::new(Render::from_files(files, None)?),
            note: manifest.note,
        })
    }

    /// How the files in force differ from `stored`.
    pub fn drift(&self, stored: &StoredRender) -> Vec<String> {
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
        note: ApplyNote,
        base: Option<&StoredRender>,
    ) -> anyhow::Result<StoredRender> {
        self.sync_switch()?;
        let stored =
            StoredRender { folder: self.folders().max().map_or(1, |last| last + 1), render, note };
        let dir = self.path(stored.folder);
        self.fill(&dir, &stored, base)
            .inspect_err(|_| drop(fs::remove_dir_all(&dir)))
            .with_context(|| format!("cannot write {}", dir.display()))?;
        Ok(stored)
    }

    fn fill(
        &self,
        dir: &Path,
        stored: &StoredRender,
        base: Option<&StoredRender>,
    ) -> anyhow::Result<()> {
        let original = |name: &str| {
            let (base, file) = base.zip(stored.render.files().get(name))?;
            let is_same = base.render.files().get(name)?.digest() == file.digest();
            is_same.then(|| self.path(base.folder).join(name))
        };
        // Making every link anew would take longer than all the rest, and the spare has most of them.
        let linked = match base.and_then(|base| self.strip_spare(base, |it| original(it).is_some()))
        {
            Some((spare, linked)) => fs::rename(self.path(spare), dir).map(|()| linked)?,
            None => fs::create_dir(dir).map(|()| BTreeSet::new())?,
        };
        let mut unsynced =
            vec![dir.to_owned(), self.dir.join(RENDERS_DIR), dir.join(MANIFEST_FILE)];
        write_new(&dir.join(MANIFEST_FILE), &disk::encode(&stored.manifest())?)?;
        let files = stored.render.files().iter().map(|(name, file)| (name.as_str(), file));
        for (name, file) in files.filter(|(name, _)| !linked.contains(*name)) {
            let path = dir.join(name);
            if original(name).is_none_or(|original| fs::hard_link(original, &path).is_err()) {
                write_new(&path, file.text().as_bytes())?;
                unsynced.push(path);
            }
        }
        Ok(disk::sync_together(&unsynced)?)
    }

    /// Takes all but wanted links to `base`'s files out of the newest folder that is not in use.
    /// Returns that folder, and the names that are left in it.
    fn strip_spare(
        &self,
        base: &StoredRender,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Option<(u64, BTreeSet<String>)> {
        let spare = self.unused(Some(base)).max()?;
        let originals = inodes(&self.path(base.folder)).ok()?;
        let scrap = || self.dir.join(SCRAP_DIR).join(files::random::random_bits().to_string());
        let mut left = BTreeSet::new();
        for (name, inode) in inodes(&self.path(spare)).ok()? {
            match name.to_str().filter(|it| originals.get(&name) == Some(&inode) && is_wanted(it)) {
                Some(name) => drop(left.insert(name.to_owned())),
                None => fs::rename(self.path(spare).join(name), scrap()).ok()?,
            }
        }
        Some((spare, left))
    }

    fn unused(&self, applied: Option<&StoredRender>) -> impl Iterator<Item = u64> {
        let (own, fallback) = applied.map(|it| (it.folder, it.note.fallback)).unzip();
        let used = [self.current_folder(), own, fallback.flatten()];
        self.folders().filter(move |folder| !used.contains(&Some(*folder)))
    }

    /// A folder in which `current` is the staged render.
    pub fn trial(&self, staged: &StoredRender) -> anyhow::Result<PathBuf> {
        let dir = self.dir.join(TRIAL_DIR);
        point(&dir.join(CURRENT), Path::new("..").join(Self::relative(staged.folder)))?;
        Ok(dir)
    }

    pub fn switch_to(&self, stored: &StoredRender) -> anyhow::Result<()> {
        self.is_switch_synced.set(false);
        point(&self.dir.join(CURRENT), Self::relative(stored.folder))
            .context("cannot switch the proxy's files")
    }

    /// Due before a render is acknowledged, and before the one that it replaced is taken apart.
    pub fn sync_switch(&self) -> anyhow::Result<()> {
        if !self.is_switch_synced.get() {
            disk::sync_dir(&self.dir).context("cannot sync the proxy's folder")?;
            self.is_switch_synced.set(true);
        }
        Ok(())
    }

    pub fn save_note(&self, stored: &StoredRender) -> anyhow::Result<()> {
        disk::save(
            &self.path(stored.folder).join(MANIFEST_FILE),
            &stored.manifest(),
            Survives::PowerLoss,
        )
    }

    /// Leaves a spare folder for the next render, with nothing in it that `applied` lacks.
    pub fn prune(&self, applied: Option<&StoredRender>) {
        let spare = applied.and_then(|it| self.strip_spare(it, |_| true)).map(|(spare, _)| spare);
        let folders = self.unused(applied).filter(|folder| Some(*folder) != spare);
        let scrap = fs::read_dir(self.dir.join(SCRAP_DIR)).into_iter().flatten().flatten();
        for path in folders.map(|folder| self.path(folder)).chain(scrap.map(|it| it.path())) {
            if let Err(error) = disk::remove_any(&path) {
                tracing::warn!("{error:#}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use planner::proxy::render::{Renderer, Site};
    use shared::haproxy::decision::Verdict;

    use super::*;

    const KEY: &str = "site.pem";

    /// Puts a render in force that has this key, and falls back to that folder.
    fn apply(
        renders: &Renders,
        key: &str,
        base: Option<&StoredRender>,
        fallback: Option<u64>,
    ) -> StoredRender {
        let mut files = Renderer::default().render(Site::default()).files().clone();
        files.insert(KEY.parse().unwrap(), File::new(key));
        let render = Arc::new(Render::from_files(files, None).unwrap());
        let reload_decision =
            ReloadDecision { verdict: Verdict::Runtime, reasons: vec![], omitted_reason_count: 0 };
        let note = ApplyNote { fence: Fence::default(), reload_decision, outgrown: None, fallback };
        let stored = renders.stage(render, note, base).unwrap();
        renders.switch_to(&stored).unwrap();
        assert_eq!(renders.drift(&stored), [""; 0]);
        stored
    }

    #[test]
    fn the_spare_folder_keeps_no_old_key_and_passes_on_no_edit() {
        let dir = tempfile::tempdir().unwrap();
        let renders = Renders::open(dir.path()).unwrap();
        let first = apply(&renders, "one", None, None);
        let second = apply(&renders, "two", Some(&first), None);
        renders.prune(Some(&second));
        let spare = renders.path(first.folder);
        assert!(!spare.join(KEY).exists());
        assert_eq!(fs::read_dir(dir.path().join(SCRAP_DIR)).unwrap().count(), 0);

        let main = spare.join("00-main.cfg");
        fs::remove_file(&main).and_then(|()| fs::write(&main, "edited")).unwrap();
        fs::write(spare.join("stray.cfg"), "").unwrap();
        apply(&renders, "three", Some(&second), None);
        assert_eq!(renders.folders().count(), 2, "the spare was not used");
    }

    #[test]
    fn the_folder_to_fall_back_to_is_never_the_spare() {
        let dir = tempfile::tempdir().unwrap();
        let renders = Renders::open(dir.path()).unwrap();
        let good = apply(&renders, "good", None, None);
        let mut last = good.clone();
        for key in ["one", "two", "three"] {
            last = apply(&renders, key, Some(&last), Some(good.folder));
            renders.prune(Some(&last));
            assert_eq!(renders.load(good.folder).unwrap().render.id(), good.render.id());
        }
    }
}

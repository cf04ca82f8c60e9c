//! A copy of one volume, which passes bring up to date. All of this blocks.
//!
//! A pass sets aside every file that is not proven to be the source's, and then fetches what is missing.
//! It never writes to a file that the copy has, so copies can share their files.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::ids::VolumeName;
use shared::base::units::Size;
use shared::wire::copy::{Pass, Stamps, Survey};

use super::stamps;
use crate::keeper::boot_id;
use crate::storage::btrfs;
use crate::storage::trees::{self, FolderLock};

#[derive(Clone)]
pub struct Copy {
    pub folder: PathBuf,
    /// With an ending, the path of each thing that it keeps beside its folder.
    notes: PathBuf,
    pub lock: FolderLock,
}

/// The source's stamps from before the copy's files were fetched.
#[derive(Serialize, Deserialize)]
struct Known {
    /// A power cut may have torn the files since.
    boot: String,
    stamps: Stamps,
}

impl Copy {
    pub fn within(dir: &Path, name: &VolumeName, lock: &FolderLock) -> Self {
        let folder = dir.join(name.as_str());
        Self { notes: folder.clone(), folder, lock: lock.clone() }
    }

    #[must_use]
    pub fn at(self, folder: PathBuf) -> Self {
        Self { folder, ..self }
    }

    /// Where the earlier versions of its files wait, for rsync to build on.
    pub fn aside(&self) -> PathBuf {
        self.notes.with_extension("aside")
    }

    fn stamps_file(&self) -> PathBuf {
        self.notes.with_extension("stamps")
    }

    /// Otherwise it was received as a snapshot, or cloned.
    pub fn was_made_by_passes(&self) -> bool {
        self.stamps_file().exists()
    }

    pub fn is_empty(&self) -> bool {
        trees::entries(&self.folder).next().is_none()
    }

    pub fn known(&self) -> Stamps {
        let known = disk::load::<Known>(&self.stamps_file()).ok().flatten();
        known.filter(|it| it.boot == boot_id()).map(|it| it.stamps).unwrap_or_default()
    }

    fn note(&self, stamps: Stamps) -> anyhow::Result<()> {
        disk::save(&self.stamps_file(), &Known { boot: boot_id(), stamps }, Survives::Crash)
    }

    /// Replaces its folder with the one that `make` makes at the path that it is given.
    pub fn replace(
        &self,
        known: Stamps,
        make: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let draft = self.notes.with_extension("draft");
        trees::remove(&draft)?;
        make(&draft)?;
        // A purge may have come meanwhile, and nothing would ever remove the new folder.
        anyhow::ensure!(
            self.folder == self.notes || self.folder.exists(),
            "the copy was called off"
        );
        trees::remove(&self.folder)?;
        self.note(known)?;
        fs::rename(&draft, &self.folder)
            .with_context(|| format!("cannot make {}", self.folder.display()))?;
        Ok(self.folder.parent().map_or(Ok(()), disk::sync_dir)?)
    }

    pub fn become_clone_of(&self, other: &Self) -> anyhow::Result<()> {
        self.replace(other.known(), |draft| trees::clone(&other.folder, draft, &self.lock))
    }

    /// Leaves only the files that the source still has as they are. Returns the size of the rest.
    pub fn keep_proven(
        &self,
        source: &Survey,
        pass: Pass,
        aside: Option<&Path>,
    ) -> anyhow::Result<Size> {
        let proven: Stamps = self.known().intersection(&source.stamps).copied().collect();
        let mut sieve = Sieve {
            top: &self.folder,
            proven: proven.iter().map(|it| it.0).collect(),
            aside,
            kept: 0,
        };
        aside.map_or(Ok(()), disk::create_private_dir)?;
        sieve
            .sift(&self.folder)
            .with_context(|| format!("cannot prepare {}", self.folder.display()))?;
        self.note(if pass == Pass::First { source.stamps.clone() } else { proven })?;
        Ok(Size(source.size.0.saturating_sub(sieve.kept)))
    }

    /// One pass over a folder of this host. Returns how long it copied, and the folder's size.
    pub fn mirror(&self, source: &Path, pass: Pass) -> anyhow::Result<(std::time::Duration, Size)> {
        disk::create_private_dir(&self.folder)?;
        let survey = stamps::survey(source, pass, SystemTime::now())?;
        let began = std::time::Instant::now();
        let missing = self.keep_proven(&survey, pass, None)?;
        let [theirs, own] =
            [source, &self.folder].map(|it| rustix::fs::statfs(it).map(|it| it.f_type as u32).ok());
        let has_reflinks = theirs == own && matches!(own, Some(btrfs::MAGIC | stamps::XFS));
        if !has_reflinks {
            disk::ensure_room(&self.folder, missing)?;
        }
        let options = ["--update", "--remove-destination", "--reflink=auto"];
        let copied = trees::cp(&options, source, &self.folder, &self.lock);
        // Files come and go under a first pass, and the last meets any fault again.
        if pass == Pass::Last {
            copied?;
        }
        Ok((began.elapsed(), survey.size))
    }
}

struct Sieve<'a> {
    top: &'a Path,
    proven: BTreeSet<u64>,
    aside: Option<&'a Path>,
    kept: u64,
}

impl Sieve<'_> {
    /// Folders that it empties go too, since a file may have their name by now.
    fn sift(&mut self, dir: &Path) -> std::io::Result<()> {
        if !nix::unistd::geteuid().is_root() {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
        }
        for entry in fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()? {
            let (path, it) = (entry.path(), entry.metadata()?);
            if it.is_dir() {
                self.sift(&path)?;
                let _ = fs::remove_dir(&path);
            } else if self.proven.contains(&stamps::looks(&path, self.top, &it)) {
                self.kept += it.blocks() * 512;
            } else if !(it.is_file() && self.move_aside(&path).is_some()) {
                fs::remove_file(&path)?;
            }
        }
        Ok(())
    }

    /// `None` if the file is still there, which costs only speed.
    fn move_aside(&self, path: &Path) -> Option<()> {
        let place = self.aside?.join(path.strip_prefix(self.top).ok()?);
        fs::create_dir_all(place.parent()?).ok()?;
        // It may be another name of this very file, or of one that some other copy has.
        let _ = fs::remove_file(&place);
        // From one subvolume to another, it takes a reflink.
        fs::rename(path, &place)
            .or_else(|_| fs::copy(path, &place).and_then(|_| fs::remove_file(path)))
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_keeps_only_what_is_proven_and_never_writes_to_a_shared_file() {
        // Not in /tmp, whose file system may give no stamps.
        let dir = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let (source, lock) =
            (dir.path().join("source"), FolderLock::take(&dir.path().join("own")).unwrap());
        fs::create_dir_all(source.join("folder")).unwrap();
        for name in ["same", "forged", "gone", "folder/file"] {
            fs::write(source.join(name), "old").unwrap();
        }
        let [copy, clone] =
            ["copy", "clone"].map(|it| Copy::within(&lock.dir, &it.parse().unwrap(), &lock));
        let later = || {
            stamps::survey(&source, Pass::First, SystemTime::now() + 2 * stamps::SETTLING).unwrap()
        };
        copy.mirror(&source, Pass::Last).unwrap();
        let before = later();
        copy.note(before.stamps.clone()).unwrap();
        clone.become_clone_of(&copy).unwrap();

        let (forged, changed_at) =
            (source.join("forged"), |it: fs::Metadata| (it.ctime(), it.ctime_nsec()));
        let old = forged.metadata().unwrap();
        while changed_at(forged.metadata().unwrap()) == changed_at(old.clone()) {
            fs::write(&forged, "new").unwrap();
        }
        fs::File::open(&forged).unwrap().set_modified(old.modified().unwrap()).unwrap();
        fs::remove_file(source.join("gone")).unwrap();
        fs::remove_dir_all(source.join("folder")).unwrap();
        fs::write(source.join("folder"), "new").unwrap();

        let names = |copy: &Copy| -> BTreeSet<_> {
            trees::entries(&copy.folder).map(|it| trees::name_of(&it).to_owned()).collect()
        };
        copy.keep_proven(&later(), Pass::Last, None).unwrap();
        // A file system that gives no stamps proves nothing.
        assert_eq!(
            names(&copy),
            before.stamps.first().map(|_| "same".into()).into_iter().collect()
        );
        copy.mirror(&source, Pass::Last).unwrap();
        let read = |copy: &Copy, name| fs::read_to_string(copy.folder.join(name)).unwrap();
        assert_eq!(names(&copy), ["folder", "forged", "same"].map(String::from).into());
        assert_eq!([read(&copy, "forged"), read(&copy, "folder")], ["new", "new"]);
        assert_eq!([read(&clone, "forged"), read(&clone, "folder/file")], ["old", "old"]);
    }
}

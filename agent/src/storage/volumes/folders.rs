//! Where each volume is. Live data is at the path of its name, and any other copy at `NAME.NUMBER`.
//!
//! Orders name a volume by its number, which never changes. While it is at a name, a link stands at
//! its number. A folder and its link change places in one step, so no crash leaves a doubt. A folder
//! at a name to which no link leads has the number 0.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use files::disk;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use shared::spec::volume::VolumeId;

use super::VOLUMES_DIR;

/// From a slot's folder to that of all volumes.
const UP: &str = "../..";

/// One at a time looks at the folders, or moves them.
pub struct Folders {
    root: PathBuf,
    _guard: MutexGuard<'static, ()>,
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn exchange(a: &Path, b: &Path) -> anyhow::Result<()> {
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)
        .with_context(|| format!("cannot move {} to {}", a.display(), b.display()))?;
    Ok([a, b].into_iter().filter_map(Path::parent).try_for_each(disk::sync_dir)?)
}

impl Folders {
    pub fn lock(state_dir: &Path) -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        Self {
            root: state_dir.join(VOLUMES_DIR),
            _guard: LOCK.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }

    fn named(&self, id: &VolumeId) -> PathBuf {
        self.root.join(id.original().to_string())
    }

    fn numbered(&self, id: &VolumeId) -> PathBuf {
        self.root.join(id.numbered(id.copy.unwrap_or(0)).to_string())
    }

    /// Where one of our links leads.
    fn follow(&self, link: &Path) -> Option<PathBuf> {
        Some(self.root.join(fs::read_link(link).ok()?.strip_prefix(UP).ok()?))
    }

    fn link(&self, at: &Path, to: &Path) -> anyhow::Result<()> {
        if let Some(parent) = at.parent() {
            disk::create_private_dir(parent)?;
        }
        symlink(Path::new(UP).join(to.strip_prefix(&self.root)?), at)?;
        Ok(at.ancestors().skip(1).take(3).try_for_each(disk::sync_dir)?)
    }

    /// The link that leads to a name.
    fn claim_on(&self, name: &Path) -> Option<PathBuf> {
        let within =
            |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path());
        let services =
            within(self.root.clone()).filter(|it| !super::trees::name_of(it).starts_with('.'));
        let mut all = services.flat_map(within).flat_map(within);
        all.find(|link| link != name && self.follow(link).as_deref() == Some(name))
    }

    /// Where it is, or is to be made.
    pub fn find(&self, stored_as: &VolumeId) -> PathBuf {
        let (own, name) = (self.numbered(stored_as), self.named(stored_as));
        let is_first = || {
            stored_as.copy.unwrap_or(0) == 0
                && !exists(&own)
                && self.follow(&name).is_none()
                && self.claim_on(&name).is_none()
        };
        self.follow(&own).unwrap_or_else(|| if is_first() { name.clone() } else { own.clone() })
    }

    /// Sends whatever is at a name back to its number.
    fn vacate(&self, name: &Path) -> anyhow::Result<()> {
        if !exists(name) {
            return Ok(());
        }
        // A link to itself is what a move leaves there for an instant.
        if self.follow(name).is_none() {
            let first = name.with_added_extension("0");
            let link = self
                .claim_on(name)
                .map_or_else(|| self.link(&first, name).map(|()| first.clone()), Ok)?;
            exchange(&link, name)?;
        }
        Ok(fs::remove_file(name)?)
    }

    /// Returns where it is then.
    pub fn set_aside(&self, stored_as: &VolumeId) -> anyhow::Result<PathBuf> {
        let (place, own) = (self.find(stored_as), self.numbered(stored_as));
        if place != own {
            self.vacate(&place)?;
        }
        Ok(own)
    }

    /// Puts it at that name, if it exists.
    pub fn bring(&self, stored_as: &VolumeId, name: &VolumeId) -> anyhow::Result<()> {
        let (place, name) = (self.find(stored_as), self.named(name));
        if place == name || !exists(&place) {
            return Ok(());
        }
        let own = self.set_aside(stored_as)?;
        self.vacate(&name)?;
        self.link(&name, &name)?;
        exchange(&own, &name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_the_live_data_and_each_number_keeps_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let folders = Folders::lock(dir.path());
        let id = |text: &str| text.parse::<VolumeId>().unwrap();
        let stored = ["db/1/data", "db/1/data.1", "db/1/data.2"];
        for name in stored {
            let place = folders.find(&id(name));
            fs::create_dir_all(&place).unwrap();
            fs::write(place.join("mark"), name).unwrap();
        }
        let mark = |place: PathBuf| fs::read_to_string(place.join("mark")).ok();
        let moves = [
            (2, "db/1/data"),
            (0, "db/1/data"),
            (0, "pg/1/base"),
            (1, "db/1/data"),
            (2, "pg/1/base"),
            (0, "db/1/data"),
        ];
        for (index, name) in moves {
            folders.bring(&id(stored[index]), &id(name)).unwrap();
            assert_eq!(mark(folders.root.join(name)).as_deref(), Some(stored[index]));
            assert_eq!(
                stored.map(|it| mark(folders.find(&id(it)))),
                stored.map(|it| Some(it.into()))
            );
        }

        // An order for a copy that is gone must not reach what is at its name now.
        fs::remove_dir_all(folders.set_aside(&id(stored[0])).unwrap()).unwrap();
        folders.bring(&id(stored[1]), &id("db/1/data")).unwrap();
        assert!(!exists(&folders.set_aside(&id("db/1/data.0")).unwrap()));
        assert_eq!(mark(folders.root.join("db/1/data")).as_deref(), Some(stored[1]));
    }
}

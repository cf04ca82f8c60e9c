//! A slot's volumes as they were at one moment, kept on their own node for as long as they are read.
//! All of this blocks.
//!
//! A subvolume of btrfs gets a snapshot. Any other volume has a mirror, whose last pass is made while
//! its writers are frozen, and which is then cloned.
//!
//! `volumes/.instants/SERVICE/SLOT/` holds `mirror/NAME` and `PURPOSE/INSTANT/NAME`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, anyhow, ensure};
use shared::base::ids::{InstantId, VolumeName};
use shared::base::units::Timestamp;
use shared::spec::volume::SlotId;
use shared::wire::copy::{Pass, Purpose, SlotData, StoredVolume, Survey};

use super::copy::Copy;
use super::stamps;
use super::writers::Writer;
use crate::keeper::FreezeRanOut;
use crate::storage::trees::{self, FolderLock};
use crate::storage::{btrfs, volumes};
use crate::wanted::WantedReceiver;

const MIRROR_DIR: &str = "mirror";
/// Before the one under the freeze.
const MOST_FIRST_PASSES: u32 = 3;
/// A replica may start or stop at just that moment.
const TRIES: u32 = 3;

pub struct Instant {
    pub id: InstantId,
    pub at: Timestamp,
    pub lock: FolderLock,
    pub volumes: BTreeMap<VolumeName, Taken>,
}

pub struct Taken {
    pub is_snapshot: bool,
    /// With the stamps of the volume's own files, of those that are the same here.
    pub survey: Survey,
}

/// Where the instants of one slot are.
pub struct Instants {
    state_dir: PathBuf,
    dir: PathBuf,
}

pub fn live_folder(state_dir: &Path, volume: &StoredVolume) -> anyhow::Result<PathBuf> {
    let own = || volumes::folder_of(state_dir, &volume.stored_as);
    let folder = volume.host_path.as_ref().map_or_else(own, |it| it.as_str().into());
    let folder = folder
        .canonicalize()
        .with_context(|| format!("there is no folder {}", folder.display()))?;
    ensure!(
        !state_dir.canonicalize()?.starts_with(&folder),
        "{} holds the agent's own files",
        folder.display()
    );
    Ok(folder)
}

/// One volume of an instant that is being taken.
struct Part {
    name: VolumeName,
    live: PathBuf,
    /// `None` if it gets a snapshot.
    mirror: Option<Copy>,
    survey: Survey,
}

impl Instants {
    pub fn of(state_dir: &Path, slot: &SlotId) -> Self {
        Self {
            state_dir: state_dir.to_owned(),
            dir: volumes::instants_dir(state_dir).join(slot.to_string()),
        }
    }

    pub fn dir_of(&self, purpose: Purpose, id: InstantId) -> PathBuf {
        self.dir.join(purpose.to_string()).join(id.to_string())
    }

    /// An empty one, which no sweep removes while its lock is held.
    pub fn begin(&self, purpose: Purpose) -> anyhow::Result<(InstantId, FolderLock)> {
        let id = InstantId::from_bits(files::random::random_bits());
        Ok((id, FolderLock::take(&self.dir_of(purpose, id))?))
    }

    /// The newest of them that is a snapshot of this very volume, whatever it was taken for.
    pub fn find_parent(
        &self,
        among: &BTreeSet<InstantId>,
        name: &VolumeName,
        volume: &StoredVolume,
    ) -> Option<(InstantId, PathBuf)> {
        let all = trees::entries(&self.dir)
            .flat_map(|it| among.iter().map(move |id| (*id, it.join(id.to_string()))));
        let label = |dir: &Path| dir.join(format!("{name}.of"));
        let own = all.filter(|(_, dir)| {
            fs::read_to_string(label(dir)).is_ok_and(|it| it == volume.stored_as.to_string())
        });
        own.max_by_key(|(_, dir)| label(dir).metadata().and_then(|it| it.modified()).ok())
    }

    pub fn snapshot(
        live: &Path,
        name: &VolumeName,
        volume: &StoredVolume,
        into: &Path,
    ) -> anyhow::Result<()> {
        btrfs::read_only_snapshot(live, &into.join(name.as_str()))?;
        Ok(fs::write(into.join(format!("{name}.of")), volume.stored_as.to_string())?)
    }

    pub fn remove_others(
        &self,
        purpose: Purpose,
        kept: &BTreeSet<InstantId>,
    ) -> anyhow::Result<()> {
        let all = trees::entries(&self.dir.join(purpose.to_string()));
        let mut others =
            all.filter(|it| trees::name_of(it).parse().ok().is_none_or(|id| !kept.contains(&id)));
        others.try_for_each(|it| trees::remove_if_free(&it).map(drop))
    }

    /// Removes those of other purposes, and the mirror with the last.
    pub fn sweep(&self, is_wanted: impl Fn(Purpose) -> bool) -> anyhow::Result<()> {
        let purposes =
            || trees::entries(&self.dir).filter_map(|it| trees::name_of(&it).parse().ok());
        for purpose in purposes().filter(|it| !is_wanted(*it)) {
            self.remove_others(purpose, &BTreeSet::new())?;
            let _ = fs::remove_dir(self.dir.join(purpose.to_string()));
        }
        if purposes().next().is_none() {
            trees::entries(&self.dir).try_for_each(|it| trees::remove_if_free(&it).map(drop))?;
            for empty in self.dir.ancestors().take(2) {
                let _ = fs::remove_dir(empty);
            }
        }
        Ok(())
    }

    /// Snapshots get stamps only with `needs_stamps`, since that takes a look at every file.
    pub fn take(
        &self,
        data: &SlotData,
        purpose: Purpose,
        wanted: &WantedReceiver,
        needs_stamps: bool,
    ) -> anyhow::Result<Instant> {
        let (id, lock) = self.begin(purpose)?;
        let mirrors = FolderLock::take(&self.dir.join(MIRROR_DIR))?;
        let parts = data.volumes.iter().map(|(name, volume)| {
            let live = live_folder(&self.state_dir, volume)?;
            let has_snapshots = volume.host_path.is_none() && btrfs::has_whole_snapshots(&live);
            let mirror = (!has_snapshots).then(|| Copy::within(&mirrors.dir, name, &mirrors));
            Ok(Part { name: name.clone(), live, mirror, survey: Survey::default() })
        });
        let mut parts = parts.collect::<anyhow::Result<Vec<_>>>()?;
        let is_mirrored = |it: &Path| {
            parts.iter().any(|part| {
                part.mirror.is_some() && it.file_stem() == Some(part.name.as_str().as_ref())
            })
        };
        trees::entries(&mirrors.dir)
            .filter(|it| !is_mirrored(it))
            .try_for_each(|it| trees::remove(&it))?;

        let mut tries = 1..TRIES;
        let at = loop {
            approach(&mut parts, data, needs_stamps)?;
            match self.capture(&mut parts, data, wanted, &lock.dir) {
                Ok(at) => break at,
                Err(error) if error.is::<FreezeRanOut>() => return Err(too_slow(data)),
                Err(error) if tries.next().is_none() => return Err(error),
                Err(_) => std::thread::sleep(std::time::Duration::from_secs(1)),
            }
        };
        let finish = |Part { name, live, mirror, mut survey }: Part| {
            if let Some(mirror) = &mirror {
                trees::cp(&["--link"], &mirror.folder, &lock.dir.join(name.as_str()), &lock)?;
                survey.stamps = mirror.known();
            } else if needs_stamps {
                let after = stamps::survey(&live, Pass::Last, SystemTime::now())?;
                survey.stamps.retain(|it| after.stamps.contains(it));
            }
            Ok((name, Taken { is_snapshot: mirror.is_none(), survey }))
        };
        let volumes = parts.into_iter().map(finish).collect::<anyhow::Result<_>>()?;
        Ok(Instant { id, at, lock, volumes })
    }

    /// Returns the moment that it is of.
    fn capture(
        &self,
        parts: &mut [Part],
        data: &SlotData,
        wanted: &WantedReceiver,
        into: &Path,
    ) -> anyhow::Result<Timestamp> {
        trees::entries(into).try_for_each(|it| trees::remove(&it))?;
        // One snapshot is of one moment by itself.
        let needs_freeze = !matches!(parts, [Part { mirror: None, .. }]);
        let circumstances = || {
            let folders = data.volumes.values().map(|it| {
                let folder = live_folder(&self.state_dir, it).ok()?;
                folder.metadata().ok().map(|it| (folder, it.dev(), it.ino()))
            });
            let writers = needs_freeze.then(|| Writer::all(&self.state_dir, wanted, data));
            let starts = data
                .volumes
                .values()
                .filter(|_| needs_freeze)
                .map(|it| volumes::start_count(&it.stored_as));
            (writers.unwrap_or_default(), folders.collect::<Option<Vec<_>>>(), starts.sum::<u64>())
        };
        let before = circumstances();
        let is_in_place = before
            .1
            .as_ref()
            .is_some_and(|all| all.iter().map(|it| &it.0).eq(parts.iter().map(|it| &it.live)));
        ensure!(is_in_place, "its data has moved");
        let freezes = before
            .0
            .iter()
            .map(|it| it.freeze(data.max_freeze))
            .collect::<anyhow::Result<Vec<_>>>()?;
        let at = SystemTime::now().into();
        for (part, volume) in parts.iter_mut().zip(data.volumes.values()) {
            let taken = match &part.mirror {
                Some(mirror) => {
                    mirror.mirror(&part.live, Pass::Last).map(|(_, size)| part.survey.size = size)
                }
                None => Self::snapshot(&part.live, &part.name, volume, into),
            };
            // A freeze that has run out is the likelier cause.
            if let Err(error) = taken {
                return freezes.into_iter().try_for_each(|it| it.end()).and(Err(error));
            }
        }
        let is_unchanged = circumstances() == before;
        freezes.into_iter().try_for_each(|it| it.end())?;
        ensure!(is_unchanged, "its replica started or stopped meanwhile");
        Ok(at)
    }
}

/// Brings the mirrors close while the writers run on.
fn approach(parts: &mut [Part], data: &SlotData, needs_stamps: bool) -> anyhow::Result<()> {
    for pass in 1..=MOST_FIRST_PASSES {
        // A file gets a stamp, and is not copied again, only once it has settled.
        if pass == MOST_FIRST_PASSES {
            std::thread::sleep(stamps::SETTLING);
        }
        let mirrored =
            parts.iter().filter_map(|it| Some(it.mirror.as_ref()?.mirror(&it.live, Pass::First)));
        let times = mirrored.map(|it| Ok(it?.0)).sum::<anyhow::Result<std::time::Duration>>()?;
        if times < data.max_freeze.duration() / 10 {
            break;
        }
    }
    for part in parts.iter_mut().filter(|it| it.mirror.is_none() && needs_stamps) {
        part.survey = stamps::survey(&part.live, Pass::First, SystemTime::now())?;
    }
    Ok(())
}

fn too_slow(data: &SlotData) -> anyhow::Error {
    anyhow!(
        "the files that had changed could not be copied within the `max_freeze` of {}, so the replica was let go on. \
         Keep the volumes on btrfs or XFS, give a backup a `backup.command`, or allow a longer `max_freeze`",
        data.max_freeze
    )
}

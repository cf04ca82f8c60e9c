//! The logs of replicas that are gone: a run's while its result is kept, and any other's just long
//! enough for a follower to read its last words.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use shared::ids::ReplicaId;
use shared::units::Size;

use crate::keeper::log::{CURRENT_FILE, PREVIOUS_FILE};
use crate::replicas::replica_dir;

const ARCHIVE_DIR: &str = "logs";
pub const LINGER: Duration = Duration::from_secs(5);
/// Of a node's whole archive. The oldest go first.
const MAX_SIZE: Size = Size(256 << 20);

pub fn folder(state_dir: &Path, id: ReplicaId) -> PathBuf {
    state_dir.join(ARCHIVE_DIR).join(id.to_string())
}

/// Before the replica's folder is removed. A reader finds all of the log here, or none.
pub fn add(state_dir: &Path, id: ReplicaId) -> std::io::Result<()> {
    let (live, archived) = (replica_dir(state_dir, id), folder(state_dir, id));
    let files = [CURRENT_FILE, PREVIOUS_FILE].into_iter().filter(|it| live.join(it).exists());
    let draft = archived.with_extension("new");
    if archived.exists() {
        return Ok(());
    }
    let _ = fs::remove_dir_all(&draft);
    transport::disk::create_private_dir(&draft).map_err(std::io::Error::other)?;
    for file in files {
        fs::hard_link(live.join(file), draft.join(file))?;
    }
    fs::rename(draft, archived)
}

/// For an id that is used again, which only an administrator's own replica can be.
pub fn forget(state_dir: &Path, id: ReplicaId) {
    let _ = fs::remove_dir_all(folder(state_dir, id));
}

/// Returns whether any is left that only lingers.
pub fn sweep(state_dir: &Path, kept: &BTreeSet<ReplicaId>) -> bool {
    sweep_within(&state_dir.join(ARCHIVE_DIR), kept, LINGER, MAX_SIZE)
}

fn sweep_within(archive: &Path, kept: &BTreeSet<ReplicaId>, linger: Duration, limit: Size) -> bool {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let dated = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry));
    let mut logs: Vec<_> = entries(archive).filter_map(dated).collect();
    logs.sort_by_key(|(added, _)| std::cmp::Reverse(*added));
    let (mut total, mut any_lingers) = (0, false);
    for (added, entry) in logs {
        let is_kept =
            entry.file_name().to_string_lossy().parse().is_ok_and(|id| kept.contains(&id));
        let lingers = !is_kept && added.elapsed().is_ok_and(|age| age < linger);
        let is_wanted = is_kept || lingers;
        any_lingers |= lingers;
        if is_wanted {
            let sizes = entries(&entry.path()).filter_map(|file| Some(file.metadata().ok()?.len()));
            total += sizes.sum::<u64>();
        }
        if !is_wanted || total > limit.0 {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    any_lingers
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_recent_logs_and_kept_ones_stay_and_the_oldest_give_way() {
        let dir = tempfile::tempdir().unwrap();
        let ids = [0, 1, 2, 3].map(ReplicaId::from_bits);
        for (hours, id) in (0..).zip(ids) {
            fs::create_dir_all(replica_dir(dir.path(), id)).unwrap();
            fs::write(replica_dir(dir.path(), id).join(CURRENT_FILE), [0; 100]).unwrap();
            add(dir.path(), id).unwrap();
            let added = SystemTime::now() - Duration::from_secs(3600 * hours);
            fs::File::open(folder(dir.path(), id)).unwrap().set_modified(added).unwrap();
        }
        let left_by = |limit| {
            let (archive, kept) = (dir.path().join(ARCHIVE_DIR), [ids[2], ids[3]].into());
            sweep_within(&archive, &kept, Duration::from_secs(600), Size(limit));
            ids.map(|id| folder(dir.path(), id).join(CURRENT_FILE).exists())
        };
        assert_eq!(left_by(300), [true, false, true, true]);
        assert_eq!(left_by(299), [true, false, true, false]);
    }
}

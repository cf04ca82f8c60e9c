//! The logs of replicas that are gone: a replica's for a week, and a run's while its result is kept.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::ids::{ReplicaId, ServiceName, Slot};
use shared::base::units::{Size, Timestamp};
use shared::wire::logs::{KeptLog, KeptLogs, LogQuery, line_count};
use shared::wire::replica::WantedReplica;

use crate::keeper::log::{CURRENT_FILE, PREVIOUS_FILE, Reader};
use crate::layout::replica_dir;

const ARCHIVE_DIR: &str = "logs";
/// Says whose log a folder holds.
const LABEL_FILE: &str = "label.json";
/// Its time is that of the newest log that had to give way.
const EVICTION_FILE: &str = "logs-evicted";
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
/// A log without a label stays just long enough for a follower to read its last words.
pub const LINGER: Duration = Duration::from_secs(5);
/// What a log counts as at least, which bounds their number.
const LEAST_BYTES: u64 = 64 << 10;
/// Of a node's whole archive. The oldest go first.
const MAX_SIZE: Size = Size(256 << 20);

#[derive(Serialize, Deserialize)]
pub struct Label {
    service: ServiceName,
    slot: Slot,
}

/// For a replica that is about to be stopped.
pub fn label(state_dir: &Path, replica: &WantedReplica) {
    let full_name = replica.project.as_ref().map(|it| replica.service.within(it));
    let label = Label { service: full_name.unwrap_or(replica.service.clone()), slot: replica.slot };
    // It fails for one that was never started, and so has no log.
    let _ =
        disk::save(&replica_dir(state_dir, replica.id).join(LABEL_FILE), &label, Survives::Crash);
}

pub fn folder(state_dir: &Path, id: ReplicaId) -> PathBuf {
    state_dir.join(ARCHIVE_DIR).join(id.to_string())
}

/// Before the replica's folder is removed. A reader finds all of the log here, or none.
pub fn add(state_dir: &Path, id: ReplicaId) -> std::io::Result<()> {
    let (live, archived) = (replica_dir(state_dir, id), folder(state_dir, id));
    let files =
        [CURRENT_FILE, PREVIOUS_FILE, LABEL_FILE].into_iter().filter(|it| live.join(it).exists());
    let draft = archived.with_extension("new");
    if archived.exists() {
        return Ok(());
    }
    let _ = fs::remove_dir_all(&draft);
    disk::create_private_dir(&draft).map_err(std::io::Error::other)?;
    for file in files {
        fs::hard_link(live.join(file), draft.join(file))?;
    }
    fs::rename(draft, archived)
}

/// For an id that is used again, which only an administrator's own replica can be.
pub fn forget(state_dir: &Path, id: ReplicaId) {
    let _ = fs::remove_dir_all(folder(state_dir, id));
}

fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

/// Each with when it was added, newest first.
fn logs(state_dir: &Path) -> Vec<(SystemTime, Option<ReplicaId>, PathBuf)> {
    let dated = |entry: fs::DirEntry| {
        Some((
            entry.metadata().ok()?.modified().ok()?,
            entry.file_name().to_string_lossy().parse().ok(),
            entry.path(),
        ))
    };
    let mut logs: Vec<_> = entries(&state_dir.join(ARCHIVE_DIR)).filter_map(dated).collect();
    logs.sort_by_key(|(added, ..)| std::cmp::Reverse(*added));
    logs
}

/// The last lines of a service's replicas, all together. A bare name stands for any project.
pub fn read(state_dir: &Path, service: &ServiceName, query: LogQuery) -> KeptLogs {
    let (most, mut found, mut times) = (line_count(query.tail), Vec::new(), Vec::new());
    for (added, replica, folder) in logs(state_dir) {
        // No line of this log, or of an older one, could be among the last.
        let floor = times.last().copied().filter(|_| times.len() == most).or(query.since);
        if floor.is_some_and(|floor| Timestamp::from(added) < floor) {
            break;
        }
        let (Some(replica), Ok(Some(Label { service: owner, slot }))) =
            (replica, disk::load(&folder.join(LABEL_FILE)))
        else {
            continue;
        };
        if (owner == *service || owner.bare() == *service || owner == service.bare())
            && query.slot.is_none_or(|it| it == slot)
        {
            let mut lines = Reader::open(&folder).last(most).lines;
            lines.retain(|line| floor.is_none_or(|floor| line.at >= floor));
            times.extend(lines.iter().map(|line| line.at));
            times.sort_by(|a, b| b.cmp(a));
            times.truncate(most);
            found.push(KeptLog { replica, slot, lines });
        }
    }
    let evicted = fs::metadata(state_dir.join(EVICTION_FILE)).and_then(|it| it.modified());
    KeptLogs {
        logs: found,
        kept_since: evicted.into_iter().fold(SystemTime::now() - WEEK, Ord::max).into(),
    }
}

/// Returns whether any is left that only lingers.
pub fn sweep(state_dir: &Path, kept: &BTreeSet<ReplicaId>) -> bool {
    sweep_within(state_dir, kept, MAX_SIZE)
}

fn sweep_within(state_dir: &Path, kept: &BTreeSet<ReplicaId>, limit: Size) -> bool {
    let (mut total, mut any_lingers, mut evicted) = (0, false, None);
    for (added, id, folder) in logs(state_dir) {
        let age = added.elapsed().unwrap_or_default();
        let is_kept = id.is_some_and(|id| kept.contains(&id))
            || (age < WEEK && folder.join(LABEL_FILE).exists());
        let is_wanted = is_kept || age < LINGER;
        any_lingers |= is_wanted && !is_kept;
        if is_wanted {
            let sizes = entries(&folder).filter_map(|file| Some(file.metadata().ok()?.len()));
            total += sizes.sum::<u64>().max(LEAST_BYTES);
            evicted = evicted.or((total > limit.0).then_some(added));
        }
        if !is_wanted || total > limit.0 {
            let _ = fs::remove_dir_all(folder);
        }
    }
    if let Some(time) = evicted {
        let _ =
            fs::File::create(state_dir.join(EVICTION_FILE)).and_then(|it| it.set_modified(time));
    }
    any_lingers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_stay_a_week_and_runs_while_they_are_kept_and_the_oldest_give_way() {
        let (dir, service) = (tempfile::tempdir().unwrap(), "web".parse::<ServiceName>().unwrap());
        // Each is so many hours old, and is a replica or not.
        let logs = [(0, true), (1, false), (160, true), (170, true), (900, false)];
        let ids = [0, 1, 2, 3, 4].map(ReplicaId::from_bits);
        let ago = |hours: u64| SystemTime::now() - Duration::from_secs(3600 * hours);
        for (id, (hours, is_replica)) in ids.into_iter().zip(logs) {
            let live = replica_dir(dir.path(), id);
            fs::create_dir_all(&live).unwrap();
            fs::write(
                live.join(CURRENT_FILE),
                format!("{} {hours}\n", Timestamp::from(ago(hours))),
            )
            .unwrap();
            if is_replica {
                let label = Label { service: service.clone(), slot: Slot(1) };
                disk::save(&live.join(LABEL_FILE), &label, Survives::Crash).unwrap();
            }
            add(dir.path(), id).unwrap();
            fs::File::open(folder(dir.path(), id)).unwrap().set_modified(ago(hours)).unwrap();
        }
        let left_by = |count| {
            sweep_within(dir.path(), &[ids[4]].into(), Size(count * LEAST_BYTES));
            ids.map(|id| folder(dir.path(), id).exists())
        };
        let kept = |tail| read(dir.path(), &service, LogQuery { tail, ..LogQuery::default() });
        let lines = |tail| -> Vec<_> {
            kept(tail).logs.into_iter().flat_map(|it| it.lines).map(|it| it.text).collect()
        };
        assert_eq!(left_by(3), [true, false, true, false, true]);
        assert_eq!(
            (lines(None), lines(Some(1))),
            (vec!["0".into(), "160".into()], vec!["0".into()])
        );
        assert!(kept(None).kept_since < ago(167).into());
        assert_eq!(left_by(1), [true, false, false, false, false]);
        assert!(kept(None).kept_since > ago(161).into());
    }
}

//! Backs up one slot: an instant of its volumes, or the output of its own dump command.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use files::disk;
use files::restic::{Content, Fault, Restic, VOLUME_TAG};
use shared::base::ids::RequestId;
use shared::base::units::Size;
use shared::wire::backup::{BackedUp, BackupOrder, DUMP_FILE, Dump};
use shared::wire::copy::Purpose;
use shared::wire::exec::{ExecRequest, Frame};
use shared::wire::replica::WantedSet;
use shared::wire::{Problem, ProblemCode};
use tokio::io::AsyncWriteExt;

use super::ORDER_PATIENCE;
use super::instants::Instants;
use crate::layout::replica_dir;
use crate::runtime::exec_sessions::ExecSessions;
use crate::storage::{blocking, cannot_store};
use crate::wanted::WantedReceiver;

/// How much of a dump is written between two looks at the disk's room.
const DUMP_STRIDE: u64 = 16 << 20;

pub async fn run(
    state_dir: &Path,
    mut wanted: WantedReceiver,
    exec: &ExecSessions,
    order: BackupOrder,
) -> Result<BackedUp, Problem> {
    // An order that a new coordinator repeats waits for the first, and its pruning.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let (slot, number) = (order.data.slot.clone(), order.number);
    let is_wanted = |set: &Option<Arc<WantedSet>>| {
        set.as_ref().is_some_and(|it| it.backups.get(&slot) == Some(&number))
    };
    if tokio::time::timeout(ORDER_PATIENCE, wanted.wait_for(is_wanted)).await.is_err() {
        return Err(Problem::new(ProblemCode::Unavailable, "the node's orders lack this backup"));
    }
    let mut watched = wanted.clone();
    let work = async {
        let _turn = TURN.lock().await;
        back_up(state_dir, wanted, exec, order).await.map_err(cannot_store)
    };
    tokio::select! {
        done = work => done,
        _ = watched.wait_for(|set| !is_wanted(set)) => Err(Problem::new(ProblemCode::Conflict, "the backup was called off")),
    }
}

async fn back_up(
    state_dir: &Path,
    wanted: WantedReceiver,
    exec: &ExecSessions,
    order: BackupOrder,
) -> anyhow::Result<BackedUp> {
    let BackupOrder { data, dump, upkeep, repository, number: _ } = order;
    let repository = repository.context("the order names no repository")?;
    let is_folder = repository.place.starts_with('/');
    let (restic, instants) =
        (Restic::new(repository, state_dir), Instants::of(state_dir, &data.slot));
    // Before any replica is held still for nothing.
    match restic.keys().await {
        Err(error) if is_folder && error.fault == Fault::Missing => {
            bail!(
                "{error}. The coordinator and every node must have the same folder there, such as a mount of NFS"
            )
        }
        keys => drop(keys?),
    }
    let (lock, at, names, tags) = if let Some(dump) = dump {
        let ((_, lock), at) =
            (blocking(move || instants.begin(Purpose::Backup)).await?, SystemTime::now().into());
        write_dump(state_dir, exec, dump, &lock.dir).await?;
        (lock, at, vec![DUMP_FILE.into()], vec![DUMP_FILE.into()])
    } else {
        let instant =
            blocking(move || instants.take(&data, Purpose::Backup, &wanted, false)).await?;
        let names: Vec<_> = instant.volumes.keys().map(ToString::to_string).collect();
        let tags = names.iter().map(|name| format!("{VOLUME_TAG}{name}")).collect();
        (instant.lock, instant.at, names, tags)
    };
    let content = Content { dir: &lock.dir, names, tags, at, lock: Some(&lock.file) };
    restic.back_up(content, upkeep, &lock.dir.join(".trial")).await
}

/// To a file, so that a dump which fails half way never becomes a backup.
async fn write_dump(
    state_dir: &Path,
    exec: &ExecSessions,
    Dump { replica, command }: Dump,
    dir: &Path,
) -> anyhow::Result<()> {
    let id = RequestId::from_bits(files::random::random_bits());
    let request = ExecRequest { id, slot: None, command, terminal: None };
    request.check()?;
    let mut session = exec.begin(request, &replica_dir(state_dir, replica)).await?;
    let _ = exec.feed(id, &Frame::EndOfInput.encode()).await;
    let (mut file, mut size) = (tokio::fs::File::create(dir.join(DUMP_FILE)).await?, 0);
    loop {
        match session.next_frame().await.context("`backup.command` broke off")? {
            Frame::Stdout(bytes) => {
                if size / DUMP_STRIDE < (size + bytes.len() as u64) / DUMP_STRIDE {
                    disk::ensure_room(dir, Size(DUMP_STRIDE)).context("the dump does not fit")?;
                }
                size += bytes.len() as u64;
                file.write_all(&bytes).await?;
            }
            Frame::Exited(0) => break,
            // What it has printed is not for everyone who reads `status`.
            Frame::Exited(code) => bail!(
                "`backup.command` exited with status {code}; `tidewall exec` shows what it says"
            ),
            Frame::Failed(why) => bail!("`backup.command` failed: {why}"),
            _ => {}
        }
    }
    ensure!(size > 0, "`backup.command` printed nothing; its output is what is backed up");
    Ok(file.flush().await?)
}

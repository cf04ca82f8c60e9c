//! Turns a backup into a state folder. What the folder held is set aside, never deleted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use files::disk::{self, Lock, Survives};
use shared::api::recovery::HoldCause;
use shared::base::digest::Digest;
use shared::base::units::{Now, Timestamp};
use state::records::{Mark, Record};
use transport::pki::ca::Authority;

use super::read::{Sink, read};
use super::rekey::{RestoredKeys, choose_keys};
use crate::state_dir::{BLOBS_DIR, STORE_FILE, give_to, is_key_file};
use crate::store::{Sqlite, Store};

/// While the backup is read. The folder's own state is still whole.
const UNPACKING_DIR: &str = "restore-unpacking";
/// While the two change places. The folder's state is neither the old nor the new.
const SWAPPING_DIR: &str = "restore-swapping";

pub fn holds_a_fleet(dir: &Path) -> bool {
    Authority::exists_in(dir) || dir.join(STORE_FILE).exists()
}

pub fn ensure_not_interrupted(dir: &Path) -> anyhow::Result<()> {
    ensure!(
        !dir.join(SWAPPING_DIR).exists(),
        "a restore into {} was interrupted; run `tidewall restore` again",
        dir.display()
    );
    Ok(())
}

struct Unpacking {
    dir: PathBuf,
    store: Sqlite,
}

impl Sink for Unpacking {
    fn key(&mut self, name: &str, content: &[u8]) -> anyhow::Result<()> {
        disk::replace(&self.dir.join(name), content, Survives::PowerLoss)
    }

    fn records(&mut self, records: &[Record]) -> anyhow::Result<()> {
        let writes: Vec<_> = records.iter().map(|it| (it.key(), Some(it.clone()))).collect();
        self.store.commit(&writes).context("cannot write the store")
    }

    fn artifact(&mut self, digest: Digest, content: &mut dyn Read) -> anyhow::Result<()> {
        let mut write = || {
            let mut file = File::create(self.dir.join(BLOBS_DIR).join(digest.hex()))?;
            io::copy(content, &mut file)?;
            file.sync_data()
        };
        write().with_context(|| format!("cannot restore artifact {}", digest.short()))
    }
}

/// The backup cannot know which of them have been revoked since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tokens {
    Dropped,
    Kept,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub tokens: Tokens,
    /// For a backup from before a rotation whose keys are lost, or one that has leaked.
    pub wants_new_ca: bool,
}

pub struct Restored {
    /// Where the folder's earlier state now is, if it had any.
    pub set_aside: Option<PathBuf>,
    pub keys: RestoredKeys,
}

/// Into `dir`, which is to take the place of what `state_dir` has.
fn unpack(
    input: impl Read,
    dir: &Path,
    state_dir: &Path,
    Options { tokens, wants_new_ca }: Options,
) -> anyhow::Result<RestoredKeys> {
    disk::create_private_dir(&dir.join(BLOBS_DIR))?;
    let mut sink = Unpacking { dir: dir.to_owned(), store: Sqlite::open(&dir.join(STORE_FILE))? };
    let (summary, mut fleet) = read(input, &mut sink)?;
    let now = Now { moment: fleet.counters().clock, wall: SystemTime::now().into() };
    let cause = HoldCause::Restored { backup_at: summary.created_at };
    if tokens == Tokens::Dropped {
        fleet.forget_tokens();
    }
    let keys = choose_keys((&mut fleet, &mut sink.store), dir, state_dir, wants_new_ca)?;
    fleet.begin_hold(cause, Mark::of(fleet.counters()), now);
    sink.store.commit(&fleet.uncommitted()).context("cannot write the store")?;
    if keys != RestoredKeys::Backup {
        sink.store.forget_history().context("cannot write the store")?;
    }
    disk::sync_dir(&dir.join(BLOBS_DIR))?;
    Ok(keys)
}

fn move_entries(from: &Path, to: &Path, which: impl Fn(&str) -> bool) -> io::Result<()> {
    for entry in fs::read_dir(from)?.collect::<Result<Vec<_>, _>>()? {
        if which(&entry.file_name().to_string_lossy()) {
            fs::rename(entry.path(), to.join(entry.file_name()))?;
        }
    }
    disk::sync_dir(to)
}

pub fn restore(input: impl Read, dir: &Path, options: Options) -> anyhow::Result<Restored> {
    let _lock = Lock::on_state_dir(dir).context("the coordinator must be stopped first")?;
    let (unpacking, swapping) = (dir.join(UNPACKING_DIR), dir.join(SWAPPING_DIR));
    let owner = fs::metadata(dir)?;
    give_to(&owner, &dir.join("lock"))?;
    disk::remove_tree(&unpacking)?;
    let keys = unpack(input, &unpacking, dir, options)
        .inspect_err(|_| drop(disk::remove_tree(&unpacking)))?;
    give_to(&owner, &unpacking).context("cannot give the files to the folder's owner")?;

    let swap = || -> anyhow::Result<Option<PathBuf>> {
        disk::create_private_dir(&swapping)?;
        disk::sync_dir(dir)?;
        let aside = dir.join(format!("replaced-{}", Timestamp::from(SystemTime::now())));
        disk::create_private_dir(&aside)?;
        let is_state = |name: &str| {
            is_key_file(name)
                || name.starts_with(STORE_FILE)
                || [BLOBS_DIR, crate::etcd::access::FILE].contains(&name)
        };
        move_entries(dir, &aside, is_state)?;
        move_entries(&unpacking, dir, |_| true)?;
        fs::remove_dir(&unpacking)?;
        fs::remove_dir(&swapping)?;
        disk::sync_dir(dir)?;
        // It can be removed only if it is empty.
        Ok(fs::remove_dir(&aside).is_err().then_some(aside))
    };
    let set_aside =
        swap().with_context(|| format!("cannot put the restored state in {}", dir.display()))?;
    Ok(Restored { set_aside, keys })
}

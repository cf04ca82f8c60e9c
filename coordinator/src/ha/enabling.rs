//! From one coordinator to several: the store moves to etcd, and each newcomer gets the keys.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use files::disk::{self, Lock, Survives};
use shared::api::coordinators::{CoordinatorFiles, EtcdAccess};
use shared::spec::secret::Opaque;
use state::records::Record;
use transport::pki::ca::{self, Authority, CA_FILE};

use super::enrolment::{FOLDER, LEADER};
use crate::etcd::{CALL_TIMEOUT, Etcd, Range, Revision, Unchanged, access};
use crate::keys::Keys;
use crate::keys::folder::{self, FORMER_FILE, ROTATION_FILE};
use crate::lease::Lease;
use crate::state_dir::{give_to, is_key_file};
use crate::store::{EtcdStore, Store, Term};
use crate::{client_files, vault};

const NEEDED: [&str; 4] = [access::FILE, CA_FILE, ca::KEY_FILE, vault::KEY_FILE];

/// Checks that etcd answers, and that no coordinator has ever used the prefix.
pub async fn check_vacant(etcd: Etcd) -> anyhow::Result<()> {
    let page = etcd.range(&Range { limit: 1, ..Range::under(FOLDER) }, CALL_TIMEOUT).await?;
    ensure!(page.entries.is_empty(), taken(&etcd));
    Ok(())
}

fn taken(etcd: &Etcd) -> String {
    format!(
        "etcd has a fleet under {0} already. Choose another prefix, or if that fleet is gone, run \
         `etcdctl del --prefix {0}`",
        etcd.prefix()
    )
}

/// In one commit. The move counts only once `etcd.toml` is written; until then the old store does.
pub fn copy_to_etcd(
    from: &mut dyn Store,
    etcd: &Etcd,
    access: &EtcdAccess,
    dir: &Path,
) -> anyhow::Result<()> {
    let while_nobody_leads = Unchanged(LEADER.into(), Revision::default());
    let term = Term { fence: while_nobody_leads, lease: Lease::endless() };
    let mut to = EtcdStore::open(etcd.clone(), term)?;
    ensure!(to.load()?.is_empty(), taken(etcd));
    let mut writes = Vec::new();
    from.snapshot()?.for_each(&mut |json| {
        let record: Record = serde_json::from_str(json)?;
        writes.push((record.key(), Some(record)));
        Ok(())
    })?;
    to.commit(&writes)?;
    access::save(dir, access)
}

/// Every key but the first administrator's, which each coordinator makes for itself.
pub fn files_for_newcomer(dir: &Path, keys: &Keys) -> anyhow::Result<CoordinatorFiles> {
    let access = access::load(dir)?.context("there is no etcd.toml")?;
    let shared = keys
        .files()?
        .into_iter()
        .filter(|(name, _)| !client_files::OWN_FILES.contains(&name.as_str()));
    let mut files: std::collections::BTreeMap<_, _> =
        shared.map(|(name, key)| (name, Opaque(key.into()))).collect();
    files.extend(access::files(&access)?);
    Ok(CoordinatorFiles { files })
}

/// Returns whether the folder has changed. One that has them already, for this prefix, keeps its own.
pub fn take_in_files(
    dir: &Path,
    CoordinatorFiles { files }: &CoordinatorFiles,
) -> anyhow::Result<bool> {
    for needed in NEEDED {
        ensure!(files.contains_key(needed), "the coordinator did not send {needed}");
    }
    if Authority::exists_in(dir) {
        let text =
            |name| files.get(name).map(|it| String::from_utf8_lossy(&it.0)).unwrap_or_default();
        let own_ca = fs::read_to_string(dir.join(CA_FILE))?;
        let is_ours = [CA_FILE, FORMER_FILE].iter().any(|it| folder::is_among(&text(*it), &own_ca));
        ensure!(is_ours, "it belongs to the coordinator of another fleet");
        // After a restore the fleet has a new prefix, and the old one would have a leader of its own.
        let prefix = |text: &[u8]| toml::from_slice::<toml::Table>(text).ok()?.remove("prefix");
        let own = fs::read(dir.join(access::FILE)).unwrap_or_default();
        if prefix(&own) == prefix(&files[access::FILE].0)
            && own_ca == text(CA_FILE)
            && files.contains_key(ROTATION_FILE) == dir.join(ROTATION_FILE).exists()
            && NEEDED.iter().all(|name| dir.join(name).exists())
        {
            return Ok(false);
        }
    }
    let _lock = Lock::on_state_dir(dir)?;
    // It would count instead of the files that follow.
    disk::remove_any(&dir.join(ROTATION_FILE))?;
    // With the first, no new fleet can begin here. Without the last, no coordinator starts.
    let mut files: Vec<_> = files.iter().collect();
    files.sort_by_key(|(name, _)| (*name != access::FILE, *name == CA_FILE));
    for (name, content) in files {
        ensure!(is_key_file(name) || name == access::FILE, "the coordinator sent {name:?}");
        disk::replace(&dir.join(name), &content.0, Survives::PowerLoss)?;
    }
    give_to(&fs::metadata(dir)?, dir).context("cannot give the files to the folder's owner")?;
    Ok(true)
}

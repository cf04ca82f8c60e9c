//! Puts a restored store under other keys than its backup has.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use files::disk;
use serde::Serialize;
use shared::wire::credentials::CaTrust;
use state::fleet::Fleet;
use state::records::{CaRecord, RotationStep};
use transport::pki::key_set::FleetKeys;

use crate::keys::{folder, records};
use crate::store::Store;
use crate::vault::{Rekeying, Vault};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoredKeys {
    /// The backup's own.
    Backup,
    /// The state folder has those of a later rotation, which the nodes go by.
    Folder,
    /// Every node needs a fresh join token.
    New,
}

/// Without an old CA that it has yet to retire, since the nodes may have dropped that by now.
fn keep_own_keys(fleet: &mut Fleet, unpacked: &Path) -> anyhow::Result<RestoredKeys> {
    let record = fleet.ca().clone();
    if let Some(rotation) = record.rotation.filter(|it| it.step >= RotationStep::Switching) {
        let held = folder::read(unpacked, true)?;
        let keys = record.trust.and_then(|it| held.arranged_as(CaTrust::only(it.issuer)));
        let keys = keys.context("it lacks the keys that its records name")?;
        fleet.end_certificates_of_old_ca(&rotation.carried_over);
        fleet.set_ca(CaRecord { left_out: record.left_out, ..records::describing(&keys) });
        folder::save(unpacked, &keys)?;
    }
    Ok(RestoredKeys::Backup)
}

/// `unpacked` has the backup's files, and `dir` those that it is to replace.
pub fn choose_keys(
    (fleet, store): (&mut Fleet, &mut dyn Store),
    unpacked: &Path,
    dir: &Path,
    wants_new: bool,
) -> anyhow::Result<RestoredKeys> {
    let present = folder::read(dir, true).ok().filter(|it| !it.own.former.is_empty());
    if present.is_none() && !wants_new {
        return keep_own_keys(fleet, unpacked);
    }
    let old = folder::read(unpacked, fleet.has_secrets())?;
    let later = present.filter(|it| it.are_later_than(Some(old.trust())));
    let (keys, choice) = match (later, wants_new) {
        (None, false) => return keep_own_keys(fleet, unpacked),
        (Some(later), false) => (later, RestoredKeys::Folder),
        (later, true) => {
            let latest = later.as_ref().unwrap_or(&old).sets().max_by_key(|it| it.former.len());
            let own = latest.unwrap_or(&old.own).successor()?;
            (FleetKeys { own, other: None }, RestoredKeys::New)
        }
    };
    let from =
        old.sets().map(|it| Vault::of(&it.secrets).map(Arc::new)).collect::<Result<_, _>>()?;
    fleet.reseal(&Rekeying { from, to: Arc::new(Vault::of(&keys.own.secrets)?) });
    for (operation, plan) in records::plans_without_sealed_values(fleet, store)? {
        fleet.keep_plan(operation, plan);
    }
    fleet.forget_tokens();
    fleet.end_certificates_of_old_ca(&Default::default());
    let left_out = fleet.nodes().map(|it| it.id).filter(|_| wants_new).collect();
    fleet.set_ca(CaRecord { left_out, ..records::describing(&keys) });
    folder::save(unpacked, &keys)?;
    // The first administrator's in the backup are from the old CA.
    for name in crate::client_files::OWN_FILES {
        disk::remove_any(&unpacked.join(name))?;
        if choice == RestoredKeys::Folder && dir.join(name).exists() {
            std::fs::copy(dir.join(name), unpacked.join(name))?;
        }
    }
    Ok(choice)
}

//! The fleet's keys in a coordinator's state folder.
//!
//! They are in several files, and must change together. So each change is first written whole to
//! `rotation.key`, which counts for as long as it is there. It stays while there are two sets.

use std::fs;
use std::path::Path;

use anyhow::Context;
use files::ballast;
use files::disk::{self, Survives};
use transport::pki::ca::{self, Authority, CA_FILE};
use transport::pki::key_set::{FleetKeys, KeySet};
use transport::pki::tls;

use crate::vault;

pub const ROTATION_FILE: &str = "rotation.key";
/// Nothing trusts them. They tell an older backup or folder of this fleet from another fleet's.
pub const FORMER_FILE: &str = "former-cas.pem";

fn certificates(bundle: &str) -> impl Iterator<Item = String> {
    let parts = bundle.split_inclusive("-----END CERTIFICATE-----");
    parts.map(str::trim).filter(|it| !it.is_empty()).map(|it| format!("{it}\n"))
}

/// Whether `former`, the text of [`FORMER_FILE`], has the first CA of `pem`.
pub fn is_among(former: &str, pem: &str) -> bool {
    certificates(pem).next().is_some_and(|ca| certificates(former).any(|it| it == ca))
}

/// It writes nothing, but for the key of a fleet that has no secrets yet.
pub fn read(dir: &Path, has_secrets: bool) -> anyhow::Result<FleetKeys> {
    if let Some(keys) = disk::load(&dir.join(ROTATION_FILE))? {
        return Ok(keys);
    }
    let text = |name| {
        let file = dir.join(name);
        fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))
    };
    let certificate = certificates(&text(CA_FILE)?).next().unwrap_or_default();
    let former = if dir.join(FORMER_FILE).exists() { text(FORMER_FILE)? } else { String::new() };
    let own = KeySet {
        id: tls::fingerprint(&certificate).with_context(|| format!("bad {CA_FILE}"))?,
        certificate,
        key: text(ca::KEY_FILE)?,
        secrets: vault::load_key(dir, has_secrets)?,
        former: certificates(&former).collect(),
    };
    Ok(FleetKeys { own, other: None })
}

/// Makes those of a new fleet, and finishes a change that was cut short.
pub fn open(dir: &Path, has_secrets: bool) -> anyhow::Result<FleetKeys> {
    let is_changing = dir.join(ROTATION_FILE).exists();
    if !is_changing {
        Authority::open_or_create(dir)?;
    }
    let keys = read(dir, has_secrets)?;
    if is_changing {
        unpack(dir, &keys)?;
    }
    Ok(keys)
}

pub fn save(dir: &Path, keys: &FleetKeys) -> anyhow::Result<()> {
    ballast::make_room(dir);
    disk::save(&dir.join(ROTATION_FILE), keys, Survives::PowerLoss)?;
    unpack(dir, keys)
}

fn unpack(dir: &Path, keys: &FleetKeys) -> anyhow::Result<()> {
    let own = &keys.own;
    let files = [
        (FORMER_FILE, own.former.concat().into_bytes()),
        (vault::KEY_FILE, disk::encode(&own.secrets)?),
        (ca::KEY_FILE, own.key.clone().into_bytes()),
        (CA_FILE, keys.bundle(own).into_bytes()),
    ];
    for (name, content) in files {
        if fs::read(dir.join(name)).unwrap_or_default() != content {
            disk::replace(&dir.join(name), &content, Survives::PowerLoss)?;
        }
    }
    if keys.other.is_none() {
        disk::remove_any(&dir.join(ROTATION_FILE))?;
        disk::sync_dir(dir)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 4] = [FORMER_FILE, vault::KEY_FILE, ca::KEY_FILE, CA_FILE];

    fn contents(dir: &Path) -> Vec<Option<Vec<u8>>> {
        FILES.iter().chain(&[ROTATION_FILE]).map(|name| fs::read(dir.join(name)).ok()).collect()
    }

    #[test]
    fn a_change_that_is_cut_short_after_any_file_is_finished_at_the_next_start() {
        let whole = tempfile::tempdir().unwrap();
        let old = open(whole.path(), false).unwrap().own;
        let new = old.successor().unwrap();
        for (own, other) in [(&old, Some(&new)), (&new, Some(&old)), (&new, None)] {
            let keys = FleetKeys { own: own.clone(), other: other.cloned() };
            let before = contents(whole.path());
            save(whole.path(), &keys).unwrap();
            let after = contents(whole.path());
            assert_eq!(whole.path().join(ROTATION_FILE).exists(), other.is_some());
            for written in 0..=FILES.len() {
                let cut = tempfile::tempdir().unwrap();
                for (at, name) in FILES.iter().enumerate() {
                    if let Some(content) = if at < written { &after[at] } else { &before[at] } {
                        fs::write(cut.path().join(name), content).unwrap();
                    }
                }
                disk::save(&cut.path().join(ROTATION_FILE), &keys, Survives::Crash).unwrap();
                assert!(open(cut.path(), true).unwrap() == keys);
                assert_eq!(contents(cut.path()), after);
                assert!(read(cut.path(), true).unwrap() == keys);
            }
        }
    }
}

//! The fleet's keys as one coordinator has them, and its own certificate, which follows them.

pub mod folder;
pub mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use shared::api::plan::Intent;
use shared::base::digest::Digest;
use shared::base::ids::{Epoch, NodeId};
use shared::base::units::Period;
use shared::wire::credentials::CaTrust;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{CaRecord, RotationStep};
use tokio::sync::watch;
use transport::pki::ca::Authority;
use transport::pki::certificate::Certified;
use transport::pki::identity::Identity;
use transport::pki::key_set::{FleetKeys, KeySet};
use transport::pki::live::LiveCredential;

use crate::state_dir::is_key_file;
use crate::vault::{Rekeying, Vault};

struct Usable {
    authority: Arc<Authority>,
    vault: Arc<Vault>,
}

pub struct Held {
    keys: FleetKeys,
    /// Its own first.
    sets: Vec<Usable>,
}

impl Held {
    fn of(keys: FleetKeys, life: Period) -> anyhow::Result<Self> {
        let usable = |set: &KeySet| {
            let authority = Authority::of_pem(keys.bundle(set), &set.key)?.with_life(life);
            ensure!(authority.fingerprint() == set.id, "a CA is not what its fingerprint says");
            Ok(Usable { authority: Arc::new(authority), vault: Arc::new(Vault::of(&set.secrets)?) })
        };
        Ok(Self { sets: keys.sets().map(usable).collect::<anyhow::Result<_>>()?, keys })
    }

    fn set(&self, ca: Digest) -> Option<&Usable> {
        self.sets.iter().find(|it| it.authority.fingerprint() == ca)
    }
}

/// Whoever changes the keys or their files holds this.
struct Writer {
    /// Those that its certificate names.
    addresses: BTreeSet<IpAddr>,
    /// Of the last leader's word that it has taken.
    order: (Epoch, u64),
}

/// Its clones all see each change.
#[derive(Clone)]
pub struct Keys {
    dir: PathBuf,
    life: Period,
    held: watch::Sender<Arc<Held>>,
    credential: LiveCredential,
    writer: Arc<Mutex<Writer>>,
}

impl Keys {
    /// `life` is that of the certificates that it issues.
    pub fn open(
        dir: &Path,
        has_secrets: bool,
        life: Period,
        address: IpAddr,
    ) -> anyhow::Result<Self> {
        let held = Held::of(folder::open(dir, has_secrets)?, life)
            .with_context(|| format!("cannot use the keys in {}", dir.display()))?;
        let credential = held.sets[0].authority.issue(&Identity::Coordinator, [address])?;
        let writer = Writer { addresses: [address].into(), order: Default::default() };
        Ok(Self {
            dir: dir.to_owned(),
            life,
            held: watch::Sender::new(Arc::new(held)),
            credential: LiveCredential::new(credential)?,
            writer: Arc::new(Mutex::new(writer)),
        })
    }

    fn held(&self) -> Arc<Held> {
        self.held.borrow().clone()
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn credential(&self) -> &LiveCredential {
        &self.credential
    }

    pub fn current(&self) -> FleetKeys {
        self.held().keys.clone()
    }

    pub fn trust(&self) -> CaTrust {
        self.held().keys.trust()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Held>> {
        self.held.subscribe()
    }

    /// The one in use.
    pub fn authority(&self) -> Arc<Authority> {
        self.held().sets[0].authority.clone()
    }

    /// A node asks once for each step of a rotation, so it gets none from files that are behind.
    pub fn authority_for_nodes(&self, fleet: &Fleet) -> Result<Arc<Authority>, Problem> {
        let (held, record) = (self.held(), fleet.ca());
        let is_behind = record.step() != Some(RotationStep::Sharing)
            && record.trust.is_some_and(|trust| trust != held.keys.trust());
        if is_behind {
            let detail = "the coordinator's key files are yet to follow a change of the CA";
            return Err(Problem::new(ProblemCode::Unavailable, detail));
        }
        Ok(held.sets[0].authority.clone())
    }

    pub fn authority_named(&self, ca: Digest) -> Option<Arc<Authority>> {
        Some(self.held().set(ca)?.authority.clone())
    }

    pub fn issuer_of(&self, certified: &Certified) -> Option<Arc<Authority>> {
        self.held().sets.iter().map(|it| &it.authority).find(|it| it.has_issued(certified)).cloned()
    }

    /// Whether it is of the old CA, after the switch.
    pub fn is_retiring(&self, certified: &Certified) -> bool {
        let own = self.current().own;
        self.issuer_of(certified).is_some_and(|it| own.succeeds(it.fingerprint()))
    }

    /// During a rotation, either key will do.
    pub fn has_sealed(&self, node: NodeId, text: &str, seal: Digest) -> bool {
        self.held().sets.iter().any(|it| it.authority.has_sealed(node, text, seal))
    }

    /// The one that the fleet's records are under. The files follow only after a commit.
    pub fn vault(&self, fleet: &Fleet) -> Arc<Vault> {
        let held = self.held();
        let named = fleet.ca().trust.and_then(|trust| held.set(trust.issuer));
        named.unwrap_or(&held.sets[0]).vault.clone()
    }

    /// So that no plan from before a rotation brings values under the old key into the store.
    pub fn check_sealed_values(&self, fleet: &Fleet, intent: &Intent) -> Result<(), Problem> {
        match intent {
            Intent::Apply { file, .. }
                if fleet.ca().trust.is_some()
                    && !self.vault(fleet).opens_env_files(fleet, file) =>
            {
                let detail = "the plan is out of date: the key that sealed its `env_file` values has \
                              been replaced. Plan again";
                Err(Problem::new(ProblemCode::StalePlan, detail))
            }
            _ => Ok(()),
        }
    }

    /// From the other key of a rotation. `None` if there is none.
    pub fn rekeying_to(&self, ca: Digest) -> Option<Rekeying> {
        let held = self.held();
        let other = held.sets.iter().find(|it| it.authority.fingerprint() != ca)?;
        Some(Rekeying { from: vec![other.vault.clone()], to: held.set(ca)?.vault.clone() })
    }

    /// Every key file of the folder, as of one instant.
    pub fn files(&self) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
        let (_writer, mut files) = (self.writer(), BTreeMap::new());
        for entry in fs::read_dir(&self.dir)? {
            let (name, path) = entry.map(|it| (it.file_name(), it.path()))?;
            if let Some(name) = name.to_str().filter(|name| is_key_file(name)) {
                let read =
                    fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
                files.insert(name.to_owned(), read?);
            }
        }
        Ok(files)
    }

    /// For one that is about to lead, whose backups and newcomers get the files.
    pub fn check_files(&self, has_secrets: bool) -> anyhow::Result<()> {
        let writer = self.writer();
        let stored = folder::read(&self.dir, has_secrets)?;
        self.change(&writer, stored)
    }

    /// Returns whether it has. The certificate names `addresses`.
    pub fn renew_if_due(&self, addresses: BTreeSet<IpAddr>) -> anyhow::Result<bool> {
        let mut writer = self.writer();
        if !self.credential.certified().is_due() && addresses == writer.addresses {
            return Ok(false);
        }
        self.credential
            .replace(self.authority().issue(&Identity::Coordinator, addresses.clone())?)?;
        writer.addresses = addresses;
        Ok(true)
    }

    /// They are on disk before anything uses them.
    fn change(&self, writer: &Writer, keys: FleetKeys) -> anyhow::Result<()> {
        if keys == self.held().keys {
            return Ok(());
        }
        let held = Held::of(keys, self.life)?;
        let own = held.sets[0].authority.issue(&Identity::Coordinator, writer.addresses.clone())?;
        folder::save(&self.dir, &held.keys)?;
        self.credential.replace(own)?;
        self.held.send_replace(Arc::new(held));
        Ok(())
    }

    /// For the leader, with a record that is committed. No earlier leader's word counts after it.
    pub fn follow(&self, record: &CaRecord, epoch: Epoch) -> anyhow::Result<()> {
        let mut writer = self.writer();
        writer.order = writer.order.max((epoch, u64::MAX));
        self.change(&writer, records::wanted_by(record, &self.held().keys)?)
    }

    /// For a standby. An update that has been overtaken changes nothing.
    pub fn take(&self, keys: FleetKeys, order: (Epoch, u64)) -> anyhow::Result<()> {
        let mut writer = self.writer();
        if order < writer.order || self.held().keys.are_later_than(Some(keys.trust())) {
            return Ok(());
        }
        writer.order = order;
        self.change(&writer, keys)
    }

    /// For one that was down at the switch to `ca`, so that the leader can reach it again.
    pub fn catch_up(&self, ca: Digest) -> anyhow::Result<()> {
        let writer = self.writer();
        match self.current() {
            FleetKeys { own, other: Some(new) } if new.id == ca && new.succeeds(own.id) => {
                self.change(&writer, FleetKeys { own: new, other: Some(own) })
            }
            _ => Ok(()),
        }
    }
}

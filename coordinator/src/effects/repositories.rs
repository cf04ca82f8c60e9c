//! The fleet's restic repositories. Only the coordinator has their password; it makes each one, and
//! gives a node a key of its own to those of its slots.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use files::restic::{Fault, Key, Restic, ResticError, VOLUME_TAG};
use shared::api::backups::StoredBackup;
use shared::base::ids::ServiceName;
use shared::base::ids::{FleetId, NodeId};
use shared::spec::backup::{Location, Subject};
use shared::spec::secret::Opaque;
use shared::spec::volume::SlotId;
use shared::wire::copy::Repository;
use state::fleet::Fleet;

use crate::vault::Vault;

pub struct Repositories {
    fleet: FleetId,
    location: Location,
    /// What the backups of each service with data are filed under, by its stored name.
    names: BTreeMap<ServiceName, ServiceName>,
    password: Opaque,
    env: BTreeMap<String, Opaque>,
    vault: Arc<Vault>,
    state_dir: PathBuf,
}

impl Repositories {
    pub fn of(fleet: &Fleet, vault: &Arc<Vault>, state_dir: &Path) -> anyhow::Result<Self> {
        let spec = fleet.backup_spec()?;
        let variable =
            |(name, secret)| Ok((ToString::to_string(name), vault.reveal(fleet, secret, None)?));
        let persistent = fleet.services().filter(|it| it.has_slot_volumes()).map(|it| it.name());
        let owners: BTreeSet<_> =
            fleet.volumes().map(|it| &it.id.service).chain(persistent).collect();
        Ok(Self {
            fleet: fleet.counters().fleet,
            location: spec.repository.clone(),
            names: owners.into_iter().map(|it| (it.clone(), fleet.name_in_backups(it))).collect(),
            password: vault.reveal(fleet, &spec.password, None)?,
            env: spec.secrets.iter().map(variable).collect::<anyhow::Result<_>>()?,
            vault: vault.clone(),
            state_dir: state_dir.to_owned(),
        })
    }

    fn with_password(&self, subject: &Subject, password: Opaque) -> Repository {
        let filed =
            subject.slot().and_then(|it| Some(SlotId::new(self.names.get(&it.service)?, it.slot)));
        let place = self.location.repository_of(&filed.map_or(subject.clone(), Subject::Slot));
        Repository { place, password, env: self.env.clone() }
    }

    pub fn restic(&self, subject: &Subject) -> Restic {
        Restic::new(self.with_password(subject, self.password.clone()), &self.state_dir)
    }

    /// Makes it if it may, and returns its keys.
    pub async fn open(&self, subject: &Subject, may_create: bool) -> anyhow::Result<Vec<Key>> {
        let restic = self.restic(subject);
        let missing = match restic.keys().await {
            Err(error) if error.fault == Fault::Missing => error,
            keys => return Ok(keys?),
        };
        anyhow::ensure!(
            may_create,
            "{missing}. If it is gone for good, `tidewall volume backup` makes a new one"
        );
        // One password must open them all.
        if *subject != Subject::Coordinator
            && let Err(error) = self.restic(&Subject::Coordinator).keys().await
            && error.fault == Fault::WrongPassword
        {
            return Err(error.into());
        }
        restic.init().await?;
        Ok(Vec::new())
    }

    async fn add_key(
        &self,
        subject: &Subject,
        node: NodeId,
        keys: &[Key],
    ) -> Result<Repository, ResticError> {
        let password = self.vault.repository_key(subject, node);
        let series = self.vault.series();
        if !keys.iter().any(|key| key.is_for(node, &series)) {
            self.restic(subject).add_key(node, &series, &password).await?;
        }
        Ok(self.with_password(subject, password))
    }

    /// For a node that is to restore from it.
    pub async fn lend(&self, subject: &Subject, node: NodeId) -> Result<Repository, ResticError> {
        self.add_key(subject, node, &self.restic(subject).keys().await?).await
    }

    /// For the node that has the slot. Those that had it before lose their keys, and a key from before
    /// a rotation goes too.
    pub async fn hand_to(
        &self,
        subject: &Subject,
        node: NodeId,
        may_create: bool,
    ) -> anyhow::Result<Repository> {
        let keys = self.open(subject, may_create).await?;
        let series = self.vault.series();
        for key in keys.iter().filter(|key| key.node().is_some() && !key.is_for(node, &series)) {
            if let Err(error) = self.restic(subject).remove_key(key).await {
                tracing::warn!("an earlier node keeps its key until the next backup: {error}");
            }
        }
        Ok(self.add_key(subject, node, &keys).await?)
    }

    pub async fn list(&self, subject: &Subject) -> Result<Vec<StoredBackup>, ResticError> {
        let all = self.restic(subject).snapshots().await?.into_iter().map(|it| StoredBackup {
            subject: subject.clone(),
            at: it.time,
            volumes: it
                .tags
                .iter()
                .filter_map(|it| it.strip_prefix(VOLUME_TAG)?.parse().ok())
                .collect(),
            is_own: it.hostname == self.fleet.to_string(),
            id: it.id,
        });
        Ok(all.collect())
    }
}

//! Keeps the files of an administrator's certificate current: through renewals, and a change of CA.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use shared::base::units::Timestamp;
use shared::wire::credentials::{CaTrust, FIRST_ADMINISTRATOR, RenewalRequest, Renewed};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::ca::{self, Authority};
use transport::pki::identity::{Credential, Identity};
use transport::pki::live::LiveCredential;
use transport::pki::tls;
use transport::routes::coordinator::{CarryOver, ConfirmCarryOver, GetCa, RenewAdministrator};

use crate::output::complain;

/// For whoever is between writing a new key and its certificate.
const PAIR_PATIENCE: Duration = Duration::from_millis(500);

pub struct CredentialFiles {
    ca: PathBuf,
    certificate: PathBuf,
    key: PathBuf,
    pub credential: LiveCredential,
    has_failed: AtomicBool,
    has_asked_for_cas: AtomicBool,
}

/// Where a new key is until its certificate has been written.
fn next_key(key: &Path) -> PathBuf {
    key.with_added_extension("next")
}

fn load(ca: &Path, certificate: &Path, key: &Path) -> anyhow::Result<LiveCredential> {
    let with = |key: &Path| LiveCredential::new(Credential::read(ca, certificate, key)?);
    with(key).or_else(|error| {
        let credential = with(&next_key(key)).map_err(|_| error)?;
        let _ = std::fs::rename(next_key(key), key);
        Ok(credential)
    })
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|dir| dir.is_dir()).unwrap_or(Path::new("."))
}

/// With the mode of `like`. It has a draft of its own, since two commands may do this at once.
fn write(file: &Path, like: &Path, text: &str) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(folder_of(file))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().set_permissions(like.metadata()?.permissions())?;
        draft.as_file().sync_data()?;
        draft.persist(file).map_err(|error| error.error)?;
        files::disk::sync_dir(folder_of(file))
    };
    write().with_context(|| format!("cannot write {}", file.display()))
}

impl CredentialFiles {
    pub fn read(ca: PathBuf, certificate: PathBuf, key: PathBuf) -> anyhow::Result<Self> {
        Credential::read(&ca, &certificate, &key)?;
        let credential = load(&ca, &certificate, &key).or_else(|_| {
            std::thread::sleep(PAIR_PATIENCE);
            load(&ca, &certificate, &key)
        })?;
        let (has_failed, has_asked_for_cas) = Default::default();
        Ok(Self { ca, certificate, key, credential, has_failed, has_asked_for_cas })
    }

    /// Whether they are apart from a coordinator, which keeps its own current.
    pub fn is_copy(&self) -> bool {
        !Authority::has_key_in(folder_of(&self.certificate))
    }

    /// A failure is only a warning: the certificate still works.
    pub async fn keep_current(&self, client: &Client) {
        // The coordinator, or another command, may have written the files anew.
        if let Ok(newest) = Credential::read(&self.ca, &self.certificate, &self.key)
            && newest != *self.credential.current()
        {
            let _ = self.credential.replace(newest);
        }
        if !self.is_copy() {
            return;
        }
        if self.credential.trust().other.is_some()
            && !self.has_asked_for_cas.swap(true, Ordering::Relaxed)
            && let Err(error) = self.drop_retired_ca(client).await
        {
            complain(format_args!("warning: {error:#}"));
        }
        let certified = self.credential.certified();
        if certified.identity == Identity::Admin(FIRST_ADMINISTRATOR.into())
            && certified.is_due()
            && !certified.has_expired()
            && !self.has_failed.load(Ordering::Relaxed)
            && let Err(error) = self.renew(client).await
        {
            self.has_failed.store(true, Ordering::Relaxed);
            complain(format_args!(
                "warning: {} expires at {}, and cannot be renewed: {error:#}",
                self.certificate.display(),
                Timestamp::from(certified.expires_at)
            ));
        }
    }

    async fn renew(&self, client: &Client) -> anyhow::Result<()> {
        let old = self.credential.current();
        let request = RenewalRequest { csr: ca::signing_request(&old.key)? };
        let renewed = client.execute(RenewAdministrator::request(&request)).await?;
        // A rotation may have given it a new key meanwhile.
        if self.credential.current() != old {
            return Ok(());
        }
        self.credential.renew(renewed.certificate.clone(), None)?;
        write(&self.certificate, &self.certificate, &renewed.certificate)
    }

    /// Gets a new key certified by the new CA. `false` if no rotation waits for that now, or the
    /// coordinator does not answer.
    pub async fn carry_over(&self, client: &Client) -> anyhow::Result<bool> {
        let not_now = |problem: Problem| match problem.code {
            ProblemCode::BadRequest | ProblemCode::Internal => Err(problem.into()),
            _ => Ok(false),
        };
        let key = ca::new_key()?;
        let request = RenewalRequest { csr: ca::signing_request(&key)? };
        let Renewed { certificate, ca } = match client.execute(CarryOver::request(&request)).await {
            Ok(renewed) => renewed,
            Err(problem) => return not_now(problem),
        };
        let new = Credential { ca: ca.context("the coordinator sent no CA")?, certificate, key };
        LiveCredential::new(new.clone())?;
        // In this order, the files work after each write.
        write(&self.ca, &self.ca, &new.ca)?;
        write(&next_key(&self.key), &self.key, &new.key)?;
        write(&self.certificate, &self.certificate, &new.certificate)?;
        write(&self.key, &self.key, &new.key)?;
        files::disk::remove_any(&next_key(&self.key))?;
        self.credential.replace(new)?;
        client.execute(ConfirmCarryOver::request()).await.map(|()| true).or_else(not_now)
    }

    /// Once a rotation has ended, so that the old key cannot pass for the coordinator here.
    pub async fn drop_retired_ca(&self, client: &Client) -> anyhow::Result<()> {
        let trust = self.credential.trust();
        let Ok(cas) = client.execute(GetCa::request()).await else { return Ok(()) };
        if trust.other.is_none() || tls::trust_of(&cas)? != CaTrust::only(trust.issuer) {
            return Ok(());
        }
        write(&self.ca, &self.ca, &cas).context("the old CA is still trusted here")?;
        self.credential.renew(self.credential.current().certificate.clone(), Some(cas))
    }
}

//! Renews a copy of the first administrator's certificate whenever a command finds it due.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use shared::base::units::Timestamp;
use shared::wire::credentials::{FIRST_ADMINISTRATOR, RenewalRequest, Renewed};
use transport::client::Client;
use transport::pki::ca::{self, Authority};
use transport::pki::identity::{Credential, Identity};
use transport::pki::live::LiveCredential;
use transport::routes::coordinator::RenewAdministrator;

use crate::output::complain;

pub struct CredentialFiles {
    ca: PathBuf,
    certificate: PathBuf,
    key: PathBuf,
    pub credential: LiveCredential,
    has_failed: AtomicBool,
}

impl CredentialFiles {
    pub fn read(ca: PathBuf, certificate: PathBuf, key: PathBuf) -> anyhow::Result<Self> {
        let credential = LiveCredential::new(Credential::read(&ca, &certificate, &key)?)?;
        Ok(Self { ca, certificate, key, credential, has_failed: false.into() })
    }

    fn folder(&self) -> &Path {
        self.certificate.parent().filter(|dir| dir.is_dir()).unwrap_or(Path::new("."))
    }

    /// A failure is only a warning: the certificate still works.
    pub async fn keep_current(&self, client: &Client) {
        if !self.credential.certified().is_due() {
            return;
        }
        // The coordinator, or another command, may have renewed the files.
        let _ = Credential::read(&self.ca, &self.certificate, &self.key)
            .and_then(|newest| self.credential.replace(newest));
        let certified = self.credential.certified();
        let is_ours = certified.identity == Identity::Admin(FIRST_ADMINISTRATOR.into())
            && !Authority::has_key_in(self.folder());
        if is_ours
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
        let request = RenewalRequest { csr: ca::signing_request(&self.credential.current().key)? };
        let Renewed { certificate } = client.execute(RenewAdministrator::request(&request)).await?;
        self.credential.renew(certificate.clone())?;
        // A draft of its own, since two commands may do this at once.
        let write = || -> std::io::Result<()> {
            let mut draft = tempfile::NamedTempFile::new_in(self.folder())?;
            draft.write_all(certificate.as_bytes())?;
            draft.as_file().set_permissions(self.certificate.metadata()?.permissions())?;
            draft.as_file().sync_data()?;
            draft.persist(&self.certificate).map(drop).map_err(|error| error.error)
        };
        write().context("cannot write it")
    }
}

//! The first administrator's credential, and the client settings that point to it.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use files::ballast;
use files::disk::{self, Survives};
use shared::wire::credentials::{FIRST_ADMINISTRATOR, Revocations};
use transport::client::address_list::Addresses;
use transport::pki::ca::{self, CA_FILE, SigningRequest};
use transport::pki::certificate::Certified;
use transport::pki::identity::{Credential, Identity};
use transport::pki::live::LiveCredential;

use crate::coordinators::Coordinators;
use crate::keys::Keys;

pub const CLIENT_FILE: &str = "client.toml";
const CERTIFICATE_FILE: &str = "admin.pem";
const KEY_FILE: &str = "admin.key";
/// Each coordinator makes these for itself.
pub const OWN_FILES: [&str; 2] = [CERTIFICATE_FILE, KEY_FILE];

pub struct ClientFiles {
    dir: PathBuf,
    keys: Keys,
    coordinators: Coordinators,
    writing: Mutex<()>,
}

impl ClientFiles {
    pub fn new(dir: PathBuf, keys: Keys, coordinators: Coordinators) -> Self {
        Self { dir, keys, coordinators, writing: Mutex::new(()) }
    }

    fn write(&self, name: &str, text: &str) -> anyhow::Result<()> {
        ballast::make_room(&self.dir);
        disk::replace(&self.dir.join(name), text.as_bytes(), Survives::PowerLoss)
    }

    /// Writes only what is missing, revoked or due. Under a new CA the key is new too, since backups have it.
    pub fn refresh(&self, revocations: &Revocations) -> anyhow::Result<()> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let [ca, certificate, key] =
            [CA_FILE, CERTIFICATE_FILE, KEY_FILE].map(|it| self.dir.join(it));
        let present = Credential::read(&ca, &certificate, &key).and_then(LiveCredential::new);
        let identity = Identity::Admin(FIRST_ADMINISTRATOR.into());
        let authority = self.keys.authority();
        let counts = |it: Certified| authority.has_issued(&it) && !it.is_revoked(revocations);
        match present.ok().filter(|it| counts(it.certified())) {
            None => {
                let admin = authority.issue(&identity, None)?;
                self.write(KEY_FILE, &admin.key)?;
                self.write(CERTIFICATE_FILE, &admin.certificate)?;
            }
            // The key stays, so that a command never reads half of a new pair.
            Some(old)
                if old.certified().is_due()
                    || old.certified().life() > authority.life().duration() =>
            {
                let request = SigningRequest::parse(&ca::signing_request(&old.current().key)?)?;
                self.write(CERTIFICATE_FILE, &authority.sign(&identity, None, &request)?)?;
            }
            Some(_) => {}
        }
        let addresses = Addresses::any_of(self.coordinators.addresses()).expect("it has its own");
        let settings = client_settings(addresses, Path::new(""));
        if std::fs::read_to_string(self.dir.join(CLIENT_FILE)).is_ok_and(|old| old == settings) {
            return Ok(());
        }
        self.write(CLIENT_FILE, &settings)
    }
}

/// The text of a client settings file, for the administrator's credential in `dir`.
pub fn client_settings(address: impl Into<Addresses>, dir: &Path) -> String {
    // A JSON string is also a TOML string.
    let path = |name| serde_json::Value::from(dir.join(name).to_string_lossy());
    let (ca, certificate, key) = (path(CA_FILE), path(CERTIFICATE_FILE), path(KEY_FILE));
    let address = match address.into().all() {
        [only] => serde_json::json!(only),
        several => serde_json::json!(several),
    };
    format!("coordinator = {address}\nca = {ca}\ncertificate = {certificate}\nkey = {key}\n")
}

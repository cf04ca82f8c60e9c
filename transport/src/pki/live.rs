//! A credential that is renewed while servers and clients use it.

use std::fmt;
use std::sync::Arc;

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio::sync::watch;

use super::certificate::Certified;
use super::identity::Credential;
use super::tls;

struct Current {
    credential: Arc<Credential>,
    certified: Certified,
    signer: Arc<CertifiedKey>,
}

impl Current {
    /// Fails unless the certificate is for the key.
    fn of(credential: Credential) -> anyhow::Result<Self> {
        let (chain, key) = tls::chain_and_key(&credential)?;
        Ok(Self {
            signer: Arc::new(CertifiedKey::from_der(chain, key, &tls::provider())?),
            certified: Certified::of_pem(&credential.certificate)?,
            credential: Arc::new(credential),
        })
    }
}

/// Its clones all see each renewal.
#[derive(Clone)]
pub struct LiveCredential(watch::Sender<Current>);

impl LiveCredential {
    pub fn new(credential: Credential) -> anyhow::Result<Self> {
        Ok(Self(watch::Sender::new(Current::of(credential)?)))
    }

    pub fn current(&self) -> Arc<Credential> {
        self.0.borrow().credential.clone()
    }

    pub fn certified(&self) -> Certified {
        self.0.borrow().certified.clone()
    }

    pub fn replace(&self, credential: Credential) -> anyhow::Result<()> {
        self.0.send_replace(Current::of(credential)?);
        Ok(())
    }

    /// With a new certificate for the same key.
    pub fn renew(&self, certificate: String) -> anyhow::Result<()> {
        self.replace(Credential { certificate, ..Credential::clone(&self.current()) })
    }
}

impl ResolvesServerCert for LiveCredential {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().signer.clone())
    }
}

/// Without the key.
impl fmt::Debug for LiveCredential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.certified().fmt(f)
    }
}

impl Serialize for LiveCredential {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.current().serialize(to)
    }
}

impl<'de> Deserialize<'de> for LiveCredential {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::new(Credential::deserialize(from)?).map_err(serde::de::Error::custom)
    }
}

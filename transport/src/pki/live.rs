//! A credential that is renewed while servers and clients use it.

use std::fmt;
use std::sync::Arc;

use actix_web::HttpRequest;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shared::base::digest::Digest;
use shared::wire::credentials::{CaTrust, Revocations};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;

use super::certificate::{Certified, subject_of};
use super::identity::Credential;
use super::tls;

struct Current {
    credential: Arc<Credential>,
    certified: Certified,
    signer: Arc<CertifiedKey>,
    trust: CaTrust,
    /// The digests of those CAs' subjects.
    issuers: Vec<Digest>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl Current {
    /// Fails unless the certificate is for the key.
    fn of(credential: Credential) -> anyhow::Result<Self> {
        let (chain, key) = tls::chain_and_key(&credential)?;
        let cas = tls::trusted(&credential.ca)?;
        Ok(Self {
            trust: tls::trust_of(&credential.ca)?,
            issuers: cas.iter().map(|ca| subject_of(ca)).collect::<Result<_, _>>()?,
            clients: tls::client_verifier(cas)?,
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

    /// With a new certificate for the same key. Without `ca`, it trusts whom it did.
    pub fn renew(&self, certificate: String, ca: Option<String>) -> anyhow::Result<()> {
        let old = self.current();
        let ca = ca.unwrap_or_else(|| old.ca.clone());
        self.replace(Credential { certificate, ca, key: old.key.clone() })
    }

    pub fn trust(&self) -> CaTrust {
        self.0.borrow().trust
    }

    pub(crate) fn client_verifier(&self) -> Arc<dyn ClientCertVerifier> {
        self.0.borrow().clients.clone()
    }

    pub fn takes_ca_of(&self, peer: &Certified) -> bool {
        self.0.borrow().issuers.contains(&peer.issuer)
    }

    /// Whether a certificate that has passed a handshake with this one's holder still counts.
    pub fn check(&self, peer: &Certified, revocations: &Revocations) -> Result<(), Problem> {
        if !self.takes_ca_of(peer) {
            let detail =
                format_args!("the certificate of {} is from a CA that was replaced", peer.identity);
            return Err(Problem::new(ProblemCode::Unauthenticated, detail));
        }
        peer.check(revocations)
    }

    /// For each request, since a connection or a resumed session can outlast the check in its handshake.
    pub fn check_caller(
        &self,
        request: &HttpRequest,
        revocations: &Revocations,
    ) -> Result<(), Problem> {
        request.conn_data().map_or(Ok(()), |peer| self.check(peer, revocations))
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

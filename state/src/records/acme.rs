//! The account at an ACME CA, and each host's automatic certificate with the order for its next.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::base::ids::Revision;
use shared::base::proxy_text::Token;
use shared::base::units::{Now, Period, Timestamp};
use shared::spec::acme::{AcmeSpec, Directory, Email};
use shared::spec::edge::{Certificate, SecretPem};
use shared::spec::route::Host;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AcmeAccount {
    pub directory: Directory,
    pub email: Option<Email>,
    pub url: String,
    pub key: SecretPem,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AcmeHost {
    pub host: Host,
    /// Whether a route needs it. If none does, it is kept so that the CA need not issue it again.
    pub in_use: bool,
    pub issued: Option<Issued>,
    pub order: Option<AcmeOrder>,
    #[serde(rename = "setback")]
    pub last_failure: Option<AcmeFailure>,
    /// An operator wants a new certificate now.
    pub renewal_requested: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Issued {
    pub certificate: Certificate,
    pub pem: SecretPem,
    pub directory: Directory,
    pub at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AcmeOrder {
    pub url: String,
    /// Stored before the CA sees it, so that no crash can lose a certificate that was issued.
    pub key: SecretPem,
    /// `None` if the CA still accepts an earlier proof.
    pub challenge: Option<Challenge>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Challenge {
    pub path: Token,
    pub answer: Token,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AcmeFailure {
    pub reason: String,
    pub at: Timestamp,
    pub retry_at: Timestamp,
    /// Failures in a row.
    pub count: u32,
    /// Those of them that the CA holds against the account.
    pub refusal_count: u32,
    pub was_refusal: bool,
    /// A new `[proxy]` table may be the cure, so it ends the pause.
    pub proxy_revision: Revision,
}

/// Shared with the renderer, which sees by the pointer alone that nothing has changed.
pub type AcmeHosts = Arc<BTreeMap<Host, Arc<AcmeHost>>>;

impl Issued {
    /// However large `renew_before` is, a certificate is used for a tenth of its life.
    pub fn renews_at(&self, spec: &AcmeSpec) -> Timestamp {
        if self.directory != spec.directory {
            return self.at;
        }
        let life = self.life().as_millis();
        let early = spec.renew_before.map_or(life / 3, Period::as_millis);
        self.at + Period::milliseconds(life.saturating_sub(early).max(life / 10).max(1000))
    }

    pub fn life(&self) -> Period {
        self.certificate.expires_at.since(self.at)
    }
}

impl AcmeHost {
    pub fn has_certificate(&self, now: Now) -> bool {
        self.issued.as_ref().is_some_and(|issued| now.wall < issued.certificate.expires_at)
    }

    /// Until when an unused record saves the CA a request.
    pub fn useful_until(&self) -> Timestamp {
        let expiry = self.issued.as_ref().map(|issued| issued.certificate.expires_at);
        let pause = self.last_failure.as_ref().map(|it| it.retry_at + Period::seconds(3600));
        expiry.max(pause).unwrap_or_default()
    }
}

//! The account at an ACME CA, and each host's automatic certificate with the order for its next.

use serde::{Deserialize, Serialize};
use shared::acme::{Directory, Email};
use shared::edge::{Certificate, SecretPem};
use shared::ids::Revision;
use shared::proxy::Token;
use shared::route::Host;
use shared::units::Timestamp;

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
    pub setback: Option<AcmeSetback>,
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
pub struct AcmeSetback {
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

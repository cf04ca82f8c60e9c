//! Renewing certificates, and revoking those of administrators.

use crate::base::digest::Digest;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::units::{Period, Timestamp};

/// No certificate lasts longer, so no revocation need be kept for longer.
pub const LONGEST_CERTIFICATE_LIFE: Period = Period::seconds(365 * 24 * 3600);
/// The administrator whose files the coordinator keeps, and whose certificate renews itself.
pub const FIRST_ADMINISTRATOR: &str = "admin";

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RenewalRequest {
    /// A certificate signing request in PEM. Only its public key is used.
    pub csr: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Renewed {
    pub certificate: String,
    /// In PEM: the CA that has issued it, and during a rotation the other one after that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

/// The CAs that a daemon goes by, each as its fingerprint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CaTrust {
    /// That of its own certificate.
    pub issuer: Digest,
    /// During a rotation it also takes the certificates of this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other: Option<Digest>,
}

impl CaTrust {
    pub fn only(issuer: Digest) -> Self {
        Self { issuer, other: None }
    }

    pub fn includes(self, ca: Digest) -> bool {
        self.issuer == ca || self.other == Some(ca)
    }
}

/// A name under which certificates have been issued.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Administrator {
    pub name: String,
    /// When the last of those that are not revoked expires.
    pub expires_at: Option<Timestamp>,
    /// Those issued until then no longer work.
    pub revoked_at: Option<Timestamp>,
}

impl Administrator {
    pub fn has_access(&self, now: Timestamp) -> bool {
        self.name == FIRST_ADMINISTRATOR || self.expires_at.is_some_and(|at| at > now)
    }
}

/// By administrator: the certificates issued until that time no longer work.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Revocations(pub BTreeMap<String, Timestamp>);

impl Revocations {
    pub fn covers(&self, name: &str, issued_at: Timestamp) -> bool {
        self.0.get(name).is_some_and(|revoked_at| issued_at <= *revoked_at)
    }

    /// Nothing is ever taken back, so a coordinator with an old store revives no certificate here.
    #[must_use]
    pub fn joined_by(&self, others: &Self, now: Timestamp) -> Self {
        let mut all = self.0.clone();
        all.retain(|_, at| *at + LONGEST_CERTIFICATE_LIFE > now);
        for (name, at) in &others.0 {
            all.entry(name.clone()).and_modify(|known| *known = *at.max(known)).or_insert(*at);
        }
        Self(all)
    }
}

//! The keys that `cert rotate-ca` replaces together.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::spec::secret::Opaque;
use shared::wire::credentials::CaTrust;

use super::{ca, tls};

const KEPT_FORMER_CAS: usize = 100;

/// There is no `Debug`, so that a key cannot end up in a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct KeySet {
    /// The fingerprint of `certificate`.
    pub id: Digest,
    /// The CA's, in PEM.
    pub certificate: String,
    pub key: String,
    /// Seals secrets.
    pub secrets: Opaque,
    /// The certificates of the fleet's CAs before it, the latest first.
    pub former: Vec<String>,
}

impl KeySet {
    pub fn successor(&self) -> anyhow::Result<Self> {
        let (certificate, key) = ca::new_ca()?;
        let former = [&self.certificate].into_iter().chain(&self.former).take(KEPT_FORMER_CAS);
        Ok(Self {
            id: tls::fingerprint(&certificate)?,
            certificate,
            key,
            secrets: Opaque(files::random::random_bytes::<32>().into()),
            former: former.cloned().collect(),
        })
    }

    pub fn succeeds(&self, ca: Digest) -> bool {
        self.former.iter().any(|pem| tls::fingerprint(pem).is_ok_and(|former| former == ca))
    }
}

/// What one coordinator has.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FleetKeys {
    /// Those that it signs with.
    pub own: KeySet,
    /// During a rotation: first the new ones, and after the switch the old.
    pub other: Option<KeySet>,
}

impl FleetKeys {
    pub fn trust(&self) -> CaTrust {
        CaTrust { issuer: self.own.id, other: self.other.as_ref().map(|it| it.id) }
    }

    /// Its own first.
    pub fn sets(&self) -> impl Iterator<Item = &KeySet> {
        [&self.own].into_iter().chain(&self.other)
    }

    /// In PEM, the CAs to trust for whoever has a certificate of `issuer`.
    pub fn bundle(&self, issuer: &KeySet) -> String {
        let others = self.sets().filter(|it| it.id != issuer.id);
        [issuer]
            .into_iter()
            .chain(others)
            .map(|it| format!("{}\n", it.certificate.trim()))
            .collect()
    }

    /// `None` if it lacks one of them.
    pub fn arranged_as(&self, trust: CaTrust) -> Option<Self> {
        let find = |id| self.sets().find(|it| it.id == id).cloned();
        let other = match trust.other {
            Some(id) => Some(find(id)?),
            None => None,
        };
        Some(Self { own: find(trust.issuer)?, other })
    }

    /// Whether a rotation has taken them beyond `trust`. With `None`, that is the fleet's first CA.
    pub fn are_later_than(&self, trust: Option<CaTrust>) -> bool {
        let Some(CaTrust { issuer, other }) = trust else { return !self.own.former.is_empty() };
        let has_retired = |old| self.own.succeeds(old) && !self.trust().includes(old);
        self.own.succeeds(issuer) || (self.own.id == issuer && other.is_some_and(has_retired))
    }
}

//! What ACME adds to a render: the certificates that were issued, and the answers to challenges.

use std::sync::Arc;

use shared::spec::edge::{Certificate, SecretPem};
use state::records::AcmeHosts;

#[derive(Debug, Clone, Default)]
pub struct Automatic {
    source: AcmeHosts,
    pub certificates: Arc<[(Certificate, SecretPem)]>,
    /// The text of the map from a request's path to its answer.
    pub challenges: Arc<str>,
}

impl Automatic {
    /// Returns whether that changed anything that is rendered.
    pub fn follow(&mut self, hosts: &AcmeHosts) -> bool {
        if Arc::ptr_eq(&self.source, hosts) {
            return false;
        }
        let used = || hosts.values().filter(|record| record.in_use);
        let issued = used().filter_map(|record| record.issued.as_ref());
        let challenges = used().filter_map(|record| record.order.as_ref()?.challenge.as_ref());
        let challenges: std::collections::BTreeMap<_, _> =
            challenges.map(|it| (&it.path, format!("{} {}\n", it.path, it.answer))).collect();
        let new = Self {
            source: hosts.clone(),
            certificates: issued.map(|it| (it.certificate.clone(), it.pem.clone())).collect(),
            challenges: challenges.into_values().collect::<String>().into(),
        };
        let old = std::mem::replace(self, new);
        (old.certificates, old.challenges) != (self.certificates.clone(), self.challenges.clone())
    }
}

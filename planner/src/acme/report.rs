//! The fleet's certificates, for people.

use shared::acme::{CertificateSource, CertificateState, CertificateStatus};
use shared::edge::Certificate;
use shared::text::joined;
use shared::units::{Period, Timestamp};
use shared::wire::Fence;

use super::calls::impediment;
use crate::Now;
use crate::fleet::{AcmeHost, Fleet};
use crate::observed::Observed;
use crate::status::View;

pub const EXPIRY_WARNING: Period = Period::seconds(14 * 24 * 3600);
const MOST_WARNINGS: usize = 10;

impl AcmeHost {
    /// What its next certificate waits for, if one is due.
    pub(crate) fn wait(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        since: Fence,
        now: Now,
    ) -> Option<String> {
        let spec = fleet.settings().proxy.acme.as_ref()?;
        if self.due_at(fleet, spec) > now.wall {
            return None;
        }
        let edge = || {
            let edge = self.awaited_edge(fleet, observed, since, now)?;
            let name = fleet.node_name(edge);
            let why = observed.node(edge).trouble(&name).map(|why| format!(" ({why})"));
            Some(format!("{name} to hold the challenge{}", why.unwrap_or_default()))
        };
        let own = impediment(fleet, spec).map(str::to_owned).or_else(edge);
        Some(own.unwrap_or_else(|| format!("{} to answer", spec.directory.authority())))
    }

    /// Whether no order is made for it, so that waiting is of no use.
    pub(crate) fn is_impeded(fleet: &Fleet) -> bool {
        fleet.settings().proxy.acme.as_ref().is_none_or(|spec| impediment(fleet, spec).is_some())
    }
}

fn state(expires_at: Option<Timestamp>, now: Now) -> CertificateState {
    match expires_at {
        None => CertificateState::Pending,
        Some(at) if at <= now.wall => CertificateState::Expired,
        Some(_) => CertificateState::Valid,
    }
}

impl View<'_> {
    pub fn certificates(&self) -> Vec<CertificateStatus> {
        let (fleet, now, proxy) = (self.fleet, self.now, &self.fleet.settings().proxy);
        let from_file = |certificate: &Certificate| CertificateStatus {
            hosts: certificate.names.iter().cloned().collect(),
            source: CertificateSource::File,
            state: state(Some(certificate.expires_at), now),
            expires_at: Some(certificate.expires_at),
            renews_at: None,
            wait: None,
            problem: None,
            failure_count: 0,
        };
        let used = fleet.acme_hosts().values().filter(|record| record.in_use);
        let automatic = used.map(|record| self.automatic_certificate(record));
        proxy.certificates.iter().map(from_file).chain(automatic).collect()
    }

    pub fn automatic_certificate(&self, record: &AcmeHost) -> CertificateStatus {
        let (fleet, now, proxy) = (self.fleet, self.now, &self.fleet.settings().proxy);
        let expires_at = record.issued.as_ref().map(|issued| issued.certificate.expires_at);
        let due_at = proxy.acme.as_ref().map(|spec| record.due_at(fleet, spec));
        CertificateStatus {
            hosts: vec![record.host.clone()],
            source: CertificateSource::Acme,
            state: state(expires_at, now),
            expires_at,
            renews_at: due_at.filter(|at| *at > now.wall),
            wait: record.wait(fleet, self.observed, self.rollout.acme_routing(), now),
            problem: record.setback.as_ref().map(|setback| setback.reason.clone()),
            failure_count: record.setback.as_ref().map_or(0, |setback| setback.count),
        }
    }

    pub(crate) fn certificate_warnings(&self, all: &[CertificateStatus]) -> Vec<String> {
        let warning = |it: &CertificateStatus| {
            let host = joined(it.hosts.first(), "");
            let is_stuck = it.source == CertificateSource::File || it.wait.is_some();
            match (it.expires_at, it.problem.is_some()) {
                (None, true) => Some(format!("{host} has no certificate, so HTTPS to it fails")),
                (None, false) => None,
                (Some(at), _) if it.state == CertificateState::Expired => {
                    Some(format!("the certificate for {host} expired at {at}"))
                }
                (Some(at), true) => {
                    Some(format!("the certificate for {host} was not renewed, and expires at {at}"))
                }
                (Some(at), false) => (is_stuck && at < self.now.wall + EXPIRY_WARNING)
                    .then(|| format!("the certificate for {host} expires at {at}")),
            }
        };
        all.iter().filter_map(warning).take(MOST_WARNINGS).collect()
    }
}

//! The fleet's certificates, for people.

use shared::api::certificates::{CertificateSource, CertificateState, CertificateStatus};
use shared::base::text::joined;
use shared::base::units::{Now, Timestamp};
use shared::spec::edge::Certificate;
use state::records::AcmeHost;

use super::status::View;
use crate::proxy::certificates::{EXPIRY_WARNING, due_at, wait};

const MOST_WARNINGS: usize = 10;

fn state(expires_at: Option<Timestamp>, now: Now) -> CertificateState {
    match expires_at {
        None => CertificateState::Pending,
        Some(at) if at <= now.wall => CertificateState::Expired,
        Some(_) => CertificateState::Valid,
    }
}

pub(super) fn certificate_statuses(view: &View) -> Vec<CertificateStatus> {
    let (fleet, now, proxy) = (view.fleet, view.now, &view.fleet.settings().proxy);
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
    let automatic = used.map(|record| automatic_certificate(view, record));
    proxy.certificates.iter().map(from_file).chain(automatic).collect()
}

pub(super) fn automatic_certificate(view: &View, record: &AcmeHost) -> CertificateStatus {
    let (fleet, now, proxy) = (view.fleet, view.now, &view.fleet.settings().proxy);
    let expires_at = record.issued.as_ref().map(|issued| issued.certificate.expires_at);
    let due_at = proxy.acme.as_ref().map(|spec| due_at(record, fleet, spec));
    CertificateStatus {
        hosts: vec![record.host.clone()],
        source: CertificateSource::Acme,
        state: state(expires_at, now),
        expires_at,
        renews_at: due_at.filter(|at| *at > now.wall),
        wait: wait(record, fleet, view.observed, view.rollout.routing.fence_of_certificates(), now),
        problem: record.last_failure.as_ref().map(|it| it.reason.clone()),
        failure_count: record.last_failure.as_ref().map_or(0, |it| it.count),
    }
}

pub(super) fn certificate_warnings(now: Now, all: &[CertificateStatus]) -> Vec<String> {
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
            (Some(at), false) => (is_stuck && at < now.wall + EXPIRY_WARNING)
                .then(|| format!("the certificate for {host} expires at {at}")),
        }
    };
    all.iter().filter_map(warning).take(MOST_WARNINGS).collect()
}

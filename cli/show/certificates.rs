//! Certificates: those that a plan will order, and those that the fleet has.

use console::style;
use shared::api::certificates::{CertificateState, CertificateStatus, PlannedCertificate};
use shared::base::text::{joined, printable};

use super::status::{note, or_dash};
use super::table;

const MOST_SHOWN: usize = 12;

pub fn planned(certificates: &[PlannedCertificate]) -> Vec<String> {
    let line = |PlannedCertificate { host, directory, problem }: &PlannedCertificate| {
        let heading = style(format!("+ certificate for {host}")).green().bold();
        let (ca, problem) = (directory.authority(), problem.as_deref().map(printable));
        let problem =
            problem.map(|why| format!("\n    the last try failed: {why}")).unwrap_or_default();
        format!("{heading} (from {ca}; installed and renewed at run time){problem}")
    };
    let mut lines: Vec<_> = certificates.iter().take(MOST_SHOWN).map(line).collect();
    let more = certificates.len() - lines.len();
    lines.extend((more > 0).then(|| format!("  and {more} more")));
    lines
}

/// Those in trouble, then those that expire first.
pub fn summary(certificates: &[CertificateStatus]) -> String {
    if certificates.len() <= MOST_SHOWN {
        return list(certificates);
    }
    let mut sorted = certificates.to_vec();
    sorted.sort_by_key(|it| (it.problem.is_none(), it.expires_at));
    let more = sorted.split_off(MOST_SHOWN).len();
    format!("{}\nand {more} more: `tidewall cert ls`", list(&sorted))
}

pub fn list(certificates: &[CertificateStatus]) -> String {
    let mut rows = Vec::new();
    for certificate in certificates {
        let state = match certificate.state {
            CertificateState::Valid => style(certificate.state).green(),
            CertificateState::Pending => style(certificate.state).yellow(),
            CertificateState::Expired => style(certificate.state).red(),
        };
        let more = if certificate.hosts.len() > 3 { ", …" } else { "" };
        rows.push(vec![
            format!("{}{more}", joined(certificate.hosts.iter().take(3), ", ")),
            certificate.source.to_string(),
            state.to_string(),
            or_dash(certificate.expires_at),
            or_dash(certificate.renews_at),
        ]);
        let count = certificate.failure_count;
        let failures = shared::base::text::counted(count as usize, "failure");
        rows.extend(certificate.problem.iter().map(|why| note(format!("{failures}; last, {why}"))));
        rows.extend(certificate.wait.iter().map(|wait| note(format!("waiting for {wait}"))));
    }
    table(&["CERTIFICATE", "SOURCE", "STATE", "EXPIRES", "NEXT ORDER"], rows)
}

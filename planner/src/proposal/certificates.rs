//! The automatic certificates that a plan will have ordered.

use std::collections::BTreeSet;

use shared::api::certificates::PlannedCertificate;
use shared::api::plan::{Blocker, BlockerCode};
use shared::base::units::Now;
use shared::spec::acme::{AcmeSpec, MAX_AUTOMATIC_HOSTS};
use shared::spec::route::Host;
use state::fleet::Fleet;

use super::blockers::blocker;
use super::drafts::Drafts;
use crate::proxy::certificates::uncovered;

/// The hosts that ACME will serve: those of the plan's own services, or of every service.
fn hosts<'a>(
    fleet: &'a Fleet,
    drafts: &'a Drafts,
    of_all: bool,
) -> Option<(&'a AcmeSpec, BTreeSet<&'a Host>)> {
    let proxy = drafts.proxy.as_ref().unwrap_or(&fleet.settings().proxy);
    let spec = proxy.acme.as_ref()?;
    let others = of_all.then(|| fleet.services()).into_iter().flatten().map(|it| &**it);
    let others = others.filter(|service| drafts.service(service.name()).is_none());
    let services = drafts.services.iter().map(|draft| &draft.new).chain(others);
    let routes = services.filter(|it| !it.leaving).flat_map(|service| &service.spec.routes);
    Some((spec, uncovered(routes, &proxy.certificates)))
}

pub fn planned(fleet: &Fleet, drafts: &Drafts, now: Now) -> Vec<PlannedCertificate> {
    let Some((spec, hosts)) = hosts(fleet, drafts, drafts.proxy.is_some()) else {
        return Vec::new();
    };
    let has_one = |host: &Host| {
        let record = fleet.acme_hosts().get(host).filter(|record| record.has_certificate(now));
        record.and_then(|it| it.issued.as_ref()).is_some_and(|it| it.directory == spec.directory)
    };
    let planned = |host: &Host| PlannedCertificate {
        host: host.clone(),
        directory: spec.directory.clone(),
        problem: fleet
            .acme_hosts()
            .get(host)
            .and_then(|it| Some(it.last_failure.as_ref()?.reason.clone())),
    };
    hosts.into_iter().filter(|host| !has_one(host)).map(planned).collect()
}

pub fn excess(fleet: &Fleet, drafts: &Drafts, planned: &[PlannedCertificate]) -> Option<Blocker> {
    planned.first()?;
    let count = hosts(fleet, drafts, true)?.1.len();
    let message = format!(
        "{count} hosts would need automatic certificates; the limit is {MAX_AUTOMATIC_HOSTS}"
    );
    (count > MAX_AUTOMATIC_HOSTS).then(|| blocker(BlockerCode::NoCertificate, "[proxy]", message))
}

/// Let's Encrypt counts by registered domain, which is taken to be the last two labels, or three
/// under such as `co.uk`.
pub fn over_weekly_limit(planned: &[PlannedCertificate]) -> Vec<String> {
    const EACH_WEEK: usize = 50;
    let mut counts = std::collections::BTreeMap::<String, usize>::new();
    for certificate in planned
        .iter()
        .filter(|it| it.directory.as_str().contains("//acme-v02.api.letsencrypt.org/"))
    {
        let labels: Vec<_> = certificate.host.as_str().split('.').collect();
        let is_second_level = matches!(labels[..], [.., "co" | "com" | "org" | "net" | "ac" | "gov" | "edu", country] if country.len() == 2);
        let domain = &labels[labels.len().saturating_sub(if is_second_level { 3 } else { 2 })..];
        *counts.entry(domain.join(".")).or_default() += 1;
    }
    let warning = |(domain, count): (String, usize)| {
        format!(
            "{count} hosts under {domain} need certificates, and Let's Encrypt issues {EACH_WEEK} a week for one domain. \
The others have no HTTPS until their turn; a wildcard in `certificates` covers all at once"
        )
    };
    counts.into_iter().filter(|(_, count)| *count > EACH_WEEK).map(warning).collect()
}

//! Routes switch only once their hosts' automatic certificates are on every proxy.
//!
//! A host that cannot get one holds nothing up, unless requests that succeed now would fail
//! without it. Then the operation fails, and the old routes stay.

use std::collections::BTreeMap;

use shared::api::status::Failure;
use shared::base::units::{Moment, Period};
use shared::spec::route::{Host, HttpRoute, Route, Tls};
use state::fleet::Fleet;
use state::records::{Operation, Stage, Target};

use super::Context;
use super::stages::services_of;
use crate::handover::Facts;
use crate::proxy::certificates::{Coverage, is_impeded, wait};
use crate::step::Step;

#[derive(Debug, Clone)]
pub struct CertificateWait {
    pub what: String,
    pub until: Moment,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CertificateNeed {
    /// Nobody reaches the host in a way that the switch would break.
    Wanted,
    Essential,
}

fn needs(fleet: &Fleet, operation: &Operation) -> BTreeMap<Host, CertificateNeed> {
    let published = || fleet.services().flat_map(|it| &it.published).filter_map(Route::http);
    let services = services_of(fleet, operation);
    let arriving = services.iter().filter(|service| !service.leaving).flat_map(|service| {
        service.spec.routes.iter().filter(|route| !service.published.contains(route))
    });
    let arriving: Vec<_> =
        arriving.filter_map(Route::http).filter(|it| it.tls != Tls::Off).collect();
    let mut needs = BTreeMap::new();
    if !arriving.is_empty() {
        let plain = published().filter(|route| route.tls != Tls::Required);
        let plain = Coverage::of_names(plain.map(|route| &route.host));
        for HttpRoute { host, tls, .. } in arriving {
            let redirects = *tls == Tls::Required && plain.covers(host);
            let need = needs.entry(host.clone()).or_insert(CertificateNeed::Wanted);
            *need = if redirects { CertificateNeed::Essential } else { *need };
        }
    }
    if operation.targets.contains(&Target::ProxyTable) {
        let outgoing = Coverage::of(&fleet.settings().outgoing_certificates);
        let staying = fleet.services().filter(|it| !it.leaving).flat_map(|it| &it.spec.routes);
        let secure = staying.filter_map(Route::http).filter(|route| route.tls != Tls::Off);
        for HttpRoute { host, .. } in secure {
            let need = needs.entry(host.clone()).or_insert(CertificateNeed::Wanted);
            *need = if outgoing.covers(host) { CertificateNeed::Essential } else { *need };
        }
    }
    needs.retain(|host, _| fleet.acme_hosts().get(host).is_some_and(|record| record.in_use));
    needs
}

/// `earlier` is what this returned last time.
pub(crate) fn certificate_wait(
    context: &Context,
    step: &Step,
    operation: &Operation,
    earlier: Option<&CertificateWait>,
    deadline: impl FnOnce() -> Period,
) -> Option<CertificateWait> {
    let (fleet, now) = (&*step.fleet, step.now);
    let is_forward = operation.stage == Stage::Rolling && operation.failure.is_none();
    if !is_forward || fleet.acme_hosts().is_empty() {
        return None;
    }
    let needs = needs(fleet, operation);
    let until = earlier.map_or_else(|| now.moment + deadline(), |earlier| earlier.until);
    let (is_late, is_impeded) = (until <= now.moment, is_impeded(fleet));
    let mut first = None;
    for (host, need) in &needs {
        let record = fleet.acme_hosts().get(host)?;
        let has_failed = record.last_failure.is_some() || is_late || is_impeded;
        if record.has_certificate(now) || (has_failed && *need == CertificateNeed::Wanted) {
            continue;
        }
        let last_failure = record.last_failure.as_ref();
        let detail = match wait(
            record,
            fleet,
            step.observed,
            context.routing.fence_of_certificates(),
            now,
        ) {
            Some(wait) => format!("it waits for {wait}"),
            None => last_failure.map_or_else(String::new, |failure| {
                let (at, reason) = (failure.retry_at, &failure.reason);
                format!("{reason}; the next try is at {at}, or at `tidewall cert renew {host}`")
            }),
        };
        let what = format!("a certificate for {host} ({detail})");
        let refusal = last_failure.filter(|it| it.was_refusal && it.at >= operation.started_at);
        let cause = refusal.map(|it| it.reason.clone()).or(is_late.then_some(detail));
        let failure = cause.map(|cause| {
            Failure::because(format!(
                "{host} has no certificate, and requests to it would fail without one: {cause}"
            ))
        });
        let wait = CertificateWait { what, until, failure };
        if wait.failure.is_some() {
            return Some(wait);
        }
        first.get_or_insert(wait);
    }
    first.or_else(|| {
        let edge = Facts::of(step)
            .edge_without(context.routing.fence_of_certificates())
            .filter(|_| !needs.is_empty())?;
        let what = format!("{} to take the new certificates", fleet.node_name(edge));
        let failure = is_late.then(|| Failure::because(format!("gave up waiting for {what}")));
        Some(CertificateWait { what, until, failure })
    })
}

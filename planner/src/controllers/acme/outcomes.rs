//! What the CA's answers do to the records.

use std::sync::Arc;
use std::time::Duration;

use shared::base::backoff::Backoff;
use shared::base::units::{Now, Period};
use shared::spec::edge::{Certificate, SecretPem};
use shared::spec::route::{Host, Route};
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::records::{AcmeAccount, AcmeFailure, AcmeHost, AcmeOrder, Issued, Operation, Target};

use super::calls::{AcmeRequest, AcmeStep};
use super::edit;
use crate::proxy::certificates::due_at;

#[derive(Debug, Clone)]
pub enum Answer {
    Registered(AcmeAccount),
    Opened(AcmeOrder),
    Undecided,
    Issued(Certificate, SecretPem),
}

#[derive(Debug, Clone)]
pub struct Fault {
    pub kind: FaultKind,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    /// The CA gave no answer, or could not. The order stands.
    Unavailable,
    /// With the pause that the CA asks for. The order stands.
    RateLimited(Option<Period>),
    /// The order is over.
    Refused,
    /// The CA no longer accepts the account.
    AccountGone,
}

const HOUR: u64 = 3600;

/// Let's Encrypt allows a host five failed validations in an hour, and pauses an account whose
/// host goes on failing more than once a day for long.
fn pause(kind: FaultKind, count: u32, refusal_count: u32) -> Period {
    match kind {
        FaultKind::Unavailable => {
            Backoff::new(Duration::from_secs(1), Duration::from_secs(600)).pause_after(count).into()
        }
        FaultKind::AccountGone if count == 1 => Period::seconds(1),
        FaultKind::RateLimited(asked) => asked
            .unwrap_or(Period::seconds(HOUR))
            .clamp(Period::seconds(1), Period::seconds(7 * 24 * HOUR)),
        FaultKind::Refused | FaultKind::AccountGone => match refusal_count {
            0..50 => Backoff::new(Duration::from_secs(60), Duration::from_secs(HOUR))
                .with_factor(4)
                .pause_after(refusal_count.saturating_sub(1))
                .into(),
            50..100 => Period::seconds(6 * HOUR),
            100.. => Period::seconds(24 * HOUR),
        },
    }
}

pub(super) fn record(
    fleet: &mut Fleet,
    request: &AcmeRequest,
    outcome: Result<Answer, Fault>,
    now: Now,
) {
    let AcmeRequest { spec, host, call } = request;
    let is_current = match call {
        AcmeStep::Register(_) => true,
        AcmeStep::Open(account) | AcmeStep::Advance(account, _) => {
            fleet.acme_account().is_some_and(|known| known.url == account.url)
        }
    };
    let present = fleet.settings().proxy.acme.as_ref();
    // What went wrong under an earlier table says nothing about this one.
    let is_stale = |present: &_| outcome.is_err() && present != spec;
    if !is_current || present.is_none_or(|it| it.directory != spec.directory || is_stale(it)) {
        return;
    }
    let ca = spec.directory.authority();
    match outcome {
        Ok(Answer::Registered(account)) => {
            if *call == AcmeStep::Register(None) {
                forget_orders(fleet);
                fleet.log(now, None, format!("registered an account at {ca}"));
            }
            fleet.set_acme_account(account);
        }
        Ok(Answer::Opened(order)) => {
            edit(fleet, host, |record| record.order = Some(order).filter(|_| record.in_use));
        }
        Ok(Answer::Undecided) => {}
        Ok(Answer::Issued(certificate, _)) if certificate.expires_at <= now.wall => {
            let at = certificate.expires_at;
            let reason = format!("its certificate expired at {at}; check the coordinator's clock");
            fail(fleet, request, &Fault { kind: FaultKind::Refused, reason }, now);
        }
        Ok(Answer::Issued(certificate, pem)) => {
            let renewed = fleet.acme_hosts().get(host).is_some_and(|it| it.issued.is_some());
            let (verb, until) =
                (if renewed { "renewed" } else { "issued" }, certificate.expires_at);
            log_event(
                fleet,
                host,
                format!("{ca} {verb} the certificate for {host}, until {until}"),
                now,
            );
            let directory = spec.directory.clone();
            edit(fleet, host, |record| {
                record.issued = Some(Issued { certificate, pem, directory, at: now.wall });
                (record.order, record.last_failure, record.renewal_requested) = (None, None, false);
            });
        }
        Err(fault) => fail(fleet, request, &fault, now),
    }
}

/// Also to whoever follows an operation that is changing the host's service or the proxies.
fn log_event(fleet: &mut Fleet, host: &Host, message: String, now: Now) {
    let concerns_it = |operation: &&Arc<Operation>| {
        let services = operation.services().filter_map(|name| fleet.service(name));
        let mut routes = services.flat_map(|it| &it.spec.routes).filter_map(Route::http);
        operation.targets.contains(&Target::ProxyTable) || routes.any(|route| route.host == *host)
    };
    let operation = fleet.running_operations().find(concerns_it).map(|operation| operation.id);
    fleet.log(now, operation, message);
}

/// An order belongs to the account that opened it.
fn forget_orders(fleet: &mut Fleet) {
    for (host, _) in fleet.acme_hosts().clone().iter().filter(|(_, it)| it.order.is_some()) {
        edit(fleet, host, |record| record.order = None);
    }
}

fn fail(
    fleet: &mut Fleet,
    AcmeRequest { spec, host, call }: &AcmeRequest,
    fault: &Fault,
    now: Now,
) {
    let Fault { kind, reason } = fault;
    if *kind == FaultKind::AccountGone {
        fleet.forget_acme_account();
        forget_orders(fleet);
    }
    let (hosts, proxy_revision) = (fleet.acme_hosts().clone(), fleet.settings().proxy_revision);
    // Without an account, every host that is due has failed.
    let affected = hosts.values().filter(|record| match call {
        AcmeStep::Register(_) => record.in_use && due_at(record, fleet, spec) <= now.wall,
        AcmeStep::Open(_) | AcmeStep::Advance(..) => record.host == *host,
    });
    for record in affected.collect::<Vec<_>>() {
        let (old, was_refusal) = (record.last_failure.as_ref(), *kind == FaultKind::Refused);
        let count = old.map_or(0, |old| old.count).saturating_add(1);
        let counts = was_refusal || *kind == FaultKind::AccountGone;
        let refusal_count = old.map_or(0, |old| old.refusal_count).saturating_add(counts.into());
        let pause = pause(*kind, count, refusal_count);
        if record.host == *host && (was_refusal || old.is_none_or(|old| old.reason != *reason)) {
            let message =
                format!("no certificate for {host}: {reason}. The next try is in {pause}");
            log_event(fleet, host, message, now);
        }
        edit(fleet, &record.host, |record| {
            record.order.take_if(|_| was_refusal);
            record.last_failure = Some(AcmeFailure {
                reason: reason.clone(),
                at: now.wall,
                retry_at: now.wall + pause,
                count,
                refusal_count,
                was_refusal,
                proxy_revision,
            });
        });
    }
}

/// Has a new certificate ordered now, even during the pause after a failure.
pub fn request_renewal(fleet: &mut Fleet, host: &Host, now: Now) -> Result<AcmeHost, Problem> {
    let is_on = fleet.settings().proxy.acme.is_some();
    let Some(record) = fleet.acme_hosts().get(host).filter(|record| is_on && record.in_use) else {
        return Err(Problem::new(
            ProblemCode::NotFound,
            format_args!(
                "{host} has no automatic certificate. That needs `acme` in [proxy], a route with \
                 `tls = true`, and no certificate file that covers the host"
            ),
        ));
    };
    let mut record = AcmeHost { renewal_requested: true, ..AcmeHost::clone(record) };
    if let Some(failure) = &mut record.last_failure {
        failure.retry_at = now.wall;
    }
    fleet.set_acme_host(record.clone());
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_keeps_failing_stays_within_the_limits_of_lets_encrypt() {
        let mut tries = vec![0];
        while tries[tries.len() - 1] < 3650 * 24 * HOUR {
            let count = tries.len() as u32;
            let pause = pause(FaultKind::Refused, count, count).duration().as_secs();
            tries.push(tries[tries.len() - 1] + pause);
        }
        assert!(tries.windows(6).all(|six| six[5] - six[0] > HOUR));
        // An account is paused at 1,152 failures in a row, and is forgiven one each day.
        assert!(tries.iter().zip(1..).all(|(at, count)| count < 1152 + at / (24 * HOUR)));
        let asked = Period::seconds(5 * HOUR);
        assert_eq!(pause(FaultKind::RateLimited(Some(asked)), 1, 0), asked);
    }
}

//! Automatic certificates: which hosts get one, when to ask the CA what, and what its answers mean.
//!
//! Each host has a certificate and an order of its own, so that one which fails delays no other.

mod calls;
mod outcomes;

use std::collections::BTreeSet;

pub use calls::{AcmeController, AcmeRequest, AcmeStep};
pub use outcomes::{Answer, Fault, FaultKind, request_renewal};
use shared::base::units::Now;
use shared::spec::acme::MAX_AUTOMATIC_HOSTS;
use shared::spec::route::Host;
use state::fleet::Fleet;
use state::records::AcmeHost;

use crate::proxy::certificates::uncovered;

fn edit(fleet: &mut Fleet, host: &Host, change: impl FnOnce(&mut AcmeHost)) {
    let Some(old) = fleet.acme_hosts().get(host) else { return };
    let mut new = AcmeHost::clone(old);
    change(&mut new);
    if new != **old {
        fleet.set_acme_host(new);
    }
}

/// Brings the records in line with the routes and the `[proxy]` table.
pub(crate) fn reconcile(fleet: &mut Fleet, now: Now) {
    let (proxy, known) = (fleet.settings().proxy.clone(), fleet.acme_hosts().clone());
    if proxy.acme.is_none() && known.is_empty() {
        return;
    }
    let routes = fleet.services().flat_map(|it| it.spec.routes.iter().chain(&it.published));
    let needed: BTreeSet<_> = uncovered(routes, &proxy.certificates).into_iter().cloned().collect();
    for host in needed.iter().filter(|host| proxy.acme.is_some() && !known.contains_key(*host)) {
        fleet.set_acme_host(AcmeHost {
            host: host.clone(),
            in_use: true,
            issued: None,
            order: None,
            last_failure: None,
            renewal_requested: false,
        });
    }
    let mut unused = Vec::new();
    for (host, record) in known.iter() {
        let in_use = needed.contains(host);
        let can_order = in_use && proxy.acme.is_some();
        if in_use != record.in_use || (!can_order && record.order.is_some()) {
            edit(fleet, host, |record| (record.in_use, record.order) = (in_use, None));
        }
        unused.extend((!in_use).then(|| (record.useful_until(), host)));
    }
    unused.sort_by(|a, b| b.cmp(a));
    for (rank, (until, host)) in unused.into_iter().enumerate() {
        if until <= now.wall || rank >= MAX_AUTOMATIC_HOSTS {
            fleet.forget_acme_host(host.clone());
        }
    }
}

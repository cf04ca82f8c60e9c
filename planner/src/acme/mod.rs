//! Automatic certificates: which hosts get one, when to ask the CA what, and what its answers mean.
//!
//! Each host has a certificate and an order of its own, so that one which fails holds up no other.

mod calls;
mod outcomes;
mod report;

use shared::route::HttpRoute;
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use calls::{Call, Caller, Errand};
pub use outcomes::{Answer, Fault, FaultKind, request_renewal};
pub(crate) use report::EXPIRY_WARNING;
use shared::acme::{AcmeSpec, MAX_AUTOMATIC_HOSTS, obstacle};
use shared::edge::Certificate;
use shared::route::{Host, Route, Tls};
use shared::units::{Period, Timestamp};

use crate::Now;
use crate::fleet::{AcmeHost, Fleet, Issued, Key, Record};

/// Shared with the renderer, which sees by the pointer alone that nothing has changed.
pub type Hosts = Arc<BTreeMap<Host, Arc<AcmeHost>>>;

/// The names that some certificates have, for many look-ups.
pub(crate) struct Coverage<'a>(BTreeSet<&'a str>);

impl<'a> Coverage<'a> {
    pub fn of(certificates: &'a [Certificate]) -> Self {
        Self::of_names(certificates.iter().flat_map(|it| &it.names))
    }

    pub fn of_names(names: impl Iterator<Item = &'a Host>) -> Self {
        Self(names.map(Host::as_str).collect())
    }

    pub fn covers(&self, host: &Host) -> bool {
        self.0.contains(host.as_str()) || host.wildcard().is_some_and(|it| self.0.contains(&*it))
    }
}

/// The hosts of these routes that want TLS, and have no certificate among `files`.
pub(crate) fn uncovered<'a>(
    routes: impl Iterator<Item = &'a Route>,
    files: &[Certificate],
) -> BTreeSet<&'a Host> {
    let files = Coverage::of(files);
    let secure = routes.filter_map(Route::http).filter(|route| route.tls != Tls::Off);
    let hosts = secure.map(|route| &route.host);
    hosts.filter(|host| obstacle(host).is_none() && !files.covers(host)).collect()
}

/// A host that still waits for its first certificate is not redirected to HTTPS, where every client
/// would fail. Something in front of the edges may have a certificate of its own.
pub(crate) fn servable<'a>(fleet: &Fleet, routes: &'a [Route]) -> Cow<'a, [Route]> {
    let (settings, mut servable) = (fleet.settings(), Cow::Borrowed(routes));
    let lacks_one = |host: &Host| {
        fleet.acme_hosts().get(host).is_some_and(|it| it.in_use && it.issued.is_none())
            && settings.proxy.trusted_proxies.is_empty()
            && !Coverage::of(&settings.outgoing_certificates).covers(host)
    };
    for (at, route) in routes.iter().enumerate() {
        if let Some(route) =
            route.http().filter(|it| it.tls == Tls::Required && lacks_one(&it.host))
        {
            servable.to_mut()[at] = Route::Http(HttpRoute { tls: Tls::Off, ..route.clone() });
        }
    }
    servable
}

impl Issued {
    /// However large `renew_before` is, a certificate is used for a tenth of its life.
    pub fn renews_at(&self, spec: &AcmeSpec) -> Timestamp {
        if self.directory != spec.directory {
            return self.at;
        }
        let life = self.life().as_millis();
        let early = spec.renew_before.map_or(life / 3, Period::as_millis);
        self.at + Period::milliseconds(life.saturating_sub(early).max(life / 10).max(1000))
    }

    fn life(&self) -> Period {
        self.certificate.expires_at.since(self.at)
    }
}

impl AcmeHost {
    pub fn has_certificate(&self, now: Now) -> bool {
        self.issued.as_ref().is_some_and(|issued| now.wall < issued.certificate.expires_at)
    }

    /// Until when an unused record saves the CA a request.
    fn useful_until(&self) -> Timestamp {
        let expiry = self.issued.as_ref().map(|issued| issued.certificate.expires_at);
        let pause = self.setback.as_ref().map(|it| it.retry_at + Period::seconds(3600));
        expiry.max(pause).unwrap_or_default()
    }
}

fn edit(fleet: &mut Fleet, host: &Host, change: impl FnOnce(&mut AcmeHost)) {
    let Some(old) = fleet.acme_hosts().get(host) else { return };
    let mut new = AcmeHost::clone(old);
    change(&mut new);
    if new != **old {
        fleet.put(Record::AcmeHost(Arc::new(new)));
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
        fleet.put(Record::AcmeHost(Arc::new(AcmeHost {
            host: host.clone(),
            in_use: true,
            issued: None,
            order: None,
            setback: None,
            renewal_requested: false,
        })));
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
            fleet.delete(Key::AcmeHost(host.clone()));
        }
    }
}

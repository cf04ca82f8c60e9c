//! Which hosts the edges have certificates for, and what an automatic one waits for.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::{Now, Period, Timestamp};
use shared::spec::acme::{AcmeSpec, obstacle};
use shared::spec::edge::Certificate;
use shared::spec::route::{Host, HttpRoute, Route, Tls};
use shared::wire::Fence;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{AcmeHost, Node};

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

/// When its next call may be made.
pub(crate) fn due_at(record: &AcmeHost, fleet: &Fleet, spec: &AcmeSpec) -> Timestamp {
    let issued = record.issued.as_ref();
    let resting = issued.filter(|_| record.order.is_none() && !record.renewal_requested);
    let revision = fleet.settings().proxy_revision;
    let pause = record.last_failure.as_ref().filter(|it| it.proxy_revision == revision);
    let renewal = resting.map(|issued| issued.renews_at(spec));
    renewal.max(pause.map(|it| it.retry_at)).unwrap_or_default()
}

/// A proxy that could answer the CA's request wrongly. The challenges were last rendered at
/// `since`. A lost proxy may still serve, but it is not allowed to let a certificate expire.
pub(crate) fn awaited_edge(
    record: &AcmeHost,
    fleet: &Fleet,
    observed: &Observed,
    since: Fence,
    now: Now,
) -> Option<NodeId> {
    record.order.as_ref()?.challenge.as_ref()?;
    let is_urgent = record.issued.as_ref().is_some_and(|issued| {
        issued.certificate.expires_at.since(now.wall).as_millis() < issued.life().as_millis() / 6
    });
    fleet.edges().map(|edge| edge.id).find(|edge| {
        let view = observed.node(*edge);
        !(view.has_loaded(since) || (view.lost && is_urgent))
    })
}

/// Why no order could succeed, so that none is made.
pub(crate) fn impediment(fleet: &Fleet, spec: &AcmeSpec) -> Option<&'static str> {
    let is_dev = |edge: &Arc<Node>| edge.host.listen.loopback_offset.is_some();
    if fleet.edges().next().is_none() {
        Some("an edge proxy to join")
    } else {
        (spec.directory.is_lets_encrypt() && fleet.edges().all(is_dev))
            .then_some("a proxy that Let's Encrypt can reach; these listen on loopback")
    }
}

pub const EXPIRY_WARNING: Period = Period::seconds(14 * 24 * 3600);

/// What its next certificate waits for, if one is due.
pub(crate) fn wait(
    record: &AcmeHost,
    fleet: &Fleet,
    observed: &Observed,
    since: Fence,
    now: Now,
) -> Option<String> {
    let spec = fleet.settings().proxy.acme.as_ref()?;
    if due_at(record, fleet, spec) > now.wall {
        return None;
    }
    let edge = || {
        let edge = awaited_edge(record, fleet, observed, since, now)?;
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

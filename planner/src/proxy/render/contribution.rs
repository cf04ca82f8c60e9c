//! One service's share of a render: its backend, its routes, its check targets and its files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shared::base::digest::Digest;
use shared::base::ids::PortName;
use shared::base::ids::ServiceName;
use shared::base::proxy_text::{FileName, Token};
use shared::haproxy::names::{ServicePort, last_resort_of};
use shared::haproxy::render::{
    Backend, File, Files, LAST_RESORT_ID, Mode, RenderFormat, Server, check_options, server_id,
};
use shared::spec::route::{HttpRoute, Prefix, Route, Tls};
use shared::spec::service::{Health, Probe, RunSpec, ServiceSpec};
use shared::spec::settings::Listen;
use shared::spec::traffic::{Balance, CaBundle, Protocol};
use shared::wire::replica::Origin;
use state::fleet::Fleet;
use state::records::{ProxyServer, Replica, ServerState, Service, origin_of};

use super::further::{self, FurtherPort};
use super::profile::Profile;
use super::{file_name, token};

/// HAProxy draws lots from a ring that takes 768 bytes for each unit of a server's weight.
const WEIGHT_IN_A_DRAW: u16 = 8;

pub fn backend_name(service: &ServiceName) -> Token {
    ServicePort::of(service).backend_name()
}

/// `None` is its main port.
pub(super) fn port_backend_name(service: &ServiceName, port: Option<&PortName>) -> Token {
    ServicePort { service: service.clone(), port: port.cloned() }.backend_name()
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Contribution {
    pub(super) backend: Arc<Backend>,
    pub(super) needs: BackendNeeds,
    pub(super) routes: Vec<(Token, Token)>,
    pub(super) checks: Vec<(Token, Token)>,
    balance: Balance,
    /// The weight of all its servers, if they have [`WEIGHT_IN_A_DRAW`] in its place.
    true_weight: Option<u16>,
    /// Those of the service's further ports, by backend.
    pub(super) further: BTreeMap<Token, Self>,
}

/// What a backend needs in the rest of the render.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BackendNeeds {
    pub profiles: BTreeSet<Profile>,
    pub tcp: BTreeSet<TcpPort>,
    pub files: Files,
}

/// Of two addresses for one port, the one that is published sorts first, and stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TcpPort {
    pub number: u16,
    upcoming: bool,
    pub listen: Listen,
}

impl BackendNeeds {
    pub fn include(&mut self, other: &Self) {
        self.profiles.extend(other.profiles.iter().cloned());
        self.tcp.extend(&other.tcp);
        self.files.extend(other.files.iter().map(|(name, file)| (name.clone(), file.clone())));
    }
}

impl Contribution {
    pub fn of(fleet: &Fleet, name: &ServiceName) -> Option<Self> {
        let service = fleet.service(name).filter(|service| service.has_backend())?;
        Self::new(
            &service.spec,
            &crate::proxy::certificates::servable(fleet, &service.published),
            &servers_of(fleet, service),
        )
    }

    /// `None` for a service that no node calls.
    pub fn of_called(fleet: &Fleet, name: &ServiceName) -> Option<Self> {
        let service = fleet.service(name).filter(|_| fleet.is_called(name))?;
        Some(Self::for_calls(&service.spec, &servers_of(fleet, service)))
    }

    /// `None` for a service that no edge serves.
    pub fn new(spec: &ServiceSpec, published: &[Route], servers: &[ProxyServer]) -> Option<Self> {
        published.first().or(spec.routes.first())?;
        Some(Self::with_all_ports(spec, published, servers))
    }

    /// Without its routes, and without its snippet, which may need the edges' maps.
    pub fn for_calls(spec: &ServiceSpec, servers: &[ProxyServer]) -> Self {
        let mut part = Self::with_all_ports(spec, &[], servers);
        for further in part.further.values_mut() {
            further.needs.tcp.clear();
        }
        part.needs.tcp.clear();
        Arc::make_mut(&mut part.backend).snippet = None;
        part
    }

    fn with_all_ports(spec: &ServiceSpec, published: &[Route], servers: &[ProxyServer]) -> Self {
        let ports = further::ports(spec, servers);
        let routes_to = |port: Option<&PortName>| {
            let own =
                published.iter().filter(|it| further::port_of(spec, servers, it) == Some(port));
            own.cloned().collect::<Vec<_>>()
        };
        let mut main = Self::build(spec, None, &routes_to(None), servers);
        for port in ports.values() {
            let it = FurtherPort::of(spec, port, routes_to(Some(&port.name)), servers);
            let part = Self::build(&it.spec, Some(&it.name), &it.published, &it.servers);
            main.further.insert(port_backend_name(&spec.name, Some(&it.name)), part);
        }
        main
    }

    /// All that its shard's files follow from.
    pub(super) fn in_shard(&self) -> (&Backend, &BackendNeeds, Balance, Option<u16>) {
        (&self.backend, &self.needs, self.balance, self.true_weight)
    }

    /// Most servers have the same options, and one copy of them will do.
    pub(super) fn share_options_with(&mut self, other: &Self) {
        let theirs = || other.backend.servers.values().take(2);
        for server in Arc::make_mut(&mut self.backend).servers.values_mut() {
            if let Some(same) = theirs().find(|it| it.options == server.options) {
                server.options = same.options.clone();
            }
        }
    }

    /// As a render of that format has it.
    pub(super) fn in_format(self: &Arc<Self>, format: RenderFormat) -> Arc<Self> {
        if format >= RenderFormat::V2 {
            return self.clone();
        }
        let mut part = Self::clone(self);
        let backend = Arc::make_mut(&mut part.backend);
        part.needs.profiles = self.needs.profiles.iter().map(|it| it.in_v1(self.balance)).collect();
        if let Some(profile) = part.needs.profiles.first() {
            backend.profile = profile.name();
        }
        backend.servers.retain(|_, server| !server.is_last_resort());
        for server in backend.servers.values_mut() {
            server.id = None;
            server.weight = self.true_weight.filter(|_| server.weight > 0).unwrap_or(server.weight);
        }
        Arc::new(part)
    }

    fn build(
        spec: &ServiceSpec,
        port: Option<&PortName>,
        published: &[Route],
        servers: &[ProxyServer],
    ) -> Self {
        let name = port_backend_name(&spec.name, port);
        let mode = match published.first().map_or(spec.protocol(), Route::protocol) {
            Protocol::Http => Mode::Http,
            Protocol::Tcp => Mode::Tcp,
        };
        let checks = servers.iter().map(|server| &server.run.health);
        let profile = Profile::new(mode, spec, checks);
        let rendered = || servers.iter().filter(|server| server.state != ServerState::Draining);

        // A server that was added with another check keeps it, under its own name.
        let usual = check_target(&spec.run.health, &origin_of(spec), "localhost");
        let mut checks: Vec<_> = usual.iter().map(|usual| (name.clone(), usual.clone())).collect();
        let origin = origin_of(spec);
        let is_usual = |server: &&ProxyServer| {
            Arc::ptr_eq(&server.run, &spec.run) && server.origin == origin && origin.host.is_some()
        };
        for server in rendered().filter(|server| !is_usual(server)) {
            let target = check_target(&server.run.health, &server.origin, server.address);
            checks.extend(
                target
                    .filter(|target| Some(target) != usual.as_ref())
                    .map(|target| (server.name.clone(), target)),
            );
        }
        let weights: BTreeSet<_> = rendered().map(|it| it.weight).filter(|it| *it > 0).collect();
        // A snippet may bring servers of its own.
        let may_scale =
            profile.draws_lots() && weights.len() == 1 && spec.traffic.snippet.is_none();
        let true_weight = weights.first().copied().filter(|_| may_scale);
        let mut written = backend_servers(spec, &profile, rendered());
        for server in written.values_mut().filter(|it| may_scale && it.weight > 0) {
            server.weight = WEIGHT_IN_A_DRAW;
        }
        let backend = Backend {
            profile: profile.name(),
            mode,
            snippet: spec.traffic.snippet.clone(),
            sticky: spec.traffic.sticky,
            servers: written,
        };
        let bundles = rendered().filter_map(|server| server.run.tls.as_ref()?.ca.as_ref());
        // A port is bound from the start of an operation, so that a conflict shows before any
        // replica is replaced.
        let listener = |route: &Route, upcoming| {
            route.tcp().map(|listen| TcpPort { number: listen.0.port(), upcoming, listen })
        };
        let tcp = published
            .iter()
            .filter_map(|route| listener(route, false))
            .chain(spec.routes_to(port).filter_map(|route| listener(route, true)));
        let needs = BackendNeeds {
            profiles: [profile].into(),
            tcp: tcp.collect(),
            files: bundles.map(|ca| (ca_file(ca), File::new(ca.as_str()))).collect(),
        };
        let routes = published.iter().map(|route| route_entry(route, &name)).collect();
        Self {
            backend: Arc::new(backend),
            needs,
            routes,
            checks,
            balance: spec.traffic.tuning.balance,
            true_weight,
            further: BTreeMap::new(),
        }
    }
}

fn servers_of(fleet: &Fleet, service: &Service) -> Vec<ProxyServer> {
    let exposed = fleet.replicas_of(service.name()).filter(|replica| replica.exposed);
    let is_new = |replica: &Replica| replica.revision == service.run_revision;
    let mut servers: Vec<_> = exposed
        .filter_map(|it| Some((is_new(it), ProxyServer::of(fleet.node(it.node)?, service, it)?)))
        .collect();
    if let Some(rule) = fleet.canary_rule(service) {
        let old = servers.iter().filter(|(is_new, it)| !is_new && it.state == ServerState::Enabled);
        let canaries = (rule.replicas as usize).min(service.slots.len());
        let (canary, old) = super::canary::weights(rule.traffic, canaries, old.count());
        for (is_new, server) in &mut servers {
            server.weight = if *is_new { canary } else { old };
        }
    }
    servers
        .into_iter()
        .map(|(_, server)| server)
        .chain(ProxyServer::externals_in_transit(service))
        .collect()
}

/// The key's final slash makes a prefix match end on a segment boundary.
fn route_entry(route: &Route, backend: &Token) -> (Token, Token) {
    let key = token(format!("{}/", route.claim()));
    let Some(HttpRoute { path, prefix, tls, .. }) = route.http() else {
        return (key, backend.clone());
    };
    let redirect = if *tls == Tls::Required { "https" } else { "" };
    match (redirect, if *prefix == Prefix::Stripped { path.as_str() } else { "" }) {
        ("", "") => (key, backend.clone()),
        (redirect, stripped) => (key, token(format!("{backend}|{redirect}|{stripped}"))),
    }
}

/// `scheme:host/path`, which the profile's `http-check` lines take apart.
fn check_target(health: &Health, origin: &Origin, hostless: impl ToString) -> Option<Token> {
    let Probe::Http { path, .. } = &health.probe else { return None };
    let host = origin.host.as_ref().map_or_else(|| hostless.to_string(), ToString::to_string);
    Some(token(format!("{}:{host}{path}", origin.scheme.as_str())))
}

/// Named after its content: servers under a new CA are new servers, which must pass a check before
/// the old ones go. Changing a CA under running servers could fail them all at once.
fn ca_file(bundle: &CaBundle) -> FileName {
    file_name(format!("{}.ca", Digest::of(bundle.as_str()).short()))
}

fn backend_servers<'a>(
    spec: &ServiceSpec,
    profile: &Profile,
    servers: impl Iterator<Item = &'a ProxyServer>,
) -> BTreeMap<Token, Server> {
    // The operator's own spare servers would have to share with them.
    let has_spares = spec.traffic.snippet.as_ref().is_some_and(|it| it.has_word("backup"));
    let has_last_resorts = profile.has_last_resorts() && !has_spares;
    let usual = Options::of(&spec.run);
    let (mut written, mut ids) = (BTreeMap::new(), BTreeSet::new());
    for server in servers {
        let mut options = if Arc::ptr_eq(&server.run, &spec.run) {
            usual.clone()
        } else {
            Options::of(&server.run)
        };
        if let Some(port) = server.check_port {
            let elsewhere = [token("port"), token(port.to_string())];
            options.checked = options.checked.iter().cloned().chain(elsewhere).collect();
        }
        // Two external servers may draw the same one, which HAProxy would refuse.
        let id = (server_id(server.name.as_str(), server.slot)..LAST_RESORT_ID)
            .find(|id| ids.insert(*id));
        let (address, weight) = (server.address, server.weight);
        let enabled = server.state == ServerState::Enabled;
        written.insert(
            server.name.clone(),
            Server { id, address, weight, enabled, options: options.checked },
        );
        if has_last_resorts && server.slot.is_some() {
            let (id, enabled) =
                (id.map(|id| id + LAST_RESORT_ID), enabled && server.is_last_resort);
            written.insert(
                last_resort_of(&server.name).expect("its names are short"),
                Server { id, address, weight, enabled, options: options.last_resort },
            );
        }
    }
    written
}

#[derive(Clone)]
struct Options {
    checked: Arc<[Token]>,
    last_resort: Arc<[Token]>,
}

impl Options {
    fn of(run: &RunSpec) -> Self {
        let (mut checked, mut last_resort) =
            (check_options(run.health.interval), "backup".to_owned());
        let mut add = |for_both: &str, for_checks: &str| {
            checked.extend([for_both, for_checks]);
            last_resort += for_both;
        };
        if let Some(tls) = &run.tls {
            // Only a server from the file infers this from `ssl`; one added at run time does not.
            add("", " check-ssl");
            match &tls.ca {
                Some(ca) => {
                    add(&format!(" ssl verify required ca-file {}", ca_file(ca).path()), "")
                }
                None => add(" ssl verify none", ""),
            }
            if let Some(name) = tls.name.as_ref().map(|name| name.example()) {
                add(&format!(" sni str({name})"), &format!(" check-sni {name}"));
                add(&format!(" verifyhost {name}"), "");
            }
        }
        if run.http2.is_some() {
            add(
                " proto h2",
                if matches!(run.health.probe, Probe::Http { .. }) { " check-proto h2" } else { "" },
            );
            if run.tls.is_some() {
                add(" alpn h2", " check-alpn h2");
            }
        }
        let words = |text: String| text.split(' ').map(token).collect();
        Self { checked: words(checked), last_resort: words(last_resort) }
    }
}

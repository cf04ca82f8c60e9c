//! The servers of a service, as far as a proxy cares: its replicas and its external addresses.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::ids::PortName;
use shared::base::ids::{ReplicaId, Slot};
use shared::base::proxy_text::Token;
use shared::haproxy::names::{Endpoint, external_server};
use shared::spec::route::{Route, Tls};
use shared::spec::service::{Probe, RunSpec, ServiceSpec};
use shared::spec::traffic::External;
use shared::wire::replica::{Origin, Scheme};

use super::{Node, Phase, Replica, Service};

/// How the checks of a server that is added now present themselves.
pub fn origin_of(spec: &ServiceSpec) -> Origin {
    let own = match &spec.run.health.probe {
        Probe::Http { host, .. } => host.as_ref(),
        Probe::Implicit | Probe::Command { .. } | Probe::Image => None,
    };
    let first = spec.routes_to(None).next().and_then(Route::http);
    let scheme =
        if first.is_some_and(|route| route.tls != Tls::Off) { Scheme::Https } else { Scheme::Http };
    Origin { host: own.or(first.map(|route| &route.host)).map(|host| host.example()), scheme }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerState {
    Enabled,
    Disabled,
    /// Not in the render. It still keeps the backend's kind of check from changing, since the
    /// reload would leave it in an old worker that cannot be drained.
    Draining,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyServer {
    pub name: Token,
    pub address: SocketAddr,
    pub weight: u16,
    pub run: Arc<RunSpec>,
    pub origin: Origin,
    #[serde(rename = "standing")]
    pub state: ServerState,
    /// For a replica. Only external servers are stored.
    #[serde(skip)]
    pub slot: Option<Slot>,
    /// It may get requests while it fails its checks, if all the others do too.
    #[serde(skip)]
    pub is_last_resort: bool,
    /// Where it listens beside `address`.
    #[serde(skip)]
    pub further_ports: BTreeMap<PortName, u16>,
    /// Where HAProxy checks it, if not at `address`.
    #[serde(skip)]
    pub check_port: Option<u16>,
}

impl ProxyServer {
    pub fn new(id: ReplicaId, address: SocketAddr, spec: &ServiceSpec) -> Self {
        let (weight, run, origin) = (spec.traffic.weight, spec.run.clone(), origin_of(spec));
        Self {
            name: Endpoint::of(id).server_name(),
            address,
            weight,
            run,
            origin,
            state: ServerState::Enabled,
            slot: Some(Slot(0)),
            is_last_resort: true,
            further_ports: spec
                .run
                .ports
                .further()
                .map(|it| (it.name.clone(), it.number))
                .collect(),
            check_port: None,
        }
    }

    #[must_use]
    pub fn sibling(&self, id: ReplicaId, address: SocketAddr) -> Self {
        Self { name: Endpoint::of(id).server_name(), address, ..self.clone() }
    }

    pub fn of(node: &Node, service: &Service, replica: &Replica) -> Option<Self> {
        Some(Self {
            name: Endpoint::of(replica.id).server_name(),
            address: replica.listen(node)?,
            // No weight goes to 0 before the servers that take over are there.
            weight: if service.spec.traffic.weight == 0 {
                service.published_weight
            } else {
                service.spec.traffic.weight
            },
            run: service.run_of(replica.revision).clone(),
            origin: replica.origin.clone(),
            slot: Some(replica.slot),
            is_last_resort: !replica.has_exited,
            further_ports: replica.further_ports.clone(),
            check_port: None,
            state: match replica.phase {
                Phase::Routing | Phase::Serving => ServerState::Enabled,
                Phase::Benched => ServerState::Disabled,
                Phase::Withdrawn | Phase::Restarting => ServerState::Draining,
                Phase::Starting | Phase::Stopping | Phase::Gone => return None,
            },
        })
    }

    /// The spec's external servers. Each is named after its address and how it is checked and
    /// spoken to, so that a change of either replaces it like a replica. Those that are in `known`
    /// keep the origin that they have been passing their checks with.
    pub fn externals(spec: &ServiceSpec, known: &[Self]) -> Vec<Self> {
        if spec.traffic.externals.is_empty() {
            return Vec::new();
        }
        let treatment = Digest::of_json(&(&spec.name, &spec.run.health, &spec.run.tls));
        let http2 = spec.run.http2.map(|it| it.to_string()).unwrap_or_default();
        let server = |&External { address, weight }: &External| {
            let name = external_server(Digest::of(format!("{treatment}{address}{http2}")));
            let origin = known
                .iter()
                .find(|known| known.name == name)
                .map_or_else(|| origin_of(spec), |known| known.origin.clone());
            Self {
                name,
                address,
                weight,
                run: spec.run.clone(),
                origin,
                state: ServerState::Enabled,
                slot: None,
                is_last_resort: false,
                further_ports: BTreeMap::new(),
                check_port: None,
            }
        };
        spec.traffic.externals.iter().map(server).collect()
    }

    /// The external servers while an operation runs: those that are wanted, beside those that have
    /// been serving, none of which loses its weight yet.
    pub fn externals_in_transit(service: &Service) -> Vec<Self> {
        let mut servers = Self::externals(&service.spec, &service.published_externals);
        for old in &service.published_externals {
            match servers.iter_mut().find(|server| server.name == old.name) {
                Some(server) if server.weight == 0 => server.weight = old.weight,
                Some(_) => {}
                None => servers.push(old.clone()),
            }
        }
        servers
    }
}

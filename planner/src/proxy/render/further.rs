//! A service's further ports. Each is rendered as if it were a plain service with that one port.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use shared::base::ids::PortName;
use shared::haproxy::names::Endpoint;
use shared::spec::port::Port;
use shared::spec::route::Route;
use shared::spec::service::{Health, Probe, RunSpec, ServiceSpec};
use shared::spec::traffic::{Balance, Protocol, Traffic};
use state::records::{ProxyServer, ServerState};

pub struct FurtherPort {
    pub name: PortName,
    pub spec: ServiceSpec,
    pub published: Vec<Route>,
    pub servers: Vec<ProxyServer>,
}

/// The port that serves a published route. Once no replica that takes requests has the one that it
/// names, that is the port of its successor, if it has any. The inner `None` is the main port.
pub fn port_of<'a>(
    spec: &'a ServiceSpec,
    servers: &[ProxyServer],
    route: &'a Route,
) -> Option<Option<&'a PortName>> {
    let offered = servers.iter().filter(|it| it.state != ServerState::Draining).map(|it| &it.run);
    let mut ports = offered.chain([&spec.run]).flat_map(|run| run.ports.further());
    match route.port() {
        Some(name) if !ports.any(|it| it.name == *name) => {
            spec.routes.iter().find(|it| it.claim() == route.claim()).map(Route::port)
        }
        port => Some(port),
    }
}

/// Also those that only outdated servers have.
pub fn ports<'a>(
    spec: &'a ServiceSpec,
    servers: &'a [ProxyServer],
) -> BTreeMap<&'a PortName, &'a Port> {
    let runs = servers.iter().map(|it| &it.run).chain([&spec.run]);
    runs.flat_map(|run| run.ports.further()).map(|it| (&it.name, it)).collect()
}

impl FurtherPort {
    pub fn of(
        spec: &ServiceSpec,
        port: &Port,
        published: Vec<Route>,
        servers: &[ProxyServer],
    ) -> Self {
        let protocol = published.first().map_or(spec.protocol_of(port), Route::protocol);
        let mut tuning = spec.traffic.tuning;
        if protocol == Protocol::Tcp && tuning.balance == Balance::Uri {
            tuning.balance = Balance::Auto;
        }
        let spec = ServiceSpec {
            routes: spec.routes_to(Some(&port.name)).cloned().collect(),
            traffic: Traffic {
                tuning,
                weight: spec.traffic.weight,
                protocol: Some(protocol),
                ..Traffic::default()
            },
            run: as_seen_at(&spec.run, port),
            ..spec.clone()
        };
        let servers = servers.iter().filter_map(|it| server_at(it, port, &spec.run)).collect();
        Self { name: port.name.clone(), spec, published, servers }
    }
}

/// The health check and `backend_tls` belong to the main port.
fn as_seen_at(run: &RunSpec, port: &Port) -> Arc<RunSpec> {
    let health = Health { probe: Probe::Implicit, ..run.health.clone() };
    Arc::new(RunSpec { health, tls: None, http2: port.protocol().1, ..run.clone() })
}

fn server_at(server: &ProxyServer, port: &Port, usual: &Arc<RunSpec>) -> Option<ProxyServer> {
    let (own, main) = (server.run.ports.like(port)?, server.address);
    let replica = Endpoint::of_server(&server.name)?.replica;
    let is_usual =
        (own.protocol().1, server.run.health.interval) == (usual.http2, usual.health.interval);
    Some(ProxyServer {
        name: Endpoint { replica, port: Some(port.name.clone()) }.server_name(),
        address: server
            .further_ports
            .get(&own.name)
            .map_or(main, |it| SocketAddr::new(main.ip(), *it)),
        run: if is_usual { usual.clone() } else { as_seen_at(&server.run, own) },
        check_port: own.is_optional().then_some(main.port()),
        ..server.clone()
    })
}

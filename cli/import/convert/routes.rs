//! A service's routes: from Traefik's labels, and from its published TCP ports.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use shared::spec::route::Route;
use toml::{Table, Value};

use super::draft::{NoteKind, TableDraft, text};
use super::ports::{Port, Ports, Publication};
use super::service::Service;
use super::traefik::TraefikRoutes;
use crate::import::load::node::Node;

struct Wanted<'a> {
    /// What no two routes may share.
    claim: String,
    keys: Table,
    port: Option<&'a Port>,
    from: &'a Node,
}

/// `claims` has the routes that are taken. Returns the ports that have one.
pub fn write(
    service: &Service,
    ports: &Ports,
    traefik: &TraefikRoutes,
    claims: &mut BTreeSet<String>,
    draft: &mut TableDraft,
) -> BTreeSet<u16> {
    let mut wanted = Vec::new();
    for route in &traefik.routes {
        let port = ports.tcp().find(|it| route.port.is_none_or(|number| it.number == number));
        wanted.push(Wanted { claim: route.claim(), keys: route.keys(), port, from: &route.from });
    }
    for port in ports.tcp().filter(|_| !service.is_on_host_network()) {
        for publication in &port.publications {
            let is_routed = wanted.iter().any(|it| {
                it.port.is_some_and(|it| it.number == port.number) && it.keys.contains_key("host")
            });
            let why_not = match publication.outer {
                _ if is_routed => "it has a route by host",
                _ if ports.is_store() => "a `tcp` route would open a data store on every edge",
                None if !port.is_web => "its number on the host was not fixed",
                _ => {
                    let route = published(service, port, publication, &wanted, draft);
                    wanted.push(route);
                    continue;
                }
            };
            let message = format!("the publishing of port {}: {why_not}", port.number);
            draft.note(
                if is_routed { NoteKind::Changed } else { NoteKind::Dropped },
                &publication.from,
                message,
            );
        }
    }
    let (mut kept, mut routed) = (Vec::new(), BTreeSet::new());
    for Wanted { claim, mut keys, port, from } in wanted {
        let is_main = |port: &&Port| ports.tcp().next().is_some_and(|it| it.number == port.number);
        keys.extend(
            port.filter(|it| !is_main(it)).map(|it| ("port".into(), it.name.as_str().into())),
        );
        let is_short = keys.keys().all(|key| ["host", "path"].contains(&&**key));
        let route = if is_short { text(&claim) } else { keys.into() };
        if claims.insert(claim.parse::<Route>().map_or(claim.clone(), |it| it.claim())) {
            kept.push(route);
            routed.extend(port.map(|it| it.number));
        } else if !kept.contains(&route) {
            draft.note(
                NoteKind::Dropped,
                from,
                format_args!("the route {claim}, which another service has"),
            );
        }
    }
    if !kept.is_empty() && traefik.is_guarded {
        let message = format!(
            "a middleware or an entry point may have guarded it, so it has no route yet. Once it is safe without, add `route = {}`",
            Value::from(kept)
        );
        draft.note(NoteKind::ToDo, service.node, message);
    } else if !kept.is_empty() {
        draft.set(
            "route",
            if kept.len() == 1 { kept.remove(0) } else { kept.into() },
            service.node,
        );
    }
    routed
}

fn published<'a>(
    service: &Service,
    port: &'a Port,
    Publication { outer, address, from }: &'a Publication,
    earlier: &[Wanted],
    draft: &mut TableDraft,
) -> Wanted<'a> {
    let (outer, name) = (outer.unwrap_or(port.number), service.name.replace('_', "-"));
    let is_tcp_already =
        earlier.iter().any(|it| it.port.is_some_and(|it| it.number == port.number));
    let (claim, key, value) = match address {
        // It must stay as hard to reach as it was.
        Some(address) => {
            let at = SocketAddr::new(*address, outer);
            draft.note(
                NoteKind::Changed,
                from,
                format_args!("{at} is a `tcp` route, at that address of each edge"),
            );
            (format!("tcp:{outer}"), "tcp", at.to_string().into())
        }
        None if port.is_web && !is_tcp_already => {
            let is_first = earlier.iter().all(|it| !it.keys.contains_key("host"));
            let host = if is_first {
                format!("{name}.localhost")
            } else {
                format!("{name}-{outer}.localhost")
            };
            let message = format!(
                "port {outer} is now the route {host}, since the proxies route HTTP by host. Put your own host there"
            );
            draft.note(NoteKind::ToDo, from, message);
            (host.clone(), "host", host.into())
        }
        None => {
            let message = format!(
                "port {outer} is a `tcp` route on the edges. If it is HTTP, route a host instead"
            );
            draft.note(NoteKind::Changed, from, message);
            (format!("tcp:{outer}"), "tcp", i64::from(outer).into())
        }
    };
    Wanted { claim, keys: [(key.to_owned(), value)].into_iter().collect(), port: Some(port), from }
}

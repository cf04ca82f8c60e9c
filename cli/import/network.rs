//! A service's one port, and its routes: from Traefik's labels, or else from its published ports.

use std::collections::{BTreeMap, BTreeSet};

use shared::spec::route::Route;
use toml::Value;

use super::compose::Compose;
use super::draft::{NoteKind, TableDraft, table, text};
use super::service::ComposeService;
use super::traefik;
use super::yaml::{LineError, YamlNode};

/// Images that other services call, and that should not face the world, with their ports.
const STORES: &[(&str, u16)] = &[
    ("postgres", 5432),
    ("postgis", 5432),
    ("pgvector", 5432),
    ("mysql", 3306),
    ("mariadb", 3306),
    ("redis", 6379),
    ("valkey", 6379),
    ("mongo", 27017),
    ("memcached", 11211),
    ("rabbitmq", 5672),
    ("elasticsearch", 9200),
];
/// Where HTTP is usually spoken.
const WEB_PORTS: [u16; 9] = [80, 3000, 4000, 5000, 8000, 8080, 8081, 8888, 9000];

struct Mapping<'a> {
    inner: u16,
    /// Unless it is only for the host itself, or Docker would have chosen it.
    public: Option<u16>,
    is_published: bool,
    from: &'a YamlNode,
}

pub struct Network<'a> {
    pub port: Option<u16>,
    is_store: bool,
    mappings: Vec<Mapping<'a>>,
    routes: Vec<traefik::TraefikRoute>,
}

/// `None` for a range, and for UDP.
fn mapping<'a>(
    compose: &Compose,
    from: &'a YamlNode,
    is_published: bool,
) -> Result<Option<Mapping<'a>>, LineError> {
    let written = if from.is_map() {
        let part = |key| Ok::<_, LineError>(compose.text_at(from, key)?.unwrap_or_default());
        format!(
            "{}:{}:{}/{}",
            part("host_ip")?,
            part("published")?,
            part("target")?,
            part("protocol")?
        )
    } else {
        compose.text(from)?
    };
    let (ports, protocol) = written.split_once('/').unwrap_or((&written, ""));
    let mut parts = ports.rsplitn(3, ':');
    let (inner, outer, address) = (parts.next(), parts.next(), parts.next().unwrap_or_default());
    let inner =
        inner.and_then(|port| port.parse().ok()).filter(|_| ["", "tcp"].contains(&protocol));
    let is_open = ["", "0.0.0.0", "::", "[::]"].contains(&address);
    let public = outer.and_then(|port| port.parse().ok()).filter(|_| is_open);
    Ok(inner.map(|inner| Mapping { inner, public, is_published, from }))
}

impl<'a> Network<'a> {
    /// `own` is the port in its `PORT` variable.
    pub fn read(
        compose: &Compose,
        service: &'a YamlNode,
        own: Option<u16>,
        draft: &mut TableDraft,
    ) -> Result<Self, LineError> {
        let mut mappings = Vec::new();
        for key in ["ports", "expose"] {
            for node in service.items_at(key) {
                match mapping(compose, node, key == "ports")? {
                    Some(mapping) => mappings.push(mapping),
                    None => {
                        let written = node.raw().unwrap_or("a port");
                        draft.note(
                            NoteKind::Dropped,
                            node,
                            format_args!("{written} in `{key}`, which is not one TCP port"),
                        );
                    }
                }
            }
        }
        let image = compose.text_at(service, "image")?.unwrap_or_default();
        let image = base_name(&image);
        let usual = STORES.iter().find(|(name, _)| Some(*name) == image).map(|(_, port)| *port);
        let (labelled, routes) = traefik::read(compose, service, draft)?;
        let is_mapped = |port: &u16| mappings.iter().any(|it| it.inner == *port);
        let mapped = own
            .filter(is_mapped)
            .or(usual.filter(is_mapped))
            .or(mappings.first().map(|it| it.inner));
        let port = labelled.or(mapped).or(own).or(usual);
        for Mapping { inner, from, .. } in mappings.iter().filter(|it| Some(it.inner) != port) {
            draft.note(
                NoteKind::Dropped,
                from,
                format_args!("port {inner}, since a service has one port"),
            );
        }
        mappings.retain(|it| Some(it.inner) == port && it.is_published);
        Ok(Self { port, is_store: usual.is_some(), mappings, routes })
    }

    /// `calls` has every service that another uses. `claims` has the routes that are taken.
    pub fn write(
        &self,
        service: &ComposeService,
        calls: &BTreeMap<String, Option<u16>>,
        claims: &mut BTreeSet<String>,
        draft: &mut TableDraft,
    ) {
        let (node, called) = (service.node, calls.get(&service.name));
        match self.port.or(called.copied().flatten()) {
            Some(port) => draft.set("port", i64::from(port), node),
            None if called.is_some() || !self.routes.is_empty() => {
                let message = "its port is not stated, so it is the image's one EXPOSE. Set `port` if that is wrong, or `port = false` if it listens on nothing";
                draft.note(NoteKind::ToDo, node, message);
            }
            None => {
                draft.set("port", false, node);
                draft.note(
                    NoteKind::Changed,
                    node,
                    "it has no port and no caller, so it is a worker",
                );
            }
        }
        let mut routes: Vec<_> =
            self.routes.iter().map(|it| (it.claim(), it.to_toml(), it.line)).collect();
        for mapping in &self.mappings {
            routes.extend(self.route_for(mapping, &service.name, draft));
        }
        let mut kept = Vec::new();
        for (claim, route, line) in routes {
            if claims.insert(claim.parse::<Route>().map_or(claim.clone(), |it| it.claim())) {
                kept.push(route);
            } else if !kept.contains(&route) {
                draft.note_line(
                    NoteKind::Dropped,
                    line,
                    format_args!("the route {claim}, which another service has"),
                );
            }
        }
        if !kept.is_empty() && draft.is_guarded {
            let message = format!(
                "a middleware may have guarded it, so it has no route yet. Once it is safe without, add `route = {}`",
                Value::from(kept)
            );
            draft.note(NoteKind::ToDo, node, message);
        } else if !kept.is_empty() {
            draft.set("route", if kept.len() == 1 { kept.remove(0) } else { kept.into() }, node);
        }
    }

    fn route_for(
        &self,
        mapping: &Mapping,
        name: &str,
        draft: &mut TableDraft,
    ) -> Option<(String, Value, usize)> {
        let Mapping { inner, public, from, .. } = *mapping;
        let why_not = match public {
            _ if !self.routes.is_empty() => "it has routes",
            None => "it was not a fixed port on every interface",
            Some(_) if self.is_store => "a `tcp` route would open a data store on every edge",
            Some(port) if WEB_PORTS.contains(&inner) || port == 80 => {
                let host = format!("{name}.localhost");
                let message = format!(
                    "port {port} is now the route {host}, since the proxies route HTTP by host. Put your own host there"
                );
                draft.note(NoteKind::ToDo, from, message);
                return Some((host.clone(), text(&host), from.line));
            }
            Some(port) => {
                let message = format!(
                    "port {port} is a `tcp` route on the edges. If it is HTTP, route a host instead"
                );
                draft.note(NoteKind::Changed, from, message);
                return Some((
                    format!("tcp:{port}"),
                    table([("tcp", i64::from(port).into())]),
                    from.line,
                ));
            }
        };
        draft.note(
            NoteKind::Dropped,
            from,
            format_args!("the publishing of port {inner}: {why_not}"),
        );
        None
    }
}

/// Without its registry, folders, tag and digest.
pub fn base_name(image: &str) -> Option<&str> {
    image.split('@').next()?.rsplit('/').next()?.split(':').next()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_image_is_known_however_it_is_written() {
        for image in ["traefik", "traefik:v3", "registry:5000/a/traefik:v3", "traefik@sha256:0"] {
            assert_eq!(super::base_name(image), Some("traefik"), "{image}");
        }
    }
}

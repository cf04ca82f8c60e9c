//! Routes from Traefik's labels.

use std::collections::{BTreeMap, BTreeSet};

use shared::base::text::joined;
use shared::fleet_file::FileError;

use super::draft::{NoteKind, TableDraft, text};
use super::service::Service;
use super::traefik_setup::{TraefikSetup, is_off};
use crate::import::load::node::Node;

const ROUTERS: &str = "traefik.http.routers.";

#[derive(Default)]
pub struct TraefikRoutes {
    pub routes: Vec<TraefikRoute>,
    /// Something that is not carried over may have kept strangers from them.
    pub is_guarded: bool,
}

pub struct TraefikRoute {
    host: String,
    path: String,
    is_stripped: bool,
    has_tls: bool,
    pub port: Option<u16>,
    pub from: Node,
}

impl TraefikRoute {
    pub fn claim(&self) -> String {
        format!("{}{}", self.host, self.path)
    }

    pub fn keys(&self) -> toml::Table {
        let keys = [
            ("host", Some(text(&self.host))),
            ("path", (!self.path.is_empty()).then(|| text(&self.path))),
            ("strip", self.is_stripped.then_some(true.into())),
            ("tls", self.has_tls.then_some(true.into())),
        ];
        keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}

fn labels_of(service: &Node) -> impl Iterator<Item = &(String, Node)> {
    service.entries_at("labels").iter().chain(service.entries_at("deploy.labels"))
}

pub fn has_router(service: &Node) -> bool {
    labels_of(service).any(|(name, _)| name.to_lowercase().starts_with(ROUTERS))
}

/// Splits at an operator that is outside all brackets and quotes.
fn operands<'a>(rule: &'a str, operator: &str) -> Vec<&'a str> {
    let (mut parts, mut start, mut depth, mut is_quoted) = (Vec::new(), 0, 0, false);
    for (at, next) in rule.char_indices() {
        match next {
            '`' | '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '(' => depth += 1,
            ')' => depth -= 1,
            _ if depth == 0 && at >= start && rule[at..].starts_with(operator) => {
                parts.push(rule[start..at].trim());
                start = at + operator.len();
            }
            _ => {}
        }
    }
    parts.push(rule[start..].trim());
    parts
}

type Target<'a> = (Option<&'a str>, Option<&'a str>);

/// The hosts and prefixes that a rule matches. `None` if it asks for anything else.
fn targets(rule: &str, depth: usize) -> Option<Vec<Target<'_>>> {
    const MOST: usize = 256;
    let depth = depth.checked_sub(1)?;
    let all = match (operands(rule, "||"), operands(rule, "&&")) {
        (any, _) if any.len() > 1 => {
            any.into_iter().map(|it| targets(it, depth)).collect::<Option<Vec<_>>>()?.concat()
        }
        (_, both) if both.len() == 2 => {
            let (left, right) = (targets(both[0], depth)?, targets(both[1], depth)?);
            let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (*a, *b)));
            let joined = pairs.map(|pair| match pair {
                ((host, None), (None, path)) | ((None, path), (host, None)) => Some((host, path)),
                _ => None,
            });
            joined.collect::<Option<_>>()?
        }
        (_, one) if one.len() == 1 => {
            let (matcher, arguments) = one[0].strip_suffix(')')?.split_once('(')?;
            let values = arguments.split(',').map(|it| it.trim().trim_matches(['`', '"']));
            match matcher.trim() {
                "" => targets(arguments, depth)?,
                "Host" => values.map(|host| (Some(host), None)).collect(),
                "PathPrefix" => values.map(|path| (None, Some(path))).collect(),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(all).filter(|all| all.len() <= MOST)
}

struct Labels {
    /// By their names in lower case.
    all: BTreeMap<String, Node>,
    used: BTreeSet<String>,
    is_guarded: bool,
}

impl Labels {
    fn take(&mut self, name: &str) -> Result<Option<String>, FileError> {
        self.used.insert(name.into());
        let node = self.all.get(name).filter(|node| !node.is_null());
        node.map(Node::text).transpose()
    }

    fn names(&self, start: &str, end: &str) -> Vec<String> {
        self.all.keys().filter(|it| it.starts_with(start) && it.ends_with(end)).cloned().collect()
    }

    fn routes_of(
        &mut self,
        rule_label: &str,
        setup: &TraefikSetup,
        draft: &mut TableDraft,
    ) -> Result<Vec<TraefikRoute>, FileError> {
        let (router, node) = (rule_label.trim_end_matches("rule"), self.all[rule_label].clone());
        let rule = self.take(rule_label)?.unwrap_or_default();
        let entry_points = self.take(&format!("{router}entrypoints"))?.unwrap_or_default();
        let mut has_tls = ["websecure", "https"].iter().any(|it| entry_points.contains(it));
        for name in self.names(&format!("{router}tls"), "") {
            has_tls |= self.take(&name)?.is_some_and(|value| value != "false");
        }
        let called = self.take(&format!("{router}service"))?.unwrap_or_default().to_lowercase();
        let ports = self.names("traefik.http.services.", ".loadbalancer.server.port");
        let own = format!("traefik.http.services.{}.", called.trim_end_matches("@docker"));
        let label = ports.iter().find(|it| it.starts_with(&own)).or(ports.first());
        let port =
            label.map(|it| self.take(it)).transpose()?.flatten().and_then(|it| it.parse().ok());
        let (mut stripped, mut is_guarded) = (String::new(), setup.may_guard(&entry_points));
        let middlewares = self.take(&format!("{router}middlewares"))?.unwrap_or_default();
        for middleware in middlewares.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let own = middleware.trim_end_matches("@docker").to_lowercase();
            match self.take(&format!("traefik.http.middlewares.{own}.stripprefix.prefixes"))? {
                Some(prefixes) => stripped = prefixes,
                None => {
                    let is_kind = |kind: &&str| {
                        !self
                            .names(&format!("traefik.http.middlewares.{own}.{kind}"), "")
                            .is_empty()
                    };
                    is_guarded |=
                        !["compress", "headers", "redirectscheme", "retry"].iter().any(is_kind);
                    draft.note(
                        NoteKind::Dropped,
                        &node,
                        format_args!("Traefik's middleware {middleware}"),
                    );
                }
            }
        }
        // A rule without a host took every host. Its stand-in has to be looked at anyway, so
        // only there may a path become a prefix.
        let any_host = format!("{}.localhost", draft.project.replace('_', "-"));
        let is_hostless = !rule.contains("Host");
        let rule = if is_hostless { rule.replace("Path(", "PathPrefix(") } else { rule };
        let route = |(host, path): Target| {
            let path = path.unwrap_or_default().trim_end_matches('/');
            let is_it = |prefix: &str| prefix.trim().trim_end_matches('/') == path;
            let is_stripped = !path.is_empty() && stripped.split(',').any(is_it);
            TraefikRoute {
                host: host.unwrap_or(&any_host).into(),
                path: path.into(),
                is_stripped,
                has_tls,
                port,
                from: node.clone(),
            }
        };
        let routes: Option<Vec<_>> =
            targets(&rule, 8).map(|all| all.into_iter().map(route).collect());
        self.is_guarded |= is_guarded;
        for route in routes.iter().flatten().filter(|it| it.host == any_host) {
            let message = format!(
                "a rule without a host is now the route {}, with every path beneath it. Put your own host there",
                route.claim()
            );
            draft.note(NoteKind::ToDo, &node, message);
        }
        if routes.is_none() {
            draft.note(
                NoteKind::Dropped,
                &node,
                format_args!("the rule {rule}: a route is a host, with or without a prefix"),
            );
        } else if has_tls {
            draft.note(
                NoteKind::ToDo,
                &node,
                "its HTTPS needs `https`, and `acme` or `certificates`, in a [proxy] table",
            );
        }
        Ok(routes.unwrap_or_default())
    }
}

pub fn read(
    service: &Service,
    setup: &TraefikSetup,
    draft: &mut TableDraft,
) -> Result<TraefikRoutes, FileError> {
    let all = labels_of(service.node).map(|(name, node)| (name.to_lowercase(), node.clone()));
    let mut labels = Labels { all: all.collect(), used: BTreeSet::new(), is_guarded: false };
    let mut routes = Vec::new();
    labels.take("traefik.docker.network")?;
    let is_enabled =
        labels.take("traefik.enable")?.map(|value| !value.is_empty() && !is_off(&value));
    if is_enabled.unwrap_or(setup.exposes_by_default()) {
        for name in labels.names(ROUTERS, ".rule") {
            routes.extend(labels.routes_of(&name, setup, draft)?);
        }
    }
    // Of a plain router and a secure one for the same host, the secure one stands.
    routes.sort_by_key(|route| (route.claim(), !route.has_tls));
    routes.dedup_by_key(|route| route.claim());
    let left: Vec<_> = labels.all.iter().filter(|(name, _)| !labels.used.contains(*name)).collect();
    if let Some((_, first)) = left.first() {
        let names = joined(left.iter().map(|(name, _)| name), ", ");
        draft.note(NoteKind::Dropped, first, format_args!("the labels {names}"));
    }
    Ok(TraefikRoutes { routes, is_guarded: labels.is_guarded })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_rule_gives_routes_only_if_all_of_it_is_understood() {
        let routes = |rule| {
            let all = super::targets(rule, 8)?.into_iter();
            Some(
                all.map(|(host, path)| [host, path].map(Option::unwrap_or_default).concat())
                    .collect::<Vec<_>>()
                    .join(" "),
            )
        };
        assert_eq!(routes("Host(`a`, `b`) || Host(\"c\")").unwrap(), "a b c");
        assert_eq!(routes("(Host(`a`) || Host(`b`)) && PathPrefix(`/x`)").unwrap(), "a/x b/x");
        assert_eq!(routes("Host(`a`) || Host(`b`) && PathPrefix(`/x`)").unwrap(), "a b/x");
        for rule in
            ["Host(`a`) && !PathPrefix(`/x`)", "Host(`a`) && ClientIP(`10.0.0.0/8`)", "|||", "é("]
        {
            assert_eq!(routes(rule), None, "{rule}");
        }
    }
}

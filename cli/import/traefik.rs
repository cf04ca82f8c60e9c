//! Routes from Traefik's labels.

use std::collections::{BTreeMap, BTreeSet};

use toml::Value;

use super::compose::Compose;
use super::draft::{NoteKind, TableDraft, text};
use super::yaml::{self, LineError, YamlNode};

const ROUTERS: &str = "traefik.http.routers.";

pub struct TraefikRoute {
    host: String,
    path: String,
    is_stripped: bool,
    has_tls: bool,
    pub line: usize,
}

impl TraefikRoute {
    pub fn claim(&self) -> String {
        format!("{}{}", self.host, self.path)
    }

    pub fn to_toml(&self) -> Value {
        if !self.is_stripped && !self.has_tls {
            return text(&self.claim());
        }
        let keys = [
            ("host", Some(text(&self.host))),
            ("path", (!self.path.is_empty()).then(|| text(&self.path))),
            ("strip", self.is_stripped.then_some(true.into())),
            ("tls", self.has_tls.then_some(true.into())),
        ];
        Value::Table(
            keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect(),
        )
    }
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

struct Labels<'a> {
    compose: &'a Compose,
    /// By their names in lower case.
    all: BTreeMap<String, YamlNode>,
    used: BTreeSet<String>,
}

impl Labels<'_> {
    fn take(&mut self, name: &str) -> Result<Option<String>, LineError> {
        self.used.insert(name.into());
        let node = self.all.get(name).filter(|node| !matches!(node.value, yaml::YamlValue::Null));
        node.map(|node| self.compose.text(node)).transpose()
    }

    fn names(&self, start: &str, end: &str) -> Vec<String> {
        self.all.keys().filter(|it| it.starts_with(start) && it.ends_with(end)).cloned().collect()
    }

    fn routes_of(
        &mut self,
        rule_label: &str,
        draft: &mut TableDraft,
    ) -> Result<Vec<TraefikRoute>, LineError> {
        let (router, node) = (rule_label.trim_end_matches("rule"), self.all[rule_label].clone());
        let rule = self.take(rule_label)?.unwrap_or_default();
        let entry_points = self.take(&format!("{router}entrypoints"))?.unwrap_or_default();
        let mut has_tls = ["websecure", "https"].iter().any(|it| entry_points.contains(it));
        for name in self.names(&format!("{router}tls"), "") {
            has_tls |= self.take(&name)?.is_some_and(|value| value != "false");
        }
        self.take(&format!("{router}service"))?;
        let (mut stripped, mut is_guarded) = (String::new(), false);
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
        let route = |(host, path): Target| {
            let path = path.unwrap_or_default().trim_end_matches('/');
            let is_it = |prefix: &str| prefix.trim().trim_end_matches('/') == path;
            let is_stripped = !path.is_empty() && stripped.split(',').any(is_it);
            Some(TraefikRoute {
                host: host?.into(),
                path: path.into(),
                is_stripped,
                has_tls,
                line: node.line,
            })
        };
        let routes: Option<Vec<_>> =
            targets(&rule, 8).and_then(|all| all.into_iter().map(route).collect());
        draft.is_guarded |= is_guarded;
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

/// With the port that Traefik was told to call.
pub fn read(
    compose: &Compose,
    service: &YamlNode,
    draft: &mut TableDraft,
) -> Result<(Option<u16>, Vec<TraefikRoute>), LineError> {
    let mut labels = Labels { compose, all: BTreeMap::new(), used: BTreeSet::new() };
    for (name, node) in [service.pairs_at("labels")?, service.pairs_at("deploy.labels")?].concat() {
        labels.all.insert(name.to_lowercase(), node);
    }
    let (mut port, mut routes) = (None, Vec::<TraefikRoute>::new());
    if labels.take("traefik.enable")?.is_none_or(|value| value != "false") {
        for name in labels.names("traefik.http.services.", ".loadbalancer.server.port") {
            port = port.or(labels.take(&name)?.and_then(|port| port.parse().ok()));
        }
        for name in labels.names(ROUTERS, ".rule") {
            routes.extend(labels.routes_of(&name, draft)?);
        }
    }
    // Of a plain router and a secure one for the same host, the secure one stands.
    routes.sort_by_key(|route| (route.claim(), !route.has_tls));
    routes.dedup_by_key(|route| route.claim());
    for (name, node) in labels.all.iter().filter(|(name, _)| !labels.used.contains(*name)) {
        draft.note(NoteKind::Dropped, node, format_args!("the label {name}"));
    }
    Ok((port, routes))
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

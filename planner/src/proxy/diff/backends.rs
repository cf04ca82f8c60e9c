//! The rules for backends and their servers.

use shared::base::proxy_text::Token;
use shared::haproxy::decision::{Reason, ReasonCode};
use shared::haproxy::op::{Op, ServerRef};
use shared::haproxy::render::{Backend, Mode, SHARDS, Server, shard_stem};

use super::comparison::Comparison;

/// The keywords that `add server` takes on every supported version, with their argument counts.
const DYNAMIC_KEYWORDS: &[(&str, usize)] = &[
    ("check", 0),
    ("inter", 1),
    ("fastinter", 1),
    ("downinter", 1),
    ("rise", 1),
    ("fall", 1),
    ("ssl", 0),
    ("check-ssl", 0),
    ("verify", 1),
    ("verifyhost", 1),
    ("ca-file", 1),
    ("sni", 1),
    ("check-sni", 1),
    ("backup", 0),
    ("proto", 1),
    ("check-proto", 1),
    ("alpn", 1),
    ("check-alpn", 1),
];

/// The ops for one backend, or the first reason why they cannot be made.
type Steps = Result<Vec<Op>, Reason>;

impl Comparison<'_> {
    pub fn backends(&mut self) {
        for index in 0..SHARDS {
            if !self.record_differs(&shard_stem(index)) {
                continue;
            }
            let (from, to) = (&self.from.shards()[index], &self.to.shards()[index]);
            for (name, new) in to.iter() {
                let steps = match from.get(name) {
                    Some(old) if old == new => continue,
                    Some(old) => self.update(name, old, new).inspect(|_| {
                        self.updated.insert(name.clone());
                    }),
                    None => self.add(name, new),
                };
                self.take(steps);
            }
            for (name, old) in from.iter().filter(|(name, _)| !to.contains_key(*name)) {
                self.take(self.remove(name, old));
            }
        }
    }

    fn take(&mut self, steps: Steps) {
        match steps {
            Ok(ops) => self.ops.extend(ops),
            Err(reason) => self.reasons.push(reason),
        }
    }

    fn add(&self, name: &Token, new: &Backend) -> Steps {
        let refuse = |code| Err(Reason::new(code, name));
        if !self.baseline.capabilities.dynamic_backends {
            return refuse(ReasonCode::BackendAdded);
        } else if new.snippet.is_some() {
            return refuse(ReasonCode::BackendHasSnippet);
        } else if !self.takes_servers(new) {
            return refuse(ReasonCode::ServersFixed);
        } else if self.baseline.pending_backend_deletes.contains(name) {
            return refuse(ReasonCode::BackendNameInUse);
        }
        let (backend, profile) = (name.clone(), new.profile.clone());
        let mut ops = vec![Op::BackendAdd { backend, profile, mode: new.mode }];
        for (server, spec) in &new.servers {
            ops.push(self.add_server(at(name, server), spec)?);
        }
        ops.push(Op::BackendPublish { backend: name.clone() });
        Ok(ops)
    }

    fn remove(&self, name: &Token, old: &Backend) -> Steps {
        if !self.baseline.capabilities.dynamic_backends {
            return Err(Reason::new(ReasonCode::BackendRemoved, name));
        } else if old.snippet.is_some() {
            return Err(Reason::new(ReasonCode::BackendHasSnippet, name));
        } else if self.to.mentions(name.as_str()) {
            return Err(Reason::new(ReasonCode::NamedBySnippet, name));
        }
        let servers = old.servers.keys().map(|server| Op::ServerDel { at: at(name, server) });
        Ok(servers.chain([Op::BackendDel { backend: name.clone() }]).collect())
    }

    fn update(&self, name: &Token, old: &Backend, new: &Backend) -> Steps {
        if !old.same_shape(new) {
            return Err(Reason::new(ReasonCode::BackendChanged, name));
        }
        if !self.takes_servers(new) && !old.servers.keys().eq(new.servers.keys()) {
            return Err(Reason::new(ReasonCode::ServersFixed, name));
        }
        let mut ops = Vec::new();
        for (server, spec) in &new.servers {
            match old.servers.get(server) {
                Some(old) if old == spec => {}
                Some(old) => ops.extend(update_server(&at(name, server), old, spec)?),
                None => ops.push(self.add_server(at(name, server), spec)?),
            }
        }
        let gone = old.servers.keys().filter(|server| !new.servers.contains_key(*server));
        ops.extend(gone.map(|server| Op::ServerDel { at: at(name, server) }));
        Ok(ops)
    }

    /// `add server` ignores `default-server`, and fails under a static way of balancing. Only
    /// snippets can bring in either.
    fn takes_servers(&self, backend: &Backend) -> bool {
        let defaults =
            self.to.core().snippets.defaults.as_ref().filter(|_| backend.mode == Mode::Http);
        let lines = defaults
            .into_iter()
            .chain(&backend.snippet)
            .flat_map(|snippet| snippet.as_str().lines());
        let (mut hashes, mut consistent) = (false, None);
        for line in lines {
            let mut words = line.split_whitespace();
            match (words.next(), words.next().unwrap_or_default()) {
                (Some("default-server"), _) | (Some("balance"), "static-rr") => return false,
                (Some("balance"), how) => {
                    hashes = !["roundrobin", "leastconn", "first", "random"]
                        .iter()
                        .any(|plain| how.starts_with(plain))
                }
                (Some("hash-type"), kind) => consistent = Some(kind == "consistent"),
                _ => {}
            }
        }
        self.baseline.capabilities.dynamic_servers && consistent.unwrap_or(!hashes)
    }

    fn add_server(&self, at: ServerRef, server: &Server) -> Result<Op, Reason> {
        let mut words = server.options.iter();
        while let Some(word) = words.next() {
            let known = DYNAMIC_KEYWORDS.iter().find(|(keyword, _)| *keyword == word.as_str());
            let (_, arguments) =
                known.ok_or_else(|| Reason::new(ReasonCode::ServerOptionNotDynamic, &at))?;
            for _ in 0..*arguments {
                words.next();
            }
        }
        Ok(Op::ServerAdd { at, server: server.clone() })
    }
}

fn at(backend: &Token, server: &Token) -> ServerRef {
    ServerRef { backend: backend.clone(), server: server.clone() }
}

fn update_server(at: &ServerRef, old: &Server, new: &Server) -> Steps {
    if (old.id, &old.options) != (new.id, &new.options) {
        return Err(Reason::new(ReasonCode::ServerOptionsChanged, at));
    }
    let at = || at.clone();
    let ops = [
        (old.address != new.address)
            .then(|| Op::ServerSetAddress { at: at(), address: new.address }),
        (old.weight != new.weight).then(|| Op::ServerSetWeight { at: at(), weight: new.weight }),
        (!old.enabled && new.enabled).then(|| Op::ServerEnable { at: at() }),
        (old.enabled && !new.enabled).then(|| Op::ServerDisable { at: at() }),
    ];
    Ok(ops.into_iter().flatten().collect())
}

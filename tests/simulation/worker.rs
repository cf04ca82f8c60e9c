//! A made-up HAProxy worker. It holds what it was started from, as changed by ops and by nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use shared::base::ids::ReplicaId;
use shared::base::proxy_text::{FileKind, FileName, QUEUE_MAP, ROUTES_MAP, Token, map_entries};
use shared::base::units::Moment;
use shared::haproxy::names::Endpoint;
use shared::haproxy::op::{HaproxyVersion, Op, OpSubject, ServerRef};
use shared::haproxy::render::{self, CORE_STEM, Mode, Render};

pub const OLD: HaproxyVersion = HaproxyVersion { major: 2, minor: 6 };
pub const NEW: HaproxyVersion = HaproxyVersion { major: 3, minor: 4 };

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Admitting,
    Routed,
    /// It has failed HAProxy's own check.
    Down,
    Disabled,
    /// It is deleted, and gets requests until a successor has been admitted.
    StillRouted,
    Draining {
        since: Moment,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    pub replica: ReplicaId,
    pub spec: render::Server,
    pub reach: Reach,
}

impl Server {
    fn new(at: &ServerRef, spec: &render::Server) -> Self {
        let replica = Endpoint::of_server(&at.server).unwrap().replica;
        let mut server = Self { replica, spec: spec.clone(), reach: Reach::Disabled };
        server.set_enabled(spec.enabled);
        server
    }

    fn set_enabled(&mut self, enabled: bool) {
        self.spec.enabled = enabled;
        self.reach = if !enabled {
            Reach::Disabled
        } else if self.is_checked() {
            Reach::Admitting
        } else {
            Reach::Routed
        };
    }

    pub fn is_checked(&self) -> bool {
        self.spec.has_option("check")
    }

    pub fn is_up(&self) -> bool {
        matches!(self.reach, Reach::Routed | Reach::StillRouted)
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.reach, Reach::Draining { .. })
    }

    pub fn is_deleted(&self) -> bool {
        self.is_draining() || self.reach == Reach::StillRouted
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Unpublished,
    Published,
    /// It goes with its last server.
    Doomed,
}

struct Backend {
    profile: Token,
    mode: Mode,
    standing: Standing,
}

type Map = BTreeMap<String, String>;

fn map_in(render: &Render, name: &FileName) -> Map {
    let entries = map_entries(render.files()[name].text());
    entries.map(|(key, value)| (key.into(), value.into())).collect()
}

/// The name and the lines of each.
pub fn frontends(render: &Render) -> impl Iterator<Item = (&str, &str)> {
    let text = render.files()[format!("{CORE_STEM}.cfg").as_str()].text();
    let sections = text.split("\nfrontend ").skip(1);
    sections.map(|it| it.split("\n\n").next().unwrap().split_once(' ').unwrap())
}

pub fn arguments<'a>(lines: &'a str, keyword: &'a str) -> impl Iterator<Item = &'a str> {
    lines.lines().filter_map(move |line| line.trim().strip_prefix(keyword)?.split(' ').nth(1))
}

fn calls_in(render: &Render) -> BTreeMap<SocketAddr, Token> {
    let mut calls = BTreeMap::new();
    for (_, lines) in frontends(render).filter(|(name, _)| name.starts_with("call-")) {
        let backend: Token = arguments(lines, "default_backend").next().unwrap().parse().unwrap();
        let addresses = arguments(lines, "bind").filter_map(|it| it.parse().ok());
        calls.extend(addresses.map(|address| (address, backend.clone())));
    }
    calls
}

pub struct Worker {
    pub pid: u32,
    version: HaproxyVersion,
    pub started_from: Arc<Render>,
    /// Each listener for calls, with its backend.
    pub calls: BTreeMap<SocketAddr, Token>,
    backends: BTreeMap<Token, Backend>,
    pub servers: BTreeMap<ServerRef, Server>,
    maps: BTreeMap<FileName, Map>,
}

impl Worker {
    pub fn start(pid: u32, version: HaproxyVersion, render: Arc<Render>) -> Self {
        let (mut backends, mut servers) = (BTreeMap::new(), BTreeMap::new());
        for (name, it) in render.backends() {
            let (profile, standing) = (it.profile.clone(), Standing::Published);
            backends.insert(name.clone(), Backend { profile, mode: it.mode, standing });
            for (server, spec) in &it.servers {
                let at = ServerRef { backend: name.clone(), server: server.clone() };
                servers.insert(at.clone(), Server::new(&at, spec));
            }
        }
        let maps = render.files_of(FileKind::Map).map(|(it, _)| (it.clone(), map_in(&render, it)));
        let (maps, calls) = (maps.collect(), calls_in(&render));
        Self { pid, version, started_from: render, calls, backends, servers, maps }
    }

    /// As the health state file does: only what the outgoing worker had found up needs no check,
    /// unless a backend that serves has all its servers swapped.
    pub fn inherit_health(&mut self, outgoing: &Self) {
        let is_proven = |at: &ServerRef| outgoing.servers.get(at).is_some_and(Server::is_up);
        let waiting = self.servers.iter().filter(|(_, it)| it.reach == Reach::Admitting);
        let kept: BTreeSet<_> =
            waiting.filter(|(at, _)| is_proven(at)).map(|(at, _)| at.backend.clone()).collect();
        for (at, server) in self.servers.iter_mut().filter(|(_, it)| it.reach == Reach::Admitting) {
            let is_swapped = !kept.contains(&at.backend)
                && outgoing.servers_of(at.backend.as_str()).any(|it| it.is_up() && it.is_checked());
            if outgoing.servers.get(at).is_some_and(|it| it.reach == Reach::Down) {
                server.reach = Reach::Down;
            } else if is_proven(at) || is_swapped {
                server.reach = Reach::Routed;
            }
        }
    }

    pub fn servers_of(&self, backend: &str) -> impl Iterator<Item = &Server> {
        let own = self.servers.iter().filter(move |(at, _)| at.backend.as_str() == backend);
        own.map(|(_, server)| server)
    }

    /// Those among which a new request is balanced.
    pub fn choices(&self, backend: &str) -> Vec<&Server> {
        let is_published =
            self.backends.get(backend).is_some_and(|it| it.standing == Standing::Published);
        let takes = |it: &&Server| is_published && it.is_up() && it.spec.weight > 0;
        let (backups, active): (Vec<_>, Vec<_>) =
            self.servers_of(backend).filter(takes).partition(|it| it.spec.is_last_resort());
        if active.is_empty() { backups } else { active }
    }

    pub fn is_http(&self, backend: &str) -> bool {
        self.backends.get(backend).is_some_and(|it| it.mode == Mode::Http)
    }

    /// Each with its backend.
    pub fn routes(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.maps.get(ROUTES_MAP).into_iter().flatten();
        entries.map(|(route, value)| (route.as_str(), value.split('|').next().unwrap()))
    }

    pub fn queue_map(&self) -> impl Iterator<Item = (&str, &str)> {
        self.maps.get(QUEUE_MAP).into_iter().flatten().map(|(key, value)| (&**key, &**value))
    }

    pub fn doomed_backends(&self) -> impl Iterator<Item = &Token> {
        self.backends.iter().filter(|(_, it)| it.standing == Standing::Doomed).map(|(name, _)| name)
    }

    /// The real driver mends what ops have left undone, which would hide a wrong diff.
    pub fn execute(&mut self, ops: &[Op], render: &Render, now: Moment) {
        for op in ops {
            if let Err(why) = self.take(op, render, now) {
                panic!("HAProxy {} refuses {op}: {why}", self.version);
            }
        }
        for op in ops {
            self.check_part(op.subject(), render);
        }
    }

    fn take(&mut self, op: &Op, render: &Render, now: Moment) -> Result<(), &'static str> {
        let ensure = |gates: bool, why| if gates { Ok(()) } else { Err(why) };
        match op {
            Op::BackendAdd { .. } | Op::BackendPublish { .. } | Op::BackendDel { .. }
                if self.version < NEW =>
            {
                return Err("its backends are fixed");
            }
            Op::BackendAdd { backend, profile, mode } => {
                ensure(self.started_from.core().profiles.contains_key(profile), "no such profile")?;
                let (profile, standing) = (profile.clone(), Standing::Unpublished);
                let new = Backend { profile, mode: *mode, standing };
                ensure(self.backends.insert(backend.clone(), new).is_none(), "the name is in use")?;
            }
            Op::BackendPublish { backend } => self.backend(backend)?.standing = Standing::Published,
            Op::BackendDel { backend } => self.backend(backend)?.standing = Standing::Doomed,
            Op::ServerAdd { at, server } => {
                self.backend(&at.backend)?;
                let mut new = Server::new(at, server);
                ensure(self.version >= NEW || !server.has_option("init-state"), "unknown keyword")?;
                let mut others =
                    self.servers.iter().filter(|(it, _)| it.backend == at.backend && *it != at);
                ensure(
                    !others.any(|(_, it)| it.spec.id.is_some() && it.spec.id == server.id),
                    "the id is in use",
                )?;
                if let Some(old) = self.servers.get(at) {
                    ensure(old.is_deleted(), "the name is in use")?;
                    if old.is_up() && server.enabled {
                        new.reach = Reach::Routed;
                    }
                }
                self.servers.insert(at.clone(), new);
            }
            Op::ServerEnable { at } => self.server(at)?.set_enabled(true),
            Op::ServerDisable { at } => self.server(at)?.set_enabled(false),
            Op::ServerSetAddress { at, address } => self.server(at)?.spec.address = *address,
            Op::ServerSetWeight { at, weight } => self.server(at)?.spec.weight = *weight,
            Op::ServerDel { at } => {
                let is_held = self.server(at)?.is_up() && self.awaits_successor(at, render);
                self.server(at)?.reach =
                    if is_held { Reach::StillRouted } else { Reach::Draining { since: now } };
            }
            Op::MapAdd { map, key, value } | Op::MapSet { map, key, value } => {
                let old = self.map(map)?.insert(key.to_string(), value.to_string());
                ensure(old.is_some() == matches!(op, Op::MapSet { .. }), "wrong key")?;
            }
            Op::MapDel { map, key } => drop(self.map(map)?.remove(key.as_str()).ok_or("no key")?),
            Op::MapReplace { map } => *self.map(map)? = map_in(render, map),
            _ => unreachable!("no service has a certificate"),
        }
        let is_published =
            |name| self.backends.get(name).is_some_and(|it| it.standing == Standing::Published);
        ensure(self.routes().all(|(_, to)| is_published(to)), "a route then leads nowhere")
    }

    fn backend(&mut self, name: &Token) -> Result<&mut Backend, &'static str> {
        self.backends.get_mut(name).ok_or("no such backend")
    }

    fn server(&mut self, at: &ServerRef) -> Result<&mut Server, &'static str> {
        self.servers.get_mut(at).filter(|it| !it.is_deleted()).ok_or("no such server")
    }

    fn map(&mut self, name: &FileName) -> Result<&mut Map, &'static str> {
        self.maps.get_mut(name).ok_or("no such map")
    }

    fn check_part(&self, part: OpSubject, render: &Render) {
        match part {
            OpSubject::File(name) => {
                let wanted = map_in(render, name);
                assert_eq!(self.maps[name], wanted, "the worker's {name} is not the render's");
            }
            OpSubject::Backend(name) => {
                let own = self.servers.iter().filter(|(at, _)| at.backend == *name);
                let kept = own.filter(|(_, server)| !server.is_deleted());
                let servers: BTreeMap<_, _> =
                    kept.map(|(at, it)| (at.server.clone(), it.spec.clone())).collect();
                let held = self.backends.get(name).filter(|it| it.standing == Standing::Published);
                assert_eq!(
                    held.map(|it| (&it.profile, it.mode, &servers)),
                    render.backend(name.as_str()).map(|it| (&it.profile, it.mode, &it.servers)),
                    "the worker's {name} is not the render's"
                );
            }
        }
    }

    pub fn check_equals(&self, render: &Render) {
        let (loaded, wanted) = (self.started_from.core(), render.core());
        assert!(
            loaded.sections == wanted.sections
                && wanted.profiles.iter().all(|(name, it)| loaded.profiles.get(name) == Some(it)),
            "the worker's configuration is not the render's"
        );
        let names = self.backends.keys().chain(render.backends().map(|(name, _)| name));
        for name in names.collect::<BTreeSet<_>>() {
            self.check_part(OpSubject::Backend(name), render);
        }
        for (name, _) in render.files_of(FileKind::Map) {
            self.check_part(OpSubject::File(name), render);
        }
    }

    fn awaits_successor(&self, at: &ServerRef, render: &Render) -> bool {
        let servers = render.backend(at.backend.as_str()).into_iter().flat_map(|it| &it.servers);
        let mut successors = (servers
            .filter(|(_, it)| it.enabled && it.weight > 0 && !it.is_last_resort()))
        .map(|(name, _)| ServerRef { backend: at.backend.clone(), server: name.clone() })
        .peekable();
        successors.peek().is_some()
            && successors.all(|it| self.servers.get(&it).is_some_and(|it| !it.is_up()))
    }

    /// Ends an admission, a hold or a drain, unless another has taken its place.
    pub fn settle(&mut self, at: &ServerRef, begun: Reach, now: Moment) {
        let Some(server) = self.servers.get_mut(at).filter(|it| it.reach == begun) else { return };
        match begun {
            Reach::Admitting | Reach::Down => server.reach = Reach::Routed,
            Reach::StillRouted => server.reach = Reach::Draining { since: now },
            Reach::Draining { .. } => drop(self.servers.remove(at)),
            Reach::Routed | Reach::Disabled => {}
        }
    }

    pub fn fail_checks(&mut self, ill: &BTreeSet<ReplicaId>) {
        for server in
            self.servers.values_mut().filter(|it| it.is_checked() && ill.contains(&it.replica))
        {
            if matches!(server.reach, Reach::Admitting | Reach::Routed) {
                server.reach = Reach::Down;
            }
        }
    }

    /// Takes each delete as far as it can go now.
    pub fn tidy(&mut self, render: &Render, now: Moment) {
        let held = self.servers.iter().filter(|(_, it)| it.reach == Reach::StillRouted);
        let free = held.map(|(at, _)| at).filter(|at| !self.awaits_successor(at, render));
        for at in free.cloned().collect::<Vec<_>>() {
            self.settle(&at, Reach::StillRouted, now);
        }
        self.backends.retain(|name, backend| {
            backend.standing != Standing::Doomed
                || self.servers.keys().any(|at| at.backend == *name)
        });
    }
}

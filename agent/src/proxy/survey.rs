//! Reads what a worker has, and says how that differs from a render.
//!
//! The same reading serves as the read-back before an ACK, to adopt a worker, and to find drift.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use shared::base::proxy_text::{FileKind, FileName, Token, map_entries};
use shared::haproxy::map::{self, MatchOrder};
use shared::haproxy::names::{Endpoint, is_external, is_service_backend};
use shared::haproxy::op::{Op, OpSubject, ServerRef};
use shared::haproxy::render::{Inventory, Render, Server};

use super::certificates;
use super::session::Session;

/// Beyond this many backends, one listing of everything is cheaper than one of each.
pub const MAX_SINGLE_LISTINGS: usize = 32;

/// A line of `show servers state`.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    address: Option<SocketAddr>,
    weight: u16,
    pub up: bool,
    pub in_maintenance: bool,
    pub in_drain: bool,
    pub checked: bool,
    pub is_being_checked: bool,
    pub check_passed: bool,
    pub check_ip: Option<IpAddr>,
    /// 0 for the server's own.
    pub check_port: u16,
    pub speaks_tls: bool,
}

pub type Rows = BTreeMap<ServerRef, Row>;

/// `None` unless the listing starts with its format version.
pub fn parse_servers(listing: &str) -> Option<Rows> {
    let mut lines = listing.lines();
    (lines.next()? == "1").then_some(())?;
    let row = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let number = |index: usize| fields.get(index)?.parse::<u16>().ok();
        let at = ServerRef {
            backend: fields.get(1)?.parse().ok()?,
            server: fields.get(3)?.parse().ok()?,
        };
        let (admin, port) = (number(6)?, number(18)?);
        let row = Row {
            address: fields.get(4)?.parse().ok().map(|ip| SocketAddr::new(ip, port)),
            weight: number(7)?,
            up: number(5)? == 2,
            in_maintenance: admin & 0x23 != 0,
            in_drain: admin & 0x18 != 0,
            check_passed: number(11)? == 3,
            checked: number(13)? & 0x04 != 0,
            is_being_checked: number(13)? & 0x01 != 0,
            speaks_tls: number(20) == Some(1),
            check_port: number(21).unwrap_or(0),
            check_ip: fields.get(22).and_then(|ip| ip.parse().ok()),
        };
        Some((at, row))
    };
    Some(lines.filter(|line| !line.starts_with('#')).filter_map(row).collect())
}

/// The servers of `backends`, or with `None` of all.
pub async fn servers(
    session: &mut Session,
    backends: Option<&BTreeSet<&Token>>,
) -> anyhow::Result<Rows> {
    let Some(backends) = backends.filter(|backends| backends.len() <= MAX_SINGLE_LISTINGS) else {
        return parse_servers(&session.ask("show servers state").await?)
            .context("cannot list HAProxy's servers");
    };
    let commands: Vec<_> =
        backends.iter().map(|backend| format!("show servers state {backend}")).collect();
    Ok(session
        .ask_all(&commands)
        .await?
        .iter()
        .filter_map(|listing| parse_servers(listing))
        .flatten()
        .collect())
}

/// As `show stat` numbers them.
#[derive(Clone, Copy)]
pub enum StatsOf {
    Frontends = 1,
    Backends = 2,
    Servers = 4,
}

/// The `columns` of `show stat`.
pub async fn stats<const N: usize>(
    session: &mut Session,
    backends: Option<&BTreeSet<&Token>>,
    kind: StatsOf,
    columns: [&str; N],
) -> anyhow::Result<Vec<[String; N]>> {
    let kind = kind as u8;
    let commands = match backends.filter(|backends| backends.len() <= MAX_SINGLE_LISTINGS) {
        Some(backends) => {
            backends.iter().map(|backend| format!("show stat {backend} {kind} -1")).collect()
        }
        None => vec![format!("show stat -1 {kind} -1")],
    };
    let mut rows = Vec::new();
    for listing in session.ask_all(&commands).await? {
        let mut lines = listing.lines();
        let Some(header) = lines.next().and_then(|line| line.strip_prefix("# ")) else { continue };
        let places = columns.map(|column| header.split(',').position(|name| name == column));
        let cell = |line: &str, place: Option<usize>| Some(line.split(',').nth(place?)?.to_owned());
        rows.extend(lines.map(|line| places.map(|place| cell(line, place).unwrap_or_default())));
    }
    Ok(rows)
}

pub async fn inventory(session: &mut Session) -> anyhow::Result<Inventory> {
    let maps = session.ask("show map").await?;
    let path = |line: &str| FileName::from_path(line.split_once('(')?.1.split_once(')')?.0);
    Ok(maps.lines().filter_map(path).chain(certificates::inventory(session).await?).collect())
}

pub fn wanted_server<'a>(render: &'a Render, at: &ServerRef) -> Option<&'a Server> {
    render.backend(at.backend.as_str())?.servers.get(&at.server)
}

/// What to read. `None` means all of that kind.
#[derive(Default)]
pub struct Scope<'a> {
    pub backends: Option<BTreeSet<&'a Token>>,
    pub files: Option<BTreeSet<&'a FileName>>,
}

impl<'a> Scope<'a> {
    pub fn touched_by(ops: &'a [Op]) -> Self {
        let (mut backends, mut files) = (BTreeSet::new(), BTreeSet::new());
        for op in ops {
            match op.subject() {
                OpSubject::Backend(backend) => backends.insert(backend),
                OpSubject::File(file) => files.insert(file),
            };
        }
        Self { backends: Some(backends), files: Some(files) }
    }

    pub fn servers_only() -> Self {
        Self { backends: None, files: Some(BTreeSet::new()) }
    }
}

#[derive(Default)]
pub struct Survey {
    /// What would make the worker equal to the render, in order.
    pub ops: Vec<Op>,
    /// Enabled servers that HAProxy's own check has found down.
    pub down: Vec<ServerRef>,
    /// Servers whose check someone has switched off.
    pub unchecked: Vec<ServerRef>,
    /// Servers that get traffic, and whose last check, if any, has not passed.
    pub unproven: Vec<ServerRef>,
}

pub async fn survey(
    session: &mut Session,
    render: &Render,
    inventory: &Inventory,
    scope: &Scope<'_>,
) -> anyhow::Result<Survey> {
    let mut survey = Survey::default();
    if !scope.backends.as_ref().is_some_and(BTreeSet::is_empty) {
        survey.backends(session, render, scope.backends.as_ref()).await?;
    }
    let in_scope = |name: &FileName| scope.files.as_ref().is_none_or(|files| files.contains(name));
    for (name, file) in render
        .files_of(FileKind::Map)
        .filter(|(name, _)| inventory.contains(*name) && in_scope(name))
    {
        let listing = session.ask(&format!("show map {}", name.path())).await?;
        // Each line starts with the entry's address in memory.
        let mut present: Vec<_> =
            map_entries(&listing).flat_map(|(_, entry)| map_entries(entry)).collect();
        let wanted: Vec<_> = map_entries(file.text()).collect();
        let ordered = render.core().ordered_maps.contains(name);
        if !ordered && present != wanted {
            // HAProxy lists added entries last. In the file's order, most maps need no closer look.
            present.sort();
        }
        if present != wanted {
            let order = if ordered { MatchOrder::FirstMatchWins } else { MatchOrder::Ignored };
            survey.ops.extend(map::edits(name, &present, &wanted, order, true));
        }
    }
    survey.ops.extend(certificates::differences(session, render, inventory, in_scope).await?);
    survey.ops.sort_by_key(Op::stage);
    Ok(survey)
}

impl Survey {
    async fn backends(
        &mut self,
        session: &mut Session,
        render: &Render,
        only: Option<&BTreeSet<&Token>>,
    ) -> anyhow::Result<()> {
        // Backends from an operator's snippet are theirs.
        let in_scope = |name: &Token| {
            is_service_backend(name.as_str()) && only.is_none_or(|only| only.contains(name))
        };
        let statuses = stats(session, only, StatsOf::Backends, ["pxname", "status"]).await?;
        let published =
            |[name, status]: [String; 2]| Some((name.parse().ok()?, !status.contains("UNPUB")));
        let mut present: BTreeMap<Token, bool> =
            statuses.into_iter().filter_map(published).collect();
        present.retain(|name, _| in_scope(name));
        let mut rows = servers(session, only).await?;
        rows.retain(|at, _| in_scope(&at.backend));

        let wanted: Vec<_> = match only {
            Some(only) => only
                .iter()
                .filter_map(|name| Some((*name, render.backend(name.as_str())?)))
                .collect(),
            None => render.backends().collect(),
        };
        for (name, backend) in wanted {
            let published = present.remove(name);
            if published.is_none() {
                let (profile, mode) = (backend.profile.clone(), backend.mode);
                self.ops.push(Op::BackendAdd { backend: name.clone(), profile, mode });
            }
            if published != Some(true) {
                self.ops.push(Op::BackendPublish { backend: name.clone() });
            }
            for (server, spec) in &backend.servers {
                let at = ServerRef { backend: name.clone(), server: server.clone() };
                match rows.remove(&at) {
                    Some(row) => self.server(at, spec, row),
                    None => self.ops.push(Op::ServerAdd { at, server: spec.clone() }),
                }
            }
        }
        let from_snippet = |at: &ServerRef| {
            let ours = Endpoint::of_server(&at.server).is_some() || is_external(&at.server);
            !ours
                && render
                    .backend(at.backend.as_str())
                    .is_some_and(|backend| backend.snippet.is_some())
        };
        self.ops
            .extend(rows.into_keys().filter(|at| !from_snippet(at)).map(|at| Op::ServerDel { at }));
        self.ops.extend(present.into_keys().map(|backend| Op::BackendDel { backend }));
        Ok(())
    }

    fn server(&mut self, at: ServerRef, spec: &Server, row: Row) {
        if row.address != Some(spec.address) {
            self.ops.push(Op::ServerSetAddress { at: at.clone(), address: spec.address });
        }
        if row.weight != spec.weight {
            self.ops.push(Op::ServerSetWeight { at: at.clone(), weight: spec.weight });
        }
        if !spec.enabled {
            if !row.in_maintenance {
                self.ops.push(Op::ServerDisable { at });
            }
        } else if row.in_maintenance || row.in_drain {
            self.ops.push(Op::ServerEnable { at });
        } else if spec.is_last_resort() {
            // No check would bring it back.
            if !row.up {
                self.ops.push(Op::ServerEnable { at });
            }
        } else if !row.checked {
            self.unchecked.push(at);
        } else if !row.up {
            self.down.push(at);
        } else if !row.check_passed {
            self.unproven.push(at);
        }
    }
}

//! The live worker, and the changes to it that take time: admissions and deletes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use shared::base::proxy_text::Token;
use shared::haproxy::op::{Capabilities, Op, ServerRef};
use shared::haproxy::render::{Inventory, Render};
use shared::wire::proxy::{DrainState, Lingering, Unrouted, WorkerId};

use super::server_settings::cookie_commands;
use super::session::{Command, Session};
use super::survey::{self, Row, Rows, Scope, Survey};

/// How long a backend's last serving server is kept for successors that have not passed a check.
const LONGEST_HOLD: Duration = Duration::from_secs(5);
/// HAProxy begins a new server's check within 2 ms. If that is before the check has been enabled, the
/// next is a whole interval away, so a server that is still unchecked after this long is added anew.
pub(super) const FIRST_CHECK_PATIENCE: Duration = Duration::from_millis(20);
const UNCHECKED: &str = "HAProxy has not checked it yet";

#[derive(Debug, Default)]
pub(super) struct Drain {
    in_flight: u32,
    refused_deletes: u32,
}

pub struct Worker {
    pub id: WorkerId,
    pub version: String,
    pub capabilities: Capabilities,
    pub inventory: Inventory,
    /// Servers that get traffic once HAProxy's own check passes, with why it has not yet.
    pub(super) admitting: BTreeMap<ServerRef, String>,
    /// Those of them that were added at run time, with when, and how long their first check may take to begin.
    pub(super) newly_added: BTreeMap<ServerRef, (Instant, Duration)>,
    /// Servers from its files that it has not checked yet. `None` until it has been read.
    unproven: Option<BTreeSet<ServerRef>>,
    /// Removed servers that are still routed, and since when.
    pub(super) still_routed: BTreeMap<ServerRef, Instant>,
    pub(super) draining: BTreeMap<ServerRef, Drain>,
    pub(super) doomed_backends: BTreeSet<Token>,
    /// What only the pending reload will do.
    postponed: Vec<Op>,
}

pub(super) fn set_state(at: &ServerRef, state: &str) -> Command {
    Command::silent(format!("set server {at} state {state}"))
}

/// In `drain` a server would go on admitting clients that a cookie or a table ties to it. Requests
/// in flight go on in either state.
pub(super) fn withdraw(at: &ServerRef) -> Command {
    set_state(at, "maint")
}

fn backends_of<'a>(servers: impl Iterator<Item = &'a ServerRef>) -> BTreeSet<&'a Token> {
    servers.map(|at| &at.backend).collect()
}

impl Worker {
    pub async fn meet(session: &mut Session) -> anyhow::Result<Self> {
        Ok(Self {
            id: session.worker.clone(),
            version: session.version.clone(),
            capabilities: session.version.parse().map(Capabilities::of).unwrap_or_default(),
            inventory: survey::inventory(session).await?,
            admitting: BTreeMap::new(),
            newly_added: BTreeMap::new(),
            unproven: None,
            still_routed: BTreeMap::new(),
            draining: BTreeMap::new(),
            doomed_backends: BTreeSet::new(),
            postponed: Vec::new(),
        })
    }

    pub(super) fn await_check(&mut self, at: &ServerRef) {
        self.admitting.entry(at.clone()).or_insert_with(|| UNCHECKED.into());
    }

    /// The ops that the worker lacks, apart from those that are under way.
    pub async fn differences(
        &mut self,
        session: &mut Session,
        render: &Render,
        scope: &Scope<'_>,
    ) -> anyhow::Result<Vec<Op>> {
        if scope.files.is_none() {
            self.inventory = survey::inventory(session).await?;
        }
        let Survey { mut ops, down, unchecked, unproven } =
            survey::survey(session, render, &self.inventory, scope).await?;
        if scope.backends.is_none() {
            self.unproven.get_or_insert_with(|| unproven.into_iter().collect());
        }
        down.iter().for_each(|at| self.await_check(at));
        let checks: Vec<_> =
            unchecked.iter().map(|at| Command::silent(format!("enable health {at}"))).collect();
        session.run(&checks).await?;
        ops.retain(|op| match op {
            Op::ServerEnable { at } => !self.admitting.contains_key(at),
            Op::ServerDel { at } => {
                !self.draining.contains_key(at) && !self.still_routed.contains_key(at)
            }
            Op::BackendDel { backend } => !self.doomed_backends.contains(backend),
            _ => true,
        });
        Ok(ops)
    }

    /// Notes how the worker falls short of `render` until the reload, so that no report claims more.
    pub async fn note_postponed(
        &mut self,
        session: &mut Session,
        render: &Render,
    ) -> anyhow::Result<()> {
        self.postponed = self.differences(session, render, &Scope::servers_only()).await?;
        Ok(())
    }

    pub fn forget_postponed(&mut self) {
        self.postponed.clear();
    }

    pub fn is_busy(&self) -> bool {
        !(self.admitting.is_empty()
            && self.unproven().next().is_none()
            && self.still_routed.is_empty()
            && self.draining.is_empty()
            && self.doomed_backends.is_empty())
    }

    pub fn unproven(&self) -> impl Iterator<Item = &ServerRef> {
        self.unproven.iter().flatten()
    }

    /// One that fails its first check waits like a new one.
    async fn prove(&mut self, session: &mut Session) -> anyhow::Result<()> {
        let rows = survey::servers(session, Some(&backends_of(self.unproven()))).await?;
        let is_pending =
            |row: &Row| row.up && row.checked && !row.check_passed && !row.in_maintenance;
        let judged = self
            .unproven
            .iter_mut()
            .flat_map(|all| all.extract_if(.., |at| !rows.get(at).is_some_and(is_pending)));
        for at in judged.collect::<Vec<_>>() {
            if rows.get(&at).is_some_and(|row| !row.up && !row.in_maintenance) {
                self.await_check(&at);
            }
        }
        Ok(())
    }

    /// Takes each admission and each delete as far as it can go now.
    pub async fn settle(&mut self, session: &mut Session, render: &Render) -> anyhow::Result<()> {
        self.prove(session).await?;
        self.admit(session, render).await?;
        let free = |at: &ServerRef, since: &Instant| {
            !self.awaits_successor(at, render) || since.elapsed() >= LONGEST_HOLD
        };
        let released: Vec<_> = self
            .still_routed
            .iter()
            .filter(|(at, since)| free(at, since))
            .map(|(at, _)| at.clone())
            .collect();
        // One that is gone already is refused here, and forgotten below.
        session.ask_all(&released.iter().map(withdraw).collect::<Vec<_>>()).await?;
        for at in released {
            self.still_routed.remove(&at);
            self.draining.insert(at, Drain::default());
        }
        self.delete_drained(session).await?;
        self.delete_backends(session).await
    }

    /// Whether taking the server out now would leave its backend only servers still being admitted.
    pub(super) fn awaits_successor(&self, at: &ServerRef, render: &Render) -> bool {
        let Some(backend) = render.backend(at.backend.as_str()) else { return false };
        let enabled = backend
            .servers
            .iter()
            .filter(|(_, server)| server.enabled && server.weight > 0 && !server.is_last_resort());
        let mut successors = enabled
            .map(|(name, _)| ServerRef { backend: at.backend.clone(), server: name.clone() })
            .peekable();
        successors.peek().is_some()
            && successors.all(|successor| self.admitting.contains_key(&successor))
    }

    /// These have never had a request. A refusal leaves one as it was, or for the read-back to mend.
    async fn add_unchecked_anew(
        &mut self,
        session: &mut Session,
        render: &Render,
        rows: &Rows,
    ) -> anyhow::Result<()> {
        let overdue =
            self.newly_added.extract_if(.., |_, (at, patience)| at.elapsed() >= *patience);
        let mut commands = Vec::new();
        for (at, (_, patience)) in overdue.collect::<Vec<_>>() {
            let is_unchecked =
                |row: &Row| row.up && row.in_drain && !row.check_passed && !row.is_being_checked;
            let server = survey::wanted_server(render, &at).filter(|server| server.enabled);
            if let Some(server) = server.filter(|_| rows.get(&at).is_some_and(is_unchecked)) {
                commands.extend([
                    set_state(&at, "maint").line,
                    format!("del server {at}"),
                    format!("add server {at} {server}"),
                    format!("enable health {at}"),
                    set_state(&at, "drain").line,
                ]);
                self.newly_added.insert(at, (Instant::now(), patience * 2));
            }
        }
        session.ask_all(&commands).await.map(drop)
    }

    async fn admit(&mut self, session: &mut Session, render: &Render) -> anyhow::Result<()> {
        self.newly_added.retain(|at, _| self.admitting.contains_key(at));
        if self.admitting.is_empty() {
            return Ok(());
        }
        let rows = survey::servers(session, Some(&backends_of(self.admitting.keys()))).await?;
        // One that someone has deleted or disabled by hand is drift, and is found as such.
        self.admitting.retain(|at, _| rows.get(at).is_some_and(|row| !row.in_maintenance));
        let passed = |at: &&ServerRef| rows.get(at).is_some_and(|row| row.up && row.check_passed);
        let passed: Vec<_> = self.admitting.keys().filter(passed).cloned().collect();
        let cookies =
            backends_of(passed.iter()).into_iter().flat_map(|name| cookie_commands(render, name));
        session.ask_all(&cookies.collect::<Vec<_>>()).await?;
        session.run(&passed.iter().map(|at| set_state(at, "ready")).collect::<Vec<_>>()).await?;
        passed.iter().for_each(|at| drop(self.admitting.remove(at)));

        self.add_unchecked_anew(session, render, &rows).await?;

        let down = self.admitting.keys().filter(|at| rows.get(at).is_some_and(|row| !row.up));
        let columns = ["pxname", "svname", "check_status", "check_code"];
        let down =
            survey::stats(session, Some(&backends_of(down)), survey::StatsOf::Servers, columns)
                .await?;
        for [backend, server, status, code] in down {
            let at = backend
                .parse()
                .ok()
                .zip(server.parse().ok())
                .map(|(backend, server)| ServerRef { backend, server });
            let status = status.trim_start_matches("* ");
            if let Some(why) =
                at.and_then(|at| self.admitting.get_mut(&at)).filter(|_| !status.ends_with("OK"))
            {
                *why = format!("HAProxy's own check of it gives {status} {code}")
                    .trim_end()
                    .to_owned();
            }
        }
        Ok(())
    }

    /// A server counts as drained only once HAProxy agrees to delete it.
    async fn delete_drained(&mut self, session: &mut Session) -> anyhow::Result<()> {
        let columns = ["pxname", "svname", "scur", "qcur"];
        let rows = survey::stats(
            session,
            Some(&backends_of(self.draining.keys())),
            survey::StatsOf::Servers,
            columns,
        )
        .await?;
        let load = |[backend, server, current, queued]: [String; 4]| {
            let count = current.parse::<u32>().ok()?.saturating_add(queued.parse().unwrap_or(0));
            Some((
                ServerRef { backend: backend.parse().ok()?, server: server.parse().ok()? },
                count,
            ))
        };
        let loads: BTreeMap<_, _> = rows.into_iter().filter_map(load).collect();
        let (mut commands, mut idle) = (Vec::new(), Vec::new());
        for (at, drain) in &mut self.draining {
            drain.in_flight = loads.get(at).copied().unwrap_or(0);
            if drain.in_flight == 0 {
                // On 2.6 only entering maintenance again closes a connection that became idle in it.
                if drain.refused_deletes % 8 == 7 {
                    commands.push(set_state(at, "drain").line);
                }
                commands.extend([set_state(at, "maint").line, format!("del server {at}")]);
                idle.push((at.clone(), commands.len() - 1));
            }
        }
        let replies = session.ask_all(&commands).await?;
        for (at, index) in idle {
            if replies[index].contains("Server deleted") || replies[index].contains("No such") {
                self.draining.remove(&at);
            } else if let Some(drain) = self.draining.get_mut(&at) {
                drain.refused_deletes += 1;
            }
        }
        Ok(())
    }

    async fn delete_backends(&mut self, session: &mut Session) -> anyhow::Result<()> {
        let in_use = backends_of(self.draining.keys().chain(self.still_routed.keys()));
        let empty: Vec<_> =
            self.doomed_backends.iter().filter(|name| !in_use.contains(name)).cloned().collect();
        // A delete can succeed without saying so, so the listing decides.
        session
            .ask_all(&empty.iter().map(|name| format!("del backend {name}")).collect::<Vec<_>>())
            .await?;
        let left = survey::stats(
            session,
            Some(&empty.iter().collect()),
            survey::StatsOf::Backends,
            ["pxname"],
        )
        .await?;
        for name in empty.iter().filter(|name| !left.iter().any(|[left]| left == name.as_str())) {
            self.doomed_backends.remove(name);
        }
        Ok(())
    }

    pub fn unrouted(&self) -> Vec<Unrouted> {
        let postponed = self.postponed.iter().filter_map(|op| match op {
            Op::ServerAdd { at, server } if server.enabled => Some(at),
            Op::ServerEnable { at } | Op::ServerSetAddress { at, .. } => Some(at),
            _ => None,
        });
        let postponed =
            postponed.map(|at| Unrouted { at: at.clone(), why: "it waits for a reload".into() });
        let admitting =
            self.admitting.iter().map(|(at, why)| Unrouted { at: at.clone(), why: why.clone() });
        admitting.chain(postponed).collect()
    }

    pub fn lingering(&self) -> impl Iterator<Item = Lingering> {
        let postponed = self.postponed.iter().filter_map(|op| match op {
            Op::ServerDel { at } => Some(at),
            _ => None,
        });
        let routed =
            self.still_routed.keys().chain(postponed).map(|at| (at, DrainState::StillRouted));
        let draining = self
            .draining
            .iter()
            .map(|(at, drain)| (at, DrainState::InFlight { count: drain.in_flight }));
        draining.chain(routed).map(|(at, drain_state)| Lingering { at: at.clone(), drain_state })
    }
}

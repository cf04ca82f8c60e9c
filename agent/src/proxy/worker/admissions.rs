//! Servers that get traffic once HAProxy's own check of them passes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use shared::haproxy::op::ServerRef;
use shared::haproxy::render::Render;
use shared::wire::proxy::Unrouted;

use super::servers::{backends_of, set_state};
use crate::proxy::server_settings::cookie_commands;
use crate::proxy::session::{Session, SocketCommand};
use crate::proxy::survey::{self, Row, Rows};

/// HAProxy begins a new server's check within 2 ms. If that is before the check has been enabled, the
/// next is a whole interval away, so a server that is still unchecked after this long is added anew.
const FIRST_CHECK_PATIENCE: Duration = Duration::from_millis(20);
const UNCHECKED: &str = "HAProxy has not checked it yet";

#[derive(Default)]
pub struct Admissions {
    /// Each with why it has not passed yet.
    waiting: BTreeMap<ServerRef, String>,
    /// Those of them that were added at run time, with when, and how long their first check may take to begin.
    newly_added: BTreeMap<ServerRef, (Instant, Duration)>,
    /// Servers from the worker's files that it has not checked yet. `None` until it has been read.
    unproven: Option<BTreeSet<ServerRef>>,
}

impl Admissions {
    pub fn await_check(&mut self, at: &ServerRef) {
        self.waiting.entry(at.clone()).or_insert_with(|| UNCHECKED.into());
    }

    /// In `drain` a server is checked but gets no traffic. It leaves that state once a check passes.
    pub fn enable(&mut self, at: &ServerRef) -> Vec<SocketCommand> {
        self.await_check(at);
        vec![SocketCommand::silent(format!("enable health {at}")), set_state(at, "drain")]
    }

    /// For a server that has just been added at run time.
    pub fn expect_first_check(&mut self, at: &ServerRef) {
        self.newly_added.insert(at.clone(), (Instant::now(), FIRST_CHECK_PATIENCE));
    }

    /// Returns whether it was waiting.
    pub fn cancel(&mut self, at: &ServerRef) -> bool {
        self.waiting.remove(at).is_some()
    }

    /// Only the first reading of a worker counts.
    pub fn note_unproven(&mut self, servers: Vec<ServerRef>) {
        self.unproven.get_or_insert_with(|| servers.into_iter().collect());
    }

    pub fn is_waiting(&self, at: &ServerRef) -> bool {
        self.waiting.contains_key(at)
    }

    pub fn waiting(&self) -> impl Iterator<Item = &ServerRef> {
        self.waiting.keys()
    }

    pub fn unproven(&self) -> impl Iterator<Item = &ServerRef> {
        self.unproven.iter().flatten()
    }

    pub fn unrouted(&self) -> impl Iterator<Item = Unrouted> {
        self.waiting.iter().map(|(at, why)| Unrouted { at: at.clone(), why: why.clone() })
    }

    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || self.unproven().next().is_some()
    }

    /// Whether taking the server out now would leave its backend only servers still being admitted.
    pub fn awaits_successor(&self, at: &ServerRef, render: &Render) -> bool {
        let Some(backend) = render.backend(at.backend.as_str()) else { return false };
        let enabled = backend
            .servers
            .iter()
            .filter(|(_, server)| server.enabled && server.weight > 0 && !server.is_last_resort());
        let mut successors = enabled
            .map(|(name, _)| ServerRef { backend: at.backend.clone(), server: name.clone() })
            .peekable();
        successors.peek().is_some()
            && successors.all(|successor| self.waiting.contains_key(&successor))
    }

    pub async fn settle(&mut self, session: &mut Session, render: &Render) -> anyhow::Result<()> {
        self.prove(session).await?;
        self.admit(session, render).await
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

    async fn admit(&mut self, session: &mut Session, render: &Render) -> anyhow::Result<()> {
        self.newly_added.retain(|at, _| self.waiting.contains_key(at));
        if self.waiting.is_empty() {
            return Ok(());
        }
        let rows = survey::servers(session, Some(&backends_of(self.waiting.keys()))).await?;
        // One that someone has deleted or disabled by hand is drift, and is found as such.
        self.waiting.retain(|at, _| rows.get(at).is_some_and(|row| !row.in_maintenance));
        let passed = |at: &&ServerRef| rows.get(at).is_some_and(|row| row.up && row.check_passed);
        let passed: Vec<_> = self.waiting.keys().filter(passed).cloned().collect();
        let cookies =
            backends_of(passed.iter()).into_iter().flat_map(|name| cookie_commands(render, name));
        session.ask_all(&cookies.collect::<Vec<_>>()).await?;
        session.run(&passed.iter().map(|at| set_state(at, "ready")).collect::<Vec<_>>()).await?;
        for at in &passed {
            self.waiting.remove(at);
        }

        self.add_unchecked_anew(session, render, &rows).await?;

        let down = self.waiting.keys().filter(|at| rows.get(at).is_some_and(|row| !row.up));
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
                at.and_then(|at| self.waiting.get_mut(&at)).filter(|_| !status.ends_with("OK"))
            {
                *why = format!("HAProxy's own check of it gives {status} {code}")
                    .trim_end()
                    .to_owned();
            }
        }
        Ok(())
    }

    /// These have never had a request. A refusal leaves one as it was, or for the read-back to repair.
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
}

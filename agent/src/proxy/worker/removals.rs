//! Servers and backends that are on their way out of the worker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use shared::base::proxy_text::Token;
use shared::haproxy::op::ServerRef;
use shared::wire::proxy::DrainState;

use super::servers::{backends_of, set_state};
use crate::proxy::session::{Session, SocketCommand};
use crate::proxy::survey;

/// How long a backend's last serving server is kept for successors that have not passed a check.
const LONGEST_SUCCESSOR_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
struct DrainingServer {
    in_flight: u32,
    refused_deletes: u32,
}

/// How far a server's removal had come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RemovalProgress {
    StillRouted,
    Draining,
}

#[derive(Default)]
pub struct Removals {
    /// Removed servers that are still routed, and since when.
    still_routed: BTreeMap<ServerRef, Instant>,
    draining: BTreeMap<ServerRef, DrainingServer>,
    pending_backend_deletes: BTreeSet<Token>,
}

/// In `drain` a server would go on admitting clients that a cookie or a table ties to it. Requests
/// in flight go on in either state.
fn withdraw(at: &ServerRef) -> SocketCommand {
    set_state(at, "maint")
}

impl Removals {
    /// Returns the command that takes it out of routing.
    pub fn drain(&mut self, at: &ServerRef) -> SocketCommand {
        self.draining.insert(at.clone(), DrainingServer::default());
        withdraw(at)
    }

    /// It stays routed until a successor can take over.
    pub fn drain_later(&mut self, at: &ServerRef) {
        self.still_routed.insert(at.clone(), Instant::now());
    }

    /// `None` if it was not being removed.
    pub fn cancel(&mut self, at: &ServerRef) -> Option<RemovalProgress> {
        let routed = self.still_routed.remove(at).map(|_| RemovalProgress::StillRouted);
        routed.or(self.draining.remove(at).map(|_| RemovalProgress::Draining))
    }

    pub fn delete_backend_later(&mut self, backend: &Token) {
        self.pending_backend_deletes.insert(backend.clone());
    }

    pub fn keep_backend(&mut self, backend: &Token) {
        self.pending_backend_deletes.remove(backend);
    }

    pub fn has_server(&self, at: &ServerRef) -> bool {
        self.draining.contains_key(at) || self.still_routed.contains_key(at)
    }

    pub fn has_backend(&self, backend: &Token) -> bool {
        self.pending_backend_deletes.contains(backend)
    }

    pub fn pending_backend_deletes(&self) -> impl Iterator<Item = &Token> {
        self.pending_backend_deletes.iter()
    }

    pub fn servers(&self) -> impl Iterator<Item = (&ServerRef, DrainState)> {
        let in_flight = |drain: &DrainingServer| DrainState::InFlight { count: drain.in_flight };
        let draining = self.draining.iter().map(move |(at, drain)| (at, in_flight(drain)));
        draining.chain(self.still_routed.keys().map(|at| (at, DrainState::StillRouted)))
    }

    pub fn is_busy(&self) -> bool {
        !(self.still_routed.is_empty()
            && self.draining.is_empty()
            && self.pending_backend_deletes.is_empty())
    }

    pub async fn settle(
        &mut self,
        session: &mut Session,
        awaits_successor: impl Fn(&ServerRef) -> bool,
    ) -> anyhow::Result<()> {
        let free = |at: &ServerRef, since: &Instant| {
            !awaits_successor(at) || since.elapsed() >= LONGEST_SUCCESSOR_WAIT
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
            self.draining.insert(at, DrainingServer::default());
        }
        self.delete_drained(session).await?;
        self.delete_backends(session).await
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
        let empty: Vec<_> = self
            .pending_backend_deletes
            .iter()
            .filter(|name| !in_use.contains(name))
            .cloned()
            .collect();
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
            self.pending_backend_deletes.remove(name);
        }
        Ok(())
    }
}

//! Workers from before a reload. One that forwards reaches a server only by the requests that it has
//! begun. One that does not can send a request to any server that it knows, until it exits.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::ensure;
use shared::base::digest::Digest;
use shared::haproxy::names::{is_service_backend, is_successor};
use shared::haproxy::op::ServerRef;
use shared::haproxy::render::Render;
use shared::wire::proxy::{DrainState, Lingering};

use super::master::{self, Processes};
use super::session::{REPLY_TIMEOUT, Sockets};
use super::streams::{self, Stream};
use super::survey;

/// How long one that is exiting may be listed without answering.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

struct OldWorker {
    /// Those that it may still reach.
    servers: BTreeSet<ServerRef>,
    can_forward: bool,
    /// It learns of the reload a moment after its successor has started.
    is_stopping: bool,
    /// The servers that the render with this id lacks, each with the requests that may be for it.
    departed: (Option<Digest>, BTreeMap<ServerRef, u32>),
}

/// By backend and server. A stream that has yet to be given either has none.
#[derive(Debug, Default, PartialEq, Eq)]
struct StreamCounts {
    counts: BTreeMap<(Option<String>, Option<String>), u32>,
}

impl StreamCounts {
    fn parse(listing: &str) -> Option<Self> {
        let mut counts = BTreeMap::new();
        for stream in streams::parse(listing)? {
            *counts.entry((stream.backend, stream.server)).or_default() += 1;
        }
        Some(Self { counts })
    }

    fn that_may_be_for(&self, at: &ServerRef) -> u32 {
        let (backend, server) = (Some(at.backend.to_string()), Some(at.server.to_string()));
        let keys = [(backend.clone(), server), (backend, None), (None, None)];
        keys.iter().filter_map(|key| self.counts.get(key)).sum()
    }
}

/// `None` if it has exited. One that is exiting stops answering a moment before it leaves the list.
async fn ask<T>(
    sockets: &Sockets,
    pid: u32,
    command: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> anyhow::Result<Option<T>> {
    let patience = Instant::now() + EXIT_PATIENCE;
    loop {
        let reply = master::ask(sockets, &format!("@!{pid} {command}"), REPLY_TIMEOUT).await;
        if let Some(answer) = reply.ok().as_deref().and_then(&parse) {
            return Ok(Some(answer));
        } else if !Processes::list(sockets).await?.workers.contains(&pid) {
            return Ok(None);
        }
        ensure!(Instant::now() < patience, "cannot read HAProxy's old worker {pid}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

async fn is_stopping(sockets: &Sockets, pid: u32) -> anyhow::Result<bool> {
    let flag =
        |info: &str| info.lines().find_map(|line| Some(line.strip_prefix("Stopping: ")? == "1"));
    Ok(ask(sockets, pid, "show info", flag).await?.unwrap_or(true))
}

impl OldWorker {
    fn new(rows: survey::Rows) -> Self {
        let can_forward = rows.keys().any(|at| is_successor(at.backend.as_str()));
        let servers = rows.into_keys().filter(|at| is_service_backend(at.backend.as_str()));
        Self {
            servers: servers.collect(),
            can_forward,
            is_stopping: false,
            departed: Default::default(),
        }
    }

    fn forwards(&self) -> bool {
        self.can_forward && self.is_stopping
    }

    async fn count(&mut self, sockets: &Sockets, pid: u32, render: &Render) -> anyhow::Result<()> {
        if self.departed.0 != Some(render.id()) {
            let gone = self.servers.iter().filter(|at| survey::wanted_server(render, at).is_none());
            self.departed = (Some(render.id()), gone.map(|at| (at.clone(), 0)).collect());
        }
        if self.departed.1.is_empty() {
            return Ok(());
        }
        self.is_stopping = self.is_stopping || is_stopping(sockets, pid).await?;
        let streams =
            ask(sockets, pid, "show sess", StreamCounts::parse).await?.unwrap_or_default();
        let forwards = self.forwards();
        self.departed.1.retain(|at, count| {
            *count = streams.that_may_be_for(at);
            let is_released = forwards && *count == 0;
            if is_released {
                self.servers.remove(at);
            }
            !is_released
        });
        Ok(())
    }
}

#[derive(Default)]
pub struct OldWorkers(BTreeMap<u32, OldWorker>);

impl OldWorkers {
    /// Fails unless `live` is still the newest worker and every other one has been read.
    pub async fn refresh(
        &mut self,
        sockets: &Sockets,
        live: u32,
        render: &Render,
    ) -> anyhow::Result<()> {
        let pids = Processes::list(sockets).await?.workers;
        ensure!(pids.first() == Some(&live), "HAProxy's worker has changed");
        self.0.retain(|pid, _| *pid != live && pids.contains(pid));
        for pid in pids.into_iter().filter(|pid| *pid != live) {
            if let Entry::Vacant(unread) = self.0.entry(pid)
                && let Some(rows) =
                    ask(sockets, pid, "show servers state", survey::parse_servers).await?
            {
                unread.insert(OldWorker::new(rows));
            }
        }
        for (pid, worker) in &mut self.0 {
            worker.count(sockets, *pid, render).await?;
        }
        Ok(())
    }

    /// Each with its worker. `None` while one of them has yet to learn of the reload.
    pub async fn streams(&self, sockets: &Sockets) -> anyhow::Result<Option<Vec<(u32, Stream)>>> {
        let mut all = Vec::new();
        for (&pid, worker) in &self.0 {
            if !worker.is_stopping && !is_stopping(sockets, pid).await? {
                return Ok(None);
            }
            let own = ask(sockets, pid, "show sess", streams::parse).await?.unwrap_or_default();
            all.extend(own.into_iter().map(|stream| (pid, stream)));
        }
        Ok(Some(all))
    }

    /// If this fails, the stream is listed again.
    pub async fn close(sockets: &Sockets, pid: u32, stream: &Stream) {
        let command = format!("@!{pid} shutdown session {}", stream.handle);
        let _ = master::ask(sockets, &command, REPLY_TIMEOUT).await;
    }

    pub fn pids(&self) -> Vec<u32> {
        self.0.keys().copied().collect()
    }

    pub fn lingering(&self) -> impl Iterator<Item = Lingering> {
        self.0.iter().flat_map(|(&pid, worker)| {
            worker.departed.1.iter().map(move |(at, &count)| Lingering {
                at: at.clone(),
                drain_state: if count > 0 {
                    DrainState::InFlight { count }
                } else {
                    DrainState::OldWorker { pid }
                },
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_counts_for_every_server_that_it_may_yet_get() {
        let stream = |rest: &str| format!("0x1: proto=tcpv4 src=127.0.0.1:5 {rest} ts=00\n");
        let count = |rests: &[&str]| {
            let listing: String = rests
                .iter()
                .chain(&["fe=GLOBAL be=<NONE> srv=<none>"])
                .map(|it| stream(it))
                .collect();
            let at =
                ServerRef { backend: "svc.web".parse().unwrap(), server: "a".parse().unwrap() };
            StreamCounts::parse(&listing).unwrap().that_may_be_for(&at)
        };
        let others = [
            "fe=http be=svc.web srv=b",
            "fe=http be=svc.api srv=<none>",
            "fe=http be=successor srv=h1",
        ];
        assert_eq!(count(&others), 0);
        let own = [
            "fe=http be=svc.web srv=a",
            "fe=http be=svc.web srv=<none>",
            "fe=http be=<NONE> srv=<none>",
            "fe=http be=http srv=<none>",
        ];
        assert_eq!(count(&own), 4);
        assert_eq!(StreamCounts::parse("Can't find the target PID"), None);
    }
}

//! Workers from before a reload. They cannot be drained, so every server that one knows can still
//! get a request until it exits.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use anyhow::ensure;
use shared::digest::Digest;
use shared::proxy::op::ServerRef;
use shared::proxy::render::Render;
use shared::wire::proxy::{Hold, Lingering};

use super::master::{self, Processes};
use super::session::{REPLY_TIMEOUT, Sockets};
use super::survey;

struct OldWorker {
    servers: Vec<ServerRef>,
    /// Those of them that the render with this id lacks.
    departed: (Option<Digest>, Vec<ServerRef>),
}

/// `None` if it has exited. One that is exiting stops answering a moment before it leaves the list.
async fn read(sockets: &Sockets, pid: u32) -> anyhow::Result<Option<Vec<ServerRef>>> {
    let patience = Instant::now() + Duration::from_millis(500);
    loop {
        let listing =
            master::ask(sockets, &format!("@!{pid} show servers state"), REPLY_TIMEOUT).await;
        if let Some(rows) = listing.ok().as_deref().and_then(survey::parse_servers) {
            return Ok(Some(rows.into_keys().collect()));
        } else if !Processes::list(sockets).await?.workers.contains(&pid) {
            return Ok(None);
        }
        ensure!(Instant::now() < patience, "cannot read HAProxy's old worker {pid}");
        tokio::time::sleep(Duration::from_millis(1)).await;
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
                && let Some(servers) = read(sockets, pid).await?
            {
                unread.insert(OldWorker { servers, departed: (None, Vec::new()) });
            }
        }
        for worker in self.0.values_mut().filter(|worker| worker.departed.0 != Some(render.id())) {
            let gone =
                worker.servers.iter().filter(|at| survey::wanted_server(render, at).is_none());
            worker.departed = (Some(render.id()), gone.cloned().collect());
        }
        Ok(())
    }

    pub fn pids(&self) -> Vec<u32> {
        self.0.keys().copied().collect()
    }

    pub fn lingering(&self) -> impl Iterator<Item = Lingering> {
        self.0.iter().flat_map(|(pid, worker)| {
            worker
                .departed
                .1
                .iter()
                .map(|at| Lingering { at: at.clone(), hold: Hold::OldWorker { pid: *pid } })
        })
    }
}

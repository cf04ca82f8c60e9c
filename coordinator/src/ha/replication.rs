//! Copies artifacts between coordinators, so that whichever leads can ship them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use files::blobs::Blobs;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use reqwest::Method;
use shared::base::digest::Digest;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::Mutex;
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;

use super::council::{Council, Member};
use super::peer_api::Briefing;
use crate::api::RESERVE;
use crate::fleet_handle::FleetHandle;

const BRIEFING_INTERVAL: Duration = Duration::from_secs(5);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Replicator {
    blobs: Blobs,
    council: Council,
    credential: LiveCredential,
    /// So that the Links of many nodes share one download.
    fetching: Arc<Mutex<()>>,
}

fn path(digest: Digest) -> String {
    format!("/v1/blobs/{}", digest.hex())
}

async fn has(peer: &Client, digest: Digest) -> Result<bool, Problem> {
    match peer.send(peer.request(Method::HEAD, &path(digest)).timeout(QUESTION_TIMEOUT)).await {
        Err(problem) if problem.code == ProblemCode::NotFound => Ok(false),
        answer => answer.map(|_| true),
    }
}

impl Replicator {
    pub fn new(blobs: Blobs, council: Council, credential: LiveCredential) -> Self {
        Self { blobs, council, credential, fetching: Arc::default() }
    }

    fn client(&self, peer: &Member) -> Result<Client, Problem> {
        Client::new(peer.peer_address, &Identity::Coordinator, &self.credential.current())
            .map_err(|error| Problem::new(ProblemCode::Internal, error))
    }

    async fn give(&self, peer: &Member, digest: Digest) -> Result<(), Problem> {
        let peer = self.client(peer)?;
        match has(&peer, digest).await? {
            true => Ok(()),
            false => peer.upload(digest, &self.blobs.path(digest)).await,
        }
    }

    /// Returns once a majority of the coordinators has it on disk. The other copies go on.
    pub async fn spread(&self, digest: Digest) -> Result<(), Problem> {
        let others = self.council.others();
        let (all, mut holders, mut failures) = (others.len() + 1, 1, Vec::new());
        let copy = |peer: Member| {
            let this = self.clone();
            actix::spawn(async move {
                this.give(&peer, digest).await.map_err(|why| format!("{}: {why}", peer.name))
            })
        };
        let mut copies: FuturesUnordered<_> =
            others.into_iter().map(|seat| copy(seat.member)).collect();
        while 2 * holders <= all {
            match copies.next().await {
                Some(Ok(Ok(()))) => holders += 1,
                Some(Ok(Err(why))) => failures.push(why),
                Some(Err(why)) => failures.push(why.to_string()),
                None => {
                    let detail = format_args!(
                        "artifact {} is on {holders} of {all} coordinators, which is no majority \
                         ({})",
                        digest.short(),
                        failures.join("; ")
                    );
                    return Err(Problem::new(ProblemCode::Storage, detail));
                }
            }
        }
        Ok(())
    }

    /// Whether it was there to be had.
    async fn take(&self, peer: &Member, digest: Digest) -> Result<bool, Problem> {
        let peer = self.client(peer)?;
        if !has(&peer, digest).await? {
            return Ok(false);
        }
        peer.download(digest, &self.blobs, RESERVE).await.map(|()| true)
    }

    /// Gets it from another coordinator if this one lacks it. It fails only if one that may have it
    /// did not give it, and succeeds also if none has it.
    pub async fn fetch(&self, digest: Digest) -> Result<(), Problem> {
        let is_here = || self.blobs.last_use(digest).is_some();
        if is_here() {
            return Ok(());
        }
        let _fetching = self.fetching.lock().await;
        let (mut others, mut failures) = (self.council.others(), Vec::new());
        others.sort_by_key(|seat| !seat.is_up);
        for peer in others.iter().map(|seat| &seat.member).take_while(|_| !is_here()) {
            if let Err(why) = self.take(peer, digest).await {
                failures.push(format!("{}: {why}", peer.name));
            }
        }
        if is_here() || failures.is_empty() {
            return Ok(());
        }
        let (digest, failures) = (digest.short(), failures.join("; "));
        let detail =
            format_args!("the leader lacks artifact {digest}, and cannot get it ({failures})");
        Err(Problem::new(ProblemCode::Unavailable, detail))
    }

    async fn brief(&self, peer: &Member, briefing: &Briefing) -> Result<(), Problem> {
        let client = self.client(peer)?;
        let lacking: Vec<Digest> = client.post("/v1/briefing", briefing).await?;
        for digest in lacking.into_iter().filter(|it| self.blobs.last_use(*it).is_some()) {
            client.upload(digest, &self.blobs.path(digest)).await?;
        }
        Ok(())
    }
}

/// Fills the gaps of the leader, and of each standby that is new or was down.
pub async fn keep_standbys_current(artifacts: Replicator, fleet: FleetHandle) -> Infallible {
    let mut changes = artifacts.council.changes();
    let mut last_complaints = Vec::new();
    loop {
        let mut standbys = artifacts.council.others();
        standbys.retain(|seat| seat.is_up);
        if standbys.is_empty() {
            let _ = changes.changed().await;
            continue;
        }
        let briefing = fleet.read(|engine, _| {
            let artifacts =
                engine.refuse_on_hold().ok().map(|()| engine.fleet().artifacts_in_use());
            Ok(Briefing { revocations: engine.fleet().revocations(), artifacts })
        });
        if let Ok(briefing) = briefing.await {
            let mut complaints = Vec::new();
            for digest in briefing.artifacts.iter().flatten() {
                complaints.extend(artifacts.fetch(*digest).await.err());
            }
            let briefed = standbys.iter().map(|seat| artifacts.brief(&seat.member, &briefing));
            complaints.extend(join_all(briefed).await.into_iter().filter_map(Result::err));
            for problem in complaints.iter().filter(|it| !last_complaints.contains(*it)) {
                tracing::warn!("cannot copy artifacts between coordinators: {problem}");
            }
            last_complaints = complaints;
        }
        let _ = tokio::time::timeout(BRIEFING_INTERVAL, changes.changed()).await;
    }
}

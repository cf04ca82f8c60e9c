//! Copies artifacts between coordinators, so that whichever leads can ship them.

use std::sync::Arc;
use std::time::Duration;

use files::blobs::Blobs;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use shared::base::digest::Digest;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::Mutex;
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;
use transport::routes::peer::{GetBlob, HasBlob, PutBlob, StandbyUpdate, UpdateStandby};

use super::RESERVE;
use crate::coordinators::{Coordinators, Member};

const QUESTION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Replicator {
    blobs: Blobs,
    coordinators: Coordinators,
    credential: LiveCredential,
    /// So that the Links of many nodes share one download.
    fetching: Arc<Mutex<()>>,
}

async fn has(peer: &Client, digest: Digest) -> Result<bool, Problem> {
    peer.execute(HasBlob::request(&digest).timeout(QUESTION_TIMEOUT)).await
}

impl Replicator {
    pub fn new(blobs: Blobs, coordinators: Coordinators, credential: LiveCredential) -> Self {
        Self { blobs, coordinators, credential, fetching: Arc::default() }
    }

    fn client(&self, peer: &Member) -> Result<Client, Problem> {
        Client::new(peer.peer_address, &Identity::Coordinator, &self.credential.current())
            .map_err(|error| Problem::new(ProblemCode::Internal, error))
    }

    async fn give(&self, peer: &Member, digest: Digest) -> Result<(), Problem> {
        let peer = self.client(peer)?;
        if has(&peer, digest).await? {
            return Ok(());
        }
        peer.upload_blob(PutBlob, digest, &self.blobs.path(digest)).await
    }

    /// Returns once a majority of the coordinators has it on disk. The other copies go on.
    pub async fn spread(&self, digest: Digest) -> Result<(), Problem> {
        let others = self.coordinators.others();
        let (all, mut copied, mut failures) = (others.len() + 1, 1, Vec::new());
        let copy = |peer: Member| {
            let this = self.clone();
            actix::spawn(async move {
                this.give(&peer, digest).await.map_err(|why| format!("{}: {why}", peer.name))
            })
        };
        let mut copies: FuturesUnordered<_> =
            others.into_iter().map(|known| copy(known.member)).collect();
        while 2 * copied <= all {
            match copies.next().await {
                Some(Ok(Ok(()))) => copied += 1,
                Some(Ok(Err(why))) => failures.push(why),
                Some(Err(why)) => failures.push(why.to_string()),
                None => {
                    let detail = format_args!(
                        "artifact {} is on {copied} of {all} coordinators, which is no majority \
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
        peer.download_blob(GetBlob, digest, &self.blobs, RESERVE).await.map(|()| true)
    }

    /// Gets it from another coordinator if this one lacks it. It fails only if one that may have it
    /// did not give it, and succeeds also if none has it.
    pub async fn fetch(&self, digest: Digest) -> Result<(), Problem> {
        let is_here = || self.blobs.last_use(digest).is_some();
        if is_here() {
            return Ok(());
        }
        let _fetching = self.fetching.lock().await;
        let (mut others, mut failures) = (self.coordinators.others(), Vec::new());
        others.sort_by_key(|known| !known.is_up);
        for peer in others.iter().map(|known| &known.member).take_while(|_| !is_here()) {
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

    /// Also sends the artifacts that the standby then says it lacks.
    pub async fn update_standby(
        &self,
        peer: &Member,
        update: &StandbyUpdate,
    ) -> Result<(), Problem> {
        let client = self.client(peer)?;
        let lacking = client.execute(UpdateStandby::request(update)).await?;
        for digest in lacking.into_iter().filter(|it| self.blobs.last_use(*it).is_some()) {
            client.upload_blob(PutBlob, digest, &self.blobs.path(digest)).await?;
        }
        Ok(())
    }
}

//! Keeps this node's standby copies fresh, as the wanted set says, also with no coordinator.

mod folder;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub use folder::StandbyFolder;
use shared::base::backoff::Backoff;
use shared::base::ids::StandbyId;
use shared::base::units::Timestamp;
use shared::wire::copy::{InstantRequest, Offer, Pass, Peer, Purpose, ReadQuery};
use shared::wire::standby::{CompleteCopy, StandbyReport, WantedStandby};
use shared::wire::{Problem, ProblemCode};
use tokio_util::task::AbortOnDropHandle;
use transport::client::UNTIMED;
use transport::routes::agent::TakeInstant;

use super::{client_of, fetch};
use crate::reports::Reporter;
use crate::storage::{blocking, btrfs, trees, volumes};
use crate::wanted::WantedReceiver;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

#[derive(Clone)]
pub struct Standbys {
    state_dir: PathBuf,
    reporter: Reporter,
}

#[derive(PartialEq)]
enum Duty {
    Keep(WantedStandby),
    Delete,
}

impl Standbys {
    /// Reports what is on disk, so that no report goes out without it.
    pub fn load(state_dir: &Path, reporter: Reporter) -> Self {
        let found = trees::entries(&volumes::standbys_dir(state_dir)).filter_map(|dir| {
            Some((
                trees::name_of(&dir).parse().ok()?,
                StandbyReport { copy: folder::complete_copy(&dir), problem: None },
            ))
        });
        reporter.edit_host(|host| host.standbys = found.collect());
        Self { state_dir: state_dir.to_owned(), reporter }
    }

    pub async fn follow(self, mut wanted: WantedReceiver) {
        let mut running = BTreeMap::<StandbyId, (Duty, AbortOnDropHandle<()>)>::new();
        loop {
            let set = wanted.borrow_and_update().clone();
            let kept =
                set.iter().flat_map(|it| &it.standbys).map(|it| (it.id, Duty::Keep(it.clone())));
            let dropped =
                set.iter().flat_map(|it| &it.dropped_standbys).map(|id| (*id, Duty::Delete));
            let duties: BTreeMap<_, _> = kept.chain(dropped).collect();
            running.retain(|id, (duty, _)| duties.get(id) == Some(duty));
            self.reporter.edit_host(|host| {
                host.dropped_standbys.retain(|id| duties.get(id) == Some(&Duty::Delete))
            });
            for (id, duty) in duties {
                running.entry(id).or_insert_with(|| {
                    let task = match &duty {
                        Duty::Keep(standby) => tokio::spawn(self.clone().keep(standby.clone())),
                        Duty::Delete => tokio::spawn(self.clone().delete(id)),
                    };
                    (duty, AbortOnDropHandle::new(task))
                });
            }
            if wanted.changed().await.is_err() {
                return;
            }
        }
    }

    async fn lock(&self, id: StandbyId) -> Result<StandbyFolder, Problem> {
        let dir = self.state_dir.clone();
        blocking(move || StandbyFolder::lock(&dir, id)).await
    }

    async fn delete(self, id: StandbyId) {
        let mut retry = RETRY;
        self.reporter.edit_host(|host| drop(host.standbys.remove(&id)));
        let dir = &self.state_dir;
        while let Err(problem) = blocking({
            let dir = dir.clone();
            move || StandbyFolder::lock(&dir, id)?.delete()
        })
        .await
        {
            tracing::warn!("cannot delete the standby {id}: {problem}");
            tokio::time::sleep(retry.next_pause()).await;
        }
        self.reporter.edit_host(|host| host.dropped_standbys.extend([id]));
    }

    fn report(&self, id: StandbyId, edit: impl FnOnce(&mut StandbyReport)) {
        self.reporter.edit_host(|host| edit(host.standbys.entry(id).or_default()));
    }

    async fn keep(self, standby: WantedStandby) {
        let mut retry = RETRY;
        loop {
            let pause = match self.advance(&standby).await {
                Ok(None) => return,
                Ok(Some(pause)) => {
                    retry.reset();
                    pause
                }
                Err(problem) => {
                    tracing::warn!("the standby of {} gets no new copy: {problem}", standby.slot);
                    // Such a try may have held the replica still, so it is not repeated at once.
                    let refresh = standby.refresh.filter(|_| problem.code == ProblemCode::Storage);
                    self.report(standby.id, |it| it.problem = Some(problem.detail));
                    retry.next_pause().max(refresh.map_or(Duration::ZERO, |it| it.every.duration()))
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// Returns the time until its next copy, if it is to get any.
    async fn advance(&self, standby: &WantedStandby) -> Result<Option<Duration>, Problem> {
        let folder = self.lock(standby.id).await?;
        self.report(standby.id, |it| it.copy = folder.complete());
        if let Some(seed) = standby.seed.clone().filter(|_| folder.complete().is_none()) {
            let (folder, dir) = (folder.clone(), self.state_dir.clone());
            match blocking(move || folder.sow(&dir, &seed)).await {
                Ok(copy) => self.report(standby.id, |it| it.copy = Some(copy)),
                Err(problem) => {
                    tracing::warn!("the standby of {} begins empty: {problem}", standby.slot)
                }
            }
        }
        let Some(refresh) = standby.refresh else { return Ok(None) };
        // A new duty, or a restart of the agent, brings no copy forward.
        let age = folder.complete().map(|it| Timestamp::from(SystemTime::now()) - it.at);
        let left = age
            .filter(|it| !it.is_zero())
            .and_then(|age| refresh.every.duration().checked_sub(age));
        if left.is_some() {
            return Ok(left);
        }
        let copy = self.refresh(standby, refresh.owner, folder).await?;
        self.report(standby.id, |it| *it = StandbyReport { copy: Some(copy), problem: None });
        Ok(Some(refresh.every.duration()))
    }

    async fn refresh(
        &self,
        standby: &WantedStandby,
        owner: Peer,
        folder: StandbyFolder,
    ) -> Result<CompleteCopy, Problem> {
        let WantedStandby { id, slot, .. } = standby;
        let received = btrfs::is_usable(&volumes::standbys_dir(&self.state_dir))
            .then(|| folder.received().into_iter().collect());
        let request =
            TakeInstant::request(&InstantRequest { slot: slot.clone(), standby: *id, received });
        let instant = client_of(&self.state_dir, owner)?.execute(request.timeout(UNTIMED)).await?;
        let copy = CompleteCopy {
            instant: instant.id,
            at: instant.at,
            volumes: instant.volumes.keys().cloned().collect(),
        };
        for (name, offer) in instant.volumes {
            let query = ReadQuery {
                volume: slot.volume(&name),
                purpose: Purpose::Standby(*id),
                instant: Some(instant.id),
                parent: None,
                abilities: None,
            };
            let held = folder.clone();
            match offer {
                Offer::Snapshot { parent, .. } => {
                    blocking(move || held.clear_next(&name)).await?;
                    fetch::snapshot(
                        &self.state_dir,
                        owner,
                        &ReadQuery { parent, ..query },
                        &folder.next_dir(),
                    )
                    .await?
                }
                Offer::Files(survey) => {
                    let next = blocking(move || held.next_volume(&name)).await?;
                    fetch::prepare(&next, survey, Pass::First).await?;
                    fetch::files(
                        fetch::rsync_from(&self.state_dir, owner, &query),
                        &next,
                        Pass::Last,
                    )
                    .await?
                }
            };
        }
        blocking(move || folder.finish(copy)).await
    }
}

//! Makes this node's copy of a volume that is to be its own: for a move, a restore or a promotion.
//!
//! `volumes/.arrivals/` has a folder for each, with what its passes keep between them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};

use anyhow::{Context, ensure};
use files::restic::Restic;
use shared::base::ids::StandbyId;
use shared::spec::volume::{HostPath, VolumeId};
use shared::wire::copy::{
    BackupId, Copied, CopyOrder, Offer, Pass, PassRequest, Peer, Purpose, ReadQuery, Repository,
    Source, Survey,
};
use shared::wire::replica::WantedSet;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::Mutex;
use transport::client::UNTIMED;
use transport::routes::agent::BeginPass;

use super::copy::Copy;
use super::standby::StandbyFolder;
use super::{client_of, fetch};
use crate::storage::trees::{self, FolderLock};
use crate::storage::{blocking, btrfs, cannot_store, rsync, volumes, while_room_in};
use crate::wanted::WantedReceiver;

/// Passes over one copy go in the order of their arrival, so that one which was given up never follows the last.
fn turn_of(copy: &VolumeId) -> Arc<Mutex<()>> {
    static TURNS: std::sync::Mutex<BTreeMap<VolumeId, Arc<Mutex<()>>>> =
        std::sync::Mutex::new(BTreeMap::new());
    let mut turns = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    turns.retain(|_, turn| Arc::strong_count(turn) > 1);
    turns.entry(copy.clone()).or_default().clone()
}

/// Removes what is left of those that are finished, or were called off.
pub fn sweep(state_dir: &Path, set: &WantedSet) -> anyhow::Result<()> {
    for dir in trees::entries(&volumes::arrivals_dir(state_dir)) {
        let id = trees::name_of(&dir).replace('+', "/").replace('=', ".").parse::<VolumeId>();
        let is_underway = id.is_ok_and(|id| {
            let is_live =
                set.moved_volumes.iter().any(|it| it.stored_as == id && it.name.copy.is_none());
            !is_live
                && set.admit_copy(&id, set.fence.epoch).is_ok()
                && volumes::folder_of(state_dir, &id).exists()
        });
        if !is_underway {
            trees::remove_if_free(&dir)?;
        }
    }
    Ok(())
}

fn open(state_dir: &Path, id: &VolumeId) -> anyhow::Result<Copy> {
    let lock = FolderLock::take(
        &volumes::arrivals_dir(state_dir).join(id.to_string().replace('/', "+").replace('.', "=")),
    )?;
    Ok(Copy::within(&lock.dir, &id.name, &lock).at(volumes::create(state_dir, id)?))
}

pub async fn copy(
    state_dir: &Path,
    mut wanted: WantedReceiver,
    order: CopyOrder,
) -> Result<Copied, Problem> {
    let _turn = turn_of(&order.copy).lock_owned().await;
    let admit = |set: &Option<Arc<WantedSet>>| {
        let set = set
            .as_ref()
            .ok_or_else(|| Problem::new(ProblemCode::Unavailable, "the node has no orders yet"))?;
        set.admit_copy(&order.copy, order.epoch)
    };
    admit(&wanted.borrow())?;
    let work = async {
        let (dir, id) = (state_dir.to_owned(), order.copy.clone());
        let copy = blocking(move || open(&dir, &id)).await?;
        let arrival = Arrival { state_dir: state_dir.to_owned(), id: order.copy.original(), copy };
        match order.source.clone() {
            Source::Node { owner, seed } => arrival.pass_from(owner, seed, order.pass).await,
            Source::Folder(path) => arrival.attach(&path).await,
            Source::Standby(standby) => blocking(move || arrival.promote(standby)).await,
            Source::Backup { backup, repository } => arrival.restore(&backup, repository).await,
        }
    };
    tokio::select! {
        copied = work => copied,
        _ = wanted.wait_for(|set| admit(set).is_err()) => {
            Err(Problem::new(ProblemCode::Conflict, "the copy was called off"))
        }
    }
}

struct Arrival {
    state_dir: PathBuf,
    /// The name that it is to have.
    id: VolumeId,
    copy: Copy,
}

impl Arrival {
    async fn pass_from(
        self,
        owner: Peer,
        seed: Option<StandbyId>,
        pass: Pass,
    ) -> Result<Copied, Problem> {
        let Self { state_dir, id, copy } = self;
        let (dir, own) = (state_dir.clone(), copy.lock.dir.clone());
        // With the standby's lock, its copy stays for the whole pass.
        let (standby, received) = blocking(move || {
            let standby = seed.map(|id| StandbyFolder::lock(&dir, id)).transpose()?;
            let earlier = trees::entries(&own).filter_map(|it| trees::name_of(&it).parse().ok());
            let received = earlier.chain(standby.as_ref().and_then(StandbyFolder::received));
            let received = btrfs::is_usable(&own).then(|| received.collect());
            Ok((standby, received))
        })
        .await?;
        let request = BeginPass::request(&PassRequest { volume: id.clone(), pass, received });
        let offer = client_of(&state_dir, owner)?.execute(request.timeout(UNTIMED)).await?;
        let name = id.name.clone();
        let query = ReadQuery {
            volume: id,
            purpose: Purpose::Move,
            instant: None,
            parent: None,
            abilities: None,
        };
        match offer {
            Offer::Files(survey) => {
                if let Some(first) =
                    standby.and_then(|it| it.volume(&name)).filter(|_| copy.is_empty())
                {
                    let copy = copy.clone();
                    blocking(move || copy.become_clone_of(&first)).await?;
                }
                fetch::prepare(&copy, survey, pass).await?;
                fetch::files(fetch::rsync_from(&state_dir, owner, &query), &copy, pass).await
            }
            Offer::Snapshot { instant, parent } => {
                let inbox = copy.lock.dir.join("inbox");
                let emptied = inbox.clone();
                blocking(move || {
                    trees::remove(&emptied).and_then(|()| files::disk::create_private_dir(&emptied))
                })
                .await?;
                let query = ReadQuery { instant: Some(instant), parent, ..query };
                let copied = fetch::snapshot(&state_dir, owner, &query, &inbox).await?;
                blocking(move || {
                    let whole = copy.lock.dir.join(instant.to_string());
                    std::fs::rename(inbox, &whole)?;
                    if pass == Pass::Last {
                        copy.replace(Default::default(), |draft| {
                            btrfs::writable_snapshot(&whole.join(name.as_str()), draft)
                        })?;
                    }
                    // What was received is then not left for the last pass to write.
                    trees::sync(&whole).map(|()| copied)
                })
                .await
            }
        }
    }

    async fn attach(self, path: &HostPath) -> Result<Copied, Problem> {
        if !Path::new(path.as_str()).is_dir() {
            return Err(Problem::new(
                ProblemCode::NotFound,
                format_args!("the host has no folder {path}"),
            ));
        } else if self.copy.folder.starts_with(path.as_str()) {
            return Err(Problem::new(
                ProblemCode::BadRequest,
                format_args!("{path} holds the agent's own volumes"),
            ));
        }
        fetch::prepare(&self.copy, Survey::default(), Pass::Last).await?;
        let mut command = rsync::command();
        command.arg(format!("{path}/"));
        fetch::files(command, &self.copy, Pass::Last).await
    }

    fn promote(self, standby: StandbyId) -> anyhow::Result<Copied> {
        let standby = StandbyFolder::lock(&self.state_dir, standby)?;
        self.copy.become_clone_of(
            &standby.volume(&self.id.name).context("the standby has no complete copy of it")?,
        )?;
        trees::sync(&self.copy.folder).map(|()| Copied::default())
    }

    async fn restore(
        self,
        backup: &BackupId,
        repository: Option<Repository>,
    ) -> Result<Copied, Problem> {
        let Self { state_dir, id, copy } = self;
        let repository = repository
            .ok_or_else(|| Problem::new(ProblemCode::BadRequest, "it names no repository"))?;
        let inbox = copy.lock.dir.join("inbox");
        let restored = inbox.join(id.name.as_str());
        let (emptied, made) = (inbox.clone(), restored.clone());
        let untouched = blocking(move || {
            trees::remove(&emptied)?;
            trees::create(&made)?;
            Ok(made.metadata()?.modified()?)
        })
        .await?;
        let restic = Restic::new(repository, &state_dir);
        let restore = restic.restore(backup, Some(id.name.as_str()), &inbox, Some(&copy.lock.file));
        while_room_in(&inbox, async { restore.await.map_err(cannot_store) }).await?;
        blocking(move || {
            // restic finds no fault with a name that the backup lacks.
            ensure!(
                restored.metadata()?.modified()? != untouched,
                "the backup has no volume {}",
                id.name
            );
            copy.replace(Default::default(), |draft| Ok(std::fs::rename(&restored, draft)?))?;
            trees::sync(&copy.folder).map(|()| Copied::default())
        })
        .await
    }
}

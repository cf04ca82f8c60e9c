//! How others reach the Fleet actor. They may read the engine, and change it only by named commands.

use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use engine::Engine;
use shared::api::access::Access;
use shared::api::recovery::HoldCause;
use shared::base::digest::Digest;
use shared::base::units::Now;
use shared::wire::credentials::Revocations;
use shared::wire::{Problem, ProblemCode};
use state::records::{Key, Record};
use tokio::sync::{Semaphore, watch};

use super::fleet::{FleetActor, RunWork, Work};
use super::published::Published;
use super::resources::{ActorResources, Threads};
use crate::backup::Contents;
use crate::effects::providers::GroupProvider;
use crate::lease::LeaseEnd;
use crate::store::{Opened, Store};

const MAX_QUEUED_REQUESTS: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub struct FleetHandle {
    actor: Addr<FleetActor>,
    published: Published,
    admission: Arc<Semaphore>,
}

impl FleetHandle {
    /// Commits the new epoch, and starts the Fleet actor.
    pub fn launch(
        opened: Opened,
        hold: Option<HoldCause>,
        resources: ActorResources,
        providers: Vec<GroupProvider>,
        threads: &Threads,
    ) -> anyhow::Result<Self> {
        let (actor, published) = FleetActor::launch(opened, hold, resources, providers, threads)?;
        Ok(Self { actor, published, admission: Arc::new(Semaphore::new(MAX_QUEUED_REQUESTS)) })
    }

    /// For whatever makes a plan. Before the nodes' first reports, a new leader would forecast a
    /// reload of every proxy, and take every node to have Docker.
    pub async fn await_first_reports(&self) {
        let _ended = self.published.first_reports.clone().changed().await;
    }

    async fn request<T: Send + 'static>(&self, work: Work<T>) -> Result<T, Problem> {
        let busy = |why: &dyn std::fmt::Display| {
            Problem::new(
                ProblemCode::Unavailable,
                format_args!("the coordinator is too busy: {why}"),
            )
        };
        let _permit = self.admission.try_acquire().map_err(|error| busy(&error))?;
        self.actor
            .send(RunWork(work))
            .timeout(REQUEST_TIMEOUT)
            .await
            .map_err(|error| busy(&error))?
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine, Now) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.request(Box::new(|actor, _| read(&actor.engine, actor.now()))).await
    }

    /// Answers once the change is on disk. Others have only the named commands.
    pub(super) async fn command<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Engine, Now) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let work: Work<T> = Box::new(|actor, ctx| {
            let now = actor.now();
            let answer = command(&mut actor.engine, now)?;
            actor.round(ctx).map(|()| answer)
        });
        self.request(work).await
    }

    pub async fn stored(&self, key: Key) -> Result<Option<Record>, Problem> {
        let unreadable = |error| Problem::new(ProblemCode::Storage, error);
        self.request(Box::new(move |actor, _| actor.store.get(&key).map_err(unreadable))).await
    }

    pub async fn contents(&self) -> Result<Contents, Problem> {
        let unreadable = |why| Problem::new(ProblemCode::Storage, why);
        self.request(Box::new(move |actor, _| actor.contents().map_err(unreadable))).await
    }

    /// Nothing is committed while it is copied, nor to the old store after that.
    pub async fn move_store(
        &self,
        copy: impl FnOnce(&mut dyn Store) -> anyhow::Result<()> + Send + 'static,
    ) -> Result<(), Problem> {
        let work: Work<()> = Box::new(|actor, _| {
            copy(&mut *actor.store).map_err(|error| {
                Problem::new(ProblemCode::Storage, error.context("the store stays where it is"))
            })?;
            actor.resources.lease.end(LeaseEnd::MovedToEtcd);
            Ok(())
        });
        self.request(work).await
    }

    pub fn revocations(&self) -> Revocations {
        self.published.revocations.borrow().clone()
    }

    pub fn access(&self, secret: Digest) -> Option<Access> {
        self.published.access.borrow().get(&secret).cloned()
    }

    /// Changes at each commit from now on.
    pub fn commits(&self) -> watch::Receiver<()> {
        let mut commits = self.published.commits.clone();
        commits.mark_unchanged();
        commits
    }
}

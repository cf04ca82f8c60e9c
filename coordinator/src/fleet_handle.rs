//! How the API reaches the Fleet actor.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use engine::Engine;
use shared::api::access::Access;
use shared::base::digest::Digest;
use shared::base::units::Now;
use shared::wire::credentials::Revocations;
use shared::wire::{Problem, ProblemCode};
use state::records::{Key, Record};
use tokio::sync::{Semaphore, watch};

use crate::fleet_actor::{AccessBySecret, FleetActor, Request, Work};
use crate::lease::Ending;
use crate::store::{Snapshot, Store};

const MAX_QUEUED_REQUESTS: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub struct FleetHandle {
    actor: Addr<FleetActor>,
    committed: watch::Receiver<()>,
    access: watch::Receiver<AccessBySecret>,
    revocations: watch::Receiver<Revocations>,
    roll_call: watch::Receiver<()>,
    admission: Arc<Semaphore>,
}

impl FleetHandle {
    pub(crate) fn new(
        actor: Addr<FleetActor>,
        committed: watch::Receiver<()>,
        access: watch::Receiver<AccessBySecret>,
        revocations: watch::Receiver<Revocations>,
        roll_call: watch::Receiver<()>,
    ) -> Self {
        let admission = Arc::new(Semaphore::new(MAX_QUEUED_REQUESTS));
        Self { actor, committed, access, revocations, roll_call, admission }
    }

    /// For whatever makes a plan. Before the nodes' first reports, a new leader would forecast a
    /// reload of every proxy, and take every node to have Docker.
    pub async fn await_roll_call(&self) {
        let _ended = self.roll_call.clone().changed().await;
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
            .send(Request(work))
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

    /// Answers once the command is on disk.
    pub async fn command<T: Send + 'static>(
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

    /// The records, and the artifacts that they use.
    pub async fn snapshot(&self) -> Result<(Box<dyn Snapshot>, BTreeSet<Digest>), Problem> {
        let work: Work<_> = Box::new(|actor, _| {
            let records =
                actor.store.snapshot().map_err(|why| Problem::new(ProblemCode::Storage, why))?;
            Ok((records, actor.engine.fleet().artifacts_in_use()))
        });
        self.request(work).await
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
            actor.equipment.lease.end(Ending::MovedToEtcd);
            Ok(())
        });
        self.request(work).await
    }

    pub fn revocations(&self) -> Revocations {
        self.revocations.borrow().clone()
    }

    pub fn access(&self, secret: Digest) -> Option<Access> {
        self.access.borrow().get(&secret).cloned()
    }

    /// Changes at each commit from now on.
    pub fn commits(&self) -> watch::Receiver<()> {
        let mut commits = self.committed.clone();
        commits.mark_unchanged();
        commits
    }
}

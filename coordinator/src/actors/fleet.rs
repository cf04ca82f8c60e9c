//! The Fleet actor: the shell that gives the engine a clock, a store and Links.
//!
//! It has a thread to itself, so a commit or a long plan delays no heartbeat. News that arrives
//! meanwhile is planned together in the next round.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant, SystemTime};

use actix::prelude::*;
use anyhow::Context as _;
use engine::{Effects, Engine, Order, ProviderRequest};
use files::installer::Installer;
use futures_util::future::BoxFuture;
use planner::controllers::acme::AcmeRequest;
use planner::controllers::backups::{BackupJob, BackupWork};
use planner::operations::migrate::Transfer;
use planner::operations::package::InstallerCall;
use shared::api::recovery::HoldCause;
use shared::base::ids::{BackupNumber, GroupName, NodeId, OperationId};
use shared::base::units::{Moment, Now};
use shared::spec::backup::Subject;
use shared::wire::backup::BackedUp;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Write;
use state::records::{Record, TransferId};

use super::heap;
use super::keys::{self, KeyTender, Next};
use super::link::{FromLink, Links};
use super::published::{self, Published, Publisher};
use super::resources::{ActorResources, Threads};
use crate::artifacts::retention::Retention;
use crate::backup::Contents;
use crate::effects::installers::Installers;
use crate::effects::providers::GroupProvider;
use crate::effects::repositories::Repositories;
use crate::effects::underway::Underway;
use crate::effects::{acme, backups, transfers};
use crate::lease::LeaseEnd;
use crate::store::{Opened, Store, raise_format_when_due};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// From the commit that frees an artifact, so that a run of deploys shares a sweep.
const SWEEP_DELAY: Duration = Duration::from_secs(1);
/// A commit of so many records leaves freed memory that is worth giving back.
const LARGE_COMMIT: usize = 1000;
/// From the last such commit, so that a large change is not slowed on its way.
const SHRINK_DELAY: Duration = Duration::from_secs(5);
/// From the start of leading. A node that has not answered by then delays no more plans.
const LONGEST_WAIT_FOR_REPORTS: Duration = Duration::from_secs(3);
/// After the key files could not be written.
const KEYS_RETRY: Duration = Duration::from_secs(1);

pub struct FleetActor {
    pub(super) engine: Engine,
    pub(super) store: Box<dyn Store>,
    pub(super) resources: ActorResources,
    started: Instant,
    /// What the fleet's clock read then.
    resumed_at: Moment,
    links: Links,
    link_thread: ArbiterHandle,
    providers: BTreeMap<GroupName, GroupProvider>,
    transfers: Underway<TransferId>,
    backups: Underway<(Subject, BackupNumber)>,
    installers: Underway<(OperationId, usize, u64)>,
    publisher: Publisher,
    retention: Retention,
    key_tender: KeyTender,
    sweep_queued: bool,
    round_queued: bool,
    alarm: Option<SpawnHandle>,
    shrink: Option<SpawnHandle>,
}

/// Commits the new epoch before anything else happens.
fn begin_epoch(
    Opened { mut store, records, damage }: Opened,
    hold: Option<HoldCause>,
    ActorResources { coordinators, keys, state_dir, .. }: &ActorResources,
    providers: &[GroupProvider],
) -> anyhow::Result<(Engine, Box<dyn Store>)> {
    // Those that were saved from a damaged store are not in the new one yet.
    let salvaged = records.iter().filter(|_| damage.is_some());
    let mut writes: Vec<_> = salvaged.map(|it| (it.key(), Some(it.clone()))).collect();
    let mut engine = Engine::new(records, files::random::random_bits())
        .at_address(coordinators.own().address.ip());
    let now = Now { moment: engine.fleet().counters().clock, wall: SystemTime::now().into() };
    if let Some(cause) = damage.map(|why| HoldCause::Damaged { why }).or(hold) {
        engine = engine.holding(cause, now);
    }
    for provider in providers {
        engine = engine.with_provider(provider.group.clone(), provider.kind);
    }
    keys::match_store(keys, &mut engine)?;
    if !coordinators.others().is_empty() {
        engine.note_election(&coordinators.own().name, now);
    }
    writes.extend(engine.fleet().uncommitted());
    raise_format_when_due(&mut *store, engine.fleet(), state_dir)
        .context("cannot migrate the store")?;
    store.commit(&writes).context("cannot store a new epoch")?;
    if let Some(hold) = engine.fleet().hold() {
        tracing::warn!("holding, because {}; see `tidewall resume`", hold.cause);
    }
    Ok((engine.with_epoch_committed(), store))
}

fn log_events(writes: &[Write]) {
    for (_, record) in writes {
        if let Some(Record::Event(event)) = record {
            tracing::info!(operation = event.operation.map(|id| id.0), "{}", event.message);
        } else if let Some(Record::Audit(entry)) = record {
            let operation = entry.operation.map(|id| id.0);
            tracing::info!(operation, who = entry.who, "audit: {}", entry.action);
        }
    }
}

impl FleetActor {
    pub fn launch(
        opened: Opened,
        hold: Option<HoldCause>,
        resources: ActorResources,
        providers: Vec<GroupProvider>,
        threads: &Threads,
    ) -> anyhow::Result<(Addr<Self>, Published)> {
        let (mut engine, mut store) = begin_epoch(opened, hold, &resources, &providers)?;
        // Before the API answers. The first round tries again if it fails.
        let mut key_tender = KeyTender::default();
        let now = Now { moment: engine.fleet().counters().clock, wall: SystemTime::now().into() };
        key_tender.follow(&mut engine, &mut *store, &resources, now);
        let (publisher, published) = published::channel(engine.fleet());
        let retention = Retention::new(resources.blobs.clone(), &engine.fleet().artifacts_in_use());
        let link_thread = threads.links.handle();
        let actor = Self::start_in_arbiter(&threads.fleet.handle(), move |ctx| Self {
            started: Instant::now(),
            resumed_at: engine.fleet().counters().clock,
            links: Links::new(
                link_thread.clone(),
                resources.clone(),
                ctx.address().downgrade().recipient(),
            ),
            providers: providers.into_iter().map(|it| (it.group.clone(), it)).collect(),
            engine,
            store,
            resources,
            link_thread,
            transfers: Underway::new(),
            backups: Underway::new(),
            installers: Underway::new(),
            publisher,
            retention,
            key_tender,
            sweep_queued: false,
            round_queued: false,
            alarm: None,
            shrink: None,
        });
        Ok((actor, published))
    }

    pub(super) fn now(&self) -> Now {
        Now { moment: self.resumed_at + self.started.elapsed(), wall: SystemTime::now().into() }
    }

    /// Runs the engine's round, and carries out its effects.
    pub(super) fn round(&mut self, ctx: &mut Context<Self>) -> Result<(), Problem> {
        self.confirm_lead()?;
        let round =
            Engine::round(self, Self::now, |actor, writes| actor.commit_as_leader(writes, ctx));
        let Effects {
            commit,
            orders,
            transfers,
            backups,
            installers,
            provider_requests,
            acme_requests,
        } = match round {
            ControlFlow::Continue(effects) => effects,
            ControlFlow::Break(answer) => return answer,
        };
        let now = self.now();
        let followed =
            self.key_tender.follow(&mut self.engine, &mut *self.store, &self.resources, now);
        for (node, order) in orders {
            self.send_to_node(node, order);
        }
        if self.publisher.awaits_first_reports() && self.engine.has_tried_every_node() {
            self.publisher.stop_awaiting_first_reports();
        }
        self.run_transfers(transfers, ctx);
        self.run_backups(backups, ctx);
        self.call_installers(installers, ctx);
        for (group, request) in provider_requests {
            self.send_to_provider(group, request, ctx);
        }
        for request in acme_requests {
            self.send_to_ca(request, ctx);
        }
        let keys = &self.resources.keys;
        let next =
            [followed, self.key_tender.switch(&mut self.engine, &mut *self.store, keys, now)];
        if next.contains(&Next::AtOnce) {
            self.queue_round(ctx);
        }
        let retry_at = next.contains(&Next::Soon).then(|| now.moment + KEYS_RETRY);
        self.set_alarm(self.engine.wake_at().into_iter().chain(retry_at).min(), ctx);
        commit.map_err(|cause| {
            let detail = format_args!("the coordinator cannot store the change: {cause}");
            Problem::new(ProblemCode::Storage, detail)
        })
    }

    /// Breaks, with the round's answer, if the lead has been lost or is handed over.
    fn commit_as_leader(
        &mut self,
        writes: &[Write],
        ctx: &mut Context<Self>,
    ) -> ControlFlow<Result<(), Problem>, Result<(), String>> {
        let commit = self.commit(writes);
        // Agents refuse a deposed leader's orders, but providers and CAs cannot tell.
        if let Err(problem) = self.resources.lease.check() {
            return ControlFlow::Break(Err(problem));
        }
        if commit.is_ok()
            && let Some(successor) =
                self.engine.successor_of(&self.resources.coordinators.own().name)
        {
            self.resources.lease.end(LeaseEnd::HandedTo(successor));
            return ControlFlow::Break(Ok(()));
        }
        self.queue_cleanup(writes, ctx);
        ControlFlow::Continue(commit)
    }

    /// Before the engine is read or run.
    fn confirm_lead(&mut self) -> Result<(), Problem> {
        self.resources.lease.check()?;
        self.engine.observe_coordinators(self.resources.coordinators.for_planner());
        self.engine.observe_coordinator_hosts(self.resources.coordinators.hosts());
        Ok(())
    }

    fn commit(&mut self, writes: &[Write]) -> Result<(), String> {
        if writes.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.store.commit(writes) {
            tracing::error!("cannot commit: {error:#}");
            return Err(error.to_string());
        }
        log_events(writes);
        let (fleet, state_dir) = (self.engine.fleet(), &self.resources.state_dir);
        if let Err(error) = raise_format_when_due(&mut *self.store, fleet, state_dir) {
            tracing::error!("cannot migrate the store: {error:#}");
        }
        self.publisher.note_commit(writes, self.engine.fleet());
        Ok(())
    }

    fn send_to_node(&mut self, node: NodeId, mut order: Order) {
        if let Order::PutReplicas(set) = &mut order {
            self.resources.keys.vault(self.engine.fleet()).fill(self.engine.fleet(), set);
        }
        self.links.send(node, order);
    }

    fn repositories(&self) -> anyhow::Result<Repositories> {
        let fleet = self.engine.fleet();
        Repositories::of(fleet, &self.resources.keys.vault(fleet), &self.resources.state_dir)
    }

    fn run_transfers(&mut self, wanted: Vec<Transfer>, ctx: &mut Context<Self>) {
        for (transfer, permit) in self.transfers.reconcile(wanted, |it| it.id) {
            let (id, credential) = (transfer.id, self.resources.credential.clone());
            let copy = transfers::run(transfer, credential, self.repositories());
            self.delegate(permit.cover(copy), ctx, move |engine, result, _| {
                if let Some(result) = result {
                    engine.take_transfer(id, result);
                }
            });
        }
    }

    fn run_backups(&mut self, wanted: Vec<BackupJob>, ctx: &mut Context<Self>) {
        for (job, permit) in self.backups.reconcile(wanted, |it| (it.subject.clone(), it.number)) {
            let BackupJob { subject, number, may_create, work } = job;
            let begun = self.begin_backup(work, may_create);
            let backup = async { begun?.await };
            self.delegate(permit.cover(backup), ctx, move |engine, result, _| {
                if let Some(result) = result {
                    engine.take_backup(subject, number, result.map_err(|why| format!("{why:#}")));
                }
            });
        }
    }

    fn call_installers(&mut self, wanted: Vec<InstallerCall>, ctx: &mut Context<Self>) {
        for (call, permit) in self.installers.reconcile(wanted, InstallerCall::id) {
            let ActorResources { state_dir, coordinators, credential, artifacts, blobs, .. } =
                self.resources.clone();
            let own = Installer::new(&state_dir, blobs.clone());
            let installers = Installers { own, coordinators, credential, artifacts, blobs };
            self.delegate(
                permit.cover(installers.call(call.clone())),
                ctx,
                move |engine, result, _| {
                    if let Some(result) = result {
                        engine.take_installer_answer(&call, result);
                    }
                },
            );
        }
    }

    fn begin_backup(
        &mut self,
        work: BackupWork,
        may_create: bool,
    ) -> anyhow::Result<BoxFuture<'static, anyhow::Result<BackedUp>>> {
        let (repositories, credential) = (self.repositories()?, self.resources.credential.clone());
        Ok(match work {
            BackupWork::Impossible(why) => anyhow::bail!(why),
            BackupWork::OwnState(upkeep) => {
                Box::pin(backups::of_own_state(self.contents()?, repositories, upkeep, may_create))
            }
            BackupWork::OnNode(node, order) => Box::pin(async move {
                backups::of_slot(&node, *order, repositories, credential, may_create).await
            }),
        })
    }

    /// All that a backup of the coordinator holds, as of the last commit.
    pub(super) fn contents(&mut self) -> anyhow::Result<Contents> {
        Ok(Contents {
            state_dir: self.resources.state_dir.clone(),
            keys: self.resources.keys.files()?,
            records: self.store.snapshot()?,
            blobs: self.resources.blobs.clone(),
            artifacts: self.engine.fleet().artifacts_in_use(),
        })
    }

    fn send_to_provider(
        &self,
        group: GroupName,
        request: ProviderRequest,
        ctx: &mut Context<Self>,
    ) {
        let Some(provider) = self.providers.get(&group).cloned() else { return };
        self.delegate(
            async move { provider.run(request).await },
            ctx,
            move |engine, answer, now| engine.take_provider_answer(&group, answer, now),
        );
    }

    fn send_to_ca(&self, request: AcmeRequest, ctx: &mut Context<Self>) {
        let work = async move { (acme::run(&request).await, request) };
        self.delegate(work, ctx, |engine, (outcome, request), now| {
            engine.take_acme_outcome(&request, outcome, now)
        });
    }

    /// The work runs beside the Links, so that a long plan cannot make it time out. It never begins
    /// or goes on after the lease has ended.
    fn delegate<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
        ctx: &mut Context<Self>,
        take: impl FnOnce(&mut Engine, T, Now) + Send + 'static,
    ) {
        let (lease, fleet) = (self.resources.lease.clone(), ctx.address());
        self.link_thread.spawn(async move {
            let outcome = tokio::select! {
                biased;
                _ = lease.ended() => return,
                outcome = work => outcome,
            };
            fleet.do_send(RunWork::<()>(Box::new(move |actor, ctx| {
                let now = actor.now();
                take(&mut actor.engine, outcome, now);
                actor.queue_round(ctx);
                Ok(())
            })));
        });
    }

    fn set_alarm(&mut self, at: Option<Moment>, ctx: &mut Context<Self>) {
        if let Some(alarm) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        let now = self.now();
        self.alarm = at.map(|at| ctx.run_later(at - now.moment, Self::queue_round));
    }

    fn queue_round(&mut self, ctx: &mut Context<Self>) {
        if !std::mem::replace(&mut self.round_queued, true) {
            match self.engine.gathering_time() {
                Some(time) => drop(ctx.notify_later(Round, time)),
                None => ctx.notify(Round),
            }
        }
    }

    /// Of the artifacts and the memory that a commit has freed.
    fn queue_cleanup(&mut self, writes: &[Write], ctx: &mut Context<Self>) {
        if self.retention.note(writes) && !std::mem::replace(&mut self.sweep_queued, true) {
            ctx.run_later(SWEEP_DELAY, |actor, _| actor.sweep_artifacts());
        }
        if writes.len() >= LARGE_COMMIT {
            self.shrink_later(ctx);
        }
    }

    /// Not on hold: the store may not know all that is in use.
    fn sweep_artifacts(&mut self) {
        self.sweep_queued = false;
        if self.engine.refuse_on_hold().and(self.resources.lease.check()).is_ok() {
            self.retention.sweep(&self.engine.fleet().artifacts_in_use());
        }
    }

    fn shrink_later(&mut self, ctx: &mut Context<Self>) {
        let shrink = ctx.run_later(SHRINK_DELAY, |actor, ctx| {
            if actor.engine.is_in_wave() {
                actor.shrink_later(ctx);
            } else {
                heap::shrink();
            }
        });
        if let Some(earlier) = self.shrink.replace(shrink) {
            ctx.cancel_future(earlier);
        }
    }

    fn tidy(&mut self, ctx: &mut Context<Self>) {
        files::ballast::refill(&self.resources.state_dir);
        ctx.run_later(SWEEP_INTERVAL, |actor, ctx| {
            actor.sweep_artifacts();
            actor.tidy(ctx);
        });
    }
}

impl AsMut<Engine> for FleetActor {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Actor for FleetActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if let Some(interval) = transport::systemd::watchdog_interval() {
            ctx.run_interval(interval, |_, _| transport::systemd::alive());
        }
        // A failure is logged, shown in `status`, and tried again by the round's own alarm.
        let _ = self.round(ctx);
        ctx.run_later(LONGEST_WAIT_FOR_REPORTS, |actor, _| {
            actor.publisher.stop_awaiting_first_reports()
        });
        self.tidy(ctx);
    }
}

#[derive(Message)]
#[rtype("()")]
struct Round;

impl Handler<Round> for FleetActor {
    type Result = ();

    fn handle(&mut self, _: Round, ctx: &mut Context<Self>) {
        self.round_queued = false;
        let _ = self.round(ctx);
    }
}

impl Handler<FromLink> for FleetActor {
    type Result = ();

    fn handle(&mut self, FromLink(node, news): FromLink, ctx: &mut Context<Self>) {
        self.engine.handle(node, news, self.now());
        self.queue_round(ctx);
    }
}

pub(super) type Work<T> =
    Box<dyn FnOnce(&mut FleetActor, &mut Context<FleetActor>) -> Result<T, Problem> + Send>;

pub(super) struct RunWork<T>(pub Work<T>);

impl<T: 'static> Message for RunWork<T> {
    type Result = Result<T, Problem>;
}

impl<T: 'static> Handler<RunWork<T>> for FleetActor {
    type Result = Result<T, Problem>;

    fn handle(&mut self, RunWork(work): RunWork<T>, ctx: &mut Context<Self>) -> Self::Result {
        self.confirm_lead()?;
        work(self, ctx)
    }
}

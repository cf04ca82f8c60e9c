//! The Fleet actor: the shell that gives the engine a clock, a store and Links.
//!
//! It has a thread to itself, so a commit or a long plan delays no heartbeat. News that arrives
//! meanwhile is planned together in the next round.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use actix::prelude::*;
use anyhow::Context as _;
use engine::{Engine, News, Order, ProviderRequest};
use shared::api::access::Access;
use shared::api::recovery::HoldCause;
use shared::base::digest::Digest;
use shared::base::ids::{GroupName, NodeId, OperationId};
use shared::base::units::{Moment, Now};
use shared::wire::credentials::Revocations;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Write;
use state::records::{Key, MigrationStep, Record};
use tokio::sync::watch;

use crate::fleet_handle::FleetHandle;
use crate::lease::Ending;
use crate::link::{Equipment, Link, LinkOrder, LinkParts};
use crate::provider_link::ProviderLink;
use crate::retention::Retention;
use crate::station::Threads;
use crate::store::{Opened, Store};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// From the commit that frees an artifact, so that a run of deploys shares a sweep.
const SWEEP_DELAY: Duration = Duration::from_secs(1);
/// A commit of so many records leaves freed memory that is worth giving back.
const LARGE_COMMIT: usize = 1000;
/// From the last such commit, so that a large change is not slowed on its way.
const SHRINK_DELAY: Duration = Duration::from_secs(5);
/// From taking office. A node that has not answered by then holds up no more plans.
const LONGEST_ROLL_CALL: Duration = Duration::from_secs(3);

/// The committed access tokens, by the digests of their secrets.
pub(crate) type AccessBySecret = BTreeMap<Digest, Access>;

fn access_by_secret(engine: &Engine) -> AccessBySecret {
    engine.fleet().access_tokens().map(|token| (token.secret, token.access.clone())).collect()
}

pub struct FleetActor {
    pub(crate) engine: Engine,
    pub(crate) store: Box<dyn Store>,
    started: Instant,
    /// What the fleet's clock read then.
    resumed_at: Moment,
    providers: BTreeMap<GroupName, ProviderLink>,
    links: BTreeMap<NodeId, Addr<Link>>,
    link_arbiter: ArbiterHandle,
    pub(crate) equipment: Equipment,
    state_dir: PathBuf,
    retention: Retention,
    sweep_queued: bool,
    revocations: watch::Sender<Revocations>,
    commits: watch::Sender<()>,
    access: watch::Sender<AccessBySecret>,
    /// Dropped when it ends.
    roll_call: Option<watch::Sender<()>>,
    /// Dropping its sender ends a copy.
    transfers: BTreeMap<(OperationId, MigrationStep), tokio::sync::oneshot::Sender<()>>,
    round_queued: bool,
    alarm: Option<SpawnHandle>,
    shrink: Option<SpawnHandle>,
}

impl FleetActor {
    /// Commits the new epoch before anything else happens.
    pub fn launch(
        Opened { mut store, records, damage }: Opened,
        hold: Option<HoldCause>,
        state_dir: PathBuf,
        equipment: Equipment,
        providers: Vec<ProviderLink>,
        threads: &Threads,
    ) -> anyhow::Result<FleetHandle> {
        // Those that were saved from a damaged store are not in the new one yet.
        let salvaged = records.iter().filter(|_| damage.is_some());
        let mut writes: Vec<_> = salvaged.map(|it| (it.key(), Some(it.clone()))).collect();
        let engine = Engine::new(records, files::random::random_bits())
            .at_address(equipment.council.own().address.ip());
        let now = Now { moment: engine.fleet().counters().clock, wall: SystemTime::now().into() };
        let cause = damage.map(|why| HoldCause::Damaged { why }).or(hold);
        let engine = cause.into_iter().fold(engine, |engine, cause| engine.holding(cause, now));
        let mut engine = providers
            .iter()
            .fold(engine, |engine, link| engine.with_provider(link.group.clone(), link.kind));
        if !equipment.council.others().is_empty() {
            engine.note_election(&equipment.council.own().name, now);
        }
        writes.extend(engine.fleet().uncommitted());
        store.commit(&writes).context("cannot store a new epoch")?;
        if let Some(hold) = engine.fleet().hold() {
            tracing::warn!("holding, because {}; see `tidewall resume`", hold.cause);
        }
        let (revocations, known_revocations) = watch::channel(engine.fleet().revocations());
        let (commits, committed) = watch::channel(());
        let (access, known_access) = watch::channel(access_by_secret(&engine));
        let (roll_call, roll_call_end) = watch::channel(());
        let actor = Self {
            resumed_at: engine.fleet().counters().clock,
            providers: providers.into_iter().map(|link| (link.group.clone(), link)).collect(),
            retention: Retention::new(equipment.blobs.clone(), &engine.fleet().artifacts_in_use()),
            engine: engine.with_epoch_committed(),
            store,
            started: Instant::now(),
            links: BTreeMap::new(),
            link_arbiter: threads.links.handle(),
            equipment,
            state_dir,
            sweep_queued: false,
            revocations,
            commits,
            access,
            roll_call: Some(roll_call),
            transfers: BTreeMap::new(),
            round_queued: false,
            alarm: None,
            shrink: None,
        };
        let actor = Self::start_in_arbiter(&threads.fleet.handle(), |_| actor);
        Ok(FleetHandle::new(actor, committed, known_access, known_revocations, roll_call_end))
    }

    pub(crate) fn now(&self) -> Now {
        Now { moment: self.resumed_at + self.started.elapsed(), wall: SystemTime::now().into() }
    }

    pub(crate) fn round(&mut self, ctx: &mut Context<Self>) -> Result<(), Problem> {
        self.equipment.lease.check()?;
        self.engine.observe_coordinators(self.equipment.council.for_planner());
        let writes = self.engine.plan(self.now());
        let commit = self.commit(&writes);
        // Agents refuse a deposed leader's orders, but providers and CAs cannot tell.
        self.equipment.lease.check()?;
        if commit.is_ok()
            && let Some(successor) = self.engine.successor_of(&self.equipment.council.own().name)
        {
            self.equipment.lease.end(Ending::HandedTo(successor));
            return Ok(());
        }
        if self.retention.note(&writes) && !std::mem::replace(&mut self.sweep_queued, true) {
            ctx.run_later(SWEEP_DELAY, |actor, _| actor.sweep_artifacts());
        }
        if writes.len() >= LARGE_COMMIT {
            self.shrink_later(ctx);
        }
        for (node, mut order) in self.engine.act(commit.clone(), self.now()) {
            if let Order::PutReplicas(set) = &mut order {
                self.equipment.vault.fill(self.engine.fleet(), set);
            }
            let link = self.links.entry(node).or_insert_with(|| {
                let parts = LinkParts {
                    node,
                    equipment: self.equipment.clone(),
                    fleet: ctx.address().downgrade(),
                };
                Link::start_in_arbiter(&self.link_arbiter, |_| Link::new(parts))
            });
            let is_last = matches!(order, Order::Forget);
            link.do_send(LinkOrder(order));
            if is_last {
                self.links.remove(&node);
            }
        }
        self.roll_call.take_if(|_| self.engine.has_tried_every_node());
        self.tend_transfers(ctx);
        for (group, errand) in self.engine.provider_requests(self.now()) {
            self.send_to_provider(group, errand, ctx);
        }
        for errand in self.engine.acme_requests(self.now()) {
            self.send_to_ca(errand, ctx);
        }
        if let Some(alarm) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        let now = self.now();
        self.alarm =
            self.engine.wake_at().map(|at| ctx.run_later(at - now.moment, Self::queue_round));
        commit.map_err(|cause| {
            Problem::new(
                ProblemCode::Storage,
                format_args!("the coordinator cannot store the change: {cause}"),
            )
        })
    }

    fn tend_transfers(&mut self, ctx: &mut Context<Self>) {
        let wanted = self.engine.transfers();
        self.transfers.retain(|id, _| wanted.iter().any(|transfer| transfer.id == *id));
        for transfer in wanted {
            let std::collections::btree_map::Entry::Vacant(entry) =
                self.transfers.entry(transfer.id)
            else {
                continue;
            };
            let (keep, dropped) = tokio::sync::oneshot::channel();
            entry.insert(keep);
            let (id, copy) =
                (transfer.id, crate::transfer::run(transfer, self.equipment.credential.clone()));
            let copy = async move {
                tokio::select! {
                    result = copy => Some(result),
                    _ = dropped => None,
                }
            };
            self.delegate(copy, ctx, move |engine, result, _| {
                result.into_iter().for_each(|result| engine.take_transfer(id, result))
            });
        }
    }

    /// The work runs beside the Links, so that a long plan cannot make it time out. It never begins
    /// or goes on after the lease has ended.
    fn delegate<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
        ctx: &mut Context<Self>,
        take: impl FnOnce(&mut Engine, T, Now) + Send + 'static,
    ) {
        let (lease, fleet) = (self.equipment.lease.clone(), ctx.address());
        self.link_arbiter.spawn(async move {
            let outcome = tokio::select! {
                biased;
                _ = lease.ended() => return,
                outcome = work => outcome,
            };
            fleet.do_send(Request::<()>(Box::new(move |actor, ctx| {
                let now = actor.now();
                take(&mut actor.engine, outcome, now);
                actor.queue_round(ctx);
                Ok(())
            })));
        });
    }

    fn send_to_provider(&self, group: GroupName, errand: ProviderRequest, ctx: &mut Context<Self>) {
        let Some(link) = self.providers.get(&group).cloned() else { return };
        self.delegate(async move { link.run(errand).await }, ctx, move |engine, findings, now| {
            engine.take_findings(&group, findings, now)
        });
    }

    fn send_to_ca(&self, errand: planner::controllers::acme::AcmeRequest, ctx: &mut Context<Self>) {
        let call = async move { (crate::acme::run(&errand).await, errand) };
        self.delegate(call, ctx, |engine, (outcome, errand), now| {
            engine.take_acme_outcome(&errand, outcome, now)
        });
    }

    fn commit(&mut self, writes: &[Write]) -> Result<(), String> {
        if writes.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.store.commit(writes) {
            tracing::error!("cannot commit: {error:#}");
            return Err(error.to_string());
        }
        for (_, record) in writes {
            match record {
                Some(Record::Event(event)) => {
                    tracing::info!(operation = event.operation.map(|id| id.0), "{}", event.message)
                }
                Some(Record::Audit(entry)) => tracing::info!(
                    operation = entry.operation.map(|id| id.0),
                    who = entry.who,
                    "audit: {}",
                    entry.action
                ),
                _ => {}
            }
        }
        if writes.iter().any(|(key, _)| matches!(key, Key::AccessToken(_))) {
            self.access.send_replace(access_by_secret(&self.engine));
        }
        if writes.iter().any(|(key, _)| matches!(key, Key::Administrator(_))) {
            self.revocations.send_replace(self.engine.fleet().revocations());
        }
        self.commits.send_replace(());
        Ok(())
    }

    fn queue_round(&mut self, ctx: &mut Context<Self>) {
        if !std::mem::replace(&mut self.round_queued, true) {
            match self.engine.gathering_time() {
                Some(time) => drop(ctx.notify_later(Round, time)),
                None => ctx.notify(Round),
            }
        }
    }

    /// Not on hold: the store may not know all that is in use.
    fn sweep_artifacts(&mut self) {
        self.sweep_queued = false;
        if self.engine.refuse_on_hold().and(self.equipment.lease.check()).is_ok() {
            self.retention.sweep(&self.engine.fleet().artifacts_in_use());
        }
    }

    fn shrink_later(&mut self, ctx: &mut Context<Self>) {
        let shrink = ctx.run_later(SHRINK_DELAY, |actor, ctx| match actor.engine.is_in_wave() {
            true => actor.shrink_later(ctx),
            false => crate::heap::shrink(),
        });
        if let Some(earlier) = self.shrink.replace(shrink) {
            ctx.cancel_future(earlier);
        }
    }

    fn tidy(&mut self, ctx: &mut Context<Self>) {
        files::ballast::refill(&self.state_dir);
        ctx.run_later(SWEEP_INTERVAL, |actor, ctx| {
            actor.sweep_artifacts();
            actor.tidy(ctx);
        });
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
        ctx.run_later(LONGEST_ROLL_CALL, |actor, _| actor.roll_call = None);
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

#[derive(Message)]
#[rtype("()")]
pub struct FromLink(pub NodeId, pub News);

impl Handler<FromLink> for FleetActor {
    type Result = ();

    fn handle(&mut self, FromLink(node, news): FromLink, ctx: &mut Context<Self>) {
        self.engine.handle(node, news, self.now());
        self.queue_round(ctx);
    }
}

pub(crate) type Work<T> =
    Box<dyn FnOnce(&mut FleetActor, &mut Context<FleetActor>) -> Result<T, Problem> + Send>;

pub(crate) struct Request<T>(pub Work<T>);

impl<T: 'static> Message for Request<T> {
    type Result = Result<T, Problem>;
}

impl<T: 'static> Handler<Request<T>> for FleetActor {
    type Result = Result<T, Problem>;

    fn handle(&mut self, Request(work): Request<T>, ctx: &mut Context<Self>) -> Self::Result {
        self.equipment.lease.check()?;
        self.engine.observe_coordinators(self.equipment.council.for_planner());
        work(self, ctx)
    }
}

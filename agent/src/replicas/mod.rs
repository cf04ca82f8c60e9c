//! The Replicas actor: the shell that carries out the supervisor's effects.

mod grpc;
mod history;
mod launch;
mod listener;
mod probe;
mod run;
pub mod supervisor;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use actix::prelude::*;
use files::ballast;
use files::blobs::Spare;
use probe::Prober;
use run::{Run, trouble};
use shared::base::ids::{RebootId, ReplicaId};
use shared::base::units::{Moment, Timestamp};
use shared::spec::volume::VolumeId;
use shared::wire::replica::{Restart, WantedReplica, WantedSet};
use shared::wire::{Fence, Problem, ProblemCode};
use supervisor::{Effect, Event, LaunchNumber, Supervisor};
use tokio::sync::watch;

use crate::keeper::{Ending, Keepers, Kept};
use crate::layout::replica_dir;
use crate::node::firewall;
use crate::node::host_names::HostNames;
use crate::runtime::docker::image_volumes;
use crate::runtime::{self, Runtime};
use crate::storage::{log_archive, volumes};
use crate::wanted::{WantedSender, store_wanted_set, stored_wanted_set};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The artifacts that stay once no replica uses them, in case of a roll-back.
const SPARE_ARTIFACTS: Spare = Spare {
    age: Duration::from_secs(600),
    count: 8,
    size: shared::base::units::Size(8 << 30),
    grace: Duration::ZERO,
};

pub struct Replicas {
    supervisor: Supervisor,
    runs: BTreeMap<ReplicaId, Run>,
    runtime: Runtime,
    wanted: WantedSender,
    /// By when a coordinator should have asked for the state again.
    next_poll: watch::Receiver<tokio::time::Instant>,
    /// Those of the wanted set in force.
    purges: Vec<VolumeId>,
    is_log_sweep_due: bool,
    /// Only an installed host has one.
    firewall: Option<firewall::FirewallTable>,
    /// The same.
    host_names: Option<HostNames>,
    /// Those with host names that are no longer wanted, and may still run.
    stopping: Vec<WantedReplica>,
    prober: Prober,
    reboot_order: watch::Sender<Option<RebootId>>,
    started: Instant,
}

impl Replicas {
    /// Starts the actor with whatever the last agent left, and its stored wanted set.
    pub async fn adopt(
        runtime: Runtime,
        address: IpAddr,
        strays: BTreeMap<PathBuf, Kept>,
        wanted: WantedSender,
        next_poll: watch::Receiver<tokio::time::Instant>,
        reboot_order: watch::Sender<Option<RebootId>>,
    ) -> anyhow::Result<Addr<Self>> {
        let Runtime { state_dir: dir, cgroups, keepers, reporter, .. } = runtime.clone();
        let dir = dir.as_path();
        reporter.edit_host(|host| {
            host.unenforced = cgroups.unenforced();
            host.volumes_dir = Some(dir.join(volumes::VOLUMES_DIR).display().to_string());
        });
        let (supervisor, runs) = run::adopt_all(dir, strays).await?;
        let stored = stored_wanted_set(dir).unwrap_or_else(|error| {
            tracing::error!(
                "{error:#}; replicas are left as they are until the coordinator is heard"
            );
            None
        });
        runtime.report_image_volumes();
        let (prober, started) = (Prober::new(keepers)?, Instant::now());
        let mut actor = Self {
            supervisor,
            runs,
            runtime,
            wanted,
            next_poll,
            purges: Vec::new(),
            is_log_sweep_due: false,
            host_names: (keepers == Keepers::Units)
                .then(|| HostNames::new(reporter.clone(), address)),
            stopping: Vec::new(),
            firewall: (keepers == Keepers::Units).then(|| firewall::FirewallTable::new(reporter)),
            prober,
            reboot_order,
            started,
        };
        Ok(Self::create(|ctx| {
            for id in Vec::from_iter(actor.runs.keys().copied()) {
                actor.tell_firewall(id);
                actor.await_end(id, ctx);
            }
            actor.feed(Event::Blobs(actor.runtime.artifacts.blobs.list()), ctx);
            if let Some(set) = stored {
                actor.want(set, ctx);
            }
            actor.tidy(ctx);
            actor
        }))
    }

    fn want(&mut self, set: WantedSet, ctx: &mut Context<Self>) {
        // No `..`, so that a new key does not compile until something acts on it.
        let WantedSet {
            replicas,
            purge,
            moved_volumes,
            reboot,
            firewall,
            fence,
            // The supervisor reports those that are missing, and keeps the others.
            upcoming_artifacts: _,
            // `api::writes::put_replicas` has taken these, which count in manual mode too.
            revocations: _,
            ca_trust: _,
            // It is stored with the set, for `api::reads::recovery_snapshot`.
            recovery_snapshot: _,
            // The rest are for those that watch `self.wanted`. `Images::pull_as_wanted`:
            pulls: _,
            // `Mesh::run`:
            mesh: _,
            // `gauges::measure`:
            gauged: _,
            gauged_backends: _,
            // `ProxySlot`:
            local_proxy: _,
            // `Self::sweep_logs_soon`:
            kept_logs: _,
            // `transfer::source::send`:
            grants: _,
            // `transfer::standby`:
            standbys: _,
            dropped_standbys: _,
            // `transfer::backup`:
            backups: _,
        } = &set;
        self.label_leaving(replicas);
        volumes::arrange(&self.runtime.state_dir, moved_volumes);
        if let Some(table) = &mut self.firewall {
            table.follow(*fence, firewall.clone(), replicas);
        }
        self.follow_names(replicas);
        self.purges.clone_from(purge);
        self.runtime.reporter.edit_host(|host| host.purged.retain(|id| purge.contains(id)));
        if !self.purges.is_empty() {
            self.purge(ctx);
        }
        self.reboot_order.send_replace(*reboot);
        self.sweep_logs_soon(ctx);
        self.wanted.send_replace(Some(Arc::new(set.clone())));
        self.feed(Event::Wanted(set.into()), ctx);
    }

    /// That a replica runs, or no longer does.
    fn tell_firewall(&mut self, id: ReplicaId) {
        let Some(table) = &mut self.firewall else { return };
        let dir = replica_dir(&self.runtime.state_dir, id);
        if self.runs.contains_key(&id) {
            table.find(id, &dir);
        } else if !crate::keeper::runs_in(&dir) {
            table.forget(id);
        }
    }

    fn follow_names(&mut self, replicas: &[WantedReplica]) {
        let Some(table) = &mut self.host_names else { return };
        let before = self.wanted.borrow().clone();
        let named = before.iter().flat_map(|it| &it.replicas).filter(|it| !it.names.is_empty());
        self.stopping.extend(named.cloned());
        self.stopping.retain(|old| {
            self.runs.contains_key(&old.id) && replicas.iter().all(|it| it.id != old.id)
        });
        table.follow(replicas, &self.stopping);
    }

    /// Has the logs kept of the replicas that were wanted, and are not among `staying`.
    fn label_leaving(&self, staying: &[WantedReplica]) {
        let Some(before) = self.wanted.borrow().clone() else { return };
        let staying: BTreeSet<_> = staying.iter().map(|it| it.id).collect();
        for replica in &before.replicas {
            if replica.restart == Restart::Always && !staying.contains(&replica.id) {
                log_archive::label(&self.runtime.state_dir, replica);
            }
        }
    }

    /// A volume is reported as purged once its last file is gone.
    fn purge(&mut self, ctx: &mut Context<Self>) {
        let ((mut gone, problem), dir) = (
            volumes::discard(&self.runtime.state_dir, &self.purges),
            self.runtime.state_dir.clone(),
        );
        self.runtime.report_image_volumes();
        let emptied = tokio::task::spawn_blocking(move || volumes::empty_trash(&dir));
        ctx.spawn(emptied.into_actor(self).map(move |emptied, actor, _| {
            let failure = emptied.unwrap_or_else(|error| Err(error.into())).err();
            gone.retain(|id| failure.is_none() && actor.purges.contains(id));
            actor.runtime.reporter.edit_host(|host| {
                host.purged = gone;
                host.purge_problem = problem.or(failure.map(|error| format!("{error:#}")));
            });
        }));
    }

    fn feed(&mut self, event: Event, ctx: &mut Context<Self>) {
        if let Event::Ended { id, trouble: Some(trouble) } = &event {
            tracing::info!("replica {id} {}", trouble.cause);
        }
        let is_overdue = *self.next_poll.borrow() < tokio::time::Instant::now();
        let now = Moment(self.started.elapsed());
        self.supervisor.set_alone(is_overdue || self.runtime.reporter.is_manual(), now);
        for effect in self.supervisor.handle(event, now) {
            self.perform(effect, ctx);
        }
        self.runtime.reporter.set_workloads(self.supervisor.report());
    }

    fn later(&self, event: impl Future<Output = Event> + 'static, ctx: &mut Context<Self>) {
        ctx.spawn(event.into_actor(self).map(|event, actor, ctx| actor.feed(event, ctx)));
    }

    fn perform(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Launch(replica) => self.launch(replica, ctx),
            Effect::Probe { replica, attempt, after } => self.probe(replica, attempt, after, ctx),
            Effect::Terminate(id) => {
                if let Some(run) = self.runs.get(&id) {
                    run.kept.terminate();
                }
            }
            Effect::Rest { id, attempt, time } => {
                ctx.run_later(time, move |actor, ctx| {
                    actor.feed(Event::Rested { id, attempt }, ctx)
                });
            }
            Effect::Remember(id, history) => {
                history::save_or_warn(&replica_dir(&self.runtime.state_dir, id), &history)
            }
            Effect::Remove(id) => self.remove(id, ctx),
        }
    }

    fn remove(&mut self, id: ReplicaId, ctx: &mut Context<Self>) {
        if let Err(error) = log_archive::add(&self.runtime.state_dir, id) {
            tracing::warn!("cannot keep the log of {id}: {error}");
        }
        self.sweep_logs_soon(ctx);
        let dir = replica_dir(&self.runtime.state_dir, id);
        let collection = self.collect_image_volumes();
        let removal = async move {
            runtime::remove(dir).await;
            actix::spawn(collection);
            Event::Removed { id }
        };
        self.later(removal, ctx);
    }

    /// Those of the replicas that are neither wanted nor here by the time that it runs.
    fn collect_image_volumes(&self) -> impl Future<Output = ()> + use<> {
        let (runtime, wanted) = (self.runtime.clone(), self.wanted.subscribe());
        async move {
            let is_gone = |id| {
                let lacks_it = |set: &Arc<WantedSet>| set.replicas.iter().all(|it| it.id != id);
                let is_unwanted = wanted.borrow().as_ref().is_some_and(lacks_it);
                is_unwanted && !replica_dir(&runtime.state_dir, id).exists()
            };
            runtime.collect_image_volumes(is_gone).await;
        }
    }

    fn launch(&mut self, replica: Arc<WantedReplica>, ctx: &mut Context<Self>) {
        let (id, dir) = (replica.id, replica_dir(&self.runtime.state_dir, replica.id));
        ballast::make_room(&self.runtime.state_dir);
        log_archive::forget(&self.runtime.state_dir, id);
        let (runtime, wanted) = (self.runtime.clone(), self.wanted.subscribe());
        // Log lines are stamped to the millisecond, rounded down.
        let since = Timestamp::from(SystemTime::now() - Duration::from_millis(1));
        let actor = ctx.address();
        let admit = async move |caller| actor.send(Admit(id, caller)).await?;
        let launch = async move {
            launch::launch(replica, &dir, runtime, wanted, admit)
                .await
                .map_err(|end| trouble(end, &dir, since))
        };
        ctx.spawn(launch.into_actor(self).map(move |launched, actor, ctx| match launched {
            Ok(kept) => {
                let pid = kept.pid;
                actor.runs.insert(id, Run::new(kept, since));
                actor.tell_firewall(id);
                actor.await_end(id, ctx);
                actor.feed(Event::Launched { id, pid }, ctx);
            }
            Err(trouble) => {
                actor.tell_firewall(id);
                // Its artifact may have turned out to be gone, or damaged.
                actor.feed(Event::Blobs(actor.runtime.artifacts.blobs.list()), ctx);
                actor.feed(Event::Ended { id, trouble }, ctx);
            }
        }));
    }

    fn await_end(&self, id: ReplicaId, ctx: &mut Context<Self>) {
        let Some(Run { kept, since, .. }) = self.runs.get(&id) else { return };
        let (kept, since, dir) = (kept.clone(), *since, replica_dir(&self.runtime.state_dir, id));
        let end = async move {
            kept.ended().await;
            let ending = runtime::collect(&dir).await;
            (ending == Ending::Killed, trouble(ending, &dir, since))
        };
        ctx.spawn(end.into_actor(self).map(move |(was_killed, trouble), actor, ctx| {
            if was_killed {
                tracing::warn!("replica {id} was killed, because it outlasted its `stop_grace`");
                actor.feed(Event::Killed { id }, ctx);
            }
            actor.runs.remove(&id);
            actor.tell_firewall(id);
            actor.feed(Event::Ended { id, trouble }, ctx);
        }));
    }

    fn probe(
        &self,
        replica: Arc<WantedReplica>,
        attempt: LaunchNumber,
        after: Duration,
        ctx: &mut Context<Self>,
    ) {
        let (id, prober, dir) =
            (replica.id, self.prober.clone(), replica_dir(&self.runtime.state_dir, replica.id));
        let run = self.runs.get(&id).cloned();
        let probe = async move {
            crate::timer::sleep(after).await;
            let result = run::check(&prober, &replica, &dir, run).await;
            Event::Probed { id, attempt, result }
        };
        self.later(probe, ctx);
    }

    fn sweep_artifacts(&mut self, ctx: &mut Context<Self>) {
        if self.supervisor.fence().is_some() {
            let mut in_use = self.supervisor.artifacts_in_use();
            for digest in &in_use {
                self.runtime.artifacts.blobs.touch(*digest);
            }
            in_use.extend(self.runtime.images.kept_layers());
            self.runtime.artifacts.blobs.sweep(&in_use, SPARE_ARTIFACTS);
        }
        self.feed(Event::Blobs(self.runtime.artifacts.blobs.list()), ctx);
    }

    /// Replicas that go together share a sweep.
    fn sweep_logs_soon(&mut self, ctx: &mut Context<Self>) {
        if !std::mem::replace(&mut self.is_log_sweep_due, true) {
            ctx.run_later(log_archive::LINGER, |actor, ctx| {
                actor.is_log_sweep_due = false;
                let wanted = actor.wanted.borrow().clone();
                if wanted.is_some_and(|wanted| {
                    log_archive::sweep(&actor.runtime.state_dir, &wanted.kept_logs)
                }) {
                    actor.sweep_logs_soon(ctx);
                }
            });
        }
    }

    fn tidy(&mut self, ctx: &mut Context<Self>) {
        self.sweep_logs_soon(ctx);
        self.sweep_artifacts(ctx);
        ballast::refill(&self.runtime.state_dir);
        // For what failed while Docker was down.
        let running = self.runs.keys().map(|id| replica_dir(&self.runtime.state_dir, *id));
        let (running, collection) = (Vec::from_iter(running), self.collect_image_volumes());
        let runtime = self.runtime.clone();
        actix::spawn(async move {
            if let Ok(docker) = runtime.images.docker() {
                // Most hosts without Docker never had it.
                let _ = runtime.holders.sweep(&docker).await;
            }
            for dir in running {
                image_volumes::pin_or_warn(&dir).await;
            }
            collection.await;
        });
        if self.runtime.reporter.current().host.purge_problem.is_some() {
            self.purge(ctx);
        }
        ctx.run_later(SWEEP_INTERVAL, Self::tidy);
    }
}

impl Actor for Replicas {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if self.firewall.is_some() {
            ctx.run_interval(firewall::CHECK_INTERVAL, |actor, _| {
                if let Some(table) = &mut actor.firewall {
                    table.repair();
                }
                if let Some(table) = &actor.host_names {
                    table.repair();
                }
            });
        }
        if let Some(interval) = transport::systemd::watchdog_interval() {
            ctx.run_interval(interval, |_, _| transport::systemd::alive());
        }
    }
}

#[derive(Message)]
#[rtype("Result<(), Problem>")]
pub struct Want(pub WantedSet);

impl Handler<Want> for Replicas {
    type Result = Result<(), Problem>;

    /// The set is on disk before it is acted on, so that a reboot brings back exactly these.
    fn handle(&mut self, Want(set): Want, ctx: &mut Context<Self>) -> Self::Result {
        set.fence.admit(self.supervisor.fence())?;
        let stored = store_wanted_set(&self.runtime.state_dir, &set);
        stored.map_err(|error| Problem::new(ProblemCode::Storage, error))?;
        self.want(set, ctx);
        Ok(())
    }
}

/// The proxy is about to listen on these ports, for calls.
#[derive(Message)]
#[rtype("()")]
pub struct Guard {
    pub fence: Fence,
    pub ports: Vec<u16>,
}

impl Handler<Guard> for Replicas {
    type Result = ();

    fn handle(&mut self, Guard { fence, ports }: Guard, _: &mut Context<Self>) {
        if let Some(table) = &mut self.firewall {
            table.guard(fence, ports);
        }
    }
}

/// A replica is about to start. It may once the firewall knows it.
#[derive(Message)]
#[rtype("anyhow::Result<()>")]
struct Admit(ReplicaId, firewall::Caller);

impl Handler<Admit> for Replicas {
    type Result = anyhow::Result<()>;

    fn handle(&mut self, Admit(id, caller): Admit, _: &mut Context<Self>) -> Self::Result {
        self.firewall.as_mut().map_or(Ok(()), |table| table.admit(id, caller))
    }
}

#[derive(Message)]
#[rtype("()")]
pub struct BlobStored;

impl Handler<BlobStored> for Replicas {
    type Result = ();

    fn handle(&mut self, _: BlobStored, ctx: &mut Context<Self>) {
        self.sweep_artifacts(ctx);
    }
}

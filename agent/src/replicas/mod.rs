//! The Replicas actor: the shell that carries out the supervisor's effects.

mod grpc;
mod launch;
mod listener;
mod probe;
pub mod supervisor;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use actix::prelude::*;
use files::ballast;
use files::blobs::Spare;
use files::disk::{self, Survives};
pub use launch::Facilities;
use probe::Prober;
use shared::base::ids::{RebootId, ReplicaId};
use shared::base::units::{Moment, Timestamp};
use shared::spec::volume::VolumeId;
use shared::wire::replica::{Cause, Restart, Trouble, WantedReplica, WantedSet};
use shared::wire::{Problem, ProblemCode};
use supervisor::{Attempt, Effect, Event, History, Supervisor};
use tokio::sync::watch;

use crate::keeper::{self, Ending, Kept, log};
use crate::logs::archive;
use crate::{firewall, volumes};

const WANTED_FILE: &str = "wanted.json";
const HISTORY_FILE: &str = "history.json";
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The artifacts that stay once no replica uses them, in case of a roll-back.
const SPARE_ARTIFACTS: Spare = Spare {
    age: Duration::from_secs(600),
    count: 8,
    size: shared::base::units::Size(8 << 30),
    grace: Duration::ZERO,
};

pub fn stored_wanted_set(state_dir: &Path) -> anyhow::Result<Option<WantedSet>> {
    disk::load(&state_dir.join(WANTED_FILE))
}

pub fn replica_dir(state_dir: &Path, id: ReplicaId) -> PathBuf {
    state_dir.join(crate::REPLICAS_DIR).join(id.to_string())
}

/// A replica's process, and since when its output counts as this run's.
#[derive(Clone)]
struct Run {
    kept: Kept,
    since: Timestamp,
    /// The last of its own that was seen on its port.
    socket: Rc<RefCell<Option<listener::Held>>>,
    may_lend_port: bool,
}

impl Run {
    fn new(kept: Kept, since: Timestamp) -> Self {
        Self { kept, since, socket: Rc::default(), may_lend_port: false }
    }
}

/// A stranger on a replica's port may pass its checks, or get its requests as a last resort. Docker
/// holds a container's port from the start.
async fn check_owner(replica: &WantedReplica, run: Run) -> Result<(), Cause> {
    let Some(address) =
        replica.listen.filter(|_| replica.container.is_none() && !run.may_lend_port)
    else {
        return Ok(());
    };
    if run.socket.borrow().as_ref().is_some_and(listener::Held::still_is) {
        return Ok(());
    }
    let kept = run.kept;
    match tokio::task::spawn_blocking(move || listener::owner(address, &kept)).await {
        Ok(listener::Owner::Replica(held)) => *run.socket.borrow_mut() = Some(held),
        Ok(listener::Owner::Stranger) => return Err(Cause::PortTaken { port: address.port() }),
        Ok(listener::Owner::Unknown) | Err(_) => {}
    }
    Ok(())
}

pub struct Replicas {
    supervisor: Supervisor,
    runs: BTreeMap<ReplicaId, Run>,
    facilities: Facilities,
    /// Those of the wanted set in force.
    purges: Vec<VolumeId>,
    is_log_sweep_due: bool,
    /// Only an installed host has one.
    firewall: Option<firewall::Table>,
    prober: Prober,
    reboot_order: watch::Sender<Option<RebootId>>,
    started: Instant,
}

fn trouble(ending: Ending, dir: &Path, since: Timestamp) -> Option<Trouble> {
    match ending {
        Ending::Stopped | Ending::Killed => None,
        Ending::Failed(cause) => Some(Trouble { cause, output: log::last_output(dir, since) }),
    }
}

fn remember(dir: &Path, history: &History) {
    let survives = if history.spent { Survives::PowerLoss } else { Survives::Crash };
    if let Err(error) = disk::save(&dir.join(HISTORY_FILE), history, survives) {
        tracing::warn!("{error:#}");
    }
}

async fn hold_image_volumes(dir: &Path) {
    if let Err(error) = crate::docker::image_volumes::hold(dir).await {
        tracing::warn!("cannot look for volumes of the container in {}: {error:#}", dir.display());
    }
}

impl Replicas {
    /// Starts the actor with whatever the last agent left, and its stored wanted set.
    pub async fn adopt(
        facilities: Facilities,
        reboot_order: watch::Sender<Option<RebootId>>,
    ) -> anyhow::Result<Addr<Self>> {
        let Facilities { state_dir: dir, cgroups, keepers, reporter, .. } = facilities.clone();
        let dir = dir.as_path();
        reporter.edit_host(|host| {
            host.unenforced = cgroups.unenforced();
            host.volumes_dir = Some(dir.join(volumes::VOLUMES_DIR).display().to_string());
        });
        let (mut supervisor, mut runs) = (Supervisor::default(), BTreeMap::new());
        disk::create_private_dir(&dir.join(crate::REPLICAS_DIR))?;
        let mut strays = keeper::strays(&dir.join(crate::REPLICAS_DIR))?;
        for entry in fs::read_dir(dir.join(crate::REPLICAS_DIR))?.flatten() {
            let Ok(id) = entry.file_name().to_string_lossy().parse() else { continue };
            let dir = entry.path();
            let history = disk::load(&dir.join(HISTORY_FILE)).ok().flatten().unwrap_or_default();
            hold_image_volumes(&dir).await;
            let since = Timestamp::default();
            let stray = strays.remove(&dir).inspect(|kept| {
                tracing::warn!(
                    "replica {id} has lost its folder, so it is stopped and started afresh"
                );
                kept.terminate();
            });
            match Kept::find(&dir).await.or(stray) {
                Some(kept) => {
                    let may_lend_port =
                        supervisor.adopt(id, history, Some(kept.pid), None).may_lend_port;
                    runs.insert(id, Run { may_lend_port, ..Run::new(kept, since) });
                }
                None => {
                    let ending = keeper::collect(&dir).await;
                    if ending == Ending::Killed {
                        supervisor.handle(Event::Killed { id }, Moment::default());
                    }
                    let history = supervisor.adopt(id, history, None, trouble(ending, &dir, since));
                    remember(&dir, history);
                }
            }
        }
        let wanted = stored_wanted_set(dir).unwrap_or_else(|error| {
            tracing::error!(
                "{error:#}; replicas are left as they are until the coordinator is heard"
            );
            None
        });
        facilities.report_image_volumes();
        let (prober, started) = (Prober::new(keepers)?, Instant::now());
        let mut actor = Self {
            supervisor,
            runs,
            facilities,
            purges: Vec::new(),
            is_log_sweep_due: false,
            firewall: (keepers == keeper::Keepers::Units).then(|| firewall::Table::new(reporter)),
            prober,
            reboot_order,
            started,
        };
        Ok(Self::create(|ctx| {
            for id in actor.runs.keys() {
                actor.await_end(*id, ctx);
            }
            actor.feed(Event::Blobs(actor.facilities.blobs.list()), ctx);
            if let Some(wanted) = wanted {
                actor.want(wanted, ctx);
            }
            actor.tidy(ctx);
            actor
        }))
    }

    fn want(&mut self, set: WantedSet, ctx: &mut Context<Self>) {
        let (dir, ids) = (
            &self.facilities.state_dir,
            set.replicas.iter().map(|it| it.id).collect::<BTreeSet<_>>(),
        );
        let before = self.facilities.wanted.borrow().clone();
        let leaving = before.iter().flat_map(|it| &it.replicas).filter(|it| !ids.contains(&it.id));
        leaving.filter(|it| it.restart == Restart::Always).for_each(|it| archive::label(dir, it));
        volumes::arrange(dir, &set.moved_volumes);
        self.firewall.iter_mut().for_each(|table| table.follow(&set));
        self.purges.clone_from(&set.purge);
        self.facilities.reporter.edit_host(|host| host.purged.retain(|id| set.purge.contains(id)));
        if !self.purges.is_empty() {
            self.purge(ctx);
        }
        self.reboot_order.send_replace(set.reboot);
        self.sweep_logs_soon(ctx);
        self.facilities.wanted.send_replace(Some(Arc::new(set.clone())));
        self.feed(Event::Wanted(set.into()), ctx);
    }

    /// A volume is reported as purged once its last file is gone.
    fn purge(&mut self, ctx: &mut Context<Self>) {
        let ((mut gone, problem), dir) = (
            volumes::discard(&self.facilities.state_dir, &self.purges),
            self.facilities.state_dir.clone(),
        );
        self.facilities.report_image_volumes();
        let emptied = tokio::task::spawn_blocking(move || volumes::empty_trash(&dir));
        ctx.spawn(emptied.into_actor(self).map(move |emptied, actor, _| {
            let failure = emptied.unwrap_or_else(|error| Err(error.into())).err();
            gone.retain(|id| failure.is_none() && actor.purges.contains(id));
            actor.facilities.reporter.edit_host(|host| {
                host.purged = gone;
                host.purge_problem = problem.or(failure.map(|error| format!("{error:#}")));
            });
        }));
    }

    fn feed(&mut self, event: Event, ctx: &mut Context<Self>) {
        if let Event::Ended { id, trouble: Some(trouble) } = &event {
            tracing::info!("replica {id} {}", trouble.cause);
        }
        let is_overdue = *self.facilities.next_call.borrow() < tokio::time::Instant::now();
        let now = Moment(self.started.elapsed());
        self.supervisor.set_alone(is_overdue || self.facilities.reporter.is_manual(), now);
        for effect in self.supervisor.handle(event, now) {
            self.perform(effect, ctx);
        }
        self.facilities.reporter.set_workloads(self.supervisor.report());
    }

    fn later(&self, event: impl Future<Output = Event> + 'static, ctx: &mut Context<Self>) {
        ctx.spawn(event.into_actor(self).map(|event, actor, ctx| actor.feed(event, ctx)));
    }

    fn perform(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Launch(replica) => self.launch(replica, ctx),
            Effect::Probe { replica, attempt, after } => self.probe(replica, attempt, after, ctx),
            Effect::Terminate(id) => self.runs.get(&id).iter().for_each(|run| run.kept.terminate()),
            Effect::Rest { id, attempt, time } => {
                ctx.run_later(time, move |actor, ctx| {
                    actor.feed(Event::Rested { id, attempt }, ctx)
                });
            }
            Effect::Remember(id, history) => {
                remember(&replica_dir(&self.facilities.state_dir, id), &history)
            }
            Effect::Remove(id) => {
                if let Err(error) = archive::add(&self.facilities.state_dir, id) {
                    tracing::warn!("cannot keep the log of {id}: {error}");
                }
                self.sweep_logs_soon(ctx);
                let dir = replica_dir(&self.facilities.state_dir, id);
                let facilities = self.facilities.clone();
                let removal = async move {
                    // One that was created and never started has had no keeper to end.
                    crate::docker::container::reap(&dir).await;
                    let _ = tokio::task::spawn_blocking(move || launch::remove(&dir)).await;
                    actix::spawn(async move { facilities.collect_image_volumes().await });
                    Event::Removed { id }
                };
                self.later(removal, ctx);
            }
        }
    }

    fn launch(&mut self, replica: Arc<WantedReplica>, ctx: &mut Context<Self>) {
        let (id, dir) = (replica.id, replica_dir(&self.facilities.state_dir, replica.id));
        ballast::make_room(&self.facilities.state_dir);
        archive::forget(&self.facilities.state_dir, id);
        let facilities = self.facilities.clone();
        // Log lines are stamped to the millisecond, rounded down.
        let since = Timestamp::from(SystemTime::now() - Duration::from_millis(1));
        let launch = async move {
            launch::launch(replica, &dir, facilities).await.map_err(|end| trouble(end, &dir, since))
        };
        ctx.spawn(launch.into_actor(self).map(move |launched, actor, ctx| match launched {
            Ok(kept) => {
                let pid = kept.pid;
                actor.runs.insert(id, Run::new(kept, since));
                actor.await_end(id, ctx);
                actor.feed(Event::Launched { id, pid }, ctx);
            }
            Err(trouble) => {
                // Its artifact may have turned out to be gone, or damaged.
                actor.feed(Event::Blobs(actor.facilities.blobs.list()), ctx);
                actor.feed(Event::Ended { id, trouble }, ctx);
            }
        }));
    }

    fn await_end(&self, id: ReplicaId, ctx: &mut Context<Self>) {
        let Some(Run { kept, since, .. }) = self.runs.get(&id) else { return };
        let (kept, since, dir) =
            (kept.clone(), *since, replica_dir(&self.facilities.state_dir, id));
        let end = async move {
            kept.ended().await;
            let ending = keeper::collect(&dir).await;
            (ending == Ending::Killed, trouble(ending, &dir, since))
        };
        ctx.spawn(end.into_actor(self).map(move |(was_killed, trouble), actor, ctx| {
            if was_killed {
                tracing::warn!("replica {id} was killed, because it outlasted its `stop_grace`");
                actor.feed(Event::Killed { id }, ctx);
            }
            actor.runs.remove(&id);
            actor.feed(Event::Ended { id, trouble }, ctx);
        }));
    }

    fn probe(
        &self,
        replica: Arc<WantedReplica>,
        attempt: Attempt,
        after: Duration,
        ctx: &mut Context<Self>,
    ) {
        let (id, prober, dir) =
            (replica.id, self.prober.clone(), replica_dir(&self.facilities.state_dir, replica.id));
        let run = self.runs.get(&id).cloned();
        let since = run.as_ref().map(|run| run.since).unwrap_or_default();
        let probe = async move {
            crate::timer::sleep(after).await;
            let answer = prober
                .probe(&replica, &dir)
                .await
                .map_err(|message| Cause::CheckFailed { message });
            let result = match run.filter(|run| answer.is_ok() || run.socket.borrow().is_some()) {
                Some(run) => check_owner(&replica, run).await.and(answer),
                None => answer,
            };
            let result =
                result.map_err(|cause| Trouble { cause, output: log::last_output(&dir, since) });
            Event::Probed { id, attempt, result }
        };
        self.later(probe, ctx);
    }

    fn sweep_artifacts(&mut self, ctx: &mut Context<Self>) {
        if self.supervisor.fence().is_some() {
            let in_use = self.supervisor.artifacts_in_use();
            for digest in &in_use {
                self.facilities.blobs.touch(*digest);
            }
            self.facilities.blobs.sweep(&in_use, SPARE_ARTIFACTS);
        }
        self.feed(Event::Blobs(self.facilities.blobs.list()), ctx);
    }

    /// Replicas that go together share a sweep.
    fn sweep_logs_soon(&mut self, ctx: &mut Context<Self>) {
        if !std::mem::replace(&mut self.is_log_sweep_due, true) {
            ctx.run_later(archive::LINGER, |actor, ctx| {
                actor.is_log_sweep_due = false;
                let wanted = actor.facilities.wanted.borrow().clone();
                if wanted.is_some_and(|wanted| {
                    archive::sweep(&actor.facilities.state_dir, &wanted.kept_logs)
                }) {
                    actor.sweep_logs_soon(ctx);
                }
            });
        }
    }

    fn tidy(&mut self, ctx: &mut Context<Self>) {
        self.sweep_logs_soon(ctx);
        self.sweep_artifacts(ctx);
        ballast::refill(&self.facilities.state_dir);
        // For what failed while Docker was down.
        let (facilities, running) =
            (self.facilities.clone(), Vec::from_iter(self.runs.keys().copied()));
        actix::spawn(async move {
            for id in running {
                hold_image_volumes(&replica_dir(&facilities.state_dir, id)).await;
            }
            facilities.collect_image_volumes().await;
        });
        if self.facilities.reporter.current().host.purge_problem.is_some() {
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
                actor.firewall.iter().for_each(firewall::Table::mend)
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
        ballast::make_room(&self.facilities.state_dir);
        let stored =
            disk::save(&self.facilities.state_dir.join(WANTED_FILE), &set, Survives::PowerLoss);
        stored.map_err(|error| Problem::new(ProblemCode::Storage, error))?;
        self.want(set, ctx);
        Ok(())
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

//! HAProxy's master process, under its keeper: starting it, finding it, and reaching its worker.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use files::disk;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use shared::base::backoff::Backoff;
use shared::base::units::{Period, Timestamp};
use shared::wire::proxy::WorkerId;

use super::binary::{self, Haproxy};
use super::master;
use super::session::{REPLY_TIMEOUT, Session, Sockets, is_timeout};
use crate::keeper::{self, Ending, Keepers, Kept, Launch, Unit};
use crate::layout::master_dir;

const WORKERS_GROUP: &str = "tidewall-haproxy";
/// Comes with the unit, as does the user that it names. The master stays root, to bind and to read.
const UNPRIVILEGED_WORKERS: &str = "/usr/share/tidewall/haproxy-user.cfg";
const START_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));
/// A reload by someone else leaves the sockets unanswered for a moment.
const CONTACT_ATTEMPTS: u32 = 20;

pub struct MasterProcess {
    /// The proxy's folder.
    dir: PathBuf,
    haproxy: Haproxy,
    keepers: Keepers,
    sockets: Sockets,
    kept: Option<Kept>,
    next_start: Instant,
    start_backoff: Backoff,
}

pub enum MasterContact {
    Worker(Session),
    NotRunning,
    /// It ran until now.
    Ended(Ending),
}

/// An old worker connects to sockets in this folder, and whoever can do so can claim any address.
/// So it is open to HAProxy's own group, and to no service.
fn let_workers_through(dir: &Path) -> anyhow::Result<()> {
    let group = nix::unistd::Group::from_name(WORKERS_GROUP)?
        .with_context(|| format!("the host has no group {WORKERS_GROUP}"))?;
    keeper::accounts::open_to_group(dir, group.gid.as_raw())
}

/// One whose keeper has lost its lock serves on. If its socket is gone too it cannot be driven, and is stopped.
async fn find_master(dir: &Path, stray: Option<Kept>) -> Option<Kept> {
    let Some(stray) = stray else {
        return Kept::find(&master_dir(dir)).await;
    };
    if dir.join(master::MASTER_SOCKET).exists() {
        return Some(stray);
    }
    tracing::warn!("HAProxy has lost its folder, so it is stopped and started afresh");
    stray.terminate();
    stray.ended().await;
    None
}

impl MasterProcess {
    /// Takes over the one that runs, if any. `stray` is what [`keeper::strays`] has found of it.
    pub async fn open(
        dir: &Path,
        haproxy: Haproxy,
        keepers: Keepers,
        stray: Option<Kept>,
    ) -> anyhow::Result<Self> {
        disk::create_private_dir(&master_dir(dir))?;
        if keepers == Keepers::Units {
            let_workers_through(dir)?;
        }
        Ok(Self {
            dir: dir.to_owned(),
            haproxy,
            keepers,
            sockets: Sockets::new(dir)?,
            kept: find_master(dir, stray).await,
            next_start: Instant::now(),
            start_backoff: START_BACKOFF,
        })
    }

    /// `None` while it is not running.
    pub fn kept(&self) -> Option<&Kept> {
        self.kept.as_ref()
    }

    pub fn pid(&self) -> Option<u32> {
        self.kept.as_ref().map(|kept| kept.pid)
    }

    pub fn haproxy(&self) -> &Haproxy {
        &self.haproxy
    }

    pub fn sockets(&self) -> &Sockets {
        &self.sockets
    }

    pub fn next_start(&self) -> Instant {
        self.next_start
    }

    /// For each attempt to start it, whatever comes of that.
    pub fn put_off_next_start(&mut self) {
        self.next_start = Instant::now() + self.start_backoff.next_pause();
    }

    pub fn note_stable(&mut self) {
        self.start_backoff.reset();
    }

    pub async fn start(&mut self) -> anyhow::Result<()> {
        let unit = self.keepers.unit(Unit::Haproxy);
        let launch = Launch {
            volumes: Vec::new(),
            command: self.haproxy.command(unit.map(|_| UNPRIVILEGED_WORKERS)),
            env: Default::default(),
            folder: self.dir.clone(),
            stop_grace: Period::seconds(1),
            stop_signal: None,
            confinement: Default::default(),
            hidden: Vec::new(),
            runs_once: false,
            account: None,
            unit,
        };

        self.kept = keeper::start(&master_dir(&self.dir), &launch).await?;
        Ok(())
    }

    pub async fn stop(&mut self) {
        if let Some(kept) = self.kept.take() {
            kept.terminate();
            kept.ended().await;
            keeper::collect(&master_dir(&self.dir)).await;
        }
    }

    pub async fn contact(&mut self) -> anyhow::Result<MasterContact> {
        let Some(kept) = self.kept.clone() else { return Ok(MasterContact::NotRunning) };
        let mut attempts = 0;
        loop {
            let session = tokio::select! {
                biased;
                () = kept.ended() => break,
                session = Session::open(&self.sockets) => session,
            };
            attempts += 1;
            match session {
                Ok(session) => return Ok(MasterContact::Worker(session)),
                Err(error) if attempts == CONTACT_ATTEMPTS || is_timeout(&error) => {
                    return Err(error);
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
        let ending = keeper::collect(&master_dir(&self.dir)).await;
        self.kept = None;
        Ok(MasterContact::Ended(ending))
    }

    /// A reload can end the master, as one that fails to bind does on 2.8.0. Nothing serves until it is started again.
    pub async fn reload(&self) -> anyhow::Result<()> {
        let Some(kept) = &self.kept else { bail!("HAProxy is not running") };
        tokio::select! {
            reloaded = master::reload(&self.sockets) => reloaded,
            () = kept.ended() => bail!("the reload failed, and HAProxy exited"),
        }
    }

    pub async fn await_worker(&self, other_than: Option<&WorkerId>) -> anyhow::Result<Session> {
        let Some(kept) = &self.kept else { bail!("HAProxy did not start") };
        let deadline = Instant::now() + master::RELOAD_TIMEOUT;
        while Instant::now() < deadline {
            let session = tokio::select! {
                session = Session::open(&self.sockets) => session,
                () = kept.ended() => bail!("HAProxy exited"),
            };
            if let Some(session) = session.ok().filter(|it| Some(&it.worker) != other_than) {
                return Ok(session);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        bail!("no new HAProxy worker answered")
    }

    /// HAProxy 2.6 tells why it failed only in its log.
    pub fn with_alerts(&self, error: anyhow::Error, since: Timestamp) -> anyhow::Error {
        let output = keeper::log::last_output(&master_dir(&self.dir), since);
        anyhow!("{error:#}; {}", binary::alerts(output.iter().map(String::as_str)))
    }

    /// Wakes the master or one of its workers, if a signal has stopped it. Returns whether one had.
    pub fn wake(&self, pid: u32) -> bool {
        self.pid().is_some_and(|master| keeper::is_suspended(pid, master))
            && kill(Pid::from_raw(pid as i32), Signal::SIGCONT).is_ok()
    }

    /// Whether this is the newest worker, and has been told to finish.
    pub async fn is_left_stopping(&self, worker: u32) -> anyhow::Result<bool> {
        if master::Processes::list(&self.sockets).await?.workers.first() != Some(&worker) {
            return Ok(false);
        }
        let info =
            master::ask(&self.sockets, &format!("@!{worker} show info"), REPLY_TIMEOUT).await?;
        Ok(info.lines().any(|line| line == "Stopping: 1"))
    }
}

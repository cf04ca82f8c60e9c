//! Getting a new worker: starting HAProxy, reloading it, and going back if that fails.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, bail};
use nix::sys::socket::{setsockopt, sockopt};
use shared::base::units::{Period, Timestamp};
use shared::haproxy::render::Render;
use shared::spec::settings::Listen;
use shared::wire::proxy::WorkerId;

use super::Driver;
use crate::keeper::{self, Launch, Unit};
use crate::layout::master_dir;
use crate::proxy::session::Session;
use crate::proxy::{binary, master, survey};

/// Comes with the unit, as does the user that it names. The master stays root, to bind and to read.
const UNPRIVILEGED_WORKERS: &str = "/usr/share/tidewall/haproxy-user.cfg";
const FIRST_START_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_START_PAUSE: Duration = Duration::from_secs(5);

/// Whether a listener on `[::]` takes IPv4 clients too. Beside one on `0.0.0.0` it does not.
fn is_dual(address: &SocketAddr, all: &BTreeSet<SocketAddr>) -> bool {
    address.ip() == Ipv6Addr::UNSPECIFIED && !all.contains(&Listen::any(address.port()).0)
}

fn try_bind(address: &SocketAddr, is_dual: bool) -> std::io::Result<()> {
    if address.ip() != Ipv6Addr::UNSPECIFIED || is_dual {
        return TcpListener::bind(address).map(drop);
    }
    let socket = tokio::net::TcpSocket::new_v6()?;
    socket.set_reuseaddr(true)?;
    setsockopt(&socket, sockopt::Ipv6V6Only, &true)?;
    socket.bind(*address)
}

impl Driver {
    /// HAProxy's own check does not bind, and a reload that cannot bind closes the live ports for
    /// about two seconds. This socket has no SO_REUSEPORT, so another HAProxy is found too.
    pub(super) fn check_binds(&self, render: &Render) -> anyhow::Result<()> {
        let binds = &render.core().binds;
        let ours = |address: &SocketAddr| {
            let overlaps = |held: &SocketAddr| {
                let is_any = held.ip().is_unspecified() || address.ip().is_unspecified();
                held.ip() == address.ip()
                    || (is_any
                        && (held.is_ipv4() == address.is_ipv4()
                            || is_dual(held, &self.lineage.listeners)
                            || is_dual(address, binds)))
            };
            self.master.is_some()
                && self
                    .lineage
                    .listeners
                    .iter()
                    .any(|held| held.port() == address.port() && overlaps(held))
        };
        for address in binds {
            match try_bind(address, is_dual(address, binds)) {
                Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && ours(address) => {}
                bound => bound.with_context(|| format!("cannot listen on {address}"))?,
            }
        }
        Ok(())
    }

    pub(super) async fn start(&mut self) -> anyhow::Result<()> {
        self.start_pause = (self.start_pause * 2).clamp(FIRST_START_PAUSE, LONGEST_START_PAUSE);
        self.next_start = Instant::now() + self.start_pause;
        let render = self.render().context("the proxy has no render")?.clone();
        self.check_binds(&render)?;
        self.hold_down_unproven(&render, &survey::Rows::new());
        let unit = self.keepers.unit(Unit::Haproxy);
        let launch = Launch {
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
        let since = SystemTime::now() - Duration::from_millis(1);
        self.master = keeper::start(&master_dir(&self.dir), &launch).await?;
        self.await_worker(None).await.map_err(|error| self.with_alerts(error, since.into()))
    }

    pub(super) async fn reload(&mut self, mut session: Session) -> anyhow::Result<()> {
        let render = self.render().context("the proxy has no render")?.clone();
        let since = SystemTime::now() - Duration::from_millis(1);
        let attempt = async {
            self.check_binds(&render)?;
            self.hold_down_unproven(&render, &survey::servers(&mut session, None).await?);
            let outgoing = session.worker.clone();
            drop(session);
            self.surveyed = false;
            master::reload(&self.sockets)
                .await
                .map_err(|error| self.with_alerts(error, since.into()))?;
            self.await_worker(Some(&outgoing)).await
        };
        let reloaded = attempt.await;
        self.next_reload = Instant::now() + self.reload_interval;
        if reloaded.is_err() {
            self.fall_back()?;
        }
        reloaded
    }

    /// Puts the last render that is known to load back in force.
    pub(super) fn fall_back(&mut self) -> anyhow::Result<()> {
        let Some(folder) = self.applied.as_ref().and_then(|applied| applied.note.fallback) else {
            return Ok(());
        };
        let mut good = self.renders.load(folder)?;
        (good.note.outgrown, good.note.fallback) = (None, None);
        self.switch_to(good)
    }

    async fn await_worker(&mut self, other_than: Option<&WorkerId>) -> anyhow::Result<()> {
        let deadline = Instant::now() + master::RELOAD_TIMEOUT;
        while Instant::now() < deadline {
            let Some(master) = self.master.clone() else { bail!("HAProxy did not start") };
            let session = tokio::select! {
                session = Session::open(&self.sockets) => session,
                () = master.ended() => bail!("HAProxy exited"),
            };
            if let Some(mut session) =
                session.ok().filter(|session| Some(&session.worker) != other_than)
            {
                return self.meet(&mut session).await;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        bail!("no new HAProxy worker answered")
    }

    /// HAProxy 2.6 tells why it failed only in its log.
    fn with_alerts(&self, error: anyhow::Error, since: Timestamp) -> anyhow::Error {
        let output = keeper::log::last_output(&master_dir(&self.dir), since);
        anyhow!("{error:#}; {}", binary::alerts(output.iter().map(String::as_str)))
    }
}

//! Leads or stands by, as the elections go.

use std::time::Duration;

use anyhow::Context;
use shared::api::coordinators::EtcdAccess;
use shared::api::recovery::HoldCause;

use super::Daemon;
use super::leadership::Leadership;
use crate::etcd::Etcd;
use crate::ha::election::{Election, ElectionRole, Obstacle};
use crate::ha::peer_api::{self, PeerState};
use crate::ha::standby;
use crate::lease::LeaseEnd;
use crate::state_dir::STORE_FILE;
use crate::store::{EtcdStore, Opened, Store, Term};

/// For one that was elected and could not take charge. The others get their turn meanwhile.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A lease that is not given up in this time runs out by itself.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Until `terminated`.
pub async fn take_part(
    daemon: &Daemon,
    access: &EtcdAccess,
    terminated: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let etcd = Etcd::new(access).context("bad settings in etcd.toml")?;
    // So that it is never taken for the fleet's state again.
    crate::store::set_aside(&daemon.settings.state_dir.join(STORE_FILE), "replaced")?;
    let state = PeerState {
        blobs: daemon.blobs.clone(),
        keys: daemon.keys.clone(),
        installer: files::installer::Installer::new(
            &daemon.settings.state_dir,
            daemon.blobs.clone(),
        ),
        client_files: daemon.client_files.clone(),
    };
    let (address, rate) = (daemon.coordinators.own().peer_address, daemon.settings.request_rate);
    let peers = peer_api::serve(address, &daemon.credential, rate, state)?;
    let life = daemon.settings.lease.duration();
    let mut election =
        Election::join(&etcd, daemon.coordinators.clone(), daemon.keys.clone(), life);
    daemon.announce();
    let ended = tokio::select! {
        failed = follow_elections(daemon, &etcd, &mut election) => failed,
        failed = peers => failed.map_err(Into::into),
        () = terminated => Ok(()),
    };
    let _ = tokio::time::timeout(LEAVE_TIMEOUT, election.leave()).await;
    ended
}

async fn follow_elections(
    daemon: &Daemon,
    etcd: &Etcd,
    election: &mut Election,
) -> anyhow::Result<()> {
    let Daemon { listener, credential, settings, .. } = daemon;
    let rate = settings.request_rate;
    loop {
        match election.role() {
            ElectionRole::Leader(term) if term.lease.ending().is_none() => {
                if let Err(error) = lead(daemon, etcd, &term).await {
                    let cause =
                        format!("{} cannot lead: {error:#}", daemon.coordinators.own().name);
                    tracing::error!("{cause}");
                    term.lease.end(LeaseEnd::Unfit(cause.clone()));
                    let pause = tokio::time::sleep(PAUSE_AFTER_FAILURE);
                    standby::refuse(listener, credential, rate, Obstacle::Unfit(cause), pause)
                        .await?;
                }
            }
            ElectionRole::Standby(leader) => {
                tracing::info!("standing by; {} leads", leader.name);
                standby::relay(listener, leader.address, election.changed()).await?;
            }
            ElectionRole::Blocked(cause) => {
                tracing::error!("neither leading nor standing by: {cause}");
                standby::refuse(listener, credential, rate, cause, election.changed()).await?;
            }
            // Callers wait in the listener's queue.
            ElectionRole::Leader(_) | ElectionRole::Undecided => {
                standby::idle(election.changed()).await
            }
            ElectionRole::Excluded(cause) => anyhow::bail!(cause),
        }
    }
}

async fn lead(daemon: &Daemon, etcd: &Etcd, term: &Term) -> anyhow::Result<()> {
    let mut store = EtcdStore::open(etcd.clone(), term.clone())?;
    let records = store.load()?;
    // A fleet comes to etcd with its records, so without them etcd has lost its data.
    let hold = records.is_empty().then_some(HoldCause::Empty);
    let opened = Opened { store: Box::new(store), records, damage: None };
    let leadership =
        Leadership::begin(daemon, opened, hold, term.lease.clone(), Some(etcd.clone()))?;
    tracing::info!("leading");
    tracing::warn!("no longer leading: {}", leadership.serve().await?);
    Ok(())
}

//! Several coordinators on one store in etcd: one leads, and the others stand by.

mod council;
mod election;
mod enabling;
mod enrolment;
mod peer_api;
mod replication;
mod standby;

use std::time::Duration;

use anyhow::Context;
pub use council::{Council, Member};
use election::{Election, Role};
pub use enabling::{check_vacant, copy_to_etcd, files_for_newcomer, take_in_files};
pub use enrolment::remove;
pub use replication::{Replicator, keep_standbys_current};
use shared::api::coordinators::EtcdAccess;
use shared::api::recovery::HoldCause;

use crate::etcd::Etcd;
use crate::lease::Ending;
use crate::station::Station;
use crate::store::{EtcdStore, Opened, Store, Term};

/// For one that was elected and could not take charge. The others get their turn meanwhile.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A lease that is not given up in this time runs out by itself.
const FAREWELL: Duration = Duration::from_secs(2);

/// Leads or stands by, as the elections go, until `terminated`.
pub async fn take_part(
    station: &Station,
    access: &EtcdAccess,
    terminated: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let etcd = Etcd::new(access).context("bad settings in etcd.toml")?;
    // So that it is never taken for the fleet's state again.
    crate::store::set_aside(&station.settings.state_dir.join(crate::STORE_FILE), "replaced")?;
    let peers = peer_api::serve(station)?;
    let life = station.settings.lease.duration();
    let mut election =
        Election::join(&etcd, station.council.clone(), station.authority.fingerprint(), life);
    station.announce();
    let ended = tokio::select! {
        failed = play_roles(station, &etcd, &mut election) => failed,
        failed = peers => failed.map_err(Into::into),
        () = terminated => Ok(()),
    };
    let _ = tokio::time::timeout(FAREWELL, election.leave()).await;
    ended
}

async fn play_roles(station: &Station, etcd: &Etcd, election: &mut Election) -> anyhow::Result<()> {
    loop {
        match election.role() {
            Role::Leader(term) if term.lease.ending().is_none() => {
                if let Err(error) = lead(station, etcd, &term).await {
                    let cause = format!("{} cannot lead: {error:#}", station.council.own().name);
                    tracing::error!("{cause}");
                    term.lease.end(Ending::Unfit(cause.clone()));
                    let pause = tokio::time::sleep(PAUSE_AFTER_FAILURE);
                    standby::refuse(station, cause, pause).await?;
                }
            }
            Role::Standby(leader) => {
                tracing::info!("standing by; {} leads", leader.name);
                standby::relay(station, leader.address, election.changed()).await?;
            }
            Role::Adrift(cause) => {
                tracing::error!("neither leading nor standing by: {cause}");
                standby::refuse(station, cause, election.changed()).await?;
            }
            // Callers wait in the listener's queue.
            Role::Leader(_) | Role::Undecided => standby::idle(election.changed()).await,
            Role::Excluded(cause) => anyhow::bail!(cause),
        }
    }
}

async fn lead(station: &Station, etcd: &Etcd, term: &Term) -> anyhow::Result<()> {
    let mut store = EtcdStore::open(etcd.clone(), term.clone())?;
    let records = store.load()?;
    // A fleet comes to etcd with its records, so without them etcd has lost its data.
    let hold = records.is_empty().then_some(HoldCause::Empty);
    let opened = Opened { store: Box::new(store), records, damage: None };
    let office = station.take_office(opened, hold, term.lease.clone(), Some(etcd.clone()))?;
    tracing::info!("leading");
    tracing::warn!("no longer leading: {}", office.serve().await?);
    Ok(())
}

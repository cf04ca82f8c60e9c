//! Renews the coordinator's own certificate, and the first administrator's files.

use std::convert::Infallible;

use tokio::time::timeout;

use super::Daemon;
use crate::actors::FleetHandle;

/// It names every coordinator's address, for clients such as curl that come through a standby.
pub async fn keep_renewed(Daemon { keys, credential, coordinators, .. }: Daemon) -> Infallible {
    let mut changes = coordinators.changes();
    loop {
        let _ = timeout(credential.certified().check_interval(), changes.changed()).await;
        match keys.renew_if_due(coordinators.addresses().iter().map(|it| it.ip()).collect()) {
            Ok(true) => tracing::info!("renewed the coordinator's certificate"),
            Ok(false) => {}
            Err(error) => tracing::error!("cannot renew the certificate: {error:#}"),
        }
    }
}

/// For the leader. A standby does this whenever the leader updates it.
pub async fn keep_client_files_current(daemon: Daemon, fleet: FleetHandle) -> Infallible {
    let mut changes = daemon.coordinators.changes();
    loop {
        let _ = timeout(daemon.credential.certified().check_interval(), changes.changed()).await;
        if let Err(error) = daemon.client_files.refresh(&fleet.revocations()) {
            tracing::error!("cannot renew the administrator's certificate: {error:#}");
        }
    }
}

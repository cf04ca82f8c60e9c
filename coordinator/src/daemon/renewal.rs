//! Renews the coordinator's own certificate, and the first administrator's files.

use std::collections::BTreeSet;
use std::convert::Infallible;

use tokio::time::timeout;
use transport::pki::identity::Identity;

use super::Daemon;
use crate::actors::FleetHandle;

/// It names every coordinator's address, for clients such as curl that come through a standby.
pub async fn keep_renewed(
    Daemon { authority, credential, coordinators, .. }: Daemon,
) -> Infallible {
    let (mut named, mut changes) =
        (BTreeSet::from([coordinators.own().address.ip()]), coordinators.changes());
    loop {
        let _ = timeout(credential.certified().check_interval(), changes.changed()).await;
        let addresses: BTreeSet<_> = coordinators.addresses().iter().map(|it| it.ip()).collect();
        if credential.certified().is_due() || addresses != named {
            let fresh = authority.issue(&Identity::Coordinator, addresses.clone());
            match fresh.and_then(|fresh| credential.replace(fresh)) {
                Ok(()) => {
                    named = addresses;
                    tracing::info!("renewed the coordinator's certificate");
                }
                Err(error) => tracing::error!("cannot renew the certificate: {error:#}"),
            }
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

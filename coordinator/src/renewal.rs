//! Renews the coordinator's own certificate, and the first administrator's files.

use std::collections::BTreeSet;
use std::convert::Infallible;

use tokio::time::timeout;
use transport::pki::identity::Identity;

use crate::fleet_handle::FleetHandle;
use crate::station::Station;

/// It names every coordinator's address, for clients such as curl that come through a standby.
pub async fn keep_renewed(Station { authority, credential, council, .. }: Station) -> Infallible {
    let (mut named, mut changes) =
        (BTreeSet::from([council.own().address.ip()]), council.changes());
    loop {
        let _ = timeout(credential.certified().check_interval(), changes.changed()).await;
        let addresses: BTreeSet<_> = council.addresses().iter().map(|it| it.ip()).collect();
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

/// For the leader. A standby does this whenever it is briefed.
pub async fn keep_client_files_current(station: Station, fleet: FleetHandle) -> Infallible {
    let mut changes = station.council.changes();
    loop {
        let _ = timeout(station.credential.certified().check_interval(), changes.changed()).await;
        if let Err(error) = station.client_files.refresh(&fleet.revocations()) {
            tracing::error!("cannot renew the administrator's certificate: {error:#}");
        }
    }
}

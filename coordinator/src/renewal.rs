//! Renews the coordinator's own certificate, and the first administrator's files.

use std::convert::Infallible;
use std::net::IpAddr;

use transport::identity::Identity;

use crate::api::Shared;

pub async fn keep_renewed(shared: Shared, address: IpAddr) -> Infallible {
    let Shared { authority, credential, client_files, fleet, .. } = shared;
    loop {
        tokio::time::sleep(credential.certified().check_interval()).await;
        if credential.certified().is_due() {
            let fresh = authority.issue(&Identity::Coordinator, Some(address));
            match fresh.and_then(|fresh| credential.replace(fresh)) {
                Ok(()) => tracing::info!("renewed the coordinator's certificate"),
                Err(error) => tracing::error!("cannot renew the certificate: {error:#}"),
            }
        }
        if let Err(error) = client_files.refresh(&fleet.revocations()) {
            tracing::error!("cannot renew the administrator's certificate: {error:#}");
        }
    }
}

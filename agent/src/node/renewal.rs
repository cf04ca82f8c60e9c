//! Keeps a node's membership current: its certificate, and the coordinator's address.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use shared::base::units::Timestamp;
use shared::wire::credentials::{RenewalRequest, Renewed};
use shared::wire::node::HostFacts;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use transport::pki::ca;
use transport::routes::coordinator::RenewNode;

use super::joining::rejoin;
use super::membership::{Membership, internal};
use crate::settings::Settings;

/// A node that is being rejoined has someone waiting for it.
const LONGEST_PAUSE_WHEN_EXPIRED: Duration = Duration::from_secs(5);

pub async fn renew(
    membership: &Membership,
    dir: &Path,
    settings: &Settings,
) -> Result<(), Problem> {
    let csr = ca::signing_request(&membership.credential.current().key).map_err(internal)?;
    let request = RenewalRequest { csr };
    let renewed = membership
        .call(settings, async |client| client.execute(RenewNode::request(&request)).await);
    let Renewed { certificate } = renewed.await?;
    membership.take_certificate(dir, certificate)
}

/// Returns only on the word that the node has been removed.
pub async fn keep_current(
    membership: &Membership,
    dir: &Path,
    settings: &Settings,
    host: &HostFacts,
    mut told: watch::Receiver<Vec<SocketAddr>>,
) -> Problem {
    let mut last_complaint = None;
    loop {
        let certified = membership.credential.certified();
        let mut pause = certified.check_interval();
        let outcome = if certified.has_expired() {
            pause = pause.min(LONGEST_PAUSE_WHEN_EXPIRED);
            rejoin(membership, dir, settings, host).await.map_err(|problem| {
                let detail = format!(
                    "it expired at {}, and the node cannot rejoin: {problem}. Start the agent \
                     with a fresh join token; its replicas run on meanwhile",
                    Timestamp::from(certified.expires_at)
                );
                Problem { detail, ..problem }
            })
        } else if certified.is_due() {
            renew(membership, dir, settings).await
        } else {
            Ok(())
        };
        match outcome {
            Err(problem) if problem.code == ProblemCode::Removed => return problem,
            Err(problem) if last_complaint.as_ref() == Some(&problem) => {}
            Err(problem) => {
                tracing::error!("cannot renew the node's certificate: {problem}");
                last_complaint = Some(problem);
            }
            Ok(()) => last_complaint = None,
        }
        if let Ok(Err(_)) = tokio::time::timeout(pause, told.changed()).await {
            tokio::time::sleep(pause).await;
        }
        membership.follow(dir, &told.borrow_and_update().clone());
    }
}

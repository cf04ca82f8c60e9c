//! Keeps a node's membership current: its certificate, and the coordinator's address.

use std::path::Path;
use std::time::Duration;

use shared::base::units::Timestamp;
use shared::wire::credentials::{RenewalRequest, Renewed};
use shared::wire::node::HostFacts;
use shared::wire::{Problem, ProblemCode};
use transport::pki::ca;
use transport::routes::coordinator::RenewNode;

use super::joining::{has_token_of_new_ca, rejoin};
use super::membership::{Membership, internal};
use super::trust::Trust;
use crate::settings::Settings;

/// A node that is being rejoined has someone waiting for it.
const LONGEST_PAUSE_WHEN_EXPIRED: Duration = Duration::from_secs(5);
/// So has a step of a rotation.
const LONGEST_PAUSE_IN_ROTATION: Duration = Duration::from_secs(1);

pub async fn renew(
    membership: &Membership,
    dir: &Path,
    settings: &Settings,
) -> Result<(), Problem> {
    let csr = ca::signing_request(&membership.credential.current().key).map_err(internal)?;
    let request = RenewalRequest { csr };
    let renewed = membership
        .call(settings, async |client| client.execute(RenewNode::request(&request)).await);
    let Renewed { certificate, ca } = renewed.await?;
    membership.take_certificate(dir, certificate, ca)
}

/// Returns only on the word that the node has been removed.
pub async fn keep_current(
    membership: &Membership,
    dir: &Path,
    settings: &Settings,
    host: &HostFacts,
    trust: &Trust,
) -> Problem {
    let (mut told, mut orders) = (trust.coordinators(), trust.ca_orders());
    let (mut last_complaint, mut is_behind) = (None, false);
    orders.mark_changed();
    loop {
        if orders.has_changed().unwrap_or(false) {
            is_behind |=
                orders.borrow_and_update().is_some_and(|it| it != membership.credential.trust());
        }
        let certified = membership.credential.certified();
        let mut pause = certified.check_interval();
        let mut outcome = if certified.has_expired() {
            pause = pause.min(LONGEST_PAUSE_WHEN_EXPIRED);
            rejoin(membership, dir, settings, host).await.map_err(|problem| {
                let detail = format!(
                    "it expired at {}, and the node cannot rejoin: {problem}. Start the agent \
                     with a fresh join token; its replicas run on meanwhile",
                    Timestamp::from(certified.expires_at)
                );
                Problem { detail, ..problem }
            })
        } else if is_behind || certified.is_due() {
            renew(membership, dir, settings).await
        } else {
            Ok(())
        };
        // Apart from the renewal, which a token of another fleet must not keep from happening.
        if !certified.has_expired() && has_token_of_new_ca(membership, settings) {
            pause = pause.min(LONGEST_PAUSE_WHEN_EXPIRED);
            is_behind &= outcome.is_err();
            outcome =
                rejoin(membership, dir, settings, host).await.or_else(|why| outcome.and(Err(why)));
        }
        // After a failed write, it goes by CAs that a restart would not find.
        is_behind = outcome.as_ref().is_err_and(|it| is_behind || it.code == ProblemCode::Storage);
        if is_behind {
            pause = pause.min(LONGEST_PAUSE_IN_ROTATION);
        } else {
            trust.report_cas();
        }
        match outcome {
            Err(problem) if problem.code == ProblemCode::Removed => return problem,
            Err(problem) if last_complaint.as_ref() == Some(&problem) => {}
            Err(problem) => {
                tracing::error!("cannot renew the node's certificate: {problem}");
                last_complaint = Some(problem);
            }
            Ok(()) => last_complaint = None,
        }
        tokio::select! {
            Ok(()) = told.changed() => {}
            Ok(()) = orders.changed() => orders.mark_changed(),
            () = tokio::time::sleep(pause) => {}
        }
        membership.follow(dir, &told.borrow_and_update().clone());
    }
}

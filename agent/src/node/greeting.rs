//! Telling the coordinator where the node is: at each start, and whenever it stops polling the node.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use shared::wire::node::HostFacts;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use transport::client::Client;
use transport::routes::Request;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{Hello, Readdress};

use super::joining::{advice_on_ca, has_token_of_new_ca, rejoin};
use super::membership::{Membership, until_answered};
use super::renewal::renew;
use crate::settings::Settings;

/// While the coordinator answers greetings and yet does not poll.
const GREETING_INTERVAL: Duration = Duration::from_secs(10);
pub const ELSEWHERE: &str = "If this is that node, `tidewall readdress`, or the setting `moved_from`, keeps its identity and data. Only a clone needs an empty state folder";

fn needs_token(membership: &Membership, settings: &Settings) -> bool {
    membership.credential.certified().has_expired() || has_token_of_new_ca(membership, settings)
}

/// Returns the coordinator's answer, whenever that comes.
async fn greet(
    membership: &Membership,
    settings: &Settings,
    request: Request<NoContent>,
) -> Result<(), Problem> {
    let hello = async |client: &Client| client.execute(request.clone()).await;
    until_answered(async || membership.call(settings, hello).await).await
}

/// An agent that is not where this identity last was may be a copy. It starts nothing until the
/// coordinator has said that the original is not running.
pub async fn confirm_address(
    membership: &mut Membership,
    dir: &Path,
    settings: &Settings,
    host: &HostFacts,
) -> anyhow::Result<()> {
    let has_moved = host.address.ip() != membership.address;
    anyhow::ensure!(
        !has_moved || settings.moved_from == Some(membership.address),
        "{} holds the identity of a node at {}, not {}. {ELSEWHERE}",
        dir.display(),
        membership.address,
        host.address.ip()
    );
    if !has_moved && host.address.port() == membership.port {
        return Ok(());
    } else if needs_token(membership, settings) {
        let rejoined = until_answered(async || rejoin(membership, dir, settings, host).await).await;
        rejoined.context("the node needs a new certificate, and cannot rejoin")?;
    }
    let request = if has_moved { Readdress::request(host) } else { Hello::request(host) };
    match greet(membership, settings, request).await {
        Err(problem) if problem.code == ProblemCode::Removed => Ok(()),
        answer => {
            answer.context("the coordinator refused this node")?;
            (membership.address, membership.port) = (host.address.ip(), host.address.port());
            membership.save(dir)?;
            // Its certificate names its address, for clients that go by that.
            if has_moved && let Err(problem) = renew(membership, dir, settings).await {
                tracing::warn!("cannot renew the node's certificate: {problem}");
            }
            Ok(())
        }
    }
}

/// Greets the coordinator now, and again whenever it stops polling. Returns only on the word that
/// the node has been removed; after any other answer the node works on.
pub async fn until_removed(
    membership: &Membership,
    dir: &Path,
    settings: &Settings,
    host: &HostFacts,
    mut next_poll: watch::Receiver<Instant>,
) -> Problem {
    loop {
        match greet(membership, settings, Hello::request(host)).await {
            Err(problem) if problem.code == ProblemCode::Removed => return problem,
            // The coordinator has lost its record of this node.
            Err(problem) if problem.code == ProblemCode::Forbidden => {
                if let Err(why) = rejoin(membership, dir, settings, host).await {
                    tracing::error!("{problem}, and cannot rejoin: {why}");
                }
            }
            // That is for `keep_current` to repair, or to report.
            Err(_) if needs_token(membership, settings) => {}
            Err(problem) if problem.code == ProblemCode::Unauthenticated => {
                let advice = advice_on_ca(membership, settings);
                tracing::error!("the coordinator refused this node: {problem}. {advice}");
            }
            Err(problem) => tracing::error!("the coordinator refused this node: {problem}"),
            Ok(()) => {}
        }
        let mut overdue = Instant::now() + GREETING_INTERVAL;
        while let Ok(Ok(())) = timeout_at(overdue, next_poll.changed()).await {
            overdue = *next_poll.borrow();
        }
    }
}

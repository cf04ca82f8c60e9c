//! Copies of volumes: for moves, standbys and backups.
//!
//! the target's rsync → its shim → TLS → the source's agent, if it has a grant → the source's rsync
//!
//! Between two nodes on btrfs, `btrfs send` and `receive` take rsync's place. Each agent writes its own
//! program's command line, so neither can ask the other for another folder.

pub mod backup;
mod copy;
mod fetch;
mod instants;
pub mod rsync_shim;
pub mod source;
mod stamps;
pub mod standby;
pub mod target;
mod writers;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use shared::spec::volume::SlotId;
use shared::wire::copy::{Peer, Purpose};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::identity::Identity;

use crate::node::membership::Membership;
use crate::storage::{blocking, trees, volumes};
use crate::wanted::WantedReceiver;

/// An order, or a reader's request, may be ahead of this node's wanted set.
const ORDER_PATIENCE: Duration = Duration::from_secs(2);
/// For what was still in use at the last change of the wanted set.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// So that a sweep does not take the disk from a replica that is starting.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

fn client_of(state_dir: &Path, Peer { node, address }: Peer) -> Result<Client, Problem> {
    let client = || {
        let membership = Membership::load(state_dir)?.context("this node is in no fleet")?;
        Client::new(address, &Identity::Node(node), &membership.credential.current())
    };
    client().map_err(|error| Problem::new(ProblemCode::Internal, error))
}

fn sweep(state_dir: &Path, wanted: &WantedReceiver) -> anyhow::Result<()> {
    let Some(set) = wanted.borrow().clone() else { return Ok(()) };
    target::sweep(state_dir, &set)?;
    for dir in trees::entries(&volumes::instants_dir(state_dir)).flat_map(|it| trees::entries(&it))
    {
        let service = dir.parent().map(trees::name_of).unwrap_or_default();
        let slot: SlotId = format!("{service}/{}", trees::name_of(&dir)).parse()?;
        instants::Instants::of(state_dir, &slot).sweep(|purpose| {
            wanted.borrow().as_ref().is_some_and(|set| {
                set.grants.iter().any(|it| it.purpose == purpose && it.data.slot == slot)
                    || (purpose == Purpose::Backup && set.backups.contains_key(&slot))
            })
        })?;
    }
    Ok(())
}

/// Removes the instants and the notes that no copy needs any more.
pub async fn keep_swept(state_dir: PathBuf, mut wanted: WantedReceiver) {
    while !matches!(tokio::time::timeout(SWEEP_INTERVAL, wanted.changed()).await, Ok(Err(_))) {
        tokio::time::sleep(SWEEP_DELAY).await;
        let (dir, wanted) = (state_dir.clone(), wanted.clone());
        if let Err(problem) = blocking(move || sweep(&dir, &wanted)).await {
            tracing::warn!("{problem}");
        }
    }
}

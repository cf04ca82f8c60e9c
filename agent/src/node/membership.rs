//! The node's stored identity, and reaching the coordinator with it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::backoff::Backoff;
use shared::base::digest::Digest;
use shared::base::ids::{FleetId, NodeId};
use shared::base::units::Timestamp;
use shared::wire::node::NodeRole;
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;

use crate::settings::Settings;

pub const MEMBERSHIP_FILE: &str = "membership.json";

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub fleet: FleetId,
    pub node: NodeId,
    pub roles: Vec<NodeRole>,
    pub address: IpAddr,
    pub(super) port: u16,
    pub removed: bool,
    /// Where it joined, or was last told that the coordinator is.
    pub coordinator: RefCell<String>,
    pub standbys: RefCell<Vec<String>>,
    pub credential: LiveCredential,
    /// Those that it has had certificates of. Their keys may have leaked, so no token leads back to one.
    #[serde(default, skip_serializing_if = "is_empty")]
    pub(super) former_cas: RefCell<BTreeSet<Digest>>,
}

fn is_empty(cas: &RefCell<BTreeSet<Digest>>) -> bool {
    cas.borrow().is_empty()
}

pub(super) fn internal(error: anyhow::Error) -> Problem {
    Problem::new(ProblemCode::Internal, error)
}

impl Membership {
    pub fn load(dir: &Path) -> anyhow::Result<Option<Self>> {
        disk::load(&dir.join(MEMBERSHIP_FILE))
    }

    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        files::ballast::make_room(dir);
        disk::save(&dir.join(MEMBERSHIP_FILE), self, Survives::PowerLoss)
    }

    /// Tries the addresses that it was last told, and then that of its settings.
    pub(super) async fn reach<T>(
        &self,
        settings: &Settings,
        call: impl AsyncFn(&str) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let (known, mut others) =
            (self.coordinator.borrow().clone(), self.standbys.borrow().clone());
        let given = settings.coordinator_address().ok();
        others.extend(given.filter(|given| *given != known && !others.contains(given)));
        let is_not_there = |it: &Problem| {
            matches!(it.code, ProblemCode::Unavailable | ProblemCode::Unauthenticated)
        };
        let first = call(&known).await;
        if first.as_ref().is_err_and(is_not_there) {
            for other in others {
                match call(&other).await {
                    Err(problem) if is_not_there(&problem) => {}
                    answer => return answer,
                }
            }
        }
        first
    }

    /// One request to the coordinator, as this node.
    pub async fn call<T>(
        &self,
        settings: &Settings,
        call: impl AsyncFn(&Client) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let credential = self.credential.current();
        let at = async |address: &str| {
            call(&Client::new(address, &Identity::Coordinator, &credential).map_err(internal)?)
                .await
        };
        self.reach(settings, at).await
    }

    pub(super) fn take_certificate(
        &self,
        dir: &Path,
        certificate: String,
        ca: Option<String>,
    ) -> Result<(), Problem> {
        let old = self.credential.trust().issuer;
        self.credential.renew(certificate, ca).map_err(internal)?;
        let new = self.credential.trust().issuer;
        if new != old {
            self.former_cas.borrow_mut().insert(old);
            tracing::info!("the node's CA is now {}", new.short());
        }
        let until = Timestamp::from(self.credential.certified().expires_at);
        tracing::info!("renewed the node's certificate, until {until}");
        self.save(dir).map_err(|error| Problem::new(ProblemCode::Storage, error))
    }

    /// `told` is where the coordinator listens, and then its standbys.
    pub(super) fn follow(&self, dir: &Path, told: &[SocketAddr]) {
        let Some((leader, standbys)) = told.split_first() else { return };
        let standbys: Vec<_> = standbys.iter().map(ToString::to_string).collect();
        let has_moved = self.coordinator.replace(leader.to_string()) != leader.to_string();
        if has_moved {
            tracing::info!("the coordinator is at {leader}");
        }
        if self.standbys.replace(standbys.clone()) != standbys || has_moved {
            self.save(dir).unwrap_or_else(|error| tracing::error!("{error:#}"));
        }
    }

    pub fn note_removal(mut self, dir: &Path) -> anyhow::Result<()> {
        self.removed = true;
        self.save(dir)
    }
}

/// Repeats a request for as long as the coordinator is not there to answer it.
pub(super) async fn until_answered<T>(
    call: impl AsyncFn() -> Result<T, Problem>,
) -> Result<T, Problem> {
    const LONGEST_PAUSE: Duration = Duration::from_secs(10);
    let mut backoff = Backoff::new(Duration::from_millis(50), LONGEST_PAUSE);
    loop {
        match call().await {
            Err(problem)
                if matches!(problem.code, ProblemCode::Unavailable | ProblemCode::Storage) =>
            {
                let pause = backoff.next_pause();
                if pause < LONGEST_PAUSE {
                    tracing::warn!("waiting for the coordinator: {problem}");
                }
                tokio::time::sleep(pause).await;
            }
            answer => return answer,
        }
    }
}

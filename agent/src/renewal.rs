//! Keeps a node's membership current: its certificate, and the coordinator's address.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use shared::base::units::Timestamp;
use shared::wire::credentials::{RenewalRequest, Renewed};
use shared::wire::node::{Feature, HostFacts, JoinRequest, Joined, Rejoining};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::pki::token::{Purpose, Token};
use transport::pki::{ca, tls};

use crate::Settings;
use crate::membership::Membership;

/// A node that is being rejoined has someone waiting for it.
const LONGEST_PAUSE_WHEN_EXPIRED: Duration = Duration::from_secs(5);

fn internal(error: anyhow::Error) -> Problem {
    Problem::new(ProblemCode::Internal, error)
}

impl Membership {
    /// Tries the addresses that it was last told, and then that of its settings.
    async fn reach<T>(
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

    /// One call to the coordinator, as this node.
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

    fn take_certificate(&self, dir: &Path, certificate: String) -> Result<(), Problem> {
        self.credential.renew(certificate).map_err(internal)?;
        let until = Timestamp::from(self.credential.certified().expires_at);
        tracing::info!("renewed the node's certificate, until {until}");
        self.save(dir).map_err(|error| Problem::new(ProblemCode::Storage, error))
    }

    pub(crate) async fn renew(&self, dir: &Path, settings: &Settings) -> Result<(), Problem> {
        let csr = ca::signing_request(&self.credential.current().key).map_err(internal)?;
        let request = RenewalRequest { csr };
        let renewed = self.call(settings, async |client| client.post("/v1/renew", &request).await);
        let Renewed { certificate } = renewed.await?;
        self.take_certificate(dir, certificate)
    }

    /// Gets a certificate for the same id and key, on the strength of the join token.
    pub(crate) async fn rejoin(
        &self,
        dir: &Path,
        settings: &Settings,
        host: &HostFacts,
    ) -> Result<(), Problem> {
        let refused = |why: &dyn std::fmt::Display| Problem::new(ProblemCode::Forbidden, why);
        let token = settings.token.as_deref().ok_or_else(|| refused(&"it has no join token"))?;
        let token = Token::parse(Purpose::Join, token).map_err(|why| refused(&why))?;
        let credential = self.credential.current();
        if tls::fingerprint(&credential.ca).map_err(internal)? != token.ca {
            return Err(refused(&"its join token is for another fleet"));
        }
        let request = JoinRequest {
            features: Feature::ALL.into(),
            secret: token.secret.clone(),
            name: settings.node_name().map_err(internal)?,
            csr: ca::signing_request(&credential.key).map_err(internal)?,
            haproxy_problem: None,
            host: host.clone(),
            rejoins: Some(Rejoining { node: self.node, roles: self.roles.clone() }),
        };
        let at = async |address: &str| {
            Client::for_joining(address, token.ca)
                .map_err(internal)?
                .post("/v1/join", &request)
                .await
        };
        let Joined { certificate, .. } = self.reach(settings, at).await?;
        self.take_certificate(dir, certificate)
    }

    /// Returns only on the word that the node has been removed.
    pub async fn keep_current(
        &self,
        dir: &Path,
        settings: &Settings,
        host: &HostFacts,
        mut told: watch::Receiver<Vec<SocketAddr>>,
    ) -> Problem {
        let mut last_complaint = None;
        loop {
            let certified = self.credential.certified();
            let mut pause = certified.check_interval();
            let outcome = if certified.has_expired() {
                pause = pause.min(LONGEST_PAUSE_WHEN_EXPIRED);
                self.rejoin(dir, settings, host).await.map_err(|problem| {
                    let detail = format!(
                        "it expired at {}, and the node cannot rejoin: {problem}. Start the agent \
                         with a fresh join token; its replicas run on meanwhile",
                        Timestamp::from(certified.expires_at)
                    );
                    Problem { detail, ..problem }
                })
            } else if certified.is_due() {
                self.renew(dir, settings).await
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
            self.follow(dir, &told.borrow_and_update().clone());
        }
    }

    fn follow(&self, dir: &Path, told: &[SocketAddr]) {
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
}

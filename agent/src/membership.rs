//! The node's identity: joining once, and greeting the coordinator at each start.

use std::cell::RefCell;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::base::ids::{FleetId, NodeId};
use shared::wire::node::{Feature, HostFacts, JoinRequest, Joined, NodeRole};
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use transport::client::Client;
use transport::pki::ca;
use transport::pki::identity::Credential;
use transport::pki::live::LiveCredential;
use transport::pki::token::{Purpose, Token};

use crate::Settings;

/// While the coordinator answers greetings and yet does not call.
const GREETING_INTERVAL: Duration = Duration::from_secs(10);
pub const ELSEWHERE: &str = "If this is that node, `tidewall readdress`, or the setting `moved_from`, keeps its identity and data. Only a clone needs an empty state folder";
const HELLO: &str = "/v1/hello";
pub const MEMBERSHIP_FILE: &str = "membership.json";
/// Stored before the first attempt, so that the coordinator recognises a repeated one.
const JOINING_KEY_FILE: &str = "joining-key.json";

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub fleet: FleetId,
    pub node: NodeId,
    pub roles: Vec<NodeRole>,
    pub address: IpAddr,
    #[serde(default)]
    port: u16,
    #[serde(default)]
    pub removed: bool,
    /// Where it joined, or was last told that the coordinator is.
    pub coordinator: RefCell<String>,
    #[serde(default)]
    pub standbys: RefCell<Vec<String>>,
    pub credential: LiveCredential,
}

impl Membership {
    pub fn load(dir: &Path) -> anyhow::Result<Option<Self>> {
        disk::load(&dir.join(MEMBERSHIP_FILE))
    }

    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        files::ballast::make_room(dir);
        disk::save(&dir.join(MEMBERSHIP_FILE), self, Survives::PowerLoss)
    }

    pub async fn join(dir: &Path, settings: &Settings, host: &HostFacts) -> anyhow::Result<Self> {
        let token = settings.token.as_deref();
        let token = Token::parse(
            Purpose::Join,
            token.context("this node has not joined a fleet: give it a `token`")?,
        )?;
        let key_file = dir.join(JOINING_KEY_FILE);
        let key = disk::load(&key_file)?.map_or_else(ca::new_key, Ok)?;
        disk::save(&key_file, &key, Survives::PowerLoss)?;

        let coordinator = settings.coordinator_address()?;
        let client = Client::for_joining(&coordinator, token.ca)?;
        let request = JoinRequest {
            features: Feature::ALL.into(),
            secret: token.secret,
            name: settings.node_name()?,
            csr: ca::signing_request(&key)?,
            host: host.clone(),
            rejoins: None,
            haproxy_problem: crate::proxy::Haproxy::locate(settings.haproxy.as_deref())
                .err()
                .map(|error| format!("{error:#}")),
        };
        let joined = until_answered(async || client.post("/v1/join", &request).await).await;
        let Joined { fleet, node, roles, certificate, ca } = joined.context("cannot join")?;
        let credential = LiveCredential::new(Credential { ca, certificate, key })?;
        let membership = Self {
            fleet,
            node,
            roles,
            address: host.address.ip(),
            port: host.address.port(),
            removed: false,
            coordinator: coordinator.into(),
            standbys: RefCell::default(),
            credential,
        };
        membership.save(dir)?;
        std::fs::remove_file(key_file)?;
        Ok(membership)
    }

    /// Returns the coordinator's answer, whenever that comes.
    async fn greet(
        &self,
        path: &str,
        settings: &Settings,
        host: &HostFacts,
    ) -> Result<(), Problem> {
        let hello = async |client: &Client| {
            client.send(client.request(reqwest::Method::POST, path).json(host)).await.map(drop)
        };
        until_answered(async || self.call(settings, hello).await).await
    }

    /// An agent that is not where this identity last was may be a copy. It starts nothing until the
    /// coordinator has said that the original is not running.
    pub async fn confirm_address(
        &mut self,
        dir: &Path,
        settings: &Settings,
        host: &HostFacts,
    ) -> anyhow::Result<()> {
        let has_moved = host.address.ip() != self.address;
        anyhow::ensure!(
            !has_moved || settings.moved_from == Some(self.address),
            "{} holds the identity of a node at {}, not {}. {ELSEWHERE}",
            dir.display(),
            self.address,
            host.address.ip()
        );
        if !has_moved && host.address.port() == self.port {
            return Ok(());
        } else if self.credential.certified().has_expired() {
            let rejoined = until_answered(async || self.rejoin(dir, settings, host).await).await;
            rejoined.context("the node's certificate has expired, and it cannot rejoin")?;
        }
        match self.greet(if has_moved { "/v1/node/address" } else { HELLO }, settings, host).await {
            Err(problem) if problem.code == ProblemCode::Removed => Ok(()),
            answer => {
                answer.context("the coordinator refused this node")?;
                (self.address, self.port) = (host.address.ip(), host.address.port());
                self.save(dir)?;
                // Its certificate names its address, for clients that go by that.
                if has_moved && let Err(problem) = self.renew(dir, settings).await {
                    tracing::warn!("cannot renew the node's certificate: {problem}");
                }
                Ok(())
            }
        }
    }

    /// Greets the coordinator now, and again whenever it stops calling. Returns only on the word that
    /// the node has been removed; after any other answer the node works on.
    pub async fn until_removed(
        &self,
        dir: &Path,
        settings: &Settings,
        host: &HostFacts,
        mut next_call: watch::Receiver<Instant>,
    ) -> Problem {
        loop {
            match self.greet(HELLO, settings, host).await {
                Err(problem) if problem.code == ProblemCode::Removed => return problem,
                // The coordinator has lost its record of this node.
                Err(problem) if problem.code == ProblemCode::Forbidden => {
                    if let Err(why) = self.rejoin(dir, settings, host).await {
                        tracing::error!("{problem}, and cannot rejoin: {why}");
                    }
                }
                // That is for `keep_current` to mend, or to report.
                Err(_) if self.credential.certified().has_expired() => {}
                Err(problem) => tracing::error!("the coordinator refused this node: {problem}"),
                Ok(()) => {}
            }
            let mut overdue = Instant::now() + GREETING_INTERVAL;
            while let Ok(Ok(())) = timeout_at(overdue, next_call.changed()).await {
                overdue = *next_call.borrow();
            }
        }
    }

    pub fn note_removal(mut self, dir: &Path) -> anyhow::Result<()> {
        self.removed = true;
        self.save(dir)
    }
}

async fn until_answered<T>(call: impl AsyncFn() -> Result<T, Problem>) -> Result<T, Problem> {
    const LONGEST_PAUSE: Duration = Duration::from_secs(10);
    let mut pause = Duration::from_millis(50);
    loop {
        match call().await {
            Err(problem)
                if matches!(problem.code, ProblemCode::Unavailable | ProblemCode::Storage) =>
            {
                if pause < LONGEST_PAUSE {
                    tracing::warn!("waiting for the coordinator: {problem}");
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
            answer => return answer,
        }
    }
}

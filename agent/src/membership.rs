//! The node's identity: joining once, and greeting the coordinator at each start.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use shared::ids::{FleetId, NodeId};
use shared::wire::node::{HostFacts, JoinRequest, Joined, NodeRole};
use shared::wire::{Problem, ProblemCode};
use transport::ca;
use transport::client::Client;
use transport::disk::{self, Survives};
use transport::identity::{Credential, Identity};
use transport::token::JoinToken;

use crate::Settings;

const MEMBERSHIP_FILE: &str = "membership.json";
/// Stored before the first attempt, so that the coordinator recognises a repeated one.
const JOINING_KEY_FILE: &str = "joining-key.json";

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub fleet: FleetId,
    pub node: NodeId,
    pub roles: Vec<NodeRole>,
    pub address: IpAddr,
    pub coordinator: String,
    pub credential: Credential,
}

impl Membership {
    pub fn load(dir: &Path) -> anyhow::Result<Option<Self>> {
        disk::load(&dir.join(MEMBERSHIP_FILE))
    }

    pub async fn join(dir: &Path, settings: &Settings, host: &HostFacts) -> anyhow::Result<Self> {
        let token = settings.token.as_deref();
        let token: JoinToken =
            token.context("this node has not joined a fleet: give it a `token`")?.parse()?;
        let key_file = dir.join(JOINING_KEY_FILE);
        let key = disk::load(&key_file)?.map_or_else(ca::new_key, Ok)?;
        disk::save(&key_file, &key, Survives::PowerLoss)?;

        let coordinator = settings.coordinator_address()?;
        let client = Client::for_joining(&coordinator, token.ca)?;
        let request = JoinRequest {
            secret: token.secret,
            name: settings.node_name()?,
            csr: ca::signing_request(&key)?,
            host: host.clone(),
            haproxy_problem: crate::proxy::Haproxy::locate(settings.haproxy.as_deref())
                .err()
                .map(|error| format!("{error:#}")),
        };
        let joined = until_answered(async || client.post("/v1/join", &request).await).await;
        let Joined { fleet, node, roles, certificate, ca } = joined.context("cannot join")?;
        let credential = Credential { ca, certificate, key };
        let membership =
            Self { fleet, node, roles, address: host.address.ip(), coordinator, credential };
        disk::save(&dir.join(MEMBERSHIP_FILE), &membership, Survives::PowerLoss)?;
        std::fs::remove_file(key_file)?;
        Ok(membership)
    }

    /// The node works on whatever comes of this.
    pub async fn greet(self, coordinator: String, host: HostFacts) {
        let greet = async || -> anyhow::Result<()> {
            let client = Client::new(coordinator, &Identity::Coordinator, &self.credential)?;
            let hello = || client.request(reqwest::Method::POST, "/v1/hello").json(&host);
            Ok(until_answered(async || client.send(hello()).await.map(drop)).await?)
        };
        if let Err(error) = greet().await {
            tracing::error!("the coordinator refused this node: {error:#}");
        }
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

//! The Link actor: the calls to one node's agent. A slow node delays no other.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use actix::WeakAddr;
use actix::prelude::*;
use engine::{News, Order};
use files::blobs::Blobs;
use reqwest::{Method, StatusCode};
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::base::text::joined;
use shared::base::units::Period;
use shared::haproxy::render::Render;
use shared::wire::node::{NodeReport, ReportVersion, StateQuery};
use shared::wire::proxy::{ApplyAck, ApplyRequest, Outcome, WireRender};
use shared::wire::{Problem, ProblemCode};
use transport::client::Client;
use transport::pki::ca::Authority;
use transport::pki::identity::Identity;
use transport::pki::live::LiveCredential;

use crate::fleet_actor::{FleetActor, FromLink};
use crate::ha::{Council, Replicator};
use crate::lease::Lease;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Covers HAProxy's check of a large configuration and its reload.
const APPLY_TIMEOUT: Duration = Duration::from_secs(150);

/// What every Link works with.
#[derive(Clone)]
pub struct Equipment {
    /// Each agent is told their addresses.
    pub council: Council,
    pub lease: Lease,
    pub authority: Arc<Authority>,
    pub credential: LiveCredential,
    pub blobs: Blobs,
    pub artifacts: Replicator,
    pub vault: Arc<crate::vault::Vault>,
}

#[derive(Clone)]
pub struct LinkParts {
    pub node: NodeId,
    pub equipment: Equipment,
    pub fleet: WeakAddr<FleetActor>,
}

pub struct Link {
    parts: LinkParts,
    agent: Option<(SocketAddr, Client)>,
    watch: Option<SpawnHandle>,
}

impl Link {
    pub fn new(parts: LinkParts) -> Self {
        Self { parts, agent: None, watch: None }
    }

    fn watch(&mut self, address: SocketAddr, heartbeat: Period, ctx: &mut Context<Self>) {
        if self.agent.as_ref().is_none_or(|(known, _)| *known != address) {
            match Client::renewing(
                address,
                &Identity::Node(self.parts.node),
                &self.parts.equipment.credential,
            ) {
                Ok(client) => self.agent = Some((address, client)),
                Err(error) => return tracing::error!("cannot set up TLS for {address}: {error:#}"),
            }
        }
        if let Some(watch) = self.watch.take() {
            ctx.cancel_future(watch);
        }
        let Some((_, agent)) = self.agent.clone() else { return };
        self.watch = Some(ctx.spawn(watch(self.parts.clone(), agent, heartbeat).into_actor(self)));
    }
}

impl Actor for Link {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("()")]
pub struct LinkOrder(pub Order);

impl Handler<LinkOrder> for Link {
    type Result = ();

    fn handle(&mut self, LinkOrder(order): LinkOrder, ctx: &mut Context<Self>) {
        match order {
            Order::Watch { address, heartbeat } => return self.watch(address, heartbeat, ctx),
            Order::Forget => return ctx.stop(),
            _ => {}
        }
        let (parts, Some((address, agent))) = (self.parts.clone(), self.agent.clone()) else {
            return;
        };
        let call = async move {
            let news = match order {
                _ if parts.equipment.lease.ending().is_some() => return,
                Order::Watch { .. } | Order::Forget => return,
                Order::PutReplicas(mut set) => {
                    if let Some(recovery_snapshot) = &mut set.recovery_snapshot {
                        recovery_snapshot.seal = Some(
                            parts.equipment.authority.seal(parts.node, &recovery_snapshot.text),
                        );
                    }
                    let request = agent.request(Method::PUT, "/v1/replicas").json(&set);
                    drop(set);
                    News::ReplicasPut(agent.call(request).await)
                }
                Order::ShipBlob(digest) => {
                    News::BlobShipped(ship(&agent, &parts.equipment, digest).await)
                }
                Order::Apply(request) => News::Applied(apply(&agent, address, &request).await),
                Order::FetchRender => News::RenderFetched(fetch_render(&agent).await),
            };
            parts.tell(news).await;
        };
        ctx.spawn(call.into_actor(self));
    }
}

impl LinkParts {
    /// Waits until the Fleet actor has taken it, so that no node can flood its mailbox.
    async fn tell(&self, news: News) {
        if let Some(fleet) = self.fleet.upgrade() {
            // It fails only once this coordinator has stopped leading.
            let _ = fleet.send(FromLink(self.node, news)).await;
        }
    }
}

/// Asks for the next report, for as long as it leads. An agent with nothing new answers after one heartbeat.
async fn watch(parts: LinkParts, agent: Client, heartbeat: Period) {
    let (mut seen, mut pause) = (None, FIRST_PAUSE);
    while parts.equipment.lease.ending().is_none() {
        match next_report(&agent, &parts.equipment.council, seen, heartbeat).await {
            Ok(report) => {
                seen = report.as_ref().map(|report| report.version).or(seen);
                pause = FIRST_PAUSE;
                parts.tell(News::Heard(report)).await;
            }
            Err(problem) => {
                seen = None;
                parts.tell(News::Silent(problem)).await;
                tokio::time::sleep(pause.min(heartbeat.duration())).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
    }
}

async fn next_report(
    agent: &Client,
    council: &Council,
    seen: Option<ReportVersion>,
    wait: Period,
) -> Result<Option<Arc<NodeReport>>, Problem> {
    let standbys = joined(council.others().iter().map(|seat| seat.member.address), ",");
    let query = StateQuery {
        boot: seen.map(|v| v.boot),
        sequence: seen.map(|v| v.sequence),
        wait: Some(wait),
        coordinator: Some(council.own().address),
        standbys: Some(standbys).filter(|list| !list.is_empty()),
    };
    let request =
        agent.request(Method::GET, "/v1/state").query(&query).timeout(2 * wait.duration());
    let response = agent.send(request).await?;
    if response.status() == StatusCode::NOT_MODIFIED {
        return Ok(None);
    }
    agent.decode(response).await.map(Some)
}

async fn ship(
    agent: &Client,
    equipment: &Equipment,
    digest: Digest,
) -> Result<Arc<NodeReport>, Problem> {
    equipment.artifacts.fetch(digest).await?;
    agent.upload(digest, &equipment.blobs.path(digest)).await?;
    agent.get("/v1/state", &StateQuery::default()).await
}

async fn apply(
    agent: &Client,
    address: SocketAddr,
    request: &ApplyRequest,
) -> Result<Box<ApplyAck>, Problem> {
    let call = agent.request(Method::POST, "/v1/apply").json(request).timeout(APPLY_TIMEOUT);
    let ack: Box<ApplyAck> = agent.call(call).await?;
    let (verdict, render) = (request.reload_decision.verdict, request.render.id.short());
    let reasons =
        joined(request.reload_decision.reasons.iter().map(|reason| &reason.message), "; ");
    let ops = request.chunks.iter().map(Vec::len).sum::<usize>();
    match &ack.outcome {
        Outcome::Unchanged => {}
        Outcome::Rejected { message } => {
            tracing::warn!(%address, render, "proxy refused a render: {message}")
        }
        outcome => {
            tracing::info!(%address, render, %verdict, ops, reasons, ?outcome, "proxy took a render")
        }
    }
    Ok(ack)
}

pub async fn fetch_render(agent: &Client) -> Result<Arc<Render>, Problem> {
    let files: WireRender = agent.call(agent.request(Method::GET, "/v1/render")).await?;
    files.receive(None).map(Arc::new).map_err(|why| Problem::new(ProblemCode::Internal, why))
}

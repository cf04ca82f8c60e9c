//! The Link actor: the requests to one node's agent. A slow node delays no other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use actix::WeakRecipient;
use actix::prelude::*;
use engine::{News, Order};
use shared::base::backoff::Backoff;
use shared::base::ids::NodeId;
use shared::base::units::Period;
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::routes::agent::PutWantedSet;

use super::resources::ActorResources;
use crate::effects::agent::{apply, fetch_render, next_report, ship};

const PAUSES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));

#[derive(Message)]
#[rtype("()")]
pub struct FromLink(pub NodeId, pub News);

/// A node's Link begins with its first order, and ends with [`Order::Forget`].
pub struct Links {
    by_node: BTreeMap<NodeId, Addr<Link>>,
    thread: ArbiterHandle,
    resources: ActorResources,
    fleet: WeakRecipient<FromLink>,
}

impl Links {
    pub fn new(
        thread: ArbiterHandle,
        resources: ActorResources,
        fleet: WeakRecipient<FromLink>,
    ) -> Self {
        Self { by_node: BTreeMap::new(), thread, resources, fleet }
    }

    pub fn send(&mut self, node: NodeId, order: Order) {
        let link = self.by_node.entry(node).or_insert_with(|| {
            let parts =
                LinkParts { node, resources: self.resources.clone(), fleet: self.fleet.clone() };
            Link::start_in_arbiter(&self.thread, |_| Link { parts, agent: None, watch: None })
        });
        let is_last = matches!(order, Order::Forget);
        link.do_send(LinkOrder(order));
        if is_last {
            self.by_node.remove(&node);
        }
    }
}

#[derive(Clone)]
struct LinkParts {
    node: NodeId,
    resources: ActorResources,
    fleet: WeakRecipient<FromLink>,
}

struct Link {
    parts: LinkParts,
    agent: Option<(SocketAddr, Client)>,
    watch: Option<SpawnHandle>,
}

impl Link {
    fn watch(&mut self, address: SocketAddr, heartbeat: Period, ctx: &mut Context<Self>) {
        if self.agent.as_ref().is_none_or(|(known, _)| *known != address) {
            match Client::renewing(
                address,
                &Identity::Node(self.parts.node),
                &self.parts.resources.credential,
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
struct LinkOrder(Order);

impl Handler<LinkOrder> for Link {
    type Result = ();

    fn handle(&mut self, LinkOrder(order): LinkOrder, ctx: &mut Context<Self>) {
        match order {
            Order::Watch { address, heartbeat } => self.watch(address, heartbeat, ctx),
            Order::Forget => ctx.stop(),
            Order::PutReplicas(_) | Order::ShipBlob(_) | Order::Apply(_) | Order::FetchRender => {
                if let Some((_, agent)) = self.agent.clone() {
                    ctx.spawn(carry_out(self.parts.clone(), agent, order).into_actor(self));
                }
            }
        }
    }
}

async fn carry_out(parts: LinkParts, agent: Client, order: Order) {
    let ActorResources { lease, keys, artifacts, blobs, .. } = &parts.resources;
    if lease.ending().is_some() {
        return;
    }
    let news = match order {
        Order::Watch { .. } | Order::Forget => return,
        Order::PutReplicas(mut set) => {
            if let Some(snapshot) = &mut set.recovery_snapshot {
                snapshot.seal = Some(keys.authority().seal(parts.node, &snapshot.text));
            }
            let request = PutWantedSet::request(&set);
            drop(set);
            News::ReplicasPut(agent.execute(request).await.map(Into::into))
        }
        Order::ShipBlob(digest) => News::BlobShipped(match artifacts.fetch(digest).await {
            Ok(()) => ship(&agent, digest, &blobs.path(digest)).await,
            Err(problem) => Err(problem),
        }),
        Order::Apply(request) => News::Applied(apply(&agent, &request).await),
        Order::FetchRender => News::RenderFetched(fetch_render(&agent).await),
    };
    parts.tell(news).await;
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
    let (mut seen, mut pauses) = (None, PAUSES);
    while parts.resources.lease.ending().is_none() {
        match next_report(&agent, &parts.resources.coordinators, seen, heartbeat).await {
            Ok(report) => {
                seen = report.as_ref().map(|report| report.version).or(seen);
                pauses.reset();
                parts.tell(News::Heard(report)).await;
            }
            Err(problem) => {
                seen = None;
                parts.tell(News::Silent(problem)).await;
                tokio::time::sleep(pauses.next_pause().min(heartbeat.duration())).await;
            }
        }
    }
}

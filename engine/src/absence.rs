//! What a node asks about itself.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use shared::api::absence::{Goal, Progress, Standing};
use shared::api::status::ReplicaState;
use shared::base::ids::NodeId;
use shared::base::units::Now;
use shared::wire::node::Feature;
use shared::wire::{Problem, ProblemCode};
use state::records::Node;

use crate::Engine;

const MOST_UPSTREAMS: usize = 64;
const MOST_PEERS_ASKED: usize = 8;

impl Engine {
    pub fn standing_of(&self, id: NodeId, now: Now) -> Result<Standing, Problem> {
        self.fleet.member(id)?;
        let status = self.status();
        let node = status.nodes.into_iter().find(|node| node.id == id);
        let node = node.ok_or_else(|| Problem::new(ProblemCode::NotFound, "no such node"))?;
        let proxy = status.proxies.into_iter().find(|proxy| proxy.name == node.name);
        let upstreams: BTreeMap<_, _> = (status.services.iter())
            .filter(|service| proxy.is_some() && !service.routes.is_empty())
            .flat_map(|service| &service.replicas)
            .filter(|replica| replica.state == ReplicaState::Serving)
            .filter_map(|replica| Some((&replica.node, replica.address?)))
            .collect();
        Ok(Standing {
            name: node.name,
            state: node.state,
            roles: node.roles,
            problem: node.problem,
            proxy_problem: proxy.and_then(|proxy| proxy.problem),
            upstreams: upstreams.into_values().take(MOST_UPSTREAMS).collect(),
            time: now.wall,
        })
    }

    /// A few other nodes that answer, those with a proxy first.
    pub fn peers_to_ask(&self, id: NodeId, address: SocketAddr) -> Result<Vec<Arc<Node>>, Problem> {
        let host = &self.fleet.member(id)?.host;
        if address.ip() != host.address.ip() || !host.port_range.ports().contains(&address.port()) {
            return Err(Problem::new(
                ProblemCode::BadRequest,
                format_args!("{address} is no replica port of this node"),
            ));
        }
        let can_ask = |it: &&Arc<Node>| {
            it.id != id
                && self.observed.node(it.id).answers()
                && it.features.contains(&Feature::Firewall)
        };
        let mut peers: Vec<_> = self.fleet.members().filter(can_ask).cloned().collect();
        peers.sort_by_key(|it| (!self.fleet.has_proxy(it), it.name.clone()));
        peers.truncate(MOST_PEERS_ASKED);
        Ok(peers)
    }

    pub fn pursue(
        &mut self,
        id: NodeId,
        goal: Goal,
        seed: u64,
        now: Now,
    ) -> Result<Progress, Problem> {
        self.refuse_on_hold()?;
        let Self { fleet, observed, planner, .. } = self;
        planner::controllers::shutdown::advance(
            fleet,
            observed,
            planner.rollout.routing.renderer(),
            (id, goal),
            seed,
            now,
        )
    }
}

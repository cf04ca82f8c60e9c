//! What a node asks about itself.

use std::collections::BTreeMap;

use planner::Now;
use shared::ids::NodeId;
use shared::status::ReplicaState;
use shared::wire::absence::{Goal, Progress, Standing};
use shared::wire::{Problem, ProblemCode};

use super::Engine;

const MOST_UPSTREAMS: usize = 64;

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

    pub fn pursue(
        &mut self,
        id: NodeId,
        goal: Goal,
        seed: u64,
        now: Now,
    ) -> Result<Progress, Problem> {
        self.refuse_on_hold()?;
        let Self { fleet, observed, rollout, .. } = self;
        planner::absence::advance(fleet, observed, rollout.renderer(), (id, goal), seed, now)
    }
}

//! Moves the fleet towards what is wanted, one handover step at a time.

mod account;
mod autoscale;
mod canary;
mod certificates;
mod cron;
mod crowding;
mod deadlines;
mod edge_service;
mod facts;
mod failover;
mod gates;
mod handover;
mod migration;
mod node_steps;
mod operation;
mod ports;
mod proof;
mod restart;
mod slots;
mod stages;
mod tasks;
mod wait;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use canary::weights as canary_weights;
use handover::{Handover, Stamps};
pub use migration::{Transfer, transfers};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use shared::api::status::Failure;
use shared::base::ids::{NodeId, OperationId, ServiceName};
use shared::base::units::{Moment, Now};
use shared::wire::Fence;
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Node;
pub use tasks::node_for;
pub use wait::{Wait, WaitKind};
pub use wanted::{artifacts_for, wanted_replicas, wanted_set};

use crate::placement::Shortage;
use crate::proxy::render::{Contribution, Renderer};

/// Where one service stands. Kept only while it has something to wait for.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    pub waits: Vec<Wait>,
    /// Slots that have no serving replica of the wanted revision yet.
    pub slots_to_go: usize,
    /// Replicas that are not wanted and have not gone yet.
    pub replicas_to_retire: usize,
    /// A replica that failed the operation that started it.
    casualty: Option<Failure>,
    /// Why a slot cannot leave a node that is lost or removed.
    pub shortage: Option<Shortage>,
}

/// What one step of the planner works with.
pub struct Step<'a> {
    pub fleet: &'a mut Fleet,
    pub observed: &'a Observed,
    pub now: Now,
    /// The fence of the orders that will follow this step's commit.
    pub fence: Fence,
}

/// The planner's memory between steps. Nothing here is stored: losing it only restarts timers.
pub struct Rollout {
    renderer: Renderer,
    /// The fence at which the render last changed, or a fresh answer was last needed.
    routing: Fence,
    /// The fence at which the automatic certificates or their challenges last changed.
    acme_routing: Fence,
    /// The same as `routing`, for each proxy that is no edge.
    local_routing: BTreeMap<NodeId, Fence>,
    first: Fence,
    next_job: Option<Moment>,
    next_scaling: Option<Moment>,
    trends: BTreeMap<ServiceName, autoscale::Trend>,
    task_deadline: Option<Moment>,
    stamps: Stamps,
    progress: BTreeMap<ServiceName, Progress>,
    operations: BTreeMap<OperationId, deadlines::Clock>,
    rng: SmallRng,
    /// Whether a slot that had nowhere to go may have somewhere now.
    room_changed: bool,
}

impl Rollout {
    pub fn new(first: Fence, seed: u64) -> Self {
        Self {
            renderer: Renderer::default(),
            routing: first,
            acme_routing: first,
            local_routing: BTreeMap::new(),
            first,
            next_job: None,
            next_scaling: None,
            trends: BTreeMap::new(),
            task_deadline: None,
            stamps: Stamps::new(),
            progress: BTreeMap::new(),
            operations: BTreeMap::new(),
            rng: SmallRng::seed_from_u64(seed),
            room_changed: false,
        }
    }

    pub fn renderer(&self) -> &Renderer {
        &self.renderer
    }

    pub fn render(
        &mut self,
        site: crate::proxy::render::Site,
    ) -> Arc<shared::haproxy::render::Render> {
        self.renderer.render(site)
    }

    /// The node's proxy is in sync once it holds this fence.
    pub fn routing_of(&self, node: &Node) -> Fence {
        match node.has_role(NodeRole::Edge) {
            true => self.routing,
            false => self.local_routing.get(&node.id).copied().unwrap_or(self.first),
        }
    }

    fn reroute(&mut self, fleet: &Fleet, node: NodeId, fence: Fence) {
        match fleet.node(node).map(|node| node.has_role(NodeRole::Edge)) {
            Some(true) => self.routing = fence,
            Some(false) => drop(self.local_routing.insert(node, fence)),
            None => drop(self.local_routing.remove(&node)),
        }
    }

    /// A proxy that holds this fence has every automatic certificate and every challenge.
    pub fn acme_routing(&self) -> Fence {
        self.acme_routing
    }

    pub fn progress(&self, service: &ServiceName) -> Option<&Progress> {
        self.progress.get(service)
    }

    /// The services that a proxy's report could move on.
    pub fn awaiting_proxies(&self) -> impl Iterator<Item = &ServiceName> {
        self.waiting(|wait| wait.kind.is_on_a_proxy())
    }

    fn waiting(&self, on: impl Fn(&Wait) -> bool) -> impl Iterator<Item = &ServiceName> {
        self.progress.iter().filter(move |(_, p)| p.waits.iter().any(&on)).map(|(name, _)| name)
    }

    /// Those with a slot that has nowhere to go from a node that is lost or removed.
    pub fn short_of_room(&self) -> impl Iterator<Item = &ServiceName> {
        self.progress
            .iter()
            .filter(|(_, progress)| progress.shortage.is_some())
            .map(|(name, _)| name)
    }

    /// When a step is next needed even if nothing is reported.
    pub fn wake_at(&self) -> Option<Moment> {
        let drains = self.progress.values().flat_map(|progress| &progress.waits);
        let drains = drains.filter_map(Wait::ends_at);
        let timers = [self.next_job, self.next_scaling, self.task_deadline].into_iter().flatten();
        drains.chain(timers).chain(self.operations.values().filter_map(|clock| clock.wake_at)).min()
    }

    /// A node has become eligible, or the brake has lifted.
    pub fn reconsider(&mut self) {
        self.room_changed = true;
    }

    /// Every deadline and drain starts afresh, as after a restart of the coordinator.
    pub fn forget_timers(&mut self, fleet: &mut Fleet) {
        self.stamps.clear();
        self.operations.clear();
        self.trends.clear();
        fleet.mark_services(self.progress.keys().cloned());
    }

    /// Takes every step that the facts allow. The changes are left in the fleet's journal.
    pub fn advance(&mut self, step: &mut Step) {
        let now = step.now.moment;
        let drained = self.waiting(|wait| wait.ends_at().is_some_and(|end| end <= now));
        step.fleet.mark_services(drained.cloned().collect::<Vec<_>>());
        self.room_changed |= !step.fleet.dirty_nodes().is_empty();
        // A removed proxy sends no report that would end the waits for it.
        if step.fleet.dirty_nodes().iter().any(|node| step.fleet.node(*node).is_none()) {
            let freed = self.waiting(|wait| step.fleet.node(wait.on).is_none());
            step.fleet.mark_services(freed.cloned().collect::<Vec<_>>());
        }
        node_steps::confirm_purges(step);
        step.prepare_new_edges(&mut self.rng);
        loop {
            while !step.fleet.dirty_services().is_empty() {
                self.room_changed = true;
                let touched = step.fleet.take_dirty_services();
                // Whatever the others free may be the room that these wait for.
                let short_of_room: BTreeSet<_> =
                    self.waiting(|wait| wait.kind == WaitKind::Room).cloned().collect();
                for name in touched.iter().chain(short_of_room.difference(&touched)) {
                    self.hand_over(step, name);
                }
            }
            let write_count = step.fleet.write_count();
            self.advance_jobs(step);
            self.advance_tasks(step);
            step.close_unused_ports();
            node_steps::finish_renames(step);
            self.autoscale(step);
            for node in step.fleet.take_dirty_local_ports() {
                self.reroute(step.fleet, node, step.fence);
            }
            if step.fleet.write_count() != write_count {
                // A task that has ended frees room.
                step.fleet.mark_services(self.waiting(|wait| wait.kind == WaitKind::Room).cloned());
                self.room_changed = true;
                continue;
            }
            if std::mem::take(&mut self.room_changed) && self.fail_over(step) {
                continue;
            }
            let is_edge = |node: &NodeId| step.fleet.edges().any(|edge| edge.id == *node);
            if self.renderer.format() != step.fleet.settings().render_format {
                self.local_routing =
                    step.fleet.local_proxies().map(|node| (node.id, step.fence)).collect();
            }
            // An edge's own record is part of its render.
            if self.renderer.set_proxy(step.fleet.settings())
                | step.fleet.dirty_nodes().iter().any(is_edge)
            {
                self.routing = step.fence;
            }
            if step.fleet.take_dirty_certificates() {
                crate::controllers::acme::reconcile(step.fleet, step.now);
                continue;
            }
            if self.renderer.set_automatic(step.fleet.acme_hosts()) {
                (self.routing, self.acme_routing) = (step.fence, step.fence);
            }
            if !self.advance_operations(step) {
                return;
            }
        }
    }

    fn hand_over(&mut self, step: &mut Step, name: &ServiceName) {
        let mut handover = Handover::new(step, &mut self.stamps, &mut self.rng, name);
        handover.run();
        let (progress, asks_proxies) = handover.finish();
        let fleet = &*step.fleet;
        let asks_edges = asks_proxies
            && fleet.replicas_of(name).any(|replica| replica.exposed && !replica.internal_only);
        if self.renderer.set_service(name, Contribution::of(fleet, name)) || asks_edges {
            self.routing = step.fence;
        }
        if self.renderer.set_called(name, Contribution::of_called(fleet, name)) || asks_proxies {
            fleet.callers_of(name).for_each(|node| self.reroute(fleet, node, step.fence));
        }
        if progress.waits.is_empty() && progress.casualty.is_none() {
            self.progress.remove(name);
        } else {
            self.progress.insert(name.clone(), progress);
        }
    }

    /// Brings the render back in line with a fleet whose journal was undone, and takes no step.
    pub fn revert(&mut self, fleet: &Fleet, fence: Fence) {
        for name in fleet.dirty_services() {
            self.renderer.set_called(name, Contribution::of_called(fleet, name));
            self.renderer.set_service(name, Contribution::of(fleet, name));
        }
        self.renderer.set_proxy(fleet.settings());
        self.renderer.set_automatic(fleet.acme_hosts());
        self.acme_routing = fence;
        self.local_routing = fleet.local_proxies().map(|node| (node.id, fence)).collect();
        self.stamps.retain(|id, _| fleet.replica(*id).is_some());
        self.operations.retain(|id, clock| fleet.operation(*id).is_some_and(|op| clock.is_for(op)));
        self.routing = fence;
    }
}

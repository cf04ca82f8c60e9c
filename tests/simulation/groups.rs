//! A cloud group that serves, and what an operator does with it.

use std::time::Duration;

use kit::model::{apply, names};
use shared::api::plan::Intent;
use shared::api::status::{NodeState, NodeStatus, OperationState, OperationStatus};
use shared::api::upkeep::UpkeepState;
use shared::base::ids::OperationId;
use shared::wire::node::NodeRole::Worker;

use crate::world::World;

pub const MINUTE: Duration = Duration::from_secs(60);
pub const SHRINKS: &str = "max = 10\nscale_down.after = \"1m\"";
/// To follow a group's keys.
pub const CALLER: &str = "\n[service.caller]\ncommand = [\"works\"]\nuses = [\"web\"]\nreplicas = 2\nhealth.interval = \"1h\"";

pub fn file(group: &str, replicas: u32, cpu: f32) -> Intent {
    apply(&format!(
        "[proxy]\ndrain.quiet = \"1s\"\n[group.cloud]\ndeadline = \"2m\"\n{group}\n\
         [service.web]\ncommand = [\"works\"]\nroute = \"web.test\"\ndrain = \"1d\"\nreplicas = {replicas}\ncpu = {cpu}\nhealth.interval = \"1h\"\n\
         [service.logs]\ncommand = [\"works\"]\nreplicas = \"global\"\nhealth.interval = \"1h\"\n"
    ))
}

/// With one replica of half a CPU on each node.
pub fn serving(size: u32, group: &str) -> World {
    let mut world = World::in_a_cloud(1, size, &[Worker]);
    world.ask(file(group, size, 0.5));
    world.settle();
    world
}

pub fn recycle(nodes: &str) -> Intent {
    Intent::Recycle { nodes: names(nodes), first: false, now: false }
}

pub fn reboot(nodes: &str) -> Intent {
    Intent::Reboot { nodes: names(nodes), now: false, stop_persistent: false }
}

pub fn scale(count: u32) -> Intent {
    Intent::Scale { service: "web".parse().unwrap(), count }
}

impl World {
    pub fn begin(&mut self, intent: Intent) -> OperationId {
        let (id, plan) =
            (self.engine.fleet().counters().operation.next(), self.ask(intent).unwrap());
        assert!(plan.executable, "{:?}", plan.blockers);
        id
    }

    pub fn end_of(&mut self, id: OperationId) -> OperationStatus {
        self.until(|world| world.engine.fleet().operation(id).unwrap().state().has_ended());
        self.engine.operation(id, Default::default()).unwrap()
    }

    pub fn complete(&mut self, intent: Intent) {
        let id = self.begin(intent);
        let operation = self.end_of(id);
        assert_eq!(operation.state, OperationState::Succeeded, "{operation:#?}");
    }

    pub fn failure_of(&mut self, intent: Intent) -> String {
        let id = self.begin(intent);
        self.end_of(id).failure.expect("it has succeeded").reason
    }

    pub fn node(&self, name: &str) -> NodeStatus {
        self.engine.status().nodes.into_iter().find(|node| node.name.as_str() == name).unwrap()
    }

    pub fn state_of(&self, name: &str) -> Option<UpkeepState> {
        let fleet = self.engine.fleet();
        fleet.node_named(name).map(|node| fleet.upkeep_of(node).state())
    }

    /// Once all has settled: every instance is attached, and is a node in service. Returns their names.
    #[track_caller]
    pub fn members(&mut self) -> String {
        self.settle();
        let status = self.engine.status();
        let nodes: Vec<_> =
            status.nodes.iter().filter(|node| node.group.as_str() == "cloud").collect();
        assert!(
            nodes.iter().all(|node| node.state == NodeState::Ready),
            "seed {}: {status:#?}",
            self.seed
        );
        assert!(status.proxies.iter().all(|proxy| proxy.in_service));
        assert!(
            nodes.iter().map(|node| node.name.as_str()).eq(self
                .cloud
                .instances
                .keys()
                .map(|id| id.as_str())),
            "seed {}: an orphan: {:?} {status:#?}",
            self.seed,
            self.cloud.instances
        );
        assert_eq!([self.cloud.attached(), self.cloud.desired as usize], [nodes.len(); 2]);
        shared::base::text::joined(nodes.iter().map(|node| &node.name), " ")
    }
}

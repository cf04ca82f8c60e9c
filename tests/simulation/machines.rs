//! The cloud's side of the world: requests, and hosts that boot, reboot and are switched off.

use engine::{ProviderAnswer, ProviderRequest};
use shared::base::ids::{NodeId, RebootId};
use shared::wire::node::{NodeRole, RebootProgress};
use shared::wire::provider::{Call, InstanceId};
use state::records::{Key, Lifecycle, Record};

use crate::cloud::Fault;
use crate::world::{Happening, World};

pub const GROUP: &str = "cloud";

pub enum CloudEvent {
    /// With the run of the coordinator that sent it.
    ProviderRequest(u64, ProviderRequest),
    ProviderAnswer(u64, ProviderAnswer),
    Boot(InstanceId),
    PowerOff(InstanceId),
    Rebooted(NodeId, RebootId),
}

impl World {
    pub fn soon(&mut self, most_ms: u64, event: CloudEvent) {
        self.after(most_ms, Happening::Cloud(event));
    }

    pub fn launch_instances(&mut self) {
        while let Some(id) = self.cloud.launch(self.clock().wall) {
            if !matches!(self.cloud.fault, Fault::BadImage | Fault::BadImageAndNoAttaching) {
                self.soon(15_000, CloudEvent::Boot(id));
            }
        }
    }

    fn node_of(&self, instance: &InstanceId) -> Option<NodeId> {
        self.hosts.iter().find(|(_, host)| host.name == instance.as_str()).map(|(id, _)| *id)
    }

    pub fn in_the_cloud(&mut self, event: CloudEvent) {
        match event {
            CloudEvent::ProviderRequest(run, ProviderRequest { call, .. }) => {
                let outcome = call.as_ref().map_or(Ok(()), |call| self.call_provider(call));
                let hangs = self.cloud.fault == Fault::Hangs;
                let inventory =
                    if hangs { Err("timed out".into()) } else { Ok(self.cloud.inventory()) };
                self.soon(
                    if hangs { 30_000 } else { 50 },
                    CloudEvent::ProviderAnswer(run, ProviderAnswer { call: outcome, inventory }),
                );
            }
            CloudEvent::ProviderAnswer(run, answer) if run == self.term.run => {
                self.engine.take_provider_answer(&GROUP.parse().unwrap(), answer, self.clock());
                self.round(true);
            }
            CloudEvent::ProviderAnswer(..) => {}
            CloudEvent::Boot(id) if !self.has_leader() => self.soon(2000, CloudEvent::Boot(id)),
            CloudEvent::Boot(id) if self.cloud.instances.contains_key(&id) => {
                self.join(id.as_str(), GROUP, &self.cloud_roles.clone())
            }
            CloudEvent::Boot(_) => {}
            CloudEvent::PowerOff(id) => {
                self.cloud.instances.remove(&id);
                if let Some(node) = self.node_of(&id) {
                    self.set_cut_off(node, true);
                    self.hosts.remove(&node);
                    self.hosts_changed = true;
                }
            }
            CloudEvent::Rebooted(node, order) => {
                if let Some(host) = self.hosts.get_mut(&node) {
                    host.facts.reboot = Some((order, RebootProgress::Done));
                }
                self.set_cut_off(node, false);
            }
        }
    }

    fn call_provider(&mut self, call: &Call) -> Result<(), String> {
        if let Call::Terminate { instance, .. } = call
            && let Some(node) = self.node_of(instance)
        {
            let host = &self.hosts[&node];
            let stored = match self.store.get(&Key::Node(node)) {
                Some(Record::Node(node)) => Some(node.lifecycle),
                _ => None,
            };
            assert!(
                stored.is_none_or(|it| it == Lifecycle::Leaving) || host.processes.is_empty(),
                "{instance} is terminated with no stored intent"
            );
            assert!(
                host.processes.is_empty() || host.was_silent,
                "{instance} is terminated while it runs a replica"
            );
            assert!(
                (host.proxy.as_ref().filter(|_| host.is_edge))
                    .and_then(|edge| edge.render.as_ref())
                    .is_none_or(|render| render.out_of_service().is_some()),
                "{instance} is terminated while its proxy is in service"
            );
        }
        if let Call::Detach { instance } = call
            && let Some(node) = self.node_of(instance)
        {
            assert!(
                !(self.cloud.balanced && self.hosts[&node].is_edge),
                "{instance} leaves its balancer while it serves"
            );
        }
        let outcome = self.cloud.take(call);
        let ending = self
            .cloud
            .instances
            .values()
            .filter(|it| it.state == shared::wire::provider::InstanceState::Terminating);
        for id in ending.map(|it| it.id.clone()).collect::<Vec<_>>() {
            self.soon(5000, CloudEvent::PowerOff(id));
        }
        self.launch_instances();
        outcome
    }

    pub fn reboot(&mut self, node: NodeId, order: RebootId) {
        let is_watched =
            self.cloud.health_checks == Some(shared::wire::provider::HealthChecks::Active);
        let host = self.host(node);
        assert!(
            !(is_watched && host.name.starts_with("vm-")),
            "its provider would replace {}",
            host.name
        );
        if host.facts.reboot.as_ref().is_none_or(|(last, _)| *last != order) {
            assert!(host.processes.is_empty(), "{} reboots while it runs a replica", host.name);
            (host.facts.reboot, host.facts.reboot_required) =
                (Some((order, RebootProgress::Begun)), false);
            host.reboot_count += 1;
            let rebooting = self
                .hosts
                .values()
                .filter(|host| matches!(host.facts.reboot, Some((_, RebootProgress::Begun))));
            assert_eq!(rebooting.count(), 1, "hosts reboot together");
            self.set_cut_off(node, true);
            self.soon(50_000, CloudEvent::Rebooted(node, order));
        }
    }

    /// The workers are the cloud's, beside two edges that are not.
    pub fn in_a_cloud(seed: u64, size: u32, roles: &[NodeRole]) -> Self {
        let mut world = Self::empty(seed);
        (world.cloud.desired, world.cloud_roles) = (size, roles.to_vec());
        world.launch_instances();
        if !roles.contains(&NodeRole::Edge) {
            for name in ["edge-1", "edge-2"] {
                world.join(name, "edge", &[NodeRole::Edge]);
            }
        }
        world.round(false);
        world.pass(std::time::Duration::from_secs(16));
        world.settle();
        world
    }
}

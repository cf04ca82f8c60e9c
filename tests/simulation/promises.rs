//! What must hold at every step.

use std::sync::Arc;

use planner::fleet::{Key, Record};
use shared::ids::{NodeId, ReplicaId};
use shared::proxy::map;
use shared::units::Resources;

use crate::hosts::{Edge, Process, Reach};
use crate::world::{CAPACITY, World};

impl World {
    fn edges(&self) -> impl Iterator<Item = &Edge> {
        self.hosts.values().filter_map(|host| host.edge.as_ref())
    }

    pub fn launch(&mut self, node: NodeId, replica: Arc<shared::wire::replica::WantedReplica>) {
        let (seed, id) = (self.seed, replica.id);
        let Some(Record::Replica(stored)) = self.store.get(&Key::Replica(id)) else {
            panic!("seed {seed}: {id} was started before it was committed");
        };
        let strangers = self
            .edges()
            .flat_map(|edge| &edge.servers)
            .filter(|(at, _)| at.server.as_str() != id.to_string());
        assert!(
            strangers.into_iter().all(|(_, (address, _))| Some(*address) != replica.listen),
            "seed {seed}: a routed port was reused"
        );
        let everywhere = self.hosts.values().flat_map(|host| host.processes.values());
        let mut twins = everywhere.map(|other| &other.replica).filter(|other| {
            (&other.service, other.slot) == (&replica.service, replica.slot) && other.id != id
        });
        assert!(
            replica.volumes.is_empty() || twins.next().is_none(),
            "seed {seed}: a persistent slot runs twice"
        );
        if !replica.volumes.is_empty() {
            let home = self.data.entry((replica.service.clone(), replica.slot)).or_insert(node);
            assert_eq!(*home, node, "seed {seed}: a slot was started away from its data");
        }
        let processes = &mut self.hosts.get_mut(&node).unwrap().processes;
        processes.insert(id, Process { replica, reserve: stored.reserve });
        let reserved =
            processes.values().fold(Resources::default(), |sum, process| sum + process.reserve);
        assert!(reserved.fits_in(CAPACITY), "seed {seed}: {node} is over its capacity");
    }

    pub fn check_stop(&mut self, id: ReplicaId) {
        let reachable = self
            .edges()
            .flat_map(|edge| edge.servers.keys())
            .any(|at| at.server.as_str() == id.to_string());
        assert!(!reachable, "seed {}: {id} was stopped while a proxy could reach it", self.seed);
        self.planned_stops += 1;
    }

    /// Every route leads to a replica of its own service that runs and gets traffic.
    pub fn check_routes(&self, node: NodeId) {
        let edge = self.hosts[&node].edge.as_ref().unwrap();
        let Some(render) = edge.render.as_ref().filter(|_| edge.is_warm) else { return };
        for (route, backend) in map::entries(render.files()["routes.map"].text()) {
            let own = edge.servers.iter().filter(|(at, (_, reach))| {
                at.backend.as_str() == backend && *reach == Reach::Routed
            });
            let mut processes = own.filter_map(|(_, (address, _))| {
                self.hosts
                    .values()
                    .flat_map(|host| host.processes.values())
                    .find(|p| p.replica.listen == Some(*address))
            });
            let served =
                processes.any(|process| route.starts_with(process.replica.service.as_str()));
            assert!(served, "seed {}: nothing serves {route} on {node}", self.seed);
        }
    }
}

//! Moving a fleet onto the mesh, and nodes behind NAT. A tunnel comes up once both ends know each other.

use std::net::IpAddr;
use std::time::Duration;

use kit::model::{apply, drain, names};
use rand::Rng;
use shared::api::plan::{BlockerCode, Intent};
use shared::base::ids::NodeId;
use shared::wire::mesh::{Implementation, MeshOffer, MeshReport};
use shared::wire::node::NodeRole::{Edge, Worker};
use state::records::{MeshStage, Plane};

use crate::agents::HostEvent;
use crate::groups::MINUTE;
use crate::hosts::Process;
use crate::naming::listeners;
use crate::seeds;
use crate::world::{Happening, World};

pub const ENABLE: Intent = Intent::EnableMesh { network: None };
const ROUTER: [u8; 4] = [203, 0, 113, 1];

impl World {
    /// For a host that has taken a wanted set.
    pub fn follow_mesh(&mut self, node: NodeId) {
        let host = self.host(node);
        if host.wanted.as_ref().is_some_and(|it| it.mesh.is_some()) || host.facts.mesh.is_some() {
            self.after(2000, Happening::Host(node, HostEvent::Mesh));
        }
    }

    /// What the agent does at each look.
    pub fn look_at_mesh(&mut self, node: NodeId) {
        let host = &self.hosts[&node];
        if host.is_agent_down {
            return;
        }
        let wanted = host.wanted.as_ref().and_then(|it| it.mesh.clone());
        let knows_it = |peer: &NodeId| {
            let theirs = self.hosts.get(peer).filter(|it| !(it.drops_udp || host.drops_udp));
            let theirs = theirs.and_then(|it| it.wanted.as_ref()?.mesh.as_ref());
            theirs.is_some_and(|it| it.peers.iter().any(|it| it.node == node))
        };
        let report = wanted.as_ref().map(|it| MeshReport {
            address: it.address,
            wireguard: Implementation::Kernel,
            peer_count: it.peers.len(),
            unreached: it.peers.iter().map(|it| it.node).filter(|it| !knows_it(it)).collect(),
        });
        let lacks_key = wanted.is_some_and(|it| it.key.is_none());
        if lacks_key && host.answers() && self.has_leader() {
            self.offer(node);
            self.round(true);
        }
        if lacks_key || report.as_ref().is_some_and(|it| !it.unreached.is_empty()) {
            self.at(Duration::from_secs(5), Happening::Host(node, HostEvent::Mesh));
        }
        if std::mem::replace(&mut self.host(node).facts.mesh, report.clone()) != report {
            self.publish(node);
        }
    }

    /// The calls of a host whose name begins with "nat" pass a router.
    pub fn offer(&mut self, node: NodeId) {
        let name = &self.hosts[&node].name;
        let key = format!("{node:A>42}A=", node = node.to_string()).parse().unwrap();
        let public_address = name.starts_with("public").then_some([203, 0, 113, 2].into());
        let offer = MeshOffer { key, public_address, own_addresses: Default::default() };
        let source = name.starts_with("nat").then_some(IpAddr::from(ROUTER));
        let _ = self.engine.offer_to_mesh(node, offer, source, self.clock());
    }

    /// A program can listen only at an address that its host has.
    pub fn check_address(&self, node: NodeId, process: &Process) {
        let host = &self.hosts[&node];
        for at in listeners(&process.replica)
            .filter(|it| !(it.ip().is_loopback() || it.ip().is_unspecified()))
        {
            let own = host.facts.mesh.as_ref().map(|it| IpAddr::from(it.address));
            assert_eq!(
                Some(at.ip()),
                own,
                "{} starts {} outside its mesh",
                host.name,
                process.replica.service
            );
        }
    }

    fn is_wholly_on(&self, plane: Plane) -> bool {
        let mut all = self.processes().flat_map(|(_, it)| listeners(&it.replica));
        all.all(|it| it.ip().is_loopback() == plane.is_host())
    }

    fn blocker_of(&self, intent: Intent) -> Option<(BlockerCode, String)> {
        let plan = self.engine.preview(intent, self.clock()).unwrap();
        plan.blockers.first().map(|it| (it.code, it.message.clone()))
    }

    fn homes_of(&self, name: &str) -> Vec<String> {
        let fleet = self.engine.fleet();
        let slots = &fleet.service(&name.parse().unwrap()).unwrap().slots;
        slots.iter().map(|it| fleet.node_name(it.node).to_string()).collect()
    }
}

fn table(name: &str, more: &str) -> String {
    format!("[service.{name}]\ncommand = ['works']\nhealth = '/'\n{more}\n")
}

fn shop(db_keys: &str, web_keys: &str) -> Intent {
    let db = table("db", &format!("volumes.data = 'data'\n{db_keys}"));
    apply(
        &(db + &table(
            "web",
            &format!("route = 'web.test'\nreplicas = 3\nuses = ['db']\n{web_keys}"),
        )),
    )
}

#[test]
fn random_moves_onto_the_mesh_keep_every_promise() {
    let mut finished_count = 0;
    let count = seeds::each("mesh", 20, |seed| {
        let mut world = World::restless(seed);
        while world.now.moment < world.faults_end {
            let pause = Duration::from_millis(world.rng.random_range(1000..20_000));
            world.pass(pause);
            if world.has_leader() {
                world.ask(ENABLE);
            }
        }
        world.run();
        if world.engine.fleet().mesh_stage() == Some(MeshStage::Complete) {
            assert!(world.is_wholly_on(Plane::Mesh));
            finished_count += 1;
        }
        world
    });
    assert!(
        count < 20 || finished_count > count / 4,
        "only {finished_count} seeds reached the mesh"
    );
}

#[test]
fn a_tunnel_that_does_not_come_up_ends_the_move_before_any_replica_is_touched() {
    let mut world = World::calm(1);
    world.complete(shop("", ""));
    let pids = |world: &World| world.processes().map(|(_, it)| it.pid).collect::<Vec<_>>();
    let (before, closed) = (pids(&world), *world.hosts.keys().next().unwrap());
    world.host(closed).drops_udp = true;
    assert!(world.ask(ENABLE).unwrap().executable);
    world.pass(2 * MINUTE);
    let failure = world.engine.fleet().operations().next_back().unwrap().failure.clone().unwrap();
    assert!(failure.reason.contains("a tunnel between host-1 and host-2"), "{}", failure.reason);
    assert_eq!((pids(&world), world.engine.fleet().mesh_stage()), (before, None));

    world.host(closed).drops_udp = false;
    world.complete(ENABLE);
    assert!(world.is_wholly_on(Plane::Mesh));
    assert!(world.engine.preview(ENABLE, world.clock()).unwrap().changes_nothing());
}

#[test]
fn an_aborted_move_takes_every_replica_back() {
    let mut world = World::calm(2);
    world.complete(shop("", ""));
    world.ask(ENABLE);
    world.until(|it| {
        it.processes().any(|(_, it)| {
            it.replica.service.as_str() == "web"
                && it.replica.listen.is_some_and(|at| !at.ip().is_loopback())
        })
    });
    let id = world.engine.fleet().running_operations().next().unwrap().id;
    world.abort(id);
    world.settle();
    assert!(world.is_wholly_on(Plane::Host));
    assert_eq!(world.engine.fleet().mesh_stage(), None);
}

fn with_two_behind_nat() -> World {
    let mut world = World::empty(1);
    world.complete(ENABLE);
    world.join("public-edge", "default", &[Edge]);
    for name in ["nat-1", "nat-2", "public"] {
        world.join(name, "default", &[Worker]);
    }
    world.pass(MINUTE);
    world
}

#[test]
fn what_talks_to_each_other_is_never_put_on_two_nodes_behind_nat() {
    let mut world = with_two_behind_nat();
    let on_first = "placement.nodes = 'nat-1'";
    let (_, message) = world.blocker_of(shop(on_first, "placement.nodes = 'nat-2'")).unwrap();
    assert!(message.contains("nat-2 is behind NAT, and so is nat-1"), "{message}");
    let everywhere = table("db", on_first) + &table("probe", "replicas = 'global'\nuses = ['db']");
    assert_eq!(world.blocker_of(apply(&everywhere)).unwrap().0, BlockerCode::BehindNat);

    world.complete(shop("", ""));
    assert_eq!(world.homes_of("db"), ["nat-1"]);
    assert!(!world.homes_of("web").contains(&"nat-2".into()));
    world.complete(drain("public"));
    assert_eq!(world.homes_of("web"), ["nat-1"; 3]);
    world.complete(Intent::Uncordon { nodes: names("public") });

    // A service that is there already cannot begin to use one that it does not reach.
    world.complete(apply(&table("api", "placement.nodes = 'nat-2'")));
    let (code, _) =
        world.blocker_of(apply(&table("api", "placement.nodes = 'nat-2'\nuses = ['db']"))).unwrap();
    assert_eq!(code, BlockerCode::BehindNat);
}

#[test]
fn a_fail_over_goes_only_where_the_service_reaches_what_it_uses() {
    let mut world = with_two_behind_nat();
    world.complete(shop("placement.nodes = 'nat-1'", ""));
    let open = world.engine.fleet().node_named("public").unwrap().id;
    assert!(world.homes_of("web").contains(&"public".into()));
    world.set_cut_off(open, true);
    world.pass(3 * MINUTE);
    assert_eq!(world.homes_of("web"), ["nat-1"; 3]);
}

#[test]
fn a_caller_waits_for_its_lost_node_rather_than_go_where_it_could_never_reach_its_data() {
    let mut world = with_two_behind_nat();
    world.complete(shop("placement.nodes = 'nat-1'", "placement.nodes = ['nat-1', 'nat-2']"));
    let home = world.engine.fleet().node_named("nat-1").unwrap().id;
    world.set_cut_off(home, true);
    world.pass(3 * MINUTE);
    assert_eq!(world.homes_of("web"), ["nat-1"; 3]);
}

#[test]
fn a_node_across_the_internet_does_not_reach_one_that_has_only_a_private_address() {
    let mut world = with_two_behind_nat();
    world.join("private", "default", &[Worker]);
    world.pass(MINUTE);
    assert!(
        world
            .blocker_of(shop("placement.nodes = 'private'", "placement.nodes = 'nat-1'"))
            .is_some()
    );
    assert_eq!(
        world.blocker_of(shop("placement.nodes = 'private'", "placement.nodes = 'public'")),
        None
    );
}

#[test]
fn a_node_that_answers_at_its_own_address_is_not_taken_to_be_behind_nat() {
    let mut world = World::calm(1);
    world.join("nat-only-outwards", "default", &[Worker]);
    world.settle();
    world.complete(ENABLE);
    assert!(world.engine.fleet().nodes().all(|it| !it.is_behind_nat()));
}

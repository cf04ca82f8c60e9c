//! On installed hosts, each node hears of every change to what its replicas may reach, and of few others.

use std::collections::BTreeMap;
use std::time::Duration;

use kit::model::{apply, drain};
use shared::api::plan::{BlockerCode, Intent};
use shared::api::recovery::Resolution;
use shared::base::ids::Slot;
use shared::wire::firewall::{Destination, Isolation, Transport};
use shared::wire::node::NodeRole::Worker;

use crate::groups::MINUTE;
use crate::stacks::service;
use crate::world::World;

/// Far longer than a message takes in calm weather.
const HEARS_WITHIN: Duration = Duration::from_secs(1);

impl World {
    fn install(&mut self) {
        for id in Vec::from_iter(self.hosts.keys().copied()) {
            let address = self.engine.fleet().node(id).unwrap().control_address().ip();
            self.host(id).facts.firewall_sources.insert(address);
            self.publish(id);
        }
    }

    fn isolations(&self) -> impl Iterator<Item = &Isolation> {
        self.hosts
            .values()
            .filter_map(|it| it.wanted.as_ref()?.firewall.as_ref()?.isolation.as_ref())
    }

    /// Each running replica may make the calls that it was given, and no right leads to a stranger's port.
    fn check_rights(&self) {
        for host in self.hosts.values() {
            let firewall = host.wanted.as_ref().and_then(|it| it.firewall.as_ref());
            let Some(isolation) = firewall.and_then(|it| it.isolation.as_ref()) else { continue };
            for replica in host.processes.values().map(|it| &it.replica) {
                let rights = &isolation.rights[&replica.id];
                let may = |port| rights.uses.contains(&Destination::local(port));
                assert!(
                    replica.calls.iter().all(|it| may(it.port())),
                    "{} lacks a right",
                    replica.id
                );
                let tcp = rights.uses.iter().chain(&isolation.slots[&replica.service]);
                for Destination { ip, port, .. } in tcp.filter(|it| it.transport == Transport::Tcp)
                {
                    let owner = self.processes().find(|(home, it)| {
                        it.replica.tcp_addresses().any(|at| {
                            at.port() == *port
                                && ip.map_or(home.name == host.name, |ip| ip == at.ip())
                        })
                    });
                    let owner = owner.map(|(_, it)| &it.replica.service);
                    assert!(
                        owner.is_none_or(|it| *it == replica.service),
                        "{} reaches {owner:?}",
                        replica.id
                    );
                }
            }
        }
    }

    /// Carries the change out, and checks at each step that no node's rules have been out of date for long.
    fn watch(&mut self, intent: Intent) {
        self.begin(intent);
        let (end, mut stale_since) = (self.now.moment + MINUTE, BTreeMap::new());
        while self.now.moment < end {
            self.step();
            self.check_rights();
            for (id, host) in &self.hosts {
                let held = host.wanted.as_ref().and_then(|it| it.firewall.clone());
                if held == self.engine.fleet().firewall_of(*id) {
                    stale_since.remove(id);
                } else if *stale_since.entry(*id).or_insert(self.now.moment) + HEARS_WITHIN
                    < self.now.moment
                {
                    panic!("{} is not told: {held:#?}", host.name);
                }
            }
        }
        assert_eq!(self.engine.fleet().running_operations().count(), 0);
    }
}

#[test]
fn every_change_to_a_replicas_rights_reaches_its_node() {
    for seed in 1..=3 {
        let mut world = World::roomy(seed);
        world.install();
        world.settle();
        let dns = |port| service("dns", 1, &format!("ports = {{ http = 80, dns = '{port}/udp' }}"));
        let web = |version, uses| {
            service(
                "web",
                version,
                &format!("replicas = 3\nbefore_deploy = ['works', {version}]\nuses = [{uses}]"),
            )
        };
        let api =
            |ports| service("api", 1, &format!("replicas = 2\nports = {{ http = 80{ports} }}"));
        world.watch(apply(&(dns(53) + &api("") + &web(1, "'dns', 'api'"))));
        world.watch(apply(&dns(54)));
        world.watch(apply(&api(", admin = 81")));
        let home = world.engine.fleet().service(&"dns".parse().unwrap()).unwrap().slots[0].node;
        let to = world
            .hosts
            .iter()
            .find(|(id, it)| **id != home && !it.is_edge)
            .unwrap()
            .1
            .name
            .parse()
            .unwrap();
        world.watch(Intent::Migrate { service: "dns".parse().unwrap(), slot: Slot(1), to });
        world.watch(Intent::Scale { service: "web".parse().unwrap(), count: 5 });
        world.watch(apply(&web(2, "'api'")));
        world.watch(Intent::Remove { service: "dns".parse().unwrap() });
        world.watch(drain("host-1"));
        assert_eq!(world.isolations().count(), 5);
    }
}

#[test]
fn after_faults_every_node_has_the_present_rules() {
    for seed in [1, 2, 3, 4, 6, 7] {
        let mut world = World::restless(seed);
        world.install();
        world.run();
        world.until(|world| {
            world.hosts.iter().all(|(id, host)| {
                host.wanted.as_ref().and_then(|it| it.firewall.clone())
                    == world.engine.fleet().firewall_of(*id)
            })
        });
        world.check_rights();
        assert_eq!(world.isolations().count(), world.hosts.len());
    }
}

#[test]
fn a_released_fleet_is_isolated_only_by_its_plan_and_stays_so_after_a_restore() {
    let mut world = World::empty(1);
    world.go_back_to_the_release();
    world.join("worker", "default", &[Worker]);
    world.settle();
    world.complete(apply(&service("web", 1, "")));
    assert_eq!(
        world.ask(Intent::EnableFirewall).unwrap().blockers[0].code,
        BlockerCode::AgentTooOld
    );
    world.upgrade_agents_within(1);
    world.install();
    world.pass(MINUTE);
    let backup = world.store.clone();
    assert_eq!(world.isolations().count(), 0);

    // No replica could start on a node that cannot load the rules.
    let node = *world.hosts.keys().next().unwrap();
    world.host(node).facts.firewall_problem = Some("nft says: no".into());
    let id = world.begin(Intent::EnableFirewall);
    world.end_of(id);
    world.settle();
    let failure = format!("{:?}", world.engine.fleet().operation(id).unwrap().failure);
    assert!(failure.contains("worker to load its firewall (nft says: no)"), "{failure}");
    assert!(world.engine.fleet().firewall_of(node).is_none());
    assert!(!world.engine.fleet().settings().isolates_replicas);
    world.host(node).facts.firewall_problem = None;

    world.complete(Intent::EnableFirewall);
    assert_eq!(world.isolations().count(), 1);
    world.restore(backup, Resolution::Enforce);
    world.pass(MINUTE);
    assert!(world.engine.fleet().settings().isolates_replicas);
    assert_eq!(world.isolations().count(), 1);
}
